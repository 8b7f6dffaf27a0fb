"""Counts what a program makes the core do. Unlike cycles, these follow exactly from the instructions."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from bitdial_spec.config import WORD_BYTES, Config
from bitdial_spec.isa import Compute, Mode, Opcode, Transfer, chunk_copies, queue_of
from bitdial_spec.layers import ACCUMULATOR_BITS

from ..codegen import COMPUTES, ROWS, STORES
from ..image import Image
from ..ir import output_bytes
from .instruction_cycles import beats_per_pixel, kernel_taps, passes_per_position, work
from .row_cycles import row_work


@dataclass(frozen=True, kw_only=True)
class Events:
    """Counts of what the core does. They include padding, since the hardware works on it like any data."""

    busy_cycles: int = 0
    """The cycles that the core counts as neither a weight stall nor a data stall."""
    plane_operations: int = 0
    """Each adds or subtracts one activation, according to one bit of one weight."""
    multiplies: int = 0
    """Uses of the columns' multipliers: depthwise layers, pooling, and a convolution's zero-point term.

    Each element behind one of the row unit's statistics counts as one too.
    """
    outputs: int = 0
    """Sums that the output lanes requantize, and elements that the row unit rescales."""
    buffer_bytes: int = 0
    """Bytes written to and read from the accumulators and the weight FIFO."""
    scratchpad_bytes: int = 0
    weight_bytes: int = 0
    """The part of `read_bytes` that is weights, without the per-channel tables."""
    read_bytes: int = 0
    """Bytes read from external memory: weights, tables, activations and the program itself."""
    write_bytes: int = 0


def count_events(image: Image, widths: Mapping[str, int]) -> dict[str, Events]:
    """Returns the events of one run, by layer.

    A load counts towards the layer of the next instruction that works on data, and a store towards that of
    the last one.
    """
    counts: dict[str, Counter[str]] = {name: Counter() for name in image.macs}
    names = {COMPUTES: iter(image.compute_layers), ROWS: iter(image.row_layers)}
    done, layers = 0, [next(names[queue]) for queue in map(queue_of, image.instructions) if queue in names]
    for instruction in image.instructions if layers else ():
        stores = queue_of(instruction) == STORES
        tally = counts[layers[min(max(done - stores, 0), len(layers) - 1)]]
        if isinstance(instruction, Transfer):
            tally.update(_transfer_events(instruction, stores))
        elif isinstance(instruction, Compute):
            width = instruction.planes or widths[image.width_layers[instruction.layer]]
            tally.update(_compute_events(instruction, width, image.config))
        else:
            effort = row_work(instruction)
            tally.update(
                outputs=effort.outputs, multiplies=effort.counted, scratchpad_bytes=effort.words * WORD_BYTES
            )
        done += not isinstance(instruction, Transfer)
        tally["read_bytes"] += instruction.WORDS * WORD_BYTES
    return {name: Events(**tally) for name, tally in counts.items()}


def _transfer_events(transfer: Transfer, stores: bool) -> dict[str, int]:
    size = transfer.run * transfer.inner * transfer.outer * WORD_BYTES
    return {
        "write_bytes" if stores else "read_bytes": size,
        "scratchpad_bytes": size if transfer.opcode in (Opcode.LOAD, Opcode.STORE) else 0,
    }


def _compute_events(operation: Compute, width: int, config: Config) -> dict[str, int]:
    positions, pixels = operation.kernel_height * operation.kernel_width, operation.height * operation.width
    conv = operation.mode == Mode.CONV
    chunks = len(chunk_copies(operation.run, operation.tail, config.banks))
    windows = operation.tiles * pixels * kernel_taps(operation) * chunks
    lead_ins = operation.height * (kernel_taps(operation) - positions)
    issued = operation.tiles * (pixels * positions * passes_per_position(operation, width, config) + lead_ins)
    tiles = [operation.tile_words] * (operation.tiles - 1) + [operation.last_words]
    outputs = 0 if operation.hold else pixels * sum(tiles) * WORD_BYTES
    residual_bytes = bool(operation.residual_multiplier) + operation.int16_residual
    beats = sum(beats_per_pixel(operation, words, config) for words in tiles)
    effort = work(operation, operation, width, config)
    streamed = effort.streamed_bytes
    return {
        # Each pixel's first beat is already counted in `issued`.
        "busy_cycles": issued + pixels * (beats - len(tiles)),
        "plane_operations": issued * config.rows * config.columns if conv else 0,
        "multiplies": windows * config.columns,
        "outputs": outputs,
        "buffer_bytes": 2 * (issued * config.columns * ACCUMULATOR_BITS // 8 + streamed),
        "scratchpad_bytes": effort.parked_bytes
        + issued * config.rows
        + outputs * (output_bytes(operation) + residual_bytes),
        "weight_bytes": effort.weight_bytes,
        "read_bytes": streamed,
    }
