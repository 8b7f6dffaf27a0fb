"""Tests of the registers, and that any program stays in its memory window and stops cleanly."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bitdial_spec.config import WORD_BYTES
from bitdial_spec.fields import bit_fields
from bitdial_spec.isa import (
    MEMORY_BITS,
    TRACE_DEPTH,
    TRACE_WORDS,
    Compute,
    Gains,
    Instruction,
    Opcode,
    Operation,
    Row,
    Transfer,
    encode,
    wait_fields,
)
from bitdial_spec.registers import BASE_ALIGNMENT, REGISTERS, WIDTHS_OFFSET, Control, Fault, Status

from .bus import CHANNELS, MEMORY_BYTES, BusTransport, bus_test
from .environment import CONFIG
from .row_model import RowModel

WORDS = 2046
"""The size of the memory window. It is no multiple of a burst, so the window ends inside one."""
PROGRAM = 1536
WATCHDOG = 600
LOAD = Transfer(opcode=Opcode.LOAD, run=40)
STORE = Transfer(opcode=Opcode.STORE, memory=101, run=40, wait_transfers=1)
CONV = Compute(planes=2, tables=512, weights=1024, plane_words=CONFIG.block_bytes // WORD_BYTES, target=64)


class _Host:
    """Runs programs in a window with memory on both sides, and checks that every burst stays inside it."""

    def __init__(self, bus: BusTransport, start: int = BASE_ALIGNMENT) -> None:
        self.bus, self.window = bus, range(start, start + WORDS * WORD_BYTES)
        base = bus.memory.base + start
        self.set(BASE=base & 0xFFFF_FFFF, BASE_HIGH=base >> 32, SIZE=len(self.window))
        self.set(WATCHDOG=WATCHDOG, INTERRUPT_ENABLE=1)

    def set(self, **values: int) -> None:
        for name, value in values.items():
            self.bus.write_registers(REGISTERS[name].offset, [int(value)])

    def get(self, *names: str) -> list[int]:
        return [self.bus.read_registers(REGISTERS[name].offset, 1)[0] for name in names]

    def start(self, program: Sequence[Instruction], *, cut: int = 0) -> None:
        code = b"".join(map(encode, program))
        self.bus.write_memory(self.window.start + PROGRAM * WORD_BYTES, code)
        self.set(
            PROGRAM=PROGRAM * WORD_BYTES, PROGRAM_BYTES=len(code) - cut * WORD_BYTES, CONTROL=Control.START
        )

    def finish(self) -> tuple[Fault, int]:
        """Waits for the run to end, and returns its fault and the word at which that occurred."""
        assert self.bus.wait(10 * WATCHDOG), "the run did not end"
        self._check_the_bus()
        status, error, offset = self.get("STATUS", "ERROR", "ERROR_OFFSET")
        assert status == Status.DONE
        return Fault(error), offset // WORD_BYTES

    def abandon(self) -> None:
        """Resets the run, and checks that the core stops cleanly."""
        self.set(CONTROL=Control.RESET)
        while self.get("STATUS") != [0]:
            self.bus.wait(20)
        self._check_the_bus()
        assert self.get("ERROR") == [Fault.NONE] and not self.bus.wait(1)

    def check_a_run(self, compute: Compute = CONV) -> None:
        """Checks that the core runs a valid program correctly, whatever came before."""
        data = self.bus.random.bytes(LOAD.run * WORD_BYTES)
        self.bus.write_memory(self.window.start, data)
        self.start([compute, LOAD, STORE])
        assert self.finish() == (Fault.NONE, 0)
        assert self.bus.read_memory(self.window.start + STORE.memory * WORD_BYTES, len(data)) == data
        weight_bytes = compute.tiles * compute.planes * CONFIG.block_bytes
        assert self.get("LOADS", "COMPUTES", "STORES", "WEIGHT_BYTES") == [1, 1, 1, weight_bytes]

    def _check_the_bus(self) -> None:
        assert self.bus.is_quiet(), "the core stopped before its bursts had ended"
        for channel in "ar", "aw":
            for burst in self.bus.take_bursts(channel):
                inside = self.window.start <= burst.start and burst.stop <= self.window.stop
                assert inside, f"a burst on {channel} covers {burst}, and the window is {self.window}"


@bus_test(cycles=10_000)
def registers_and_the_interrupt(bus: BusTransport) -> None:
    """A running program cannot be moved, and the interrupt stays until it is acknowledged."""
    host = _Host(bus)
    assert host.get(*map(str.upper, CONFIG.hardware)) == list(CONFIG.hardware.values())
    bus.write_registers(WIDTHS_OFFSET, [0x8888_8888] * 64)  # Enough for some responses to be held back.
    assert bus.read_registers(WIDTHS_OFFSET, 1) == [0]
    host.start([replace(LOAD, run=400)])
    placement = "BASE", "BASE_HIGH", "SIZE", "PROGRAM", "PROGRAM_BYTES"
    before = host.get(*placement)
    host.set(**dict.fromkeys(placement, 0x3000), CONTROL=Control.ACKNOWLEDGE)
    assert host.finish() == (Fault.NONE, 0)
    assert host.get(*placement) == before
    for change, raised in ({"INTERRUPT_ENABLE": 0}, False), ({"INTERRUPT_ENABLE": 1}, True):
        host.set(**change)
        assert host.get("STATUS") == [Status.DONE] and bus.wait(5) == raised
    host.set(CONTROL=Control.ACKNOWLEDGE)
    assert host.get("STATUS") == [0] and not bus.wait(5)


@bus_test(cycles=30_000)
def transfers_beside_outputs(bus: BusTransport) -> None:
    """Outputs occupy one scratchpad bank after another, and a transfer meanwhile loses no word."""
    host = _Host(bus)
    for _ in range(3):
        host.check_a_run(replace(CONV, planes=1, tiles=16, width=16))


@bus_test(cycles=30_000)
def rows_beside_other_queues(bus: BusTransport) -> None:
    """The row unit shares the scratchpad's port, waits and is waited for. Without it, ROW is illegal."""
    host = _Host(bus)
    steps = {f"{side}_inner_step": 6 for side in ("source", "other", "target")}
    sizes = {"channels": 45, "other_channels": 45, "count": 45, "inner": 24, **steps}
    gains = {"gains": Gains.UNIFORM, "gain": 1 << 14, "gain_shift": 1, "shift": -2, "epsilon": 1}
    norm = Row(operation=Operation.NORM, wait_loads=1, source=200, other=200, target=350, **sizes, **gains)
    load = replace(LOAD, chip=norm.source, run=6 * norm.inner)
    if not CONFIG.transformers:
        host.start([load, norm])
        assert host.finish() == (Fault.ILLEGAL_INSTRUCTION, PROGRAM + Transfer.WORDS)
        return
    data = bus.random.bytes(load.run * WORD_BYTES)
    model = RowModel(np.zeros((CONFIG.scratchpad_words, WORD_BYTES), np.int8))
    model.chip[load.chip :][: load.run] = np.frombuffer(data, np.int8).reshape(-1, WORD_BYTES)
    model.run(norm)
    bus.write_memory(host.window.start, data)
    # Alone, it runs for longer than the watchdog allows a stall to last.
    host.start([load, norm, replace(norm, outer=2)])
    assert host.finish() == (Fault.NONE, 0) and host.get("ROW_INSTRUCTIONS") == [2]
    host.start([load, replace(norm, source=0, other=0)])
    bus.wait(400)
    host.abandon()
    beside = replace(CONV, planes=1, tiles=16, width=16), replace(load, chip=100, run=100, inner=2)
    copy = replace(STORE, memory=200, chip=load.chip, run=load.run)
    store = replace(copy, memory=200 + load.run, chip=norm.target, wait_rows=1)
    host.start([load, norm, *beside, copy, store])
    assert host.finish() == (Fault.NONE, 0)
    stored = bus.read_memory(host.window.start + copy.memory * WORD_BYTES, 2 * len(data))
    assert stored == data + model.chip[norm.target :][: load.run].tobytes()
    for stuck in replace(LOAD, wait_rows=1), replace(CONV, wait_rows=1), replace(norm, wait_stores=1):
        host.start([LOAD, stuck])
        assert host.finish()[0] == Fault.STALLED
        assert host.get("LOADS", "COMPUTES", "ROW_INSTRUCTIONS") == [1, 0, 0]


