"""The unmodified driver, on a pseudo-terminal whose other end is a whole board."""

import contextlib
import dataclasses
import json
import random
import time

import numpy as np
import pytest
import serial

import bitdial
from bitdial.cli import main
from bitdial_driver.registers import CoreRegisters
from bitdial_driver.transport.serial_port import SerialPort
from bitdial_golden.reference import run_codes
from bitdial_hw.system.board import find_board
from bitdial_sim.stimulus import random_inputs, random_model, random_widths
from bitdial_sim.virtual_board import VirtualBoard
from bitdial_spec.fields import pack
from bitdial_spec.isa import Opcode, Transfer, encode
from bitdial_spec.link import FrameReader, Header, Space, frame
from bitdial_spec.registers import REGISTERS

BOARD = find_board("ulx3s-25f")
REPORTED = dataclasses.replace(BOARD.config, ecp5_adders=False)
"""The form of the adders changes no result, so no register tells it."""
TIMEOUT = 60
"""A busy machine can leave the simulation waiting for seconds."""


@pytest.fixture
def board():
    """Closing it fails the test if the design has broken a rule of the SDRAM's."""
    with VirtualBoard(BOARD) as board:
        yield board


@pytest.fixture
def port(board):
    port = SerialPort(board.port, timeout=TIMEOUT)
    yield port
    port.close()


def check(net, seed):
    codes, widths = random_inputs(net.model, seed), random_widths(net.model, seed)
    found, expected = net.run_codes(codes, widths), run_codes(net.model, codes, widths)
    for name, array in found.items():
        np.testing.assert_array_equal(array, expected[name])


def select(port, program):
    core, code = CoreRegisters(port), b"".join(map(encode, program))
    port.write_memory(0, code)
    core.select(address=0, size=port.memory.size, program_offset=0, program_bytes=len(code))
    return core


@pytest.mark.parametrize("noise", [0, 0.005])
def test_models_equal_golden_on_a_clean_and_on_a_noisy_line(board, noise):
    board.inject_faults(noise=noise)
    with bitdial.connect(board.port, timeout=TIMEOUT) as device:
        assert device.config == REPORTED
        for seed in 0, 2:
            check(device.load(random_model(device.config, seed)), seed)
        assert (device.transport.retries > 10) if noise else (device.transport.retries == 0)


@pytest.mark.parametrize("noise", [0, 0.0005])
def test_resnet8_equals_golden(data, board, noise):
    images = np.float32(np.load(data / "cifar10/test.npz")["images"][:17])
    x, model = images[:1], bitdial.quantize(data / "models/mlperf_tiny/resnet8_float.onnx", images[1:])
    board.inject_faults(noise=noise)
    with bitdial.connect(board.port, timeout=TIMEOUT) as device:
        net = device.load(model)
        for bits in 8, 4:
            np.testing.assert_array_equal(net.run(x, bits), model.golden(x, bits))
    assert (board.damaged_bytes > 20) == bool(noise)


def test_a_dead_link_is_an_error_and_the_same_or_a_new_connection_works_after_it(board):
    with bitdial.connect(board.port, timeout=TIMEOUT) as device:
        net = device.load(model := random_model(device.config, 0))
        board.inject_faults(noise=1)
        device.transport.timeout = 0.3
        with pytest.raises(bitdial.BitdialError, match="no answer from the board"):
            check(net, 0)
        board.inject_faults()
        device.transport.timeout = TIMEOUT
        check(net, 0)
    with pytest.raises(bitdial.BitdialError, match="the core has rows = 32"):
        bitdial.connect(board.port, "reference", timeout=TIMEOUT)
    with bitdial.connect(board.port, "ulx3s-25f", timeout=TIMEOUT) as device:
        check(net := device.load(model), 1)
        board.close()
        with pytest.raises(bitdial.BitdialError, match="has failed"):
            check(net, 1)


def test_a_start_whose_acknowledgement_is_lost_starts_once(port, monkeypatch):
    """The program moves some words up by one, so a second run would show."""
    load = Transfer(opcode=Opcode.LOAD, memory=100, run=4)
    core = select(port, [load, Transfer(opcode=Opcode.STORE, memory=101, run=4, wait_transfers=1)])
    port.write_memory(800, words := bytes(range(40)))
    feed, losses = FrameReader.feed, [3]

    def lose_acknowledgements(reader, data):
        messages = feed(reader, data)
        kept = [message for message in messages if len(message) > 8 or not losses[0]]
        losses[0] -= len(messages) - len(kept)
        return kept

    monkeypatch.setattr(FrameReader, "feed", lose_acknowledgements)
    core.run(lambda computes: None)
    assert port.retries == 3
    assert port.read_memory(800, 40) == words[:8] + words[:32]


def test_each_new_host_gets_its_first_register_write_through(board):
    offset = REGISTERS["PROGRAM"].offset
    for value in 8, 16, 24:
        port = SerialPort(board.port, timeout=TIMEOUT)
        port.write_registers(offset, [value])
        assert port.read_registers(offset, 1) == [value]
        port.close()


