"""Chooses each channel's range of weights, and then its codes.

Weights are handled as (groups, channels in a group, taps).
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from .clipping import least_squares_range
from .correction import LineFitter
from .nested import Problem, first_codes, improved_codes
from .options import Options
from .targets import Target
from .weights import levels

IMPORTANCE = {8: 3.0, 7: 2.5, 6: 2.0, 5: 1.5, 4: 1.5, 3: 0.8, 2: 1.3, 1: 1.0}
"""By bit width, the weight of its squared error in the sum that the codes minimise."""

RANGE_NOISE = 0.35
"""The weight of a rounding error relative to a clipping error, which is harder to make up for."""

TRIAL_WEIGHTS = 1 << 21
"""A layer tries as many ranges as it can without rounding more than this many weights in all."""
MAX_TRIALS = 16
TRIAL_SPREAD = 0.18
"""The ends of those ranges differ from the least-squares ones by up to this fraction."""

SWEEPS = 3
"""The number of times that every code is chosen again, given all the others."""
LARGE_LAYER = 1 << 19
"""Sweeps are slow in a layer with more weights than this. It gets one for each width below 8, at most."""


class Rounded(NamedTuple):
    """A layer's codes, and each channel's scale and zero at 8 bits as (groups, channels in a group, 1)."""

    codes: Tensor
    scale: Tensor
    zero: Tensor


def round_to_nearest(weights: Tensor, options: Options) -> Rounded:
    """Gives each weight its nearest code, in a range that clips nothing."""
    scale, zero = _scale_and_zero(*_range(weights, None, 0, options))
    return Rounded(_nearest(weights / scale + zero), scale, zero)


def round_to_targets(targets: Mapping[int, Target], options: Options, trials: int = MAX_TRIALS) -> Rounded:
    """Returns the codes that bring each bit width nearest to its target. Widths descend from 8."""
    widest = targets[8]
    importance = _importance(targets)
    noise = sum(weight * 4.0**-n for n, weight in zip(targets, importance, strict=True)) / (
        12 * sum(importance)
    )
    mass = widest.covariance.variances()[:, None] if options.weight_range == "mse" else None
    low, high = _range(widest.weights, mass, RANGE_NOISE * noise, options)
    # From here on, weights are counted in half steps of this range.
    unit, zero = _scale_and_zero(low, high)
    ideal = torch.stack([target.weights / unit for target in targets.values()])
    gains = _first_gains(ideal, zero, targets, options)
    stretch, zeros = (
        torch.stack(each, 1) for each in zip(*_trials(low, high, targets, options, trials), strict=True)
    )
    stretch /= unit[:, None]

    # Trials are rounded side by side, as further channels.
    trial_gains = (gains[:, :, None] * stretch).flatten(2, 3)
    trial_ideal = ideal[:, :, None].expand(-1, -1, stretch.shape[1], -1, -1).flatten(2, 3)
    found = [
        first_codes(each) for _, each in _problems(trial_ideal, trial_gains, zeros.flatten(1, 2), targets)
    ]
    best = torch.stack([losses for _, losses in found]).sum(0).view(stretch.shape).argmin(1, keepdim=True)
    codes = torch.cat([each for each, _ in found], 1).mT.unflatten(1, stretch.shape[1:3])
    codes, stretch, zero = (each.take_along_dim(best, 1)[:, 0] for each in (codes, stretch, zeros))

    if len(targets) > 1:
        fitters = [
            LineFitter(each, target.covariance, options)
            for each, target in zip(ideal, targets.values(), strict=True)
        ]
        zeros = zero.expand_as(gains)
        gains = gains * stretch
        for _ in range(min(SWEEPS, len(targets) - 1) if codes.numel() > LARGE_LAYER else SWEEPS):
            lines = [
                fitter.fit(_levels(codes, n), z) for n, fitter, z in zip(targets, fitters, zeros, strict=True)
            ]
            zeros = torch.stack([line.zero.expand_as(unit) for line in lines]).float()
            gains = torch.stack([line.gain.expand_as(unit) for line in lines]).float()
            for taps, problem in _problems(ideal, gains, zeros, targets):
                codes[..., taps] = improved_codes(problem, codes[..., taps].mT).mT
    return Rounded(codes, unit * stretch, zero)


def _importance(targets: Mapping[int, Target]) -> list[float]:
    return [IMPORTANCE[width] * target.emphasis for width, target in targets.items()]


def _problems(
    ideal: Tensor, gains: Tensor, zeros: Tensor, targets: Mapping[int, Target]
) -> Iterator[tuple[slice, Problem]]:
    """Yields each block's taps and its problem, in which a weight is `gain * (level - zero)`."""
    importance = gains[..., 0].square() * gains.new_tensor(_importance(targets))[:, None, None]
    for index, (taps, _) in enumerate(targets[8].covariance.spans()):
        yield (
            taps,
            Problem(
                widths=list(targets),
                covariances=[target.covariance.blocks[index] for target in targets.values()],
                ideal=(ideal[..., taps] / gains + zeros).mT.contiguous(),
                importance=importance,
            ),
        )


