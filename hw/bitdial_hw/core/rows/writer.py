"""The row unit's end of the scratchpad's shared port."""

from amaranth import Module, Mux, Signal
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from bitdial_hw.lib.pipeline import register, state
from bitdial_hw.lib.streams import Queue, Skid, fires

from .layouts import JOB, QUEUE_DEPTH, RESULT


class Writer(wiring.Component):
    """Gives the results their addresses, and merges them with the reads. Writes have priority.

    `written` pulses when a row's last word is in the scratchpad, and `drained` is high when all rows are.
    """

    def __init__(self, request: data.StructLayout) -> None:
        address = request["address"].shape
        super().__init__(
            {
                "job": In(JOB),
                "reads": In(stream.Signature(address)),
                "targets": In(stream.Signature(address)),
                "results": In(stream.Signature(RESULT, always_ready=True)),
                "result_taken": Out(1),
                "requests": Out(stream.Signature(request)),
                "written": In(1),
                "drained": Out(1),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        job, address = self.job, len(self.reads.payload)
        m.submodules.reads = reads = Skid(address)
        m.submodules.targets = targets = Queue(address, QUEUE_DEPTH)
        m.submodules.results = results = Queue(RESULT, QUEUE_DEPTH, always_ready=True)
        m.submodules.requests = requests = Skid(self.requests.payload.shape())
        wiring.connect(m, wiring.flipped(self.reads), reads.i)
        wiring.connect(m, wiring.flipped(self.targets), targets.i)
        wiring.connect(m, wiring.flipped(self.results), results.i)
        wiring.connect(m, requests.o, wiring.flipped(self.requests))

        pointer = state(address)
        step = state(address)
        odd = state(1)
        has_pointer = Signal()
        result, request = results.o.payload, requests.i.payload
        writes = results.o.valid & has_pointer
        even_step, odd_step = (
            register(m, Mux(job.turns, job[name], 1), address, name=name)
            for name in ("even_step", "odd_step")
        )
        m.d.comb += [
            requests.i.valid.eq(writes | reads.o.valid),
            request.address.eq(Mux(writes, pointer, reads.o.payload)),
            request.write.eq(writes),
            request.data.eq(result.data),
            request.last.eq(writes & result.last),
            results.o.ready.eq(requests.i.ready & has_pointer),
            reads.o.ready.eq(requests.i.ready & ~writes),
            targets.o.ready.eq(~has_pointer),
        ]
        with m.If(~has_pointer):
            m.d.sync += [
                has_pointer.eq(targets.o.valid),
                pointer.eq(targets.o.payload),
                step.eq(even_step),
                odd.eq(0),
            ]
        with m.Elif(fires(results.o)):
            m.d.sync += [
                has_pointer.eq(~result.last),
                pointer.eq(pointer + step),
                step.eq(Mux(odd, even_step, odd_step)),
                odd.eq(~odd),
            ]

        open_rows = Signal(range(2 * QUEUE_DEPTH))
        m.d.sync += [
            open_rows.eq(open_rows + fires(self.targets) - self.written),
            self.drained.eq(open_rows == 0),
            self.result_taken.eq(fires(results.o)),
        ]
        return m
