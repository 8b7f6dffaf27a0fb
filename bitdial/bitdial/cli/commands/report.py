import dataclasses
from pathlib import Path

import click

from bitdial_spec.errors import BitdialError

from ..options import PATH, check_output, config_option, evaluation_options, model_argument, parse_bits_list
from ..output import Report, reports, table


@click.command("report")
@model_argument
@click.argument("inputs", nargs=-1)
@click.option("-o", "--output", type=PATH, required=True, help="The HTML file to write.")
@click.option("--bits", help="Widths, profiles or cascades.  [default: all]")
@evaluation_options
@click.option(
    "--device",
    "target",
    metavar="NAME",
    default="auto",
    help="What counts the cycles: sim, a board, golden (estimates), or auto (sim, within a budget).",
)
@config_option
@click.option("--costs", type=PATH, metavar="FILE", help="Your own picojoules for each event, in TOML.")
@reports
def command(
    model_file: Path,
    inputs: tuple[str, ...],
    output: Path,
    bits: str | None,
    labels_file: str | None,
    classes_file: Path | None,
    source: Path | None,
    module: str | None,
    weights: Path | None,
    limit: int | None,
    target: str,
    config: str | None,
    costs: Path | None,
) -> Report:
    """Write a page of charts: accuracy, cycles, estimated energy and weights."""
    check_output(
        output, model_file, labels_file, classes_file, source, module, weights, config, costs, *inputs
    )
    if not inputs and (labels_file or classes_file or source or module or weights or limit):
        raise BitdialError("labels, a float model and --limit need samples; name them after the model")

    from bitdial import load
    from bitdial.energy.costs import resolve_costs
    from bitdial.report.figures import gather
    from bitdial.report.page import render
    from bitdial.report.text import metric
    from bitdial_spec.folders import write_atomically

    from ..inputs import open_float, open_labelled

    model, prices = load(model_file), resolve_costs(costs)
    samples = labels = None
    if inputs:
        samples, labels = open_labelled(
            model, inputs, model.boundary.images, limit, labels_file, classes_file
        )
    figures = gather(
        model,
        choices=parse_bits_list(bits) if bits else None,
        samples=samples,
        labels=labels,
        graph=open_float(model, source, module, weights),
        target=target,
        config=config,
        costs=prices,
    )
    write_atomically(output, render(figures, model_file.name).encode())

    rows = [
        (
            each.name,
            each.accuracy,
            each.agreement,
            "collapsed" * each.collapsed,
            each.cycles,
            "estimated" if each.cycles_estimated else "counted",
            metric(each.estimated_energy.joules, "J").replace("\N{NO-BREAK SPACE}", " "),
        )
        for each in figures.settings
    ]
    lines = [*table(["width", "accuracy", "agreement", "", "cycles", "", "estimated energy"], rows), ""]
    if crowded := sum(layer.crowded for layer in figures.weights):
        lines.append(f"Weights crowd into few levels in {crowded} of {len(figures.weights)} layers.")
    return Report({"output": str(output), **dataclasses.asdict(figures)}, [*lines, f"Wrote {output}"])
