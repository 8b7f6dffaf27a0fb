"""Works out what a group of strips needs and costs, so that the planner can compare it with others."""

import itertools
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from bitdial_spec.config import Config

from ..ir import Buffer
from ..perf.instruction_cycles import DRAIN_CYCLES
from ..stages import Stage
from ..stages.rows import RowStage, chained
from .allocation import LiveRange, Span, place_resident
from .heuristic_cost import Price, halves, overlapped, reload_stall, sliding_cycles, stage_price
from .placement import Layout, Request, place
from .strips import StripSchedule


class Trail(NamedTuple):
    """Where a group's last stages may still be at work when the other unit starts on the next group."""

    spans: list[Span]
    row_cycles: float = 0
    """How long they take if they are the row unit's, and otherwise 0."""


class Candidate(NamedTuple):
    """The needs and costs of a strip schedule, as far as they do not depend on which buffers are resident."""

    schedule: StripSchedule
    end: int
    """The index of the first stage after the schedule."""
    price: Price
    live_ranges: dict[Buffer, list[LiveRange]]
    """The scratchpad space for each buffer's window, if it is not resident: one range for each slot."""
    carried: dict[Buffer, tuple[int, float]]
    """The words that each window carries from step to step, and the cycles lost if they are reloaded."""
    traffic: dict[Buffer, tuple[int, int]]
    """The words to load or store for each buffer, and how many of them cannot overlap any computing."""


