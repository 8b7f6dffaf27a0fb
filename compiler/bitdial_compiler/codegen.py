"""Collects a program's instructions, and works out what each must wait for from the addresses it touches.

The core runs its four queues at the same time. Because the waits are derived here, a
schedule only has to be correct when its instructions run one after another.
"""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from bitdial_spec.config import LOOKUP_SLOTS, Config
from bitdial_spec.isa import (
    QUEUES,
    SCRATCHPAD_BITS,
    TRACE_WORDS,
    Gains,
    Instruction,
    Opcode,
    Row,
    Transfer,
    Turn,
    lookup_words,
    queue_of,
    wait_fields,
)

from .ir import Axis, Block, Buffer, Loops, Piece, Sweep, parked_words
from .stages.rows import row_spans

LOADS, COMPUTES, STORES, ROWS = range(len(QUEUES))
WORKING_ORIGIN = 1 << 40
"""A provisional address for working memory, which follows the program, whose length is not yet known."""
TRACE_ORIGIN = 1 << 41
"""A provisional address for the trace records, which follow working memory."""


class Repeat(NamedTuple):
    """One loop of a transfer: how often it runs, and how far the two addresses advance each time."""

    times: int = 1
    memory_step: int = 0
    chip_step: int = 0


ONCE = Repeat()


class Operand(NamedTuple):
    """Locates a buffer in the scratchpad. If only part is there, `address` is where word 0 would be."""

    address: int = 0
    sample_step: int = 0


@dataclasses.dataclass
class Usage:
    """What some instructions ask of the scratchpad, the bus and the engine."""

    spans: list[tuple[int, int]] = dataclasses.field(default_factory=list)
    """The ranges of scratchpad words that they touch."""
    loaded_words: int = 0
    stored_words: int = 0
    blocks: list[tuple[Piece, Loops]] = dataclasses.field(default_factory=list)


class _AddressSpace:
    """Records the last access to each word of the scratchpad or working memory, or to each lookup slot.

    `written[queue, word]` is the number of that queue's instructions that must complete for its last write of
    the word to be done. `read` is the same for reads.
    """

    def __init__(self, words: int, origin: int = 0) -> None:
        self.origin = origin
        self.written, self.read = np.zeros((2, len(QUEUES), words), np.int32)


class _Access(NamedTuple):
    space: _AddressSpace
    start: int
    end: int
    writes: bool = False


