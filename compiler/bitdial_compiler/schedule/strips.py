"""Runs consecutive stages strip by strip, so that what passes between them never has to go to memory.

In each step, every stage in turn computes its next few lines. A buffer is either resident, which means whole
in the scratchpad, or the scratchpad holds only a window of it, which slides down the buffer at each step.

- A window that is loaded from memory or stored to it has two slots, so that transfers overlap computing.
- A window between two stages has one slot. A kernel taller than one line needs some lines again in the next
  step. These carried lines are moved to the front of the slot: by a copy within the scratchpad or, if the
  memory bus has time to spare, by storing and reloading them.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bitdial_spec.isa import Opcode

from ..codegen import Operand, ProgramBuilder, Repeat
from ..ir import Axis, Buffer, Integers, Piece, ceil_div, split_into_blocks
from ..stages import Stage
from ..stages.rows import RowStage
from .heuristic_cost import halves

type Needs = Mapping[Stage, Mapping[Buffer, tuple[Integers, Integers]]]
"""What `Stage.needs` returns for each stage."""
SHORTEST_RUN = 4
"""A strided load of fewer words a pixel than this is no faster than loading the skipped pixels too."""


class SlidingWindow(NamedTuple):
    """At step k the scratchpad holds words `starts[k]` to `ends[k]` of a buffer."""

    starts: Integers
    ends: Integers
    words: int
    """The most that it holds at any step."""

    @classmethod
    def of(cls, starts: Integers, ends: Integers) -> SlidingWindow:
        return cls(starts, ends, max(int((ends - starts).max()), 0))


@dataclass(frozen=True)
class StripSchedule:
    """Says which lines each stage computes in each step. It holds no addresses yet."""

    stages: Sequence[Stage]
    steps: int
    lines: dict[Stage, Integers]
    """In step k a stage computes its lines `lines[k]` to `lines[k + 1]`, counted through all samples."""
    windows: dict[Buffer, SlidingWindow]

    def target_words(self, stage: Stage, step: int) -> tuple[int, int]:
        """Returns the start and the end of the words of its target that a stage computes in a step."""
        return int(self.lines[stage][step]) * stage.line_words, int(
            self.lines[stage][step + 1]
        ) * stage.line_words

    def carried(self, stage: Stage) -> Integers:
        """Returns, for each step, how many words of a stage's target are still needed from earlier steps."""
        return self.lines[stage][:-1] * stage.line_words - self.windows[stage.target].starts

    def loaded_once(self, buffer: Buffer) -> bool:
        """Returns whether every step needs the same words of a buffer, as it does of a table."""
        starts, ends, _ = self.windows[buffer]
        return not (np.ptp(starts) or np.ptp(ends) or self.strided_reader(buffer))

    def strided_reader(self, buffer: Buffer) -> Stage | None:
        """Returns the buffer's only reader if that is a strided 1x1 kernel, and otherwise None.

        The pixels that such a kernel skips need not be loaded.
        """
        readers = [stage for stage in self.stages if buffer in stage.operands]
        if len(readers) > 1 or len(readers[0].pieces) != 1:
            return None
        piece = readers[0].pieces[0]
        rows, columns, words = piece.rows, piece.columns, piece.read_words
        alone = piece.residual is not buffer
        plain = rows.taps == columns.taps == 1 and not (rows.padded() or columns.padded(words))
        return (
            readers[0]
            if alone and plain and rows.stride >= 0 and columns.stride > words >= SHORTEST_RUN
            else None
        )


