"""Runs a float graph in PyTorch, batched and differentiably. Activations are (N, H, W, C)."""

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from bitdial_spec import host

from . import Finish, Graph, QParams, sources


def predict(graph: Graph, x: object) -> host.Results:
    """Returns what the source model would return for the user's `x`."""
    wanted = {port.tensor for port in graph.boundary.outputs}
    with torch.no_grad():
        reals = {
            name: value.numpy() for name, value in trace(graph, input_tensors(graph, x)) if name in wanted
        }
    return host.run_tail(graph.boundary, reals)


def input_tensors(graph: Graph, x: object) -> dict[str, Tensor]:
    """Checks the user's `x`, and lays it out as the graph's input tensors."""
    reals = host.real_inputs(graph.boundary, graph.shapes, x)
    return {name: torch.from_numpy(array) for name, array in reals.items()}


def trace(graph: Graph, inputs: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Yields every tensor with its name: the inputs, the constants, and then each layer's target.

    A tensor is released after its last use.
    """
    first = next(iter(inputs.values()))
    values = {name: snap(value, graph.qparams.get(name)) for name, value in inputs.items()}
    values |= {
        name: value.to(first).expand(len(first), -1, -1, -1) for name, value in graph.constants.items()
    }
    yield from list(values.items())
    last_reader = {name: layer for layer in graph.layers for name in sources(layer)}
    for layer in graph.layers:
        value = layer.compute(values, graph.shapes[layer.target])
        value = activate(layer.finish, clamped(layer.finish, value, values))
        values[layer.target] = snap(value, graph.qparams.get(layer.target))
        yield layer.target, values[layer.target]
        for name in set(sources(layer)):
            if last_reader[name] is layer:
                del values[name]


def clamped(finish: Finish, total: Tensor, values: Mapping[str, Tensor]) -> Tensor:
    """Adds the residual to a sum and clamps it. The result is what the activation function reads."""
    if finish.residual:
        residual = values[finish.residual]
        total = (total.unflatten(1, (-1, residual.shape[1])) + residual[:, None]).flatten(1, 2)
    if (finish.low, finish.high) != (-math.inf, math.inf):
        total = total.clamp(finish.low, finish.high)
    return total


def activate(finish: Finish, x: Tensor) -> Tensor:
    """Applies the activation function, if there is one."""
    if not finish.function:
        return x
    y = finish.function(snap(x, finish.qparams))
    return y * y.new_tensor(finish.classes.gains)[finish.classes.of_channel] if finish.classes else y


def snap(x: Tensor, qparams: QParams | None) -> Tensor:
    """Rounds to the nearest value that has a code. The gradient passes straight through the rounding."""
    if qparams is None:
        return x
    steps = (x / qparams.scale).clamp(*qparams.steps)
    return (steps + (steps.round() - steps).detach()) * qparams.scale
