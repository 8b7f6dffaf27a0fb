"""Gives the buffers of a group of strips their addresses in the scratchpad."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..ir import Buffer
from .allocation import LiveRange, Span, allocate, place_resident
from .strips import Needs, StripSchedule, reusable_operand


class Layout(NamedTuple):
    resident: dict[Buffer, Span]
    """The buffers that are whole in the scratchpad while the group runs."""
    slots: dict[Buffer, list[Span]]
    after: dict[Buffer, Span]
    """The buffers that are still resident when it has ended."""

    def spans(self, buffer: Buffer) -> list[Span]:
        return [self.resident[buffer]] if buffer in self.resident else self.slots[buffer]


class Request(NamedTuple):
    """What a group needs of the scratchpad, and what is there before it."""

    plan: StripSchedule
    live_ranges: Mapping[Buffer, list[LiveRange]]
    """The space for each buffer's window, if it is not resident: one range for each slot."""
    before: Mapping[Buffer, Span]
    lasting: Mapping[Buffer, Span]
    """Those of the buffers that are resident before it that are still needed after it."""
    staying: Sequence[Buffer]
    """Its results that stay resident."""

    @property
    def loaded(self) -> list[Buffer]:
        made = {stage.target for stage in self.plan.stages}
        return [buffer for buffer in self.plan.windows if buffer not in made and buffer not in self.before]


def place(
    request: Request, needs: Needs, batch: int, capacity: int, avoided: Sequence[Span]
) -> Layout | None:
    """Returns a layout that puts nothing new in the `avoided` spans, or None if the buffers do not fit."""
    plan, during, after = request.plan, dict(request.before), dict(request.lasting)
    for stage in plan.stages:
        # A result can overwrite an operand, as a sum does its residual. The operand is either resident
        # already, or is loaded straight into the result's place.
        operand = reusable_operand(plan, stage, needs)
        span = during.get(operand) if operand else None
        span = None if span in after.values() else span
        if stage.target not in request.staying:
            if span and stage.pieces and stage.pieces[0].operation.int16:  # Its window would be large.
                during[stage.target] = span
            continue
        if span is None:
            taken = [*during.values(), *avoided]
            span = place_resident(batch * stage.target.words, taken, list(after.values()), capacity)
        if span is None:
            return None
        during[stage.target] = after[stage.target] = span
        if (
            operand
            and operand in request.loaded
            and sum(operand in each.operands for each in plan.stages) == 1
        ):
            during[operand] = span
    # A table goes beside what is there already, so that it does not split the room for the next group.
    for table in (buffer for buffer in request.loaded if buffer.constant is not None):
        kept = list(during.values())
        if (span := place_resident(table.words, [*kept, *avoided], kept, capacity)) is None:
            return None
        during[table] = span
    windows = {buffer: ranges for buffer, ranges in request.live_ranges.items() if buffer not in during}
    found = allocate(
        [x for ranges in windows.values() for x in ranges], [*during.values(), *avoided], capacity
    )
    if found is None:
        return None
    starts = iter(found)
    slots = {
        buffer: [Span(start := next(starts), start + live.words) for live in ranges]
        for buffer, ranges in windows.items()
    }
    return Layout(during, slots, after)
