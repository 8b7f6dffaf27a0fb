"""Merges the draft's layers into as few as possible.

Per-channel scalings are folded into weights. Residuals, clamps and activation functions are fused into the
layer that produces their input.
"""

from collections import Counter
from dataclasses import dataclass, fields, replace

import numpy as np
import torch
from msgspec import structs

from bitdial_spec.host.operations import Array
from bitdial_spec.layers import Window
from bitdial_spec.model.boundary import Boundary

from ...graph import Conv, Finish, Function, FusingLayer, Graph, Layer, QParams, Term, sources
from ...graph.layers import AveragePool, BatchNorm, GivenCodes
from ...graph.padding import reads_padding
from ...graph.products import MatMul, Product
from ...graph.rows import AffineLayer
from ..ir import BatchNormStatistics, Node
from .draft import Draft, Names
from .infer_qparams import infer_qparams
from .shortcuts import take_shortcuts
from .views import View

NOTHING_FUSED = Finish()


@dataclass(frozen=True, kw_only=True, eq=False)
class Scaling(Conv):
    """A factor and an offset for each channel. It runs as a 1x1 depthwise Conv unless a neighbour
    absorbs it.
    """

    statistics: BatchNormStatistics | None = None
    """Set if the scaling comes from a BatchNorm."""

    @property
    def factors(self) -> torch.Tensor:
        return self.weights.flatten()

    def as_function(self) -> Function | None:
        """Returns the scaling as an elementwise function, or None if its channels differ."""
        if (self.factors != self.factors[0]).any() or (self.bias != self.bias[0]).any():
            return None
        return Function((Term("mul", (0, float(self.factors[0]))), Term("add", (1, float(self.bias[0])))))


def add_scaling(draft: Draft, node: Node, view: View, scale: Array | float, offset: Array | float) -> View:
    """Appends a factor and an offset for each channel of a view's tensor."""
    shape = view.tensor_shape
    factors, bias = (
        torch.tensor(np.broadcast_to(each, shape[2]), dtype=torch.float32) for each in (scale, offset)
    )
    fields = {"weights": factors.view(-1, 1, 1, 1), "bias": bias, "statistics": node.statistics}
    return view.of(draft.add(Scaling, node.name, shape, source=view.tensor, groups=shape[2], **fields))


def fuse(draft: Draft, boundary: Boundary) -> Graph:
    """Returns the finished graph, with unused layers dropped, the rest merged and every name unique."""
    outputs = [port.tensor for port in boundary.outputs]
    fuser = _Fuser(draft, boundary, _live(draft.layers, outputs))
    layers = fuser.run()
    if draft.rearranges or any(isinstance(layer, Product) for layer in layers):
        boundary = structs.replace(boundary, inputs=tuple(fuser.ports.values()))
        fuser = _Fuser(draft, boundary, _live(take_shortcuts(draft, layers, outputs), outputs))
        layers = fuser.run()
    layers = [_without_scaling(layer, draft) for layer in layers]
    names = Names()
    # Layers with weights claim their names first, so that users can set bit widths by exact module name.
    claimed = {
        layer: names.claim(layer.name)
        for layer in sorted(layers, key=lambda each: not isinstance(each, Conv))
    }
    layers = [replace(layer, name=claimed[layer]) for layer in layers]
    used = {port.tensor for port in fuser.ports.values()}
    used |= {name for layer in layers for name in (layer.target, *sources(layer))}
    graph = Graph(
        shapes={name: shape for name, shape in draft.shapes.items() if name in used},
        layers=tuple(layers),
        boundary=structs.replace(boundary, inputs=tuple(fuser.ports[port.name] for port in boundary.inputs)),
        constants={name: values for name, values in draft.constants.items() if name in used},
        qparams={name: qparams for name, qparams in draft.qparams.items() if name in used},
    )
    return infer_qparams(graph)


def _live(layers: list[Layer], outputs: list[str]) -> list[Layer]:
    """Returns the layers that the outputs depend on."""
    needed, live = set(outputs), []
    for layer in reversed(layers):
        if layer.target in needed:
            needed.update(sources(layer))
            live.append(layer)
    return live[::-1]


