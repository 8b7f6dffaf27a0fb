"""Quantized tensors of a source model, written in the primitives of `ir` so that they keep their scales.

An activation is carried as the real values that its codes stand for. Codes of more than 8 bits, which the
array cannot read, only bound those values. The bounds then serve in place of calibration data.
"""

from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from bitdial_spec.host.operations import MOVEMENTS, Array

from ...graph import QParams
from ..ir import Node, Primitive, Unsupported, constant, fake_quantize
from . import spatial
from .activations import apply, clamp
from .movement import swap

CODE_RANGES = {"int4": (-8, 7), "uint4": (0, 15)} | {
    name: (int(np.iinfo(name).min), int(np.iinfo(name).max))
    for name in ("int8", "uint8", "int16", "uint16", "int32")
}

ElementQParams = tuple[Array, Array] | None
"""The scale and the int8 zero point of every element of a constant, or None if it has no 8-bit codes."""

_ROUNDED: WeakValueDictionary[tuple[int, float, int, int, int], Node] = WeakValueDictionary()
"""The results of `rounded`. A model may quantize one tensor again for each operator that reads it."""


class Coding(NamedTuple):
    """Says that the codes from `low` to `high` stand for `(code - zero_point) * scale`."""

    scale: Any
    """A number, or for a constant an array that broadcasts against it. So is the zero point."""
    zero_point: Any
    low: int
    high: int

    @classmethod
    def of(cls, x: Any, scale: Any, zero_point: Any, axis: int, codes: tuple[int, int]) -> Coding:
        """Checks the parameters of `x`. There is one of each, or one for each index along `axis`."""
        scale = constant(scale, "scale").astype(np.float32).ravel()
        zero_point = np.broadcast_to(constant(zero_point, "zero point").astype(np.int64).ravel(), scale.size)
        variable = not isinstance(x, np.ndarray)
        if (scale < 0).any() or (variable and not scale.all()):
            raise Unsupported("its scale is not positive")
        if codes[0] >= codes[1] or (zero_point < codes[0]).any() or (zero_point > codes[1]).any():
            raise Unsupported(f"its zero point is not a code from {codes[0]} to {codes[1]}")
        if scale.size == 1:
            return cls(float(scale[0]), int(zero_point[0]), *codes)
        if variable:
            raise Unsupported("its activation has a scale for each channel; quantize activations per tensor")
        shape = [-1 if place == axis % x.ndim else 1 for place in range(x.ndim)]
        if scale.size != x.shape[axis % x.ndim]:
            raise Unsupported(f"it has {scale.size} scales for axis {axis} of shape {x.shape}")
        return cls(scale.reshape(shape), zero_point.reshape(shape), *codes)

    @property
    def fits_int8(self) -> bool:
        return self.high - self.low <= 255

    @property
    def int8_zero_point(self) -> Any:
        """The zero point once the codes are moved into the range of int8."""
        return self.zero_point - (self.low + 128 if self.high > 127 or self.low < -128 else 0)


class Coded(NamedTuple):
    """An integer tensor of the source model, kept as real values until its codes are needed."""

    values: Node
    coding: Coding


def real(value: Any) -> Any:
    """Returns the real values of a `Coded`, and any other value unchanged."""
    return value.values if isinstance(value, Coded) else value


def plain(value: Any) -> Any:
    """Returns the value as the source model has it, which for a `Coded` is its integer codes."""
    if not isinstance(value, Coded):
        return value
    return apply("round", value.values / value.coding.scale) + value.coding.zero_point


def quantize(x: Any, coding: Coding) -> Coded | Array:
    """Returns the codes of real values. Those of a constant are an array."""
    if isinstance(x, np.ndarray):
        steps = np.rint(constant(x, "weights") / coding.scale)
        return np.asarray((steps + coding.zero_point).clip(coding.low, coding.high))
    return Coded(rounded(plain(x), coding), coding)


