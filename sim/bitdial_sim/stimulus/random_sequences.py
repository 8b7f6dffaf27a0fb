"""Grows random models that also have the layers of transformers, int16 tensors and broadcast residuals."""

import math
from typing import Any, get_args

import numpy as np

from bitdial_spec.config import WORD_BYTES
from bitdial_spec.layers import NormKind, Shape

from .random_maps import MapGenerator

MOVING_KINDS = ("permute", "reshape", "interpolate")
"""The further forms of layer that every core can run."""
ROW_KINDS = ("matmul", "attention", "softmax", "norm", "group_norm", "product", "transpose")
"""The forms of layer that need the option `transformers`."""
READ_INT16 = ("permute", "reshape", "softmax", "norm", "group_norm", "product", "concatenate", "rearrange")


class SequenceGenerator(MapGenerator):
    def _add(self, kind: str, source: str, wide: bool) -> str:
        if self.shape(source)[2] * 4 > self._longest_window:
            kind = "conv"
        if self.tensors[source].int16 and kind not in READ_INT16:
            source = self.norm(source, "none")
        elif kind in READ_INT16 and self._int16():
            source = self._other(self.shape(source), int16=True)
        shape = height, width, channels = self.shape(source)
        options = {"int16": self._int16(), "clamp": self._below(3) == 0}
        match kind:
            case "matmul" | "attention":
                return self._add_products(kind, source, wide)
            case "softmax":
                return self.softmax(source, **options)
            case "norm":
                return self.norm(source, self._pick(*get_args(NormKind)), **options)
            case "group_norm":
                return self.norm(source, self._pick("standard", "rms"), self._divisor(channels), **options)
            case "product":
                return self.product(source, self._other(shape, self._int16()), **options)
            case "transpose":
                return self.transpose(source)
            case "permute":
                return self.permute(source, self._pixel_index(height, width))
            case "reshape":
                pixels = self._pick(height * width, self._divisor(math.prod(shape)))
                rows = self._divisor(pixels)
                return self.reshape(source, rows, pixels // rows)
            case "interpolate":
                axis = self._below(2)
                size = self._pick(2 * shape[axis], self._below(2 * shape[axis]) + 1)
                resized = (height, size, channels) if axis else (size, width, channels)
                return self.interpolate(
                    source, axis, size, corners=self._pick(False, True), **self._options(resized, wide)
                )
            case _:
                return super()._add(kind, source, wide)

    def _int16(self) -> bool:
        return self.config.transformers and self._below(3) == 0

    def _divisor(self, number: int) -> int:
        return int(self._pick(*(n for n in range(1, number + 1) if number % n == 0)))

    def _options(self, shape: Shape, wide: bool) -> dict[str, Any]:
        residual = self._repeating(shape) if self._below(2) else None
        flags = {"clamp": self._below(3) == 0, "lookup": self._below(3) == 0}
        return {"residual": residual, "wide": wide, "int16": not wide and self._int16(), **flags}

    def _repeating(self, shape: Shape) -> str:
        """Returns a residual for a target of this shape. Half of them are broadcast."""
        height, width, channels = shape
        smaller = self._divisor(height), self._pick(1, width), channels
        return self._other(self._pick(shape, smaller), self._int16())

    def _add_products(self, kind: str, source: str, wide: bool) -> str:
        """Adds a MatMul or attention, in which `source` is the operand that the array takes as weights."""
        batch, count, channels = self.shape(source)
        heads = min(self._divisor(channels), self._divisor(channels))
        most = max(self.elements // (batch * max(heads * max(count, WORD_BYTES), channels)), 1)
        rows = min(
            self._pick(count, self._near(self.config.accumulator_depth), self._below(most) + 1), 2 * most
        )
        transposed = kind == "attention" or count * 8 > self._longest_window or self._pick(False, True)
        joined, apart = (batch, rows, channels), (batch * heads, rows, count)
        if transposed and rows == count:
            left = self.centred(source, channels)
        else:
            left = self.input(*(joined if transposed else apart), zero_point=0)
        if kind == "matmul" or count * 8 > self._longest_window:
            options = self._options(apart if transposed else joined, wide)
            return self.matmul(left, source, heads, transposed=transposed, **options)
        mask = self._repeating(apart) if self._below(2) else None
        value = self._other((batch, count, heads * self._channels(batch * count * heads)))
        return self.attention(left, source, value, heads, int16=self._int16(), mask=mask)

    def _pixel_index(self, height: int, width: int) -> Any:
        """Returns the pixels transposed, rolled, in windows or patches, repeated, or picked at random."""
        pixels = np.arange(height * width).reshape(height, width)
        rolled = np.roll(pixels, (self._below(height), self._below(width)), (0, 1))
        rows, columns = self._divisor(height), self._divisor(width)
        blocks = self._pick(pixels, rolled).reshape(-1, rows, width // columns, columns)
        return self._pick(
            pixels.T,
            rolled,
            blocks.swapaxes(1, 2).reshape(-1, rows * columns),
            np.argsort(blocks.swapaxes(1, 2), None).reshape(1, -1),
            blocks.transpose(1, 3, 0, 2).reshape(rows * columns, -1),
            pixels.repeat(2, 1)[::-1],
            self.random.integers(0, pixels.size, (self._below(4) + 1, self._below(9) + 1)),
        )
