"""A layer's weight codes and the real weights that they stand for at each bit width."""

import hashlib
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bitdial_spec.layers import WIDTHS

from ..graph import Conv, Graph, sources


def levels(codes: NDArray[np.int8], width: int) -> NDArray[np.int16]:
    """Returns the level that each code stands for when only its top `width` bits are read.

    The level is the midpoint of all the codes that share those bits, counted in half steps.
    """
    dropped = 8 - width
    return (2 * (codes >> dropped).astype(np.int16) + 1) << dropped


LEVELS = np.array([levels(np.arange(-128, 128, dtype=np.int8), width) for width in WIDTHS], np.int64)
"""`LEVELS[n - 1, code + 128]` is the level of a code at n bits."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Weights:
    """A layer's quantized weights, which do not yet depend on any activation's scale.

    At n bits, a weight is `scale[n - 1] * (level - zero[n - 1])` and the bias is `bias[n - 1]`. These three
    tables are (8, channels), or broadcast to that.
    """

    codes: NDArray[np.int8]
    """The codes, in the shape of the layer's weights."""
    scale: ArrayLike
    """Must not be negative. To negate a channel, invert the bits of its codes and negate its `zero`."""
    zero: ArrayLike = 0
    bias: ArrayLike = 0
    mean_sum: ArrayLike = 0
    """The mean sum of each channel's inputs. It lets the bias make up for rounding `zero` to an integer."""
    allowed: tuple[int, ...] = (8,)
    """For one of `pinned_layers`, the widths that it may take after all. Other layers ignore this."""

    def tables(self) -> list[NDArray[np.float64]]:
        """Returns new (8, channels) copies of `scale`, `zero` and `bias`."""
        shape = len(WIDTHS), len(self.codes)
        return [
            np.broadcast_to(table, shape).astype(np.float64) for table in (self.scale, self.zero, self.bias)
        ]

    def without(self, channels: NDArray[np.bool_], bias: ArrayLike) -> Weights:
        """Returns a copy in which the marked channels output only `bias`, at every bit width."""
        return replace(
            self, scale=np.where(channels, 0, self.scale), bias=np.where(channels, bias, self.bias)
        )

    def real(self, width: int) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Returns the real weights and bias that the layer computes with at a bit width."""
        scale, zero, bias = (table[width - 1].astype(np.float32) for table in self.tables())
        return (levels(self.codes, width) - zero[:, None, None, None]) * scale[:, None, None, None], bias


def midpoint_weights(codes: NDArray[np.int8], scale: ArrayLike, zero: ArrayLike, bias: ArrayLike) -> Weights:
    """Returns weights that use the 8-bit scale, zero and bias at every bit width, with no correction.

    In a channel whose codes are all equal, the zero moves with the level, so that truncation changes nothing.
    """
    rows = codes.reshape(len(codes), -1)
    first = LEVELS[:, rows[:, 0].astype(int) + 128]
    moved = np.where(rows.min(1) == rows.max(1), first - first[-1], 0)
    return Weights(codes=codes, scale=scale, zero=zero + moved, bias=bias)


def pinned_layers(graph: Graph) -> set[str]:
    """Returns the names of the layers that start at 8 bits: first, last, depthwise and delicate ones."""
    fragile = {conv.name for conv in graph.convs if conv.depthwise or conv.delicate}
    return fragile.union(*first_and_last_layers(graph))


def first_and_last_layers(graph: Graph) -> tuple[set[str], set[str]]:
    """Returns the names of the Convs that no Conv leads to, and of those that lead to no Conv."""
    after_weights: set[str] = set()
    for layer in graph.layers:
        if isinstance(layer, Conv) or after_weights.intersection(sources(layer)):
            after_weights.add(layer.target)
    before_weights: set[str] = set()
    for layer in reversed(graph.layers):
        if isinstance(layer, Conv):
            before_weights.add(layer.source)
        if layer.target in before_weights:
            before_weights.update(sources(layer))
    return (
        {conv.name for conv in graph.convs if conv.source not in after_weights},
        {conv.name for conv in graph.convs if conv.target not in before_weights},
    )


def shared_layers(graph: Graph) -> list[list[Conv]]:
    """Groups the layers that have the same weights, so that those are rounded and stored once."""
    uses: dict[object, list[Conv]] = {}
    for conv in graph.convs:
        digest = hashlib.sha256(conv.weights.contiguous().numpy().data).digest()
        key = conv.name if conv.given else (digest, conv.weights.shape, conv.groups)
        uses.setdefault(key, []).append(conv)
    return list(uses.values())
