"""Writes a model's prelude as C: the embedding lookups and masks that make the core's inputs.

Each value becomes a function that computes one of its elements from the user's arrays. So the prelude needs
no memory, and the driver takes each element as it writes it.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from bitdial_spec.host.operations import result_shape
from bitdial_spec.model.boundary import Boundary, Prelude, Step

FORMULAS = {
    "add": "a + b",
    "sub": "a - b",
    "mul": "a * b",
    "div": "a / b",
    "maximum": "a > b ? a : b",
    "minimum": "a < b ? a : b",
    "gt": "a > b",
    "ge": "a >= b",
    "eq": "a == b",
    "where": "a != 0 ? b : c",
    "abs": "a < 0 ? -a : a",
    "sign": "(a > 0) - (a < 0)",
    "trunc": "a > -1e9f && a < 1e9f ? (float)(int32_t)a : a",
}
"""The operations on single elements that need no C library."""
SUPPORTED = {*FORMULAS, "reshape", "transpose", "concat", "take", "lookup", "cumsum"}

type Shape = tuple[int, ...]


def unsupported(prelude: Prelude) -> list[str]:
    """Returns the operations that keep a prelude from being written as C."""
    return [op for op in dict.fromkeys(step.op for step in prelude.steps) if op not in SUPPORTED]


def constant_bytes(prelude: Prelude) -> bytes:
    """Returns the prelude's constants as little-endian floats, one after another."""
    return b"".join(array.astype("<f4").tobytes() for array in prelude.constants.values())


def prelude_source(boundary: Boundary, prelude: Prelude, name: str) -> list[str]:
    """Returns the lines that define `<name>_write_arguments`, and the functions that it needs."""
    return _Writer(prelude, name).write(boundary)


