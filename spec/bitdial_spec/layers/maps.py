"""The layers of convolutional networks."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from ..checks import check_array, check_range, require
from ..limits import MAX_PARTS, MAX_TENSOR_ELEMENTS, check_limit
from .base import (
    MAX_SHIFT,
    WEIGHT_ZERO_BITS,
    WIDTHS,
    Factor,
    Finish,
    Record,
    Shape,
    Tensor,
    Window,
    check_one_table,
)


class Tables(Record, frozen=True, kw_only=True):
    """A convolution's constants. Each array is (8, channels), and row `n - 1` is for a bit width of `n`."""

    multiplier: NDArray[np.uint16]
    shift: NDArray[np.uint8]
    bias: NDArray[np.int32]
    weight_zero: NDArray[np.int16]

    def check(self, channels: int) -> None:
        shape = len(WIDTHS), channels
        check_array("the multipliers", self.multiplier, np.uint16, shape)
        check_array("the shifts", self.shift, np.uint8, shape)
        check_array("the biases", self.bias, np.int32, shape)
        check_array("the weight zero points", self.weight_zero, np.int16, shape)
        check_range("a shift", self.shift, 0, MAX_SHIFT)
        half = 1 << (WEIGHT_ZERO_BITS - 1)
        check_range("a weight zero point", self.weight_zero, -half, half - 1)


