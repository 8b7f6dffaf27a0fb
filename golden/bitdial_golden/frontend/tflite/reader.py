"""Reads a TFLite file into the primitives of `ir`.

Every tensor is carried as real values. A quantized one is rounded where it is made, so it keeps its scale.
"""

import logging
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bitdial_spec.errors import BitdialError
from bitdial_spec.host.operations import Numbers

from ..cutting import check_names
from ..file_batches import batch_sizes, read_batched, sample_shape, with_layouts
from ..interpret import interpret
from ..ir import UNKNOWN_OPERATOR, Network, Node, Terminal, Unsupported, input_node, label, refused, reshape
from ..lower.draft import Names
from ..ops import quantized
from ..ops.quantized import Coded, ElementQParams
from . import indexing
from .call import TfliteCall
from .file import DAMAGE, Operator, Signature, Subgraph, Tensor, TfliteFile, open_tflite
from .operators import OPERATORS, with_activation
from .tensors import coding_of, stored_elements, user_type

log = logging.getLogger(__name__)

DEFAULT_SIGNATURE = "serving_default"
COMPILED_FOR = {"ethos-u": "an Ethos-U by Vela", "edgetpu-custom-op": "an Edge TPU"}
"""By the custom operator that a compiler leaves, what it has compiled the model for."""
CALLS = frozenset(["STABLEHLO_COMPOSITE", "IF"])


class _Entry(NamedTuple):
    """The part of a file that is imported."""

    graph: Subgraph
    names: list[str]
    """A short and unique name for each tensor."""
    inputs: list[int]
    outputs: list[int]


def read_tflite(path: Path, example: Sequence[Any] | None, outputs: Sequence[str]) -> Network:
    file = open_tflite(path)
    entry = _choose_entry(file, outputs)
    if not entry.inputs:
        raise BitdialError(f"none of the outputs of {path} depends on an input")
    if example is not None and len(example) < len(entry.inputs):
        names = ", ".join(entry.names[index] for index in entry.inputs)
        raise BitdialError(
            f"{path} has {len(entry.inputs)} inputs ({names}), but the data has {len(example)}"
        )
    first = entry.graph.tensors[entry.inputs[0]]
    batch = first.shape[0] if len(first.shape) > 1 and first.signature[0] > 1 else 1
    shapes = [
        _input_shape(entry.names[index], entry.graph.tensors[index], batch, given)
        for index, given in zip(entry.inputs, example or [None] * len(entry.inputs), strict=False)
    ]
    # TFLite runs a file with a batch of one unless it states another, so only such a batch is checked.
    batched = read_batched(lambda count: _network(file, entry, shapes, count, 1), batch_sizes(batch, shapes))
    return with_layouts(_network(file, entry, shapes, 1, batch), batched)


def _choose_entry(file: TfliteFile, outputs: Sequence[str]) -> _Entry:
    """Returns the default signature, or else the first that has all the tensors in `outputs`."""
    signatures = sorted(file.signatures, key=lambda each: (each.key != DEFAULT_SIGNATURE, each.subgraph))
    signatures = list({each.subgraph: each for each in signatures[::-1]}.values())[::-1]
    named = [(each, *_names(file, each)) for each in signatures or [Signature("", 0, {}, {})]]
    signature, names, known = max(named, key=lambda each: sum(name in each[2] for name in outputs))
    check_names(outputs, known, "tensor or signature")
    if len(named) > 1 and not outputs:
        keys = ", ".join(each.key for each in signatures[1:])
        log.info(f"Reading the signature {signature.key}. --outputs chooses another: {keys:.200}")
    file.check_size(signature.subgraph)
    graph = file.subgraphs[signature.subgraph]
    results = [index for name in outputs for index in known[name]] or list(graph.outputs)
    read = {index for operator in _needed(graph, results) for index in operator.inputs}.union(results)
    return _Entry(graph, names, [index for index in graph.inputs if index in read or not outputs], results)


def _names(file: TfliteFile, signature: Signature) -> tuple[list[str], dict[str, Numbers]]:
    """Returns each tensor's short name, and the tensors that each name in `outputs` would stand for."""
    graph, unique = file.subgraphs[signature.subgraph], Names()
    names = signature.outputs | signature.inputs
    # A fused operator's result has all the original names, joined by semicolons.
    parts = [list(filter(None, tensor.name.split(";"))) or [tensor.name] for tensor in graph.tensors]
    made = [index for operator in graph.operators for index in operator.outputs]
    order = dict.fromkeys([*graph.inputs, *graph.outputs, *made, *range(len(parts))])
    short = {index: unique.claim(names.get(index) or parts[index][0]) for index in order}
    known: dict[str, Numbers] = {signature.key: graph.outputs}
    known |= {part: (index,) for index in made for part in parts[index]}
    known |= {graph.tensors[index].name: (index,) for index in made}
    known |= {short[index]: (index,) for index in made}
    return [short[index] for index in range(len(parts))], known


