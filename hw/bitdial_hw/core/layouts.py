"""The layouts of the records that pass between the core's units."""

from amaranth import Shape, signed
from amaranth.lib import data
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


def record_layout(record: type, *names: str) -> data.StructLayout:
    """Returns the layout of one of the specification's records, or of only the named fields."""
    fields = bit_fields(record)
    return data.StructLayout(
        {name: Shape(fields[name].bits, fields[name].signed) for name in names or fields}
    )


TRANSFER = record_layout(Transfer)
COMPUTE = record_layout(Compute)
TABLE_ENTRY = record_layout(TableEntry)
REQUANTIZATION = record_layout(
    Compute, "residual_multiplier", "offset", "low", "high", "lookup", "by_channel", "blank", "wide"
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
        # A read or write of the scratchpad by the DMA.
        self.access = data.StructLayout(
            {
                "address": self.address,
                "bank": config.banks,  # the address's bank, one-hot
                "write": 1,
                "data": WORD_BITS,
            }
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
        # What the accumulators do with each pixel of a pass.
        self.operation = data.StructLayout(
            {
                "conv": 1,
                "max": 1,
                "low_plane": 1,  # the upper half of the columns holds the next plane down; add it in
                "multiply": 1,  # add the multipliers' products, which in CONV is the weight zero's term
                "clear": 1,  # start from 0, and not from the accumulator
                "shift": 2,  # shift the accumulator right: by 1 to start a plane, by 2 for a pair
                "fill": signed(8),
            }
        )
        # What travels down the pipeline with each pixel.
        self.pixel = data.StructLayout(
            {
                "valid": 1,
                "swap": 1,  # this is the first pixel of a pass, so switch to the new weights
                "index": exact_log2(config.accumulator_depth),  # the address of the pixel's accumulators
                "operation": self.operation,
            }
        )
        # One cycle of the output stage: which tile's constants, which group of `lanes` columns, and, for
        # int32 outputs, which quarter of that group.
        self.beat = data.StructLayout(
            {"slot": exact_log2(TILE_SLOTS), "group": exact_log2(self.groups), "quarter": 2}
        )
