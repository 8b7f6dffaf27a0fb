"""The array's cell, in three equivalent forms."""

from amaranth import Cat, Const, Module, Mux, Signal, Value, signed
from amaranth.lib import data, wiring
from amaranth.lib.memory import Memory
from amaranth.lib.wiring import In, Out
from amaranth.utils import exact_log2

from bitdial_hw.lib.adders import Addition, Chosen, Negated, add
from bitdial_hw.lib.pipeline import delay, register, require_power_of_two, split, state, wire
from bitdial_spec.config import Config
from bitdial_spec.errors import BitdialError

FEWEST_PAIRS = 8
"""A smaller cell would have a shorter latency than the stages of `WordCell` need."""
TERM_BITS = 9
FIELD_BITS = 14
FIELDS = 4
"""Terms travel four to a word, each in a field of FIELD_BITS, so that words can be added without a carry from
one field to the next. The gaps are constant zeros, which cost nothing in hardware.
"""


def pack_terms(terms: list[Value]) -> list[Value]:
    """Returns the terms as words of FIELDS each."""
    gap = FIELD_BITS - TERM_BITS
    spaced = [Cat(term, Const(0, gap)) for term in terms]
    return [Cat(spaced[start : start + FIELDS]) for start in range(0, len(terms), FIELDS)]


def unpack_terms(words: list[Value]) -> list[Value]:
    return [field[:TERM_BITS] for word in words for field in split(word, FIELD_BITS)]


def unbiased(total: Value) -> Value:
    """Returns a sum of 2^n terms as a signed number. Their biases add up to the weight of its top bit."""
    return Cat(total[:-1], ~total[-1]).as_signed()


def _mask(bit: Value) -> Value:
    """Returns a term of all ones if `bit` is set, and of all zeros if not."""
    return Mux(bit, (1 << TERM_BITS) - 1, 0)


def _level(pair: int) -> int:
    """Returns the depth in the adder tree of the adder that takes this pair's sign, with 0 at the leaves.

    Adder number n joins the subtree that ends with pair n to the one that follows it, so its depth is the
    number of trailing ones in n. The last pair has no subtree after it, and its adder adds `above`.
    """
    lowest_clear_bit = ~pair & (pair + 1)
    return lowest_clear_bit.bit_length() - 1


def _at_level(bits: Value, level: int) -> Value:
    """Given a bit for each pair, returns those of the pairs whose adders are at one level of the tree."""
    return bits[(1 << level) - 1 :: 2 << level]


def _place_in_level(pair: int) -> int:
    """Returns where a pair's bit is among those that `_at_level` returns."""
    return pair >> (_level(pair) + 1)


def choices_layout(pairs: int) -> data.StructLayout:
    """Returns the layout of a column's weights in a cell, as `Cell.recode` produces them.

    For each pair of rows, `differ` picks `a - b` in place of `a + b`, and `negate` changes its sign.
    """
    return data.StructLayout({"differ": pairs, "negate": pairs})


