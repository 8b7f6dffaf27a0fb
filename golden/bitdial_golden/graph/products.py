"""The float layers that multiply two activations, as matrices or element by element."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import final

from torch import Tensor

from bitdial_spec import layers as integer
from bitdial_spec.layers import Shape

from .layers import FusingLayer, Quantizer, Range
from .rows import AffineLayer, join_heads, split_heads


@final
@dataclass(frozen=True, kw_only=True, eq=False)
class MatMul(FusingLayer):
    """The matrix product of two activations, for each row B of the tensors and each head, times `factor`.

    If `transposed`, (B, M, heads * K) and (B, N, heads * K) give (B * heads, M, N), like queries and keys.
    Otherwise, (B * heads, M, K) and (B, K, heads * N) give (B, M, heads * N), like weights and values.
    """

    other: str
    heads: int = 1
    transposed: bool
    factor: float = 1.0
    """It must be positive."""

    @property
    def operands(self) -> list[str]:
        return [self.source, self.other]

    def compute(self, values: Mapping[str, Tensor], shape: Shape) -> Tensor:
        source, other = values[self.source], split_heads(values[self.other], self.heads)
        if self.transposed:
            return split_heads(source * self.factor, self.heads) @ other.mT
        return join_heads(source @ other, self.heads) * self.factor

    def sum_range(self, operands: Sequence[Range]) -> Range:
        raise NotImplementedError

    def quantize(self, quantizer: Quantizer) -> integer.Layer:
        raise NotImplementedError


@final
@dataclass(frozen=True, kw_only=True, eq=False)
class Product(AffineLayer):
    """`source * other * gain + offset`, element by element. The two tensors have the same shape."""

    other: str

    @property
    def operands(self) -> list[str]:
        return [self.source, self.other]

    def unscaled(self, values: Mapping[str, Tensor]) -> Tensor:
        return values[self.source] * values[self.other]

    def sum_range(self, operands: Sequence[Range]) -> Range:
        raise NotImplementedError

    def quantize(self, quantizer: Quantizer) -> integer.Layer:
        raise NotImplementedError
