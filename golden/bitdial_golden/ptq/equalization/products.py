"""Lets queries and keys take gains, although a product of the two sums over their channels.

That works if each channel's two gains have the same product, which the layer's factor then divides out.
"""

from collections.abc import Iterable

import numpy as np

from ...graph import Graph, Layer
from ...graph.products import MatMul
from .links import Channels, Indices
from .observed import Vector


def sums_channels(layer: Layer) -> bool:
    return isinstance(layer, MatMul) and layer.transposed


class Products:
    """A graph's products of queries and keys. `tied` labels the channels that must share a gain."""

    def __init__(
        self, graph: Graph, channels: Channels, tied: Indices, fixed: Vector, clamped: Iterable[Layer]
    ) -> None:
        self._tied = tied
        pairs = [
            np.stack([tied[channels[name]] for name in layer.operands])
            for layer in graph.layers
            if sums_channels(layer)
        ]
        # A gain is free to choose only if one operand's channel is all that constrains it.
        bounded = [tied[channels[layer.target]] for layer in clamped]
        uses = np.bincount(np.concatenate([tied[fixed > 0], *bounded, *(each.ravel() for each in pairs)]))
        self._free = [each for each in pairs if (uses[each] == 1).all()]
        stuck = [label for each in pairs if (uses[each] > 1).any() for label in each.flat]
        self.fixed: Vector = np.maximum(fixed, np.isin(tied, stuck))
        """1 for each channel that can take no gain, and 0 for the others."""

    def balance(self, gains: Vector) -> None:
        """Lowers gains in place, until each layer's have the same product in all its channels."""
        by_label = np.ones(len(gains))
        by_label[self._tied] = gains
        for pair in self._free:
            products = by_label[pair].prod(0)
            by_label[pair] *= np.sqrt(products.min() / products)
        gains[:] = by_label[self._tied]
