"""The instruction set.

A program is a list of instructions, which are dispatched in order to four queues: loads, computes, stores
and rows. Each queue runs in order and overlaps the others. Only the `wait_*` fields make one instruction wait
for another's results. Without them, even a compute starts reading before the previous one has finished
writing. An instruction of the row queue does see all that the ones before it in that queue wrote.

Addresses and steps count 8-byte words. Memory addresses are offsets from the BASE register. Scratchpad
addresses wrap, so a negative step is written modulo 2^16. Counts are at least 1.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum, IntFlag
from typing import ClassVar

from .config import LOOKUP_SLOTS, WORD_BYTES
from .fields import bit_fields, bits, pack, unpack
from .layers import CHANNEL_TABLES, FIXED_BITS, MULTIPLIER_BITS, RESIDUAL_MULTIPLIER_BITS
from .layers.rows import COUNT_BITS, EPSILON_BITS, OPERAND_BITS

FORMAT_VERSION = 2
"""The version of the instructions, weight packing and registers. A core runs only programs of its version."""

MEMORY_BITS = 29
SCRATCHPAD_BITS = 16
COUNTER_BITS = 22
LAYER_BITS = 12
LOOKUP_WORDS = 256 // WORD_BYTES
"""The size of one lookup table."""
LOOKUP_SETS = LOOKUP_SLOTS * CHANNEL_TABLES * LOOKUP_WORDS
"""From this word on, LOAD_LOOKUP writes sets of CHANNEL_TABLES tables. Below it, it writes single tables."""

ROW_TABLE_CHANNELS = 1024
"""The row unit holds this many channels' gains and offsets."""

QUEUES = ("loads", "computes", "stores", "rows")

TRACE_FIELDS = ("cycles", "weight_bytes", "weight_stalls", "data_stalls")
"""A trace record holds these counters, as little-endian 32-bit numbers."""
TRACE_WORDS = len(TRACE_FIELDS) * 4 // WORD_BYTES
TRACE_DEPTH = 12
"""Computing stops while this many trace records are waiting for their TRACE instructions."""


class Opcode(IntEnum):
    LOAD = 1
    """Copies from memory to the scratchpad."""
    LOAD_LOOKUP = 2
    """Copies from memory to the lookup memory, in the load queue. `lookup_words` gives the addresses."""
    STORE = 3
    """Copies from the scratchpad to memory."""
    TRACE = 4
    """Writes the oldest trace record to memory, in the store queue. `run` must be TRACE_WORDS."""
    COMPUTE = 5
    ROW = 6
    """Runs in the row unit, from scratchpad to scratchpad. It needs `transformers`."""


class Mode(IntEnum):
    CONV = 0
    """Uses the array. Each column sums `(level - weight_zero) * x` over the window, padding included."""
    DEPTHWISE = 1
    """Column j sums `(level - weight_zero) * (x[j] - fill)`, with a weight byte for each kernel position."""
    SUM = 2
    """Like DEPTHWISE, but reads no weights. Every level is 0, so `weight_zero = -1` gives a plain sum."""
    MAX = 3
    """Column j keeps the largest `x[j] - fill`. It needs `fill = -128` and `weight_zero = -1`."""


class Tail(IntFlag):
    """The short chunks that end each run of a CONV, after its whole windows. They need `fold_planes`."""

    QUARTER = 1
    """A quarter of a window, repeated four times down the rows. Each copy meets another plane."""
    HALF = 2
    """Half of a window, repeated twice. It comes before a quarter."""


def chunk_copies(run: int, tail: int, banks: int) -> list[int]:
    """Returns, for each chunk of a run, how many times it is repeated down the array's rows."""
    whole = run // banks if tail else -(-run // banks)
    return [1] * whole + [2] * bool(tail & Tail.HALF) + [4] * bool(tail & Tail.QUARTER)


