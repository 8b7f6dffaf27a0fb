"""Fits the ranges around a softmax to the values that decide its result, so that a mask survives rounding.

A mask adds -100, -10^4 or minus infinity to some scores. A range that covered that would leave no codes for
the others. But a score far below its row's largest has a weight of 0 whatever its value, so it may saturate.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..graph import Graph, sources
from ..graph.layers import Range
from ..graph.rows import Exp

DEPTH = 8.0
"""The scores' range reaches this far below every row's largest. At 5.6 below, a weight rounds to 0."""
LOWEST_SCORE = -500.0
"""A score below this has been masked."""
MASK_SPANS = 2.0
"""A mask reaches down by this many times the scores' range, as it must sink scores that were never seen."""


class Masks:
    """Finds the scores of a graph's softmaxes, and the tensors that are added to make them."""

    def __init__(self, graph: Graph) -> None:
        others = {name for layer in graph.layers if not isinstance(layer, Exp) for name in sources(layer)}
        others |= {port.tensor for port in graph.boundary.outputs}
        self.scores = {layer.source for layer in graph.layers if isinstance(layer, Exp)} - others
        reached, needed = {name: {name} for name in self.scores}, set[str]()
        needed.update(port.tensor for port in graph.boundary.outputs)
        for layer in reversed(graph.layers):
            passes = layer.target in reached.keys() - needed and not layer.finish.function
            added = [layer.finish.residual] if layer.finish.residual else []
            added += layer.operands if layer.copies_values or layer.is_identity else []
            for name in sources(layer):
                if passes and name in added:
                    reached.setdefault(name, set()).update(reached[layer.target])
                elif name not in self.scores:
                    needed.add(name)
        # By tensor, the scores that it ends up in. One that is needed for anything else is left out.
        self._addends = {name: reached[name] for name in reached.keys() - needed - self.scores}

    def __contains__(self, site: object) -> bool:
        return site in self.scores or site in self._addends

    def significant(self, site: object, x: Tensor) -> Tensor:
        """Returns values with the extremes that a site's range should cover, given those that it holds."""
        if site in self._addends:
            return x.clamp(min=2 * LOWEST_SCORE)
        if site not in self.scores:
            return x
        tops = x.amax(3)
        tops = tops.masked_fill(tops < LOWEST_SCORE, 0)  # The whole row is masked.
        ends = torch.stack([tops.amin((1, 2)) - DEPTH, tops.amax((1, 2))], 1)
        return ends[..., None, None].expand(-1, -1, 1, x.shape[3])

    def ranges[Site](self, ranges: Mapping[Site | str, Range]) -> dict[str, Range]:
        """Returns the ranges of the masks, and of whatever else is added to scores, as deep as is useful."""
        found = {}
        for name, scores in self._addends.items():
            if all(each in ranges for each in (name, *scores)):
                deepest = -MASK_SPANS * max(ranges[each][1] - ranges[each][0] for each in scores)
                low, high = ranges[name]
                # The calibration data may have had no padding at all.
                found[name] = deepest if low == high == 0 else max(low, deepest), high
        return found
