"""One output lane, which turns an accumulator into an int8 code."""

from enum import IntEnum, auto
from typing import ClassVar

from amaranth import Cat, Const, Module, Mux, signed
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from bitdial_hw.lib.pipeline import less, register
from bitdial_hw.lib.shifter import shift_and_saturate
from bitdial_spec.layers import FIXED_BITS, FRACTION_BITS, MULTIPLIER_BITS, RESIDUAL_MULTIPLIER_BITS

from .accumulators import ACCUMULATOR

FIXED = signed(FIXED_BITS + 1)


class Stage(IntEnum):
    """The cycles of a lane's pipeline, counted from the total's arrival."""

    BIAS = 0
    """The bias is added."""
    MULTIPLY = auto()
    """Each half of the sum is multiplied by the channel's multiplier."""
    JOIN = auto()
    """The two products are added."""
    SHIFT_16 = auto()
    """The product is shifted right by 0, 16, 32 or 48 bits."""
    SHIFT_4 = auto()
    """It is shifted by 0, 4, 8 or 12 more."""
    SHIFT_1 = auto()
    """It is shifted by 0 to 3 more."""
    ADD = auto()
    """It is saturated, and the scaled residual and the offset are added."""
    COMPARE = auto()
    """The integer part is compared with `low` and `high`."""
    CLAMP = auto()
    """The code is chosen."""


class Requantizer(wiring.Component):
    """Scales one accumulator a cycle, adds the residual, rounds once and clamps. It never stalls.

    Each port belongs to one stage of the pipeline, and AT says which. `fixed` is the value before rounding,
    which int32 outputs use. `fraction` is the low byte of an int16 output, whose high byte is `code`. A
    residual of more than 8 bits has the rest as fraction bits.
    """

    AT: ClassVar[dict[str, int]] = {
        "total": Stage.BIAS,
        "bias": Stage.BIAS,
        "multiplier": Stage.MULTIPLY,
        "shift": Stage.SHIFT_16,
        # The residual is multiplied, and then has the offset added, in the two cycles before ADD.
        "residual": Stage.ADD - 2,
        "residual_multiplier": Stage.ADD - 2,
        "offset": Stage.ADD - 1,
        "low": Stage.COMPARE,
        "high": Stage.COMPARE,
        "fixed": Stage.ADD + 1,
        "code": Stage.CLAMP + 1,
        "fraction": Stage.CLAMP + 1,
    }

    def __init__(self, *, residual_bits: int = 8) -> None:
        super().__init__(
            {
                "total": In(ACCUMULATOR),
                "bias": In(ACCUMULATOR),
                "multiplier": In(MULTIPLIER_BITS),
                "shift": In(6),
                "residual": In(signed(residual_bits)),
                "residual_multiplier": In(RESIDUAL_MULTIPLIER_BITS),
                "offset": In(signed(FIXED_BITS)),
                "low": In(signed(8)),
                "high": In(signed(8)),
                "fixed": Out(FIXED),
                "code": Out(signed(8)),
                "fraction": Out(8),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        biased = register(m, self.total + self.bias, ACCUMULATOR)
        # The sum is cut in two, so that each half fits one 18x18 multiplier with a register on either side.
        lower_product = register(m, biased[:16] * self.multiplier)
        upper_product = register(m, biased[16:].as_signed() * self.multiplier)
        product = register(m, Cat(lower_product[:16], (upper_product + lower_product[16:])[:32]))
        scaled = shift_and_saturate(
            m, Cat(Const(0, FRACTION_BITS), product).as_signed(), self.shift, FIXED_BITS
        )

        scaled_residual = register(m, self.residual * self.residual_multiplier)
        addend = register(m, scaled_residual.shift_right(len(self.residual) - 8) + self.offset, FIXED)
        fixed = register(m, scaled + addend, FIXED, name="fixed_sum")

        # The offset includes one half, so dropping the fraction rounds to the nearest code.
        rounded = fixed[FRACTION_BITS:].as_signed()
        too_high = register(m, less(self.high, rounded))
        too_low = register(m, less(rounded, self.low))
        high = register(m, self.high[:8], name="high_d1")
        low = register(m, self.low[:8], name="low_d1")
        unclamped = register(m, rounded[:8])
        clamped = register(m, Mux(too_high, high, Mux(too_low, low, unclamped)), signed(8))
        fraction = register(m, fixed[FRACTION_BITS - 8 : FRACTION_BITS], name="unclamped_fraction")
        fraction = register(m, Mux(too_high, 0xFF, Mux(too_low, 0, fraction)), name="clamped_fraction")
        m.d.comb += [self.fixed.eq(fixed), self.code.eq(clamped), self.fraction.eq(fraction)]
        return m
