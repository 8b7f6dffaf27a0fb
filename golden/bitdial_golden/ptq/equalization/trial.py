"""Measures what rounding the activations costs, so that two choices of ranges can be compared."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bitdial_spec.host.batches import Inputs

from ...graph import Graph, QParams, floating
from ..calibration import graph_batch_size, hooked
from ..qparams import Range, Site, choose_qparams, int32_tensors, limit_argument

SMALLEST_VARIANCE = 0.01
"""An output channel is judged by its own variance, unless that is less than this share of the median."""


class Equalized(NamedTuple):
    graph: Graph
    """It takes the same arrays from the user, and returns the same results."""
    ranges: dict[Site, Range]
    gains: dict[str, NDArray[np.float32]]
    """By tensor, the factor by which each channel has been scaled."""
    centres: dict[str, NDArray[np.float32]]
    """By tensor, what was subtracted from each channel before that."""


def most_accurate(
    candidates: Sequence[Equalized], source: Graph, samples: Inputs, symmetric: bool
) -> Equalized:
    """Returns the candidate whose outputs stay nearest to the source's, with float weights."""
    wanted = output_values(source, samples)

    def error(candidate: Equalized) -> float:
        qparams = choose_qparams(candidate.graph, candidate.ranges, symmetric)
        found, total = output_values(_rounding(candidate.graph, qparams), samples), 0.0
        for name, values in wanted.items():
            errors = found[name] / torch.as_tensor(candidate.gains.get(name, 1)) - values
            # Only the variance counts. Rounding the weights corrects each channel's mean, except at 8 bits
            # when the outputs are maps; there, a shift of the mean goes unjudged.
            total += (errors.var(0, correction=0) / channel_variances(values)).mean().item()
        return total

    return min(candidates, key=error)


def channel_variances(values: Tensor) -> Tensor:
    """Returns what the squared error of each channel of (positions, channels) is judged against."""
    variances = values.var(0, correction=0)
    return variances.clamp(min=SMALLEST_VARIANCE * variances.median().item() + 1e-30)


def _rounding(graph: Graph, qparams: Mapping[Site, QParams]) -> Graph:
    """Returns a graph that rounds wherever the core does."""
    wide = int32_tensors(graph)
    layers = {layer.target: layer for layer in graph.layers}
    graph = hooked(graph, lambda site, x: limit_argument(layers[site.target], qparams, x, rounded=True))
    return dataclasses.replace(
        graph, qparams={name: qparams[name] for name in graph.shapes if name not in wide}
    )


def output_values(graph: Graph, samples: Inputs) -> dict[str, Tensor]:
    """Returns the graph's output tensors, each as (samples and pixels, channels)."""
    parts: dict[str, list[Tensor]] = {port.tensor: [] for port in graph.boundary.outputs}
    size = graph_batch_size(graph)
    for start in range(0, len(samples[0]), size):
        inputs = floating.input_tensors(graph, tuple(x[start : start + size] for x in samples))
        for name, values in floating.trace(graph, inputs):
            if name in parts:
                parts[name].append(values.flatten(0, 2))
    return {name: torch.cat(each) for name, each in parts.items()}
