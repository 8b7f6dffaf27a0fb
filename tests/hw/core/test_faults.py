"""Each way for a program to fail stops the core with a code and a position, and the next run is right."""

from dataclasses import replace

import pytest

from bitdial_spec.config import WORD_BYTES
from bitdial_spec.isa import MEMORY_BITS, Compute, Opcode, Transfer
from bitdial_spec.registers import WIDTHS_OFFSET, Control, Fault, Status

pytestmark = pytest.mark.parametrize(
    "host", [{}, {"stalls": 0.6, "seed": 1}], ids=["steady", "stalls"], indirect=True
)

LOAD = Transfer(opcode=Opcode.LOAD, run=40)
STORE = Transfer(opcode=Opcode.STORE, memory=0x400, run=40)
CONV = Compute(planes=2, tables=0x600, weights=0x700, plane_words=4)
"""One pass on `tiny`, whose block has four words."""
TRANSFER_BYTES = Transfer.WORDS * WORD_BYTES
END = 0x10000 // WORD_BYTES
LAST_WORD = (1 << MEMORY_BITS) - 1


def check_recovery(host):
    host.simulator.inject_faults()
    host.check_a_copy()
    assert host.run(LOAD, CONV, STORE) == (Fault.NONE, 0)
    assert (host["COMPUTES"], host["WEIGHT_BYTES"]) == (1, CONV.planes * host.config.block_bytes)


@pytest.mark.parametrize("opcode", sorted(set(range(8)) - set(Opcode)))
@pytest.mark.parametrize("before", [0, 1, 30])
def test_an_illegal_opcode(host, opcode, before):
    found = host.run(*[LOAD] * before, Transfer(opcode=opcode), STORE)
    assert found == (Fault.ILLEGAL_INSTRUCTION, host.PROGRAM + before * TRANSFER_BYTES)
    assert host["WRITE_BYTES"] == 0, "nothing after it has run"
    check_recovery(host)


@pytest.mark.parametrize(("planes", "register"), [(9, 8), (15, 8), (0, 0), (0, 9), (0, 15)])
def test_an_illegal_width_in_the_instruction_or_its_register(host, planes, register):
    host.simulator.write_registers(WIDTHS_OFFSET, [0x88888888, 0x88888088 | register << 8])
    found = host.run(LOAD, replace(CONV, planes=planes, layer=10))
    assert found == (Fault.ILLEGAL_INSTRUCTION, host.PROGRAM + TRANSFER_BYTES)
    assert host.run(replace(CONV, planes=0, layer=11)) == (Fault.NONE, 0)
    check_recovery(host)


@pytest.mark.parametrize("instruction", [STORE, CONV], ids=["transfer", "compute"])
def test_a_truncated_instruction(host, instruction):
    for cut in range(1, instruction.WORDS):
        found = host.run(LOAD, instruction, cut=cut)
        assert found == (Fault.ILLEGAL_INSTRUCTION, host.PROGRAM + TRANSFER_BYTES)
        assert (host["COMPUTES"], host["WRITE_BYTES"]) == (0, 0)
        check_recovery(host)


@pytest.mark.parametrize(
    ("instruction", "word"),
    [
        pytest.param(replace(LOAD, memory=END - 39), END, id="load ends one word past"),
        pytest.param(replace(LOAD, memory=LAST_WORD, run=1), LAST_WORD, id="load before the start"),
        pytest.param(replace(LOAD, opcode=Opcode.LOAD_LOOKUP, memory=END), END, id="lookup"),
        pytest.param(replace(STORE, memory=END - 39), END, id="store ends one word past"),
        pytest.param(replace(STORE, memory=LAST_WORD), LAST_WORD, id="store before the start"),
        pytest.param(replace(STORE, inner=2, memory_inner_step=END), END + 0x400, id="store's second run"),
        pytest.param(replace(CONV, tables=END - 7), END, id="table"),
        pytest.param(replace(CONV, weights=END - 4), END, id="second plane"),
    ],
)
def test_an_access_outside_the_window(host, instruction, word):
    outside = (-host.MARGIN, host.MARGIN), (host.SIZE, host.MARGIN)
    before = [host.read(*span) for span in outside]
    host.fail(host.SIZE)
    assert host.run(LOAD, instruction) == (Fault.OUTSIDE_WINDOW, word * WORD_BYTES)
    assert [host.read(*span) for span in outside] == before
    check_recovery(host)


