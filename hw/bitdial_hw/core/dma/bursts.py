"""Turns transfer instructions into runs of consecutive words, and runs into AXI bursts."""

from amaranth import Cat, Const, Module, Mux, Signal
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from bitdial_hw.lib.fsm import OneHot
from bitdial_hw.lib.loop_nest import LoopNest
from bitdial_hw.lib.pipeline import state
from bitdial_hw.lib.streams import fires
from bitdial_spec.config import Config
from bitdial_spec.isa import MEMORY_BITS, Opcode, Transfer

from ..control.instruction_queue import InstructionQueue
from ..layouts import PROGRESS, TRANSFER, WORD_BITS, Layouts


class Splitter(wiring.Component):
    """Cuts runs into bursts, at every multiple of the longest burst, so that none crosses a 4 KiB boundary.

    Each burst takes two cycles.
    """

    def __init__(self, config: Config) -> None:
        self.layouts = Layouts(config)
        super().__init__(
            {
                "runs": In(stream.Signature(self.layouts.run)),
                "bursts": Out(stream.Signature(self.layouts.burst)),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        run = state(self.layouts.run)
        burst = self.bursts.payload
        bits = len(burst.words_less_one)
        words_less_one = state(bits)
        ends_run = state(1)
        m.d.comb += [
            burst.memory.eq(run.memory),
            burst.chip.eq(run.chip),
            burst.words_less_one.eq(words_less_one),
            burst.lookup_or_trace.eq(run.lookup_or_trace),
            burst.last.eq(run.last & ends_run),
        ]
        # This is the number of words up to the next boundary, less one.
        room = ~run.memory[:bits]
        fits = ~run.words_less_one[bits:].any() & (run.words_less_one[:bits] <= room)
        fsm = OneHot(m, "IDLE", "MEASURE", "OFFER")
        # Waits for a run.
        with fsm.state("IDLE"):
            m.d.comb += self.runs.ready.eq(1)
            m.d.sync += run.eq(self.runs.payload)
            with m.If(self.runs.valid):
                fsm.go("MEASURE")
        # Decides whether the next burst ends with the run or at the next boundary.
        with fsm.state("MEASURE"):
            m.d.sync += [words_less_one.eq(Mux(fits, run.words_less_one, room)), ends_run.eq(fits)]
            fsm.go("OFFER")
        # Offers the burst, and cuts it off the front of the run when it is taken.
        with fsm.state("OFFER"):
            m.d.comb += self.bursts.valid.eq(1)
            with m.If(self.bursts.ready):
                # This is -(words_less_one + 1), which in two's complement is only an inversion.
                minus_length = Cat(~words_less_one, Const(1, 1)).as_signed()
                m.d.sync += [
                    run.memory.eq(Cat(Const(0, bits), run.memory[bits:] + 1)),
                    run.chip.eq(run.chip - minus_length),
                    run.words_less_one.eq(run.words_less_one + minus_length),
                ]
                with m.If(ends_run):
                    fsm.go("IDLE")
                with m.Else():
                    fsm.go("MEASURE")
        return m


class TransferQueue(wiring.Component):
    """The load queue or the store queue. It turns each transfer into bursts, once its waits are over.

    `other` names the other of the two.
    """

    def __init__(self, config: Config, *, other: str) -> None:
        self.config, self.layouts, self.other = config, Layouts(config), other
        super().__init__(
            {
                "words": In(stream.Signature(WORD_BITS)),
                "progress": In(PROGRESS),
                "bursts": Out(stream.Signature(self.layouts.burst)),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        m.submodules.queue = queue = InstructionQueue(TRANSFER, Transfer.WORDS, transfers=self.other)
        m.submodules.splitter = splitter = Splitter(self.config)
        wiring.connect(m, wiring.flipped(self.words), queue.words)
        wiring.connect(m, splitter.bursts, wiring.flipped(self.bursts))

        transfer, run = queue.head.payload, splitter.runs.payload
        walking = Signal()
        # The splitter is busy for two cycles after it takes a run, so the loops can advance a cycle late.
        taken = Signal()
        m.d.sync += taken.eq(fires(splitter.runs))
        nest = LoopNest(
            m, {"inner": transfer.inner, "outer": transfer.outer}, restart=~walking, advance=taken
        )
        m.d.sync += walking.eq(queue.head.valid & queue.all_released & ~queue.head.ready)
        for side, width in (("memory", MEMORY_BITS), ("chip", self.layouts.address)):
            outer = nest.offset(
                1, transfer[f"{side}_outer_step"], width, start=transfer[side], name=f"{side}_outer"
            )
            inner = nest.offset(0, transfer[f"{side}_inner_step"], width, name=f"{side}_inner")
            m.d.comb += run[side].eq(outer + inner)
        m.d.comb += [
            queue.progress.eq(self.progress),
            queue.head.ready.eq(taken & nest.ending()),
            splitter.runs.valid.eq(walking),
            run.words_less_one.eq((transfer.run - 1)[: len(transfer.run)]),
            run.lookup_or_trace.eq(
                (transfer.opcode == Opcode.LOAD_LOOKUP) | (transfer.opcode == Opcode.TRACE)
            ),
            run.last.eq(nest.ending()),
        ]
        return m
