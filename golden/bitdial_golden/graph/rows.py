"""The float layers that work on a row at a time: normalization, and the two halves of a softmax."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, final

from torch import Tensor

from bitdial_spec import layers as integer
from bitdial_spec.layers import Shape

from .elementwise import Finish
from .layers import BaseLayer, Quantizer, Range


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
class AffineLayer(UnfusedLayer):
    """A layer that ends with a gain and an offset for each channel."""

    gain: Tensor
    """float32, one for each channel, of either sign."""
    offset: Tensor

    @abstractmethod
    def unscaled(self, values: Mapping[str, Tensor]) -> Tensor:
        """Returns what the gains are applied to."""

    def compute(self, values: Mapping[str, Tensor], shape: Shape) -> Tensor:
        x = self.unscaled(values)
        return self.offset.to(x).addcmul(x, self.gain.to(x))


@final
@dataclass(frozen=True, kw_only=True, eq=False)
class Norm(AffineLayer):
    """`normalized(source) * gain + offset`."""

    kind: Literal["standard", "rms", "none"]
    """`standard` subtracts the mean and divides by the deviation, `rms` divides by the root mean square, and
    `none` does neither.
    """
    groups: int = 0
    """With 0, a statistic is over one pixel's channels. Otherwise, it is over all of one group's pixels."""
    epsilon: float = 0.0

    def unscaled(self, values: Mapping[str, Tensor]) -> Tensor:
        x = values[self.source]
        if self.kind == "none":
            return x
        x, axes = x.unflatten(3, (self.groups or 1, -1)), (1, 2, 4) if self.groups else (4,)
        if self.kind == "standard":
            x = x - x.mean(axes, keepdim=True)
        return (x * (x.square().mean(axes, keepdim=True) + max(self.epsilon, 1e-30)).rsqrt()).flatten(3)

    def sum_range(self, operands: Sequence[Range]) -> Range:
        raise NotImplementedError

    def quantize(self, quantizer: Quantizer) -> integer.Layer:
        raise NotImplementedError


@final
@dataclass(frozen=True, kw_only=True, eq=False)
class Exp(UnfusedLayer):
    """`exp(x - max x)` over each pixel's channels: a softmax before its division."""

    tight_range = True

    def compute(self, values: Mapping[str, Tensor], shape: Shape) -> Tensor:
        x = values[self.source]
        return (x - x.amax(3, keepdim=True)).exp()

    def sum_range(self, operands: Sequence[Range]) -> Range:
        return 0.0, 1.0

    def quantize(self, quantizer: Quantizer) -> integer.Layer:
        raise NotImplementedError


@final
@dataclass(frozen=True, kw_only=True, eq=False)
class Divide(UnfusedLayer):
    """Divides each head of a (B, M, heads * N) source by the sum over the channels of its `weights`.

    `weights` is the target of an `Exp`, (B * heads, M, K). For a softmax, it is the source too.
    """

    weights: str
    heads: int = 1

    @property
    def operands(self) -> list[str]:
        return [self.source, self.weights]

    def compute(self, values: Mapping[str, Tensor], shape: Shape) -> Tensor:
        sums = join_heads(values[self.weights].sum(3, keepdim=True), self.heads)
        return (values[self.source].unflatten(3, (self.heads, -1)) / sums[..., None]).flatten(3)

    def sum_range(self, operands: Sequence[Range]) -> Range:
        return operands[0]  # The weights sum to at least 1.

    def quantize(self, quantizer: Quantizer) -> integer.Layer:
        raise NotImplementedError
