"""The multipliers and the accumulator under each column of the array."""

from collections.abc import Sequence
from enum import IntEnum, auto

from amaranth import Cat, Module, Mux, Value, signed
from amaranth.lib import data, wiring
from amaranth.lib.wiring import In, Out

from bitdial_hw.lib.adders import Addition, Chosen, Masked, add
from bitdial_hw.lib.clock_gate import clocked_after
from bitdial_hw.lib.pipeline import less, ram, register, split, state, wire
from bitdial_spec.config import Config
from bitdial_spec.layers import ACCUMULATOR_BITS, WEIGHT_ZERO_BITS

from ..layouts import WORD_BITS, Layouts
from .column_weights import ColumnWeights
from .earlier_taps import EarlierTaps

ACCUMULATOR = signed(ACCUMULATOR_BITS)

TOP_PLANE = 7
"""The top plane's weight is 2 to this power. Planes arrive from the least significant up. Each is added with
the top plane's weight, and the accumulator is halved between planes. That loses no bit, and needs no shifter
that depends on the bit width.
"""


class Stage(IntEnum):
    """The cycles of the accumulators' pipeline, counted from the pixel's arrival."""

    ARRIVE = 0
    """The part of the operand that all columns share is chosen: the window's sum, or `-fill`."""
    OPERAND = auto()
    """Outside CONV, each column adds its own activation to that."""
    MULTIPLY = auto()
    """The operand is multiplied. The array's sums arrive, and the accumulator is read."""
    COMBINE = auto()
    """The product gets the column's sum added in CONV, and otherwise those of the filter's earlier taps."""
    ACCUMULATE = auto()
    """The result is added to the accumulator, or in MAX compared with it."""
    WRITE_BACK = auto()
    """The new total is written to the memory, and is offered to the output stage."""


