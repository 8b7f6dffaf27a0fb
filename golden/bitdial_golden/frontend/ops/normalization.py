"""The normalizations that take their statistics from each sample, written in the primitives of `ir`."""

from collections.abc import Iterable
from typing import Any

from ..ir import Node, Unsupported, along, reshape
from .activations import apply, per_channel


def variance(x: Node, axes: Iterable[int], correction: float = 0, keep: bool = True) -> Node:
    """Returns the variance over the axes. The divisor is the number of elements less `correction`."""
    axes = tuple(axes)
    centred = x - along("mean", x, axes)
    mean_square = along("mean", centred * centred, axes, keep)
    count = x.size // mean_square.size
    return mean_square * (count / (count - correction)) if correction else mean_square


def rms_norm(x: Node, axes: Iterable[int], epsilon: float, gain: Any = None, offset: Any = None) -> Node:
    y = x / apply("sqrt", along("mean", x * x, axes) + epsilon)
    y = y if gain is None else y * gain
    return y if offset is None else y + offset


def layer_norm(x: Node, axes: Iterable[int], epsilon: float, gain: Any = None, offset: Any = None) -> Node:
    axes = tuple(axes)
    return rms_norm(x - along("mean", x, axes), axes, epsilon, gain, offset)


def group_norm(x: Node, groups: int, epsilon: float, gain: Any = None, offset: Any = None) -> Node:
    """Normalises each group of the channels on axis 1. `gain` and `offset` are by channel."""
    if x.shape[1] % groups:
        raise Unsupported(f"{groups} groups do not divide its {x.shape[1]} channels")
    y = reshape(layer_norm(reshape(x, (x.shape[0], groups, -1)), [2], epsilon), x.shape)
    y = y if gain is None else y * per_channel(x, gain)
    return y if offset is None else y + per_channel(x, offset)
