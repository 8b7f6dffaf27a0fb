"""Converts each PyTorch operator to the primitives of `ir`.

Operators go by their ATen names, without any leading or trailing underscores.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from bitdial_spec.host.operations import ELEMENTWISE, Numbers

from ..ir import Node, Unsupported, along, axis_of, concat, constant, refused, reshape, take, transpose
from ..ops import activations, functions, movement, quantized, spatial
from ..ops.activations import apply
from ..ops.transposed import conv_transpose
from . import sequences


class AtenCall:
    """An operator's arguments, by position or by name, and the shape and type of its first result."""

    def __init__(self, arguments: dict[str, Any], shape: Numbers, dtype: torch.dtype | None) -> None:
        self.arguments, self.shape, self.dtype = arguments, shape, dtype
        self.qparams: list[quantized.ElementQParams] = [None] * len(arguments)
        """For each argument, its parameters if it is a dequantized constant."""
        self.types: dict[str, torch.dtype | None] = {}
        """The type of each argument that is a tensor."""

    def __getitem__(self, key: int | slice | str) -> Any:
        """Returns an argument by position or by name. A name that this overload lacks returns None."""
        return self.arguments.get(key) if isinstance(key, str) else list(self.arguments.values())[key]

    def each(self, name: str, rank: int, default: Any = 1) -> list[int]:
        """Returns an argument as a list with one value for each spatial axis, repeating a single value."""
        return list(np.broadcast_to(self[name] or default, rank).tolist())

    @property
    def axes(self) -> list[int]:
        """The axes that the `dim` argument names, or every axis if it names none."""
        dim = self["dim"]
        return [dim] if isinstance(dim, int) else dim or list(range(self[0].ndim))


Converter = Callable[[AtenCall], Any]
ALIASES = {f"arc{op[1:]}": op for op in ("asin", "acos", "atan", "atan2", "asinh", "acosh", "atanh")} | {
    "absolute": "abs",
    "fix": "trunc",
    "sgn": "sign",
    "float_power": "pow",
    "greater": "gt",
    "greater_equal": "ge",
    "special_gammaln": "lgamma",
    "special_psi": "digamma",
    "special_modified_bessel_i0": "i0",
}
"""Other names for the host's elementwise operations."""
PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def _conv(call: AtenCall, transposed: bool = False) -> Node:
    x, weights = call[0], constant(call["weight"], "weights")
    kernel = weights.shape[2:]
    stride, dilation = call.each("stride", len(kernel)), call.each("dilation", len(kernel))
    if call["padding"] == "same":
        pads = spatial.same_pads(x.shape[-len(kernel) :], kernel, stride, dilation)
    elif call["padding"] == "valid":
        pads = [(0, 0)] * len(kernel)
    else:
        extra = call.each("output_padding", len(kernel), 0)
        pads = [
            (size, size - more)
            for size, more in zip(call.each("padding", len(kernel), 0), extra, strict=True)
        ]
    sliding, groups = spatial.Sliding(stride, dilation, pads), call["groups"]
    if transposed or call["transposed"]:
        qparams = quantized.transposed_qparams(call.qparams[1], groups)
        return conv_transpose(x, weights, call["bias"], sliding, groups, qparams)
    return spatial.conv(
        x, weights, call["bias"], sliding, groups, quantized.channel_qparams(call.qparams[1], 0)
    )


def _pool(call: AtenCall, rank: int, average: bool) -> Node:
    kernel = call.each("kernel_size", rank)
    pads = [(size, size) for size in call.each("padding", rank, 0)]
    sliding = spatial.Sliding(call.each("stride", rank, kernel), call.each("dilation", rank), pads)
    window = call[0], kernel, sliding, call["ceil_mode"]
    if average:
        return spatial.average_pool(*window, call["count_include_pad"], call["divisor_override"])
    return spatial.max_pool(*window)


def _with_indices(values: Node) -> list[Node]:
    """Returns a max pool's two results. The indices are refused, which matters only if something
    reads them.
    """
    reason = "the core does not keep where a maximum was; set return_indices=False"
    return [values, refused([values], values.shape, reason)]


