"""Gathers the activations' statistics in one pass over the calibration data, in constant memory."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bitdial_spec.errors import BitdialError
from bitdial_spec.host.batches import Inputs, batch_size

from ..graph import Function, FusingLayer, Graph, Layer, floating
from ..graph.products import MatMul
from .extents import Extent
from .masks import Masks
from .qparams import Argument, Site

SAMPLE_ELEMENTS = 1 << 26
SAMPLE_WORK = 10**12
SAMPLES = range(16, 16385)
"""Some samples are retained, to round the weights on. Their number stays within these limits.

Within them, it is as many as have SAMPLE_ELEMENTS input elements, and can be run in SAMPLE_WORK, which is in
the units of `work`. The work never brings it below FEWEST_FOR_WORK.
"""

FEWEST_FOR_WORK = 256
"""With half as many, ResNet-50's last layers overfit, and it loses over a point at 4 bits."""
MEASURED_SAMPLES = 128


@dataclass(frozen=True, kw_only=True, eq=False)
class Statistics:
    """What calibration has learnt about a graph."""

    extents: dict[Site, Extent]
    count: int
    samples: Inputs
    """A random choice of the samples, drawn evenly from all of them and shuffled."""

    @property
    def kept(self) -> Inputs:
        """The samples to measure the finished model on. They are the last, which rounding relies on least."""
        return tuple(x[-MEASURED_SAMPLES:] for x in self.samples)


def calibrate(graph: Graph, batches: Iterable[Inputs], histograms: bool) -> Statistics:
    extents: dict[Site, Extent] = {}

    def observe(site: Site, x: Tensor) -> None:
        if site not in extents:
            extents[site] = Extent(x.shape[-1], histograms)
        extent = extents[site]
        extent.add(x)
        if not (extent.high - extent.low).isfinite().all():
            name = site.target if isinstance(site, Argument) else site
            raise BitdialError(f"the float model gives NaN or infinity at {name!r} on the calibration data")

    reservoir = _Reservoir(_sample_limit(graph))
    for batch in batches:
        watch(graph, floating.input_tensors(graph, batch), observe)
        reservoir.add(batch)
    if all(extents[port.tensor].range("minmax", False) == (0, 0) for port in graph.boundary.inputs):
        raise BitdialError(
            "the calibration data is all zeros, which shows no ranges; give some typical inputs"
        )
    return Statistics(extents=extents, count=reservoir.seen, samples=reservoir.batch())


def watch(graph: Graph, inputs: dict[str, Tensor], observe: Callable[[Site, Tensor], None]) -> None:
    """Runs the graph, and calls `observe` with the values at every site that its range should cover."""
    masks = Masks(graph)

    def report(site: Argument, x: Tensor) -> Tensor:
        observe(site, x)
        return x

    with torch.no_grad():
        for name, x in floating.trace(hooked(graph, report), inputs):
            observe(name, masks.significant(name, x))


def hooked(graph: Graph, hook: Callable[[Argument, Tensor], Tensor]) -> Graph:
    """Returns a graph in which the argument of each activation function passes through `hook`."""

    def with_hook(layer: Layer) -> Layer:
        if not isinstance(layer, FusingLayer) or not layer.finish.function:
            return layer
        function = _Hooked(layer.finish.function.terms, Argument(layer.target), hook)
        return dataclasses.replace(layer, finish=dataclasses.replace(layer.finish, function=function))

    return dataclasses.replace(graph, layers=tuple(map(with_hook, graph.layers)))


def graph_batch_size(graph: Graph) -> int:
    """Returns how many samples to run through the graph together, given the size of its largest tensor."""
    return batch_size(max(map(math.prod, graph.shapes.values())))


def work(graph: Graph) -> int:
    """Estimates the time that one sample takes in software, in multiply-accumulates.

    Handling one element of a tensor takes about as long as 300 of them.
    """
    products = sum(math.prod(graph.shapes[conv.target][:2]) * conv.weights.numel() for conv in graph.convs)
    for layer in graph.layers:
        if isinstance(layer, MatMul):
            products += math.prod(graph.shapes[layer.other]) * graph.shapes[layer.source][1]
    return products + 300 * sum(map(math.prod, graph.shapes.values()))


def _sample_limit(graph: Graph) -> int:
    elements = sum(math.prod(graph.shapes[port.tensor]) for port in graph.boundary.inputs)
    affordable = min(SAMPLE_ELEMENTS // elements, max(SAMPLE_WORK // work(graph), FEWEST_FOR_WORK))
    return min(max(affordable, SAMPLES[0]), SAMPLES[-1])


@dataclass(frozen=True)
class _Hooked(Function):
    site: Argument
    hook: Callable[[Argument, Tensor], Tensor]

    def __call__(self, x: Tensor) -> Tensor:
        return super().__call__(self.hook(self.site, x))


class _Reservoir:
    """Keeps a uniform random choice from a stream of samples, which may well be sorted by class."""

    def __init__(self, size: int) -> None:
        self.seen = 0
        self._size = size
        self._samples: list[Inputs] = []
        self._random = np.random.default_rng(0)

    def add(self, batch: Inputs) -> None:
        for sample in zip(*batch, strict=True):
            self.seen += 1
            place = self.seen - 1 if self.seen <= self._size else int(self._random.integers(self.seen))
            if place < self._size:
                self._samples[place : place + 1] = [tuple(np.array(array) for array in sample)]

    def batch(self) -> Inputs:
        order = self._random.permutation(len(self._samples))
        shuffled = (self._samples[place] for place in order)
        return tuple(np.stack(arrays) for arrays in zip(*shuffled, strict=True))
