"""Recognises a normalization in the arithmetic that spells it out.

It first finds a deviation, which is a function of a variance or of a mean square. It then multiplies out the
arithmetic around that, so the order in which a model centres, divides and scales does not matter.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from bitdial_spec.host.operations import Array, Numbers

from ...graph import Function
from ..ir import Node, Primitive, affine_form

MAX_DEPTH = 5
"""How many operations may lie between a normalization's statistics and its result."""
MAX_STEPS = 16
"""How many functions, reshapes and broadcasts may follow a statistic."""
ARITHMETIC = ("add", "mul", "div")
VALUES = torch.tensor([-1e3, -3, -0.01, 0, 0.5, 2, 1e3], dtype=torch.float64)
VARIANCES = torch.logspace(-2, 8, 11, dtype=torch.float64)

type Polynomial = dict[str, Any]
"""Constant coefficients, by a product of x for the source, m for its mean and r for 1 / its deviation."""


class _Spread(NamedTuple):
    """A node that is `factor` times the variance or the mean square of `source` over some axes."""

    source: Node
    axes: Numbers
    centred: bool
    factor: int


def as_norm(node: Node) -> Node | None:
    """Returns the node as a `NORM` with any scale and offset after it, or None if it is something else."""
    if node.op not in ARITHMETIC or len(node.variables) < 2:
        return None
    spread = next(filter(None, map(_spread, _operands(node, MAX_DEPTH))), None)
    if not spread or spread.source.shape != node.shape:
        return None
    expansion = _Expansion(spread.source, spread.axes, spread.centred)
    terms = expansion.of(node, MAX_DEPTH)
    if not terms or terms.keys() - {""} != ({"rx", "mr"} if spread.centred else {"rx"}):
        return None
    gain, offset = terms["rx"], terms.get("", 0.0)
    if len(expansion.epsilons) > 1 or not np.allclose(-terms.get("mr", -gain), gain, atol=0):
        return None
    y = Node(Primitive.NORM, (spread.source,), node.shape, spread.axes)
    y.centred, y.epsilon = spread.centred, expansion.epsilons.pop()
    y = y if np.allclose(gain, 1, rtol=1e-7, atol=0) else y * gain
    return y + offset if np.any(offset) else y


def _operands(node: Node, depth: int) -> Iterator[Node]:
    """Yields the operands of the arithmetic that a node is, up to `depth` operations back."""
    for source in node.variables:
        yield source
        if depth and (source.op in ARITHMETIC or affine_form(source)):
            yield from _operands(source, depth - 1)


def _statistic(node: Node) -> tuple[Node, Function]:
    """Returns the node that this one is a function of, and that function. Broadcasting is passed over."""
    start, function, shape = node, Function(()), None
    for _ in range(MAX_STEPS):
        if node.op == Primitive.FUNCTION:
            function = node.function.then(function)
        elif node.op == "reshape":
            shape = shape or node.shape
        elif shape or node.op != "take" or node.variables[0].shape[node.numbers[0]] > 1:
            return (node, function) if shape in (None, node.shape) else (start, Function(()))
        node = node.variables[0]
    return start, Function(())


def _count(reduction: Node) -> int:
    """Returns how many times its mean a reduction is, or 0 for any other node."""
    return reduction.variables[0].size // reduction.size if reduction.op == "sum" else reduction.op == "mean"


def _squared(reduction: Node) -> Node | None:
    """Returns the node whose squares a reduction adds up, if it does."""
    square = reduction.variables[0] if _count(reduction) else None
    if square and square.op == Primitive.FUNCTION and torch.allclose(square.function(VALUES), VALUES**2):
        return square.variables[0]
    return None


def _spread(node: Node) -> _Spread | None:
    """Returns the variance or mean square that a node is a function of, if there is one."""
    inner, _ = _statistic(node)
    if inner.op == "add" and len(inner.variables) == 2:
        # The mean of the squares, less the square of the mean.
        for (squares, first), (mean, second) in itertools.permutations(map(_statistic, inner.variables)):
            if (
                (x := _squared(squares))
                and _count(mean)
                and (mean.variables[0], mean.numbers) == (x, squares.numbers)
                and torch.allclose(first(VALUES * _count(squares)), VALUES)
                and torch.allclose(second(VALUES * _count(mean)), -(VALUES**2))
            ):
                return _Spread(x, mean.numbers, True, 1)
    if not (base := _squared(inner)):
        return None
    for x in base.variables if base.op == "add" else ():
        terms = _Expansion(x, inner.numbers, True).of(base, 1) or {}
        if terms.keys() == {"x", "m"} and np.allclose([terms["x"], terms["m"]], [1, -1]):
            return _Spread(x, inner.numbers, True, _count(inner))
    return _Spread(base, inner.numbers, False, _count(inner))


class _Expansion:
    """Multiplies out arithmetic on one source and its statistics over some axes."""

    def __init__(self, source: Node, axes: Numbers, centred: bool) -> None:
        self.source, self.axes, self.centred = source, axes, centred
        self.epsilons: set[float] = set()

    def of(self, value: Node | Array, depth: int) -> Polynomial | None:
        if not isinstance(value, Node):
            return {"": value.astype(np.float64)}
        if value is self.source:
            return {"x": 1.0}
        if found := self._mean(value) or self._reciprocal_deviation(value, 1):
            return found
        if depth and (form := affine_form(value)):
            terms = self.of(value.variables[0], depth - 1)
            return terms and _sum(_product(terms, {"": form.gain}), {"": form.offset})
        if not depth or value.op not in ARITHMETIC:
            return None
        first, second = value.sources
        if not (a := self.of(first, depth - 1)):
            return None
        divides = value.op == "div" and isinstance(second, Node)
        b = self._reciprocal_deviation(second, -1) if divides else self.of(second, depth - 1)  # type: ignore[arg-type]
        return b and (_sum(a, b) if value.op == "add" else _product(a, b))

    def _mean(self, node: Node) -> Polynomial | None:
        inner, function = _statistic(node)
        if not _count(inner) or (inner.variables[0], inner.numbers) != (self.source, self.axes):
            return None
        results = function(VALUES * _count(inner))
        gain = results[-1] / VALUES[-1]
        return {"m": float(gain)} if torch.allclose(results, VALUES * gain) else None

    def _reciprocal_deviation(self, node: Node, power: int) -> Polynomial | None:
        """Returns the node to this power as a multiple of `1 / sqrt(variance + epsilon)`, if it is one."""
        spread = _spread(node)
        if not spread or spread[:3] != (self.source, self.axes, self.centred):
            return None
        _, function = _statistic(node)
        ends = function(VARIANCES.new_tensor([0, 1e18]) * spread.factor) ** power
        gain = float(ends[1] * 1e9)
        epsilon = float((gain / ends[0]) ** 2)
        # The tolerance admits an epsilon that is added to the deviation, or is a floor on it.
        found = function(VARIANCES * spread.factor) ** power
        if not math.isfinite(epsilon) or not torch.allclose(
            found, gain / (VARIANCES + epsilon).sqrt(), 1e-3, 0
        ):
            return None
        self.epsilons.add(epsilon)
        return {"r": gain}


def _sum(a: Polynomial, b: Polynomial) -> Polynomial:
    return {key: a.get(key, 0.0) + b.get(key, 0.0) for key in a | b if np.any(a.get(key, 0) + b.get(key, 0))}


def _product(a: Polynomial, b: Polynomial) -> Polynomial:
    total: Polynomial = {}
    for first, second in itertools.product(a, b):
        total = _sum(total, {"".join(sorted(first + second)): a[first] * b[second]})
    return total