class ProgramBuilder:
    """Builds one program. Add its instructions in order, then call `finish`, then `instructions`."""

    def __init__(self, config: Config, addresses: Mapping[Buffer, int], working_words: int) -> None:
        self.config = config
        self.addresses = addresses
        """The provisional word address of each buffer that is in memory."""
        self.parts: Mapping[Piece, list[tuple[int, Piece]]] = {}
        """Pieces to compute as these parts instead, each given with its first tile."""
        self.usage = Usage()
        self.compute_layers: list[str] = []
        self.row_layers: list[str] = []
        self.trace_layers: list[str] = []
        self._drafts: list[tuple[Instruction, dict[str, Any]]] = []
        self._counts = [0] * len(QUEUES)
        self._chip, self._slots = _AddressSpace(config.scratchpad_words), _AddressSpace(LOOKUP_SLOTS)
        self._memory = _AddressSpace(working_words, WORKING_ORIGIN)
        self._lookups: dict[int | None, int] = {-1 - slot: slot for slot in range(LOOKUP_SLOTS)}
        """Maps a lookup table's memory address to the slot that holds it, least recently used first.

        The negative keys stand for slots that are still empty.
        """
        self._untraced: dict[str, Any] | None = None
        """The fields of the latest compute instruction, until a trace record has been taken after it."""
        self._last_layer = ""
        self._row_table: tuple[range, list[int]] | None = None
        """The words from which the row unit last took a table, and the writes that had made them."""

    def transfer(
        self,
        opcode: Opcode,
        memory: int,
        chip: int,
        run: int,
        inner: Repeat = ONCE,
        outer: Repeat = ONCE,
        *,
        after_computes: int = 0,
    ) -> None:
        """Adds a load or a store of `run` consecutive words, repeated by two nested loops.

        Besides what it depends on, it waits until `after_computes` compute instructions have completed.
        """
        if run <= 0 or inner.times <= 0 or outer.times <= 0:
            return
        for _ in range(2):  # A loop whose runs touch each other is merged into one longer run.
            if inner.times == 1 or inner.memory_step == inner.chip_step == run:
                run, inner, outer = run * inner.times, outer, ONCE
        loads = opcode == Opcode.LOAD
        memory_end = memory + run + sum((loop.times - 1) * loop.memory_step for loop in (inner, outer))
        chip_end = chip + run + sum((loop.times - 1) * loop.chip_step for loop in (inner, outer))
        fields = {"memory": memory, "chip": chip, "run": run}
        for name, loop in ("inner", inner), ("outer", outer):
            if loop.times > 1:
                fields |= {name: loop.times, f"memory_{name}_step": loop.memory_step}
                fields[f"chip_{name}_step"] = loop.chip_step
        accesses = (
            _Access(self._chip, chip, chip_end, loads),
            _Access(self._memory, memory, memory_end, not loads),
        )
        self._add(Transfer(opcode=opcode), fields, *accesses)
        fields["wait_computes"] = max(fields["wait_computes"], after_computes)
        if loads:
            self.usage.loaded_words += run * inner.times * outer.times
        else:
            self.usage.stored_words += run * inner.times * outer.times

    def compute(
        self, layer: str, piece: Piece, block: Block, source: Operand, target: Operand, residual: Operand
    ) -> None:
        """Adds the instruction that computes one block of a piece, or one for each of its `parts`."""
        if piece in self.parts:
            for first, part in self.parts[piece]:
                moved = block._replace(columns=piece.at_tile(block.columns, first))
                self.compute(layer, part, moved, source, target, residual)
            return
        layer = piece.layer or layer
        if self.compute_layers and self.compute_layers[-1] != layer:
            self._close_layer()
        rows, columns, sample = block.rows, block.columns, block.sample
        source_base = source.address + sample * source.sample_step
        height, source_y_step = rows.positions, rows.stride * columns.extent
        target_y_step, residual_y_step = rows.target_step, piece.in_residual(rows.target_step)
        if block.samples > 1:  # The instruction's loop over rows then steps through the samples.
            height, source_y_step = block.samples, source.sample_step
            target_y_step, residual_y_step = target.sample_step, residual.sample_step
        offset = rows.target + columns.target
        places = {
            "source": source_base + rows.origin * columns.extent + columns.origin,
            "source_y_step": source_y_step,
            "source_i_step": rows.dilation * columns.extent,
            "target": target.address + sample * target.sample_step + offset,
            "target_y_step": target_y_step,
            "target_x_step": columns.target_step,
        }

        if piece.vertical:
            places |= {"source_y_step": columns.stride, "source_i_step": columns.dilation}

        def outputs(first: int, y_step: int, x_step: int, scale: int) -> tuple[int, int]:
            """Returns the range of words that the block covers in the target or in the residual."""
            last = (height - 1) * y_step + (columns.positions - 1) * x_step
            return first, first + last + piece.channel_words * scale

        written = outputs(places["target"], target_y_step, columns.target_step, piece.scale)
        accesses = [_Access(self._chip, *written, writes=True)]
        if piece.residual:
            first = residual.address + sample * residual.sample_step + piece.in_residual(offset)
            first, x_step = first + piece.residual_origin, piece.in_residual(columns.target_step)
            places |= {"residual": first, "residual_y_step": residual_y_step, "residual_x_step": x_step}
            accesses.append(
                _Access(self._chip, *outputs(first, residual_y_step, x_step, piece.residual_scale))
            )

        if piece.vertical:
            for name in "target", "residual":
                y, x = f"{name}_y_step", f"{name}_x_step"
                places |= {y: places.get(x, 0), x: places.get(y, 0)}
        fields = {name: value % (1 << SCRATCHPAD_BITS) for name, value in places.items()}
        loops = Loops.of(block, piece.sweep)
        fields |= loops._asdict()
        self.usage.blocks.append((piece, loops))
        if (operation := piece.operation).parked:
            end = operation.parked_at + operation.tiles * parked_words(operation)
            accesses.append(_Access(self._chip, operation.parked_at, end))
        (top, bottom), (left, right) = rows.inside(), columns.inside(piece.read_words)
        if piece.source and top < bottom and left < right:
            fields |= _padding_fields(rows, columns, piece.read_words, piece.sweep)
            end = (block.samples - 1) * source.sample_step + (bottom - 1) * columns.extent + right
            # A stride can step over the first rows of this range, which then need not be on the chip.
            start = max(source_base + top * columns.extent + left, 0)
            end = min(source_base + end, self.config.scratchpad_words)
            if start < end:
                accesses.append(_Access(self._chip, start, end))
        if piece.gate:
            operation = piece.operation
            fields["weights"] = first = (
                self.addresses[piece.gate] + sample * piece.gate.words + operation.weights
            )
            accesses.append(
                _Access(self._memory, first, first + operation.tiles * operation.weights_tile_step)
            )
        if piece.lookup is not None:
            slot = self._lookup_slot(piece.lookup, by_channel=bool(piece.operation.by_channel))
            fields["lookup"] = 1 + slot
            accesses.append(_Access(self._slots, slot, slot + 1))
        self._add(piece.operation, fields, *accesses)
        self.compute_layers.append(layer)
        self._untraced, self._last_layer = fields, layer

    def rows(self, layer: str, instructions: Iterable[Row | Turn]) -> None:
        """Adds instructions for the row unit. One that needs the table that is already there keeps it."""
        for instruction in instructions:
            *read, written = row_spans(instruction)
            fields = {}
            if isinstance(instruction, Row) and instruction.gains != Gains.KEPT:
                before, self._row_table = self._row_table, None
                if words := read[0]:
                    self._row_table = words, self._chip.written[:, words.start : words.stop].max(1).tolist()
                if words and self._row_table == before:
                    fields["gains"], read[0] = Gains.KEPT, range(0)
            spans = [(span, False) for span in read] + [(written, True)]
            accesses = (_Access(self._chip, span.start, span.stop, writes) for span, writes in spans if span)
            self._add(instruction, fields, *accesses)
            self.row_layers.append(layer)
            self._last_layer = layer

    def finish(self) -> int:
        """Ends the program, and returns its length in words."""
        self._close_layer()
        # A last layer of the row unit needs no TRACE, since the final counters replace the last record.
        if self._last_layer and self.trace_layers[-1:] != [self._last_layer]:
            self.trace_layers.append(self._last_layer)
        return sum(template.WORDS for template, _ in self._drafts)

    def instructions(self, trace: int, working: int) -> list[Instruction]:
        """Returns the program, given the real word addresses of the trace records and of working memory."""
        for _, fields in self._drafts:
            for name in "memory", "weights":
                if (address := fields.get(name, 0)) >= WORKING_ORIGIN:
                    fields[name] += (
                        trace - TRACE_ORIGIN if address >= TRACE_ORIGIN else working - WORKING_ORIGIN
                    )
        return [dataclasses.replace(template, **fields) for template, fields in self._drafts]

    def _close_layer(self) -> None:
        """Has the last compute instruction record the counters, and adds the store of that record."""
        if self._untraced is not None:
            self._untraced["trace"], self._untraced = 1, None
            fields = {"memory": TRACE_ORIGIN + len(self.trace_layers) * TRACE_WORDS}
            self._add(Transfer(opcode=Opcode.TRACE, run=TRACE_WORDS), fields)
            fields["wait_computes"] = self._counts[COMPUTES]
            self.trace_layers.append(self.compute_layers[-1])

    def _lookup_slot(self, address: int, *, by_channel: bool) -> int:
        """Returns the slot that holds the table or set at `address`, and loads it there first if needed."""
        if address not in self._lookups:
            self._lookups[address] = slot = self._lookups.pop(next(iter(self._lookups)))
            words = lookup_words(slot, by_channel=by_channel)
            load = Transfer(opcode=Opcode.LOAD_LOOKUP, chip=words.start, run=len(words))
            self._add(load, {"memory": address}, _Access(self._slots, slot, slot + 1, writes=True))
        self._lookups[address] = self._lookups.pop(address)
        return self._lookups[address]

    def _add(self, template: Instruction, fields: dict[str, Any], *accesses: _Access) -> None:
        """Appends an instruction that waits for every earlier one whose accesses conflict with its own.

        Within one queue, a write stays behind earlier reads and writes, and so needs no wait for them. A read
        can overtake an earlier write, and so it does.
        """
        spans = [
            (space, slice(start - space.origin, end - space.origin), writes)
            for space, start, end, writes in accesses
            if start >= space.origin or space is not self._memory  # constants are never written
        ]
        self.usage.spans += [(start, end) for space, start, end, _ in accesses if space is self._chip]
        queue, waits = queue_of(template), np.zeros(len(QUEUES), np.int32)
        for space, words, writes in spans:
            assert 0 <= words.start < words.stop <= space.read.shape[1]
            needed = space.written[:, words].max(1)
            if writes:
                needed = np.maximum(needed, space.read[:, words].max(1))
                needed[queue] = 0
            waits = np.maximum(waits, needed)
        self._counts[queue] += 1
        for space, words, writes in spans:
            (space.written if writes else space.read)[queue, words] = self._counts[queue]
        fields.update(wait_fields(template, waits.tolist()))
        self._drafts.append((template, fields))


