"""The post-training quantization that training starts from."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import msgspec
import numpy as np
from torch import Tensor

from bitdial_spec.host.batches import BatchReader, Inputs
from bitdial_spec.layers import FRACTION_BITS
from bitdial_spec.model import QuantizedModel

from ..data import calibration_batches
from ..graph import Graph, floating
from ..graph.layers import covering_range
from ..ptq.calibration import calibrate, graph_batch_size, watch
from ..ptq.equalization.ends import leave_room_in_outputs
from ..ptq.masks import Masks
from ..ptq.options import Options
from ..ptq.qparams import Range, Site
from ..ptq.quantize import prepare
from ..ptq.weights import Weights

SAMPLE_ELEMENTS = 1 << 26
SAMPLES = range(32, 513)
"""The limits on a number of samples that are held together.

Within them, it is the most samples for which no array has over SAMPLE_ELEMENTS elements.
"""


@dataclass(frozen=True, kw_only=True, eq=False)
class Start:
    """What `quantize` makes of a float graph, in the pieces that training needs."""

    source: Graph
    bits: tuple[int, ...]
    graph: Graph
    """The equalized graph, whose layers are trained."""
    weights: dict[str, Weights]
    model: QuantizedModel
    """It has no measurements yet."""
    ranges: dict[Site, Range]
    """The range that `model` covers at each site of `graph`."""
    extents: dict[Site, Range]
    """The lowest and the highest value that `graph` gives there on the samples."""
    kept: Inputs
    """The samples to measure a finished model on."""

    @classmethod
    def of(cls, source: Graph, samples: Inputs, bits: Sequence[int]) -> Self:
        statistics = calibrate(source, _batches(source, samples), histograms=False)
        model, graph, weights = prepare(source, statistics, Options(bits=tuple(bits), pin_ends=True))
        extents = _extents(graph, samples)
        ranges = leave_room_in_outputs(graph, extents)  # The model does not record those of the arguments.
        masks = Masks(graph)
        for name, tensor in model.tensors.items():
            if name in masks and name not in masks.scores:
                continue  # A mask keeps its full depth, as the scores' range may grow.
            if tensor.wide or tensor.int16:
                reach = 127 * math.ldexp(tensor.scale, FRACTION_BITS if tensor.wide else 8)
                ranges[name] = -reach, reach
            else:
                # A symmetric tensor's range leaves the lowest code out.
                lowest = -128 - tensor.zero_point if tensor.zero_point else -127
                ranges[name] = lowest * tensor.scale, (127 - tensor.zero_point) * tensor.scale
        return cls(
            source=source,
            bits=tuple(bits),
            graph=graph,
            weights=weights,
            model=model,
            ranges=ranges,
            extents=extents,
            kept=statistics.kept,
        )

    def equalized(self, model: QuantizedModel) -> QuantizedModel:
        """Returns a model of `graph` with the record of how its tensors relate to the source's."""
        return msgspec.structs.replace(model, gains=self.model.gains, centres=self.model.centres)


def sample_limit(graph: Graph) -> int:
    """Returns how many of the graph's input samples are held together."""
    return _limit(sum(math.prod(graph.shapes[port.tensor]) for port in graph.boundary.inputs))


def statistics_limit(graph: Graph) -> int:
    """Returns how many samples statistics are measured on. They pass through the graph as one batch."""
    return _limit(max(map(math.prod, graph.shapes.values())))


def take_samples(graph: Graph, reader: BatchReader) -> Inputs:
    """Returns the first samples of the data, which the start is calibrated on."""
    count = sample_limit(graph)
    taken = itertools.islice(calibration_batches(graph, reader), math.ceil(count / graph_batch_size(graph)))
    return tuple(np.concatenate(arrays)[:count] for arrays in zip(*taken, strict=True))


def _extents(graph: Graph, samples: Inputs) -> dict[Site, Range]:
    extents: dict[Site, Range] = {}

    def observe(site: Site, x: Tensor) -> None:
        extents[site] = covering_range([extents.get(site, (0, 0)), (x.min().item(), x.max().item())])

    for batch in _batches(graph, samples):
        watch(graph, floating.input_tensors(graph, batch), observe)
    return extents


def _limit(elements: int) -> int:
    return min(max(SAMPLE_ELEMENTS // elements, SAMPLES[0]), SAMPLES[-1])


def _batches(graph: Graph, samples: Inputs) -> Iterator[Inputs]:
    step = graph_batch_size(graph)
    for first in range(0, len(samples[0]), step):
        yield tuple(x[first : first + step] for x in samples)
