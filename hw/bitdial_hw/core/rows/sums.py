"""Gathers the sum, the sum of squares and the maximum of a statistic's values."""

from amaranth import Cat, Module, Mux, Value
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out
from amaranth.utils import exact_log2

from bitdial_hw.lib.pipeline import adder_tree, delay, less, register, state, wire
from bitdial_hw.lib.streams import fires

from .lane import Stage
from .layouts import FINE, JOB, LANES, SQUARE_BITS, SUMS

TREE_CYCLES = exact_log2(LANES)
SQUARES_LAG = Stage.SHIFT - Stage.CHOOSE
"""The cycles from the lanes' differences to their squares."""


def running_sum(
    m: Module,
    term: Value,
    adds: Value,
    loads: Value,
    start: Value,
    *,
    bits: int,
    name: str,
    subtracts: bool = False,
) -> Value:
    """Returns a register that takes `start` with `loads`, and adds or subtracts `term` with `adds`.

    Its upper half runs a cycle behind, which halves the carry chain. So it is right two cycles after `adds`.
    """
    cut = bits // 2
    lower, upper = state(cut, name=f"{name}_lower"), state(bits - cut, name=f"{name}_upper")
    term = wire(m, term, bits, name=f"{name}_term")
    start = wire(m, start, bits, name=f"{name}_start")
    step = wire(m, lower - term[:cut] if subtracts else lower + term[:cut], cut + 1, name=f"{name}_step")
    carry = register(m, step[cut], name=f"{name}_carry")
    upper_term = register(m, term[cut:], name=f"{name}_upper_term")
    upper_adds = delay(m, adds, 1, reset=True, name=f"{name}_adds")
    with m.If(loads):
        m.d.sync += Cat(lower, upper).eq(start)
    with m.Else():
        with m.If(adds):
            m.d.sync += lower.eq(step)
        # The carry enters below the lowest bit, so that there is only one adder.
        with m.If(upper_adds):
            if subtracts:
                m.d.sync += upper.eq((Cat(0, upper) - Cat(carry, upper_term))[1:])
            else:
                m.d.sync += upper.eq((Cat(1, upper) + Cat(carry, upper_term))[1:])
    return Cat(lower, upper)


class Sums(wiring.Component):
    """Adds up beats from `opens` to `closes`, and then offers the sums, unless the instruction holds them.

    `freed` pulses when it can be opened again.
    """

    def __init__(self) -> None:
        super().__init__(
            {
                "job": In(JOB),
                "opens": In(1),
                "differences": In(FINE.width).array(LANES),
                "squares": In(SQUARE_BITS).array(LANES),
                "gathered": In(1),
                "closes": In(1),
                "sums": Out(stream.Signature(SUMS)),
                "freed": Out(1),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        job, sums = self.job, self.sums.payload
        clears = delay(m, self.opens & ~(job.pools & job.resume), 1, reset=True, name="clears")
        adds = delay(m, self.gathered, TREE_CYCLES, reset=True)
        total = delay(m, adder_tree(m, list(self.differences), name="total"), SQUARES_LAG)
        squares = adder_tree(m, list(self.squares), name="squares")
        # The sum starts at half the count, which rounds the mean.
        for name, term, start in ("sum", total, job.count >> 1), ("squares", squares, job.epsilon):
            m.d.comb += sums[name].eq(
                running_sum(m, term, adds, clears, start, bits=len(sums[name]), name=name)
            )

        values = list(self.differences)
        while len(values) > 1:
            values = [self._larger(m, *pair) for pair in zip(values[::2], values[1::2], strict=True)]
        maximum = state(FINE.width, name="largest")
        with m.If(clears):
            m.d.sync += maximum.eq(0)
        with m.Elif(adds):
            m.d.sync += maximum.eq(Mux(less(maximum, values[0]), values[0], maximum))
        m.d.comb += sums.maximum.eq(maximum)

        closed = delay(m, self.closes, TREE_CYCLES + 1, reset=True)
        holds = job.pools & job.hold
        m.d.sync += [
            self.sums.valid.eq((closed & ~holds) | (self.sums.valid & ~self.sums.ready)),
            self.freed.eq((closed & holds) | fires(self.sums)),
        ]
        return m

    def _larger(self, m: Module, a: Value, b: Value) -> Value:
        """Returns the larger value two cycles later, so that a tree of these ends with the squares' tree."""
        second = register(m, less(a, b))
        return register(m, Mux(second, delay(m, b, 1), delay(m, a, 1)), name="larger")
