"""Imports a user's model as a float graph.

A front end (`pytorch` or `onnx`) rewrites the model in the primitives of `ir`, using the shared operators in
`ops`. `lower` then assigns each primitive to the core or to the host, and merges the core's share into as few
layers as it can.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx as onnx_library
from torch import nn

from bitdial_spec.errors import BitdialError

from ..graph import Graph
from .lower.partition import lower

Source = nn.Module | str | os.PathLike[str]


def import_model(source: Source, example: Sequence[Any] | None = None) -> Graph:
    """Imports a module or an ONNX file. The module is not changed.

    `example` holds a batch for each input. An ONNX file needs it only for sizes that it leaves open,
    and ignores any batches past its last input.
    """
    if isinstance(source, nn.Module):
        from .pytorch.reader import read_module

        return lower(read_module(source, example))
    if isinstance(source, str | os.PathLike | onnx_library.ModelProto):
        from .onnx.reader import read_onnx

        return lower(
            read_onnx(source if isinstance(source, onnx_library.ModelProto) else Path(source), example, ())
        )
    raise BitdialError(
        f"a model is a torch.nn.Module or the path of an ONNX file, not a {type(source).__name__}"
    )
