"""Attention and Einstein sums, written in the primitives of `ir`."""

import math
import string
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from bitdial_spec.host.operations import Array

from ..ir import LOWEST, Node, Unsupported, along, elementwise, reshape, take, transpose
from .activations import apply
from .movement import expand, swap
from .spatial import matmul


class Attention(NamedTuple):
    """The stages of attention."""

    products: Node
    capped: Node
    scores: Node
    weights: Node
    result: Node


def as_bias(allowed: Any) -> Any:
    """Returns the bias that leaves out the places where a mask is false."""
    return elementwise("where", allowed, 0.0, float(LOWEST))


def distances(queries: int, keys: int) -> Array:
    """Returns how far each key lies after each query, as (queries, keys)."""
    return np.arange(keys) - np.arange(queries)[:, None]


def attend(
    query: Any, key: Any, value: Any, biases: Iterable[Any], scale: float | None, cap: float = 0
) -> Attention:
    """Returns attention on (..., heads, tokens, channels). Several heads of queries may share one of keys."""
    if query.ndim > 2:
        key, value = (_shared(each, query.shape[-3]) for each in (key, value))
    products = matmul(query, swap(key, -1, -2)) * (query.shape[-1] ** -0.5 if scale is None else scale)
    scores = capped = apply("tanh", products / cap) * cap if cap else products
    for bias in biases:
        scores = scores + bias
    weights = along("softmax", scores, [-1])
    return Attention(products, capped, scores, weights, matmul(weights, value))


def _shared(x: Any, heads: int) -> Any:
    own = x.shape[-3] if x.ndim > 2 else 1
    return take(x, np.arange(heads) // (heads // own), -3) if 1 < own < heads else x


def einsum(equation: str, operands: Sequence[Any]) -> Any:
    """Returns an Einstein sum, as matrix products from left to right."""
    terms, result = _subscripts(equation, [each.ndim for each in operands])
    if any(len(set(term)) < len(term) for term in terms):
        raise Unsupported("its equation takes a diagonal; index the operand first")
    x, own = _summed(operands[0], terms[0], result + "".join(terms[1:]))
    for place, operand in enumerate(operands[1:], start=1):
        later = result + "".join(terms[place + 1 :])
        x, own = _contracted(x, own, *_summed(operand, terms[place], own + later), later)
    return transpose(x, map(own.index, result))


def _subscripts(equation: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """Returns a letter for each axis of each operand and of the result, with any ellipsis spelled out."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    counts = [rank - len(term) + 3 if "..." in term else 0 for term, rank in zip(terms, ranks, strict=True)]
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)[: max(counts)]
    if not arrow:
        right = "..." + "".join(sorted(each for each in left if each.isalpha() and left.count(each) == 1))
    terms = [term.replace("...", spare[len(spare) - n :]) for term, n in zip(terms, counts, strict=True)]
    if list(map(len, terms)) != list(ranks):
        raise Unsupported(f"its equation {equation!r:.100} does not fit its operands")
    return terms, right.replace("...", spare)


def _summed(x: Any, term: str, needed: str) -> tuple[Any, str]:
    """Sums an operand over the axes that nothing else has."""
    axes = tuple(axis for axis, letter in enumerate(term) if letter not in needed)
    x = along("sum", x, axes, keep=False) if isinstance(x, Node) else x.sum(axes)
    return x, "".join(letter for letter in term if letter in needed)


def _contracted(a: Any, first: str, b: Any, second: str, kept: str) -> tuple[Any, str]:
    """Multiplies two operands, and sums over their common axes that are not to be kept."""
    sizes = dict(zip(first, a.shape, strict=True))
    sizes |= {letter: max(size, sizes.get(letter, 1)) for letter, size in zip(second, b.shape, strict=True)}
    batch = "".join(letter for letter in first if letter in second and letter in kept)
    terms = "".join(letter for letter in first if letter in second and letter not in kept)
    rows = "".join(letter for letter in first if letter not in second)
    columns = "".join(letter for letter in second if letter not in first)

    def grouped(x: Any, term: str, *groups: str) -> Any:
        x = transpose(expand(x, [sizes[letter] for letter in term]), map(term.index, "".join(groups)))
        return reshape(x, [math.prod(sizes[letter] for letter in group) for group in groups])

    a, b = grouped(a, first, *batch, rows, terms), grouped(b, second, *batch, terms, columns)
    if not terms:
        product = elementwise("mul", a, b)
    else:
        product = matmul(a, b) if isinstance(a, Node) or isinstance(b, Node) else a @ b
    return reshape(product, [sizes[letter] for letter in batch + rows + columns]), batch + rows + columns
