"""Transposes eight words of eight bytes."""

from amaranth import Cat, Module, Mux, Signal
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from bitdial_hw.lib.pipeline import delay, register, select, split, state
from bitdial_spec.config import WORD_BYTES

from ..layouts import WORD_BITS
from .layouts import BEAT, JOB, RESULT
from .unpacker import Unpacker

FREED_AT = 2
"""The turner is handed back after this output, as the next unit's first word takes until the last to come."""


class Turner(wiring.Component):
    """Takes a unit's eight words as rows, and then puts out its eight columns, one a cycle."""

    def __init__(self) -> None:
        super().__init__(
            {
                "job": In(JOB),
                "beat": In(BEAT),
                "word": In(WORD_BITS),
                "results": Out(stream.Signature(RESULT, always_ready=True)),
                "freed": Out(1),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        # For PLANES, byte p of a row collects plane p's bit from each of the word's bytes.
        digits = [code ^ 0x80 for code in split(self.word, 8)]
        planes = Cat(digit[7 - plane] for plane in range(8) for digit in digits)
        arriving = register(m, Mux(self.job.planes, planes, self.word))
        arrives = delay(m, self.beat.turn, Unpacker.WORD_LAG + 1, reset=True, name="arrives")
        filling = Signal(WORD_BYTES, init=1)
        rows = [state(WORD_BITS, name=f"row_{index}") for index in range(WORD_BYTES)]
        with m.If(arrives):
            m.d.sync += filling.eq(filling.rotate_left(1))
            for row, fills in zip(rows, filling, strict=True):
                with m.If(fills):
                    m.d.sync += row.eq(arriving)

        column = Signal(range(WORD_BYTES))
        draining = Signal()
        m.d.sync += [
            draining.eq((arrives & filling[-1]) | (draining & ~column.all())),
            column.eq(column + draining),
            self.results.valid.eq(draining),
            self.freed.eq(column == FREED_AT),
        ]
        turned = register(m, Cat(select(column, split(row, 8)) for row in rows))
        last = register(m, column.all())
        m.d.comb += [self.results.payload.data.eq(turned), self.results.payload.last.eq(last)]
        return m
