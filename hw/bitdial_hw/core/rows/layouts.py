"""The records that pass between the parts of the row unit."""

from amaranth import Const, Module, Signal, Value, signed
from amaranth.lib import data

from bitdial_hw.lib.pipeline import register, wire
from bitdial_spec.isa import Gains, Operation, Row, Scope, Turn
from bitdial_spec.layers.rows import COUNT_BITS
from bitdial_spec.packing import RowEntry

from ..layouts import WORD_BITS, record_layout

LANES = 4
OCTET = 8
"""The positions in a word of int8, or in two words of int16."""
QUEUE_DEPTH = 16
"""The depth of the queues of words that have been read, and of words that are to be written."""

FINE = signed(16)
DIFFERENCE = signed(FINE.width + 1)
SQUARE_BITS = 2 * FINE.width

ROW = record_layout(Row)
TURN = record_layout(Turn)
ENTRY = record_layout(RowEntry)

_OPERATIONS = {
    "standard": [Operation.NORM],
    "exp": [Operation.EXP],
    "scale": [Operation.SCALE],
    "product": [Operation.PRODUCT],
    "planes": [Operation.PLANES],
    "turns": [Operation.TURN, Operation.PLANES],
    "centres": [Operation.NORM, Operation.EXP],
    "squares": [Operation.NORM, Operation.RMS],
    "divides": [Operation.NORM, Operation.RMS, Operation.SCALE],
}
"""The flags that are set by an instruction's operation alone."""

JOB = data.StructLayout(
    {
        **ROW.members,
        **TURN.members,
        **dict.fromkeys(_OPERATIONS, 1),
        "gathers": 1,  # `other` is read for statistics
        "pools": 1,  # the scope is GATHER
        "by_row": 1,  # each row of `source` needs a new statistic
        "loads_table": 1,
        "uniform": 1,
    }
)
"""The running instruction's fields, and flags that follow from them."""

KINDS = ("table", "gather", "companion", "apply", "turn")
"""What a word is read for. A companion is PRODUCT's second factor, or the target's octet before `skip`."""

TAG = data.StructLayout(
    {
        **dict.fromkeys(KINDS, 1),
        "int16": 1,
        "upper": 1,  # the second word of an int16 octet
        "whole": 1,  # the word takes one beat, and not two
        "first": 1,  # of the row's first octet
        "ends": 1,  # the last word of a phase: a table, a statistic's rows, a mapped row or a unit
        "live": OCTET,
    }
)
"""What travels with each word that is read."""

BEAT = data.StructLayout({**dict.fromkeys(KINDS, 1), "upper": 1, "first": 1, "ends": 1, "live": LANES})
"""What travels with each four values. An idle cycle has no kind."""

SUMS = data.StructLayout(
    {"sum": FINE.width + COUNT_BITS, "squares": SQUARE_BITS + COUNT_BITS, "maximum": FINE.width}
)
"""What is gathered. Under NORM and EXP, each value is first made unsigned by adding 2^15."""

STATISTIC = data.StructLayout({"centre": FINE.width, "reciprocal": 16, "exponent": 6})
"""The mean or the maximum, plus 2^15; and b and e, as `bitdial_spec.layers.rows` names them."""

RESULT = data.StructLayout({"data": WORD_BITS, "last": 1})
"""A word to write, and whether it ends a row or a unit."""


def decode(m: Module, instruction: data.View) -> Signal:
    """Returns the job of a `Row` or a `Turn`. Its flags follow the instruction by a cycle."""
    job = Signal(JOB)
    turn = wire(m, instruction.as_value()[: TURN.size], TURN)
    for view in instruction, turn:
        m.d.comb += [job[name].eq(view[name]) for name in view.shape().members]
    flags: dict[str, Value] = {
        name: instruction.operation.matches(*each) for name, each in _OPERATIONS.items()
    }
    has_statistic = flags["divides"] | flags["exp"]
    flags |= {
        "gathers": has_statistic & (instruction.scope != Scope.APPLY),
        "pools": has_statistic & (instruction.scope == Scope.GATHER),
        "by_row": has_statistic & (instruction.scope == Scope.ROW),
        "loads_table": ~flags["turns"] & (instruction.gains == Gains.LOADED),
        "uniform": ~flags["turns"] & (instruction.gains == Gains.UNIFORM),
    }
    m.d.comb += [job[name].eq(register(m, flag, name=name)) for name, flag in flags.items()]
    return job


def positions_from(first: Value) -> Value:
    """Returns a bit for each position of an octet, which is set from the position `first` on."""
    return (Const(-1, OCTET) << first)[:OCTET]
