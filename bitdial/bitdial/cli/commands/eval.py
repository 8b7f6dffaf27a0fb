import dataclasses
from pathlib import Path
from typing import Any

import click

from ..options import config_option, device_option, evaluation_options, model_argument, parse_bits_list
from ..output import Report, reports, table


@click.command("eval")
@model_argument
@click.argument("inputs", nargs=-1, required=True)
@click.option("--bits", help="Widths, profiles or cascades.  [default: 8, 6, 4, 2 and the model's own]")
@evaluation_options
@device_option("golden")
@config_option
@reports
def command(
    model_file: Path,
    inputs: tuple[str, ...],
    bits: str | None,
    labels_file: str | None,
    classes_file: Path | None,
    source: Path | None,
    module: str | None,
    weights: Path | None,
    target: str,
    config: str | None,
    limit: int | None,
) -> Report:
    """Show accuracy, agreement and weight bytes for each width."""
    from bitdial import connect, load
    from bitdial.evaluate.bits import check_bits

    from ..inputs import open_float, open_labelled

    model = load(model_file)
    usual = [*sorted({8, 6, 4, 2, *model.prepared}, reverse=True), *model.profiles, *model.cascades]
    widths: list[Any] = parse_bits_list(bits) if bits else usual
    for width in widths:
        check_bits(model, width)
    samples, labels = open_labelled(model, inputs, model.boundary.images, limit, labels_file, classes_file)

    from bitdial.evaluate.accuracy import evaluate

    graph = open_float(model, source, module, weights)
    with connect(target, config) as device:
        result = evaluate(device, model, samples, widths, labels=labels, graph=graph)

    rows: list[tuple[object, ...]] = [
        (
            str(row.bits),
            row.prepared,
            row.accuracy,
            row.agreement,
            row.cycles,
            row.weight_bytes,
            "collapsed" * row.collapsed,
        )
        for row in result.widths
    ]
    if result.float_accuracy is not None:
        rows.insert(0, ("float", None, result.float_accuracy, None, None, None, ""))
    origin = "the cost model's estimates" if result.estimated else "the core's counters"
    lines = [
        *table(["bits", "prepared", "accuracy", "agreement", "cycles", "weight bytes", ""], rows),
        "",
        f"{samples.count:,} samples{', without labels' if labels is None else ''}. "
        f"Agreement ({result.measure}) is with "
        + ("the float model." if graph else "8 bits; --float or --module compares with the float model."),
        f"Cycles and weight bytes are {origin}, for one sample.",
    ]
    return Report(dataclasses.asdict(result), lines)
