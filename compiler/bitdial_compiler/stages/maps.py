"""The stage that maps each pixel of a tensor to the same pixel of another: a norm, a softmax or a product."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bitdial_spec.config import WORD_BYTES
from bitdial_spec.isa import ROW_TABLE_CHANNELS, Gains, Operation, Row, Scope

from ..ir import Buffer, Integers, ceil_div, cut_at, field_limit, round_up
from .rows import Place, RowStage

MOST_ROWS = field_limit("inner", Row)


class Pixels(NamedTuple):
    """A tensor as a list of pixels."""

    buffer: Buffer
    channels: int
    item_bytes: int

    @property
    def pixel_words(self) -> int:
        return ceil_div(self.channels, WORD_BYTES) * self.item_bytes

    def words(self, channels: range) -> range:
        """Returns the words of a pixel that hold some channels."""
        octets = channels.start // WORD_BYTES, ceil_div(channels.stop, WORD_BYTES)
        return range(*(octet * self.item_bytes for octet in octets))


class Places(NamedTuple):
    """Where an instruction's tensors are, each as a matrix with a row for each pixel."""

    source: Place = Place()
    other: Place = Place()
    target: Place = Place()
    table: int = 0
    """Where the entry for channel 0 is, or would be."""


@dataclass(frozen=True, kw_only=True, eq=False)
class MapStage(RowStage):
    operation: Row
    """The fields that do not depend on which pixels and channels are meant."""
    source: Pixels
    other: Pixels | None
    """What the statistic is taken from, or a product's second factor."""
    result: Pixels
    table: Buffer | None = None
    """A word for each channel, padded to whole octets. Several heads' tables lie one after another."""
    head_pixels: int = 0
    """The consecutive pixels that use one head's table, or 0 if there is only one."""
    group: int = 0
    """The channels that share a statistic over all of a sample's pixels, or 0 if each pixel has its own."""

    @functools.cached_property
    def operands(self) -> list[Buffer]:
        read = self.source.buffer, self.other and self.other.buffer, self.table
        return list(dict.fromkeys(buffer for buffer in read if buffer))

    @property
    def pixels(self) -> int:
        return self.target.words // self.result.pixel_words

    @property
    def gathers(self) -> bool:
        """Whether it takes a statistic."""
        return self.operation.operation not in (Operation.RESCALE, Operation.PRODUCT)

    @property
    def grain(self) -> int:
        return self.line_words if self.group else self.result.pixel_words

    @property
    def needs_tiling(self) -> bool:
        longest = self.group or (self.other.channels if self.other and self.gathers else 0)
        return longest > field_limit("other_channels", Row)

    @property
    def overwritable(self) -> Buffer | None:
        at_once = not self.group and self.source.channels <= ROW_TABLE_CHANNELS
        return self.source.buffer if at_once and self.source.item_bytes == self.result.item_bytes else None

    def needs(self, batch: int) -> dict[Buffer, tuple[Integers, Integers]]:
        lines, needs = np.arange(batch * self.lines + 1), {}
        for buffer in self.operands:
            edges = lines * (buffer.words // self.lines)
            needs[buffer] = (0 * lines, 0 * lines + buffer.words) if buffer is self.table else (edges, edges)
        return needs

    def instructions(self, start: int, end: int, address: Callable[[Buffer], int]) -> Iterator[Row]:
        pixels = range(start // self.result.pixel_words, end // self.result.pixel_words)
        for part in cut_at(pixels, self.pixels if self.group else self.head_pixels or MOST_ROWS):
            source, other, target = (
                Place(address(each.buffer) + part.start * each.pixel_words, each.pixel_words)
                for each in (self.source, self.other or self.source, self.result)
            )
            table = address(self.table) + self.table_start(part.start) if self.table else 0
            yield from self.mapped(
                len(part), range(self.source.channels), Places(source, other, target, table)
            )

    def table_start(self, pixel: int) -> int:
        """Returns the first word of the table that a pixel uses."""
        if not self.table or not self.head_pixels:
            return 0
        return pixel // self.head_pixels * round_up(self.source.channels, WORD_BYTES) % self.table.words

    def mapped(self, pixels: int, channels: range, places: Places) -> Iterator[Row]:
        """Yields the instructions for some channels, all of whose statistics are in the scratchpad."""
        for group in cut_at(channels, self.group) if self.group else [channels]:
            if self.group:
                yield self.gather(pixels, group, places.other)
            for part in cut_at(group, ROW_TABLE_CHANNELS):
                yield self.apply(pixels, part, places, Scope.APPLY if self.group else Scope.ROW)

    def gather(self, pixels: int, channels: range, other: Place, **flags: int) -> Row:
        """Returns the instruction that takes one statistic from these channels of some pixels."""
        fields = self._other_fields(channels, other) | flags
        return dataclasses.replace(
            self.operation, scope=Scope.GATHER, gains=Gains.KEPT, inner=pixels, **fields
        )

    def apply(self, pixels: int, channels: range, places: Places, scope: Scope) -> Row:
        """Returns the instruction that writes these channels of some pixels."""
        fields = {}
        if self.other and scope == Scope.ROW:
            fields = self._other_fields(
                range(self.other.channels) if self.gathers else channels, places.other
            )
        skip = channels.start % WORD_BYTES
        return dataclasses.replace(
            self.operation,
            scope=scope,
            inner=pixels,
            channels=len(channels),
            skip=skip,
            source=places.source.at(0, self.source.words(channels).start),
            source_inner_step=places.source.pitch,
            target=places.target.at(0, self.result.words(channels).start),
            target_inner_step=places.target.pitch,
            table=places.table + channels.start - skip if self.table else 0,
            **fields,
        )

    def _other_fields(self, channels: range, place: Place) -> dict[str, int]:
        assert self.other
        return {
            "other": place.at(0, self.other.words(channels).start),
            "other_inner_step": place.pitch,
            "other_channels": len(channels),
            "other_skip": channels.start % WORD_BYTES,
        }
