"""Lowers the layers of the row unit: normalization, the two halves of softmax, and products."""

import dataclasses
from typing import assert_never

import numpy as np

from bitdial_spec.config import WORD_BYTES
from bitdial_spec.isa import Gains, Operation, Row
from bitdial_spec.layers import Divide, Exp, Norm, Product, Rescale, RowLayer
from bitdial_spec.layers.rows import GAIN_SHIFTS
from bitdial_spec.packing import RowEntry, pack_tables

from ..ir import Buffer
from ..stages.maps import MapStage, Pixels
from .builder import Builder, Value, pad_to
from .permute import by_head, join_heads, line_pixels, split_heads

ONE = 1 << 15
"""The multiplier with which RESCALE leaves a value as it is."""


def lower_row_layer(builder: Builder, layer: RowLayer) -> None:
    source, target = builder.values[layer.source], builder.values[layer.target]
    match layer:
        case Norm():
            operation, other = _norm(layer, source), None if layer.kind == "none" else source
            _add(builder, layer, operation, source, other, target)
        case Exp():
            operation = Row(
                operation=Operation.EXP, multiplier=layer.factor.multiplier, shift=layer.factor.shift
            )
            _add(builder, layer, operation, source, source, target)
        case Divide():
            source, result = (
                split_heads(builder, layer.name, source, layer.heads),
                by_head(target, layer.heads),
            )
            operation = Row(operation=Operation.SCALE, source_zero=source.zero_point)
            _add(builder, layer, operation, source, builder.values[layer.weights], result)
            join_heads(builder, layer.name, result, target)
        case Product():
            other = builder.values[layer.other]
            operation = Row(
                operation=Operation.PRODUCT, source_zero=source.zero_point, other_zero=other.zero_point
            )
            _add(builder, layer, operation, source, other, target)
        case _:
            assert_never(layer)


def _norm(layer: Norm, source: Value) -> Row:
    zero = source.zero_point
    if layer.kind == "none":
        return Row(operation=Operation.RESCALE, source_zero=zero, multiplier=ONE)
    if layer.kind == "rms":
        return Row(operation=Operation.RMS, source_zero=zero, other_zero=zero, epsilon=layer.epsilon)
    count = source.pixels * source.channels // layer.groups if layer.groups else source.channels
    return Row(operation=Operation.NORM, count=count, epsilon=layer.epsilon)


def _add(
    builder: Builder, layer: RowLayer, operation: Row, source: Value, other: Value | None, target: Value
) -> None:
    """Adds the stage for `operation`, after filling in the fields that follow from its tensors."""
    table = None
    if not isinstance(layer, Exp):
        operation, table = _rescaled(builder, layer.name, operation, layer.rescale, target.channels)
    group = source.channels // layer.groups if isinstance(layer, Norm) and layer.groups else 0
    stage = MapStage(
        layer=layer.name,
        target=target.buffer,
        line_words=target.buffer.words
        if group
        else line_pixels(builder, target, source) * target.pixel_words,
        operation=dataclasses.replace(
            operation,
            source_int16=source.int16,
            other_int16=bool(other and other.int16),
            target_int16=target.int16,
            blank=target.zero_point,
        ),
        source=_pixels(source),
        other=_pixels(other) if other else None,
        result=_pixels(target),
        table=table,
        head_pixels=target.width if table and isinstance(layer, Divide) and layer.heads > 1 else 0,
        group=group,
    )
    builder.stages.append(stage)


def _rescaled(
    builder: Builder, layer: str, operation: Row, rescale: Rescale, channels: int
) -> tuple[Row, Buffer | None]:
    """Returns the operation with its rescaling, and its table unless every channel has the same constants."""
    fields = {"shift": rescale.shift, "low": rescale.low, "high": rescale.high}
    fields["gain_shift"] = GAIN_SHIFTS.index(rescale.gain_shift)
    if not np.ptp(rescale.gain) and not np.ptp(rescale.offset):
        fields |= {"gain": int(rescale.gain[0]), "offset": int(rescale.offset[0])}
        return dataclasses.replace(operation, gains=Gains.UNIFORM, **fields), None
    entries = pack_tables(RowEntry, gain=rescale.gain, offset=rescale.offset)
    entries = pad_to(entries.reshape(-1, channels), 1, WORD_BYTES)
    table = Buffer(f"{layer}, gains", entries.size, constant=builder.constant(entries))
    return dataclasses.replace(operation, gains=Gains.LOADED, **fields), table


def _pixels(value: Value) -> Pixels:
    return Pixels(value.buffer, value.channels, value.item_bytes)
