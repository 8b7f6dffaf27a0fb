"""Rewrites the nodes that must run on the core, from the host's operations into the core's primitives.

Both front ends spell out normalizations and attention, because that is what the host runs at the end of a
model. So there is one way to find them, whether the source model had them fused or spelled out too.
"""

from collections.abc import Callable, Collection, Sequence

import numpy as np
import torch

from bitdial_spec.host.operations import Array

from ..ir import (
    Node,
    Primitive,
    Unsupported,
    affine_form,
    ancestors,
    elementwise,
    label,
    next_serial,
    reshape,
    take,
)
from ..ops import spatial
from ..ops.movement import moved_alike
from .masks import from_inputs, without_bias
from .normalizations import as_norm


def find_layers(results: Sequence[Node]) -> None:
    """Rewrites normalizations, softmaxes and matrix products, in place."""
    plain = from_inputs(ancestors(results))

    def rule(node: Node) -> Node | None:
        if node.op == "softmax":
            return _softmax(node, plain)
        if _only_guards_softmax(node):
            return Node("reshape", node.sources, node.shape, node.shape)
        return _matrix_product(node) if node.op == "matmul" else as_norm(node)

    _rewrite(results, rule)


def find_products(results: Sequence[Node]) -> None:
    """Rewrites quotients and selections as products, in place."""
    _rewrite(results, _as_product)


def _rewrite(results: Sequence[Node], rule: Callable[[Node], Node | None]) -> None:
    """Turns each node that must run on the core into the new node that `rule` returns for it, if any."""
    nodes = ancestors(results)
    required = set(ancestors(node for node in nodes if node.core_only))
    for node in nodes:
        try:
            replacement = rule(node) if node in required else None
        except Unsupported as error:
            node.reason, replacement = str(error), None
        except RecursionError:  # The rules follow a few nodes back, and this is no pattern of theirs.
            replacement = None
        if replacement:
            label([replacement], node.name, node.kind, node.call)
            node.become(replacement)
        node.serial = next_serial()


def _softmax(node: Node, plain: Collection[Node]) -> Node:
    (x,), axes = node.variables, node.numbers
    # A mask repeats along the axes that the scores had before they were flattened into rows.
    while x.op == "reshape" and axes == (x.ndim - 1,) and x.variables[0].shape[-1:] == x.shape[-1:]:
        x = x.variables[0]
        axes = (x.ndim - 1,)
    scores, bias = without_bias(x, plain)
    sources = (scores,) if bias is None else (scores, bias)
    return reshape(Node(Primitive.BIASED_SOFTMAX, sources, x.shape, axes), node.shape)


def _only_guards_softmax(node: Node) -> bool:
    """Returns whether a node leaves a softmax's results as they are, like one that replaces NaN by 0."""
    if node.op != Primitive.FUNCTION:
        return False
    (source,) = node.variables
    while source.op == "reshape":
        (source,) = source.variables
    if source.op != Primitive.BIASED_SOFTMAX:
        return False
    weights = torch.linspace(0, 1, 1001)
    return torch.equal(node.function(weights), weights)


def _matrix_product(node: Node) -> Node:
    """Returns a product of activations with their scales taken out, or what a constant matrix stands for."""
    a, b = node.sources
    if isinstance(a, Node) and not isinstance(b, Node) and b.ndim == 2:
        return _resampling(a, b.T)
    (a, first), (b, second) = _unscaled(a), _unscaled(b)
    product = Node(Primitive.MATRIX_PRODUCT, (a, b), node.shape)
    return product if first * second == 1 else product * (first * second)


def _unscaled[Value](x: Value) -> tuple[Value | Node, float]:
    """Returns `x` without a positive factor that it was multiplied by before being moved, and that factor."""
    if not isinstance(x, Node):
        return x, 1.0
    if x.op in ("reshape", "transpose", "take"):
        source, factor = _unscaled(x.variables[0])
        return (x if factor == 1 else moved_alike(source, x)), factor
    if (form := affine_form(x)) and form.gain > 0 and not form.offset:
        source, factor = _unscaled(x.variables[0])
        return source, factor * form.gain
    return x, 1.0


def _resampling(x: Node, matrix: Array) -> Node:
    """Returns the product of the last axis with an (outputs, inputs) matrix that a resize has made."""
    outputs, first = np.arange(len(matrix)), (matrix != 0).argmax(1)
    weight = np.pad(matrix, ((0, 0), (0, 1)))[outputs, first + 1]
    blend = spatial.linear_interpolation(first + weight.astype(np.float64), x.shape[-1])
    if not np.allclose(matrix, blend, rtol=0, atol=1e-6):
        return spatial.linear(x, matrix)
    positions = first + weight.astype(np.float64)
    if (positions % 1).any():
        return Node(Primitive.INTERPOLATE, (x, positions), (*x.shape[:-1], len(matrix)))
    nearest = take(x, positions, -1)
    return Node("reshape", (nearest,), nearest.shape, nearest.shape)


def _as_product(node: Node) -> Node | None:
    product: Node
    if node.op == "div":
        product = elementwise("mul", node.sources[0], 1 / node.sources[1])
    elif node.op == "where":
        condition, a, b = node.sources
        chosen = elementwise("gt", elementwise("abs", condition), 0.0)
        # A choice of zero adds nothing, and `x.masked_fill(mask, 0)` is the usual case.
        terms = [
            elementwise("mul", share, value)
            for share, value in ((chosen, a), (1 - chosen, b))
            if isinstance(value, Node) or value.any()
        ]
        product = elementwise("add", *terms) if len(terms) == 2 else terms[0]
    else:
        return None
    return product if isinstance(product, Node) and product.shape == node.shape else None
