"""One of the row unit's four lanes, which turns a fine value into a result."""

from enum import IntEnum, auto

from amaranth import Cat, Const, Module, Mux, Value, signed
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from bitdial_hw.lib.pipeline import delay, less, register, select, state
from bitdial_hw.lib.shifter import shift_and_saturate
from bitdial_spec.layers.rows import EXP_BITS, EXP_TABLE, GAIN_SHIFTS, OPERAND_BITS

from .layouts import DIFFERENCE, ENTRY, FINE, JOB, SQUARE_BITS

OPERAND = signed(OPERAND_BITS)
KEPT_BITS = OPERAND_BITS + 2
"""The rescaled value keeps one bit below its point, and enough above that no offset undoes an overflow."""


class Stage(IntEnum):
    """The cycles of a lane's pipeline, counted from the value's arrival."""

    CENTRE = 0
    """`centre` is subtracted."""
    CHOOSE = auto()
    """The `difference` is there, and so is `earlier`. What it is multiplied by is chosen."""
    MULTIPLY = auto()
    SHIFT = auto()
    """The `square` is there. The product is shifted by `shift`, in this cycle and the next two."""
    SHIFT_4 = auto()
    SHIFT_1 = auto()
    SATURATE = auto()
    GAIN = auto()
    """The scaled value is multiplied by the `entry`'s gain, and looked up as a power of two."""
    GAIN_SHIFT = auto()
    OFFSET = auto()
    COMPARE = auto()
    CLAMP = auto()
    RESULT = auto()


class Lane(wiring.Component):
    """Computes a `Rescale` or an `Exp` each cycle, and never stalls. It also squares for the statistics.

    The difference is multiplied by itself if `squares`, and otherwise by `factor`. Under PRODUCT it is
    multiplied by `earlier`, which is the difference of two beats before: that of its companion.
    """

    def __init__(self) -> None:
        super().__init__(
            {
                "job": In(JOB),
                "value": In(FINE),
                "centre": In(FINE),
                "valid": In(1),
                "squares": In(1),
                "factor": In(DIFFERENCE),
                "shift": In(5),
                "entry": In(ENTRY),
                "difference": Out(DIFFERENCE),
                "earlier": Out(DIFFERENCE),
                "square": Out(SQUARE_BITS),
                "result": Out(FINE),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        difference = register(m, self.value - self.centre, name="centred")
        previous = state(DIFFERENCE)
        earlier = state(DIFFERENCE, name="companion")
        with m.If(self.valid):
            m.d.sync += [previous.eq(difference), earlier.eq(previous)]
        left = register(m, difference, name="left_operand")
        right = register(m, Mux(self.squares, difference, Mux(self.job.product, earlier, self.factor)))
        product = register(m, left * right)
        scaled = register(m, shift_and_saturate(m, product, self.shift, OPERAND_BITS), OPERAND)
        rescaled, power = self._rescale(m, scaled), self._power(m, scaled)
        chosen = register(m, Mux(self.job.exp, Cat(Const(0, 8), power), rescaled), FINE)
        m.d.comb += [
            self.difference.eq(difference),
            self.earlier.eq(earlier),
            self.square.eq(product),
            self.result.eq(chosen),
        ]
        return m

    def _rescale(self, m: Module, scaled: Value) -> Value:
        """Returns the clamped result, in the stage CLAMP."""
        job = self.job
        gained = register(m, scaled * self.entry.gain)
        choices = [gained >> (shift - 1) for shift in GAIN_SHIFTS]
        halves = register(m, select(job.gain_shift, choices), signed(KEPT_BITS))
        tops = [each[KEPT_BITS - 1 :] for each in choices]
        overflows = register(m, Cat(top.any() & ~top.all() for top in tops))
        overflow = register(m, select(job.gain_shift, list(overflows)))
        negative = delay(m, gained[-1], Stage.COMPARE - Stage.GAIN_SHIFT, name="negative")
        # The low bit beside the offset is one half, so dropping that bit of the sum rounds.
        offset = delay(m, self.entry.offset, Stage.OFFSET - Stage.GAIN, name="offset")
        total = register(m, halves + Cat(1, offset).as_signed())
        code = total[1 + 8 :].as_signed()
        above = register(m, less(job.high, code))
        below = register(m, less(code, job.low))
        overflow, negative = delay(m, overflow, 1), delay(m, negative, 1)
        unclamped = register(m, total[1:], FINE.width)
        too_high, too_low = Mux(overflow, ~negative, above), Mux(overflow, negative, below)
        return Mux(too_high, Cat(Const(255, 8), job.high), Mux(too_low, Cat(Const(0, 8), job.low), unclamped))

    def _power(self, m: Module, scaled: Value) -> Value:
        """Returns `Exp`'s code for t = `scaled`, in the stage CLAMP."""
        fraction = register(m, scaled[:EXP_BITS])
        # Each bit of the table is a constant, from which the fraction picks.
        columns = (
            Const(sum((entry >> bit & 1) << step for step, entry in enumerate(EXP_TABLE)), len(EXP_TABLE))
            for bit in range(8)
        )
        mantissa = register(m, Cat(column.bit_select(fraction, 1) for column in columns))
        octave = delay(m, scaled[EXP_BITS : EXP_BITS + 3], 2, name="octave")
        vanishes = delay(m, scaled[EXP_BITS + 3 :].any(), 2, name="vanishes")
        doubled = register(m, Mux(vanishes, 0, mantissa >> octave))
        power = register(m, (doubled + 1)[1:8])
        return power