class _Writer:
    def __init__(self, prelude: Prelude, name: str) -> None:
        self.prelude, self.name = prelude, name
        self.shapes: dict[str, Shape] = {}
        self.functions: dict[str, str] = {}
        self.lines: list[str] = []
        self.types = [
            "float" if np.dtype(each.dtype).kind == "f" else "int32_t" for each in prelude.arguments
        ]

    def write(self, boundary: Boundary) -> list[str]:
        prelude, name = self.prelude, self.name
        first = 0
        for value, array in prelude.constants.items():
            self._define(value, array.shape, f"return bitdial_float_at({name}_constants, {first}u + i);")
            first += array.size
        for index, (each, kind) in enumerate(zip(prelude.arguments, self.types, strict=True)):
            pointer = f"(const {kind} *)((const void *const *)arrays)[{index}]"
            self._define(each.name, (1, *each.shape), f"return (float)({pointer})[i];")
        for step in prelude.steps:
            shape = result_shape(step.op, [self.shapes[source] for source in step.sources], step.numbers)
            self._define(step.target, shape, *self._body(step, shape))

        parameters = ", ".join(f"const {kind} *argument_{index}" for index, kind in enumerate(self.types))
        arrays = ", ".join(f"argument_{index}" for index in range(len(self.types)))
        body = [f"const void *const arrays[] = {{{arrays}}};", "bitdial_result result = BITDIAL_OK;"]
        for table, ids in (step.sources for step in prelude.steps if step.op == "lookup"):
            limits = f"{math.prod(self.shapes[ids])}u, {self.shapes[table][0]}u"
            body.append(
                f"if (!result) result = bitdial_check_ids(model, {self.functions[ids]}, arrays, {limits});"
            )
        for index, port in enumerate(boundary.inputs):
            source = f"{self.functions[port.name]}, arrays, {math.prod(port.shape)}u"
            body.append(f"if (!result) result = bitdial_write_from(model, {index}, sample, {source});")
        signature = (
            f"bitdial_result {name}_write_arguments(bitdial_model *model, unsigned sample, {parameters})"
        )
        return [*self.lines, *_function(signature, [*body, "return result;"])]

    def _define(self, value: str, shape: Shape, *body: str) -> None:
        self.shapes[value], self.functions[value] = shape, f"{self.name}_value_{len(self.lines)}"
        signature = f"float {self.functions[value]}(const void *arrays, uint32_t i)"
        self.lines += _function(signature, ["(void)arrays, (void)i;", *body])

    def _at(self, value: str, index: str) -> str:
        return f"{self.functions[value]}(arrays, {index})"

    def _body(self, step: Step, shape: Shape) -> list[str]:
        """Returns the statements that compute element `i` of a step's target, which has `shape`."""
        source, numbers = step.sources[0], step.numbers
        if step.op in FORMULAS:
            indices = (_index(shape, _strides(self.shapes[value], len(shape))) for value in step.sources)
            operands = (
                f"const float {letter} = {self._at(value, index)};"
                for letter, value, index in zip("abc", step.sources, indices, strict=False)
            )
            # `volatile` keeps the compiler from fusing a product with a sum, which would round differently.
            return [*operands, f"const volatile float y = (float)({FORMULAS[step.op]});", "return y;"]
        if step.op == "reshape":
            return [f"return {self._at(source, 'i')};"]
        if step.op == "transpose":
            strides = _strides(self.shapes[source], len(shape))
            return [f"return {self._at(source, _index(shape, [strides[axis] for axis in numbers]))};"]
        if step.op == "lookup":
            row = math.prod(self.shapes[source][1:])
            index = f"(uint32_t){self._at(step.sources[1], f'i / {row}u')} * {row}u + i % {row}u"
            return [f"return {self._at(source, index)};"]
        return self._along_axis(step, shape, numbers[0] % len(shape))

    def _along_axis(self, step: Step, shape: Shape, axis: int) -> list[str]:
        """Returns the statements for an operation along one axis, on which element `i` has the place `k`."""
        inner, source = math.prod(shape[axis + 1 :]), step.sources[0]

        def element(value: str, place: str) -> str:
            outer = f"i / {inner * shape[axis]}u * {self.shapes[value][axis]}u"
            return self._at(value, f"({outer} + {place}) * {inner}u + i % {inner}u")

        lines = [f"const uint32_t k = i / {inner}u % {shape[axis]}u;"]
        if step.op == "take":
            places = ", ".join(str(place % self.shapes[source][axis]) for place in step.numbers[1:])
            return [
                *lines,
                f"static const uint32_t places[] = {{{places}}};",
                f"return {element(source, 'places[k]')};",
            ]
        if step.op == "cumsum":
            loop = f"for (uint32_t j = 0; j <= k; ++j) y += {element(source, 'j')};"
            return [*lines, "float y = 0;", loop, "return y;"]
        edges = itertools.pairwise(
            [0, *itertools.accumulate(self.shapes[each][axis] for each in step.sources)]
        )
        for value, (start, end) in zip(step.sources, edges, strict=True):
            condition = f"if (k < {end}u) " if end < shape[axis] else ""
            lines.append(f"{condition}return {element(value, f'k - {start}u')};")
        return lines


def _function(signature: str, body: Sequence[str]) -> list[str]:
    return [f"static inline {signature} {{", *(f"    {line}" for line in body), "}", ""]


def _strides(shape: Shape, rank: int) -> list[int]:
    """Returns an array's stride along each of `rank` axes, which is 0 where it is broadcast."""
    shape = (1,) * (rank - len(shape)) + shape
    return [math.prod(shape[axis + 1 :]) * (size > 1) for axis, size in enumerate(shape)]


def _index(shape: Shape, strides: Sequence[int]) -> str:
    """Returns the index that these strides give to element `i` of an array of `shape`."""
    own = _strides(shape, len(shape))
    terms = [
        f"i / {step}u % {size}u * {to}u"
        for size, step, to in zip(shape, own, strides, strict=True)
        if step and to
    ]
    return "i" if own == list(strides) else " + ".join(terms) or "0"
