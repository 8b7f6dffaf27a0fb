"""The compiler's intermediate representation, to which every layer is lowered.

A layer becomes one or more `stages`, each of which fills one `Buffer`. A stage consists of `Piece`s: one
operation over a rectangle of output positions. When instructions are generated, a piece is cut into `Block`s
that fit the accumulators, and each block becomes one compute instruction.

Sizes and addresses count words. Nothing here says where a buffer lies or when it is computed.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bitdial_spec.config import CHOICES
from bitdial_spec.fields import bit_fields
from bitdial_spec.isa import Compute, Mode

INT32_BYTES = 4
"""The size of an int32 output."""
SWEEP_TAPS = max(CHOICES["depthwise_taps"])
type Integers = NDArray[np.int64]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def field_limit(name: str, instruction: type = Compute) -> int:
    """Returns the largest value that a field of an instruction can hold."""
    return bit_fields(instruction)[name].values[-1]


def cut_at(span: range, size: int) -> list[range]:
    """Cuts a range at every multiple of `size`."""
    starts = range(span.start - span.start % size, span.stop, size) if span else ()
    return [range(max(start, span.start), min(start + size, span.stop)) for start in starts]


def output_bytes(operation: Compute) -> int:
    """Returns the size of each element that an instruction writes."""
    return INT32_BYTES if operation.wide else 1 + operation.int16


def parked_words(operation: Compute) -> int:
    """Returns the size of the planes that each tile of an instruction finds in the scratchpad."""
    tails = operation.tail.bit_count() * operation.tail_words
    return operation.parked * operation.plane_words + (tails if operation.parked else 0)


def tile_fields(words: int, most: int) -> dict[str, int]:
    """Returns the instruction's fields that cut `words` of output channels into tiles of at most `most`."""
    tile_words = min(most, words)
    tiles = ceil_div(words, tile_words)
    return {"tiles": tiles, "tile_words": tile_words, "last_words": words - (tiles - 1) * tile_words}


def even_parts(total: int, most: int) -> list[tuple[int, int]]:
    """Splits `total` items evenly into the fewest parts of at most `most`. Returns each (first, count)."""
    parts = ceil_div(total, most)
    edges = [ceil_div(total * part, parts) for part in range(parts + 1)]
    return [(edges[part], edges[part + 1] - edges[part]) for part in range(parts)]


@dataclass(frozen=True, eq=False)
class Buffer:
    """Storage for a tensor. The samples of a batch lie one after another."""

    name: str
    words: int
    """The size of one sample."""
    constant: int | None = None
    """Its address among the image's constants, if it is a table that all the samples share."""


class Axis(NamedTuple):
    """Describes how a kernel moves over its source in one direction, and where the outputs go.

    Kernel tap t of output position p reads at `origin + p * stride + t * dilation`. Coordinates below 0 or
    from `extent` up are padding. The source is a matrix of words, so the vertical axis counts rows, and the
    horizontal axis counts the words of a row. On either, position p adds `target + p * target_step` words to
    the output's address.
    """

    positions: int = 1
    origin: int = 0
    stride: int = 0
    taps: int = 1
    dilation: int = 0
    extent: int = 1
    target: int = 0
    target_step: int = 1

    def part(self, first: int, positions: int) -> Axis:
        """Returns the axis for only `positions` of the positions, starting at `first`."""
        origin, target = self.origin + first * self.stride, self.target + first * self.target_step
        return self._replace(positions=positions, origin=origin, target=target)

    def reach(self, length: int = 1) -> tuple[int, int]:
        """Returns the (start, end) of all that is read, padding included, if each tap reads `length`."""
        travel = (self.positions - 1) * self.stride
        window = (self.taps - 1) * self.dilation + length
        return self.origin + min(travel, 0), self.origin + max(travel, 0) + window

    def inside(self, length: int = 1) -> tuple[int, int]:
        """Returns the part of `reach` that is not padding."""
        start, end = self.reach(length)
        return max(start, 0), min(end, self.extent)

    def padded(self, length: int = 1) -> bool:
        return self.reach(length) != self.inside(length)

    @property
    def pitch(self) -> int:
        """The distance between any two reads is a multiple of this. It is 0 if there is only one read."""
        return math.gcd(self.stride * (self.positions > 1), self.dilation * (self.taps > 1))

    def straddles(self, length: int) -> bool:
        """Returns whether a read of `length` may cross an edge, and so hold both data and padding."""
        start, end = self.reach(length)
        pitch = self.pitch or length
        return any(
            start < edge < end and (edge - 1 - start) % pitch < length - 1 for edge in (0, self.extent)
        )


