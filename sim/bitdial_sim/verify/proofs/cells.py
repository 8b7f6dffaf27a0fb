"""Proofs of the array's arithmetic, and that all forms of its cell and of its adders are equivalent.

A solver that works on bits cannot reorder a sum of eight numbers in any useful time. So long sums are proved
by induction over their inputs. The result is right when all inputs are 0, and raising one input by 1 changes
the result by the right amount, whatever the values of that input and those before it. Any values of the
inputs can be reached by such steps, up or down.
"""

from collections.abc import Sequence

from amaranth import Cat, Const, Mux, Signal, Value, signed

from bitdial_hw.core.engine.array import CELL_ROWS, Array
from bitdial_hw.core.engine.cell import TERM_BITS, Cell, TreeCell, pack_terms
from bitdial_hw.core.layouts import QUARTERS
from bitdial_hw.lib.adders import Addition, Chosen, Masked, Negated, add
from bitdial_hw.lib.pipeline import delay, register, select, split
from bitdial_spec.config import Config
from bitdial_spec.layers import ACCUMULATOR_BITS, WIDTHS

from .claims import Claims

SMALL = Config(rows=16, columns=8, lanes=4)
PAIRS = CELL_ROWS // 2
ZERO = 2
"""The cycle in which all inputs are 0, after one to write the weights and one to swap them in.

Each input in turn then gets two cycles: one at its chosen value, and one raised by 1.
"""
SCRIPT_CYCLES = 48
"""The bound for proofs that follow a script. Their witnesses show that it is past their last claim."""


def plane(claims: Claims) -> None:
    """The last column sums `digit * activation` over all rows, for any digits and any window."""
    digits, cycle = claims.constant(SMALL.rows), claims.cycle()
    rows = [claims.constant(signed(8)) for _ in digits]
    window = Cat(_stepped(cycle, x, 1, row) for row, x in enumerate(rows))
    array = _array(claims, cycle, digits, window)
    steps = [(Mux(digit, 1, -1), x != 127) for digit, x in zip(digits, rows, strict=True)]
    _induction(claims, array.sums[-1], cycle - array.latency, Const(0), steps)


def widths(claims: Claims) -> None:
    """After n planes of its weight, the last row's activation has been multiplied by the level at n bits."""
    m, others = claims.m, SMALL.rows - 1
    code, x, cycle = claims.constant(signed(8)), claims.constant(signed(8)), claims.cycle()
    digit = select(cycle >> 1, [~code[7], *code[6::-1]])
    array = _array(claims, cycle, Cat(Const(0, others), digit), Cat(Const(0, 8 * others), x))

    total = Signal(signed(18))
    for width in WIDTHS:
        arrives = 2 * width + array.latency
        with m.If(cycle == arrives):
            m.d.sync += total.eq(total + array.sums[-1].shift_left(8 - width))
        level = (2 * code.shift_right(8 - width) + 1).shift_left(8 - width)
        claims.claim(f"the product at {width} bits is right", total == level * x, when=cycle == arrives + 1)
    claims.witness((cycle == arrives + 1) & (total == 255 * 128))


