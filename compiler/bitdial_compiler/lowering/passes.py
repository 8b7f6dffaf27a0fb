"""Chooses how a convolution's planes share the array: which tiles are paired, and which chunks are folded."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from bitdial_spec.config import Config
from bitdial_spec.isa import Compute, Tail
from bitdial_spec.layers import WIDTHS

from ..ir import Loops, ceil_div, tile_fields
from ..perf.instruction_cycles import bandwidth, work

UNPREPARED = 0.04
"""How much a bit width that the model is not prepared for counts, beside one that it is prepared for."""

BUS_SHARE = 0.15
"""Reading weights delays loads and stores, so this share of its time counts even when the bus keeps up."""


class Shape(NamedTuple):
    """What decides the speed of one group of a convolution on the array."""

    run: int
    positions: int
    """The number of runs under the kernel."""
    words: int
    """The output channels, in words."""
    pixels: int
    widths: tuple[int, ...]
    """The bit widths that it is likely to run at."""
    pinned: bool = False
    residual: bool = False
    item_bytes: int = 1
    only_paired: bool = False


class Span(NamedTuple):
    """The output words from `first` to `last`, which all take the same passes."""

    first: int
    last: int
    paired: bool
    tail: int


def tails(run: int, config: Config) -> list[int]:
    """Returns the tails that could be the quickest for a run of this many words."""
    quarters = ceil_div(4 * (run % config.banks), config.banks) if config.fold_planes else 0
    # Two short chunks take fewer passes than a whole one, except at the narrowest bit widths.
    choices: list[list[int]] = [[0], [Tail.QUARTER], [Tail.HALF], [0, Tail.HALF | Tail.QUARTER], [0]]
    return choices[quarters]


@functools.lru_cache(maxsize=4096)
def quickest(shape: Shape, config: Config) -> tuple[float, list[Span]]:
    """Returns the quickest way to run a convolution, and its cycles."""
    plans = (
        [
            min(
                (span._replace(tail=tail) for tail in tails(shape.run, config)),
                key=lambda span: _cycles(span, shape, config),
            )
            for span in spans
        ]
        for spans in _pairings(shape, config)
    )
    timed = ((sum(_cycles(span, shape, config) for span in plan), plan) for plan in plans)
    return min(timed, key=lambda pair: pair[0])


def _pairings(shape: Shape, config: Config) -> Iterator[list[Span]]:
    """Yields the output words in whole tiles as far as they fill them, and then all in half tiles.

    A half tile takes two planes in each pass. The lanes keep up with its last pass, which they do not with
    that of a whole tile. But it wastes a plane at odd bit widths.
    """
    words, rest = shape.words, shape.words % config.tile_words
    whole = words - rest if rest <= config.tile_words // 2 else words
    if not shape.only_paired:
        spans = Span(0, whole, False, 0), Span(whole, words, True, 0)
        yield [span for span in spans if span.first < span.last]
    if config.can_pair:
        yield [Span(0, words, True, 0)]


def _cycles(span: Span, shape: Shape, config: Config) -> float:
    """Returns a mean of the cycles over the bit widths, in which relative changes count alike."""
    operation = Compute(
        paired=span.paired,
        tail=span.tail,
        run=shape.run,
        **tile_fields(span.last - span.first, config.tile_words >> span.paired),
        residual_multiplier=shape.residual,
        int16=shape.item_bytes == 2,
        wide=shape.item_bytes == 4,
    )
    blocks = ceil_div(shape.pixels, config.accumulator_depth)
    loops = Loops(1, ceil_div(shape.pixels, blocks), shape.positions, 1)
    total = importance = 0.0
    for width in WIDTHS:
        effort = work(operation, loops, 8 if shape.pinned else width, config)
        reading = effort.streamed_bytes / bandwidth(config)
        share = (1 if width in shape.widths else UNPREPARED) / width
        total += share * (max(effort.cycles, reading) + BUS_SHARE * min(effort.cycles, reading))
        importance += share
    return blocks * total / importance