class Block(NamedTuple):
    """The output pixels of one compute instruction. One that spans samples has a single row of each."""

    sample: int
    samples: int
    rows: Axis
    columns: Axis

    @property
    def pixels(self) -> int:
        return self.samples * self.rows.positions * self.columns.positions


class Sweep(NamedTuple):
    """Has each pass of the depthwise engine take up to three taps, by moving along one axis of the kernel."""

    vertical: bool = False
    spacing: int = 1
    """The taps of a pass are this many apart. With several positions, that is the kernel's stride."""

    def passes(self, taps: int) -> list[range]:
        """Returns which of the axis's taps each pass takes."""
        if self.spacing > 1:
            return [range(first, taps, self.spacing) for first in range(self.spacing)]
        return [range(first, min(first + SWEEP_TAPS, taps)) for first in range(0, taps, SWEEP_TAPS)]

    @property
    def reorders(self) -> bool:
        """Whether the taps are not taken row by row from left to right, so the kernel cannot be split."""
        return self.vertical or self.spacing > 1


class Loops(NamedTuple):
    """The counts of a compute instruction's loops, under the names of its fields."""

    height: int
    width: int
    kernel_height: int
    kernel_width: int
    taps: int = 1
    last_taps: int = 1

    @classmethod
    def of(cls, block: Block, sweep: Sweep | None = None) -> Loops:
        outer, inner = (
            (block.columns, block.rows) if sweep and sweep.vertical else (block.rows, block.columns)
        )
        height = block.samples * outer.positions
        if not sweep:
            return cls(height, inner.positions, outer.taps, inner.taps)
        passes = sweep.passes(inner.taps)
        return cls(height, inner.positions, outer.taps, len(passes), len(passes[0]), len(passes[-1]))


