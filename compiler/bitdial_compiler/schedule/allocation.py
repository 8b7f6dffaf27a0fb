"""Finds room for buffers, in the scratchpad or in working memory."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Span(NamedTuple):
    start: int
    end: int


class LiveRange(NamedTuple):
    """A need for `words` of space from time step `first` to time step `last`, both included."""

    words: int
    first: int
    last: int


def gaps(taken: Iterable[Span], capacity: int) -> list[Span]:
    """Returns the free spans of an address space, lowest first."""
    free, edge = [], 0
    for start, end in [*sorted(taken), Span(capacity, capacity)]:
        if start > edge:
            free.append(Span(edge, start))
        edge = max(edge, end)
    return free


def allocate(ranges: Sequence[LiveRange], taken: Sequence[Span], capacity: int) -> list[int] | None:
    """Returns an address outside `taken` for each live range, or None if they do not all fit.

    The ones that live longest are placed first, and among those the largest. Each takes the smallest gap that
    holds it. Two that are never live at the same time may share space.
    """
    addresses = [0] * len(ranges)
    placed: list[tuple[LiveRange, Span]] = []
    for index in sorted(
        range(len(ranges)), key=lambda i: (ranges[i].first - ranges[i].last, -ranges[i].words)
    ):
        live = ranges[index]
        overlapping = [
            span for other, span in placed if other.first <= live.last and live.first <= other.last
        ]
        room = [gap for gap in gaps([*taken, *overlapping], capacity) if gap.end - gap.start >= live.words]
        if not room:
            return None
        addresses[index] = start = min(room, key=lambda gap: gap.end - gap.start).start
        placed.append((live, Span(start, start + live.words)))
    return addresses


def place_resident(words: int, taken: Sequence[Span], lasting: Sequence[Span], capacity: int) -> Span | None:
    """Returns a place outside `taken` for a buffer that will stay in the scratchpad, or None if it has none.

    It picks the place that leaves the largest free gap later, when of `taken` only `lasting` remains.
    """
    choices = [
        Span(start, start + words)
        for gap in gaps(taken, capacity)
        if gap.end - gap.start >= words
        for start in (gap.start, gap.end - words)
    ]

    def rank(span: Span) -> tuple[int, int, bool]:
        at_an_end = span.start == 0 or span.end == capacity
        return largest_gap([*lasting, span]), largest_gap([*taken, span]), at_an_end

    def largest_gap(spans: Sequence[Span]) -> int:
        return max((gap.end - gap.start for gap in gaps(spans, capacity)), default=0)

    return max(choices, key=rank, default=None)
