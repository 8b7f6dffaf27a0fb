"""The stages that rearrange matrices of bytes: a transposition, and the split into weight planes."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bitdial_spec.config import WORD_BYTES, Config
from bitdial_spec.isa import Operation, Turn

from ..ir import Buffer, Integers, ceil_div, cut_at
from .rows import Place, RowStage

PLANE_PAIRS = 4
"""A half tile of 8-bit weights has this many pairs of planes."""


class Area(NamedTuple):
    """A rectangle in a matrix of words."""

    rows: range
    words: range

    @property
    def size(self) -> int:
        return len(self.rows) * len(self.words)


class Matrices(NamedTuple):
    """Matrices of words in a buffer. They come in `groups`, evenly spaced, each with one for each head."""

    buffer: Buffer
    area: Area
    """The whole of one matrix."""
    pitch: int
    groups: int
    heads: int = 1
    head_step: int = 0

    def start[Index: (int, Integers)](self, index: Index) -> Index:
        """Returns the first word of a matrix. Both are counted through all the samples."""
        return index // self.heads * (self.buffer.words // self.groups) + index % self.heads * self.head_step


@dataclass(frozen=True, kw_only=True, eq=False)
class TurnStage(RowStage):
    """Rearranges each matrix of its source. The results lie one after another, and have no gaps."""

    source: Matrices

    @property
    def unit(self) -> tuple[int, int]:
        """The rows and words of the smallest area that can be turned."""
        raise NotImplementedError

    def turned(self, area: Area) -> Area:
        """Returns the part of a result that comes from this part of a matrix."""
        raise NotImplementedError

    def origin(self, lines: range) -> Area:
        """Returns the part of a matrix from which these lines of its result come."""
        raise NotImplementedError

    def turn(self, area: Area, source: Place, target: Place) -> Iterator[Turn]:
        """Yields the instructions for part of a matrix, given the places of the matrix and of its result."""
        raise NotImplementedError

    @functools.cached_property
    def operands(self) -> list[Buffer]:
        return [self.source.buffer]

    @functools.cached_property
    def result(self) -> Area:
        return self.turned(self.source.area)

    @property
    def matrix_words(self) -> int:
        return self.result.size

    def needs(self, batch: int) -> dict[Buffer, tuple[Integers, Integers]]:
        source, each = self.source, self.result.size // self.line_words
        areas = [self.origin(range(line, line + 1)) for line in range(each)]
        matrices = source.start(np.arange(batch * source.groups * source.heads))[:, None]
        starts = matrices + [rows[0] * source.pitch + words.start for rows, words in areas]
        ends = matrices + [rows[-1] * source.pitch + words.stop for rows, words in areas]
        starts, ends = np.append(starts, batch * source.buffer.words), np.append(0, ends)
        return {source.buffer: (np.minimum.accumulate(starts[::-1])[::-1], np.maximum.accumulate(ends))}

    def instructions(self, start: int, end: int, address: Callable[[Buffer], int]) -> Iterator[Turn]:
        each = self.result.size // self.line_words
        for lines in cut_at(range(start // self.line_words, end // self.line_words), each):
            index, first = divmod(lines.start, each)
            source = Place(address(self.source.buffer) + self.source.start(index), self.source.pitch)
            target = Place(address(self.target) + index * self.result.size, len(self.result.words))
            yield from self.turn(self.origin(range(first, first + len(lines))), source, target)


@dataclass(frozen=True, kw_only=True, eq=False)
class TransposeStage(TurnStage):
    """Turns each word of a matrix's rows into a line of eight rows."""

    blank: int

    @property
    def unit(self) -> tuple[int, int]:
        return WORD_BYTES, 1

    def turned(self, area: Area) -> Area:
        rows, words = area
        across = range(rows.start // WORD_BYTES, ceil_div(rows.stop, WORD_BYTES))
        return Area(range(words.start * WORD_BYTES, words.stop * WORD_BYTES), across)

    def origin(self, lines: range) -> Area:
        return Area(self.source.area.rows, lines)

    def turn(self, area: Area, source: Place, target: Place) -> Iterator[Turn]:
        result = self.turned(area)
        yield Turn(
            operation=Operation.TURN,
            inner=len(area.words),
            source=source.at(area.rows.start, area.words.start),
            source_inner_step=1,
            line_step=source.pitch,
            lines=len(area.rows),
            units=len(result.words),
            target=target.at(result.rows.start, result.words.start),
            target_inner_step=WORD_BYTES * target.pitch,
            even_step=target.pitch,
            odd_step=target.pitch,
            blank=self.blank,
        )


@dataclass(frozen=True, kw_only=True, eq=False)
class PlanesStage(TurnStage):
    """Makes the weights of half tiles, with a row of the matrix for each column of the array.

    A line is one tile. It has a row for each pair of planes, which holds a block for each pass.
    """

    config: Config

    @property
    def unit(self) -> tuple[int, int]:
        return self.config.columns // 2, self.config.banks

    def turned(self, area: Area) -> Area:
        block = self.config.block_bytes // WORD_BYTES
        rows, words = (
            range(span.start // unit * size, ceil_div(span.stop, unit) * size)
            for span, unit, size in zip(area, self.unit, (PLANE_PAIRS, block), strict=True)
        )
        return Area(rows, words)

    def origin(self, lines: range) -> Area:
        rows, words = self.source.area
        return Area(rows[lines.start * self.unit[0] : lines.stop * self.unit[0]], words)

    def turn(self, area: Area, source: Place, target: Place) -> Iterator[Turn]:
        (tile, banks), block = self.unit, self.config.block_bytes // WORD_BYTES
        whole = len(area.rows) // tile * tile
        for rows in filter(None, (area.rows[:whole], area.rows[whole:])):
            result = self.turned(Area(rows, area.words))
            yield Turn(
                operation=Operation.PLANES,
                outer=ceil_div(len(rows), tile),
                inner=ceil_div(len(area.words), banks),
                source=source.at(rows.start, area.words.start),
                source_outer_step=tile * source.pitch,
                source_inner_step=banks,
                spread=banks.bit_length() - 1,
                line_step=source.pitch,
                lines=min(len(rows), tile),
                last_words=(len(area.words) - 1) % banks + 1,
                units=block // 2,
                target=target.at(result.rows.start, result.words.start),
                target_outer_step=PLANE_PAIRS * target.pitch,
                target_inner_step=block,
                even_step=block // 2,
                odd_step=target.pitch - block // 2,
            )