def _first_gains(ideal: Tensor, zero: Tensor, targets: Mapping[int, Target], options: Options) -> Tensor:
    """Returns each width's scale over the range's: the one that gives nearest codes its target's size."""
    codes, mass = _nearest(ideal[0] + zero), targets[8].covariance.variances()[:, None]
    axes = 2 if options.per_channel else (0, 1, 2)
    gains = [torch.ones_like(zero)]
    for width, wanted in list(zip(targets, ideal, strict=True))[1:]:
        sizes = [
            (each.square() * mass).sum(axes, keepdim=True) for each in (wanted, _levels(codes, width) - zero)
        ]
        gains.append((sizes[0] / sizes[1]).sqrt().nan_to_num(1, 1).clamp(2.0**-4, 16).expand_as(zero))
    return torch.stack(gains)


def _trials(
    low: Tensor, high: Tensor, targets: Mapping[int, Target], options: Options, most: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields the scales and zeros to try.

    With few weights, a channel's error depends on where they happen to fall between levels.
    """
    count = 1
    if options.weight_range == "mse" and options.per_channel and len(targets) > 1:
        count = min(max(TRIAL_WEIGHTS // targets[8].weights.numel(), 1), most)
    spread = torch.quasirandom.SobolEngine(2).draw(count + 1, dtype=low.dtype)[1:]
    for stretch in 1 + TRIAL_SPREAD * (2 * spread - 1):
        yield _scale_and_zero(low * stretch[0], high * stretch[0 if options.symmetric else 1])


def _range(weights: Tensor, mass: Tensor | None, noise: float, options: Options) -> tuple[Tensor, Tensor]:
    """Returns the lowest and the highest value that each channel's codes cover.

    `mass` is each tap's variance, as (groups, 1, taps). Without it, nothing is clipped.
    """
    rows = weights if options.per_channel else weights.reshape(1, 1, -1)
    low, high = rows.amin(2, keepdim=True).clamp(max=0), rows.amax(2, keepdim=True).clamp(min=0)
    if mass is not None:
        if not options.per_channel:
            mass = (mass / mass.mean(2, keepdim=True)).expand_as(weights).reshape(rows.shape)
        unit = (high - low).clamp(min=torch.finfo(rows.dtype).tiny)
        low, high = (end * unit for end in least_squares_range(rows / unit, mass, noise, options.symmetric))
    if options.symmetric:
        high = torch.maximum(-low, high)
        low = -high
    return low.expand(*weights.shape[:2], 1), high.expand(*weights.shape[:2], 1)


def _scale_and_zero(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """Puts a range's ends at the outermost 8-bit levels, -255 and 255. A range of 0 can have any scale."""
    scale = ((high - low) / 510).clamp(min=torch.finfo(low.dtype).tiny)
    return scale, (-(high + low) / 2 / scale).round()


def _nearest(ideal: Tensor) -> Tensor:
    return (ideal / 2).floor().clamp(-128, 127).to(torch.int8)


def _levels(codes: Tensor, width: int) -> Tensor:
    return torch.from_numpy(levels(codes.numpy(), width)).float()