def schedule(stages: Sequence[Stage], needs: Needs, steps: int, batch: int) -> StripSchedule:
    """Divides the stages' work into `steps` steps.

    It works backwards from the last stage. A stage whose result no later one reads advances evenly. Any other
    advances in each step just as far as its readers need. `starts` and `ends` collect those needs.
    """
    lines: dict[Stage, Integers] = {}
    starts: dict[Buffer, Integers] = {}
    ends: dict[Buffer, Integers] = {}
    windows = {}
    counts = np.arange(steps + 1)
    for stage in reversed(stages):
        target, total = stage.target, batch * stage.lines
        if target in ends:
            done = np.append(0, -(-ends.pop(target) // stage.line_words))
            done[-1] = total
            first = np.minimum(starts.pop(target), done[:-1] * stage.line_words)
        else:
            unit = stage.lines if steps <= batch else 1  # Steps take whole samples if there are enough.
            done = counts * (total // unit) // steps * unit
            first = done[:-1] * stage.line_words
        lines[stage], windows[target] = done, SlidingWindow.of(first, done[1:] * stage.line_words)
        for buffer, (lowest, highest) in needs[stage].items():
            start, end = lowest[done[:-1]], highest[done[1:]]
            starts[buffer] = np.minimum(starts[buffer], start) if buffer in starts else start
            ends[buffer] = np.maximum(ends[buffer], end) if buffer in ends else end
    windows |= {buffer: SlidingWindow.of(starts[buffer], ends[buffer]) for buffer in ends}
    return StripSchedule(stages, steps, lines, windows)


def reusable_operand(plan: StripSchedule, stage: Stage, needs: Needs) -> Buffer | None:
    """Returns an operand over which the stage may write its result, such as its residual, or else None.

    It may if no other stage of the schedule reads a word of the operand after that word is overwritten.
    """
    if (buffer := stage.overwritable) is None:
        return None
    written = plan.lines[stage][1:] * stage.line_words
    before = True
    for other in plan.stages:
        if other is stage:
            before = False
        elif buffer in needs[other]:
            lines = plan.lines[other]
            if (needs[other][buffer][0][lines[1:] if before else lines[:-1]] < written).any():
                return None
    return buffer


@dataclass(frozen=True)
class Strips:
    """A group of stages that runs in strips: its schedule, and the scratchpad addresses of its buffers."""

    schedule: StripSchedule
    resident: dict[Buffer, int]
    """The address of each buffer that is whole in the scratchpad."""
    slots: dict[Buffer, list[int]]
    """For each other buffer, the addresses of the one or two slots that its window uses in turn."""
    loaded: list[Buffer]
    stored: list[Buffer]
    reloaded: list[Buffer]
    """Buffers whose carried lines are stored, and loaded again at the window's front."""

    @property
    def last_stage(self) -> Stage:
        return self.schedule.stages[-1]

    @property
    def in_memory(self) -> list[Buffer]:
        gates = (gate for stage in self.schedule.stages for gate in stage.gates)
        return [*self.loaded, *self.stored, *self.reloaded, *gates]

    def emit(self, program: ProgramBuilder, mover: Piece) -> None:
        """Adds the group's instructions to a program. `mover` is a piece that copies words unchanged."""
        plan = self.schedule
        carried = {stage: plan.carried(stage) for stage in plan.stages if stage.target in self.slots}
        self._load(program, 0)
        for step in range(plan.steps):
            moves = {stage: int(words[step]) for stage, words in carried.items() if words[step]}
            for stage, words in moves.items():
                if stage.target in self.reloaded and self._distance(stage, step):
                    start = int(plan.windows[stage.target].starts[step])
                    self._transfer(program, Opcode.LOAD, stage.target, step, start, start + words)
            if step + 1 < plan.steps:  # The next step's loads come first, to overlap this step's computing.
                self._load(program, step + 1)
            for stage in plan.stages:
                if stage in moves and stage.target not in self.reloaded:
                    self._slide(program, mover, stage, step, moves[stage])
                self._compute(program, stage, step)

    def _distance(self, stage: Stage, step: int) -> int:
        """Returns how many words the window of a stage's target has moved since the step before."""
        starts = self.schedule.windows[stage.target].starts
        return int(starts[step] - starts[step - 1])

    def _operand(self, buffer: Buffer | None, step: int) -> Operand:
        if buffer is None:
            return Operand()
        if buffer in self.resident:
            return Operand(self.resident[buffer], buffer.words)
        slots, start = self.slots[buffer], int(self.schedule.windows[buffer].starts[step])
        return Operand(slots[step % len(slots)] - start, buffer.words)

    def _transfer(
        self, program: ProgramBuilder, opcode: Opcode, buffer: Buffer, step: int, start: int, end: int
    ) -> None:
        chip = self._operand(buffer, step).address + start
        program.transfer(opcode, program.addresses[buffer] + start, chip, end - start)

    def _load(self, program: ProgramBuilder, step: int) -> None:
        for buffer in self.loaded:
            if reader := self.schedule.strided_reader(buffer):
                self._load_pixels(program, reader, buffer, step)
            elif not step or not self.schedule.loaded_once(buffer):
                starts, ends, _ = self.schedule.windows[buffer]
                self._transfer(program, Opcode.LOAD, buffer, step, int(starts[step]), int(ends[step]))

    def _load_pixels(self, program: ProgramBuilder, reader: Stage, buffer: Buffer, step: int) -> None:
        """Loads only the pixels that a strided reader uses, each to where a full load would put it."""
        blocks = reader.blocks(*self.schedule.target_words(reader, step), program.config.accumulator_depth)
        for piece, (sample, samples, rows, columns) in blocks:
            start = sample * buffer.words + rows.origin * columns.extent + columns.origin
            height, pitch = (
                (samples, buffer.words) if samples > 1 else (rows.positions, rows.stride * columns.extent)
            )
            memory, chip = program.addresses[buffer] + start, self._operand(buffer, step).address + start
            across = Repeat(columns.positions, columns.stride, columns.stride)
            program.transfer(
                Opcode.LOAD, memory, chip, piece.read_words, across, Repeat(height, pitch, pitch)
            )

    def _compute(self, program: ProgramBuilder, stage: Stage, step: int) -> None:
        start, end = self.schedule.target_words(stage, step)
        target = self._operand(stage.target, step)
        for part in halves(stage, start, end, program.config):
            if isinstance(stage, RowStage):
                program.rows(stage.layer, stage.instructions(*part, lambda b: self._operand(b, step).address))
            for piece, block in stage.blocks(*part, program.config.accumulator_depth):
                source, residual = self._operand(piece.source, step), self._operand(piece.residual, step)
                program.compute(stage.layer, piece, block, source, target, residual)
            if stage.target in self.stored:
                self._transfer(program, Opcode.STORE, stage.target, step, *part)
        if (
            stage.target in self.reloaded
            and stage.target not in self.stored
            and step + 1 < self.schedule.steps
        ):
            needed = int(self.schedule.windows[stage.target].starts[step + 1])
            self._transfer(program, Opcode.STORE, stage.target, step, max(start, needed), end)

    def _slide(self, program: ProgramBuilder, mover: Piece, stage: Stage, step: int, words: int) -> None:
        """Copies the carried `words` to the front of their slot.

        The lowest word is copied first, and to a lower address, so the two ranges may overlap.
        """
        distance = self._distance(stage, step)
        if not distance:
            return
        run, front = mover.operation.run, self.slots[stage.target][0]
        whole, rest = divmod(words, run)
        columns = Axis(positions=ceil_div(words, run), stride=run, extent=words, target_step=run)
        remainder = dataclasses.replace(
            mover, operation=dataclasses.replace(mover.operation, last_words=rest)
        )
        for piece, axis in (mover, columns.part(0, whole)), (remainder, columns.part(whole, min(rest, 1))):
            for block in (
                split_into_blocks(0, Axis(), axis, program.config.accumulator_depth) if axis.positions else ()
            ):
                program.compute(
                    stage.layer, piece, block, Operand(front + distance), Operand(front), Operand()
                )
