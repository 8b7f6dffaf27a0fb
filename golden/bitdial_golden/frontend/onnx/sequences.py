"""Converts ONNX's normalizations, attention, embeddings and indexing to the primitives of `ir`."""

from typing import TYPE_CHECKING, Any

import numpy as np

from ..ir import Node, axis_of, concat, constant, elementwise, reshape, take
from ..ops import attention, indexing, movement, normalization

if TYPE_CHECKING:
    from .operators import Converter, OnnxCall


def _epsilon(call: OnnxCall) -> float:
    call.attribute("stash_type")
    return float(call.attribute("epsilon", 1e-5))


def _last_axes(call: OnnxCall) -> list[int]:
    return call.across(range(axis_of(call[0], call.attribute("axis", -1)), call[0].ndim))


def _group_norm(call: OnnxCall) -> Node:
    # In opset 18 there is one scale and one bias for each group.
    channels = np.arange(call[0].shape[1])
    gain, offset = (take(each, channels * each.size // len(channels), 0) for each in (call[1], call[2]))
    return normalization.group_norm(call[0], call.attribute("num_groups"), _epsilon(call), gain, offset)


def _split_heads(x: Any, heads: int | None) -> Any:
    """Returns (batch, heads, tokens, channels), given that or (batch, tokens, heads * channels)."""
    return x if x.ndim == 4 else movement.swap(reshape(x, (*x.shape[:2], heads or 0, -1)), 1, 2)


def _like(y: Node, x: Any) -> Node:
    """Joins the heads of `y` if those of `x` were joined."""
    return y if x.ndim == 4 else reshape(movement.swap(y, 1, 2), (y.shape[0], y.shape[2], -1))


def _attention(call: OnnxCall) -> list[Any]:
    call.attribute("softmax_precision")
    query = _split_heads(call[0], call.attribute("q_num_heads"))
    key, value = (_split_heads(call[index], call.attribute("kv_num_heads")) for index in (1, 2))
    offset: Any = 0
    if call[4] is not None:
        offset, key, value = call[4].shape[2], concat([call[4], key], 2), concat([call[5], value], 2)
    queries, keys = query.shape[2], key.shape[2]
    biases = []
    if (mask := call[3]) is not None:
        mask = attention.as_bias(mask) if call.operand_types[3].kind == "b" else mask
        missing = keys - mask.shape[-1] if mask.shape[-1] > 1 else 0
        biases.append(movement.pad(mask, [(0, missing)], value=float(attention.as_bias(False))))
    if call[6] is not None:
        lengths = reshape(call[6], (-1, 1, 1, 1))
        biases.append(attention.as_bias(elementwise("gt", lengths, np.arange(keys))))
        offset = elementwise("sub", lengths, queries)
    after = elementwise("sub", attention.distances(queries, keys), offset)
    left, right = (call.attribute(f"{side}_window_size", -1) for side in ("left", "right"))
    right = 0 if call.attribute("is_causal") else right
    limits = [(after, -left)] * (left >= 0) + [(right, after)] * (right >= 0)
    biases += [attention.as_bias(elementwise("ge", *pair)) for pair in limits]
    stages = attention.attend(
        query, key, value, biases, call.attribute("scale"), call.attribute("softcap", 0)
    )
    return [
        _like(stages.result, call[0]),
        key,
        value,
        stages[call.choice("qk_matmul_output_mode", 0, 1, 2, 3)],
    ]


def _rotate(call: OnnxCall) -> Node:
    x = _split_heads(call[0], call.attribute("num_heads"))
    half = (call.attribute("rotary_embedding_dim") or x.shape[-1]) // 2
    cos, sin = (
        movement.unsqueeze(each if call[3] is None else indexing.gather(each, call[3], 0), [1])
        for each in (call[1], call[2])
    )
    turned = np.arange(2 * half)
    angle, second = np.divmod(turned, 2) if call.attribute("interleaved") else np.divmod(turned, half)[::-1]
    partner = np.empty(2 * half, np.intp)
    partner[np.lexsort((second, angle))] = np.lexsort((-second, angle))
    y = take(x, turned, -1) * take(cos, angle, -1)
    y = y + take(x, partner, -1) * elementwise("mul", take(sin, angle, -1), 2.0 * second - 1)
    return _like(concat([y, movement.cut(x, -1, 2 * half, None)], -1), call[0])


def _gather_nd(call: OnnxCall) -> Node:
    indices, count = constant(call[1], "indices"), call.attribute("batch_dims", 0)
    batch = np.indices(indices.shape[:-1], sparse=True)[:count]
    return indexing.select(call[0], lambda places: places[(*batch, *np.moveaxis(indices, -1, 0))])


def _standardize(call: OnnxCall) -> Node:
    return normalization.layer_norm(call[0], call.across(call.attribute("axes", [0, 2, 3])), 1e-18)


OPERATORS: dict[str, Converter] = {
    "LayerNormalization": lambda c: normalization.layer_norm(c[0], _last_axes(c), _epsilon(c), c[1], c[2]),
    "RMSNormalization": lambda c: normalization.rms_norm(c[0], _last_axes(c), _epsilon(c), c[1]),
    "GroupNormalization": _group_norm,
    "InstanceNormalization": lambda c: normalization.group_norm(c[0], c[0].shape[1], _epsilon(c), c[1], c[2]),
    "MeanVarianceNormalization": _standardize,
    "Attention": _attention,
    "RotaryEmbedding": _rotate,
    "Einsum": lambda c: attention.einsum(c.attribute("equation"), c.operands),
    "Gather": lambda c: indexing.gather(c[0], c[1], c.attribute("axis", 0)),
    "GatherElements": lambda c: indexing.gather_elements(c[0], c[1], c.attribute("axis", 0)),
    "GatherND": _gather_nd,
    "Trilu": lambda c: indexing.triangle(c[0], c.numbers(1, "k", [0])[0], c.attribute("upper", 1)),
}
