"""Embedding lookups, and selections that index several axes at once, written in the primitives of `ir`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from bitdial_spec.host.operations import Array

from ..ir import Node, axis_of, check_size, constant, elementwise, reshape, take, transpose
from . import movement


def gather(x: Any, indices: Any, axis: int) -> Any:
    """Selects indices along an axis, like `numpy.take`. Those into a constant may depend on the input."""
    if isinstance(x, Node) or not isinstance(indices, Node):
        return take(x, indices, axis)
    axis = axis_of(x, axis)
    table = np.moveaxis(constant(x, "table"), axis, 0)
    rows = Node("lookup", (table, indices), (*indices.shape, *table.shape[1:]))
    count = indices.ndim
    return transpose(rows, (*range(count, count + axis), *range(count), *range(count + axis, rows.ndim)))


def select(x: Node, selection: Callable[[Array], Array]) -> Node:
    """Returns the elements that a function of NumPy's would select from an array of the shape of `x`."""
    places = np.asarray(selection(np.arange(x.size).reshape(x.shape)))
    check_size(places.shape)
    # Axes along which the same elements are only repeated stay apart, so that a mask can stay small.
    small = places[
        tuple(slice(None if np.diff(places, axis=each).any() else 1) for each in range(places.ndim))
    ]
    return movement.expand(take(reshape(x, [-1]), small, 0), places.shape)


def gather_elements(x: Any, indices: Any, axis: int) -> Node:
    """Selects an index along the axis for each position, like `torch.gather`."""
    if isinstance(indices, Node):
        return movement.take_along(x, indices, axis)
    grid: list[Any] = list(np.indices(indices.shape, sparse=True))
    grid[axis] = indices
    return select(x, lambda places: places[tuple(grid)])


def triangle(x: Node, diagonal: int, upper: bool) -> Node:
    """Returns `x` with zeros below or above a diagonal of its last two axes."""
    kept = (np.triu if upper else np.tril)(np.ones(x.shape[-2:]), diagonal)
    node: Node = elementwise("where", kept, x, 0.0)
    return node
