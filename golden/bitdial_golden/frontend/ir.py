"""The intermediate form that both front ends produce.

It has a few primitive operations, which work on a batch of one in the source model's own layout. Constants
are NumPy arrays. Arithmetic between one tensor and plain numbers becomes a `FUNCTION` node as it is built,
and branches of such arithmetic that meet again, as in `x * sigmoid(x)`, become a single node.
"""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Any, NamedTuple

import numpy as np

from bitdial_spec.errors import BitdialError
from bitdial_spec.host.operations import MOVEMENTS, Array, Numbers, compute, result_shape
from bitdial_spec.layers import Window
from bitdial_spec.limits import MAX_SOURCE_ELEMENTS

from ..graph import Function, QParams, Term

MAX_TERMS = 256
UNKNOWN_OPERATOR = "no such operator is supported; replace it, or stop before it with --outputs"


class Unsupported(Exception):
    """Raised when one node cannot be imported. The message says why, and what to do."""


class Primitive(StrEnum):
    """The operations that a node can have besides those of `bitdial_spec.host.operations`."""

    INPUT = auto()
    FUNCTION = auto()
    """Any chain of elementwise arithmetic on one tensor."""
    LINEAR = auto()
    """A linear layer along the last axis."""
    CONV = auto()
    MAX_POOL = auto()
    AVERAGE_POOL = auto()
    NORM = auto()
    """Scales to a mean square of 1 over some axes. Only `lower.rewrite` makes this and the next three."""
    BIASED_SOFTMAX = auto()
    """The softmax of the first source plus any second one, which is a mask or a position bias."""
    MATRIX_PRODUCT = auto()
    INTERPOLATE = auto()
    """Samples the last axis linearly, at the positions that the second source holds."""
    REFUSED = auto()
    """Stands in for an operator that cannot be imported, so that all of them can be reported together."""


WINDOWED = (Primitive.CONV, Primitive.MAX_POOL, Primitive.AVERAGE_POOL)
"""The primitives that slide a window over an (N, C, H, W) source. The core takes only N = 1."""


ROW_WISE = (Primitive.NORM, Primitive.BIASED_SOFTMAX, Primitive.MATRIX_PRODUCT)
"""The primitives that only a core with the `transformers` option can run."""
LOWEST = np.finfo(np.float32).min
next_serial = itertools.count().__next__


class Affine(NamedTuple):
    """The function `x * gain + offset`."""

    gain: float
    offset: float


class BatchNormStatistics(NamedTuple):
    """A BatchNorm's running statistics, by channel."""

    mean: Array
    variance: Array
    epsilon: float


@dataclass(frozen=True, kw_only=True)
class Kernel:
    """The parameters of a `CONV` or `LINEAR` node."""

    weights: Array
    """The weights, as (output channels, height, width, source channels / groups)."""
    bias: Array
    groups: int = 1
    qparams: tuple[Array, Array] | None = None
    """The scale and int8 zero point of each output channel, if the weights are quantized already."""


