"""The stage that multiplies matrices, each by weights of its own that an earlier stage has stored."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..ir import Block, Buffer, Integers, Piece, cut_at
from . import Stage


@dataclass(frozen=True, kw_only=True, eq=False)
class MatrixStage(Stage):
    """Its `pieces` compute the first matrix of a sample, as one row of positions. The others follow it."""

    count: int
    """The matrices in a sample."""
    period: int = 1
    """The matrices in the residual, which are used in turn."""

    @property
    def matrix_words(self) -> int:
        return self.target.words // self.count

    @property
    def grain(self) -> int:
        return self.pieces[0].columns.target_step

    def pieces_of(self, index: int) -> Iterator[Piece]:
        """Yields the pieces that compute one matrix."""
        for piece in self.pieces:
            assert piece.gate and piece.source
            target, weights = (index * (each.words // self.count) for each in (self.target, piece.gate))
            residual = index % self.period * (piece.residual.words // self.period) if piece.residual else 0
            yield dataclasses.replace(
                piece,
                operation=dataclasses.replace(piece.operation, weights=piece.operation.weights + weights),
                rows=piece.rows._replace(origin=index, target=target),
                residual_origin=residual - piece.in_residual(target),
            )

    def blocks(self, start: int, end: int, depth: int) -> Iterator[tuple[Piece, Block]]:
        for words in cut_at(range(start, end), self.matrix_words):
            for piece in self.pieces_of(words.start // self.matrix_words % self.count):
                for block in piece.blocks(words.start, words.stop, self.target.words, depth):
                    yield piece, block

    def needs(self, batch: int) -> dict[Buffer, tuple[Integers, Integers]]:
        lines, needs = np.arange(batch * self.lines + 1), {}
        for buffer in self.operands:
            repeats = buffer is self.pieces[0].residual and (
                self.period < self.count or self.pieces[0].repeats
            )
            if repeats:  # The whole of it stays at hand throughout a sample.
                needs[buffer] = lines // self.lines * buffer.words, -(-lines // self.lines) * buffer.words
            else:
                needs[buffer] = (lines * (buffer.words // self.lines),) * 2
        return needs
