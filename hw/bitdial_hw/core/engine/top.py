"""The compute engine: everything between a compute instruction and its outputs in the scratchpad."""

from dataclasses import dataclass

from amaranth import Cat, Const, Module, Mux, Signal, Value
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from bitdial_hw.lib.clock_gate import clocked_after
from bitdial_hw.lib.pipeline import delay, delay_line, register, select, split, state
from bitdial_spec.config import Config
from bitdial_spec.isa import Compute

from ..control.instruction_queue import InstructionQueue
from ..layouts import COMPUTE, LOOKUP_WRITE, PROGRESS, WORD_BITS, Layouts
from .accumulators import Accumulators
from .array import Array
from .cell import cell_form
from .output_stage import OutputStage
from .pass_sequencer import PassSequencer
from .pixel_walker import PixelWalker
from .scratchpad import ReadStage, Scratchpad

COMPLETION_LEAD = 1 + InstructionQueue.RELEASE_LATENCY + 1
"""`compute_done` pulses this many cycles before the instruction's last output reaches the scratchpad.

The pulse takes that long to pass through the controller's counter, the instruction queue and the register
`released`. A dependent instruction then needs more cycles to reach the banks, so it reads the new output.
"""


@dataclass(frozen=True)
class Timing:
    """The cycle in which a pixel reaches each unit, counted from the pixel walker's outputs."""

    array: int
    accumulators: int
    output_stage: int
    write: int

    @classmethod
    def of(cls, array: Array) -> Timing:
        # The accumulators start once the window's sum is there, and the column sums will be in time.
        array_cycles = max(array.window_sum_latency, array.latency - Accumulators.sums_lag(array.config))
        accumulators = Scratchpad.WINDOW_LATENCY + array_cycles
        output_stage = accumulators + Accumulators.LATENCY
        return cls(Scratchpad.WINDOW_LATENCY, accumulators, output_stage, output_stage + OutputStage.LATENCY)

    @property
    def vector(self) -> int:
        """The cycle in which the accumulators take each column's own activation, and new weights."""
        return self.accumulators + Accumulators.VECTOR_LAG


