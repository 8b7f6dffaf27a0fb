"""Gathers everything that a report shows, as plain data. It imports torch only if there are samples."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec import structs

from bitdial_compiler import Image
from bitdial_driver import LayerStats, Stats
from bitdial_spec.config import Config, ConfigSource, resolve_config
from bitdial_spec.errors import BitdialError
from bitdial_spec.host.operations import Array
from bitdial_spec.layers import WIDTHS, Conv, Layer, Shape
from bitdial_spec.model import Bits, QuantizedModel
from bitdial_spec.model.collapse import assess, has_collapsed

from ..devices import connect
from ..energy.costs import Costs, CostsSource, resolve_costs
from ..energy.estimate import Energy, ProgramShare, compile_whole, estimated_cycles, price, run_parts
from ..energy.switching import Strategy, compare_switching, usual_choices
from ..evaluate.bits import check_bits, describe_bits, is_prepared
from ..evaluate.run import SampleSet
from . import counting
from .weights import WeightFigures, describe_weights

if TYPE_CHECKING:
    from bitdial_golden.graph import Graph


@dataclass(frozen=True, kw_only=True)
class LayerFigures:
    name: str
    kind: str
    shape: Shape
    macs: int
    sensitivity: tuple[float, ...] | None


@dataclass(frozen=True, kw_only=True)
class Effort:
    """The cycles and energy that one sample takes, in one layer or in the whole model."""

    cycles: int
    useful_cycles: float
    """The cycles that the multiply-accumulates would take if they filled the array."""
    utilisation: float
    weight_stalls: int | None
    """This and `data_stalls` are None if `cycles` is an estimate."""
    data_stalls: int | None
    estimated_energy: Energy


@dataclass(frozen=True, kw_only=True)
class LayerEffort(Effort):
    bits: int | None
    error: float | None
    """The relative L2 error of the layer's output against the float model's."""


@dataclass(frozen=True, kw_only=True)
class Setting(Effort):
    """The figures for one value of `bits`. A cascade has only means, and no layers or stalls."""

    name: str
    bits: Bits
    prepared: bool
    collapsed: bool
    accuracy: float | None
    agreement: float | None
    cycles_estimated: bool
    counted_external_bytes: int | None
    """The sum of the counters READ_BYTES and WRITE_BYTES, if a core ran."""
    layers: list[LayerEffort]
    checks: list[dict[str, Any]]
    """A cascade's checks, each with the share of this report's samples that it answers."""


@dataclass(frozen=True, kw_only=True)
class Quality:
    """Says where the report's accuracy, agreement and errors come from."""

    samples: int
    recorded: bool
    """True if no samples were given, so that the report shows what the model recorded when it was made."""
    float_accuracy: float | None = None
    agreement_with: str = "float"
    measure: str
    errors_recorded: bool = True


@dataclass(frozen=True, kw_only=True)
class Figures:
    config: Config
    device: str | None
    """The device whose counters were read, or None if all cycles are estimates."""
    upload_bytes: int
    quality: Quality
    layers: list[LayerFigures]
    settings: list[Setting]
    weights: list[WeightFigures]
    switching_between: list[str]
    switching: tuple[Strategy, ...]
    costs: Costs


@dataclass(frozen=True)
class _Scores:
    accuracy: float | None
    agreement: float | None
    errors: Mapping[str, float]
    collapsed: bool
    answered: Sequence[float] = ()


def gather(
    model: QuantizedModel,
    *,
    choices: Sequence[Bits] | None = None,
    samples: SampleSet | None = None,
    labels: Array | None = None,
    graph: Graph | None = None,
    target: str = "auto",
    config: ConfigSource | None = None,
    costs: CostsSource = None,
) -> Figures:
    """Returns the report's figures.

    `target` names the device that counts the cycles. "auto" is the simulator, within `SIMULATION_BUDGET`.
    """
    table = resolve_costs(costs)
    given = None if choices is None else [check_bits(model, choice) for choice in choices]
    if given == []:
        raise BitdialError("bits must name at least one width")
    all_pinned = all(conv.pinned for conv in model.convs)  # Every width then runs as 8 bits do.
    choices = given or [*([8] if all_pinned else reversed(WIDTHS)), *model.profiles, *model.cascades]
    fixed = [choice for choice in choices if not model.cascade(choice)]
    choices = choices if fixed else [8, *choices]  # A cascade has no figures by layer.
    switched = fixed if given and len(fixed) > 1 else usual_choices(model)
    target = str(target).lower() if str(target).lower() in ("auto", "golden", "sim") else target

    with contextlib.ExitStack() as stack:
        device = None if target in ("auto", "golden") else stack.enter_context(connect(target, config))
        resolved = device.config if device else resolve_config("reference" if config is None else config)
        image = compile_whole(model, resolved)
        runs = list(range(len(choices))) if device else []
        if target == "auto" and (runs := counting.within_budget(model, image, choices)):
            target = "sim"
            try:
                device = stack.enter_context(connect(target, resolved))
            except BitdialError as error:
                raise BitdialError(
                    f"{error}\n--device golden reports estimates, with no simulator"
                ) from error
        stats = counting.count(device, model, {at: choices[at] for at in runs}) if device else {}

    quality, scores = _recorded(model, choices)
    if samples:
        quality, scores = _measured(model, choices, samples, labels, graph, resolved, scores)
    return Figures(
        config=resolved,
        device=str(target) if stats else None,
        upload_bytes=len(image.data),
        quality=quality,
        layers=[_layer(model, layer, image) for layer in model.layers],
        settings=[
            _setting(model, choice, image, stats.get(at), scores[at], table)
            for at, choice in enumerate(choices)
        ],
        weights=describe_weights(model),
        switching_between=list(map(describe_bits, switched)),
        switching=compare_switching(model, switched, table),
        costs=table,
    )