@bus_test(cycles=30_000)
def illegal_instructions(bus: BusTransport) -> None:
    host = _Host(bus)
    bus.write_registers(WIDTHS_OFFSET, [0x8888_8808])
    unknown, too_wide, unset = Transfer(opcode=7), replace(CONV, planes=9), replace(CONV, planes=0, layer=1)
    for instruction, cut in (unknown, 0), (too_wide, 0), (unset, 0), (CONV, 1):
        host.start([LOAD, instruction], cut=cut)
        assert host.finish() == (Fault.ILLEGAL_INSTRUCTION, PROGRAM + LOAD.WORDS)
        host.check_a_run()


@bus_test(cycles=30_000)
def the_ends_of_the_window(bus: BusTransport) -> None:
    """The window's last word can be used, and the words of a refused store are written nowhere."""
    host, before_start = _Host(bus), (1 << MEMORY_BITS) - 1
    for transfer in LOAD, STORE:
        for word, run, fault in (WORDS - 3, 3, 0), (WORDS - 3, 4, WORDS - 3), (before_start, 1, before_start):
            host.start([LOAD, replace(transfer, memory=word, run=run)])
            assert host.finish() == (Fault.OUTSIDE_WINDOW if fault else Fault.NONE, fault)
    host.start([replace(CONV, weights=WORDS)])
    assert host.finish()[0] == Fault.OUTSIDE_WINDOW

    bus.write_memory(host.window.start, bus.random.bytes(LOAD.run * WORD_BYTES))
    before = bus.read_memory(host.window.start, PROGRAM * WORD_BYTES)
    # Two stores that change nothing hold the others up, so that the last is right behind the refused one.
    harmless = replace(STORE, memory=LOAD.memory, run=1, inner=2)
    bus.stalls["aw"] = 1
    host.start([LOAD, harmless, replace(STORE, memory=WORDS, run=2), replace(STORE, run=1)])
    assert not bus.wait(WATCHDOG - 100)
    bus.stalls["aw"] = 0
    assert host.finish() == (Fault.OUTSIDE_WINDOW, WORDS)
    assert bus.read_memory(host.window.start, len(before)) == before
    host.check_a_run()


