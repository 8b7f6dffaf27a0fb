"""Converts the TFLite operators that only move elements."""

import math
from typing import Any

import numpy as np
import tflite

from ..ir import Node, Unsupported, axis_of, concat, constant, reshape, take, transpose
from ..lower.views import ramp
from ..ops import movement
from ..ops.indexing import gather
from . import spatial
from .call import Converter, TfliteCall


def _reshape(call: TfliteCall) -> Any:
    if call[1] is not None and call[1].ndim == 1:
        sizes = call.numbers(1, "shape")
    elif call.option("NewShapeLength"):
        sizes = call.option("NewShapeAsNumpy").tolist()
    else:
        sizes = list(call.results[0].shape)
    return reshape(
        call[0], [] if sizes == [0] else call.for_one_sample(sizes)
    )  # Old files write a scalar so.


def _squeeze(call: TfliteCall) -> Any:
    axes = (
        tuple(set(call.option("SqueezeDimsAsNumpy").tolist())) if call.option("SqueezeDimsLength") else None
    )
    return reshape(call[0], np.broadcast_to(False, call[0].shape).squeeze(axes).shape)


def _slice(call: TfliteCall) -> Any:
    x = call[0]
    for axis, (start, size) in enumerate(zip(call.numbers(1, "start"), call.numbers(2, "size"), strict=True)):
        x = movement.cut(x, axis, start, None if size < 0 else start + size)
    return x


def _strided_slice(call: TfliteCall) -> Any:
    """Converts what Python writes as `x[a:b:c, ..., None, d]`. Masks say which kind each entry is."""
    x, axis = call[0], 0
    entries = list(zip(*(call.numbers(index, "bounds") for index in (1, 2, 3)), strict=True))
    ellipsis, new, shrunk, from_start, to_end = (
        [call.option(f"{name}Mask") >> place & 1 for place in range(len(entries))]
        for name in ("Ellipsis", "NewAxis", "ShrinkAxis", "Begin", "End")
    )
    for place, (start, stop, step) in enumerate(entries):
        if ellipsis[place]:
            axis = x.ndim - new[place + 1 :].count(0)
        elif new[place]:
            x, axis = movement.unsqueeze(x, [axis]), axis + 1
        elif shrunk[place]:
            x = take(x, 0 if from_start[place] else start, axis)
        else:
            stop += start if call.option("Offset") else 0
            x = movement.cut(
                x, axis, None if from_start[place] else start, None if to_end[place] else stop, step
            )
            axis += 1
    return x


def _split(call: TfliteCall) -> list[Node]:
    (axis,), count = call.numbers(0, "axis"), len(call.results)
    return movement.split(call[1], [call[1].shape[axis] // count] * count, axis)


def _split_unevenly(call: TfliteCall) -> list[Node]:
    sizes, (axis,) = call.numbers(1, "sizes"), call.numbers(2, "axis")
    if len(sizes) != len(call.results):
        raise ValueError(f"it has {len(sizes)} sizes for {len(call.results)} results")
    rest = call[0].shape[axis] - sum(sizes) - 1
    return movement.split(call[0], [rest if size < 0 else size for size in sizes], axis)


def _pad(call: TfliteCall, mode: str = "constant") -> Node:
    if isinstance(call[2], Node):
        raise Unsupported("its padding value must be constant, but depends on the input")
    pads = np.reshape(call.numbers(1, "pads"), (call[0].ndim, 2)).tolist()
    return movement.pad(call[0], pads, mode, 0.0 if call[2] is None else call[2].item())


def _reverse(call: TfliteCall) -> Any:
    x = call[0]
    for axis in set(call.numbers(1, "axes")):
        x = movement.cut(x, axis, None, None, -1)
    return x


def _gather(call: TfliteCall) -> Any:
    x, indices = call[0], call[1]
    axis, shared = axis_of(x, call.option("Axis")), call.option("BatchDims")
    shared += indices.ndim * (shared < 0)
    if not (isinstance(x, Node) and isinstance(indices, Node)) and math.prod(indices.shape[:shared]) == 1:
        return gather(x, reshape(indices, indices.shape[shared:]), axis)
    # The indices differ from sample to sample, as when boxes are chosen by their scores.
    outer, inner = x.shape[:axis], x.shape[axis + 1 :]
    laid = reshape(indices, (*outer[:shared], *[1] * (axis - shared), -1, *[1] * len(inner)))
    chosen = movement.take_along(x, movement.expand(laid, (*outer, laid.shape[axis], *inner)), axis)
    return reshape(chosen, (*outer, *indices.shape[shared:], *inner))


def _gather_nd(call: TfliteCall) -> Any:
    x, indices = call[0], constant(call[1], "indices")
    depth = indices.shape[-1]
    places = np.ravel_multi_index(tuple(np.moveaxis(indices, -1, 0)), x.shape[:depth])
    return take(reshape(x, (-1, *x.shape[depth:])), places, 0)


def _update_slice(call: TfliteCall) -> Any:
    x, update = call[0], call[1]
    starts = np.clip(call.numbers(2, "start"), 0, np.subtract(x.shape, update.shape))
    block = [slice(start, start + size) for start, size in zip(starts, update.shape, strict=True)]
    if len(axes := np.flatnonzero(np.not_equal(x.shape, update.shape))) == 1:
        return movement.overwrite(x, axes[0], block[axes[0]], update)
    places = ramp(x.shape)[*block].ravel()
    return reshape(movement.overwrite(reshape(x, [-1]), 0, places, reshape(update, [-1])), x.shape)


def _blocks(move: Any) -> Converter:
    return lambda c: spatial.channels_last(move(spatial.channels_first(c[0]), c.option("BlockSize"), False))


OPERATORS: dict[str, Converter] = {
    "RESHAPE": _reshape,
    "SQUEEZE": _squeeze,
    "EXPAND_DIMS": lambda c: movement.unsqueeze(c[0], c.numbers(1, "axis")),
    "TRANSPOSE": lambda c: transpose(c[0], c.numbers(1, "order")),
    "CONCATENATION": lambda c: concat(c.operands, c.option("Axis")),
    "PACK": lambda c: concat(
        [movement.unsqueeze(x, [c.option("Axis")]) for x in c.operands], c.option("Axis")
    ),
    "UNPACK": lambda c: [take(c[0], index, c.option("Axis")) for index in range(len(c.results))],
    "SPLIT": _split,
    "SPLIT_V": _split_unevenly,
    "SLICE": _slice,
    "STRIDED_SLICE": _strided_slice,
    "PAD": _pad,
    "PADV2": _pad,
    "MIRROR_PAD": lambda c: _pad(
        c, "symmetric" if c.option("Mode") == tflite.MirrorPadMode.SYMMETRIC else "reflect"
    ),
    "REVERSE_V2": _reverse,
    "TILE": lambda c: movement.tile(c[0], c.numbers(1, "repeats")),
    "BROADCAST_TO": lambda c: movement.expand(c[0], c.for_one_sample(c.numbers(1, "shape"))),
    "GATHER": _gather,
    "EMBEDDING_LOOKUP": lambda c: gather(c[1], c[0], 0),
    "GATHER_ND": _gather_nd,
    "DYNAMIC_UPDATE_SLICE": _update_slice,
    "DEPTH_TO_SPACE": _blocks(movement.depth_to_space),
    "SPACE_TO_DEPTH": _blocks(movement.space_to_depth),
    "SPACE_TO_BATCH_ND": spatial.space_to_batch,
    "BATCH_TO_SPACE_ND": spatial.batch_to_space,
}
