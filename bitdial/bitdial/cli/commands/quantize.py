from pathlib import Path
from typing import Any

import click

from bitdial_spec.errors import BitdialError

from ..options import (
    NumberList,
    check_output,
    config_option,
    given,
    limit_option,
    model_output_option,
    one_of,
    source_options,
)
from ..output import Report, reports, table
from ..preprocessing import image_options
from ..saving import save

RANGE_METHOD = one_of("minmax", "mse")


@click.command("quantize")
@source_options
@click.option(
    "--calibration", multiple=True, metavar="DATA", help="Typical inputs; a few hundred are enough."
)
@limit_option
@model_output_option
@image_options
@click.option(
    "--bits", type=NumberList(click.IntRange(1, 8)), help="The widths to prepare for.  [default: 8,4]"
)
@click.option(
    "--per-channel/--per-tensor", default=None, help="A weight scale for each channel, or for each layer."
)
@click.option("--symmetric/--asymmetric", default=None, help="Symmetric weights have no zero point.")
@click.option(
    "--symmetric-activations/--asymmetric-activations", default=None, help="The same for activations."
)
@click.option(
    "--weight-range", type=RANGE_METHOD, help="minmax clips no weight; mse clips for the least squared error."
)
@click.option("--activation-range", type=RANGE_METHOD, help="The same for activations.")
@click.option("--equalize/--no-equalize", default=None, help="Scale up an activation's small channels.")
@click.option("--pin-ends/--no-pin-ends", default=None, help="Keep the first and last layers at 8 bits.")
@click.option(
    "--profile",
    "profiles",
    multiple=True,
    metavar="NAME=CYCLES",
    help="Store the best widths by layer for a budget on --config, such as fast=60% or fast=5000000.",
)
@config_option
@reports
def command(
    source: Path | None,
    module: str | None,
    weights: Path | None,
    shapes: tuple[tuple[int, ...], ...],
    outputs: tuple[str, ...],
    calibration: tuple[str, ...],
    limit: int | None,
    output: Path,
    pictures: dict[str, Any],
    profiles: tuple[str, ...],
    config: str | None,
    **options: Any,
) -> Report:
    """Quantize an ONNX, TFLite or .pt2 file, timm:NAME, or a PyTorch module."""
    from bitdial_spec.config import resolve_config

    check_output(output, source, weights, module, *calibration)
    budgets, resolved = dict(map(_budget, profiles)), resolve_config(config or "reference")

    from bitdial import quantize
    from bitdial.data.samples import Samples
    from bitdial.evaluate.bits import ignoring_agreement, is_prepared
    from bitdial.model import warn_of_agreement

    from ..inputs import open_graph

    graph = open_graph(source, module, weights, shapes, calibration, pictures, outputs)
    images = graph.boundary.images
    samples = Samples(calibration, graph.boundary.arguments, images, limit) if calibration else None
    with ignoring_agreement():
        model = quantize(graph, samples, **given(options))
        for name, (amount, relative) in budgets.items():
            cycles = amount * model.estimate_cycles(8, resolved) if relative else amount
            model = model.with_profile(name, cycles, resolved)
    saved = save(model, output)
    if not saved.failure:
        warn_of_agreement(model)

    figures = {
        "calibration_samples": samples.count if samples else 0,
        "profiles": model.profiles,
        "profile_agreement": {name: each.value for name, each in model.profile_agreement.items()},
    }
    lines = [f"Profile {name}: {' '.join(map(str, model.widths(name).values()))}" for name in model.profiles]
    if model.agreement:
        choices: list[int | str] = [*sorted(model.agreement, reverse=True), *model.profile_agreement]
        rows = [
            (str(bits), is_prepared(model, bits), figure.value, figure.samples, found.verdict)
            for bits in choices
            if (figure := (found := model.assess(bits)).agreement)
        ]
        lines += ["", *table(["bits", "prepared", "agreement", "samples", "verdict"], rows), ""]
        lines.append(
            f"Agreement with float ({model.agreement_measure}) is on calibration samples; "
            "`bitdial eval` measures it on others."
        )
    return Report(saved.figures | figures, [*saved.lines, *lines], saved.failure)


def _budget(text: str) -> tuple[str, tuple[float, bool]]:
    """Parses NAME=CYCLES. Returns the name, the amount, and whether that is a share of the 8-bit cycles."""
    name, _, amount = text.rpartition("=")
    relative = amount.endswith("%")
    try:
        if name:
            return name, (float(amount.removesuffix("%")) / (100 if relative else 1), relative)
    except ValueError:
        pass
    raise BitdialError(f"a profile is written as in fast=60% or fast=5000000, not {text!r}")
