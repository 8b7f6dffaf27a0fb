"""The special functions that NumPy lacks. A board's host has no SciPy."""

import math
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_ERF_STEPS = 256
_ERF_REACH = 6
_ERF_TABLE = np.array(
    [math.erf(step / _ERF_STEPS) for step in range(-_ERF_REACH * _ERF_STEPS, _ERF_REACH * _ERF_STEPS + 1)]
)


def erf(x: Array) -> Array:
    """Returns the error function by Taylor's series from the nearest entry of a table."""
    x = np.clip(x, -_ERF_REACH, _ERF_REACH, dtype=np.float64)
    steps = np.rint(np.nan_to_num(x) * _ERF_STEPS)
    near = steps / _ERF_STEPS
    gap, square = x - near, near * near
    series = 1 + gap * (gap * ((2 * square - 1) / 3 + gap * near * (3 - 2 * square) / 6) - near)
    slope = 2 / math.sqrt(math.pi) * np.exp(-square)
    return np.asarray(_ERF_TABLE[steps.astype(np.intp) + _ERF_REACH * _ERF_STEPS] + slope * gap * series)


def _each(function: Callable[[float], float], x: Array) -> Array:
    """Applies one of Python's own functions to each element."""
    return np.vectorize(function, otypes=[np.float64])(x)


def erfc(x: Array) -> Array:
    return _each(math.erfc, x)


def erfinv(x: Array) -> Array:
    inside = np.abs(x) < 1
    shares = np.where(inside, np.add(x, 1, dtype=np.float64) / 2, 0.5)
    outside = np.where(np.abs(x) == 1, np.copysign(np.inf, x), np.nan)
    return np.where(inside, _each(statistics.NormalDist(0, math.sqrt(0.5)).inv_cdf, shares), outside)


def lgamma(x: Array) -> Array:
    poles = (x <= 0) & (x == np.floor(x))
    return np.where(poles, np.inf, _each(math.lgamma, np.where(poles, 1, x)))


def digamma(x: Array) -> Array:
    """Reflects a negative argument, raises it by 6 with the recurrence, and sums the asymptotic series."""
    x = np.asarray(x, np.float64)
    positive = np.where(x < 0, 1 - x, x)
    raised = positive + 6
    square = raised**-2
    series = np.log(raised) - 0.5 / raised - square * (1 / 12 - square * (1 / 120 - square / 252))
    value = series - sum(1 / (positive + step) for step in range(6))
    reflected = np.where(x == np.floor(x), np.nan, value - np.pi / np.tan(np.pi * x))
    return np.where(x < 0, reflected, value)
