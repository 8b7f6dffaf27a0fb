"""Lists the kinds of float layer."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from msgspec import structs

from .layers import AveragePool, Conv, Gate, Gather, MaxPool
from .movement import Interpolate, Permute, Transpose
from .products import MatMul, Product
from .rows import Divide, Exp, Norm

Layer = (Conv | MaxPool | AveragePool | Gate | Gather | Interpolate) | (
    MatMul | Product | Norm | Exp | Divide | Permute | Transpose
)
"""Every kind of float layer. Each has a `finish`, which does nothing unless it is a `FusingLayer`."""

OPERAND_FIELDS = "source", "other", "gate", "weights"
"""The fields in which the kinds name their operands."""


def sources(layer: Layer) -> list[str]:
    """Returns the names of all the tensors that a layer reads: its operands, and then any residual."""
    return [*layer.operands, layer.finish.residual] if layer.finish.residual else layer.operands


def with_operands(layer: Layer, renamed: Mapping[str, str]) -> Layer:
    """Returns a layer that forms its sum from other tensors, where `renamed` has any. Its residual stays."""
    if isinstance(layer, Gather):
        parts = (structs.replace(part, source=renamed.get(part.source, part.source)) for part in layer.parts)
        return dataclasses.replace(layer, parts=tuple(parts))
    names: dict[str, Any] = {field: getattr(layer, field, None) for field in OPERAND_FIELDS}
    changes: dict[str, Any] = {
        field: renamed.get(name, name) for field, name in names.items() if isinstance(name, str)
    }
    return dataclasses.replace(layer, **changes)
