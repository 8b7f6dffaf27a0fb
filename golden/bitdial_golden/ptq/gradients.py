"""Measures, by backward passes, how much an error in each channel of each tensor disturbs the outputs."""

import dataclasses
import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bitdial_spec.host.batches import Inputs

from ..graph import Graph, floating

BACKWARD_ELEMENTS = 1 << 24
"""Samples share a backward pass until all their tensors together have this many elements."""


def measured_importance(graph: Graph, samples: Inputs) -> dict[str, NDArray[np.float64]]:
    """Returns, by tensor and channel, the outputs' relative squared error if the channel had unit noise.

    The noise is independent in each element. The squared gradient of the outputs under random signs has that
    error as its expected value. Each output is judged by its own size, and they count alike.
    """
    graph = dataclasses.replace(graph, qparams={})
    found = {name: np.zeros(shape[2]) for name, shape in graph.shapes.items()}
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
                squares = gradient.square().nan_to_num_(0).sum((0, 1, 2)).double().nan_to_num_()
                found[name] += squares.numpy() / (count * len(outputs))
    return found


def _signed_sum(y: Tensor, random: torch.Generator) -> Tensor:
    size = (y.detach().square().sum() / len(y)).sqrt().item()
    return (y * torch.randn(y.shape, generator=random).sign()).sum() / (size or 1)
