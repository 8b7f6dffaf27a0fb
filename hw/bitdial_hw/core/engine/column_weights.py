"""The weight that each column's multiplier uses."""

from amaranth import Cat, Const, Module, Mux, signed
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out
from amaranth.utils import exact_log2

from bitdial_hw.lib.adders import Negated, add
from bitdial_hw.lib.pipeline import register, split, state, wire
from bitdial_spec.config import Config
from bitdial_spec.layers import WEIGHT_ZERO_BITS

from ..layouts import TABLE_ENTRY, WORD_BITS, Layouts

FACTOR_BITS = WEIGHT_ZERO_BITS + 1
LEVEL_BITS = 9
"""A level counts halves of a code, so it has one more bit."""


class ColumnWeights(wiring.Component):
    """Outputs each column's `level - weight_zero`. New values apply from the cycle after `swap`.

    A table sets the weight zero point and clears the level. Depthwise weights then set the level, a tap at a
    time. `factors[0]` are those of the latest tap, and `factors[n]` those of the tap n before it. `lead` has
    a bit for each of those earlier taps: one without it gets the factor 0, and with `unweighted` the others
    get 1. These two come with `swap`.
    """

    def __init__(self, config: Config) -> None:
        self.config = config
        super().__init__(
            {
                "weights": In(Layouts(config).weights),
                "swap": In(1),
                "lead": In(2),
                "unweighted": In(1),
                "factors": Out(signed(FACTOR_BITS)).array(config.depthwise_taps, config.columns),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        weights = self.weights
        entries = [TABLE_ENTRY(word) for word in split(weights.data, WORD_BITS)]
        # A level is the code's top `planes` bits, then a one, then zeros. Shifting ones in from the left
        # makes a mask of those top bits, and `midpoint` is the one below them.
        top_bits = wire(m, Const(-(1 << LEVEL_BITS)) >> weights.planes, LEVEL_BITS)
        midpoint = wire(m, Const(1 << (LEVEL_BITS - 1)) >> weights.planes, LEVEL_BITS)
        levels = [(Cat(Const(0, 1), code) & top_bits) | midpoint for code in split(weights.data, 8)]
        # There is time for a register here, since `swap` never comes right after the weights.
        levels = [register(m, Mux(weights.table, 0, level), name="incoming_level") for level in levels]
        words = range(self.config.columns // len(levels))
        place = weights.index[: exact_log2(len(words))]
        loads = [
            register(m, weights.table | (weights.depthwise & (place == word)), name="load_word")
            for word in words
        ]

        differences = []
        for column in range(self.config.columns):
            level = state(signed(LEVEL_BITS), name=f"level_{column}")
            weight_zero = state(signed(WEIGHT_ZERO_BITS), name=f"weight_zero_{column}")
            with m.If(weights.table & (weights.index == column // len(entries))):
                m.d.sync += weight_zero.eq(entries[column % len(entries)].weight_zero)
            with m.If(loads[column // len(levels)]):
                m.d.sync += level.eq(levels[column % len(levels)])
            differences.append(
                Negated(
                    wire(m, level, FACTOR_BITS, name="level_extended"),
                    wire(m, weight_zero, FACTOR_BITS, name="weight_zero_extended"),
                    Const(1),
                )
            )

        following = add(m, differences, ecp5=self.config.ecp5_adders, share=2, name="difference")
        for column, difference in enumerate(following):
            taps = [difference]
            for wanted in self.lead[: self.config.depthwise_taps - 1]:
                # Each new level pushes the earlier taps along.
                earlier = state(FACTOR_BITS, name=f"earlier_factor_{column}")
                with m.If(loads[column // len(levels)]):
                    m.d.sync += earlier.eq(difference)
                difference = earlier
                taps.append(Mux(wanted & ~self.unweighted, earlier, wanted))
            for tap, factors in zip(taps, self.factors, strict=True):
                active = state(signed(FACTOR_BITS), name="active_factor")
                with m.If(self.swap):
                    m.d.sync += active.eq(tap)
                m.d.comb += factors[column].eq(active)
        return m
