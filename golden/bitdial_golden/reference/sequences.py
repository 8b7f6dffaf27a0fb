"""The exact sums of the layers that multiply two activations as matrices, or interpolate."""

import torch

from bitdial_spec.layers import Interpolate, MatMul

from .convolution import FLOAT32_INTEGERS

TERMS_PER_PRODUCT = FLOAT32_INTEGERS // (128 * 255)
"""A float32 matrix product of this many terms is exact."""


def matmul_sums(layer: MatMul, x: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """Returns the sums in float64. Both operands are codes less their zero points."""

    def by_head(joined: torch.Tensor) -> torch.Tensor:
        return joined.float().unflatten(3, (layer.heads, -1)).movedim(3, 2)

    if layer.transposed:
        left, right = by_head(x), by_head(other).mT
    else:
        left, right = x.float().unflatten(1, (-1, layer.heads)), by_head(other)
    pieces = zip(left.split(TERMS_PER_PRODUCT, 4), right.split(TERMS_PER_PRODUCT, 3), strict=True)
    first, *rest = ((a @ b).double() for a, b in pieces)
    sums = sum(rest, first).mul_(2)
    return sums.flatten(1, 2) if layer.transposed else sums.movedim(2, 3).flatten(3)


def interpolated_sums(layer: Interpolate, x: torch.Tensor) -> torch.Tensor:
    """Returns the sums, given the source's codes less their zero point."""
    x = x.movedim(layer.axis + 1, 3)
    first, weight = torch.tensor(layer.first).long(), torch.tensor(layer.weight).int()
    sums = 2 * ((256 - weight) * x[..., first] + weight * x[..., first + (weight > 0)])
    return sums.movedim(3, layer.axis + 1).contiguous()
