"""Records the prelude: the embedding lookups and the masks that the host computes before the core runs."""

from collections.abc import Collection, Sequence

import numpy as np

from bitdial_spec.host.operations import MOVEMENTS
from bitdial_spec.model.boundary import Input, Prelude

from ..ir import Node, Primitive, Terminal, ancestors
from .draft import Names
from .masks import from_inputs
from .postprocess import HostSteps
from .whole_numbers import whole_numbers


def split_prelude(
    arguments: Sequence[Terminal], results: Sequence[Node]
) -> tuple[Prelude | None, Sequence[Terminal]]:
    """Returns the prelude and the core's inputs. The nodes that the prelude hands over become `INPUT`s."""
    nodes = ancestors(results)
    biases = {bias for node in nodes if node.op == Primitive.BIASED_SOFTMAX for bias in node.variables[1:]}
    members = _members(nodes, biases)
    if not members:
        return None, arguments
    read = {*results, *(source for node in nodes if node not in members for source in node.variables)}
    integers = [each.value for each in arguments if np.dtype(each.dtype).kind != "f"]
    whole = whole_numbers(nodes, integers) - biases  # type: ignore[arg-type]
    host = _steps(arguments, [node for node in nodes if node in members and node.op != Primitive.INPUT])
    inputs = {each.name: each for each in arguments if isinstance(each.value, Node) and each.value in read}
    for node in nodes:
        if node in members and node in read and node.op != Primitive.INPUT:
            name = host.values[node]
            if name in inputs:  # Each attention layer makes the same mask again.
                node.become(Node("reshape", (inputs[name].value,), node.shape, node.shape))
            else:
                node.become(Node(Primitive.INPUT, (), node.shape))
                inputs[name] = Terminal(name, node, "int64" if node in whole else "float32", (1, *node.shape))
    prelude = Prelude(
        arguments=tuple(
            Input(name=each.name, tensor="", shape=each.shape[1:], dtype=each.dtype) for each in arguments
        ),
        steps=tuple(host.steps),
        constants=host.constants,
    )
    return prelude, list(inputs.values())


def _members(nodes: Sequence[Node], biases: Collection[Node]) -> set[Node]:
    """Returns the nodes of the prelude.

    Besides the biases and the lookups, they are the arithmetic on embeddings up to the first layer, and
    whatever else reads token ids, which int8 could not hold.
    """
    plain = from_inputs(nodes)
    embeddings = {node for node in plain if node.op == "lookup"}
    ids = {node.variables[0] for node in embeddings}
    for node in reversed(nodes):
        if node in ids and _keeps_ids(node):
            ids.update(node.variables)
    wanted = {*biases, *embeddings}
    for node in filter(plain.__contains__, nodes):
        if embeddings.intersection(node.variables):
            embeddings.add(node)
        if ids.intersection(node.variables) and _keeps_ids(node):
            ids.add(node)
        if node in embeddings or ids.intersection(node.variables):
            wanted.add(node)
    return set(ancestors(wanted))


def _keeps_ids(node: Node) -> bool:
    return node.op in MOVEMENTS or [term.op for term in node.function.terms] == ["trunc"]


def _steps(arguments: Sequence[Terminal], nodes: Sequence[Node]) -> HostSteps:
    """Returns the steps that compute these nodes. Nodes that compute the same value share theirs."""
    host = HostSteps(Names())
    host.values |= {each.value: host.names.claim(each.name) for each in arguments}  # type: ignore[misc]
    made: dict[object, str] = {}
    for node in nodes:
        operands = tuple(
            host.values[each] if isinstance(each, Node) else (each.shape, each.tobytes())
            for each in node.sources
        )
        key = node.op, operands, node.numbers, repr(node.function)
        if key not in made:
            made[key] = host.compute(node)
        host.values[node] = made[key]
    return host
