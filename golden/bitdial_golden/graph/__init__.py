"""The float graph: a network in floating point that is already cut into the layers that the core runs.

`layers`, `products`, `rows` and `movement` define the kinds of layer, `elementwise` what can be fused into
them, and `floating` runs a graph.
The names that most passes need can also be imported from here.
"""

from dataclasses import dataclass, field

import torch

from bitdial_spec.layers import Shape
from bitdial_spec.model.boundary import Boundary

from .elementwise import Finish, Function, QParams, Term
from .kinds import Layer, sources
from .layers import Conv, FusingLayer

__all__ = ["Conv", "Finish", "Function", "FusingLayer", "Graph", "Layer", "QParams", "Term", "sources"]


@dataclass(frozen=True, kw_only=True, eq=False)
class Graph:
    shapes: dict[str, Shape]
    """The shape of every tensor: the inputs, the constants and the layers' targets."""
    layers: tuple[Layer, ...]
    """The layers, in an order that they can run in. Names are unique, and each tensor is written once."""
    boundary: Boundary
    constants: dict[str, torch.Tensor] = field(default_factory=dict)
    """The tensors that are the same for every sample, each as (height, width, channels)."""
    qparams: dict[str, QParams] = field(default_factory=dict)
    """The quantization parameters of those tensors for which the source model fixes them."""
    int16: frozenset[str] = frozenset()
    """The tensors that the quantizer has chosen to hold as int16."""

    @property
    def convs(self) -> list[Conv]:
        return [layer for layer in self.layers if isinstance(layer, Conv)]
