"""Parks weights in the scratchpad while the bus is idle, for later layers that would wait for them.

A layer with few pixels uses its weights faster than the memory delivers them. Its top planes are the ones to
park, because every bit width reads them. They also lie evenly among the rest, which therefore go on arriving
from memory while the parked ones are used.
"""

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from bitdial_spec.config import WORD_BYTES, Config
from bitdial_spec.hardware import QUEUE_INSTRUCTIONS
from bitdial_spec.isa import Compute, Mode, Opcode

from ..codegen import ProgramBuilder, Repeat, Usage
from ..ir import Piece, parked_words
from ..perf.instruction_cycles import bandwidth, work
from ..stages import Stage
from .allocation import Span, gaps
from .heuristic_cost import PLANNING_WIDTH
from .planner import Group
from .strips import Strips

FEWEST_WORDS = 128
"""Parking fewer words than this saves less than the further instructions cost."""
FURTHEST = 64
"""Weights are loaded at most this many groups before they are used."""


@dataclass
class Visit:
    """A group, with the weights that are loaded beside it, and those that it finds parked."""

    group: Group
    loads: list[Compute] = field(default_factory=list)
    """The operations whose parked planes are loaded while the group's last instructions run."""
    parts: dict[Piece, list[tuple[int, Piece]]] = field(default_factory=dict)
    """The pieces that run in parts, and each part's first tile. A part with parked planes says where."""

    def emit(self, program: ProgramBuilder, mover: Piece) -> None:
        before, program.parts = len(program.compute_layers), self.parts
        self.group.emit(program, mover)
        # Sooner than this, the bus may not be idle. The queues let the loads start no sooner anyway.
        start = max(before, len(program.compute_layers) - QUEUE_INSTRUCTIONS)
        for operation in self.loads:
            tiles = Repeat(operation.tiles, operation.weights_tile_step, parked_words(operation))
            top = parked_words(dataclasses.replace(operation, parked=1))
            lower = tiles.chip_step - top
            for memory, chip, run in (top, 0, lower), (0, lower, top):
                memory, chip = operation.weights + memory, operation.parked_at + chip
                program.transfer(Opcode.LOAD, memory, chip, run, tiles, after_computes=start)


class _Survey(NamedTuple):
    """What a group does with the scratchpad and the bus."""

    taken: list[Span]
    slack: float
    """The bytes that the bus could move besides the group's own. It is negative if the group waits for it."""
    late_share: float
    """The share of the group's time in which the bus can park weights."""
    starved: list[Piece]
    """The pieces that use their weights faster than the memory delivers them."""
    ends_program: bool


def park(
    groups: Sequence[Group], pauses: Collection[Stage], batch: int, trial: ProgramBuilder, mover: Piece
) -> list[Visit]:
    """Decides what to park, and when. `trial` is an empty program, in which the groups are tried out."""
    config = trial.config
    if not config.can_park:
        return [Visit(group) for group in groups]
    surveys = []
    for group in groups:
        trial.usage = Usage()
        group.emit(trial, mover)
        surveys.append(_survey(group, trial.usage, group.last_stage in pauses, batch, config))
    # A second plane saves less at narrow bit widths, so it is parked only if there is room for all of them.
    visits, complete = _assign(groups, surveys, 2, config)
    return visits if complete else _assign(groups, surveys, 1, config)[0]