def _needed(graph: Subgraph, results: Collection[int]) -> list[Operator]:
    """Returns the operators that these tensors depend on, in the file's order."""
    wanted, needed = set(results), []
    for operator in reversed(graph.operators):
        if wanted.intersection(operator.outputs):
            wanted.update(operator.inputs)
            needed.append(operator)
    return needed[::-1]


def _has_batch_axis(tensor: Tensor, batch: int) -> bool:
    return len(tensor.shape) > 1 and (tensor.shape[0] == batch or tensor.signature[0] < 0)


def _input_shape(name: str, tensor: Tensor, batch: int, given: Any) -> Numbers:
    """Returns an input's shape for a batch of one. An input without a batch axis is given one."""
    declared: list[int | str] = [
        "" if open_size < 0 and (size == 1 or given is not None) else size
        for size, open_size in zip(tensor.shape, tensor.signature, strict=True)
    ]
    if not _has_batch_axis(tensor, batch):
        if batch > 1:
            raise BitdialError(
                f"input {name!r} lacks the first input's batch of {batch}; convert with a batch of 1"
            )
        declared.insert(0, 1)
    shape = sample_shape(name, declared, given)
    if not all(shape):
        raise BitdialError(f"input {name!r} is empty")
    return shape


def _network(
    file: TfliteFile, entry: _Entry, shapes: Sequence[Numbers], count: int, built_in: int
) -> Network:
    """Reads the file for a batch of `count`. `built_in` is a batch size to take out of its constants."""
    graph, names, *_ = entry
    reader = _Reader(file, graph, names, built_in)
    inputs, outputs = [], []
    value: Any
    try:
        for index, shape in zip(entry.inputs, shapes, strict=True):
            tensor, node = graph.tensors[index], input_node(names[index], (count, *shape[1:]))
            inputs.append(Terminal(node.name, node, user_type(tensor), node.shape))
            value = node if node.ndim == len(tensor.shape) else reshape(node, shape[1:])
            coding = coding_of(tensor, value)
            reader.values[index] = quantized.dequantize(value, coding) if coding else value
            label([reader.values[index]], node.name, "input")
        unbatched = inputs[0].value.ndim > len(graph.tensors[entry.inputs[0]].shape)
        for index, value in zip(entry.outputs, reader.read(entry.outputs), strict=True):
            tensor = graph.tensors[index]
            dtype = "float32" if isinstance(value, Node) and value.shapeless else user_type(tensor)
            if coding := coding_of(tensor, value):
                if index not in graph.outputs:
                    dtype = "float32"  # The user does not know an inner tensor's scale.
                elif isinstance(value, Node):
                    value = quantized.plain(Coded(value, coding))
                else:
                    value = quantized.quantize(value, coding)
            if unbatched and value.shape[:1] != (1,):
                value = reshape(value, (1, *value.shape))
            label([value], names[index], "output")
            outputs.append(Terminal(names[index], value, dtype, ()))
    except (Unsupported, *DAMAGE) as error:
        raise BitdialError(f"{file.path}: cannot import {names[index]!r:.100}: {error}") from error
    tensors = {names[index]: value for index, value in reader.values.items() if isinstance(value, Node)}
    return Network(tuple(inputs), tuple(outputs), tensors)


