"""What the lowerings of all kinds of layer share: buffers, constants, tables and window geometry."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import astuple
from numpy.typing import ArrayLike, NDArray

from bitdial_spec.config import WORD_BYTES, Config
from bitdial_spec.isa import Compute
from bitdial_spec.layers import ACCUMULATOR_BITS, FRACTION_BITS, Conv, Finish, Tensor, Window
from bitdial_spec.model import QuantizedModel
from bitdial_spec.packing import BLANK_SHIFT, pack_lookup, pack_tables

from ..ir import (
    INT32_BYTES,
    Axis,
    Buffer,
    Integers,
    Piece,
    ceil_div,
    even_parts,
    field_limit,
    round_up,
    tile_fields,
)
from ..perf.instruction_cycles import BURST_BYTES
from ..schedule.heuristic_cost import PLANNING_WIDTH
from ..stages import Stage
from . import passes

LARGEST_SUM = (1 << (ACCUMULATOR_BITS - 1)) - 1
INT16_BYTES = 2


class Value(NamedTuple):
    """A tensor in a buffer. Each pixel takes whole words, and the bytes after its channels hold
    `zero_point`.
    """

    buffer: Buffer
    height: int
    width: int
    channels: int
    zero_point: int
    item_bytes: int = 1
    """1 for int8, 2 for int16 and 4 for int32."""

    @classmethod
    def new(cls, name: str, shape: tuple[int, int, int], zero_point: int, item_bytes: int = 1) -> Value:
        """Returns a tensor in a new buffer of the right size."""
        value = cls(Buffer(name, 0), *shape, zero_point, item_bytes)
        return value._replace(buffer=Buffer(name, value.height * value.row_words))

    def like(self, name: str, shape: tuple[int, int, int]) -> Value:
        """Returns a tensor of the same type and zero point, in a new buffer."""
        return Value.new(name, shape, self.zero_point, self.item_bytes)

    @property
    def wide(self) -> bool:
        return self.item_bytes == INT32_BYTES

    @property
    def int16(self) -> bool:
        return self.item_bytes == INT16_BYTES

    @property
    def as_bytes(self) -> Value:
        """The same buffer as an int8 tensor, with a channel for each byte of an element."""
        if self.item_bytes == 1:
            return self
        return self._replace(channels=self.pixel_words * WORD_BYTES, item_bytes=1)

    def bytes_of(self, picks: Integers) -> Integers:
        """Returns the channels of `as_bytes` that make up some channels. A pick of -1 stays -1."""
        picks = picks[:, None]
        return np.where(picks < 0, -1, picks * self.item_bytes + np.arange(self.item_bytes)).ravel()

    @property
    def pixels(self) -> int:
        return self.height * self.width

    @property
    def pixel_words(self) -> int:
        return ceil_div(self.channels, WORD_BYTES) * self.item_bytes

    @property
    def row_words(self) -> int:
        return self.width * self.pixel_words


class TableEntries(NamedTuple):
    """Each channel's constants for requantization, before they are packed.

    The arrays broadcast to (1, channels), or to (8, channels) if each bit width has its own table. A
    convolution's multipliers must be passed on unchanged, because their low bits may choose lookup tables.
    """

    bias: ArrayLike
    multiplier: ArrayLike
    shift: ArrayLike
    weight_zero: ArrayLike

    def pack(self, live: NDArray[np.bool_]) -> NDArray[np.uint64]:
        """Returns the packed entries, padded to whole words of channels. A channel that is not `live` is
        blank.
        """
        packed = np.atleast_2d(np.where(live, pack_tables(**self._asdict()), BLANK_ENTRY))
        return pad_to(packed, 1, WORD_BYTES, BLANK_ENTRY)


BLANK_ENTRY = pack_tables(bias=0, multiplier=0, shift=BLANK_SHIFT, weight_zero=0)
"""The entry for a byte that is only padding. The core writes the instruction's `blank` value there."""


def pad_to(array: NDArray[Any], axis: int, multiple: int, value: ArrayLike = 0) -> NDArray[Any]:
    """Pads the end of one axis with `value`, until its length is a multiple of `multiple`."""
    shape = list(array.shape)
    shape[axis] = -shape[axis] % multiple
    return np.concatenate([array, np.full(shape, value, array.dtype)], axis) if shape[axis] else array


def window_axes(source: Value, target: Value, window: Window) -> tuple[Axis, Axis]:
    """Returns a window's geometry as the core sees it: a vertical axis in rows and a horizontal
    one in words.
    """

    def axis(index: int, positions: int, extent: int, unit: int, target_step: int) -> Axis:
        return Axis(
            positions=positions,
            origin=-window.pads[index] * unit,
            stride=window.stride[index] * unit,
            taps=window.kernel[index],
            dilation=window.dilation[index] * unit,
            extent=extent * unit,
            target_step=target_step,
        )

    return (
        axis(0, target.height, source.height, 1, target.row_words),
        axis(1, target.width, source.width, source.pixel_words, target.pixel_words),
    )


def window_along(window: Window, vertical: bool, horizontal: bool) -> Window:
    """Returns a window that equals this one along the chosen axes, and covers one pixel along the others."""
    fields = zip(astuple(window), astuple(Window()), strict=True)
    pairs = (((own if vertical else one)[0], (own if horizontal else one)[1]) for own, one in fields)
    return Window(**dict(zip(window.__struct_fields__, pairs, strict=True)))


