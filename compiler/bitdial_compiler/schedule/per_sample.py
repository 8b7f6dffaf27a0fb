"""Runs some stages one sample at a time, where the tensors of a whole batch would not fit the scratchpad."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..codegen import ProgramBuilder
from ..ir import Buffer, Piece
from ..stages import Stage
from .row_tiles import RowTiles
from .strips import Strips
from .tiles import Tiles


@dataclass(frozen=True)
class PerSample:
    """A group that repeats other groups for each sample of the batch."""

    groups: Sequence[Strips | Tiles | RowTiles]
    """These were planned for a batch of 1. No buffer is resident before the first or after the last."""
    batch: int

    @property
    def last_stage(self) -> Stage:
        return self.groups[-1].last_stage

    @property
    def in_memory(self) -> list[Buffer]:
        return [buffer for group in self.groups for buffer in group.in_memory]

    def emit(self, program: ProgramBuilder, mover: Piece) -> None:
        addresses = program.addresses
        for sample in range(self.batch):
            program.addresses = {
                b: addresses[b] + sample * b.words * (b.constant is None) for b in self.in_memory
            }
            for group in self.groups:
                group.emit(program, mover)
        program.addresses = addresses
