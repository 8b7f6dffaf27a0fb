"""Converts ONNX's Resize, in all its modes."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from bitdial_spec.host.operations import Array

from ..ir import Node, Unsupported, axis_of, check_size, take
from ..ops import spatial
from ..ops.activations import apply

if TYPE_CHECKING:
    from .operators import OnnxCall

CROP = "tf_crop_and_resize"
SOURCE_POSITIONS: dict[str, Callable[..., Array]] = {
    "half_pixel": lambda i, scale, size, n: (i + 0.5) / scale - 0.5,
    "half_pixel_symmetric": lambda i, scale, size, n: (i + 0.5) / scale - 0.5 + (size - n / scale) / 2,
    "pytorch_half_pixel": lambda i, scale, size, n: (i + 0.5) / scale - 0.5 if n > 1 else i,
    "tf_half_pixel_for_nn": lambda i, scale, size, n: (i + 0.5) / scale,
    "align_corners": lambda i, scale, size, n: i * (size - 1) / max(n - 1, 1),
    "asymmetric": lambda i, scale, size, n: i / scale,
}
"""By coordinate mode, the source position of output i when `size` elements are resized to n."""
NEAREST: dict[str, Callable[..., Array]] = {
    "round_prefer_floor": lambda position, scale: np.ceil(position - 0.5),
    "round_prefer_ceil": lambda position, scale: np.floor(position + 0.5),
    "floor": lambda position, scale: np.floor(position),
    "ceil": lambda position, scale: np.ceil(position),
    "simple": lambda position, scale: np.floor(position) if scale >= 1 else np.ceil(position),
}


def resize(call: OnnxCall) -> Node:
    x, mode = call[0], call.choice("mode", "nearest", "linear", "cubic")
    axes = [axis_of(x, axis) for axis in call.attribute("axes", range(x.ndim))]
    origin = call.choice("coordinate_transformation_mode", *SOURCE_POSITIONS, CROP)
    rounding = NEAREST[call.choice("nearest_mode", *NEAREST)]
    steepness, inside_only = call.attribute("cubic_coeff_a", -0.75), call.attribute("exclude_outside")
    antialias, beyond = call.attribute("antialias"), call.attribute("extrapolation_value", 0.0)
    region = call.numbers(1, "roi") if origin == CROP else [0] * len(axes) + [1] * len(axes)
    sizes, scales = _sizes_and_scales(call, axes)
    matrices, masks = {}, []
    for index, (axis, outputs, scale) in enumerate(zip(axes, sizes, scales, strict=True)):
        size, (start, end) = x.shape[axis], region[index :: len(axes)]
        if (outputs, scale, start, end) == (size, 1, 0, 1):
            continue
        if origin == CROP:
            positions = (np.linspace(start, end, outputs) if outputs > 1 else np.mean([[start, end]], 1)) * (
                size - 1
            )
            if (outside := (positions < 0) | (positions > size - 1)).any():
                masks.append(outside.reshape(-1, *[1] * (x.ndim - axis - 1)))
            positions = positions.clip(0, size - 1)
        else:
            positions = SOURCE_POSITIONS[origin](np.arange(outputs, dtype=np.float32), scale, size, outputs)
        stretch = max(1 / float(scale), 1) if antialias else 1
        if mode == "nearest":
            x = take(x, rounding(positions, scale).clip(0, size - 1), axis)
        elif mode == "linear" and stretch == 1:
            matrices[axis] = spatial.linear_interpolation(positions, size)
        else:
            matrices[axis] = _filter(
                positions, size, steepness if mode == "cubic" else None, stretch, inside_only
            )
    x = spatial.interpolate(x, matrices)
    for mask in masks:
        x = apply("where", mask, beyond, x)
    return x


def _sizes_and_scales(call: OnnxCall, axes: list[int]) -> tuple[list[int], list[np.float32]]:
    """Returns the length of each resized axis, and the factor that its coordinates are scaled by."""
    lengths = [call[0].shape[axis] for axis in axes]
    policy = call.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    if sizes := call.numbers(3, "sizes"):
        sizes = call.for_one_sample(sizes) if axes[0] == 0 else sizes
        scales = [np.float32(size / length) for size, length in zip(sizes, lengths, strict=True)]
        if policy != "stretch":
            scales = [min(scales) if policy == "not_larger" else max(scales)] * len(axes)
            sizes = [math.floor(length * scales[0] + 0.5) for length in lengths]
    else:
        scales = list(map(np.float32, call.numbers(2, "scales")))
        sizes = [int(length * scale) for length, scale in zip(lengths, scales, strict=True)]
    if not all(check_size(sizes)):
        raise Unsupported("its result would be empty")
    return sizes, scales


def _filter(positions: Array, size: int, steepness: float | None, stretch: float, inside_only: bool) -> Array:
    """Returns the (outputs, size) matrix of Keys's cubic filter, or of a linear one if `steepness` is None.

    The filter is made `stretch` times as wide. A tap beyond an end is dropped, or else reads that end.
    """
    reach = math.ceil((1 if steepness is None else 2) * stretch)
    check_size((len(positions), max(size, 2 * reach)))
    taps = np.floor(positions).astype(np.intp)[:, None] + np.arange(1 - reach, reach + 1)
    distance = np.abs(taps - positions[:, None]) / stretch
    if steepness is None:
        weights = (1 - distance).clip(0)
    else:
        near = ((steepness + 2) * distance - steepness - 3) * distance**2 + 1
        far = steepness * (distance - 1) * (distance - 2) ** 2
        weights = np.select([distance <= 1, distance < 2], [near, far])
    if inside_only:
        weights = weights * ((taps >= 0) & (taps < size))
    matrix = np.zeros((len(positions), size), np.float32)
    rows = np.arange(len(positions))[:, None]
    np.add.at(matrix, (rows, taps.clip(0, size - 1)), weights / weights.sum(1, keepdims=True))
    return matrix
