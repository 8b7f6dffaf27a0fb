"""Scales up the channels that fill little of their tensor's range.

A gain is applied where a channel is written: by the host, by a convolution's multiplier, or by a lookup
table. The weights that read the channel are divided by it. Pooling, gates, residuals and movement pass it on.
"""

import dataclasses
import math
from typing import NamedTuple

import msgspec
import numpy as np
import torch

from bitdial_spec.model.boundary import Boundary, Step

from ...graph import Conv, FusingLayer, Graph, Layer
from ...graph.layers import Gate
from ...graph.products import MatMul, Product
from ...graph.rows import AffineLayer, Divide, Norm
from ..qparams import int32_tensors
from .functions import can_have_classes, choose_classes, table_sizes, with_classes
from .importance import importances
from .links import Channels, Indices, absorbs_gains, largest, members, unlinked_operands
from .observed import Observed, Vector
from .products import Products, sums_channels

MAX_GAIN = 2.0**16
DEPTHWISE_POWER = 0.75
"""Before a depthwise layer, a channel gets this power of the gain that would fill the range."""
ZERO_POINTS = (0.03, 0.06, 0.1, 0.15, 0.22, 0.3, 0.4, 0.5)
"""The shares of a range that may be set aside for the side of zero that the largest channels hardly use."""
FEWEST_OUTPUT_STEPS = 16
"""An output takes gains, which the host must undo, only if a channel would have fewer steps than this."""


class Plan(NamedTuple):
    gains: dict[str, Vector]
    """For each tensor that changes, by channel."""
    room: dict[str, Vector]
    """For each of those channels, how many times its calibrated range must fit."""
    classes: dict[str, Indices]
    """For each tensor that a function writes, the class of each channel."""


class _Channel(NamedTuple):
    """What decides the gains. Each array has an entry for every channel, equal for those that are tied."""

    low: Vector
    high: Vector
    importance: Vector
    balance: Vector
    """Up to a factor, the gain at which the channel and the weights that read it are equally uneven."""
    headroom: Vector
    power: Vector
    """Where only depthwise layers read it, it gets this power of the gain that would fill the range."""
    fixed: Vector


def choose_gains(graph: Graph, seen: Observed) -> Plan:
    channels = Channels(graph)
    # Other tensors decide the gains of one that has codes to spare, or that is yet to be divided.
    ample = graph.int16 | {layer.source for layer in graph.layers if isinstance(layer, Divide)}
    low, high = np.concatenate([seen.with_zero(name) * (name not in ample) for name in graph.shapes], 1)
    plain = [layer for layer in graph.layers if not layer.finish.function]
    pairs = [pair for layer in plain for pair in channels.pairs(layer)]
    linked = channels.groups(pairs)
    importance = largest(linked, importances(graph, seen, channels))

    # The channels of one class share a gain, and so do those that may reach a layer's clamp.
    classes = _classes(graph, seen, channels, pairs, importance)
    ties = [channels.together(channels[name][part]) for name, row in classes.items() for part in members(row)]
    clamped = {layer: _near_clamp(layer, seen) for layer in plain if _clamps(layer)}
    ties += [channels.together(channels[layer.target][near]) for layer, near in clamped.items()]
    tied = channels.groups([*pairs, *ties])
    # Tensors that any link connects are given one range.
    regions = channels.groups([*pairs, *(channels.together(channels[name]) for name in graph.shapes)])

    sizes = largest(linked, high - low)
    totals = [np.bincount(tied, values)[tied] for values in (importance, sizes**2)]
    headroom = np.concatenate([seen.headroom[name] for name in graph.shapes])
    needed = largest(tied, (high - low) * headroom) / largest(tied, high - low).clip(min=1e-30)
    # The range of a class comes from many channels, so it is more certain than that of one channel.
    pooled = np.isin(tied, [tied[at] for name in classes for at in channels[name]])
    fixed = largest(tied, _fixed(graph, seen, channels))
    products = Products(graph, channels, tied, fixed, clamped)
    facts = _Channel(
        low=-largest(tied, -low),
        high=largest(tied, high),
        importance=importance,
        balance=(totals[0] / totals[1].clip(min=1e-60)) ** 0.25,
        headroom=needed,
        power=np.where(pooled, 1, DEPTHWISE_POWER),
        fixed=products.fixed,
    )
    dense = {regions[channels[conv.source][0]] for conv in graph.convs if not conv.depthwise}
    gains = np.ones(channels.count)
    for part in members(regions):
        gains[part] = _region_gains(
            _Channel(*(each[part] for each in facts)), dense=regions[part[0]] in dense
        )
    _respect_clamps(gains, tied, clamped, channels, seen)
    products.balance(gains)

    changed = {name: gains[channels[name]] for name in graph.shapes if (gains[channels[name]] != 1).any()}
    room = {name: np.minimum(headroom[channels[name]], row / row.min()) for name, row in changed.items()}
    return Plan(changed, room, classes)


