"""Convolutions, matrix products, pooling and resizing, written in the primitives of `ir`."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bitdial_spec.host.operations import Array, Numbers
from bitdial_spec.layers import Window
from bitdial_spec.limits import MAX_SOURCE_ELEMENTS, MAX_TENSOR_ELEMENTS

from ..ir import Kernel, Node, Primitive, Unsupported, along, check_size, constant, reshape, take
from .movement import Pads, pad, spread, swap

WeightQParams = tuple[Array, Array] | None
"""The scale and the int8 zero point of each output channel, or None for float weights."""
MAX_CORE_UPSAMPLING = 8
MAX_HOST_POOLING = 9
"""The host can do a max pool that shrinks a map by at most this factor. It has to read the whole map."""


def same_pads(
    sizes: Numbers, kernel: Sequence[int], stride: Sequence[int], dilation: Sequence[int], lower: bool = False
) -> Pads:
    """Returns the pads that give `ceil(size / stride)` outputs.

    If their total is odd, the extra one goes at the end, or at the start if `lower` is set.
    """
    pads = []
    for size, taps, step, gap in zip(sizes, kernel, stride, dilation, strict=True):
        total = max((-(-size // step) - 1) * step + (taps - 1) * gap + 1 - size, 0)
        before = (total + lower) // 2
        pads.append((before, total - before))
    return pads


class Sliding(NamedTuple):
    """How a kernel moves. Each field has an entry for each spatial axis."""

    stride: Sequence[int]
    dilation: Sequence[int]
    pads: Pads

    @classmethod
    def plain(cls, rank: int) -> Sliding:
        """Returns a stride and a dilation of 1, with no padding."""
        return cls([1] * rank, [1] * rank, [(0, 0)] * rank)


class _Geometry:
    """Checks a 1-D or 2-D window over `x`, and expresses it as a 2-D window over (N, C, H, W)."""

    def __init__(self, x: Node, kernel: Sequence[int], sliding: Sliding, ceil: bool = False) -> None:
        rank, (stride, dilation, pads) = len(kernel), sliding
        if rank > 2:
            raise Unsupported(
                f"it is {rank}-D, and the core has 1-D and 2-D windows; fold depth into channels"
            )
        if not all(1 <= each <= MAX_SOURCE_ELEMENTS for each in (*kernel, *stride, *dilation)):
            raise Unsupported(f"its kernel, stride and dilation must be from 1 to {MAX_SOURCE_ELEMENTS:,}")
        # Negative pads crop the source.
        x = pad(x, [(min(before, 0), min(after, 0)) for before, after in pads])
        self.leading, self.rank, ones = x.shape[: -rank - 1], rank, (1,) * (2 - rank)
        self.source = reshape(x, (math.prod(self.leading), x.shape[-rank - 1], *ones, *x.shape[-rank:]))
        self.pads = [(0, 0)] * len(ones) + [
            (max(int(before), 0), max(int(after), 0)) for before, after in pads
        ]
        padded = math.prod(
            size + sum(ends) for size, ends in zip(self.source.shape[2:], self.pads, strict=True)
        )
        if padded * self.source.shape[1] > MAX_TENSOR_ELEMENTS:
            raise Unsupported(
                f"with its padding, its input is past the limit of {MAX_TENSOR_ELEMENTS:,} elements"
            )
        taps, steps, gaps = ((*ones, *map(int, each)) for each in (kernel, stride, dilation))
        self.taps = []
        """For each axis, the source position that each output reads with each tap, as (outputs, taps)."""
        for size, count, step, gap, (before, after) in zip(
            self.source.shape[2:], taps, steps, gaps, self.pads, strict=True
        ):
            outputs = (size + before + after - (count - 1) * gap - 1 + (step - 1) * ceil) // step + 1
            # Rounding up must not add a window that starts beyond the source.
            outputs -= ceil and (outputs - 1) * step >= size + before
            if outputs < 1:
                raise Unsupported(f"its window is larger than its padded input, of shape {x.shape}")
            check_size((outputs, count))
            self.taps.append(np.arange(outputs)[:, None] * step + np.arange(count) * gap - before)
        self.window = Window(
            kernel=(taps[0], taps[1]),
            stride=(steps[0], steps[1]),
            dilation=(gaps[0], gaps[1]),
            pads=(self.pads[0][0], self.pads[1][0]),
        )

    def node(self, op: Primitive, channels: int, **details: Any) -> Node:
        """Returns the node that applies `op` over this window, reshaped to the rank of `x`."""
        shape = (self.source.shape[0], channels, *map(len, self.taps))
        node = Node(op, (self.source,), shape, window=self.window, **details)
        return reshape(node, (*self.leading, channels, *shape[-self.rank :]))


def _kernel(weights: Array, bias: Any, groups: int, qparams: WeightQParams) -> Kernel:
    offsets = np.broadcast_to(constant(0.0 if bias is None else bias, "bias").ravel(), len(weights))
    return Kernel(
        weights=weights.astype(np.float32), bias=offsets.astype(np.float32), groups=groups, qparams=qparams
    )


def conv(
    x: Node,
    weights: Any,
    bias: Any,
    sliding: Sliding,
    groups: int,
    qparams: WeightQParams = None,
    host_form: Node | None = None,
) -> Node:
    """Returns a convolution of `x`. `weights` is (output channels, source channels / groups, *kernel)."""
    weights = constant(weights, "weights")
    geometry = _Geometry(x, weights.shape[2:], sliding)
    if weights.shape[1] * groups != geometry.source.shape[1] or len(weights) % groups:
        raise Unsupported(f"weights of shape {weights.shape} in {groups} groups do not fit input {x.shape}")
    if _is_expectation(x, weights, bias) and geometry.window == Window() and not np.any(sliding.pads):
        return along("sum", x * weights, [1])
    weights = np.moveaxis(weights.reshape(*weights.shape[:2], *geometry.window.kernel), 1, -1)
    kernel = _kernel(weights, bias, groups, qparams)
    return geometry.node(Primitive.CONV, len(weights), kernel=kernel, host_form=host_form)


def _is_expectation(x: Node, weights: Array, bias: Any) -> bool:
    """Returns whether a convolution weights a softmax by 0, 1, 2 and so on, to take its expected value.

    Detectors decode the sides of a box in this way, and it belongs on the host.
    """
    bins = np.arange(x.shape[1]).reshape(1, -1, *[1] * (x.ndim - 2))
    while x.op in ("reshape", "transpose"):
        x = x.variables[0]
    return x.op == "softmax" and bias is None and np.array_equal(weights, bins)


def linear(x: Node, weights: Any, bias: Any = None, qparams: WeightQParams = None) -> Node:
    """Returns a linear layer along the last axis. `weights` is (outputs, inputs)."""
    weights = constant(weights, "weights")
    if weights.ndim != 2 or weights.shape[1] != x.shape[-1]:
        raise Unsupported(f"weights of shape {weights.shape} do not fit input {x.shape}")
    kernel = _kernel(weights[:, None, None], bias, 1, qparams)
    if qparams is None and (unscaled := _absorb_scaling(x, kernel)):
        x, kernel = unscaled
    return Node(Primitive.LINEAR, (x,), (*x.shape[:-1], len(weights)), kernel=kernel)


def _absorb_scaling(x: Node, kernel: Kernel) -> tuple[Node, Kernel] | None:
    """Folds a scaling that follows a flatten into the linear layer's kernel.

    Such a scaling differs from position to position, so no other layer could do it. Returns the unscaled node
    and the new kernel, or None if there is no such scaling.
    """
    scale, offset = np.ones(x.shape[-1]), np.zeros(x.shape[-1])
    start = x
    while x.op in ("add", "mul") and len(x.variables) == 1 and x.variables[0].shape == x.shape:
        (operand,) = (source for source in x.sources if not isinstance(source, Node))
        if operand.size != operand.shape[-1]:
            return None
        scale, offset = (
            (scale * operand.ravel(), offset) if x.op == "mul" else (scale, offset + scale * operand.ravel())
        )
        x = x.variables[0]
    if x is start or x.op != "reshape" or x.variables[0].op == Primitive.INPUT:
        return None
    return x, _kernel(kernel.weights * scale, kernel.bias + kernel.weights[:, 0, 0] @ offset, 1, None)


def matmul(a: Any, b: Any, qparams: WeightQParams = None) -> Node:
    """Multiplies like `numpy.matmul`. `qparams` belongs to the operand that is constant."""
    columns = b.shape[-1:] if b.ndim > 1 else ()
    if a.shape[-1] != b.shape[-2 if b.ndim > 1 else 0]:
        raise Unsupported(f"shapes {a.shape} and {b.shape} cannot be multiplied")
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *columns)
    if not isinstance(b, Node) and math.prod(b.shape[:-2]) == 1:
        return reshape(linear(a, b.reshape(a.shape[-1], -1).T, None, qparams), shape)
    if not isinstance(a, Node) and math.prod(a.shape[:-2]) == 1:
        rows = a.reshape(-1, a.shape[-1])
        y = (
            swap(linear(swap(b, -1, -2), rows, None, qparams), -1, -2)
            if columns
            else linear(b, rows, None, qparams)
        )
        return reshape(y, shape)
    return Node("matmul", (a, b), shape)


def max_pool(x: Node, kernel: Sequence[int], sliding: Sliding, ceil: bool) -> Node:
    geometry = _Geometry(x, kernel, sliding, ceil)
    for taps, size in zip(geometry.taps, geometry.source.shape[2:], strict=True):
        if not ((taps >= 0) & (taps < size)).any(1).all():
            raise Unsupported("one of its windows holds nothing but padding; make the pads smaller")
    return x if geometry.window == Window() else _max_pool_node(geometry)


def host_can_pool(source_pixels: int, pixels: int) -> bool:
    """Returns whether a final max pool is left to the host.

    A single pixel can be a classifier's scores, which early exits need the core to compute.
    """
    return pixels > 1 and source_pixels <= MAX_HOST_POOLING * pixels


def _max_pool_node(geometry: _Geometry) -> Node:
    """Returns a max pool, with a form for the host unless that would mean reading far more of the core."""
    host_form = None
    if host_can_pool(math.prod(geometry.source.shape[2:]), math.prod(map(len, geometry.taps))):
        with contextlib.suppress(Unsupported):
            host_form = _axis_maximum(
                _axis_maximum(geometry.source, geometry.taps[0], 2), geometry.taps[1], 3
            )
    return geometry.node(Primitive.MAX_POOL, geometry.source.shape[1], host_form=host_form)


def _axis_maximum(x: Node, taps: Array, axis: int) -> Node:
    """Returns the maximum over each row of `taps`, which are positions along an axis or in its padding."""
    inside = (taps >= 0) & (taps < x.shape[axis])
    # A tap in the padding reads another tap of its window instead.
    taps = np.where(inside, taps, np.take_along_axis(taps, inside.argmax(1, keepdims=True), 1))
    return along("max", take(x, taps.T, axis), [axis], keep=False)


def average_pool(
    x: Node, kernel: Sequence[int], sliding: Sliding, ceil: bool, count_pads: bool, divisor: int | None = None
) -> Node:
    geometry = _Geometry(x, kernel, sliding, ceil)
    divisors = []
    for taps, size, margins in zip(geometry.taps, geometry.source.shape[2:], geometry.pads, strict=True):
        before, after = margins if count_pads else (0, 0)
        divisors.append(tuple(((taps >= -before) & (taps < size + after)).sum(1).clip(1).tolist()))
    if divisor:
        divisors = [(abs(divisor),) * len(divisors[0]), (1,) * len(divisors[1])]
    y = geometry.node(Primitive.AVERAGE_POOL, geometry.source.shape[1], divisors=tuple(divisors))
    return -y if divisor and divisor < 0 else y


def adaptive_pool(x: Node, sizes: Numbers, average: bool) -> Node:
    """Pools to the given output sizes. Windows of uneven length or spacing are first copied side by side."""
    if x.shape[-len(sizes) :] == sizes:
        return x
    kernel, stride, counts = [], [], [(1,)] * (2 - len(sizes))
    for axis, outputs in enumerate(sizes, start=x.ndim - len(sizes)):
        edges = np.arange(outputs + 1) * x.shape[axis]
        starts, stops = edges[:-1] // outputs, -(-edges[1:] // outputs)
        taps, steps = int((stops - starts).max()), set(np.diff(starts).tolist()) or {x.shape[axis]}
        if len(steps) > 1 or 0 in steps or (stops - starts < taps).any():
            places = starts[:, None] + np.arange(taps)
            x = spread(
                x, np.where(places < stops[:, None], places, -1 if average else starts[:, None]).ravel(), axis
            )
            steps = {taps}
        kernel.append(taps)
        stride.append(steps.pop() if outputs > 1 else 1)
        counts.append(tuple((stops - starts).tolist()))
    geometry = _Geometry(x, kernel, Sliding.plain(len(sizes))._replace(stride=stride))
    if not average:
        return _max_pool_node(geometry)
    return geometry.node(Primitive.AVERAGE_POOL, geometry.source.shape[1], divisors=tuple(counts))


def linear_interpolation(positions: Array, size: int) -> Array:
    """Returns the (outputs, size) matrix that samples a signal at fractional positions."""
    check_size((len(positions), size))
    return np.asarray((1 - np.abs(positions.clip(0, size - 1)[:, None] - np.arange(size))).clip(0))


def interpolate(x: Node, matrices: dict[int, Array]) -> Node:
    """Resamples each axis by its (outputs, inputs) matrix.

    Linear upsampling by a whole factor equals nearest upsampling followed by a depthwise blur, which any core
    can do. Any other resampling is a matrix product, until `lower.rewrite` finds that the core must do it.
    """
    factors = {axis: len(matrix) // x.shape[axis] for axis, matrix in matrices.items()}
    spatial = x.ndim in (3, 4) and x.shape[0] == 1 and min(matrices, default=0) >= 2
    if spatial and all(_is_upsampling(matrices[axis], factor) for axis, factor in factors.items()):
        blur, blended = np.ones(()), x
        for axis in range(2, x.ndim):
            factor = factors.get(axis, 1)
            blended = _blend_neighbours(blended, axis, factor)
            places = np.arange(-(factor // 2), x.shape[axis] * factor + factor // 2) // factor
            x = take(x, places.clip(0, x.shape[axis] - 1), axis)
            box = np.ones(factor) / factor
            blur = np.multiply.outer(blur, box if factor % 2 else np.convolve(box, [0.5, 0.5]))
        weights = np.broadcast_to(blur, (x.shape[1], 1, *blur.shape))
        return conv(x, weights, None, Sliding.plain(blur.ndim), x.shape[1], host_form=blended)
    for axis, matrix in matrices.items():
        y = swap(x, axis, -1)
        x = swap(Node("matmul", (y, matrix.T), (*y.shape[:-1], len(matrix))), axis, -1)
    return x


def _upsampled_positions(size: int, factor: int) -> Array:
    """Returns where in the source each output of an upsampling without aligned corners lies."""
    return ((np.arange(size * factor) + 0.5) / factor - 0.5).clip(0, size - 1)


def _blend_neighbours(x: Node, axis: int, factor: int) -> Node:
    """Upsamples an axis linearly, as a weighted sum of the two nearest elements."""
    if factor == 1:
        return x
    positions = _upsampled_positions(x.shape[axis], factor)
    share = (positions % 1).reshape(-1, *[1] * (x.ndim - axis - 1))
    return take(x, np.floor(positions), axis) * (1 - share) + take(x, np.ceil(positions), axis) * share


def _is_upsampling(matrix: Array, factor: int) -> bool:
    """Returns whether a matrix is linear upsampling by `factor` without aligned corners."""
    outputs, size = matrix.shape
    if not 1 <= factor <= MAX_CORE_UPSAMPLING or outputs != size * factor:
        return False
    return np.allclose(matrix, linear_interpolation(_upsampled_positions(size, factor), size), atol=1e-4)
