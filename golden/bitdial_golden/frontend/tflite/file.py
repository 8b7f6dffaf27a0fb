"""Opens a TFLite file, and turns its flatbuffer into plain records.

A flatbuffer is read in place and carries no checksum, so every count and index is checked before it is used.
"""

import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tflite
from flatbuffers.number_types import Int32Flags

from bitdial_spec.errors import BitdialError
from bitdial_spec.host.operations import Array, Numbers
from bitdial_spec.limits import MAX_LAYERS, MAX_NODES, MAX_WEIGHTS, check_limit

SCHEMA_VERSION = 3
MAX_TFLITE_BYTES = 1 << 31
MAX_RANK = 16
MAX_NESTING = 16
"""How deeply subgraphs may call one another."""
MAX_REUSE = 8
"""Tables may share a name or a vector. All that is read may be this many times as large as the file."""
WEIGHTED = frozenset("CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV FULLY_CONNECTED BATCH_MATMUL".split())
DAMAGE = struct.error, ValueError, TypeError, IndexError, KeyError, AttributeError, OverflowError
"""What reading past the end of a flatbuffer, or through a wrong offset, raises."""
_BUILTIN_CODE_SLOT = 10


def enumeration(kind: type) -> dict[int, str]:
    """Returns the names of one of the schema's enumerations, by number."""
    return {number: name for name, number in vars(kind).items() if not name.startswith("_")}


_OPERATORS, _TYPES = enumeration(tflite.BuiltinOperator), enumeration(tflite.TensorType)
_OPTIONS, _MORE_OPTIONS = enumeration(tflite.BuiltinOptions), enumeration(tflite.BuiltinOptions2)


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    dtype: str
    """As NumPy names it, where NumPy has the type."""
    shape: Numbers
    signature: Numbers
    """The shape, with -1 for each size that is open. `shape` has only a placeholder there."""
    scale: Array
    """This and the zero point are empty if the tensor is not quantized."""
    zero_point: Array
    axis: int
    """The axis along which the scales lie, if there are several."""
    other_quantization: bool
    contents: Array | None
    """The stored bytes of a constant."""
    sparsity: Any
    is_state: bool


@dataclass(frozen=True, eq=False)
class Operator:
    kind: str
    custom: bool
    inputs: Numbers
    """Indices of tensors. An optional one that is left out is -1."""
    outputs: Numbers
    options: Any
    """The schema's table of options, or None."""
    subgraphs: Numbers
    """The indices of the subgraphs that may be read in its place."""


@dataclass(frozen=True, eq=False)
class Subgraph:
    tensors: list[Tensor]
    operators: list[Operator]
    inputs: Numbers
    outputs: Numbers


@dataclass(frozen=True)
class Signature:
    """An entry point, with its own names for a subgraph's inputs and outputs, by the tensor's index."""

    key: str
    subgraph: int
    inputs: dict[int, str]
    outputs: dict[int, str]


@dataclass(frozen=True)
class TfliteFile:
    path: Path
    subgraphs: list[Subgraph]
    signatures: list[Signature]

    def check_size(self, index: int) -> None:
        """Checks the limits for one subgraph. One that it calls counts again for each call."""
        known: dict[int, Array] = {}

        def size(index: int, depth: int) -> Array:
            if depth > MAX_NESTING:
                raise BitdialError(
                    f"{self.path} has subgraphs nested over {MAX_NESTING} deep, which is the limit"
                )
            if index not in known:
                graph = self.subgraphs[index]
                weights = sum(math.prod(each.shape) for each in graph.tensors if each.contents is not None)
                layers = sum(each.kind in WEIGHTED for each in graph.operators)
                called = (size(inner, depth + 1) for each in graph.operators for inner in each.subgraphs)
                known[index] = sum(called, np.array([len(graph.operators), layers, weights], object))
            return known[index]

        nodes, layers, weights = size(index, 0)
        check_limit(str(self.path), nodes, "nodes", MAX_NODES)
        check_limit(str(self.path), layers, "convolutions and matrix products", MAX_LAYERS)
        check_limit(str(self.path), weights, "weights", MAX_WEIGHTS)


def open_tflite(path: Path) -> TfliteFile:
    check_limit(str(path), path.stat().st_size, "bytes", MAX_TFLITE_BYTES)
    contents = path.read_bytes()
    if contents[4:8] != b"TFL3":
        raise BitdialError(f"{path} is not a TFLite model, or is damaged: it lacks the mark TFL3")
    try:
        return _Parser(path, contents).file()
    except DAMAGE as error:
        raise BitdialError(
            f"{path} is a TFLite model that is damaged or cut short ({error!s:.100})"
        ) from error


