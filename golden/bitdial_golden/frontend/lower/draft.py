"""The graph under construction: holds the layers so far, and turns views into tensors that a
layer can read.
"""

import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from bitdial_spec.host.operations import Array, Numbers
from bitdial_spec.layers import Selection, Shape
from bitdial_spec.limits import MAX_PARTS

from ...graph import Layer, QParams
from ...graph.layers import Gather
from ..ir import Unsupported
from .views import View, existing_tensor, extents, gather_parts, ramp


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

    def __init__(self) -> None:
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

    def add(self, kind: type[Layer], name: str, shape: Numbers, **fields: Any) -> str:
        """Appends a layer and returns its target."""
        target = self.tensor(name, shape)
        self.layers.append(kind(name=name, target=target, **fields))
        return target

    def materialize(self, name: str, candidates: Iterable[View]) -> tuple[int, str]:
        """Makes a tensor from the cheapest of some (H, W, C) views, and returns that view's index and the
        tensor.

        A view that is an existing tensor costs nothing. Otherwise the cheapest is the `Gather` with the
        fewest parts.
        """
        views = list(candidates)
        for index, view in enumerate(views):
            if tensor := existing_tensor(view):
                return index, tensor
        best: tuple[int, list[Selection]] | None = None
        # Try a small limit on the parts first, so that little time is spent on unsuitable layouts.
        for limit in (4 * len(views[0].tensors) if views else 0, MAX_PARTS):
            for index, view in enumerate(views):
                parts = gather_parts(view.tensors, view.places, len(best[1]) - 1 if best else limit)
                if parts is not None:
                    best = index, parts
                    if len(parts) <= len(view.tensors):
                        break
            if best:
                return best[0], self._gather(f"{name}.gather", views[best[0]], best[1])
        raise Unsupported(
            "the reshapes and transposes before it exchange channels with positions, or rows with columns, "
            f"which takes over {MAX_PARTS:,} separate copies here; keep one layout from layer to layer"
        )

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
        return self.add(Gather, name, shape, parts=tuple(parts))

    def make_whole(self, name: str, view: View) -> View:
        """Returns a whole view of the same elements, in whichever tensor layout is cheapest to make."""
        if view.whole:
            return view
        shape = view.places.shape
        sizes = extents(shape)
        splits = [(*[1] * (3 - len(sizes)), *sizes)] if len(sizes) <= 3 else _merges(sizes)
        layouts = [(split, order) for split in splits for order in _orders(split)]
        options = (view.moved("reshape", split).moved("transpose", order) for split, order in layouts)
        chosen, tensor = self.materialize(name, options)
        places = ramp(self.shapes[tensor]).transpose(np.argsort(layouts[chosen][1])).reshape(shape)
        return replace(view, tensors={tensor: self.shapes[tensor]}, places=places, fill=None, whole=True)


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
