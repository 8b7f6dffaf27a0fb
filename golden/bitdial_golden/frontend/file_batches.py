"""Reads a file's graph for a batch of one, and holds it to the same graph read for a real batch."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from bitdial_spec.errors import BitdialError
from bitdial_spec.host.operations import Array, Numbers
from bitdial_spec.limits import MAX_SOURCE_ELEMENTS

from .batch_axis import (
    OutputLayout,
    find_layout,
    mixing_error,
    output_layouts,
    single_samples,
    trial_batch,
    trial_sizes,
)
from .interpret import interpret
from .ir import Network, Node, Primitive, ancestors


def sample_shape(name: str, declared: Sequence[int | str], batch: Any) -> Numbers:
    """Returns an input's shape for a batch of one. The sizes that are not numbers come from `batch`.

    `declared` is empty if even the rank is open.
    """
    shown = f"({', '.join(str(size or '?') for size in declared)})"
    if declared and all(isinstance(size, int) for size in declared[1:]):
        return (1, *map(int, declared[1:]))
    if batch is None:
        raise BitdialError(
            f"input {name!r} has the open shape {shown}; fix it with --input-shape, or in Python with "
            "calibration data"
        )
    given = tuple(np.shape(batch))
    fits = all(
        isinstance(size, str) or size == found for size, found in zip(declared[1:], given[1:], strict=False)
    )
    if not fits or (declared and len(declared) != len(given)):
        raise BitdialError(f"input {name!r} must have shape {shown}, not {given}")
    return (1, *given[1:])


def for_one_sample(sizes: list[int], source: Numbers, batch: int | str) -> list[int]:
    """Returns the sizes that a tensor of shape `source` is to take, without a `batch` that is built in."""
    if isinstance(batch, int) and sizes and sizes[0] > 0 and sizes[0] % batch == 0:
        if (source and sizes[0] == batch * source[0]) or math.prod(sizes) == batch * math.prod(source):
            return [sizes[0] // batch, *sizes[1:]]
    return sizes


def batch_sizes(batch: int | str, shapes: Sequence[Numbers]) -> list[int]:
    """Returns the real batch sizes to try for inputs of these shapes. `batch` is fixed if it is a number."""
    counts = [batch] if isinstance(batch, int) else trial_sizes(shapes)
    return [count for count in counts if 1 < count <= MAX_SOURCE_ELEMENTS // max(*map(math.prod, shapes), 1)]


def is_complete(network: Network) -> bool:
    """Returns whether every node that the outputs need has been converted."""
    return all(node.op != Primitive.REFUSED for node in ancestors(each.value for each in network.outputs))


def read_batched(read: Callable[[int], Network], counts: Iterable[int]) -> Network | None:
    """Reads a file as it is written, for the first of these batch sizes that it takes."""
    return next(filter(is_complete, map(read, counts)), None)


def with_layouts(single: Network, batched: Network | None) -> Network:
    """Returns `single` with each output's shape and batch axis. A model that mixes samples is refused."""
    checked = _checked_layouts(single, batched) if batched and is_complete(single) else None
    layouts = checked or [
        OutputLayout(each.value.shape or (1,), _batch_axis(each.value) if isinstance(each.value, Node) else 0)
        for each in single.outputs
    ]
    outputs = (
        each._replace(shape=layout.shape, batch_axis=layout.axis)
        for each, layout in zip(single.outputs, layouts, strict=True)
    )
    return single._replace(outputs=tuple(outputs))


def _trace(network: Network, values: Iterable[Node | Array], batch: Sequence[Array]) -> Iterator[Array]:
    """Yields the values, given an array for each input."""
    nodes = [each.value for each in network.inputs if isinstance(each.value, Node)]
    return interpret(list(values), dict(zip(nodes, batch, strict=True)))


def _checked_layouts(single: Network, batched: Network) -> list[OutputLayout] | None:
    """Returns each output's layout, found by running a real batch. A model that mixes samples is refused.

    Returns None if the model cannot run on the trial batch.
    """

    def runner(network: Network) -> Callable[[Sequence[Array]], list[Array]]:
        return lambda batch: list(_trace(network, (each.value for each in network.outputs), batch))

    batch = [
        # Integer inputs are typically pixels or codes, so they get values up to 100.
        trial_batch(np.full(each.shape, 100 if dtype.kind in "iu" else 1, dtype), batched.inputs[0].shape[0])
        for each in single.inputs
        for dtype in [np.dtype(each.dtype)]
    ]
    constants = [not isinstance(each.value, Node) for each in batched.outputs]
    try:
        layouts = output_layouts(runner(batched), runner(single), batch, constants)
    except ValueError, IndexError, RuntimeError:
        return None
    for output, layout in zip(single.outputs, layouts, strict=True):
        if not layout:
            raise mixing_error(_first_mixing_node(single, batched, batch) or f"output {output.name!r}")
    return list(filter(None, layouts))


def _first_mixing_node(single: Network, batched: Network, batch: Sequence[Array]) -> str | None:
    """Returns the kind and name of the first node whose result for a batch is not its samples' results."""
    used = set(ancestors(each.value for each in batched.outputs))
    nodes = {name: node for name, node in batched.tensors.items() if node in used and name in single.tensors}
    samples = single_samples(batch)
    traces = [_trace(single, map(single.tensors.__getitem__, nodes), sample) for sample in samples.values()]
    together = _trace(batched, nodes.values(), batch)
    for node, whole, *alone in zip(nodes.values(), together, *traces, strict=True):
        if not find_layout(whole, dict(zip(samples, alone, strict=True))):
            return f"{node.kind} {node.name!r}"
    return None


def _batch_axis(result: Node) -> int:
    """Returns the axis of a result that transposes and reshapes have moved the inputs' first axis to."""
    axes: dict[Node, int] = {}
    for node in ancestors([result]):
        source = next(iter(node.variables), None)
        axis = axes[source] if source else 0
        if node.op == "transpose":
            axis = node.numbers.index(axis)
        elif node.op == "reshape" and source:
            outer = math.prod(source.shape[:axis])
            places = (at for at in range(node.ndim) if math.prod(node.shape[:at]) == outer)
            axis = next(places, 0)
        axes[node] = axis if axis < node.ndim else 0
    return axes[result]
