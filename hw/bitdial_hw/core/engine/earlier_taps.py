"""The second and third multiplier of each column, which make it a filter of three taps."""

from amaranth import Module, signed
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from bitdial_hw.lib.pipeline import register, state
from bitdial_spec.config import Config

from .column_weights import FACTOR_BITS

OPERAND = signed(9)
"""An activation less its zero point."""
PRODUCT = signed(OPERAND.width + FACTOR_BITS - 1)
"""One bit less is enough, because an operand is never -256."""


class EarlierTaps(wiring.Component):
    """Weights the two samples before each sample, and adds them.

    A sample's `operands` come with `sample` high, at any intervals. A cycle later, `sums` show `factors[0]`
    times the sample before it, plus `factors[1]` times the one before that. They use the factors as they were
    for the sample before. If `used` was low, they show 0.
    """

    def __init__(self, config: Config) -> None:
        super().__init__(
            {
                "sample": In(1),
                "used": In(1),
                "operands": In(OPERAND).array(config.columns),
                "factors": In(signed(FACTOR_BITS)).array(2, config.columns),
                "sums": Out(signed(PRODUCT.width + 1)).array(config.columns),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        multiplied = register(m, self.sample)
        for operand, near, far, output in zip(self.operands, *self.factors, self.sums, strict=True):
            previous = state(OPERAND, name="previous_operand")
            with m.If(self.sample):
                m.d.sync += previous.eq(operand)
            near_product = register(m, operand * near, PRODUCT)
            far_product = register(m, previous * far, PRODUCT)
            # This is formed as one sample passes, and waits for the next.
            waiting = state(output.shape(), name="waiting_sum")
            with m.If(~self.used):
                m.d.sync += waiting.eq(0)
            with m.Elif(multiplied):
                m.d.sync += waiting.eq(near_product + far_product)
            m.d.comb += output.eq(waiting)
        return m
