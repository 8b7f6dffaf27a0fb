"""The float layers that work on a row at a time: normalization, and the two halves of a softmax."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, final

import torch
from torch import Tensor

from bitdial_spec import layers as integer
from bitdial_spec.errors import BitdialError
from bitdial_spec.layers import Shape
from bitdial_spec.layers.rows import EPSILON_BITS, EXP_BITS, MAX_ROW_SHIFT, fine_scale

from .elementwise import Finish, QParams
from .layers import BaseLayer, Quantizer, Range, covering_range

EXP_QPARAMS = QParams(1 / 127, 0)
"""Those of every `Exp`'s target."""

FINE_REACH = 1 << 16
"""No fine value, which is what the row unit makes of a code, is this large."""


def split_heads(x: Tensor, heads: int) -> Tensor:
    """Rearranges (N, B, M, heads * K) as (N, B * heads, M, K)."""
    return x.unflatten(3, (heads, -1)).transpose(2, 3).flatten(1, 2)


def join_heads(x: Tensor, heads: int) -> Tensor:
    """Rearranges (N, B * heads, M, K) as (N, B, M, heads * K)."""
    return x.unflatten(1, (-1, heads)).transpose(2, 3).flatten(3)


@dataclass(frozen=True, kw_only=True, eq=False)
class UnfusedLayer(BaseLayer):
    """A layer that nothing can be fused into, so that its target is always its sum."""

    source: str

    finish: ClassVar[Finish] = Finish()

    @property
    def operands(self) -> list[str]:
        return [self.source]


@dataclass(frozen=True, kw_only=True, eq=False)
class RowLayer(UnfusedLayer):
    """A layer of the row unit, which reads and writes both int8 and int16."""

    needs_row_unit = True

    @property
    def int16_operands(self) -> list[str]:
        return self.operands

    @property
    def writes_int16(self) -> bool:
        return True


@dataclass(frozen=True, kw_only=True, eq=False)
class AffineLayer(RowLayer):
    """A layer that ends with a gain and an offset for each channel."""

    gain: Tensor
    """float32, of either sign: one for each channel, or one for them all."""
    offset: Tensor

    tight_range = True

    @property
    def proportional_operands(self) -> list[str]:
        """The operands for which scaling a channel scales that channel of `unscaled` alike."""
        return self.operands

    @abstractmethod
    def unscaled(self, values: Mapping[str, Tensor]) -> Tensor:
        """Returns what the gains are applied to."""

    def compute(self, values: Mapping[str, Tensor], shape: Shape) -> Tensor:
        x = self.unscaled(values)
        return self.offset.to(x).addcmul(x, self.gain.to(x))

    def scaled_range(self, unscaled: Range) -> Range:
        ends = self.offset + self.gain * self.gain.new_tensor(unscaled)[:, None]
        return covering_range([(ends.min().item(), ends.max().item())])

    def rescale(self, quantizer: Quantizer, unit: float, reach: float, *, divides: bool) -> integer.Rescale:
        """Returns the gains and offsets in integers. The row unit's u counts `unit`s, up to `reach`."""
        gain, offset = self.gain.double().numpy() * unit, self.offset.numpy()
        return integer.Rescale.fit(gain, offset, reach, quantizer.tensor(self.target), divides=divides)


