"""Runs a stage of the row unit from memory to memory, when not even one of its lines fits in the scratchpad.

Each step loads a rectangle of its operands, works on it and stores the result. Steps take turns in the two
halves of the scratchpad, so that one's transfers overlap another's work. A statistic that covers more than a
step is gathered first, in a pass of its own.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from bitdial_spec.config import WORD_BYTES, Config
from bitdial_spec.isa import ROW_TABLE_CHANNELS, Opcode, Row, Scope

from ..codegen import ProgramBuilder, Repeat
from ..ir import Buffer, Piece, ceil_div, cut_at
from ..perf.instruction_cycles import round_trip
from ..stages import Stage
from ..stages.maps import MapStage, Pixels, Places
from ..stages.rows import Place, RowStage
from ..stages.turns import Area, TurnStage
from .heuristic_cost import overlapped, stage_price


@dataclass(frozen=True)
class RowTiles:
    """A group of one stage of the row unit."""

    last_stage: RowStage
    config: Config
    batch: int

    @property
    def in_memory(self) -> list[Buffer]:
        return [*self.last_stage.operands, self.last_stage.target]

    @property
    def cycles(self) -> float:
        """A rough estimate. It counts every word twice, as transfers are strided and some are repeated."""
        stage, config = self.last_stage, self.config
        moved = 2 * sum(buffer.words for buffer in self.in_memory)
        price, exposed = (
            stage_price(stage, 0, stage.target.words, config),
            min(moved, config.scratchpad_words),
        )
        pixels = stage.pixels if isinstance(stage, MapStage) and stage.gathers and not stage.group else 1
        return self.batch * (overlapped(price, moved, exposed, config) + pixels * 4 * round_trip(config))

    def emit(self, program: ProgramBuilder, mover: Piece) -> None:
        stage = self.last_stage
        if isinstance(stage, TurnStage):
            _emit_turns(program, stage, self.batch)
        else:
            assert isinstance(stage, MapStage)
            _MapEmitter(program, stage).emit(self.batch)


class _Steps:
    """Hands out the scratchpad, half of it to each step, and moves rectangles to and from it."""

    def __init__(self, program: ProgramBuilder, stage: Stage, least: int = 0) -> None:
        """A step gets the whole scratchpad if half of it is less than the `least` words that it needs."""
        self.program, self.stage, words = program, stage, program.config.scratchpad_words
        self.room = words // 2 if least <= words // 2 else words
        self._starts = itertools.cycle(range(0, words, self.room))
        self._free = 0

    def begin(self) -> None:
        self._free = next(self._starts)

    def reserve(self, area: Area) -> Place:
        """Returns the place of a matrix of which this step holds only `area`."""
        pitch, start = len(area.words), self._free
        self._free += area.size
        return Place(start - area.rows.start * pitch - area.words.start, pitch)

    def move(self, opcode: Opcode, buffer: Buffer, memory: Place, chip: Place, area: Area) -> None:
        """Loads or stores part of a matrix. `memory` counts from the start of `buffer`."""
        rows, words = area
        first = self.program.addresses[buffer] + memory.at(rows.start, words.start)
        repeat = Repeat(len(rows), memory.pitch, chip.pitch)
        self.program.transfer(opcode, first, chip.at(rows.start, words.start), len(words), repeat)

    def load(self, buffer: Buffer, memory: Place, area: Area) -> Place:
        self.move(Opcode.LOAD, buffer, memory, place := self.reserve(area), area)
        return place


def _emit_turns(program: ProgramBuilder, stage: TurnStage, batch: int) -> None:
    source, (unit_rows, unit_words) = stage.source, stage.unit
    # A unit's result is as large as it is, and a square of bytes has the longest runs in both.
    steps = _Steps(program, stage, least := 2 * unit_rows * unit_words)
    units = steps.room // least
    across = min(ceil_div(len(source.area.words), unit_words), math.isqrt(units))
    down = min(ceil_div(len(source.area.rows), unit_rows), units // across)
    rows, words = (
        cut_at(source.area.rows, down * unit_rows),
        cut_at(source.area.words, units // down * unit_words),
    )
    areas = [Area(*spans) for spans in itertools.product(rows, words)]
    for index, area in itertools.product(range(batch * source.groups * source.heads), areas):
        steps.begin()
        loaded = steps.load(source.buffer, Place(source.start(index), source.pitch), area)
        target = steps.reserve(result := stage.turned(area))
        program.rows(stage.layer, stage.turn(area, loaded, target))
        memory = Place(index * stage.result.size, len(stage.result.words))
        steps.move(Opcode.STORE, stage.target, memory, target, result)


class _MapEmitter(_Steps):
    stage: MapStage

    def emit(self, batch: int) -> None:
        stage = self.stage
        everything, channels = range(batch * stage.pixels), range(stage.source.channels)
        if not stage.gathers:
            for pixels, part in self._parts(everything, channels):
                self._map(pixels, part, None)
            return
        assert stage.other
        # A band is some whole groups, over all the pixels.
        unit = math.lcm(stage.group or 1, WORD_BYTES)
        band = self.room // self._octet_words(stage.pixels) * WORD_BYTES // unit * unit
        for pixels in cut_at(everything, stage.pixels if stage.group else 1):
            if not stage.group:
                self._in_two_passes(pixels, range(stage.other.channels), channels)
            elif band and not stage.needs_tiling:
                for groups in cut_at(channels, band):
                    self._map(pixels, groups, None)
            else:
                for group in cut_at(channels, stage.group):
                    self._in_two_passes(pixels, group, group)

    def _octet_words(self, pixels: int) -> int:
        """Returns the words that a step needs for eight channels of these many pixels, with their table."""
        stage = self.stage
        other = stage.other.item_bytes if stage.other and not stage.gathers else 0
        return pixels * (stage.source.item_bytes + other + stage.result.item_bytes) + WORD_BYTES

    def _parts(self, pixels: range, channels: range) -> Iterator[tuple[range, range]]:
        """Yields rectangles of pixels and channels that each fit in one step."""
        most = min(self.room // self._octet_words(min(len(pixels), 8)) * WORD_BYTES, ROW_TABLE_CHANNELS)
        for part in cut_at(channels, most):
            octets = ceil_div(part.stop, WORD_BYTES) - part.start // WORD_BYTES
            count = (self.room // octets - WORD_BYTES) // (self._octet_words(1) - WORD_BYTES)
            yield from ((each, part) for each in cut_at(pixels, count))

    def _in_two_passes(self, pixels: range, counted: range, written: range) -> None:
        assert self.stage.other
        parts = list(self._parts(pixels, counted))
        for index, (rows, channels) in enumerate(parts):
            self.begin()
            other = self._load(self.stage.other, rows, channels)
            flags = {"resume": index > 0, "hold": index + 1 < len(parts)}
            self.program.rows(self.stage.layer, [self.stage.gather(len(rows), channels, other, **flags)])
        for rows, channels in self._parts(pixels, written):
            self._map(rows, channels, Scope.APPLY)

    def _load(self, tensor: Pixels, pixels: range, channels: range) -> Place:
        memory = Place(pixels.start * tensor.pixel_words, tensor.pixel_words)
        return self.load(tensor.buffer, memory, Area(range(len(pixels)), tensor.words(channels)))

    def _map(self, pixels: range, channels: range, scope: Scope | None) -> None:
        """Adds one step. Without a `scope`, the step holds all that its statistics cover."""
        stage, result = self.stage, self.stage.result
        self.begin()
        source = other = self._load(stage.source, pixels, channels)
        if stage.other and not stage.gathers:
            other = self._load(stage.other, pixels, channels)
        table = 0
        if stage.table:
            entries = Pixels(stage.table, 0, WORD_BYTES).words(channels)
            table = self.load(
                stage.table, Place(stage.table_start(pixels.start)), Area(range(1), entries)
            ).address
        area = Area(range(len(pixels)), result.words(channels))
        memory, target = Place(pixels.start * result.pixel_words, result.pixel_words), self.reserve(area)
        if channels.start % WORD_BYTES:  # The first octet also holds the end of the group before.
            self.move(
                Opcode.LOAD, stage.target, memory, target, Area(area.rows, area.words[: result.item_bytes])
            )
        places = Places(source, other, target, table)
        work: Iterable[Row] = (
            [stage.apply(len(pixels), channels, places, scope)]
            if scope
            else stage.mapped(len(pixels), channels, places)
        )
        self.program.rows(stage.layer, work)
        self.move(Opcode.STORE, stage.target, memory, target, area)
