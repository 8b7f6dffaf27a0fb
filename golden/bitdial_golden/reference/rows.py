"""The layers of the row unit in exact integers, as `bitdial_spec.layers.rows` defines them."""

from collections.abc import Mapping
from typing import assert_never

import torch

from bitdial_spec.layers import Divide, Exp, Norm, Product, Rescale, RowLayer, Tensor
from bitdial_spec.layers.rows import EXP_TABLE, MAX_ROW_SHIFT, OPERAND_BITS

type Fraction = tuple[torch.Tensor, torch.Tensor]
"""The specification's b and e, which stand for `b / 2^(15 + e)`."""


def row_codes(
    layer: RowLayer, tensors: Mapping[str, Tensor], live: Mapping[str, torch.Tensor]
) -> torch.Tensor:
    """Returns the codes of a layer's target, given those of the `live` tensors."""

    def fine(name: str) -> torch.Tensor:
        codes = live[name].to(torch.int64, copy=True)
        return codes if tensors[name].int16 else codes.sub_(tensors[name].zero_point).mul_(256)

    a, none = fine(layer.source), torch.tensor(0)
    match layer:
        case Exp():
            t = a.sub_(a.amax(3, keepdim=True)).mul_(-layer.factor.multiplier) >> layer.factor.shift
            # Eight halvings leave nothing of any entry, so every larger t gives the same code.
            steps = torch.arange(8 * len(EXP_TABLE) + 1)
            codes = ((torch.tensor(EXP_TABLE)[steps % len(EXP_TABLE)] >> steps // len(EXP_TABLE)) + 1) >> 1
            return codes.to(torch.int8).take(t.clamp_(max=len(steps) - 1))
        case Norm(kind="none"):
            b, e = torch.tensor(1 << 15), none
        case Norm():
            a, axes = a.unflatten(3, (layer.groups or 1, -1)), (1, 2, 4) if layer.groups else (4,)
            if layer.kind == "standard":
                count = layer.count(tensors[layer.source])
                a -= (a.sum(axes, keepdim=True) + count // 2) // count
            b, e = _reciprocal_root((a * a).sum(axes, keepdim=True) + layer.epsilon)
        case Divide():
            sums = live[layer.weights].view(torch.uint8).sum(3).unflatten(1, (-1, layer.heads))
            b, e = _reciprocal(sums.mT[..., None].clamp(min=1))
            a = a.unflatten(3, (layer.heads, -1))
        case Product():
            b, e = fine(layer.other), none
        case _:
            assert_never(layer)
    return _rescaled(a.mul_(b), e, layer.rescale, tensors[layer.target])


def _reciprocal(v: torch.Tensor) -> Fraction:
    e = _bit_length(v)
    return ((1 << 30) - 1) // _shifted(v, 15 - e), e


def _reciprocal_root(v: torch.Tensor) -> Fraction:
    e = (_bit_length(v) + 1) // 2
    # The argument has 30 bits, so its float64 root never rounds up to a whole number.
    return ((1 << 30) - 1) // _shifted(v, 30 - 2 * e).double().sqrt().long(), e


def _bit_length(v: torch.Tensor) -> torch.Tensor:
    return torch.bucketize(v.contiguous(), 1 << torch.arange(63), right=True)


def _shifted(v: torch.Tensor, left: torch.Tensor) -> torch.Tensor:
    return v << left.clamp(min=0) >> (-left).clamp(min=0)


def _rescaled(product: torch.Tensor, e: torch.Tensor, rescale: Rescale, target: Tensor) -> torch.Tensor:
    """Returns the codes for `a * b`, which it overwrites. Its channels may be split into groups."""
    limit = 1 << (OPERAND_BITS - 1)
    x = product.bitwise_right_shift_((e + rescale.shift).clamp(0, MAX_ROW_SHIFT)).clamp_(-limit, limit - 1)
    x = x.flatten(3).mul_(torch.tensor(rescale.gain)).add_(1 << (rescale.gain_shift - 1))
    x.bitwise_right_shift_(rescale.gain_shift).add_(torch.tensor(rescale.offset))
    x.clamp_(256 * rescale.low, 256 * rescale.high + 255)
    return x.to(torch.int16) if target.int16 else x.bitwise_right_shift_(8).to(torch.int8)
