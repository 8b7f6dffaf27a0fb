"""Turns sums into a mean and a reciprocal, a bit a cycle and without a multiplier."""

from amaranth import Cat, Const, Module, Mux, Signal, Value
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from bitdial_hw.lib.pipeline import register, state, wire

from .layouts import FINE, JOB, STATISTIC, SUMS
from .sums import running_sum

VARIANCE_BITS = SUMS["squares"].width
ROOT_BITS = 15


class _Station:
    """The control of one serial computation, which holds one row's numbers.

    Its registers load while it is `empty`. Once it has taken a row, `steps` is high for `cycles` cycles. It
    is `full` `settling` cycles after that, and until the next station is empty.
    """

    def __init__(self, m: Module, name: str, offered: Value, cycles: int, *, settling: int = 0) -> None:
        self._m = m
        self.empty = Signal(name=f"{name}_empty", init=1)
        self.steps = Signal(name=f"{name}_steps")
        self.full = Signal(name=f"{name}_full")
        age = state(range(cycles + settling), name=f"{name}_age")
        m.d.sync += age.eq(Mux(self.empty, 0, age + 1))
        with m.If(self.empty):
            m.d.sync += [self.empty.eq(~offered), self.steps.eq(offered)]
        with m.Else():
            with m.If(age == cycles - 1):
                m.d.sync += self.steps.eq(0)
            with m.If(age == cycles + settling - 1):
                m.d.sync += self.full.eq(1)

    def leaves_with(self, taken: Value) -> None:
        with self._m.If(self.full & taken):
            self._m.d.sync += [self.full.eq(0), self.empty.eq(1)]

    def then(self, name: str, cycles: int, *, settling: int = 0) -> _Station:
        """Returns the next station."""
        following = _Station(self._m, name, self.full, cycles, settling=settling)
        self.leaves_with(following.empty)
        return following

    def holds(
        self, value: Value, step: Value | None = None, *, into: Signal | None = None, name: str = ""
    ) -> Signal:
        """Returns a register that loads `value`, and that becomes `step` with each step."""
        m = self._m
        held = state(value.shape(), name=name) if into is None else into
        with m.If(self.empty):
            m.d.sync += held.eq(value)
        if step is not None:
            with m.Elif(self.steps):
                m.d.sync += held.eq(step)
        return held


def _divide(m: Module, station: _Station, dividend: Value, divisor: Value, name: str) -> tuple[Value, Value]:
    """Returns a quotient of 16 bits and the remainder, after as many steps."""
    remainder = state(len(divisor), name=f"{name}_remainder")
    # The dividend's low bits leave at the top as the quotient's enter at the bottom.
    quotient = state(16, name=f"{name}_quotient")
    doubled = Cat(quotient[-1], remainder)
    trial = wire(m, doubled - divisor, name=f"{name}_trial")
    station.holds(dividend[16:], Mux(trial[-1], doubled, trial), into=remainder)
    station.holds(dividend[:16], Cat(~trial[-1], quotient), into=quotient)
    return quotient, remainder