@dataclass(frozen=True, kw_only=True)
class Transfer:
    """Moves `outer` x `inner` runs of consecutive words between memory and the chip."""

    WORDS: ClassVar[int]

    opcode: int = bits(3, "LOAD, LOAD_LOOKUP, STORE or TRACE")
    wait_transfers: int = bits(COUNTER_BITS, "A load waits for this many stores, and a store for loads")
    wait_computes: int = bits(COUNTER_BITS, "Wait until the compute queue has completed this many")
    wait_rows: int = bits(COUNTER_BITS, "The same for the row queue")
    memory: int = bits(MEMORY_BITS, "First word in memory")
    memory_inner_step: int = bits(MEMORY_BITS, "Step from one run to the next")
    memory_outer_step: int = bits(MEMORY_BITS, "Step from one group of runs to the next")
    chip: int = bits(SCRATCHPAD_BITS, "First word on the chip")
    chip_inner_step: int = bits(SCRATCHPAD_BITS, "Step from one run to the next")
    chip_outer_step: int = bits(SCRATCHPAD_BITS, "Step from one group of runs to the next")
    run: int = bits(SCRATCHPAD_BITS + 1, "Words in a run", default=1)
    inner: int = bits(16, "Runs in a group", default=1)
    outer: int = bits(16, "Number of groups", default=1)


