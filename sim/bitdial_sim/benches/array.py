"""Tests of the systolic array. Each also checks that `WordCell` equals the shipped cell in every cycle."""

# amaranth: UnusedElaboratable=no

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitdial_hw.core.engine.array import Array
from bitdial_hw.core.engine.cell import WordCell
from bitdial_hw.core.layouts import QUARTERS
from bitdial_spec.layers import FRACTION_BITS, WIDTHS, Finish
from bitdial_spec.packing import pack_planes

from .datapath import Schedule, golden_linear, port_value
from .designs import FAST
from .environment import CONFIG, limited_test, seeded_random

ARRAY = Array(CONFIG, cell=WordCell)
PLANES = len(WIDTHS)
TILE = CONFIG.columns, CONFIG.rows
WRITES = CONFIG.block_bytes // CONFIG.stream_bytes
EXTREMES = np.array([-128, 127], np.int8)

Codes = NDArray[np.int8]


@limited_test(cycles=20_000)
async def every_weight_at_every_width(dut: Any) -> None:
    """Each window has one extreme activation and zeros elsewhere, so its sum shows one weight alone."""
    random = seeded_random()
    count = math.ceil(256 / math.prod(TILE)) + 1
    tiles = random.permutation(np.resize(np.arange(-128, 128, dtype=np.int8), count * math.prod(TILE)))
    tiles = tiles.reshape(count, *TILE)
    windows = np.concatenate([np.eye(CONFIG.rows, dtype=np.int8) * extreme for extreme in EXTREMES])
    for q, sums in zip(tiles, await _check(dut, tiles, [windows] * count), strict=True):
        for n in WIDTHS:
            levels = (2 * (q.astype(np.int64) >> (8 - n)) + 1) << (8 - n)
            np.testing.assert_array_equal(sums[n - 1], windows @ levels.T, f"at {n} bits")