def _layer(model: QuantizedModel, layer: Layer, image: Image) -> LayerFigures:
    depthwise = isinstance(layer, Conv) and layer.groups > 1 and layer.weights.shape[3] == 1
    return LayerFigures(
        name=layer.name,
        kind="Depthwise" if depthwise else type(layer).__name__,
        shape=model.tensors[layer.target].shape,
        macs=image.macs[layer.name],
        sensitivity=model.sensitivity.get(layer.name),
    )


def _recorded(model: QuantizedModel, choices: Sequence[Bits]) -> tuple[Quality, list[_Scores]]:
    """Returns what the model recorded. Estimates of agreement are left out."""
    scores = []
    for bits in choices:
        found = assess(model, bits)
        measured = None if found.estimated or model.cascade(bits) else found.agreement
        errors = {name: row[bits - 1] for name, row in model.errors.items()} if isinstance(bits, int) else {}
        scores.append(_Scores(None, measured.value if measured else None, errors, has_collapsed(model, bits)))
    return Quality(samples=model.agreement_samples, recorded=True, measure=model.agreement_measure), scores


def _measured(
    model: QuantizedModel,
    choices: Sequence[Bits],
    samples: SampleSet,
    labels: Array | None,
    graph: Graph | None,
    config: Config,
    recorded: Sequence[_Scores],
) -> tuple[Quality, list[_Scores]]:
    """Returns what the golden model scores on the samples. Layers' errors are measured only given `graph`."""
    from bitdial_golden.metrics.layer_error import layer_errors

    from ..evaluate.accuracy import evaluate

    with connect("golden", config) as device:
        result = evaluate(device, model, samples, choices, labels=labels, graph=graph)
    errors: Sequence[Mapping[str, float]] = [each.errors for each in recorded]
    if graph:
        first = tuple(array.astype(np.float32) for array in next(iter(samples)))
        found = iter(layer_errors(model, graph, first, [bits for bits in choices if not model.cascade(bits)]))
        errors = [{} if model.cascade(bits) else next(found) for bits in choices]
    quality = Quality(
        samples=result.samples,
        recorded=False,
        float_accuracy=result.float_accuracy,
        agreement_with=result.agreement_with,
        measure=result.measure,
        errors_recorded=graph is None,
    )
    pairs = zip(result.widths, errors, strict=True)
    return quality, [
        _Scores(row.accuracy, row.agreement, each, row.collapsed, row.answered) for row, each in pairs
    ]


def _setting(
    model: QuantizedModel,
    bits: Bits,
    image: Image,
    counted: counting.Counted | None,
    scores: _Scores,
    costs: Costs,
) -> Setting:
    parts, cascade = run_parts(model, image, bits, scores.answered), model.cascade(bits)
    stats = counted if isinstance(counted, Stats) else None
    cycles: Mapping[str, float] = (
        {layer.name: layer.cycles for layer in stats.layers} if stats else estimated_cycles(parts)
    )
    total, energy = sum(cycles.values()), price(parts, cycles, costs)
    useful = sum(part.share * _useful(part, name) for part in parts for name in part.image.macs)
    checks = [structs.asdict(check) for check in cascade.checks] if cascade else []
    for check, share in zip(checks, scores.answered, strict=False):
        check["share"] = share
    if isinstance(counted, tuple):
        total = sum(check["share"] * path for check, path in zip(checks, counted, strict=True))

    counters = {layer.name: layer for layer in stats.layers} if stats else {}

    def effort(name: str, spent: Energy) -> LayerEffort:
        own = counters.get(name, LayerStats(name=name, bits=None))
        return LayerEffort(
            bits=parts[0].widths.get(name),
            cycles=round(cycles.get(name, 0)),
            useful_cycles=_useful(parts[0], name),
            utilisation=_useful(parts[0], name) / (cycles.get(name) or 1),
            weight_stalls=own.weight_stalls if stats else None,
            data_stalls=own.data_stalls if stats else None,
            estimated_energy=spent,
            error=scores.errors.get(name),
        )

    return Setting(
        name=describe_bits(bits),
        bits=bits,
        prepared=is_prepared(model, bits),
        collapsed=scores.collapsed,
        accuracy=scores.accuracy,
        agreement=scores.agreement,
        cycles=round(total),
        cycles_estimated=counted is None,
        useful_cycles=useful,
        utilisation=useful / (total or 1),
        weight_stalls=stats.weight_stalls if stats else None,
        data_stalls=stats.data_stalls if stats else None,
        counted_external_bytes=stats.read_bytes + stats.write_bytes if stats else None,
        estimated_energy=dataclasses.replace(energy, layers=()),
        layers=[] if cascade else list(map(effort, image.macs, energy.layers, strict=True)),
        checks=checks,
    )


def _useful(part: ProgramShare, layer: str) -> float:
    """Returns the cycles that a layer's multiply-accumulates would take on a full array."""
    return part.image.macs[layer] * part.widths.get(layer, 8) / 8 / part.image.config.macs