@dataclass(frozen=True, kw_only=True)
class Compute:
    """Computes `tiles` channel tiles of `height` x `width` output pixels, in this loop nest:

        for t in tiles:                          reads a table
          for plane in planes - 1 down to 0:     CONV only; two at a time if `paired`
            for i in kernel_height, j in kernel_width, k in 0, banks, 2 * banks ... below run:
                                                 a pass: reads a block, or a weight byte a column
              for y in height, x in width:       a cycle each
                window = `banks` words at source + t * source_tile_step + y * source_y_step
                         + i * source_i_step + x * source_x_step + j * source_j_step + k

    Word w of a window is replaced by `fill` unless all of these hold:

        k + w < run
        0 <= row + y * row_stride + i * row_dilation < rows
        0 <= column + x * source_x_step + j * source_j_step + k + w < row_words

    A CONV with a `tail` has `run // banks` whole chunks, and then the tail's. With the planes, or pairs of
    planes, numbered from 0 at the top, a half chunk has a pass only at every second of them, and a quarter
    chunk at every fourth. That pass also covers the one or three below it, as far as the bit width reaches.

    The `parked` planes are read when their passes come, so the instruction's waits cover them.

    Outside CONV, column j takes byte j of the window, and `run` is at most `columns / 8`. A pass of DEPTHWISE
    or SUM adds the windows of `taps` consecutive x, from the pixel's own onwards, each with its own weights.
    It takes `taps - 1` more cycles for each y. The last j has `last_taps` in place of `taps`.

    A tile's last pass requantizes each pixel, and writes `tile_words` words (`last_words` in the last tile)
    at `target + t * tile_words + y * target_y_step + x * target_x_step`. The residual is read likewise.
    With `wide`, four times as many words are written, and tiles are four times as far apart. With `int16`,
    that factor is two, and with `int16_residual` it is two for the residual.
    """

    WORDS: ClassVar[int]
    FETCH_WORDS: ClassVar[int]
    """The weight fetcher gets only this many words, which hold every field up to `tile_words`."""

    opcode: int = bits(3, "COMPUTE", default=Opcode.COMPUTE)
    planes: int = bits(4, "Bit width, 1 to 8; or 0 to take it from the WIDTHS register of `layer`")
    layer: int = bits(LAYER_BITS, "Index into the WIDTHS registers")
    mode: int = bits(2, "CONV, DEPTHWISE, SUM or MAX")
    paired: int = bits(1, "CONV: the upper half of the columns holds the next plane of the lower half")
    wait_loads: int = bits(COUNTER_BITS, "Wait until the load queue has completed this many instructions")
    wait_computes: int = bits(COUNTER_BITS, "The same for the compute queue")
    wait_stores: int = bits(COUNTER_BITS, "The same for the store queue")
    wait_rows: int = bits(COUNTER_BITS, "The same for the row queue")
    fetch_waits: int = bits(1, "The weights are an activation: fetching them also waits for `wait_stores`")
    tables: int = bits(MEMORY_BITS, "First table, plus `(n - 1) * columns` at n bits if `per_width`")
    per_width: int = bits(1, "Each tile has eight tables, one for each bit width")
    tables_tile_step: int = bits(10, "Step from one tile's tables to the next tile's")
    weights: int = bits(MEMORY_BITS, "First plane of the first tile")
    plane_words: int = bits(17, "Size of a plane's whole chunks, or of a tile's DEPTHWISE weights")
    tail: int = bits(2, "CONV: 2 if each run ends in a half chunk, plus 1 if it ends in a quarter")
    tail_words: int = bits(17, "Size of the blocks of one short chunk, at all kernel positions")
    parked: int = bits(2, "CONV: this many top planes or pairs, 0 to 2, are read from the scratchpad")
    weights_tile_step: int = bits(20, "Step from one tile's weights to the next tile's")
    tiles: int = bits(12, "Number of channel tiles", default=1)
    tile_words: int = bits(4, "Output words per pixel and tile; each word has 8 table entries", default=1)
    last_words: int = bits(4, "Output words per pixel in the last tile, at most `tile_words`", default=1)
    height: int = bits(11, "Output rows; `height * width` is at most the accumulator depth", default=1)
    width: int = bits(11, "Output pixels in a row", default=1)
    kernel_height: int = bits(12, "Kernel rows: the steps of i", default=1)
    kernel_width: int = bits(12, "Kernel columns: the steps of j; 1 if a kernel row is one run", default=1)
    run: int = bits(14, "Consecutive words under the kernel at each (i, j)", default=1)
    taps: int = bits(2, "DEPTHWISE or SUM: taps in a pass, up to `depthwise_taps`; otherwise 1", default=1)
    last_taps: int = bits(2, "The same for the last j", default=1)
    source: int = bits(SCRATCHPAD_BITS, "Where the first window starts, even if that is padding")
    parked_at: int = bits(SCRATCHPAD_BITS, "Where those lie: tile by tile, with the lower plane first")
    source_tile_step: int = bits(SCRATCHPAD_BITS, "Step per tile")
    source_y_step: int = bits(SCRATCHPAD_BITS, "Step per output row")
    source_i_step: int = bits(SCRATCHPAD_BITS, "Step per kernel row")
    source_x_step: int = bits(SCRATCHPAD_BITS + 2, "Step per output pixel", signed=True)
    source_j_step: int = bits(SCRATCHPAD_BITS + 2, "Step per kernel column", signed=True)
    column: int = bits(SCRATCHPAD_BITS + 2, "Words from the row's start to the first window", signed=True)
    row_words: int = bits(SCRATCHPAD_BITS + 1, "Words of a row that are not padding")
    row: int = bits(16, "Row of the first window", signed=True)
    rows: int = bits(15, "Rows that are not padding")
    row_stride: int = bits(9, "Input rows per output row")
    row_dilation: int = bits(9, "Input rows per kernel row")
    fill: int = bits(8, "The code that padding reads as", signed=True)
    resume: int = bits(1, "One tile, not CONV: go on from the accumulators that `hold` left")
    hold: int = bits(1, "One tile, not CONV: write nothing, and keep the accumulators")
    target: int = bits(SCRATCHPAD_BITS, "First output word")
    target_y_step: int = bits(SCRATCHPAD_BITS, "Step per output row")
    target_x_step: int = bits(SCRATCHPAD_BITS, "Step per output pixel")
    residual: int = bits(SCRATCHPAD_BITS, "First residual word")
    residual_y_step: int = bits(SCRATCHPAD_BITS, "Step per output row")
    residual_x_step: int = bits(SCRATCHPAD_BITS, "Step per output pixel")
    residual_multiplier: int = bits(RESIDUAL_MULTIPLIER_BITS, "Scales the residual's code; 0 for no residual")
    offset: int = bits(FIXED_BITS, "Added before rounding: the zero points, and one half", signed=True)
    low: int = bits(8, "Lowest output code", signed=True, default=-128)
    high: int = bits(8, "Highest output code", signed=True, default=127)
    lookup: int = bits(2, "0 for none, or 1 + the slot of the lookup table, which is indexed by code + 128")
    by_channel: int = bits(1, f"The slot holds a set: a channel uses table `multiplier % {CHANNEL_TABLES}`")
    blank: int = bits(8, "The output of a channel that only fills up a word", signed=True)
    wide: int = bits(1, "Write the fixed-point value as int32: no shift, clamp, lookup or blank")
    int16: int = bits(1, "Write int16 codes, which keep 8 fraction bits: no lookup")
    int16_residual: int = bits(1, "The residual is int16; a tile then has at most `columns / 2` channels")
    trace: int = bits(1, "Record the counters when the last pixel has been issued")


