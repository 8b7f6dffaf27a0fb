"""The layers that multiply, rearrange and resize activations."""

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from ..checks import check_array, check_range, require
from ..limits import MAX_TENSOR_ELEMENTS, check_limit
from .base import Factor, Finish, PlainLayer, Record, Tensor, check_one_table

MAX_TERMS = 1 << 15
"""A MatMul's sum fits the accumulator if it has at most this many terms."""


class MatMul(Record, frozen=True, kw_only=True, tag=True):
    """The matrix product of two int8 activations: `sum = 2 * Σ x * (other - other's zero point)` over K.

    The source's zero point is 0. Head h has channels `h * K` to `(h + 1) * K`, or likewise for N, and row
    `b * heads + h`. The shapes are:

        transposed: source (B, M, heads * K), other (B, N, heads * K), target (B * heads, M, N)
        otherwise:  source (B * heads, M, K), other (B, K, heads * N), target (B, M, heads * N)
    """

    name: str
    source: str
    other: str
    target: str
    heads: int
    transposed: bool
    factor: Factor
    finish: Finish

    @property
    def operands(self) -> list[str]:
        return [self.source, self.other]

    def check(self, tensors: Mapping[str, Tensor]) -> None:
        source, other, target = (tensors[name].shape for name in (self.source, self.other, self.target))
        heads, (batch, count, channels), rows = self.heads, other, source[1]
        check_range("the number of heads", heads, 1, MAX_TENSOR_ELEMENTS)
        require(channels % heads == 0, f"{heads} heads do not divide {channels} channels")
        joined, apart = (batch, rows, channels), (batch * heads, rows, count)
        require(
            (source, target) == ((joined, apart) if self.transposed else (apart, joined)),
            f"{source} and {other} in {heads} heads do not make {target}",
        )
        check_limit("its sum", channels // heads if self.transposed else count, "terms", MAX_TERMS)
        check_range("the source's zero point", tensors[self.source].zero_point, 0, 0)
        check_one_table(self.finish)
        self.factor.check()


class _Move(PlainLayer, frozen=True, kw_only=True):
    """A layer that moves codes unchanged, so that its two tensors share a type, scale and zero point."""

    def check(self, tensors: Mapping[str, Tensor]) -> None:
        same = tensors[self.source].encoding == tensors[self.target].encoding
        require(same, "its source and its target differ in type, scale or zero point")


class Permute(_Move, frozen=True, kw_only=True, tag=True):
    """Moves whole pixels, of int8 or int16: target pixel p, in row-major order, is source pixel `index[p]`.

    Without an index it is a plain reshape of the elements, which may also change the number of channels.
    """

    index: NDArray[np.int32] | None = None

    def check(self, tensors: Mapping[str, Tensor]) -> None:
        super().check(tensors)
        source, target = tensors[self.source].shape, tensors[self.target].shape
        if self.index is None:
            require(math.prod(source) == math.prod(target), f"{source} cannot become {target}")
            return
        require(source[2] == target[2], f"it reads {source[2]} channels and writes {target[2]}")
        check_array("the index", self.index, np.int32, (target[0] * target[1],))
        check_range("an index", self.index, 0, source[0] * source[1] - 1)


class Transpose(_Move, frozen=True, kw_only=True, tag=True):
    """Turns an int8 tensor of (height, width, channels) into (height, channels, width)."""

    def check(self, tensors: Mapping[str, Tensor]) -> None:
        super().check(tensors)
        source, target = tensors[self.source].shape, tensors[self.target].shape
        require(
            target == (source[0], source[2], source[1]), f"its source is {source} and its target {target}"
        )


class Interpolate(Record, frozen=True, kw_only=True, tag=True):
    """One axis of a bilinear resize. With i = `first[p]` and w = `weight[p]`, target position p has

        sum = 2 * ((256 - w) * (x[i] - zero point) + w * (x[i + 1] - zero point))

    `x[i + 1]` is not read where w is 0.
    """

    name: str
    source: str
    target: str
    axis: int
    """0 for the height, or 1 for the width."""
    first: NDArray[np.int32]
    weight: NDArray[np.uint8]
    factor: Factor
    finish: Finish

    @property
    def operands(self) -> list[str]:
        return [self.source]

    def check(self, tensors: Mapping[str, Tensor]) -> None:
        source, target, axis = tensors[self.source].shape, tensors[self.target].shape, self.axis
        check_range("the axis", axis, 0, 1)
        require(
            (source[1 - axis], source[2]) == (target[1 - axis], target[2]),
            f"its source is {source} and its target {target}",
        )
        check_array("the positions", self.first, np.int32, (target[axis],))
        check_array("the weights", self.weight, np.uint8, (target[axis],))
        for positions in self.first, self.first + (self.weight > 0):
            check_range("a position", positions, 0, source[axis] - 1)
        check_one_table(self.finish)
        self.factor.check()
