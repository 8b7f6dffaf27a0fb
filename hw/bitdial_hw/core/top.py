"""The whole core. It only connects the units; docs/architecture.md has a diagram."""

import dataclasses

from amaranth import ClockDomain, ClockSignal, DomainRenamer, Module
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out, connect

from bitdial_spec.config import Config

from .control.controller import Controller
from .control.dispatcher import Dispatcher
from .dma.axi import LITE, axi_signature
from .dma.bursts import TransferQueue
from .dma.prefetch import Prefetcher, WeightFetcher
from .dma.read_master import ReadMaster
from .dma.scratchpad_port import ScratchpadPort
from .dma.write_master import WriteMaster
from .engine.top import Engine
from .layouts import WORD_BITS, Layouts
from .rows.top import RowUnit


class Core(wiring.Component):
    """The accelerator, with an AXI4 master, an AXI4-Lite register block and a level interrupt.

    No output depends on an input of the same cycle. `fast` selects a form that is quick to simulate, and
    whose ports behave the same in every cycle.
    """

    def __init__(self, config: Config, *, fast: bool = False) -> None:
        self.config, self.fast = dataclasses.replace(config, ecp5_adders=False) if fast else config, fast
        super().__init__({"m_axi": Out(axi_signature(config)), "s_axi": In(LITE), "irq": Out(1)})

    def elaborate(self, platform: object) -> Module:
        m = Module()
        config, layouts = self.config, Layouts(self.config)
        m.submodules.controller = controller = Controller(config)
        m.submodules.read_master = read_master = ReadMaster(config)
        m.submodules.write_master = write_master = WriteMaster(config)

        # The units in this domain are held in reset between runs. The core's own reset raises `halt` too, so
        # they need no other. The AXI masters stay outside it, since they must finish their bursts.
        m.domains.run = run = ClockDomain(local=True)
        m.d.comb += [run.clk.eq(ClockSignal()), run.rst.eq(controller.halt)]
        haltable = DomainRenamer("run")
        weight_depth = config.weight_fifo_kib * 1024 // config.stream_bytes
        m.submodules.program_prefetcher = program = haltable(
            Prefetcher(config, width=WORD_BITS, depth=4 * layouts.burst_words)
        )
        m.submodules.weight_prefetcher = weights = haltable(
            Prefetcher(config, width=layouts.stream_bits, depth=weight_depth)
        )
        m.submodules.dispatcher = dispatcher = haltable(Dispatcher(config))
        m.submodules.weight_fetcher = fetcher = haltable(WeightFetcher(config))
        m.submodules.load_queue = loads = haltable(TransferQueue(config, other="stores"))
        m.submodules.store_queue = stores = haltable(TransferQueue(config, other="loads"))
        m.submodules.scratchpad_port = scratchpad_port = haltable(ScratchpadPort(config))
        m.submodules.engine = engine = haltable(Engine(config, fast=self.fast))

        for source, sink in (
            (dispatcher.runs, program.runs),
            (program.bursts, read_master.program),
            (read_master.program_words, program.arriving),
            (program.stream, dispatcher.words),
            (dispatcher.fetches, fetcher.words),
            (fetcher.runs, weights.runs),
            (weights.bursts, read_master.weights),
            (read_master.weight_words, weights.arriving),
            (weights.stream, engine.stream),
            (dispatcher.computes, engine.words),
            (dispatcher.loads, loads.words),
            (loads.bursts, read_master.loads),
            (read_master.loaded_words, scratchpad_port.loaded_words),
            (scratchpad_port.access, engine.access),
            (engine.parked, scratchpad_port.parked),
            (dispatcher.stores, stores.words),
            (stores.bursts, scratchpad_port.stores),
            (controller.records, scratchpad_port.records),
            (scratchpad_port.bursts, write_master.bursts),
            (scratchpad_port.words, write_master.words),
            (wiring.flipped(self.s_axi), controller.bus),
        ):
            connect(m, source, sink)

        # The read and write masters each drive their own channels of the one AXI port.
        for half in (read_master.bus, write_master.bus):
            for name, member in half.signature.members.items():
                inner, outer = getattr(half, name), getattr(self.m_axi, name)
                m.d.comb += outer.eq(inner) if member.flow == Out else inner.eq(outer)

        events = controller.events
        m.d.comb += [unit.progress.eq(controller.progress) for unit in (fetcher, loads, stores, engine)]
        faults = dispatcher.fault, read_master.fault, write_master.fault
        m.d.comb += [port.eq(fault) for port, fault in zip(controller.faults, faults, strict=True)]
        m.d.comb += [
            events[name].eq(getattr(engine, name))
            for name in ("busy", "blocked", "empty", "trace_request", "weight_bytes")
        ]
        m.d.comb += [
            self.irq.eq(controller.irq),
            dispatcher.program.eq(controller.program),
            dispatcher.widths_write.eq(controller.widths_write),
            read_master.memory_window.eq(controller.memory_window),
            read_master.urgent.eq(weights.urgent),
            write_master.memory_window.eq(controller.memory_window),
            write_master.halt.eq(controller.halt),
            scratchpad_port.read_data.eq(engine.read_data),
            scratchpad_port.word_sent.eq(write_master.word_sent),
            engine.lookup_write.eq(scratchpad_port.lookup_write),
            engine.trace_full.eq(controller.trace_full),
            controller.bus_idle.eq(read_master.idle & write_master.idle),
            events.dispatched.eq(dispatcher.dispatched),
            events.finished.eq(dispatcher.finished),
            events.loads.eq(scratchpad_port.load_done),
            events.computes.eq(engine.compute_done),
            events.stores.eq(write_master.store_done),
            events.beat_read.eq(read_master.beat_read),
            events.word_sent.eq(write_master.word_sent),
        ]
        if config.transformers:
            m.submodules.row_unit = rows = haltable(RowUnit(config, fast=self.fast))
            connect(m, dispatcher.rows, rows.words)
            connect(m, rows.port, scratchpad_port.rows)
            m.d.comb += [
                rows.progress.eq(controller.progress),
                events.rows.eq(rows.done),
                events.row_read.eq(rows.busy),
            ]
        return m
