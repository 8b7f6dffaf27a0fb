"""The layers that the row unit computes: normalization, the two halves of softmax, and products.

They read and write int8 or int16, and work on fine values, which have the resolution of int16:

    fine value = 256 * (code - zero point) for int8, or the code itself for int16

Each layer names two integers, a and b, and an exponent e, such that `u = a * b / 2^(15 + e)` is what it
computes. Its `Rescale` then turns u into the target's code. `>>` and `//` round down.

Two layers divide. They take b and e from a positive integer v in one of these ways:

    1 / v:        e = bit_length(v)             b = (2^30 - 1) // ((v << 15) >> e)
    1 / sqrt(v):  e = (bit_length(v) + 1) // 2  b = (2^30 - 1) // isqrt((v << 30) >> (2 * e))

Either way b has 16 bits, and is within one part in 2^14 of the true value.
"""

import math
from collections.abc import Mapping
from typing import Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..checks import check_array, check_range, require
from ..limits import MAX_TENSOR_ELEMENTS, check_limit
from .base import Factor, PlainLayer, Record, Tensor

OPERAND_BITS = 18
"""The width of a scaled value, a gain and an offset, all signed."""
MAX_ROW_SHIFT = 31
GAIN_SHIFTS = (8, 12, 16, 20)
COUNT_BITS = 22
"""A statistic covers fewer than 2^COUNT_BITS elements."""
EPSILON_BITS = 46

EXP_BITS = 7
"""The fraction bits of the power of two that `Exp` looks up."""
EXP_TABLE = tuple(int(254 * 2 ** (-(step + 0.5) / (1 << EXP_BITS))) for step in range(1 << EXP_BITS))
"""Twice 127 * 2^-t, at the middle of each step of t from 0 to 1."""

NormKind = Literal["standard", "rms", "none"]

_LIMIT = 1 << (OPERAND_BITS - 1)


def fine_scale(tensor: Tensor) -> float:
    """Returns the real value of one step of a tensor's fine values."""
    return tensor.scale if tensor.int16 else tensor.scale / 256


class Rescale(Record, frozen=True, kw_only=True):
    """Turns a, b and e into the code of channel c:

        scaled = saturate((a * b) >> clamp(e + shift, 0, 31), OPERAND_BITS)
        result = ((scaled * gain[c] + 2^(gain_shift - 1)) >> gain_shift) + offset[c]
        result = clamp(result, 256 * low, 256 * high + 255)

    An int16 target holds `result`, and an int8 target `result >> 8`. So for int8 the offset includes
    `256 * zero point + 128`.
    """

    shift: int
    gain: NDArray[np.int32]
    """One entry for each of the target's channels, or one for them all. `offset` has the same shape."""
    gain_shift: int
    offset: NDArray[np.int32]
    low: int = -128
    high: int = 127

    @classmethod
    def fit(
        cls,
        gain: ArrayLike,
        offset: ArrayLike,
        reach: float,
        target: Tensor,
        *,
        divides: bool,
        low: int = -128,
        high: int = 127,
    ) -> Self:
        """Returns the constants that give the real value `u * gain + offset`, where |u| <= `reach`.

        `divides` is false if e is always 0, so that a negative shift would have no effect.
        """
        gains, offsets = np.broadcast_arrays(
            *(np.atleast_1d(np.asarray(each, np.float64)) / fine_scale(target) for each in (gain, offset))
        )
        offsets = offsets + (0 if target.int16 else 256 * target.zero_point + 128)
        live = gains != 0
        if live.any():
            # Further out every channel is clamped, or the largest gain would not fit.
            clamped = (((1 << 15) + np.abs(offsets[live])) / np.abs(gains[live])).max()
            reach = min(reach, clamped, 0.49 * _LIMIT**2 / 2 ** GAIN_SHIFTS[0] / np.abs(gains).max())
        shift = min(max(math.ceil(math.log2(reach)) - 2, -MAX_ROW_SHIFT * divides), MAX_ROW_SHIFT)
        gains = gains * 2.0 ** (shift - 15)
        fitting = [each for each in GAIN_SHIFTS if np.abs(gains).max() * 2**each < _LIMIT - 1]
        gain_shift = max(fitting, default=GAIN_SHIFTS[0])
        gains, offsets = (
            np.clip(np.rint(each), -_LIMIT, _LIMIT - 1).astype(np.int32)
            for each in (gains * 2**gain_shift, offsets)
        )
        return cls(shift=shift, gain=gains, gain_shift=gain_shift, offset=offsets, low=low, high=high)

    def check(self, channels: int) -> None:
        check_range("the shift", self.shift, -MAX_ROW_SHIFT, MAX_ROW_SHIFT)
        require(self.gain_shift in GAIN_SHIFTS, f"the gain's shift is {self.gain_shift}")
        require(-128 <= self.low <= self.high <= 127, f"it clamps to {self.low}..{self.high}")
        for what, values in ("gain", self.gain), ("offset", self.offset):
            check_array(f"the {what}s", values, np.int32, (1 if self.gain.size == 1 else channels,))
            check_range(f"one {what}", values, -_LIMIT, _LIMIT - 1)


