"""Moves whole pixels: permutations, reshapes, broadcasts, and the split of attention into its heads."""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from bitdial_spec.config import WORD_BYTES, Config
from bitdial_spec.layers import Finish, Permute, Shape

from ..ir import Axis, Integers, Piece, ceil_div, round_up
from .builder import Builder, Value, pad_to
from .shuffle import select_bytes, select_channels

LINES_ON_CHIP = 8
"""The scratchpad should be able to hold this many lines of a stage's target."""


class Progression(NamedTuple):
    """Pairs of a target and a source position that both advance in even steps."""

    length: int
    target: int
    target_step: int
    source: int
    source_step: int


def progressions(targets: Integers, sources: Integers, least_step: int = 0) -> Iterator[Progression]:
    """Cuts a list of pairs into progressions.

    Within each, the target rises, and the source either stays or moves by at least `least_step`.
    """
    steps = np.diff([targets, sources])
    turns = 1 + np.flatnonzero(np.diff(steps).any(0))
    first = 0
    while first < len(targets):
        last, target_step, source_step = first, 1, 0
        if first + 1 < len(targets) and steps[0, first] > 0 and not 0 < abs(steps[1, first]) < least_step:
            turn = np.searchsorted(turns, first, "right")
            last = int(turns[turn]) if turn < len(turns) else len(targets) - 1
            target_step, source_step = steps[:, first].tolist()
        yield Progression(
            last + 1 - first, int(targets[first]), target_step, int(sources[first]), source_step
        )
        first = last + 1


def largest_divisor(number: int, most: int) -> int:
    return next(divisor for divisor in range(max(min(most, number), 1), 0, -1) if number % divisor == 0)


def lower_permute(builder: Builder, layer: Permute, *, shares: bool) -> None:
    """Adds a Permute. If `shares`, one that moves nothing gives its target the source's buffer."""
    source, target = builder.values[layer.source], builder.values[layer.target]
    pixels = np.arange(target.height * target.width)
    whole_words = source.channels % WORD_BYTES == target.channels % WORD_BYTES == 0
    if source.channels != target.channels and not whole_words:
        _regroup(builder, layer.name, source, target)
    elif shares and (layer.index is None or np.array_equal(layer.index, np.arange(source.pixels))):
        builder.values[layer.target] = target._replace(buffer=source.buffer)
    else:
        copy_pixels(builder, layer.name, source, target, pixels if layer.index is None else layer.index)


