"""How weights, per-channel tables and lookup tables lie in memory."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .config import WORD_BYTES, Config
from .fields import bit_fields, bits
from .isa import chunk_copies
from .layers import ACCUMULATOR_BITS, MAX_SHIFT, MULTIPLIER_BITS, WEIGHT_ZERO_BITS
from .layers.rows import OPERAND_BITS

BLANK_SHIFT = MAX_SHIFT + 1
"""A channel with this shift only fills up a word. Its output is the instruction's `blank`."""


@dataclass(frozen=True, kw_only=True)
class TableEntry:
    """The constants of one output channel at one bit width.

    The output lanes compute `(accumulator + bias) * multiplier / 2^shift`.
    """

    bias: int = bits(ACCUMULATOR_BITS, "Added to the accumulator, modulo 2^32", signed=True)
    multiplier: int = bits(MULTIPLIER_BITS, "Scales the biased accumulator")
    shift: int = bits(
        6, f"Right shift of the product: 0 to {MAX_SHIFT}, or {BLANK_SHIFT} for a blank channel"
    )
    weight_zero: int = bits(
        WEIGHT_ZERO_BITS, "The weights' zero point, subtracted from each level", signed=True
    )


@dataclass(frozen=True, kw_only=True)
class RowEntry:
    """The row unit's constants for one channel, which take a word."""

    gain: int = bits(OPERAND_BITS, "Multiplies the scaled value", signed=True)
    offset: int = bits(OPERAND_BITS, "Added to the rounded product", signed=True)


def pack_tables(record: type = TableEntry, /, **columns: ArrayLike) -> NDArray[np.uint64]:
    """Returns packed table entries, given an array for each field of `record`. The arrays broadcast."""
    entries = np.zeros((), "<u8")
    for field in bit_fields(record).values():
        masked = np.asarray(columns[field.name], np.int64) & field.mask
        entries = entries | (masked.astype("<u8") << np.uint64(field.offset))
    return entries


def pack_lookup(lookup: NDArray[np.int8]) -> NDArray[np.int8]:
    """Returns a layer's lookup tables as they lie in memory. A set has each code's entries side by side."""
    return lookup.T.ravel()


def pack_planes(codes: NDArray[np.int8], config: Config, *, paired: bool = False) -> NDArray[np.uint8]:
    """Splits codes of shape (tiles, channels, passes, rows) into (tiles, planes, passes, block bytes).

    Planes go from the most significant down, and the sign plane is inverted. A set bit then stands for the
    digit +1 and a clear one for -1, and the first n planes sum to the level at a bit width of n. In a block,
    bit `column * rows + row` belongs to one processing element.

    A tile has `columns` channels and 8 planes. If `paired`, it has half as many of each, and every second
    plane is in the upper half of the columns.
    """
    tiles, _, passes, rows = codes.shape
    assert rows == config.rows
    return pack_runs(codes, config, paired=paired).reshape(tiles, -1, passes, config.block_bytes)


def pack_runs(codes: NDArray[np.int8], config: Config, *, paired: bool, tail: int = 0) -> NDArray[np.uint8]:
    """Returns (tiles, bytes) for codes of shape (tiles, channels, kernel positions, bytes of a run's chunks).

    It packs as `pack_planes` does, but a run may end in the short chunks of `tail`. A chunk that is repeated
    n times has a block only at every nth plane or pair. That block holds n planes in each half of the columns
    if `paired`, and otherwise in all of them. The most significant is in the last rows.
    """
    tiles, channels, positions, length = codes.shape
    assert channels == config.columns >> paired
    chunks = chunk_copies(length // WORD_BYTES, tail, config.banks)
    digits = np.ascontiguousarray(codes.transpose(0, 2, 1, 3)).view(np.uint8) ^ np.uint8(0x80)
    planes = [np.packbits(digits & (0x80 >> plane), axis=-1, bitorder="little") for plane in range(8)]
    whole, halves = chunks.count(1), range(1 + paired)
    steps = []
    for step, top in enumerate(range(0, 8, 1 + paired)):
        start = whole * config.banks
        plain = np.concatenate([planes[top + half][..., :start] for half in halves], 2)
        blocks = [plain.reshape(tiles, positions, config.columns, whole, config.banks).swapaxes(2, 3)]
        for copies in chunks[whole:]:
            rows = slice(start, start := start + config.banks // copies)
            if step % copies == 0:
                by_half = (planes[top + half * copies :][:copies] for half in halves)
                stacked = [np.concatenate([plane[..., rows] for plane in own[::-1]], 3) for own in by_half]
                blocks.append(np.concatenate(stacked, 2)[:, :, None])
        steps.append(np.concatenate(blocks, 2).reshape(tiles, -1))
    return np.concatenate(steps, 1)
