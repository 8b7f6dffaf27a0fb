"""Converts each of TFLite's builtin operators to the primitives of `ir`.

A converter works on real values. The reader then applies any fused activation, and rounds a quantized result.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tflite

from ..ir import Node, Unsupported, affine_form, along, check_size, constant, reshape
from ..ops import activations, functions, movement, quantized
from ..ops.activations import apply, clamp
from ..ops.quantized import Coded, Coding
from . import indexing, spatial
from .call import Converter, TfliteCall
from .file import enumeration
from .tensors import FLOATS, coding_of

ACTIVATIONS: dict[str, Callable[[Node], Node]] = {
    "RELU": activations.relu,
    "RELU6": lambda x: clamp(x, 0.0, 6.0),
    "RELU_N1_TO_1": lambda x: clamp(x, -1.0, 1.0),
    "RELU_0_TO_1": lambda x: clamp(x, 0.0, 1.0),
    "TANH": lambda x: apply("tanh", x),
    "LOGISTIC": lambda x: apply("sigmoid", x),
    "ELU": activations.elu,
    "HARD_SWISH": activations.hard_swish,
}
_FUSED = enumeration(tflite.ActivationFunctionType)
NORM_EPSILON = 1e-6


def with_activation(call: TfliteCall, x: Any) -> Any:
    """Applies the activation that is fused into an operator, if there is one."""
    number = call.option("FusedActivationFunction")
    if number and _FUSED.get(number) not in ACTIVATIONS:
        raise Unsupported(f"its fused activation {_FUSED.get(number, number)} is not supported; use ReLU")
    return ACTIVATIONS[_FUSED[number]](x) if number else x


def _is_whole(call: TfliteCall) -> bool:
    """Returns whether the result holds plain integers, and neither real numbers nor their codes."""
    return call.results[0].dtype not in FLOATS and not call.results[0].scale.any()


def _divide(call: TfliteCall) -> Node:
    quotient = apply("div", call[0], call[1])
    return apply("trunc", quotient) if _is_whole(call) else quotient


def _cast(call: TfliteCall) -> Any:
    """Converts CAST, which takes the codes of a quantized tensor as plain numbers."""
    x, (source,), (result,) = call[0], call.tensors, call.results
    if source and (coding := coding_of(source, x)):
        x = quantized.plain(Coded(x, coding) if isinstance(x, Node) else quantized.quantize(x, coding))
    if result.dtype == "bool":
        return functions.is_nonzero(x)
    if result.dtype in FLOATS:
        return x
    x = apply("trunc", x) if isinstance(x, Node) else x.astype(np.int64)
    coding = coding_of(result, x)
    return quantized.dequantize(x, coding) if coding else x


def _dequantize(call: TfliteCall) -> Any:
    (x,), (source,) = call.operands, call.tensors
    is_raw = isinstance(x, np.ndarray) and x.dtype.kind == "i"
    return x * source.scale if source and is_raw else x


def _fake_quantize(call: TfliteCall) -> Any:
    """Converts FAKE_QUANT, which moves its range slightly so that zero has a code."""
    low, high = int(call.option("NarrowRange")), 2 ** min(call.option("NumBits"), 32) - 1
    scale = (call.option("Max") - call.option("Min")) / (high - low)
    zero_point = min(max(int(low - call.option("Min") / scale + 0.5), low), high)
    coding = Coding.of(call[0], scale, zero_point, 0, (low, high))
    return quantized.dequantize(quantized.quantize(call[0], coding), coding)


def _reduce(reduction: Callable[[Any, list[int], bool], Any]) -> Converter:
    def convert(call: TfliteCall) -> Any:
        return reduction(call[0], call.numbers(1, "axes"), bool(call.option("KeepDims")))

    return convert


def _mean(x: Any, axes: list[int], keep: bool) -> Any:
    """Returns a mean, or zeros for that of `x - mean(x)`.

    Keras corrects a variance by that term, which would keep its layer normalization from being recognised.
    """
    mean = along("mean", x, axes, keep)
    match x:
        case Node(op="add", sources=(source, Node(sources=(Node(op="mean") as inner,)) as negated)):
            same = inner.variables[0] is source and set(inner.numbers) == {axis % x.ndim for axis in axes}
            if same and affine_form(negated) == (-1, 0):
                return np.zeros(mean.shape, np.float32)
    return mean


def _minimum(x: Any, axes: list[int], keep: bool) -> Any:
    return -along("max", -x, axes, keep)


def _product(x: Any, axes: list[int], keep: bool) -> Any:
    factors: Any = constant(x, "operand")
    return factors.prod(tuple(set(axes)), keepdims=keep)


def _cumsum(call: TfliteCall) -> Node:
    (axis,), step = call.numbers(1, "axis"), -1 if call.option("Reverse") else 1
    x = movement.cut(call[0], axis, None, None, step)
    sums = along("cumsum", x, [axis])
    return movement.cut(sums - x if call.option("Exclusive") else sums, axis, None, None, step)


def _softmax(call: TfliteCall) -> Node:
    beta = call.option("Beta", 1.0)
    return along("softmax", call[0] if beta == 1 else call[0] * beta, [-1])


def _select(call: TfliteCall) -> Node:
    """Converts SELECT, in which a vector of conditions chooses along the first axis."""
    choice = call[0]
    if choice.ndim == 1:
        choice = reshape(choice, (-1, *[1] * (call[1].ndim - 1)))
    return apply("where", choice, call[1], call[2])


def _one_hot(call: TfliteCall) -> Node:
    (depth,), axis = check_size(call.numbers(1, "depth")), call.option("Axis") % (call[0].ndim + 1)
    classes = np.arange(depth).reshape(-1, *[1] * (call[0].ndim - axis))
    return apply("where", apply("eq", movement.unsqueeze(call[0], [axis]), classes), call[2], call[3])


def _range(call: TfliteCall) -> Any:
    start, stop, step = (constant(each, "bounds").item() for each in call.operands)
    check_size([(stop - start) / step])
    return np.arange(start, stop, step)


def _squared_difference(call: TfliteCall) -> Node:
    difference = apply("sub", call[0], call[1])
    return difference * difference


def _direct(op: str) -> Converter:
    return lambda c: apply(op, *c.operands)


def _activation(function: Callable[[Node], Node]) -> Converter:
    return lambda c: function(c[0])


_SAME_NAME = "ADD SUB MUL POW MAXIMUM MINIMUM ABS SIGN EXP LOG SQRT SIN COS ATAN2 ROUND FLOOR CEIL"

OPERATORS: dict[str, Converter] = {
    **indexing.OPERATORS,
    **{name: _direct(name.lower()) for name in _SAME_NAME.split()},
    **{name: _activation(function) for name, function in ACTIVATIONS.items()},
    "CONV_2D": lambda c: spatial.conv(c, depthwise=False),
    "DEPTHWISE_CONV_2D": lambda c: spatial.conv(c, depthwise=True),
    "TRANSPOSE_CONV": spatial.transposed_conv,
    "FULLY_CONNECTED": spatial.fully_connected,
    "BATCH_MATMUL": lambda c: quantized.matmul(c[0], c[1], c.qparams, (c.option("AdjX"), c.option("AdjY"))),
    "MAX_POOL_2D": lambda c: spatial.pool(c, "max"),
    "AVERAGE_POOL_2D": lambda c: spatial.pool(c, "average"),
    "L2_POOL_2D": lambda c: spatial.pool(c, "l2"),
    "RESIZE_BILINEAR": lambda c: spatial.resize(c, nearest=False),
    "RESIZE_NEAREST_NEIGHBOR": lambda c: spatial.resize(c, nearest=True),
    # Changes of type.
    "QUANTIZE": lambda c: c[0],
    "DEQUANTIZE": _dequantize,
    "DENSIFY": lambda c: c[0],
    "FAKE_QUANT": _fake_quantize,
    "CAST": _cast,
    # Activations and arithmetic.
    "LEAKY_RELU": lambda c: activations.leaky_relu(c[0], c.option("Alpha")),
    "PRELU": lambda c: activations.leaky_relu(c[0], c[1]),
    "GELU": lambda c: activations.gelu(c[0], "tanh" if c.option("Approximate") else "none"),
    "DIV": _divide,
    "FLOOR_DIV": lambda c: apply("floor", apply("div", c[0], c[1])),
    "FLOOR_MOD": lambda c: functions.modulo(c[0], c[1]),
    "NEG": lambda c: -c[0],
    "SQUARE": lambda c: c[0] * c[0],
    "RSQRT": lambda c: apply("pow", c[0], -0.5),
    "SQUARED_DIFFERENCE": _squared_difference,
    "ADD_N": lambda c: functools.reduce(functools.partial(apply, "add"), c.operands),
    "GREATER": _direct("gt"),
    "GREATER_EQUAL": _direct("ge"),
    "LESS": lambda c: apply("gt", c[1], c[0]),
    "LESS_EQUAL": lambda c: apply("ge", c[1], c[0]),
    "EQUAL": _direct("eq"),
    "NOT_EQUAL": lambda c: 1.0 - apply("eq", c[0], c[1]),
    "LOGICAL_NOT": lambda c: functions.is_zero(c[0]),
    "LOGICAL_AND": _direct("mul"),
    "LOGICAL_OR": _direct("maximum"),
    "SELECT": _select,
    "SELECT_V2": _direct("where"),
    "ONE_HOT": _one_hot,
    # Along axes.
    "MEAN": _reduce(_mean),
    "SUM": _reduce(functools.partial(along, "sum")),
    "REDUCE_MAX": _reduce(functools.partial(along, "max")),
    "REDUCE_ANY": _reduce(functools.partial(along, "max")),
    "REDUCE_MIN": _reduce(_minimum),
    "REDUCE_ALL": _reduce(lambda x, axes, keep: _minimum(x * 1.0, axes, keep)),
    "REDUCE_PROD": _reduce(_product),
    "ARG_MAX": lambda c: along("argmax", c[0], c.numbers(1, "axis"), keep=False),
    "ARG_MIN": lambda c: along("argmax", -c[0], c.numbers(1, "axis"), keep=False),
    "TOPK_V2": lambda c: movement.top(c[0], c.numbers(1, "k")[0], c[0].ndim - 1, largest=True),
    "CUMSUM": _cumsum,
    "SOFTMAX": _softmax,
    "LOG_SOFTMAX": lambda c: along("log_softmax", c[0], [-1]),
    "L2_NORMALIZATION": lambda c: c[0] / clamp(activations.norm(c[0], 2, [-1]), NORM_EPSILON),
    # Shapes, and constants made from them.
    "SHAPE": lambda c: np.array(c[0].shape),
    "RANK": lambda c: np.array(c[0].ndim),
    "ZEROS_LIKE": lambda c: np.zeros(c[0].shape, np.float32),
    "FILL": lambda c: movement.expand(c[1], check_size(c.numbers(0, "shape"))),
    "RANGE": _range,
    "BROADCAST_ARGS": lambda c: np.array(
        np.broadcast_shapes(*(c.numbers(index, "shape") for index in (0, 1)))
    ),
}
