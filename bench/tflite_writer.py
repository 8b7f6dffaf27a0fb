"""Writes an image classifier as an int8 TFLite file, so that Arm's Vela compiler can estimate its cycles.

The layers are the network's own. Its weights are rounded as TFLite's converter does, since Vela compresses
them. The scales, the biases and the side that is padded are not its own, since the cycles do not depend on
them, and every activation function but a ReLU is written as one lookup. The file computes nothing useful.
"""

import importlib
import itertools
from typing import Any

import flatbuffers
import numpy as np
from ethosu.vela.tflite.ActivationFunctionType import ActivationFunctionType
from ethosu.vela.tflite.BuiltinOperator import BuiltinOperator
from ethosu.vela.tflite.BuiltinOptions import BuiltinOptions
from ethosu.vela.tflite.Padding import Padding
from ethosu.vela.tflite.TensorType import TensorType

from bitdial_golden.graph import Graph
from bitdial_golden.graph.layers import AveragePool, Conv, Gate, MaxPool

ACTIVATION_SCALE, WEIGHT_SCALE = 0.05, 0.005
OPTIONS = {
    "CONV_2D": "Conv2DOptions",
    "DEPTHWISE_CONV_2D": "DepthwiseConv2DOptions",
    "MAX_POOL_2D": "Pool2DOptions",
    "AVERAGE_POOL_2D": "Pool2DOptions",
    "ADD": "AddOptions",
    "MUL": "MulOptions",
    "HARD_SWISH": "HardSwishOptions",
}


def encode(graph: Graph) -> bytes:
    file = _File()
    tensors = {name: file.tensor(name, (1, *shape)) for name, shape in graph.shapes.items()}
    for layer in graph.layers:
        finish, shape = layer.finish, graph.shapes[layer.target]
        if isinstance(layer, Gate):
            steps = [("MUL", [tensors[layer.gate]], {})]
        elif isinstance(layer, Conv | MaxPool | AveragePool):
            steps = [_sliding(file, layer, graph)]
        else:
            raise ValueError(f"layer {layer.name!r} is not a convolution, a pool or a gate")
        if finish.residual:
            steps.append(("ADD", [tensors[finish.residual]], {}))
        if finish.low == 0:
            steps[-1][2]["FusedActivationFunction"] = ActivationFunctionType.RELU
        if finish.function:
            steps.append(("HARD_SWISH", [], {}))
        between = [file.tensor(f"{layer.target}, before {kind}", (1, *shape)) for kind, _, _ in steps[1:]]
        chain = itertools.pairwise([tensors[layer.source], *between, tensors[layer.target]])
        for (kind, others, options), (source, target) in zip(steps, chain, strict=True):
            file.operator(kind, [source, *others], target, **options)
    ports = graph.boundary.inputs, graph.boundary.outputs
    return file.finish(*([tensors[port.tensor] for port in side] for side in ports))


def _sliding(
    file: _File, layer: Conv | MaxPool | AveragePool, graph: Graph
) -> tuple[str, list[int], dict[str, int]]:
    """Returns a layer's TFLite operator, the tensors of its weights and bias, and the operator's options."""
    window, (source, target) = layer.window, (graph.shapes[name] for name in (layer.source, layer.target))
    if isinstance(layer, Conv):
        kind, constants, options = _convolution(file, layer)
    else:
        kind, constants = "MAX_POOL_2D" if isinstance(layer, MaxPool) else "AVERAGE_POOL_2D", []
        options = dict(zip(("FilterHeight", "FilterWidth"), window.kernel, strict=True))
    same = target[0] == -(-source[0] // window.stride[0]) and any(window.pads)
    options |= dict(zip(("StrideH", "StrideW"), window.stride, strict=True))
    return kind, constants, options | {"Padding": Padding.SAME if same else Padding.VALID}


def _convolution(file: _File, layer: Conv) -> tuple[str, list[int], dict[str, int]]:
    largest = layer.weights.abs().amax((1, 2, 3), keepdim=True)
    weights = (127 * layer.weights / largest).nan_to_num().round().numpy().astype(np.int8)
    bias = np.ones(len(weights), np.int32)
    kind, options = "CONV_2D", {}
    if layer.groups > 1:
        kind, options, weights = "DEPTHWISE_CONV_2D", {"DepthMultiplier": 1}, weights.swapaxes(0, 3)
    constants = [
        file.tensor(f"{layer.name}, weights", weights.shape, weights, WEIGHT_SCALE),
        file.tensor(f"{layer.name}, bias", bias.shape, bias, WEIGHT_SCALE * ACTIVATION_SCALE),
    ]
    return kind, constants, options


class _File:
    """A TFLite flatbuffer under construction."""

    def __init__(self) -> None:
        self.builder = flatbuffers.Builder()
        self.buffers, self.tensors, self.operators = [self._table("Buffer")], [], []

    def tensor(self, name: str, shape: Any, data: Any = None, scale: float = ACTIVATION_SCALE) -> int:
        """Adds a tensor, and returns its index."""
        if data is not None:
            self.buffers.append(self._table("Buffer", Data=np.frombuffer(data.tobytes(), np.uint8)))
        qparams = self._table("QuantizationParameters", Scale=np.float32([scale]), ZeroPoint=np.int64([0]))
        fields = {
            "Name": self.builder.CreateString(name),
            "Shape": np.int32(shape),
            "Type": TensorType.INT8 if data is None or data.itemsize == 1 else TensorType.INT32,
            "Buffer": 0 if data is None else len(self.buffers) - 1,
        }
        self.tensors.append(self._table("Tensor", Quantization=qparams, **fields))
        return len(self.tensors) - 1

    def operator(self, kind: str, inputs: list[int], output: int, **options: int) -> None:
        fields = {
            "OpcodeIndex": list(OPTIONS).index(kind),
            "BuiltinOptionsType": getattr(BuiltinOptions, OPTIONS[kind]),
            "BuiltinOptions": self._table(OPTIONS[kind], **options),
        }
        operator = self._table("Operator", Inputs=np.int32(inputs), Outputs=np.int32([output]), **fields)
        self.operators.append(operator)

    def finish(self, inputs: list[int], outputs: list[int]) -> bytes:
        numbers = [getattr(BuiltinOperator, kind) for kind in OPTIONS]
        codes = [self._table("OperatorCode", BuiltinCode=n, DeprecatedBuiltinCode=n) for n in numbers]
        ports = {"Inputs": np.int32(inputs), "Outputs": np.int32(outputs)}
        graph = self._table("SubGraph", Tensors=self.tensors, Operators=self.operators, **ports)
        root = self._table("Model", Version=3, OperatorCodes=codes, Subgraphs=[graph], Buffers=self.buffers)
        self.builder.Finish(root, b"TFL3")
        return bytes(self.builder.Output())

    def _table(self, kind: str, **fields: Any) -> int:
        """Writes a flatbuffer table and returns its offset. A field is a number, an array or
        tables' offsets.
        """
        builder, schema = self.builder, importlib.import_module(f"ethosu.vela.tflite.{kind}")
        for name, value in fields.items():
            if isinstance(value, np.ndarray):
                fields[name] = builder.CreateNumpyVector(value)
            elif isinstance(value, list):
                builder.StartVector(4, len(value), 4)
                for table in reversed(value):
                    builder.PrependUOffsetTRelative(table)
                fields[name] = builder.EndVector()
        schema.Start(builder)
        for name, value in fields.items():
            getattr(schema, f"Add{name}")(builder, value)
        return schema.End(builder)
