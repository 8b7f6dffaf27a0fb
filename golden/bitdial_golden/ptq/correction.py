"""Fits a scale, a zero point and a bias for each bit width, so that truncation disturbs the output least.

Weights are handled as (groups, channels in a group, taps).
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bitdial_spec.layers import WEIGHT_ZERO_BITS, WIDTHS

from ..graph import Conv
from .moments import Covariance
from .options import Options
from .targets import Target, grouped
from .weights import Weights, levels

ZERO_LIMIT = (1 << (WEIGHT_ZERO_BITS - 1)) - 1


class Line(NamedTuple):
    """The weights `gain * (level - zero)` that are nearest to some ideal ones."""

    zero: Tensor
    gain: Tensor
    """The gain of least squared error in the output, which shrinks the output's variance."""
    full_gain: Tensor
    """The gain that preserves the output's variance."""


class LineFitter:
    """Fits a `Line` for each channel, to any levels. `ideal` must be of about the same size as they are."""

    def __init__(self, ideal: Tensor, covariance: Covariance, options: Options) -> None:
        self._covariance, self._options = covariance, options
        ones = torch.ones_like(ideal[:, :1])
        self._with_ideal, self._with_ones = covariance.times(ideal), covariance.times(ones)
        # Names such as `ws` are covariances between two outputs: w is that of the ideal weights, l that of
        # the levels, and s that of weights that are all 1.
        self._ww, self._ws = self._dot(self._with_ideal, ideal), self._dot(self._with_ones, ideal)
        self._ss = self._dot(self._with_ones, ones)

    def fit(self, found: Tensor, zero: Tensor) -> Line:
        """Returns the line for the levels `found`. `zero` is a first guess at its whole zero point."""
        centred, ws, ss = found - zero.float(), self._ws, self._ss
        ll = self._dot(self._covariance.times_triangle(centred), centred)
        wl, ls = self._dot(self._with_ideal, centred), self._dot(self._with_ones, centred)
        moved = torch.zeros_like(zero)
        if not self._options.symmetric:
            slope = _ratio(wl - ws * ls / ss, ll - ls * ls / ss, ll)
            moved = (zero + (ls - ws / slope) / ss).round().clamp(-ZERO_LIMIT, ZERO_LIMIT) - zero
        fitted = ll - 2 * moved * ls + moved**2 * ss
        return Line(zero + moved, _ratio(wl - moved * ws, fitted, ll), _ratio(self._ww, fitted, ll).sqrt())

    def _dot(self, a: Tensor, b: Tensor) -> Tensor:
        """Returns each channel's dot product, or their mean if the layer has only one scale."""
        products = (a * b).sum(2, keepdim=True).double()
        return products if self._options.per_channel else products.mean()


def correct(conv: Conv, plain: Weights, targets: Mapping[int, Target], options: Options) -> Weights:
    """Returns weights with the codes of `plain` and with corrected tables.

    For each channel and bit width, the zero point minimises the output's error, and the scale and the bias
    give the output its target's variance and mean. A width without a target takes that of 8 bits.
    """
    shape = *grouped(conv).shape[:2], -1
    scales, zeros, biases = plain.tables()
    unit = torch.from_numpy(scales[-1]).view(shape).clone()
    fitters = {
        width: LineFitter((target.weights / unit).float(), target.covariance, options)
        for width, target in targets.items()
    }
    for row, width in enumerate(WIDTHS):
        if conv.given and width == 8:
            continue
        source = width if width in targets else 8
        target, found = targets[source], torch.from_numpy(levels(plain.codes, width)).reshape(shape).float()
        line = fitters[source].fit(found, torch.from_numpy(zeros[row]).view(shape))
        scale = unit * line.full_gain
        level_mean = (found - line.zero) @ target.input_mean.mT
        scales[row], zeros[row] = scale.flatten(), line.zero.flatten()
        biases[row] = (target.output_mean - scale * level_mean).flatten()
    mean_sum = targets[8].input_mean.sum(2, keepdim=True).expand(unit.shape)
    return Weights(codes=plain.codes, scale=scales, zero=zeros, bias=biases, mean_sum=np.ravel(mean_sum))


def _ratio(top: Tensor, bottom: Tensor, size: Tensor) -> Tensor:
    """Returns `top / bottom` within safe limits, or 1 where `bottom` is mere rounding error beside `size`."""
    return torch.where(bottom > 1e-5 * size, top / bottom, 1).clamp(2.0**-12, 16)
