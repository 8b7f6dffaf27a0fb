"""The on-chip memory for activations."""

from enum import IntEnum, auto

from amaranth import Const, Module, Mux, Signal, Value
from amaranth.lib import data, stream, wiring
from amaranth.lib.memory import Memory
from amaranth.lib.wiring import In, Out
from amaranth.utils import exact_log2

from bitdial_hw.lib.pipeline import delay, ram, register, select
from bitdial_spec.config import WORD_BYTES, Config

from ..layouts import FOLD, QUARTERS, WORD_BITS, Layouts


class ReadStage(IntEnum):
    """The cycles of a read of the scratchpad, counted from its address."""

    ADDRESS = 0
    """Each bank's row is worked out."""
    READ = auto()
    """The banks are read."""
    CAPTURE = auto()
    """The words are registered, since a block RAM's output is slow."""
    ROTATE = auto()
    """The words are rotated by up to three places. The shared port picks its one word instead."""
    MASK = auto()
    """The rotation is completed, and padding is replaced by `fill`."""


class Scratchpad(wiring.Component):
    """Dual-port memory banks, with consecutive words in consecutive banks.

    The window port reads one word from every bank in each cycle, starting at any address, and outputs them
    WINDOW_LATENCY cycles later. Words whose `keep` bit is clear become `fill`. Those two inputs belong to the
    stage `ReadStage.MASK`. `fold` comes with the address, and repeats the window's first half or quarter.

    The shared port writes the engine's outputs, which never wait. The DMA's `access` gets the banks that the
    outputs leave free, and a read through it answers on `read_data` after READ_LATENCY cycles.
    """

    WINDOW_LATENCY = ReadStage.MASK + 1
    READ_LATENCY = ReadStage.ROTATE + 1

    def __init__(self, config: Config) -> None:
        self.config, layouts = config, Layouts(config)
        self.bank_bits = exact_log2(config.banks)
        super().__init__(
            {
                "window_address": In(layouts.address),
                "fold": In(FOLD),
                "keep": In(config.banks),
                "fill": In(8),
                "window": Out(WORD_BITS).array(config.banks),
                "output_address": In(layouts.address),
                "output_enable": In(layouts.output_words),
                "output_words": In(WORD_BITS).array(layouts.output_words),
                "access": In(stream.Signature(layouts.access)),
                "read_data": Out(WORD_BITS),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        banks = [ram(WORD_BITS, self.config.scratchpad_words >> self.bank_bits) for _ in self.window]
        for index, bank in enumerate(banks):
            m.submodules[f"bank_{index}"] = bank
        self._window_port(m, banks)
        self._shared_port(m, banks)
        return m

    def _rows(self, m: Module, address: Value, port: str) -> list[Value]:
        """Returns, a cycle later, the row that each bank needs for the consecutive words from `address`."""
        first, row = address[: self.bank_bits], address[self.bank_bits :]
        following = Signal.like(row, name=f"{port}_following_row")
        m.d.comb += following.eq(row + 1)
        # The banks below the first one hold words from the following row.
        rows = [Mux(bank < first, following, row) for bank in range(self.config.banks - 1)]
        return [register(m, value, name=f"{port}_row") for value in (*rows, row)]

    def _window_port(self, m: Module, banks: list[Memory]) -> None:
        words = []
        for bank, row in zip(banks, self._rows(m, self.window_address, "window"), strict=True):
            read = bank.read_port()
            m.d.comb += read.addr.eq(row)
            words.append(register(m, read.data, name="bank_word"))

        # Each place of the window has its own rotation, since a folded window repeats earlier words. Places
        # that are four apart rotate alike in the first step.
        first = delay(m, self.window_address[: self.bank_bits], ReadStage.CAPTURE, name="first_bank")
        amounts = [register(m, first)] * len(words)
        if self.config.fold_planes:
            fold, size = delay(m, self.fold, ReadStage.CAPTURE), len(words) // QUARTERS
            rotations = (first - size * (quarter - repeated(fold, quarter)) for quarter in range(QUARTERS))
            by_quarter = [register(m, value, len(first), name="rotation") for value in rotations]
            amounts = [amount for amount in by_quarter for _ in range(size)]
        words = _rotate(words, [amounts[place % 4][:2] for place in range(len(words))], 1)
        words = [register(m, word, name="rotated_word") for word in words]
        if len(words) > 4:
            words = _rotate(words, [register(m, amount[2:], name="far_rotation") for amount in amounts], 4)
        for keep, word, output in zip(self.keep, words, self.window, strict=True):
            m.d.comb += output.eq(
                register(m, Mux(keep, word, self.fill.replicate(WORD_BYTES)), name="window_word")
            )

    def _shared_port(self, m: Module, banks: list[Memory]) -> None:
        first = self.output_address[: self.bank_bits]
        rows = self._rows(m, self.output_address, "output")
        enables = Signal(len(banks), name="output_banks")
        # This rotates the outputs' enables to their banks.
        unwrapped = self.output_enable << first
        m.d.sync += enables.eq(unwrapped | (unwrapped >> len(banks)))
        count = len(self.output_words)
        # Bank b always takes its output from bus `b % count`, so the outputs are rotated onto only `count`
        # buses.
        buses = [
            register(
                m,
                select(first, [self.output_words[(bus - step) % count] for step in range(count)]),
                name=f"output_bus_{bus}",
            )
            for bus in range(count)
        ]

        access = self.access.payload
        wanted, wanted_row = access.address[: self.bank_bits], access.address[self.bank_bits :]
        m.d.comb += self.access.ready.eq(~(enables & access.bank).any())
        answers = []
        for index, bank in enumerate(banks):
            read, write = bank.read_port(), bank.write_port()
            row = register(m, Mux(enables[index], rows[index], wanted_row), name=f"shared_row_{index}")
            writes = enables[index] | (self.access.valid & access.write & access.bank[index])
            m.d.comb += [
                read.addr.eq(row),
                write.addr.eq(row),
                write.en.eq(register(m, writes, name=f"shared_write_{index}")),
                write.data.eq(
                    register(
                        m, Mux(enables[index], buses[index % count], access.data), name=f"shared_data_{index}"
                    )
                ),
            ]
            answers.append(register(m, read.data, name=f"shared_word_{index}"))
        m.d.comb += self.read_data.eq(
            register(
                m, select(delay(m, wanted, ReadStage.ROTATE, name="wanted_bank"), answers), name="read_word"
            )
        )


def repeated(fold: data.View, quarter: int) -> Value:
    """Returns which quarter of the plain window a quarter of a folded window shows."""
    return Mux(fold.quarters, 0, Mux(fold.halves, quarter % 2, Const(quarter, 2)))


def _rotate(words: list[Value], amounts: list[Value], unit: int) -> list[Value]:
    """Returns the words rotated, so that word `i + amounts[i] * unit` is in place i."""
    return [
        select(amount, [words[(i + step * unit) % len(words)] for step in range(1 << len(amount))])
        for i, amount in enumerate(amounts)
    ]
