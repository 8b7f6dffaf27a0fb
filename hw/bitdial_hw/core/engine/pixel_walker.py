"""The inner loops of a compute instruction, which step through a pass's pixels."""

from amaranth import Cat, Const, Module, Mux, Signal, Value
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out
from amaranth.utils import exact_log2

from bitdial_hw.lib.loop_nest import LoopNest
from bitdial_hw.lib.pipeline import delay, register, select, split, state
from bitdial_hw.lib.streams import fires
from bitdial_spec.config import WORD_BYTES, Config
from bitdial_spec.hardware import SHORTEST_PASS

from ..layouts import QUARTERS, WORD_SHIFT, Layouts
from .pass_sequencer import pass_layout
from .scratchpad import repeated

X, Y = range(2)
"""The loops, from the innermost out."""


class PixelWalker(wiring.Component):
    """Issues the pixels of a pass, and leaves no gap between passes. Its outputs start the engine's pipeline.

    A pixel takes one cycle, or in a tile's last pass one cycle for each beat of output. If a pass has
    several taps, each row starts with a lead-in: a cycle for each sample before the first pixel's last.

    Nothing downstream can stall, so what is issued here carries all that the later stages need. The outputs
    all belong to the same cycle, except `keep`, which follows by KEEP_LAG cycles.
    """

    KEEP_LAG = 4
    """`keep` takes a cycle each to measure the distances to the row's ends, and to clip, compare and fold."""
    RESIDUAL_BEAT = 1
    """The beat of a pixel in which its residual is read. Beat 0 reads its window."""

    def __init__(self, config: Config) -> None:
        self.config, self.layouts = config, Layouts(config)
        super().__init__(
            {
                "passes": In(stream.Signature(pass_layout(config))),
                "busy": Out(1),
                "window_address": Out(self.layouts.address),
                "keep": Out(config.banks),
                "reads_residual": Out(1),
                "int16_residual": Out(1),
                "pixel": Out(self.layouts.pixel),
                "beat": Out(self.layouts.beat),
                "output_address": Out(self.layouts.address),
                "output_enable": Out(self.layouts.output_words),
                "weights_used": Out(1),
                "trace_request": Out(1),
                "compute_done": Out(1),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        incoming = self.passes.payload
        current = state(incoming.shape())
        busy = Signal(name="in_pass")
        free = Signal()
        completes = state(1, name="completes_pixel")
        nest = LoopNest(
            m,
            {"x": current.width, "y": current.height},
            restart=free,
            advance=completes,
            next_counts=[incoming.width, incoming.height],
        )
        ending = busy & completes & nest.ending()
        beat, leading = self._cycles(m, current, free, completes, nest.last[X])
        # A one moves through this shift register when a pass starts, and lets the next start when it leaves.
        # It waits during lead-ins, or a pixel could follow itself too closely in a pass with a shorter one.
        started = Signal(SHORTEST_PASS - 1)
        may_start = Signal(init=1)
        moves = ~(busy & leading)
        m.d.comb += [free.eq(~busy | ending), self.passes.ready.eq(free & may_start)]
        with m.If(moves):
            m.d.sync += [
                started.eq(Cat(fires(self.passes), started)),
                may_start.eq(~fires(self.passes) & (may_start | started[-1])),
            ]
        first_cycle = delay(m, fires(self.passes), 1, reset=True, name="pass_taken")
        with m.If(free):
            m.d.sync += [current.eq(incoming), busy.eq(fires(self.passes))]

        def address(name: str) -> Value:
            width = self.layouts.address
            row = nest.offset(Y, current[f"{name}_y_step"], width, start=incoming[name], name=f"{name}_row")
            return row + (
                across
                if name == "source"
                else nest.offset(X, current[f"{name}_x_step"], width, name=f"{name}_x_offset")
            )

        across = state(len(current.column), name="source_x_offset")
        with m.If(free | (completes & nest.last[X])):
            m.d.sync += across.eq(0)
        with m.Elif(completes | leading):
            m.d.sync += across.eq(across + current.source_x_step)
        reads_residual = busy & current.reads_residual & (beat == self.RESIDUAL_BEAT)
        index = state(len(self.pixel.index), name="accumulator_index")
        with m.If(free):
            m.d.sync += index.eq(0)
        with m.Elif(completes):
            m.d.sync += index.eq(index + 1)

        m.d.sync += [
            self.busy.eq(busy),
            self.window_address.eq(
                Mux(
                    reads_residual,
                    register(m, address("residual"), name="residual_address"),
                    address("source"),
                )
            ),
            self.reads_residual.eq(reads_residual),
            self.int16_residual.eq(current.int16_residual),
            self.pixel.valid.eq(busy & (beat == 0) & ~leading),
            self.pixel.sample.eq(busy & (beat == 0)),
            self.pixel.swap.eq(first_cycle),
            self.pixel.index.eq(index),
            self.pixel.operation.eq(current.operation),
            self.beat.slot.eq(current.slot),
            self.beat.group.eq(Mux(current.wide, beat >> 2, Mux(current.int16, beat >> 1, beat))),
            self.beat.quarter.eq(beat),
            self.weights_used.eq(first_cycle & current.has_weights),
            self.trace_request.eq(ending & current.trace),
            self.compute_done.eq(ending & current.last),
        ]
        # A residual is neither folded nor padded.
        with m.If(reads_residual):
            m.d.sync += self.pixel.operation.fold.eq(0)
        self._write(m, current, beat, busy & ~leading, address("target"))
        row = nest.offset(Y, current.row_stride, len(current.row), start=incoming.row, name="row")
        self._pad(m, current, across, row)
        return m

    def _cycles(
        self, m: Module, current: data.View, free: Value, completes: Signal, row_ends: Value
    ) -> tuple[Value, Value]:
        """Counts the cycles of each pixel, and drives `completes` in its last one.

        Returns the number of the beat, and whether this cycle is part of a lead-in.
        """
        incoming = self.passes.payload
        beat = state(max(len(current.beats), 2 + len(self.beat.group)), name="beat_index")
        lead = state(2, name="lead_in_left")

        def begin(following: Value, beats: Value) -> None:
            m.d.sync += [beat.eq(0), lead.eq(following), completes.eq(~following[0] & (beats == 1))]

        with m.If(free):
            begin(incoming.operation.lead, incoming.beats)
        with m.Elif(completes):
            begin(Mux(row_ends, current.operation.lead, 0), current.beats)
        with m.Elif(lead[0]):
            begin(lead >> 1, current.beats)
        with m.Else():
            m.d.sync += [beat.eq(beat + 1), completes.eq(beat + 2 == current.beats)]
        return beat, lead[0]

    def _write(self, m: Module, current: data.View, beat: Value, busy: Value, target: Value) -> None:
        """Works out where in the scratchpad each beat's output goes, and which of its words are written."""
        lanes = self.config.lanes
        word = Cat(Const(0, exact_log2(lanes)), beat)[WORD_SHIFT:]
        # With four lanes, a word is complete only on every second beat.
        whole = busy & beat[0] if lanes < WORD_BYTES else busy
        written = [whole & ((word | i) < current.output_words) for i in range(len(self.output_enable))]
        m.d.sync += self.output_enable.eq(Cat(written))
        m.d.comb += self.output_address.eq(
            register(m, target, name="target_address") + register(m, word, name="target_word")
        )

    def _pad(self, m: Module, current: data.View, across: Value, row: Value) -> None:
        """Works out which words of the window lie in the source tensor, and not in its padding."""
        banks = self.config.banks
        column = register(m, current.column + across, current.column.shape())
        # A negative row reads as a large unsigned one, so one comparison checks both ends.
        row_inside = register(m, row < current.rows)
        in_run = register(m, current.in_run)
        unpadded = register(m, Mux(row_inside, in_run, 0))
        to_row_start = register(m, -column)
        before = _clip(m, to_row_start, banks, "first_kept")
        row_words = register(m, current.row_words)
        to_row_end = register(m, row_words - column)
        until = _clip(m, to_row_end, banks, "end_of_kept")
        kept = Cat((before <= word) & (word < until) for word in range(banks)) & register(m, unpadded)
        kept = register(m, kept | delay(m, self.reads_residual, self.KEEP_LAG - 2).replicate(banks))
        if self.config.fold_planes:
            fold, quarters = (
                delay(m, self.pixel.operation.fold, self.KEEP_LAG - 1, name="fold"),
                split(kept, banks // QUARTERS),
            )
            kept = Cat(select(repeated(fold, quarter), quarters) for quarter in range(QUARTERS))
        m.d.sync += self.keep.eq(kept)


def _clip(m: Module, value: Value, most: int, name: str) -> Value:
    """Returns a signed value clipped to the range from 0 to `most`, a power of two, a cycle later."""
    bits = exact_log2(most)
    return register(m, Mux(value[-1], 0, Mux(value[bits:].any(), most, value[:bits])), name=name)