class Operation(IntEnum):
    """What a ROW instruction does. `layers.rows` defines a, b and e for the layer that each names."""

    NORM = 0
    """`Norm` of the kind "standard". The statistic is the mean and 1 / sqrt(Σ (x - mean)^2 + epsilon)."""
    RMS = 1
    """`Norm` of the kind "rms". The statistic is 1 / sqrt(Σ x^2 + epsilon)."""
    EXP = 2
    """`Exp`, to int8, with `multiplier` and `shift` as its factor. The statistic is the maximum."""
    SCALE = 3
    """`Divide`. The statistic is 1 / the sum of `other`'s bytes; `other_zero` and `epsilon` must be 0."""
    RESCALE = 4
    """`Norm` of the kind "none", with b = `multiplier`. There is no statistic, and `other` is not read."""
    PRODUCT = 5
    """`Product`. There is no statistic. `other` has `channels` channels, and `skip` must be 0."""
    TURN = 6
    """Transposes bytes. The instruction is a `Turn`."""
    PLANES = 7
    """Splits bytes into weight planes. The instruction is a `Turn`."""


class Scope(IntEnum):
    """Which rows share a statistic. An operation that has none takes ROW."""

    ROW = 0
    """Each row of `other` gives the statistic for the same row of `source`."""
    GATHER = 1
    """All the rows of `other` give one statistic. `source` is not read, and nothing is written."""
    APPLY = 2
    """Every row of `source` uses the latest statistic, from a GATHER of the same operation."""


class Gains(IntEnum):
    """Where a ROW instruction's gains and offsets come from."""

    KEPT = 0
    """The table that the last LOADED left. EXP and GATHER, which use none, take this to leave it there."""
    LOADED = 1
    """A `RowEntry` for each position of a row, from the scratchpad at `table`. They are read first."""
    UNIFORM = 2
    """The fields `gain` and `offset`. This spoils the table."""


@dataclass(frozen=True, kw_only=True)
class RowLoops:
    """The fields with which both kinds of ROW instruction begin.

    Row (o, i), for o in `outer` and i in `inner`, starts at `source + o * source_outer_step +
    i * source_inner_step`, and likewise in `target` and `other`.
    """

    WORDS: ClassVar[int]

    opcode: int = bits(3, "ROW", default=Opcode.ROW)
    operation: int = bits(3, ", ".join(each.name for each in Operation))
    wait_loads: int = bits(COUNTER_BITS, "Wait until the load queue has completed this many instructions")
    wait_computes: int = bits(COUNTER_BITS, "The same for the compute queue")
    wait_stores: int = bits(COUNTER_BITS, "The same for the store queue")
    inner: int = bits(16, "Rows in a group", default=1)
    outer: int = bits(12, "Number of groups", default=1)
    source: int = bits(SCRATCHPAD_BITS, "First word that is read")
    source_inner_step: int = bits(SCRATCHPAD_BITS, "Step from one row to the next")
    source_outer_step: int = bits(SCRATCHPAD_BITS, "Step from one group of rows to the next")
    target: int = bits(SCRATCHPAD_BITS, "First word that is written")
    target_inner_step: int = bits(SCRATCHPAD_BITS, "Step from one row to the next")
    target_outer_step: int = bits(SCRATCHPAD_BITS, "Step from one group of rows to the next")
    blank: int = bits(8, "The code of padding; 0 for an int16 target", signed=True)


