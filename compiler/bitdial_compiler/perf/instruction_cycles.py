"""Estimates how long the core takes over one compute instruction when nothing makes it wait.

Limits that the RTL is built from come from `bitdial_spec.hardware`. The cycle counts here are the model's own
approximations of the RTL's latencies, and are the same for every configuration.
"""

from typing import NamedTuple

from bitdial_spec.config import WORD_BYTES, Config
from bitdial_spec.hardware import BEATS_IN_FLIGHT, BURST_BEATS, SHORTEST_PASS
from bitdial_spec.isa import Compute, Mode, chunk_copies

from ..ir import Loops, ceil_div, output_bytes

BURST_BYTES = BURST_BEATS * WORD_BYTES
"""The longest burst on a 32-bit or 64-bit bus. Bursts end at multiples of it, so buffers start at one."""
SWAP_CYCLES = 2
"""The cycles between the arrival of a pass's weights and its first pixel."""
PARKED_CYCLES = 7
"""A block from the scratchpad takes this much longer than one from the weight FIFO."""
DECODE_CYCLES = 13
"""The cycles from the end of one compute instruction until the next has left its queue and been decoded."""
READ_CYCLES = 16
"""The cycles that a read spends inside the core, on top of the memory's latency."""
DRAIN_CYCLES = 31
"""The cycles from issuing the last pixel until the instruction counts as complete."""


class Work(NamedTuple):
    """The cycles and bytes that one compute instruction needs."""

    cycles: float
    weight_bytes: int
    table_bytes: int
    parked_bytes: int
    """The part of the weights that comes from the scratchpad, and not through the weight FIFO."""
    opening_bytes: int
    """The bytes that must leave the weight FIFO before the first pass can start."""
    closing_cycles: float
    """The length of the last pass, during which the next instruction gets ready."""
    bank_conflict: bool
    """Whether the last pass writes the same bank in every cycle, which holds up loads and stores."""

    @property
    def streamed_bytes(self) -> int:
        """The bytes of tables and weights that it reads from memory."""
        return self.table_bytes + self.weight_bytes - self.parked_bytes


def passes_per_position(operation: Compute, width: int, config: Config) -> int:
    """Returns the passes that a tile takes for each (i, j), at its own bit width or else this one."""
    if operation.mode != Mode.CONV:
        return 1
    return _passes(operation, ceil_div(operation.planes or width, 1 + operation.paired), config)


def _passes(operation: Compute, steps: int, config: Config) -> int:
    """Returns the passes that a run takes at the top `steps` planes, or pairs of planes."""
    return sum(
        ceil_div(steps, copies) for copies in chunk_copies(operation.run, operation.tail, config.banks)
    )


def kernel_taps(loops: Loops | Compute) -> int:
    """Returns the number of positions in the kernel."""
    return loops.kernel_height * ((loops.kernel_width - 1) * loops.taps + loops.last_taps)


def work(operation: Compute, loops: Loops | Compute, width: int, config: Config) -> Work:
    """Returns the work of an instruction with these loops.

    `width` is the bit width, which is used if the instruction leaves that to the WIDTHS registers.
    """
    pixels, positions = loops.height * loops.width, loops.kernel_height * loops.kernel_width
    passes = positions * passes_per_position(operation, width, config)
    tap_bytes = config.columns if operation.mode == Mode.DEPTHWISE else 0
    pass_bytes, tile_bytes = tap_bytes * loops.taps, tap_bytes * kernel_taps(loops)
    if operation.mode == Mode.CONV:
        pass_bytes, tile_bytes = config.block_bytes, passes * config.block_bytes
    # Each row of a pass takes a cycle more for every tap after the first.
    lead_in = loops.height * (kernel_taps(loops) - positions) / positions
    # A table has a word for each channel, and a word of output has WORD_BYTES channels.
    table_bytes = operation.tile_words * WORD_BYTES * WORD_BYTES

    def last_pass(words: int) -> float:
        return max(pixels * beats_per_pixel(operation, words, config), SHORTEST_PASS) + lead_in

    def weight_cycles(size: int) -> int:
        return size // config.stream_bytes + SWAP_CYCLES

    # A pass lasts at least until the next pass's weights, and between tiles the next table, have arrived.
    plain_pass = max(max(pixels, SHORTEST_PASS) + lead_in, weight_cycles(pass_bytes))
    between_tiles = max(last_pass(operation.tile_words), weight_cycles(pass_bytes + table_bytes))
    steps = min(ceil_div(operation.planes or width, 1 + operation.paired), operation.parked)
    parked = positions * _passes(operation, steps, config) if steps else 0
    reading_parked = parked * max(weight_cycles(pass_bytes) + PARKED_CYCLES - plain_pass, 0)
    # A first block that is parked cannot be read until the instruction's waits are over.
    late_start = weight_cycles(pass_bytes) + PARKED_CYCLES if parked == passes else 0
    tile_cycles = (passes - 1) * plain_pass + reading_parked
    closing = last_pass(operation.last_words)
    writes_every_cycle = not operation.hold and beats_per_pixel(operation, operation.last_words, config) == 1
    return Work(
        cycles=late_start + operation.tiles * tile_cycles + (operation.tiles - 1) * between_tiles + closing,
        weight_bytes=operation.tiles * tile_bytes,
        table_bytes=operation.tiles * table_bytes,
        parked_bytes=operation.tiles * parked * pass_bytes,
        opening_bytes=table_bytes + (pass_bytes if parked < passes else 0),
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