def _regroup(builder: Builder, layer: str, source: Value, target: Value) -> None:
    """Adds a reshape that changes the channels of a pixel, and so the padding between them.

    The pattern repeats after some pixels of each, so those are taken as one wide pixel.
    """
    period = math.lcm(source.channels, target.channels)

    def widened(value: Value) -> tuple[Value, Integers]:
        padded = round_up(value.channels, WORD_BYTES)
        pixel, channel = np.divmod(np.arange(period), value.channels)
        count = period // value.channels
        wide = value._replace(height=1, width=value.pixels // count, channels=count * padded)
        return wide, pixel * padded + channel

    (source, read), (target, written) = widened(source), widened(target)
    picks = np.full(target.channels, -1)
    picks[written] = read
    select_channels(builder, layer, source, picks, target)


def broadcast(builder: Builder, layer: str, source: Value, shape: Shape) -> Value:
    """Adds a stage that repeats a tensor along its rows and columns until it has `shape`."""
    target = source.like(f"{source.buffer.name}, repeated", shape)
    y, x = np.indices(shape[:2])
    copy_pixels(builder, layer, source, target, (y % source.height * source.width + x % source.width).ravel())
    return target


def split_heads(builder: Builder, layer: str, value: Value, heads: int) -> Value:
    """Returns a (B, M, heads * K) tensor as (B * heads, M, K), after adding the stages that copy it."""
    if heads == 1:
        return value
    if (value, heads) not in builder.by_head:
        split, aligned = by_head(value, heads), value
        if split.channels % WORD_BYTES:
            picks = pad_to(np.arange(value.channels).reshape(heads, -1), 1, WORD_BYTES, -1)
            aligned = select_channels(builder, layer, value, picks.ravel())
        index = np.arange(split.pixels).reshape(value.height, value.width, heads).swapaxes(1, 2)
        copy_pixels(builder, layer, aligned, split, index.ravel())
        builder.by_head[value, heads] = split
    return builder.by_head[value, heads]


def by_head(value: Value, heads: int) -> Value:
    """Returns a tensor in which to compute `value` one head after another, for `join_heads`."""
    shape = value.height * heads, value.width, value.channels // heads
    return value if heads == 1 else value.like(f"{value.buffer.name}, by head", shape)


def join_heads(builder: Builder, layer: str, split: Value, value: Value) -> None:
    """Adds the stages that fill `value` from its heads. They are dropped if only the heads are read."""
    heads = split.height // value.height
    if heads == 1:
        return
    builder.by_head[value, heads] = split
    padded = round_up(split.channels, WORD_BYTES)
    aligned = value
    if padded > split.channels:
        aligned = value.like(f"{value.buffer.name}, aligned", (value.height, value.width, heads * padded))
    index = np.arange(split.pixels).reshape(value.height, heads, value.width).swapaxes(1, 2)
    copy_pixels(builder, layer, split, aligned._replace(channels=padded), index.ravel())
    if aligned is not value:
        picks = np.arange(aligned.channels).reshape(heads, -1)[:, : split.channels]
        select_channels(builder, layer, aligned, picks.ravel(), value)


def copy_pixels(builder: Builder, layer: str, source: Value, target: Value, index: ArrayLike) -> None:
    """Adds the stage in which pixel p of the target is pixel `index[p]` of the source.

    Pixels in both have the length of the target's. Those that stay together form a run, and each piece copies
    runs of one length that are evenly spaced.
    """
    words, index = target.pixel_words, np.asarray(index, np.int64)
    breaks = np.append(True, np.diff(index) != 1)
    line = _line(breaks, words, builder.config)
    breaks[::line] = True
    starts = np.flatnonzero(breaks)
    lengths = np.diff(starts, append=len(index)) * words
    pieces: list[Piece] = []
    for length in np.unique(lengths).tolist():
        targets = starts[lengths == length] * words
        sources = index[targets // words] * words
        orders = slice(None), np.argsort(sources, kind="stable")
        runs = min((list(progressions(targets[each], sources[each], length)) for each in orders), key=len)
        pieces += _copies(builder, source, length, runs)
    builder.add(layer, target, pieces, line_words=line * words)


def line_pixels(builder: Builder, target: Value, source: Value) -> int:
    """Returns the pixels in a line of a stage that computes each pixel from the same one of its source.

    In strips, no lines are left over from step to step if they match those in which the source is made.
    """
    most = builder.config.scratchpad_words // LINES_ON_CHIP // target.pixel_words
    made = next((stage.line_words for stage in reversed(builder.stages) if stage.target is source.buffer), 0)
    pixels, rest = divmod(made, source.pixel_words)
    whole = (
        pixels
        if pixels and not rest and target.width % pixels == 0
        else target.width
        if target.height > 1
        else 1
    )
    return largest_divisor(whole, most)


def _line(breaks: Integers, pixel_words: int, config: Config) -> int:
    """Returns the pixels in a line: the fewest that cut no run in two, unless that is too many."""
    most = largest_divisor(len(breaks), config.scratchpad_words // LINES_ON_CHIP // pixel_words)
    return next((n for n in range(1, most) if len(breaks) % n == 0 and breaks[::n].all()), most)


def _copies(builder: Builder, source: Value, length: int, runs: list[Progression]) -> Iterator[Piece]:
    """Yields the pieces that copy runs of `length` words. The source is seen as a matrix, a row for each."""
    pitches = (abs(run.source_step) for run in runs)
    # A run that would cross the end of such a row is copied in two parts, which must be whole positions.
    cuts = (
        p - run.source % p for run, p in zip(runs, pitches, strict=True) if p and run.source % p + length > p
    )
    step = largest_divisor(math.gcd(length, *cuts), builder.config.tile_words)
    words = Value(source.buffer, 1, 1, step * WORD_BYTES, 0)
    copy = select_bytes(builder, words, (Axis(), Axis()), np.arange(words.channels))
    [piece] = builder.requantized(copy, Finish(zero_point=0), words)
    for run in runs:
        pitch = abs(run.source_step) or source.buffer.words
        row, column = divmod(run.source, pitch)
        rows = Axis(
            positions=run.length,
            origin=row,
            stride=run.source_step // pitch,
            extent=ceil_div(source.buffer.words, pitch),
            target=run.target,
            target_step=run.target_step,
        )
        first = min(length, pitch - column)
        for down, origin, start, end in (0, column, 0, first), (1, 0, first, length):
            if start < end:
                columns = Axis(
                    (end - start) // step, origin, step, extent=pitch, target=start, target_step=step
                )
                yield dataclasses.replace(piece, rows=rows._replace(origin=row + down), columns=columns)
