"""The host's part of a run: it turns the user's data into the core's codes, and the core's codes into
results.

In every function here, `x` is any form of data that `batches` reads.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..layers import Exp, Gather, Permute, Shape
from ..model import QuantizedModel
from ..model.boundary import Boundary, Input, Result
from .arrays import input_values
from .batches import BatchReader
from .operations import Array, compute_samples
from .prelude import run_prelude

PIECE_ELEMENTS = 1 << 17
"""The most values that are converted at once, unless one sample has more. It keeps them in the cache."""
SLIVER_STEPS = 4
"""An input uses a sliver of its range if no channel spans more than this many of the 255 steps."""
SLIVER_ELEMENTS = 8
"""Fewer values than this can lie close together by chance."""
SPARSE_SHARE = 0.1
"""An input is sparse if less than this share of it differs from its channels' medians."""

Results = Array | tuple[Array, ...]


def real_inputs(boundary: Boundary, shapes: Mapping[str, Shape], x: object) -> dict[str, NDArray[np.float32]]:
    """Returns the real values of the core's input tensors, each as (N, H, W, C)."""
    return {
        port.tensor: _arranged(
            port, shapes[port.tensor], input_values(port, array), np.array(port.gain), np.array(port.offset)
        )
        for port, array in _by_input(boundary, x)
    }


def encode_inputs(model: QuantizedModel, x: object) -> dict[str, NDArray[Any]]:
    """Returns the codes of each input tensor, as (N, H, W, C). Ties round to even, and values saturate."""
    codes = {}
    for port, array in _by_input(model.boundary, x):
        tensor = model.tensors[port.tensor]
        codes[port.tensor], limits = (
            np.empty((len(array), *tensor.shape), tensor.dtype),
            np.iinfo(tensor.dtype),
        )
        for samples, unclamped in _unclamped_codes(model, port, array):
            codes[port.tensor][samples] = np.clip(unclamped, limits.min, limits.max, out=unclamped)
    return codes


def saturation(model: QuantizedModel, x: object) -> dict[str, float]:
    """Returns, by input name, the share of the values that lie outside the range of the input's codes.

    An attention mask is left out, because it is meant to saturate.
    """
    shares, masks = {}, {layer.source for layer in model.layers if isinstance(layer, Exp)}
    for layer in reversed(model.layers):
        if layer.target in masks and isinstance(layer, Gather | Permute):
            masks.update(layer.operands)
        elif layer.target in masks and layer.finish and layer.finish.residual:
            masks.add(layer.finish.residual.source)
    for port, array in _by_input(model.boundary, x):
        if port.tensor in masks:
            continue
        limits = np.iinfo(model.tensors[port.tensor].dtype)
        pieces = (codes for _, codes in _unclamped_codes(model, port, array))
        outside = sum(
            np.count_nonzero((codes < limits.min - 1) | (codes > limits.max + 1)) for codes in pieces
        )
        shares[port.name] = float(outside / max(array.size, 1))
    return shares


