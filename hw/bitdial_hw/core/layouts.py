"""The layouts of the records that pass between the core's units."""

from amaranth import Shape, signed
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out
from amaranth.utils import ceil_log2, exact_log2

from bitdial_spec.config import LOOKUP_SLOTS, WORD_BYTES, Config
from bitdial_spec.fields import bit_fields
from bitdial_spec.hardware import BURST_BEATS
from bitdial_spec.isa import COUNTER_BITS, LOOKUP_WORDS, MEMORY_BITS, QUEUES, Compute, Transfer
from bitdial_spec.layers import CHANNEL_TABLES
from bitdial_spec.packing import TableEntry

WORD_BITS = 8 * WORD_BYTES
WORD_SHIFT = exact_log2(WORD_BYTES)

TILE_SLOTS = 4
"""The output stage holds the constants of this many tiles. Four are enough: even the shortest tile has left
the stage before its slot is overwritten.
"""

QUARTERS = 4
"""An array that folds planes has this many rows of cells. Each can hold another plane."""
FOLD = data.StructLayout({"halves": 1, "quarters": 1})
"""Says what a window repeats down the array's rows: half of itself, or a quarter if both bits are set."""


def record_layout(record: type, *names: str) -> data.StructLayout:
    """Returns the layout of one of the specification's records, or of only the named fields."""
    fields = bit_fields(record)
    return data.StructLayout(
        {name: Shape(fields[name].bits, fields[name].signed) for name in names or fields}
    )


def unused_fields(config: Config) -> dict[str, int]:
    """Returns the fields of a compute instruction that this core has no use for, with the values it assumes.

    Replacing them by these constants is what removes an option's control logic from a core without it.
    """
    return (
        ({} if config.fold_planes else {"tail": 0, "tail_words": 0})
        | ({} if config.depthwise_taps > 1 else {"taps": 1, "last_taps": 1})
        | ({} if config.can_park else {"parked": 0})
        | ({} if config.transformers else {"int16": 0, "int16_residual": 0})
    )


TRANSFER = record_layout(Transfer)
COMPUTE = record_layout(Compute)
TABLE_ENTRY = record_layout(TableEntry)
REQUANTIZATION = record_layout(
    Compute, "residual_multiplier", "offset", "low", "high", "lookup", "by_channel", "blank", "wide", "int16"
)
"""The fields of a compute instruction that the output stage needs."""
PROGRESS = data.StructLayout(dict.fromkeys(QUEUES, COUNTER_BITS))
"""The number of instructions that each queue has completed."""
LOOKUP_WRITE = data.StructLayout(
    {
        "enable": 1,
        "address": exact_log2(LOOKUP_SLOTS * LOOKUP_WORDS * WORD_BYTES),
        "entries": 8 * CHANNEL_TABLES,
    }
)
"""A write of one row of the lookup memory, which holds one code's entry in each table of a slot."""


class Layouts:
    """The widths and layouts that depend on the configuration."""

    def __init__(self, config: Config) -> None:
        self.stream_bits = 8 * config.stream_bytes
        self.stream_words = config.stream_bytes // WORD_BYTES
        self.address = exact_log2(config.scratchpad_words)
        self.burst_words = BURST_BEATS * self.stream_words
        self.column_sum = signed(exact_log2(config.rows) + 9)
        # Each halving of a folded plane's sum adds a bit below the point.
        self.fraction_bits = QUARTERS - 1 if config.fold_planes else 0
        self.folded_sum = signed(self.column_sum.width + self.fraction_bits)
        self.residual_bits = 16 if config.transformers else 8
        self.output_words = max(1, config.lanes // WORD_BYTES)
        self.groups = config.columns // config.lanes

        # A run is any number of consecutive words, and a burst is the part of one that fits an AXI burst.
        self.run = data.StructLayout(
            {
                "memory": MEMORY_BITS,
                "chip": self.address,
                "words_less_one": MEMORY_BITS,  # the length, stored like AXI's
                "lookup_or_trace": 1,  # these take the place of the scratchpad on the chip
                "last": 1,  # whether this is the last run of its instruction
            }
        )
        self.burst = data.StructLayout({**self.run.members, "words_less_one": exact_log2(self.burst_words)})
        self.loaded_word = data.StructLayout(
            {"chip": self.address, "lookup": 1, "last": 1, "data": WORD_BITS}
        )
        # A read or write of the scratchpad by the DMA or the row unit.
        self.access = data.StructLayout(
            {
                "address": self.address,
                "bank": config.banks,  # the address's bank, one-hot
                "write": 1,
                "data": WORD_BITS,
            }
        )
        # The row unit's reads and writes. `last` marks a write that `written` is to confirm.
        self.row_request = data.StructLayout(
            {"address": self.address, "write": 1, "last": 1, "data": WORD_BITS}
        )
        self.row_port = wiring.Signature(
            {
                "requests": Out(stream.Signature(self.row_request)),
                "answered": In(1),
                "answer": In(WORD_BITS),
                "written": In(1),
            }
        )

        # The engine's reads of weights that are parked in the scratchpad.
        self.parked_port = wiring.Signature(
            {"addresses": Out(stream.Signature(self.address)), "answered": In(1), "answer": In(WORD_BITS)}
        )

        # One word of the weight stream, with flags that say which unit it is for.
        self.weights = data.StructLayout(
            {
                "block": 1,  # `data` is part of a block, for the array
                "depthwise": 1,  # `data` is weight bytes, for the depthwise multipliers
                "table": 1,  # `data` is table entries
                "index": ceil_log2(config.columns),  # which word of the block or table this is
                "planes": 4,  # the bit width that depthwise weights are truncated to
                "slot": exact_log2(TILE_SLOTS),
                "data": self.stream_bits,
            }
        )
        # For each half of the columns, a bit for each row of cells but the last. It discards the sum down to
        # that row, whose planes lie beyond the bit width.
        self.discards = data.ArrayLayout(QUARTERS - 1, 2)
        # What the array and the accumulators do with each pixel of a pass.
        self.operation = data.StructLayout(
            {
                "conv": 1,
                "max": 1,
                "fold": FOLD,
                "discard": self.discards,
                "low_plane": 1,  # the upper half of the columns holds the next planes down; add them in
                "lead": 2,  # one bit for each earlier sample that an output of the depthwise filter includes
                "unweighted": 1,  # those samples have the weight 1
                "multiply": 1,  # add the multipliers' products, which in CONV is the weight zero's term
                "clear": 1,  # start from 0, and not from the accumulator
                "shift": 2,  # shift the accumulator right: by 1 to start a plane, by 2 for a pair
                "early_shift": 1,  # shift the total right by 2 as it is written, for a step of four planes
                "fill": signed(8),
            }
        )
        # What travels down the pipeline with each pixel.
        self.pixel = data.StructLayout(
            {
                "valid": 1,
                "sample": 1,  # its window enters the depthwise filter, as do those that lead up to a row
                "swap": 1,  # this is the first pixel of a pass, so switch to the new weights
                "index": exact_log2(config.accumulator_depth),  # the address of the pixel's accumulators
                "operation": self.operation,
            }
        )
        # One cycle of the output stage: which tile's constants, which group of `lanes` columns, and, for
        # int32 or int16 outputs, which quarter or half of that group.
        self.beat = data.StructLayout(
            {"slot": exact_log2(TILE_SLOTS), "group": exact_log2(self.groups), "quarter": 2}
        )