def folds(claims: Claims) -> None:
    """Each quarter of the rows adds its sum at the weight of its plane, or nothing if that is discarded."""
    config = Config(columns=8, lanes=4)
    size, cycle = config.rows // QUARTERS, claims.cycle()
    digits, fold, discard = claims.constant(QUARTERS), claims.constant(2), claims.constant(QUARTERS - 1)
    rows = [claims.constant(signed(8)) for _ in digits]
    window = Cat(Cat(_stepped(cycle, x, 1, row), Const(0, 8 * size - 8)) for row, x in enumerate(rows))
    array = _array(claims, cycle, Cat(digit.replicate(size) for digit in digits), window, config)
    claims.m.d.comb += [array.fold.eq(fold), array.discard[1].eq(discard)]
    claims.assume(fold != 2)
    steps = []
    for quarter, (digit, x) in enumerate(zip(digits, rows, strict=True)):
        later = QUARTERS - 1 - quarter
        # These count eighths, since the sums have three fraction bits.
        weight = Mux(discard[quarter:].any(), 0, Mux(fold[1], 8 >> later, Mux(fold[0], 8 >> later // 2, 8)))
        steps.append((Mux(digit, weight, -weight), x != 127))
    _induction(claims, array.sums[-1], cycle - array.latency, Const(0), steps)


def sums(claims: Claims, form: type[Cell]) -> None:
    """A column of the largest cell adds its pairs' terms to `above`. Every form is held to the same sum."""
    m = claims.m
    digits, cycle = claims.constant(2 * PAIRS), claims.cycle()
    m.submodules.cell = cell = form(pairs=PAIRS, columns=1, per_write=1)
    terms, steps = [], []
    for pair, (first, second) in enumerate(split(digits, 2)):
        both = [(claims.constant(TERM_BITS), claims.constant(1)) for _ in range(2)]
        terms.append([_stepped(cycle, term, rise, pair) for term, rise in both])
        rise = Mux(first ^ second, both[1][1], both[0][1])
        steps.append((Mux(first, rise, -rise), ~Cat(term.all() & rise for term, rise in both).any()))
    # Half of its range leaves room for the cell's own sum.
    above = claims.constant(signed(len(cell.above[0]) - 1))
    steps.append((Const(1), above != (1 << len(above) - 1) - 1))
    _drive(claims, cell, list(zip(*terms, strict=True)), [digits], write=cycle == 0, swap=cycle == 1)
    m.d.comb += cell.above[0].eq(delay(m, _stepped(cycle, above, 1, PAIRS).as_signed(), cell.latency - 1))
    # Terms have 256 added, so the negative of the term 0 is 512. The sum has those taken away.
    start = (sum(~digits[0::2]) << TERM_BITS) - (PAIRS << TERM_BITS - 1)
    _induction(claims, cell.below[0], cycle - cell.latency, start, steps)


def timing(claims: Claims, form: type[Cell]) -> None:
    """With one pair in use, four columns equal `TreeCell`'s in every cycle, under any writes and swaps."""
    m, idle = claims.m, PAIRS // 2 - 1
    terms = [[claims.any(TERM_BITS), *[Const(0, TERM_BITS)] * idle] for _ in range(2)]
    digits = [Cat(claims.any(2), Const(-1, 2 * idle)) for _ in range(2)]
    swap, write, index = claims.any(1), claims.any(1), claims.any(1)
    tree, other = cells = [kind(pairs=idle + 1, columns=4, per_write=2) for kind in (TreeCell, form)]
    above = Cat(Cat(claims.any(1), Const(0, len(port) - 1)) for port in tree.above)
    for cell in cells:
        m.submodules += cell
        m.d.comb += [cell.index.eq(index), Cat(cell.above).eq(above)]
        _drive(claims, cell, terms, digits, write=write, swap=swap)

    written = Signal(2)
    m.d.sync += written.eq(Mux(swap, 0, written | (write << index)))
    claims.assume(~swap | (written.all() & ~write))
    loaded = delay(m, claims.ever(swap), tree.latency, reset=True)
    claims.claim("the columns are equal", Cat(tree.below) == Cat(other.below), when=loaded)
    claims.witness(loaded & swap)


def adders(claims: Claims) -> None:
    """Each kind of addition is the same in ECP5 carry cells as in logic, at odd and even
    widths and chained.
    """
    additions: list[Addition] = []
    for bits in ACCUMULATOR_BITS, 17:
        x, y, z, flag, carry = (claims.any(size) for size in (bits, bits, bits, 1, 1))
        additions += [Chosen(x, flag, y, z, carry), Masked(x, y, flag), Negated(x, y[:-1], carry)]
    plain = Cat(add(claims.m, additions, ecp5=False))
    for share in 1, 2, len(additions):
        claims.claim("the sums are equal", Cat(add(claims.m, additions, ecp5=True, share=share)) == plain)
    claims.witness(claims.ever(plain[-1]))


def _stepped(cycle: Value, value: Value, rise: Value | int, turn: int) -> Value:
    """Returns an input of an induction: 0 before its turn, then `value`, but raised by `rise`
    for one cycle.
    """
    shown = ZERO + 1 + 2 * turn
    return Mux(cycle < shown, 0, Mux(cycle == shown + 1, value + rise, value))[: len(value)]


def _induction(
    claims: Claims, result: Value, cycle: Value, start: Value, steps: list[tuple[Value, Value]]
) -> None:
    """Claims that `result` starts at `start`, and changes rightly at each step.

    Each step gives the change that it must make, and whether its input can rise without overflowing.
    """
    base = register(claims.m, result)
    claims.claim("the sum is right for inputs of 0", result == start, when=cycle == ZERO)
    for turn, (change, room) in enumerate(steps):
        raised = room & (cycle == ZERO + 2 + 2 * turn)
        claims.claim("each input adds its share", result == base + change, when=raised)
    claims.witness(raised)


def _array(claims: Claims, cycle: Value, digits: Value, window: Value, config: Config = SMALL) -> Array:
    """Adds an array whose last column's digits are written in even cycles and swapped in in odd ones."""
    claims.m.submodules.array = array = Array(config, cell=TreeCell)
    claims.m.d.comb += [
        array.write.eq(~cycle[0]),
        array.swap.eq(cycle[0]),
        array.index.eq(-1),
        array.digits.eq(Cat(claims.any(len(array.digits) - len(digits)), digits)),
        Cat(array.window).eq(window),
    ]
    return array


def _drive(
    claims: Claims,
    cell: Cell,
    terms: Sequence[Sequence[Value]],
    digits: Sequence[Value],
    *,
    write: Value,
    swap: Value,
) -> None:
    sums, differences = terms
    claims.m.d.comb += [
        Cat(cell.sums).eq(Cat(pack_terms(list(sums)))),
        Cat(cell.differences).eq(Cat(pack_terms(list(differences)))),
        Cat(cell.choices).eq(Cat(map(cell.recode, digits))),
        cell.write.eq(write),
        cell.swap.eq(swap),
    ]
