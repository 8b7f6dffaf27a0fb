"""What the kinds of layer are made of: tensors, windows and the steps of requantization."""

from collections.abc import Mapping

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from ..checks import check_array, check_range, require
from ..limits import MAX_TENSOR_ELEMENTS, check_limit

WIDTHS = range(1, 9)
"""The bit widths that weights can run at."""
MULTIPLIER_BITS = 16
MAX_SHIFT = 62
WEIGHT_ZERO_BITS = 10
ACCUMULATOR_BITS = 32
FRACTION_BITS = 12
FIXED_BITS = 27
RESIDUAL_MULTIPLIER_BITS = 17
CHANNEL_TABLES = 4
"""The number of lookup tables in a convolution whose channels do not all share one."""

Shape = tuple[int, int, int]


class Record(Struct, frozen=True, kw_only=True, eq=False, forbid_unknown_fields=True):
    """The base of a model's data. A record is immutable, and compares by identity as it may hold arrays."""


class Tensor(Record, frozen=True, kw_only=True):
    """An activation whose real value is `(code - zero_point) * scale`."""

    shape: Shape
    scale: float
    zero_point: int
    wide: bool = False
    """Whether the codes are int32, with a zero point of 0. Only the host reads such a tensor."""
    int16: bool = False
    """Whether the codes are int16, with a zero point of 0."""
    constant: NDArray[np.int8 | np.int16] | None = None
    """The codes, if they are the same for every sample and no layer writes them."""

    @property
    def dtype(self) -> type[np.signedinteger]:
        return np.int32 if self.wide else np.int16 if self.int16 else np.int8

    @property
    def encoding(self) -> tuple[type[np.signedinteger], float, int]:
        """What two tensors must share for codes to be copied from one to the other."""
        return self.dtype, self.scale, self.zero_point


class Window(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The geometry of a sliding kernel. Pairs are (vertical, horizontal), and a tap is one kernel position.

    Output (y, x), tap (i, j) reads row `y * stride[0] + i * dilation[0] - pads[0]`, and likewise for the
    column. The target's shape says how many outputs there are. Whatever lies outside the source is padding.
    """

    kernel: tuple[int, int] = (1, 1)
    stride: tuple[int, int] = (1, 1)
    dilation: tuple[int, int] = (1, 1)
    pads: tuple[int, int] = (0, 0)
    """The padding at the top and left, which is never negative. The rest follows from the target's shape."""

    def span(self, axis: int, outputs: int) -> int:
        """Returns the distance from the first to the last position that `outputs` outputs read, inclusive."""
        return (outputs - 1) * self.stride[axis] + (self.kernel[axis] - 1) * self.dilation[axis] + 1

    def check(self, source: Shape, target: Shape) -> None:
        for step in (*self.kernel, *self.stride, *self.dilation):
            check_range("a kernel size, stride or dilation", step, 1, MAX_TENSOR_ELEMENTS)
        require(min(self.pads) >= 0, f"the pads are {self.pads}")
        padded = source[2]
        for axis in range(2):
            padded *= max(self.span(axis, target[axis]), self.pads[axis] + source[axis])
        check_limit("its padded source", padded, "elements", MAX_TENSOR_ELEMENTS)


class Factor(Struct, frozen=True, forbid_unknown_fields=True):
    """The real number `multiplier / 2^shift`."""

    multiplier: int
    shift: int

    def check(self) -> None:
        check_range("a multiplier", self.multiplier, 0, (1 << MULTIPLIER_BITS) - 1)
        check_range("a shift", self.shift, 0, MAX_SHIFT)


class Residual(Record, frozen=True, kw_only=True):
    """An int8 or int16 tensor that is added before the rounding.

    It has the target's channels. Its width is the target's or 1, and its height divides the target's:
    target pixel (y, x) takes its pixel (y % height, x % width).
    """

    source: str
    multiplier: int
    """An unsigned fixed-point number with FRACTION_BITS fraction bits."""


class Finish(Record, frozen=True, kw_only=True):
    """The steps of requantization that follow the multiplication. An int32 target uses only `residual`."""

    zero_point: int
    """The target's zero point, or that of the lookup table's input if there is a table."""
    low: int = -128
    high: int = 127
    residual: Residual | None = None
    lookup: NDArray[np.int8] | None = None
    """A table of 256 codes. A `Conv` may instead have CHANNEL_TABLES of them, as (CHANNEL_TABLES, 256).

    A channel then uses the table numbered `multiplier % CHANNEL_TABLES`, by its multiplier at the running bit
    width. Those low bits still count in the multiplication.
    """

    @property
    def by_channel(self) -> bool:
        """Whether each channel chooses among several lookup tables."""
        return self.lookup is not None and self.lookup.ndim > 1

    def check(self, target: Tensor, tensors: Mapping[str, Tensor]) -> None:
        if target.int16:
            require(self.lookup is None, "its target is int16, and it has a lookup table")
            require(self.zero_point == 0, f"its target is int16, and its zero point is {self.zero_point}")
        check_range("the zero point", self.zero_point, -128, 127)
        require(-128 <= self.low <= self.high <= 127, f"it clamps to {self.low}..{self.high}")
        if self.lookup is not None:
            tables = (CHANNEL_TABLES,) if self.by_channel else ()
            check_array("the lookup table", self.lookup, np.int8, (*tables, 256))
        if residual := self.residual:
            shape, largest = tensors[residual.source].shape, (1 << RESIDUAL_MULTIPLIER_BITS) - 1
            height, width, channels = target.shape
            require(
                height % shape[0] == 0 and shape[1] in (1, width) and shape[2] == channels,
                f"its residual is {shape} and its target {target.shape}",
            )
            check_range("the residual's multiplier", residual.multiplier, 0, largest)


class PlainLayer(Record, frozen=True, kw_only=True):
    """The base of the layers that have a source and no `Finish`."""

    name: str
    source: str
    target: str

    @property
    def operands(self) -> list[str]:
        return [self.source]

    @property
    def finish(self) -> None:
        """There is no residual and no lookup table."""


def check_one_table(finish: Finish) -> None:
    require(not finish.by_channel, "it has several lookup tables, which only a convolution can have")
