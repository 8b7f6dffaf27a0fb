"""Measures, by backward passes, how much an error in each part of each tensor disturbs the outputs."""

import dataclasses
import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bitdial_spec.host.batches import Inputs

from ..graph import Graph, floating

GRADIENT_SAMPLES = 16
"""Gradients are measured on this many of the samples."""
BACKWARD_ELEMENTS = 1 << 24
"""Samples share a backward pass until all their tensors together have this many elements."""


def measured_importance(graph: Graph, samples: Inputs) -> dict[str, NDArray[np.float64]]:
    """Returns, by tensor and channel, the outputs' relative squared error if the channel had unit noise."""
    return _summed_squares(graph, samples, (0, 1, 2))


def position_importance(graph: Graph, samples: Inputs) -> dict[str, NDArray[np.float64]]:
    """Returns the same by tensor and pixel, counting row by row."""
    return _summed_squares(graph, samples, (0, 3))


def _summed_squares(graph: Graph, samples: Inputs, axes: tuple[int, ...]) -> dict[str, NDArray[np.float64]]:
    """Sums each tensor's squared gradients, under random signs on the outputs, over some axes.

    Their expected value is the error that independent noise in each element would cause. Each output is
    judged by its own size, and they count alike.
    """
    graph, samples = dataclasses.replace(graph, qparams={}), tuple(x[:GRADIENT_SAMPLES] for x in samples)
    found = dict.fromkeys(graph.shapes, np.zeros(1))
    random, count = torch.Generator().manual_seed(0), len(samples[0])
    step = max(1, BACKWARD_ELEMENTS // sum(map(math.prod, graph.shapes.values())))
    with torch.inference_mode(False), torch.enable_grad():
        for start in range(0, count, step):
            inputs = floating.input_tensors(graph, tuple(x[start : start + step] for x in samples))
            size = len(next(iter(inputs.values())))
            inputs |= {name: x.repeat(size, 1, 1, 1) for name, x in graph.constants.items()}
            leaves = {name: x.clone().requires_grad_() for name, x in inputs.items()}
            values = dict(floating.trace(dataclasses.replace(graph, constants={}), leaves))
            outputs = [values[port.tensor] for port in graph.boundary.outputs]
            total = torch.stack([_signed_sum(y, random) for y in outputs]).sum()
            gradients = torch.autograd.grad(total, list(values.values()), materialize_grads=True)
            for name, gradient in zip(values, gradients, strict=True):
                squares = gradient.square().nan_to_num_(0).sum(axes).double().nan_to_num_()
                found[name] = found[name] + squares.numpy().ravel() / (count * len(outputs))
    return found


def _signed_sum(y: Tensor, random: torch.Generator) -> Tensor:
    size = (y.detach().square().sum() / len(y)).sqrt().item()
    return (y * torch.randn(y.shape, generator=random).sign()).sum() / (size or 1)
