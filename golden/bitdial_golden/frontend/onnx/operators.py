"""Converts each ONNX operator, from opset 13 on, to the primitives of `ir`.

A node is refused if it has an attribute that its converter does not read. A converter therefore also reads
the attributes that it can safely ignore.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bitdial_spec.host.operations import Array

from ..file_batches import for_one_sample
from ..ir import (
    Node,
    Unsupported,
    along,
    axis_of,
    concat,
    constant,
    elementwise,
    reshape,
    transpose,
)
from ..lower.views import ramp
from ..ops import activations, functions, movement, quantized, spatial
from ..ops.activations import apply
from ..ops.transposed import conv_transpose
from . import sequences
from .resize import resize


@dataclass
class OnnxCall:
    """One ONNX node's operands and attributes, as a converter sees them."""

    operands: list[Any]
    attributes: dict[str, Any]
    outputs: int
    dtype: np.dtype[Any]
    """The type of the first output."""
    operand_qparams: list[tuple[Array, Array] | None]
    """For each operand that is a dequantized constant, the scale and the zero point of every element."""
    batch: int | str
    """The batch size that is built into the file, or the name of its symbolic batch size."""
    operand_types: list[np.dtype[Any]] = field(default_factory=list)
    _read: set[str] = field(default_factory=set)

    def __getitem__(self, index: int) -> Any:
        """Returns an operand, or None for an optional one that is left out."""
        return self.operands[index] if index < len(self.operands) else None

    def attribute(self, name: str, default: Any = None) -> Any:
        """Returns an attribute, and records that it has been read."""
        self._read.add(name)
        value = self.attributes.get(name, default)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def choice(self, name: str, *choices: Any) -> Any:
        """Returns an attribute that must be one of `choices`. The first choice is its default."""
        value = self.attribute(name, choices[0])
        if value not in choices:
            raise Unsupported(f"{name}={value!r} is not supported; use {' or '.join(map(repr, choices))}")
        return value

    def numbers(self, index: int, name: str, default: Any = None) -> Any:
        """Returns a constant list that is an operand in some opsets and an attribute in others."""
        if self[index] is None:
            return self.attribute(name, default)
        return constant(self[index], name).ravel().tolist()

    def across(self, axes: Any) -> list[int]:
        """Returns the axes that an operator combines elements along, and refuses the batch axis."""
        axes = [axis_of(self[0], axis) for axis in axes]
        if 0 in axes and self.batch != 1 and self[0].shape[0] == 1 and self[0].ndim > 1:
            raise Unsupported("it combines the samples of a batch, and the core runs each alone")
        return axes

    def weight_qparams(self, index: int, axis: int) -> spatial.WeightQParams:
        """Returns an operand's scale and zero point for each index of `axis`, if it has such."""
        return quantized.channel_qparams(self.operand_qparams[index], axis)

    def for_one_sample(self, sizes: list[int]) -> list[int]:
        """Returns sizes for the first operand, without the batch size that may be built into them."""
        return for_one_sample(sizes, self[0].shape, self.batch)

    def unread(self) -> list[str]:
        """Returns the names of the attributes that the converter has not read."""
        return sorted(set(self.attributes) - self._read)


Converter = Callable[[OnnxCall], Any]


def _sliding(call: OnnxCall, kernel: list[int]) -> spatial.Sliding:
    rank = len(kernel)
    stride, dilation = call.attribute("strides", [1] * rank), call.attribute("dilations", [1] * rank)
    pads = call.attribute("pads", [0] * 2 * rank)
    mode = call.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", "")
    if mode.startswith("SAME") and min(stride) > 0:
        ends = spatial.same_pads(call[0].shape[2:], kernel, stride, dilation, mode == "SAME_LOWER")
    else:
        ends = [(0, 0)] * rank if mode == "VALID" else list(zip(pads[:rank], pads[rank:], strict=True))
    return spatial.Sliding(stride, dilation, ends)


def _conv(call: OnnxCall) -> Node:
    weights = constant(call[1], "weights")
    window = _sliding(call, call.choice("kernel_shape", list(weights.shape[2:])))
    return spatial.conv(
        call[0], weights, call[2], window, call.attribute("group", 1), call.weight_qparams(1, 0)
    )