class _Fuser:
    """Visits the layers in order, and merges each into an earlier one where that is possible."""

    def __init__(self, draft: Draft, boundary: Boundary, layers: list[Layer]) -> None:
        self.draft, self.layers, self.qparams = draft, layers, draft.qparams
        self.ports = {port.name: port for port in boundary.inputs}
        self.outputs = {port.tensor for port in boundary.outputs}
        self.uses = Counter([*self.outputs, *(name for layer in layers for name in sources(layer))])
        self.made: dict[str, Layer] = {}
        """The layers that remain so far, by target, in running order."""
        self.positions: dict[str, int] = {}

    def run(self) -> list[Layer]:
        for position, layer in enumerate(self.layers):
            if isinstance(layer, Scaling) or (isinstance(layer, AveragePool) and self._is_pointwise(layer)):
                if self._into_input(layer):
                    continue
                layer = self._into_producer(layer)
            elif isinstance(layer, Conv):
                layer = self._absorb_source(layer)
            self.made[layer.target], self.positions[layer.target] = layer, position
        return list(self.made.values())

    def _is_pointwise(self, layer: AveragePool) -> bool:
        """Returns whether a pool only copies its source, so that it exists for what is fused into it."""
        return (
            layer.window == Window()
            and {*layer.row_divisors, *layer.column_divisors} == {1}
            and self.draft.shapes[layer.source] == self.draft.shapes[layer.target]
        )

    def _into_input(self, layer: Scaling | AveragePool) -> bool:
        """Folds a scaling of an input into the host's encoding of it, and returns whether it could.

        Unlike folding it into the next convolution, this is also correct where that convolution is padded.
        """
        port = next((port for port in self.ports.values() if port.tensor == layer.source), None)
        if (
            not port
            or self.uses[port.tensor] > 1
            or port.tensor in self.qparams
            or layer.finish != NOTHING_FUSED
        ):
            return False
        if layer.target in self.outputs and self.uses[layer.target] == 1:
            return False
        gain, offset = (
            torch.tensor(port.gain, dtype=torch.float64),
            torch.tensor(port.offset, dtype=torch.float64),
        )
        if isinstance(layer, Scaling):
            gain, offset = gain * layer.factors, offset * layer.factors + layer.bias
        gains, offsets = (
            tuple((row[:1] if (row == row[0]).all() else row).tolist()) for row in (gain, offset)
        )
        self.ports[port.name] = structs.replace(port, tensor=layer.target, gain=gains, offset=offsets)
        return True

    def _into_producer(self, layer: Scaling | AveragePool) -> Layer:
        """Returns the producer of one of the layer's sources with the layer merged in, or else the layer.

        The latest producer is tried first. A tensor that anything else reads must remain.
        """
        operands = sources(layer)
        if layer.finish.qparams or (isinstance(layer, Scaling) and layer.finish != NOTHING_FUSED):
            return layer  # An earlier pass has fused more into it than a producer could take over.
        for tensor in sorted(operands, key=lambda name: -self.positions.get(name, -1)):
            if tensor not in self.made or self.uses[tensor] > 1:
                continue
            producer, qparams = self.made[tensor], self.qparams.get(tensor)
            if len(operands) > 1:
                finish = replace(layer.finish, residual=operands[operands[0] == tensor])
                repeats = self.draft.shapes[tensor] != self.draft.shapes[layer.target]
                fused = None if qparams or repeats else _add_residual(producer, finish)
            else:
                fused = _append(producer, layer, qparams)
            if fused:
                del self.made[tensor]
                return replace(fused, target=layer.target)
        return layer

    def _absorb_source(self, conv: Conv) -> Conv:
        """Folds the scaling before a convolution into its weights, unless its offset would change the
        padding.
        """
        before = self.made.get(conv.source)
        if not isinstance(before, Scaling) or before.finish != NOTHING_FUSED or self.uses[conv.source] > 1:
            return conv
        shapes = self.draft.shapes
        padded = reads_padding(conv.window, shapes[conv.source], shapes[conv.target])
        if conv.given or conv.source in self.qparams or (padded and before.bias.any()):
            return conv
        outputs = len(conv.weights) // conv.groups
        factors, offsets = (
            row.view(conv.groups, 1, 1, -1).repeat_interleave(outputs, 0)
            for row in (before.factors, before.bias)
        )
        del self.made[conv.source]
        bias = conv.bias + (conv.weights * offsets).sum((1, 2, 3))
        return replace(conv, source=before.source, weights=conv.weights * factors, bias=bias)


def _add_residual(producer: Layer, finish: Finish) -> Layer | None:
    """Returns the producer with a finish that adds a residual to its sum, or None if it cannot take one."""
    if not isinstance(producer, FusingLayer) or producer.finish != NOTHING_FUSED:
        return None
    if isinstance(producer, Scaling) and producer.as_function():
        return None
    return replace(producer, finish=finish)


