"""Tests of the row unit, behind a scratchpad port that stalls at random. Each compares every word."""

import itertools
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from cocotb.triggers import FallingEdge

from bitdial_hw.core.engine.scratchpad import Scratchpad
from bitdial_hw.core.layouts import Layouts
from bitdial_spec.config import WORD_BYTES
from bitdial_spec.isa import ROW_TABLE_CHANNELS, Gains, Operation, Row, Scope, Turn, encode
from bitdial_spec.layers.rows import EPSILON_BITS, EXP_TABLE, OPERAND_BITS
from bitdial_spec.packing import RowEntry, pack_tables

from .designs import ROWS_CONFIG
from .environment import limited_test, seeded_random, start_clock
from .row_model import RowModel

WORDS = ROWS_CONFIG.scratchpad_words
SOURCE, OTHER, TARGET, TABLE = 0, 700, 1400, 2048
LIMIT = 1 << (OPERAND_BITS - 1)
SIZES = 1, 3, 7, 8, 9, 16, 21, 40
STALLS = 0.0, 0.3, 0.7


class _Bench:
    """Plays the dispatcher and the scratchpad's port."""

    def __init__(self, dut: Any) -> None:
        self.dut, self.random = dut, seeded_random()
        self.chip = self.random.integers(-128, 128, (WORDS, WORD_BYTES), np.int8)
        self.model = RowModel(self.chip.copy())
        self._stalls = itertools.cycle(STALLS)
        start_clock(dut.clk)

    async def reset(self) -> _Bench:
        dut = self.dut
        for port in (
            dut.words_valid,
            dut.progress,
            dut.port_requests_ready,
            dut.port_answered,
            dut.port_written,
        ):
            port.value = 0
        dut.rst.value = 1
        for _ in range(3):
            await FallingEdge(dut.clk)
        dut.rst.value = 0
        return self

    def pick(self, *choices: Any) -> Any:
        return choices[self.random.integers(len(choices))]

    def between(self, low: int, high: int) -> int:
        return int(self.random.integers(low, high + 1))

    def put(self, first: int, values: Any) -> None:
        words = np.ascontiguousarray(values).view(np.int8).reshape(-1, WORD_BYTES)
        self.chip[first:][: len(words)] = words

    def fill(self, int16: int, spread: float, centre: float = 0) -> None:
        """Fills the source with normal values, given in fine steps."""
        fine = np.clip(self.random.normal(centre, spread, (OTHER, 8 >> int16)), -(2**15), 2**15 - 1)
        self.put(SOURCE, fine.astype("<i2") if int16 else (fine // 256).astype(np.int8))

    def table(self, channels: int, gain: int = LIMIT, offset: int = 8000) -> None:
        gains, offsets = (self.random.integers(-most, most, channels) for most in (gain, offset))
        self.put(TABLE, pack_tables(RowEntry, gain=gains, offset=offsets))

    def row(self, operation: Operation, channels: int, **fields: int) -> Row:
        """Returns an instruction with random types, loops and gaps. Its statistic is of its source."""
        drawn = {name: self.between(0, 1) for name in ("source_int16", "target_int16")}
        drawn |= {"inner": self.pick(1, 2, 7), "outer": self.pick(1, 2), "skip": 0} | fields
        for side, first in ("source", SOURCE), ("target", TARGET):
            step = (math.ceil((drawn["skip"] + channels) / 8) << drawn[f"{side}_int16"]) + self.between(0, 1)
            steps = step, step * drawn["inner"] + self.between(0, 2)
            drawn |= {side: first, f"{side}_inner_step": steps[0], f"{side}_outer_step": steps[1]}
        drawn["source_zero"] = 0 if drawn["source_int16"] else self.between(-128, 127)
        drawn["blank"] = 0 if drawn["target_int16"] else self.between(-128, 127)
        for name in "", "_inner_step", "_outer_step", "_int16", "_zero":
            drawn[f"other{name}"] = drawn[f"source{name}"]
        drawn |= {"other_channels": channels, "other_skip": drawn["skip"], "count": channels}
        if operation in (Operation.NORM, Operation.RMS):
            drawn |= {"epsilon": self.pick(1, 1000), "shift": -2}
        drawn |= {"gains": Gains.LOADED, "table": TABLE, "gain_shift": 2}
        return Row(operation=operation, channels=channels, **drawn | fields)

    async def check(self, *program: Row | Turn, stalls: float | None = None) -> None:
        self.model.chip[:] = self.chip
        for instruction in program:
            self.model.run(instruction)
        await self._play(program, next(self._stalls) if stalls is None else stalls)
        wrong = np.flatnonzero((self.chip != self.model.chip).any(1))
        assert not wrong.size, f"the words {wrong} differ from the model after {program}"

    async def _play(self, program: Sequence[Row | Turn], stalls: float) -> None:
        """Returns when the last instruction is done. A write takes effect only when it is confirmed."""
        dut, chip, layout = self.dut, self.chip.view("<u8").ravel(), Layouts(ROWS_CONFIG).row_request
        words = deque(np.frombuffer(b"".join(map(encode, program)), "<u8").tolist())
        requests: deque[Any] = deque()
        answers: deque[int | None] = deque([None] * Scratchpad.READ_LATENCY)
        left, stalled = len(program), False
        while left:
            await FallingEdge(dut.clk)
            left -= int(dut.done.value)
            dut.words_valid.value = bool(words)
            if words:
                dut.words_payload.value = words.popleft() if dut.words_ready.value else words[0]
            # Stalls come in runs, long enough now and then to fill every queue.
            if self.random.random() < 0.1:
                stalled = self.random.random() < stalls
            request = requests.popleft() if requests and not stalled else None
            if request is not None and request.write:
                chip[request.address] = request.data
            answers.append(None if request is None or request.write else int(chip[request.address]))
            answer = answers.popleft()
            dut.port_answered.value, dut.port_answer.value = answer is not None, answer or 0
            dut.port_written.value = request is not None and request.last
            dut.port_requests_ready.value = ready = len(requests) < 2
            if ready and dut.port_requests_valid.value:
                requests.append(layout.from_bits(int(dut.port_requests_payload.value)))
        assert not requests, "an instruction was done before its accesses were"


@limited_test(cycles=60_000)
async def norms_of_every_size_and_type(dut: Any) -> None:
    bench = await _Bench(dut).reset()
    for operation, channels in itertools.product((Operation.NORM, Operation.RMS), SIZES):
        row = bench.row(operation, channels, skip=bench.pick(0, bench.between(1, 7)))
        bench.fill(row.source_int16, bench.pick(300, 9000), bench.between(-9000, 9000))
        bench.table(48, gain=LIMIT // 8)
        await bench.check(row)


@limited_test(cycles=60_000)
async def statistics_at_their_limits(dut: Any) -> None:
    """Rows are constant, almost constant or at both ends of int16, and epsilon is tiny or huge."""
    bench = await _Bench(dut).reset()
    cases = [(0, -(2**15)), (0, 2**15), (0.6, 30_000), (2, -20_000), (1e9, 0)]
    for operation, (spread, centre) in itertools.product((Operation.NORM, Operation.RMS), cases):
        bench.fill(1, spread, centre)
        row = bench.row(operation, bench.pick(5, 6, 24), source_int16=1, target_int16=1, gains=Gains.UNIFORM)
        row = replace(row, gain=LIMIT // 8 - 1, outer=1, inner=3)
        huge = replace(row, target=TARGET + 200, epsilon=(1 << EPSILON_BITS) - 1, shift=bench.pick(-9, 12))
        await bench.check(row, huge)
    # A row is read many times over, for sums that reach the upper halves of the adders.
    bench.fill(1, 1e9)
    row = bench.row(Operation.NORM, 64, source_int16=1, target_int16=1, inner=1, outer=1, count=64 * 130)
    gather = replace(row, scope=Scope.GATHER, inner=130, other_inner_step=0, gains=Gains.KEPT)
    await bench.check(gather, replace(row, scope=Scope.APPLY, shift=-4), stalls=0)


@limited_test(cycles=60_000)
async def groups_across_rows_and_instructions(dut: Any) -> None:
    """Groups share octets, so each must leave the one before it alone."""
    bench = await _Bench(dut).reset()
    for size, operation in (1, Operation.NORM), (3, Operation.NORM), (5, Operation.RMS), (12, Operation.NORM):
        whole = bench.row(operation, 3 * size, inner=3, outer=2, count=size * 9)
        bench.fill(whole.source_int16, 5000, 3000)
        bench.table(40, gain=LIMIT // 8)
        program = []
        for octet, skip in (divmod(first, 8) for first in range(0, 3 * size, size)):
            source, target = SOURCE + (octet << whole.source_int16), TARGET + (octet << whole.target_int16)
            group = replace(whole, source=source, other=source, target=target, table=TABLE + 8 * octet)
            group = replace(group, channels=size, other_channels=size, skip=skip, other_skip=skip)
            gather = replace(group, scope=Scope.GATHER, gains=Gains.KEPT)
            program += [replace(gather, hold=1), replace(gather, resume=1, outer=1, epsilon=0)]
            program.append(replace(group, scope=Scope.APPLY))
        await bench.check(*program)


@limited_test(cycles=60_000)
async def softmax_of_every_size_and_type(dut: Any) -> None:
    bench = await _Bench(dut).reset()
    for channels, int16 in itertools.product(SIZES, (0, 1)):
        bench.fill(int16, bench.pick(200, 6000), bench.pick(0, -32_700))
        exp = bench.row(Operation.EXP, channels, source_int16=int16, target_int16=0, gains=Gains.KEPT)
        exp = replace(exp, multiplier=bench.between(1 << 15, (1 << 16) - 1), shift=bench.between(15, 20))
        scale = bench.row(Operation.SCALE, bench.pick(*SIZES), inner=exp.inner, outer=exp.outer, shift=7)
        steps = {f"other_{loop}_step": getattr(exp, f"target_{loop}_step") for loop in ("inner", "outer")}
        scale = replace(scale, other=TARGET, other_channels=channels, other_int16=0, other_zero=0, **steps)
        await bench.check(exp, replace(scale, target=TABLE, gains=Gains.UNIFORM, gain=40_000, offset=128))
    for code in 0, -1:
        bench.put(TARGET, np.full(8 * 200, code, np.int8))
        await bench.check(replace(scale, target=TABLE, gains=Gains.UNIFORM, gain=40_000, shift=10))


@limited_test(cycles=10_000)
async def every_power_of_two(dut: Any) -> None:
    bench = await _Bench(dut).reset()
    steps = np.arange(9 * len(EXP_TABLE), dtype="<i2")
    bench.put(SOURCE, 500 - steps)
    row = bench.row(Operation.EXP, len(steps), source_int16=1, target_int16=0, inner=1, outer=1)
    await bench.check(replace(row, multiplier=1, gains=Gains.KEPT))


@limited_test(cycles=60_000)
async def products_shifts_and_clamps(dut: Any) -> None:
    """Every shift meets values of every size, so that both saturations and both clamps occur."""
    bench = await _Bench(dut).reset()
    for shift in range(-1, 32):
        product = shift % 2
        row = bench.row(Operation.PRODUCT if product else Operation.RESCALE, bench.pick(*SIZES), inner=3)
        bench.fill(row.source_int16, 2 ** bench.between(7, 16))
        bench.table(40, gain=1 << bench.between(6, 17), offset=bench.pick(1000, LIMIT))
        low, high = bench.pick((-128, 127), sorted(bench.between(-128, 127) for _ in range(2)))
        row = replace(row, shift=shift, gain_shift=shift // 2 % 4, low=low, high=high)
        other = {"other": OTHER, "other_int16": bench.between(0, 1), "other_inner_step": bench.pick(0, 11)}
        await bench.check(replace(row, multiplier=(1 << bench.between(1, 16)) - 1, **other))


@limited_test(cycles=30_000)
async def the_longest_table_and_work_in_place(dut: Any) -> None:
    """The table outlasts an EXP, and each instruction reads what the one before it has just written."""
    bench = await _Bench(dut).reset()
    bench.table(ROW_TABLE_CHANNELS, gain=LIMIT // 8)
    sizes = {"source_int16": 1, "target_int16": 1, "inner": 1, "outer": 1}
    longest = bench.row(Operation.NORM, ROW_TABLE_CHANNELS, target=SOURCE, **sizes)
    exp = bench.row(Operation.EXP, 9, target_int16=0, gains=Gains.KEPT, multiplier=1, shift=6)
    short = bench.row(Operation.RMS, 20, gains=Gains.KEPT, **sizes | {"inner": 9})
    short = replace(short, target=SOURCE, target_inner_step=short.source_inner_step)
    await bench.check(longest, exp, short, short, stalls=0.2)


@limited_test(cycles=30_000)
async def results_wait_for_the_port(dut: Any) -> None:
    """Words queue up behind a statistic, and each then gives two results while the port is mostly stalled."""
    bench = await _Bench(dut).reset()
    row = bench.row(
        Operation.NORM, 160, source_int16=0, target_int16=1, inner=1, outer=1, gains=Gains.UNIFORM
    )
    for _ in range(4):
        bench.fill(0, 5000)
        await bench.check(replace(row, gain=LIMIT // 8), stalls=0.7)


@limited_test(cycles=60_000)
async def turns_and_planes(dut: Any) -> None:
    bench = await _Bench(dut).reset()
    for operation, spread, units in itertools.product((Operation.TURN, Operation.PLANES), range(4), (1, 5)):
        lines, even_step = 8 * units >> spread, bench.between(20, 30)
        turn = Turn(
            operation=operation,
            inner=bench.between(1, 2),
            outer=bench.between(1, 2),
            source_inner_step=1 << spread,
            source_outer_step=100,
            target=TARGET,
            target_inner_step=units,
            target_outer_step=2 * units,
            blank=bench.between(-128, 127),
            units=units,
            spread=spread,
            line_step=bench.between(8, 14),
            lines=bench.pick(lines, lines - 1, bench.between(0, lines)),
            last_words=bench.between(1, 1 << spread),
            even_step=even_step,
            odd_step=bench.pick(even_step, 70),
        )
        await bench.check(turn)
