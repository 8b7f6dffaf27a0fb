"""Tests of loads and stores, which run programs of transfers alone on the whole core."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from bitdial_driver.registers import CoreRegisters
from bitdial_hw.core.layouts import Layouts
from bitdial_spec.config import WORD_BYTES
from bitdial_spec.hardware import BURSTS_IN_FLIGHT
from bitdial_spec.isa import MEMORY_BITS, SCRATCHPAD_BITS, Opcode, Transfer, encode, wait_fields
from bitdial_spec.registers import REGISTERS, Control, Status

from .bus import CHANNELS, BusTransport, bus_test
from .environment import CONFIG

BURST = Layouts(CONFIG).burst_words
PAGE = 0x1000 // WORD_BYTES
ARENA_WORDS = 256
ARENA = CONFIG.scratchpad_words - ARENA_WORDS // 2
"""The start of the part of the scratchpad that the tests use. It runs over the end, where addresses wrap."""
SOURCE, TARGET, DUMP, PROGRAM, END = (page * PAGE for page in (0, 4, 12, 13, 16))
"""Where each part of the memory starts, in words."""
TIMEOUT_CYCLES = 5000


@bus_test(cycles=40_000)
def lengths_and_offsets(bus: BusTransport) -> None:
    """Tries runs of about a burst's length, which start on, after and just before a burst's boundary."""
    for offset in 0, 1, BURST - 1:
        lengths = 1, 2, BURST - 1, BURST, BURST + 1, 2 * BURST + 1
        chips = itertools.accumulate((length + 1 for length in lengths), initial=0)
        places = [
            (4 * BURST * i + offset, *place) for i, place in enumerate(zip(chips, lengths, strict=False))
        ]
        _check(
            bus,
            [_load(SOURCE + PAGE + memory, chip, run) for memory, chip, run in places],
            [_store(TARGET + memory, chip + 1, run) for memory, chip, run in places],
        )


@bus_test(cycles=40_000)
def pitches(bus: BusTransport) -> None:
    """Uses both loops of a transfer, with steps that leave gaps, overlap, stand still and go backwards."""
    for _ in range(3):
        loads = [_pitched(bus.random, _load, SOURCE + 2 * PAGE, 0, ARENA_WORDS) for _ in range(6)]
        stores = [_pitched(bus.random, _store, TARGET + 4 * PAGE, 0, ARENA_WORDS) for _ in range(6)]
        _check(bus, loads, stores)


@bus_test(cycles=20_000)
def page_boundaries(bus: BusTransport) -> None:
    """A run across a multiple of 0x1000 is split there. One that ends on it is not."""
    across, ending = PAGE - 2, 2 * PAGE - 4
    bursts = _check(
        bus,
        [_load(SOURCE + across, 0, 6), _load(SOURCE + ending, 8, 4)],
        [_store(TARGET + across, 0, 6), _store(TARGET + ending, 8, 4)],
    )
    for channel, part in ("ar", SOURCE), ("aw", TARGET):
        page = part * WORD_BYTES + 0x1000
        near = [(b.start - page, b.stop - page) for b in bursts[channel] if -0x100 < b.start - page <= 0x1000]
        assert near == [(-16, 0), (0, 32), (0x1000 - 32, 0x1000)], f"the bursts on {channel} were {near}"


@bus_test(cycles=100_000)
def stalls_on_each_channel(bus: BusTransport) -> None:
    """Overlaps loads and stores with no AXI channel slow, then each one in turn, then all five."""
    half = ARENA_WORDS // 2
    for slow in (), *((channel,) for channel in CHANNELS), CHANNELS:
        bus.stalls.update({channel: 0.8 * (channel in slow) for channel in CHANNELS})
        transfers = []
        for _ in range(3):
            transfers.append(_pitched(bus.random, _load, SOURCE + 2 * PAGE, 0, half))
            transfers.append(_pitched(bus.random, _store, TARGET + 4 * PAGE, half, half))
        _check(bus, transfers)


@bus_test(cycles=20_000)
def withheld_write_responses(bus: BusTransport) -> None:
    """Until its response arrives, a store counts for neither the counter, a waiting load nor
    the interrupt.
    """
    for bursts in 1, 2 * BURSTS_IN_FLIGHT + 1:

        def withhold(bursts: int = bursts) -> None:
            assert not bus.wait(2000), "the interrupt came before the write responses"
            names = "STATUS", "LOADS", "STORES"
            found = [bus.read_registers(REGISTERS[name].offset, 1)[0] for name in names]
            assert found == [Status.BUSY, 1, 0], f"{names} read {found} before the write responses"
            assert 0 < len(bus.take_bursts("aw")) <= min(bursts, BURSTS_IN_FLIGHT)
            bus.stalls["b"] = 0.3

        bus.stalls["b"] = 1
        store = replace(_store(TARGET, 0, 2), inner=bursts, memory_inner_step=4, chip_inner_step=2)
        _check(bus, [store], [_load(TARGET, 100, 4 * bursts)], meanwhile=withhold)


def _load(memory: int, chip: int, run: int) -> Transfer:
    return Transfer(opcode=Opcode.LOAD, memory=memory, chip=(ARENA + chip) % CONFIG.scratchpad_words, run=run)


def _store(memory: int, chip: int, run: int) -> Transfer:
    return replace(_load(memory, chip, run), opcode=Opcode.STORE)


def _pitched(
    random: np.random.Generator, kind: Callable[[int, int, int], Transfer], memory: int, chip: int, words: int
) -> Transfer:
    """Returns a random transfer within two pages of `memory`, and within `words` of the arena from `chip`."""
    run, inner, outer = random.integers(1, (12, 6, 4)).tolist()
    memory_steps = (random.integers(-100, 101, 2) * (random.random(2) < 0.8)).tolist()
    chip_steps = random.integers(-12, 13, 2).tolist()
    reach = np.multiply(chip_steps, (inner - 1, outer - 1))
    chip += int(random.integers(-reach[reach < 0].sum(), words - run - reach[reach > 0].sum() + 1))
    return replace(
        kind(memory + int(random.integers(-100, 100)), chip, run),
        inner=inner,
        outer=outer,
        memory_inner_step=memory_steps[0] % (1 << MEMORY_BITS),
        memory_outer_step=memory_steps[1] % (1 << MEMORY_BITS),
        chip_inner_step=chip_steps[0] % (1 << SCRATCHPAD_BITS),
        chip_outer_step=chip_steps[1] % (1 << SCRATCHPAD_BITS),
    )


def _check(
    bus: BusTransport, *phases: Sequence[Transfer], meanwhile: Callable[[], None] = lambda: None
) -> dict[str, list[range]]:
    """Runs the phases, each of which waits for those before it, and returns the bursts by channel.

    The arena is filled first and stored last, so comparing the whole window checks the guard words on both
    sides of every transfer, on the chip and in memory.
    """
    program: list[Transfer] = []
    for phase in [_load(SOURCE, 0, ARENA_WORDS)], *phases, [_store(DUMP, 0, ARENA_WORDS)]:
        loads = sum(transfer.opcode == Opcode.LOAD for transfer in program)
        program += [replace(each, **wait_fields(each, (loads, 0, len(program) - loads, 0))) for each in phase]
    code = b"".join(map(encode, program))
    bus.write_memory(0, bus.random.bytes(END * WORD_BYTES))
    bus.write_memory(PROGRAM * WORD_BYTES, code)
    expected, stored = _expected(program, bus.read_memory(0, END * WORD_BYTES))

    core = CoreRegisters(bus, patience=TIMEOUT_CYCLES)
    core.select(
        address=bus.memory.base,
        size=END * WORD_BYTES,
        program_offset=PROGRAM * WORD_BYTES,
        program_bytes=len(code),
    )
    bus.write_registers(REGISTERS["CONTROL"].offset, [Control.START])
    meanwhile()
    while not bus.wait(TIMEOUT_CYCLES):
        pass
    error, read_bytes, write_bytes = (
        bus.read_registers(REGISTERS[name].offset, 1)[0] for name in ("ERROR", "READ_BYTES", "WRITE_BYTES")
    )
    assert not error, f"the core stopped with error {error}"
    found = np.frombuffer(bus.read_memory(0, END * WORD_BYTES), "<u8")
    wrong = np.flatnonzero(found != expected) * WORD_BYTES
    assert not len(wrong), f"{len(wrong)} words of memory are wrong, from offset {wrong[0]:#x}"
    bursts = {channel: bus.take_bursts(channel) for channel in ("ar", "aw")}
    assert read_bytes == sum(map(len, bursts["ar"])), "READ_BYTES differs from what the bus carried"
    assert write_bytes == stored * WORD_BYTES, "WRITE_BYTES differs from what the program stores"
    return bursts


def _expected(program: Sequence[Transfer], contents: bytes) -> tuple[np.ndarray, int]:
    """Returns the memory's words after the program, and the number of words that it stores."""
    memory = np.frombuffer(contents, "<u8").copy()
    scratchpad = np.zeros(CONFIG.scratchpad_words, memory.dtype)
    stored = 0
    for t in program:
        for outer, inner, word in np.ndindex(t.outer, t.inner, t.run):
            far = (t.memory + outer * t.memory_outer_step + inner * t.memory_inner_step + word) % (
                1 << MEMORY_BITS
            )
            near = (t.chip + outer * t.chip_outer_step + inner * t.chip_inner_step + word) % len(scratchpad)
            if t.opcode == Opcode.LOAD:
                scratchpad[near] = memory[far]
            else:
                memory[far] = scratchpad[near]
                stored += 1
    return memory, stored
