"""Converts PyTorch's normalizations, attention, embeddings and indexing to the primitives of `ir`."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ..ir import Node, Unsupported, along, axis_of, constant, reshape, take, transpose
from ..ops import attention, indexing, movement, normalization, spatial
from ..ops.activations import apply

if TYPE_CHECKING:
    from .aten import AtenCall, Converter


def _last_axes(call: AtenCall) -> range:
    return range(-len(call["normalized_shape"]), 0)


def _layer_norm(call: AtenCall) -> Node:
    return normalization.layer_norm(call[0], _last_axes(call), call["eps"], call["weight"], call["bias"])


def _rms_norm(call: AtenCall) -> Node:
    epsilon = torch.finfo(torch.float32).eps if call["eps"] is None else call["eps"]
    return normalization.rms_norm(call[0], _last_axes(call), epsilon, call["weight"])


def group_norm(call: AtenCall, groups: int) -> Node:
    return normalization.group_norm(call[0], groups, call["eps"], call["weight"], call["bias"])


def _variance(call: AtenCall) -> Node:
    correction = call["unbiased"] if "unbiased" in call.arguments else call["correction"]
    return normalization.variance(
        call[0], call.axes, 1 if correction is None else correction, call["keepdim"]
    )


def _with_mean(call: AtenCall, spread: Node) -> list[Node]:
    return [spread, along("mean", call[0], call.axes, bool(call["keepdim"]))]


def _attention(call: AtenCall) -> Node:
    if call["dropout_p"]:
        raise Unsupported("it drops weights even in evaluation mode; pass dropout_p=0 unless self.training")
    query, key, value = call[:3]
    biases = []
    if (mask := call["attn_mask"]) is not None:
        biases.append(attention.as_bias(mask) if call.types["attn_mask"] == torch.bool else mask)
    if call["is_causal"]:
        biases.append(attention.as_bias(attention.distances(query.shape[-2], key.shape[-2]) <= 0))
    return attention.attend(query, key, value, biases, call["scale"]).result


def _add_product(call: AtenCall) -> Node:
    product = spatial.matmul(call[1], call[2]) * call["alpha"]
    return product + call[0] * call["beta"] if call["beta"] else product


def _index(call: AtenCall) -> Any:
    x, chosen = call[0], [(axis, index) for axis, index in enumerate(call[1]) if index is not None]
    axis, index = chosen[0]
    if len(chosen) == 1 and (isinstance(index, Node) or index.dtype != bool):
        return indexing.gather(x, index, axis)
    if len(chosen) == 1 and index.ndim == 1:
        return take(x, np.flatnonzero(index), axis)
    indices = tuple(slice(None) if each is None else constant(each, "index") for each in call[1])
    return indexing.select(x, lambda places: places[indices])


def _windows(x: Node, axis: int, size: int, step: int, dilation: int = 1) -> Node:
    """Returns the windows along an axis. Each window's elements lie on a new last axis."""
    starts = np.arange(0, x.shape[axis] - (size - 1) * dilation, step)
    y = take(x, starts[:, None] + np.arange(size) * dilation, axis)
    return transpose(y, (*range(axis + 1), *range(axis + 2, y.ndim), axis + 1))


def _patches(call: AtenCall) -> Node:
    """Converts `F.unfold`."""
    x = movement.pad(call[0], [(size, size) for size in call.each("padding", 2, 0)])
    first = x.ndim - 2
    windows = zip(*(call.each(name, 2) for name in ("kernel_size", "stride", "dilation")), strict=True)
    for axis, window in enumerate(windows, start=first):
        x = _windows(x, axis, *window)
    return reshape(transpose(x, (*range(first), -2, -1, -4, -3)), call.shape)


# The further results of a `native` operator serve only its backward pass.
TABLE: dict[str, Converter] = {
    "layer_norm": _layer_norm,
    "native_layer_norm": lambda c: [_layer_norm(c), None, None],
    "rms_norm": _rms_norm,
    "fused_rms_norm": lambda c: [_rms_norm(c), None],
    "group_norm": lambda c: group_norm(c, c["num_groups"]),
    "native_group_norm": lambda c: [group_norm(c, c["group"]), None, None],
    "var": _variance,
    "std": lambda c: apply("sqrt", _variance(c)),
    "var_mean": lambda c: _with_mean(c, _variance(c)),
    "std_mean": lambda c: _with_mean(c, apply("sqrt", _variance(c))),
    "scaled_dot_product_attention": _attention,
    "safe_softmax": lambda c: along("softmax", c[0], c.axes),
    "baddbmm": _add_product,
    "einsum": lambda c: attention.einsum(c[0], c[1]),
    "embedding": lambda c: indexing.gather(c[0], c[1], 0),
    "index_select": lambda c: indexing.gather(c[0], c["index"], c["dim"]),
    "index": _index,
    "gather": lambda c: indexing.gather_elements(c[0], c["index"], c["dim"]),
    "tril": lambda c: indexing.triangle(c[0], c[1], upper=False),
    "triu": lambda c: indexing.triangle(c[0], c[1], upper=True),
    "unfold": lambda c: _windows(c[0], axis_of(c[0], c[1]), c[2], c[3]),
    "im2col": _patches,
}
