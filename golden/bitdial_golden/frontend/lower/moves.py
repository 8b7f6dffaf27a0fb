"""Plans how to make a view of one tensor with `Permute`s, where a `Gather` would need many parts."""

import math
from typing import NamedTuple

import numpy as np

from bitdial_spec.host.operations import Array, Numbers

from .views import View, ramp


class Moves(NamedTuple):
    """A selection of channels, and then a `Permute` for each shape and index."""

    channels: Array
    permutes: list[tuple[Numbers, Array | None]]


def pixel_moves(view: View) -> Moves | None:
    """Returns the moves for an (H, W, C) view whose pixels each take the same channels of one pixel."""
    if len(view.tensors) != 1 or view.places.min() < 0:
        return None
    height, width, length = view.tensor_shape
    pixels, channels = view.places[..., :1] // length, view.places[0, 0] % length
    if not np.array_equal(view.places, pixels * length + channels):
        return None
    return Moves(channels.astype(np.int32), [(view.places.shape, _index(pixels, height * width))])


def run_moves(view: View) -> Moves | None:
    """Returns the moves for an (H, W, C) view that splits or joins pixels, such as heads taken apart."""
    if len(view.tensors) != 1 or view.places.min() < 0:
        return None
    height, width, length = view.tensor_shape
    used = np.bincount(view.places.ravel() % length, minlength=length) > 0
    channels = np.flatnonzero(used).astype(np.int32)
    places = view.places // length * len(channels) + (used.cumsum() - 1)[view.places % length]
    run = math.gcd(len(channels), view.places.shape[2])
    runs = places.reshape(-1, run)
    if run == 1 or not np.array_equal(runs, runs[:, :1] // run * run + np.arange(run)):
        return None
    count = height * width * len(channels) // run
    index = _index(runs[:, 0] // run, count)
    apart = [] if index is None else [((1, count, run), None), ((1, len(runs), run), index)]
    return Moves(channels, [*apart, (view.places.shape, None)])


def _index(pixels: Array, count: int) -> Array | None:
    """Returns a `Permute`'s index into `count` pixels, which is None if it keeps them all in order."""
    return None if np.array_equal(pixels.ravel(), ramp((count,))) else pixels.ravel().astype(np.int32)
