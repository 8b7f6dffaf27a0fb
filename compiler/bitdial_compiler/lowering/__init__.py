"""Lowers a model's layers to stages, and packs the weights and tables that those read."""

from collections import Counter
from collections.abc import Collection
from typing import NamedTuple, assert_never

from msgspec.structs import replace

from bitdial_spec.config import Config
from bitdial_spec.errors import BitdialError
from bitdial_spec.layers import (
    AveragePool,
    Conv,
    Divide,
    Exp,
    Gate,
    Gather,
    Interpolate,
    Layer,
    MatMul,
    MaxPool,
    Norm,
    Permute,
    Product,
    RowLayer,
    Transpose,
    sources,
)
from bitdial_spec.model import QuantizedModel
from bitdial_spec.registers import MAX_LAYERS

from ..ir import Piece
from ..stages import Stage
from . import stem
from .builder import Builder
from .channelwise import lower_average_pool, lower_gate, lower_max_pool
from .convolution import lower_conv
from .gather import lower_gather
from .interpolate import lower_interpolate
from .matmul import lower_matmul, lower_transpose
from .ordering import overlapping
from .permute import broadcast, lower_permute
from .rows import lower_row_layer
from .shuffle import mover


class Lowered(NamedTuple):
    builder: Builder
    stages: list[Stage]
    banded: set[str]
    """The inputs that the host sends in bands of rows, as `stem` describes."""
    mover: Piece
    """A piece that copies words unchanged, with which the scheduler moves data within the scratchpad."""


def lower(model: QuantizedModel, config: Config, kept: Collection[str] = ()) -> Lowered:
    """Returns the stages that are needed to compute the outputs and the tensors named in `kept`."""
    wanted = {*kept, *(port.tensor for port in model.boundary.outputs)}
    indices = {conv.name: index for index, conv in enumerate(model.convs)}
    if len(indices) > MAX_LAYERS:
        raise BitdialError(
            f"the model has {len(indices)} layers with weights, and the core holds {MAX_LAYERS}"
        )
    if not config.transformers:
        _check_needs_no_option(model)
    builder = Builder(model, config)
    banded = {port.tensor for port in model.boundary.inputs if _suits_stem(builder, model, port.tensor)}
    for name in banded:
        builder.values[name] = stem.banded(builder.values[name])
    reads = Counter(name for layer in model.layers for name in sources(layer))
    read_once = {name for name, count in reads.items() if count == 1} - wanted
    for original in model.layers:
        try:
            match layer := _with_whole_residual(builder, original):
                case Conv():
                    lower_conv(builder, layer, indices[layer.name], banded=layer.source in banded)
                case MaxPool():
                    lower_max_pool(builder, layer)
                case AveragePool():
                    lower_average_pool(builder, layer)
                case Gate():
                    lower_gate(builder, layer)
                case Gather():
                    lower_gather(builder, layer, read_once)
                case Interpolate():
                    lower_interpolate(builder, layer)
                case Permute():
                    # An output that shared an input's or a constant's buffer might leave nothing to run.
                    computed = any(
                        stage.target is builder.values[layer.source].buffer
                        for stage in reversed(builder.stages)
                    )
                    lower_permute(builder, layer, shares=computed or layer.target not in wanted)
                case Transpose():
                    lower_transpose(builder, layer)
                case MatMul():
                    lower_matmul(builder, layer)
                case Norm() | Exp() | Divide() | Product():
                    lower_row_layer(builder, layer)
                case _:
                    assert_never(layer)
        except BitdialError as error:
            raise BitdialError(f"layer {original.name!r}: {error}") from error

    # Drop the stages that nothing wanted depends on.
    live = {builder.values[name].buffer for name in wanted}
    stages = []
    for stage in reversed(builder.stages):
        if stage.target in live:
            live.update(stage.operands, stage.gates)
            stages.append(stage)
    return Lowered(builder, overlapping(stages[::-1], config), banded, mover(builder))


def _check_needs_no_option(model: QuantizedModel) -> None:
    """Refuses the first layer that needs the row unit or an int16 tensor."""
    for layer in model.layers:
        int16 = any(model.tensors[name].int16 for name in (layer.target, *sources(layer)))
        if int16 or isinstance(layer, MatMul | Transpose | RowLayer):
            what = "its int16 tensor" if int16 else type(layer).__name__
            raise BitdialError(
                f"layer {layer.name!r}: {what} needs a core with the option transformers, and this one "
                "lacks it; use `reference`, or set transformers = true with at least 16 columns"
            )


def _with_whole_residual(builder: Builder, layer: Layer) -> Layer:
    """Returns the layer with a residual of its target's shape. Only a MatMul reads a smaller one as it is."""
    if not layer.finish or not layer.finish.residual or isinstance(layer, MatMul):
        return layer
    residual, target = layer.finish.residual, builder.values[layer.target]
    if builder.values[residual.source].pixels == target.pixels:
        return layer
    name, shape = f"{layer.target}\0residual", (target.height, target.width, target.channels)
    builder.values[name] = broadcast(builder, layer.name, builder.values[residual.source], shape)
    return replace(layer, finish=replace(layer.finish, residual=replace(residual, source=name)))


def _suits_stem(builder: Builder, model: QuantizedModel, name: str) -> bool:
    """Returns whether every reader of an input is a convolution that runs faster on the banded layout."""
    value = builder.values[name]
    readers = [layer for layer in model.layers if name in sources(layer)]
    return bool(readers) and all(
        isinstance(layer, Conv)
        and name not in sources(layer)[1:]
        and (value.height > 1 or builder.values[layer.target].height == 1)
        and stem.worth_packing(builder, value, layer)
        for layer in readers
    )
