"""What the kernels' launches need to know of a GPU."""

from typing import NamedTuple

import torch


class Card(NamedTuple):
    """The defaults are an H100's, which Triton's interpreter stands in for."""

    capability: int = 90
    multiprocessors: int = 132

    @classmethod
    def of(cls, device: torch.device) -> "Card":
        if device.type != "cuda":
            return cls()
        properties = torch.cuda.get_device_properties(device)
        return cls(10 * properties.major + properties.minor, properties.multi_processor_count)

    @property
    def has_fp8(self) -> bool:
        """It converts e4m3, and multiplies it."""
        return self.capability >= 89
