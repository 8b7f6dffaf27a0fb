"""Transposed convolutions, written as ordinary ones."""

import math
from typing import Any

import numpy as np

from bitdial_spec.host.operations import Array

from ..ir import Node, check_size, constant, reshape, transpose
from .movement import cut, spread, tile
from .spatial import Sliding, WeightQParams, conv


def conv_transpose(
    x: Node, weights: Any, bias: Any, sliding: Sliding, groups: int, qparams: WeightQParams = None
) -> Node:
    """Returns a transposed convolution. `weights` is (source channels, output channels / groups, *kernel).

    Output padding is passed as a negative pad.
    """
    weights = constant(weights, "weights")
    kernel, (stride, dilation, _) = weights.shape[2:], sliding
    weights = weights.reshape(groups, -1, *weights.shape[1:]).swapaxes(1, 2)
    weights = weights.reshape(-1, *weights.shape[2:])
    usual = len(kernel) < 3 and x.ndim == len(kernel) + 2 and x.shape[0] == 1 and min(*stride, *dilation) > 0
    if usual and math.prod(_phase_taps(kernel, sliding)) < math.prod(kernel):
        return _by_phase(x, weights, bias, sliding, groups, qparams)
    return _over_zeros(x, weights, bias, sliding, groups, qparams)


def _over_zeros(
    x: Node, weights: Array, bias: Any, sliding: Sliding, groups: int, qparams: WeightQParams
) -> Node:
    """Inserts zeros between the source's elements, and convolves that with the mirrored kernel."""
    kernel, (stride, dilation, pads) = weights.shape[2:], sliding
    for axis, step in enumerate(stride, start=x.ndim - len(kernel)):
        (length,) = check_size([(x.shape[axis] - 1) * step + 1])
        x = spread(x, np.where(np.arange(length) % step, -1, np.arange(length) // step), axis)
    reach = [(taps - 1) * gap for taps, gap in zip(kernel, dilation, strict=True)]
    margins = [(most - before, most - after) for most, (before, after) in zip(reach, pads, strict=True)]
    mirrored = np.flip(weights, tuple(range(2, weights.ndim)))
    return conv(x, mirrored, bias, Sliding([1] * len(kernel), dilation, margins), groups, qparams)


def _phase_taps(kernel: tuple[int, ...], sliding: Sliding) -> list[int]:
    """Returns, for each axis, how many neighbouring source elements can reach one output."""
    return [
        (taps - 1) * gap // step + 1
        for taps, step, gap in zip(kernel, sliding.stride, sliding.dilation, strict=True)
    ]


def _by_phase(
    x: Node, weights: Array, bias: Any, sliding: Sliding, groups: int, qparams: WeightQParams
) -> Node:
    """Convolves the source at its own size, and then moves channels into blocks of pixels.

    The outputs form blocks of `stride` elements. Those at one place in their blocks, which is their phase,
    all use the same few taps of the kernel. So each phase gets its own output channels.

    In a depthwise layer, each phase also gets its own copy of the source. The layer then stays depthwise, and
    a phase's channels lie together, so they move as whole words.
    """
    (outputs, depth, *kernel), (stride, dilation, pads) = weights.shape, sliding
    rank, counts, phases = len(kernel), _phase_taps(weights.shape[2:], sliding), math.prod(stride)
    copied = depth == 1 and outputs == groups > 1
    runs = 1 if copied else groups  # The number of runs of channels that one phase has.
    margins, crops = [], []
    for size, taps, step, gap, count, (before, after) in zip(
        x.shape[2:], kernel, stride, dilation, counts, pads, strict=True
    ):
        stop = (size - 1) * step + (taps - 1) * gap + 1 - after
        first_block, blocks = before // step, -(-stop // step)
        margins.append((count - 1 - first_block, blocks - size))
        crops.append((before - first_block * step, max(stop - first_block * step, 0)))

    # Lay the taps out at their dilation, and split each axis into the source's offset and the phase.
    laid = np.zeros(check_size((*weights.shape[:2], *np.multiply(counts, stride))), weights.dtype)
    places = (slice(0, taps * gap, gap) for taps, gap in zip(kernel, dilation, strict=True))
    laid[slice(None), slice(None), *places] = weights
    laid = laid.reshape(runs, outputs // runs, -1, *np.ravel([counts, stride], "F"))
    offset_axes, phase_axes = range(3, laid.ndim, 2), range(4, laid.ndim, 2)
    rows = np.flip(laid, tuple(offset_axes)).transpose(0, *phase_axes, 1, 2, *offset_axes)

    def by_row(values: Array) -> Array:
        return np.tile(np.broadcast_to(values, outputs).reshape(runs, -1), phases).ravel()

    y = conv(
        tile(x, (1, phases, *[1] * rank)) if copied else x,
        rows.reshape(phases * outputs, -1, *counts),
        None if bias is None else by_row(constant(bias, "bias")),
        Sliding.plain(rank)._replace(pads=margins),
        groups * phases if copied else groups,
        qparams and (by_row(qparams[0]), by_row(qparams[1])),
    )
    sizes = y.shape[2:]
    y = reshape(y, (runs, *stride, outputs // runs, *sizes))
    y = transpose(y, (0, 3, 4, 1, 5, 2) if rank == 2 else (0, 2, 3, 1))
    y = reshape(y, (1, outputs, *np.multiply(sizes, stride)))
    for axis, (start, stop) in enumerate(crops, start=2):
        y = cut(y, axis, start, stop)
    return y
