"""Reads the program and the weights ahead of their use."""

from amaranth import Const, Module, Mux, Signal, Value
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out
from amaranth.utils import exact_log2

from bitdial_hw.lib.fsm import OneHot
from bitdial_hw.lib.pipeline import register, require_power_of_two, select, state
from bitdial_hw.lib.streams import Queue, fires
from bitdial_spec.config import Config
from bitdial_spec.errors import BitdialError
from bitdial_spec.hardware import URGENT_BYTES
from bitdial_spec.isa import MEMORY_BITS, Compute

from ..control.instruction_queue import InstructionQueue, has_weights, plane_steps, short_chunks
from ..layouts import COMPUTE, PROGRESS, WORD_BITS, WORD_SHIFT, Layouts, unused_fields
from .bursts import Splitter


class Prefetcher(wiring.Component):
    """Reads runs of memory into a FIFO of `depth` items, each of `width` bits.

    It asks for a burst only when there is room for it, so `arriving` never has to wait. `urgent` is high
    while fewer than URGENT_BYTES are stored or on their way.
    """

    def __init__(self, config: Config, *, width: int, depth: int) -> None:
        self.config, self.layouts, self.width, self.depth = config, Layouts(config), width, depth
        if width not in (WORD_BITS, self.layouts.stream_bits):
            raise BitdialError(f"a prefetcher's width must be a word or a beat of the bus, not {width} bits")
        two_bursts = 2 * self.layouts.burst_words * WORD_BITS // width
        require_power_of_two("a prefetcher's depth", depth, least=two_bursts)
        super().__init__(
            {
                "runs": In(stream.Signature(self.layouts.run)),
                "bursts": Out(stream.Signature(self.layouts.burst)),
                "arriving": In(stream.Signature(width, always_ready=True)),
                "stream": Out(stream.Signature(width)),
                "urgent": Out(1),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        m.submodules.splitter = splitter = Splitter(self.config)
        m.submodules.queue = queue = Queue(self.width, self.depth, always_ready=True)
        wiring.connect(m, wiring.flipped(self.runs), splitter.runs)
        wiring.connect(m, wiring.flipped(self.arriving), queue.i)
        wiring.connect(m, queue.o, wiring.flipped(self.stream))

        words = self.width // WORD_BITS
        # This counts the items that are in the FIFO or have been asked for.
        reserved = Signal(range(self.depth + 1))
        asked = Signal(range(self.layouts.burst_words + 1))
        used = Signal()
        # `reserved` may not yet include the latest burst, so there must be room for two.
        room = register(m, reserved <= self.depth - 2 * self.layouts.burst_words // words)
        m.d.sync += [
            asked.eq(Mux(fires(self.bursts), self.bursts.payload.words_less_one[exact_log2(words) :] + 1, 0)),
            used.eq(fires(self.stream)),
            reserved.eq(reserved + asked - used),
            self.urgent.eq(reserved < URGENT_BYTES * 8 // self.width),
        ]
        m.d.comb += [
            self.bursts.payload.eq(splitter.bursts.payload),
            self.bursts.valid.eq(splitter.bursts.valid & room),
            splitter.bursts.ready.eq(self.bursts.ready & room),
        ]
        return m


class WeightFetcher(wiring.Component):
    """Asks for each tile's table and then its planes, in the order in which the engine uses them.

    At a bit width of n it asks for only the top n planes, which is how a narrow run saves memory traffic.
    Planes lie in memory from the most significant down, and are read from the least significant up.
    It leaves out those that are parked in the scratchpad.
    """

    def __init__(self, config: Config) -> None:
        self.config, self.layouts = config, Layouts(config)
        super().__init__(
            {
                "words": In(stream.Signature(WORD_BITS)),
                "progress": In(PROGRESS),
                "runs": Out(stream.Signature(self.layouts.run)),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        m.submodules.queue = queue = InstructionQueue(COMPUTE, Compute.FETCH_WORDS)
        wiring.connect(m, wiring.flipped(self.words), queue.words)
        m.d.comb += queue.progress.eq(self.progress)
        compute = Signal(COMPUTE)
        m.d.comb += compute.eq(queue.head.payload)
        m.d.comb += [compute[name].eq(value) for name, value in unused_fields(self.config).items()]

        table = state(MEMORY_BITS, name="table_address")
        weights = state(MEMORY_BITS, name="tile_address")
        plane = state(MEMORY_BITS, name="plane_address")
        tiles_left = state(len(compute.tiles))
        step = state(3, name="plane_step")
        offset = Mux(compute.per_width, (compute.planes - 1)[:3] << exact_log2(self.config.columns), 0)
        width_offset = register(m, offset)
        lowest_step = register(m, plane_steps(compute) - 1, 3)
        table_words_less_one = register(
            m, (compute.tile_words << WORD_SHIFT) - 1, exact_log2(self.config.columns)
        )
        # A plane has a size for each number of short chunks that have a pass at it.
        sizes = [
            register(
                m,
                compute.plane_words + count * compute.tail_words,
                len(compute.plane_words) + 2,
                name="plane_size",
            )
            for count in range(3)
        ]
        size = state(len(sizes[0]), name="step_words")
        size_less_one = register(m, size - 1, len(size))
        empty = register(m, size == 0)

        def size_at(step: Value) -> Value:
            return select(short_chunks(compute, step), [*sizes, sizes[-1]])

        fsm = OneHot(m, "IDLE", "WIDTH", "TABLE", "SEEK", "PLANE", "BACK", "NEXT_TILE")
        # Waits for an instruction and, if its weights are an activation, for the stores that write them.
        with fsm.state("IDLE"):
            m.d.sync += [table.eq(compute.tables), weights.eq(compute.weights), tiles_left.eq(compute.tiles)]
            with m.If(queue.head.valid & (queue.released.stores | ~compute.fetch_waits)):
                fsm.go("WIDTH")
        # Moves on to the table for the instruction's bit width.
        with fsm.state("WIDTH"):
            m.d.sync += table.eq(table + width_offset)
            fsm.go("TABLE")
        # Asks for the tile's table.
        with fsm.state("TABLE"):
            m.d.sync += [plane.eq(weights), step.eq(0), size.eq(size_at(Const(0, 3)))]
            with m.If(self.runs.ready & has_weights(compute)):
                fsm.go("SEEK")
            with m.Elif(self.runs.ready):
                fsm.go("NEXT_TILE")
        # Steps forward, a plane a cycle, to the least significant plane in use. That saves a multiplier.
        with fsm.state("SEEK"):
            with m.If(lowest_step < compute.parked):
                fsm.go("NEXT_TILE")
            with m.Elif(step == lowest_step):
                fsm.go("PLANE")
            with m.Else():
                m.d.sync += [plane.eq(plane + size), step.eq(step + 1), size.eq(size_at(step + 1))]
        # Asks for a plane, unless no chunk has a pass at it.
        with fsm.state("PLANE"):
            with m.If(self.runs.ready | empty):
                m.d.sync += [step.eq(step - 1), size.eq(size_at(step - 1))]
                with m.If(step == compute.parked):
                    fsm.go("NEXT_TILE")
                with m.Else():
                    fsm.go("BACK")
        # Steps back towards the most significant plane.
        with fsm.state("BACK"):
            m.d.sync += plane.eq(plane - size)
            fsm.go("PLANE")
        # Moves on to the next tile, or to the next instruction after the last tile.
        with fsm.state("NEXT_TILE"):
            m.d.sync += [
                table.eq(table + compute.tables_tile_step),
                weights.eq(weights + compute.weights_tile_step),
                tiles_left.eq(tiles_left - 1),
            ]
            with m.If(tiles_left == 1):
                m.d.comb += queue.head.ready.eq(1)
                fsm.go("IDLE")
            with m.Else():
                fsm.go("TABLE")

        # Runs are forced to whole beats, so that a misaligned program cannot break the rules of the bus.
        odd = self.layouts.stream_words - 1
        wants_table = fsm["TABLE"]
        m.d.comb += [
            self.runs.valid.eq(wants_table | (fsm["PLANE"] & ~empty)),
            self.runs.payload.memory.eq(Mux(wants_table, table, plane) & ~odd),
            self.runs.payload.words_less_one.eq(Mux(wants_table, table_words_less_one, size_less_one) | odd),
        ]
        return m
