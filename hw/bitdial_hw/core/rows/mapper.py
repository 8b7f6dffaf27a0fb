"""Feeds the lanes with their constants, and packs their results into words."""

from collections.abc import Sequence

from amaranth import Cat, Const, Module, Mux, Value
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out
from amaranth.utils import exact_log2

from bitdial_hw.lib.pipeline import RAM_LATENCY, delay, delay_line, ram, register, split, state
from bitdial_spec.isa import ROW_TABLE_CHANNELS
from bitdial_spec.layers.rows import MAX_ROW_SHIFT

from ..layouts import WORD_BITS
from .lane import Lane, Stage
from .layouts import BEAT, DIFFERENCE, ENTRY, FINE, JOB, LANES, RESULT, SQUARE_BITS, STATISTIC, positions_from
from .unpacker import Unpacker

ARRIVAL = Unpacker.VALUES_LAG
"""The cycles from a beat to the lanes' first stage."""
LOWEST = -(1 << (FINE.width - 1))


class Mapper(wiring.Component):
    """Maps four values a cycle, and never stalls. Its inputs are the `Unpacker`'s outputs.

    For the sums, it puts out the lanes' `differences`, and two cycles later their `squares`. `gathered` and
    `closes` go with the squares.
    """

    def __init__(self) -> None:
        super().__init__(
            {
                "job": In(JOB),
                "start": In(1),
                "beat": In(BEAT),
                "current": In(STATISTIC),
                "word": In(WORD_BITS),
                "values": In(FINE).array(LANES),
                "differences": Out(FINE.width).array(LANES),
                "squares": Out(SQUARE_BITS).array(LANES),
                "gathered": Out(1),
                "closes": Out(1),
                "results": Out(stream.Signature(RESULT, always_ready=True)),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        beats = [self.beat]
        for _ in range(ARRIVAL + Stage.RESULT):
            beats.append(delay(m, beats[-1], 1, reset=True))
        squared = beats[ARRIVAL + Stage.SHIFT]
        before_choosing = beats[ARRIVAL + Stage.CHOOSE - 1]
        squares = register(m, before_choosing.gather & self.job.squares, name="squaring")
        valid = register(m, before_choosing.apply | before_choosing.companion, name="choosing")
        centre, factor, shift = (
            self._centre(m, beats[ARRIVAL - 1]),
            self._factor(m, before_choosing),
            self._shift(m),
        )
        lanes = [Lane() for _ in range(LANES)]
        for index, (lane, entry) in enumerate(zip(lanes, self._table(m, beats), strict=True)):
            m.submodules[f"lane_{index}"] = lane
            m.d.comb += [
                lane.job.eq(self.job),
                lane.value.eq(self.values[index]),
                lane.centre.eq(centre),
                lane.valid.eq(valid),
                lane.squares.eq(squares),
                lane.factor.eq(factor),
                lane.shift.eq(shift),
                lane.entry.eq(entry),
                self.differences[index].eq(lane.difference),
                self.squares[index].eq(lane.square),
            ]
        m.d.comb += [self.gathered.eq(squared.gather), self.closes.eq(squared.gather & squared.ends)]
        self._pack(m, lanes, beats[-2], beats[-1])
        return m

    def _centre(self, m: Module, beat: data.View) -> Value:
        """Returns what the lanes subtract, a cycle after `beat`."""
        job = self.job
        mean = delay(m, self.current.centre ^ -LOWEST, ARRIVAL - 2, name="mean")
        of_source = register(m, Mux(job.centres, mean, job.source_zero << 8), FINE)
        other_zero = register(m, Mux(job.centres, LOWEST >> 8, job.other_zero), 8)
        # The target's own values, which the positions before `skip` keep, must come through unchanged.
        of_other = Mux(beat.gather | job.product, other_zero << 8, 0)
        centre = register(m, Mux(beat.apply, of_source, of_other), FINE)
        return centre

    def _factor(self, m: Module, beat: data.View) -> Value:
        """Returns what the lanes multiply by, a cycle after `beat`. SCALE gathers with a factor of 1."""
        job = self.job
        # EXP's differences are never positive.
        multiplier = register(m, Mux(job.exp, -job.multiplier, job.multiplier), DIFFERENCE)
        reciprocal = delay(m, self.current.reciprocal, ARRIVAL + Stage.CHOOSE - 1, name="reciprocal")
        factor = register(m, Mux(beat.gather, 1, Mux(job.divides, reciprocal, multiplier)), DIFFERENCE)
        return factor

    def _shift(self, m: Module) -> Value:
        """Returns the lanes' first shift, in their stage SHIFT."""
        exponent = register(m, Mux(self.job.divides, self.current.exponent, 0))
        wanted = register(m, exponent + self.job.shift)
        shift = register(m, Mux(wanted < 0, 0, Mux(wanted[5:].any(), MAX_ROW_SHIFT, wanted)), 5)
        return delay(m, shift, ARRIVAL + Stage.SHIFT - 3)

    def _table(self, m: Module, beats: Sequence[data.View]) -> list[Value]:
        """Holds the gains and offsets. Returns each lane's entry, in its stage GAIN."""
        job, depth = self.job, ROW_TABLE_CHANNELS // LANES
        loading, reading = beats[Unpacker.WORD_LAG], beats[ARRIVAL + Stage.GAIN - RAM_LATENCY - 1]
        position = state(exact_log2(ROW_TABLE_CHANNELS), name="table_position")
        index = state(exact_log2(depth), name="table_index")
        # UNIFORM writes the first entry of each lane, and never moves on from it.
        with m.If(self.start):
            m.d.sync += position.eq(0)
        with m.Elif(loading.table):
            m.d.sync += position.eq(position + 1)
        with m.If(self.start | (reading.apply & reading.ends)):
            m.d.sync += index.eq(0)
        with m.Elif(reading.apply & ~job.uniform):
            m.d.sync += index.eq(index + 1)
        fills = delay(m, self.start & job.uniform, 1, reset=True, name="fills")
        new_entry = register(m, Mux(job.uniform, Cat(job.gain, job.offset), self.word), ENTRY.size)
        new_index = register(m, position[exact_log2(LANES) :])
        entries = []
        for lane in range(LANES):
            m.submodules[f"table_{lane}"] = memory = ram(ENTRY.size, depth)
            read, write = memory.read_port(), memory.write_port()
            writes = fills | (loading.table & (position[: exact_log2(LANES)] == lane))
            m.d.comb += [
                write.en.eq(delay(m, writes, 1, reset=True, name=f"table_write_{lane}")),
                write.addr.eq(new_index),
                write.data.eq(new_entry),
                read.addr.eq(index),
            ]
            entries.append(register(m, read.data, name=f"entry_{lane}"))
        return entries

    def _pack(self, m: Module, lanes: Sequence[Lane], early: data.View, beat: data.View) -> None:
        """Replaces the results that are not live, and makes words. `early` is a cycle ahead of `beat`."""
        job = self.job
        companions = Cat(lane.earlier[: FINE.width] for lane in lanes)
        kept = delay_line(m, companions, Stage.RESULT - Stage.CHOOSE, name="kept")
        skipped = register(m, ~positions_from(job.skip))
        keeps = register(m, Mux(early.first, Mux(early.upper, skipped[LANES:], skipped[:LANES]), 0))
        blank = Cat(Const(0, 8), job.blank)
        merged = register(
            m,
            Cat(
                Mux(live, lane.result.as_unsigned(), Mux(keep, old, blank))
                for lane, live, keep, old in zip(
                    lanes, beat.live, keeps, split(kept, FINE.width), strict=True
                )
            ),
        )
        beat = delay(m, beat, 1, reset=True)
        codes = Cat(split(merged, 8)[1::2])
        lower_codes = state(len(codes))
        with m.If(beat.apply):
            m.d.sync += lower_codes.eq(codes)
        m.d.comb += [
            self.results.valid.eq(beat.apply & (beat.upper | job.target_int16)),
            self.results.payload.data.eq(Mux(job.target_int16, merged, Cat(lower_codes, codes))),
            self.results.payload.last.eq(beat.ends),
        ]
