"""Reads an ONNX graph into the primitives of `ir`.

Whatever is constant, including arithmetic on shapes, is computed by onnx's own evaluator.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from bitdial_spec.errors import BitdialError
from bitdial_spec.host.operations import Array, Numbers

from ..file_batches import batch_sizes, read_batched, with_layouts
from ..ir import (
    UNKNOWN_OPERATOR,
    Network,
    Node,
    Terminal,
    Unsupported,
    check_size,
    input_node,
    label,
    refused,
)
from ..ops.quantized import Coded, plain, real
from . import qdq
from .file import OnnxFile, dimensions, open_onnx, opset_of, read_tensor
from .operators import OPERATORS, OnnxCall

MOVES_CODES = frozenset(
    "Identity Reshape Transpose Flatten Squeeze Unsqueeze Slice Split Gather Concat Tile Expand "
    "DepthToSpace SpaceToDepth MaxPool GlobalMaxPool".split()
)
"""The operators that give the same result whether they are applied before or after dequantizing."""
CONTRIBUTED = frozenset(["QuantizeLinear", "DequantizeLinear", "Gelu", "QuickGelu", "FastGelu", "BiasGelu"])
"""The supported operators of the com.microsoft domain."""


def read_onnx(
    source: Path | onnx.ModelProto, example: Sequence[Any] | None, outputs: Sequence[str]
) -> Network:
    file = open_onnx(source, example, outputs)
    counts = batch_sizes(file.batch, [tuple(map(int, dimensions(value))) for value in file.inputs])
    batched = read_batched(lambda count: _Reader(file, count).network(), counts)
    return with_layouts(_Reader(file, 1, batched).network(), batched)


def _user_type(dtype: np.dtype[Any]) -> str:
    """Returns the type of the user's array. Every floating-point type becomes float32."""
    return dtype.name if dtype.kind in "iub" else "float32"


