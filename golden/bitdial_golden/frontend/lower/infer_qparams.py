"""Fills in the quantization parameters that an already quantized source model leaves out."""

import math
from dataclasses import replace

import torch

from bitdial_spec.layers import Window

from ...graph import Finish, FusingLayer, Graph, Layer, QParams, sources
from ...graph.layers import AveragePool


def infer_qparams(graph: Graph) -> Graph:
    """Returns the graph with parameters added wherever a layer's sources or readers imply them."""
    if not graph.qparams:
        return graph
    known = graph.qparams | {name: _covering(values) for name, values in graph.constants.items()}
    outputs = {port.tensor for port in graph.boundary.outputs}
    layers = []
    for layer in graph.layers:
        qparams = _sum_qparams(layer, known)
        if isinstance(layer, FusingLayer) and (function := layer.finish.function):
            argument = layer.finish.qparams or qparams
            layer = replace(layer, finish=replace(layer.finish, qparams=argument))
            qparams = argument and _covering(function(_real_values(argument)))
        elif not layer.copies_values and layer.target in outputs:
            qparams = None  # The result can leave the core as int32, without being rounded.
        if qparams:
            known.setdefault(layer.target, qparams)
        layers.append(layer)
    _add_from_readers(graph, known)
    return replace(graph, layers=tuple(layers), qparams=known)


def _add_from_readers(graph: Graph, known: dict[str, QParams]) -> None:
    """Adds parameters for each tensor that is only copied into quantized ones, and so needs just their range.

    That is what becomes of a tensor that the source model quantizes separately for each of its readers.
    """
    wanted: dict[str, list[QParams | None]] = {port.tensor: [None] for port in graph.boundary.outputs}

    def settle(tensor: str) -> None:
        copies = list(filter(None, wanted.get(tensor, [])))
        if tensor not in known and copies and len(copies) == len(wanted[tensor]):
            values = torch.cat([_real_values(each) for each in copies])
            known[tensor] = copies[0] if len(set(copies)) == 1 else _covering(values)

    for layer in reversed(graph.layers):
        settle(layer.target)
        rescales = isinstance(layer, AveragePool) and layer.window == Window() and layer.growth == 1
        only_copies = (layer.copies_values or rescales) and layer.finish == Finish()
        for name in sources(layer):
            wanted.setdefault(name, []).append(known.get(layer.target) if only_copies else None)
    for port in graph.boundary.inputs:
        settle(port.tensor)


def _sum_qparams(layer: Layer, known: dict[str, QParams]) -> QParams | None:
    """Returns parameters that cover all that a layer can compute before its activation function.

    Returns None if a source has no parameters, or if the worst case is far wider than the real range.
    """
    if not layer.tight_range or any(name not in known for name in sources(layer)):
        return None
    ends = {name: _real_values(known[name])[[0, -1]] for name in sources(layer)}
    first = layer.operands[0]
    if isinstance(layer, AveragePool):
        # A mean that leaves padding out of its divisor stays within its source's range, although its growth
        # can be above 1. Rounding the growth down lets it keep the source's parameters.
        reach = ends[first] * max(math.floor(layer.growth), 1)
    else:
        ranges = [(ends[name][0].item(), ends[name][1].item()) for name in layer.operands]
        reach = ends[first].new_tensor(layer.sum_range(ranges))
    if layer.finish.residual:
        reach = reach + ends[layer.finish.residual]
    if isinstance(layer, FusingLayer):
        unchanged = torch.equal(reach, ends[first])
    else:
        unchanged = all(known[name] == known[first] for name in layer.operands)
    return known[first] if unchanged else _covering(reach.clamp(layer.finish.low, layer.finish.high))


def _real_values(qparams: QParams) -> torch.Tensor:
    """Returns the real value of each of the 256 codes."""
    return (torch.arange(-128, 128) - qparams.zero_point) * qparams.scale


def _covering(values: torch.Tensor) -> QParams:
    """Returns parameters whose range holds zero and all the finite `values`."""
    values = values.nan_to_num(0.0, 0.0, 0.0)
    low, high = min(float(values.min()), 0.0), max(float(values.max()), 0.0)
    scale = (high - low) / 255 or 1.0
    return QParams(scale, round(-low / scale) - 128)