@bus_test(cycles=20_000)
def bus_errors(bus: BusTransport) -> None:
    """The window reaches one page past the end of the memory, where accesses get an error response."""
    present = 4 * BASE_ALIGNMENT
    host, missing = _Host(bus, MEMORY_BYTES - present), present // WORD_BYTES
    host.window = range(host.window.start, MEMORY_BYTES + BASE_ALIGNMENT)
    host.set(SIZE=len(host.window))
    for instruction in (
        replace(LOAD, memory=missing - 2),
        replace(STORE, memory=missing - 2, run=3),
        replace(CONV, tables=missing),
    ):
        host.start([LOAD, instruction])
        assert host.finish() == (Fault.BUS_ERROR, missing)
        assert host.get("STORES") == [0]
        host.check_a_run()


@bus_test(cycles=20_000)
def stalled_programs(bus: BusTransport) -> None:
    """The completion counters show where a program stuck. Trace records that are never stored stall it."""
    host = _Host(bus)
    for stuck in (
        replace(LOAD, wait_transfers=1),
        replace(STORE, wait_computes=1),
        replace(CONV, wait_loads=2),
    ):
        host.start([LOAD, stuck])
        assert host.finish()[0] == Fault.STALLED
        assert host.get("LOADS", "COMPUTES", "STORES") == [1, 0, 0]
    host.start([replace(CONV, planes=1, trace=1)] * 2 * TRACE_DEPTH)
    assert host.finish()[0] == Fault.STALLED
    assert TRACE_DEPTH <= host.get("COMPUTES")[0] < 2 * TRACE_DEPTH
    host.check_a_run()


@bus_test(cycles=40_000)
def soft_resets(bus: BusTransport) -> None:
    """With each channel held back in turn, the core stays busy until its bursts have ended."""
    host = _Host(bus)
    for channel in CHANNELS:
        host.start([replace(transfer, run=300, inner=9, wait_transfers=0) for transfer in (LOAD, STORE)])
        assert not bus.wait(int(bus.random.integers(100, 200)))
        bus.stalls[channel] = 1
        assert not bus.wait(150)
        host.set(CONTROL=Control.RESET)
        assert not bus.wait(100)
        assert host.get("STATUS") == [Status.BUSY], f"with {channel} held back"
        bus.stalls[channel] = 0.3
        host.abandon()
        host.check_a_run()


@bus_test(cycles=100_000)
def random_programs(bus: BusTransport) -> None:
    """Instructions with random fields stay inside the window, and can be stopped."""
    host = _Host(bus)
    for _ in range(12):
        bus.write_registers(WIDTHS_OFFSET, [int(bus.random.integers(1 << 32))])
        host.start([_noise(bus.random) for _ in range(5)])
        if bus.wait(int(bus.random.integers(100, 2 * WATCHDOG))):
            host.finish()
        else:
            host.abandon()
        host.check_a_run()


def _noise(random: np.random.Generator) -> Instruction:
    """Returns a random instruction. Most fields stay near valid values, so that programs get some way."""
    kinds = (
        LOAD,
        STORE,
        CONV,
        replace(LOAD, opcode=Opcode.LOAD_LOOKUP),
        Transfer(opcode=Opcode.TRACE, run=TRACE_WORDS),
    )
    instruction = kinds[random.integers(len(kinds))]
    record: type = type(instruction)
    changes: dict[str, Any] = wait_fields(instruction, (0, 0, 0, 0))
    for name, field in bit_fields(record).items():
        if name != "opcode" and random.random() < (0.02 if name.startswith("wait") else 0.25):
            anything = int(random.integers(field.values.start, field.values.stop))
            near = (*random.integers(4, size=3), *(WORDS - random.integers(40, size=2)), anything)
            changes[name] = min(int(random.choice(near)), field.values[-1])
    return replace(instruction, **changes)
