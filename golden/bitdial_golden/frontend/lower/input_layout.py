"""Chooses the layout of each input on the core, to suit the first layer that reads it."""

from collections.abc import Mapping

import numpy as np

from bitdial_spec.host.operations import ELEMENTWISE, Array
from bitdial_spec.model.boundary import Input

from ..ir import ROW_WISE, WINDOWED, Node, Primitive, Terminal
from .views import View, as_transposition, extents, ramp


def place_input(terminal: Terminal, tensor: str, readers: Mapping[Node, list[Node]]) -> tuple[Input, View]:
    """Returns how the host lays out an input as `tensor`, and the view of the input in that tensor."""
    assert isinstance(terminal.value, Node)
    elements = _wanted_layout(terminal.value, readers)
    if elements is None or (transposition := as_transposition(elements)) is None:
        elements = _channels_first(ramp(terminal.value.shape))
        transposition = as_transposition(elements)
    assert transposition is not None
    split, order = transposition if len(transposition[0]) > 1 else ((), ())
    port = Input(
        name=terminal.name,
        tensor=tensor,
        shape=terminal.shape[1:],
        dtype=terminal.dtype,
        split=split,
        order=order,
    )
    places = np.empty(elements.size, np.int32)
    places[elements] = ramp(elements.shape)
    height, width, channels = elements.shape
    return port, View({tensor: (height, width, channels)}, places.reshape(terminal.value.shape), whole=True)


def _channels_first(elements: Array) -> Array:
    """Rearranges (1, C, ..., W) as (H, W, C). This is the layout if no layer asks for another."""
    channels = elements.shape[1] if elements.ndim > 1 else 1
    return elements.reshape(channels, -1, elements.shape[-1] if elements.ndim > 2 else 1).transpose(1, 2, 0)


def _wanted_layout(start: Node, readers: Mapping[Node, list[Node]]) -> Array | None:
    """Returns the input's element indices in the (H, W, C) layout that the nearest layer wants, if any.

    It follows the indices through the graph to that layer. Slices and pads are passed over, because they
    change the length of an axis but not its meaning.
    """
    waiting, seen = [(start, ramp(start.shape))], {start}
    while waiting:
        node, elements = waiting.pop(0)
        for reader in readers.get(node, []):
            if reader.op in WINDOWED and len(elements) == 1:
                return elements[0].transpose(1, 2, 0)
            last_axis = reader.op in ROW_WISE and reader.numbers in ((), (node.ndim - 1,))
            if reader.op == Primitive.LINEAR or last_axis:
                if node.size == node.shape[-1] and (np.diff(elements.ravel()) < 0).any():
                    return None
                return elements.reshape(-1, elements.shape[-2] if node.ndim > 1 else 1, elements.shape[-1])
            if reader not in seen and (passed := _through(reader, node, elements)) is not None:
                seen.add(reader)
                waiting.append((reader, passed))
    return None


def _through(reader: Node, node: Node, elements: Array) -> Array | None:
    """Returns the element indices as they are after `reader`, or None if they cannot be followed further."""
    if reader.op == "transpose":
        return elements.transpose(reader.numbers)
    if reader.op == "reshape":
        if elements.shape == node.shape:
            # Space-to-depth and similar need a Gather in any layout, and it is simplest from the default one.
            return elements.reshape(reader.shape) if len(extents(reader.shape)) <= 3 else None
        lengths = [own for own, size in zip(elements.shape, node.shape, strict=True) if size != 1]
        if extents(reader.shape) != extents(node.shape) or np.prod(lengths) != elements.size:
            return None
        return elements.reshape([1 if size == 1 else lengths.pop(0) for size in reader.shape])
    passes = reader.op in ELEMENTWISE or reader.op in (
        Primitive.FUNCTION,
        Primitive.NORM,
        "take",
        "concat",
        "mean",
        "max",
        "sum",
    )
    return elements if passes else None