def test_memory_takes_any_alignment_up_to_its_last_byte(board, port):
    generator, base = random.Random(0), port.memory.size - 3000
    board.preload(base, expected := bytearray(generator.randbytes(3000)))
    for start, size in (0, 0), (3, 1), (7, 2), (16, 5), (29, 11), (951, 1035), (2999, 1):
        expected[start : start + size] = generator.randbytes(size)
        port.write_memory(base + start, expected[start : start + size])
        assert port.read_memory(base + start, size) == expected[start : start + size]
    assert port.read_memory(base, 3000) == expected
    with pytest.raises(bitdial.BitdialError, match="outside"):
        port.write_memory(base, bytes(3001))


def test_malformed_requests_are_not_acknowledged_and_the_board_goes_on(board):
    def header(**fields):
        return pack(Header(**fields)).to_bytes(8, "little")

    generator = random.Random(0)
    short = header(tag=1, space=Space.MEMORY, write=1, span=1)
    refused = [header(tag=2, space=9), header(tag=3, space=Space.STATUS, write=1)]
    last = header(tag=4, space=Space.STATUS)
    line = frame(short + bytes(9)) + frame(refused[0]) + frame(refused[1] + bytes(8))
    for _ in range(40):
        message = header(
            space=generator.randrange(4), write=generator.randrange(2), span=generator.randrange(3)
        )
        line += frame((message + generator.randbytes(30))[: generator.randrange(39)]) + generator.randbytes(5)
    reader, replies, deadline = FrameReader(), [], time.monotonic() + TIMEOUT
    with serial.Serial(board.port, timeout=0.05) as raw:
        raw.write(line + b"\x55" * 2500 + frame(last))
        while not (replies and replies[-1].startswith(last)) and time.monotonic() < deadline:
            replies += reader.feed(raw.read(4096))
    assert [(reply[:8], len(reply)) for reply in replies[:3]] == [(each, 9) for each in (short, *refused)]
    assert (replies[-1][:8], len(replies[-1])) == (last, 16)


def test_long_bursts_fill_the_memorys_pins_while_the_host_reads_too(board, port):
    words = BOARD.config.scratchpad_words
    board.preload(1 << 16, data := random.Random(0).randbytes(8 * words))
    load = Transfer(opcode=Opcode.LOAD, memory=1 << 13, run=words)
    core = select(port, [load, Transfer(opcode=Opcode.STORE, memory=1 << 20, run=words, wait_transfers=1)])
    assert 1.9 < 2 * len(data) / core.run(lambda computes: None)["CYCLES"] < 2
    port.write_registers(REGISTERS["CONTROL"].offset, [1])
    assert port.read_memory((1 << 23) + len(data) - 2048, 2048) == data[-2048:]
    assert port.wait(100_000)
    assert port.read_memory(1 << 23, 256) == data[:256]


@pytest.mark.parametrize(
    ("stricter", "rule"),
    [
        ({"power_up": 300_000}, "power-up wait"),
        ({"first_refreshes": 9}, "too few refreshes"),
        ({"t_rfc": 80}, "tRFC"),
        ({"t_rp": 30}, "tRP"),
        ({"t_rcd": 30}, "tRCD"),
        ({"t_ras": 200}, "tRAS: PRECHARGE"),
        ({"t_ras_max": 30}, "open for too long"),
        ({"t_rc": 200}, "tRC:"),
        ({"t_rrd": 200}, "tRRD"),
        ({"t_wr": 30}, "tWR"),
        ({"t_ref": 32e6}, "tREF"),
    ],
)
def test_the_sdram_notices_each_rule_that_a_slower_chip_would_have(stricter, rule):
    """The line's timing varies from run to run, so each rule must break wherever the refreshes fall."""
    scattered = {"memory": 1 << 10, "run": 1, "inner": 32}
    program = [
        Transfer(opcode=Opcode.STORE, memory_inner_step=512, **scattered),
        Transfer(opcode=Opcode.LOAD, memory_inner_step=128, wait_transfers=1, **scattered),
    ]
    chip = dataclasses.replace(BOARD.sdram, **stricter)
    with pytest.raises(bitdial.BitdialError, match=rule), VirtualBoard(BOARD, chip=chip) as board:
        with contextlib.closing(SerialPort(board.port, timeout=TIMEOUT)) as port:
            select(port, program).run(lambda computes: None)


@pytest.mark.parametrize(
    ("faults", "part", "detail"),
    [
        ({}, None, "32 rows by 8 columns equal golden"),
        ({"noise": 0.002}, "link", "had to be sent again"),
        ({"stuck_data": 1 << 5}, "memory", "data bits 5, 21, 37, 53 "),
        ({"stuck_address": 1 << 7}, "memory", "address bits 8, 19 "),
    ],
)
def test_doctor_finds_the_faulty_part(board, capsys, faults, part, detail):
    board.inject_faults(**faults)
    with pytest.raises(SystemExit) as stopped:
        main(["doctor", "--device", board.port, "--json"])
    checks = json.loads(output := capsys.readouterr().out)["checks"]
    assert [check["name"] for check in checks if not check["ok"]] == [part] * bool(part)
    assert detail in output and stopped.value.code == bool(part)


def test_the_virtual_command_prints_a_port_that_works(capsys, monkeypatch):
    def use_it_and_interrupt(board):
        with bitdial.connect(capsys.readouterr().out.strip(), timeout=TIMEOUT) as device:
            assert device.config == REPORTED
        raise KeyboardInterrupt

    monkeypatch.setattr(VirtualBoard, "wait", use_it_and_interrupt)
    with pytest.raises(SystemExit, match="130"):
        main(["virtual", "--board", "ulx3s-25f"])