def _append(producer: Layer, layer: Scaling | AveragePool, qparams: QParams | None) -> Layer | None:
    """Returns the producer with `layer` merged into it, or None if that is not possible.

    `layer` is a scaling, a clamp, an activation function or a plain copy. `qparams` is set if the source
    model rounds the tensor between the two.
    """
    scaling = layer if isinstance(layer, Scaling) else None
    if not scaling and layer.finish == NOTHING_FUSED and not qparams:
        return producer
    if scaling and isinstance(producer, AffineLayer) and not qparams:
        gain, offset = producer.gain * scaling.factors, producer.offset * scaling.factors + scaling.bias
        return replace(producer, gain=gain, offset=offset)
    if not isinstance(producer, FusingLayer):
        return None
    finish = producer.finish
    if scaling and isinstance(producer, MatMul) and finish == NOTHING_FUSED and not qparams:
        if scaling.as_function() and scaling.factors[0] > 0 and not scaling.bias.any():
            return replace(producer, factor=producer.factor * float(scaling.factors[0]))
    if scaling and isinstance(producer, Conv) and not qparams:
        if conv := folded(producer, scaling):
            return conv
    elif not scaling and not finish.function and not qparams:
        low, high = (
            min(max(bound, layer.finish.low), layer.finish.high) for bound in (finish.low, finish.high)
        )
        return replace(producer, finish=replace(finish, low=low, high=high, function=layer.finish.function))
    function = scaling.as_function() if scaling else _as_function(layer.finish)
    if function is None or (finish.function and qparams):
        return None
    if finish.function:
        return replace(producer, finish=replace(finish, function=finish.function.then(function)))
    return replace(producer, finish=replace(finish, function=function, qparams=qparams))


def _as_function(finish: Finish) -> Function:
    """Returns a clamp and its activation function as one function."""
    clamp = Function((Term("maximum", (0, finish.low)), Term("minimum", (1, finish.high))))
    return clamp.then(finish.function) if finish.function else clamp


def folded(conv: Conv, scaling: Scaling) -> Conv | None:
    """Returns the convolution with a scaling of its output folded in, or None if it cannot take one.

    A BatchNorm is also recorded in its unfolded form, for training.
    """
    factors, offsets, given, norm = scaling.factors, scaling.bias, conv.given, conv.norm
    # An offset can be moved in front of a residual addition, but a factor cannot.
    if conv.finish != (Finish(residual=conv.finish.residual) if (factors == 1).all() else NOTHING_FUSED):
        return None
    if given:
        if (factors <= 0).any():
            return None
        given = replace(given, scale=given.scale * factors)
    if norm:
        norm = replace(norm, gamma=norm.gamma * factors, beta=norm.beta * factors + offsets)
    elif (
        scaling.statistics
        and not isinstance(conv, Scaling)
        and scaling.statistics.mean.shape == offsets.shape
    ):
        mean, variance = (torch.tensor(row, dtype=torch.float32) for row in scaling.statistics[:2])
        epsilon = scaling.statistics.epsilon
        norm = BatchNorm(
            weights=conv.weights,
            bias=conv.bias,
            mean=mean,
            variance=variance,
            gamma=factors * (variance + epsilon).sqrt(),
            beta=offsets + factors * mean,
            epsilon=epsilon,
        )
    weights = conv.weights if (factors == 1).all() else conv.weights * scaling.weights
    return replace(conv, weights=weights, bias=conv.bias * factors + offsets, given=given, norm=norm)


def _without_scaling(layer: Layer, draft: Draft) -> Layer:
    """Replaces a scaling that nothing absorbed: by a lookup table if all channels agree, or else
    by a Conv.
    """
    if not isinstance(layer, Scaling):
        return layer
    if function := layer.as_function():
        height, width, _ = draft.shapes[layer.target]
        if not layer.finish.qparams:
            return AveragePool(
                name=layer.name,
                source=layer.source,
                target=layer.target,
                row_divisors=(1,) * height,
                column_divisors=(1,) * width,
                finish=Finish(function=function.then(_as_function(layer.finish))),
            )
    conv = Conv(**{field.name: getattr(layer, field.name) for field in fields(Conv)})
    if layer.source not in draft.qparams:
        return conv
    # The source model is quantized, so these weights need codes too. Each is exact as ±127 or 0.
    scale = torch.where(layer.factors == 0, 1.0, layer.factors.abs()).double() / 127
    codes = (layer.weights.sign() * 127).to(torch.int8)
    return replace(
        conv,
        given=GivenCodes(codes=codes, scale=scale, zero_point=torch.zeros(len(scale), dtype=torch.int64)),
    )
