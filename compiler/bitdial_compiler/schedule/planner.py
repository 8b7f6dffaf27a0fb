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
from .allocation import LiveRange, Span, allocate, place_resident
from .heuristic_cost import Price, overlapped, reload_stall, sliding_cycles, stage_price
from .per_sample import PerSample
from .row_tiles import RowTiles
from .strips import Strips, StripSchedule, reusable_operand, schedule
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


class _State(NamedTuple):
    """A plan for the stages up to some cut: its last group, and the state `before` that group."""

    cycles: float
    resident: dict[Buffer, Span]
    group: Group | None = None
    before: _State | None = None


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
        crowded = self.pressure[start : start + LONGEST_GROUP].max() > CROWDED * self.capacity
        for index in range(start, min(start + LONGEST_GROUP, len(self.stages))):
            stage = self.stages[index]
            if stage.needs_tiling:
                return
            if made:
                live = sum(b.words for b in touched if self.last_read.get(b, -1) >= index) * self.batch
                loads_input = index - start < 3 and touched - self.computed
                saves_traffic = crowded and live > self.capacity // 8
                if made.intersection(stage.gates) or not (saves_traffic or loads_input):
                    return
            made.add(stage.target)
            touched.update(b for b in (stage.target, *stage.operands) if b.constant is None)
            yield index + 1
            if stage in self.pauses:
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

        It stops once thinner strips no longer lower the cost. Returns whether any schedule fitted.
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
            costs = [self._extend(state, candidate) for state in beam]
            if best <= max(costs) < math.inf:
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
                live_ranges[buffer] = [
                    LiveRange(window.words, makers[buffer], last_read[buffer]) if short_lived else always
                ]
                if carried:
                    step_cycles = self._price(stage, int(lines[-1]) // plan.steps).cycles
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
        return _Candidate(plan, end, Price(cycles, fetched), live_ranges, carrying, traffic)

    def _extend(self, state: _State, candidate: _Candidate) -> float:
        """Follows `state` with the candidate, once for each choice of which of its results stay resident.

        Returns the cycles of the slowest choice. It returns infinity if a choice did not fit, since that one
        might fit with thinner strips.
        """
        stages, end = candidate.schedule.stages, candidate.end
        made = [stage.target for stage in stages]
        later = [buffer for buffer in made if self.last_read.get(buffer, -1) >= end]
        lasting = {b: span for b, span in state.resident.items() if self.last_read[b] >= end}
        room = self.capacity - sum(span.end - span.start for span in lasting.values())
        # Only the last three that could fit are considered, which limits the choices to eight.
        small = [buffer for buffer in later if self.batch * buffer.words <= room][-3:]
        costs = []
        for staying in itertools.chain(*(itertools.combinations(small, n) for n in range(len(small) + 1))):
            stored = [b for b in made if b in self.wanted or (b in later and b not in staying)]
            moving = [b for b in candidate.traffic if b in stored or not (b in made or b in state.resident)]
            cycles, reloaded = self._cycles(candidate, staying, stored, moving)
            key = frozenset([*lasting, *staying])
            incumbent = self.states[end].get(key)
            if incumbent is None or state.cycles + cycles < incumbent.cycles:
                placed = self._place(state, lasting, candidate, staying, stored, reloaded)
                if placed is None:
                    costs.append(math.inf)
                    continue
                self.states[end][key] = _State(state.cycles + cycles, *placed, state)
            costs.append(cycles)
        return max(costs)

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

    def _place(
        self,
        state: _State,
        lasting: dict[Buffer, Span],
        candidate: _Candidate,
        staying: Sequence[Buffer],
        stored: list[Buffer],
        reloaded: list[Buffer],
    ) -> tuple[dict[Buffer, Span], Strips] | None:
        """Assigns each buffer of a group its scratchpad address.

        Returns the buffers that are resident after the group and the group itself, or None if they do not
        fit. `lasting` are the buffers that were resident before it and are still needed after it.
        """
        plan = candidate.schedule
        made = {stage.target for stage in plan.stages}
        loaded = [buffer for buffer in plan.windows if buffer not in made and buffer not in state.resident]
        during, after = dict(state.resident), dict(lasting)
        for stage in plan.stages:
            if stage.target not in staying:
                continue
            # A sum can overwrite its residual. The residual is either resident already, or is loaded straight
            # into the sum's place.
            residual = reusable_operand(plan, stage, self.needs)
            span = during.get(residual) if residual else None
            if span is None or span in after.values():
                words = self.batch * stage.target.words
                span = place_resident(words, list(during.values()), list(after.values()), self.capacity)
            if span is None:
                return None
            during[stage.target] = after[stage.target] = span
            if (
                residual
                and residual in loaded
                and sum(residual in other.operands for other in plan.stages) == 1
            ):
                during[residual] = span
        live_ranges = {
            buffer: ranges for buffer, ranges in candidate.live_ranges.items() if buffer not in during
        }
        found = allocate(
            [x for ranges in live_ranges.values() for x in ranges], list(during.values()), self.capacity
        )
        if found is None:
            return None
        addresses = iter(found)
        slots = {buffer: [next(addresses) for _ in ranges] for buffer, ranges in live_ranges.items()}
        resident = {buffer: span.start for buffer, span in during.items()}
        return after, Strips(plan, resident, slots, loaded, stored, reloaded)
