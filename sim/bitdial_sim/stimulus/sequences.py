"""Sketches the layers of transformers, and those that rearrange or resize a map."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bitdial_spec.layers import (
    Divide,
    Exp,
    Interpolate,
    MatMul,
    Norm,
    NormKind,
    Permute,
    Product,
    Rescale,
    Shape,
    Transpose,
)

from .maps import SPREAD, MapSketch, to_factor

FINE = 256
"""The fine values in one step of an int8 code."""


class Sketch(MapSketch):
    """Builds a model of any kinds of layer. The row unit's layers take the flags `int16` and `clamp`."""

    def centred(self, source: str, channels: int, **options: Any) -> str:
        """Adds a 1x1 convolution whose target has a zero point of 0, as a MatMul's source must."""
        return self.conv(source, channels, zero_point=0, **options)

    def matmul(self, source: str, other: str, heads: int = 1, *, transposed: bool, **options: Any) -> str:
        (_, rows, terms), (batch, count, channels) = self.shape(source), self.shape(other)
        shape = (batch * heads, rows, count) if transposed else (batch, rows, channels)
        terms //= heads if transposed else 1
        # Apart from their noise, the sums share the other's mean, which is not zero.
        size = 2 * math.sqrt(terms) * (SPREAD + abs(self.tensors[other].zero_point))
        factor = to_factor(self.random.uniform(0.4, 0.8) / size)
        target, finish, _ = self._requantization(shape, self._zero_point() // 4, **options)
        fields = {"heads": heads, "transposed": transposed, "factor": factor, "finish": finish}
        return self._layer(MatMul, target, source=source, other=other, **fields)

    def exp(self, source: str) -> str:
        # Scores that lie one standard deviation apart differ by a factor of 2 to 8.
        factor = to_factor(128 * self.random.uniform(1, 3) / (SPREAD * FINE))
        return self._layer(Exp, self._tensor(self.shape(source), 0), source=source, factor=factor)

    def divide(self, source: str, weights: str, heads: int = 1, **options: bool) -> str:
        typical_sum = 127 * (1 + self.shape(weights)[2] / 10)
        # No value of u is above 2^15 / 127, but nearly all are far below it.
        reach = min(4 * (1 << 15) / typical_sum, (1 << 15) / 127)
        target, rescale = self._rescale(source, SPREAD * FINE / typical_sum, reach, True, **options)
        return self._layer(Divide, target, source=source, weights=weights, heads=heads, rescale=rescale)

    def softmax(self, source: str, **options: bool) -> str:
        weights = self.exp(source)
        return self.divide(weights, weights, **options)

    def attention(
        self,
        query: str,
        key: str,
        value: str,
        heads: int = 1,
        *,
        int16: bool = False,
        mask: str | None = None,
    ) -> str:
        """Adds attention. `query` needs a zero point of 0, and `int16` is the type of the scores."""
        weights = self.exp(self.matmul(query, key, heads, transposed=True, int16=int16, residual=mask))
        return self.divide(self.matmul(weights, value, heads, transposed=False, int16=True), weights, heads)

    def norm(self, source: str, kind: NormKind = "standard", groups: int = 0, **options: bool) -> str:
        shape = self.shape(source)
        count = math.prod(shape) // groups if groups else shape[2]
        typical, reach = (SPREAD * FINE, 1 << 16) if kind == "none" else (count**-0.5, 1)
        target, rescale = self._rescale(source, typical, reach, kind != "none", **options)
        epsilon = int(self.random.choice([1, count * 1000, count * FINE**2]))
        fields = {"kind": kind, "groups": groups, "epsilon": epsilon, "rescale": rescale}
        return self._layer(Norm, target, source=source, **fields)

    def product(self, source: str, other: str, **options: bool) -> str:
        sizes = (FINE * (SPREAD + abs(self.tensors[name].zero_point)) for name in (source, other))
        target, rescale = self._rescale(source, math.prod(sizes) / (1 << 15), 1 << 17, False, **options)
        return self._layer(Product, target, source=source, other=other, rescale=rescale)

    def permute(self, source: str, index: ArrayLike) -> str:
        """Adds a Permute. `index` is (height, width), and holds the source's pixel for each position."""
        index = np.array(index, np.int32)
        target = self._like(source, (index.shape[0], index.shape[1], self.shape(source)[2]))
        return self._layer(Permute, target, source=source, index=index.ravel())

    def reshape(self, source: str, height: int, width: int) -> str:
        channels = math.prod(self.shape(source)) // (height * width)
        return self._layer(Permute, self._like(source, (height, width, channels)), source=source)

    def transpose(self, source: str) -> str:
        height, width, channels = self.shape(source)
        return self._layer(Transpose, self._like(source, (height, channels, width)), source=source)

    def interpolate(self, source: str, axis: int, size: int, *, corners: bool = False, **options: Any) -> str:
        """Adds one axis of a bilinear resize, with aligned corners if `corners`."""
        shape = list(self.shape(source))
        before, shape[axis] = shape[axis], size
        places = (
            np.linspace(0, before - 1, size) if corners else (np.arange(size) + 0.5) * before / size - 0.5
        )
        first, weight = np.divmod(np.rint(places.clip(0, before - 1) * 256).astype(np.int32), 256)
        gain = self.random.uniform(0.7, 1)
        zero_point = round(self.tensors[source].zero_point * gain)
        target, finish, _ = self._requantization(shape, zero_point, **options)
        fields = {"axis": axis, "first": first, "weight": weight.astype(np.uint8), "finish": finish}
        return self._layer(Interpolate, target, source=source, factor=to_factor(gain / 512), **fields)

    def _like(self, source: str, shape: Shape) -> str:
        return self._tensor(shape, self.tensors[source].zero_point, int16=self.tensors[source].int16)

    def _rescale(
        self,
        source: str,
        typical: float,
        reach: float,
        divides: bool,
        int16: bool = False,
        clamp: bool = False,
    ) -> tuple[str, Rescale]:
        """Adds a row layer's target. Returns it, and constants that take a `typical` u to about SPREAD."""
        target = self._tensor(self.shape(source), self._zero_point() // 4, int16=int16)
        count = self.shape(source)[2] if self.random.random() < 0.75 else 1
        gain = self.random.uniform(0.5, 1, count) * self.random.choice([-1, 1, 1], count) * SPREAD / typical
        low, high = (self.random.integers(40, 100, 2) * (-1, 1)).tolist() if clamp else (-128, 127)
        offset, tensor = self.random.normal(0, 10, count), self.tensors[target]
        return target, Rescale.fit(gain, offset, reach, tensor, divides=divides, low=low, high=high)
