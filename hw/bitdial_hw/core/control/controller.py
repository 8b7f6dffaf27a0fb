"""Starts and stops a run, and keeps its counters, its first fault and its trace records."""

from amaranth import Cat, Module, Mux, ResetInserter, Signal
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out
from amaranth.utils import ceil_log2

from bitdial_hw.lib.pipeline import delay, less, register, state
from bitdial_hw.lib.streams import Queue, fires
from bitdial_spec.config import WORD_BYTES, Config
from bitdial_spec.isa import TRACE_DEPTH, TRACE_FIELDS, TRACE_WORDS
from bitdial_spec.registers import Control, Fault, Status

from ..dma.axi import FAULT, LITE, MEMORY_WINDOW
from ..layouts import PROGRESS, WORD_BITS, WORD_SHIFT
from .csr import RegisterBlock
from .dispatcher import PROGRAM, WIDTHS_WRITE

SETTLE_CYCLES = 4
"""The cycles that a change of `halt` needs to reach every unit and to show in their `idle` signals."""

TRACE_QUEUE_DEPTH = 1 << ceil_log2(TRACE_DEPTH + 1)
"""The room beyond TRACE_DEPTH is for the records of passes that have started when `trace_full` rises."""


def events_layout(config: Config) -> data.StructLayout:
    """Returns the layout of the signals that tell the controller what happened in a cycle."""
    return data.StructLayout(
        {
            **dict.fromkeys(("dispatched", "finished", *PROGRESS.members), 1),
            **dict.fromkeys(("busy", "blocked", "empty", "trace_request", "beat_read", "word_sent"), 1),
            "row_read": 1,
            "weight_bytes": range(2 * config.block_bytes),
        }
    )


