"""Finds the channels that must be scaled or shifted alike, because a layer copies or adds them."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from ...graph import Conv, Graph, Layer
from ...graph.layers import Gate, Link
from ...graph.rows import AffineLayer

type Indices = NDArray[np.intp]


class Channels:
    """Numbers every channel of every tensor of a graph, so that one array can describe them all."""

    def __init__(self, graph: Graph) -> None:
        counts = [shape[2] for shape in graph.shapes.values()]
        self._shapes = graph.shapes
        self.count = sum(counts)
        self._numbers = dict(
            zip(graph.shapes, np.split(np.arange(self.count), np.cumsum(counts)), strict=False)
        )

    def __getitem__(self, tensor: str) -> Indices:
        return self._numbers[tensor]

    def pairs(self, layer: Layer) -> Iterator[tuple[Indices, Indices]]:
        """Yields the target's channels and those that they follow: of the operands, and of the residual."""
        count = len(self[layer.target])
        residual = [Link.by_channel(layer.finish.residual, count)] if layer.finish.residual else []
        for link in *layer.links(self._shapes), *residual:
            yield self[layer.target][link.targets], self[link.source][link.sources]

    def together(self, numbers: Indices) -> tuple[Indices, Indices]:
        """Returns pairs that join all of these channels."""
        return numbers[:-1], numbers[1:]

    def groups(self, pairs: Iterable[tuple[Indices, Indices]]) -> Indices:
        """Returns a label for each channel. Channels have the same label if pairs connect them."""
        none = np.zeros(0, np.intp)
        ones, others = map(np.concatenate, zip((none, none), *pairs, strict=True))
        matrix = sparse.coo_array((np.ones(len(ones), bool), (ones, others)), shape=(self.count,) * 2)
        return sparse.csgraph.connected_components(matrix, directed=False)[1].astype(np.intp)


def absorbs_gains(layer: Layer) -> bool:
    """Returns whether a layer has its own factor for each channel, so that its target can take any gains."""
    return isinstance(layer, Conv | Gate | AffineLayer)


def unlinked_operands(layer: Layer, graph: Graph) -> list[str]:
    """Returns the operands that can take no gains, since the layer neither absorbs nor passes on theirs."""
    if isinstance(layer, AffineLayer):
        return [name for name in layer.operands if name not in layer.proportional_operands]
    linked = {link.source for link in layer.links(graph.shapes)}
    return [] if absorbs_gains(layer) else [name for name in layer.operands if name not in linked]


def largest(labels: Indices, values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Returns, for each element, the largest of the values that have its label."""
    found = np.full(labels.max(initial=0) + 1, -np.inf)
    np.maximum.at(found, labels, values)
    return found[labels]


def members(labels: Indices) -> list[Indices]:
    """Returns the positions that have each label."""
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)