class _Reader:
    """Converts a file's nodes in order for a batch of `count`, and keeps their results by name.

    `batched` is the same file read for a larger batch, which shows the axes that are 1 only by coincidence.
    """

    def __init__(self, file: OnnxFile, count: int, batched: Network | None = None) -> None:
        self.file, self.count, self.batched = file, count, batched
        graph = file.model.graph
        self.values: dict[str, Any] = {"": None, **file.initializers}
        self.types = {value.name: value for value in (*graph.input, *graph.value_info, *graph.output)}
        self.weight_qparams: dict[str, tuple[Array, Array]] = {}
        """For each dequantized constant, the scale and the zero point of every element."""
        self.inputs = [
            input_node(each.name, (count, *map(int, dimensions(each)[1:]))) for each in file.inputs
        ]
        self.values |= {node.name: node for node in self.inputs}
        self.read(graph.node)

    def network(self) -> Network:
        inputs = (
            Terminal(node.name, node, _user_type(self.dtype(node.name)), node.shape) for node in self.inputs
        )
        names = [value.name for value in self.file.model.graph.output]
        outputs = (Terminal(name, self._result(name), _user_type(self.dtype(name)), ()) for name in names)
        tensors = {
            name: real(value) for name, value in self.values.items() if isinstance(value, Node | Coded)
        }
        return Network(tuple(inputs), tuple(outputs), tensors)

    def _result(self, name: str) -> Node | Array:
        result = plain(self.value(name))
        if not isinstance(result, Node | np.ndarray | np.generic):
            raise BitdialError(f"{self.file.path}: output {name!r} is not a tensor")
        label([result], name, "QuantizeLinear")
        return result if isinstance(result, Node) else np.asarray(result)

    def value(self, name: str) -> Any:
        if name not in self.values:
            raise BitdialError(
                f"{self.file.path} is not a valid ONNX model: {name!r} is read before it is made"
            )
        return self.values[name]

    def dtype(self, name: str) -> np.dtype[Any]:
        kind = self.types[name].type.tensor_type.elem_type if name in self.types else 0
        return np.dtype(
            helper.tensor_dtype_to_np_dtype(kind) if kind in helper.get_all_tensor_dtypes() else np.float32
        )

    def read(self, nodes: Iterable[onnx.NodeProto]) -> None:
        """Converts nodes. One that cannot be imported becomes a refused node, and reading goes on."""
        for node in nodes:
            operands = [self.value(name) for name in node.input]
            try:
                results = self._convert(node, operands)
            except (Unsupported, ValueError, IndexError, TypeError, AttributeError, ArithmeticError) as error:
                reason = str(error) if isinstance(error, Unsupported) else f"it is malformed ({error})"
                results = [self._refused(name, operands, reason) for name in node.output]
            results = results if isinstance(results, list) else [results]
            # NumPy's arithmetic turns a 0-D array into a scalar, and converters know constants as arrays.
            results = [np.asarray(each) if isinstance(each, np.generic) else each for each in results]
            for name in node.output[len(results) :]:
                results.append(self._refused(name, operands, f"its extra output {name!r} cannot be computed"))
            # TensorFlow Lite names a fused node by joining all the original names with semicolons.
            title = (node.name or next(iter(node.output), "")).partition(";")[0] or node.op_type
            label(map(real, results), title, node.op_type, next(iter(node.output), ""))
            self.values |= {name: result for name, result in zip(node.output, results, strict=False) if name}

    def _refused(self, name: str, operands: list[Any], reason: str) -> Node:
        shape = dimensions(self.types[name]) if name in self.types else None
        return refused(map(real, operands), shape or None, reason)

    def _convert(self, node: onnx.NodeProto, operands: list[Any]) -> Any:
        op = node.op_type
        attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        standard = node.domain in ("", "ai.onnx") or (node.domain == "com.microsoft" and op in CONTRIBUTED)
        variable = any(isinstance(each, Node | Coded) for each in operands)
        if op.startswith(("QLinear", "DynamicQuantize", "QGemm")) or op.endswith("Integer"):
            raise Unsupported("integer operators are not read; quantize the model statically, in QDQ format")
        if not standard or op.startswith(("Random", "Bernoulli", "Multinomial", "Loop", "Scan")):
            raise Unsupported(UNKNOWN_OPERATOR)
        if op == "CastLike" and isinstance(operands[0], np.ndarray):
            return operands[0].astype(self.dtype(node.input[1]))
        if variable and op not in OPERATORS and op not in qdq.OPERATORS:
            raise Unsupported(UNKNOWN_OPERATOR)
        if any(isinstance(each, Node) and each.shapeless for each in operands):
            raise Unsupported("")
        if op == "If":
            branch = attributes["then_branch" if operands[0] else "else_branch"]
            self.values |= {each.name: read_tensor(each, self.file.path) for each in branch.initializer}
            self.types |= {each.name: each for each in branch.value_info}
            self.read(branch.node)
            return [self.value(each.name) for each in branch.output]
        if op == "Constant" and "value" in attributes:
            return read_tensor(attributes["value"], self.file.path)
        if not variable and op not in qdq.OPERATORS:
            return self._fold(node, operands)
        if op == "Squeeze" and all(each is None for each in operands[1:]):
            operands = [operands[0], self._squeezed_axes(node, operands[0])]
        batch = self.file.batch if self.count == 1 else 1  # A real batch is read as it is written.
        operand_qparams = [self.weight_qparams.get(name) for name in node.input]
        call = OnnxCall(
            operands, attributes, len(node.output), self.dtype(node.output[0]), operand_qparams, batch
        )
        call.operand_types = [
            each.dtype if isinstance(each, np.ndarray) else self.dtype(name)
            for name, each in zip(node.input, operands, strict=False)
        ]
        if op in qdq.OPERATORS:
            call.dtype = self.dtype(node.input[0]) if op == "DequantizeLinear" else call.dtype
            results = qdq.OPERATORS[op](call)
            if not variable and op == "DequantizeLinear" and (qparams := qdq.element_qparams(call)):
                self.weight_qparams[node.output[0]] = qparams
        else:
            unchanged = op in MOVES_CODES or (op == "Cast" and call.dtype == self.dtype(node.input[0]))
            results = qdq.through_codes(OPERATORS[op], call, unchanged)
        if unread := call.unread():
            raise Unsupported(f"attribute {', '.join(unread)} is not supported; export the model without it")
        return results

    def _squeezed_axes(self, node: onnx.NodeProto, x: Any) -> Array | None:
        """Returns the axes that a Squeeze without any removes from a real batch, or None if unknown."""
        source = self.batched.tensors.get(node.input[0]) if self.batched else None
        if not isinstance(source, Node) or source.ndim != real(x).ndim:
            return None
        return np.flatnonzero(np.equal(source.shape, 1))

    def _fold(self, node: onnx.NodeProto, operands: list[Any]) -> list[Any]:
        """Computes a constant node. If it moves quantized weights, their scales and zero points move too."""
        check_size(_folded_shape(node.op_type, operands))
        for name in self.types.keys() & node.output:
            check_size(size for size in dimensions(self.types[name]) if isinstance(size, int))
        results = self._evaluate(node, operands)
        if (
            node.input
            and (qparams := self.weight_qparams.get(node.input[0]))
            and node.op_type in MOVES_CODES - {"Concat"}
        ):
            scales, zero_points = (self._evaluate(node, [each, *operands[1:]]) for each in qparams)
            self.weight_qparams |= zip(node.output, zip(scales, zero_points, strict=True), strict=True)
        return results

    def _evaluate(self, node: onnx.NodeProto, operands: list[Any]) -> list[Any]:
        from onnx.reference import ReferenceEvaluator  # Slow to import, and most models never need it.

        if node.op_type == "Identity":
            return operands
        feeds = {name: value for name, value in zip(node.input, operands, strict=True) if name}
        inputs, outputs = (
            [helper.make_empty_tensor_value_info(name) for name in names] for names in (feeds, node.output)
        )
        try:
            graph = helper.make_graph([node], "constant", inputs, outputs)
            with np.errstate(all="ignore"):
                results = ReferenceEvaluator(graph, opsets={"": opset_of(self.file.model)}).run(None, feeds)
        except Exception as error:
            raise Unsupported(
                f"it is constant, but cannot be evaluated ({str(error).splitlines()[0]})"
            ) from error
        return [each if isinstance(each, list) else np.asarray(each) for each in results]


def _folded_shape(op: str, operands: list[Any]) -> Numbers:
    """Returns a shape as large as a constant node's result, for operators where shape inference may not know
    it.
    """
    match op:
        case "ConstantOfShape" | "Expand":
            return tuple(operands[-1])
        case "Tile":
            return (operands[0].size, *operands[1])
        case "Range":
            return (max(int((operands[1] - operands[0]) / (operands[2] or 1)), 0),)
    return ()