def _batch_norm(call: AtenCall) -> Node:
    if call["use_input_stats"]:
        return sequences.group_norm(call, call[0].shape[1])
    if call["training"] or call["running_mean"] is None:
        raise Unsupported(
            "it has no running statistics; set track_running_stats=True, and train or calibrate it"
        )
    return activations.batch_norm(
        call[0], call["weight"], call["bias"], call["running_mean"], call["running_var"], call["eps"]
    )


def _dropout(call: AtenCall) -> Any:
    if call["train"] and call["p"]:
        raise Unsupported("it drops elements even in evaluation mode; pass training=self.training")
    return call[0]


def _pad(call: AtenCall, mode: str) -> Node:
    pads = list(zip(call[1][-2::-2], call[1][::-2], strict=True))
    return movement.pad(call[0], pads, PAD_MODES[mode], call["value"] or 0.0)


def _resize(call: AtenCall, mode: str, antialias: bool = False) -> Node:
    """Converts a resize. Torch itself resizes a probe along each axis, so that its exact rounding is kept."""
    x, matrices = call[0], {}
    named = [call[name] for name in ("scales", "scales_h", "scales_w") if name in call.arguments]
    for axis, scale in enumerate(call["scale_factors"] or named or [None] * (x.ndim - 2), start=2):
        size, nearest = x.shape[axis], mode.startswith("nearest")
        probe = torch.arange(size, dtype=torch.float32)[None] if nearest else torch.eye(size)
        target: Any = {"scale_factor": (1.0, scale)} if scale else {"size": (1, call.shape[axis])}
        resized = functional.interpolate(
            probe[None, :, None],
            mode=mode,
            align_corners=call["align_corners"],
            antialias=antialias,
            **target,
        )[0, :, 0]
        if nearest:
            x = take(x, resized[0].long().numpy(), axis)
        elif not torch.equal(resized, probe):
            matrices[axis] = resized.T.numpy()
    return spatial.interpolate(x, matrices)


def _view(call: AtenCall) -> Any:
    if call["dtype"] is not None:
        raise Unsupported("it reads the bits of a tensor as another type; convert with .to() instead")
    return reshape(call[0], call.shape)


def _cast(call: AtenCall) -> Any:
    if call.dtype == torch.bool:
        return apply("gt", apply("abs", call[0]), 0.0)
    return call[0] if call.dtype is None or call.dtype.is_floating_point else apply("trunc", call[0])


def _divide(call: AtenCall) -> Node:
    quotient = apply("div", call[0], call[1])
    return apply(call["rounding_mode"], quotient) if call["rounding_mode"] else quotient


def _scaled(value: Any, factor: float | None) -> Any:
    return value if factor in (1, None) else value * factor


def _extreme(call: AtenCall, largest: bool) -> Any:
    """Converts `max` or `min`, in its elementwise form or as a reduction."""
    if call["other"] is not None:
        return apply("maximum" if largest else "minimum", call[0], call["other"])
    x, keep = call[0] if largest else -call[0], bool(call["keepdim"])
    best = along("max", x, call.axes, keep)
    best = best if largest else -best
    return [best, along("argmax", x, call.axes, keep)] if isinstance(call["dim"], int) else best


def _argmax(call: AtenCall, x: Node) -> Node:
    flat = call["dim"] is None
    return reshape(along("argmax", reshape(x, [-1]) if flat else x, [call["dim"] or 0]), call.shape)


