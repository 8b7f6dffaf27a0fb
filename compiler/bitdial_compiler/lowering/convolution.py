"""Lowers dense, grouped and depthwise convolutions."""

import dataclasses

import numpy as np
from numpy.typing import NDArray

from bitdial_spec.config import WORD_BYTES
from bitdial_spec.errors import BitdialError
from bitdial_spec.isa import Mode, chunk_copies
from bitdial_spec.layers import ACCUMULATOR_BITS, WIDTHS, Conv
from bitdial_spec.packing import pack_runs

from ..ir import Integers, Piece, ceil_div, round_up
from . import stem
from .builder import BLANK_ENTRY, LARGEST_SUM, Builder, TableEntries, Value, pad_to, window_axes
from .channelwise import channelwise
from .im2col import ArrayOperands, array_operands, longest_run
from .passes import Span, quickest
from .shuffle import select_channels

LONGEST_WINDOW = LARGEST_SUM // (128 * 255)
"""The most products, each of the largest size, that an accumulator can sum."""
DROPPED_BITS = 8 - np.array(WIDTHS)[:, None]
"""How many low bits of a weight each bit width drops, as a column of (8, 1)."""


def lower_conv(builder: Builder, conv: Conv, index: int, *, banded: bool) -> None:
    """Adds a convolution, on the array or on the depthwise engine as its shape suggests.

    `index` is the layer's place in the WIDTHS registers. `banded` says that its source has the stem's layout.
    """
    _prove_sums_fit(conv)
    source, target = builder.values[conv.source], builder.values[conv.target]
    outputs, _, width, depth = conv.weights.shape
    evenly_spaced = depth == 1 or width == 1 or conv.window.dilation[1] == 1
    small_groups = depth == 1 or (
        depth <= WORD_BYTES and depth * outputs < 2 * builder.config.columns * conv.groups
    )
    if banded:
        phases = stem.pack(builder, conv, source, target)
        pieces = [
            _interleaved(piece, len(phases), phase, target)
            for phase, operands in enumerate(phases)
            for piece in _on_array(builder, conv, index, operands, target)
        ]
    elif conv.groups > 1 and small_groups and evenly_spaced:
        pieces = _depthwise(builder, conv, index, source, target)
    elif conv.groups > 1 and (depth % WORD_BYTES or (outputs // conv.groups) % WORD_BYTES):
        _unaligned_groups(builder, conv, index, source, target)
        return
    else:
        pieces = _on_array(builder, conv, index, array_operands(builder, conv, source, target), target)
    builder.add(conv.name, target, builder.requantized(pieces, conv.finish, target), pinned=conv.pinned)


def _interleaved(piece: Piece, period: int, phase: int, target: Value) -> Piece:
    """Returns the piece changed to write every `period`th pixel of a row, starting at pixel `phase`."""
    columns = piece.columns._replace(
        positions=ceil_div(piece.columns.positions - phase, period),
        target=piece.columns.target + phase * target.pixel_words,
        target_step=period * piece.columns.target_step,
    )
    return dataclasses.replace(piece, columns=columns)


def _levels(codes: NDArray[np.int8], width: int) -> Integers:
    """Returns the level that each code stands for at a bit width, as `bitdial_spec.layers.Conv`
    defines it.
    """
    dropped = 8 - width
    return (2 * (codes.astype(np.int64) >> dropped) + 1) << dropped


def _prove_sums_fit(conv: Conv) -> None:
    """Raises a `BitdialError` if any input, at any bit width, could overflow an accumulator."""
    codes = conv.weights.reshape(len(conv.weights), -1)
    bias, zero = conv.tables.bias.astype(np.int64), conv.tables.weight_zero.astype(np.int64)
    # Only the channels that fail this quick bound need the exact one.
    rough = codes.shape[1] * 128 * (255 + np.abs(zero)) + np.abs(bias)
    for row, channel in np.argwhere(rough > LARGEST_SUM):
        factors = _levels(codes[channel], row + 1) - zero[row, channel]
        positive, negative = factors[factors > 0].sum(), -factors[factors < 0].sum()
        highest = bias[row, channel] + 127 * positive + 128 * negative
        lowest = bias[row, channel] - 128 * positive - 127 * negative
        if highest > LARGEST_SUM or lowest < -LARGEST_SUM - 1:
            raise BitdialError(
                f"at {row + 1} bits the sum of channel {channel} can be anything from {lowest} to {highest}, "
                f"and the accumulators have {ACCUMULATOR_BITS} bits"
            )


def _entries(conv: Conv, bias_change: Integers) -> TableEntries:
    tables = conv.tables
    return TableEntries(tables.bias + bias_change, tables.multiplier, tables.shift, tables.weight_zero)


def _depthwise(builder: Builder, conv: Conv, index: int, source: Value, target: Value) -> list[Piece]:
    """Returns the pieces for a convolution with few channels in each group, on the depthwise engine.

    That engine gives each output a single input channel. Each output therefore gets its own copy of its
    group's channels, which then count as further taps.
    """
    outputs, _, width, depth = conv.weights.shape
    if depth > 1 or outputs > conv.groups:
        picks = np.arange(outputs) // (outputs // conv.groups) * depth + np.arange(depth)[:, None]
        source = select_channels(builder, conv.name, source, pad_to(picks, 1, WORD_BYTES, -1).ravel())
    rows, columns = window_axes(source, target, conv.window)
    if depth > 1:
        columns = columns._replace(taps=width * depth, dilation=source.pixel_words // depth)
    taps = conv.weights.reshape(outputs, -1).T
    # The depthwise engine subtracts the zero point from every input, so the bias has to add that back.
    sums = np.stack([_levels(taps, n).sum(0) for n in WIDTHS])
    sums -= len(taps) * conv.tables.weight_zero.astype(np.int64)
    entries = _entries(conv, sums * source.zero_point).pack(np.ones(outputs, bool))
    fields = {"mode": Mode.DEPTHWISE, "layer": index, "fill": source.zero_point}
    fields |= builder.residual_fields(conv.finish)
    return channelwise(builder, source, (rows, columns), entries, taps, **fields)


def _unaligned_groups(builder: Builder, conv: Conv, index: int, source: Value, target: Value) -> None:
    """Adds a grouped convolution whose groups do not start on word boundaries.

    It spreads the channels out so that they do, convolves, and then closes the gaps again.
    """

    def aligned(value: Value) -> tuple[Value, Integers]:
        picks = pad_to(np.arange(value.channels).reshape(conv.groups, -1), 1, WORD_BYTES, -1).ravel()
        return (
            select_channels(builder, conv.name, value, picks) if len(picks) > value.channels else value
        ), picks

    source, _ = aligned(source)
    residual = aligned(builder.values[conv.finish.residual.source])[0] if conv.finish.residual else None
    outputs = target.channels // conv.groups
    spread = target
    if outputs % WORD_BYTES:
        shape = target.height, target.width, conv.groups * round_up(outputs, WORD_BYTES)
        spread = target.like(f"{conv.target}, aligned", shape)
    pieces = _on_array(builder, conv, index, array_operands(builder, conv, source, spread), spread)
    builder.add(
        conv.name, spread, builder.requantized(pieces, conv.finish, spread, residual), pinned=conv.pinned
    )
    if spread is not target:
        picks = np.arange(spread.channels).reshape(conv.groups, -1)[:, :outputs].ravel()
        select_channels(builder, conv.name, spread, picks, target)


def _on_array(
    builder: Builder, conv: Conv, index: int, operands: ArrayOperands, target: Value
) -> list[Piece]:
    """Returns the pieces for a convolution whose groups start on word boundaries in source and target."""
    config, groups = builder.config, conv.groups
    source, window, weights = operands
    group_words = ceil_div(weights.shape[3], WORD_BYTES)
    rows, columns, run = longest_run(*window_axes(source, target, window), group_words)
    runs = pad_to(weights, 3, WORD_BYTES).reshape(groups, len(weights) // groups, -1, run * WORD_BYTES)
    runs, positions = pad_to(runs, 1, WORD_BYTES), runs.shape[2]
    shape = builder.array_shape(conv, run, positions, rows.positions * columns.positions)
    words, spans = shape.words, quickest(shape, config)[1]

    def piece(group: slice, span: Span) -> Piece:
        """Returns the piece for some output words of some groups, with at least a tile for each group."""
        chunks = chunk_copies(run, span.tail, config.banks)
        length = sum(config.rows // copies for copies in chunks)
        if positions * length > LONGEST_WINDOW:
            raise BitdialError(
                f"each output sums {positions * length} products, padding included, "
                f"and the accumulators can sum {LONGEST_WINDOW}"
            )
        # Rows of the array that only pad a block hold code 0 and read the zero point. They add a constant to
        # the sum, which is taken out of the bias.
        idle_rows = positions * length - conv.weights[0].size
        idle = idle_rows * source.zero_point * ((1 << DROPPED_BITS) - conv.tables.weight_zero)
        entries = _entries(conv, -idle).pack(np.ones(len(weights), bool))[:, : len(weights)]
        entries = pad_to(entries.reshape(len(WIDTHS), groups, -1), 2, WORD_BYTES, BLANK_ENTRY)

        channels, tile = slice(span.first * WORD_BYTES, span.last * WORD_BYTES), config.columns >> span.paired
        tiles = pad_to(pad_to(runs[group, channels], 1, tile), 3, length).reshape(-1, tile, positions, length)
        planes = pack_runs(tiles, config, paired=span.paired, tail=span.tail)
        chunk_words = positions * config.block_bytes // WORD_BYTES
        operation = builder.operation(
            entries[:, group, channels].reshape(len(WIDTHS), -1),
            min(tile // WORD_BYTES, span.last - span.first),
            layer=index,
            paired=span.paired,
            weights=builder.constant(planes),
            plane_words=chunks.count(1) * chunk_words,
            tail=span.tail,
            tail_words=chunk_words if span.tail else 0,
            weights_tile_step=planes[0].size // WORD_BYTES,
            run=run,
            source_tile_step=group_words if group.stop - group.start > 1 else 0,
            fill=source.zero_point,
        )
        moved = columns._replace(
            origin=columns.origin + group.start * group_words,
            target=(group.start * words + span.first) * target.item_bytes,
        )
        return Piece(operation=operation, rows=rows, columns=moved, source=source.buffer)

    if groups > 1 and words <= config.tile_words >> shape.only_paired:
        paired = words <= config.tile_words // 2
        return [piece(slice(0, groups), Span(0, words, paired, spans[0].tail))]
    return [piece(slice(group, group + 1), span) for group in range(groups) for span in spans]
