"""Chooses which stages run together, in how many strips, and which buffers stay in the scratchpad.

A plan divides the list of stages into groups, and each group runs as `Strips`, `Tiles`, `RowTiles` or
`PerSample`. The planner is a beam search from the first stage to the last. At each cut between two stages it
keeps the fastest way found to get there for each set of resident buffers, which are those left whole in the
scratchpad. It then extends the best few of those by every group that could start at that cut.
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
from ..stages import Stage
from ..stages.rows import RowStage, chained
from ..stages.turns import PlanesStage
from .allocation import Span
from .candidates import Candidate, Costs, Trail
from .per_sample import PerSample
from .placement import Request
from .row_tiles import RowTiles
from .strips import Strips, schedule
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
    trail: Trail = Trail([])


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
        self.costs = Costs(stages, self.wanted, config, batch)
        self.last_read = self.costs.last_read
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
        computing = self.costs.price(stage, self.batch * stage.lines).cycles
        if incumbent and incumbent.cycles < state.cycles + GOOD_ENOUGH * computing:
            return
        given = self.config, self.batch
        tiles = RowTiles(stage, *given) if isinstance(stage, RowStage) else tile(stage, *given)
        # Tiles use the whole scratchpad, so they hide none of the row unit's work before them.
        self._offer(start + 1, _State(state.cycles + state.trail.row_cycles + tiles.cycles, {}, tiles, state))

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
                pays = saves_traffic or loads_input or chained(self.stages[index - 1], stage)
                if made.intersection(stage.gates) or not pays:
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
            candidate = self.costs.candidate(schedule(stages, self.costs.needs, steps, self.batch), end)
            if candidate is None:
                continue
            if candidate.price.cycles >= best:
                break
            choices, clashes = zip(*(self._extend(state, candidate) for state in beam), strict=True)
            costs = list(itertools.chain(*choices))
            if best <= max(costs) < math.inf and not any(clashes):
                break
            best, fitted = min(best, max(costs)), fitted or min(costs) < math.inf
        return fitted

    def _extend(self, state: _State, candidate: Candidate) -> tuple[list[float], bool]:
        """Follows `state` with the candidate, once for each choice of which of its results stay resident.

        Returns the cycles of each choice, and whether any clashes with the other unit's work. The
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
            cycles, reloaded = self.costs.cycles(candidate, staying, stored, moving)
            cycles += self.costs.waiting(state.trail, candidate)
            key = frozenset([*lasting, *staying])
            incumbent = self.states[end].get(key)
            if incumbent is None or state.cycles + cycles < incumbent.cycles:
                request = Request(candidate.schedule, candidate.live_ranges, state.resident, lasting, staying)
                if (placed := self.costs.follow(state.trail, request, end)) is None:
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
        return costs, clashes