class Controller(wiring.Component):
    """Owns the registers and the state of a run. Between runs it holds the other units in reset with `halt`.

    A run ends in the same way whether it finishes, fails or is reset: the controller raises `halt`, and then
    waits until every burst on the bus has ended.
    """

    def __init__(self, config: Config) -> None:
        self.config = config
        super().__init__(
            {
                "bus": In(LITE),
                "irq": Out(1),
                "halt": Out(1, init=1),
                "bus_idle": In(1),
                "memory_window": Out(MEMORY_WINDOW),
                "program": Out(PROGRAM),
                "widths_write": Out(WIDTHS_WRITE),
                "events": In(events_layout(config)),
                "faults": In(FAULT).array(3),
                "progress": Out(PROGRESS),
                "records": Out(stream.Signature(TRACE_WORDS * WORD_BITS)),
                "trace_full": Out(1),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        m.submodules.registers = registers = RegisterBlock(self.config)
        wiring.connect(m, wiring.flipped(self.bus), registers.bus)
        events = register(m, self.events)
        busy = Signal()
        done = Signal()
        starting = Signal()
        abandoned = Signal()
        m.d.comb += [
            self.memory_window.base.eq(Cat(registers.base, registers.base_high)),
            # The size is rounded down to 16 bytes, which is one beat of the widest bus.
            self.memory_window.words.eq(registers.size[WORD_SHIFT:] & ~1),
            self.program.start.eq(registers.program[WORD_SHIFT:]),
            self.program.words.eq(registers.program_bytes[WORD_SHIFT:]),
            self.widths_write.eq(registers.widths_write),
            registers.locked.eq(busy),
            registers.status.eq(Mux(busy, Status.BUSY.value, 0) | Mux(done, Status.DONE.value, 0)),
        ]
        # A write to CONTROL lowers the interrupt at once, a cycle before `done` follows.
        m.d.sync += self.irq.eq(
            done & registers.interrupt_enable[0] & ~registers.control[: len(Control)].any()
        )
        start, reset, acknowledge = (registers.control[bit.value.bit_length() - 1] for bit in Control)

        # This counts the instructions that have been dispatched and have not completed.
        unfinished = Signal(8)
        completed = register(m, events.loads + events.computes + (events.stores + events.rows))
        m.d.sync += unfinished.eq(Mux(self.halt, 0, unfinished + events.dispatched - completed))
        fault = self._fault(m, registers, events, clear=starting | abandoned)
        running = Signal()
        m.d.sync += self.halt.eq(~running)
        settled = delay(m, running, SETTLE_CYCLES, reset=True)

        with m.FSM():
            # Waits for the host to start a run.
            with m.State("IDLE"), m.If(start & ~reset):
                m.d.comb += starting.eq(1)
                m.d.sync += [busy.eq(1), done.eq(0), abandoned.eq(0)]
                m.next = "RUN"
            # Lets the units run until every instruction has completed, a fault occurs, or the host resets.
            with m.State("RUN"):
                m.d.comb += running.eq(1)
                with m.If(settled & (abandoned | fault | (events.finished & (unfinished == 0)))):
                    m.next = "STOP"
            # Holds the units in reset until the bursts that are on the bus have ended.
            with m.State("STOP"), m.If(~settled & self.bus_idle):
                m.d.sync += [busy.eq(0), done.eq(~abandoned)]
                m.next = "IDLE"
        with m.If(reset):
            m.d.sync += [abandoned.eq(1), done.eq(0)]
        with m.If(acknowledge & ~busy):
            m.d.sync += done.eq(0)

        self._count(m, registers, events, busy=busy, clear=register(m, starting))
        self._trace(m, registers, events)
        return m

    def _fault(self, m: Module, registers: RegisterBlock, events: data.View, *, clear: Signal) -> Signal:
        """Records the run's first fault, and returns whether there has been one."""
        # The watchdog counts the cycles since anything last moved.
        idle_cycles = state(32)
        active = register(
            m,
            Cat(
                events.busy, events.beat_read, events.word_sent, events.row_read, events.dispatched, self.halt
            ).any(),
        )
        m.d.sync += idle_cycles.eq(Mux(active, 0, idle_cycles + 1))
        stalled = register(m, less(registers.watchdog, idle_cycles) & ~active)

        latest_fault = Signal(FAULT)
        m.d.sync += latest_fault.eq(Mux(stalled, Fault.STALLED.value, 0))
        for fault in self.faults:
            with m.If(fault.code != Fault.NONE):
                m.d.sync += latest_fault.eq(fault)

        first_fault = Signal(FAULT)
        has_fault = Signal()
        with m.If(~has_fault & ~self.halt):
            m.d.sync += [first_fault.eq(latest_fault), has_fault.eq(latest_fault.code != Fault.NONE)]
        with m.If(clear):
            m.d.sync += [first_fault.eq(0), has_fault.eq(0)]
        m.d.comb += [
            registers.error.eq(first_fault.code),
            registers.error_offset.eq(first_fault.word << WORD_SHIFT),
        ]
        return has_fault

    def _count(
        self, m: Module, registers: RegisterBlock, events: data.View, *, busy: Signal, clear: Signal
    ) -> None:
        """Builds the performance counters, and the counts of completed instructions that waits use."""
        # A cycle without a pixel is a data stall if an instruction's waits are not over, or if only transfers
        # remain. Otherwise it is a weight stall.
        stalls = ~events.busy & ~self.halt
        on_data = events.blocked | (events.finished & events.empty)
        steps = {
            "cycles": register(m, busy),
            "weight_bytes": events.weight_bytes,
            "weight_stalls": stalls & ~on_data,
            "data_stalls": stalls & on_data,
            "read_bytes": Mux(events.beat_read, self.config.axi_bits // 8, 0),
            "write_bytes": Mux(events.word_sent, WORD_BYTES, 0),
            **{name: self.events[name] & ~self.halt for name in PROGRESS.members},
        }
        for name, step in steps.items():
            counter = Signal(PROGRESS.members.get(name, 32), name=f"{name}_counter")
            m.d.sync += counter.eq(counter + step)
            with m.If(clear):
                m.d.sync += counter.eq(0)
            m.d.comb += getattr(registers, "row_instructions" if name == "rows" else name).eq(counter)
            if name in PROGRESS.members:
                m.d.comb += self.progress[name].eq(counter)

    def _trace(self, m: Module, registers: RegisterBlock, events: data.View) -> None:
        """Queues a copy of the counters whenever the engine asks, for a TRACE instruction to store."""
        m.submodules.records = records = ResetInserter(self.halt)(
            Queue(len(self.records.payload), TRACE_QUEUE_DEPTH, always_ready=True)
        )
        wiring.connect(m, records.o, wiring.flipped(self.records))
        records_waiting = Signal(range(TRACE_QUEUE_DEPTH + 1))
        m.d.comb += [
            records.i.payload.eq(Cat(getattr(registers, name) for name in TRACE_FIELDS)),
            records.i.valid.eq(register(m, events.trace_request, name="record_valid")),
        ]
        m.d.sync += [
            records_waiting.eq(Mux(self.halt, 0, records_waiting + records.i.valid - fires(records.o))),
            self.trace_full.eq(records_waiting >= TRACE_DEPTH),
        ]
