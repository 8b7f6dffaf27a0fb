"""Opens the float model and the data that a command names. Commands import this late, to start quickly."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import structs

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
    source: Path | None,
    module: str | None,
    weights: Path | None,
    shapes: Sequence[tuple[int, ...]],
    data: Sequence[str] = (),
    pictures: Mapping[str, Any] | None = None,
    outputs: Sequence[str] = (),
) -> Graph:
    """Returns the float graph, with its preprocessing in its boundary.

    `pictures` holds the fields of `ImageOptions` that the user gave. They replace a hub model's own.
    If a module is given without `shapes`, they are taken from the first file of `data`.
    """
    from bitdial_golden.frontend import with_boundary

    from .model_source import import_source, read_source

    if module and data and not shapes:
        shapes = sample_shapes(data[0], pictures=bool(pictures))
    graph = import_source(read_source(source, module, weights), shapes, outputs)
    if not pictures:
        return graph
    images = structs.replace(graph.boundary.images or ImageOptions(), **pictures)
    Preprocessor.of(graph.boundary.arguments, images)
    return with_boundary(graph, images=images)


def open_float(
    model: QuantizedModel, source: Path | None, module: str | None, weights: Path | None
) -> Graph | None:
    """Returns the float model to compare a quantized one with, or None if none is named."""
    shapes = [port.shape for port in model.boundary.arguments]
    named = source or module or weights
    return open_graph(source, module, weights, shapes, outputs=model.boundary.cut) if named else None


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
