"""Converts TFLite's convolutions, pools and resizes. Its maps are (N, H, W, C), and `ir` has (N, C, H, W)."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tflite

from bitdial_spec.host.operations import Array, Numbers

from ..ir import Node, Unsupported, check_size, constant, reshape, take, transpose
from ..ops import movement, quantized, spatial
from ..ops.activations import apply
from ..ops.quantized import channel_qparams
from ..ops.transposed import conv_transpose
from .call import TfliteCall


def channels_first(x: Any) -> Any:
    return transpose(x, (0, 3, 1, 2))


def channels_last(x: Any) -> Any:
    return transpose(x, (0, 2, 3, 1))


def _stride(call: TfliteCall) -> list[int]:
    stride = [call.option("StrideH"), call.option("StrideW")]
    if min(stride) < 1:
        raise Unsupported(f"its stride is {stride}; the file is damaged")
    return stride


def _sliding(
    call: TfliteCall, sizes: Numbers, kernel: Sequence[int], spacing: Numbers = (1, 1)
) -> spatial.Sliding:
    """Returns how a kernel moves over a map of these sizes. `spacing` is a further dilation."""
    stride = _stride(call)
    dilation = [
        call.option(f"Dilation{axis}Factor", 1) * gap for axis, gap in zip("HW", spacing, strict=True)
    ]
    if call.option("Padding") == tflite.Padding.VALID:
        return spatial.Sliding(stride, dilation, [(0, 0)] * 2)
    return spatial.Sliding(stride, dilation, spatial.same_pads(sizes, kernel, stride, dilation))


def conv(call: TfliteCall, depthwise: bool) -> Node:
    """Converts a convolution. Its weights are (outputs, H, W, sources), or if depthwise (1, H, W, outputs).

    TensorFlow writes a dilated convolution as a plain one over a batch of interleaved parts of the map. That
    equals the dilated one with its result taken apart in the same way, which the next operator undoes.
    """
    x, block = _interleaved_source(call) or (call[0], (1, 1))
    weights = constant(call[1], "weights").transpose((3, 0, 1, 2) if depthwise else (0, 3, 1, 2))
    sliding = _sliding(call, x.shape[1:3], weights.shape[2:], block)
    qparams = channel_qparams(call.qparams[1], 3 if depthwise else 0)
    y = spatial.conv(
        channels_first(x), weights, call.bias(2), sliding, x.shape[3] // weights.shape[1], qparams
    )
    return channels_last(y) if block == (1, 1) else _to_phases(channels_last(y), block)


def _interleaved_source(call: TfliteCall) -> tuple[Node, Numbers] | None:
    """Returns the map and the block's shape, if a convolution of stride 1 reads a SPACE_TO_BATCH_ND."""
    x = node = call[0]
    while node not in call.phases and node.op == "reshape":
        (node,) = node.variables
    if node not in call.phases or _stride(call) != [1, 1]:
        return None
    source, block = call.phases[node]
    if node.ndim == 3 and node.shape[::2] == x.shape[::3]:  # A 1-D signal, which is made a row or a column.
        axis = 1 if x.shape[1] == 1 else 2
        if x.shape[axis] == 1:
            return movement.unsqueeze(source, [axis]), (1, *block) if axis == 1 else (*block, 1)
    return (source, block) if node.shape == x.shape and len(block) == 2 else None


