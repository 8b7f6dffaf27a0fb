"""Operators that only move elements, written in the primitives of `ir`."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ..ir import Node, Unsupported, along, axis_of, check_size, concat, reshape, take, transpose

Pads = Sequence[tuple[int, int]]


def cut(x: Node, axis: int, start: int | None, stop: int | None, step: int = 1) -> Node:
    """Returns the slice `start:stop:step` along an axis."""
    return take(x, np.arange(x.shape[axis])[start:stop:step], axis)


def split(x: Node, sizes: Sequence[int], axis: int) -> list[Node]:
    ends = np.cumsum(sizes).tolist()
    return [cut(x, axis, end - size, end) for size, end in zip(sizes, ends, strict=True)]


def pad(x: Node, pads: Pads, mode: str = "constant", value: float = 0.0) -> Node:
    """Pads the last axes, each (before, after), in one of NumPy's modes. A negative pad crops."""
    for axis, (before, after) in enumerate(pads, start=x.ndim - len(pads)):
        x = cut(x, axis, max(-before, 0), x.shape[axis] + min(after, 0))
        before, after = max(before, 0), max(after, 0)
        outer, inner = x.shape[:axis], x.shape[axis + 1 :]
        check_size((*outer, before + x.shape[axis] + after, *inner))
        if mode == "constant":
            margins = [np.broadcast_to(np.float32(value), (*outer, n, *inner)) for n in (before, after)]
            x = concat([margins[0], x, margins[1]], axis)
        else:
            x = take(x, np.pad(np.arange(x.shape[axis]), (before, after), mode), axis)  # type: ignore[call-overload]
    return x


def spread(x: Node, indices: Any, axis: int) -> Node:
    """Selects indices along an axis like `take`, except that index -1 selects zero."""
    if (indices < 0).any():
        x = pad(x, [(0, 1), *[(0, 0)] * (x.ndim - axis - 1)])
    return take(x, indices, axis)


def overwrite(x: Any, axis: int, where: Any, source: Any) -> Any:
    """Returns `x` with the indices `where` along an axis replaced by `source`."""
    order = np.arange(x.shape[axis])
    order[where] = len(order) + np.arange(source.shape[axis])
    return take(concat([x, source], axis), order, axis)


def tile(x: Node, repeats: Sequence[int]) -> Node:
    x = reshape(x, (1,) * (len(repeats) - x.ndim) + x.shape)
    for axis, count in enumerate(repeats, start=x.ndim - len(repeats)):
        check_size((x.size, count))
        x = take(x, np.tile(np.arange(x.shape[axis]), count), axis)
    return x


def expand(x: Any, shape: Iterable[int]) -> Node:
    sizes = np.broadcast_shapes(x.shape, tuple(shape))
    own = (1,) * (len(sizes) - x.ndim) + x.shape
    return tile(x, [size // have for size, have in zip(sizes, own, strict=True)])


def moved_alike(x: Any, movement: Node) -> Any:
    """Applies a reshape, a transpose or a take to another value of the same shape as its source."""
    if movement.op == "take":
        return take(x, movement.numbers[1:], movement.numbers[0])
    return (reshape if movement.op == "reshape" else transpose)(x, movement.numbers)


def swap(x: Any, first: int, second: int) -> Any:
    order = list(range(x.ndim))
    order[first], order[second] = order[second], order[first]
    return transpose(x, order)


def unsqueeze(x: Any, axes: Iterable[int]) -> Any:
    return reshape(x, np.expand_dims(np.broadcast_to(False, x.shape), tuple(axes)).shape)


def depth_to_space(x: Node, block: int, channels_first: bool) -> Node:
    """Moves channels into blocks of pixels.

    `channels_first` selects PyTorch's order, in which the channels that form one block are consecutive.
    """
    channels, height, width = x.shape[-3] // block**2, *x.shape[-2:]
    if channels_first:
        y = transpose(reshape(x, (-1, channels, block, block, height, width)), (0, 1, 4, 2, 5, 3))
    else:
        y = transpose(reshape(x, (-1, block, block, channels, height, width)), (0, 3, 4, 1, 5, 2))
    return reshape(y, (*x.shape[:-3], channels, height * block, width * block))


def space_to_depth(x: Node, block: int, channels_first: bool) -> Node:
    height, width = x.shape[-2] // block, x.shape[-1] // block
    y = reshape(x, (-1, x.shape[-3], height, block, width, block))
    y = transpose(y, (0, 1, 3, 5, 2, 4) if channels_first else (0, 3, 5, 1, 2, 4))
    return reshape(y, (*x.shape[:-3], -1, height, width))


def take_along(x: Any, indices: Any, axis: int) -> Node:
    axis = axis_of(x, axis)
    if x.ndim != indices.ndim:
        raise Unsupported("its data and indices differ in rank")
    for other in set(range(x.ndim)) - {axis}:
        x = cut(x, other, 0, indices.shape[other])
    return Node("take_along", (x, indices), indices.shape, (axis,))


def top(x: Node, count: int, axis: int, largest: bool) -> list[Node]:
    """Returns the `count` largest or smallest values along an axis, best first, and their indices."""
    indices = cut(along("argsort", -x if largest else x, [axis]), axis, 0, count)
    return [take_along(x, indices, axis), indices]