def test_the_last_word_of_the_window_can_be_used(host):
    ends = replace(LOAD, memory=END - 40), replace(STORE, memory=END - 40), replace(CONV, weights=END - 8)
    assert host.run(*ends) == (Fault.NONE, 0)
    assert host.run(LOAD, at=host.SIZE - TRANSFER_BYTES) == (Fault.NONE, 0)


def test_a_window_that_ends_inside_a_burst(host):
    host["SIZE"] = size = host.SIZE - 16
    before = host.read(size, 16)
    assert host.run(replace(STORE, memory=END - 4, run=3)) == (Fault.OUTSIDE_WINDOW, size - 16)
    assert host.read(size, 16) == before
    check_recovery(host)


def test_words_of_a_refused_store_go_nowhere_else(host):
    before = host.read(0, host.PROGRAM)
    assert host.run(replace(STORE, memory=END, run=1), STORE)[0] == Fault.OUTSIDE_WINDOW
    assert host.read(0, host.PROGRAM) == before


@pytest.mark.parametrize("inside", [0, 1, 3])
def test_a_program_outside_the_window(host, inside):
    found = host.run(*[LOAD] * inside, STORE, at=host.SIZE - inside * TRANSFER_BYTES)
    assert found == (Fault.OUTSIDE_WINDOW, host.SIZE)
    assert host["WRITE_BYTES"] == 0
    check_recovery(host)


@pytest.mark.parametrize(
    "word",
    [0xE000 // WORD_BYTES, LOAD.memory + 32, CONV.tables, CONV.weights + 4, STORE.memory, STORE.memory + 32],
    ids=["program", "load", "table", "weights", "store's first burst", "store's last burst"],
)
def test_a_bus_error(host, word):
    host.fail(word * WORD_BYTES + 9)
    found = host.run(LOAD, replace(CONV, wait_loads=1), replace(STORE, wait_computes=1))
    assert found == (Fault.BUS_ERROR, word * WORD_BYTES)
    assert host["STORES"] == 0
    check_recovery(host)


def test_a_bus_error_in_the_very_last_burst_is_not_missed(host):
    for instruction in replace(LOAD, run=1), replace(STORE, run=1):
        host.fail(instruction.memory * WORD_BYTES)
        assert host.run(instruction) == (Fault.BUS_ERROR, instruction.memory * WORD_BYTES)


@pytest.mark.parametrize(
    "stuck",
    [replace(LOAD, wait_transfers=1), replace(STORE, wait_computes=1), replace(CONV, wait_loads=2)],
    ids=["load", "store", "compute"],
)
def test_a_wait_that_never_ends(host, stuck):
    host["WATCHDOG"] = 3000
    host.start(LOAD, stuck)
    assert not host.simulator.wait(3000)
    assert host.finish()[0] == Fault.STALLED
    assert host["CYCLES"] < 5000
    assert [host[name] for name in ("LOADS", "COMPUTES", "STORES")] == [1, 0, 0], "which is its position"
    check_recovery(host)


def test_a_silent_memory_is_reported_but_its_bursts_are_not_abandoned(host):
    host["WATCHDOG"] = 3000
    host.simulator.inject_faults(frozen=True)
    host.start(LOAD)
    assert not host.simulator.wait(5000)
    assert (host["STATUS"], host["ERROR"]) == (Status.BUSY, Fault.STALLED)
    host.simulator.inject_faults()
    assert host.finish()[0] == Fault.STALLED
    check_recovery(host)


def test_a_soft_reset_clears_the_error(host):
    assert host.run(Transfer(opcode=0))[0] == Fault.ILLEGAL_INSTRUCTION
    host["CONTROL"] = Control.RESET
    assert (host["STATUS"], host["ERROR"], host["ERROR_OFFSET"]) == (0, 0, 0)
