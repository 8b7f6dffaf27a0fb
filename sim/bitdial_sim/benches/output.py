"""Tests of the output stage. Each tile's constants are written while the tile before it is running."""

# amaranth: UnusedElaboratable=no

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bitdial_hw.core.engine.output_stage import OutputStage
from bitdial_hw.core.layouts import LOOKUP_WRITE, REQUANTIZATION, TILE_SLOTS, Layouts
from bitdial_spec.config import LOOKUP_SLOTS, WORD_BYTES
from bitdial_spec.layers import (
    ACCUMULATOR_BITS,
    CHANNEL_TABLES,
    FIXED_BITS,
    FRACTION_BITS,
    MAX_SHIFT,
    MULTIPLIER_BITS,
    RESIDUAL_MULTIPLIER_BITS,
    Finish,
    Residual,
)
from bitdial_spec.packing import BLANK_SHIFT, pack_lookup, pack_tables

from .datapath import RESIDUAL, Schedule, golden_linear, port_value
from .environment import CONFIG, limited_test, seeded_random

LAYOUTS = Layouts(CONFIG)
LATENCY = OutputStage(CONFIG).LATENCY
PIXELS = max(256 // CONFIG.columns, (CONFIG.columns + LATENCY) // LAYOUTS.groups)
"""A tile has enough pixels to cover every code, and to leave time for writing the next tile's table."""
SHAPE = PIXELS, CONFIG.columns
LOWEST, HIGHEST = -(1 << (ACCUMULATOR_BITS - 1)), (1 << (ACCUMULATOR_BITS - 1)) - 1
HALF, FULL = 1 << (MULTIPLIER_BITS - 1), (1 << MULTIPLIER_BITS) - 1
"""The ends of a normalised multiplier's range."""


@dataclass(frozen=True, kw_only=True)
class Tile:
    """One tile's inputs and constants.

    `sums` have the shape SHAPE, and include the bias. A multiplier or shift is one number, or one for each
    column.
    """

    sums: NDArray[np.int64]
    multiplier: ArrayLike
    shift: ArrayLike
    zero_point: int = 0
    low: int = -128
    high: int = 127
    residual_multiplier: int = 0
    residual_zero_point: int = 0
    lookup: int = 0
    by_channel: bool = False
    blank: int = 0
    wide: bool = False
    int16: bool = False
    int16_residual: bool = False

    @property
    def item_bytes(self) -> int:
        return 4 if self.wide else 1 + self.int16


@limited_test(cycles=50_000)
async def ties_of_both_signs(dut: Any) -> None:
    """Tries exact halves and their neighbours on either side, which rounding twice would get wrong."""
    random = seeded_random()
    tiles = []
    for bits in 1, 2, FRACTION_BITS, FRACTION_BITS + 1, 24:
        halves = (2 * random.integers(-100, 100, SHAPE) + 1) << (bits - 1)
        for nudge in -1, 0, 1:
            tiles.append(Tile(sums=halves + nudge, multiplier=HALF, shift=MULTIPLIER_BITS - 1 + bits))
        tiles.append(replace(tiles[-2], residual_multiplier=1 << (FRACTION_BITS - 1), zero_point=-7))
    await _check(dut, tiles)


@limited_test(cycles=50_000)
async def accumulators_at_their_limits(dut: Any) -> None:
    """Tries every shift, with multipliers that keep all 48 bits of the product in use."""
    random = seeded_random()
    limits = [LOWEST, LOWEST + 1, -(1 << 16), -1, 0, 1, (1 << 16) - 1, HIGHEST - 1, HIGHEST]
    tiles = [
        Tile(sums=random.choice(limits, SHAPE), multiplier=multiplier, shift=shifts, wide=wide)
        for shifts in _every_shift()
        for multiplier, wide in ((FULL, False), (FULL, True), (1, True))
    ]
    await _check(dut, tiles)


@limited_test(cycles=50_000)
async def factors_of_one_four_and_almost_nothing(dut: Any) -> None:
    random = seeded_random()
    tiles = []
    for exponent in 0, 2, -40:
        for sums in np.resize(np.arange(-128, 128), SHAPE), _any_magnitude(random):
            tile = Tile(sums=sums, multiplier=HALF, shift=MULTIPLIER_BITS - 1 - exponent)
            tiles += [tile, replace(tile, zero_point=-128), replace(tile, wide=True)]
    await _check(dut, [*tiles, Tile(sums=_any_magnitude(random), multiplier=0, shift=0, zero_point=127)])


@limited_test(cycles=50_000)
async def wide_values_saturate(dut: Any) -> None:
    """Tries int32 outputs of every magnitude, and at both ends of their range, with every shift."""
    random = seeded_random()
    tiles = []
    for shifts in _every_shift():
        edge = 1 << np.minimum(shifts + FIXED_BITS - 1 - FRACTION_BITS, ACCUMULATOR_BITS - 2)
        edges = edge * random.choice([-1, 1], SHAPE) + random.integers(-1, 2, SHAPE)
        tiles.append(Tile(sums=edges, multiplier=1, shift=shifts, wide=True))
        multipliers = random.integers(HALF, FULL + 1, CONFIG.columns)
        tiles.append(Tile(sums=_any_magnitude(random), multiplier=multipliers, shift=shifts, wide=True))
    await _check(dut, tiles)


@limited_test(cycles=50_000)
async def residuals(dut: Any) -> None:
    """Tries multipliers from the smallest to the largest, also on sums that have saturated."""
    random = seeded_random()
    tiles = []
    for multiplier in 1, 2731, 1 << FRACTION_BITS, (1 << RESIDUAL_MULTIPLIER_BITS) - 1:
        for zero_point in -128, 3, 127:
            tile = replace(_typical(random), residual_multiplier=multiplier, residual_zero_point=zero_point)
            tiles += [tile, replace(tile, sums=_any_magnitude(random), wide=zero_point != 3)]
    await _check(dut, tiles)


@limited_test(cycles=50_000)
async def clamps(dut: Any) -> None:
    random = seeded_random()
    bounds = [(-128, 127), (-128, -128), (127, 127), (0, 0), (-128, -3), (5, 127), (-20, 6)]
    await _check(dut, [replace(_typical(random), low=low, high=high) for low, high in bounds])


@limited_test(cycles=50_000)
async def lookups_and_blank_channels(dut: Any) -> None:
    """Reads every entry of each slot's single table. A blank channel bypasses the clamp and the table."""
    random = seeded_random()
    every_code = Tile(sums=np.resize(np.arange(-128, 128), SHAPE), multiplier=1, shift=0)
    tiles = []
    for lookup in range(LOOKUP_SLOTS + 1):
        tiles.append(replace(every_code, lookup=lookup))
        for blank in -128, 77:
            tile = replace(_typical(random), lookup=lookup, blank=blank, low=-60, high=60)
            shifts = np.where(random.random(CONFIG.columns) < 0.4, BLANK_SHIFT, tile.shift)
            tiles.append(replace(tile, shift=shifts))
    await _check(dut, tiles)


@limited_test(cycles=50_000)
async def tables_by_channel(dut: Any) -> None:
    """Reads every entry of every set, and then changes the table from each channel and tile to the next."""
    random = seeded_random()
    every_code = np.resize(np.arange(-128, 128), SHAPE)
    tiles = []
    for lookup, turn in itertools.product(range(1, LOOKUP_SLOTS + 1), range(CHANNEL_TABLES)):
        # Each factor is so close to 1 that the codes equal the sums.
        multipliers = HALF + (np.arange(CONFIG.columns) + turn) % CHANNEL_TABLES
        tile = Tile(sums=every_code, multiplier=multipliers, shift=MULTIPLIER_BITS - 1)
        tiles.append(replace(tile, lookup=lookup, by_channel=True))
    for lookup, by_channel in itertools.product(range(LOOKUP_SLOTS + 1), (True, False)):
        tile = replace(_typical(random), lookup=lookup, by_channel=by_channel, residual_multiplier=999)
        shifts = np.where(random.random(CONFIG.columns) < 0.2, BLANK_SHIFT, tile.shift)
        tiles += [tile, replace(tile, shift=shifts, blank=77), replace(tile, wide=True)]
    await _check(dut, tiles)


@limited_test(cycles=50_000)
async def int16_outputs_and_residuals(dut: Any) -> None:
    """Mixes them with the other types from tile to tile. A core without int16 gets the same tiles as int8."""
    random = seeded_random()
    tiles = []
    for int16, int16_residual in itertools.product((CONFIG.transformers, False), repeat=2):
        for multiplier, (low, high) in (
            (2731, (-128, 127)),
            (1, (0, 6)),
            ((1 << RESIDUAL_MULTIPLIER_BITS) - 1, (-9, -2)),
        ):
            tile = replace(_typical(random), zero_point=0, low=low, high=high, residual_multiplier=multiplier)
            tile = replace(tile, int16=int16, int16_residual=int16_residual)
            shifts = np.where(random.random(CONFIG.columns) < 0.2, BLANK_SHIFT, tile.shift)
            tiles += [replace(tile, shift=shifts), replace(tile, sums=_any_magnitude(random))]
            tiles.append(replace(tile, int16=False, wide=True))
    await _check(dut, tiles)


def _every_shift() -> NDArray[np.int64]:
    return np.resize(np.arange(MAX_SHIFT + 1), (math.ceil((MAX_SHIFT + 1) / CONFIG.columns), CONFIG.columns))


def _any_magnitude(random: np.random.Generator) -> NDArray[np.int64]:
    return random.integers(LOWEST, HIGHEST + 1, SHAPE) >> random.integers(0, ACCUMULATOR_BITS, SHAPE)


def _typical(random: np.random.Generator) -> Tile:
    """Returns a tile with a different scale in each column, whose results spread a little beyond int8."""
    bits = random.integers(0, 23, CONFIG.columns)
    return Tile(
        sums=random.integers(-200 << bits, 200 << bits, SHAPE),
        multiplier=random.integers(HALF, FULL + 1, CONFIG.columns),
        shift=MULTIPLIER_BITS + bits,
        zero_point=int(random.integers(-40, 40)),
    )


async def _check(dut: Any, tiles: Sequence[Tile]) -> None:
    """Runs the tiles one after another, and compares every output with the golden model."""
    random = seeded_random()
    schedule = Schedule("weights", "requantization", "lookup_write", "beat", "totals", "residuals")
    lookups = random.integers(-128, 128, (LOOKUP_SLOTS, CHANNEL_TABLES, 256), np.int8)
    biases = random.integers(LOWEST, HIGHEST + 1, (len(tiles), CONFIG.columns))
    types = [np.iinfo(np.int16 if tile.int16_residual else np.int8) for tile in tiles]
    addends = [random.integers(kind.min, kind.max, SHAPE, kind.dtype, endpoint=True) for kind in types]

    rows = np.concatenate([pack_lookup(tables) for tables in lookups]).reshape(-1, CHANNEL_TABLES)
    loaded = list(rows) if any(tile.lookup for tile in tiles) else []
    for address, entries in enumerate(loaded):
        write = LOOKUP_WRITE.const({"enable": 1, "address": address, "entries": port_value(entries)})
        schedule.drive(address, lookup_write=write.as_bits())
    starts = [0, len(loaded) + CONFIG.columns + LATENCY]
    for index, (tile, bias, addend) in enumerate(zip(tiles, biases, addends, strict=True)):
        slot = index % TILE_SLOTS
        _write_constants(schedule, starts[-2], slot, tile, bias)
        starts.append(_send_pixels(schedule, starts[-1], slot, tile, bias, addend))
    words = (await schedule.play(dut, ["words"], latency=LATENCY))["words"][LATENCY:]

    size = LAYOUTS.output_words * WORD_BYTES
    beats = size // CONFIG.lanes
    for index, (tile, addend) in enumerate(zip(tiles, addends, strict=True)):
        whole = words[starts[index + 1] + beats - 1 : starts[index + 2] : beats]
        data = b"".join(word.to_bytes(size, "little") for word in whole)
        found = np.frombuffer(data, f"<i{tile.item_bytes}").reshape(SHAPE)
        np.testing.assert_array_equal(found, _golden(tile, addend, lookups), f"in tile {index}")


def _write_constants(schedule: Schedule, start: int, slot: int, tile: Tile, bias: NDArray[np.int64]) -> None:
    rounding = (
        0 if tile.wide else (tile.zero_point << FRACTION_BITS) + (1 << (FRACTION_BITS - 1 - 8 * tile.int16))
    )
    fields = {name: getattr(tile, name) for name in REQUANTIZATION.members if name != "offset"}
    requantization = REQUANTIZATION.const(
        {**fields, "offset": rounding - tile.residual_zero_point * tile.residual_multiplier}
    )
    table = pack_tables(bias=bias, multiplier=tile.multiplier, shift=tile.shift, weight_zero=-1)
    for index, entries in enumerate(table.reshape(-1, LAYOUTS.stream_words)):
        word = LAYOUTS.weights.const({"table": 1, "index": index, "slot": slot, "data": port_value(entries)})
        schedule.drive(start + index, weights=word.as_bits(), requantization=requantization.as_bits())


def _send_pixels(
    schedule: Schedule, cycle: int, slot: int, tile: Tile, bias: NDArray[np.int64], addends: NDArray[Any]
) -> int:
    """Schedules a tile's beats and residuals, and returns the cycle after the last beat."""
    beats = [
        LAYOUTS.beat.const({"slot": slot, "group": group, "quarter": quarter})
        for group in range(LAYOUTS.groups)
        for quarter in range(tile.item_bytes)
    ]
    if CONFIG.transformers and not tile.int16_residual:  # The lanes then take an int8 as an upper byte.
        addends = addends.astype("<i2") << 8
    for totals, addend in zip((tile.sums - bias).astype("<i4"), addends, strict=True):
        for beat in beats:
            schedule.drive(cycle, beat=beat.as_bits(), totals=port_value(totals))
            residuals = addend.reshape(LAYOUTS.groups, -1)[beat.group]
            schedule.drive(cycle + OutputStage.RESIDUAL_LAG, residuals=port_value(residuals))
            cycle += 1
    return cycle


def _golden(tile: Tile, addends: NDArray[Any], lookups: NDArray[np.int8]) -> NDArray[Any]:
    """Returns the golden model's outputs. Each sum is the bias of a channel in a layer whose input is 0."""
    shift = np.broadcast_to(tile.shift, SHAPE)
    tables = lookups[tile.lookup - 1] if tile.by_channel else lookups[tile.lookup - 1, 0]
    codes = golden_linear(
        np.zeros((1, 1), np.int8),
        np.zeros((tile.sums.size, 1), np.int8),
        bias=tile.sums.ravel(),
        multiplier=np.broadcast_to(tile.multiplier, SHAPE).ravel(),
        shift=shift.ravel(),
        finish=Finish(
            zero_point=tile.zero_point,
            low=tile.low,
            high=tile.high,
            residual=Residual(source=RESIDUAL, multiplier=tile.residual_multiplier),
            lookup=tables if tile.lookup else None,
        ),
        wide=tile.wide,
        int16=tile.int16,
        residual=addends.reshape(1, -1),
        residual_zero_point=tile.residual_zero_point,
    )
    return np.where(shift == BLANK_SHIFT, tile.blank, codes.reshape(SHAPE))
