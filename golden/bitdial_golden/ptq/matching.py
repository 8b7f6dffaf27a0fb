"""Adjusts a narrow width's scales and biases, so that the activation's output keeps its mean and variance.

A sum with the right mean and variance is not enough, since an activation rectifies its rounding noise. The
next layer's tables could undo that, but a pinned layer has only one table for all widths. A classifier is the
worst case: pooling averages the noise away, and leaves the shift.
"""

import dataclasses

import torch
from torch import Tensor

from ..graph import Conv, Finish, floating
from .moments import chunks
from .options import Options
from .streams import FLOAT, Patches
from .weights import Weights

WIDEST = 4
"""Above this many bits, there is too little noise to matter."""

MATCHED_POSITIONS = range(256, 4097)
"""How many patches to use. With fewer, the moments of an activation's output are too noisy to match."""

MAX_STRETCH = 0.5
STEPS = 3


def match_outputs(conv: Conv, weights: Weights, patches: Patches, options: Options) -> Weights:
    """Returns the weights with new scales and biases for the narrow widths in `patches`.

    Neither changes a sum by more than the sum's error, which limits the harm if a function is not monotonic.
    """
    finish = dataclasses.replace(conv.finish, residual=None)
    widths = [stream for stream in patches.rows if FLOAT < stream <= WIDEST]
    if not widths or finish == Finish() or len(patches) < MATCHED_POSITIONS[0]:
        return weights

    def output(total: Tensor) -> Tensor:
        return floating.activate(finish, floating.clamped(finish, total, {}))

    exact = real_sums(patches, FLOAT, conv.weights, conv.bias) + patches.residuals.get(FLOAT, 0)
    wanted_spread, wanted_mean = torch.std_mean(output(exact), 0)
    scales, _, biases = weights.tables()
    for width in widths:
        own = real_sums(patches, width, *map(torch.from_numpy, weights.real(width)))
        spread, mean = torch.std_mean(own, 0)
        total, centred = own + patches.residuals.get(width, 0), own - mean
        reach = (total - exact).std(0)
        limit = (reach / spread).nan_to_num(0, 0).clamp(max=MAX_STRETCH) * options.per_channel
        stretch, shift = torch.zeros_like(mean), torch.zeros_like(mean)
        for _ in range(STEPS):
            ratio = wanted_spread / output(total + stretch * centred + shift).std(0)
            stretch = ((1 + stretch) * ratio.nan_to_num(1, 1) - 1).clamp(-limit, limit)
            stretched = total + stretch * centred
            here, above = (output(stretched + (shift + step)).mean(0) for step in (0, reach))
            shift = (shift + reach * ((wanted_mean - here) / (above - here)).nan_to_num(0, 0, 0)).clamp(
                -reach, reach
            )
        scales[width - 1] *= 1 + stretch.numpy()
        biases[width - 1] += stretch.numpy() * (biases[width - 1] - mean.numpy()) + shift.numpy()
    return dataclasses.replace(weights, scale=scales, bias=biases)


def real_sums(patches: Patches, stream: int, kernel: Tensor, bias: Tensor) -> Tensor:
    """Returns a layer's real sums, without the residual, as (positions, channels)."""
    _, groups, taps = patches.rows[stream].shape
    columns = kernel.reshape(groups, -1, taps).mT
    products = torch.cat([patches.steps(stream, part) @ columns for part in chunks(patches)], 1)
    return products.movedim(0, 1).flatten(1) * patches.qparams.scale + bias
