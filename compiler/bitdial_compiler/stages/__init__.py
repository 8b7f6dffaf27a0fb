"""A stage fills one buffer. This is the plain kind, which consists of pieces for the array.

`matrices` has the kind whose weights are activations, and `rows`, `maps` and `turns` those of the row unit.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..ir import Block, Buffer, Integers, Piece


@dataclass(frozen=True, kw_only=True, eq=False)
class Stage:
    """Fills one buffer, either at once or a few lines at a time. A later piece may overwrite an earlier."""

    layer: str
    target: Buffer
    line_words: int
    """A line is a row of an image or a step of a signal. No position's output crosses into the next."""
    pieces: tuple[Piece, ...]
    pinned: bool = False
    """Whether its layer stays at 8 bits when the model runs at one narrower bit width."""
    beside_rows: float = 0
    """The cycles for one sample of the row unit's work that directly follows or precedes it, or that it is.

    If it works in two halves, the array and the row unit can each take one at a time.
    """

    @property
    def lines(self) -> int:
        return self.target.words // self.line_words

    @property
    def grain(self) -> int:
        """Its work can be cut at any multiple of this many words of the target."""
        return self.line_words

    @property
    def needs_tiling(self) -> bool:
        return any(piece.needs_tiling for piece in self.pieces)

    @property
    def overwritable(self) -> Buffer | None:
        """An operand whose words are each read only for the same word of the target, if there is one."""
        piece = self.pieces[0] if self.pieces else None
        if not piece or not piece.residual or piece.residual is piece.source:
            return None
        same = piece.scale == piece.residual_scale and piece.residual.words == self.target.words
        return piece.residual if same else None

    def blocks(self, start: int, end: int, depth: int) -> Iterator[tuple[Piece, Block]]:
        """Yields the blocks for words `start` to `end` of the target, counted through all the samples."""
        for piece in self.pieces:
            for block in piece.blocks(start, end, self.target.words, depth):
                yield piece, block

    @functools.cached_property
    def operands(self) -> list[Buffer]:
        """The buffers that it reads from the scratchpad."""
        read = [buffer for piece in self.pieces for buffer in (piece.source, piece.residual) if buffer]
        return list(dict.fromkeys(read))

    @functools.cached_property
    def gates(self) -> list[Buffer]:
        """The buffers that it reads from memory, as weights."""
        return list(dict.fromkeys(piece.gate for piece in self.pieces if piece.gate))

    def needs(self, batch: int) -> dict[Buffer, tuple[Integers, Integers]]:
        """Returns which words of each operand the target's lines depend on, as two arrays (starts, ends).

        Computing the lines from a up to, but not including, b reads only the words from `starts[a]` up to
        `ends[b]`. Lines and words are both counted through all the samples of the batch.
        """
        starts = {buffer: np.full(self.lines, buffer.words) for buffer in self.operands}
        ends = {buffer: np.zeros(self.lines, np.int64) for buffer in self.operands}
        for piece in self.pieces:
            for buffer, targets, start, end in _reads(piece):
                np.minimum.at(starts[buffer], targets // self.line_words, start)
                np.maximum.at(ends[buffer], targets // self.line_words, end)
        needs = {}
        for buffer in self.operands:
            samples = np.arange(batch)[:, None] * buffer.words
            start = np.append(samples + starts[buffer], batch * buffer.words)
            end = np.append(0, samples + ends[buffer])
            needs[buffer] = np.minimum.accumulate(start[::-1])[::-1], np.maximum.accumulate(end)
        return needs


def _reads(piece: Piece) -> Iterator[tuple[Buffer, Integers, Integers, Integers]]:
    """Yields what a piece reads from its residual and from its source.

    Each item is the buffer and three arrays. They hold, for each row of positions, the word of the target at
    which its output begins, and the start and end of the words that it reads. A piece with a single row has
    an entry for each position instead.
    """
    rows, columns = piece.rows, piece.columns
    across = rows.positions == 1
    steps = np.arange(columns.positions if across else rows.positions)
    y, x = (0 * steps, steps) if across else (steps, 0 * steps)
    rows, columns = rows.part(0, 1), columns.part(0, 1) if across else columns
    targets = rows.target + columns.target + y * rows.target_step + x * columns.target_step
    if piece.residual:
        written = (columns.positions - 1) * columns.target_step // piece.scale + piece.channel_words
        first = targets // piece.scale * piece.residual_scale
        yield piece.residual, targets, first, first + written * piece.residual_scale
    if piece.source:
        top, bottom = (np.clip(edge + y * rows.stride, 0, rows.extent) for edge in rows.reach())
        left, right = (
            np.clip(edge + x * columns.stride, 0, columns.extent) for edge in columns.reach(piece.read_words)
        )
        real = (top < bottom) & (left < right)
        start, end = top * columns.extent + left, (bottom - 1) * columns.extent + right
        yield piece.source, targets[real], start[real], end[real]