def _region_gains(facts: _Channel, *, dense: bool) -> Vector:
    """Returns gains of at least 1 for the channels of some connected tensors.

    They all share a zero point, so small channels cannot use a side of zero that the large ones leave out.
    Ranges with more of that side are therefore tried too.
    """
    low, high = facts.low.min(), facts.high.max()
    ranges = [(low, high)]
    if low < 0 < high:
        ranges += [
            (min(low, -high * share / (1 - share)), max(high, -low * share / (1 - share)))
            for share in ZERO_POINTS
        ]

    def attempt(low: float, high: float) -> tuple[float, Vector]:
        filled = np.maximum(facts.low / (low or -1), facts.high / (high or 1))
        gains = np.where(filled > 0, 1 / (filled * facts.headroom).clip(1 / MAX_GAIN, 1), 1)
        if dense:
            # The activation would be rounded best if every channel filled the range, and the weights if
            # those for every channel were equally large. This is the compromise.
            wanted = facts.balance / ((facts.balance * filled).max() or 1)
            gains = np.minimum(gains, wanted.clip(min=1))
        else:
            gains **= facts.power
        gains = np.where(facts.fixed > 0, 1, gains)
        return (facts.importance * (filled > 0) * ((high - low) / gains) ** 2).sum(), gains

    return min((attempt(*each) for each in ranges), key=lambda result: result[0])[1]


def _classes(
    graph: Graph, seen: Observed, channels: Channels, pairs: list[tuple[Indices, Indices]], importance: Vector
) -> dict[str, Indices]:
    """Returns the classes of each function's channels. Functions whose results are added share theirs."""
    layers = [layer for layer in graph.layers if layer.finish.function]
    linked = channels.groups(pairs)
    families = channels.groups([*pairs, *(channels.together(channels[layer.target]) for layer in layers)])
    sizes, single = np.zeros(channels.count), set()
    for layer in layers:
        sizes[channels[layer.target]] = table_sizes(layer, seen)
        if not can_have_classes(layer) or layer.target in graph.qparams:
            single.add(families[channels[layer.target][0]])
    written = np.concatenate([channels[layer.target] for layer in layers] or [np.zeros(0, np.intp)])
    sizes, classes = largest(linked, sizes), np.zeros(channels.count, np.intp)
    for part in (written[each] for each in members(families[written]) if len(each)):
        if families[part[0]] not in single:
            classes[part] = choose_classes(sizes[part], importance[part])
    return {layer.target: classes[channels[layer.target]] for layer in layers}


def _fixed(graph: Graph, seen: Observed, channels: Channels) -> Vector:
    """Returns 1 for each channel that can take no gain, and 0 for the others."""
    names = set(graph.qparams)
    for layer in graph.layers:
        links = layer.links(graph.shapes)
        names.update([] if sums_channels(layer) else unlinked_operands(layer, graph))
        if layer.name in seen.frozen:
            names.update([*layer.operands, layer.target])
        if not (absorbs_gains(layer) or links or layer.finish.function):
            names.add(layer.target)
        if layer.finish.function:  # What a table reads must keep its own values.
            names.update(link.source for link in links)
            names.update([layer.finish.residual] if layer.finish.residual else [])
    int32 = int32_tensors(graph)
    for port in graph.boundary.outputs:
        spans = seen.spans(port.tensor)
        steps = (
            spans[spans > 0]
            / spans.max(initial=1e-30)
            * (2**16 if port.tensor in int32 | graph.int16 else 2**8)
        )
        if steps.min(initial=math.inf) >= FEWEST_OUTPUT_STEPS:
            names.add(port.tensor)
    fixed = np.zeros(channels.count)
    for name in names:
        fixed[channels[name]] = 1
    return fixed


def _clamps(layer: Layer) -> bool:
    """Returns whether a layer clamps at anything but zero, which is the only bound that gains leave alone."""
    return any(math.isfinite(bound) and bound for bound in (layer.finish.low, layer.finish.high))


def _clamp_shares(layer: Layer, seen: Observed) -> Vector:
    """Returns how much of the way from zero to a bound each channel may go."""
    finish, (low, high) = layer.finish, seen.with_zero(layer.target)
    if not finish.low <= 0 <= finish.high:
        return np.ones(len(low))
    return np.maximum(low / (finish.low or -1), high / (finish.high or 1)) * seen.headroom[layer.target]


def _near_clamp(layer: Layer, seen: Observed) -> Indices:
    shares = _clamp_shares(layer, seen)
    return np.flatnonzero(shares >= min(1, shares.max()))


