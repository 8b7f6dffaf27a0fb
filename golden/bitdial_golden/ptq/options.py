"""The options of post-training quantization. This module does not import torch."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, get_args

from bitdial_spec.errors import BitdialError
from bitdial_spec.model import check_width

RangeMethod = Literal["minmax", "mse"]


@dataclass(frozen=True, kw_only=True)
class Options:
    bits: tuple[int, ...] = (8, 4)
    """The bit widths to choose the codes for. 8 is always added. Every width runs, but these run best."""
    per_channel: bool = True
    """Use a weight scale for each output channel, and not one for the whole layer."""
    symmetric: bool = False
    """Give the weights no zero point."""
    weight_range: RangeMethod = "mse"
    """`minmax` clips nothing; `mse` clips where that lowers the squared error."""
    activation_range: RangeMethod = "minmax"
    symmetric_activations: bool = False
    equalize: bool = True
    """Scale up an activation's small channels, and scale down the weights that read them."""
    pin_ends: bool = False
    """Keep the first and last layers at 8 bits, even where they could follow the bit width."""

    def __post_init__(self) -> None:
        several = isinstance(self.bits, Iterable) and not isinstance(self.bits, str)
        widths = {check_width(width) for width in (self.bits if several else [self.bits])}
        if not widths:
            raise BitdialError("bits must name at least one width")
        object.__setattr__(self, "bits", tuple(sorted(widths | {8}, reverse=True)))
        for name in ("weight_range", "activation_range"):
            if getattr(self, name) not in get_args(RangeMethod):
                raise BitdialError(f"{name} must be 'minmax' or 'mse', not {getattr(self, name)!r}")
        for name in ("per_channel", "symmetric", "symmetric_activations", "equalize", "pin_ends"):
            if not isinstance(getattr(self, name), bool):
                raise BitdialError(f"{name} must be True or False, not {getattr(self, name)!r}")
