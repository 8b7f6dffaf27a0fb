"""Lists the kinds of float layer."""

from .layers import AveragePool, Conv, Gate, Gather, MaxPool
from .movement import Interpolate, Permute, Transpose
from .products import MatMul, Product
from .rows import Divide, Exp, Norm

Layer = (Conv | MaxPool | AveragePool | Gate | Gather | Interpolate) | (
    MatMul | Product | Norm | Exp | Divide | Permute | Transpose
)
"""Every kind of float layer. Each has a `finish`, which does nothing unless it is a `FusingLayer`."""


def sources(layer: Layer) -> list[str]:
    """Returns the names of all the tensors that a layer reads: its operands, and then any residual."""
    return [*layer.operands, layer.finish.residual] if layer.finish.residual else layer.operands
