import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..options import (
    PATH,
    check_output,
    classes_option,
    config_option,
    device_option,
    force_option,
    limit_option,
    model_argument,
    parse_bits,
)
from ..output import Report, reports, table

if TYPE_CHECKING:
    from bitdial_driver import Stats

SHOWN_SAMPLES = 20
TOP_CLASSES = 5


@click.command("run")
@model_argument
@click.argument("inputs", nargs=-1, required=True)
@click.option("--bits", default="8", help="1 to 8, a stored profile or cascade, or LAYER=4,LAYER=2.")
@device_option("sim")
@config_option
@click.option("--check", is_flag=True, help="Compare with golden, and name the first difference.")
@force_option
@click.option("--layers", is_flag=True, help="Show each layer's counters.")
@click.option("-o", "--output", type=PATH, help="Write the results to a .npy or .npz file.")
@classes_option
@limit_option
@reports
def command(
    model_file: Path,
    inputs: tuple[str, ...],
    bits: str,
    target: str,
    config: str | None,
    check: bool,
    force: bool,
    layers: bool,
    output: Path | None,
    classes_file: Path | None,
    limit: int | None,
) -> Report:
    """Run a model on .npy or .npz files, pictures or folders."""
    from bitdial import connect, load
    from bitdial.data.arrays import check_target, write_arrays
    from bitdial.data.labels import read_class_names
    from bitdial.data.samples import Samples
    from bitdial.evaluate.bits import check_bits
    from bitdial.evaluate.run import run_batches
    from bitdial_spec.model.classifier import class_count
    from bitdial_spec.model.collapse import refuse_collapsed

    model = load(model_file)
    width = check_bits(model, parse_bits(bits))
    if not force:
        refuse_collapsed(model, width)  # Opening a device can take minutes.
    if output:
        check_target(output, len(model.boundary.results))
        check_output(output, model_file, *inputs)
    classes = class_count(model.boundary)
    names = read_class_names(classes_file, classes) if classes_file else list(model.boundary.classes)
    samples = Samples(inputs, model.boundary.arguments, model.boundary.images, limit)
    with connect(target, config) as device:
        run = run_batches(device, device.load(model, force=force), samples, width, check=check)
    results = dict(zip((result.name for result in model.boundary.results), run.results, strict=True))
    if output:
        write_arrays(output, results)

    figures: dict[str, Any] = {
        "device": target,
        "bits": width,
        "verdict": model.assess(width).verdict,
        "results": {
            name: {"shape": array.shape, "dtype": array.dtype.name} for name, array in results.items()
        },
        **dataclasses.asdict(run.stats),
    }
    lines = [
        f"{name}: {array.dtype} {array.shape}, from {array.min():g} to {array.max():g}"
        for name, array in results.items()
    ]
    if classes:
        figures["predictions"] = _predictions(run.results[0].reshape(-1, classes), samples.names, names)
        lines = _prediction_lines(figures["predictions"])
    lines += ["", *_counter_lines(run.stats, layers)]
    if check:
        figures["equals_golden"] = not run.difference
        figures["difference"] = dataclasses.asdict(run.difference) if run.difference else None
        lines += [] if run.difference else ["Every output equals golden."]
    if output:
        lines.append(f"Wrote {output}")
    return Report(figures, lines, str(run.difference) if run.difference else None)


def _predictions(scores: Any, samples: list[str], names: list[str]) -> list[dict[str, Any]]:
    ranks = (-scores.astype(float)).argsort(1, kind="stable")[:, :TOP_CLASSES].tolist()
    return [
        {
            "sample": sample,
            "classes": [names[at] for at in top] if names else top,
            "scores": row[top].tolist(),
        }
        for sample, top, row in zip(samples, ranks, scores, strict=True)
    ]


def _prediction_lines(predictions: list[dict[str, Any]]) -> list[str]:
    rows = [
        (row["sample"], ", ".join(map("{} ({:.3g})".format, row["classes"], row["scores"], strict=True)))
        for row in predictions[:SHOWN_SAMPLES]
    ]
    more = len(predictions) - SHOWN_SAMPLES
    lines = table(["sample", "top classes (score)"], rows)
    return [*lines, f"and {more:,} more; see --json or -o"] if more > 0 else lines


def _counter_lines(stats: Stats, layers: bool) -> list[str]:
    rows = [dataclasses.astuple(layer) for layer in stats.layers]
    headings = ["layer", "bits", "cycles", "weight bytes", "weight stalls", "data stalls"]
    each = f" ({stats.cycles // stats.samples:,} a sample)" if stats.samples > 1 else ""
    total = f"{stats.cycles:,} cycles{each}, {stats.weight_bytes:,} weight bytes"
    total += " (estimated: no core ran)" if stats.estimated else f", {stats.stalls:,} cycles stalled"
    return [*table(headings, rows), "", total] if layers else [total]
