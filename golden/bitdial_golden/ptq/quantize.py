"""Post-training quantization: turns a user's model and some typical inputs into a `QuantizedModel`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import msgspec
import torch

from bitdial_spec.errors import BitdialError
from bitdial_spec.host.batches import BatchReader
from bitdial_spec.model import QuantizedModel

from ..data import calibration_batches, import_graph
from ..frontend import Source
from ..graph import Graph
from ..metrics.measuring import with_agreement
from ..metrics.sensitivity import with_sensitivity
from .assembly import assemble
from .calibration import Statistics, calibrate
from .equalization import equalize
from .layerwise import fitted_weights, nearest_weights
from .options import Options
from .precision import with_free_operands
from .qparams import Range, Site, choose_qparams
from .weights import Weights, pinned_layers, shared_layers

SENSITIVITY_SHARE = 4
"""Sensitivity is measured on one in this many of the kept samples, and on at least 8."""


def quantize(source: Source | Graph, calibration: object, **options: Any) -> QuantizedModel:
    """Quantizes a module, an ONNX file or an imported graph. `options` are the fields of `Options`.

    `calibration` holds typical inputs, in any form that `bitdial_spec.host.batches` reads. Labels are
    ignored. It can be None if the source is quantized already.
    """
    known = [field.name for field in dataclasses.fields(Options)]
    if unknown := [name for name in options if name not in known]:
        raise BitdialError(f"there is no option {unknown[0]!r}; the options are {', '.join(known)}")
    chosen = Options(**options)
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        reader = None if calibration is None else BatchReader(calibration, what="calibration data")
        graph = import_graph(source, reader)
        if reader is None:
            graph, _ = with_free_operands(graph)
            return _model(graph, nearest_weights(graph, chosen), {}, chosen)
        batches = calibration_batches(graph, reader)
        statistics = calibrate(graph, batches, histograms=chosen.activation_range == "mse")
        model, scaled, weights = prepare(graph, statistics, chosen)
        few = tuple(x[: max(8, len(x) // SENSITIVITY_SHARE)] for x in statistics.kept)
        return with_sensitivity(with_agreement(model, graph, statistics.kept), scaled, weights, few)


def prepare(
    graph: Graph, statistics: Statistics, options: Options
) -> tuple[QuantizedModel, Graph, dict[str, Weights]]:
    """Returns the model without its measurements, the equalized graph, and the weights by layer name."""
    frozen = [conv for uses in shared_layers(graph) for conv in uses if conv.given or len(uses) > 1]
    graph, ranges, gains, centres = equalize(graph, statistics, options, frozen)
    qparams = choose_qparams(graph, ranges, options.symmetric_activations)
    weights = fitted_weights(graph, qparams, statistics.samples, options)
    model = _model(graph, weights, ranges, options)
    return msgspec.structs.replace(model, gains=gains, centres=centres), graph, weights


def _model(
    graph: Graph, weights: Mapping[str, Weights], ranges: Mapping[Site, Range], options: Options
) -> QuantizedModel:
    """Assembles the model. Only 8 bits counts as prepared unless calibration data chose the codes."""
    pinned = pinned_layers(graph)
    rounded = ranges and not any(conv.given for conv in graph.convs if conv.name not in pinned)
    prepared = options.bits if rounded else (8,)
    return assemble(
        graph, weights, ranges, prepared=prepared, symmetric_activations=options.symmetric_activations
    )
