"""Lowers one axis of a bilinear resize, as depthwise convolutions of two taps."""

import dataclasses

import numpy as np

from bitdial_spec.config import WORD_BYTES
from bitdial_spec.isa import Compute, Mode
from bitdial_spec.layers import Interpolate, Window

from ..ir import Axis, Piece, ceil_div
from .builder import Builder, TableEntries, Value, window_axes
from .permute import largest_divisor, progressions

WHOLE = 256
"""The two weights of a position add up to this."""
WEIGHT_OFFSET = 129
"""A weight from 1 to 256 is stored as a code this much lower. The weights' zero point adds it back."""


def lower_interpolate(builder: Builder, layer: Interpolate) -> None:
    """Adds a resize, with a piece for each set of evenly spaced positions that share their weights."""
    source, target = builder.values[layer.source], builder.values[layer.target]
    widest = builder.config.tile_words >> builder.int16_residual(layer.finish)
    whole = window_axes(source, target, Window())
    unit, target_unit = whole[layer.axis].stride, whole[layer.axis].target_step
    pieces = []
    for weight in np.unique(layer.weight).tolist():
        taps = [WHOLE - weight, weight] if weight else [WHOLE]
        positions = np.flatnonzero(layer.weight == weight)
        for run in progressions(positions, layer.first[positions].astype(np.int64)):
            axes = list(whole)
            axes[layer.axis] = whole[layer.axis]._replace(
                positions=run.length,
                origin=run.source * unit,
                stride=run.source_step * unit,
                taps=len(taps),
                target=run.target * target_unit,
                target_step=run.target_step * target_unit,
            )
            rows, columns = axes
            channels, columns = _lined_up(source, target, columns, widest, layer.axis)
            operation = _operation(builder, layer, taps, channels, widest)
            pieces.append(Piece(operation=operation, rows=rows, columns=columns, source=source.buffer))
    builder.add(layer.name, target, builder.requantized(pieces, layer.finish, target))


def _lined_up(source: Value, target: Value, columns: Axis, widest: int, axis: int) -> tuple[int, Axis]:
    """Returns the channels of a position, and the horizontal axis.

    All channels have the same constants. So if the words that a row reads are consecutive, they can be taken
    as positions of one tile each, and the instruction reads only one table.
    """
    words = source.pixel_words
    span = words * columns.positions
    step = largest_divisor(span if target.height > 1 else words, widest)
    slower = span // step > ceil_div(words, widest) * columns.positions
    if source.channels % WORD_BYTES or (axis and columns.positions > 1) or slower:
        return source.channels, columns
    lined_up = columns._replace(positions=span // step, stride=step, target_step=step * target.item_bytes)
    return step * WORD_BYTES, lined_up


def _operation(builder: Builder, layer: Interpolate, taps: list[int], channels: int, widest: int) -> Compute:
    """Returns the instruction that weighs its taps by `taps`. Every tile reads the same weights."""
    config, factor = builder.config, layer.factor
    # At 8 bits a code q has the level 2q + 1.
    entries = TableEntries(0, factor.multiplier, factor.shift, 1 - 2 * WEIGHT_OFFSET)
    operation = builder.operation(
        entries.pack(np.ones(channels, bool)),
        widest,
        mode=Mode.DEPTHWISE,
        planes=8,
        weights=builder.constant((np.repeat(taps, config.columns) - WEIGHT_OFFSET).astype(np.int8)),
        plane_words=len(taps) * config.tile_words,
        fill=builder.values[layer.source].zero_point,
    )
    return dataclasses.replace(operation, run=operation.tile_words, source_tile_step=operation.tile_words)
