"""The operations of the host's post-processing, in NumPy. Truth values are 0.0 and 1.0."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import special

Array = NDArray[Any]
Numbers = tuple[int, ...]
"""An operation's fixed integers: its axes, shape or indices."""

ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "pow": np.power,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "where": np.where,
    "abs": np.abs,
    "sign": np.sign,
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "sqrt": np.sqrt,
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "asin": np.asin,
    "acos": np.acos,
    "atan": np.atan,
    "atan2": np.atan2,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "asinh": np.asinh,
    "acosh": np.acosh,
    "atanh": np.atanh,
    "tanh": np.tanh,
    "erf": special.erf,
    "erfc": special.erfc,
    "erfinv": special.erfinv,
    "lgamma": special.lgamma,
    "digamma": special.digamma,
    "i0": np.i0,
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "softplus": lambda x: np.logaddexp(0, x),
    "round": np.rint,
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
}
"""The operands of these operations broadcast."""

MOVEMENTS: dict[str, Callable[[Sequence[Array], Numbers], Array]] = {
    "reshape": lambda x, shape: x[0].reshape(shape),
    "transpose": lambda x, order: x[0].transpose(order),
    "concat": lambda x, axis: np.concatenate(x, axis[0]),
    "take": lambda x, axis_and_indices: x[0].take(axis_and_indices[1:], axis_and_indices[0]),
}


def _log_softmax(x: Array, axes: Numbers) -> Array:
    lowered = x - x.max(axes, keepdims=True)
    return np.asarray(lowered - np.log(np.exp(lowered).sum(axes, keepdims=True)))


ALONG_AXES: dict[str, Callable[[Sequence[Array], Numbers], Array]] = {
    "softmax": lambda x, axes: np.exp(_log_softmax(x[0], axes)),
    "log_softmax": lambda x, axes: _log_softmax(x[0], axes),
    "sum": lambda x, axes: x[0].sum(axes, keepdims=True),
    "mean": lambda x, axes: x[0].mean(axes, keepdims=True),
    "max": lambda x, axes: x[0].max(axes, keepdims=True),
    "argmax": lambda x, axis: x[0].argmax(axis[0], keepdims=True),
    "cumsum": lambda x, axis: x[0].cumsum(axis[0]),
    "argsort": lambda x, axis: x[0].argsort(axis[0], kind="stable"),
    "take_along": lambda x, axis: np.take_along_axis(x[0], x[1].astype(np.intp), axis[0]),
    "matmul": lambda x, _: x[0] @ x[1],
    "lookup": lambda x, _: x[0][x[1].astype(np.intp) % len(x[0])],  # The rows of a table, by their ids.
}
"""An axis that one of these operations reduces is kept, with length 1."""

OPERATIONS = frozenset(ELEMENTWISE | MOVEMENTS | ALONG_AXES)


def compute(op: str, operands: Sequence[Array], numbers: Numbers = ()) -> NDArray[np.float32]:
    if op in ELEMENTWISE:
        return np.asarray(ELEMENTWISE[op](*operands), np.float32)
    return np.asarray((MOVEMENTS.get(op) or ALONG_AXES[op])(operands, numbers), np.float32)


def compute_samples(op: str, operands: Sequence[Array], numbers: Numbers = ()) -> NDArray[np.float32]:
    """Returns what `compute` would for each sample. The samples lie along a new first axis of each operand.

    That axis has length 1 in an operand that is the same for all of them.
    """
    rank = max(each.ndim for each in operands) - 1
    if op in ELEMENTWISE:
        return compute(op, [np.expand_dims(each, tuple(range(1, rank + 2 - each.ndim))) for each in operands])
    count = max(map(len, operands))
    operands = [np.broadcast_to(each, (count, *each.shape[1:])) for each in operands]
    if op == "reshape":
        return compute(op, operands, (count, *numbers))
    if op == "transpose":
        return compute(op, operands, (0, *(axis % rank + 1 for axis in numbers)))
    if op in MOVEMENTS:
        return compute(op, operands, (numbers[0] % rank + 1, *numbers[1:]))
    # One sample at a time, so that a sum is rounded in the same way in a batch as it is alone.
    return np.stack([compute(op, sample, numbers) for sample in zip(*operands, strict=True)])


def result_shape(op: str, shapes: Sequence[Numbers], numbers: Numbers = ()) -> Numbers:
    """Returns the shape that `compute` would return, without making arrays of that size.

    It raises the kind of error that NumPy would.
    """
    if op != "concat" and len(shapes) != (count := _OPERANDS.get(op, 1)):
        raise ValueError(f"{op} takes {count} operand(s), not {len(shapes)}")
    if op in ELEMENTWISE:
        return np.broadcast_shapes(*shapes)
    if op in ("reshape", "transpose"):
        return MOVEMENTS[op]([np.broadcast_to(False, shapes[0])], numbers).shape
    if op == "lookup":
        return (*shapes[1], *_resized(shapes[0], [0], 1)[1:])
    if op == "matmul":
        a, b = shapes
        if a[-1] != b[-2:][0]:
            raise ValueError(f"shapes {a} and {b} cannot be multiplied")
        return (*np.broadcast_shapes(a[:-2], b[:-2]), *a[-2:-1], *b[1:][-1:])
    # One element along each axis is enough for NumPy to check the axes.
    small = [np.zeros([min(size, 1) for size in shape], np.float32) for shape in shapes]
    compute(op, small, (numbers[0], 0) if op == "take" else numbers)
    if op in ("softmax", "log_softmax", "cumsum", "argsort"):
        return shapes[0]
    if op in ("sum", "mean", "max"):
        return _resized(shapes[0], numbers, 1)
    axis = numbers[0]
    others = [_resized(shape, [axis], 1) for shape in shapes]
    lengths = [shape[axis] for shape in shapes]
    if op == "concat" and len(set(others)) > 1:
        raise ValueError(f"shapes {', '.join(map(str, shapes))} cannot be joined")
    if op == "take" and not all(-lengths[0] <= index < lengths[0] for index in numbers[1:]):
        raise IndexError(f"an index lies outside an axis of length {lengths[0]}")
    length = {"concat": sum(lengths), "take": len(numbers) - 1, "take_along": lengths[-1], "argmax": 1}[op]
    return _resized(np.broadcast_shapes(*others), [axis], length)


_OPERANDS = {op: getattr(function, "nin", 1) for op, function in ELEMENTWISE.items()}
_OPERANDS |= {"where": 3, "take_along": 2, "matmul": 2, "lookup": 2}


def _resized(shape: Numbers, axes: Sequence[int], length: int) -> Numbers:
    """Returns the shape with each of these axes set to `length`."""
    sizes = list(shape)
    for axis in axes:
        sizes[axis] = length
    return tuple(sizes)