@dataclass(frozen=True, kw_only=True, eq=False)
class Piece:
    """One operation over a rectangle of output positions."""

    operation: Compute
    """The fields that do not depend on where the operands lie, or on which positions are meant."""
    rows: Axis
    columns: Axis
    source: Buffer | None
    residual: Buffer | None = None
    gate: Buffer | None = None
    """A buffer in memory that is read as the weights. `operation.weights` is then an offset into it."""
    lookup: int | None = None
    """The address in memory of the lookup table, or of the set of them if `operation.by_channel`."""
    sweep: Sweep | None = None
    layer: str | None = None
    """The layer that it belongs to, if that is not its stage's."""
    residual_origin: int = 0
    """Is added to each place in the residual."""
    repeats: int = 0
    """If every pixel adds the same pixel of the residual, the words in a pixel of the target."""

    @property
    def vertical(self) -> bool:
        """Whether its passes move down the columns, and not along the rows."""
        return bool(self.sweep and self.sweep.vertical)

    @property
    def scale(self) -> int:
        """The words that are written for each eight channels: 1 for int8, 2 for int16 and 4 for int32."""
        return output_bytes(self.operation)

    @property
    def residual_scale(self) -> int:
        return 1 + self.operation.int16_residual

    def in_residual(self, words: int) -> int:
        """Converts a distance in the target to the same distance in the residual."""
        return (words % self.repeats if self.repeats else words) // self.scale * self.residual_scale

    @property
    def channel_words(self) -> int:
        """The words that one position's output channels would take as int8."""
        return (self.operation.tiles - 1) * self.operation.tile_words + self.operation.last_words

    @property
    def read_words(self) -> int:
        """The number of consecutive source words that each tap uses."""
        operation = self.operation
        if operation.mode != Mode.CONV:
            return self.channel_words
        return (operation.tiles - 1) * operation.source_tile_step + operation.run

    @property
    def rows_overflow_fields(self) -> bool:
        """Whether the vertical stride, dilation or padding is too large for the padding fields."""
        rows = self.rows
        steps = abs(rows.stride) * (rows.positions > 1), rows.dilation * (rows.taps > 1)
        tall = rows.origin < -field_limit("row")
        return rows.padded() and (max(steps) > field_limit("row_stride") or tall)

    @property
    def columns_overflow_fields(self) -> bool:
        """Whether the horizontal padding is too large to encode: more words than any scratchpad has."""
        start, end = self.columns.reach(self.read_words)
        return max(-start, end - self.columns.extent) > field_limit("source")

    @property
    def needs_tiling(self) -> bool:
        """Whether the piece must be cut into tiles to fit the instruction's fields."""
        taps = max(self.rows.taps, self.columns.taps)
        return self.rows_overflow_fields or self.columns_overflow_fields or taps > field_limit("kernel_width")

    def tile_range(self, first: int, tiles: int) -> Piece:
        """Returns the piece for only `tiles` of its tiles of output channels, starting at `first`."""
        whole = self.operation
        if tiles == whole.tiles:
            return self
        operation = dataclasses.replace(
            whole,
            tiles=tiles,
            last_words=whole.last_words if first + tiles == whole.tiles else whole.tile_words,
            tables=whole.tables + first * whole.tables_tile_step,
            weights=whole.weights + first * whole.weights_tile_step,
        )
        return dataclasses.replace(self, operation=operation, columns=self.at_tile(self.columns, first))

    def at_tile(self, columns: Axis, tile: int) -> Axis:
        """Returns a horizontal axis moved to where one of the piece's tiles reads and writes."""
        return columns._replace(
            origin=columns.origin + tile * self.operation.source_tile_step,
            target=columns.target + tile * self.operation.tile_words * self.scale,
        )

    def blocks(self, start: int, end: int, sample_words: int, depth: int) -> Iterator[Block]:
        """Yields blocks for the positions whose output begins in words `start` to `end` of the target.

        The range may cover several samples of `sample_words` each. A block has at most `depth` pixels.
        """
        sample = start // sample_words
        while (base := sample * sample_words) < end:
            whole = (end - base) // sample_words if base >= start and self.gate is None else 0
            if whole > 1:
                yield from self._shared_blocks(sample, whole, sample_words, depth)
            elif axes := self._within(start - base, end - base):
                yield from split_into_blocks(sample, *axes, depth, self.vertical)
            sample += max(whole, 1)

    def _within(self, start: int, end: int) -> tuple[Axis, Axis] | None:
        """Returns the axes of the positions whose output begins in this range of one sample, if any do."""
        rows, columns = self.rows, self.columns
        axis = columns if rows.positions == 1 else rows
        offset = rows.target + columns.target
        first = max(ceil_div(start - offset, axis.target_step), 0)
        last = min(ceil_div(end - offset, axis.target_step), axis.positions)
        if first >= last:
            return None
        part = axis.part(first, last - first)
        return (rows, part) if rows.positions == 1 else (part, columns)

    def stacked(self, samples: int, sample_words: int) -> Piece | None:
        """Returns the piece that treats several samples as one tall image, or None if that is not possible.

        It is possible if there is no vertical padding, and each sample's rows directly follow the last one's.
        """
        rows = self.rows
        if (
            self.source
            and not self.gate
            and not rows.padded()
            and rows.positions * rows.stride * self.columns.extent == self.source.words
            and rows.positions * rows.target_step == sample_words
        ):
            tall = rows._replace(positions=samples * rows.positions, extent=samples * rows.extent)
            return dataclasses.replace(self, rows=tall)
        return None

    def _shared_blocks(self, first: int, samples: int, sample_words: int, depth: int) -> list[Block]:
        """Returns the fewest blocks that cover several whole samples, since each block reads the weights."""
        rows, columns = self.rows, self.columns
        if stacked := self.stacked(samples, sample_words):
            return split_into_blocks(first, stacked.rows, columns, depth, self.vertical)
        # Otherwise either each sample has its own blocks, or a block takes the same row of several samples.
        apart = split_into_blocks(0, rows, columns, depth, self.vertical)
        across = ceil_div(samples, max(depth // columns.positions, 1)) * rows.positions
        if self.vertical or columns.positions > depth or across >= samples * len(apart):
            return [block._replace(sample=first + n) for n in range(samples) for block in apart]
        return [
            Block(first + n, count, rows.part(y, 1), columns)
            for n, count in even_parts(samples, depth // columns.positions)
            for y in range(rows.positions)
        ]


def split_into_blocks(sample: int, rows: Axis, columns: Axis, depth: int, tall: bool = False) -> list[Block]:
    """Cuts one sample's positions into the fewest blocks, wide or `tall`, that fit `depth` accumulators."""
    if tall:
        width, height = _rectangle(columns.positions, rows.positions, depth)
    else:
        height, width = _rectangle(rows.positions, columns.positions, depth)
    return [
        Block(sample, 1, rows.part(*y), columns.part(*x))
        for y in even_parts(rows.positions, height)
        for x in even_parts(columns.positions, width)
    ]


@functools.lru_cache(maxsize=4096)
def _rectangle(rows: int, columns: int, depth: int) -> tuple[int, int]:
    """Returns the block's height and width that need the fewest blocks, among the four widest that fit."""
    fewest = ceil_div(columns, depth)
    widths = [ceil_div(columns, parts) for parts in range(fewest, fewest + 4)]
    shapes = [(min(depth // width, rows), width) for width in widths]
    return min(shapes, key=lambda shape: ceil_div(rows, shape[0]) * ceil_div(columns, shape[1]))