@dataclass(eq=False, repr=False)
class Node:
    """A value and the operation that computes it. Python's arithmetic operators build further nodes."""

    op: Primitive | str
    """A `Primitive`, or the name of one of the host's operations."""
    sources: tuple[Node | Array, ...]
    shape: Numbers
    numbers: Numbers = ()
    """The axes, shape or indices that a host operation needs."""
    function: Function = field(default=Function(()))
    qparams: QParams | None = None
    """Set if the node's function does nothing but round to these quantization parameters."""
    bounds: tuple[float, float] | None = None
    """Set if the source model quantizes the value: the range that its codes span."""
    window: Window = field(default_factory=Window)
    divisors: tuple[Numbers, ...] = ()
    """An average pool's divisors for its rows and for its columns."""
    kernel: Kernel | None = None
    statistics: BatchNormStatistics | None = None
    """Set on the multiplication that a BatchNorm starts with."""
    centred: bool = False
    """Whether a `NORM` subtracts the mean first."""
    epsilon: float = 0.0
    """What a `NORM` adds to the mean square."""
    host_form: Node | None = None
    """The same value in the host's operations, which takes this node's place at the end of a model."""
    reason: str = ""
    """Why the core cannot run the node. It is empty if the node is refused only for reading a
    shapeless one.
    """
    shapeless: bool = False
    """Whether it is refused and of unknown shape. Operators that read it are checked only by name."""
    name: str = ""
    kind: str = ""
    """What the source model calls the operation."""
    call: str = ""
    """Tells apart operators of the source model that have the same name."""
    serial: int = field(default_factory=next_serial)
    """Counts up as nodes are made, so sorting by it gives an order that they can run in."""

    # Makes NumPy leave `array * node` to this class's operators.
    __array_ufunc__ = None

    def __post_init__(self) -> None:
        self.shape = check_size(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def variables(self) -> list[Node]:
        """The sources that are not constants."""
        return [source for source in self.sources if isinstance(source, Node)]

    @property
    def core_only(self) -> bool:
        """Whether the host has no such operation, so that it and all before it must run on the core."""
        return self.op in (Primitive.LINEAR, Primitive.INTERPOLATE, *WINDOWED, *ROW_WISE)

    def become(self, other: Node) -> None:
        """Takes over the operation of a new node that has the same value. The name and the readers stay."""
        kept = ("name", "kind", "call", "serial", "bounds")
        vars(self).update({key: value for key, value in vars(other).items() if key not in kept})

    def __add__(self, other: Operand) -> Node:
        return elementwise("add", self, other)

    def __sub__(self, other: Operand) -> Node:
        return elementwise("sub", self, other)

    def __mul__(self, other: Operand) -> Node:
        return elementwise("mul", self, other)

    def __truediv__(self, other: Operand) -> Node:
        return elementwise("div", self, other)

    def __rsub__(self, other: Operand) -> Node:
        return elementwise("sub", other, self)

    def __rtruediv__(self, other: Operand) -> Node:
        return elementwise("div", other, self)

    def __neg__(self) -> Node:
        return self * -1.0

    __radd__ = __add__
    __rmul__ = __mul__


Operand = Node | Array | float


class Terminal(NamedTuple):
    """An input or output of the source model."""

    name: str
    value: Node | Array
    dtype: str
    shape: Numbers
    """The shape for a batch of one."""
    batch_axis: int = 0


class Network(NamedTuple):
    """What a front end returns. Every node can be reached from the outputs."""

    inputs: tuple[Terminal, ...]
    outputs: tuple[Terminal, ...]
    tensors: Mapping[str, Node] = {}
    """The source model's own tensors, by the names that cut the model at them."""


def check_size(shape: Iterable[int]) -> Numbers:
    """Returns the shape as plain ints, or refuses it if it is negative or too large."""
    sizes = tuple(map(int, shape))
    if any(size < 0 for size in sizes):
        raise Unsupported(f"its result would have shape {sizes}; is the input too small?")
    if math.prod(sizes) > MAX_SOURCE_ELEMENTS:
        raise Unsupported(f"a tensor of shape {sizes} is past the limit of {MAX_SOURCE_ELEMENTS:,} elements")
    return sizes


def input_node(name: str, shape: Iterable[int]) -> Node:
    try:
        return Node(Primitive.INPUT, (), tuple(shape), name=name)
    except Unsupported as error:
        raise BitdialError(f"input {name!r}: {error}") from error


def ancestors(values: Iterable[object]) -> list[Node]:
    """Returns the nodes among `values` and all that they depend on, in the order that they were made."""
    found = {value for value in values if isinstance(value, Node)}
    waiting = list(found)
    while waiting:
        fresh = set(waiting.pop().variables) - found
        found |= fresh
        waiting.extend(fresh)
    return sorted(found, key=lambda node: node.serial)


def label(values: Iterable[object], name: str, kind: str, call: str = "") -> None:
    """Gives a name and a kind to the new nodes that one operator of the source model has become."""
    waiting = [value for value in values if isinstance(value, Node)]
    while waiting:
        node = waiting.pop()
        if not node.name:
            node.name, node.kind, node.call = name, kind, call
            waiting.extend([*node.variables, node.host_form] if node.host_form else node.variables)


def refused(operands: Iterable[object], shape: Sequence[object] | None, reason: str) -> Node:
    """Returns a node that stands for the result of an operator that cannot be imported."""
    variables = tuple(each for each in operands if isinstance(each, Node))
    sizes = tuple(size for size in shape or () if isinstance(size, int))
    known = shape is not None and len(sizes) == len(shape) and 0 < math.prod(sizes) <= MAX_SOURCE_ELEMENTS
    return Node(Primitive.REFUSED, variables, sizes if known else (1,), reason=reason, shapeless=not known)


def constant(value: Any, what: str) -> Array:
    """Returns an operand as an array, and refuses it unless it is constant and finite."""
    if isinstance(value, Node):
        raise Unsupported(f"its {what} must be constant, but depends on the input; store it in the model")
    array = np.asarray(value)
    if not np.isfinite(array).all():
        found = "NaN" if np.isnan(array).any() else "infinity"
        raise Unsupported(f"there is {found} in its {what}; the checkpoint is damaged, or training diverged")
    return array


def axis_of(x: Node | Array, axis: int) -> int:
    """Returns an axis of `x` as a number that is not negative."""
    if not -x.ndim <= axis < x.ndim:
        raise Unsupported(f"shape {x.shape} has no axis {axis}")
    return int(axis) % x.ndim


def elementwise(op: str, *operands: Operand) -> Any:
    """Applies an elementwise operation. Returns a node, or an array if every operand is constant."""
    values = [each if isinstance(each, Node) else np.asarray(each, np.float32) for each in operands]
    arrays = [each for each in values if not isinstance(each, Node)]
    if len(arrays) == len(values):
        return compute(op, arrays)
    if op == "add" and arrays and np.isneginf(arrays[0]).any() and not np.isneginf(arrays[0]).all():
        # It is an attention mask. Anything but a softmax refuses it later.
        return elementwise(op, *(each if isinstance(each, Node) else each.clip(LOWEST) for each in values))
    for array in arrays:
        if op in ("add", "sub", "mul", "div") or np.isnan(array).any():
            constant(array, "operand")
    if op == "div" and not isinstance(values[1], Node) and not values[1].all():
        raise Unsupported("it divides by zero")
    shape = result_shape(op, [each.shape for each in values])
    if not all(shape):
        raise Unsupported(
            "one of its operands is empty for a single sample; the core runs each sample alone, so move any "
            "slicing along the batch axis out of the model"
        )
    values = [reshape(each, (1,) * (len(shape) - each.ndim) + each.shape) for each in values]  # type: ignore[type-var]
    if merged := _as_function(op, values, shape):
        return merged
    if op == "sub":
        return elementwise("add", values[0], -values[1])
    if op == "div" and not isinstance(values[1], Node):
        return elementwise("mul", values[0], 1 / values[1])
    return Node(op, tuple(values), shape)


def _as_function(op: str, values: Sequence[Node | Array], shape: Numbers) -> Node | None:
    """Returns the operation as a single `FUNCTION` node, or None if that is not possible.

    It is possible if each constant is one number, and all other operands are functions of the same node.
    """
    if any(
        each.shape != shape if isinstance(each, Node) else (each != each.flat[0]).any() for each in values
    ):
        return None
    lines = [_lineage(each) for each in values if isinstance(each, Node)]
    root = next((node for node in lines[0] if all(node in line for line in lines[1:])), None)
    if root is None:
        return None
    terms: tuple[Term, ...] = ()
    places = {root: 0}
    # Collect the terms of every function between the root and an operand, renumbering their operands.
    for line in lines:
        for node in reversed(line[: line.index(root)]):
            if node not in places:
                start, argument = len(terms), places[node.variables[0]]
                for name, operands in node.function.terms:
                    moved = ((n + start if n else argument) if isinstance(n, int) else n for n in operands)
                    terms += (Term(name, tuple(moved)),)
                places[node] = len(terms)
    if len(terms) > MAX_TERMS:
        return None
    last = Term(op, tuple(places[each] if isinstance(each, Node) else float(each.flat[0]) for each in values))
    return Node(Primitive.FUNCTION, (root,), shape, function=Function((*terms, last)))


def affine_form(node: Node) -> Affine | None:
    """Returns the gain and the offset of a `FUNCTION` that is one step of arithmetic with a number."""
    match node.function.terms:
        case [Term("add", (int(), float(number)) | (float(number), int()))]:
            return Affine(1.0, number)
        case [Term("sub", (int(), float(number)))]:
            return Affine(1.0, -number)
        case [Term("sub", (float(number), int()))]:
            return Affine(-1.0, number)
        case [Term("mul", (int(), float(number)) | (float(number), int()))]:
            return Affine(number, 0.0)
        case [Term("div", (int(), float(number)))]:
            return Affine(1 / number, 0.0)
    return None


def _lineage(node: Node) -> list[Node]:
    """Returns the node, the node that it is an elementwise function of, and so on back."""
    line = [node]
    while line[-1].op == Primitive.FUNCTION and len(line) < MAX_TERMS:
        line.append(line[-1].variables[0])
    return line


def _rounding(qparams: QParams) -> Function:
    """Returns the function that rounds to the nearest value that has an int8 code."""
    low, high = -128.0 - qparams.zero_point, 127.0 - qparams.zero_point
    return Function(
        (
            Term("div", (0, qparams.scale)),
            Term("round", (1,)),
            Term("maximum", (2, low)),
            Term("minimum", (3, high)),
            Term("mul", (4, qparams.scale)),
        )
    )


def fake_quantize(x: Node, qparams: QParams) -> Node:
    """Returns `x` rounded to values that have an int8 code. They stay real numbers."""
    return (
        x
        if x.qparams == qparams
        else Node(Primitive.FUNCTION, (x,), x.shape, function=_rounding(qparams), qparams=qparams)
    )


def _move(op: str, sources: Sequence[Node | Array], numbers: Iterable[int], shape: Iterable[int]) -> Any:
    """Applies an operation that only moves elements. Constants and empty results are computed at once."""
    sizes = check_size(shape)
    arrays = [source for source in sources if not isinstance(source, Node)]
    if len(arrays) == len(sources):
        return MOVEMENTS[op](arrays, tuple(map(int, numbers)))
    return Node(op, tuple(sources), sizes, tuple(map(int, numbers))) if all(sizes) else np.zeros(sizes)


def reshape[Value: (Node, Array)](x: Value, shape: Iterable[int]) -> Value:
    sizes = np.broadcast_to(False, x.shape).reshape(tuple(map(int, shape))).shape
    return x if sizes == x.shape else _move("reshape", [x], sizes, sizes)


def transpose[Value: (Node, Array)](x: Value, order: Iterable[int]) -> Value:
    axes = [axis_of(x, axis) for axis in order]
    shape = np.broadcast_to(False, x.shape).transpose(axes).shape
    return x if axes == sorted(axes) else _move("transpose", [x], axes, shape)


def take[Value: (Node, Array)](x: Value, indices: Any, axis: int) -> Value:
    """Selects indices along an axis, like `numpy.take`."""
    axis = axis_of(x, axis)
    index: Array = constant(indices, "index")
    flat: Array = np.arange(x.shape[axis])[index.astype(np.intp).ravel()]
    before: Numbers = x.shape[:axis]
    after: Numbers = x.shape[axis + 1 :]
    if not np.array_equal(flat, np.arange(x.shape[axis])):
        x = _move("take", [x], itertools.chain([axis], flat), (*before, len(flat), *after))
    return reshape(x, (*before, *index.shape, *after))


def concat(values: Sequence[Node | Array], axis: int) -> Any:
    values = [value for value in values if value.size] or values[:1]
    axis = axis_of(values[0], axis)
    if len({value.shape[:axis] + value.shape[axis + 1 :] for value in values}) > 1:
        raise Unsupported(f"shapes {', '.join(str(value.shape) for value in values)} cannot be joined")
    shape = list(values[0].shape)
    shape[axis] = sum(value.shape[axis] for value in values)
    return values[0] if len(values) == 1 else _move("concat", values, [axis], shape)


def along(op: str, x: Node, axes: Iterable[int], keep: bool = True) -> Node:
    """Applies one of the host's operations along some axes. `keep` says whether a reduced axis stays."""
    numbers = tuple(sorted({axis_of(x, axis) for axis in axes}))
    if op not in ("sum", "mean", "max", "argmax"):
        return Node(op, (x,), x.shape, numbers)
    shape = tuple(1 if axis in numbers else size for axis, size in enumerate(x.shape))
    y = x if shape == x.shape and op != "argmax" else Node(op, (x,), shape, numbers)
    return y if keep else reshape(y, (size for axis, size in enumerate(shape) if axis not in numbers))