def _padding_fields(rows: Axis, columns: Axis, read_words: int, sweep: Sweep | None) -> dict[str, int]:
    """Returns the fields by which the core tells a source's data from its padding.

    They count from the edge of what this instruction reads and not of the tensor, so that a tensor of any
    size fits them.
    """
    if sweep and sweep.vertical:
        # The axes change places. No window of such a piece is part data and part padding.
        in_words = {
            name: getattr(rows, name) * columns.extent for name in ("origin", "stride", "dilation", "extent")
        }
        rows, columns, read_words = columns, rows._replace(**in_words), columns.extent
    x_step = columns.stride if columns.positions > 1 else 0
    j_step = columns.dilation if columns.taps > 1 else 0
    if sweep and j_step:
        passes = sweep.passes(columns.taps)
        x_step, j_step = sweep.spacing * j_step, passes[1][0] * j_step if passes[1:] else 0
    left, right = columns.inside(read_words)
    fields = {
        "source_x_step": x_step,
        "source_j_step": j_step,
        "column": columns.origin - left,
        "row_words": right - left,
        "rows": 1,
    }
    if rows.padded():
        top, bottom = rows.inside()
        fields |= {
            "row": rows.origin - top,
            "rows": bottom - top,
            "row_stride": rows.stride if rows.positions > 1 else 0,
            "row_dilation": rows.dilation if rows.taps > 1 else 0,
        }
    return fields
