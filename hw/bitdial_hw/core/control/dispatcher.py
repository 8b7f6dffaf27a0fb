"""Copies each instruction of the program to the queue that runs it."""

from amaranth import Cat, Module, Mux, Signal
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out
from amaranth.utils import exact_log2

from bitdial_hw.lib.fsm import OneHot
from bitdial_hw.lib.pipeline import ram, register, select, split, state
from bitdial_hw.lib.streams import fires
from bitdial_spec.config import Config
from bitdial_spec.isa import MEMORY_BITS, Compute, Opcode, Row, Transfer
from bitdial_spec.layers import WIDTHS
from bitdial_spec.registers import MAX_LAYERS, WIDTHS_PER_REGISTER, Fault

from ..dma.axi import FAULT
from ..layouts import COMPUTE, WORD_BITS, Layouts

PROGRAM = data.StructLayout({"start": MEMORY_BITS, "words": MEMORY_BITS})
WIDTHS_WRITE = data.StructLayout(
    {"enable": 1, "index": range(MAX_LAYERS // WIDTHS_PER_REGISTER), "widths": 32}
)
QUEUES = ("loads", "stores", "computes", "fetches", "rows")


class Dispatcher(wiring.Component):
    """Asks for the program when it leaves reset, and copies each instruction to its queue.

    A compute instruction leaves with its bit width filled in, and its first words also go to the weight
    fetcher. `dispatched` pulses for each instruction, and `finished` rises after the last. ROW is illegal
    in a core without `transformers`.
    """

    def __init__(self, config: Config) -> None:
        self.transformers = config.transformers
        super().__init__(
            {
                "program": In(PROGRAM),
                "widths_write": In(WIDTHS_WRITE),
                "runs": Out(stream.Signature(Layouts(config).run)),
                "words": In(stream.Signature(WORD_BITS)),
                **{queue: Out(stream.Signature(WORD_BITS)) for queue in QUEUES},
                "dispatched": Out(1),
                "finished": Out(1),
                "fault": Out(FAULT),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        position = Signal(MEMORY_BITS)
        at_end = register(m, position == self.program.words)
        head = Signal(COMPUTE)
        m.d.comb += head.eq(self.words.payload)
        planes = register(m, Mux(head.planes == 0, self._width(m, head.layer), head.planes))
        is_load = register(m, head.opcode.matches(Opcode.LOAD, Opcode.LOAD_LOOKUP))
        is_store = register(m, head.opcode.matches(Opcode.STORE, Opcode.TRACE))
        is_compute = register(m, head.opcode == Opcode.COMPUTE)
        is_row = register(m, (head.opcode == Opcode.ROW) & self.transformers)

        # One register feeds all the queues. `pending` has a bit for each queue that has yet to take the word.
        word = state(WORD_BITS)
        pending = Signal(len(QUEUES))
        queues = [getattr(self, name) for name in QUEUES]
        for queue, valid in zip(queues, pending, strict=True):
            m.d.comb += [queue.payload.eq(word), queue.valid.eq(valid)]
        waiting = pending & ~Cat(queue.ready for queue in queues)
        m.d.sync += pending.eq(waiting)

        targets = state(len(QUEUES))
        words_left = state(range(Compute.WORDS))
        first_word = state(1)
        filled = Signal(COMPUTE)
        m.d.comb += [filled.eq(head), filled.planes.eq(Mux(first_word, planes, head.planes))]
        m.d.comb += [
            self.runs.payload.memory.eq(self.program.start),
            self.runs.payload.words_less_one.eq(self.program.words - 1),
        ]

        with m.If(~waiting.any()):
            m.d.sync += word.eq(filled)

        fsm = OneHot(m, "ASK", "HEAD", "READ_WIDTH", "PICK_WIDTH", "DECODE", "COPY", "ILLEGAL")
        # Asks the prefetcher for the whole program.
        with fsm.state("ASK"):
            m.d.comb += self.runs.valid.eq(~at_end)
            with m.If(self.runs.ready):
                fsm.go("HEAD")
        # Waits for an instruction's first word, and stays here after the last instruction.
        with fsm.state("HEAD"):
            m.d.comb += self.finished.eq(at_end)
            m.d.sync += self.fault.word.eq(self.program.start + position)
            with m.If(self.words.valid):
                fsm.go("READ_WIDTH")
        # Waits while the WIDTHS register of the instruction's layer is read.
        with fsm.state("READ_WIDTH"):
            fsm.go("PICK_WIDTH")
        # Waits while the layer's four bits are picked from that register.
        with fsm.state("PICK_WIDTH"):
            fsm.go("DECODE")
        # Checks the opcode and the bit width, and chooses the queues.
        with fsm.state("DECODE"):
            m.d.sync += [first_word.eq(0), words_left.eq(Transfer.WORDS - 1)]
            m.d.sync += targets.eq(Cat(is_load, is_store, is_compute, is_compute, is_row))
            m.d.comb += self.dispatched.eq(1)
            with m.If(is_load | is_store):
                fsm.go("COPY")
            with m.Elif(is_row):
                m.d.sync += words_left.eq(Row.WORDS - 1)
                fsm.go("COPY")
            with m.Elif(is_compute & (planes >= 1) & (planes <= max(WIDTHS))):
                m.d.sync += [first_word.eq(1), words_left.eq(Compute.WORDS - 1)]
                fsm.go("COPY")
            with m.Else():
                fsm.go("ILLEGAL")
        # Passes the instruction's words on, one a cycle if the queues have room.
        with fsm.state("COPY"):
            m.d.comb += self.words.ready.eq(~waiting.any())
            with m.If(fires(self.words)):
                m.d.sync += [
                    pending.eq(targets),
                    first_word.eq(0),
                    words_left.eq(words_left - 1),
                    position.eq(position + 1),
                ]
                with m.If(words_left == Compute.WORDS - Compute.FETCH_WORDS):
                    m.d.sync += targets[QUEUES.index("fetches")].eq(0)
                with m.If(words_left == 0):
                    fsm.go("HEAD")
            # The program ends in the middle of this instruction.
            with m.Elif(at_end):
                fsm.go("ILLEGAL")
        # Reports the fault until the controller halts the run.
        with fsm.state("ILLEGAL"):
            m.d.comb += self.fault.code.eq(Fault.ILLEGAL_INSTRUCTION)
        return m

    def _width(self, m: Module, layer: Signal) -> Signal:
        """Returns a layer's bit width from the WIDTHS registers, two cycles later."""
        m.submodules.widths = memory = ram(32, MAX_LAYERS // WIDTHS_PER_REGISTER)
        read, write = memory.read_port(), memory.write_port()
        m.d.comb += [
            write.en.eq(self.widths_write.enable),
            write.addr.eq(self.widths_write.index),
            write.data.eq(self.widths_write.widths),
            read.addr.eq(layer[exact_log2(WIDTHS_PER_REGISTER) :]),
        ]
        widths_word = register(m, read.data)
        return select(layer, split(widths_word, 4))