class _Parser:
    def __init__(self, path: Path, contents: bytes) -> None:
        self.path, self.contents = path, contents
        self.model = tflite.Model.GetRootAs(contents)
        self.allowance = MAX_REUSE * len(contents)

    def file(self) -> TfliteFile:
        model, name = self.model, str(self.path)
        if model.Version() != SCHEMA_VERSION:
            raise BitdialError(
                f"{name} has schema version {model.Version()}, and only {SCHEMA_VERSION} is read"
            )
        graphs = self._tables(model.Subgraphs, model.SubgraphsLength(), "subgraphs")
        if not graphs:
            raise ValueError("it has no graph")
        self._check_count(sum(graph.OperatorsLength() for graph in graphs), "nodes")
        self._check_count(sum(graph.TensorsLength() for graph in graphs), "tensors")
        codes = self._tables(model.OperatorCodes, model.OperatorCodesLength(), "kinds of operator")
        kinds = list(map(self._kind, codes))
        signatures = self._tables(model.SignatureDefs, model.SignatureDefsLength(), "signatures")
        subgraphs = [self._subgraph(graph, kinds) for graph in graphs]
        return TfliteFile(self.path, subgraphs, list(map(self._signature, signatures)))

    def _check_count(self, count: int, what: str) -> None:
        self._spend(4 * count)  # A count that the file has no room for is damage, and not a large model.
        check_limit(str(self.path), count, what, MAX_NODES)

    def _spend(self, size: int) -> None:
        self.allowance -= size
        if self.allowance < 0:
            raise ValueError("it claims more than it holds")

    def _tables(self, table: Callable[[int], Any], count: int, what: str) -> list[Any]:
        self._check_count(count, what)
        return list(map(table, range(count)))

    def _vector(self, vector: Array | int) -> Array:
        """Returns a vector as an array. The schema package gives 0 for one that is left out."""
        array = vector if isinstance(vector, np.ndarray) else np.zeros(0, np.int32)
        self._spend(array.nbytes)
        return array

    def _text(self, text: bytes | None) -> str:
        self._spend(len(text or b""))
        return (text or b"").decode(errors="replace")

    def _indices(self, vector: Array | int, count: int, least: int = 0) -> Numbers:
        return tuple(_index(each, count, least) for each in self._vector(vector).tolist())

    def _kind(self, code: Any) -> tuple[str, bool]:
        """Returns an operator's name, and whether it is a custom one."""
        # The larger of two fields counts. The package's own method ignores the newer one if it is small.
        number = max(code.DeprecatedBuiltinCode(), code._tab.GetSlot(_BUILTIN_CODE_SLOT, 0, Int32Flags))
        if number == tflite.BuiltinOperator.CUSTOM:
            return self._text(code.CustomCode()) or "CUSTOM", True
        return _OPERATORS.get(number, f"operator {number}"), False

    def _subgraph(self, graph: Any, kinds: list[tuple[str, bool]]) -> Subgraph:
        count = graph.TensorsLength()
        return Subgraph(
            [self._tensor(graph.Tensors(index), index) for index in range(count)],
            [
                self._operator(graph.Operators(index), kinds, count)
                for index in range(graph.OperatorsLength())
            ],
            self._indices(graph.InputsAsNumpy(), count),
            self._indices(graph.OutputsAsNumpy(), count),
        )

    def _tensor(self, tensor: Any, index: int) -> Tensor:
        shape = tuple(self._vector(tensor.ShapeAsNumpy()).tolist())
        if len(shape) > MAX_RANK or min(shape, default=0) < 0:
            raise ValueError(f"tensor {index} has shape {shape[:MAX_RANK]}")
        signature = tuple(self._vector(tensor.ShapeSignatureAsNumpy()).tolist())
        coding = tensor.Quantization()
        return Tensor(
            name=self._text(tensor.Name()) or f"tensor{index}",
            dtype=_TYPES.get(tensor.Type(), f"type {tensor.Type()}").lower(),
            shape=shape,
            signature=signature if len(signature) == len(shape) else shape,
            scale=self._vector(coding.ScaleAsNumpy() if coding else 0),
            zero_point=self._vector(coding.ZeroPointAsNumpy() if coding else 0),
            axis=coding.QuantizedDimension() if coding else 0,
            other_quantization=bool(coding and coding.DetailsType()),
            contents=self._buffer(tensor.Buffer()),
            sparsity=tensor.Sparsity(),
            is_state=tensor.IsVariable(),
        )

    def _buffer(self, index: int) -> Array | None:
        if not index:
            return None
        buffer = self.model.Buffers(_index(index, self.model.BuffersLength()))
        if buffer.Offset() > 1:  # The weights may follow the flatbuffer.
            return np.frombuffer(self.contents, np.uint8, buffer.Size(), buffer.Offset())
        return buffer.DataAsNumpy() if buffer.DataLength() else None

    def _operator(self, operator: Any, kinds: list[tuple[str, bool]], tensors: int) -> Operator:
        if operator.BuiltinOptions2Type():
            name, table = _MORE_OPTIONS.get(operator.BuiltinOptions2Type()), operator.BuiltinOptions2()
        else:
            name, table = _OPTIONS.get(operator.BuiltinOptionsType()), operator.BuiltinOptions()
        options = None
        if table and name and name != "NONE":
            options = getattr(tflite, name)()
            options.Init(table.Bytes, table.Pos)
        fields = "DecompositionSubgraphIndex", "ElseSubgraphIndex", "ThenSubgraphIndex"
        called = (getattr(options, field)() for field in fields if hasattr(options, field))
        kind, custom = kinds[operator.OpcodeIndex()]
        return Operator(
            kind=kind,
            custom=custom,
            inputs=self._indices(operator.InputsAsNumpy(), tensors, least=-1),
            outputs=self._indices(operator.OutputsAsNumpy(), tensors),
            options=options,
            subgraphs=tuple(_index(each, self.model.SubgraphsLength()) for each in called),
        )

    def _signature(self, signature: Any) -> Signature:
        inputs, outputs = (
            {each.TensorIndex(): self._text(each.Name()) for each in self._tables(table, count, "names")}
            for table, count in [
                (signature.Inputs, signature.InputsLength()),
                (signature.Outputs, signature.OutputsLength()),
            ]
        )
        subgraph = _index(signature.SubgraphIndex(), self.model.SubgraphsLength())
        return Signature(self._text(signature.SignatureKey()), subgraph, inputs, outputs)


def _index(index: int, count: int, least: int = 0) -> int:
    if not least <= index < count:
        raise IndexError(f"it refers to item {index} of {count}")
    return index