class Statistics(wiring.Component):
    """Is five stations in a line, so that five rows can be under way. Its time does not depend on the values.

    With the mean m, the sum S and the count n, `Σ (x - m)^2` is exactly `Σ x^2 - m * (2 * S - n * m)`.
    """

    def __init__(self) -> None:
        super().__init__(
            {
                "job": In(JOB),
                "sums": In(stream.Signature(SUMS)),
                "statistics": Out(stream.Signature(STATISTIC)),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        averaging = _Station(m, "averaging", self.sums.valid, FINE.width, settling=3)
        centring = averaging.then("centring", FINE.width, settling=1)
        aligning = centring.then("aligning", VARIANCE_BITS // 2 - 1)
        rooting = aligning.then("rooting", ROOT_BITS)
        inverting = rooting.then("inverting", 16)
        inverting.leaves_with(self.statistics.ready)

        centre, variance = self._variance(m, averaging, centring)
        aligned, pairs = self._align(m, aligning, variance)
        root, exponent = self._root(m, rooting, aligned[-2 * ROOT_BITS :], pairs)
        # The top bit is clear only if the sum was 0, which counts as 1.
        divisor = inverting.holds(Cat(root[:-1], 1), name="divisor")
        reciprocal, _ = _divide(m, inverting, Const((1 << 2 * ROOT_BITS) - 1), divisor, "reciprocal")
        for name, station in ("centring", centring), ("aligning", aligning), ("rooting", rooting):
            centre = station.holds(centre, name=f"{name}_centre")
        statistic = self.statistics.payload
        m.d.comb += [
            self.sums.ready.eq(averaging.empty),
            self.statistics.valid.eq(inverting.full),
            statistic.centre.eq(inverting.holds(centre, name="inverting_centre")),
            statistic.reciprocal.eq(reciprocal),
            statistic.exponent.eq(inverting.holds(exponent, name="inverting_exponent")),
        ]
        return m

    def _variance(self, m: Module, averaging: _Station, centring: _Station) -> tuple[Value, Value]:
        """Returns the mean or the maximum, from the first station, and the sum of squares from the second."""
        job, sums = self.job, self.sums.payload
        mean, remainder = _divide(m, averaging, sums.sum, job.count, "mean")
        total, squares, maximum = (averaging.holds(sums[name], name=f"held_{name}") for name in SUMS.members)
        # The total and the remainder each include half the count. Without that, their sum is 2 * S - n * m.
        excess = register(m, remainder - Cat(0, job.count[1:]))
        cut = len(remainder)
        lower_weight = register(m, total[:cut] + excess[:cut])
        carry, borrow = lower_weight[cut], excess[-1]
        difference = Cat(carry ^ borrow, borrow & ~carry).as_signed()
        upper_weight = register(m, total[cut:] + difference, len(total) - cut + 1)

        weight = state(VARIANCE_BITS)
        mean_bits = state(len(mean))
        centring.holds(Cat(lower_weight[:cut], upper_weight), weight << 1, into=weight)
        centring.holds(Mux(job.standard, mean, 0), mean_bits >> 1, into=mean_bits)
        subtracts = centring.steps & mean_bits[0]
        variance = running_sum(
            m, weight, subtracts, centring.empty, squares, bits=VARIANCE_BITS, name="variance", subtracts=True
        )
        return Mux(job.exp, maximum, mean), variance

    def _align(self, m: Module, station: _Station, variance: Value) -> tuple[Value, Value]:
        """Shifts out leading pairs of zeros. Returns the shifted number and how many pairs it had, or 1."""
        aligned = state(VARIANCE_BITS)
        pairs = state(range(VARIANCE_BITS // 2 + 1))
        with m.If(station.empty):
            m.d.sync += [aligned.eq(variance), pairs.eq(VARIANCE_BITS // 2)]
        with m.Elif(station.steps & (aligned[-2:] == 0)):
            m.d.sync += [aligned.eq(aligned << 2), pairs.eq(pairs - 1)]
        return aligned, pairs

    def _root(self, m: Module, station: _Station, top: Value, pairs: Value) -> tuple[Value, Value]:
        """Returns the divisor and the exponent: those of the square root or, for SCALE, of the number."""
        radicand = state(len(top))
        root = state(ROOT_BITS)
        remainder = state(ROOT_BITS + 1, name="root_remainder")
        extended = Cat(radicand[-2:], remainder)
        trial = wire(m, extended - Cat(1, 0, root), name="root_trial")
        station.holds(top, radicand << 2, into=radicand)
        station.holds(Const(0), Mux(trial[-1], extended, trial), into=remainder)
        station.holds(Const(0), Cat(~trial[-1], root), into=root)
        plain = station.holds(Mux(top[-1], top[-ROOT_BITS:], top[-ROOT_BITS - 1 : -1]), name="plain_divisor")
        exponent = station.holds(
            Mux(self.job.scale, (pairs << 1) - ~top[-1], pairs)[:6], name="rooting_exponent"
        )
        return Mux(self.job.scale, plain, root), exponent