class Accumulators(wiring.Component):
    """Adds a pixel's column sums, or its products with depthwise weights, to that pixel's accumulators.

    `pixel` and `window_sum` arrive together. `weights` and `vector`, which holds each column's own
    activation, follow VECTOR_LAG cycles later, and `sums` `sums_lag` cycles later. `totals` show the new
    values after LATENCY cycles, and hold them until those of the next valid pixel.
    """

    VECTOR_LAG = Stage.OPERAND
    LATENCY = Stage.WRITE_BACK

    @staticmethod
    def sums_lag(config: Config) -> int:
        """The sums of folded planes come a cycle earlier, in which a paired layer's are aligned."""
        return Stage.MULTIPLY - config.fold_planes

    def __init__(self, config: Config, *, fast: bool) -> None:
        self.config, self.layouts, self.fast = config, Layouts(config), fast
        self.paired_columns = config.columns // 2 if config.can_pair else 0
        super().__init__(
            {
                "pixel": In(self.layouts.pixel),
                "weights": In(self.layouts.weights),
                "vector": In(WORD_BITS).array(config.tile_words),
                "window_sum": In(self.layouts.column_sum),
                "sums": In(self.layouts.folded_sum).array(config.columns),
                "totals": Out(ACCUMULATOR).array(config.columns),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        stages = [self.pixel]
        for _ in range(self.LATENCY):
            stages.append(register(m, stages[-1]))
        fetching, adding = stages[Stage.COMBINE].operation, stages[Stage.ACCUMULATE].operation
        halving = register(m, fetching.shift.any())

        for column, (addend, total) in enumerate(zip(self._addends(m, stages), self.totals, strict=True)):
            m.submodules[f"column_{column}"] = memory = ram(ACCUMULATOR, self.config.accumulator_depth)
            read, write = memory.read_port(), memory.write_port()
            fetched = read.data
            if column < self.paired_columns or self.config.fold_planes:
                # A step of two planes needs a shift by two. This is one of them, and `halving` is the other.
                fetched = Mux(fetching.shift[1], fetched >> 1, fetched)
            stored = register(m, Mux(fetching.clear, 0, fetched), ACCUMULATOR, name=f"stored_{column}")
            x = wire(m, addend, ACCUMULATOR_BITS, name=f"addend_extended_{column}")
            half = wire(m, stored >> 1, ACCUMULATOR_BITS, name=f"stored_halved_{column}")
            whole = wire(m, stored, ACCUMULATOR_BITS, name=f"stored_whole_{column}")
            (summed,) = add(
                m, [Chosen(x, halving, half, whole)], ecp5=self.config.ecp5_adders, name=f"total_{column}"
            )

            # In MAX both sides are unsigned bytes. Their sum is 0 above its low nine bits, so only those nine
            # need replacing by the larger side.
            larger = Mux(less(stored[:8], addend[:8]), addend[:8], stored[:8])
            held = state(ACCUMULATOR, name=f"total_{column}")
            with m.If(stages[Stage.ACCUMULATE].valid):
                m.d.sync += held.eq(Cat(Mux(adding.max, larger, summed[:9]), summed[9:]))
            early_shift = stages[Stage.WRITE_BACK].operation.early_shift
            m.d.comb += [
                total.eq(held),
                read.addr.eq(stages[Stage.MULTIPLY].index),
                write.addr.eq(stages[Stage.WRITE_BACK].index),
                write.en.eq(stages[Stage.WRITE_BACK].valid),
                write.data.eq(Mux(early_shift, held >> 2, held) if self.config.fold_planes else held),
            ]
        return m

    def _addends(self, m: Module, stages: list[data.View]) -> list[Value]:
        """Returns what each column adds in ACCUMULATE: its products, and in CONV its planes' sums."""
        operands = self._operands(m)
        latest, *earlier = self._factors(m, stages[Stage.OPERAND])
        bits = len(self.window_sum) + WEIGHT_ZERO_BITS - 1
        products = [register(m, x * y, bits, name="product") for x, y in zip(operands, latest, strict=True)]
        planes = [wire(m, value, bits, name="plane_sum_extended") for value in self._planes(m, stages)]
        conv = stages[Stage.COMBINE].operation.conv
        additions: list[Addition]
        if earlier:
            low, filtered = 0, self._earlier_taps(m, stages, operands, *earlier)
            additions = [
                Chosen(x, conv, y, wire(m, z, bits, name="earlier_taps_extended"))
                for x, y, z in zip(products, planes, filtered, strict=True)
            ]
        else:
            # The planes' weight leaves the product's low bits unchanged, so those need no adder.
            low = 0 if self.config.fold_planes else TOP_PLANE - 1
            additions = [Masked(x[low:], y[low:], conv) for x, y in zip(products, planes, strict=True)]
        totals = zip(products, self._add(m, additions, "addend"), strict=True)
        return [
            register(m, Cat(product[:low], total).as_signed(), name="addend") for product, total in totals
        ]

    def _planes(self, m: Module, stages: list[data.View]) -> list[Value]:
        """Returns each column's sum at the top plane's weight, in the stage COMBINE.

        A paired layer has its next planes in the upper columns. They weigh less by a factor of two for each
        plane in the lower columns.
        """
        bits, low = len(self.window_sum) + TOP_PLANE, TOP_PLANE - self.layouts.fraction_bits
        sums = [value.shift_left(low) for value in self.sums]
        lower = [value.shift_right(1) for value in sums[self.paired_columns :][: self.paired_columns]]
        if self.config.fold_planes:
            fold = stages[Stage.OPERAND].operation.fold
            aligned = (Mux(fold.quarters, x >> 3, Mux(fold.halves, x >> 1, x)) for x in lower)
            lower = [register(m, value, name="low_planes") for value in aligned]
            sums = [register(m, value, name="high_planes").shift_left(low) for value in self.sums]
        lower = [wire(m, value, bits, name="low_planes_extended") for value in lower]
        adds = stages[Stage.MULTIPLY].operation.low_plane
        # Below the upper planes' lowest bit there is nothing to add to.
        pairs = [Masked(x[low:], y[low:], adds) for x, y in zip(sums, lower, strict=False)]
        joined = zip(lower, self._add(m, pairs, "pair"), strict=True)
        sums[: len(lower)] = [Cat(Mux(adds, y[:low], 0), total) for y, total in joined]
        return [register(m, value, signed(bits), name="plane_sum") for value in sums]

    def _operands(self, m: Module) -> list[Value]:
        """Returns what each column multiplies in the stage MULTIPLY: `x - fill`, or in CONV `window_sum`."""
        operation, width = self.pixel.operation, len(self.window_sum)
        common = Mux(operation.conv, Mux(operation.multiply, self.window_sum, 0), -operation.fill)
        common = register(m, common, width, name="common_operand")
        own = register(m, ~operation.conv, name="use_activations")
        activations = [byte.as_signed() for word in self.vector for byte in split(word, 8)]
        operands = self._add(
            m, [Masked(common, wire(m, x, width, name="activation"), own) for x in activations], "operand"
        )
        return [register(m, operand, name="operand").as_signed() for operand in operands]

    def _factors(self, m: Module, pixel: data.View) -> list[list[Value]]:
        """Returns `level - weight_zero` by tap and column, for the stage MULTIPLY. In CONV the level is 0."""
        column_weights = ColumnWeights(self.config)
        changes = self.weights.table | self.weights.depthwise | pixel.swap
        m.submodules.column_weights = (
            clocked_after(m, column_weights, changes, 1) if self.fast else column_weights
        )
        m.d.comb += [
            column_weights.weights.eq(self.weights),
            column_weights.swap.eq(pixel.swap),
            column_weights.lead.eq(pixel.operation.lead),
            column_weights.unweighted.eq(pixel.operation.unweighted),
        ]
        return column_weights.factors

    def _earlier_taps(
        self, m: Module, stages: list[data.View], operands: list[Value], *factors: list[Value]
    ) -> list[Value]:
        """Returns, in the stage COMBINE, the weighted sum of the two samples before the pixel's own."""
        earlier_taps = EarlierTaps(self.config)
        pixel = stages[Stage.MULTIPLY]
        # While no pass needs them, the sums stay 0.
        wake = pixel.operation.lead[0] | (pixel.swap & ~pixel.operation.conv)
        m.submodules.earlier_taps = clocked_after(m, earlier_taps, wake, 2) if self.fast else earlier_taps
        m.d.comb += [
            earlier_taps.sample.eq(pixel.sample),
            earlier_taps.used.eq(pixel.operation.lead[0]),
            *(port.eq(x) for port, x in zip(earlier_taps.operands, operands, strict=True)),
        ]
        for ports, values in zip(earlier_taps.factors, factors, strict=True):
            m.d.comb += [port.eq(value) for port, value in zip(ports, values, strict=True)]
        return earlier_taps.sums

    def _add(self, m: Module, additions: Sequence[Addition], name: str) -> list[Value]:
        """Returns one sum for each column, without its carry. Neighbouring columns share a carry chain."""
        totals = add(m, additions, ecp5=self.config.ecp5_adders, share=2, name=name)
        return [total[:-1] for total in totals]
