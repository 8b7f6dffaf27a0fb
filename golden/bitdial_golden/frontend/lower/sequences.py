"""Emits normalizations, softmaxes, products of two activations, and resizes along one axis."""

import math

import numpy as np
import torch

from bitdial_spec.host.operations import Array, Numbers

from ...graph import Finish
from ...graph.movement import Interpolate
from ...graph.products import MatMul, Product
from ...graph.rows import Divide, Exp, Norm
from ..ir import Node
from .draft import Draft
from .fuse import add_scaling
from .masks import MASKED
from .views import View, constant_view, extents, locate, ramp


class SequenceEmitter:
    """Adds layers to a draft. Each method takes a node whose sources have views, and returns its view."""

    def __init__(self, draft: Draft, views: dict[Node, View]) -> None:
        self.draft, self.views = draft, views
        self._numerators: dict[str, str] = {}
        """For the target of each softmax, the target of its `Exp`."""

    def norm(self, node: Node) -> View:
        (source,) = node.variables
        view = self.views[source]
        groups = _group_count(view, node.numbers)
        if not groups:
            view = self._by_rows(source, node.numbers)
        kind = "standard" if node.centred else "rms"
        fields = {"kind": kind, "groups": groups, "epsilon": node.epsilon, **_unit_scale(view)}
        return view.of(self.draft.add(Norm, node.name, view.tensor_shape, source=view.tensor, **fields))

    def softmax(self, node: Node) -> View:
        view = self._by_rows(node.variables[0], node.numbers)
        if len(node.sources) > 1:
            view = self._biased(node, view, self._view(node.sources[1]))
        shape = view.tensor_shape
        weights = self.draft.add(Exp, f"{node.name}.exp", shape, source=view.tensor)
        target = self.draft.add(Divide, node.name, shape, source=weights, weights=weights)
        self._numerators[target] = weights
        return view.of(target)

    def product(self, node: Node, view: View, other: str) -> View:
        """Emits the product of a whole view's tensor with another tensor of its shape."""
        fields = {"source": view.tensor, "other": other, **_unit_scale(view)}
        return view.of(self.draft.add(Product, node.name, view.tensor_shape, **fields))

    def matrix_product(self, node: Node) -> View:
        """Emits a `MatMul` in whichever of its forms suits the way that the operands lie."""
        a, b = self._matrices(node)
        # From here on, both operands are (matrices, rows, terms).
        softmaxes = [
            each.whole and each.tensor in self._numerators and _along_channels(each) for each in (a, b)
        ]
        swapped = not softmaxes[0] and (softmaxes[1] or (_along_channels(b) and not _along_channels(a)))
        a, b = (b, a) if swapped else (a, b)
        transposed = _along_channels(b) and not any(softmaxes)
        # The matrices that share pixels are heads.
        pixels, channels = locate(guide := a if transposed and a.tensors else b, guide.places[:, -1, -1])
        order = np.lexsort((channels, pixels))
        (count, rows, _), columns = a.places.shape, b.places.shape[1]
        heads = math.gcd(count, int(np.count_nonzero(pixels == pixels[0])))
        a, b = (each.moved("take", (0, *order)) for each in (a, b))
        if transposed:
            source, other = (self._tensor(node, _joined(each, heads)) for each in (a, b))
            shape = count, rows, columns
        else:
            source = self._tensor(node, a)
            other = self._tensor(node, _joined(b.moved("transpose", (0, 2, 1)), heads))
            shape = count // heads, rows, heads * columns
        # Dividing after the product keeps the small weights of a long row.
        weights = self._numerators.get(source)
        fields = {"source": weights or source, "other": other, "heads": heads, "transposed": transposed}
        target = self.draft.add(MatMul, node.name, shape, **fields)
        if weights:
            fields = {"source": target, "weights": weights, "heads": heads}
            target = self.draft.add(Divide, f"{node.name}.divide", shape, **fields)
        places = ramp(shape)
        if not transposed:
            places = places.reshape(-1, rows, heads, columns).swapaxes(1, 2).reshape(count, rows, columns)
        places = places[order.argsort()]
        places = (places.mT if swapped else places).reshape(node.shape)
        return View({target: self.draft.shapes[target]}, places, whole=True, reshaped=True)

    def interpolate(self, node: Node) -> View:
        source, positions = node.sources
        assert isinstance(source, Node) and not isinstance(positions, Node)
        view, length = self.draft.make_whole(source.name, self.views[source]), source.shape[-1]
        steps, (height, width, channels) = view.places - view.places[..., :1], view.tensor_shape
        axes = (height, width * channels), (width, channels)
        fits = [size == length and (steps == np.arange(length) * stride).all() for size, stride in axes]
        if not any(fits):
            view = self.draft.along_width(source.name, view, [source.ndim - 1])
        axis = 0 if fits[0] else 1
        shape = list(view.tensor_shape)
        shape[axis] = len(positions)
        fields = {"axis": axis, "first": positions.astype(np.int32), "weight": positions % 1}
        target = self.draft.add(Interpolate, node.name, tuple(shape), source=view.tensor, **fields)
        starts = np.ravel_multi_index(np.unravel_index(view.places[..., :1], view.tensor_shape), shape)
        places = starts.astype(np.int32) + ramp(positions.shape) * math.prod(shape[axis + 1 :])
        return View({target: self.draft.shapes[target]}, places, whole=True)

    def _view(self, value: Node | Array) -> View:
        return self.views[value] if isinstance(value, Node) else constant_view(value)

    def _tensor(self, node: Node, view: View) -> str:
        return self.draft.materialize(node.name, [view])[1]

    def _matrices(self, node: Node) -> list[View]:
        """Returns a product's first operand as (matrices, rows, terms), and its second transposed alike."""
        a, b = map(self._view, node.sources)
        if b.places.ndim > 1:
            b = b.moved("transpose", (*range(b.places.ndim - 2), -1, -2))
        a, b = (each.moved("reshape", (1, *each.places.shape)) for each in (a, b))
        batch = np.broadcast_shapes(a.places.shape[:-2], b.places.shape[:-2])
        return [
            each.broadcast((*batch, *each.places.shape[-2:])).moved("reshape", (-1, *each.places.shape[-2:]))
            for each in (a, b)
        ]

    def _by_rows(self, source: Node, axes: Numbers) -> View:
        """Returns a whole view of a node, in which each pixel holds one of its rows along these axes."""
        view = self.draft.along_channels(source.name, self.views[source], axes)
        if not self.views[source].whole:
            self.views[source] = view  # Other readers can use the same tensor.
        return view

    def _biased(self, node: Node, scores: View, bias: View) -> View:
        """Adds a bias to the scores, as the smallest residual that repeats to it."""
        laid = bias.laid_like(scores)
        values = laid.places if laid.fill is None else np.where(laid.places < 0, laid.fill, laid.places)
        height, width, _ = values.shape
        width = 1 if (values == values[:, :1]).all() else width
        period = next(
            rows
            for rows in range(1, height + 1)
            if height % rows == 0 and np.array_equal(values[rows:, :width], values[:-rows, :width])
        )
        if not bias.tensors and (period, width) == (1, 1) and values.min() > MASKED:
            return add_scaling(self.draft, node, scores, 1.0, values[0, 0] * (laid.fill is not None))
        laid = laid.moved("take", (1, *range(width))).moved("take", (0, *range(period)))
        return self.draft.pointwise(node.name, scores, Finish(residual=self._tensor(node, laid)))


