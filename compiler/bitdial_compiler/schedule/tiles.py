"""Runs a stage from memory to memory in tiles, when not even a few whole lines fit in the scratchpad.

A tile covers some of the rows, columns and output channels. Its source is loaded, it is computed, and its
result is stored. The kernel of a pooling or depthwise layer can be split as well.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from bitdial_spec.config import WORD_BYTES, Config
from bitdial_spec.errors import BitdialError
from bitdial_spec.isa import Mode, Opcode

from ..codegen import Operand, ProgramBuilder, Repeat
from ..ir import Axis, Block, Buffer, Piece, ceil_div, even_parts, field_limit
from ..stages import Stage
from ..stages.matrices import MatrixStage
from .heuristic_cost import Price, block_price, overlapped


class TileShape(NamedTuple):
    """The size of a tile, in output positions, tiles of output channels and kernel taps."""

    rows: int
    columns: int
    tiles: int
    row_taps: int
    column_taps: int


class Footprint(NamedTuple):
    """The part of its source that a tile reads along one axis.

    It is `times` runs of `length` elements, which start `pitch` apart. They are loaded side by side, so that
    what a large stride or dilation skips takes no room in the scratchpad.
    """

    start: int
    times: int
    pitch: int
    length: int

    @classmethod
    def of(cls, axis: Axis, length: int) -> Footprint:
        """Returns the smallest choice: the whole range, a run for each read, or a run for each tap."""
        start, end = axis.reach(length)
        tap_length = end - start - (axis.taps - 1) * axis.dilation
        choices = [cls(start, end - start, 1, 1)]
        if axis.pitch > length:
            choices.append(cls(start, (end - length - start) // axis.pitch + 1, axis.pitch, length))
        if axis.taps > 1 and axis.dilation > tap_length:
            choices.append(cls(start, axis.taps, axis.dilation, tap_length))
        return min(choices, key=lambda footprint: footprint.size)

    @property
    def size(self) -> int:
        return self.times * self.length

    def packed(self, coordinate: int) -> int:
        """Returns how many of the footprint's elements lie before a coordinate of the source."""
        index, within = divmod(max(coordinate - self.start, 0), self.pitch)
        return min(index * self.length + min(within, self.length), self.size)

    def local(self, axis: Axis) -> Axis:
        """Returns the axis in the coordinates of the loaded copy, which has neither gaps nor padding."""
        return axis._replace(
            origin=self.packed(axis.origin) - self.packed(0),
            stride=axis.stride // self.pitch * self.length + axis.stride % self.pitch,
            dilation=axis.dilation // self.pitch * self.length,
            extent=self.packed(axis.extent) - self.packed(0),
        )

    def runs(self, extent: int) -> Iterator[tuple[int, int, int, Repeat]]:
        """Yields what to load, without padding: (source coordinate, offset in the copy, length, repeat)."""
        first, end = self.packed(0), self.packed(extent)
        place = first
        while place < end:
            index, within = divmod(place, self.length)
            length = min(self.length - within, end - place)
            times = (end - place) // length if length == self.length else 1
            repeat = Repeat(times, self.pitch, self.length)
            yield self.start + index * self.pitch + within, place - first, length, repeat
            place += times * length


class Tiling(NamedTuple):
    """Says how one piece is cut into tiles. The three sizes in words are those of one slot."""

    piece: Piece
    shape: TileShape
    slots: int
    """2 if a tile is loaded while the one before is computed, or 1 if there is room for only one."""
    source_words: int
    residual_words: int
    target_words: int
    cycles: float
    excess: float = 1
    """The factor by which a tile is too large for the scratchpad, the accumulators and an instruction's
    fields. It is 1 if the tile fits."""

    @property
    def words(self) -> int:
        return self.slots * (self.source_words + self.residual_words + self.target_words)


