"""The systolic array of one-bit processing elements."""

from amaranth import Cat, Const, Module, Mux, Value, signed
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out
from amaranth.utils import exact_log2

from bitdial_hw.lib.pipeline import adder_tree, delay, register, split
from bitdial_spec.config import Config

from ..layouts import FOLD, QUARTERS, WORD_BITS, Layouts
from .cell import TERM_BITS, Cell, pack_terms, unbiased, unpack_terms

CELL_ROWS = 32
CELL_COLUMNS = 16
TERM_BIAS = 1 << (TERM_BITS - 1)
"""Added to each term to make it unsigned."""
TERM_CYCLES = 1
"""The stage TERMS forms `a + b` and `a - b` in front of each row of cells."""


class Array(wiring.Component):
    """Multiplies a window of int8 activations by a block of digits, each +1 or -1, in every cycle.

    Terms move from cell to cell across the columns, and sums move down. `sums` follow the window by `latency`
    cycles, and `window_sum`, the plain sum of its activations, by `window_sum_latency`.

    The next block is written through `write`, `index` and `digits` while the current one is in use. Raise
    `swap` after its last word, in the cycle before its first window.

    With `fold_planes`, a window may repeat a half or a quarter of itself, and each copy then meets another
    plane, the least significant first. `fold` and `discard` come with the window. The sum is halved on its
    way from one copy to the next, so `sums` have fraction bits, and `window_sum` counts only the last copy.

    A block's words go to the cells of a row in turn, which keeps the columns of one output lane in one cell.
    """

    def __init__(self, config: Config, *, cell: type[Cell]) -> None:
        layouts = Layouts(config)
        self.config, self.cell = config, cell
        self.pairs = min(config.rows // QUARTERS if config.fold_planes else config.rows, CELL_ROWS) // 2
        self.cells_down = config.rows // (2 * self.pairs)
        self.cells_across = max(1, config.columns // CELL_COLUMNS)
        self.per_write = layouts.stream_bits // config.rows
        self.window_sum_latency = TERM_CYCLES + exact_log2(self.pairs) + self.cells_down
        self.latency = self.window_sum_latency + self.cells_across - 1
        super().__init__(
            {
                "window": In(WORD_BITS).array(config.banks),
                "fold": In(FOLD),
                "discard": In(layouts.discards),
                "swap": In(1),
                "write": In(1),
                "index": In(range(config.columns // self.per_write)),
                "digits": In(layouts.stream_bits),
                "sums": Out(layouts.folded_sum).array(config.columns),
                "window_sum": Out(layouts.column_sum),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        columns = range(self.config.columns)
        partial: list[Value] = [Const(0)] * len(columns)
        fractions: list[Value] = [Cat()] * len(columns)
        window_sum: Value = Const(0)
        # A row of cells takes the sums from above this many cycles after its terms are formed.
        joining = TERM_CYCLES + exact_log2(self.pairs)
        for down in range(self.cells_down):
            sums, differences = self._terms(m, down)
            row_sum = adder_tree(m, unpack_terms(sums), name=f"row_{down}_window_sum")
            folding = []
            if down and self.config.fold_planes:
                starts_copy = self.fold.halves if 2 * down == QUARTERS else self.fold.quarters
                flags = Cat(starts_copy, *(half[down - 1] for half in self.discard))
                folding = [delay(m, flags, joining + down, name=f"row_{down}_folding")]
                window_sum = Mux(folding[0][0], 0, window_sum)
            window_sum = register(
                m, window_sum + unbiased(row_sum), signed(self._bits(down)), name=f"window_sum_to_row_{down}"
            )
            digits = [split(column, 2 * self.pairs)[down] for column in split(self.digits, self.config.rows)]
            # Each row of cells runs a cycle behind the one above, so that the sums from above arrive in time.
            choices = [
                delay(m, self.cell.recode(part), TERM_CYCLES + down, name=f"row_{down}_choices_{index}")
                for index, part in enumerate(digits)
            ]
            turn = exact_log2(self.cells_across)
            writes = Cat(self.write & (self.index[:turn] == across) for across in range(self.cells_across))
            controls = {"swap": self.swap, "write": writes, "index": self.index[turn:]}
            control = [
                delay(m, signal, TERM_CYCLES + down, name=f"row_{down}_{name}")
                for name, signal in controls.items()
            ]
            moving = [sums, differences, choices, control, folding]
            for across in range(self.cells_across):
                if across:
                    moving = [[register(m, value) for value in values] for values in moving]
                cell = self._cell(m, down, across, *moving[:-1])
                own = (c for c in columns if self._cell_of(c) == across)
                for column, above, below in zip(own, cell.above, cell.below, strict=True):
                    if folding:
                        halve, *discards = moving[-1][0]
                        whole = Cat(Const(0, 1), fractions[column], partial[column]).as_signed()
                        passed = Mux(discards[2 * column // len(columns)], 0, Mux(halve, whole >> 1, whole))
                        fractions[column] = register(m, passed[:down], name=f"fraction_{down}_{column}")
                        partial[column] = passed[down:].as_signed()
                    m.d.comb += above.eq(partial[column])
                    partial[column] = below

        for column, output in enumerate(self.sums):
            # Cells further left finish earlier, so their sums are delayed to leave with the rest.
            early = self.cells_across - 1 - self._cell_of(column)
            total = Cat(fractions[column], partial[column])
            m.d.comb += output.eq(delay(m, total, early, name=f"sum_{column}"))
        m.d.comb += self.window_sum.eq(window_sum)
        return m

    def _bits(self, down: int) -> int:
        """Returns the width of a signed sum down to this row of cells."""
        return (TERM_BIAS * self.pairs * (down + 1)).bit_length() + 1

    def _cell_of(self, column: int) -> int:
        """Returns which cell of a row holds a column."""
        return (column // self.per_write) % self.cells_across

    def _terms(self, m: Module, down: int) -> tuple[list[Value], list[Value]]:
        """Returns `a + b` and `a - b` for each pair of rows in one row of cells. All columns share them."""
        words = len(self.window) // self.cells_down
        skewed = [delay(m, word, down) for word in self.window[down * words : (down + 1) * words]]
        rows = [byte.as_signed() for word in skewed for byte in split(word, 8)]
        pairs = list(zip(rows[0::2], rows[1::2], strict=True))

        def biased(terms: list[Value], name: str) -> list[Value]:
            flipped = [term.as_unsigned() ^ TERM_BIAS for term in terms]
            return [
                register(m, word, name=f"row_{down}_{name}_{index}")
                for index, word in enumerate(pack_terms(flipped))
            ]

        return biased([a + b for a, b in pairs], "sums"), biased([a - b for a, b in pairs], "differences")

    def _cell(self, m: Module, down: int, across: int, *moving: list[Value]) -> Cell:
        """Adds one cell, and connects the terms, weights and controls that move past it."""
        columns = self.config.columns // self.cells_across
        cell = self.cell(pairs=self.pairs, columns=columns, per_write=self.per_write, bits=self._bits(down))
        m.submodules[f"cell_{down}_{across}"] = cell
        *operands, (swap, writes, index) = moving
        m.d.comb += [cell.swap.eq(swap), cell.write.eq(writes[across]), cell.index.eq(index)]
        for ports, values in zip((cell.sums, cell.differences, cell.choices), operands, strict=True):
            m.d.comb += [port.eq(value) for port, value in zip(ports, values, strict=True)]
        return cell
