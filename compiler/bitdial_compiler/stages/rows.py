"""What the stages of the row unit share."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from bitdial_spec.config import WORD_BYTES
from bitdial_spec.isa import Gains, Operation, Row, Scope, Turn

from ..ir import Buffer, Piece, ceil_div
from . import Stage


class Place(NamedTuple):
    """Locates a matrix of words. If only part is there, `address` is where word 0 would be."""

    address: int = 0
    pitch: int = 0
    """The words from one row to the next."""

    def at(self, row: int, word: int = 0) -> int:
        return self.address + row * self.pitch + word


@dataclass(frozen=True, kw_only=True, eq=False)
class RowStage(Stage):
    """A stage that has no pieces for the array, and makes its own instructions."""

    pieces: tuple[Piece, ...] = ()

    def instructions(self, start: int, end: int, address: Callable[[Buffer], int]) -> Iterator[Row | Turn]:
        """Yields the instructions for words `start` to `end` of the target, counted through all samples.

        `address` says where word 0 of a buffer is in the scratchpad, or would be.
        """
        raise NotImplementedError


def chained(first: Stage, second: Stage) -> bool:
    """Returns whether both are the row unit's, and the second can follow the first a few pixels at a time."""
    by_pixel = all(isinstance(stage, RowStage) and stage.beside_rows for stage in (first, second))
    return by_pixel and first.target in second.operands


def row_spans(instruction: Row | Turn) -> tuple[range, ...]:
    """Returns the words that an instruction reads, its table first, and lastly those that it writes."""

    def rows(name: str, words: int) -> range:
        first, inner, outer = (getattr(instruction, name + end) for end in ("", "_inner_step", "_outer_step"))
        last = first + (instruction.inner - 1) * inner + (instruction.outer - 1) * outer
        return range(first, last + words) if words else range(0)

    if isinstance(instruction, Turn):
        line = min(1 << instruction.spread, instruction.last_words)
        written = instruction.units + 4 * instruction.even_step + 3 * instruction.odd_step
        return rows("source", (instruction.lines - 1) * instruction.line_step + line), rows("target", written)
    octets, others = row_octets(instruction)
    return (
        range(
            instruction.table, instruction.table + octets * WORD_BYTES * (instruction.gains == Gains.LOADED)
        ),
        rows("other", others * (1 + instruction.other_int16)),
        rows("source", octets * (1 + instruction.source_int16)),
        rows("target", octets * (1 + instruction.target_int16)),
    )


def row_octets(row: Row) -> tuple[int, int]:
    """Returns the octets that each row maps, and those that it reads from `other`."""
    reads_other = row.scope != Scope.APPLY and row.operation != Operation.RESCALE
    return (
        ceil_div(row.skip + row.channels, WORD_BYTES) * (row.scope != Scope.GATHER),
        ceil_div(row.other_skip + row.other_channels, WORD_BYTES) * reads_other,
    )
