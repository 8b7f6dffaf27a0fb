"""Predicts when each instruction of a program ends, by treating the data that it moves as a fluid.

Between events every rate is constant. Weights, loads and stores share the memory as the core's arbiter
shares it, and the engine slows down when the weight FIFO runs dry. The row unit slows down when loads and
stores leave it too little of the scratchpad's shared port.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from bitdial_spec.config import WORD_BYTES, Config
from bitdial_spec.hardware import BEATS_IN_FLIGHT, BURSTS_IN_FLIGHT, URGENT_BYTES, queue_words
from bitdial_spec.isa import (
    LOOKUP_SETS,
    Compute,
    Instruction,
    Opcode,
    Row,
    Transfer,
    Turn,
    queue_of,
    waits_of,
)
from bitdial_spec.layers import CHANNEL_TABLES

from ..codegen import COMPUTES, LOADS, ROWS, STORES
from .instruction_cycles import (
    BURST_BYTES,
    DECODE_CYCLES,
    DRAIN_CYCLES,
    SWAP_CYCLES,
    Work,
    bandwidth,
    round_trip,
)
from .row_cycles import row_work

QUEUE_DEPTHS = {
    queue: queue_words(kind.WORDS) // kind.WORDS + 1
    for queue, kind in ((LOADS, Transfer), (COMPUTES, Compute), (STORES, Transfer), (ROWS, Row))
}
"""The instructions that each queue holds: those that fit in its FIFO, and the one that is running."""
PROGRAM_LEAD = QUEUE_DEPTHS[COMPUTES]
"""The program is usually read this many compute instructions ahead of the one that is running."""
URGENT_LEVEL = URGENT_BYTES - BEATS_IN_FLIGHT * WORD_BYTES
"""Weights go before loads while the FIFO holds fewer bytes than this.

The core's limit also counts the bytes that are on their way, whereas here bytes arrive at once. So the limit
is lowered by what a busy 64-bit read channel has in flight. The model uses this for every width of bus.
"""
DISPATCH_CYCLES = 4
"""The dispatcher spends this on each instruction, plus a cycle for each of its words."""
BURST_CYCLES = 3
"""The fewest cycles from one burst's address to the next."""
LOAD_END_CYCLES = 4
"""The cycles from a load's last word on the bus until the load counts as complete."""
GATHER_CYCLES = 24
"""The cycles from the end of a store's waits until its first word is on the bus."""
RESPONSE_CYCLES = 8
"""The cycles that a write burst takes, on top of the memory's latency."""
TINY = 1e-6
"""Times and amounts that differ by less than this count as equal."""


class Times(NamedTuple):
    issued: list[float]
    """For each compute instruction, when its last pixel is issued."""
    total: float


def timeline(instructions: Sequence[Instruction], works: Sequence[Work], config: Config) -> Times:
    """Returns the estimated times of a program. `works` has an entry for each compute instruction."""
    return _CoreModel(instructions, works, config).run()


class _Queue:
    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self.dispatched: list[float] = []
        """When each instruction entered the queue."""
        self.taken: list[float] = []
        """When each instruction left the queue."""
        self.completed: list[float] = [0.0]
        """When the count of completed instructions reached each value."""
        self.ready = math.inf
        """When the oldest instruction can start, once that is known."""
        self.left = self.rate = 0.0
        """The bytes that the current transfer has yet to move, and the most that it can move in a cycle.

        In the row queue, they are the cycles of work that are left, and the words that each of them moves.
        """


