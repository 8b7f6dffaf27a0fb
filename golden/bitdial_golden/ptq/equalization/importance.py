"""Estimates how much an error in each channel matters to the outputs, from the weights and the ranges."""

import numpy as np

from ...graph import Conv, Graph
from ...graph.layers import Gate
from ..gradients import measured_importance
from ..precision import needs_row_unit
from ..qparams import Argument
from .links import Channels, unlinked_operands
from .observed import Observed, Vector

TYPICAL_SHARE = 0.5
"""The size of a typical factor in a product, as a share of the largest."""
SMALLEST_OUTPUT = 2.0**-10
"""An output channel is judged by its own range, unless that is less than this share of the widest."""


def importances(graph: Graph, seen: Observed, channels: Channels) -> Vector:
    """Returns, for each channel, about how much squared error a unit error in it adds to the outputs.

    It works backwards through the graph, and takes the errors of different channels to be independent.
    That does not hold through attention or normalization, so a graph with those is measured instead.
    """
    if needs_row_unit(graph):
        return np.concatenate(list(measured_importance(graph, seen.samples).values()))
    found = np.zeros(channels.count)
    for port in graph.boundary.outputs:
        spans = np.ptp(seen.ends[port.tensor], axis=0)
        found[channels[port.tensor]] = np.maximum(spans, SMALLEST_OUTPUT * spans.max() or 1) ** -2.0
    for layer in reversed(graph.layers):
        # Errors do not pass a channel that is always clamped, and a function scales them by its slope.
        slopes = np.ptp(seen.ends[layer.target], axis=0)
        before = np.ptp(seen.ends[Argument(layer.target)], axis=0) if layer.finish.function else slopes
        of_sum = (found[channels[layer.target]] * (slopes / before.clip(min=1e-30)) ** 2).clip(max=1e200)
        for targets, sources in channels.pairs(layer):
            np.add.at(found, sources, of_sum[targets - channels[layer.target][0]])
        if isinstance(layer, Conv):
            squares = layer.weights.square().sum((1, 2)).numpy() * of_sum[:, None]
            found[channels[layer.source]] += (
                squares.reshape(layer.groups, -1, squares.shape[1]).sum(1).ravel()
            )
        elif isinstance(layer, Gate):
            for name, other in layer.operands, layer.operands[::-1]:
                found[channels[name]] += of_sum * (TYPICAL_SHARE * np.abs(seen.ends[other]).max(0)) ** 2
        for name in unlinked_operands(layer, graph):
            found[channels[name]] += of_sum.mean()
    return found
