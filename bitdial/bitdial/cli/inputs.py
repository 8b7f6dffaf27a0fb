"""Opens the float model and the data that a command names. Commands import this late, to start quickly."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from bitdial_spec.host.operations import Array
from bitdial_spec.model import QuantizedModel
from bitdial_spec.model.boundary import ImageOptions
from bitdial_spec.model.classifier import class_count, require_classes

from ..data.labels import read_class_names, read_labels
from ..data.pictures import Preprocessor
from ..data.samples import Samples, sample_shapes

if TYPE_CHECKING:
    from bitdial_golden.graph import Graph


def open_graph(
    onnx: Path | None,
    module: str | None,
    weights: Path | None,
    shapes: Sequence[tuple[int, ...]],
    data: Sequence[str] = (),
    images: ImageOptions | None = None,
) -> Graph:
    """Returns the float graph, after checking that `images` suits it.

    If a module is given without `shapes`, they are taken from the first file of `data`.
    """
    from .model_source import import_source, read_source

    if module and data and not shapes:
        shapes = sample_shapes(data[0], pictures=images is not None)
    graph = import_source(read_source(onnx, module, weights), shapes)
    if images:
        Preprocessor.of(graph.boundary.arguments, images)
    return graph


def open_float(
    model: QuantizedModel, onnx: Path | None, module: str | None, weights: Path | None
) -> Graph | None:
    """Returns the float model to compare a quantized one with, or None if none is named."""
    shapes = [port.shape for port in model.boundary.arguments]
    return open_graph(onnx, module, weights, shapes) if onnx or module or weights else None


def open_labelled(
    model: QuantizedModel | Graph,
    data: Sequence[str],
    images: ImageOptions | None,
    limit: int | None,
    labels_file: str | None,
    classes_file: Path | None,
) -> tuple[Samples, Array | None]:
    """Returns the samples, and their classes if the model is a classifier and they have labels."""
    samples = Samples(data, model.boundary.arguments, images, limit)
    classes = (require_classes if labels_file or classes_file else class_count)(model.boundary)
    names = read_class_names(classes_file, classes) if classes_file else []
    return samples, read_labels(samples, classes, labels_file, names) if classes else None
