"""Estimates how long the row unit takes over one instruction when nothing makes it wait."""

from typing import NamedTuple

from bitdial_spec.config import WORD_BYTES
from bitdial_spec.isa import Gains, Operation, Row, Turn

from ..stages.rows import row_octets

START_CYCLES = 130
"""The cycles that an instruction takes besides those of its rows."""
SHORTEST_ROW = 30
ELEMENTS_PER_CYCLE = 4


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
    words = octets * (2 + instruction.source_int16 + instruction.target_int16)
    words += others * (1 + instruction.other_int16)
    table = octets * WORD_BYTES * (instruction.gains == Gains.LOADED)
    each = max(SHORTEST_ROW, words, max(octets, others) * WORD_BYTES // ELEMENTS_PER_CYCLE + 2)
    counted = others * (instruction.operation != Operation.PRODUCT)
    return RowWork(
        START_CYCLES + table + rows * each,
        table + rows * words,
        rows * octets * WORD_BYTES,
        rows * counted * WORD_BYTES,
    )
