"""The AXI4-Lite register map. Every register has 32 bits."""

from dataclasses import dataclass
from enum import IntEnum, IntFlag

from .config import CHOICES
from .isa import LAYER_BITS

MAGIC = 0x42444C31
ADDRESS_BITS = 12
BASE_ALIGNMENT = 4096
DEFAULT_WATCHDOG = 1 << 22

WIDTHS_OFFSET = 0x800
WIDTHS_MEANING = "Each layer's bit width, from 1 to 8, in four bits; layer 0 is lowest"
WIDTHS_PER_REGISTER = 8
MAX_LAYERS = 1 << LAYER_BITS


class Control(IntFlag):
    START = 1
    """Clears DONE, ERROR and the counters, and runs the program. Ignored while BUSY."""
    RESET = 2
    """Abandons the run and clears DONE and ERROR. BUSY stays set until outstanding bursts have ended."""
    ACKNOWLEDGE = 4
    """Clears DONE, and with it the interrupt."""


class Status(IntFlag):
    BUSY = 1
    DONE = 2
    """The run has ended, with or without an error, and no burst is outstanding."""


class Fault(IntEnum):
    """The values of the ERROR register."""

    NONE = 0
    ILLEGAL_INSTRUCTION = 1
    OUTSIDE_WINDOW = 2
    BUS_ERROR = 3
    STALLED = 4


@dataclass(frozen=True)
class Register:
    name: str
    offset: int
    access: str
    meaning: str


_MAP = [
    ("MAGIC", "r", f"Always {MAGIC:#x}"),
    ("VERSION", "r", "Format version of instructions, packing and registers"),
    ("CONTROL", "w", "Bit 0 starts, bit 1 resets, bit 2 acknowledges DONE"),
    ("STATUS", "r", "Bit 0 is BUSY, bit 1 is DONE"),
    ("ERROR", "r", "Why the run stopped: " + ", ".join(f"{f.value} {f.name}" for f in Fault)),
    ("ERROR_OFFSET", "r", "Byte offset from BASE of the illegal instruction or the failed burst"),
    ("INTERRUPT_ENABLE", "rw", "Bit 0: `irq` follows DONE"),
    ("BASE", "rw", f"Bus address of the core's memory window, a multiple of {BASE_ALIGNMENT}"),
    ("BASE_HIGH", "rw", "Address bits above 31. The window cannot cross a 4 GiB boundary"),
    ("SIZE", "rw", "Bytes in the window, a multiple of 16. Nothing outside it is accessed"),
    ("PROGRAM", "rw", "Byte offset of the program from BASE, a multiple of 8"),
    ("PROGRAM_BYTES", "rw", "Length of the program in bytes"),
    ("WATCHDOG", "rw", f"Cycles without progress before STALLED; {DEFAULT_WATCHDOG} after reset"),
    ("CYCLES", "r", "Cycles from start to done"),
    ("WEIGHT_BYTES", "r", "Weight bytes read, without the per-channel tables"),
    ("WEIGHT_STALLS", "r", "Cycles in which the array waited for weights, tables or instructions"),
    ("DATA_STALLS", "r", "Cycles in which the array waited for a load, a store or an earlier result"),
    ("READ_BYTES", "r", "All bytes read from memory"),
    ("WRITE_BYTES", "r", "All bytes written to memory"),
    ("LOADS", "r", "Instructions that the load queue has completed"),
    ("COMPUTES", "r", "Instructions that the compute queue has completed"),
    ("STORES", "r", "Instructions that the store queue has completed"),
    *((name.upper(), "r", f"The configuration's `{name}`") for name in CHOICES),
    ("ROW_INSTRUCTIONS", "r", "Instructions that the row queue has completed"),
]

REGISTERS: dict[str, Register] = {
    name: Register(name, 4 * index, access, meaning) for index, (name, access, meaning) in enumerate(_MAP)
}
