"""Records the post-processing: the steps by which the host computes the results from the core's outputs."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from bitdial_spec.host.operations import Array, Numbers
from bitdial_spec.model.boundary import Boundary, Input, Output, Result, Step

from ..ir import Node, Primitive, Terminal
from .draft import Names
from .views import View, as_transposition


def build_boundary(
    inputs: tuple[Input, ...],
    terminals: Sequence[Terminal],
    read: Mapping[Node, View],
    computed: Collection[Node],
    whole_numbers: Collection[Node],
    names: Names,
) -> Boundary:
    """Returns the model's boundary, given the nodes that the host reads from the core and those it computes.

    What it reads of `whole_numbers` is rounded, so that comparisons and arithmetic on them are exact.
    """
    host = HostSteps(names)
    for node in sorted([*read, *computed], key=lambda node: node.serial):
        value = host.fetch(node, read[node]) if node in read else host.compute(node)
        rounded = node in read and node in whole_numbers
        host.values[node] = host.step(node, "round", [value]) if rounded else value
    results = (
        Result(
            name=each.name,
            value=host.value(each.value, each.name),
            shape=each.shape,
            batch_axis=each.batch_axis,
            dtype=each.dtype,
        )
        for each in terminals
    )
    return Boundary(
        inputs=inputs,
        results=tuple(results),
        outputs=tuple(Output(tensor=tensor) for tensor in host.outputs),
        tail=tuple(host.steps),
        constants=host.constants,
    )


class HostSteps:
    """Collects the host's steps, their constants, and the tensors of the core that they read."""

    def __init__(self, names: Names) -> None:
        self.names = names
        self.values: dict[Node, str] = {}
        self.outputs: dict[str, None] = {}
        self.steps: list[Step] = []
        self.constants: dict[str, NDArray[np.float32]] = {}

    def value(self, source: Node | Array | float, name: str) -> str:
        """Returns the name of a node's value, or stores a constant and returns its name."""
        if isinstance(source, Node):
            return self.values[source]
        name = self.names.claim(f"{name}.constant")
        self.constants[name] = np.array(source, np.float32, order="C", ndmin=1)
        return name

    def step(self, node: Node, op: str, sources: Sequence[str], numbers: Numbers = ()) -> str:
        """Appends a step, and returns the name of its result."""
        target = self.names.claim(node.name if op == node.op else f"{node.name}.{op}")
        self.steps.append(Step(op=op, sources=tuple(sources), target=target, numbers=numbers))
        return target

    def fetch(self, node: Node, view: View) -> str:
        """Adds the steps that bring a tensor of the core into the source model's layout."""
        value = view.tensor
        self.outputs[value] = None
        match as_transposition(view.places):
            case None:
                value = self.step(node, "reshape", [value], (-1,))
                value = self.step(node, "take", [value], (0, *view.places.ravel().tolist()))
            case split, order if len(split) > 1:
                value = self.step(node, "transpose", [self.step(node, "reshape", [value], split)], order)
        return self.step(node, "reshape", [value], node.shape)

    def compute(self, node: Node) -> str:
        """Adds the steps that compute a node: one for each term of a function, and otherwise just one."""
        values = [self.value(source, node.name) for source in node.sources]
        if node.op != Primitive.FUNCTION:
            return self.step(node, node.op, values, node.numbers)
        for op, operands in node.function.terms:
            sources = [
                values[each] if isinstance(each, int) else self.value(each, node.name) for each in operands
            ]
            values.append(self.step(node, op, sources))
        return values[-1]
