"""Imports a model with the help of its calibration data, and reads that data in batches of one size."""

from collections.abc import Iterator
from dataclasses import replace

from torch import nn
from tqdm import tqdm

from bitdial_spec.host.batches import BatchReader, Inputs

from .frontend import Cut, Source, import_model
from .frontend.pytorch.arguments import argument_names, taking_only
from .graph import Graph
from .ptq.calibration import graph_batch_size


def import_graph(source: Source | Graph, reader: BatchReader | None) -> Graph:
    """Returns the source's float graph. The reader's first batch supplies the shapes of the inputs."""
    if isinstance(source, Graph):
        return source
    if reader is None:
        return import_model(source)
    module = source.source if isinstance(source, Cut) else source
    if not isinstance(module, nn.Module):
        return import_model(source, reader.example(None))
    if names := argument_names(module, reader.input_keys()):
        module = taking_only(module, names)
        source = replace(source, source=module) if isinstance(source, Cut) else module
        return import_model(source, reader.example(names))
    # `forward(*inputs)` does not say how many inputs it takes. Arrays with only a batch axis are labels.
    arrays = reader.example(None, any_count=True)
    return import_model(source, [array for array in arrays if array.ndim > 1])


def calibration_batches(graph: Graph, reader: BatchReader) -> Iterator[Inputs]:
    """Yields checked batches of one size, so that the way the user cut the data changes no result."""
    ports = graph.boundary.arguments
    total = reader.sample_count(ports)
    with tqdm(desc="calibrating", total=total, unit="sample", disable=None, delay=1, leave=False) as progress:
        for inputs, _ in reader.read(ports, graph_batch_size(graph)):
            yield inputs
            progress.update(len(inputs[0]))