def _conv_transpose(call: OnnxCall) -> Node:
    x, weights, groups = call[0], constant(call[1], "weights"), call.attribute("group", 1)
    kernel = call.choice("kernel_shape", list(weights.shape[2:]))
    stride, dilation, pads = _sliding(call, kernel)
    extra, mode = (
        np.array(call.attribute("output_padding", [0] * len(kernel))),
        call.attribute("auto_pad", ""),
    )
    sizes, margins = np.array(x.shape[2:]), np.array(pads)
    if (wanted := call.attribute("output_shape")) or mode.startswith("SAME"):
        full = (sizes - 1) * stride + extra + (np.array(kernel) - 1) * dilation + 1
        total = full - (wanted[-len(kernel) :] if wanted else sizes * stride)
        before = ((total + (mode != "SAME_UPPER")) // 2).clip(0)
        margins = np.stack([before, total - before], 1)
    margins[:, 1] -= extra
    qparams = quantized.transposed_qparams(call.operand_qparams[1], groups)
    return conv_transpose(
        x, weights, call[2], spatial.Sliding(stride, dilation, margins.tolist()), groups, qparams
    )


def _pool(call: OnnxCall, average: bool) -> Node:
    kernel = call.attribute("kernel_shape")
    ceil = bool(call.attribute("ceil_mode"))
    stride, dilation, pads = sliding = _sliding(call, kernel)
    if kernel == stride and not (np.any(pads) or call.attribute("count_include_pad")) and max(dilation) == 1:
        # PyTorch's exporter can give a global pool a kernel larger than its map, and runtimes accept that.
        kernel = np.minimum(kernel, call[0].shape[2:]).tolist()
    window = call[0], kernel, sliding, ceil
    if average:
        return spatial.average_pool(*window, call.attribute("count_include_pad"))
    call.attribute("storage_order")  # It affects only the indices, which cannot be used.
    return spatial.max_pool(*window)


def _gemm(call: OnnxCall) -> Node:
    y = quantized.matmul(
        call[0], call[1], call.operand_qparams, (call.attribute("transA"), call.attribute("transB"))
    )
    alpha, beta = call.attribute("alpha", 1.0), call.attribute("beta", 1.0)
    y = y if alpha == 1 else y * alpha
    return y if call[2] is None else y + (call[2] if beta == 1 else call[2] * beta)


def _batch_norm(call: OnnxCall) -> Node:
    call.attribute("momentum")
    call.choice("training_mode", 0)
    return activations.batch_norm(
        call[0], call[1], call[2], call[3], call[4], call.attribute("epsilon", 1e-5)
    )


def _dropout(call: OnnxCall) -> Any:
    call.attribute("seed")
    if call[2] is not None and constant(call[2], "training mode"):
        raise Unsupported("training_mode is set; export the model in evaluation mode")
    return call[0]


def _cast(call: OnnxCall) -> Any:
    for name in ("to", "saturate", "round_mode"):  # The first shows in the type; the others are for float8.
        call.attribute(name)
    if call.dtype.kind == "b":
        return apply("gt", apply("abs", call[0]), 0.0)
    if call.dtype.kind not in "iuf" and call.dtype.name != "bfloat16":
        raise Unsupported(f"to={call.dtype.name} is not supported; keep the model in floating point")
    return apply("trunc", call[0]) if call.dtype.kind in "iu" and isinstance(call[0], Node) else call[0]


def _reshape(call: OnnxCall) -> Any:
    x, literal = call[0], call.attribute("allowzero")
    sizes = call.for_one_sample(call.numbers(1, "shape"))
    return reshape(x, (size if size or literal else x.shape[axis] for axis, size in enumerate(sizes)))


def _squeeze(call: OnnxCall) -> Any:
    axes = call.numbers(1, "axes")
    return reshape(
        call[0], np.broadcast_to(False, call[0].shape).squeeze(None if axes is None else tuple(axes)).shape
    )


def _slice(call: OnnxCall) -> Any:
    x, starts = call[0], call.numbers(1, "starts")
    axes, steps = call.numbers(3, "axes", range(len(starts))), call.numbers(4, "steps", [1] * len(starts))
    for axis, start, stop, step in zip(axes, starts, call.numbers(2, "ends"), steps, strict=True):
        x = movement.cut(x, axis, max(start, -x.shape[axis]), stop, step)
    return x


def _split(call: OnnxCall) -> list[Node]:
    axis, count = call.attribute("axis", 0), call.attribute("num_outputs", call.outputs)
    size = call[0].shape[axis]
    return movement.split(call[0], call.numbers(1, "split") or [-(-size // count)] * count, axis)


def _pad(call: OnnxCall) -> Node:
    x, sizes = call[0], call.numbers(1, "pads")
    axes = call.numbers(3, "axes", range(x.ndim))
    pads = [(0, 0)] * x.ndim
    for axis, before, after in zip(axes, sizes[: len(axes)], sizes[len(axes) :], strict=True):
        pads[axis] = (before, after)
    if isinstance(call[2], Node):
        raise Unsupported("its padding value must be constant, but depends on the input")
    value = 0.0 if call[2] is None or not call[2].size else float(call[2].flat[0])
    return movement.pad(x, pads, call.choice("mode", "constant", "reflect", "edge", "wrap"), value)


def _scatter(call: OnnxCall) -> Any:
    """Converts ScatterND, which is how PyTorch exports `x[..., a:b] = y`."""
    call.choice("reduction", "none")
    x, indices = call[0], constant(call[1], "indices")
    places = ramp(x.shape)[tuple(np.moveaxis(indices, -1, 0))].ravel()
    # If whole slices along one axis are written, keep the other axes. Otherwise work on the flat tensor.
    for axis, coordinates in enumerate(np.unravel_index(places, x.shape)):
        where = np.unique(coordinates)
        if len(where) * x.size == len(places) * x.shape[axis]:
            block = ramp(x.shape).take(where, axis)
            if np.array_equal(block.ravel(), places):
                return movement.overwrite(x, axis, where, reshape(call[2], block.shape))
    return reshape(movement.overwrite(reshape(x, [-1]), 0, places, reshape(call[2], [-1])), x.shape)


def _reduce(reduction: Callable[[Node, list[int], bool], Node]) -> Converter:
    def convert(call: OnnxCall) -> Node:
        axes, keep = call.numbers(1, "axes"), call.attribute("keepdims", 1)
        everything = [] if call.attribute("noop_with_empty_axes") else range(call[0].ndim)
        return reduction(call[0], call.across(axes or everything), keep)

    return convert


def _argmax(call: OnnxCall, x: Node) -> Node:
    (axis,), keep = call.across([call.attribute("axis", 0)]), call.attribute("keepdims", 1)
    if call.attribute("select_last_index"):
        return x.shape[axis] - 1 - along("argmax", movement.cut(x, axis, None, None, -1), [axis], keep)
    return along("argmax", x, [axis], keep)


def _top(call: OnnxCall) -> list[Node]:
    call.attribute("sorted")
    (axis,), (count,) = call.across([call.attribute("axis", -1)]), call.numbers(1, "k")
    return movement.top(call[0], count, axis, call.attribute("largest", 1))


def _cumsum(call: OnnxCall) -> Node:
    call.choice("exclusive", 0)
    call.choice("reverse", 0)
    return along("cumsum", call[0], call.across(call.numbers(1, "axis")))


def _normalize(call: OnnxCall) -> Node:
    length = activations.norm(call[0], call.attribute("p", 2), call.across([call.attribute("axis", -1)]))
    return call[0] / activations.clamp(length, 1e-30)


def _divide(call: OnnxCall) -> Node:
    quotient = apply("div", call[0], call[1])
    return apply("trunc", quotient) if call.dtype.kind in "iu" else quotient


def _shape(call: OnnxCall) -> Array:
    return np.array(call[0].shape[call.attribute("start") : call.attribute("end")], np.int64)


def _direct(op: str) -> Converter:
    """Returns a converter that applies one elementwise operation to the operands."""
    return lambda c: apply(op, *c.operands)


def _chain(op: str) -> Converter:
    """Returns a converter that combines any number of operands with a binary operation."""
    return lambda c: functools.reduce(functools.partial(elementwise, op), c.operands)


def _activation(function: Callable[..., Node], **defaults: Any) -> Converter:
    """Returns a converter that calls `function` with the named attributes, or with their defaults."""
    return lambda c: function(c[0], *(c.attribute(*each) for each in defaults.items()))


_SAME_NAME = (
    "Add Sub Mul Pow Where Abs Sign Exp Log Sqrt Erf Sigmoid Softplus Round Floor Ceil "
    "Log1p Expm1 Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh"
)

OPERATORS: dict[str, Converter] = {
    **{name: _direct(name.lower()) for name in _SAME_NAME.split()},
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "MatMul": lambda c: quantized.matmul(c[0], c[1], c.operand_qparams),
    "Gemm": _gemm,
    "BatchNormalization": _batch_norm,
    **sequences.OPERATORS,
    "MaxPool": lambda c: _pool(c, False),
    "AveragePool": lambda c: _pool(c, True),
    "GlobalAveragePool": lambda c: spatial.adaptive_pool(c[0], (1,) * (c[0].ndim - 2), True),
    "GlobalMaxPool": lambda c: spatial.adaptive_pool(c[0], (1,) * (c[0].ndim - 2), False),
    "Resize": resize,
    # Activations.
    "Relu": _activation(activations.relu),
    "Clip": lambda c: activations.clamp(c[0], c[1], c[2]),
    "LeakyRelu": _activation(activations.leaky_relu, alpha=0.01),
    "PRelu": lambda c: activations.leaky_relu(c[0], c[1]),
    "Elu": _activation(activations.elu, alpha=1.0),
    "Celu": _activation(activations.celu, alpha=1.0),
    "Selu": _activation(activations.selu, alpha=activations.SELU_ALPHA, gamma=activations.SELU_GAMMA),
    "Swish": _activation(activations.silu, alpha=1.0),
    "QuickGelu": _activation(activations.silu, alpha=1.702),
    "Gelu": lambda c: activations.gelu(c[0], c.choice("approximate", "none", "tanh")),
    "FastGelu": lambda c: activations.gelu(c[0] if c[1] is None else c[0] + c[1], "tanh"),
    "BiasGelu": lambda c: activations.gelu(c[0] + c[1]),
    "Mish": _activation(activations.mish),
    "HardSigmoid": _activation(activations.hard_sigmoid, alpha=0.2, beta=0.5),
    "HardSwish": _activation(activations.hard_swish),
    "Softsign": _activation(activations.softsign),
    "ThresholdedRelu": _activation(activations.threshold, alpha=1.0),
    "Shrink": _activation(activations.shrink, lambd=0.5, bias=0.0),
    # Arithmetic.
    "Div": _divide,
    "Mod": lambda c: functions.modulo(c[0], c[1], "trunc" if c.attribute("fmod") else "floor"),
    "Neg": lambda c: -c[0],
    "Reciprocal": lambda c: 1.0 / c[0],
    "Sum": _chain("add"),
    "Mean": lambda c: _chain("add")(c) / len(c.operands),
    "Max": _chain("maximum"),
    "Min": _chain("minimum"),
    "Greater": _direct("gt"),
    "GreaterOrEqual": _direct("ge"),
    "Less": lambda c: apply("gt", c[1], c[0]),
    "LessOrEqual": lambda c: apply("ge", c[1], c[0]),
    "Equal": _direct("eq"),
    "Not": lambda c: 1.0 - c[0],
    "And": _direct("mul"),
    "Or": _direct("maximum"),
    "Xor": lambda c: 1.0 - apply("eq", c[0], c[1]),
    "BitwiseNot": lambda c: float(np.invert(c.dtype.type(0))) - c[0],
    "IsNaN": lambda c: functions.is_nan(c[0]),
    "IsInf": _activation(functions.is_infinite, detect_negative=1, detect_positive=1),
    # Along axes.
    "ReduceMean": _reduce(functools.partial(along, "mean")),
    "ReduceSum": _reduce(functools.partial(along, "sum")),
    "ReduceMax": _reduce(functools.partial(along, "max")),
    "ReduceMin": _reduce(lambda x, axes, keep: -along("max", -x, axes, keep)),
    "ReduceL1": _reduce(lambda x, axes, keep: activations.norm(x, 1, axes, keep)),
    "ReduceL2": _reduce(lambda x, axes, keep: activations.norm(x, 2, axes, keep)),
    "ReduceSumSquare": _reduce(lambda x, axes, keep: along("sum", x * x, axes, keep)),
    "ArgMax": lambda c: _argmax(c, c[0]),
    "ArgMin": lambda c: _argmax(c, -c[0]),
    "Softmax": lambda c: along("softmax", c[0], c.across([c.attribute("axis", -1)])),
    "LogSoftmax": lambda c: along("log_softmax", c[0], c.across([c.attribute("axis", -1)])),
    "CumSum": _cumsum,
    "LpNormalization": _normalize,
    "TopK": _top,
    # Movement.
    "Identity": lambda c: c[0],
    "Dropout": _dropout,
    "Cast": _cast,
    "CastLike": _cast,
    "Shape": _shape,
    "Size": lambda c: np.array(c[0].size, np.int64),
    "Reshape": _reshape,
    "Flatten": lambda c: reshape(c[0], (math.prod(c[0].shape[: c.attribute("axis", 1)]), -1)),
    "Squeeze": _squeeze,
    "Unsqueeze": lambda c: movement.unsqueeze(c[0], c.numbers(1, "axes")),
    "Transpose": lambda c: transpose(c[0], c.attribute("perm", range(c[0].ndim)[::-1])),
    "Concat": lambda c: concat(c.operands, c.attribute("axis")),
    "Slice": _slice,
    "Split": _split,
    "ScatterND": _scatter,
    "Pad": _pad,
    "Expand": lambda c: movement.expand(c[0], c.for_one_sample(c.numbers(1, "shape"))),
    "Tile": lambda c: movement.tile(c[0], c.numbers(1, "repeats")),
    "DepthToSpace": lambda c: movement.depth_to_space(
        c[0], c.attribute("blocksize"), c.choice("mode", "DCR", "CRD") == "CRD"
    ),
    "SpaceToDepth": lambda c: movement.space_to_depth(
        c[0], c.attribute("blocksize"), c.choice("mode", "DCR", "CRD") == "CRD"
    ),
}
