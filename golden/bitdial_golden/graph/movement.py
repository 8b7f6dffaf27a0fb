"""The float layers that rearrange or resample a tensor's elements."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import final

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bitdial_spec import layers as integer
from bitdial_spec.layers import Shape

from .layers import FusingLayer, Link, Quantizer, Range
from .rows import UnfusedLayer


@final
@dataclass(frozen=True, kw_only=True, eq=False)
class Permute(UnfusedLayer):
    """Pixel p of the target is pixel `index[p]` of the source, counting row by row."""

    index: NDArray[np.int32] | None = None
    """Without one, the elements keep their order and only the shape changes."""

    copies_values = True
    shares_qparams = True
    tight_range = True

    @property
    def int16_operands(self) -> list[str]:
        return self.operands

    def links(self, shapes: Mapping[str, Shape]) -> list[Link]:
        before, after = shapes[self.source][2], shapes[self.target][2]
        elements = np.arange(math.lcm(before, after))
        return [Link(self.source, elements % before, elements % after)]

    def passes_shifts(self, shapes: Mapping[str, Shape]) -> bool:
        return True

    def compute(self, values: Mapping[str, Tensor], shape: Shape) -> Tensor:
        x = values[self.source]
        if self.index is not None:
            x = x.flatten(1, 2).index_select(1, torch.tensor(self.index, device=x.device))
        return x.reshape(len(x), *shape)

    def sum_range(self, operands: Sequence[Range]) -> Range:
        return operands[0]

    def quantize(self, quantizer: Quantizer) -> integer.Layer:
        return integer.Permute(name=self.name, source=self.source, target=self.target, index=self.index)


@final
@dataclass(frozen=True, kw_only=True, eq=False)
class Transpose(UnfusedLayer):
    """Turns (H, W, C) into (H, C, W)."""

    copies_values = True
    shares_qparams = True
    needs_row_unit = True
    tight_range = True

    def compute(self, values: Mapping[str, Tensor], shape: Shape) -> Tensor:
        return values[self.source].mT

    def sum_range(self, operands: Sequence[Range]) -> Range:
        return operands[0]

    def quantize(self, quantizer: Quantizer) -> integer.Layer:
        return integer.Transpose(name=self.name, source=self.source, target=self.target)


@final
@dataclass(frozen=True, kw_only=True, eq=False)
class Interpolate(FusingLayer):
    """One axis of a bilinear resize: position i is `x[first[i]] * (1 - w) + x[first[i] + 1] * w`."""

    axis: int
    """0 for rows, and 1 for columns."""
    first: NDArray[np.int32]
    weight: NDArray[np.float64]
    """Each position's w, from 0 to below 1. It is 0 where `first` is the source's last position."""

    passes_gains = True
    tight_range = True

    def compute(self, values: Mapping[str, Tensor], shape: Shape) -> Tensor:
        x, axis = values[self.source], self.axis + 1
        first = torch.tensor(self.first, device=x.device)
        second = (first + 1).clamp(max=x.shape[axis] - 1)
        weight = x.new_tensor(self.weight).view(-1, *[1] * (3 - axis))
        return x.index_select(axis, first).lerp(x.index_select(axis, second), weight)

    def sum_range(self, operands: Sequence[Range]) -> Range:
        return operands[0]

    def passes_shifts(self, shapes: Mapping[str, Shape]) -> bool:
        return True

    def quantize(self, quantizer: Quantizer) -> integer.Layer:
        first, weight = np.divmod(self.first * 256.0 + np.rint(self.weight * 256), 256)
        return integer.Interpolate(
            name=self.name,
            source=self.source,
            target=self.target,
            axis=self.axis,
            first=first.astype(np.int32),
            weight=weight.astype(np.uint8),
            factor=quantizer.factor(quantizer.rescaling(self.source) / 512),
            finish=quantizer.requantization(),
        )