@dataclass(frozen=True, kw_only=True)
class Row(RowLoops):
    """Gathers a statistic from each row of `other`, and maps the same row of `source` to `target` with it.

    A row is a whole number of octets, of 8 positions each. An octet is one word of int8, or two of
    little-endian int16. In `source` and `target`, positions `skip` to `skip + channels - 1` are live. The
    target's earlier positions keep their values, and the rest of its last octet becomes `blank`. In `other`,
    positions `other_skip` to `other_skip + other_channels - 1` count. NORM, RMS and EXP usually have `other`
    equal to `source`. They differ if an instruction maps only a part of each row.

    Position p uses entry p of the table, so with one, `skip + channels` is at most ROW_TABLE_CHANNELS. LOADED
    reads whole octets of entries. A GATHER with `hold` keeps its sums for the next instruction that gathers,
    which must `resume`. `epsilon` counts only without `resume`, and `count` is the total in each of them.

    A word may be overwritten by the output for its own positions, or for later ones of its row or a later
    row. So work can be in place, unless the target's rows are longer than the source's.
    """

    scope: int = bits(2, "ROW, GATHER or APPLY")
    resume: int = bits(1, "GATHER: go on from the sums that `hold` left")
    hold: int = bits(1, "GATHER: keep the sums, and make no statistic yet")
    channels: int = bits(16, "Live positions in a row of `source` and `target`", default=1)
    skip: int = bits(3, "Positions before them")
    other: int = bits(SCRATCHPAD_BITS, "First word of the statistic's rows, or of PRODUCT's second factor")
    other_inner_step: int = bits(SCRATCHPAD_BITS, "Step from one row to the next")
    other_outer_step: int = bits(SCRATCHPAD_BITS, "Step from one group of rows to the next")
    other_channels: int = bits(16, "Positions in a row of `other` that count for the statistic", default=1)
    other_skip: int = bits(3, "Positions before them")
    source_int16: int = bits(1, "`source` is int16, and not int8")
    other_int16: int = bits(1, "The same for `other`")
    target_int16: int = bits(1, "The same for `target`")
    source_zero: int = bits(8, "The zero point of `source`; NORM and EXP need none", signed=True)
    other_zero: int = bits(8, "The same for `other`", signed=True)
    count: int = bits(COUNT_BITS, "NORM: the number of elements behind a statistic", default=1)
    epsilon: int = bits(EPSILON_BITS, "NORM and RMS: added to the sum of squares, and at least 1")
    multiplier: int = bits(MULTIPLIER_BITS, "EXP and RESCALE: multiplies each value")
    shift: int = bits(6, "Added to e, for the first right shift", signed=True)
    gains: int = bits(2, "KEPT, LOADED or UNIFORM")
    table: int = bits(SCRATCHPAD_BITS, "LOADED: the word that holds the entry for position 0")
    gain: int = bits(OPERAND_BITS, "UNIFORM: every channel's gain", signed=True)
    offset: int = bits(OPERAND_BITS, "UNIFORM: every channel's offset", signed=True)
    gain_shift: int = bits(2, "The second right shift is 8 + 4 times this")
    low: int = bits(8, "Lowest output code, or its upper byte", signed=True, default=-128)
    high: int = bits(8, "Highest output code, or its upper byte", signed=True, default=127)