def slivers(model: QuantizedModel, x: object, codes: Mapping[str, NDArray[np.int8]]) -> list[str]:
    """Returns the names of the inputs whose values vary, but by so little that rounding erases them.

    `codes` are those of `x`. A constant or sparse input loses nothing, and is not named. Nor is one of whole
    numbers that each have a code, such as a mask.
    """
    names = []
    for port, array in _by_input(model.boundary, x):
        found = codes[port.tensor]
        # Each channel of a map has its own offset after normalising. A vector is judged as a whole.
        channels = found.shape[3] if found.shape[1:3] != (1, 1) else 1
        rows = found.reshape(-1, channels)
        # A few rows settle it for nearly every ordinary input.
        parts = rows[:: len(rows) // 64 | 1], rows
        if not rows.size or any(
            (part.max(0) > part.min(0).astype(int) + SLIVER_STEPS).any() for part in parts
        ):
            continue
        samples = input_values(port, array[:: math.ceil(len(array) / 16)])
        reals = _arranged(port, model.tensors[port.tensor].shape, samples, np.ones(1), np.zeros(1))
        reals = reals.reshape(-1, channels)
        if (reals == np.rint(reals)).all() and np.abs(port.gain).min() >= model.tensors[port.tensor].scale:
            continue
        varying = np.count_nonzero(reals != np.median(reals, 0))
        if varying >= max(SLIVER_ELEMENTS, SPARSE_SHARE * reals.size):
            names.append(port.name)
    return names


def decode_outputs(model: QuantizedModel, codes: Mapping[str, Array]) -> Results:
    """Returns what the source model would, given the codes of the output tensors as (N, H, W, C)."""
    reals = {}
    for port in model.boundary.outputs:
        tensor = model.tensors[port.tensor]
        reals[port.tensor] = (np.asarray(codes[port.tensor], np.float64) - tensor.zero_point) * tensor.scale
    return run_tail(model.boundary, reals)


def run_tail(boundary: Boundary, reals: Mapping[str, Array]) -> Results:
    """Runs the host's post-processing on the real values of the output tensors, each (N, H, W, C).

    Returns what the source model would.
    """
    outputs = {port.tensor: np.asarray(reals[port.tensor], np.float32) for port in boundary.outputs}
    constants = {name: array[None] for name, array in boundary.constants.items()}
    batch = len(next(iter(outputs.values())))
    stacks = [np.empty((batch, *result.shape), result.dtype) for result in boundary.results]
    count = max(1, PIECE_ELEMENTS // sum(math.prod(each.shape[1:]) for each in (*outputs.values(), *stacks)))
    with np.errstate(all="ignore"):
        for first in range(0, batch, count):
            samples = slice(first, first + count)
            values = constants | {name: array[samples] for name, array in outputs.items()}
            for step in boundary.tail:
                operands = [values[name] for name in step.sources]
                values[step.target] = compute_samples(step.op, operands, step.numbers)
            for stack, result in zip(stacks, boundary.results, strict=True):
                value = values[result.value]
                stack[samples] = _typed(value, stack.dtype).reshape(len(value), *result.shape)
    joined = tuple(map(_joined, boundary.results, stacks, strict=True))
    return joined[0] if len(joined) == 1 else joined


def _by_input(boundary: Boundary, x: object) -> Iterator[tuple[Input, Array]]:
    arrays = BatchReader(x).arrays(boundary.arguments)
    if boundary.prelude:
        arrays = run_prelude(boundary.prelude, boundary.inputs, arrays)
    return zip(boundary.inputs, arrays, strict=True)


def _typed(values: Array, dtype: np.dtype[Any]) -> Array:
    """Returns float32 values as a result's type. Integers are the nearest ones, and wrap as in the source."""
    return (values if dtype.kind == "f" else np.rint(values).astype(np.int64)).astype(dtype, copy=False)


def _joined(result: Result, stack: Array) -> Array:
    """Joins the samples' results along the axis on which the source model has its batch."""
    shape = list(result.shape)
    shape[result.batch_axis] *= len(stack)
    return np.moveaxis(stack, 0, result.batch_axis).reshape(shape)


def _unclamped_codes(model: QuantizedModel, port: Input, array: Array) -> Iterator[tuple[slice, Array]]:
    """Yields codes for a few samples at a time, so that no float copy of a large batch is made."""
    tensor = model.tensors[port.tensor]
    gain, offset = np.array(port.gain) / tensor.scale, np.array(port.offset) / tensor.scale
    step = max(1, PIECE_ELEMENTS // math.prod(port.shape))
    for first in range(0, len(array), step):
        samples = slice(first, first + step)
        steps = _arranged(port, tensor.shape, input_values(port, array[samples], first), gain, offset)
        yield samples, np.add(np.rint(steps, out=steps), tensor.zero_point, out=steps)


def _arranged(port: Input, shape: Shape, array: Array, gain: Array, offset: Array) -> NDArray[np.float32]:
    """Returns `array * gain + offset` as a new, contiguous array in the core's layout, (N, H, W, C)."""
    batch, (height, width, channels) = len(array), shape
    if port.split:
        array = array.reshape(batch, *port.split).transpose(0, *(axis + 1 for axis in port.order))
    array = array.reshape(batch, height, width, channels)
    gain, offset = (np.broadcast_to(row, channels).astype(np.float32) for row in (gain, offset))
    out = np.empty(array.shape, np.float32)
    # NumPy is slow along a short last axis, so a few channels are done one at a time.
    groups: Any = range(channels) if channels <= 4 else [slice(None)]
    with np.errstate(over="ignore"):
        for group in groups:
            np.add(array[..., group] * gain[group], offset[group], out=out[..., group])
    return out
