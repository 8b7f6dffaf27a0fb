"""The outer loops of a compute instruction, which produce one pass at a time."""

from amaranth import Cat, Module, Mux, Signal, Value
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out
from amaranth.utils import exact_log2

from bitdial_hw.lib.fsm import OneHot
from bitdial_hw.lib.loop_nest import LoopNest
from bitdial_hw.lib.pipeline import register, select, state
from bitdial_hw.lib.streams import fires
from bitdial_spec.config import WORD_BYTES, Config
from bitdial_spec.isa import Compute, Mode

from ..control.instruction_queue import has_weights
from ..layouts import (
    COMPUTE,
    QUARTERS,
    REQUANTIZATION,
    TILE_SLOTS,
    WORD_SHIFT,
    Layouts,
    record_layout,
    unused_fields,
)
from .parked_reader import ParkedReader
from .plane_steps import PlaneSteps

COPIED = (
    *("height", "width", "source_y_step", "source_x_step", "row_words", "rows", "row_stride"),
    *("target_y_step", "target_x_step", "residual_y_step", "residual_x_step"),
    *("wide", "int16", "int16_residual"),
)
"""The instruction's fields that the pixel walker gets unchanged."""
CHUNK, KERNEL_COLUMN, KERNEL_ROW, PLANE, TILE = range(5)
"""The loops, from the innermost out. A chunk is the part of a run that fits in one window."""


