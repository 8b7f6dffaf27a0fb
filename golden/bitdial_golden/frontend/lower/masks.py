"""Separates the masks and position biases of attention from the scores that they are applied to.

However the source model writes a mask, it becomes a bias that is `MASKED` at the places to leave out.
"""

import functools
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from bitdial_spec.host.operations import ELEMENTWISE, MOVEMENTS, Array

from ..ir import Node, Primitive, affine_form, elementwise, reshape, take, transpose
from ..ops.movement import expand, moved_alike
from .views import extents

PRELUDE_OPERATIONS = frozenset(
    [*ELEMENTWISE, *MOVEMENTS, Primitive.INPUT, Primitive.FUNCTION, "cumsum", "lookup", "take_along"]
)
MASKED = -1000.0
"""A masked score's bias. Its weight is then exactly 0, as it is for any lower one."""
FAR_BELOW = -1e20
"""Stands for any lower constant, so that biases can be scaled and added without overflowing."""


def from_inputs(nodes: Iterable[Node]) -> set[Node]:
    """Returns the nodes that the host could compute before the core runs. Sources come before readers."""
    found: set[Node] = set()
    for node in nodes:
        if node.op in PRELUDE_OPERATIONS and found.issuperset(node.variables):
            found.add(node)
    return found


def without_bias(x: Node, plain: Collection[Node]) -> tuple[Node, Node | Array | None]:
    """Splits a softmax's operand into scores and a bias, which is constant or follows from `plain` nodes.

    The bias has length 1 along the axes on which it repeats.
    """
    scores, bias = _split(x, plain)
    return scores, None if bias is None else elementwise("maximum", _shrunk(bias), MASKED)


def _split(x: Node, plain: Collection[Node]) -> tuple[Node, Any]:
    if found := _last_bias(x, plain):
        scores, bias = _split(found[0], plain)
        return scores, found[1] if bias is None else elementwise("add", bias, found[1])
    form = affine_form(x)
    if x.op in ("reshape", "transpose") or (form and form.gain > 0):
        scores, bias = _split(x.variables[0], plain)
        if bias is not None and form:
            return scores * form.gain, elementwise("mul", bias, form.gain)  # A softmax ignores the offset.
        if bias is not None:
            return moved_alike(scores, x), moved_alike(expand(bias, scores.shape), x)
    match x.function.terms:
        case [("maximum", (0, float(floor)))] if floor <= MASKED:  # It keeps two masks from overflowing.
            return _split(x.variables[0], plain)
    return x, None


def _last_bias(x: Node, plain: Collection[Node]) -> tuple[Node, Any] | None:
    """Returns the scores and the bias if `x` adds a bias to scores, or fills them where a mask says."""
    for place, scores in enumerate(x.sources):
        if not isinstance(scores, Node) or scores.shape != x.shape:
            continue
        others = [each for index, each in enumerate(x.sources) if index != place]
        if any(isinstance(each, Node) and (each not in plain or scores in plain) for each in others):
            continue
        others = [each if isinstance(each, Node) else each.clip(FAR_BELOW) for each in others]
        if x.op == "add":
            return scores, others[0]
        if x.op == "where" and place and not isinstance(others[1], Node) and others[1].max() <= MASKED:
            choices = (0.0, others[1]) if place == 1 else (others[1], 0.0)
            return scores, elementwise("where", others[0], *choices)
    return None


def _shrunk(value: Node | Array) -> Any:
    """Returns a value that broadcasts to this one, with as few repetitions as can be shown to be so."""

    @functools.cache
    def of_node(x: Node) -> Any:
        if x.op in ELEMENTWISE:
            return elementwise(x.op, *map(of_value, x.sources))
        if x.op not in (Primitive.FUNCTION, "transpose", "take", "reshape"):
            return x
        source = of_node(x.variables[0])
        if x.op == Primitive.FUNCTION:
            return Node(x.op, (source,), source.shape, function=x.function)
        if x.op == "transpose":
            return transpose(source, x.numbers)
        if x.op == "take":
            axis, *indices = x.numbers
            repeats = source.shape[axis] == 1 or len(set(indices)) == 1
            return take(source, [indices[0] % source.shape[axis]] if repeats else indices, axis)
        before = x.variables[0].shape
        if extents(before) != extents(x.shape):
            return x
        lengths = iter(own for own, size in zip(source.shape, before, strict=True) if size != 1)
        return reshape(source, [1 if size == 1 else next(lengths) for size in x.shape])

    def of_value(x: Node | Array) -> Any:
        if isinstance(x, Node):
            return of_node(x)
        for axis in range(x.ndim):
            first = x.take([0], axis)
            x = first if np.all(x == first) else x
        return x

    return of_value(value)