class Builder:
    """Collects the stages of a model, and the constants that they read."""

    def __init__(self, model: QuantizedModel, config: Config) -> None:
        self.config = config
        self.prepared = tuple(model.prepared)
        self.values = {name: _value(name, tensor) for name, tensor in model.tensors.items()}
        self.stages: list[Stage] = []
        self.by_head: dict[tuple[Value, int], Value] = {}
        """For a tensor and a number of heads, the copy in which each head is a row."""
        self.data = bytearray()
        self._known: dict[bytes, int] = {}

    def constant(self, array: NDArray[Any]) -> int:
        """Puts an array in the image and returns its address in words. Equal arrays are stored once."""
        data = array.tobytes()
        if data not in self._known:
            self._known[data] = len(self.data) // WORD_BYTES
            self.data += data.ljust(round_up(len(data), BURST_BYTES), b"\0")
        return self._known[data]

    def operation(self, entries: NDArray[np.uint64], tile_words: int, **fields: int) -> Compute:
        """Puts packed `entries` in the image as tables, and returns an instruction that covers their
        channels.
        """
        widths, channels = entries.shape
        words = channels // WORD_BYTES
        tile_words = min(tile_words, words)
        tables = pad_to(entries, 1, tile_words * WORD_BYTES, BLANK_ENTRY)
        tables = tables.reshape(widths, -1, tile_words * WORD_BYTES).transpose(1, 0, 2)
        return Compute(
            tables=self.constant(pad_to(tables, 2, self.config.columns)),
            per_width=widths > 1,
            tables_tile_step=widths * self.config.columns,
            **tile_fields(words, tile_words),
            **fields,
        )

    def array_shape(self, conv: Conv, run: int, positions: int, pixels: int) -> passes.Shape:
        """Describes one group of a convolution, if each output takes `positions` runs of `run` words."""
        return passes.Shape(
            run=run,
            positions=positions,
            words=ceil_div(len(conv.weights) // conv.groups, WORD_BYTES),
            pixels=pixels,
            widths=(*self.prepared, PLANNING_WIDTH),
            pinned=conv.pinned,
            residual=conv.finish.residual is not None,
            item_bytes=self.values[conv.target].item_bytes,
            only_paired=self.int16_residual(conv.finish),
        )

    def int16_residual(self, finish: Finish) -> bool:
        """Returns whether a layer adds an int16 residual, so that its tiles must be half as wide."""
        residual = finish.residual
        return bool(residual and residual.multiplier and self.values[residual.source].int16)

    def residual_fields(self, finish: Finish) -> dict[str, int]:
        """Returns the fields for a layer's residual, on which the best shape of its tiles depends."""
        multiplier = finish.residual.multiplier if finish.residual else 0
        return {"residual_multiplier": multiplier, "int16_residual": self.int16_residual(finish)}

    def requantized(
        self, pieces: Iterable[Piece], finish: Finish, target: Value, residual: Value | None = None
    ) -> list[Piece]:
        """Returns the pieces with their requantization filled in: residual, rounding, clamp and lookup table.

        `residual`, if given, is read in place of the tensor that `finish` names.
        """
        # One constant holds the zero point, the half that makes the shift round, and the residual's zero
        # point.
        half = 1 << (FRACTION_BITS - 1 - 8 * target.int16)
        offset = 0 if target.wide else (finish.zero_point << FRACTION_BITS) + half
        multiplier = finish.residual.multiplier if finish.residual else 0
        added = None
        if finish.residual and multiplier:
            residual = residual or self.values[finish.residual.source]
            offset -= residual.zero_point * multiplier
            added = residual.buffer
        lookup = None if finish.lookup is None or target.wide else self.constant(pack_lookup(finish.lookup))
        return [
            dataclasses.replace(
                piece,
                operation=dataclasses.replace(
                    piece.operation,
                    offset=offset,
                    residual_multiplier=multiplier,
                    low=finish.low,
                    high=finish.high,
                    by_channel=lookup is not None and finish.by_channel,
                    blank=target.zero_point,
                    wide=target.wide,
                    int16=target.int16,
                    int16_residual=self.int16_residual(finish),
                ),
                residual=added,
                lookup=lookup,
            )
            for piece in pieces
        ]

    def add(
        self, layer: str, target: Value, pieces: Iterable[Piece], *, pinned: bool = False, line_words: int = 0
    ) -> None:
        """Appends the stage that computes `target` from these pieces."""
        pieces = list(pieces)
        # A 1-D signal has only one row, so it is scheduled in lines of as few pixels as the pieces allow.
        if not line_words and target.height == 1:
            spans = (p.columns.target % target.pixel_words + p.channel_words * p.scale for p in pieces)
            line_words = round_up(max(spans), target.pixel_words)
        line_words = line_words or target.row_words
        parts = tuple(part for piece in pieces for part in _encodable(piece))
        self.stages.append(
            Stage(layer=layer, target=target.buffer, line_words=line_words, pieces=parts, pinned=pinned)
        )


def _encodable(piece: Piece) -> list[Piece]:
    """Splits a piece by its tiles into pieces that each fit in one instruction.

    An instruction has a limited number of tiles, and treats the same words as padding in all of them.
    """
    differ = piece.operation.source_tile_step and piece.columns.straddles(piece.read_words)
    most = 1 if differ else field_limit("tiles")
    return [piece.tile_range(*tiles) for tiles in even_parts(piece.operation.tiles, most)]


def _value(name: str, tensor: Tensor) -> Value:
    return Value.new(name, tensor.shape, tensor.zero_point, np.dtype(tensor.dtype).itemsize)
