"""The whole row unit. It only connects the parts; docs/architecture.md has a diagram."""

from amaranth import Module, Mux, ResetSignal, Signal
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out, connect, flipped

from bitdial_hw.lib.clock_gate import clocked_after
from bitdial_hw.lib.pipeline import delay, register
from bitdial_hw.lib.streams import Queue, fires
from bitdial_spec.config import Config
from bitdial_spec.isa import Row

from ..control.instruction_queue import InstructionQueue
from ..layouts import PROGRESS, WORD_BITS, Layouts
from .layouts import QUEUE_DEPTH, ROW, TAG, decode
from .mapper import Mapper
from .sequencer import Sequencer
from .statistics import Statistics
from .sums import Sums
from .turner import Turner
from .unpacker import Unpacker
from .writer import Writer


class RowEngine(wiring.Component):
    """Runs `instruction` when `released` rises, and pulses `done` when all that it writes is in place.

    `busy` is high in the cycles in which a word arrives, for the watchdog.
    """

    def __init__(self, config: Config) -> None:
        self.layouts = Layouts(config)
        super().__init__(
            {
                "instruction": In(ROW),
                "released": In(1),
                "port": Out(self.layouts.row_port),
                "busy": Out(1),
                "done": Out(1),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        m.submodules.sequencer = sequencer = Sequencer(self.layouts.address)
        m.submodules.writer = writer = Writer(self.layouts.row_request)
        # No more words are read than there is room for their tags.
        m.submodules.tags = tags = Queue(TAG, QUEUE_DEPTH)
        m.submodules.words = words = Queue(WORD_BITS, QUEUE_DEPTH, always_ready=True)
        m.submodules.unpacker = unpacker = Unpacker()
        m.submodules.mapper = mapper = Mapper()
        m.submodules.sums = sums = Sums()
        m.submodules.statistics = statistics = Statistics()
        m.submodules.turner = turner = Turner()
        for source, sink in (
            (sequencer.reads, writer.reads),
            (sequencer.targets, writer.targets),
            (sequencer.tags, tags.i),
            (writer.requests, flipped(self.port.requests)),
            (tags.o, unpacker.tags),
            (words.o, unpacker.words),
            (sums.sums, statistics.sums),
            (statistics.statistics, unpacker.statistics),
        ):
            connect(m, source, sink)

        job = decode(m, self.instruction)
        steady = delay(m, self.released, Sequencer.SETUP_CYCLES, reset=True)
        start = delay(m, steady & ~delay(m, steady, 1, reset=True), 1, reset=True, name="start")
        parts = sequencer, writer, unpacker, mapper, sums, statistics, turner
        m.d.comb += [part.job.eq(job) for part in parts]
        for source, sink, names in (
            (unpacker, mapper, ("beat", "current", "word")),
            (unpacker, turner, ("beat", "word")),
            (mapper, sums, ("gathered", "closes")),
            (writer, unpacker, ("result_taken",)),
        ):
            m.d.comb += [getattr(sink, name).eq(getattr(source, name)) for name in names]
        for inputs, outputs in (
            (mapper.values, unpacker.values),
            (sums.differences, mapper.differences),
            (sums.squares, mapper.squares),
        ):
            m.d.comb += [port.eq(value) for port, value in zip(inputs, outputs, strict=True)]
        result = register(m, Mux(job.turns, turner.results.payload, mapper.results.payload))
        m.d.sync += [
            self.busy.eq(self.port.answered),
            writer.results.valid.eq(turner.results.valid | mapper.results.valid),
        ]
        m.d.comb += [
            sequencer.start.eq(start),
            mapper.start.eq(start),
            words.i.valid.eq(self.busy),
            words.i.payload.eq(register(m, self.port.answer, name="answer")),
            sums.opens.eq(unpacker.opens_sums),
            unpacker.freed.eq(sums.freed | turner.freed),
            writer.results.payload.eq(result),
            writer.written.eq(self.port.written),
        ]

        running = Signal()
        pooled = Mux(job.hold, sums.freed, fires(statistics.statistics))
        finishes = running & Mux(job.pools, pooled, sequencer.idle & writer.drained)
        m.d.sync += [running.eq(start | (running & ~finishes)), self.done.eq(finishes)]
        return m


class RowUnit(wiring.Component):
    """The row queue and its engine. With `fast`, each is clocked only while it has work."""

    def __init__(self, config: Config, *, fast: bool) -> None:
        self.config, self.fast = config, fast
        super().__init__(
            {
                "words": In(stream.Signature(WORD_BITS)),
                "progress": In(PROGRESS),
                "port": Out(Layouts(config).row_port),
                "busy": Out(1),
                "done": Out(1),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        queue, engine = InstructionQueue(ROW, Row.WORDS), RowEngine(self.config)
        connect(m, flipped(self.words), queue.words)
        connect(m, engine.port, flipped(self.port))
        m.d.comb += [
            queue.progress.eq(self.progress),
            queue.head.ready.eq(engine.done),
            engine.instruction.eq(queue.head.payload),
            engine.released.eq(queue.head.valid & queue.all_released),
            self.busy.eq(engine.busy),
            self.done.eq(engine.done),
        ]
        for name, part, wake in (
            ("queue", queue, self.words.valid | register(m, queue.head.valid, name="has_head")),
            ("engine", engine, engine.released),
        ):
            # An instruction that is already queued is in `head` within this many cycles.
            gated = clocked_after(m, part, wake | ResetSignal(), 2 * Row.WORDS) if self.fast else part
            m.submodules[name] = gated
        return m
