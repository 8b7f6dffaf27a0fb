"""Imports a user's model as a float graph.

A front end (`pytorch`, `onnx` or `tflite`) rewrites the model in the primitives of `ir`, using the shared
operators in `ops`. `lower` then assigns each primitive to the core or to the host, and merges the core's
share into as few layers as it can. A front end is slow to import, so that waits until it is needed.
"""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import structs
from onnx import ModelProto
from torch import nn
from torch.export import ExportedProgram

from bitdial_spec import formats
from bitdial_spec.errors import BitdialError
from bitdial_spec.model.classifier import class_count

from ..graph import Graph
from .cutting import output_names
from .ir import Network
from .lower.partition import lower

HUB_PREFIX = "timm:"


@dataclasses.dataclass(frozen=True)
class Cut:
    """The part of a model that computes the tensors named in `outputs`. With None, it is the whole model."""

    source: Any
    outputs: object


type Source = nn.Module | ExportedProgram | ModelProto | str | os.PathLike[str] | Cut


def cut(source: Any, outputs: object) -> Any:
    """Returns the source as a `Cut`, unless `outputs` is None."""
    return source if outputs is None else Cut(source, outputs)


def import_model(source: Source, example: Sequence[Any] | None = None) -> Graph:
    """Imports a model, which is not changed.

    `example` holds a batch for each input. Any source but a module needs it only for sizes that it leaves
    open, and ignores any batches past its last input.
    """
    source, outputs = (
        (source.source, output_names(source.outputs)) if isinstance(source, Cut) else (source, ())
    )
    if isinstance(source, str | os.PathLike) and str(source).startswith(HUB_PREFIX):
        graph = _import_from_hub(str(source).removeprefix(HUB_PREFIX), example, outputs)
    else:
        graph = lower(_read(source, example, outputs))
    return with_boundary(graph, cut=outputs)


def with_boundary(graph: Graph, **fields: Any) -> Graph:
    """Returns the graph with these fields of its boundary replaced."""
    return dataclasses.replace(graph, boundary=structs.replace(graph.boundary, **fields))


def _read(source: Any, example: Sequence[Any] | None, outputs: Sequence[str]) -> Network:
    if isinstance(source, nn.Module | ExportedProgram):
        from .pytorch.reader import read_pytorch

        return read_pytorch(source, example, outputs)
    if isinstance(source, ModelProto):
        from .onnx.reader import read_onnx

        return read_onnx(source, example, outputs)
    if not isinstance(source, str | os.PathLike):
        raise BitdialError(
            "a model is a torch.nn.Module, an ExportedProgram, an onnx.ModelProto, timm:NAME, or the path "
            f"of an ONNX, TFLite or .pt2 file, not a {type(source).__name__}"
        )
    try:
        return _read_file(Path(source), example, outputs)
    except OSError as error:
        raise BitdialError(f"cannot read {source}: {error.strerror or error}") from error


def _read_file(path: Path, example: Sequence[Any] | None, outputs: Sequence[str]) -> Network:
    """Reads a file by what it holds, or failing that by its suffix. ONNX has no mark, and is the default."""
    found, named = formats.by_contents(path), formats.by_suffix(path)
    if not found and not path.is_file():
        if not path.exists():
            raise BitdialError(f"there is no file {path}")
        if not (found := named) or not named.remedy:
            raise BitdialError(
                f"{path} is {'a folder' if path.is_dir() else 'a device or a pipe'}, not a model's file"
            )
    match found or named:
        case formats.TFLITE:
            from .tflite.reader import read_tflite

            return read_tflite(path, example, outputs)
        case formats.PT2:
            from .pytorch.pt2 import read_pt2
            from .pytorch.reader import read_program

            return read_program(read_pt2(path), example, outputs)
    if found:
        raise BitdialError(f"{path} is {found.name}; {found.remedy}")
    from .onnx.reader import read_onnx

    return read_onnx(path, example, outputs)


def _import_from_hub(name: str, example: Sequence[Any] | None, outputs: Sequence[str]) -> Graph:
    from .pytorch.hub import load_timm

    model = load_timm(name)
    graph = lower(
        _read(model.module, example[:1] if example else [np.zeros((1, *model.shape), np.float32)], outputs)
    )
    classes = model.classes if not outputs and len(model.classes) == class_count(graph.boundary) else ()
    return with_boundary(
        graph, images=model.image_options(graph.boundary.arguments[0].shape), classes=classes
    )
