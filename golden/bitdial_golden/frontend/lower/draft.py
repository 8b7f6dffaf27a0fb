"""The graph under construction: holds the layers so far, and turns views into tensors that a
layer can read.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from bitdial_spec.host.operations import Array, Numbers
from bitdial_spec.layers import Selection, Shape
from bitdial_spec.limits import MAX_PARTS

from ...graph import Finish, Layer, QParams
from ...graph.layers import AveragePool, Gather
from ...graph.movement import Permute, Transpose
from ..ir import Unsupported
from .moves import Moves, pixel_moves, run_moves
from .views import View, existing_tensor, extents, gather_parts, ramp

type Layout = tuple[Numbers, Numbers]
"""A shape of three axes, and the order in which they become (H, W, C)."""


class Names:
    """Makes names unique. The first claim gets the name itself, and later ones `name#2`, `name#3`
    and so on.
    """

    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._counts: Counter[str] = Counter()

    def claim(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._counts[wanted] += 1
            name = f"{wanted}#{self._counts[wanted] + 1}"
        self._taken.add(name)
        return name


class Draft:
    """A graph before fusion, with one layer for each operation. Layer names may still repeat."""

    def __init__(self, rearranges: bool = False) -> None:
        self.rearranges = rearranges
        """Whether the model needs the `transformers` option in any case, so that it may use its layers."""
        self._copies: dict[object, str] = {}
        self.names = Names()
        self.shapes: dict[str, Shape] = {}
        self.layers: list[Layer] = []
        self.constants: dict[str, torch.Tensor] = {}
        self.qparams: dict[str, QParams] = {}

    def tensor(self, name: str, shape: Numbers) -> str:
        """Declares a tensor, and returns its unique name."""
        name = self.names.claim(name)
        self.shapes[name] = (int(shape[0]), int(shape[1]), int(shape[2]))
        return name

    def constant(self, name: str, values: Array) -> str:
        """Declares a constant tensor, and returns its unique name."""
        if not np.isfinite(values).all():
            raise Unsupported("it reads padding that is not finite; pad with a finite value")
        tensor = self.tensor(f"{name}.constant", values.shape)
        self.constants[tensor] = torch.tensor(np.ascontiguousarray(values), dtype=torch.float32)
        return tensor

    def add(self, kind: type[Layer], /, name: str, shape: Numbers, **fields: Any) -> str:
        """Appends a layer and returns its target."""
        target = self.tensor(name, shape)
        self.layers.append(kind(name=name, target=target, **fields))
        return target

    def pointwise(self, name: str, view: View, finish: Finish) -> View:
        """Appends a lone residual, clamp or function, as a 1x1 pool that `fuse` will try to merge."""
        height, width, _ = view.tensor_shape
        fields = {"source": view.tensor, "row_divisors": (1,) * height, "column_divisors": (1,) * width}
        return view.of(self.add(AveragePool, name, view.tensor_shape, finish=finish, **fields))

    def materialize(self, name: str, candidates: Iterable[View]) -> tuple[int, str]:
        """Makes a tensor from the cheapest of some (H, W, C) views, and returns that view's index and the
        tensor.

        A view that is an existing tensor costs nothing. A `Gather` costs more the more parts it has, and
        where it needs many, a `Permute` or a `Transpose` may do instead.
        """
        views = list(candidates)
        # Try a small limit on the parts first, so that little time is spent on unsuitable layouts.
        few = 4 * len(views[0].tensors)
        found = _first(existing_tensor, views)
        if self.rearranges:
            found = found or self._gathered(name, views, few // 4) or self._permuted(name, views, few)
            found = found or self._transposed(name, views, few) or self._gathered(name, views, MAX_PARTS)
        else:
            found = found or self._gathered(name, views, few) or self._gathered(name, views, MAX_PARTS)
            found = found or self._permuted(name, views, few) or self._transposed(name, views, few)
        if not found:
            raise Unsupported(
                "the reshapes and transposes before it mix channels with positions in a way that takes over "
                f"{MAX_PARTS:,} separate copies; keep one layout from layer to layer"
            )
        return found

    def along_channels(self, name: str, view: View, axes: Sequence[int]) -> View:
        """Returns a whole view of the same elements, in which each pixel holds one row along these axes."""
        rows, shape = view.rows(axes), view.places.shape
        length = rows.shape[1]
        if view.whole and view.tensor_shape[2] == length and (rows // length == rows[:, :1] // length).all():
            return view
        others = [axis for axis in range(len(shape)) if axis not in axes]
        width = (1, *extents(tuple(shape[axis] for axis in others)))[-1]
        layouts = [((-1, width, length), order) for order in ((0, 1, 2), (1, 0, 2))]
        return self._in_layout(name, view, (*others, *axes), layouts)

    def along_width(self, name: str, view: View, axes: Sequence[int]) -> View:
        """Returns a whole view of the same elements, in which each channel holds one row along these axes."""
        others = [axis for axis in range(view.places.ndim) if axis not in axes]
        return self._in_layout(name, view, (*others, *axes), [((1, *view.rows(axes).shape), (0, 2, 1))])

    def _in_layout(self, name: str, view: View, axes: Numbers, layouts: Sequence[Layout]) -> View:
        """Returns a whole view in the cheapest of some layouts, which apply once the axes are reordered."""
        ordered = view.moved("transpose", axes)
        options = (ordered.moved("reshape", split).moved("transpose", order) for split, order in layouts)
        chosen, tensor = self.materialize(name, options)
        places = ramp(self.shapes[tensor]).transpose(np.argsort(layouts[chosen][1]))
        places = places.reshape(ordered.places.shape).transpose(np.argsort(axes))
        return replace(view, tensors={tensor: self.shapes[tensor]}, places=places, fill=None, whole=True)

    def _gathered(self, name: str, views: list[View], limit: int) -> tuple[int, str] | None:
        """Makes the view that needs the fewest parts with a `Gather`, unless each needs over `limit`."""
        best: tuple[int, list[Selection]] | None = None
        for index, view in enumerate(views):
            parts = gather_parts(view.tensors, view.places, len(best[1]) - 1 if best else limit)
            if parts is not None:
                best = index, parts
                if len(parts) <= len(view.tensors):
                    break
        return best and (best[0], self._gather(f"{name}.gather", views[best[0]], best[1]))

    def _permuted(self, name: str, views: list[View], limit: int) -> tuple[int, str] | None:
        """Makes a view by moving whole pixels, or with a small `Gather`, or by moving runs of channels."""
        return (
            _first(lambda view: self._follow(name, view, pixel_moves(view)), views)
            or self._gathered(name, views, limit)
            or _first(lambda view: self._follow(name, view, run_moves(view)), views)
        )

    def _transposed(self, name: str, views: list[View], limit: int) -> tuple[int, str] | None:
        """Makes a view from one whose channels are its columns, or are all its pixels."""
        for index, view in enumerate(views):
            shape = view.places.shape
            flats = [view, view.moved("reshape", (1, -1, shape[2]))]
            for flat in sorted(
                flats, key=lambda each: not existing_tensor(each.moved("transpose", (0, 2, 1)))
            ):
                turned = [flat.moved("transpose", (0, 2, 1))]
                if found := _first(existing_tensor, turned) or self._permuted(name, turned, limit):
                    tensor = self.add(Transpose, f"{name}.transpose", flat.places.shape, source=found[1])
                    if flat.places.shape != shape:
                        tensor = self.add(Permute, f"{name}.reshape", shape, source=tensor)
                    return index, tensor
        return None

    def _follow(self, name: str, view: View, moves: Moves | None) -> str | None:
        """Appends the layers that make these moves, and returns the last one's target."""
        if not moves:
            return None
        tensor, (height, width, channels) = view.tensor, view.tensor_shape
        if not np.array_equal(moves.channels, np.arange(channels)):
            rows, columns = (np.arange(size, dtype=np.int32) for size in (height, width))
            part = Selection(source=tensor, rows=rows, columns=columns, channels=moves.channels)
            tensor = self._copy(f"{name}.gather", (height, width, len(moves.channels)), [part])
        for shape, index in moves.permutes:
            if index is not None or shape != self.shapes[tensor]:
                kind = "reshape" if index is None else "permute"
                tensor = self.add(Permute, f"{name}.{kind}", shape, source=tensor, index=index)
        return tensor

    def _copy(self, name: str, shape: Numbers, parts: list[Selection]) -> str:
        """Appends a `Gather`. A model with attention shares one that it already has, so it can be removed."""
        key = tuple((part.source, *(index.tobytes() for index in part.indices)) for part in parts)
        if key not in self._copies or not self.rearranges:
            self._copies[key] = self.add(Gather, name, shape, parts=tuple(parts))
        return self._copies[key]

    def _gather(self, name: str, view: View, parts: list[Selection]) -> str:
        shape = view.places.shape
        if not parts:
            return self.constant(name, np.zeros(shape) if view.fill is None else view.fill)
        if view.fill is not None and view.fill.any():
            # Constants other than zero are read from a tensor of the full shape, which suits any pattern.
            filler = self.constant(name, view.fill)
            places = np.where(view.places < 0, ramp(shape), -1)
            more = gather_parts({filler: self.shapes[filler]}, places, MAX_PARTS)
            if more is None:
                raise Unsupported("its operand mixes constants and elements in too irregular a pattern")
            parts += more
        return self._copy(name, shape, parts)

    def make_whole(self, name: str, view: View) -> View:
        """Returns a whole view of the same elements, in whichever tensor layout is cheapest to make."""
        if view.whole:
            return view
        shape = view.places.shape
        sizes = extents(shape)
        splits = [(*[1] * (3 - len(sizes)), *sizes)] if len(sizes) <= 3 else _merges(sizes)
        layouts = [(split, order) for split in splits for order in _orders(split)]
        return self._in_layout(name, view, tuple(range(len(shape))), layouts)


def _first(make: Callable[[View], str | None], views: list[View]) -> tuple[int, str] | None:
    """Returns the index of the first view of which a tensor can be made, and that tensor."""
    return next(((index, tensor) for index, view in enumerate(views) if (tensor := make(view))), None)


def _merges(sizes: Numbers) -> list[Numbers]:
    """Returns the shapes that result from merging neighbouring axes until three are left."""
    cuts = itertools.combinations(range(1, len(sizes)), 2)
    return [tuple(int(np.prod(run)) for run in (sizes[:i], sizes[i:j], sizes[j:])) for i, j in cuts]


def _orders(split: Numbers) -> list[Numbers]:
    """Returns the distinct ways to read three axes as (H, W, C), with the usual ones first."""
    usual = [(1, 2, 0), (0, 2, 1), (0, 1, 2), (2, 1, 0), (2, 0, 1), (1, 0, 2)]
    if len(extents(split)) < 2:
        usual.insert(0, (0, 1, 2))
    distinct: dict[Numbers, Numbers] = {}
    for order in usual:
        distinct.setdefault(tuple(axis if split[axis] > 1 else -1 for axis in order), order)
    return list(distinct.values())
