"""Chooses how a layer moves over its pixels on the depthwise engine.

Two things fill the engine. If a pixel has too few channels, neighbouring pixels can count as one wide pixel.
And on a core with `depthwise_taps`, a pass can sweep along one axis and take three taps. The taps of a sweep
must be as far apart as its outputs, so wide pixels can be swept only downwards.
"""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bitdial_spec.config import WORD_BYTES, Config
from bitdial_spec.isa import Compute, Mode

from ..ir import SWEEP_TAPS, Axis, Block, Integers, Loops, Sweep, ceil_div, field_limit, tile_fields
from ..perf.instruction_cycles import bandwidth, work

MOST_PHASES = 8
"""A kernel dilated by up to this much can be swept once for each of its interleaved sets of outputs."""
BUFFERS = 4
"""A strip's height is estimated as if this many buffers like the source shared the scratchpad."""


class Part(NamedTuple):
    """Some of a layer's outputs, in wide pixels that hold `repeats` pixels each."""

    repeats: int
    rows: Axis
    columns: Axis
    sweep: Sweep | None = None


def quickest_parts(rows: Axis, columns: Axis, words: int, template: Compute, config: Config) -> list[Part]:
    """Returns parts that cover all the outputs, for pixels of `words` words.

    `template` has the mode, and the fields that say how long the lanes take.
    """
    plans = list(_wide(rows, columns, words, config))
    if config.depthwise_taps > 1 and template.mode != Mode.MAX:
        plans += [*_across(rows, columns, config), *_down(rows, columns, words, config)]
    plans = [[part for part in plan if part.columns.positions] for plan in plans]
    return min(plans, key=lambda plan: sum(_cycles(part, words, template, config) for part in plan))


def tap_order(rows: Axis, columns: Axis, sweep: Sweep | None) -> Integers:
    """Returns the kernel's taps, numbered row by row, in the order in which the passes take them."""
    taps = np.arange(rows.taps * columns.taps).reshape(rows.taps, columns.taps)
    if sweep:
        taps = taps.T if sweep.vertical else taps
        taps = taps[:, np.concatenate(sweep.passes(taps.shape[1]))]
    return taps.ravel()


def _widened(rows: Axis, columns: Axis, repeats: int, first: int, end: int) -> list[Part]:
    """Returns wide pixels for the positions from `first` to `end`, and plain ones for any beside them."""
    count = (end - first) // repeats
    wide = columns.part(first, count)
    wide = wide._replace(stride=wide.stride * repeats, target_step=wide.target_step * repeats)
    rest = first + count * repeats
    beside = columns.part(0, first), columns.part(rest, columns.positions - rest)
    return [Part(repeats, rows, wide), *(Part(1, rows, axis) for axis in beside)]


def _repeats(columns: Axis, words: int, config: Config) -> range:
    """Returns how many pixels a wide one can hold. They must be adjacent in memory."""
    return range(1, 1 + (min(config.tile_words, columns.positions) if columns.stride == words else 1))


def _wide(rows: Axis, columns: Axis, words: int, config: Config) -> Iterator[list[Part]]:
    """Yields the ways to take one tap in each pass."""
    # A 1-D signal is scheduled in lines of one wide pixel, so that must divide its length.
    whole = columns.positions * columns.target_step == rows.target_step
    for repeats in _repeats(columns, words, config):
        if repeats == 1 or rows.positions > 1 or (whole and columns.positions % repeats == 0):
            yield _widened(rows, columns, repeats, 0, columns.positions)


def _sweep(vertical: bool, axis: Axis, other: Axis, config: Config) -> Sweep | None:
    """Returns the sweep along an axis, or None if the instruction cannot describe one."""
    if axis.taps == 1:
        return None
    spacing, rest = divmod(axis.stride, axis.dilation) if axis.positions > 1 else (1, 0)
    if rest or not 1 <= spacing < axis.taps:
        return None
    sweep = Sweep(vertical, spacing)
    *sizes, last = map(len, sweep.passes(axis.taps))
    even = len(set(sizes)) <= 1 and max([*sizes, last]) <= SWEEP_TAPS
    # A kernel that cannot be split must fit in the scratchpad.
    fits = 2 * axis.taps * other.taps * config.tile_words <= config.scratchpad_words
    return sweep if even and (fits or not sweep.reorders) else None


def _across(rows: Axis, columns: Axis, config: Config) -> Iterator[list[Part]]:
    """Yields the way to sweep along the rows, if there is one."""
    phases = 1
    if columns.positions > 1 and columns.stride > 0 and columns.dilation % columns.stride == 0:
        phases = min(max(columns.dilation // columns.stride, 1), columns.positions)
    if phases > MOST_PHASES or SWEEP_TAPS * columns.dilation > field_limit("source"):
        return
    axes = [
        columns.part(phase, ceil_div(columns.positions - phase, phases))._replace(
            stride=columns.stride * phases, target_step=columns.target_step * phases
        )
        for phase in range(phases)
    ]
    yield [Part(1, rows, axis, _sweep(False, axis, rows, config)) for axis in axes]


def _down(rows: Axis, columns: Axis, words: int, config: Config) -> Iterator[list[Part]]:
    """Yields the ways to sweep down the columns.

    The core then treats a whole window as data or as padding, so wide pixels must keep clear of the sides.
    """
    sweep = _sweep(True, rows, columns, config)
    reach = (rows.taps * rows.dilation + abs(rows.origin)) * columns.extent
    if not sweep or reach > field_limit("rows") or abs(columns.origin) > field_limit("row"):
        return
    for repeats in _repeats(columns, words, config):
        first, end = 0, columns.positions
        if repeats > 1:
            first = max(ceil_div(-columns.origin, words), 0)
            end = min((columns.extent - columns.origin - (columns.taps - 1) * columns.dilation) // words, end)
        if end - first >= repeats and (repeats == 1 or rows.positions > 1):
            parts = _widened(rows, columns, repeats, first, end)
            if all(_swappable(part.columns, words * part.repeats) for part in parts):
                yield [part._replace(sweep=sweep) for part in parts]


def _swappable(columns: Axis, words: int) -> bool:
    """Returns whether the fields for a vertical axis can describe this horizontal one."""
    steps = columns.stride, columns.dilation
    return not columns.positions or (
        0 <= min(steps) <= max(steps) <= field_limit("row_stride") and not columns.straddles(words)
    )


def _cycles(part: Part, words: int, template: Compute, config: Config) -> float:
    """Estimates a part's cycles, in strips if the source is too large to be whole on the chip."""
    repeats, rows, columns, sweep = part
    lines = max(config.scratchpad_words // (BUFFERS * columns.extent * max(rows.stride, 1)), 1)
    strips = ceil_div(rows.positions, lines)
    block = Block(0, 1, rows.part(0, ceil_div(rows.positions, strips)), columns)
    tiles = tile_fields(words * repeats, config.tile_words >> template.int16_residual)
    operation = dataclasses.replace(template, **tiles)
    effort = work(operation, Loops.of(block, sweep), 8, config)
    fetched = effort.streamed_bytes + Compute.WORDS * WORD_BYTES
    return strips * (effort.cycles + fetched / bandwidth(config))
