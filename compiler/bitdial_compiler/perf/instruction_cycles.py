"""Estimates how long the core takes over one compute instruction when nothing makes it wait.

Limits that the RTL is built from come from `bitdial_spec.hardware`. The cycle counts here are the model's own
approximations of the RTL's latencies, and are the same for every configuration.
"""

from typing import NamedTuple

from bitdial_spec.config import WORD_BYTES, Config
from bitdial_spec.hardware import BEATS_IN_FLIGHT, BURST_BEATS, SHORTEST_PASS
from bitdial_spec.isa import Compute, Mode

from ..ir import ceil_div, output_bytes

BURST_BYTES = BURST_BEATS * WORD_BYTES
"""The longest burst on a 32-bit or 64-bit bus. Bursts end at multiples of it, so buffers start at one."""
SWAP_CYCLES = 2
"""The cycles between the arrival of a pass's weights and its first pixel."""
DECODE_CYCLES = 13
"""The cycles from the end of one compute instruction until the next has left its queue and been decoded."""
READ_CYCLES = 16
"""The cycles that a read spends inside the core, on top of the memory's latency."""
DRAIN_CYCLES = 31
"""The cycles from issuing the last pixel until the instruction counts as complete."""


class Work(NamedTuple):
    """The cycles and bytes that one compute instruction needs."""

    cycles: int
    weight_bytes: int
    table_bytes: int
    opening_bytes: int
    """The bytes that must leave the weight FIFO before the first pass can start."""
    closing_cycles: int
    """The length of the last pass, during which the next instruction gets ready."""
    bank_conflict: bool
    """Whether the last pass writes the same bank in every cycle, which holds up loads and stores."""


def work(operation: Compute, taps: int, pixels: int, width: int, config: Config) -> Work:
    """Returns the work of an instruction whose kernel has `taps` positions, over this many output pixels.

    `width` is the bit width, which is used if the instruction leaves that to the WIDTHS registers.
    """
    passes, pass_bytes = taps, config.columns if operation.mode == Mode.DEPTHWISE else 0
    if operation.mode == Mode.CONV:
        planes = ceil_div(operation.planes or width, 1 + operation.paired)
        passes, pass_bytes = taps * planes * ceil_div(operation.run, config.banks), config.block_bytes
    # A table has a word for each channel, and a word of output has WORD_BYTES channels.
    table_bytes = operation.tile_words * WORD_BYTES * WORD_BYTES

    def last_pass(words: int) -> int:
        return max(pixels * beats_per_pixel(operation, words, config), SHORTEST_PASS)

    def weight_cycles(size: int) -> int:
        return size // config.stream_bytes + SWAP_CYCLES

    # A pass lasts at least until the next pass's weights, and between tiles the next table, have arrived.
    plain_pass = max(pixels, SHORTEST_PASS, weight_cycles(pass_bytes))
    between_tiles = max(last_pass(operation.tile_words), weight_cycles(pass_bytes + table_bytes))
    closing = last_pass(operation.last_words)
    writes_every_cycle = not operation.hold and beats_per_pixel(operation, operation.last_words, config) == 1
    return Work(
        cycles=operation.tiles * (passes - 1) * plain_pass + (operation.tiles - 1) * between_tiles + closing,
        weight_bytes=operation.tiles * passes * pass_bytes,
        table_bytes=operation.tiles * table_bytes,
        opening_bytes=table_bytes + pass_bytes,
        closing_cycles=closing,
        bank_conflict=writes_every_cycle and operation.target_x_step % config.banks == 0,
    )


def beats_per_pixel(operation: Compute, words: int, config: Config) -> int:
    """Returns the cycles that a pixel takes in the last pass of a tile with this many words of channels.

    It takes one for every `lanes` bytes that it writes, and at least two if it reads a residual.
    """
    if operation.hold:
        return 1
    written = words * WORD_BYTES * output_bytes(operation)
    return max(ceil_div(written, config.lanes), 2 if operation.residual_multiplier else 1)


def round_trip(config: Config) -> int:
    """Returns the cycles from deciding to read until the first word can be used."""
    return config.memory_latency + READ_CYCLES


def bandwidth(config: Config) -> float:
    """Returns the bytes a cycle that the memory port can sustain in one direction."""
    in_flight = BEATS_IN_FLIGHT * config.stream_bytes / round_trip(config)
    return min(config.memory_bytes_per_cycle, config.axi_bits / 8, in_flight)
