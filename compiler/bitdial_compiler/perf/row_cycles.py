"""Estimates how long the row unit takes over one instruction when nothing makes it wait."""

from typing import NamedTuple

from bitdial_spec.config import WORD_BYTES
from bitdial_spec.isa import Gains, Operation, Row, Turn

from ..stages.rows import row_octets

START_CYCLES = 44
"""The cycles that an instruction takes besides those of its rows."""
STATISTIC_CYCLES = 100
"""The further cycles from an instruction's first sums to their statistic."""
SHORTEST_ROW = 28
"""The cycles from one statistic to the next."""
BEATS = 2
"""The cycles in which the lanes take an octet."""


class RowWork(NamedTuple):
    cycles: int
    words: int
    """The words that it reads and writes, each of which takes the scratchpad's shared port for a cycle."""
    outputs: int = 0
    """The elements that it rescales."""
    counted: int = 0
    """The elements that it takes statistics of."""


def row_work(instruction: Row | Turn) -> RowWork:
    rows = instruction.outer * instruction.inner
    if isinstance(instruction, Turn):
        words = rows * instruction.units * 2 * WORD_BYTES
        return RowWork(START_CYCLES + words, words)
    octets, others = row_octets(instruction)
    table = octets * WORD_BYTES * (instruction.gains == Gains.LOADED)
    words, each = _row(instruction, octets, others)
    makes_statistic = others and instruction.operation != Operation.PRODUCT and not instruction.hold
    counted = others * (instruction.operation != Operation.PRODUCT)
    return RowWork(
        START_CYCLES + STATISTIC_CYCLES * bool(makes_statistic) + table + rows * each,
        table + rows * words,
        rows * octets * WORD_BYTES,
        rows * counted * WORD_BYTES,
    )


def _row(row: Row, octets: int, others: int) -> tuple[int, int]:
    """Returns the words and the cycles of one row. Each phase is bound by the port or the lanes."""
    product, keeps = row.operation == Operation.PRODUCT, bool(octets and row.skip)
    other_words = others << row.other_int16
    reads = (octets << row.source_int16) + (keeps << row.target_int16) + other_words * product
    words = reads + (octets << row.target_int16)
    beats = BEATS * (octets + keeps + others * product)
    cycles = max(words, beats + 1, reads + 2) if octets else 0
    if product or not others:
        return words, cycles
    # EXP and SCALE gather a whole word of int8 in a cycle.
    gathering = BEATS * others if row.operation in (Operation.NORM, Operation.RMS) else other_words
    return words + other_words, max(cycles + gathering + 2, SHORTEST_ROW) if octets else gathering + 1
