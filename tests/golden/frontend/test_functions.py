"""Every function of one element, on the host and in the core's lookup tables."""

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from torch import nn

import bitdial
from bitdial_golden.frontend import import_model
from bitdial_golden.graph.floating import predict
from bitdial_spec.host.operations import compute
from support.random_graphs import Apply, relative_error

X = torch.linspace(0.02, 0.98, 64).reshape(16, 4)
TORCH = """tan asin acos atan sinh cosh asinh atanh arcsin arccos arctan arcsinh arctanh
log1p log2 log10 expm1 exp2
erfc erfinv lgamma digamma i0 sinc logit frac fix sgn absolute deg2rad rad2deg angle signbit rsqrt reciprocal
isnan isinf isfinite isposinf isneginf nan_to_num logical_not"""
SPECIAL = "entr erf erfc erfinv exp2 expit expm1 gammaln psi i0 log1p log_ndtr logit ndtr ndtri round sinc"
OF_TWO = """atan2 copysign fmod fmax fmin heaviside hypot xlogy logaddexp float_power logical_and logical_or
logical_xor greater less_equal not_equal"""
FUNCTIONS = {name: getattr(torch, name) for name in TORCH.split()}
FUNCTIONS |= {f"special.{name}": getattr(torch.special, name) for name in SPECIAL.split()}
FUNCTIONS |= {
    name: lambda x, name=name: getattr(torch, name)(x - 0.3, torch.tensor(0.25)) for name in OF_TWO.split()
}
FUNCTIONS |= {
    "acosh": lambda x: (x + 1).acosh(),
    "lerp": lambda x: x.lerp(x * x, 0.3),
    "masks": lambda x: ~(x > 0.2) | (x > 0.5) & (x < 0.9) ^ (x > 0.7),
    "repaired": lambda x: ((x - 0.5).log() + 1 / (x < 0.9)).nan_to_num(2.0, 3.0),
}


@pytest.mark.parametrize("inner", [False, True])
def test_pytorch(inner):
    def forward(x, last):
        return tuple(last(f(x).float()) if inner else f(x) for f in FUNCTIONS.values())

    torch.manual_seed(0)
    module = Apply(forward, nn.Linear(4, 4)).requires_grad_(False)
    for name, found, expected in zip(
        FUNCTIONS, predict(import_model(module, (X,)), X), module(X), strict=True
    ):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("inner", [False, True])
@pytest.mark.parametrize("op", "Tan Asin Acos Sinh Cosh Asinh Acosh Atanh Log1p Expm1".split())
def test_onnx(op, inner):
    steps = [("MatMul", ["x", "w"], "a"), (op, ["a"], "b"), ("MatMul", ["b", "w"], "c")][: 2 + inner]
    x, y = (helper.make_tensor_value_info(name, 1, ["n", 4]) for name in ("x", steps[-1][2]))
    nodes = [helper.make_node(kind, sources, [target]) for kind, sources, target in steps]
    stored = [numpy_helper.from_array(np.eye(4, dtype=np.float32), "w")]
    opsets = [helper.make_opsetid("", onnx.defs.onnx_opset_version())]
    source = helper.make_model(helper.make_graph(nodes, "g", [x], [y], stored), opset_imports=opsets)
    data = X.numpy() * 0.9 + (op == "Acosh") * np.float32(1.1)
    expected = ReferenceEvaluator(source).run(None, {"x": data})[0]
    assert relative_error(bitdial.quantize(source, data).golden(data), expected) < 0.02


@pytest.mark.parametrize("op", ["erfc", "erfinv", "lgamma", "digamma"])
def test_the_special_functions_hold_at_their_poles_and_ends(op):
    x = torch.tensor([*np.linspace(-4.99, 5, 300), -2, -1, 0, 1, 1e-3, 1e4, np.nan], dtype=torch.float32)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(
            compute(op, [x.numpy()]), getattr(torch, op)(x.double()), rtol=1e-5, atol=1e-7
        )