class _CoreModel:
    """The state of the four queues and the weight stream while a program is played through."""

    def __init__(self, instructions: Sequence[Instruction], works: Sequence[Work], config: Config) -> None:
        self.config, self.works = config, works
        self.queues = [_Queue() for _ in QUEUE_DEPTHS]
        self.order = [(queue_of(instruction), instruction.WORDS) for instruction in instructions]
        # The program's own bytes are counted with the weights of the compute during which they are read.
        self.instruction_bytes = [0] * len(works)
        for instruction, (queue, words) in zip(instructions, self.order, strict=True):
            reader = max(len(self.queues[COMPUTES].instructions) - PROGRAM_LEAD, 0)
            if works:
                self.instruction_bytes[reader] += words * WORD_BYTES
            self.queues[queue].instructions.append(instruction)
        sizes = (w.streamed_bytes + extra for w, extra in zip(works, self.instruction_bytes, strict=True))
        self.stream = [0, *itertools.accumulate(sizes)]
        """The bytes that must be fetched for the first n compute instructions."""
        self.position = self.fetchable = 0
        self.dispatch_time: float = round_trip(config)
        self.fetch_from: float = self.dispatch_time

    def run(self) -> Times:
        """Steps from one event to the next until the program has ended.

        The engine takes each compute instruction in two phases. It first opens it, by decoding it and taking
        its first table and weights. It then runs every pass but the last, which overlaps the next opening.
        """
        config, works = self.config, self.works
        loads, computes, stores, rows = self.queues
        fifo = config.weight_fifo_kib * 1024 - 2 * BURST_BYTES
        memory, reading = config.memory_bytes_per_cycle, bandwidth(config)
        fetching = min(reading, fifo / round_trip(config))
        now = fetched = level = conflict_until = 0.0
        issued: list[float] = []
        # These are the cycles left in the engine's current phase, and the bytes that it needs in each.
        left = engine_demand = 0.0
        opened = False

        self._update()
        while self.position < len(self.order) or any(len(q.taken) < len(q.dispatched) for q in self.queues):
            # Start the engine's next phase if it can start. Otherwise `wake` is when it can.
            if left <= TINY and (index := len(issued)) < len(computes.dispatched):
                work = works[index]
                if not opened and now >= computes.dispatched[index] - TINY:
                    left = DECODE_CYCLES + work.opening_bytes / config.stream_bytes + SWAP_CYCLES
                    engine_demand = (work.opening_bytes + self.instruction_bytes[index]) / left
                    wake = math.inf
                elif not opened:
                    wake = computes.dispatched[index]
                elif now >= (wake := max(computes.ready, issued[-1] if issued else 0)) - TINY:
                    left = max(work.cycles - work.closing_cycles, 0.01)
                    engine_demand = (work.streamed_bytes - work.opening_bytes) / left
                    wake = math.inf
            else:
                wake = math.inf

            # Share out the memory's bandwidth: first stores, then urgent weights, then loads, then other
            # weights. `level` is the bytes in the weight FIFO, and `speed` is below 1 if that has run dry.
            loading, storing = (max(queue.ready, conflict_until) <= now + TINY for queue in (loads, stores))
            consuming = engine_demand if left > TINY else 0.0
            unfetched = self.stream[self.fetchable] - fetched
            # A load that waits for its bank holds up the read channel, and the weights behind it.
            held_up = loads.ready <= now + TINY < conflict_until
            may_fetch = unfetched > TINY and self.fetch_from <= now + TINY and not held_up
            fetch_demand = fetching if may_fetch else 0.0
            if level >= fifo - TINY:
                fetch_demand = min(fetch_demand, consuming)
            load = loads.rate if loading else 0.0
            store_share = max(memory / 2, memory - min(fetch_demand + load, reading))
            store = min(stores.rate, store_share) if storing else 0.0
            spare = min(memory - store, reading)
            if level > URGENT_LEVEL + TINY:
                urgent = 0.0
            elif level < URGENT_LEVEL - TINY:
                urgent = fetch_demand
            else:  # At the threshold, just enough is urgent to keep the level there.
                urgent = consuming
            urgent = min(urgent, fetch_demand, spare)
            # A load holds the read channel for a cycle a word.
            load = min(load * (1 - urgent / config.stream_bytes), spare - urgent)
            beside_loads = min(spare - load, config.stream_bytes * (1 - load / WORD_BYTES))
            weights = max(urgent, min(fetch_demand, beside_loads))
            speed = 1.0 if left > TINY else 0.0
            if level <= TINY and weights < consuming:
                speed = weights / consuming
            filling = weights - consuming * speed
            rowing = rows.ready <= now + TINY
            port = 0 if conflict_until > now + TINY else max(1 - (load + store) / WORD_BYTES, 0)
            row_speed = min(port / rows.rate, 1) if rowing else 0.0

            # Find the time to the next event: a wait ends, work runs out, or the FIFO crosses a threshold.
            step = wake - now
            for event in (loads.ready, stores.ready, rows.ready, self.fetch_from, conflict_until):
                if now + TINY < event < now + step:
                    step = event - now
            moving = (loads.left, load), (stores.left, store), (rows.left, row_speed)
            for amount, rate in (left, speed), (unfetched, weights), *moving:
                if rate > 0 and amount < rate * step:
                    step = amount / rate
            if filling > TINY:
                step = min(step, ((URGENT_LEVEL if level < URGENT_LEVEL - TINY else fifo) - level) / filling)
            elif filling < -TINY:
                step = min(step, ((URGENT_LEVEL if level > URGENT_LEVEL + TINY else 0) - level) / filling)
            if step == math.inf:
                assert left > TINY and unfetched <= TINY, "the program cannot go on"
                # Finish the phase; only floating-point error remains of it.
                step, speed = 0.0, 1.0
                left = 0.0

            # Advance to that event, and retire whatever has ended.
            now += step
            fetched, level = fetched + weights * step, max(level + filling * step, 0.0)
            loads.left -= load * step
            stores.left -= store * step
            rows.left -= row_speed * step
            left -= speed * step
            changed = False
            if speed and left <= TINY:
                if opened:
                    work = works[len(issued)]
                    issued.append(now + work.closing_cycles)
                    conflict_until = issued[-1] if work.bank_conflict else 0.0
                    self._retire(computes, now, issued[-1] + DRAIN_CYCLES)
                changed, opened = opened, not opened
            if loading and loads.left <= TINY:
                self._retire(loads, now, now + LOAD_END_CYCLES)
                changed = True
            if storing and stores.left <= TINY:
                self._retire(stores, now, now + config.memory_latency + RESPONSE_CYCLES)
                changed = True
            if rowing and rows.left <= TINY:
                self._retire(rows, now, now)
                changed = True
            if changed:
                self._update()
        return Times(issued, max(queue.completed[-1] for queue in self.queues))

    def _retire(self, queue: _Queue, taken: float, completed: float) -> None:
        """Records when the oldest instruction left its queue, and when it completed."""
        queue.taken.append(taken)
        queue.completed.append(completed)
        queue.ready = math.inf

    def _update(self) -> None:
        """Dispatches as many instructions as fit, and finds when the oldest of each queue can start."""
        while self.position < len(self.order):
            index, words = self.order[self.position]
            queue = self.queues[index]
            ahead = len(queue.dispatched) - QUEUE_DEPTHS[index]
            if ahead >= len(queue.taken):
                break
            self.dispatch_time = (
                max(self.dispatch_time, queue.taken[ahead] if ahead >= 0 else 0) + words + DISPATCH_CYCLES
            )
            queue.dispatched.append(self.dispatch_time)
            self.position += 1

        loads, computes, stores, _ = self.queues
        # Weights can be fetched for every dispatched compute, up to one whose weights are yet to be stored.
        while self.fetchable < len(computes.dispatched):
            compute = computes.instructions[self.fetchable]
            if isinstance(compute, Compute) and compute.fetch_waits:
                if compute.wait_stores >= len(stores.completed):
                    break
                stored = stores.completed[compute.wait_stores]
                self.fetch_from = max(self.fetch_from, stored + round_trip(self.config))
            self.fetchable += 1

        for queue in self.queues:
            if queue.ready < math.inf or len(queue.taken) == len(queue.dispatched):
                continue
            head = queue.instructions[len(queue.taken)]
            try:
                ends = [
                    each.completed[count] for each, count in zip(self.queues, waits_of(head), strict=True)
                ]
            except IndexError:
                continue
            queue.ready = max(queue.dispatched[len(queue.taken)], *ends)
            if isinstance(head, Row | Turn):
                work = row_work(head)
                queue.left, queue.rate = work.cycles, work.words / work.cycles
            if isinstance(head, Transfer):
                queue.ready += round_trip(self.config) if queue is loads else GATHER_CYCLES
                queue.left, queue.rate = self._size_and_rate(head)

    def _size_and_rate(self, transfer: Transfer) -> tuple[float, float]:
        """Returns the bytes that a transfer puts on the bus, and the most that it can move in a cycle."""
        config, run = self.config, transfer.run * WORD_BYTES
        if transfer.opcode == Opcode.LOAD_LOOKUP:
            # The lookup memory takes one code's entries in a cycle.
            return run, CHANNEL_TABLES if transfer.chip >= LOOKUP_SETS else 1
        size = run + (config.stream_bytes - WORD_BYTES)
        bursts = 1 + (run - WORD_BYTES) / BURST_BYTES
        loads = transfer.opcode == Opcode.LOAD
        in_flight = round_trip(config) if loads else config.memory_latency + RESPONSE_CYCLES
        words = transfer.run if loads else transfer.run + bursts
        cycles = max(words, bursts * max(BURST_CYCLES, in_flight / BURSTS_IN_FLIGHT))
        return size * transfer.inner * transfer.outer, min(size / cycles, config.axi_bits / 8)
