"""Finds which part of a device is faulty. Each test relies only on the parts that earlier tests passed."""

import contextlib
import time
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from bitdial_driver import CoreDevice, Transport
from bitdial_driver.registers import CoreRegisters, RunError
from bitdial_driver.transport.serial_port import SerialPort
from bitdial_sim.stimulus import random_inputs
from bitdial_spec.config import WORD_BYTES
from bitdial_spec.errors import BitdialError
from bitdial_spec.isa import Opcode, Transfer, encode
from bitdial_spec.registers import REGISTERS

from .self_test import expected_outputs, probe_model

PAGE_WORDS = 512
"""The words in 4 KiB. No AXI burst may cross such a page, so the core must split a copy that does."""
CLOCK_SECONDS = 0.1


class _PartFailed(BitdialError):
    """A fault in the part under test. Any other error means that the link failed during the test."""


def diagnose(transport: Transport) -> dict[str, tuple[bool, str]]:
    """Returns, for each part, whether it works and what was seen.

    It stops at the first fault, and overwrites the device's memory.
    """
    tests: dict[str, Callable[[Transport], str]] = {
        "link": _registers,
        "memory": _memory,
        "bus": _bus,
        "scratchpad": _scratchpad,
        "array": _array,
    }
    serial = transport if isinstance(transport, SerialPort) else None
    before = serial.retries if serial else 0
    findings: dict[str, tuple[bool, str]] = {}
    for name, test in tests.items():
        try:
            findings[name] = True, test(transport)
        except BitdialError as error:
            findings[name if isinstance(error, _PartFailed) else "link"] = False, str(error)
            break
    # Retries hide a noisy line from the other tests, so it is judged by all of their traffic.
    if serial and serial.retries > before and findings["link"][0]:
        lost = f"{serial.retries - before:,} of {serial.requests:,} requests had to be sent again"
        findings["link"] = False, f"{lost}; check the cable, or build for a lower baud rate"
    return findings


def _registers(transport: Transport) -> str:
    """Writes a register and reads it back. On a serial link, also measures the round trip and the clock."""
    offset = REGISTERS["PROGRAM_BYTES"].offset
    for value in 0x04030201, 0x55555555, 0xAAAAAAAA:
        transport.write_registers(offset, [value])
        if (found := transport.read_registers(offset, 1)[0]) != value:
            swapped = found.to_bytes(4, "big") == value.to_bytes(4, "little")
            raise _PartFailed(
                f"a register reads {found:#x} after {value:#x}" + "; the byte order is swapped" * swapped
            )
    if not isinstance(transport, SerialPort):
        return "registers read as written"
    start, first = time.perf_counter(), transport.status()
    trips, last = 0, first
    while (seconds := time.perf_counter() - start) < CLOCK_SECONDS or not trips:
        trips, last = trips + 1, transport.status()
    # The counter was read over `trips` round trips, and the time was taken over one more.
    hz = (last.cycles - first.cycles) % (1 << 32) * (trips + 1) / trips / seconds
    return (
        f"a round trip takes {1000 * seconds / (trips + 1):.1f} ms; "
        f"the clock runs at about {hz / 1e6:.3g} MHz, and was built for {transport.clock_hz / 1e6:.4g}"
    )


def _memory(transport: Transport) -> str:
    """Tests the memory from the host's side: data lines, address lines, and writes of part of a word."""
    # For any two bits, these words hold both 01 and 10, which finds stuck and shorted data lines.
    # All go to one address, so that a faulty address line cannot affect the result.
    halves = [sum(1 << bit for bit in range(64) if (bit >> level) & 1) for level in range(6)]
    wrong = 0
    for word in *halves, *(half ^ ((1 << 64) - 1) for half in halves):
        _write(transport, 0, word.to_bytes(WORD_BYTES, "little"))
        wrong |= word ^ int.from_bytes(_read(transport, 0, WORD_BYTES), "little")
    if wrong:
        raise _PartFailed(
            f"data bits {_listed(bit for bit in range(64) if (wrong >> bit) & 1)} of a word are wrong"
        )

    # A stuck or shorted address line makes one of these writes land on another.
    lines = range(3, (transport.memory.size - WORD_BYTES).bit_length())
    marks = {line: _pattern(WORD_BYTES, seed=line) for line in lines}
    for line, mark in marks.items():
        _write(transport, 1 << line, mark)
    _write(transport, 0, bytes(WORD_BYTES))
    if aliased := [line for line, mark in marks.items() if _read(transport, 1 << line, WORD_BYTES) != mark]:
        raise _PartFailed(f"address bits {_listed(aliased)} do not select words of their own")

    expected = bytearray(_pattern(1024))
    for offset in 0, transport.memory.size - len(expected):
        _write(transport, offset, bytes(expected))
        if _read(transport, offset, len(expected)) != expected:
            raise _PartFailed(f"random data at {offset:#x} does not read as written")
    _write(transport, 0, bytes(expected[:32]))
    for start, size in (1, 1), (6, 4), (13, 14):
        expected[start : start + size] = _pattern(size, seed=start)
        _write(transport, start, bytes(expected[start : start + size]))
        if _read(transport, 0, 32) != expected[:32]:
            raise _PartFailed(
                f"alignment: a write of {size} bytes at offset {start} changes other bytes or misses its own"
            )
    return f"{transport.memory.size / 2**20:,.4g} MiB; data bits, address bits and unaligned writes are right"