@dataclass(frozen=True, kw_only=True)
class Turn(RowLoops):
    """Makes eight words from each eight that it reads. A row has `units` such units.

    A row reads lines of `n = 2^spread` consecutive words, which start `line_step` apart. Its word k, which is
    word `k % 8` of unit `k // 8`, is at `(k // n) * line_step + k % n` from the row's start. It reads as
    `blank` bytes if `k // n >= lines`, or if i is the last and `k % n >= last_words`.

        TURN:    byte j of output word p is byte p of word j
        PLANES:  bit 8 * j + b of output word p is bit 7 - p of byte b of word j, inverted if p is 0

    Unit u's output word 0 is at u from the row's start in `target`. Word p + 1 follows word p by `even_step`
    if p is even, and otherwise by `odd_step`. The source and the target must not overlap.

    With n = `banks` and a line for each column, the PLANES of a row are one block in each of the eight
    planes. Then i counts the passes, and o the tiles.
    """

    operation: int = bits(3, "TURN or PLANES", default=Operation.TURN)
    units: int = bits(13, "Units of eight words in a row", default=1)
    spread: int = bits(2, "A line has 2 to the power of this many words")
    line_step: int = bits(SCRATCHPAD_BITS, "Step from one line to the next")
    lines: int = bits(16, "Lines in each row that are not padding")
    last_words: int = bits(4, "Words of a line that are not padding, in each group's last row", default=8)
    even_step: int = bits(SCRATCHPAD_BITS, "Step from a unit's output word 0, 2, 4 or 6 to the next")
    odd_step: int = bits(SCRATCHPAD_BITS, "Step from its word 1, 3 or 5 to the next")


def _words(record: type, *, through: str | None = None) -> int:
    """Returns the number of words that hold an instruction, or only its fields up to the named one."""
    fields = bit_fields(record)
    return math.ceil(fields[through or list(fields)[-1]].end / (8 * WORD_BYTES))


Transfer.WORDS = _words(Transfer)
Compute.WORDS = _words(Compute)
Compute.FETCH_WORDS = _words(Compute, through="tile_words")
RowLoops.WORDS = _words(Row)

Instruction = Transfer | Compute | Row | Turn


def queue_of(instruction: Instruction) -> int:
    """Returns the index in QUEUES of the queue that runs an instruction."""
    if isinstance(instruction, Transfer):
        return QUEUES.index("loads" if instruction.opcode in (Opcode.LOAD, Opcode.LOAD_LOOKUP) else "stores")
    return QUEUES.index("computes" if isinstance(instruction, Compute) else "rows")


_WAITS = (
    {1: "wait_computes", 2: "wait_transfers", 3: "wait_rows"},
    {0: "wait_loads", 1: "wait_computes", 2: "wait_stores", 3: "wait_rows"},
    {0: "wait_transfers", 1: "wait_computes", 3: "wait_rows"},
    {0: "wait_loads", 1: "wait_computes", 2: "wait_stores"},
)
"""For each queue, the field with which its instructions wait for each queue that they can wait for."""


def waits_of(instruction: Instruction) -> list[int]:
    """Returns how many instructions each of the QUEUES must have completed before this one starts."""
    waits = [0] * len(QUEUES)
    for index, name in _WAITS[queue_of(instruction)].items():
        waits[index] = getattr(instruction, name)
    return waits


def wait_fields(instruction: Instruction, waits: Sequence[int]) -> dict[str, int]:
    """Returns the fields that give an instruction these waits. Only a compute waits for its own queue."""
    return {name: waits[index] for index, name in _WAITS[queue_of(instruction)].items()}


def lookup_words(slot: int, *, by_channel: bool) -> range:
    """Returns the chip addresses at which LOAD_LOOKUP fills a slot with a set, or with a single table.

    The two ranges lead to the same memory, so either load replaces all that the slot held.
    """
    first, words = (LOOKUP_SETS, CHANNEL_TABLES * LOOKUP_WORDS) if by_channel else (0, LOOKUP_WORDS)
    return range(first + slot * words, first + (slot + 1) * words)


def encode(instruction: Instruction) -> bytes:
    """Returns an instruction's bytes, as they lie in a program."""
    return pack(instruction).to_bytes(instruction.WORDS * WORD_BYTES, "little")


def decode(program: bytes) -> Iterator[Instruction]:
    """Yields the instructions of a program."""
    position = 0
    while position < len(program):
        head = unpack(RowLoops, program[position])
        kind: type[Instruction] = Compute if head.opcode == Opcode.COMPUTE else Transfer
        if head.opcode == Opcode.ROW:
            kind = Turn if head.operation >= Operation.TURN else Row
        end = position + kind.WORDS * WORD_BYTES
        yield unpack(kind, int.from_bytes(program[position:end], "little"))
        position = end
