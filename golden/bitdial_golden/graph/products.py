"""The float layers that multiply two activations, as matrices or element by element."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import final

from torch import Tensor

from bitdial_spec import layers as integer
from bitdial_spec.errors import BitdialError
from bitdial_spec.layers import Shape
from bitdial_spec.layers.rows import fine_scale

from .layers import FusingLayer, Link, Quantizer, Range, covering_range
from .rows import FINE_REACH, AffineLayer, join_heads, split_heads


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

    needs_row_unit = True

    @property
    def operands(self) -> list[str]:
        return [self.source, self.other]

    def compute(self, values: Mapping[str, Tensor], shape: Shape) -> Tensor:
        source, other = values[self.source], split_heads(values[self.other], self.heads)
        if self.transposed:
            return split_heads(source * self.factor, self.heads) @ other.mT
        return join_heads(source @ other, self.heads) * self.factor

    def links(self, shapes: Mapping[str, Shape]) -> list[Link]:
        passes = not self.transposed and self.other != self.source
        return [Link.by_channel(self.other, shapes[self.other][2])] if passes else []

    def sum_range(self, operands: Sequence[Range]) -> Range:
        raise BitdialError(f"calibration data is needed for the range of layer {self.name!r}")

    def quantize(self, quantizer: Quantizer) -> integer.Layer:
        # The integer sum is twice the product, so the factor halves it.
        factor = self.factor * quantizer.rescaling(self.source) * quantizer.scale(self.other) / 2
        return integer.MatMul(
            name=self.name,
            source=self.source,
            other=self.other,
            target=self.target,
            heads=self.heads,
            transposed=self.transposed,
            factor=quantizer.factor(factor),
            finish=quantizer.requantization(),
        )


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
        (low, high), other = operands
        return self.scaled_range(covering_range((low * end, high * end) for end in other))

    def quantize(self, quantizer: Quantizer) -> integer.Layer:
        unit = math.prod(fine_scale(quantizer.tensor(name)) for name in self.operands) * 2**15
        rescale = self.rescale(quantizer, unit, FINE_REACH**2 / 2**15, divides=False)
        return integer.Product(
            name=self.name, source=self.source, other=self.other, target=self.target, rescale=rescale
        )
