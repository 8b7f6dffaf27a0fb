# amaranth: UnusedElaboratable=no
"""A component refuses arguments from which it would build wrong hardware, and names the value."""

# amaranth: UnusedElaboratable=no

import pytest
from amaranth import Module, Signal

from bitdial_hw.core.control.instruction_queue import InstructionQueue
from bitdial_hw.core.dma.prefetch import Prefetcher
from bitdial_hw.core.engine.cell import TreeCell
from bitdial_hw.core.layouts import COMPUTE
from bitdial_hw.lib.adders import add
from bitdial_hw.lib.clock_gate import clocked_after
from bitdial_hw.lib.fsm import OneHot
from bitdial_hw.lib.pipeline import adder_tree, delay, select
from bitdial_hw.lib.streams import Queue
from bitdial_hw.system.arbiter import Arbiter
from bitdial_hw.system.framing import Deframer
from bitdial_hw.system.sdram import Sdram, SdramController
from bitdial_hw.system.uart import UartReceiver, UartTransmitter
from bitdial_spec.config import Config
from bitdial_spec.errors import BitdialError

REFUSALS = {
    "depth must be a power of two, 2 or more, not 12": lambda: Queue(8, 12),
    "depth must be a power of two, 2 or more, not 1": lambda: Queue(8, 1),
    "pairs must be a power of two, 8 or more, not 4": lambda: TreeCell(pairs=4, columns=4, per_write=1),
    "6 columns cannot be written 4 at a time": lambda: TreeCell(pairs=8, columns=6, per_write=4),
    "a word or a beat of the bus, not 128 bits": lambda: Prefetcher(Config(), width=128, depth=64),
    "32 or more, not 16": lambda: Prefetcher(Config(), width=64, depth=16),
    "they end at bit 110 of 3 words": lambda: InstructionQueue(COMPUTE, 3),
    "states with different names": lambda: OneHot(Module(), "IDLE", "IDLE"),
    "this one is -1 cycles": lambda: delay(Module(), Signal(), -1),
    "terms must be a power of two": lambda: adder_tree(Module(), [Signal()] * 3, name="sum"),
    "choices must be a power of two": lambda: select(Signal(2), []),
    "1 addition or more, not 0": lambda: add(Module(), [], ecp5=True, share=0),
    "1 cycle or more, not 0": lambda: clocked_after(Module(), Module(), Signal(), 0),
    "axi_bits = 64, not 32": lambda: Arbiter(Config(axi_bits=32)),
    "8 or more, not 100": lambda: Deframer(100),
    "4 cycles or more, not 3.9": lambda: UartReceiver(3.9),
    "4 cycles or more, not nan": lambda: UartTransmitter(float("nan")),
    "hertz, not 0": lambda: SdramController(Sdram(), hz=0),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_it_is_refused(message):
    with pytest.raises(BitdialError, match=message):
        REFUSALS[message]()
