"""Has a layer write straight into the concatenation that reads it, which saves copying its result."""

import dataclasses

import numpy as np

from bitdial_spec.config import WORD_BYTES
from bitdial_spec.layers import Part

from ..ir import Axis, Integers, Piece
from ..stages import Stage
from .builder import Builder, Value


def written_in_place(builder: Builder, part: Part, picks: Integers, target: Value) -> list[Piece] | None:
    """Returns the pieces that compute a part's source, moved to the part's place in `target`.

    `picks` holds the source's channel for each of the target's. It returns None unless the part is the whole
    source, unchanged, and starts on a word. The source's own stage is then dropped, as nothing reads it.
    """
    source, first = builder.values[part.source], int(np.argmax(picks >= 0))
    unchanged = (
        part.factor.multiplier == 1 << part.factor.shift
        and (source.zero_point, source.item_bytes) == (target.zero_point, 1)
        and np.array_equal(part.rows, np.arange(source.height))
        and np.array_equal(part.columns, np.arange(source.width))
        and np.array_equal(picks[first:][: source.channels], np.arange(source.channels))
        and np.count_nonzero(picks >= 0) == source.channels
    )
    stage = next((stage for stage in reversed(builder.stages) if stage.target is source.buffer), None)
    if not unchanged or first % WORD_BYTES or type(stage) is not Stage:
        return None
    if not all(_writes_single_pixels(piece, source.pixel_words) for piece in stage.pieces):
        return None
    # A row of positions must lie in one line of the target, which a permutation's or a reshape's need not.
    line_words = source.row_words if source.height > 1 else source.pixel_words
    if line_words % stage.line_words and any(piece.rows.positions > 1 for piece in stage.pieces):
        return None

    def moved(axis: Axis, offset: int) -> Axis:
        pixels, words = divmod(axis.target, source.pixel_words)
        step = axis.target_step // source.pixel_words * target.pixel_words
        return axis._replace(target=pixels * target.pixel_words + words + offset, target_step=max(step, 1))

    return [
        dataclasses.replace(
            piece,
            rows=moved(piece.rows, 0),
            columns=moved(piece.columns, first // WORD_BYTES),
            layer=piece.layer or stage.layer,
        )
        for piece in stage.pieces
    ]


def _writes_single_pixels(piece: Piece, pixel_words: int) -> bool:
    """Returns whether a piece would still work if its target's pixels lay further apart.

    A residual is addressed like the target, so a piece with one would not.
    """
    axes = piece.rows, piece.columns
    return (
        not piece.residual
        and piece.scale == 1
        and not any(axis.positions > 1 and axis.target_step % pixel_words for axis in axes)
        and sum(axis.target % pixel_words for axis in axes) + piece.channel_words <= pixel_words
    )