@final
@dataclass(frozen=True, kw_only=True, eq=False)
class Norm(AffineLayer):
    """`normalized(source) * gain + offset`."""

    kind: integer.NormKind
    """`standard` subtracts the mean and divides by the deviation, `rms` divides by the root mean square, and
    `none` does neither.
    """
    groups: int = 0
    """With 0, a statistic is over one pixel's channels. Otherwise, it is over all of one group's pixels."""
    epsilon: float = 0.0

    @property
    def proportional_operands(self) -> list[str]:
        return self.operands if self.kind == "none" else []

    def unscaled(self, values: Mapping[str, Tensor]) -> Tensor:
        x = values[self.source]
        if self.kind == "none":
            return x
        x, axes = x.unflatten(3, (self.groups or 1, -1)), (1, 2, 4) if self.groups else (4,)
        if self.kind == "standard":
            x = x - x.mean(axes, keepdim=True)
        return (x * (x.square().mean(axes, keepdim=True) + max(self.epsilon, 1e-30)).rsqrt()).flatten(3)

    def sum_range(self, operands: Sequence[Range]) -> Range:
        if self.kind != "none":
            raise BitdialError(f"calibration data is needed for the range of layer {self.name!r}")
        return self.scaled_range(operands[0])

    def quantize(self, quantizer: Quantizer) -> integer.Layer:
        source = quantizer.tensor(self.source)
        if self.kind == "none":
            epsilon, rescale = 0, self.rescale(quantizer, fine_scale(source), FINE_REACH, divides=False)
        else:
            count = math.prod(source.shape) // self.groups if self.groups else source.shape[2]
            epsilon = min(max(round(count * self.epsilon / fine_scale(source) ** 2), 1), 2**EPSILON_BITS - 1)
            rescale = self.rescale(quantizer, math.sqrt(count), 1, divides=True)
        return integer.Norm(
            name=self.name,
            source=self.source,
            target=self.target,
            kind=self.kind,
            groups=0 if self.kind == "none" else self.groups,
            epsilon=epsilon,
            rescale=rescale,
        )


@final
@dataclass(frozen=True, kw_only=True, eq=False)
class Exp(RowLayer):
    """`exp(x - max x)` over each pixel's channels: a softmax before its division."""

    tight_range = True

    @property
    def writes_int16(self) -> bool:
        return False

    def compute(self, values: Mapping[str, Tensor], shape: Shape) -> Tensor:
        x = values[self.source]
        return (x - x.amax(3, keepdim=True)).exp()

    def sum_range(self, operands: Sequence[Range]) -> Range:
        return 0.0, 1.0

    def quantize(self, quantizer: Quantizer) -> integer.Layer:
        real = math.log2(math.e) * fine_scale(quantizer.tensor(self.source)) * 2**EXP_BITS
        nearest = quantizer.factor(real)
        excess = max(nearest.shift - MAX_ROW_SHIFT, 0)
        factor = integer.Factor(nearest.multiplier >> excess, nearest.shift - excess)
        return integer.Exp(name=self.name, source=self.source, target=self.target, factor=factor)


@final
@dataclass(frozen=True, kw_only=True, eq=False)
class Divide(AffineLayer):
    """Divides each head of a (B, M, heads * N) source by the sum over the channels of its `weights`.

    `weights` is the target of an `Exp`, (B * heads, M, K). For a softmax, it is the source too.
    """

    weights: str
    heads: int = 1
    gain: Tensor = field(default_factory=lambda: torch.ones(1, dtype=torch.float32))
    offset: Tensor = field(default_factory=lambda: torch.zeros(1, dtype=torch.float32))

    @property
    def operands(self) -> list[str]:
        return [self.source, self.weights]

    @property
    def proportional_operands(self) -> list[str]:
        return [self.source]

    def unscaled(self, values: Mapping[str, Tensor]) -> Tensor:
        sums = join_heads(values[self.weights].sum(3, keepdim=True), self.heads)
        return (values[self.source].unflatten(3, (self.heads, -1)) / sums[..., None]).flatten(3)

    def sum_range(self, operands: Sequence[Range]) -> Range:
        return self.scaled_range(operands[0])  # The weights sum to at least 1.

    def quantize(self, quantizer: Quantizer) -> integer.Layer:
        unit = fine_scale(quantizer.tensor(self.source)) / quantizer.scale(self.weights)
        reach = FINE_REACH * quantizer.scale(self.weights)  # The weights sum to at least 1.
        rescale = self.rescale(quantizer, unit, reach, divides=True)
        return integer.Divide(
            name=self.name,
            source=self.source,
            target=self.target,
            weights=self.weights,
            heads=self.heads,
            rescale=rescale,
        )
