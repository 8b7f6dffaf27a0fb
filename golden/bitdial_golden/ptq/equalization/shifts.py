"""Centres the channels that lie far from zero, such as a pressure of 1000 give or take 5.

A tensor's range must include zero, which would leave such a channel only a few codes. So the host, or the
bias of the convolution that writes it, subtracts its centre, and the biases of its readers add that back.
"""

import dataclasses

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray

from ...graph import Conv, Finish, Graph, Layer, sources
from ...graph.padding import margins
from ...graph.rows import AffineLayer
from .links import Channels, largest
from .observed import Observed, Vector

LEAST_DISTANCE = 2.0
"""A channel is centred if its nearer end is more than this many times its range away from zero."""
HEADROOM = 2.0
"""A centred channel has room for this many times the range that calibration saw."""
ALWAYS = True
OFFSET_SPANS = 1.5
"""The row unit's offsets can be this many times as large as the range of their tensor."""


def centre_channels(graph: Graph, seen: Observed) -> tuple[Graph, dict[str, Vector]]:
    """Returns the new graph, and by tensor what has been subtracted. It updates `seen` to match."""
    channels = Channels(graph)
    linked = channels.groups(pair for layer in graph.layers for pair in channels.pairs(layer))
    low, high = np.concatenate([seen.ends[name] for name in graph.shapes], 1)
    low, high = -largest(linked, -low), largest(linked, high)
    centres = np.where(np.maximum(low, -high) > LEAST_DISTANCE * (high - low), (low + high) / 2, 0)
    # The row unit adds an offset anyway, and its results lie evenly about their centres.
    offset = np.zeros(channels.count)
    for layer in graph.layers:
        if isinstance(layer, AffineLayer) and layer.target not in graph.int16 and ALWAYS:
            offset[channels[layer.target]] = 1
    far = centres != 0
    centres = np.where(largest(linked, offset) > 0, (low + high) / 2, centres)
    whole = np.zeros(channels.count)
    for name in seen.whole:
        whole[channels[name]] = 1
    centres = np.where(largest(linked, whole) > 0, centres.round(), centres)
    # A channel that never varied gives no idea of the range that it needs around its centre.
    centres *= (high > low) & (largest(linked, _fixed(graph, seen, channels)) == 0)
    shifts = {name: centres[channels[name]] for name in graph.shapes if centres[channels[name]].any()}

    for name, row in shifts.items():
        seen.ends[name] = (seen.ends[name] - row) * np.where((row != 0) & far[channels[name]], HEADROOM, 1)
    inputs = tuple(
        msgspec.structs.replace(port, offset=tuple((port.offset - shifts[port.tensor]).tolist()))
        if port.tensor in shifts
        else port
        for port in graph.boundary.inputs
    )
    layers = tuple(_shifted(layer, shifts) for layer in graph.layers)
    boundary = msgspec.structs.replace(graph.boundary, inputs=inputs)
    return dataclasses.replace(graph, layers=layers, boundary=boundary), shifts


def make_room_for_offsets(graph: Graph, seen: Observed) -> None:
    """Widens the channels of the row unit's targets in `seen`, so that no gain makes an offset too large."""
    for layer in graph.layers:
        if isinstance(layer, AffineLayer):
            (low, high), reach = seen.ends[layer.target], layer.offset.abs().numpy() / OFFSET_SPANS
            lacking = (reach - seen.spans(layer.target)).clip(min=0) / 2
            low, high = np.where(lacking > 0, seen.with_zero(layer.target), [low, high])
            seen.ends[layer.target] = np.array([low - lacking, high + lacking])


def _fixed(graph: Graph, seen: Observed, channels: Channels) -> NDArray[np.float64]:
    """Returns 1 for each channel that cannot be shifted, and 0 for the others."""
    names = {*graph.qparams, *graph.constants, *(port.tensor for port in graph.boundary.outputs)}
    for layer in graph.layers:
        if isinstance(layer, Conv):
            # Padding stands for a real zero, which a centred channel has no code for.
            sides = margins(layer.window, graph.shapes[layer.source], graph.shapes[layer.target])
            if layer.name in seen.frozen or any(margin > 0 for side in sides for margin in side):
                names.add(layer.source)
            if layer.name in seen.frozen or layer.finish != Finish():
                names.add(layer.target)
        elif isinstance(layer, AffineLayer):
            names.update(layer.operands)
        elif layer.finish != Finish() or not layer.passes_shifts(graph.shapes):
            names.update([layer.target, *sources(layer)])
    fixed = np.zeros(channels.count)
    for name in names:
        fixed[channels[name]] = 1
    return fixed


def _shifted(layer: Layer, shifts: dict[str, Vector]) -> Layer:
    if isinstance(layer, AffineLayer) and layer.target in shifts:
        return dataclasses.replace(
            layer, offset=layer.offset - torch.from_numpy(shifts[layer.target]).float()
        )
    return _shifted_conv(layer, shifts) if isinstance(layer, Conv) else layer


def _shifted_conv(conv: Conv, shifts: dict[str, Vector]) -> Layer:
    if not shifts.keys() & {conv.source, conv.target}:
        return conv
    bias = conv.bias.double() - torch.from_numpy(shifts.get(conv.target, np.zeros(1)))
    if conv.source in shifts:
        by_tap = (
            torch.from_numpy(shifts[conv.source])
            .view(conv.groups, -1)
            .repeat(1, conv.weights[0, ..., 0].numel())
        )
        bias += (
            conv.weights.double().reshape(conv.groups, -1, by_tap.shape[1]) @ by_tap[..., None]
        ).flatten()
    return dataclasses.replace(conv, bias=bias.float(), norm=None)
