"""Mathematical functions of one or two elements that are composed from the host's elementwise operations."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..ir import Node, Operand
from .activations import apply, clamp

LARGEST = float(np.finfo(np.float32).max)


def is_zero(x: Operand) -> Node:
    return apply("eq", x, 0.0)


def is_nonzero(x: Operand) -> Node:
    return 1.0 - is_zero(x)


def is_nan(x: Node) -> Node:
    return 1.0 - apply("eq", x, x)


def is_infinite(x: Node, negative: bool = True, positive: bool = True) -> Node:
    return apply("gt", -x, LARGEST) * float(negative) + apply("gt", x, LARGEST) * float(positive)


def nan_to_num(x: Node, nan: float | None, high: float | None, low: float | None) -> Node:
    x = apply("where", is_nan(x), nan or 0.0, x)
    x = apply("where", apply("gt", x, LARGEST), LARGEST if high is None else high, x)
    return apply("where", apply("gt", -x, LARGEST), -LARGEST if low is None else low, x)


def modulo(a: Any, b: Any, rounding: str = "floor") -> Node:
    """Returns what is left of `a` when the quotient is rounded by `floor` or `trunc`."""
    return apply("sub", a, apply(rounding, apply("div", a, b)) * b)


def logit(x: Node, margin: float | None = None) -> Node:
    x = x if margin is None else clamp(x, margin, 1 - margin)
    return apply("log", x / (1.0 - x))


def sinc(x: Node) -> Node:
    angle = (x + is_zero(x)) * math.pi  # Neither branch may divide by zero, or the gradient would be NaN.
    return apply("where", is_zero(x), 1.0, apply("sin", angle) / angle)


def xlogy(x: Any, y: Any) -> Node:
    return apply("mul", x, apply("log", apply("where", is_zero(x), 1.0, y)))


def normal_cdf(x: Node) -> Node:
    return apply("erfc", x * -math.sqrt(0.5)) * 0.5


def log_add_exp(a: Any, b: Any) -> Node:
    return apply("maximum", a, b) + apply("softplus", -apply("abs", apply("sub", a, b)))


BY_TORCH_NAME: dict[str, Callable[..., Node]] = {
    "exp2": lambda x: apply("pow", 2.0, x),
    "frac": lambda x: x - apply("trunc", x),
    "deg2rad": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
    "angle": lambda x: apply("gt", 0.0, x) * math.pi,
    "signbit": lambda x: apply("gt", 0.0, x),
    "sinc": sinc,
    "logit": logit,
    "entr": lambda x: -xlogy(x, x),
    "ndtr": normal_cdf,
    "log_ndtr": lambda x: apply("log", normal_cdf(x)),
    "ndtri": lambda x: apply("erfinv", x * 2.0 - 1.0) * math.sqrt(2),
    "isnan": is_nan,
    "isinf": is_infinite,
    "isposinf": lambda x: is_infinite(x, negative=False),
    "isneginf": lambda x: is_infinite(x, positive=False),
    "isfinite": lambda x: apply("ge", LARGEST, apply("abs", x)),
    "nan_to_num": nan_to_num,
    "fmod": lambda a, b: modulo(a, b, "trunc"),
    "fmax": lambda a, b: apply("maximum", a, b),
    "fmin": lambda a, b: apply("minimum", a, b),
    "heaviside": lambda x, middle: apply("where", is_zero(x), middle, apply("gt", x, 0.0)),
    "copysign": lambda a, b: apply("mul", apply("abs", a), apply("ge", b, 0.0) * 2.0 - 1.0),
    "hypot": lambda a, b: apply("sqrt", apply("add", a * a, b * b)),
    "xlogy": xlogy,
    "logaddexp": log_add_exp,
    "lerp": lambda a, b, share: apply("sub", b, a) * share + a,
    "logical_and": lambda a, b: apply("mul", is_nonzero(a), is_nonzero(b)),
    "logical_or": lambda a, b: apply("maximum", is_nonzero(a), is_nonzero(b)),
    "logical_xor": lambda a, b: is_nonzero(apply("sub", is_zero(a), is_zero(b))),
}
"""Each takes the arguments of PyTorch's function of that name."""