class Engine(wiring.Component):
    """Runs compute instructions, and lends the scratchpad's shared port to the DMA.

    The units form one pipeline that never stalls: pixel walker, scratchpad, array, accumulators, output
    stage. This module delays each signal to the cycle in which its unit needs it. `Timing` has those cycles,
    and docs/architecture.md draws them.

    `compute_done` pulses shortly before an instruction's last output is written; see COMPLETION_LEAD.
    """

    def __init__(self, config: Config, *, fast: bool) -> None:
        self.config, self.fast = config, fast
        layouts = Layouts(config)
        super().__init__(
            {
                "words": In(stream.Signature(WORD_BITS)),
                "progress": In(PROGRESS),
                "stream": In(stream.Signature(layouts.stream_bits)),
                "access": In(stream.Signature(layouts.access)),
                "read_data": Out(WORD_BITS),
                "parked": Out(layouts.parked_port),
                "lookup_write": In(LOOKUP_WRITE),
                "trace_full": In(1),
                "busy": Out(1),
                "blocked": Out(1),
                "empty": Out(1),
                "weight_bytes": Out(range(2 * config.block_bytes)),
                "trace_request": Out(1),
                "compute_done": Out(1),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        config = self.config
        m.submodules.queue = queue = InstructionQueue(COMPUTE, Compute.WORDS)
        m.submodules.sequencer = sequencer = PassSequencer(config)
        m.submodules.walker = walker = PixelWalker(config)
        m.submodules.scratchpad = scratchpad = Scratchpad(config)
        wiring.connect(m, wiring.flipped(self.words), queue.words)
        wiring.connect(m, queue.head, sequencer.instructions)
        wiring.connect(m, wiring.flipped(self.stream), sequencer.stream)
        wiring.connect(m, sequencer.parked, wiring.flipped(self.parked))
        wiring.connect(m, sequencer.passes, walker.passes)
        wiring.connect(m, wiring.flipped(self.access), scratchpad.access)

        trace_waits = self.trace_full & queue.head.payload.trace
        operation = walker.pixel.operation
        weight_bytes = Mux(operation.conv, config.block_bytes, config.columns * (1 + sum(operation.lead)))
        m.d.comb += [
            queue.progress.eq(self.progress),
            sequencer.released.eq(register(m, queue.all_released & ~trace_waits, name="released")),
            scratchpad.window_address.eq(walker.window_address),
            scratchpad.fold.eq(operation.fold),
            scratchpad.keep.eq(delay(m, walker.keep, ReadStage.MASK - PixelWalker.KEEP_LAG)),
            scratchpad.fill.eq(delay(m, operation.fill, ReadStage.MASK, name="fill")),
            self.read_data.eq(scratchpad.read_data),
        ]
        m.d.sync += [
            self.busy.eq(walker.busy),
            self.blocked.eq(sequencer.blocked),
            self.weight_bytes.eq(Mux(walker.weights_used, weight_bytes, 0)),
            self.empty.eq(~queue.head.valid),
            self.trace_request.eq(walker.trace_request),
        ]

        output = OutputStage(config)
        at = self._accumulate(m, walker, sequencer, scratchpad.window, output)
        m.d.comb += [
            output.lookup_write.eq(self.lookup_write),
            output.beat.eq(delay(m, walker.beat, at.output_stage)),
        ]

        wakes = walker.output_enable.any() | output.weights.table | self.lookup_write.enable
        m.submodules.output_stage = clocked_after(m, output, wakes, at.write) if self.fast else output
        m.d.comb += [
            scratchpad.output_address.eq(delay(m, walker.output_address, at.write)),
            scratchpad.output_enable.eq(delay(m, walker.output_enable, at.write, reset=True)),
            *_wire(scratchpad.output_words, output.words),
            self.compute_done.eq(delay(m, walker.compute_done, at.write - COMPLETION_LEAD, reset=True)),
        ]
        return m

    def _accumulate(
        self,
        m: Module,
        walker: PixelWalker,
        sequencer: PassSequencer,
        window: list[Value],
        output: OutputStage,
    ) -> Timing:
        """Builds the array and the accumulators in front of the output stage. Returns the timing."""
        m.submodules.array = array = Array(self.config, cell=cell_form(self.config, fast=self.fast))
        m.submodules.accumulators = accumulators = Accumulators(self.config, fast=self.fast)
        at = Timing.of(array)
        # The array swaps its weights in the cycle before a pass's first window.
        swapping = at.array - 1
        lag, vector_lag = at.accumulators - at.array, at.vector - at.array

        pixel, weights = delay(m, walker.pixel, swapping), delay(m, sequencer.weights, swapping)
        late_weights = register(m, delay_line(m, weights, vector_lag, name="weights"))
        vector = [
            delay_line(m, word, vector_lag, name=f"vector_{index}")
            for index, word in enumerate(window[: self.config.tile_words])
        ]
        sums = [
            delay(m, value, lag + Accumulators.sums_lag(self.config) - array.latency) for value in array.sums
        ]
        entering = register(m, pixel)
        m.d.comb += [
            *_wire(array.window, window),
            array.swap.eq(pixel.swap & pixel.operation.conv),
            array.fold.eq(entering.operation.fold),
            array.discard.eq(entering.operation.discard),
            array.write.eq(weights.block),
            array.index.eq(weights.index),
            array.digits.eq(weights.data),
            accumulators.pixel.eq(delay(m, entering, lag)),
            accumulators.weights.eq(late_weights),
            accumulators.window_sum.eq(delay(m, array.window_sum, lag - array.window_sum_latency)),
            *_wire(accumulators.vector, vector),
            *_wire(accumulators.sums, sums),
            *_wire(output.totals, accumulators.totals),
            output.weights.eq(late_weights),
            output.requantization.eq(
                delay_line(m, sequencer.requantization, at.vector, name="requantization")
            ),
        ]
        residuals, ready = self._residuals(m, walker, vector, at.vector)
        m.d.comb += output.residuals.eq(
            delay_line(m, residuals, at.output_stage + OutputStage.RESIDUAL_LAG - ready, name="residuals")
        )
        return at

    def _residuals(self, m: Module, walker: PixelWalker, vector: list[Value], time: int) -> tuple[Value, int]:
        """Returns each beat's part of the residual, and the cycle in which it is ready.

        The residual is read through the window port, so it arrives in `vector`, `time` cycles after its read.
        """
        held = [state(WORD_BITS, name=f"residual_word_{index}") for index in range(len(vector))]
        with m.If(delay(m, walker.reads_residual, time)):
            m.d.sync += _wire(held, vector)
        # The residual is read after the pixel's first beat, and takes one more cycle to reach `held`.
        selecting = time + PixelWalker.RESIDUAL_BEAT + 1
        group = delay(m, walker.beat.group, selecting, name="residual_group")
        lanes = self.config.lanes
        residuals = select(group, split(Cat(held), 8 * lanes))
        if self.config.transformers:
            # The lanes take 16 bits, so an int8 gets a fraction of 0. Only half a tile of int16 is ever held.
            int8s = Cat(Cat(Const(0, 8), byte) for byte in split(residuals, 8))
            int16s = select(group, split(Cat(held, held), 16 * lanes))
            residuals = Mux(delay(m, walker.int16_residual, selecting), int16s, int8s)
        return register(m, residuals, name="residuals"), selecting + 1


def _wire(ports: list[Signal], values: list[Value]) -> list[object]:
    """Returns the statements that connect each port to its value."""
    return [port.eq(value) for port, value in zip(ports, values, strict=True)]