class _Reader:
    """Converts a subgraph's operators in order, and keeps their results by the tensor's index."""

    def __init__(self, file: TfliteFile, graph: Subgraph, names: Sequence[str], built_in: int) -> None:
        self.file, self.graph, self.names, self.built_in = file, graph, names, built_in
        self.values: dict[int, Any] = {-1: None}
        self.qparams: dict[int, ElementQParams] = {}
        self.phases: dict[Node, tuple[Node, Numbers]] = {}
        made = (index for each in graph.operators if each.kind != "DENSIFY" for index in each.outputs)
        self.keeps_codes = any(graph.tensors[index].scale.any() for index in made)
        """If only the weights are quantized, they are rounded again together with the activations."""

    def read(self, results: Sequence[int]) -> list[Any]:
        """Returns these tensors' values. An operator that cannot be imported becomes a refused node."""
        for operator in _needed(self.graph, results):
            try:
                with np.errstate(all="ignore"):
                    values = self._convert(operator)
            except (Unsupported, ArithmeticError, *DAMAGE) as error:
                reason = str(error) if isinstance(error, Unsupported) else f"it is malformed ({error})"
                operands = [self.values.get(index) for index in operator.inputs]
                values = [refused(operands, self._known_shape(index), reason) for index in operator.outputs]
            first = operator.outputs[0]
            label(values, self.names[first], operator.kind, str(first))
            self.values |= zip(operator.outputs, values, strict=True)
        return list(map(self._value, results))

    def _known_shape(self, index: int) -> Numbers | None:
        tensor = self.graph.tensors[index]
        is_fixed = self.built_in == 1 and min(tensor.signature[1:], default=0) >= 0
        return tensor.shape if tensor.shape and is_fixed else None

    def _value(self, index: int) -> Any:
        if index not in self.values:
            tensor = self.graph.tensors[index]
            if tensor.is_state:
                raise Unsupported(f"it keeps state in {tensor.name!r:.100}; make that an input and an output")
            if tensor.contents is None and all(tensor.shape):
                raise BitdialError(
                    f"{self.file.path} is damaged: {tensor.name!r:.100} is read before it is made"
                )
            value = stored_elements(tensor)
            if coding := coding_of(tensor, value):
                if self.keeps_codes:
                    self.qparams[index] = quantized.element_qparams(coding, value.shape)
                value = quantized.dequantize(value, coding)
            self.values[index] = value
        return self.values[index]

    def _convert(self, operator: Operator) -> list[Any]:
        kind, tensors = operator.kind, self.graph.tensors
        if operator.custom or (kind not in OPERATORS and kind not in CALLS):
            raise Unsupported(_unknown(operator))
        operands = list(map(self._value, operator.inputs))
        if any(isinstance(each, Node) and each.shapeless for each in operands):
            raise Unsupported("")
        call = TfliteCall(
            operands,
            [None if index < 0 else tensors[index] for index in operator.inputs],
            [self.qparams.get(index) for index in operator.inputs],
            [tensors[index] for index in operator.outputs],
            operator.options,
            self.built_in,
            self.phases,
        )
        found = (
            self._inline(operator, call) if kind in CALLS else with_activation(call, OPERATORS[kind](call))
        )
        results = found if isinstance(found, list) else [found]
        if kind in ("DEQUANTIZE", "DENSIFY"):
            self.qparams[operator.outputs[0]] = call.qparams[0]
        if not any(isinstance(each, Node) for each in operands):
            results = [next(interpret([each], {})) if isinstance(each, Node) else each for each in results]
        pairs = zip(results, call.results, strict=True)
        return [
            _stored(value, tensor, kind in indexing.OPERATORS and _only_moves(call, tensor))
            for value, tensor in pairs
        ]

    def _inline(self, operator: Operator, call: TfliteCall) -> list[Any]:
        """Reads in an operator's place its decomposition, or the branch that a constant condition chooses."""
        operands, choice = call.operands, 0
        if operator.kind == "IF":
            if isinstance(call[0], Node):
                raise Unsupported("its condition depends on the input; stop before it with --outputs")
            operands, choice = operands[1:], int(bool(call[0]))
        graph = self.file.subgraphs[operator.subgraphs[choice]]
        inner = _Reader(
            self.file, graph, [self.names[operator.outputs[0]]] * len(graph.tensors), self.built_in
        )
        inner.values |= zip(graph.inputs, operands, strict=True)
        inner.qparams |= zip(graph.inputs, call.qparams[len(call.operands) - len(operands) :], strict=True)
        return inner.read(graph.outputs)


def _unknown(operator: Operator) -> str:
    """Returns the reason for refusing an operator that has no converter."""
    if not operator.custom:
        return UNKNOWN_OPERATOR
    if target := COMPILED_FOR.get(operator.kind):
        return f"the file has been compiled for {target}; give the one from before that step"
    origin = "one of TensorFlow's own operators" if operator.kind.startswith("Flex") else "a custom operator"
    return f"it is {origin}, whose code is not in the file; replace it, or stop before it with --outputs"


def _only_moves(call: TfliteCall, result: Tensor) -> bool:
    """Returns whether an operator moves only activations that have the result's codes already."""
    alike = [
        isinstance(operand, Node)
        and np.array_equal(tensor.scale, result.scale)
        and np.array_equal(tensor.zero_point, result.zero_point)
        for operand, tensor in zip(call.operands, call.tensors, strict=True)
        if tensor and tensor.dtype == result.dtype
    ]
    return bool(alike) and all(alike) and not call.option("FusedActivationFunction")


def _stored(value: Any, tensor: Tensor, is_rounded: bool) -> Any:
    """Returns an operator's result as its tensor holds it: rounded if that is quantized."""
    dtype = user_type(tensor)
    if isinstance(value, Node):
        coding = coding_of(tensor, value)
        return quantized.rounded(value, coding) if coding and not is_rounded else value
    value = np.asarray(value)
    if coding := coding_of(tensor, value):
        return quantized.dequantize(quantized.quantize(value, coding), coding)
    return value.astype(dtype, copy=False)
