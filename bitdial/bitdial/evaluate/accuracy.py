"""Measures a model's accuracy, agreement and cycles on a data set, at several bit widths."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bitdial_driver import Device
from bitdial_driver.progress import progress_bar
from bitdial_golden.graph import Graph, floating
from bitdial_golden.metrics.agreement import by_sample, choose_measure, ends_with_norm, worst_part
from bitdial_golden.metrics.measuring import check_results
from bitdial_spec.host.operations import Array
from bitdial_spec.model import Bits, QuantizedModel
from bitdial_spec.model.agreement import Verdict
from bitdial_spec.model.collapse import has_collapsed

from .bits import ignoring_agreement, is_prepared
from .run import SampleSet, join, run_batches


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """The results at one choice of bit widths."""

    bits: Bits
    prepared: bool
    collapsed: bool
    """Whether devices refuse these widths, or they have collapsed on these samples."""
    accuracy: float | None
    agreement: float
    cycles: int
    """The mean for one sample, as `weight_bytes` is."""
    weight_bytes: int
    answered: tuple[float, ...]
    """For a cascade, the share of the samples that each of its checks answered."""


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    samples: int
    float_accuracy: float | None
    agreement_with: str
    measure: str
    estimated: bool
    """Whether cycles and weight bytes come from the cost model, and not from the core's counters."""
    widths: tuple[Measurement, ...]


def evaluate(
    device: Device,
    model: QuantizedModel,
    samples: SampleSet,
    widths: Sequence[Bits],
    *,
    labels: Array | None = None,
    graph: Graph | None = None,
) -> Evaluation:
    """Runs the samples at each of `widths`. Agreement is with `graph`, or else with the 8-bit run."""

    def accuracy(results: tuple[Array, ...]) -> float | None:
        return (
            None
            if labels is None
            else float(np.mean(results[0].reshape(len(labels), -1).argmax(1) == labels))
        )

    net = device.load(model, batch=1, force=True)
    with ignoring_agreement():
        full = run_batches(device, net, samples, 8) if graph is None or 8 in widths else None
        expected = _float_results(graph, model, samples) if graph else full.results if full else ()
        measure = model.agreement_measure
        if not model.agreement:
            measure = choose_measure(model.boundary, expected, ends_with_norm(model))
        measurements = []
        for bits in widths:
            run = full if full and bits == 8 else run_batches(device, net, samples, bits)
            cascade = model.cascade(bits)
            figure = worst_part(
                by_sample(model.boundary, expected), by_sample(model.boundary, run.results), measure
            )
            answers = Counter(run.stats.answered)
            measurements.append(
                Measurement(
                    bits=bits,
                    prepared=is_prepared(model, bits),
                    collapsed=has_collapsed(model, bits) or figure.verdict(measure) == Verdict.COLLAPSED,
                    accuracy=accuracy(run.results),
                    agreement=figure.value,
                    cycles=run.stats.cycles // samples.count,
                    weight_bytes=run.stats.weight_bytes // samples.count,
                    answered=tuple(
                        answers[at] / samples.count for at in range(len(cascade.checks) if cascade else 0)
                    ),
                )
            )
    return Evaluation(
        samples=samples.count,
        float_accuracy=accuracy(expected) if graph else None,
        agreement_with="float" if graph else "8 bits",
        measure=measure,
        estimated=run.stats.estimated,
        widths=tuple(measurements),
    )


def _float_results(graph: Graph, model: QuantizedModel, samples: SampleSet) -> tuple[Array, ...]:
    check_results(model, graph)
    parts = []
    with progress_bar("Float model", samples.count) as bar:
        for batch in samples:
            parts.append(floating.predict(graph, batch))
            bar.update(len(batch[0]))
    return join(model, parts)
