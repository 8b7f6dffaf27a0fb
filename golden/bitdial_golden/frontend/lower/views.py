"""Views, which track where each element of a source model's value lies in the core's tensors.

A view holds the position of every element, in the value's own shape. Reshapes, transposes, slices, pads and
concatenations are applied to those positions, so any chain of them costs nothing until a layer needs the
value as a tensor. It then becomes either a tensor that already exists, or a single `Gather`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from weakref import WeakValueDictionary

import numpy as np

from bitdial_spec.host.operations import MOVEMENTS, Array, Numbers
from bitdial_spec.layers import Selection, Shape

_RAMPS: WeakValueDictionary[int, Array] = WeakValueDictionary()


@dataclass(frozen=True, eq=False)
class View:
    """A value of the source model, expressed as elements of the core's tensors and constants."""

    tensors: dict[str, Shape]
    places: Array
    """For each element, its index into `tensors` flattened and laid end to end, or -1 if it is a constant."""
    fill: Array | None = None
    """The value of each constant element, with 0 at the other elements. None if all the constants
    are zero.
    """
    whole: bool = False
    """Whether the view holds each element of a single tensor exactly once, and nothing else."""
    reshaped: bool = False
    """Whether axes have been merged or split since the tensors were made."""

    @property
    def tensor(self) -> str:
        """The name of the first tensor, which is the only one if the view is whole."""
        return next(iter(self.tensors))

    @property
    def tensor_shape(self) -> Shape:
        return self.tensors[self.tensor]

    @property
    def cropped(self) -> bool:
        """Whether the view is whole but for a minority of its tensor's pixels."""
        if len(self.tensors) != 1 or self.places.min(initial=0) < 0:
            return False
        uses = np.bincount(self.places.ravel(), minlength=math.prod(self.tensor_shape))
        every_channel = uses.reshape(-1, self.tensor_shape[2]).any(0).all()
        return bool(every_channel and uses.max() == 1 and uses.mean() > 0.5)

    def by_channel(self, values: Array) -> Array | None:
        """Broadcasts `values` against this view of one tensor, and returns one for each of its channels.

        Returns None if the values differ within a channel.
        """
        channels, row = self.places % self.tensor_shape[2], np.zeros(self.tensor_shape[2], values.dtype)
        row[channels] = values
        return row if (row[channels] == values).all() else None

    def moved(self, op: str, numbers: Numbers) -> View:
        """Returns the view after a reshape, a transpose or a take."""
        places = MOVEMENTS[op]([self.places], numbers)
        fill = None if self.fill is None else MOVEMENTS[op]([self.fill], numbers)
        reshaped = self.reshaped or (op == "reshape" and extents(places.shape) != extents(self.places.shape))
        return View(self.tensors, places, fill, self.whole and op != "take", reshaped)

    def broadcast(self, shape: Numbers) -> View:
        if shape == self.places.shape:
            return self
        fill = None if self.fill is None else np.broadcast_to(self.fill, shape)
        return View(self.tensors, np.broadcast_to(self.places, shape), fill)

    def rows(self, axes: Sequence[int]) -> Array:
        """Returns the places as a matrix, with the elements along these axes in each row."""
        length = math.prod(self.places.shape[axis] for axis in axes)
        return np.moveaxis(self.places, axes, range(-len(axes), 0)).reshape(-1, length)

    def of(self, tensor: str) -> View:
        """Returns the same arrangement of another tensor that has the same shape."""
        return replace(self, tensors={tensor: self.tensor_shape})

    def laid_like(self, other: View) -> View:
        """Broadcasts this view against the whole view `other`, and returns it in the layout of `other`'s
        tensor.
        """
        fill = None if self.fill is None else other.scatter(self.fill)
        whole = self.whole and self.places.size == other.places.size
        return View(self.tensors, other.scatter(self.places), fill, whole)

    def scatter(self, values: Array) -> Array:
        """Broadcasts `values` against this whole view, and returns them in its tensor's (H, W, C) layout."""
        laid = np.empty(self.places.size, values.dtype)
        # Walking through `places` in memory order is several times faster.
        order = np.argsort(self.places.strides)[::-1]
        laid[self.places.transpose(order)] = np.broadcast_to(values, self.places.shape).transpose(order)
        return laid.reshape(self.tensor_shape)


