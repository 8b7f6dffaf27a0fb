"""Chooses which stages run together, in how many strips, and which buffers stay in the scratchpad.

A plan divides the list of stages into groups, and each group runs as `Strips`, `Tiles` or `PerSample`. The
planner is a beam search from the first stage to the last. At each cut between two stages it keeps the fastest
way found to get there for each set of resident buffers, which are those left whole in the scratchpad. It then
extends the best few of those by every group that could start at that cut.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bitdial_spec.config import Config
from bitdial_spec.errors import BitdialError

from ..ir import Buffer
from ..perf.instruction_cycles import DRAIN_CYCLES
from ..stages import Stage
from ..stages.rows import RowStage
from ..stages.turns import PlanesStage
from .allocation import LiveRange, Span, place_resident
from .heuristic_cost import HIDDEN, Price, halves, overlapped, reload_stall, sliding_cycles, stage_price
from .per_sample import PerSample
from .placement import Layout, Request, place
from .row_tiles import RowTiles
from .strips import Strips, StripSchedule, schedule
from .tiles import Tiles, tile

type Group = Strips | Tiles | RowTiles | PerSample

BEAM_WIDTH = 4
"""How many states are extended from each cut, besides the one that has nothing resident."""
LONGEST_GROUP = 8
"""The most stages that run together in strips."""
CROWDED = 0.8
"""If the live buffers take less than this share of the scratchpad, they fit despite fragmentation."""
GOOD_ENOUGH = 1.15
"""Tiles are not tried for a stage whose strips take less than this multiple of its pure computing time."""
STEP_GROWTH = 1.25
"""Each number of strips that is tried is about this multiple of the one before."""


class _Trail(NamedTuple):
    """Where a group's last stages may still be at work when the other unit starts on the next group."""

    spans: list[Span]
    row_cycles: float = 0
    """How long they take if they are the row unit's, and otherwise 0."""


class _State(NamedTuple):
    """A plan for the stages up to some cut: its last group, and the state `before` that group."""

    cycles: float
    resident: dict[Buffer, Span]
    group: Group | None = None
    before: _State | None = None
    trail: _Trail = _Trail([])


class _Candidate(NamedTuple):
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


def plan(
    stages: Sequence[Stage],
    wanted: Collection[Buffer],
    config: Config,
    batch: int,
    pauses: Collection[Stage] = (),
) -> list[Group]:
    """Returns the groups that run the stages in the fewest cycles that the search finds.

    `wanted` are the buffers that must end up in memory. Each stage in `pauses` is the last of its group.
    """
    return _Planner(stages, wanted, config, batch, pauses).search()