def _to_phases(x: Node, block: Numbers) -> Node:
    """Moves the place within each block from the axes after the batch to the front of the batch."""
    rank = len(block)
    sizes, rest = [size // step for size, step in zip(x.shape[1:], block, strict=False)], x.shape[rank + 1 :]
    y = reshape(x, (x.shape[0], *np.ravel([sizes, block], "F"), *rest))
    order = (*range(2, 2 * rank + 1, 2), 0, *range(1, 2 * rank, 2), *range(2 * rank + 1, y.ndim))
    return reshape(transpose(y, order), (x.shape[0] * math.prod(block), *sizes, *rest))


def _margins(call: TfliteCall, sign: int) -> movement.Pads:
    """Returns the pads or crops that are the third operand, for every axis after the batch."""
    margins = (sign * np.reshape(call.numbers(2, "margins"), (-1, 2))).tolist()
    return [*margins, *[(0, 0)] * (call[0].ndim - 1 - len(margins))]


def space_to_batch(call: TfliteCall) -> Node:
    block, padded = tuple(call.numbers(1, "block")), movement.pad(call[0], _margins(call, 1))
    result = _to_phases(padded, block)
    call.phases[result] = padded, block
    return result


def batch_to_space(call: TfliteCall) -> Node:
    x, block = call[0], call.numbers(1, "block")
    rank = len(block)
    y = reshape(x, (*block, -1, *x.shape[1:]))
    paired = np.ravel([range(rank + 1, 2 * rank + 1), range(rank)], "F")
    y = transpose(y, (rank, *paired, *range(2 * rank + 1, y.ndim)))
    y = reshape(y, (y.shape[0], *np.multiply(x.shape[1 : rank + 1], block), *x.shape[rank + 1 :]))
    return movement.pad(y, _margins(call, -1))


def transposed_conv(call: TfliteCall) -> Node:
    """Converts TRANSPOSE_CONV, whose operands are the result's shape, weights, source and bias."""
    x, weights = call[2], constant(call[1], "weights")
    sizes, kernel = check_size(call.numbers(0, "shape")[1:3]), weights.shape[1:3]
    # It starts where the convolution that it is the transpose of would.
    stride, dilation, forward = _sliding(call, sizes, kernel)
    pads = [
        (before, (length - 1) * step + taps - before - size)
        for length, step, taps, (before, _), size in zip(
            x.shape[1:3], stride, kernel, forward, sizes, strict=True
        )
    ]
    sliding, qparams = spatial.Sliding(stride, dilation, pads), channel_qparams(call.qparams[1], 0)
    y = conv_transpose(channels_first(x), weights.transpose(3, 0, 1, 2), call.bias(3, 2), sliding, 1, qparams)
    return channels_last(y)


def fully_connected(call: TfliteCall) -> Node:
    if call.option("WeightsFormat"):
        raise Unsupported("its weights are shuffled for one kind of processor; convert it without that")
    x, weights, bias = call[0], call[1], call.bias(2)
    keeps_axes = call.option("KeepNumDims") or x.shape[-1:] == weights.shape[1:]
    x = x if keeps_axes else reshape(x, (-1, weights.shape[1]))
    if isinstance(weights, Node):
        y = quantized.matmul(x, weights, call.qparams, (False, True))
        y = y if bias is None else y + bias
    else:
        y = spatial.linear(x, weights, bias, channel_qparams(call.qparams[1], 0))
    return y if call.option("KeepNumDims") else reshape(y, (-1, weights.shape[0]))


def pool(call: TfliteCall, kind: str) -> Node:
    """Converts a pool of the kind `max`, `average` or `l2`. Padding never counts."""
    x, kernel = channels_first(call[0]), [call.option("FilterHeight"), call.option("FilterWidth")]
    window = kernel, _sliding(call, x.shape[2:], kernel), False
    if kind == "max":
        return channels_last(spatial.max_pool(x, *window))
    mean = spatial.average_pool(x * x if kind == "l2" else x, *window, count_pads=False)
    return channels_last(apply("sqrt", mean) if kind == "l2" else mean)


def resize(call: TfliteCall, nearest: bool) -> Node:
    x, aligned = channels_first(call[0]), call.option("AlignCorners")
    middle = np.float32(0.5 if call.option("HalfPixelCenters") else 0)
    matrices: dict[int, Array] = {}
    for axis, outputs in zip((2, 3), check_size(call.numbers(1, "size")), strict=True):
        size, ends = x.shape[axis], int(aligned and outputs > 1)
        positions = (np.arange(outputs, dtype=np.float32) + middle) * np.float32(
            (size - ends) / (outputs - ends)
        )
        if nearest:
            x = take(x, np.floor(positions + 0.5 * aligned).clip(0, size - 1), axis)
        elif outputs != size:
            matrices[axis] = spatial.linear_interpolation(positions - middle, size)
    return channels_last(spatial.interpolate(x, matrices))
