"""Rough cycle counts, by which the planner compares schedules before any instruction exists."""

from typing import NamedTuple

from bitdial_spec.config import WORD_BYTES, Config
from bitdial_spec.isa import Compute, Row

from ..ir import Block, Loops, Piece, round_up
from ..perf.instruction_cycles import DECODE_CYCLES, bandwidth, round_trip, work
from ..perf.row_cycles import row_work
from ..stages import Stage
from ..stages.matrices import MatrixStage
from ..stages.rows import RowStage
from ..stages.turns import TurnStage

PLANNING_WIDTH = 4
"""One program serves all bit widths, so it is planned for one in the middle."""
CONTENTION = 0.05
"""Computing and transferring do not overlap perfectly. This share of the shorter is added to the longer."""
HIDDEN = 0.4
"""If the stage before or after the row unit's work runs in halves, it hides this share of that work."""


class Price(NamedTuple):
    """The cost of some computing, without the loads and stores of its activations."""

    cycles: float
    fetched: float
    """The bytes of weights, tables and instructions that it reads from memory."""


def block_price(piece: Piece, block: Block, pinned: bool, config: Config) -> Price:
    """Returns the cost of one compute instruction, which is limited by the array or by the memory."""
    effort = work(piece.operation, Loops.of(block, piece.sweep), 8 if pinned else PLANNING_WIDTH, config)
    fetched = effort.streamed_bytes + Compute.WORDS * WORD_BYTES
    gap = max(effort.opening_bytes // config.stream_bytes + DECODE_CYCLES - effort.closing_cycles, 0)
    return Price(max(effort.cycles + gap, fetched / bandwidth(config)), fetched)


def stage_price(stage: Stage, start: int, end: int, config: Config) -> Price:
    """Returns the cost of computing words `start` to `end` of a stage's target."""
    unit = stage.matrix_words if isinstance(stage, MatrixStage | TurnStage) else max(end, 1)
    first, last = round_up(start, unit), end // unit * unit
    if last - first > unit:  # Every whole matrix costs the same.
        parts = (start, first, 1), (first, first + unit, (last - first) // unit), (last, end, 1)
        costs = [[times * cost for cost in stage_price(stage, a, b, config)] for a, b, times in parts]
        return Price(*map(sum, zip(*costs, strict=True)))
    if isinstance(stage, RowStage):
        cycles = [row_work(each).cycles for each in stage.instructions(start, end, lambda buffer: 0)]
        return Price(sum(cycles), len(cycles) * Row.WORDS * WORD_BYTES)
    blocks = stage.blocks(start, end, config.accumulator_depth)
    prices = [block_price(piece, block, stage.pinned, config) for piece, block in blocks]
    return Price(sum(price.cycles for price in prices), sum(price.fetched for price in prices))


def halves(stage: Stage, start: int, end: int, config: Config) -> list[tuple[int, int]]:
    """Returns the parts in which to compute words `start` to `end`: two if that hides more of the row unit's
    work than it costs to read the weights twice, and otherwise one.
    """
    middle = end - (end - start) // (2 * stage.grain) * stage.grain
    if not stage.beside_rows or middle == end:
        return [(start, end)]
    parts = [(start, middle), (middle, end)]
    if isinstance(stage, RowStage):
        return parts
    whole, *each = (stage_price(stage, *part, config).cycles for part in [(start, end), *parts])
    hidden = HIDDEN * stage.beside_rows * (end - start) / stage.target.words
    return parts if sum(each) - whole < hidden else [(start, end)]


def sliding_cycles(words: int, steps: int, config: Config) -> float:
    """Returns the cycles for copying carried lines within the scratchpad, `words` over all the steps."""
    return words * WORD_BYTES / config.lanes + steps * DECODE_CYCLES


def reload_stall(words: int, steps: int, step_cycles: float, config: Config) -> float:
    """Returns the cycles that the array waits if carried lines are loaded from memory and not copied.

    The loads overlap the computing of each step's new lines, which takes `step_cycles`.
    """
    loading = words * max(WORD_BYTES / bandwidth(config), 1)
    return max(loading + steps * (round_trip(config) - step_cycles), 0)


def overlapped(price: Price, moved_words: float, exposed_words: float, config: Config) -> float:
    """Returns the total cycles of some computing and of the loads and stores of `moved_words` around it.

    `exposed_words` of those move before the computing can start or after it ends. The rest overlap it.
    """
    rate = bandwidth(config)
    word_cycles = max(WORD_BYTES / rate, 1)
    hidden = (moved_words - exposed_words) * word_cycles
    transfers = max(hidden, (price.fetched + (moved_words - exposed_words) * WORD_BYTES) / rate)
    exposed = exposed_words * word_cycles + (2 * config.memory_latency if exposed_words else 0)
    return max(price.cycles, transfers) + CONTENTION * min(price.cycles, hidden) + exposed
