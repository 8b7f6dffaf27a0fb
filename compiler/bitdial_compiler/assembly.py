"""Turns lowered stages into an image: plans them, generates their programs and lays out the memory.

The memory holds, in order: weights and tables, the programs, working memory, and the trace records.
"""

import functools
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from bitdial_spec.config import WORD_BYTES
from bitdial_spec.errors import BitdialError
from bitdial_spec.isa import MEMORY_BITS, TRACE_WORDS, Compute, Instruction, encode
from bitdial_spec.layers import Conv, Layer, MatMul
from bitdial_spec.model import QuantizedModel

from .codegen import WORKING_ORIGIN, ProgramBuilder
from .dispatch import interleaved
from .image import Image, Placement
from .ir import Buffer, round_up
from .lowering import Lowered, stem
from .lowering.builder import Value
from .perf.instruction_cycles import BURST_BYTES
from .schedule.allocation import LiveRange, allocate
from .schedule.parking import park
from .schedule.planner import Group, plan
from .stages import Stage

BURST_WORDS = BURST_BYTES // WORD_BYTES
MOST_WORDS = (1 << MEMORY_BITS) - BURST_WORDS


class StageOrder(NamedTuple):
    """Stages in the order in which they run."""

    stages: Sequence[Stage]
    pauses: Collection[Stage] = ()
    """A program ends after each of these stages, and the next program carries on from there."""


def assemble(model: QuantizedModel, lowered: Lowered, batch: int, kept: Sequence[str] = ()) -> Image:
    """Returns the image whose one program runs all the stages of `lowered`."""
    [[image]] = assemble_programs(model, lowered, batch, kept, [StageOrder(lowered.stages)])
    return image


