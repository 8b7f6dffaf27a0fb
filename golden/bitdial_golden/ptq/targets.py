"""Refits a layer's float weights to the inputs that each bit width really receives.

The layers before it are rounded already, so those inputs differ from the float network's. The refitted
weights make up for as much of that as a linear layer can. They are (groups, channels in a group, taps).
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..graph import Conv
from .moments import DAMPING, Covariance, cholesky, chunks, tap_covariance, tap_means
from .streams import FLOAT, Patches

RIDGE = 0.04
"""The pull towards the float weights, as a fraction of the taps' mean variance."""

MAX_CHANGE = 8
"""A narrow width's weights change by at most this many times the channel's largest weight at 8 bits."""

CLOSE_WIDTH = 4
"""Widths of at least this many bits receive nearly the same inputs, so they share one covariance."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Target:
    """What a layer should compute at one bit width."""

    weights: Tensor
    covariance: Covariance
    """That of the inputs, regularised."""
    input_mean: Tensor
    """The real mean of each tap, as (groups, 1, taps)."""
    output_mean: Tensor
    """The mean that each channel's sum should have, with its bias, as (groups, channels in a group, 1)."""
    emphasis: float = 1
    """Scales the usual importance of this width's error."""


def refit(
    conv: Conv,
    patches: Patches,
    widths: Sequence[int],
    keep_weights: bool,
    keep_widest: bool = False,
    damping: float = DAMPING,
) -> dict[int, Target]:
    """Returns the target for each width, from 8 down.

    With `keep_weights`, only the bias is refitted. With `keep_widest`, nothing is refitted for 8 bits.
    """
    weights, scale = grouped(conv), patches.qparams.scale
    means = {width: tap_means(patches, width) for width in widths}
    close = min(width for width in widths if width >= CLOSE_WIDTH)
    targets: dict[int, Target] = {}
    for source, sharing in itertools.groupby(widths, lambda width: min(width, close)):
        covariance = tap_covariance(patches, source, means[source]).regularised(damping)
        factors = None if keep_weights else _ridge_factors(covariance)
        for width in sharing:
            fitted, total = weights, weights.double() @ means[width].double().mT
            if width < 8 or not keep_widest:
                errors = _errors(patches, width, weights)
                total += _mean(errors, patches.split)
                if factors:
                    change = _regression(patches, width, means[width], errors, covariance, factors)
                    fitted = weights + _limited(change, targets[8].weights if targets else None)
            targets[width] = Target(
                weights=fitted,
                covariance=covariance,
                input_mean=means[width].double() * scale,
                output_mean=total * scale + conv.bias.view(total.shape),
            )
    return targets


def grouped(conv: Conv) -> Tensor:
    """Returns the layer's weights as (groups, channels in a group, taps)."""
    return conv.weights.reshape(conv.groups, len(conv.weights) // conv.groups, -1)


def _errors(patches: Patches, width: int, weights: Tensor) -> Tensor:
    """Returns what the float weights' sums lack at a width, residual included: (groups, positions, channels).

    The unit is the source's scale.
    """
    parts = [
        patches.steps(FLOAT, part).sub_(patches.steps(width, part)).contiguous() @ weights.mT
        for part in chunks(patches)
    ]
    errors = torch.cat(parts, 1)
    if patches.residuals:
        missing = (patches.residuals[FLOAT] - patches.residuals[width]) / patches.qparams.scale
        errors += missing.unflatten(1, weights.shape[:2]).movedim(1, 0)
    return errors.mul_(weights.ne(0).any(2)[:, None])  # A channel without weights stays a constant.


def _mean(errors: Tensor, split: int) -> Tensor:
    """Returns each channel's mean error, as far as it can be trusted."""
    halves = [part.sum(1)[..., None] / errors.shape[1] for part in errors.tensor_split([split], 1)]
    return _trusted(halves, errors)


def _limited(change: Tensor, widest: Tensor | None) -> Tensor:
    """Scales down a change that dwarfs the channel's 8-bit weights, whose codes could not follow it."""
    if widest is None:
        return change
    room = MAX_CHANGE * widest.abs().amax(2, keepdim=True) / change.abs().amax(2, keepdim=True)
    return change * room.nan_to_num(0).clamp(max=1)


def _ridge_factors(covariance: Covariance) -> list[Tensor]:
    ridge = RIDGE * covariance.variances().mean(1, keepdim=True)
    factors = []
    for block in covariance.blocks:
        matrix = block.clone()
        matrix.diagonal(dim1=1, dim2=2).add_(ridge)
        factors.append(cholesky(matrix))
    return factors


def _regression(
    patches: Patches, width: int, mean: Tensor, errors: Tensor, covariance: Covariance, factors: list[Tensor]
) -> Tensor:
    """Returns the change in the weights that best predicts `errors` from the patches."""
    groups, count, channels = errors.shape
    centred = (errors - errors.mean(1, keepdim=True)) / count
    halves = []
    for start, stop in (0, patches.split), (patches.split, count):
        products = errors.new_zeros(groups, mean.shape[2], channels)
        for part in chunks(patches, start, stop):
            products.baddbmm_(patches.steps(width, part).sub_(mean).contiguous().mT, centred[:, part])
        whitened = [
            torch.linalg.solve_triangular(factor, products[:, taps], upper=False)
            for (taps, _), factor in zip(covariance.spans(), factors, strict=True)
        ]
        halves.append(torch.cat(whitened, 1).mT)
    # Blocks are solved separately, so each may explain the same error.
    whitened_change = _trusted(halves, errors).mT / len(factors)
    parts = [
        torch.linalg.solve_triangular(factor.mT, whitened_change[:, taps], upper=True)
        for (taps, _), factor in zip(covariance.spans(), factors, strict=True)
    ]
    return torch.cat(parts, 1).mT


def _trusted(halves: Sequence[Tensor], errors: Tensor) -> Tensor:
    """Returns the sum of an estimate's halves, which come from different samples, unless it is mostly noise.

    Their difference is noise, and their sum has as much. Once that is over half of the sum's power, the
    result shrinks, and with too few samples it is zero. Each channel is measured against its own `errors`.
    """
    sizes = errors.abs().mean(1)[..., None].clamp(min=torch.finfo(errors.dtype).tiny)
    first, second = halves
    power, noise = ((each / sizes).square().sum().item() for each in (first + second, first - second))
    return (first + second) * (min(2 * (1 - noise / power), 1) if power > noise else 0)
