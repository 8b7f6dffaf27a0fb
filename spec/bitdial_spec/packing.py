"""How weights, per-channel tables and lookup tables lie in memory."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .config import Config
from .fields import bit_fields, bits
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
    tiles, channels, passes, rows = codes.shape
    assert (channels, rows) == (config.columns >> paired, config.rows)
    digits = np.ascontiguousarray(codes.transpose(0, 2, 1, 3)).view(np.uint8) ^ np.uint8(0x80)
    planes = np.stack([np.packbits(digits & (0x80 >> p), axis=-1, bitorder="little") for p in range(8)], 1)
    if paired:
        planes = np.concatenate([planes[:, 0::2], planes[:, 1::2]], axis=3)
    return planes.reshape(tiles, -1, passes, config.block_bytes)
