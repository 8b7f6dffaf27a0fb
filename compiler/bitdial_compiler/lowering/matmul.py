"""Lowers the product of two activations, and transposition.

The row unit makes one operand into 8-bit weight planes. They are stored, and the array reads them back as it
reads a convolution's weights.
"""

import numpy as np

from bitdial_spec.config import WORD_BYTES
from bitdial_spec.isa import Compute
from bitdial_spec.layers import MatMul, Transpose

from ..ir import Axis, Buffer, Piece, ceil_div, even_parts, field_limit, round_up
from ..stages.matrices import MatrixStage
from ..stages.turns import PLANE_PAIRS, Area, Matrices, PlanesStage, TransposeStage
from .builder import Builder, TableEntries, Value
from .permute import broadcast, by_head, copy_pixels, join_heads, line_pixels, split_heads


def lower_transpose(builder: Builder, layer: Transpose) -> None:
    source, target = builder.values[layer.source], builder.values[layer.target]
    if source.channels % WORD_BYTES == 0:
        _transposed(builder, layer.name, source, target)
        return
    padded = _transposed(builder, layer.name, source)
    index = np.arange(padded.pixels).reshape(padded.height, padded.width)[:, : target.width]
    copy_pixels(builder, layer.name, padded, target, index.ravel())


def _transposed(builder: Builder, layer: str, source: Value, target: Value | None = None) -> Value:
    """Adds a stage that transposes each row. The channels that pad a word become pixels too."""
    shape = source.height, round_up(source.channels, WORD_BYTES), source.width
    target = target or source.like(f"{source.buffer.name}, transposed", shape)
    area = Area(range(source.width), range(source.pixel_words))
    stage = TransposeStage(
        layer=layer,
        target=target.buffer,
        line_words=WORD_BYTES * target.pixel_words,
        source=Matrices(source.buffer, area, source.pixel_words, source.height),
        blank=source.zero_point,
    )
    builder.stages.append(stage)
    return target


def lower_matmul(builder: Builder, layer: MatMul) -> None:
    """Adds a MatMul. Its source and its target are arranged so that each head is one matrix."""
    source, target = builder.values[layer.source], builder.values[layer.target]
    residual = builder.values[layer.finish.residual.source] if layer.finish.residual else None
    planes, result = _planes(builder, layer), target
    if layer.transposed:
        source = split_heads(builder, layer.name, source, layer.heads)
    else:
        result = by_head(target, layer.heads)
        residual = residual and split_heads(builder, layer.name, residual, layer.heads)
    if residual and residual.buffer is source.buffer and residual.pixels < result.pixels:
        residual = broadcast(builder, layer.name, residual, (result.height, result.width, result.channels))

    columns = Axis(
        source.width, 0, source.pixel_words, extent=source.row_words, target_step=result.pixel_words
    )
    piece = Piece(
        operation=_operation(builder, layer, source, result),
        rows=Axis(extent=source.height, target_step=result.row_words),
        columns=columns,
        source=source.buffer,
        gate=planes,
        repeats=result.pixel_words if residual and residual.width < result.width else 0,
    )
    [piece] = builder.requantized([piece], layer.finish, result, residual)
    stage = MatrixStage(
        layer=layer.name,
        target=result.buffer,
        line_words=line_pixels(builder, result, source) * result.pixel_words,
        pieces=tuple(
            piece.tile_range(*tiles) for tiles in even_parts(piece.operation.tiles, field_limit("tiles"))
        ),
        count=result.height,
        period=residual.height if residual else 1,
    )
    builder.stages.append(stage)
    if not layer.transposed:
        join_heads(builder, layer.name, result, target)


def _planes(builder: Builder, layer: MatMul) -> Buffer:
    """Adds the stages that make `other` into weight planes, and returns their buffer."""
    other, heads, config = builder.values[layer.other], layer.heads, builder.config
    each = other.channels // heads
    if not layer.transposed:
        other = _transposed(builder, layer.name, other)
        area, head_step = Area(range(each), range(other.pixel_words)), each * other.pixel_words
    else:
        if each % WORD_BYTES:
            other, heads = split_heads(builder, layer.name, other, heads), 1
        head_step = other.pixel_words // heads
        area = Area(range(other.width), range(head_step))
    tile_words = PLANE_PAIRS * ceil_div(len(area.words), config.banks) * config.block_bytes // WORD_BYTES
    tiles = other.height * heads * ceil_div(len(area.rows), config.columns // 2)
    stage = PlanesStage(
        layer=layer.name,
        target=Buffer(f"{layer.other}, as planes", tiles * tile_words),
        line_words=tile_words,
        source=Matrices(other.buffer, area, other.pixel_words, other.height, heads, head_step),
        config=config,
    )
    builder.stages.append(stage)
    return stage.target


def _operation(builder: Builder, layer: MatMul, source: Value, target: Value) -> Compute:
    """Returns the instruction for the first matrix. Half tiles cost nothing at 8 bits, and pad less."""
    config, factor = builder.config, layer.factor
    plane_words = ceil_div(source.pixel_words, config.banks) * config.block_bytes // WORD_BYTES
    # At 8 bits a code q has the level 2q + 1. Padding adds nothing, since the source's zero point is 0.
    entries = TableEntries(0, factor.multiplier, factor.shift, 2 * builder.values[layer.other].zero_point + 1)
    return builder.operation(
        entries.pack(np.ones(target.channels, bool)),
        config.tile_words // 2,
        planes=8,
        paired=1,
        fetch_waits=1,
        plane_words=plane_words,
        weights_tile_step=PLANE_PAIRS * plane_words,
        run=source.pixel_words,
    )
