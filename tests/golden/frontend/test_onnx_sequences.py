"""Compares ONNX's operators for transformers, written node by node, with onnx's own reference."""

import numpy as np
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from bitdial_golden.frontend import import_model
from bitdial_golden.graph.floating import predict
from support.random_graphs import relative_error

RNG = np.random.default_rng(0)
node = helper.make_node


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def attention(*more, outputs=("b",), **attributes):
    """Four heads of queries share two of keys and values."""
    return [
        *(node("MatMul", ["a", f"to_{name}"], [name]) for name in "kv"),
        node("Attention", ["a", "k", "v", *more], outputs, q_num_heads=4, kv_num_heads=2, **attributes),
    ]


def one(op, *more, **attributes):
    return [node(op, ["a", *more], ["b"], **attributes)]


CONSTANTS = {
    "first": normal(16, 16) / 4,
    "last": normal(16, 3),
    "to_k": normal(16, 8) / 4,
    "to_v": normal(16, 8) / 4,
    "gain": normal(16),
    "by_channel": normal(6),
    "allowed": (RNG.random((6, 6)) < 0.5) | np.eye(6, dtype=bool),
    "bias": normal(4, 6, 6),
    "short": normal(6, 4),
    "past": normal(1, 2, 3, 4),
    "length": np.array([4]),
    "angles": normal(9, 2),
    "positions": np.array([[8, 0, 3, 1, 1, 2]]),
    "places": RNG.integers(-6, 6, (1, 6, 16)),
    "pairs": np.array([[[0, 3], [0, 1], [0, -1]]]),
    "one": np.array(1),
}
CASES = {
    "attention": (23, attention()),
    "causal": (23, attention(is_causal=1, scale=0.7)),
    "boolean mask": (23, attention("allowed")),
    "bias and cap": (24, attention("bias", softcap=2.0)),
    "short mask": (24, attention("short", "", "", "length")),
    "past": (23, attention("", "past", "past", outputs=("b", "keys", "values"), is_causal=1)),
    "window": (25, attention(left_window_size=2, right_window_size=1)),
    "rotary": (23, one("RotaryEmbedding", "angles", "angles", "positions", num_heads=4)),
    "rotary, interleaved in part": (
        23,
        one(
            "RotaryEmbedding",
            "angles",
            "angles",
            "positions",
            num_heads=2,
            interleaved=1,
            rotary_embedding_dim=4,
        ),
    ),
    "rms": (23, one("RMSNormalization", "gain", epsilon=0.1)),
    "two axes": (17, one("LayerNormalization", "gain", "gain", axis=1)),
    "groups": (21, one("GroupNormalization", "by_channel", "by_channel", num_groups=3)),
    "instances": (17, one("InstanceNormalization", "by_channel", "by_channel")),
    "mean and variance": (17, one("MeanVarianceNormalization", axes=[2])),
    "unit length": (17, one("LpNormalization")),
    "implicit einsum": (17, one("Einsum", "first", equation="...ij, jk")),
    "triangle": (17, one("Trilu", "one", upper=0)),
    "elements": (17, one("GatherElements", "places", axis=1)),
    "rows": (17, one("GatherND", "pairs")),
}


@pytest.mark.parametrize("name", CASES)
def test_between_two_layers(name):
    opset, nodes = CASES[name]
    nodes = [node("MatMul", ["x", "first"], ["a"]), *nodes, node("MatMul", ["b", "last"], ["y"])]
    ends = [helper.make_tensor_value_info(*each) for each in (("x", 1, [1, 6, 16]), ("y", 1, None))]
    stored = [numpy_helper.from_array(value, key) for key, value in CONSTANTS.items()]
    graph = helper.make_graph(nodes, "g", ends[:1], ends[1:], stored)
    model, x = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)]), normal(1, 6, 16)
    (expected,) = ReferenceEvaluator(model).run(None, {"x": x})
    assert relative_error(predict(import_model(model), x), expected) < 1e-5
