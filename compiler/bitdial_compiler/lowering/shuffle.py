"""Moves bytes within and between words.

Loads and stores move only whole words, so this takes compute instructions: a sum of one tap if every byte
keeps its place in its word, and otherwise a 1-bit convolution whose weights select the bytes.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bitdial_spec.config import WORD_BYTES
from bitdial_spec.isa import Mode
from bitdial_spec.layers import MAX_SHIFT, Factor, Finish, Window
from bitdial_spec.packing import pack_planes

from ..ir import Axis, Integers, Piece, ceil_div, field_limit, round_up
from .builder import Builder, TableEntries, Value, pad_to, window_axes

UNITY = Factor(1, 0)


class _Tiles(NamedTuple):
    """Consecutive output tiles that one instruction can compute, because their windows are `step` words
    apart.
    """

    first: int
    tiles: int
    origin: int
    step: int
    run: int


def select_bytes(
    builder: Builder,
    source: Value,
    axes: tuple[Axis, Axis],
    picks: Integers,
    factor: Factor = UNITY,
    taps: Integers | None = None,
) -> list[Piece]:
    """Returns pieces in which output byte b is byte `picks[b]` of row `taps[b]` of the window.

    A pick of -1 gives a blank byte. The other bytes are rescaled by `factor`.
    """
    config = builder.config
    rows, columns = axes
    picks = pad_to(picks, 0, WORD_BYTES, -1)
    live = picks >= 0
    distances = np.unique((picks - np.arange(len(picks)))[live])
    if rows.taps == 1 and len(distances) <= 1 and not (distances % WORD_BYTES).any():
        origin = columns.origin + int(distances.sum()) // WORD_BYTES
        return [_copy(builder, source, rows, columns._replace(origin=origin), live, factor)]

    # At 1 bit the levels are -128 and 128. Subtracting a weight zero point of -128 makes them 0 and 256, so
    # code -1 ignores a byte and code 0 selects it. The 8 extra bits of shift divide by 256.
    entries = TableEntries(
        -256 * source.zero_point, factor.multiplier, min(factor.shift + 8, MAX_SHIFT), -128
    )
    taps = pad_to(np.zeros_like(picks) if taps is None else taps, 0, WORD_BYTES)
    pieces = []
    for group in _tile_groups(pad_to(picks, 0, config.columns, -1).reshape(-1, config.columns), config.banks):
        span = slice(group.first * config.columns, (group.first + group.tiles) * config.columns)
        outputs = np.flatnonzero(live[span])
        tile, column = np.divmod(outputs, config.columns)
        window_bytes = round_up(group.run, config.banks) * WORD_BYTES
        codes = np.full((group.tiles, config.columns, rows.taps, window_bytes), -1, np.int8)
        byte = picks[span][outputs] - (group.origin + tile * group.step) * WORD_BYTES
        codes[tile, column, taps[span][outputs], byte] = 0
        plane = pack_planes(codes.reshape(group.tiles, config.columns, -1, config.rows), config)[:, 0]
        operation = builder.operation(
            entries.pack(live[span]),
            config.tile_words,
            planes=1,
            weights=builder.constant(plane),
            plane_words=plane[0].size // WORD_BYTES,
            weights_tile_step=plane[0].size // WORD_BYTES,
            run=group.run,
            source_tile_step=group.step,
            fill=source.zero_point,
        )
        moved = columns._replace(
            origin=columns.origin + group.origin, target=columns.target + group.first * config.tile_words
        )
        pieces.append(Piece(operation=operation, rows=rows, columns=moved, source=source.buffer))
    return pieces


def _tile_groups(picks: Integers, banks: int) -> list[_Tiles]:
    """Groups the output tiles by the source words that they read. `picks` is (tiles, columns)."""
    groups: list[_Tiles] = []
    for index, tile in enumerate(picks):
        words = tile[tile >= 0] // WORD_BYTES if (tile >= 0).any() else np.zeros(1, int)
        origin, run = int(words.min()), int(np.ptp(words)) + 1
        if groups:
            last = groups[-1]
            step = origin - last.origin if last.tiles == 1 else last.step
            if (
                0 <= step <= field_limit("source_tile_step")
                and origin == last.origin + last.tiles * step
                and ceil_div(run, banks) == ceil_div(last.run, banks)
            ):
                groups[-1] = last._replace(tiles=last.tiles + 1, step=step, run=max(run, last.run))
                continue
        groups.append(_Tiles(index, 1, origin, 0, run))
    return groups


def _copy(
    builder: Builder, source: Value, rows: Axis, columns: Axis, live: NDArray[np.bool_], factor: Factor
) -> Piece:
    """Returns a piece that copies words, in which each byte keeps its place."""
    run = min(builder.config.tile_words, len(live) // WORD_BYTES)
    entries = TableEntries(0, factor.multiplier, factor.shift, -1).pack(live)
    operation = builder.operation(
        entries, run, mode=Mode.SUM, planes=8, run=run, source_tile_step=run, fill=source.zero_point
    )
    return Piece(
        operation=operation, rows=rows, columns=columns, source=source.buffer if live.any() else None
    )


def select_channels(
    builder: Builder, layer: str, source: Value, picks: Integers, target: Value | None = None
) -> Value:
    """Adds a stage whose channel c is channel `picks[c]` of the source, and returns its target.

    A pick of -1 gives the zero point.
    """
    shape = source.height, source.width, len(picks)
    target = target or source.like(f"{source.buffer.name}, rearranged", shape)
    axes, picks = window_axes(source, target, Window()), source.bytes_of(pad_to(picks, 0, WORD_BYTES, -1))
    pieces = select_bytes(builder, source.as_bytes, axes, picks)
    finish = Finish(zero_point=target.zero_point)
    builder.add(layer, target, builder.requantized(pieces, finish, target.as_bytes))
    return target


def mover(builder: Builder) -> Piece:
    """Returns a piece that copies one tile of words unchanged. The scheduler sets its axes and its source."""
    words = Value.new("words", (1, 1, builder.config.columns), 0)
    pieces = select_bytes(builder, words, (Axis(), Axis()), np.arange(words.channels))
    return builder.requantized(pieces, Finish(zero_point=0), words)[0]
