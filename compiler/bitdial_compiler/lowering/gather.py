"""Lowers a `Gather`: concatenation, slicing, padding, shuffling and upsampling."""

import itertools
from collections.abc import Collection, Iterator

import numpy as np
from numpy.typing import NDArray

from bitdial_spec.config import WORD_BYTES
from bitdial_spec.layers import Finish, Gather, Part, Window

from ..ir import Axis, Integers, Piece, round_up
from .builder import Builder, Value, pad_to, window_axes
from .in_place import written_in_place
from .shuffle import UNITY, select_bytes, select_channels

LONGEST_PERIOD = 32
"""An index is searched for patterns that repeat after up to this many positions."""


def lower_gather(builder: Builder, layer: Gather, read_once: Collection[str]) -> None:
    """Adds a Gather. If parts would share a word, they are written apart and then moved together.

    A tensor in `read_once` is needed nowhere else, so it may be computed straight into its place.
    """
    target = builder.values[layer.target]
    parts = [p for p in layer.parts if all((index >= 0).any() for index in p.indices)]
    picks = np.array([part.channels for part in parts], np.int64).reshape(len(parts), target.channels)
    if target.int16:  # Nothing is rescaled, so the bytes are moved as if each were a channel.
        picks = target.bytes_of(pad_to(picks, 1, WORD_BYTES, -1).ravel())
        target = target.as_bytes
        picks = picks.reshape(len(parts), target.channels)
    slots = _slots(picks >= 0)
    if slots is None:
        _assemble(builder, layer.name, target, parts, picks, read_once)
        return
    spread = np.full((len(parts), slots.max() + 1), -1)
    spread[:, slots[slots >= 0]] = picks[:, slots >= 0]
    shape = target.height, target.width, spread.shape[1]
    aligned = Value.new(f"{layer.target}, aligned", shape, target.zero_point)
    _assemble(builder, layer.name, aligned, parts, spread, read_once)
    select_channels(builder, layer.name, aligned, slots, target)


def _slots(covers: NDArray[np.bool_]) -> Integers | None:
    """Returns a position for each channel such that no two parts share a word, or None if none do already.

    `covers` is (parts, channels). The core writes whole words, so one part would overwrite the other.
    """
    owners = np.unique(covers.T, axis=0, return_inverse=True)[1].ravel()
    owners[~covers.any(0)] = -1
    words = pad_to(owners, 0, WORD_BYTES, -1).reshape(-1, WORD_BYTES)
    if ((words == words.max(1, keepdims=True)) | (words < 0)).all():
        return None
    slots, used = np.full(len(owners), -1), 0
    for owner in dict.fromkeys(owners[owners >= 0]):
        channels = np.flatnonzero(owners == owner)
        slots[channels] = used + np.arange(len(channels))
        used += round_up(len(channels), WORD_BYTES)
    return slots


def _assemble(
    builder: Builder,
    layer: str,
    target: Value,
    parts: list[Part],
    picks: Integers,
    read_once: Collection[str],
) -> None:
    """Adds the stage that copies each part into `target`. `picks` holds each part's source channels."""
    picks = pad_to(picks, 1, WORD_BYTES, -1)
    touched = picks.reshape(len(parts), target.pixel_words, WORD_BYTES).max(2) >= 0
    areas = np.array([(part.rows >= 0).sum() * (part.columns >= 0).sum() for part in parts], np.int64)
    pieces: list[Piece] = []
    computed: list[Piece] = []
    rows, columns = window_axes(target, target, Window())
    # Words that the parts do not cover at every pixel are first filled with the zero point.
    for start, end in _runs(areas @ touched < target.height * target.width):
        nothing = np.full((end - start) * WORD_BYTES, -1)
        pieces += select_bytes(builder, target, (rows, columns._replace(target=start)), nothing)
    for part, part_picks, words in zip(parts, picks, touched, strict=True):
        if part.source in read_once and (own := written_in_place(builder, part, part_picks, target)):
            computed += own
            continue
        source = builder.values[part.source]
        source, factor = source.as_bytes, UNITY if source.int16 else part.factor
        vertical = _axes(part.rows, source.height, 1, target.row_words)
        horizontal = _axes(part.columns, source.width, source.pixel_words, target.pixel_words)
        for (start, end), rows, columns in itertools.product(_runs(words), vertical, horizontal):
            axes = rows, columns._replace(target=columns.target + start)
            bytes_picked = part_picks[start * WORD_BYTES : end * WORD_BYTES]
            pieces += select_bytes(builder, source, axes, bytes_picked, factor)
    copies = builder.requantized(pieces, Finish(zero_point=target.zero_point), target)
    builder.add(layer, target, [*copies, *computed])


def _runs(flags: NDArray[np.bool_]) -> list[list[int]]:
    """Returns (start, end) for each run of true flags."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2).tolist()


def _axes(index: NDArray[np.int32], extent: int, unit: int, target_unit: int) -> list[Axis]:
    """Returns a short list of axes, each an arithmetic progression, that together cover an index array.

    Each axis covers every `period`th target position. The period that needs the fewest axes is used.
    """

    def progressions(period: int) -> Iterator[Axis]:
        for phase in range(period):
            values = index[phase::period].astype(np.int64)
            for start, end in _runs(values >= 0):
                steps = np.diff(values[start:end])
                turns = start + 1 + np.flatnonzero(np.diff(steps))
                first = start
                while first < end:
                    turn = np.searchsorted(turns, first, "right")
                    last = int(turns[turn]) if turn < len(turns) else end - 1
                    yield Axis(
                        positions=last + 1 - first,
                        origin=int(values[first]) * unit,
                        stride=int(steps[first - start]) * unit if last > first else 0,
                        extent=extent * unit,
                        target=(phase + first * period) * target_unit,
                        target_step=period * target_unit,
                    )
                    first = last + 1

    best: list[Axis] = []
    for period in range(min(LONGEST_PERIOD, len(index)), 0, -1):
        axes = list(itertools.islice(progressions(period), len(best) + 1 if best else None))
        if not best or len(axes) <= len(best):
            best = axes
    return best
