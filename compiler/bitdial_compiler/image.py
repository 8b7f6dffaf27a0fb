"""A compiled model as plain data. Every offset counts bytes from the BASE register."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitdial_spec.config import Config
from bitdial_spec.isa import Instruction
from bitdial_spec.layers import Shape

Codes = NDArray[np.int8 | np.int16 | np.int32]


@dataclass(frozen=True, kw_only=True)
class Placement:
    """Describes how a tensor is laid out in the `size` bytes at `offset`.

    Element (n, y, x, c) starts this many bytes into them:

        n * sample_step + y // band * row_step + x * pixel_step + (y % band * channels + c) * item_bytes

    In an input, the bytes that belong to no element must hold `fill`.
    """

    offset: int
    size: int
    batch: int
    shape: Shape
    sample_step: int
    row_step: int
    pixel_step: int
    band: int
    """The number of rows that are interleaved. It is 1 except in inputs of fewer than eight channels."""
    item_bytes: int
    """1 for int8 codes, or 2 or 4 for little-endian int16 or int32 codes."""
    fill: int

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(f"<i{self.item_bytes}")

    def pack(self, codes: Codes) -> bytes:
        """Returns the `size` bytes for codes of shape (n, H, W, C). Missing samples hold `fill`."""
        data = np.full(self.size, self.fill, np.int8)
        for row in range(self.band):
            target, source = self._rows(data, row)[: len(codes)], codes[:, row :: self.band]
            if self.band == 1:
                target[...] = source
            else:
                for channel in range(self.shape[2]):  # NumPy is slow over a short innermost axis
                    target[..., channel] = source[..., channel]
        return data.tobytes()

    def unpack(self, data: bytes | bytearray | memoryview) -> Codes:
        """Returns the codes, of shape (batch, H, W, C), that the `size` bytes in `data` hold."""
        codes = np.empty((self.batch, *self.shape), self.dtype)
        for row in range(self.band):
            codes[:, row :: self.band] = self._rows(np.frombuffer(data, np.int8), row)
        return codes

    def _rows(self, data: NDArray[np.int8], row: int) -> Codes:
        """Returns a view of `data` that holds row number `row` of every band."""
        height, width, channels = self.shape
        shape = self.batch, len(range(row, height, self.band)), width, channels
        steps = self.sample_step, self.row_step, self.pixel_step, self.item_bytes
        return np.ndarray(shape, self.dtype, data, row * channels * self.item_bytes, steps)


@dataclass(frozen=True, kw_only=True)
class Image:
    """All that a driver needs to run `batch` samples from one start command, at any bit widths."""

    config: Config
    batch: int
    data: bytes = field(repr=False)
    """The weights, the tables for all bit widths, the program and any constant tensors.

    It is uploaded once, at offset 0. What precedes the program does not depend on `batch`.
    """
    size: int
    """The bytes of memory that a run needs. Past `data`, only the inputs need an initial value."""
    program_offset: int
    program_bytes: int
    inputs: dict[str, Placement]
    """Keyed by tensor name, as `outputs` and `kept` are. A run does not change its inputs."""
    outputs: dict[str, Placement]
    kept: dict[str, Placement]
    width_layers: tuple[str, ...]
    """The name of the layer that each WIDTHS index stands for."""
    trace_offset: int
    trace_layers: tuple[str, ...]
    """The layer that ends at each trace record. It is charged with what was counted since the last one."""
    compute_layers: tuple[str, ...]
    """The layer of each compute instruction, so the COMPUTES register indexes the one that is running."""
    row_layers: tuple[str, ...] = ()
    """The layer of each instruction of the row unit."""
    instructions: tuple[Instruction, ...] = field(default=(), repr=False)
    """The program before it was encoded."""
    macs: dict[str, int] = field(default_factory=dict, repr=False)
    """The multiply-accumulates that each layer needs for one sample."""