@limited_test(cycles=20_000)
async def extreme_sums(dut: Any) -> None:
    """Makes the largest sums of both signs, through `a + b` and through `a - b`."""
    pairs = np.array([(a, b) for a in EXTREMES for b in EXTREMES])
    patterns = np.tile(pairs, CONFIG.rows // 2)
    tiles = [np.resize(np.roll(patterns, turn, 0), TILE) for turn in range(len(patterns))]
    windows = np.concatenate([patterns, seeded_random().choice(EXTREMES, (8, CONFIG.rows))])
    await _check(dut, np.stack(tiles), [windows] * len(tiles))


@limited_test(cycles=20_000)
async def back_to_back_swaps(dut: Any) -> None:
    """Each block is written and swapped in as early as is allowed, and every cycle has a window."""
    random = seeded_random()
    tiles = random.integers(-128, 128, (6, *TILE), np.int8)
    await _check(dut, tiles, list(random.integers(-128, 128, (len(tiles), WRITES + 1, CONFIG.rows), np.int8)))


@limited_test(cycles=20_000)
async def blocks_that_arrive_with_gaps(dut: Any) -> None:
    random = seeded_random()
    tiles = random.integers(-128, 128, (6, *TILE), np.int8)
    counts = random.integers(1, 3 * WRITES, len(tiles))
    windows = [random.integers(-128, 128, (count, CONFIG.rows), np.int8) for count in counts]
    await _check(dut, tiles, windows, gaps=0.4)


@limited_test(cycles=20_000)
async def folded_planes(dut: Any) -> None:
    """Each cycle folds another way, and discards other planes in each half of the columns.

    An array that cannot fold is held to the plain sums.
    """
    random = seeded_random()
    tiles = np.stack([random.choice(EXTREMES, TILE), *(np.full(TILE, code, np.int8) for code in EXTREMES)])
    blocks = pack_planes(tiles[:, :, None], CONFIG)[:, 0].reshape(-1, WRITES, CONFIG.stream_bytes)
    windows = random.integers(-128, 128, (len(tiles), 200, CONFIG.rows), np.int8)
    windows[:, :60] = random.choice(EXTREMES, (len(tiles), 60, 1))
    schedule = Schedule("window", "fold", "discard", "swap", "write", "index", "digits")
    expected = {}
    for weights, x, start in zip(tiles, windows, _plan(schedule, blocks, list(windows), 0), strict=True):
        for cycle, window in enumerate(x.astype(np.int64), start):
            copies = int(random.choice([1, 2, 4])) if CONFIG.fold_planes else 1
            kept = random.integers(1, copies + 1, 2)
            # The bit for a row of cells discards all the copies down to it.
            discards = [1 << (copies - count) * QUARTERS // copies >> 1 for count in kept.tolist()]
            schedule.drive(cycle, fold=copies - 1, discard=discards[0] | discards[1] << QUARTERS - 1)
            by_plane = (
                (np.where(weights < 0, -window, window)).reshape(CONFIG.columns, copies, -1).sum(2)[:, ::-1]
            )
            live = np.arange(copies) < kept.repeat(CONFIG.columns // 2)[:, None]
            expected[cycle] = (
                (by_plane * live / 2 ** np.arange(copies)).sum(1),
                window[-CONFIG.rows // copies :].sum(),
            )
    sums, window_sums = await _play(dut, schedule, min(expected))
    for cycle, (columns, window_sum) in expected.items():
        np.testing.assert_array_equal(sums[cycle], columns, f"in cycle {cycle}")
        assert window_sums[cycle] == window_sum, f"the window's sum differs in cycle {cycle}"


async def _play(dut: Any, schedule: Schedule, first: int) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """Returns the column sums and the window's sum by cycle. The two cells must agree from `first` on."""
    latencies = {"sums": ARRAY.latency, "window_sum": ARRAY.window_sum_latency}
    seen = await schedule.play(dut, [*latencies, *(FAST + name for name in latencies)], latency=ARRAY.latency)
    for name, latency in latencies.items():
        for cycle in range(first + latency, len(seen[name])):
            assert seen[name][cycle] == seen[FAST + name][cycle], f"the cells' {name} differ in cycle {cycle}"
    bits, window_bits = len(ARRAY.sums[0]), len(ARRAY.window_sum)
    sums = _signed_fields(seen["sums"][latencies["sums"] :], CONFIG.columns, bits)
    window_sums = _signed_fields(seen["window_sum"][latencies["window_sum"] :], 1, window_bits)
    return sums / 2 ** (bits - window_bits), window_sums[:, 0]


async def _check(
    dut: Any, tiles: Codes, windows: Sequence[Codes], *, gaps: float = 0
) -> list[NDArray[np.float64]]:
    """Runs each tile's windows against its eight planes, and returns its sums by bit width, window and
    column.
    """
    blocks = pack_planes(tiles[:, :, None], CONFIG).reshape(-1, WRITES, CONFIG.stream_bytes)
    schedule = Schedule("window", "fold", "discard", "swap", "write", "index", "digits")
    passes = [x for x in windows for _ in range(PLANES)]
    starts = np.fromiter(_plan(schedule, blocks, passes, gaps), int).reshape(-1, PLANES)
    column_sums, window_sums = await _play(dut, schedule, int(starts.min()))
    results = []
    for weights, x, first in zip(tiles, windows, starts, strict=True):
        cycles = first[:, None] + np.arange(len(x))
        np.testing.assert_array_equal(window_sums[cycles], np.tile(x.sum(1), (PLANES, 1)), "the window's sum")
        results.append(np.cumsum(column_sums[cycles] * (128 >> np.arange(PLANES))[:, None, None], 0))
        for n in WIDTHS:
            expected = golden_linear(
                x, weights, width=n, multiplier=1, shift=FRACTION_BITS, finish=Finish(zero_point=0), wide=True
            )
            np.testing.assert_array_equal(results[-1][n - 1], expected, f"against golden at {n} bits")
    return results


def _plan(
    schedule: Schedule, blocks: NDArray[np.uint8], passes: Sequence[Codes], gaps: float
) -> Iterator[int]:
    """Schedules each block to be written during the pass before it. Yields each pass's first cycle."""
    random = seeded_random()
    writing = reading = 0
    for block, windows in zip(blocks, passes, strict=True):
        for index, word in enumerate(block):
            while random.random() < gaps:
                schedule.drive(writing, index=index, digits=port_value(~word))
                writing += 1
            schedule.drive(writing, write=1, index=index, digits=port_value(word))
            writing += 1
        writing = start = max(writing + 1, reading)
        schedule.drive(start - 1, swap=1)
        for cycle, window in enumerate(windows, start):
            schedule.drive(cycle, window=port_value(window))
        reading = start + len(windows)
        yield start


def _signed_fields(values: Sequence[int], count: int, bits: int) -> NDArray[np.int64]:
    """Cuts each of a port's values into `count` signed sums."""
    fields = np.array([[(value >> (bits * i)) % (1 << bits) for i in range(count)] for value in values])
    negative = fields >> (bits - 1)
    return fields - (negative << bits)