def extents(shape: Numbers) -> Numbers:
    """Returns the shape without its axes of length one."""
    return tuple(size for size in shape if size != 1)


def ramp(shape: Numbers) -> Array:
    """Returns a read-only array of 0, 1, 2 and so on. Every layer has one, so those of similar size share
    memory.
    """
    size = int(math.prod(shape))
    numbers = _RAMPS.get(size.bit_length())
    if numbers is None or len(numbers) < size:
        numbers = _RAMPS[size.bit_length()] = np.arange(size, dtype=np.int32)
        numbers.flags.writeable = False
    return numbers[:size].reshape(shape)


def tensor_view(tensor: str, shape: Shape) -> View:
    """Returns the view of a tensor in its own layout."""
    return View({tensor: shape}, ramp(shape), whole=True)


def constant_view(values: Array) -> View:
    fill = values.astype(np.float32) if values.any() else None
    return View({}, np.full(values.shape, -1, np.int32), fill)


def locate(view: View, places: Array) -> tuple[Array, Array]:
    """Returns, for some places of a view, the place at which each one's pixel starts, and its channel."""
    starts = _starts(view.tensors)
    which = np.searchsorted(starts, places, "right") - 1
    channels = (places - starts[which]) % np.array([*(shape[2] for shape in view.tensors.values()), 1])[which]
    return places - channels, channels


def join(pieces: Sequence[View | Array], axis: int) -> View:
    """Concatenates views and constants."""
    views = [piece for piece in pieces if isinstance(piece, View)]
    tensors = {name: shape for view in views for name, shape in view.tensors.items()}
    starts = dict(zip(tensors, _starts(tensors), strict=False))
    places, fills = [], []
    for piece in pieces:
        if not isinstance(piece, View):
            piece = constant_view(piece)
        # Renumber the piece's places for the joined list of tensors.
        own = _starts(piece.tensors)[:-1]
        shifts = np.array(
            [0, *(starts[name] - start for name, start in zip(piece.tensors, own, strict=True))]
        )
        shifted = (
            piece.places + shifts[np.searchsorted(own, piece.places, "right")]
            if shifts.any()
            else piece.places
        )
        places.append(shifted.astype(np.int32, copy=False))
        fills.append(piece.fill)
    fill = None
    if any(each is not None for each in fills):
        zeros = [np.zeros(each.shape, np.float32) for each in places]
        fill = np.concatenate(
            [zero if each is None else each for zero, each in zip(zeros, fills, strict=True)], axis
        )
    return View(tensors, np.concatenate(places, axis), fill, reshaped=any(view.reshaped for view in views))


def _starts(tensors: dict[str, Shape]) -> Array:
    """Returns where each tensor starts when they are laid end to end, followed by the total size."""
    return np.cumsum([0, *map(math.prod, tensors.values())])