@dataclass(frozen=True)
class Tiles:
    """A group of one stage that runs in tiles, with a tiling for each of its pieces."""

    stage: Stage
    batch: int
    tilings: list[Tiling]

    @property
    def cycles(self) -> float:
        return self.batch * sum(tiling.cycles for tiling in self.tilings)

    @property
    def last_stage(self) -> Stage:
        return self.stage

    @property
    def in_memory(self) -> list[Buffer]:
        return [*self.stage.operands, *self.stage.gates, self.stage.target]

    def emit(self, program: ProgramBuilder, mover: Piece) -> None:
        for tiling in self.tilings:
            _Emitter(program, self.stage, tiling).emit(self.batch)


def tile(stage: Stage, config: Config, batch: int) -> Tiles:
    """Chooses the tiles of a stage, or raises if not even one output pixel fits.

    Where the samples can be treated as one tall image, they share tiles, so the weights are read less often.
    """
    stacked = [tall for piece in stage.pieces if (tall := piece.stacked(batch, stage.target.words))]
    pieces, runs = (stacked, 1) if len(stacked) == len(stage.pieces) else (stage.pieces, batch)
    tilings = [_best_tiling(stage, piece, config) for piece in pieces]
    if isinstance(stage, MatrixStage):
        pairs = (zip(tilings, stage.pieces_of(index), strict=True) for index in range(stage.count))
        tilings = [tiling._replace(piece=piece) for tiling, piece in itertools.chain(*pairs)]
    return Tiles(stage, runs, tilings)


def _best_tiling(stage: Stage, piece: Piece, config: Config) -> Tiling:
    tilings = [_shrink(stage, piece, slots, config) for slots in (2, 1)]
    if fitting := [tiling for tiling in tilings if tiling.excess == 1]:
        return min(fitting, key=lambda tiling: tiling.cycles)
    raise BitdialError(
        f"layer {stage.layer!r} needs {tilings[-1].words * WORD_BYTES} bytes of scratchpad "
        f"for one output pixel, and the core has {config.scratchpad_words * WORD_BYTES}"
    )


def _shrink(stage: Stage, piece: Piece, slots: int, config: Config) -> Tiling:
    """Starts with the whole piece as one tile, and shrinks that until it fits or can shrink no more.

    Each round shrinks the dimension that adds the fewest cycles for the room that it gains.
    """
    rows, columns = piece.rows, piece.columns
    whole = TileShape(rows.positions, columns.positions, piece.operation.tiles, rows.taps, columns.taps)
    most = field_limit("kernel_width")
    shape = whole._replace(column_taps=min(columns.taps, most))
    shape = shape._replace(row_taps=min(rows.taps, most) if columns.taps <= most else 1)

    def price(shape: TileShape) -> Tiling:
        if (shape.row_taps, shape.column_taps) != (whole.row_taps, whole.column_taps):
            # Between the parts of a split kernel, the accumulators can hold only one tile of channels.
            shape = shape._replace(tiles=1)
        return _price(stage, piece, whole, shape, slots, config)

    tiling = price(shape)
    while tiling.excess > 1:
        shape = tiling.shape
        names = ["rows", "columns", "tiles"]
        if piece.operation.mode != Mode.CONV and not (piece.sweep and piece.sweep.reorders):
            names.append("row_taps" if shape.row_taps > 1 else "column_taps")
        options = [
            price(shape._replace(**{name: size}))
            for name in names
            for size in {_smaller(getattr(whole, name), getattr(shape, name)), 1}
        ]
        gains = [(option, math.log(tiling.excess / option.excess)) for option in options]
        if not (gains := [(option, gain) for option, gain in gains if gain > 0]):
            break
        tiling = min(gains, key=lambda pair: math.log(pair[0].cycles / tiling.cycles) / pair[1])[0]
    return tiling