class Cell(wiring.Component):
    """For each column, adds one term from each pair of rows to `above`: `a + b`, `a - b`, or the negative of
    either.

    Terms have 256 added, which makes them and their negatives unsigned. `above` and `below` have no such
    bias, and are signed numbers of `bits` bits. `below` follows the terms by `latency` cycles, and follows
    `above` by one.

    Weights are double-buffered. Write every column, `per_write` at a time, and raise `swap` in a later cycle.
    The new weights apply from the cycle after that.
    """

    def __init__(self, *, pairs: int, columns: int, per_write: int, bits: int = 15) -> None:
        require_power_of_two("a cell's number of pairs", pairs, least=FEWEST_PAIRS)
        if not 1 <= per_write <= columns or columns % per_write:
            raise BitdialError(f"a cell's {columns} columns cannot be written {per_write} at a time")
        self.pairs, self.columns, self.per_write = pairs, columns, per_write
        self.latency = exact_log2(pairs) + 1
        super().__init__(
            {
                "sums": In(FIELDS * FIELD_BITS).array(pairs // FIELDS),
                "differences": In(FIELDS * FIELD_BITS).array(pairs // FIELDS),
                "swap": In(1),
                "write": In(1),
                "index": In(range(columns // per_write)),
                "choices": In(choices_layout(pairs)).array(per_write),
                "above": In(signed(bits)).array(columns),
                "below": Out(signed(bits)).array(columns),
            }
        )

    @classmethod
    def recode(cls, digits: Value) -> Value:
        """Returns the choices for one column's digits. A digit is 1 for +1 and 0 for -1."""
        return Cat(digits[0::2] ^ digits[1::2], ~digits[0::2])

    def _double_buffer(self, m: Module, bits: list[Value], name: str, lag: int = 0) -> list[Signal]:
        """Double-buffers some bits of each of `choices`, and returns the active copy for each column.

        Writes and swaps take effect `lag` cycles late, for a level of the adder tree that works that much
        later.
        """
        controls = {"swap": self.swap, "write": self.write, "index": self.index}
        swap, write, index = (delay(m, x, lag, name=f"{name}_{port}") for port, x in controls.items())
        bits = [delay(m, x, lag, name=f"{name}_data_{position}") for position, x in enumerate(bits)]
        shadows, actives = (
            [state(len(bits[0]), name=f"column_{column}_{name}_{copy}") for column in range(self.columns)]
            for copy in ("shadow", "active")
        )
        for column, (shadow, active) in enumerate(zip(shadows, actives, strict=True)):
            with m.If(write & (index == column // self.per_write)):
                m.d.sync += shadow.eq(bits[column % self.per_write])
            with m.If(swap):
                m.d.sync += active.eq(shadow)
        return actives


class TreeCell(Cell):
    """The portable form, with a 4-input LUT for each bit of a term and then a registered adder tree.

    A term is negated by inverting it and adding 1. Each adder's carry input supplies that 1 for one term.
    """

    def elaborate(self, platform: object) -> Module:
        m = Module()
        sums, differences = unpack_terms(self.sums), unpack_terms(self.differences)
        actives = map(
            choices_layout(self.pairs), self._double_buffer(m, list(map(Value.cast, self.choices)), "choices")
        )
        for column, (active, above, below) in enumerate(zip(actives, self.above, self.below, strict=True)):
            carries = [
                delay(m, bit, _level(pair), name=f"column_{column}_carry_{pair}")
                for pair, bit in enumerate(active.negate)
            ]
            nodes = [
                Mux(active.differ[pair], differences[pair], sums[pair]) ^ _mask(active.negate[pair])
                for pair in range(self.pairs)
            ]
            while len(nodes) > 1:
                operands = zip(nodes[::2], nodes[1::2], carries[::2], strict=True)
                count = len(nodes) // 2
                nodes = [
                    register(
                        m, left + right + carry, len(left) + 1, name=f"column_{column}_sum_{index}_of_{count}"
                    )
                    for index, (left, right, carry) in enumerate(operands)
                ]
                carries = carries[1::2]
            total = above + unbiased(nodes[0]) + carries[0]
            m.d.comb += below.eq(register(m, total, len(below), name=f"column_{column}_total"))
        return m


class CarryCell(Cell):
    """The form for the ECP5, whose carry cells can choose or negate an operand as they add it.

    An adder never negates its right-hand operand. It leaves that sign for the next level to apply, and
    negates its left-hand operand if the two signs differ. So only every second pair needs LUTs of its own,
    and `negate` is stored relative to the right-hand operand's sign.
    """

    @classmethod
    def recode(cls, digits: Value) -> Value:
        differ, negate = split(super().recode(digits), len(digits) // 2)
        relative = [bit ^ negate[pair + (1 << _level(pair))] for pair, bit in enumerate(negate[:-1])]
        return Cat(differ, relative, negate[-1])

    def elaborate(self, platform: object) -> Module:
        m = Module()
        differs = self._double_buffer(m, [choices.differ for choices in self.choices], "differ")
        levels = [
            self._double_buffer(
                m,
                [_at_level(choices.negate, level) for choices in self.choices],
                f"negate_level_{level}",
                level,
            )
            for level in range(self.latency)
        ]
        for column, (differ, above, below) in enumerate(zip(differs, self.above, self.below, strict=True)):
            signs = [levels[_level(pair)][column][_place_in_level(pair)] for pair in range(self.pairs)]
            # Each adder has the number of the pair whose sign it takes.
            nodes = [
                state(TERM_BITS + 1 + _level(pair), name=f"column_{column}_sum_{pair}")
                for pair in range(self.pairs - 1)
            ]
            nodes.append(state(len(below), name=f"column_{column}_total"))
            additions = [self._addition(pair, differ, signs, nodes) for pair in range(self.pairs - 1)]
            own = wire(m, unbiased(nodes[self.pairs // 2 - 1]), len(below), name=f"column_{column}_own")
            additions.append(Negated(above.as_unsigned(), own, signs[-1]))
            # The three adders of each four pairs share a carry chain, and all the higher adders share
            # another.
            for chain in (
                *([quad, quad + 1, quad + 2] for quad in range(0, self.pairs, 4)),
                range(3, self.pairs, 4),
            ):
                totals = add(
                    m,
                    [additions[pair] for pair in chain],
                    ecp5=True,
                    share=len(chain),
                    name=f"column_{column}",
                )
                m.d.sync += [nodes[pair].eq(total) for pair, total in zip(chain, totals, strict=True)]
            m.d.comb += below.eq(nodes[-1])
        return m

    def _addition(self, pair: int, differ: Value, signs: list[Value], nodes: list[Signal]) -> Addition:
        """Returns what the adder with this number adds: two terms at a leaf, and two subtrees higher up."""
        if level := _level(pair):
            reach = 1 << (level - 1)
            return Negated(nodes[pair + reach], nodes[pair - reach], signs[pair])
        sums, differences = unpack_terms(self.sums), unpack_terms(self.differences)
        left = Mux(differ[pair], differences[pair], sums[pair]) ^ _mask(signs[pair])
        return Chosen(left, differ[pair + 1], differences[pair + 1], sums[pair + 1], signs[pair])


class WordCell(Cell):
    """The form for simulation: it handles four terms with each machine operation.

    Weights are stored as ready-made masks. They are in memories, which a simulator updates only on a write.
    """

    STAGES = 4
    """One cycle adds the words, two fold their fields in half, and one adds `above`."""

    def elaborate(self, platform: object) -> Module:
        m = Module()
        bank = state(1)
        m.d.sync += bank.eq(bank ^ self.swap)
        for position, choices in enumerate(self.choices):
            differ, negate = (
                [
                    self._stored(m, mask, bank, f"{name}_{position}_word_{word}")
                    for word, mask in enumerate(pack_terms([_mask(bit) for bit in choices[name]]))
                ]
                for name in ("differ", "negate")
            )
            # This also takes the terms' biases away, modulo the size of the top field.
            bias = -self.pairs << (FIELDS * FIELD_BITS - FIELD_BITS + TERM_BITS - 1)
            carried = sum(choices.negate) | bias % (1 << FIELDS * FIELD_BITS)
            carries = self._stored(m, carried, bank, f"carries_{position}")
            for index, column in enumerate(range(position, self.columns, self.per_write)):
                words = zip(self.sums, self.differences, differ, negate, strict=True)
                # The mask `pick` selects the difference in place of the sum, and `invert` inverts the result.
                terms = (((s ^ d) & pick[index]) ^ s ^ invert[index] for s, d, pick, invert in words)
                half = FIELDS * FIELD_BITS // 2
                fields = register(m, sum(terms, carries[index]), 2 * half, name=f"column_{column}_fields")
                halves = register(m, fields[:half] + fields[half:], half, name=f"column_{column}_halves")
                total = register(
                    m,
                    halves[:FIELD_BITS] + halves[FIELD_BITS:],
                    signed(FIELD_BITS),
                    name=f"column_{column}_sum",
                )
                below = self.below[column]
                m.d.comb += below.eq(
                    register(
                        m,
                        self.above[column] + delay(m, total, self.latency - self.STAGES),
                        len(below),
                        name=f"column_{column}_total",
                    )
                )
        return m

    def _stored(self, m: Module, value: Value, bank: Value, name: str) -> list[Value]:
        """Double-buffers a value for each write index, and returns the active ones."""
        writes = self.columns // self.per_write
        memory = Memory(shape=len(value), depth=2 * writes, init=[])
        m.submodules[name] = memory
        write = memory.write_port()
        m.d.comb += [write.en.eq(self.write), write.addr.eq(Cat(~bank, self.index)), write.data.eq(value)]
        reads = [memory.read_port(domain="comb") for _ in range(writes)]
        m.d.comb += [read.addr.eq(Cat(bank, Value.cast(index))) for index, read in enumerate(reads)]
        return [read.data for read in reads]


def cell_form(config: Config, *, fast: bool) -> type[Cell]:
    """Returns the form of cell that a core is built from."""
    return WordCell if fast else CarryCell if config.ecp5_adders else TreeCell
