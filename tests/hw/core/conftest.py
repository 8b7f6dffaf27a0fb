"""Hand-assembled programs on the `tiny` core, through its registers alone."""

import random

import pytest

from bitdial_sim import Simulator
from bitdial_spec.config import PRESETS, WORD_BYTES
from bitdial_spec.isa import Opcode, Transfer, encode
from bitdial_spec.registers import REGISTERS, Control, Fault, Status


class Host:
    """The core's window lies inside a larger memory, so that a stray access would succeed and be seen."""

    MARGIN = 0x1000
    SIZE = 0x10000
    PROGRAM = 0xE000
    LIMIT = 100_000
    """Cycles for any one wait."""

    def __init__(self, config=PRESETS["tiny"], **options):
        self.config = config
        self.simulator = Simulator(self.config, **options)
        self.random = random.Random(options.get("seed", 0))
        self.simulator.write_memory(0, self.random.randbytes(self.SIZE + 2 * self.MARGIN))
        self["BASE"], self["SIZE"] = self.simulator.memory.base + self.MARGIN, self.SIZE

    def __getitem__(self, register):
        return self.simulator.read_registers(REGISTERS[register].offset, 1)[0]

    def __setitem__(self, register, value):
        self.simulator.write_registers(REGISTERS[register].offset, [int(value)])

    def read(self, offset, size):
        return self.simulator.read_memory(self.MARGIN + offset, size)

    def write(self, offset, data):
        self.simulator.write_memory(self.MARGIN + offset, data)

    def fail(self, offset):
        """Bursts that touch this byte get a bus error."""
        self.simulator.inject_faults(failing=range(self.MARGIN + offset, self.MARGIN + offset + 1))

    def start(self, *instructions, at=PROGRAM, cut=0):
        """`cut` leaves that many words out of the program's length."""
        code = b"".join(map(encode, instructions))
        self.write(at, code)
        self["PROGRAM"], self["PROGRAM_BYTES"] = at, len(code) - cut * WORD_BYTES
        self["CONTROL"] = Control.START

    def finish(self):
        """The fault and its offset."""
        assert self.simulator.wait(self.LIMIT)
        assert self["STATUS"] == Status.DONE
        return Fault(self["ERROR"]), self["ERROR_OFFSET"]

    def run(self, *instructions, **options):
        self.start(*instructions, **options)
        return self.finish()

    def check_a_copy(self):
        """A run that uses both directions of the bus gives the right result and counts."""
        data = self.random.randbytes(800)
        self.write(0, data)
        load = Transfer(opcode=Opcode.LOAD, run=100)
        store = Transfer(opcode=Opcode.STORE, wait_transfers=1, memory=200, run=100)
        assert self.run(load, store) == (Fault.NONE, 0)
        assert self.read(1600, 800) == data
        counts = [self[name] for name in ("LOADS", "COMPUTES", "STORES", "READ_BYTES", "WRITE_BYTES")]
        assert counts == [1, 0, 1, 800 + 2 * Transfer.WORDS * WORD_BYTES, 800]


@pytest.fixture
def host(request):
    """Parametrize it indirectly to give the simulator options."""
    made = Host(**getattr(request, "param", {}))
    with made.simulator:
        yield made
