"""Sketches the layers of convolutional networks."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bitdial_spec.layers import (
    CHANNEL_TABLES,
    FRACTION_BITS,
    MULTIPLIER_BITS,
    WIDTHS,
    AveragePool,
    Conv,
    Factor,
    Finish,
    Gate,
    Gather,
    Layer,
    MaxPool,
    Part,
    Residual,
    Shape,
    Tables,
    Tensor,
    Window,
    sources,
)
from bitdial_spec.model import QuantizedModel
from bitdial_spec.model.boundary import plain_boundary

SPREAD = 45
"""The standard deviation that every tensor's codes should have about zero, so that few of them saturate."""

Pair = int | tuple[int, int]
Pads = int | tuple[int, int, int, int]
"""One number for all sides, or (top, left, bottom, right)."""


class MapSketch:
    """Builds a model from its shapes alone. Each method adds a tensor and returns its name.

    Layers with a `Finish` take these options for it: `residual=NAME`, and the flags `clamp`, `lookup`,
    `int16` and `wide` (for an int32 target). In a convolution, `by_channel` turns a lookup table into a set.
    """

    def __init__(self, seed: int = 0) -> None:
        self.random = np.random.default_rng(seed)
        self.tensors: dict[str, Tensor] = {}
        self.layers: list[Layer] = []
        self.inputs: list[str] = []

    def shape(self, name: str) -> Shape:
        return self.tensors[name].shape

    def input(self, *shape: int, int16: bool = False, zero_point: int | None = None) -> str:
        zero_point = self._zero_point() if zero_point is None else zero_point
        self.inputs.append(self._tensor(shape, zero_point, int16=int16))
        return self.inputs[-1]

    def constant(self, *shape: int, int16: bool = False) -> str:
        zero_point, limits = self._zero_point(), np.iinfo(np.int16 if int16 else np.int8)
        codes = self.random.integers(limits.min, limits.max + 1, shape, limits.dtype)
        return self._tensor(shape, zero_point, int16=int16, constant=codes)

    def conv(
        self,
        source: str,
        channels: int,
        kernel: Pair = 1,
        stride: Pair = 1,
        pads: Pads = 0,
        dilation: Pair = 1,
        *,
        groups: int = 1,
        pinned: bool = False,
        zero_point: int | None = None,
        **options: Any,
    ) -> str:
        window, size = self._window(source, kernel, stride, pads, dilation)
        shape = channels, *window.kernel, self.shape(source)[2] // groups
        weights = self.random.integers(-128, 128, shape, np.int8)
        weight_zero = self.random.integers(-20, 21, (len(WIDTHS), channels), np.int16)
        # The standard deviation of a sum, where 148 is that of a random weight's level.
        noise = math.sqrt(weights[0].size) * 148 * SPREAD
        gains = self.random.uniform(0.5, 1, weight_zero.shape) * SPREAD / noise
        zero_point = self._zero_point() if zero_point is None else zero_point
        target, finish, centre = self._requantization((*size, channels), zero_point, **options)
        bias = (self.random.normal(0, 10, gains.shape) - centre) / gains
        fraction, exponent = np.frexp(gains)
        tables = Tables(
            multiplier=np.ldexp(fraction, MULTIPLIER_BITS).astype(np.uint16),
            shift=(MULTIPLIER_BITS - exponent).astype(np.uint8),
            bias=bias.astype(np.int32),
            weight_zero=weight_zero,
        )
        fields = {"window": window, "groups": groups, "weights": weights, "tables": tables, "pinned": pinned}
        return self._layer(Conv, target, source=source, finish=finish, **fields)

    def max_pool(
        self, source: str, kernel: Pair, stride: Pair = 1, pads: Pads = 0, dilation: Pair = 1, **options: Any
    ) -> str:
        window, size = self._window(source, kernel, stride, pads, dilation)
        gain = self.random.uniform(0.5, 1)
        # A maximum lies above the mean, so a lower zero point keeps the codes near the middle.
        zero_point = round(self.tensors[source].zero_point * gain * 0.8 - 20)
        target, finish, _ = self._requantization((*size, self.shape(source)[2]), zero_point, **options)
        return self._layer(
            MaxPool, target, source=source, window=window, finish=finish, factor=to_factor(gain)
        )

    def average_pool(
        self, source: str, kernel: Pair, stride: Pair = 1, pads: Pads = 0, dilation: Pair = 1, **options: Any
    ) -> str:
        window, size = self._window(source, kernel, stride, pads, dilation)
        gain = self.random.uniform(0.7, 1)
        zero_point = round(self.tensors[source].zero_point * gain)
        divisors = self._divisors(source, window, size, gain)
        target, finish, _ = self._requantization((*size, self.shape(source)[2]), zero_point, **options)
        return self._layer(AveragePool, target, source=source, window=window, finish=finish, **divisors)

    def gate(self, source: str, gate: str, **options: Any) -> str:
        target, finish, _ = self._requantization(self.shape(source), self._zero_point() // 4, **options)
        scale, channels = self.random.uniform(0.5, 1) / 256, self.shape(source)[2]
        # In half of all gates, each channel has its own factor.
        own = np.geomspace(scale / 4, scale * 2, channels if scale > 0.75 / 256 else 0)
        factors = {"factor": to_factor(scale), "channel_factors": tuple(map(to_factor, own))}
        return self._layer(Gate, target, source=source, gate=gate, finish=finish, **factors)

    def gather(self, *parts: tuple[str, ArrayLike, ArrayLike, ArrayLike]) -> str:
        """Adds a Gather. Each part is a source, followed by its row, column and channel indices."""
        made = []
        for source, *indices in parts:
            rows, columns, channels = (np.array(index, np.int32) for index in indices)
            factor = to_factor(float(self.random.choice([1, self.random.uniform(0.5, 1.2)])))
            made.append(Part(source=source, rows=rows, columns=columns, channels=channels, factor=factor))
        zero_point = sum(self.tensors[part.source].zero_point for part in made) * 3 // (4 * len(made))
        target = self._tensor(
            (len(rows), len(columns), len(channels)), zero_point, int16=self.tensors[source].int16
        )
        return self._layer(Gather, target, parts=tuple(made))

    def concatenate(self, names: Sequence[str], axis: int = 2) -> str:
        total = sum(self.shape(name)[axis] for name in names)
        parts, before = [], 0
        for name in names:
            indices = [np.arange(size) for size in self.shape(name)]
            after = total - before - len(indices[axis])
            indices[axis] = np.pad(indices[axis], (before, after), constant_values=-1)
            parts.append((name, indices[0], indices[1], indices[2]))
            before = total - after
        return self.gather(*parts)

    def resize(self, source: str, height: int, width: int) -> str:
        """Adds nearest-neighbour resizing."""
        rows, columns, channels = self.shape(source)
        nearest = np.arange(height) * rows // height, np.arange(width) * columns // width
        return self.gather((source, *nearest, np.arange(channels)))

    def model(self) -> QuantizedModel:
        """Returns the model. Its outputs are the tensors that no layer reads."""
        read = {name for layer in self.layers for name in sources(layer)}
        outputs = [layer.target for layer in self.layers if layer.target not in read]
        boundary = plain_boundary(
            {n: self.shape(n) for n in self.inputs}, {n: self.shape(n) for n in outputs}
        )
        return QuantizedModel(tensors=dict(self.tensors), layers=tuple(self.layers), boundary=boundary)

    def _aside(self) -> np.random.Generator:
        """Returns a generator whose use changes nothing else in the seed's model."""
        return self.random.spawn(1)[0]

    def _zero_point(self) -> int:
        return int(self.random.choice([-128, 127, *self.random.integers(-60, 60, 6)]))

    def _tensor(self, shape: Sequence[int], zero_point: int, *, int16: bool = False, **fields: Any) -> str:
        """Adds a tensor. Its real values span about -128 to 127, whether it is int8 or int16."""
        name, (height, width, channels) = f"t{len(self.tensors)}", map(int, shape)
        self.tensors[name] = Tensor(
            shape=(height, width, channels),
            scale=1 / 256 if int16 else 1.0,
            zero_point=0 if int16 else zero_point,
            int16=int16,
            **fields,
        )
        return name

    def _layer(self, kind: Any, target: str, /, **fields: Any) -> str:
        self.layers.append(kind(name=f"{kind.__name__.lower()}{len(self.layers)}", target=target, **fields))
        return target

    def _window(
        self, source: str, kernel: Pair, stride: Pair, pads: Pads, dilation: Pair
    ) -> tuple[Window, list[int]]:
        """Returns the window, and the height and width of its output."""
        k, s, d = ((n, n) if isinstance(n, int) else n for n in (kernel, stride, dilation))
        p = (pads,) * 4 if isinstance(pads, int) else pads
        size = [
            (self.shape(source)[a] + p[a] + p[a + 2] - (k[a] - 1) * d[a] - 1) // s[a] + 1 for a in range(2)
        ]
        return Window(kernel=k, stride=s, dilation=d, pads=(p[0], p[1])), [max(n, 1) for n in size]

    def _divisors(self, source: str, window: Window, size: Sequence[int], gain: float) -> dict[str, Any]:
        """Returns an average pool's divisors and factors. Each output divides by its taps inside
        the source.
        """
        divisors = []
        for axis in range(2):
            taps = np.arange(window.kernel[axis]) * window.dilation[axis] - window.pads[axis]
            read = np.arange(size[axis])[:, None] * window.stride[axis] + taps
            divisors.append(np.maximum(((read >= 0) & (read < self.shape(source)[axis])).sum(1), 1))
        return {
            "row_divisors": tuple(divisors[0].tolist()),
            "column_divisors": tuple(divisors[1].tolist()),
            "factors": {n: to_factor(gain / n) for n in np.outer(*map(np.unique, divisors)).ravel().tolist()},
        }

    def _requantization(
        self,
        shape: Sequence[int],
        zero_point: int,
        *,
        residual: str | None = None,
        clamp: bool = False,
        lookup: bool = False,
        by_channel: bool = False,
        wide: bool = False,
        int16: bool = False,
    ) -> tuple[str, Finish, float]:
        """Adds a layer's target. Returns its name, its requantization, and the typical code for a sum of
        zero.
        """
        zero_point = 0 if wide or int16 else zero_point
        added, centre = None, float(zero_point)
        if residual:
            weight = self.random.uniform(0.3, 0.7)
            added = Residual(source=residual, multiplier=int(weight * (1 << FRACTION_BITS)))
            centre -= weight * self.tensors[residual].zero_point
        low, high = (
            (self.random.integers(40, 100, 2) * (-1, 1)).tolist() if clamp and not wide else (-128, 127)
        )
        table = self.random.integers(-100, 100, 256, np.int8) if lookup and not (wide or int16) else None
        if table is not None and by_channel:
            table = np.vstack([table, self._aside().integers(-100, 100, (CHANNEL_TABLES - 1, 256), np.int8)])
        target = self._tensor(
            shape, zero_point if table is None else self._zero_point(), wide=wide, int16=int16
        )
        return target, Finish(zero_point=zero_point, low=low, high=high, residual=added, lookup=table), centre


def to_factor(value: float) -> Factor:
    fraction, exponent = math.frexp(value)
    return Factor(int(math.ldexp(fraction, MULTIPLIER_BITS)), MULTIPLIER_BITS - exponent)