def without_margins(view: View, padding: float) -> tuple[View, tuple[int, int]]:
    """Strips from an (H, W, C) view the outer rows and columns that hold only `padding`.

    Returns the remaining view, and how many rows and columns were stripped at the top and at the left.
    """
    if view.whole:
        return view, (0, 0)
    content: Array = np.any((view.places >= 0) | ((0.0 if view.fill is None else view.fill) != padding), 2)
    if not content.any():
        return view, (0, 0)
    rows, columns = np.flatnonzero(content.any(1)), np.flatnonzero(content.any(0))
    inside = np.s_[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    fill = None if view.fill is None or not view.fill[inside].any() else view.fill[inside]
    return View(view.tensors, view.places[inside], fill), (int(rows[0]), int(columns[0]))


def stored_order(view: View) -> Array:
    """Returns the channels of an (H, W, C) view in the order that its tensors hold them.

    Channels that are only zero padding are left out.
    """
    first = view.places[0, 0] if view.whole else view.places.max((0, 1))
    order = np.argsort(first, kind="stable")
    return order[first[order] >= 0] if view.fill is None and first.max() >= 0 else order


def existing_tensor(view: View) -> str | None:
    """Returns the name of the tensor that an (H, W, C) view is identical to, if there is one."""
    first = view.places.flat[0]
    for (name, shape), start in zip(view.tensors.items(), _starts(view.tensors), strict=False):
        if start == first and shape == view.places.shape and np.array_equal(view.places, ramp(shape) + first):
            return name
    return None


def gather_parts(tensors: dict[str, Shape], places: Array, limit: int) -> list[Selection] | None:
    """Returns the parts of a `Gather` that collects the (H, W, C) places, or None if it needs over `limit`.

    Each part is a block that indexes one tensor separately along each axis. It is grown from the first
    element that no earlier part covers.
    """
    names, starts = list(tensors), _starts(tensors)
    left = np.array(places, order="C")
    waiting = left >= 0
    parts: list[Selection] = []
    first = 0
    while waiting.flat[first := first + int(waiting.ravel()[first:].argmax())]:
        if len(parts) == limit:
            return None
        y, x, c = corner = np.unravel_index(first, left.shape)
        which = int(np.searchsorted(starts, left[corner], "right")) - 1
        shape = tensors[names[which]]
        origin = left[corner] - starts[which]
        strides = (shape[1] * shape[2], shape[2], 1)
        indices = []
        for axis, line in enumerate((left[:, x, c], left[y, :, c], left[y, x, :])):
            # Along each axis of the block, only that axis of the source may change.
            distance = line - starts[which] - origin
            index = origin // strides[axis] % shape[axis] + distance // strides[axis]
            fits = (line >= 0) & (distance % strides[axis] == 0) & (index >= 0) & (index < shape[axis])
            indices.append(np.where(fits, index, -1).astype(np.int32))
        # The three lines through the corner fit. Drop the slices of the block in which other elements do not.
        for axis in range(3):
            block = np.ix_(*(index >= 0 for index in indices))
            rows, columns, channels = np.ix_(*(index[index >= 0] for index in indices))
            expected = starts[which] + rows * strides[0] + columns * strides[1] + channels
            right = (left[block] == expected).all(tuple({0, 1, 2} - {axis}))
            if right.all():
                break
            right[np.count_nonzero(indices[axis][: corner[axis]] >= 0)] = True
            indices[axis][np.flatnonzero(indices[axis] >= 0)[~right]] = -1
        left[block], waiting[block] = -1, False
        parts.append(Selection(source=names[which], rows=indices[0], columns=indices[1], channels=indices[2]))
    return parts


def as_transposition(places: Array) -> tuple[Numbers, Numbers] | None:
    """Returns the `split` and `order` for which `arange(n).reshape(split).transpose(order)` lists the places.

    Returns None if the places are not such a transposition.
    """
    flat = places.ravel()
    rest = flat
    axes: list[tuple[int, int]] = []
    # Peel off one axis at a time, innermost first, as a run of evenly spaced places.
    while len(rest) > 1:
        stride = int(rest[1])
        length = int((rest != np.arange(len(rest)) * stride).argmax()) or len(rest)
        if length == 1:
            return None
        axes.insert(0, (stride, length))
        rest = rest[::length]
    stored = sorted(axes, reverse=True)
    split, order = tuple(length for _, length in stored), tuple(map(stored.index, axes))
    if math.prod(split) != len(flat) or not np.array_equal(ramp(split).transpose(order).ravel(), flat):
        return None
    return split, order
