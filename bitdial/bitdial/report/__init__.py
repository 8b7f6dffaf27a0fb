"""Writes one HTML page about a model. `figures` gathers the numbers, and `page` lays them out."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from bitdial_spec.config import ConfigSource
from bitdial_spec.errors import BitdialError
from bitdial_spec.folders import write_atomically
from bitdial_spec.model import Bits, QuantizedModel

from ..energy.costs import CostsSource
from ..evaluate.bits import check_model
from ..evaluate.run import LoadedSamples
from ..model import FilePath
from .figures import Figures, gather
from .page import render


def write_report(
    model: QuantizedModel,
    path: FilePath,
    x: object = None,
    labels: object = None,
    *,
    source: Any = None,
    bits: Iterable[Bits] | None = None,
    config: ConfigSource | None = None,
    costs: CostsSource = None,
    device: str = "auto",
    title: str = "Model",
) -> Figures:
    """Writes one self-contained page, whole or not at all, and returns the figures on it.

    `x` is data in any form that `run` takes. Its labels, or else `labels`, are the samples' class numbers.
    `source` is the float model.
    """
    check_model(model)
    if not isinstance(path, str | os.PathLike) or not os.path.isdir(os.path.dirname(os.path.abspath(path))):
        raise BitdialError(f"cannot write {path!s:.200}: it is not a file in an existing folder")
    if x is None and (labels is not None or source is not None):
        raise BitdialError("labels and the float model need samples, as x")
    samples = None if x is None else LoadedSamples(model, x, labels)
    graph = None
    if source is not None:
        from ..cli.model_source import import_source

        graph = import_source(source, [port.shape for port in model.boundary.arguments], model.boundary.cut)
    if isinstance(bits, str | Mapping) or not isinstance(bits, Iterable | None):
        bits = [bits]
    figures = gather(
        model,
        choices=None if bits is None else list(bits),
        samples=samples,
        labels=samples.labels if samples else None,
        graph=graph,
        target=device,
        config=config,
        costs=costs,
    )
    write_atomically(path, render(figures, str(title)).encode())
    return figures
