"""Chooses ranges at the two ends of a graph, where the user sees the values themselves."""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np
import torch

from ...graph import Graph, QParams
from ...graph.layers import Range, covering_range
from ..qparams import Argument, Site, int32_tensors
from .observed import Observed

OUTPUT_HEADROOM = 2.0
"""An int8 output has room for this many times the range that calibration saw. An int32 one has far more."""


def keep_integers_exact(graph: Graph, seen: Observed) -> Graph:
    """Gives each whole number an exact code, in every input that holds only whole numbers of small range."""
    qparams = dict(graph.qparams)
    for port in graph.boundary.inputs:
        low, high = map(math.ceil, covering_range(seen.ends[port.tensor].T))
        if port.tensor in seen.whole - graph.int16 and port.tensor not in qparams and 0 < high - low <= 255:
            # An integer type keeps spare codes as room. A float may yet hold fractions, so they go between.
            steps = 1 if np.dtype(port.dtype).kind in "iu" else 255 // (high - low)
            below = (255 - (high - low) * steps) // 2 if low < 0 else 0
            qparams[port.tensor] = QParams(1 / steps, -128 + below - low * steps)
    return dataclasses.replace(graph, qparams=qparams)


def leave_room_in_outputs(graph: Graph, ranges: Mapping[Site, Range]) -> dict[Site, Range]:
    """Returns the ranges, widened for the outputs that are int8 and for the tensors that they copy."""
    wider = dict(ranges)
    needy = {port.tensor for port in graph.boundary.outputs} - int32_tensors(graph) - graph.int16
    for layer in (layer for layer in reversed(graph.layers) if layer.target in needy):
        finish = layer.finish
        limits = finish.low, finish.high
        if finish.function and not finish.classes:
            site = Argument(layer.target)
            wider[site] = _widened(ranges[site], limits)
            y = finish.function(torch.linspace(*wider[site], 256, dtype=torch.float64)).nan_to_num(0)
            limits = covering_range([(y.min().item(), y.max().item())])
        elif finish.function:
            limits = -math.inf, math.inf
        wider[layer.target] = _widened(ranges[layer.target], limits)
        needy.update(layer.operands if layer.copies_values else [])
    return wider


def _widened(covered: Range, limits: Range) -> Range:
    low, high = np.clip(np.multiply(covered, OUTPUT_HEADROOM), *limits).tolist()
    return covering_range([covered, (low, high)])
