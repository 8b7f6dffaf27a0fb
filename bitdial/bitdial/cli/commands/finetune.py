import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from bitdial_spec.errors import BitdialError

from ..options import (
    PATH,
    NumberList,
    check_output,
    classes_option,
    given,
    labels_option,
    limit_option,
    model_output_option,
    one_of,
    source_options,
)
from ..output import Report, reports, table
from ..preprocessing import image_options
from ..saving import save

if TYPE_CHECKING:
    from bitdial_golden.training.loop import TrainingResult


@click.command("finetune")
@source_options
@click.option("--data", multiple=True, required=True, metavar="DATA", help="Samples, with or without labels.")
@labels_option
@click.option("--validation", multiple=True, metavar="DATA", help="Labelled samples to judge the result on.")
@classes_option
@limit_option
@model_output_option
@click.option("--checkpoint", type=PATH, help="Save the run's state in this file, and resume from it.")
@image_options
@click.option(
    "--bits", type=NumberList(click.IntRange(1, 8)), help="The widths to train.  [default: 8,4,2,1]"
)
@click.option("--epochs", type=click.IntRange(1), default=1, help="Passes over the data.")
@click.option("--batch", type=click.IntRange(1), default=32, help="Samples in each step, over all processes.")
@click.option("--device", metavar="NAME", help="cpu, cuda or cuda:N.  [default: a GPU if there is one]")
@click.option("--quantizer", type=one_of("floor", "round"), help="TruncQuant, or the ordinary baseline.")
@click.option("--normalization", type=one_of("clip", "tanh"), help="How weights are kept in range.")
@click.option(
    "--scaled-gradient/--plain-gradient",
    default=None,
    help="Scale the gradient at n bits by (2^n - 1) / 2^n.",
)
@click.option("--progressive/--joint", default=None, help="Whether narrower widths join one by one.")
@click.option("--widths-per-step", type=int, help="Widths trained in each step; any more take turns.")
@click.option(
    "--teacher", type=one_of("float", "widest", "none"), help="The network whose outputs training imitates."
)
@click.option("--distillation", type=float, help="The teacher's share of the loss.")
@click.option("--temperature", type=float, help="Softens class scores for distillation.")
@click.option("--hints", type=float, help="How much inner tensors' distance from the teacher's counts.")
@click.option("--refit/--no-refit", default=None, help="Round the lower bits again for the wider widths.")
@click.option("--batch-norm/--no-batch-norm", default=None, help="Normalize with each batch's statistics.")
@click.option(
    "--round-activations/--float-activations", default=None, help="Round activations to int8 during training."
)
@click.option("--range-momentum", type=float, help="Momentum of the weight and activation ranges.")
@click.option("--learning-rate", type=float, help="The peak rate.  [default: from the widths and steps]")
@click.option("--weight-decay", type=float, help="AdamW's weight decay.")
@click.option("--max-gradient-norm", type=float, help="Gradients are clipped to this.")
@click.option("--seed", type=int, help="The seed for shuffling.")
@click.option(
    "--fall-back/--no-fall-back",
    default=None,
    help="Write the post-training model if training does not beat it.",
)
@reports
def command(
    source: Path | None,
    module: str | None,
    weights: Path | None,
    shapes: tuple[tuple[int, ...], ...],
    outputs: tuple[str, ...],
    data: tuple[str, ...],
    labels_file: str | None,
    validation: tuple[str, ...],
    classes_file: Path | None,
    limit: int | None,
    output: Path,
    checkpoint: Path | None,
    pictures: dict[str, Any],
    batch: int,
    **options: Any,
) -> Report:
    """Train a model so that it keeps its accuracy at narrow widths."""
    check_output(output, source, weights, module, labels_file, classes_file, *data, *validation)
    if checkpoint and checkpoint.resolve() == output.resolve():
        raise BitdialError("the checkpoint and the output must be different files")

    from bitdial.model import Model, warn_of_agreement
    from bitdial_golden.training.loop import finetune
    from bitdial_spec.model.classifier import require_classes

    from ..inputs import open_graph, open_labelled
    from ..loader import FileLoader

    graph, chosen = open_graph(source, module, weights, shapes, data, pictures, outputs), given(options)
    images = graph.boundary.images
    samples, labels = open_labelled(graph, data, images, limit, labels_file, classes_file)
    if validation:
        require_classes(graph.boundary)
        others = open_labelled(graph, validation, images, None, None, classes_file)
        chosen["validation"] = FileLoader(*others, batch, shuffle=False)
    result = finetune(
        graph, FileLoader(samples, labels, batch, shuffle=True), checkpoint=checkpoint, **chosen
    )
    if result.rank:  # Under torchrun, the first process writes and reports.
        raise click.exceptions.Exit
    saved = save(Model.of(result.model), output)
    if not saved.failure:
        warn_of_agreement(result.model)
    return _report(result, saved, samples.count, labels is not None)


def _report(result: TrainingResult, saved: Report, samples: int, labelled: bool) -> Report:
    model, comparison = result.model, result.comparison
    figures = {
        **saved.figures,
        "samples": samples,
        "labelled": labelled,
        "steps": result.steps,
        "device": result.device,
        "trained": result.trained,
        "comparison": dataclasses.asdict(comparison),
        "losses": result.losses,
        "accuracy": result.accuracy,
        "qt_errors": result.qt_errors,
    }
    rows = [
        (
            bits,
            bits in model.prepared,
            comparison.start.get(bits),
            comparison.trained.get(bits),
            model.agreement[bits],
            saved.figures["verdicts"][bits],
            sum(errors[bits] for errors in result.qt_errors.values()),
        )
        for bits in sorted(model.agreement, reverse=True)
    ]
    lines = [
        *saved.lines,
        f"{result.steps:,} steps on {result.device}, from {samples:,} samples "
        f"{'with' if labelled else 'without'} labels",
        "",
        *table(["bits", "prepared", "before", "after", "agreement", "verdict", "QT error"], rows),
        "",
        f"Before and after training: {comparison.measure} on {comparison.samples:,} samples. "
        f"The file holds the {'trained' if result.trained else 'post-training'} model.",
        f"Its agreement with float ({model.agreement_measure}) is on "
        f"{model.agreement_samples} of the training samples.",
    ]
    return Report(figures, lines, saved.failure)