class _Rows(PlainLayer, frozen=True, kw_only=True):
    """A layer of the row unit. Its target has the shape of its source."""

    def check(self, tensors: Mapping[str, Tensor]) -> None:
        source, target = tensors[self.source], tensors[self.target]
        require(source.shape == target.shape, f"its source is {source.shape} and its target {target.shape}")
        require(not target.wide, "its target is int32")


class Norm(_Rows, frozen=True, kw_only=True, tag=True):
    """LayerNorm, RMSNorm, GroupNorm or a plain rescaling. Over the n fine values x that share a statistic:

        standard: mean = (Σ x + n // 2) // n, and a = x - mean
        rms:      a = x
        both:     b and e are those of 1 / sqrt(Σ a^2 + epsilon), so the normalized value is u * sqrt(n)
        none:     a = x, b = 2^15 and e = 0, so u = x

    |u| is at most 1 unless the kind is "none".
    """

    kind: NormKind
    groups: int
    """0 if each pixel's channels share a statistic. Otherwise a group's channels do, over all the pixels."""
    epsilon: int
    """n times the float model's epsilon, in squared fine steps of the source, and at least 1."""
    rescale: Rescale

    def count(self, source: Tensor) -> int:
        """Returns n."""
        return math.prod(source.shape) // self.groups if self.groups else source.shape[2]

    def check(self, tensors: Mapping[str, Tensor]) -> None:
        super().check(tensors)
        source = tensors[self.source]
        channels = source.shape[2]
        check_range("the number of groups", self.groups, 0, 0 if self.kind == "none" else channels)
        require(channels % (self.groups or 1) == 0, f"{self.groups} groups do not divide {channels} channels")
        check_range("epsilon", self.epsilon, int(self.kind != "none"), (1 << EPSILON_BITS) - 1)
        if self.kind != "none":
            check_limit("its statistic", self.count(source), "elements", (1 << COUNT_BITS) - 1)
        self.rescale.check(channels)


class Exp(_Rows, frozen=True, kw_only=True, tag=True):
    """The numerators of a softmax over each pixel's channels: about `127 * exp(x - max x)`. On fine values:

        t    = ((max x - x) * factor.multiplier) >> factor.shift
        code = ((EXP_TABLE[t % 128] >> (t // 128)) + 1) >> 1

    So `factor` is `128 * log2(e) * fine_scale(source)`, with a shift of at most 31. The target is int8 with
    a zero point of 0. Its codes are 0 to 127, and every pixel has a 127.
    """

    factor: Factor

    def check(self, tensors: Mapping[str, Tensor]) -> None:
        super().check(tensors)
        target = tensors[self.target]
        require(not target.int16 and target.zero_point == 0, "its target is not int8 with a zero point of 0")
        self.factor.check()
        check_range("the shift", self.factor.shift, 0, MAX_ROW_SHIFT)


class Divide(_Rows, frozen=True, kw_only=True, tag=True):
    """Completes a softmax. a is the source's fine value, and b and e are those of 1 / max(v, 1).

    The source is (B, M, heads * N) and `weights`, an `Exp`'s target, is (B * heads, M, K). For head h's
    channels of pixel (b, m), v is the sum of the codes of `weights[b * heads + h, m]`, as unsigned bytes.
    Attention is a MatMul, an Exp, a MatMul and a Divide. A lone softmax divides an Exp's target by itself.
    """

    weights: str
    heads: int
    rescale: Rescale

    @property
    def operands(self) -> list[str]:
        return [self.source, self.weights]

    def check(self, tensors: Mapping[str, Tensor]) -> None:
        super().check(tensors)
        (batch, rows, channels), weights = tensors[self.source].shape, tensors[self.weights]
        check_range("the number of heads", self.heads, 1, MAX_TENSOR_ELEMENTS)
        require(channels % self.heads == 0, f"{self.heads} heads do not divide {channels} channels")
        require(
            weights.shape[:2] == (batch * self.heads, rows),
            f"its weights are {weights.shape}, for {self.heads} heads of {(batch, rows, channels)}",
        )
        require(
            not weights.int16 and weights.zero_point == 0, "its weights are not int8 with a zero point of 0"
        )
        self.rescale.check(channels)


class Product(_Rows, frozen=True, kw_only=True, tag=True):
    """Multiplies two tensors of one shape, element by element. a and b are their fine values, and e = 0."""

    other: str
    rescale: Rescale

    @property
    def operands(self) -> list[str]:
        return [self.source, self.other]

    def check(self, tensors: Mapping[str, Tensor]) -> None:
        super().check(tensors)
        source, other = tensors[self.source].shape, tensors[self.other].shape
        require(source == other, f"it multiplies {source} by {other}")
        self.rescale.check(source[2])


RowLayer = Norm | Exp | Divide | Product
