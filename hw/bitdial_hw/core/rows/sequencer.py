"""Walks through the words that a ROW instruction reads."""

from typing import NamedTuple

from amaranth import Cat, Module, Mux, Value
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from bitdial_hw.lib.fsm import OneHot
from bitdial_hw.lib.loop_nest import LoopNest
from bitdial_hw.lib.pipeline import register, state, wire
from bitdial_spec.hardware import ROWS_AHEAD

from .layouts import JOB, KINDS, OCTET, TAG, positions_from


class _Extent(NamedTuple):
    """A row's number of octets less one, and the live positions of its first and of its last."""

    more: Value
    head: Value
    tail: Value

    @classmethod
    def of(cls, m: Module, skip: Value, channels: Value, name: str) -> _Extent:
        before = register(m, skip - 1, name=f"{name}_before")
        end = register(m, channels + before, len(channels) + 1, name=f"{name}_end")
        head = register(m, positions_from(skip), name=f"{name}_head")
        tail = register(m, ~(positions_from(end[:3]) << 1)[:OCTET], name=f"{name}_tail")
        return cls(end[3:], head, tail)


class Sequencer(wiring.Component):
    """Issues a read and its tag in each cycle in which both can be taken, and takes two cycles between rows.

    Gathering runs ROWS_AHEAD rows ahead of mapping, so that each statistic is ready when its row comes.
    `targets` gets the first address of each row or unit that will be written.
    """

    SETUP_CYCLES = 3
    """`job` must be steady for this long before `start`."""

    def __init__(self, address: int) -> None:
        self.address = address
        super().__init__(
            {
                "job": In(JOB),
                "start": In(1),
                "idle": Out(1),
                "reads": Out(stream.Signature(address)),
                "tags": Out(stream.Signature(TAG)),
                "targets": Out(stream.Signature(address)),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        job, tag = self.job, self.tags.payload
        fsm = OneHot(m, "IDLE", "CHOOSE", "START_GATHER", "START_APPLY", "UNIT", *map(str.upper, KINDS))
        starts_gather, starts_apply = fsm["START_GATHER"], fsm["START_APPLY"]
        other_rows, (other_row,) = self._rows(
            m, fsm["IDLE"], starts_gather | (starts_apply & job.product), "other"
        )
        source_rows, (source_row, target_row) = self._rows(m, fsm["IDLE"], starts_apply, "source", "target")
        source = _Extent.of(m, job.skip, job.channels, "source")
        other = _Extent.of(m, job.other_skip, job.other_channels, "other")
        more = register(m, Mux(job.turns, job.units - 1, source.more), len(source.more))
        keeps = register(m, job.skip.any() & ~job.turns)

        # An octet, a table's eight entries and a unit are each read as one segment of words.
        word = state(3)
        final = state(1)
        int16 = state(1)
        left = state(len(more), name="segments_left")
        first, last = state(1, name="first_segment"), state(1, name="last_segment")
        source_pointer = state(self.address)
        other_pointer = state(self.address)
        target_pointer = state(self.address)
        steps = wire(m, self.reads.ready & self.tags.ready)
        reading = Cat(fsm[kind.upper()] for kind in KINDS).any()
        of_source = fsm["APPLY"] | fsm["TURN"]
        eight = fsm["TABLE"] | fsm["TURN"]

        def begin_row(segments_less_one: Value) -> None:
            m.d.sync += [left.eq(segments_less_one), last.eq(segments_less_one == 0), first.eq(1), word.eq(0)]

        def begin_segment(wide: Value | int) -> None:
            m.d.sync += [int16.eq(wide), final.eq(~Value.cast(wide))]

        line_ends, turn_live = self._lines(m, word, starts_apply, fsm["TURN"] & steps, source_rows.last[0])
        jump = register(m, job.line_step - ((1 << job.spread) - 1), self.address)
        with m.If(steps & reading):
            m.d.sync += [word.eq(Mux(final, 0, word + 1)), final.eq(~final & (~eight | (word == 6)))]
            with m.If(of_source):
                m.d.sync += source_pointer.eq(source_pointer + Mux(line_ends, jump, 1))
            with m.Else():
                m.d.sync += other_pointer.eq(other_pointer + 1)
            with m.If(final & ~fsm["COMPANION"]):
                m.d.sync += [left.eq(left - 1), last.eq(left == 1), first.eq(0)]

        to_gather = state(1)
        to_apply = state(1)
        ahead = state(ROWS_AHEAD, name="rows_ahead")  # A row of ones, as long as the lead.
        head = state(OCTET)
        tail = state(OCTET)
        ends = steps & final
        # Waits for an instruction.
        with fsm.state("IDLE"):
            m.d.sync += [to_gather.eq(job.gathers), to_apply.eq(~job.pools), ahead.eq(0), final.eq(0)]
            m.d.sync += other_pointer.eq(job.table)
            begin_row(more)
            with m.If(self.start & job.loads_table):
                fsm.go("TABLE")
            with m.Elif(self.start):
                fsm.go("CHOOSE")
        # Reads the gains and offsets.
        with fsm.state("TABLE"), m.If(ends & last):
            fsm.go("CHOOSE")
        # Chooses between gathering from the next row of `other` and mapping the next row of `source`.
        with fsm.state("CHOOSE"):
            with m.If(to_gather & (job.pools | ~ahead[-1])):
                fsm.go("START_GATHER")
            with m.Elif(~to_apply):
                fsm.go("IDLE")
            with m.Elif(self.targets.ready):
                fsm.go("START_APPLY")
        with fsm.state("START_GATHER"):
            m.d.sync += [
                other_pointer.eq(other_row),
                to_gather.eq(~other_rows.ending()),
                ahead.eq(Cat(1, ahead)),
            ]
            m.d.sync += [head.eq(other.head), tail.eq(other.tail)]
            begin_row(other.more)
            begin_segment(job.other_int16)
            fsm.go("GATHER")
        # Reads a row of `other`.
        with fsm.state("GATHER"), m.If(ends):
            begin_segment(job.other_int16)
            with m.If(last):
                fsm.go("CHOOSE")
        with fsm.state("START_APPLY"):
            m.d.sync += [
                source_pointer.eq(source_row),
                other_pointer.eq(Mux(keeps, target_row, other_row)),
                target_pointer.eq(target_row),
                to_apply.eq(~source_rows.ending()),
                ahead.eq(ahead >> 1),
                head.eq(source.head),
                tail.eq(source.tail),
            ]
            begin_row(more)
            with m.If(job.turns):
                begin_segment(1)
                fsm.go("UNIT")
            with m.Elif(keeps | job.product):
                begin_segment(Mux(keeps, job.target_int16, job.other_int16))
                fsm.go("COMPANION")
            with m.Else():
                begin_segment(job.source_int16)
                fsm.go("APPLY")
        # Reads the octet that goes with the source's next one.
        with fsm.state("COMPANION"), m.If(ends):
            begin_segment(job.source_int16)
            fsm.go("APPLY")
        # Reads a row of `source`.
        with fsm.state("APPLY"), m.If(ends):
            begin_segment(Mux(job.product, job.other_int16, job.source_int16))
            with m.If(last):
                fsm.go("CHOOSE")
            with m.Elif(job.product):
                fsm.go("COMPANION")
        # Announces where a unit goes.
        with fsm.state("UNIT"), m.If(self.targets.ready):
            m.d.sync += target_pointer.eq(target_pointer + 1)
            fsm.go("TURN")
        # Reads the unit's eight words.
        with fsm.state("TURN"), m.If(ends):
            with m.If(last):
                fsm.go("CHOOSE")
            with m.Else():
                fsm.go("UNIT")

        everything = (1 << OCTET) - 1
        in_row = Mux(first, head, everything) & Mux(last, tail, everything)
        unmasked = fsm["TABLE"] | fsm["COMPANION"]
        pool_goes_on = fsm["GATHER"] & job.pools & to_gather
        m.d.comb += [tag[kind].eq(fsm[kind.upper()]) for kind in KINDS]
        m.d.comb += [
            tag.int16.eq(int16),
            tag.upper.eq(int16 & word[0]),
            tag.whole.eq(int16 | eight | (fsm["GATHER"] & ~job.squares)),
            tag.first.eq(first),
            tag.ends.eq(final & (last | fsm["TURN"]) & ~fsm["COMPANION"] & ~pool_goes_on),
            tag.live.eq(Mux(fsm["TURN"], turn_live.replicate(OCTET), Mux(unmasked, everything, in_row))),
            self.tags.valid.eq(reading & self.reads.ready),
            self.reads.valid.eq(reading & self.tags.ready),
            self.reads.payload.eq(Mux(of_source, source_pointer, other_pointer)),
            self.targets.valid.eq(fsm["UNIT"] | (starts_apply & ~job.turns)),
            self.targets.payload.eq(Mux(job.turns, target_pointer, target_row)),
            self.idle.eq(fsm["IDLE"]),
        ]
        return m

    def _rows(self, m: Module, restart: Value, advance: Value, *names: str) -> tuple[LoopNest, list[Value]]:
        """Counts through the rows. Returns the loops and, a cycle behind them, the named row addresses."""
        job = self.job
        counts = {f"{names[0]}_{loop}": job[loop] for loop in ("inner", "outer")}
        nest = LoopNest(m, counts, restart=restart, advance=advance)
        addresses = []
        for name in names:
            outer = nest.offset(
                1, job[f"{name}_outer_step"], self.address, start=job[name], name=f"{name}_outer"
            )
            inner = nest.offset(0, job[f"{name}_inner_step"], self.address, name=f"{name}_inner")
            addresses.append(register(m, outer + inner, self.address, name=f"{name}_row"))
        return nest, addresses

    def _lines(
        self, m: Module, word: Value, starts: Value, steps: Value, last_row: Value
    ) -> tuple[Value, Value]:
        """Follows the lines of a `Turn`'s row. Returns whether `word` ends a line, and whether it is live."""
        job = self.job
        mask = register(m, (1 << job.spread) - 1, len(word), name="line_mask")
        line_ends = state(1)
        lines_left = state(len(job.lines))
        line_live = state(1)
        words = state(len(job.last_words), name="live_words")
        with m.If(starts):
            m.d.sync += [
                line_ends.eq(job.turns & ~mask[0]),
                lines_left.eq(job.lines),
                line_live.eq(job.lines != 0),
                words.eq(Mux(last_row, job.last_words, OCTET)),
            ]
        with m.Elif(steps):
            m.d.sync += line_ends.eq(((word + 1)[: len(word)] | ~mask).all())
            with m.If(line_ends):
                m.d.sync += [lines_left.eq(lines_left - 1), line_live.eq(line_live & (lines_left != 1))]
        return line_ends, line_live & ((word & mask) < words)