def _unit_scale(view: View) -> dict[str, torch.Tensor]:
    """Returns a gain and an offset that change nothing. `fuse` folds any scaling that follows into them."""
    return {"gain": torch.ones(view.tensor_shape[2]), "offset": torch.zeros(view.tensor_shape[2])}


def _group_count(view: View, axes: Numbers) -> int:
    """Returns G if a view's rows along the axes are the G groups of channels of a whole map, and else 0."""
    if not view.whole or not extents(view.tensor_shape[:2]):
        return 0
    rows, channels = view.rows(axes), view.tensor_shape[2]
    if channels % len(rows):
        return 0
    groups = rows % channels // (channels // len(rows))
    return len(rows) if (groups == groups[:, :1]).all() else 0


def _along_channels(matrices: View) -> bool:
    """Returns whether the last axis of a view runs along the channels of its tensors."""
    pixels, _ = locate(matrices, matrices.places[-1, -1])
    return bool((pixels == pixels[0]).all())


def _joined(matrices: View, heads: int) -> View:
    """Rearranges (B * heads, M, K) as (B, M, heads * K)."""
    _, rows, columns = matrices.places.shape
    apart = matrices.moved("reshape", (-1, heads, rows, columns))
    return apart.moved("transpose", (0, 2, 1, 3)).moved("reshape", (-1, rows, heads * columns))
