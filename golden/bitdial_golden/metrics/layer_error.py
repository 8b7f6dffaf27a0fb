"""Measures how far each layer's output is from the float model's, including the errors of earlier layers."""

import math
from collections.abc import Iterable

import numpy as np
import torch

from bitdial_spec import host
from bitdial_spec.host.batches import Inputs
from bitdial_spec.layers import MatMul
from bitdial_spec.model import Bits, QuantizedModel

from .. import reference
from ..graph import Graph, floating
from ..ptq.masks import Masks

ELEMENTS = 1 << 23
SAMPLES = range(2, 33)
"""The number of samples stays within these limits. Within them, all their tensors add up to ELEMENTS."""
LARGEST_ERROR = 1e30


def sample_count(model: QuantizedModel) -> int:
    elements = sum(math.prod(tensor.shape) for tensor in model.tensors.values())
    return min(max(ELEMENTS // elements, SAMPLES[0]), SAMPLES[-1])


def layer_errors(
    model: QuantizedModel, graph: Graph, samples: Inputs, choices: Iterable[Bits]
) -> list[dict[str, float]]:
    """Returns each layer's relative L2 error against float, for each choice of bit widths.

    It uses the first `sample_count` samples, and leaves out layers that `graph` does not have. It also leaves
    out masks and masked scores, which are meant to saturate.
    """
    x = tuple(array[: sample_count(model)] for array in samples)
    masks = Masks(graph)
    layers = {
        layer.target: layer.name
        for layer in model.layers
        if graph.shapes.get(layer.target) == model.tensors[layer.target].shape
        if layer.target not in masks or (isinstance(layer, MatMul) and not layer.finish.residual)
    }
    with torch.no_grad():
        expected = {
            name: value.double().numpy() - model.centres.get(name, 0)
            for name, value in floating.trace(graph, floating.input_tensors(graph, x))
            if name in layers
        }

    def error(name: str, codes: np.ndarray) -> float:
        tensor = model.tensors[name]
        found = (codes - np.float64(tensor.zero_point)) * (
            tensor.scale / np.float64(model.gains.get(name, 1))
        )
        with np.errstate(all="ignore"):
            ratio = np.linalg.norm(found - expected[name]) / (np.linalg.norm(expected[name]) or 1)
        return float(f"{np.fmin(ratio, LARGEST_ERROR):.3g}")

    inputs = host.encode_inputs(model, x)
    runs = (reference.run_codes(model, inputs, bits, layers) for bits in choices)
    return [{layers[name]: error(name, codes) for name, codes in run.items()} for run in runs]