class Costs:
    """Prices and places the groups that the planner tries, for one list of stages."""

    def __init__(
        self, stages: Sequence[Stage], wanted: Collection[Buffer], config: Config, batch: int
    ) -> None:
        self.stages, self.wanted, self.config, self.batch = stages, wanted, config, batch
        self.capacity = config.scratchpad_words
        self.needs = {stage: stage.needs(batch) for stage in stages}
        self.last_read = {buffer: index for index, stage in enumerate(stages) for buffer in stage.operands}
        self._prices: dict[tuple[Stage, int], Price] = {}
        self._halves: dict[tuple[Stage, int], float] = {}

    def price(self, stage: Stage, lines: int) -> Price:
        """Returns the cost of computing that many lines in one step, measured in the middle of the image."""
        if (stage, lines) not in self._prices:
            first = (stage.lines - lines) // 2 if lines < stage.lines else 0
            start, end = first * stage.line_words, (first + lines) * stage.line_words
            cycles, fetched = stage_price(stage, start, end, self.config)
            self._prices[stage, lines] = Price(cycles + DRAIN_CYCLES * (lines > 0), fetched)
        return self._prices[stage, lines]

    def candidate(self, plan: StripSchedule, end: int) -> Candidate | None:
        """Works out a schedule's needs and costs. Returns None if its windows cannot fit the scratchpad."""
        stages, windows = plan.stages, plan.windows
        if max(window.words for window in windows.values()) > self.capacity:
            return None
        last_read = {buffer: index for index, stage in enumerate(stages) for buffer in stage.operands}
        makers = {stage.target: index for index, stage in enumerate(stages)}
        live_ranges, carrying, traffic = {}, {}, {}
        in_rows = {
            b for stage in stages if isinstance(stage, RowStage) for b in (stage.target, *stage.operands)
        }
        for buffer, window in windows.items():
            always = LiveRange(window.words, 0, len(stages))
            live_ranges[buffer] = [always] * min(plan.steps, 2)
            if buffer not in makers:  # It is loaded, and nothing can be computed during the first load.
                sizes = np.maximum(window.ends - window.starts, 0)
                if plan.loaded_once(buffer):
                    live_ranges[buffer], sizes = [always], sizes[:1]
                elif reader := plan.strided_reader(buffer):
                    piece = reader.pieces[0]
                    words = piece.rows.positions * piece.columns.positions * (piece.read_words + 1)
                    sizes = np.diff(plan.lines[reader]) * words // reader.lines
                traffic[buffer] = int(sizes.sum()), int(sizes[0])
                continue
            # It is computed here. If it is stored, nothing overlaps the last stage's last store.
            stage = stages[makers[buffer]]
            lines = plan.lines[stage]
            last = int(lines[-1] - lines[-2]) * stage.line_words
            traffic[buffer] = self.batch * buffer.words, last if stage is stages[-1] else 0
            if buffer in last_read:  # It passes between two of the stages, and so has a single slot.
                carried = int(plan.carried(stage).sum())
                short_lived = not carried and buffer not in self.wanted and self.last_read[buffer] < end
                short_lived &= buffer not in in_rows  # The row unit works while other stages do.
                live_ranges[buffer] = [
                    LiveRange(window.words, makers[buffer], last_read[buffer]) if short_lived else always
                ]
                if carried:
                    step_cycles = self.step_cycles(plan, stage)
                    carrying[buffer] = carried, reload_stall(carried, plan.steps, step_cycles, self.config)
        inner = [live_ranges[b][0] for b in makers if self.last_read.get(b, -1) < end]
        peak = max(sum(x.words for x in inner if x.first <= t <= x.last) for t in range(len(stages)))
        if peak > self.capacity:
            return None
        cycles = fetched = 0.0
        for stage in stages:
            counts = np.diff(plan.lines[stage]).tolist()
            for lines_made in set(counts):
                price, times = self.price(stage, lines_made), counts.count(lines_made)
                cycles, fetched = cycles + times * price.cycles, fetched + times * price.fetched
        if in_rows:
            cycles += plan.steps * sum(self._unhidden(plan, *pair) for pair in itertools.pairwise(stages))
        return Candidate(plan, end, Price(cycles, fetched), live_ranges, carrying, traffic)

    def _unhidden(self, plan: StripSchedule, first: Stage, second: Stage) -> float:
        """Returns the cycles that a step loses if two of its stages are too thin to overlap by halves."""
        rows, array = (first, second) if isinstance(first, RowStage) else (second, first)
        if isinstance(array, RowStage) or not isinstance(rows, RowStage):
            return 0
        key = array, int(plan.lines[array][-1]) // plan.steps * array.line_words
        if key not in self._halves:
            whole, *parts = (0, key[1]), *halves(array, 0, key[1], self.config)
            prices = [stage_price(array, *part, self.config).cycles for part in (whole, *parts)]
            self._halves[key] = sum(prices[1:]) - prices[0] if len(parts) > 1 else math.inf
        chain = [
            stage for stage in plan.stages if stage is rows or chained(stage, rows) or chained(rows, stage)
        ]
        return min(self._halves[key], sum(self.step_cycles(plan, stage) for stage in chain) / 2)

    def cycles(
        self, candidate: Candidate, staying: Sequence[Buffer], stored: list[Buffer], moving: list[Buffer]
    ) -> tuple[float, list[Buffer]]:
        """Returns a group's cycles, and the buffers whose carried lines are faster reloaded than copied.

        `staying` are the results that stay resident, and `moving` the buffers that are loaded or stored.
        """
        steps, config = candidate.schedule.steps, self.config
        moved, exposed = (sum(candidate.traffic[buffer][n] for buffer in moving) for n in range(2))
        carried = {buffer: move for buffer, move in candidate.carried.items() if buffer not in staying}
        busy = candidate.price.cycles + sum(sliding_cycles(n, steps, config) for n, _ in carried.values())
        best, reloaded = overlapped(Price(busy, candidate.price.fetched), moved, exposed, config), []
        for buffer, (words, stall) in carried.items():
            less = busy - sliding_cycles(words, steps, config) + stall
            more = moved + words * (1 if buffer in stored else 2)
            if (cycles := overlapped(Price(less, candidate.price.fetched), more, exposed, config)) < best:
                best, busy, moved = cycles, less, more
                reloaded.append(buffer)
        return best, reloaded

    def waiting(self, before: Trail, candidate: Candidate) -> float:
        """Returns the cycles lost because the row unit's work before a group cannot be hidden by halves.

        The group may be too short to hide it, or be further work that holds up the first half.
        """
        first, start = candidate.schedule.stages[0], candidate.end - len(candidate.schedule.stages)
        if not before.row_cycles or not first.beside_rows:
            return 0
        if isinstance(first, RowStage):
            return before.row_cycles / 2 * chained(self.stages[start - 1], first)
        return max(before.row_cycles - candidate.price.cycles, 0) / 2

    def follow(self, before: Trail, request: Request, end: int) -> tuple[Layout, Trail, float] | None:
        """Places a group's buffers. Returns their layout, its trail, and the cycles lost to clashes.

        The array and the row unit overlap only if one does not write where the other is still at work. So a
        group avoids the trail of the other unit, and one of the row unit leaves room for the next result.
        """
        plan, lost = request.plan, 0.0
        in_rows = [isinstance(stage, RowStage) for stage in plan.stages]
        given = request, self.needs, self.batch, self.capacity
        changes = bool(before.row_cycles) != in_rows[0]
        # The row unit can follow the array through a buffer of the same size, half by half.
        follows = self.batch * plan.stages[0].target.words * (in_rows[0] and not plan.stages[0].overwritable)
        layout = place(*given, [s for s in before.spans if s.end - s.start != follows]) if changes else None
        if layout is None:
            layout = place(*given, ())
            lost = (before.row_cycles or self.step_cycles(plan, plan.stages[0]) / 2) if changes else 0
        if layout is None:
            return None
        tail = list(itertools.takewhile(lambda stage: isinstance(stage, RowStage), reversed(plan.stages)))
        buffers = {b for stage in tail or plan.stages[-1:] for b in (stage.target, *stage.operands)}
        spans = [span for buffer in buffers for span in layout.spans(buffer)]
        steps = plan.steps if all(in_rows) else 1
        trail = Trail(spans, steps * sum(self.step_cycles(plan, stage) for stage in tail))
        if all(in_rows) and before.row_cycles:
            trail = Trail([*before.spans, *spans], before.row_cycles + trail.row_cycles)
        if tail and end < len(self.stages) and not isinstance(following := self.stages[end], RowStage):
            words, kept = self.batch * following.target.words, list(layout.after.values())
            beside, clear = (
                place_resident(words, each, (), self.capacity) for each in (kept, kept + trail.spans)
            )
            lost += trail.row_cycles / 2 if beside and not clear and not following.overwritable else 0
        return layout, trail, lost

    def step_cycles(self, plan: StripSchedule, stage: Stage) -> float:
        return self.price(stage, int(plan.lines[stage][-1]) // plan.steps).cycles