class Conv(Record, frozen=True, kw_only=True, tag=True):
    """A convolution: dense, grouped or depthwise. A linear layer is one whose kernel covers its source.

    At n bits, a weight code q stands for `level = (2 * (q >> (8 - n)) + 1) << (8 - n)`. Then
    `sum = Σ (level - weight_zero) * x + bias`, where x is the source's code and padding holds its zero point.
    """

    name: str
    source: str
    target: str
    window: Window
    groups: int
    weights: NDArray[np.int8]
    """The codes, as (output channels, kernel height, kernel width, source channels / groups)."""
    tables: Tables
    finish: Finish
    pinned: bool = False
    """Whether the layer stays at 8 bits when the user gives one bit width for the whole model."""
    allowed: tuple[int, ...] = tuple(WIDTHS)
    """Otherwise it takes the narrowest of these that is at least that width. They include 8."""

    def width(self, bits: int) -> int:
        """Returns the layer's bit width when the user gives one for the whole model."""
        return 8 if self.pinned else min(width for width in self.allowed if width >= bits)

    @property
    def operands(self) -> list[str]:
        return [self.source]

    def check(self, tensors: Mapping[str, Tensor]) -> None:
        source, target = tensors[self.source].shape, tensors[self.target].shape
        self.window.check(source, target)
        inputs, outputs, groups = source[2], target[2], self.groups
        require(
            groups >= 1 and inputs % groups == 0 and outputs % groups == 0,
            f"{groups} groups do not divide {inputs} and {outputs} channels",
        )
        check_array("the weights", self.weights, np.int8, (outputs, *self.window.kernel, inputs // groups))
        self.tables.check(outputs)
        require({8} <= set(self.allowed) <= set(WIDTHS), "its allowed widths must be 1 to 8, and include 8")


class MaxPool(Record, frozen=True, kw_only=True, tag=True):
    """Max pooling: `sum = max(x) - zero point`, where padding holds -128."""

    name: str
    source: str
    target: str
    window: Window
    factor: Factor
    finish: Finish

    @property
    def operands(self) -> list[str]:
        return [self.source]

    def check(self, tensors: Mapping[str, Tensor]) -> None:
        _check_pool(self.window, tensors[self.source].shape, tensors[self.target].shape)
        check_one_table(self.finish)
        self.factor.check()


class AveragePool(Record, frozen=True, kw_only=True, tag=True):
    """Average pooling: `sum = Σ (x - zero point)` over the taps that lie inside the source.

    With a 1x1 window, this is a rescaling, an addition or an activation that is not fused into another layer.
    """

    name: str
    source: str
    target: str
    window: Window
    row_divisors: tuple[int, ...]
    column_divisors: tuple[int, ...]
    factors: dict[int, Factor]
    """Output (y, x) uses `factors[row_divisors[y] * column_divisors[x]]`, which includes the division."""
    finish: Finish

    @property
    def operands(self) -> list[str]:
        return [self.source]

    def check(self, tensors: Mapping[str, Tensor]) -> None:
        target = tensors[self.target].shape
        _check_pool(self.window, tensors[self.source].shape, target)
        check_one_table(self.finish)
        counts = len(self.row_divisors), len(self.column_divisors)
        require(counts == target[:2], f"it has {counts} divisors for {target[:2]} rows and columns")
        for row in set(self.row_divisors):
            for column in set(self.column_divisors):
                check_range("a divisor", min(row, column, key=abs), 1, MAX_TENSOR_ELEMENTS)
                check_range("a divisor", row * column, 1, MAX_TENSOR_ELEMENTS)
                require(row * column in self.factors, f"it has no factor for the divisor {row * column}")
        for factor in self.factors.values():
            factor.check()


def _check_pool(window: Window, source: Shape, target: Shape) -> None:
    window.check(source, target)
    require(source[2] == target[2], f"it reads {source[2]} channels and writes {target[2]}")


class Gate(Record, frozen=True, kw_only=True, tag=True):
    """The product of a map with a (1, 1, channels) tensor g, as in squeeze-and-excite.

    `sum = 2 * (x - zero point) * (g - gate's zero point)`.
    """

    name: str
    source: str
    gate: str
    target: str
    factor: Factor
    finish: Finish
    channel_factors: tuple[Factor, ...] = ()
    """If there are any, each channel has its own, in place of `factor`."""

    @property
    def factors(self) -> NDArray[np.int64]:
        """The multipliers and the shifts, as two rows with one column, or with one for each channel."""
        return np.array([(each.multiplier, each.shift) for each in self.channel_factors or [self.factor]]).T

    @property
    def operands(self) -> list[str]:
        return [self.source, self.gate]

    def check(self, tensors: Mapping[str, Tensor]) -> None:
        source, gate, target = (tensors[name].shape for name in (self.source, self.gate, self.target))
        require(source == target, f"its source is {source} and its target {target}")
        require(gate == (1, 1, source[2]), f"its gate is {gate} and its source {source}")
        check_one_table(self.finish)
        count = len(self.channel_factors)
        require(count in (0, source[2]), f"it has {count} factors for {source[2]} channels")
        for factor in self.factor, *self.channel_factors:
            factor.check()


class Selection(Record, frozen=True, kw_only=True):
    """The elements that a `Gather` takes from one source. Each array has an entry for each target position.

    Target element (y, x, c) comes from `source[rows[y], columns[x], channels[c]]`, unless one of those three
    indices is -1.
    """

    source: str
    rows: NDArray[np.int32]
    columns: NDArray[np.int32]
    channels: NDArray[np.int32]

    @property
    def indices(self) -> tuple[NDArray[np.int32], NDArray[np.int32], NDArray[np.int32]]:
        return self.rows, self.columns, self.channels


class Part(Selection, frozen=True, kw_only=True):
    """A selection with the factor that requantizes it. For each element x, `sum = x - zero point`."""

    factor: Factor


class Gather(Record, frozen=True, kw_only=True, tag=True):
    """Moves elements: concatenation, splitting, slicing, padding, shuffling and nearest upsampling.

    Parts do not overlap, and an element that no part covers holds the target's zero point.
    If the target is int16, every source has its type and scale, and the factors are ignored.
    """

    name: str
    target: str
    parts: tuple[Part, ...]

    @property
    def operands(self) -> list[str]:
        return [part.source for part in self.parts]

    @property
    def finish(self) -> None:
        """A Gather has no residual and no lookup table, and it clamps only to the range of int8."""

    def check(self, tensors: Mapping[str, Tensor]) -> None:
        target = tensors[self.target]
        require(not target.wide, "its target is int32")
        check_limit("it", len(self.parts), "parts", 2 * MAX_PARTS)
        for part in self.parts:
            part.factor.check()
            if target.int16 or tensors[part.source].int16:
                same = tensors[part.source].encoding == target.encoding
                require(same, f"it moves int16, but {part.source!r} lacks its target's type or scale")
            for index, size, limit in zip(
                part.indices, target.shape, tensors[part.source].shape, strict=True
            ):
                check_array("an index", index, np.int32, (size,))
                check_range("an index", index, -1, limit - 1)
        if len(self.parts) > 1:
            # Two parts overlap if they share a position along each of the three axes.
            shared = np.ones((len(self.parts),) * 2, bool)
            for axis in range(3):
                covered = np.stack([part.indices[axis] >= 0 for part in self.parts]).astype(np.float32)
                shared &= covered @ covered.T > 0
            require(not np.triu(shared, 1).any(), "two of its parts overlap")
