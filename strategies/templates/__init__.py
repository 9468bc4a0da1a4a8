"""Request state machines to build strategies on."""

from .blocks import Block, Blocks, BlockStatus, Blockwise
from .canvas import Canvas
from .editing import Editing
from .layerwise import Layerwise
from .multi_block import MultiBlock
from .stale_cache import StaleCache
from .window import Window

__all__ = [
    "Block",
    "BlockStatus",
    "Blocks",
    "Blockwise",
    "Canvas",
    "Editing",
    "Layerwise",
    "MultiBlock",
    "StaleCache",
    "Window",
]
