"""Activation functions and normalisations, written in the primitives of `ir`."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..ir import BatchNormStatistics, Node, Operand, Unsupported, along, constant, elementwise, reshape

SELU_ALPHA = 1.6732632423543772
SELU_GAMMA = 1.0507009873554805


def apply(op: str, *operands: Operand) -> Node:
    """Applies an elementwise operation to operands of which at least one is a node."""
    node: Node = elementwise(op, *operands)
    return node


def clamp(x: Node, low: Operand | None = None, high: Operand | None = None) -> Node:
    x = x if low is None else apply("maximum", x, low)
    return x if high is None else apply("minimum", x, high)


def relu(x: Node) -> Node:
    return clamp(x, 0.0)


def leaky_relu(x: Node, slope: Operand = 0.01) -> Node:
    return relu(x) + clamp(x, None, 0.0) * slope


def elu(x: Node, alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0) -> Node:
    return (relu(x) + (apply("exp", clamp(x, None, 0.0) * input_scale) - 1) * alpha) * scale


def celu(x: Node, alpha: float = 1.0) -> Node:
    return elu(x, alpha, 1.0, 1 / alpha)


def selu(x: Node, alpha: float = SELU_ALPHA, gamma: float = SELU_GAMMA) -> Node:
    return elu(x, alpha, gamma)


def silu(x: Node, alpha: float = 1.0) -> Node:
    return x * apply("sigmoid", x if alpha == 1 else x * alpha)


def hard_sigmoid(x: Node, alpha: float = 1 / 6, beta: float = 0.5) -> Node:
    return clamp(x * alpha + beta, 0.0, 1.0)


def hard_swish(x: Node) -> Node:
    return x * hard_sigmoid(x)


def gelu(x: Node, approximate: str = "none") -> Node:
    if approximate == "tanh":
        return x * (apply("tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) * 0.5 + 0.5)
    return x * (apply("erf", x * math.sqrt(0.5)) * 0.5 + 0.5)


def softplus(x: Node, beta: float = 1.0, threshold: float = 20.0) -> Node:
    return apply("where", apply("gt", x * beta, threshold), x, apply("softplus", x * beta) / beta)


def mish(x: Node) -> Node:
    return x * apply("tanh", apply("softplus", x))


def softsign(x: Node) -> Node:
    return x / (apply("abs", x) + 1)


def threshold(x: Node, limit: float, value: float = 0.0) -> Node:
    return apply("where", apply("gt", x, limit), x, value)


def shrink(x: Node, limit: float, bias: float) -> Node:
    return apply("where", apply("gt", apply("abs", x), limit), x - apply("sign", x) * bias, 0.0)


def batch_norm(x: Node, gamma: Any, beta: Any, mean: Any, variance: Any, epsilon: float) -> Node:
    """Normalises along axis 1 with stored statistics, as a multiplication and an addition."""
    gamma = constant(1.0 if gamma is None else gamma, "scale")
    beta = constant(0.0 if beta is None else beta, "bias")
    mean, variance = constant(mean, "mean").astype(np.float64), constant(variance, "variance")
    if (variance + epsilon <= 0).any():
        raise Unsupported("its variance is not positive; the checkpoint is damaged")
    scale = gamma / np.sqrt(variance.astype(np.float64) + epsilon)
    shape = (-1, *[1] * (x.ndim - 2)) if scale.ndim == 1 else scale.shape
    scaled = x * scale.reshape(shape)
    scaled.statistics = BatchNormStatistics(mean, variance, epsilon)
    return scaled + (beta - mean * scale).reshape(shape)


def per_channel(x: Node, values: Any) -> Any:
    """Reshapes one value for each index of axis 1 so that the values broadcast against `x`."""
    return reshape(values, (-1, *[1] * (x.ndim - 2)))


def norm(x: Node, power: float, axes: Iterable[int], keep: bool = True) -> Node:
    """Returns the vector norm of order `power` over the axes."""
    if power <= 0:
        raise Unsupported(f"a norm of order {power} is not supported; use a positive one")
    if power == math.inf:
        return along("max", apply("abs", x), axes, keep)
    powers = x * x if power == 2 else apply("pow", apply("abs", x), power)
    return apply("pow", along("sum", powers, axes, keep), 1 / power)
