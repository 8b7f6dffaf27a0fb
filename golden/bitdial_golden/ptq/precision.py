"""Chooses the tensors that are int16, and adds int8 copies for the layers that cannot read a tensor as it is.

Only a network that needs the row unit anyway gets int16 tensors, so any other runs on every core.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Mapping

import numpy as np
import torch
from numpy.typing import NDArray

from ..graph import FusingLayer, Graph, Layer, sources
from ..graph.kinds import with_operands
from ..graph.layers import Gather, Range
from ..graph.movement import Permute
from ..graph.products import MatMul
from ..graph.rows import Norm
from .masks import Masks
from .qparams import Site, int32_tensors

TOLERANCE = 1e-5
"""A tensor is int16 if rounding it to int8 would add more relative squared error than this to the outputs."""


def needs_row_unit(graph: Graph) -> bool:
    return any(layer.needs_row_unit for layer in graph.layers)


def with_int16(
    graph: Graph, ranges: Mapping[Site, Range], importance: Mapping[str, NDArray[np.float64]]
) -> tuple[Graph, dict[str, str]]:
    """Returns the graph with int16 where int8 is too coarse, and by copy the tensor that it copies."""
    masks = Masks(graph).ranges(ranges)
    steps = {name: np.ptp(masks.get(name, ranges[name])) / 255 for name in graph.shapes}
    errors = {name: float(importance[name].sum() * step**2 / 12) for name, step in steps.items()}
    layers = tuple(_better_order(layer, graph, errors) for layer in graph.layers)
    graph = dataclasses.replace(graph, layers=layers)
    readers: dict[str, list[Layer]] = defaultdict(list)
    for layer in layers:
        for name in sources(layer):
            readers[name].append(layer)
    outputs = {port.tensor for port in graph.boundary.outputs} & {layer.target for layer in layers}
    int16: set[str] = set()
    for name in reversed(_writable(graph)):
        moved = any(_moves(layer) and layer.target in int16 for layer in readers[name])
        taken = any(
            name == layer.finish.residual or (name in layer.int16_operands and not _moves(layer))
            for layer in readers[name]
        )
        if moved or name in outputs or (taken and errors[name] > TOLERANCE):
            int16.add(name)

    def unreadable(layer: Layer) -> set[str]:
        readable = layer.int16_operands if layer.target in int16 or not _moves(layer) else []
        return int16.intersection(layer.operands).difference(readable)

    return _with_copies(dataclasses.replace(graph, int16=frozenset(int16)), unreadable)


def with_free_operands(graph: Graph) -> tuple[Graph, dict[str, str]]:
    """Gives a layer a copy of an operand whose parameters the source model fixes at ones that it cannot use.

    Returns the graph, and by copy the tensor that it copies.
    """
    fixed = dict(graph.qparams)
    for layer in graph.layers:
        if layer.shares_qparams and layer.operands[0] in fixed:
            fixed.setdefault(layer.target, fixed[layer.operands[0]])

    def unreadable(layer: Layer) -> set[str]:
        if not (given := fixed.get(layer.operands[0])):
            return set()
        shifted = isinstance(layer, MatMul) and given.zero_point != 0
        rescaled = layer.shares_qparams and given != fixed[layer.target]
        return {layer.operands[0]} if shifted or rescaled else set()

    return _with_copies(graph, unreadable)


def unused_name(name: str, taken: Container[str]) -> str:
    while name in taken:
        name += "_"
    return name


def _moves(layer: Layer) -> bool:
    """Returns whether a layer copies bytes, so that it writes int16 if and only if it reads int16."""
    return isinstance(layer, Gather | Permute)


def _writable(graph: Graph) -> list[str]:
    """Returns the tensors that could be int16, in the order in which they are written."""
    # The end of a residual stream is int16 like the rest of it, which halves the memory that it takes.
    sums = {layer.target for layer in graph.layers if layer.finish.residual}
    barred = (int32_tensors(graph) - sums) | graph.qparams.keys()
    given = [*(port.tensor for port in graph.boundary.inputs), *graph.constants]
    names = dict.fromkeys(name for name in given if name not in barred)
    for layer in graph.layers:
        able = all(name in names for name in layer.operands) if _moves(layer) else layer.writes_int16
        if able and layer.target not in barred:
            names[layer.target] = None
    return list(names)


def _better_order(layer: Layer, graph: Graph, errors: Mapping[str, float]) -> Layer:
    """Makes the more delicate term of a plain addition its residual, since only that can be int16."""
    if not isinstance(layer, FusingLayer) or not layer.is_identity or not (other := layer.finish.residual):
        return layer
    if graph.shapes[other] != graph.shapes[layer.source] or errors[other] >= errors[layer.source]:
        return layer
    finish = dataclasses.replace(layer.finish, residual=layer.source)
    return dataclasses.replace(layer, source=other, finish=finish)


def _with_copies(
    graph: Graph, unreadable: Callable[[Layer], Collection[str]]
) -> tuple[Graph, dict[str, str]]:
    """Makes each layer read int8 copies of its `unreadable` operands. Layers share a tensor's copy."""
    layers: list[Layer] = []
    shapes, copies = dict(graph.shapes), dict[str, str]()
    taken = {*shapes, *(layer.name for layer in graph.layers)}
    for layer in graph.layers:
        names = sorted(unreadable(layer))
        for name in names:
            if name not in copies:
                copy = copies[name] = unused_name(f"{name}.int8", taken)
                taken.add(copy)
                shapes[copy] = shapes[name]
                gain = torch.ones(shapes[name][2], dtype=torch.float32)
                layers.append(
                    Norm(name=copy, source=name, target=copy, kind="none", gain=gain, offset=gain * 0)
                )
        layers.append(with_operands(layer, {name: copies[name] for name in names}) if names else layer)
    copied = {copy: name for name, copy in copies.items()}
    return dataclasses.replace(graph, layers=tuple(layers), shapes=shapes), copied
