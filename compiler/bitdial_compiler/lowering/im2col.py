"""im2col: copies a kernel's taps side by side, where that saves the array more cycles than the copy takes.

One pass reads consecutive words, so a dilated kernel, a group or a short kernel row leaves some of the
array's rows idle.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bitdial_spec.config import WORD_BYTES
from bitdial_spec.isa import Compute
from bitdial_spec.layers import Conv, Finish, Window

from ..ir import Axis, ceil_div, field_limit
from ..perf.instruction_cycles import DRAIN_CYCLES, bandwidth
from .builder import Builder, Value, pad_to, window_along, window_axes
from .passes import quickest
from .shuffle import select_bytes

WORTHWHILE = 0.97
"""The copy must cut a layer's cycles to this fraction or less, since it also takes room on the chip."""
ROOM = 4
"""The scratchpad must be able to hold this many lines of the copy."""


class ArrayOperands(NamedTuple):
    """A convolution in the form that the array runs it. Weights for bytes that only pad a word
    have code 0.
    """

    source: Value
    window: Window
    weights: NDArray[np.int8]


class _Split(NamedTuple):
    """A window divided in two: the taps that are `copied` side by side, and those `left` for the array."""

    copied: Window
    left: Window
    copy: Value


def longest_run(rows: Axis, columns: Axis, words: int) -> tuple[Axis, Axis, int]:
    """Merges taps that are adjacent in memory into one run, and returns the new axes and the run's words.

    Longer runs are better, because only the last pass of a run leaves rows of the array idle.
    """
    longest = field_limit("run")
    if columns.dilation == words and columns.taps * words <= longest:
        columns, words = columns._replace(taps=1), columns.taps * words
    whole_rows = columns.positions == columns.taps == 1 and (columns.origin, words) == (0, columns.extent)
    if whole_rows and rows.taps > 1 and rows.dilation == 1 and rows.taps * words <= longest:
        scaled = (value * words for value in (rows.origin, rows.stride, rows.extent))
        lengthwise = dict(zip(("origin", "stride", "extent"), scaled, strict=True))
        return Axis(), rows._replace(taps=1, **lengthwise), rows.taps * words
    return rows, columns, words


def array_operands(builder: Builder, conv: Conv, source: Value, target: Value) -> ArrayOperands:
    """Returns the operands for the array, after adding a stage that copies the taps if that is faster.

    In each pixel of the copy, all the taps of a group are together.
    """
    window, weights = conv.window, conv.weights
    words, groups = ceil_div(weights.shape[3], WORD_BYTES), conv.groups
    splits = [
        _split(conv, source, target, axes)
        for axes in ((False, False), (True, False), (False, True), (True, True))
        if not (axes[1] and groups > 1 and window.stride[1] > 1)
    ]
    split = min(splits, key=lambda split: _cycles(builder, split, conv, target))
    taps, copy = math.prod(split.copied.kernel), split.copy
    if taps == 1:
        return ArrayOperands(source, window, weights)

    rows, columns = window_axes(source, copy, split.copied)
    # The groups of a row are evenly spaced in both buffers, so they can be treated as its pixels.
    columns = columns._replace(
        positions=groups * copy.width, stride=columns.stride // groups, target_step=taps * words
    )
    pieces = []
    for tap, (i, j) in enumerate(itertools.product(range(rows.taps), range(columns.taps))):
        axes = (
            rows._replace(origin=rows.origin + i * rows.dilation, taps=1),
            columns._replace(origin=columns.origin + j * columns.dilation, taps=1, target=tap * words),
        )
        pieces += select_bytes(builder, source, axes, np.arange(words * WORD_BYTES))
    builder.add(conv.name, copy, builder.requantized(pieces, Finish(zero_point=source.zero_point), copy))
    outputs, (height, width) = len(weights), split.left.kernel
    weights = pad_to(weights, 3, WORD_BYTES).reshape(outputs, height, rows.taps, width, columns.taps, -1)
    return ArrayOperands(copy, split.left, weights.swapaxes(2, 3).reshape(outputs, height, width, -1))


def _split(conv: Conv, source: Value, target: Value, axes: tuple[bool, bool]) -> _Split:
    """Returns the split that copies the vertical taps if `axes[0]` is set, and the horizontal if `axes[1]`
    is.
    """
    window = conv.window
    copied, left = window_along(window, *axes), window_along(window, not axes[0], not axes[1])
    height, width = (target if axes[0] else source).height, (target if axes[1] else source).width
    shape = height, width, math.prod(copied.kernel) * source.pixel_words * WORD_BYTES
    return _Split(copied, left, Value.new(f"{conv.source}, im2col", shape, source.zero_point))


def _cycles(builder: Builder, split: _Split, conv: Conv, target: Value) -> float:
    """Estimates a convolution's cycles with this split, including those of the copy."""
    config, copy, taps = builder.config, split.copy, math.prod(split.copied.kernel)
    rows, columns, run = longest_run(*window_axes(copy, target, split.left), copy.pixel_words // conv.groups)
    shape = builder.array_shape(conv, run, rows.taps * columns.taps, target.height * target.width)
    computing = conv.groups * quickest(shape, config)[0]
    if taps == 1:
        return computing
    if ROOM * (copy.row_words if copy.height > 1 else copy.pixel_words) > config.scratchpad_words:
        return math.inf
    tap_bytes = copy.channels // conv.groups // taps
    writing = copy.height * copy.width * conv.groups * ceil_div(tap_bytes, config.lanes)
    fetching = (Compute.WORDS + tap_bytes) * WORD_BYTES / bandwidth(config)
    return (computing + taps * (writing + fetching) + DRAIN_CYCLES) / WORTHWHILE