def assemble_programs(
    model: QuantizedModel, lowered: Lowered, batch: int, kept: Sequence[str], orders: Sequence[StageOrder]
) -> list[list[Image]]:
    """Assembles several orders of stages into one block of data, with a single copy of the weights.

    Returns, for each order, an image for each of its programs. They differ only in which program they name.
    """
    if type(batch) is not int or batch < 1:
        raise BitdialError(f"batch must be a whole number from 1 up, not {batch!r}")
    config, values = lowered.builder.config, lowered.builder.values
    data = bytearray(lowered.builder.data)
    inputs = [port.tensor for port in model.boundary.inputs]
    outputs = [port.tensor for port in model.boundary.outputs]
    host_buffers = [values[name].buffer for name in (*inputs, *outputs, *kept)]
    # A model that is far too large is refused before the planner spends time on it.
    _check_size(batch * sum(buffer.words for buffer in set(host_buffers)))
    _check_size(batch * max((stage.target.words for stage in lowered.stages), default=0))

    # A constant tensor has a copy for each sample. It therefore lies in working memory, so that what precedes
    # the programs is the same for every batch.
    constants = {name: each.constant for name, each in model.tensors.items() if each.constant is not None}
    permanent = [*(values[name].buffer for name in constants), *host_buffers]
    programs: list[list[ProgramBuilder]] = []
    working_words = 0
    for stages, pauses in orders:
        groups = plan(stages, host_buffers, config, batch, pauses)
        addresses, words = _working_memory(groups, permanent, batch)
        _check_size(len(data) // WORD_BYTES + words)
        working_words = max(working_words, words)
        programs.append(sequence := [ProgramBuilder(config, addresses, words)])
        for visit in park(groups, pauses, batch, ProgramBuilder(config, addresses, words), lowered.mover):
            visit.emit(sequence[-1], lowered.mover)
            if visit.group.last_stage in pauses:
                sequence.append(ProgramBuilder(config, addresses, words))

    # Now that the programs' lengths are known, what follows them gets its address. These count words.
    all_programs = [program for sequence in programs for program in sequence]
    working = round_up(len(data) // WORD_BYTES + sum(each.finish() for each in all_programs), BURST_WORDS)
    trace = working + working_words
    size = round_up(trace + max(len(each.trace_layers) for each in all_programs) * TRACE_WORDS, BURST_WORDS)
    _check_size(size)

    def placement(name: str) -> Placement:
        # The permanent buffers have the same addresses in every order.
        offset = (addresses[values[name].buffer] - WORKING_ORIGIN + working) * WORD_BYTES
        return _placement(values[name], offset, batch, name in lowered.banded)

    # An image also needs the data, which is complete only once every program has been appended.
    unfinished = {}
    for program in all_programs:
        instructions = program.instructions(trace, working)
        if program.row_layers:
            instructions = interleaved(instructions, config)
        encoded = _encoded(instructions, program.compute_layers or program.row_layers)
        unfinished[program] = functools.partial(
            Image,
            config=config,
            batch=batch,
            size=size * WORD_BYTES,
            program_offset=len(data),
            program_bytes=len(encoded),
            inputs={name: placement(name) for name in inputs},
            outputs={name: placement(name) for name in outputs},
            kept={name: placement(name) for name in kept},
            width_layers=tuple(conv.name for conv in model.convs),
            trace_offset=trace * WORD_BYTES,
            trace_layers=tuple(program.trace_layers),
            compute_layers=tuple(program.compute_layers),
            row_layers=tuple(program.row_layers),
            instructions=tuple(instructions),
            macs={layer.name: _macs(model, layer) for layer in model.layers},
        )
        data += encoded
    for name, constant in constants.items():
        place = placement(name)
        data = data.ljust(place.offset, b"\0") + place.pack(np.stack([constant] * batch))
    contents = bytes(data)
    return [[unfinished[program](data=contents) for program in sequence] for sequence in programs]


def _macs(model: QuantizedModel, layer: Layer) -> int:
    if isinstance(layer, MatMul):
        return math.prod(model.tensors[layer.other].shape) * model.tensors[layer.source].shape[1]
    return (
        layer.weights.size * math.prod(model.tensors[layer.target].shape[:2])
        if isinstance(layer, Conv)
        else 0
    )


def _check_size(words: int) -> None:
    if words > MOST_WORDS:
        raise BitdialError(
            f"the model needs at least {words * WORD_BYTES} bytes of memory, "
            f"and the core can address {MOST_WORDS * WORD_BYTES}"
        )


def _working_memory(
    groups: Sequence[Group], permanent: Sequence[Buffer], batch: int
) -> tuple[dict[Buffer, int], int]:
    """Returns the address of each buffer that is ever in memory, and the words that they need together.

    The `permanent` buffers come first, in order. The others share space when they are not live together.
    """
    addresses, used = {}, 0
    for buffer in dict.fromkeys(permanent):
        addresses[buffer] = WORKING_ORIGIN + used
        used += round_up(batch * buffer.words, BURST_WORDS)
    ranges: dict[Buffer, LiveRange] = {}
    for time_step, group in enumerate(groups):
        for buffer in group.in_memory:
            if buffer.constant is not None:
                addresses[buffer] = buffer.constant
            elif buffer not in addresses:
                first = ranges[buffer].first if buffer in ranges else time_step
                ranges[buffer] = LiveRange(round_up(batch * buffer.words, BURST_WORDS), first, time_step)
    starts = allocate(list(ranges.values()), [], sum(live.words for live in ranges.values()))
    assert starts is not None  # The capacity would hold all of them at once.
    addresses |= {buffer: WORKING_ORIGIN + used + start for buffer, start in zip(ranges, starts, strict=True)}
    ends = (start + live.words for start, live in zip(starts, ranges.values(), strict=True))
    return addresses, used + max(ends, default=0)


def _encoded(instructions: Sequence[Instruction], compute_layers: Sequence[str]) -> bytes:
    """Returns a program's bytes. If a value does not fit its field, the error names the layer."""
    words, computes = [], 0
    for instruction in instructions:
        try:
            words.append(encode(instruction))
        except BitdialError as error:
            layer = compute_layers[min(computes, len(compute_layers) - 1)]
            raise BitdialError(f"layer {layer!r} is beyond the instruction set: {error}") from error
        computes += isinstance(instruction, Compute)
    return b"".join(words)


def _placement(value: Value, offset: int, batch: int, banded: bool) -> Placement:
    band = stem.BAND_ROWS if banded and value.height > 1 else 1
    pixel_step = band * value.channels if banded else value.pixel_words * WORD_BYTES
    return Placement(
        offset=offset,
        size=batch * value.buffer.words * WORD_BYTES,
        batch=batch,
        shape=(value.height, value.width, value.channels),
        sample_step=value.buffer.words * WORD_BYTES,
        row_step=value.width * pixel_step,
        pixel_step=pixel_step,
        band=band,
        item_bytes=value.item_bytes,
        fill=value.zero_point,
    )
