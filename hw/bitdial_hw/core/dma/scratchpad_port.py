"""The on-chip end of loads and stores."""

from amaranth import Cat, Module, Mux, Signal, Value
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out
from amaranth.utils import exact_log2

from bitdial_hw.lib.pipeline import delay, register, select, split, state
from bitdial_hw.lib.streams import Skid, fires
from bitdial_spec.config import WORD_BYTES, Config
from bitdial_spec.isa import LOOKUP_SETS, TRACE_WORDS

from ..engine.scratchpad import Scratchpad
from ..layouts import LOOKUP_WRITE, WORD_BITS, Layouts
from .write_master import buffered_words

UNCOUNTED_STEPS = 2
"""A step takes three cycles to show in `room`, so this many more steps can follow the one that clears it."""


class ScratchpadPort(wiring.Component):
    """Writes loaded words to the scratchpad or the lookup memory, and reads the words of store bursts.

    Loads have priority at the scratchpad, because a waiting load holds up the read channel. `load_done`
    pulses when an instruction's last word has been written. Reads of parked weights get the cycles that loads
    and stores leave, and the row unit, if there is one, gets the rest.
    """

    def __init__(self, config: Config) -> None:
        self.config = config
        self.layouts = layouts = Layouts(config)
        super().__init__(
            {
                "loaded_words": In(stream.Signature(layouts.loaded_word)),
                "load_done": Out(1),
                "lookup_write": Out(LOOKUP_WRITE),
                "access": Out(stream.Signature(layouts.access)),
                "read_data": In(WORD_BITS),
                "records": In(stream.Signature(TRACE_WORDS * WORD_BITS)),
                "stores": In(stream.Signature(layouts.burst)),
                "bursts": Out(stream.Signature(layouts.burst)),
                "words": Out(stream.Signature(WORD_BITS, always_ready=True)),
                "word_sent": In(1),
                "parked": In(layouts.parked_port),
                **({"rows": In(layouts.row_port)} if config.transformers else {}),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        layout = data.StructLayout(
            {"access": self.layouts.access, **dict.fromkeys(("lookup", "last", "row", "parked"), 1)}
        )
        m.submodules.skid = skid = Skid(layout)
        reading = fires(self.access) & ~self.access.payload.write
        reads = self._gather(m, reading & ~skid.o.payload.row & ~skid.o.payload.parked)
        load, request = self.loaded_words, skid.i.payload
        parked, transferring = self.parked.addresses, load.valid | reads.valid
        address = parked.payload
        if self.config.transformers:
            address = Mux(parked.valid, address, self.rows.requests.payload.address)
        address = Mux(load.valid, load.payload.chip, Mux(reads.valid, reads.payload, address))
        parked_read = reading & skid.o.payload.parked
        m.d.comb += [
            skid.i.valid.eq(transferring | parked.valid),
            load.ready.eq(skid.i.ready),
            reads.ready.eq(skid.i.ready & ~load.valid),
            parked.ready.eq(skid.i.ready & ~transferring),
            request.parked.eq(~transferring & parked.valid),
            self.parked.answered.eq(
                delay(m, parked_read, Scratchpad.READ_LATENCY, reset=True, name="parked_read")
            ),
            self.parked.answer.eq(self.read_data),
            request.access.address.eq(address),
            request.access.bank.eq(1 << address[: exact_log2(self.config.banks)]),
            request.access.write.eq(load.valid),
            request.access.data.eq(load.payload.data),
            request.lookup.eq(load.valid & load.payload.lookup),
            request.last.eq(load.valid & load.payload.last),
        ]
        if self.config.transformers:
            self._serve_rows(m, skid, ~transferring & ~parked.valid, reading)

        request = skid.o.payload
        written = self._write_lookup(m, skid.o.valid & request.lookup, request.access)
        m.d.comb += [
            self.access.payload.eq(request.access),
            self.access.valid.eq(skid.o.valid & ~request.lookup),
            skid.o.ready.eq(Mux(request.lookup, written, self.access.ready)),
        ]
        m.d.sync += self.load_done.eq(fires(skid.o) & request.last & ~request.row)
        return m

    def _serve_rows(self, m: Module, skid: Skid, unused: Value, reading: Value) -> None:
        """Lets the row unit's request into `skid` while the port is `unused`, and answers it."""
        rows, request, granted = self.rows.requests, skid.i.payload, skid.o.payload
        m.d.comb += rows.ready.eq(skid.i.ready & unused)
        with m.If(~self.loaded_words.valid):
            m.d.comb += request.access.data.eq(rows.payload.data)
        with m.If(unused):
            m.d.comb += [
                skid.i.valid.eq(rows.valid),
                request.access.write.eq(rows.payload.write),
                request.last.eq(rows.payload.last),
                request.row.eq(1),
            ]
        answered = delay(m, reading & granted.row, Scratchpad.READ_LATENCY, reset=True, name="row_read")
        m.d.comb += [self.rows.answered.eq(answered), self.rows.answer.eq(self.read_data)]
        m.d.sync += self.rows.written.eq(fires(self.access) & granted.last & granted.row)

    def _write_lookup(self, m: Module, valid: Value, word: data.View) -> Value:
        """Writes a word to the lookup memory, a row a cycle. Returns whether this cycle writes its last row.

        A word of a single table fills eight rows, and a word of a set two, so either loads in 256 cycles.
        """
        write, of_set = self.lookup_write, word.address[exact_log2(LOOKUP_SETS)]
        rows = split(word.data, len(write.entries))
        step = Signal(range(WORD_BYTES), name="lookup_step")
        row = step[: exact_log2(len(rows))]
        # This is a register, because the load's handshake depends on it.
        last = Signal(name="lookup_last_step")
        with m.If(valid):
            m.d.sync += [
                step.eq(Mux(last, 0, step + 1)),
                last.eq(step == Mux(of_set, len(rows) - 2, WORD_BYTES - 2)),
            ]
        entries = select(row, rows)
        # A single table takes the place of a set's first, and nothing reads the rest of its rows.
        first = Mux(of_set, entries[:8], select(step, split(word.data, 8)))
        m.d.sync += [
            write.enable.eq(valid),
            write.address.eq(Mux(of_set, Cat(row, word.address), Cat(step, word.address))),
            write.entries.eq(Cat(first, entries[8:])),
        ]
        return last

    def _gather(self, m: Module, issued: Value) -> stream.Interface:
        """Steps through the words of each store burst, and sends them to the write master.

        The words come from the scratchpad or from a trace record. Returns the scratchpad addresses to read.
        `issued` says when the scratchpad takes one of them.
        """
        reads = stream.Signature(self.layouts.address).create(path=("reads",))
        active = Signal()
        from_trace = state(1)
        address = state(self.layouts.address)
        words_left = state(len(self.stores.payload.words_less_one))
        m.d.comb += [
            self.bursts.payload.eq(self.stores.payload),
            self.bursts.valid.eq(self.stores.valid & ~active),
            self.stores.ready.eq(self.bursts.ready & ~active),
        ]

        capacity = buffered_words(self.config)
        # This counts the words that are in the write master's buffer or on their way to it.
        reserved = Signal(range(capacity + 1))
        unanswered = Signal(4)
        room = register(m, reserved < capacity - UNCOUNTED_STEPS)
        answered = delay(m, issued, Scratchpad.READ_LATENCY, reset=True, name="read_issued")
        # A trace record waits for earlier scratchpad reads, which its words would otherwise overtake.
        sending_record = Signal()
        m.d.sync += sending_record.eq(
            ~sending_record & active & room & from_trace & self.records.valid & (unanswered == 0)
        )
        record_word = Signal(range(TRACE_WORDS))
        steps = fires(reads) | sending_record
        m.d.comb += [
            reads.payload.eq(address),
            reads.valid.eq(active & room & ~from_trace),
            self.records.ready.eq(sending_record & record_word.all()),
        ]
        m.d.sync += [
            reserved.eq(reserved + delay(m, steps, 1, reset=True, name="step") - self.word_sent),
            unanswered.eq(unanswered + fires(reads) - answered),
            record_word.eq(record_word + sending_record),
            self.words.valid.eq(answered | sending_record),
        ]
        word = Mux(answered, self.read_data, select(record_word, split(self.records.payload, WORD_BITS)))
        m.d.comb += self.words.payload.eq(register(m, word, name="store_word"))

        with m.If(~active):
            burst = self.stores.payload
            m.d.sync += [
                active.eq(fires(self.stores)),
                from_trace.eq(burst.lookup_or_trace),
                address.eq(burst.chip),
                words_left.eq(burst.words_less_one),
            ]
        with m.Elif(steps):
            m.d.sync += [active.eq(words_left != 0), address.eq(address + 1), words_left.eq(words_left - 1)]
        return reads
