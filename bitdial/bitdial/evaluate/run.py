"""Runs a data set through a net, a batch at a time."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from bitdial_driver import Device, Net, Stats
from bitdial_driver.progress import progress_bar
from bitdial_spec.host import Results, decode_outputs
from bitdial_spec.host.batches import BatchReader, Inputs, batch_size
from bitdial_spec.host.operations import Array
from bitdial_spec.model import Bits, QuantizedModel
from bitdial_spec.model.classifier import class_count, require_classes

from ..printing import printable
from .bits import describe_bits
from .compare import Difference, compare


class SampleSet(Protocol):
    """A data set whose batches can be read any number of times."""

    @property
    def count(self) -> int: ...

    def __iter__(self) -> Iterator[Inputs]: ...


class LoadedSamples:
    """Reads the user's data into memory once, since a report makes a pass over it for each bit width.

    `labels` holds the samples' classes if the model is a classifier and the data has labels.
    """

    def __init__(self, model: QuantizedModel, data: object, labels: object) -> None:
        boundary = model.boundary
        classes = class_count(boundary) if labels is None else require_classes(boundary)
        size = batch_size(sum(math.prod(port.shape) for port in boundary.arguments))
        batches = list(BatchReader(data, labels).read(boundary.arguments, size, classes))
        self._inputs = [inputs for inputs, _ in batches]
        self.count = sum(len(inputs[0]) for inputs in self._inputs)
        known = [numbers for _, numbers in batches if numbers is not None]
        self.labels = np.concatenate(known) if known else None

    def __iter__(self) -> Iterator[Inputs]:
        return iter(self._inputs)


@dataclass(frozen=True)
class RunResult:
    results: tuple[Array, ...]
    stats: Stats
    difference: Difference | None
    """The first difference from the golden model, if the run was checked and had one."""


def run_batches(
    device: Device, net: Net, samples: SampleSet, bits: Bits, *, check: bool = False
) -> RunResult:
    """Runs every batch, and adds up the counters. With `check`, it also compares them with golden."""
    model, parts, stats, difference = net.model, [], Stats(), None
    with progress_bar(printable(describe_bits(bits)), samples.count) as bar:
        for batch in samples:
            codes = net.encode(batch, bits)
            outputs = net.run_codes(codes, bits)
            if check and not difference and (difference := compare(device, model, codes, bits, outputs)):
                difference = dataclasses.replace(difference, sample=stats.samples + difference.sample)
            parts.append(decode_outputs(model, outputs))
            stats += net.stats
            bar.update(len(batch[0]))
    return RunResult(join(model, parts), stats, difference)


def join(model: QuantizedModel, parts: list[Results]) -> tuple[Array, ...]:
    """Joins the results of several batches into those of one."""
    columns: Any = zip(*(part if isinstance(part, tuple) else (part,) for part in parts), strict=True)
    return tuple(
        np.concatenate(arrays, result.batch_axis)
        for arrays, result in zip(columns, model.boundary.results, strict=True)
    )