def _smaller(total: int, size: int) -> int:
    """Returns a size of at most about three quarters of `size` that divides `total` evenly."""
    return ceil_div(total, ceil_div(total, max(size * 3 // 4, 1)))


def _price(
    stage: Stage, piece: Piece, whole: TileShape, shape: TileShape, slots: int, config: Config
) -> Tiling:
    """Returns the tiling with tiles of `shape`: the room that it needs, and its estimated cycles."""
    part = piece.tile_range(0, shape.tiles)
    rows = part.rows._replace(positions=shape.rows, taps=shape.row_taps)
    columns = part.columns._replace(positions=shape.columns, taps=shape.column_taps)
    vertical, horizontal = Footprint.of(rows, 1), Footprint.of(columns, part.read_words)
    source = min(vertical.size, rows.extent) * min(horizontal.size, columns.extent)
    source *= piece.source is not None
    outputs = shape.rows * shape.columns * part.channel_words
    residual, target = outputs * piece.residual_scale * (piece.residual is not None), outputs * piece.scale

    counts = TileShape(*(ceil_div(total, size) for total, size in zip(whole, shape, strict=True)))
    steps = math.prod(counts)
    each = block_price(part, Block(0, 1, rows, columns), stage.pinned, config)
    # Tiles of channels share one load if they all read the same source words.
    loads = steps if piece.operation.source_tile_step else steps // counts.tiles
    # Each run of a transfer costs about one word more than its length, so short runs waste the bus.
    burst = 1 + 1 / (horizontal.length if horizontal.pitch > 1 else horizontal.times)
    moved = loads * source * burst + math.prod(counts[:3]) * (residual + target) * (
        1 + 1 / part.channel_words
    )
    if slots == 1:
        cycles = steps * overlapped(each, moved / steps, moved / steps, config)
    else:
        cycles = overlapped(Price(steps * each.cycles, steps * each.fetched), moved, moved / steps, config)
    tiling = Tiling(piece, shape, slots, source, residual, target, cycles)
    ratios = (
        tiling.words / config.scratchpad_words,
        shape.rows * shape.columns / config.accumulator_depth,
        vertical.size / field_limit("row_stride") if piece.rows_overflow_fields and shape.rows > 1 else 1,
        horizontal.size / field_limit("source") if piece.columns_overflow_fields and shape.columns > 1 else 1,
    )
    return tiling._replace(excess=math.prod(max(ratio, 1) for ratio in ratios))


class _TileStep(NamedTuple):
    """One compute instruction. Its axes still describe the buffers in memory, and not the loaded copies."""

    piece: Piece
    block: Block
    source: int
    """The serial number of its source tile. Consecutive steps that read the same data share one."""
    output: int
    """The serial number of its output tile. The parts of a split kernel share one."""


class _Emitter:
    """Adds the loads, computes and stores of one piece's tiles to a program."""

    def __init__(self, program: ProgramBuilder, stage: Stage, tiling: Tiling) -> None:
        self.program, self.stage, self.tiling = program, stage, tiling
        self.loaded = -1
        """The serial number of the last source tile that has been loaded."""

    def emit(self, batch: int) -> None:
        steps = list(self._steps(batch))
        ahead = self.tiling.slots - 1
        for step in steps[:ahead]:
            self._load(step)
        for index, step in enumerate(steps):
            if index + ahead < len(steps):
                self._load(steps[index + ahead])
            self._compute(step)

    def _steps(self, batch: int) -> Iterator[_TileStep]:
        piece, shape = self.tiling.piece, self.tiling.shape
        rows, columns = piece.rows, piece.columns
        parts = [piece.tile_range(*tiles) for tiles in even_parts(piece.operation.tiles, shape.tiles)]
        kernels = [list(_kernel_parts(part, shape, self.program.config)) for part in parts]
        source, output = -1, -1
        for sample, y, x in itertools.product(
            range(batch), even_parts(rows.positions, shape.rows), even_parts(columns.positions, shape.columns)
        ):
            for index, kernel in enumerate(kernels):
                output += 1
                for part in kernel:
                    source += bool(piece.operation.source_tile_step) or index == 0
                    yield _TileStep(
                        part, Block(sample, 1, part.rows.part(*y), part.columns.part(*x)), source, output
                    )

    def _places(self, step: _TileStep) -> tuple[int, int, int]:
        """Returns the scratchpad addresses of a step's source, residual and target."""
        tiling = self.tiling
        slot = step.output % tiling.slots
        residual = tiling.slots * tiling.source_words
        target = residual + tiling.slots * tiling.residual_words
        return (
            step.source % tiling.slots * tiling.source_words,
            residual + slot * tiling.residual_words,
            target + slot * tiling.target_words,
        )

    def _load(self, step: _TileStep) -> None:
        piece, (sample, _, rows, columns) = step.piece, step.block
        source, residual, _ = self._places(step)
        if piece.source and step.source > self.loaded:
            self.loaded = step.source
            vertical, horizontal = Footprint.of(rows, 1), Footprint.of(columns, piece.read_words)
            base = self.program.addresses[piece.source] + sample * piece.source.words
            row_words = horizontal.local(columns).extent
            for (row, line, height, repeat), (column, place, run, across) in itertools.product(
                vertical.runs(rows.extent), horizontal.runs(columns.extent)
            ):
                within = Repeat(height, columns.extent, row_words)
                between = Repeat(repeat.times, repeat.memory_step * columns.extent, height * row_words)
                # A transfer has two loops and three are needed, so the shorter vertical one is unrolled.
                few, down = sorted([within, between])
                for index in range(few.times):
                    memory = base + row * columns.extent + column + index * few.memory_step
                    chip = source + line * row_words + place + index * few.chip_step
                    self.program.transfer(Opcode.LOAD, memory, chip, run, across, down)
        if piece.residual:
            self._move_outputs(Opcode.LOAD, piece.residual, step, residual)

    def _move_outputs(self, opcode: Opcode, buffer: Buffer, step: _TileStep, chip: int) -> None:
        """Stores a step's result or loads its residual."""
        piece, (sample, _, rows, columns) = step.piece, step.block
        first, x_step, y_step = rows.target + columns.target, columns.target_step, rows.target_step
        run = piece.channel_words * (piece.scale if opcode == Opcode.STORE else piece.residual_scale)
        if opcode == Opcode.LOAD:
            first, x_step, y_step = map(piece.in_residual, (first, x_step, y_step))
            first += piece.residual_origin
        memory = self.program.addresses[buffer] + sample * buffer.words + first
        across = Repeat(columns.positions, x_step, run)
        down = Repeat(rows.positions, y_step, columns.positions * run)
        self.program.transfer(opcode, memory, chip, run, across, down)

    def _compute(self, step: _TileStep) -> None:
        piece, (sample, _, rows, columns) = step.piece, step.block
        horizontal = Footprint.of(columns, piece.read_words)
        run = piece.channel_words * piece.scale
        rows = Footprint.of(rows, 1).local(rows)._replace(target=0, target_step=columns.positions * run)
        columns = horizontal.local(columns)._replace(target=0, target_step=run)
        source, residual, target = map(Operand, self._places(step))
        local = dataclasses.replace(piece, residual_origin=0, repeats=0)
        self.program.compute(
            self.stage.layer, local, Block(sample, 1, rows, columns), source, target, residual
        )
        if not piece.operation.hold:
            self._move_outputs(Opcode.STORE, self.stage.target, step, target.address)


def _kernel_parts(piece: Piece, shape: TileShape, config: Config) -> Iterator[Piece]:
    """Splits a kernel into parts, each of which carries on from the sums that the part before has left.

    A row of the kernel is split only if each part has just one row.
    """
    rows, columns, whole = piece.rows, piece.columns, piece.operation
    parts = list(
        itertools.product(even_parts(rows.taps, shape.row_taps), even_parts(columns.taps, shape.column_taps))
    )
    if len(parts) == 1:
        yield piece
        return
    for index, ((i, height), (j, width)) in enumerate(parts):
        operation = dataclasses.replace(whole, resume=index > 0, hold=index + 1 < len(parts))
        if whole.mode == Mode.DEPTHWISE:
            weights = whole.weights + (i * columns.taps + j) * config.tile_words
            operation = dataclasses.replace(
                operation, weights=weights, plane_words=height * width * config.tile_words
            )
        if operation.hold:
            operation = dataclasses.replace(operation, residual_multiplier=0)
        yield dataclasses.replace(
            piece,
            operation=operation,
            residual=None if operation.hold else piece.residual,
            rows=rows._replace(origin=rows.origin + i * rows.dilation, taps=height),
            columns=columns._replace(origin=columns.origin + j * columns.dilation, taps=width),
        )
