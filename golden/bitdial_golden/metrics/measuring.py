"""Runs a model's bit widths and profiles until their verdicts are clear, and records the figures."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from msgspec import structs
from numpy.typing import NDArray
from tqdm import tqdm

from bitdial_spec import host
from bitdial_spec.errors import BitdialError
from bitdial_spec.host.batches import Inputs
from bitdial_spec.host.operations import Array
from bitdial_spec.layers import WIDTHS
from bitdial_spec.model import Bits, QuantizedModel
from bitdial_spec.model.agreement import COLLAPSED, SOUND, Agreement, Measure, Probe

from ..graph import Graph, floating
from ..ptq.calibration import graph_batch_size, work
from ..reference import Reference
from .agreement import by_sample, choose_measure, ends_with_norm, worst_part
from .layer_error import layer_errors

FIRST_SAMPLES = 16
"""A costly model is judged after this many samples, and then each time that their number has doubled."""
FREE_WORK = 10**10
"""Samples that take no more than this, in the units of `work`, are all run before any is judged."""
DEGRADED_SAMPLES = 64
"""With fewer samples, a figure is plainly degraded only if it is nearer to `SOUND` than to `COLLAPSED`."""
TRUSTED_SAMPLES = 64
"""A costly model's prepared width stops here if it is sound. It could not then have collapsed."""
RESULT_ELEMENTS = 1 << 24
"""Beyond `FIRST_SAMPLES`, only as many samples are used as keep their results within this size."""


@dataclass(frozen=True)
class Samples:
    """Input codes, and the float model's results for them, each as (samples, ...)."""

    codes: Mapping[str, NDArray[np.int8]]
    expected: tuple[Array, ...]
    first: int
    """The number of samples that run before a figure is first judged."""

    @classmethod
    def of(cls, model: QuantizedModel, graph: Graph, inputs: Inputs) -> Samples:
        check_results(model, graph)
        if not len(inputs[0]):
            raise BitdialError("there are no samples to measure agreement on")
        size = sum(math.prod(result.shape) for result in graph.boundary.results)
        count = min(len(inputs[0]), max(RESULT_ELEMENTS // max(size, 1), FIRST_SAMPLES))
        inputs, step = tuple(x[:count] for x in inputs), graph_batch_size(graph)
        pieces = [
            by_sample(graph.boundary, floating.predict(graph, tuple(x[at : at + step] for x in inputs)))
            for at in range(0, count, step)
        ]
        expected = tuple(map(np.concatenate, zip(*pieces, strict=True)))
        return cls(host.encode_inputs(model, inputs), expected, max(FIRST_SAMPLES, FREE_WORK // work(graph)))

    def __len__(self) -> int:
        return len(self.expected[0])


def with_agreement(model: QuantizedModel, graph: Graph, inputs: Inputs) -> QuantizedModel:
    """Returns the model with each bit width's agreement with `graph`, and its layers' errors, recorded.

    A width stops once it has plainly collapsed, and a prepared one once it is plainly sound. The others go
    from narrow to wide. They stop once they are plainly degraded, or are sound where a narrower width is too.
    """
    samples = Samples.of(model, graph, inputs)
    measure = choose_measure(graph.boundary, samples.expected, ends_with_norm(model))
    prepared = {8, *model.prepared}
    found: dict[int, Agreement] = {}

    def settled(width: int, figure: Agreement) -> bool:
        if width in prepared:
            return figure.samples >= TRUSTED_SAMPLES and figure.value >= SOUND
        if figure.value >= SOUND:
            return any(each.value >= SOUND for other, each in found.items() if other < width)
        least = COLLAPSED if figure.samples >= DEGRADED_SAMPLES else (SOUND + COLLAPSED) / 2
        return figure.value >= least and figure.is_clearly_below(SOUND, measure)

    all_pinned = all(conv.pinned for conv in model.convs)  # Every width then runs as 8 bits do.
    for width in tqdm([8] if all_pinned else WIDTHS, "measuring widths", disable=None, delay=1, leave=False):
        found[width] = _measure(model, width, samples, measure, functools.partial(settled, width))
    errors = dict(zip(found, layer_errors(model, graph, inputs, found), strict=True))
    figures = {width: found.get(width, found[8]) for width in WIDTHS}
    return structs.replace(
        model,
        errors={name: tuple(errors.get(width, errors[8])[name] for width in WIDTHS) for name in errors[8]},
        agreement={width: each.value for width, each in figures.items()},
        agreement_measure=measure,
        agreement_samples=len(samples),
        width_samples={width: each.samples for width, each in figures.items() if each.samples < len(samples)},
        probe=Probe.of(samples),
    )


def measure_profile[AnyModel: QuantizedModel](model: AnyModel, name: str, samples: Samples) -> AnyModel:
    """Returns the model with a profile's agreement on the samples recorded."""
    figure = _measure(model, name, samples, model.agreement_measure, lambda _: False)
    return structs.replace(model, profile_agreement=model.profile_agreement | {name: figure})


def check_results(model: QuantizedModel, graph: Graph) -> None:
    """Refuses a float model whose results cannot be compared with the model's."""
    ours, theirs = ([result.shape for result in each.boundary.results] for each in (model, graph))
    if ours != theirs:
        raise BitdialError(f"the float model returns shapes {theirs}, and the quantized one {ours}")


def _measure(
    model: QuantizedModel,
    bits: Bits,
    samples: Samples,
    measure: Measure,
    settled: Callable[[Agreement], bool],
) -> Agreement:
    """Runs ever more samples, until the figure has plainly collapsed or is `settled`, or none are left."""
    reference, outputs = Reference(model, bits), [port.tensor for port in model.boundary.outputs]
    pieces, start, stop = [], 0, samples.first
    while True:
        codes = reference.run({name: array[start:stop] for name, array in samples.codes.items()}, outputs)
        pieces.append(by_sample(model.boundary, host.decode_outputs(model, codes)))
        found = tuple(map(np.concatenate, zip(*pieces, strict=True)))
        figure = worst_part(tuple(array[:stop] for array in samples.expected), found, measure)
        if stop >= len(samples) or figure.is_clearly_below(COLLAPSED, measure) or settled(figure):
            return Agreement(round(figure.value, 4), figure.samples)
        start, stop = stop, 2 * stop
