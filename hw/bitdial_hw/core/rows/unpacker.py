"""Turns the words that have been read into beats of four fine values."""

from amaranth import Cat, Const, Module, Mux, Signal, Value
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from bitdial_hw.lib.pipeline import delay, less, register, split, state, wire
from bitdial_hw.lib.streams import fires

from ..layouts import WORD_BITS
from .layouts import BEAT, FINE, JOB, KINDS, LANES, OCTET, QUEUE_DEPTH, STATISTIC, TAG


class Unpacker(wiring.Component):
    """Is the last place where a word can wait. What follows it never stalls.

    A phase opens when what it needs is there: its row's statistic, or the sums or the turner, which `freed`
    hands back. A beat then leaves in each cycle in which there is room for its result.
    `current` is the statistic of the `beat` beside it.
    """

    WORD_LAG = 1
    """The cycles from `beat` to its `word`, in which padding has been replaced."""
    VALUES_LAG = 3

    def __init__(self) -> None:
        super().__init__(
            {
                "job": In(JOB),
                "tags": In(stream.Signature(TAG)),
                "words": In(stream.Signature(WORD_BITS)),
                "statistics": In(stream.Signature(STATISTIC)),
                "freed": In(1),
                "result_taken": In(1),
                "opens_sums": Out(1),
                "beat": Out(BEAT),
                "current": Out(STATISTIC),
                "word": Out(WORD_BITS),
                "values": Out(FINE).array(LANES),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        job, tag, beat = self.job, self.tags.payload, self.beat
        is_open = Signal()
        room = Signal()
        second = Signal()
        leaves = wire(m, self.words.valid & is_open & room)
        finishes = tag.whole | second
        # A word's tag is queued before it is read, so the tag is there whenever the word is.
        m.d.comb += [port.ready.eq(leaves & finishes) for port in (self.tags, self.words)]
        with m.If(leaves):
            m.d.sync += [second.eq(~finishes), is_open.eq(~(finishes & tag.ends))]

        free = Signal(init=1)
        borrows = tag.gather | tag.turn
        needs_statistic = job.by_row & (tag.apply | tag.companion)
        opens = wire(
            m, ~is_open & self.tags.valid & (free | ~borrows) & (self.statistics.valid | ~needs_statistic)
        )
        with m.If(opens):
            m.d.sync += is_open.eq(1)
        m.d.sync += [
            free.eq(self.freed | (free & ~(opens & borrows))),
            self.opens_sums.eq(opens & tag.gather),
            self.statistics.ready.eq(job.pools | (opens & needs_statistic)),
        ]
        current = state(STATISTIC)
        with m.If(fires(self.statistics)):
            m.d.sync += current.eq(self.statistics.payload)
        m.d.comb += self.current.eq(current)

        upper = tag.upper | second
        half_live = Mux(upper, tag.live[LANES:], tag.live[:LANES])
        m.d.sync += [beat[kind].eq(leaves & tag[kind]) for kind in KINDS]
        m.d.sync += [
            beat.upper.eq(upper),
            beat.first.eq(tag.first),
            beat.ends.eq(finishes & tag.ends),
            beat.live.eq(half_live),
        ]
        # This counts the results that are queued or on their way. Three beats can leave before one shows in
        # `room`, and a queue holds two items beyond its depth.
        reserved = Signal(range(2 * QUEUE_DEPTH))
        emits = beat.turn | (beat.apply & (beat.upper | job.target_int16))
        m.d.sync += [reserved.eq(reserved + emits - self.result_taken), room.eq(reserved < QUEUE_DEPTH - 1)]

        int16 = register(m, tag.int16, name="word_is_int16")
        live_bytes = register(m, Mux(tag.int16, Cat(live.replicate(2) for live in half_live), tag.live))
        self._values(m, self._masked(m, live_bytes), delay(m, int16, 1), beat)
        return m

    def _masked(self, m: Module, live_bytes: Value) -> list[Value]:
        """Returns the word's bytes. Those that are not live get a value that no statistic notices."""
        job = self.job
        filler = register(m, Mux(job.turns, job.blank, Mux(job.centres, -128, job.other_zero)), 8)
        low_filler = register(m, Mux(job.other_int16 & ~job.turns, 0, filler))
        raw_word = register(m, self.words.payload, name="raw_word")
        fillers = [low_filler, filler] * (OCTET // 2)
        word = register(
            m, Cat(map(Mux, live_bytes, split(raw_word, 8), fillers, strict=True)), name="masked_word"
        )
        m.d.comb += self.word.eq(word)
        return split(word, 8)

    def _values(self, m: Module, codes: list[Value], int16: Value, beat: data.View) -> None:
        """Gives each lane its value. EXP and SCALE gather two int8 codes a lane, as their maximum or sum."""
        job = self.job
        gather, upper = (register(m, beat[name], name=f"word_{name}") for name in ("gather", "upper"))
        adds = register(m, gather & job.scale)
        int16 = delay(m, int16, 1)
        later = split(delay(m, self.word, 1), 8)
        for lane, value in enumerate(self.values):
            low, high = codes[lane], codes[lane + LANES]
            higher = less(low.as_signed(), high.as_signed())
            takes_high = register(m, Mux(gather & job.exp, higher, upper), name=f"takes_high_{lane}")
            pair_sum = register(m, low + high, name=f"pair_sum_{lane}")
            code = Cat(Const(0, 8), Mux(takes_high, later[lane + LANES], later[lane]))
            chosen = Mux(adds, pair_sum, Mux(int16, Cat(later[2 * lane : 2 * lane + 2]), code))
            m.d.comb += value.eq(register(m, chosen, name=f"value_{lane}"))
