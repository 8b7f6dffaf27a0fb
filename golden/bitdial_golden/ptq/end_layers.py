"""Decides which of the first and last layers may follow the bit width, and which stay at 8 bits.

A layer is rounded on trial with the even samples, and judged on the odd ones. Its cost is how much it adds to
the RMS error of the outputs, as a share of their standard deviation.
"""

import dataclasses
import functools
import logging
import math
from typing import NamedTuple

import torch
from torch import Tensor

from bitdial_spec.host.batches import Inputs
from bitdial_spec.model.classifier import class_count

from ..graph import Conv, Graph
from .calibration import work
from .equalization.trial import channel_variances, output_values
from .matching import real_sums
from .moments import DAMPING
from .options import Options
from .streams import FLOAT, Patches
from .weights import Weights, first_and_last_layers

logger = logging.getLogger(__name__)

LOWEST_FLOOR = 4
"""With fewer bits, an end layer costs far more accuracy than its cycles are worth."""

CLASSIFIER_COST, OTHER_COST = 0.04, 0.01
"""What all the end layers may cost together. Either is about one point of the model's kind of agreement."""

CLASSIFIER_ERROR = 0.15
"""The error that a classifier's other layers are taken to have, before they are rounded.

Pretrained ImageNet networks have 0.13 to 0.3 at 4 bits. Other models are taken to have none.
"""

SAMPLES, SAMPLE_WORK = range(16, 129), 10**10
"""A first layer is judged on as many samples as can be run in this work, within these limits."""


class Attempt(NamedTuple):
    """A way to round a layer."""

    damping: float = DAMPING
    emphasis_at_8: float = 1


USUAL = Attempt()
NARROW_FIRST = Attempt(damping=0.003, emphasis_at_8=0.1)
"""A second way for a first layer, which trades some of its precision at 8 bits for more at 4.

Neighbouring pixels are so alike that the usual damping hides their differences, which the filters detect.
"""


class EndLayers:
    def __init__(self, graph: Graph, samples: Inputs, options: Options) -> None:
        self.widths = tuple(width for width in options.bits if width >= LOWEST_FLOOR)
        """The widths that an end layer is rounded for if it follows."""
        self.floor = 8 if options.pin_ends or len(samples[0]) < SAMPLES[0] else self.widths[-1]
        self._graph, (self._first, self._last) = graph, first_and_last_layers(graph)
        self._classifies = bool(class_count(graph.boundary))
        self._budget = CLASSIFIER_COST if self._classifies else OTHER_COST
        count = min(max(SAMPLE_WORK // work(graph), SAMPLES[0]), SAMPLES[-1])
        self._samples = tuple(x[1::2][:count] for x in samples)

    def may_follow(self, conv: Conv) -> bool:
        """Returns whether the layer deserves a trial. A source's own codes were chosen for 8 bits alone."""
        is_end = conv.name in self._first or conv.name in self._last
        return is_end and self.floor < 8 and not (conv.depthwise or conv.delicate or conv.given)

    def attempts(self, conv: Conv) -> list[Attempt]:
        """Returns the ways to round the layer, in the order in which to try them."""
        return [USUAL] if conv.name in self._last else [USUAL, NARROW_FIRST]

    def admit(self, conv: Conv, weights: Weights, unseen: Patches) -> bool:
        """Takes the weights' cost from the budget, if it fits. Rounding has not seen the patches."""
        last = conv.name in self._last
        cost = self._cost_of_last(conv, weights, unseen) if last else self._cost_of_first(conv, weights)
        logger.debug("layer %r costs %.4f at %d bits", conv.name, cost, self.floor)
        if fits := cost <= self._budget:
            self._budget -= max(cost, 0)
        return fits

    def _cost_of_last(self, conv: Conv, weights: Weights, patches: Patches) -> float:
        """The layer's error is partly hidden by that of the narrow layers before it."""
        exact = real_sums(patches, FLOAT, conv.weights, conv.bias) + patches.residuals.get(FLOAT, 0)

        def error(width: int) -> float:
            found = real_sums(patches, self.floor, *map(torch.from_numpy, weights.real(width)))
            return _relative_error(found + patches.residuals.get(self.floor, 0), exact)

        return error(self.floor) - error(8)

    def _cost_of_first(self, conv: Conv, weights: Weights) -> float:
        """The later layers run in float. Their errors will be independent of this one."""
        kernel, bias = map(torch.from_numpy, weights.real(self.floor))
        narrow = dataclasses.replace(conv, weights=kernel, bias=bias)
        layers = tuple(narrow if layer is conv else layer for layer in self._graph.layers)
        found = output_values(dataclasses.replace(self._graph, layers=layers), self._samples)
        own = max((_relative_error(found[name], exact) for name, exact in self._exact.items()), default=0)
        others = CLASSIFIER_ERROR if self._classifies else 0
        return math.hypot(own, others) - others

    @functools.cached_property
    def _exact(self) -> dict[str, Tensor]:
        return output_values(self._graph, self._samples)


def _relative_error(found: Tensor, exact: Tensor) -> float:
    return ((found - exact).square().mean(0) / channel_variances(exact)).mean().sqrt().item()
