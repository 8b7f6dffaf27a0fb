"""Interleaves a program's queues in the order in which their instructions are expected to start.

The dispatcher stops at an instruction whose queue is full. A long run of instructions for the row unit would
therefore hold up the computes behind it, even those that need none of their results. Waits count each queue's
own instructions, so the queues can be interleaved in any way that keeps an instruction behind those that it
waits for.
"""

from collections.abc import Sequence

from bitdial_spec.config import WORD_BYTES, Config
from bitdial_spec.isa import QUEUES, TRACE_DEPTH, Compute, Instruction, Opcode, Transfer, queue_of, waits_of

from .perf.instruction_cycles import bandwidth, round_trip, work
from .perf.row_cycles import row_work
from .schedule.heuristic_cost import PLANNING_WIDTH


def interleaved(instructions: Sequence[Instruction], config: Config) -> list[Instruction]:
    """Returns the instructions in the order in which they would start if no queue were ever full."""
    ends: list[list[float]] = [[0] for _ in QUEUES]
    starts, traces, records = [], [0.0] * TRACE_DEPTH, 0
    for instruction in instructions:
        own = ends[queue_of(instruction)]
        start = max(own[-1], *(each[count] for each, count in zip(ends, waits_of(instruction), strict=True)))
        if isinstance(instruction, Compute):
            # Computing stops if too many records wait, so their TRACE instructions must not fall behind.
            start = max(start, traces[records + 1])
            records += instruction.trace
        starts.append(start)
        own.append(start + _cycles(instruction, config))
        if instruction.opcode == Opcode.TRACE:
            traces.append(own[-1])
    return [instructions[index] for index in sorted(range(len(starts)), key=starts.__getitem__)]


def _cycles(instruction: Instruction, config: Config) -> float:
    if isinstance(instruction, Transfer):
        size = instruction.run * instruction.inner * instruction.outer * WORD_BYTES
        return size / bandwidth(config) + round_trip(config)
    if isinstance(instruction, Compute):
        effort = work(instruction, instruction, PLANNING_WIDTH, config)
        return max(effort.cycles, (effort.weight_bytes + effort.table_bytes) / bandwidth(config))
    return row_work(instruction).cycles