def _respect_clamps(
    gains: Vector, tied: Indices, clamped: dict[Layer, Indices], channels: Channels, seen: Observed
) -> None:
    """Lowers gains in place, until no channel is scaled up to a bound that it would not have reached.

    A layer's bounds take the gain of the channels that are near them.
    """
    for _ in range(len(clamped) + 1):
        limits = gains.copy()
        for layer, near in clamped.items():
            numbers, shares = channels[layer.target], _clamp_shares(layer, seen)
            most = gains[numbers[near[0]]] / shares.clip(1 / MAX_GAIN, 1)
            limits[numbers] = np.minimum(limits[numbers], most)
        if (limits == gains).all():
            return
        gains[:] = -largest(tied, -limits)


def apply_gains(graph: Graph, seen: Observed, plan: Plan) -> Graph:
    """Returns the graph with these gains applied, and scales what was observed to match."""
    gains = plan.gains

    def scaled(layer: Layer) -> Layer:
        if isinstance(layer, AffineLayer):
            return _scaled_affine(layer, gains)
        if not isinstance(layer, FusingLayer):
            return layer
        finish, written = layer.finish, gains.get(layer.target)
        if finish.function:
            classes = plan.classes[layer.target]
            finish, written = (
                with_classes(layer, seen, classes, np.ones(len(classes)) if written is None else written),
                None,
            )
        elif written is not None and _clamps(layer):
            gain = float(written[_near_clamp(layer, seen)[0]])
            finish = dataclasses.replace(finish, low=finish.low * gain, high=finish.high * gain)
        if isinstance(layer, Conv):
            layer = _scaled_conv(layer, gains.get(layer.source), written)
        elif isinstance(layer, MatMul) and layer.transposed:
            product = math.prod(gains[name][0] for name in layer.operands if name in gains)
            layer = dataclasses.replace(layer, factor=layer.factor / float(product))
        elif isinstance(layer, Gate):
            read = math.prod(gains.get(name, 1) for name in layer.operands)
            scales = np.divide(1 if written is None else written, read)
            layer = (
                dataclasses.replace(layer, scales=torch.from_numpy(scales).float()) if scales.ndim else layer
            )
        return layer if finish is layer.finish else dataclasses.replace(layer, finish=finish)

    layers = tuple(map(scaled, graph.layers))
    for name, row in gains.items():
        seen.ends[name] = seen.ends[name] * row * plan.room[name]
    for layer in layers:
        if not layer.finish.function:
            seen.ends[layer.target] = seen.ends[layer.target].clip(layer.finish.low, layer.finish.high)
    constants = {
        name: values * torch.from_numpy(gains[name]).float() if name in gains else values
        for name, values in graph.constants.items()
    }
    boundary = _scaled_boundary(graph.boundary, gains)
    return dataclasses.replace(graph, layers=layers, constants=constants, boundary=boundary)


def _scaled_conv(conv: Conv, read: Vector | None, written: Vector | None) -> Conv:
    if read is None and written is None:
        return conv
    weights, bias = conv.weights, conv.bias
    if read is not None:
        by_tap = torch.from_numpy(read).float().view(conv.groups, -1).repeat(1, math.prod(conv.window.kernel))
        weights = (weights.reshape(conv.groups, -1, by_tap.shape[1]) / by_tap[:, None]).view(weights.shape)
    if written is not None:
        gains = torch.from_numpy(written).float()
        weights, bias = weights * gains.view(-1, 1, 1, 1), bias * gains
    return dataclasses.replace(conv, weights=weights, bias=bias, norm=None)


def _scaled_affine(layer: Norm | Product | Divide, gains: dict[str, Vector]) -> Layer:
    written, *read = (torch.as_tensor(gains.get(name, 1)).float() for name in (layer.target, *layer.operands))
    return dataclasses.replace(
        layer, gain=layer.gain * written / math.prod(read), offset=layer.offset * written
    )


def _scaled_boundary(boundary: Boundary, gains: dict[str, Vector]) -> Boundary:
    """The host applies the gains of an input, and divides an output by its gains before anything else."""
    replace = msgspec.structs.replace
    inputs = list(boundary.inputs)
    for index, port in enumerate(inputs):
        if port.tensor in gains:
            gain, offset = (tuple((gains[port.tensor] * row).tolist()) for row in (port.gain, port.offset))
            inputs[index] = replace(port, gain=gain, offset=offset)
    real = {port.tensor: f"{port.tensor}/real" for port in boundary.outputs if port.tensor in gains}
    divisors = {f"{name}/gains": np.float32(gains[name]) for name in real}
    tail = [Step(op="div", sources=(name, f"{name}/gains"), target=real[name]) for name in real]
    tail += [
        replace(step, sources=tuple(real.get(name, name) for name in step.sources)) for step in boundary.tail
    ]
    return replace(
        boundary,
        inputs=tuple(inputs),
        tail=tuple(tail),
        constants=boundary.constants | divisors,
        results=tuple(
            replace(result, value=real.get(result.value, result.value)) for result in boundary.results
        ),
    )
