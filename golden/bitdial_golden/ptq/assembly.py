"""Builds the integer model from a float graph, its weight codes and its activations' ranges."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from bitdial_spec import layers
from bitdial_spec.errors import BitdialError
from bitdial_spec.layers import CHANNEL_TABLES, FRACTION_BITS
from bitdial_spec.model import QuantizedModel
from bitdial_spec.model.validation import validate

from ..graph import Finish, Function, Graph, Layer, QParams
from .qparams import Range, Site, choose_qparams, class_qparams, int32_tensors, sum_site
from .tables import conv_tables, real_factor
from .weights import Weights, pinned_layers


def assemble(
    graph: Graph,
    weights: Mapping[str, Weights],
    ranges: Mapping[Site, Range],
    *,
    prepared: Iterable[int] = (8,),
    symmetric_activations: bool = False,
) -> QuantizedModel:
    """Returns the integer model for a graph. `weights`, by layer name, replaces the graph's own weights."""
    qparams = choose_qparams(graph, ranges, symmetric_activations)
    int32, pinned = int32_tensors(graph), pinned_layers(graph)
    tensors = {}
    for name, shape in graph.shapes.items():
        scale, zero_point = qparams[name]
        constant = graph.constants.get(name)
        tensors[name] = layers.Tensor(
            shape=shape,
            scale=scale / (1 << FRACTION_BITS) if name in int32 else scale,
            zero_point=zero_point,
            wide=name in int32,
            int16=name in graph.int16,
            constant=None if constant is None else _codes(constant.numpy(), qparams[name]),
        )
    model = QuantizedModel(
        tensors=tensors,
        layers=tuple(
            layer.quantize(_LayerQuantizer(layer, tensors, qparams, weights, layer.name in pinned))
            for layer in graph.layers
        ),
        boundary=graph.boundary,
        prepared=tuple(sorted(set(prepared), reverse=True)),
    )
    validate(model)
    return model


@dataclass(frozen=True)
class _LayerQuantizer:
    """Supplies one layer with the integers that it asks for. `graph.layers.Quantizer` describes each."""

    layer: Layer
    tensors: Mapping[str, layers.Tensor]
    qparams: Mapping[Site, QParams]
    weights_by_layer: Mapping[str, Weights]
    pinned: bool

    @property
    def allowed(self) -> tuple[int, ...]:
        return self.weights_by_layer[self.layer.name].allowed if self.pinned else tuple(layers.WIDTHS)

    @property
    def _sum_qparams(self) -> QParams:
        return self.qparams[sum_site(self.layer)].coarse

    def scale(self, tensor: str) -> float:
        return self.qparams[tensor].scale

    def tensor(self, name: str) -> layers.Tensor:
        return self.tensors[name]

    def rescaling(self, source: str) -> float:
        return self.scale(source) / self._sum_qparams.scale

    def factor(self, real: float) -> layers.Factor:
        return real_factor(real)

    def requantization(self) -> layers.Finish:
        finish, target = self.layer.finish, self.qparams[self.layer.target]
        if finish.function and finish.classes:
            tables = [
                _lookup(finish, finish.function, argument, QParams(target.scale / gain, target.zero_point))
                for argument, gain in zip(class_qparams(finish.classes), finish.classes.gains, strict=True)
            ]
            # Each channel's bias holds its table's zero point, and the tables hold the clamp.
            return layers.Finish(zero_point=0, lookup=np.resize(tables, (CHANNEL_TABLES, 256)))
        rounded = self._sum_qparams
        residual = None
        if finish.residual:
            ratio = self.qparams[finish.residual].coarse.scale / rounded.scale
            multiplier = round(math.ldexp(ratio, FRACTION_BITS))
            residual = layers.Residual(source=finish.residual, multiplier=multiplier)
        low, high = _codes([finish.low, finish.high], rounded).tolist()
        lookup = _lookup(finish, finish.function, rounded, target) if finish.function else None
        return layers.Finish(
            zero_point=rounded.zero_point, low=low, high=high, residual=residual, lookup=lookup
        )

    def weights(self, source: str) -> tuple[NDArray[np.int8], layers.Tables]:
        name, classes = self.layer.name, self.layer.finish.classes
        weights = self.weights_by_layer[name]
        if not classes:
            return conv_tables(name, weights, self.qparams[source], self._sum_qparams.scale)
        chosen = classes.of_channel.numpy()
        steps, zero_points = np.transpose(class_qparams(classes))[:, chosen]
        moved = replace(weights, bias=weights.bias + steps * zero_points)
        return conv_tables(name, moved, self.qparams[source], steps, lookups=chosen)


def _codes(values: ArrayLike, qparams: QParams) -> NDArray[Any]:
    """Returns the codes that are nearest to some real values."""
    steps = np.rint(np.asarray(values, np.float64) / qparams.scale)
    return torch.as_tensor(steps.clip(*qparams.steps) + qparams.zero_point).to(qparams.dtype).numpy()


def _lookup(finish: Finish, function: Function, argument: QParams, target: QParams) -> NDArray[np.int8]:
    """Returns the 256-entry table for an activation function.

    Where the function gives NaN, an entry is interpolated from the nearest entries that are defined.
    """
    x = (np.arange(-128, 128) - argument.zero_point) * argument.scale
    if finish.qparams is None:
        x = x.clip(finish.low, finish.high)
    y = function(torch.from_numpy(x)).numpy()
    defined = np.flatnonzero(~np.isnan(y))
    if not len(defined):
        raise BitdialError("an activation function gives NaN over the whole range of its input")
    return np.rint(np.interp(np.arange(256), defined, _codes(y[defined], target))).astype(np.int8)