def _split(call: AtenCall) -> list[Node]:
    size, length = call[0].shape[call["dim"]], call[1]
    if "chunks" in call.arguments:
        length = -(-size // length)
    sizes = length if isinstance(length, list) else [min(length, size - at) for at in range(0, size, length)]
    return movement.split(call[0], sizes, call["dim"])


def _along_each(call: AtenCall, reorder: Callable[[Any, int], Any]) -> Any:
    """Reorders each axis in `dims`. `reorder` takes the axis's indices and its position in `dims`."""
    x = call[0]
    for place, axis in enumerate(call["dims"]):
        x = take(x, reorder(np.arange(x.shape[axis]), place), axis)
    return x


def _roll(call: AtenCall) -> Any:
    if not call["dims"]:
        return reshape(take(reshape(call[0], [-1]), np.roll(np.arange(call[0].size), call[1]), 0), call.shape)
    return _along_each(call, lambda order, place: np.roll(order, call["shifts"][place]))


def _repeat_interleave(call: AtenCall) -> Any:
    x, axis = (reshape(call[0], [-1]), 0) if call["dim"] is None else (call[0], call["dim"])
    return take(x, np.repeat(np.arange(x.shape[axis]), constant(call[1], "count")), axis)


def _move_axes(call: AtenCall) -> Any:
    # Each axis of the probe is as long as its own number, so the probe's shape is the permutation.
    probe = np.moveaxis(np.empty((0, *range(1, call[0].ndim))), call[1], call[2])
    return transpose(call[0], probe.shape)


def _channel_shuffle(call: AtenCall) -> Any:
    return take(call[0], np.arange(call[0].shape[1]).reshape(call["groups"], -1).T.ravel(), 1)


def _glu(call: AtenCall) -> Node:
    value, gate = movement.split(call[0], [call.shape[call["dim"]]] * 2, call["dim"])
    return value * apply("sigmoid", gate)


def _round(call: AtenCall) -> Node:
    scale = 10.0 ** (call["decimals"] or 0)
    return apply("round", call[0]) if scale == 1 else apply("round", call[0] * scale) / scale


def _direct(op: str) -> Converter:
    """Returns a converter that applies one elementwise operation to the arguments."""
    return lambda c: apply(op, *c[:])


def _composed(function: Callable[..., Node]) -> Converter:
    return lambda c: function(*c[:])


def _bitwise(call: AtenCall, logical: str) -> Node:
    if call.dtype != torch.bool:
        raise Unsupported("it combines the bits of integers; only truth values can be combined")
    return functions.BY_TORCH_NAME[logical](*call[:])


def _invert(call: AtenCall) -> Node:
    return float(~torch.zeros((), dtype=call.dtype)) - call[0]


def _rrelu(call: AtenCall) -> Node:
    if call["training"]:
        raise Unsupported("it is random even in evaluation mode; pass training=self.training")
    return activations.leaky_relu(call[0], (call["lower"] + call["upper"]) / 2)


# A key lists all the operators that share a converter.
_TABLE: dict[str, Converter] = {
    **sequences.TABLE,
    **{f"{op} special_{op}": _direct(op) for op in ELEMENTWISE},
    **{f"{op} special_{op}": _composed(function) for op, function in functions.BY_TORCH_NAME.items()},
    **{alias: _direct(op) for alias, op in ALIASES.items()},
    "conv1d conv2d conv3d convolution": _conv,
    "conv_transpose1d conv_transpose2d": lambda c: _conv(c, transposed=True),
    "linear": lambda c: spatial.linear(c[0], c[1], c[2], quantized.channel_qparams(c.qparams[1], 0)),
    "matmul mm bmm mv": lambda c: quantized.matmul(c[0], c[1], c.qparams),
    "addmm": lambda c: (
        _scaled(quantized.matmul(c[1], c[2], c.qparams[1:]), c["alpha"]) + _scaled(c[0], c["beta"])
    ),
    "batch_norm instance_norm": _batch_norm,
    "native_batch_norm_legit_no_training": lambda c: [_batch_norm(c), None, None],
    "max_pool1d": lambda c: _pool(c, 1, False),
    "max_pool2d": lambda c: _pool(c, 2, False),
    "max_pool1d_with_indices": lambda c: _with_indices(_pool(c, 1, False)),
    "max_pool2d_with_indices": lambda c: _with_indices(_pool(c, 2, False)),
    "avg_pool1d": lambda c: _pool(c, 1, True),
    "avg_pool2d": lambda c: _pool(c, 2, True),
    "adaptive_avg_pool1d": lambda c: spatial.adaptive_pool(c[0], c.shape[-1:], True),
    "adaptive_avg_pool2d": lambda c: spatial.adaptive_pool(c[0], c.shape[-2:], True),
    "adaptive_max_pool1d": lambda c: _with_indices(spatial.adaptive_pool(c[0], c.shape[-1:], False)),
    "adaptive_max_pool2d": lambda c: _with_indices(spatial.adaptive_pool(c[0], c.shape[-2:], False)),
    "upsample_nearest1d upsample_nearest2d": lambda c: _resize(c, "nearest"),
    "upsample_nearest_exact1d upsample_nearest_exact2d": lambda c: _resize(c, "nearest-exact"),
    "upsample_linear1d upsample_bilinear2d": lambda c: _resize(c, "bilinear"),
    "upsample_bilinear2d_aa": lambda c: _resize(c, "bilinear", antialias=True),
    "upsample_bicubic2d": lambda c: _resize(c, "bicubic"),
    "upsample_bicubic2d_aa": lambda c: _resize(c, "bicubic", antialias=True),
    # Activations.
    "relu": lambda c: activations.relu(c[0]),
    "relu6": lambda c: activations.clamp(c[0], 0.0, 6.0),
    "hardtanh clamp clip": lambda c: activations.clamp(*c[:]),
    "clamp_min": lambda c: activations.clamp(c[0], c[1]),
    "clamp_max": lambda c: activations.clamp(c[0], None, c[1]),
    "leaky_relu": lambda c: activations.leaky_relu(*c[:]),
    "prelu prelu_kernel": lambda c: activations.leaky_relu(c[0], activations.per_channel(c[0], c[1])),
    "rrelu": _rrelu,
    "elu": lambda c: activations.elu(*c[:]),
    "celu": lambda c: activations.celu(*c[:]),
    "selu": lambda c: activations.selu(c[0]),
    "silu": lambda c: activations.silu(c[0]),
    "gelu": lambda c: activations.gelu(*c[:]),
    "mish": lambda c: activations.mish(c[0]),
    "hardsigmoid": lambda c: activations.hard_sigmoid(c[0]),
    "hardswish": lambda c: activations.hard_swish(c[0]),
    "softplus": lambda c: activations.softplus(*c[:]),
    "log_sigmoid": lambda c: -apply("softplus", -c[0]),
    "threshold": lambda c: activations.threshold(*c[:]),
    "hardshrink": lambda c: activations.shrink(c[0], c[1], 0.0),
    "softshrink": lambda c: activations.shrink(c[0], c[1], c[1]),
    "glu": _glu,
    # Arithmetic.
    "add": lambda c: apply("add", c[0], _scaled(c[1], c["alpha"])),
    "sub subtract": lambda c: apply("sub", c[0], _scaled(c[1], c["alpha"])),
    "rsub": lambda c: apply("sub", c[1], _scaled(c[0], c["alpha"])),
    "multiply": _direct("mul"),
    "div divide true_divide": _divide,
    "floor_divide": lambda c: apply("floor", apply("div", c[0], c[1])),
    "remainder": lambda c: functions.modulo(c[0], c[1]),
    "addcmul": lambda c: c[0] + _scaled(c[1] * c[2], c["value"]),
    "neg negative": lambda c: -c[0],
    "reciprocal": lambda c: 1.0 / c[0],
    "rsqrt": lambda c: apply("pow", c[0], -0.5),
    "square": lambda c: c[0] * c[0],
    "round special_round": _round,
    "log2": lambda c: apply("log", c[0]) / math.log(2),
    "log10": lambda c: apply("log", c[0]) / math.log(10),
    "special_expit": _direct("sigmoid"),
    "lt less": lambda c: apply("gt", c[1], c[0]),
    "le less_equal": lambda c: apply("ge", c[1], c[0]),
    "ne not_equal": lambda c: 1.0 - apply("eq", c[0], c[1]),
    "logical_not": lambda c: apply("eq", c[0], 0.0),
    "bitwise_not": _invert,
    "bitwise_and and": lambda c: _bitwise(c, "logical_and"),
    "bitwise_or or": lambda c: _bitwise(c, "logical_or"),
    "bitwise_xor xor": lambda c: _bitwise(c, "logical_xor"),
    "masked_fill": lambda c: apply("where", c[1], c[2], c[0]),
    # Along axes.
    "mean": lambda c: along("mean", c[0], c.axes, bool(c["keepdim"])),
    "sum": lambda c: along("sum", c[0], c.axes, bool(c["keepdim"])),
    "amax": lambda c: along("max", c[0], c.axes, c["keepdim"]),
    "amin": lambda c: -along("max", -c[0], c.axes, c["keepdim"]),
    "max": lambda c: _extreme(c, True),
    "min": lambda c: _extreme(c, False),
    "argmax": lambda c: _argmax(c, c[0]),
    "argmin": lambda c: _argmax(c, -c[0]),
    "softmax": lambda c: along("softmax", c[0], c.axes),
    "log_softmax": lambda c: along("log_softmax", c[0], c.axes),
    "cumsum": lambda c: along("cumsum", c[0], c.axes),
    "linalg_vector_norm norm": lambda c: activations.norm(
        c[0], 2 if c[1] is None else c[1], c.axes, bool(c["keepdim"])
    ),
    "topk": lambda c: movement.top(c[0], c["k"], axis_of(c[0], c["dim"]), c["largest"]),
    # Movement.
    "clone contiguous detach alias lift_fresh_copy positive": lambda c: c[0],
    "dropout feature_dropout alpha_dropout feature_alpha_dropout": _dropout,
    "to to_copy type_as": _cast,
    "view view_as reshape reshape_as unsafe_view flatten unflatten squeeze unsqueeze ravel": _view,
    "permute": lambda c: transpose(c[0], c[1]),
    "transpose swapaxes swapdims": lambda c: movement.swap(*c[:]),
    "t numpy_T": lambda c: transpose(c[0], range(c[0].ndim)[::-1]),
    "mT": lambda c: movement.swap(c[0], -1, -2),
    "movedim moveaxis": _move_axes,
    "cat concat concatenate": lambda c: concat(c[0], c["dim"]),
    "stack": lambda c: concat([movement.unsqueeze(each, [c["dim"]]) for each in c[0]], c["dim"]),
    "slice": lambda c: movement.cut(*c[:]),
    "narrow": lambda c: take(c[0], c["start"] + np.arange(c["length"]), c["dim"]),
    "select": lambda c: take(c[0], c["index"], c["dim"]),
    "split split_with_sizes chunk": _split,
    "unbind": lambda c: [take(c[0], index, c["dim"]) for index in range(c[0].shape[c["dim"]])],
    "flip": lambda c: _along_each(c, lambda order, _: order[::-1]),
    "roll": _roll,
    "expand expand_as broadcast_to": lambda c: movement.expand(c[0], c.shape),
    "copy": lambda c: movement.expand(c[1], c.shape),
    "fill": lambda c: movement.expand(c[1] if isinstance(c[1], Node) else np.array(c[1]), c.shape),
    "repeat tile": lambda c: movement.tile(c[0], c[1]),
    "repeat_interleave": _repeat_interleave,
    "slice_scatter": lambda c: movement.overwrite(
        c[0], c["dim"], slice(c["start"], c["end"], c["step"]), c["src"]
    ),
    "select_scatter": lambda c: movement.overwrite(
        c[0], c["dim"], [c["index"]], movement.unsqueeze(c["src"], [c["dim"]])
    ),
    "pad": lambda c: _pad(c, c["mode"]),
    "constant_pad_nd": lambda c: _pad(c, "constant"),
    "reflection_pad1d reflection_pad2d": lambda c: _pad(c, "reflect"),
    "replication_pad1d replication_pad2d": lambda c: _pad(c, "replicate"),
    "pixel_shuffle": lambda c: movement.depth_to_space(c[0], c[1], channels_first=True),
    "pixel_unshuffle": lambda c: movement.space_to_depth(c[0], c[1], channels_first=True),
    "channel_shuffle": _channel_shuffle,
    "new_zeros": lambda c: np.zeros(c.shape),
    "new_ones": lambda c: np.ones(c.shape),
    "new_full": lambda c: np.full(c.shape, c["fill_value"]),
}
OPERATORS = {name: converter for names, converter in _TABLE.items() for name in names.split()}