def pass_layout(config: Config) -> data.StructLayout:
    """Returns the layout of all that a pass needs, so that the sequencer can move on while it runs."""
    layouts = Layouts(config)
    most_words = 4 * config.tile_words
    return data.StructLayout(
        {
            **record_layout(Compute, *COPIED, "column").members,
            "row": COMPUTE["row"].width + 1,
            "source": layouts.address,
            "target": layouts.address,
            "residual": layouts.address,
            "operation": layouts.operation,
            "in_run": config.banks,  # a bit for each word of the window that lies in the run
            "output_words": range(most_words + 1),  # written for each pixel; 0 before the last pass
            "beats": range(max(2, most_words * WORD_BYTES // config.lanes) + 1),  # cycles a pixel
            "reads_residual": 1,
            "slot": exact_log2(TILE_SLOTS),
            "has_weights": 1,
            "last": 1,
            "trace": 1,
        }
    )


class PassSequencer(wiring.Component):
    """Steps through tiles, planes and kernel positions. For each pass it sends the weights, and then the
    pass.

    A pass's payload is ready four cycles after the one before was taken. That is soon enough, because the
    pixel walker leaves SHORTEST_PASS cycles between passes. `blocked` is high while an instruction waits for
    `released`.
    """

    def __init__(self, config: Config) -> None:
        self.config, self.layouts = config, Layouts(config)
        self.compute = Signal(COMPUTE, name="compute")
        super().__init__(
            {
                "instructions": In(stream.Signature(COMPUTE)),
                "released": In(1),
                "stream": In(stream.Signature(self.layouts.stream_bits)),
                "parked": Out(self.layouts.parked_port),
                "weights": Out(self.layouts.weights),
                "requantization": Out(REQUANTIZATION),
                "passes": Out(stream.Signature(pass_layout(config))),
                "blocked": Out(1),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        compute, config = self.compute, self.config
        m.d.comb += compute.eq(self.instructions.payload)
        m.d.comb += [compute[name].eq(value) for name, value in unused_fields(config).items()]
        conv = register(m, compute.mode == Mode.CONV)
        restart = Signal()
        advance = Signal()
        steps = PlaneSteps(m, compute, config)
        counts = {
            "chunk": steps.chunks,
            "kernel_column": compute.kernel_width,
            "kernel_row": compute.kernel_height,
            "plane": steps.count,
            "tile": compute.tiles,
        }
        nest = LoopNest(m, counts, restart=restart, advance=advance)
        steps.follow(restart, advance, nest.ending(PLANE), nest.last[PLANE])
        taps = Mux(nest.last[KERNEL_COLUMN], compute.last_taps, compute.taps)

        index = Signal(range(config.columns), name="word_index")
        slot = Signal(range(TILE_SLOTS))
        # A table has a word for each channel of the tile. These are the last indices of the stream's items.
        table_words = compute.tile_words << WORD_SHIFT
        table_end = register(m, (table_words >> exact_log2(self.layouts.stream_words)) - 1, len(index))
        item_bits = exact_log2(config.stream_bytes)
        weights_end = [
            register(
                m,
                (Mux(conv, config.block_bytes, count * config.columns) >> item_bits) - 1,
                len(index),
                name="weights_end",
            )
            for count in (compute.taps, compute.last_taps)
        ]
        weighted = register(m, has_weights(compute))

        word = Signal(self.layouts.weights)
        m.d.comb += [
            word.index.eq(index),
            word.planes.eq(compute.planes),
            word.slot.eq(slot),
            self.weights.eq(register(m, word)),
            self.requantization.eq(Cat(compute[name] for name in REQUANTIZATION.members)),
            self.blocked.eq(self.instructions.valid & ~self.released),
        ]

        def send(arrives: Value, end: Value, then: str) -> None:
            """Counts the items that arrive up to index `end`, and then goes to another state."""
            with m.If(arrives):
                m.d.sync += index.eq(index + 1)
                with m.If(index == end):
                    m.d.sync += index.eq(0)
                    fsm.go(then)

        fsm = OneHot(m, "IDLE", "TABLE", "WEIGHTS", "PARKED", "OFFER", "ADVANCE")
        # Waits for an instruction, with the loops at their start.
        with fsm.state("IDLE"):
            m.d.comb += restart.eq(1)
            with m.If(self.instructions.valid):
                fsm.go("TABLE")
        # Sends the tile's table to the output stage and the column weights.
        with fsm.state("TABLE"):
            m.d.comb += [self.stream.ready.eq(1), word.table.eq(self.stream.valid)]
            send(self.stream.valid, table_end, "WEIGHTS")
        # Sends the pass's weights, if its mode has any.
        with fsm.state("WEIGHTS"):
            with m.If(steps.parked):
                fsm.go("PARKED")
            with m.Elif(weighted):
                m.d.comb += self.stream.ready.eq(1)
                m.d.comb += Cat(word.block, word.depthwise).eq(Mux(self.stream.valid, Cat(conv, ~conv), 0))
                send(self.stream.valid, select(nest.last[KERNEL_COLUMN], weights_end), "OFFER")
            with m.Else():
                fsm.go("OFFER")
        # Sends a block from the scratchpad instead, once the instruction's waits are over.
        with fsm.state("PARKED"):
            m.d.comb += word.block.eq(self.parked.answered)
            send(self.parked.answered, config.block_bytes // config.stream_bytes - 1, "OFFER")
        # Offers the pass to the pixel walker, once the instruction's waits are over.
        with fsm.state("OFFER"):
            m.d.comb += self.passes.valid.eq(self.released)
            with m.If(fires(self.passes)):
                fsm.go("ADVANCE")
        # Steps the loops on to the next pass, the next tile or the next instruction.
        with fsm.state("ADVANCE"):
            m.d.comb += [advance.eq(1), self.instructions.ready.eq(nest.ending())]
            with m.If(nest.ending(TILE)):
                m.d.sync += slot.eq(slot + 1)
            with m.If(nest.ending()):
                fsm.go("IDLE")
            with m.Elif(nest.ending(TILE)):
                fsm.go("TABLE")
            with m.Else():
                fsm.go("WEIGHTS")

        m.d.comb += word.data.eq(Mux(fsm["PARKED"], self.parked.answer, self.stream.payload))
        m.submodules.parked_reader = reader = ParkedReader(config)
        wiring.connect(m, reader.addresses, wiring.flipped(self.parked.addresses))
        m.d.comb += [
            reader.restart.eq(restart),
            reader.first.eq(compute.parked_at),
            reader.skip.eq(register(m, word.table & (index == 0) & steps.skips_parked, name="skips")),
            reader.skipped.eq(compute.plane_words),
            reader.wanted.eq(fsm["PARKED"]),
            reader.allowed.eq(self.released),
        ]

        next_pass = Signal.like(self.passes.payload)
        self._place(m, next_pass, nest)
        self._operate(m, next_pass.operation, nest, steps, conv, restart, advance)
        self._fold(m, next_pass.operation, nest, steps)
        self._emit(m, next_pass, nest)
        m.d.comb += [
            next_pass.operation.lead.eq(Cat(taps[1], taps.all())),
            next_pass.operation.unweighted.eq(~weighted),
            next_pass.slot.eq(slot),
            next_pass.has_weights.eq(weighted),
            self.passes.payload.eq(register(m, next_pass)),
        ]
        m.d.comb += [self.passes.payload[name].eq(compute[name]) for name in COPIED]
        return m

    def _place(self, m: Module, next_pass: data.View, nest: LoopNest) -> None:
        """Works out where the pass's first pixel reads and writes."""
        compute, address, banks = self.compute, self.layouts.address, self.config.banks
        # Only a quarter chunk can follow a short chunk, and that is then a half.
        step = Mux(next_pass.operation.fold.halves, banks // 2, banks)
        chunk = nest.offset(
            CHUNK, register(m, step, name="chunk_words"), len(compute.run), name="chunk_start"
        )
        along = register(
            m,
            chunk
            + nest.offset(
                KERNEL_COLUMN, compute.source_j_step, len(compute.column), name="kernel_column_offset"
            ),
            name="offset_in_row",
        )
        tile = nest.offset(TILE, compute.source_tile_step, address, start=compute.source, name="tile_source")
        down = register(
            m,
            tile + nest.offset(KERNEL_ROW, compute.source_i_step, address, name="kernel_row_offset"),
            name="row_source",
        )
        left = register(m, compute.run - chunk, len(chunk), name="run_words_left")
        channel = nest.offset(TILE, compute.tile_words, address, name="tile_offset")
        m.d.comb += [
            next_pass.source.eq(down + along),
            next_pass.column.eq(compute.column + along),
            next_pass.row.eq(
                nest.offset(
                    KERNEL_ROW, compute.row_dilation, len(next_pass.row), start=compute.row, name="first_row"
                )
            ),
            next_pass.in_run.eq(Cat(left[4:].any() | (left[:4] > word) for word in range(self.config.banks))),
            next_pass.target.eq(compute.target + _written(compute, channel)),
            next_pass.residual.eq(compute.residual + Mux(compute.int16_residual, channel << 1, channel)),
        ]

    def _operate(
        self,
        m: Module,
        operation: data.View,
        nest: LoopNest,
        steps: PlaneSteps,
        conv: Value,
        restart: Value,
        advance: Value,
    ) -> None:
        """Works out what the accumulators do in the pass."""
        compute = self.compute
        starts_plane = state(1)
        first_plane = state(1)
        with m.If(restart | advance):
            m.d.sync += starts_plane.eq(restart | nest.ending(PLANE))
            with m.If(restart | nest.ending(PLANE)):
                m.d.sync += first_plane.eq(restart | nest.last[PLANE])
        m.d.comb += [
            operation.conv.eq(conv),
            operation.max.eq(compute.mode == Mode.MAX),
            # In CONV, the weight zero point's term is added once, with the top plane.
            operation.multiply.eq(nest.last[PLANE]),
            operation.clear.eq(starts_plane & first_plane & ~compute.resume),
            operation.shift.eq(Mux(starts_plane & conv, Mux(steps.planes[0], 1, 2), 0)),
            operation.early_shift.eq(nest.ending(PLANE) & ~nest.last[PLANE] & steps.planes[2]),
            operation.fill.eq(compute.fill),
        ]

    def _fold(self, m: Module, operation: data.View, nest: LoopNest, steps: PlaneSteps) -> None:
        """Works out which planes the pass holds, and which of those lie beyond the bit width."""
        compute = self.compute
        fold = Signal.like(operation.fold, name="chunk_fold")
        if self.config.fold_planes:
            number = nest.offset(CHUNK, 1, len(steps.whole), name="chunk_number")
            short = register(m, number >= steps.whole)
            half = register(m, compute.tail[1] & (number == steps.whole))
            m.d.comb += [fold.halves.eq(short), fold.quarters.eq(short & ~half)]
        left = steps.planes_left

        def beyond(plane: int) -> Value:
            return left <= plane

        m.d.comb += [
            operation.fold.eq(fold),
            operation.low_plane.eq(
                compute.paired & ~Mux(fold.quarters, beyond(4), Mux(fold.halves, beyond(2), beyond(1)))
            ),
        ]
        # The rows hold a pass's planes from the least significant down to the most.
        for upper, discards in enumerate(operation.discard):
            later = compute.paired & upper
            for row, discard in enumerate(Value.cast(discards)):
                plane = QUARTERS - 1 - row
                in_quarters = Mux(later, beyond(plane + 4), beyond(plane))
                in_halves = fold.halves & Mux(later, beyond(3), beyond(1)) if 2 * plane == QUARTERS else 0
                m.d.comb += discard.eq(Mux(fold.quarters, in_quarters, in_halves))

    def _emit(self, m: Module, next_pass: data.View, nest: LoopNest) -> None:
        """Works out what the pass sends to the output stage. Only a tile's last pass sends anything."""
        compute, lanes = self.compute, self.config.lanes
        emits = nest.ending(TILE) & ~compute.hold
        words = Mux(nest.last[TILE], compute.last_words, compute.tile_words)
        words = register(
            m,
            Mux(emits, _written(compute, words), 0),
            len(next_pass.output_words),
            name="output_words",
        )
        has_residual = register(m, compute.residual_multiplier.any())
        reads_residual = register(m, emits & has_residual)
        # A pixel takes a cycle for each `lanes` bytes that it outputs, and at least two if it reads a
        # residual.
        beats = ((words << WORD_SHIFT) + lanes - 1)[exact_log2(lanes) :]
        m.d.comb += [
            next_pass.output_words.eq(words),
            next_pass.beats.eq(Mux(beats[1:].any(), beats, Mux(reads_residual, 2, 1))),
            next_pass.reads_residual.eq(reads_residual),
            next_pass.last.eq(nest.ending()),
            next_pass.trace.eq(nest.ending() & compute.trace),
        ]


def _written(compute: data.View, words: Value) -> Value:
    """Returns the words that outputs take, given how many they would take as int8."""
    return Mux(compute.wide, words << 2, Mux(compute.int16, words << 1, words))