def _survey(group: Group, usage: Usage, ends_program: bool, batch: int, config: Config) -> _Survey:
    taken = [Span(*span) for span in set(usage.spans)]
    whole: set[Piece] = set()
    if isinstance(group, Strips):  # Other kinds of group cut their pieces up, and have nothing resident.
        taken += [Span(start, start + batch * buffer.words) for buffer, start in group.resident.items()]
        whole = {piece for stage in group.schedule.stages for piece in stage.pieces}
    works = [work(piece.operation, loops, PLANNING_WIDTH, config) for piece, loops in usage.blocks]
    cycles = sum(each.cycles for each in works)
    moved = (usage.loaded_words + usage.stored_words) * WORD_BYTES + sum(
        each.streamed_bytes for each in works
    )
    # Parking would hold up a group's own loads.
    late = (
        0 if usage.loaded_words else sum(each.cycles for each in works[-QUEUE_INSTRUCTIONS:]) / max(cycles, 1)
    )
    starved = [
        piece
        for piece, loops in usage.blocks
        if piece in whole
        and piece.operation.mode == Mode.CONV
        and not (piece.operation.planes or piece.gate)
        and loops.height * loops.width * bandwidth(config) < config.block_bytes
    ]
    slack = cycles * bandwidth(config) - moved
    return _Survey(_merged(taken), slack, late, list(dict.fromkeys(starved)), ends_program)


def _merged(spans: list[Span]) -> list[Span]:
    merged: list[Span] = []
    for span in sorted(spans):
        if merged and span.start <= merged[-1].end:
            merged[-1] = Span(merged[-1].start, max(merged[-1].end, span.end))
        else:
            merged.append(span)
    return merged


def _spare_and_needy(surveys: Sequence[_Survey], config: Config) -> tuple[list[float], list[bool]]:
    """Follows the weight FIFO through the groups.

    Returns the words that the bus could park during each group, once the FIFO is full. Also returns, for each
    group, whether the FIFO runs dry in it, or later without having been full in between.
    """
    level, capacity = 0.0, config.weight_fifo_kib * 1024
    spare, needy = [], []
    for survey in surveys:
        level += survey.slack
        spare.append(max(level - capacity, 0) * survey.late_share / WORD_BYTES)
        needy.append(None if 0 <= level <= capacity else level < 0)
        level = min(max(level, 0), capacity)
    following = False
    return spare, [following := following if dry is None else dry for dry in needy[::-1]][::-1]


def _assign(
    groups: Sequence[Group], surveys: Sequence[_Survey], planes: int, config: Config
) -> tuple[list[Visit], bool]:
    """Parks `planes` planes of as many tiles as it can. Also returns whether that is all that wait."""
    visits, complete = [Visit(group) for group in groups], True
    taken = [list(survey.taken) for survey in surveys]
    spare, needy = _spare_and_needy(surveys, config)

    def rooms(user: int) -> Iterator[tuple[int, Span]]:
        """Yields each earlier group with bus time to spare, and the largest gap from then until `user`."""
        used = taken[user]
        for donor in range(user - 1, max(user - FURTHEST, 0) - 1, -1):
            used = _merged(used + taken[donor])
            free = gaps(used, config.scratchpad_words)
            if surveys[donor].ends_program or not free:
                return
            if spare[donor] >= FEWEST_WORDS:
                yield donor, max(free, key=lambda gap: gap.end - gap.start)
                used = used + taken[user]

    for user, survey in enumerate(surveys):
        for piece in survey.starved if needy[user] else ():
            total, first, parts = piece.operation.tiles, 0, []
            words = parked_words(dataclasses.replace(piece.operation, parked=planes))
            for donor, gap in rooms(user):
                tiles = min(int(min(spare[donor], gap.end - gap.start)) // words, total - first)
                if tiles * words >= FEWEST_WORDS or 0 < tiles == total - first:
                    part = piece.tile_range(first, tiles)
                    operation = dataclasses.replace(part.operation, parked=planes, parked_at=gap.start)
                    parts.append((first, dataclasses.replace(part, operation=operation)))
                    visits[donor].loads.append(operation)
                    spare[donor] -= tiles * words
                    for spans in taken[donor : user + 1]:
                        spans.append(Span(gap.start, gap.start + tiles * words))
                    if (first := first + tiles) == total:
                        break
            complete &= first == total
            if parts:
                rest = [(first, piece.tile_range(first, total - first))] if first < total else []
                visits[user].parts[piece] = parts + rest
    return visits, complete
