"""Block decoding for diffusion language models."""

from pkgutil import extend_path
from typing import TYPE_CHECKING, Any

# Run from a checkout, this folder hides an installed copy, and with it the four side folders.
__path__ = extend_path(__path__, __name__)

from diffulex.contract.errors import DiffulexWarning, UsageError
from diffulex.contract.facts import Need
from diffulex.contract.layers import FoldedAttention, FreshRows, KeptKeys, Plane
from diffulex.contract.options import option
from diffulex.contract.outputs import Output, Stats
from diffulex.contract.params import SamplingParams
from diffulex.contract.sequence import Sequence
from diffulex.contract.strategy import Drawn, Embeds, Forward, Hook, Prediction, Strategy, Wants

if TYPE_CHECKING:
    from diffulex.api import Diffulex

__all__ = [
    "Diffulex",
    "DiffulexWarning",
    "Drawn",
    "Embeds",
    "FoldedAttention",
    "Forward",
    "FreshRows",
    "Hook",
    "KeptKeys",
    "Need",
    "Output",
    "Plane",
    "Prediction",
    "SamplingParams",
    "Sequence",
    "Stats",
    "Strategy",
    "UsageError",
    "Wants",
    "option",
]


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, which a mistyped command should not pay.
    if name == "Diffulex":
        from diffulex.api import Diffulex

        return Diffulex
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