def dequantize(codes: Any, coding: Coding) -> Any:
    """Returns the real values of an array, a node or a `Coded` that holds codes."""
    if isinstance(codes, np.ndarray):
        return np.asarray((codes.astype(np.int64) - coding.zero_point).astype(np.float32) * coding.scale)
    if isinstance(codes, Coded) and codes.coding[:2] == coding[:2]:
        return codes.values
    return rounded((plain(codes) - coding.zero_point) * coding.scale, coding)


def rounded(x: Node, coding: Coding) -> Node:
    """Returns `x` clamped and rounded as if it were quantized."""
    key = (x.serial, *coding)
    if (result := _ROUNDED.get(key)) is None:
        result = _ROUNDED[key] = _rounded(x, coding)
    return result


def _rounded(x: Node, coding: Coding) -> Node:
    scale, zero_point, low, high = coding
    steps, bounds = high - low, ((low - zero_point) * scale, (high - zero_point) * scale)
    if steps >= 1 << 16:
        return x
    if steps > 255 and _is_first_rounding(x):  # The host rounds an input to int8 in any case.
        x = fake_quantize(x, QParams(scale * steps / 255, round((zero_point - low) * 255 / steps) - 128))
    else:
        x = x if steps == 255 or _lies_within(x, *bounds) else clamp(x, *bounds)
        x = fake_quantize(x, QParams(scale, coding.int8_zero_point)) if coding.fits_int8 else x
    x.bounds = x.bounds or bounds
    return x


def _is_first_rounding(x: Node) -> bool:
    """Returns whether `x` is an input, or follows from one with no layer or rounding in between."""
    while not (x.bounds or x.core_only) and len(x.variables) == 1:
        (x,) = x.variables
    return x.op == Primitive.INPUT


def _lies_within(x: Node, low: float, high: float) -> bool:
    """Returns whether `x` only copies values that are known to lie within these bounds."""
    slack, seen, waiting = (high - low) / 1000, {x}, [x]
    while waiting:
        node = waiting.pop()
        if node.bounds:
            ranges = [node.bounds]
        elif node.op in MOVEMENTS or node.op == Primitive.MAX_POOL:
            ranges = [(each.min(), each.max()) for each in node.sources if not isinstance(each, Node)]
            waiting.extend(set(node.variables) - seen)
            seen.update(node.variables)
        else:
            return False
        if any(least < low - slack or most > high + slack for least, most in ranges):
            return False
    return True


def element_qparams(coding: Coding, shape: tuple[int, ...]) -> ElementQParams:
    if not coding.fits_int8:
        return None
    scale = np.where(coding.scale == 0, 1, coding.scale).astype(np.float32)
    return np.broadcast_to(scale, shape), np.broadcast_to(coding.int8_zero_point, shape)


def channel_qparams(qparams: ElementQParams, axis: int) -> spatial.WeightQParams:
    """Returns the scale and the zero point for each index of `axis`, or None if they vary along another."""
    if qparams is None:
        return None
    scale, zero_point = (np.moveaxis(each, axis, 0).reshape(each.shape[axis], -1) for each in qparams)
    uniform = all((each == each[:, :1]).all() for each in (scale, zero_point))
    return (scale[:, 0], zero_point[:, 0]) if uniform else None


def transposed_qparams(qparams: ElementQParams, groups: int) -> spatial.WeightQParams:
    """Does the same for a transposed convolution's (source channels, output channels / groups, *kernel)."""
    found = channel_qparams(qparams, 1)
    return found and (np.tile(found[0], groups), np.tile(found[1], groups))


def matmul(
    a: Any, b: Any, qparams: list[ElementQParams], transposed: tuple[bool, bool] = (False, False)
) -> Node:
    """Multiplies two operands, each with its `qparams`. A transposed one has its last axes exchanged."""
    a, b = (swap(each, -1, -2) if turn else each for each, turn in zip((a, b), transposed, strict=True))
    if isinstance(b, Node):
        return spatial.matmul(
            a, b, channel_qparams(qparams[0], -1 if transposed[0] else -2) if a.ndim > 1 else None
        )
    return spatial.matmul(
        a, b, channel_qparams(qparams[1], -2 if transposed[1] else -1) if b.ndim > 1 else None
    )
