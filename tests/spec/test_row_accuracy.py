"""The row layers' integer arithmetic, with the constants that `Rescale.fit` chooses, against float64."""

import math

import numpy as np
import pytest

from bitdial_golden.reference import run_codes
from bitdial_spec.layers import Divide, Exp, Factor, Norm, Rescale, Tensor
from bitdial_spec.model import QuantizedModel
from bitdial_spec.model.boundary import plain_boundary
from bitdial_spec.model.validation import validate

SCALE = 1 / 64


def run(layers, codes, **tensors):
    """Returns the real values of `y` for the int16 codes of `x`."""
    tensors["x"] = Tensor(shape=codes.shape, scale=SCALE, zero_point=0, int16=True)
    boundary = plain_boundary({"x": codes.shape}, {"y": codes.shape})
    model = QuantizedModel(tensors=tensors, layers=layers, boundary=boundary)
    validate(model)
    return run_codes(model, {"x": codes[None]}, 8)["y"][0] * tensors["y"].scale


@pytest.mark.parametrize("kind", ["standard", "rms"])
@pytest.mark.parametrize(
    ("shape", "groups", "mean", "spread", "outlier", "epsilon"),
    [
        ((1, 8, 192), 0, 0, 3000, 0, 1e-5),
        ((1, 8, 4096), 0, 0, 100, 32_000, 1e-5),
        ((1, 8, 64), 0, 30_000, 200, 0, 1e-5),
        ((1, 8, 64), 0, 0, 200, 0, 30.0),
        ((1, 8, 40), 0, -1234, 0, 0, 1e-12),
        ((256, 256, 16), 1, 9000, 2000, 0, 1e-5),
    ],
    ids=["plain", "outliers", "far from zero", "large epsilon", "constant", "a million elements"],
)
def test_a_norm_is_close_to_float(kind, shape, groups, mean, spread, outlier, epsilon):
    random = np.random.default_rng(0)
    codes = np.rint(random.normal(mean, spread, shape)).astype(np.int16)
    gain, offset = random.uniform(0.5, 1.5, shape[2]), random.uniform(-1, 1, shape[2])
    if outlier:
        codes[:, ::2, :3], gain[:3] = outlier, 0.05
    axes, count = (None, codes.size) if groups else (2, shape[2])
    centre = codes.mean(axes, keepdims=True) * (kind == "standard")
    x = SCALE * (codes - centre)
    slope = gain / np.sqrt((x**2).mean(axes, keepdims=True) + epsilon)
    expected = np.clip(x * slope + offset, -8, 8)

    y = Tensor(shape=shape, scale=8 / 2**15, zero_point=0, int16=True)
    rescale = Rescale.fit(gain * math.sqrt(count), offset, min(1, 64 / math.sqrt(count)), y, divides=True)
    integer = max(1, round(count * epsilon / SCALE**2))
    norm = Norm(
        name="norm", source="x", target="y", kind=kind, groups=groups, epsilon=integer, rescale=rescale
    )
    # The mean is rounded to a code. All else adds less than a tenth of the step of an int8 output.
    allowed = np.abs(centre - np.rint(centre)) * SCALE * slope + 0.1 * 256 * y.scale
    assert (np.abs(run((norm,), codes, y=y) - expected) < allowed).all()


@pytest.mark.parametrize("spread", [0, 30, 100])
def test_a_softmax_is_close_to_float(spread):
    codes = np.rint(np.random.default_rng(0).normal(-20_000, spread, (1, 16, 197))).astype(np.int16)
    powers = np.exp(SCALE * (codes - codes.max(2, keepdims=True)))
    p = Tensor(shape=codes.shape, scale=1 / 127, zero_point=0)
    y = Tensor(shape=codes.shape, scale=2**-15, zero_point=0, int16=True)
    exp = Exp(name="exp", source="x", target="p", factor=Factor(round(128 / math.log(2) * SCALE * 2**14), 14))
    rescale = Rescale.fit(1 / 256, 0, 256, y, divides=True)
    divide = Divide(name="divide", source="p", weights="p", target="y", heads=1, rescale=rescale)
    expected = powers / powers.sum(2, keepdims=True)
    error = np.abs(run((exp, divide), codes, p=p, y=y) - expected)
    assert (error.max(2) < 0.06 * expected.max(2)).all() and error.mean() < 3e-4
