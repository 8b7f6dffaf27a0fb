"""Grows random models from the layers of convolutional networks."""

import math
from collections.abc import Sequence
from typing import Any, Literal, assert_never, get_args

import numpy as np

from bitdial_spec.config import WORD_BYTES, Config
from bitdial_spec.errors import BitdialError
from bitdial_spec.layers import Shape
from bitdial_spec.model import QuantizedModel

from .sequences import Sketch

Kind = Literal["conv", "linear", "depthwise", "grouped", "max", "average", "gate", "concatenate", "rearrange"]
"""The forms of layer that `random_model` can add."""

KINDS: tuple[Kind, ...] = get_args(Kind)


class MapGenerator(Sketch):
    """Grows a random model one layer at a time."""

    def __init__(self, config: Config, seed: int, elements: int) -> None:
        super().__init__(seed)
        self.config, self.elements = config, elements
        self._longest_window = min(config.scratchpad_kib, 32) * 1024 * 3 // 4
        """The most bytes in a convolution's window, which must fit on the chip together with its output."""

    def grow(self, layers: int, kinds: Sequence[str]) -> QuantizedModel:
        channels = self._pick(1, 3, self._channels(1), self._channels(1))
        most = max(self.elements // max(channels, WORD_BYTES), 1)
        pixels = min(self._pick(self._near(self.config.accumulator_depth), most, self._below(most) + 1), most)
        height = self._pick(1, *(self._below(2 * math.isqrt(pixels)) + 1 for _ in range(4)))
        name = self.input(height, max(pixels // height, 1), channels)
        for index in range(layers):
            if self._below(5) == 0:
                name = self._pick(*self.tensors)
            name = self._add(self._pick(*kinds), name, wide=index + 1 == layers and self._below(3) == 0)
        return self.model()

    def _below(self, limit: int) -> int:
        return int(self.random.integers(limit))

    def _pick(self, *choices: Any) -> Any:
        return choices[self._below(len(choices))]

    def _near(self, size: int) -> int:
        """Returns a size that is an edge case for a hardware dimension of `size`."""
        return int(self._pick(1, size - 1, size, size, size + 1, 2 * size + 1))

    def _channels(self, pixels: int) -> int:
        sizes = WORD_BYTES, self.config.columns // 2, self.config.columns, self.config.rows
        return min(self._near(self._pick(*sizes)), max(self.elements // pixels, WORD_BYTES + 1))

    def _other(self, shape: Shape, int16: bool = False) -> str:
        """Returns a tensor of this shape: usually an existing one, or else a new input or constant."""
        same = [name for name, each in self.tensors.items() if (each.shape, each.int16) == (shape, int16)]
        if same and self._below(4):
            return str(self._pick(*same))
        return str(self._pick(self.input, self.constant)(*shape, int16=int16))

    def _geometry(self, source: str) -> dict[str, Any]:
        """Returns a random kernel, stride, dilation and pads."""
        axes = []
        for size in self.shape(source)[:2]:
            kernel = self._pick(1, 2, 3, 3, 3, 5) if size > 1 else self._pick(1, 1, 1, 1, 3)
            dilation = self._pick(1, 1, 1, 2)
            reach = (kernel - 1) * dilation
            same = reach // 2, reach - reach // 2
            pads = self._pick(same, same, (0, 0), (self._below(reach + 2), self._below(reach + 2)))
            axes.append((kernel, self._pick(1, 1, 1, 1, 2, 2, 3), dilation, *pads))
        kernels, strides, dilations, before, after = zip(*axes, strict=True)
        return {"kernel": kernels, "stride": strides, "dilation": dilations, "pads": (*before, *after)}

    def _add(self, kind: Any, source: str, wide: bool) -> str:
        """Adds a layer that reads `source`, and returns its target. `wide` asks for an int32 target."""
        height, width, channels = self.shape(source)
        if channels * 4 > self._longest_window:  # Too many channels for most kinds, so reduce them.
            return self.conv(source, self._channels(height * width), wide=wide)
        match kind:
            case "conv" | "linear" | "depthwise" | "grouped":
                return self._add_conv(kind, source, wide)
            case "max":
                return self.max_pool(source, **self._pool_arguments(source, wide))
            case "average":
                return self.average_pool(source, **self._pool_arguments(source, wide))
            case "gate":
                return self._add_gate(source, wide)
            case "concatenate":
                return self._add_concatenation(source)
            case "rearrange":
                indices = self._index(height), self._index(width), self._index(channels, channels=True)
                return self.gather((source, *indices))
            case _:
                raise BitdialError(f"there is no kind of layer named {kind!r}")

    def _add_conv(
        self, kind: Literal["conv", "linear", "depthwise", "grouped"], source: str, wide: bool
    ) -> str:
        channels, geometry = self.shape(source)[2], self._geometry(source)
        if kind == "linear":
            geometry = self._global_geometry(source)
        window_bytes = math.prod(geometry["kernel"]) * (channels + 3 * WORD_BYTES)
        if kind != "depthwise" and window_bytes > self._longest_window:
            geometry["kernel"] = 1
        size = self._window(source, **geometry)[1]
        match kind:
            case "conv" | "linear":
                groups, outputs = 1, self._channels(math.prod(size))
            case "depthwise":
                groups, outputs = channels, channels * self._pick(1, 1, 1, 2)
            case "grouped":
                groups = self._pick(2, 3)
                each = self._pick(2, WORD_BYTES, WORD_BYTES + 1, 2 * WORD_BYTES)
                source = source if channels % groups == 0 else self.conv(source, groups * each)
                outputs = groups * self._channels(groups * math.prod(size))
            case _:
                assert_never(kind)
        options = self._options((size[0], size[1], outputs), wide)
        options["by_channel"] = self._aside().random() < 2 / 3
        return self.conv(source, outputs, groups=groups, pinned=self._below(4) == 0, **geometry, **options)

    def _pool_arguments(self, source: str, wide: bool) -> dict[str, Any]:
        """Returns a random window, which is global one time in four, and random options for a pool."""
        geometry = self._geometry(source)
        if self._below(4) == 0:
            geometry = self._global_geometry(source)
        height, width = self._window(source, **geometry)[1]
        return geometry | self._options((height, width, self.shape(source)[2]), wide)

    def _add_gate(self, source: str, wide: bool) -> str:
        height, width, channels = self.shape(source)
        self._geometry(source)  # A gate has no window, but drawing one keeps each seed's model the same.
        options = self._options(self.shape(source), wide)
        gate = self._other((1, 1, channels)) if self._below(2) else self.average_pool(source, (height, width))
        return self.gate(source, gate, **options)

    def _add_concatenation(self, source: str) -> str:
        height, width, channels = self.shape(source)
        axis = self._pick(0, 1, 2, 2, 2)
        length = self._channels(height * width) if axis == 2 else self._below(3) + 1
        height, width, channels = (length if a == axis else n for a, n in enumerate(self.shape(source)))
        names = [source, self._other((height, width, channels), self.tensors[source].int16), source][
            : self._pick(2, 2, 3)
        ]
        return self.concatenate(names, axis)

    def _global_geometry(self, source: str) -> dict[str, Any]:
        return {"kernel": self.shape(source)[:2], "stride": 1, "dilation": 1, "pads": 0}

    def _options(self, shape: Shape, wide: bool) -> dict[str, Any]:
        """Returns random requantization options for a target of this shape."""
        return {
            "residual": self._other(shape) if self._below(3) == 0 else None,
            "clamp": self._below(3) == 0,
            "lookup": self._below(3) == 0,
            "wide": wide,
        }

    def _index(self, size: int, channels: bool = False) -> Any:
        """Returns random indices into an axis: all of it, or a slice, a reversal, a padding, a shuffle or a
        resize.
        """
        whole, first = np.arange(size), self._below(size)
        padded = np.pad(
            whole, (self._pick(0, 1, WORD_BYTES if channels else 2), self._below(3)), constant_values=-1
        )
        choices = [whole, whole, whole[first:], whole[first % 2 :: 2], whole[::-1], padded]
        if channels:
            return self._pick(
                *choices, whole[first // WORD_BYTES * WORD_BYTES :], self.random.permutation(size)
            )
        return self._pick(*choices, whole.repeat(2), np.arange(size * 3 // 2) * 2 // 3)