class _Planner:
    def __init__(
        self,
        stages: Sequence[Stage],
        wanted: Collection[Buffer],
        config: Config,
        batch: int,
        pauses: Collection[Stage],
    ) -> None:
        self.stages, self.config, self.batch, self.pauses = stages, config, batch, pauses
        self.capacity = config.scratchpad_words
        self.wanted = {*wanted, *(gate for stage in stages for gate in stage.gates)}
        self.needs = {stage: stage.needs(batch) for stage in stages}
        self.last_read = {buffer: index for index, stage in enumerate(stages) for buffer in stage.operands}
        self.computed = {stage.target for stage in stages}
        first_use = {
            b: i for i, stage in reversed(list(enumerate(stages))) for b in (stage.target, *stage.operands)
        }
        self.pressure = np.zeros(len(stages), np.int64)
        """For each stage, the scratchpad words that would be in use if every live buffer were resident."""
        for buffer, first in first_use.items():
            self.pressure[first : self.last_read.get(buffer, first) + 1] += batch * buffer.words
        self.states: list[dict[frozenset[Buffer], _State]] = [{} for _ in range(len(stages) + 1)]
        """For each cut, the best state for each set of resident buffers. Cut n lies before stage n."""
        self._prices: dict[tuple[Stage, int], Price] = {}
        self._halves: dict[tuple[Stage, int], float] = {}

    def search(self) -> list[Group]:
        self.states[0][frozenset()] = _State(0, {})
        refusal, per_sample = None, self._per_sample_groups() if self.batch > 1 else {}
        for start, stage in enumerate(self.stages):
            ranked = sorted(self.states[start].values(), key=lambda state: state.cycles)
            beam = [state for rank, state in enumerate(ranked) if rank < BEAM_WIDTH or not state.resident]
            for end in self._group_ends(start) if beam else ():
                if not self._try_strips(start, end, beam) and end > start + 1:
                    break
            # Tiles and per-sample groups use the whole scratchpad, so nothing may be resident before them.
            if emptied := self.states[start].get(frozenset()):
                for end, cycles, group in per_sample.get(start, ()):
                    self._offer(end, _State(emptied.cycles + cycles, {}, group, emptied))
                try:
                    self._try_tiles(stage, start, emptied)
                except BitdialError as error:
                    refusal = error  # It matters only if no other plan gets past this stage.
        state = self.states[-1].get(frozenset())
        if state is None:
            assert refusal is not None
            raise refusal
        groups = []
        while state.group and state.before:
            groups.append(state.group)
            state = state.before
        return groups[::-1]

    def _try_tiles(self, stage: Stage, start: int, state: _State) -> None:
        incumbent = self.states[start + 1].get(frozenset())
        computing = self._price(stage, self.batch * stage.lines).cycles
        if incumbent and incumbent.cycles < state.cycles + GOOD_ENOUGH * computing:
            return
        given = self.config, self.batch
        tiles = RowTiles(stage, *given) if isinstance(stage, RowStage) else tile(stage, *given)
        self._offer(start + 1, _State(state.cycles + tiles.cycles, {}, tiles, state))

    def _offer(self, end: int, state: _State) -> None:
        """Records a state that has nothing resident, unless cut `end` already has a faster one."""
        incumbent = self.states[end].get(frozenset())
        if incumbent is None or state.cycles < incumbent.cycles:
            self.states[end][frozenset()] = state

    def _per_sample_groups(self) -> dict[int, list[tuple[int, float, PerSample]]]:
        """Returns the groups that could run one sample at a time, as (end, cycles, group) by first stage.

        It plans for a batch of 1, and takes the stretches between two states that have nothing resident.
        """
        single = _Planner(self.stages, self.wanted, self.config, 1, self.pauses)
        single.search()
        emptied = {
            cut: states[frozenset()] for cut, states in enumerate(single.states) if frozenset() in states
        }
        cuts = {id(state): cut for cut, state in emptied.items()}
        found = defaultdict(list)
        for end, last in emptied.items():
            groups: list[Strips | Tiles | RowTiles] = []
            state = last
            while state.before and (state.resident or not groups):
                assert isinstance(state.group, Strips | Tiles | RowTiles)
                groups, state = [state.group, *groups], state.before
            start = cuts[id(state)]
            if groups and not any(stage in self.pauses for stage in self.stages[start : end - 1]):
                group = PerSample(groups, self.batch)
                found[start].append((end, self.batch * (last.cycles - state.cycles), group))
        return found

    def _group_ends(self, start: int) -> Iterator[int]:
        """Yields the cuts at which a group of strips from stage `start` could end, nearest first.

        A group grows only while that may pay: it keeps large buffers out of memory when the scratchpad is
        crowded, or it overlaps computing with the loading of the model's input. It cannot include both the
        maker and the reader of a gate, which has to pass through memory.
        """
        made: set[Buffer] = set()
        touched: set[Buffer] = set()
        with_rows = False
        crowded = self.pressure[start : start + LONGEST_GROUP].max() > CROWDED * self.capacity
        for index in range(start, min(start + LONGEST_GROUP, len(self.stages))):
            stage = self.stages[index]
            if stage.needs_tiling:
                return
            with_rows = with_rows or isinstance(stage, RowStage)
            if with_rows:  # Its stages overlap well enough as separate groups, if they fit.
                crowded = self.pressure[start : index + 1].max() > CROWDED * self.capacity
            if made:
                live = sum(b.words for b in touched if self.last_read.get(b, -1) >= index) * self.batch
                loads_input = index - start < 3 and touched - self.computed
                saves_traffic = crowded and live > self.capacity // 8
                if made.intersection(stage.gates) or not (saves_traffic or loads_input):
                    return
            made.add(stage.target)
            touched.update(b for b in (stage.target, *stage.operands) if b.constant is None)
            yield index + 1
            if stage in self.pauses or isinstance(stage, PlanesStage):
                return

    def _step_counts(self, lines: int) -> Iterator[int]:
        """Yields rising numbers of steps: first with whole samples in a step, then with strips of each."""
        for total, unit in (self.batch, 1), (lines, self.batch):
            steps = 1
            while steps <= total:
                yield steps * unit
                size = math.ceil(total / steps) - 1
                if not size:
                    break
                steps = math.ceil(total / min(size, math.ceil(total / (steps * STEP_GROWTH))))

    def _try_strips(self, start: int, end: int, beam: list[_State]) -> bool:
        """Extends the beam's states by the stages from `start` to `end`, run in ever thinner strips.

        It stops once thinner strips no longer lower the cost or can avoid a clash. Returns whether any
        schedule fitted.
        """
        stages = self.stages[start:end]
        largest = max(buffer.words for stage in stages for buffer in (stage.target, *stage.operands))
        best, fitted = math.inf, False
        for steps in dict.fromkeys(self._step_counts(stages[-1].lines)):
            # Several stages in one step are no better than separate groups, and a strip that is twice the
            # size of the scratchpad cannot fit.
            if (steps == 1 and len(stages) > 1) or self.batch * largest > 2 * steps * self.capacity:
                continue
            candidate = self._candidate(schedule(stages, self.needs, steps, self.batch), end)
            if candidate is None:
                continue
            if candidate.price.cycles >= best:
                break
            costs, clashes = zip(*(self._extend(state, candidate) for state in beam), strict=True)
            if best <= max(costs) < math.inf and not any(clashes):
                break
            best, fitted = min(best, max(costs)), fitted or min(costs) < math.inf
        return fitted

    def _price(self, stage: Stage, lines: int) -> Price:
        """Returns the cost of computing that many lines in one step, measured in the middle of the image."""
        if (stage, lines) not in self._prices:
            first = (stage.lines - lines) // 2 if lines < stage.lines else 0
            start, end = first * stage.line_words, (first + lines) * stage.line_words
            cycles, fetched = stage_price(stage, start, end, self.config)
            self._prices[stage, lines] = Price(cycles + DRAIN_CYCLES * (lines > 0), fetched)
        return self._prices[stage, lines]

    def _candidate(self, plan: StripSchedule, end: int) -> _Candidate | None:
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
                    step_cycles = self._step_cycles(plan, stage)
                    carrying[buffer] = carried, reload_stall(carried, plan.steps, step_cycles, self.config)
        inner = [live_ranges[b][0] for b in makers if self.last_read.get(b, -1) < end]
        peak = max(sum(x.words for x in inner if x.first <= t <= x.last) for t in range(len(stages)))
        if peak > self.capacity:
            return None
        cycles = fetched = 0.0
        for stage in stages:
            counts = np.diff(plan.lines[stage]).tolist()
            for lines_made in set(counts):
                price, times = self._price(stage, lines_made), counts.count(lines_made)
                cycles, fetched = cycles + times * price.cycles, fetched + times * price.fetched
        if in_rows:
            cycles += plan.steps * sum(self._unhidden(plan, *pair) for pair in itertools.pairwise(stages))
        return _Candidate(plan, end, Price(cycles, fetched), live_ranges, carrying, traffic)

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
        return min(self._halves[key], HIDDEN * self._step_cycles(plan, rows))

    def _extend(self, state: _State, candidate: _Candidate) -> tuple[float, bool]:
        """Follows `state` with the candidate, once for each choice of which of its results stay resident.

        Returns the cycles of the slowest choice, and whether any clashes with the other unit's work. The
        cycles are infinite if a choice did not fit, since that one might fit with thinner strips.
        """
        stages, end = candidate.schedule.stages, candidate.end
        made = [stage.target for stage in stages]
        later = [buffer for buffer in made if self.last_read.get(buffer, -1) >= end]
        lasting = {b: span for b, span in state.resident.items() if self.last_read[b] >= end}
        room = self.capacity - sum(span.end - span.start for span in lasting.values())
        # Only the last three that could fit are considered, which limits the choices to eight.
        small = [buffer for buffer in later if self.batch * buffer.words <= room][-3:]
        costs, clashes = [], False
        for staying in itertools.chain(*(itertools.combinations(small, n) for n in range(len(small) + 1))):
            stored = [b for b in made if b in self.wanted or (b in later and b not in staying)]
            moving = [b for b in candidate.traffic if b in stored or not (b in made or b in state.resident)]
            cycles, reloaded = self._cycles(candidate, staying, stored, moving)
            key = frozenset([*lasting, *staying])
            incumbent = self.states[end].get(key)
            if incumbent is None or state.cycles + cycles < incumbent.cycles:
                request = Request(candidate.schedule, candidate.live_ranges, state.resident, lasting, staying)
                if (placed := self._follow(state, request, end)) is None:
                    costs.append(math.inf)
                    continue
                layout, trail, lost = placed
                cycles, clashes = cycles + lost, clashes or lost > 0
                if incumbent is None or state.cycles + cycles < incumbent.cycles:
                    resident = {buffer: span.start for buffer, span in layout.resident.items()}
                    slots = {buffer: [span.start for span in spans] for buffer, spans in layout.slots.items()}
                    group = Strips(candidate.schedule, resident, slots, request.loaded, stored, reloaded)
                    self.states[end][key] = _State(state.cycles + cycles, layout.after, group, state, trail)
            costs.append(cycles)
        return max(costs), clashes

    def _cycles(
        self, candidate: _Candidate, staying: Sequence[Buffer], stored: list[Buffer], moving: list[Buffer]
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

    def _follow(self, state: _State, request: Request, end: int) -> tuple[Layout, _Trail, float] | None:
        """Places a group's buffers. Returns their layout, its trail, and the cycles lost to clashes.

        The array and the row unit overlap only if one does not write where the other is still at work. So a
        group avoids the trail of the other unit, and one of the row unit leaves room for the next result.
        """
        plan, before, lost = request.plan, state.trail, 0.0
        in_rows = [isinstance(stage, RowStage) for stage in plan.stages]
        given = request, self.needs, self.batch, self.capacity
        changes = bool(before.row_cycles) != in_rows[0]
        # The row unit can follow the array through a buffer of the same size, half by half.
        follows = self.batch * plan.stages[0].target.words if in_rows[0] else 0
        layout = place(*given, [s for s in before.spans if s.end - s.start != follows]) if changes else None
        if layout is None:
            layout = place(*given, ())
            lost = (before.row_cycles or self._step_cycles(plan, plan.stages[0]) / 2) if changes else 0
        if layout is None:
            return None
        tail = list(itertools.takewhile(lambda stage: isinstance(stage, RowStage), reversed(plan.stages)))
        buffers = {b for stage in tail or plan.stages[-1:] for b in (stage.target, *stage.operands)}
        spans = [span for buffer in buffers for span in layout.spans(buffer)]
        steps = plan.steps if all(in_rows) else 1
        trail = _Trail(spans, steps * sum(self._step_cycles(plan, stage) for stage in tail))
        if all(in_rows) and before.row_cycles:
            trail = _Trail([*before.spans, *spans], before.row_cycles + trail.row_cycles)
        if tail and end < len(self.stages) and not isinstance(following := self.stages[end], RowStage):
            words, kept = self.batch * following.target.words, list(layout.after.values())
            beside, clear = (
                place_resident(words, each, (), self.capacity) for each in (kept, kept + trail.spans)
            )
            lost += trail.row_cycles / 2 if beside and not clear and not following.overwritable else 0
        return layout, trail, lost

    def _step_cycles(self, plan: StripSchedule, stage: Stage) -> float:
        return self._price(stage, int(plan.lines[stage][-1]) // plan.steps).cycles