def _bus(transport: Transport) -> str:
    """Tests the memory from the core's side, by having it copy a block that crosses page boundaries."""
    core = CoreRegisters(transport)
    words, source, target = 37, PAGE_WORDS - 11, 2 * PAGE_WORDS - 20
    program = _copy(source, 0, target, words, earlier=0)
    try:
        copied = _run(core, transport, program, source, target, words)
    except RunError as error:
        # If the program works with its bytes swapped, then the bus swaps them.
        for swap in range(1, WORD_BYTES):
            order = [byte ^ swap for byte in range(WORD_BYTES)]
            with contextlib.suppress(RunError):
                if _run(core, transport, program, source, target, words, order):
                    raise _PartFailed(
                        f"byte order: the core sees a word's bytes as {_listed(order)}"
                    ) from error
        raise _PartFailed(f"the core does not see the program that the host wrote: {error}") from error
    if not copied:
        raise _PartFailed("alignment: a copy by the core, from an odd word across a page, is wrong")
    return "the core copies across pages, in the host's byte order"


def _scratchpad(transport: Transport) -> str:
    """The core copies one block through each part of the scratchpad in turn, so little crosses the link."""
    core = CoreRegisters(transport)
    words = PAGE_WORDS // 2
    hops = range(core.config.scratchpad_words // words)
    places = [*(hop % 2 * words for hop in hops), 2 * PAGE_WORDS]
    program = [
        step for hop in hops for step in _copy(places[hop], hop * words, places[hop + 1], words, earlier=hop)
    ]
    try:
        if not _run(core, transport, program, places[0], places[-1], words):
            raise _PartFailed("data that has passed through all of it comes back changed")
    except RunError as error:
        raise _PartFailed(str(error)) from error
    return f"{core.config.scratchpad_kib} KiB hold their data"


def _array(transport: Transport) -> str:
    """Runs a small model, and names the columns of the array whose results are wrong."""
    device = CoreDevice(transport)
    config = device.config
    model, parts = probe_model(config)
    net, codes = device.load(model), random_inputs(model, 0)
    for width in 8, 3:
        bits = dict.fromkeys(model.widths(8), width)
        expected = expected_outputs(model, codes, width)
        try:
            found = net.run_codes(codes, bits)
        except BitdialError as error:
            if isinstance(error.__cause__, RunError):
                raise _PartFailed(str(error)) from error
            raise
        for tensor, part in parts.items():
            if len(channels := np.nonzero(found[tensor] != expected[tensor])[-1]):
                columns = _listed(np.unique(channels % config.columns))
                raise _PartFailed(f"{part} at {width} bits differ from golden in columns {columns}")
    return f"{config.rows} rows by {config.columns} columns equal golden at 8 and 3 bits"


def _copy(source: int, chip: int, target: int, words: int, *, earlier: int) -> list[Transfer]:
    """Returns instructions that copy through the scratchpad address `chip`, after `earlier` such copies."""
    return [
        Transfer(opcode=Opcode.LOAD, memory=source, chip=chip, run=words, wait_transfers=earlier),
        Transfer(opcode=Opcode.STORE, memory=target, chip=chip, run=words, wait_transfers=earlier + 1),
    ]


def _run(
    core: CoreRegisters,
    transport: Transport,
    program: Sequence[Transfer],
    source: int,
    target: int,
    words: int,
    order: Sequence[int] = range(WORD_BYTES),
) -> bool:
    """Runs a copying program, with the bytes of each of its words rearranged into `order`.

    Returns whether the words arrived at `target`, and the word on each side of them is unchanged.
    """
    code = np.frombuffer(b"".join(map(encode, program)), np.uint8).reshape(-1, WORD_BYTES)[:, order].tobytes()
    start = 4 * PAGE_WORDS * WORD_BYTES
    data, guard = _pattern(words * WORD_BYTES), _pattern(WORD_BYTES, seed=1)
    _write(transport, start, code)
    _write(transport, source * WORD_BYTES, data)
    _write(transport, (target - 1) * WORD_BYTES, guard * (words + 2))
    core.select(
        address=transport.memory.base, size=start + len(code), program_offset=start, program_bytes=len(code)
    )
    core.run(lambda computes: None)
    return _read(transport, (target - 1) * WORD_BYTES, (words + 2) * WORD_BYTES) == guard + data + guard


def _write(transport: Transport, offset: int, data: bytes) -> None:
    transport.write_memory(offset, data)
    transport.flush(offset, len(data))


def _read(transport: Transport, offset: int, size: int) -> bytes:
    transport.invalidate(offset, size)
    return transport.read_memory(offset, size)


def _pattern(size: int, seed: int = 0) -> bytes:
    return np.random.default_rng(seed).bytes(size)


def _listed(numbers: Iterable[int]) -> str:
    return ", ".join(map(str, numbers))
