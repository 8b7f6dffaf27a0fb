"""Turns one node at a time into float layers, or into a view if it only moves elements."""

import math
from dataclasses import replace
from typing import Any, NamedTuple, assert_never

import numpy as np
import torch

from bitdial_spec.host.operations import MOVEMENTS, Array
from bitdial_spec.layers import Shape, Window

from ...graph.elementwise import Finish, Function, Term
from ...graph.layers import AveragePool, Conv, Gate, GivenCodes, MaxPool
from ..ir import LOWEST, ROW_WISE, WINDOWED, Kernel, Node, Primitive, Unsupported, affine_form, constant
from .draft import Draft
from .fuse import add_scaling
from .sequences import SequenceEmitter
from .views import View, extents, join, ramp, stored_order, tensor_view, without_margins

ACTIVATIONS = ("sigmoid", "tanh", "erf", "softplus", "abs")
"""The single functions that the core applies before a final mean, sum or addition.

A lookup table represents these well, which is not true of `exp`, for example.
"""

HOST_ONLY = (
    "only the host can do this, after the last convolution, linear layer or pool; "
    "move it to the end of the model, or stop before it with --outputs"
)
LAST_PRODUCT = "the host does a product that follows the last layer, so that any core can run the model"
DECODING = "this is decoding, which needs the host's precision"


class _WindowSource(NamedTuple):
    """The tensor that a convolution or a pool reads, and the geometry with which to read it."""

    tensor: str
    window: Window
    target_shape: Shape
    turned: bool
    """Whether the tensor has rows and columns exchanged. The window and the target then have too."""


class Emitter:
    """Adds layers to a draft, and keeps the view of every node that is on the core."""

    def __init__(self, required: set[Node]) -> None:
        self.draft = Draft(rearranges=any(node.op in ROW_WISE for node in required))
        self.views: dict[Node, View] = {}
        self._sequences = SequenceEmitter(self.draft, self.views)
        self.required = required
        """The nodes that must run on the core. `handover` chooses which of the others stay there."""

    def emit(self, node: Node) -> View:
        """Adds the layers for a node and returns its view. Raises `Unsupported` if the core cannot run it."""
        if not isinstance(node.op, Primitive):
            return self._host_operation(node)
        if node.op in WINDOWED and node.shape[0] != 1:
            shape = node.variables[0].shape
            raise Unsupported(f"it takes {shape} as a batch of several; give each of them as a sample")
        match node.op:
            case Primitive.INPUT:
                return self.views[node]
            case Primitive.FUNCTION:
                return self._function(node)
            case Primitive.LINEAR:
                return self._linear(node)
            case Primitive.CONV:
                return self._conv(node)
            case Primitive.MAX_POOL:
                return self._max_pool(node)
            case Primitive.AVERAGE_POOL:
                return self._average_pool(node)
            case Primitive.NORM:
                return self._sequences.norm(node)
            case Primitive.BIASED_SOFTMAX:
                return self._sequences.softmax(node)
            case Primitive.MATRIX_PRODUCT:
                return self._sequences.matrix_product(node)
            case Primitive.INTERPOLATE:
                return self._sequences.interpolate(node)
            case Primitive.REFUSED:
                raise Unsupported(node.reason)
            case _:
                assert_never(node.op)

    def stand_in(self, node: Node) -> View:
        """Returns a made-up view for a refused node, so that the nodes after it can be checked too."""
        for source in node.variables:
            if source.shape == node.shape and self.views[source].whole:
                return self.views[source]
        shape = node.shape[2:] + node.shape[1:2] if node.ndim == 4 and node.shape[0] == 1 else None
        last = node.shape[-1] if node.ndim else 1
        tensor = self.draft.tensor(node.name, shape or (1, node.size // max(last, 1), last))
        if shape:
            return self._map_view(tensor, False)
        return tensor_view(tensor, self.draft.shapes[tensor]).moved("reshape", node.shape)

    def _host_operation(self, node: Node) -> View:
        """Emits those of the host's operations that the core can do too, and refuses the others."""
        if node.op in MOVEMENTS:
            return self._move(node)
        self._leave_decoding_to_host(node)
        if node.op in ("add", "mul"):
            return self._with_constant(node) if len(node.variables) == 1 else self._combine(node)
        if node.op in ("mean", "sum", "max"):
            return self._reduce(node, self._whole(node.variables[0]))
        raise Unsupported(node.reason or HOST_ONLY)

    def _leave_decoding_to_host(self, node: Node) -> None:
        """Refuses arithmetic on a slice or a concatenation of reshaped outputs, as in decoding boxes."""
        views = (self.views[source] for source in node.variables)
        if node not in self.required and any(view.reshaped and not view.whole for view in views):
            raise Unsupported(DECODING)

    def _whole(self, node: Node) -> View:
        """Makes a node's view whole, with a `Gather` if necessary, and returns it."""
        self.views[node] = self.draft.make_whole(node.name, self.views[node])
        return self.views[node]

    def _uncropped(self, node: Node) -> View:
        """Returns a view of one tensor, to all of which an elementwise operation on the node can be applied.

        A crop is put off, so that the operation can be fused into the layer before it.
        """
        view = self.views[node]
        return view if view.whole or view.cropped else self._whole(node)

    def _move(self, node: Node) -> View:
        if node.op == "concat":
            pieces = [self.views[each] if isinstance(each, Node) else each for each in node.sources]
            return join(pieces, node.numbers[0])
        (source,) = node.variables
        flattens = len(extents(node.shape)) < len(extents(source.shape)) <= 3
        if node.op == "reshape" and flattens and node in self.required and not self.views[source].reshaped:
            self._whole(source)
        return self.views[source].moved(node.op, node.numbers)

    def _conv(self, node: Node) -> View:
        kernel = node.kernel
        assert kernel is not None
        view, margins = self._unpadded_source(node, 0.0)
        reordered = False
        if kernel.groups == 1:
            # If the channels are shuffled, reorder the weights, so that the core need not move any data.
            order = stored_order(view)
            if reordered := not np.array_equal(order, np.arange(node.variables[0].shape[1])):
                view = view.moved("take", (2, *order))
                kernel = replace(kernel, weights=kernel.weights[..., order])
        source = self._window_source(node, view, margins, reordered)
        if source.turned:
            kernel = replace(kernel, weights=kernel.weights.swapaxes(1, 2))
        target = self._add_conv(
            node.name, source.target_shape, kernel, source=source.tensor, window=source.window
        )
        return self._map_view(target, source.turned)

    def _max_pool(self, node: Node) -> View:
        tensor, window, shape, turned = self._window_source(node, *self._unpadded_source(node, -math.inf))
        target = self.draft.add(MaxPool, node.name, shape, source=tensor, window=window)
        return self._map_view(target, turned)

    def _average_pool(self, node: Node) -> View:
        tensor, window, shape, turned = self._window_source(node, *self._unpadded_source(node, 0.0))
        rows, columns = node.divisors[::-1] if turned else node.divisors
        divisors = {"row_divisors": rows, "column_divisors": columns}
        target = self.draft.add(AveragePool, node.name, shape, source=tensor, window=window, **divisors)
        return self._map_view(target, turned)

    def _unpadded_source(self, node: Node, padding: float) -> tuple[View, tuple[int, int]]:
        """Returns a window's source as (H, W, C), without any explicit padding that the window can supply.

        The second result is how many rows and columns were taken off at the top and at the left.
        """
        (source,) = node.variables
        view = self.views[source].moved("reshape", source.shape[1:]).moved("transpose", (1, 2, 0))
        return without_margins(view, padding)

    def _window_source(
        self, node: Node, view: View, margins: tuple[int, int], reordered: bool = False
    ) -> _WindowSource:
        """Makes a tensor of the view that a window reads. `reordered` says its channels were permuted."""
        (source,) = node.variables
        turned, tensor = self.draft.materialize(source.name, [view, view.moved("transpose", (1, 0, 2))])
        if not (turned or reordered) and self.draft.shapes[tensor] == (*source.shape[2:], source.shape[1]):
            self.views[source] = self._map_view(tensor, False)  # Other readers can use the same tensor.

        def oriented(vertical: int, horizontal: int) -> tuple[int, int]:
            return (horizontal, vertical) if turned else (vertical, horizontal)

        window = Window(
            kernel=oriented(*node.window.kernel),
            stride=oriented(*node.window.stride),
            dilation=oriented(*node.window.dilation),
            pads=oriented(node.window.pads[0] + margins[0], node.window.pads[1] + margins[1]),
        )
        return _WindowSource(tensor, window, (*oriented(*node.shape[2:]), node.shape[1]), bool(turned))

    def _map_view(self, tensor: str, turned: bool) -> View:
        """Returns the view of a tensor as (1, C, H, W)."""
        places = ramp(self.draft.shapes[tensor]).transpose((2, 1, 0) if turned else (2, 0, 1))
        return View({tensor: self.draft.shapes[tensor]}, places[None], whole=True)

    def _add_conv(self, name: str, shape: tuple[int, ...], kernel: Kernel, **fields: Any) -> str:
        """Appends a Conv, with its codes if the source model is quantized, and returns its target."""
        weights = torch.from_numpy(np.array(kernel.weights, np.float32, order="C"))
        given = None
        if kernel.qparams:
            scale, zero_point = (
                torch.tensor(kernel.qparams[0]).double(),
                torch.tensor(kernel.qparams[1]).long(),
            )
            codes = (weights / scale.view(-1, 1, 1, 1)).round() + zero_point.view(-1, 1, 1, 1)
            given = GivenCodes(codes=codes.to(torch.int8), scale=scale, zero_point=zero_point)
        bias = torch.tensor(kernel.bias, dtype=torch.float32)
        return self.draft.add(
            Conv, name, shape, weights=weights, bias=bias, groups=kernel.groups, given=given, **fields
        )

    def _linear(self, node: Node) -> View:
        """Emits a linear layer. Unless it reads flattened maps, it is a 1x1 convolution over each pixel."""
        (source,), kernel = node.variables, node.kernel
        assert kernel is not None
        view, (outputs, inputs) = self.views[source], (node.shape[-1], source.shape[-1])
        if source.size == inputs and (result := self._linear_on_maps(node, kernel, view)):
            return result
        rows = view.places.reshape(-1, inputs)
        if view.whole and view.tensor_shape[2] == inputs and (rows == rows[:, :1] + np.arange(inputs)).all():
            tensor, pixels = view.tensor, rows[:, 0] // inputs
        else:
            lead = extents(source.shape[:-1])
            as_map = view.moved("reshape", (-1, lead[-1] if lead else 1, inputs))
            turned, tensor = self.draft.materialize(
                source.name, [as_map, as_map.moved("transpose", (1, 0, 2))]
            )
            pixels = ramp(self.draft.shapes[tensor][:2])
            pixels = pixels.T if turned else pixels
        target = self._add_conv(node.name, (*self.draft.shapes[tensor][:2], outputs), kernel, source=tensor)
        places = pixels.reshape(-1, 1) * outputs + ramp((outputs,))
        return View(
            {target: self.draft.shapes[target]},
            places.reshape(node.shape),
            whole=True,
            reshaped=view.reshaped,
        )

    def _linear_on_maps(self, node: Node, kernel: Kernel, view: View) -> View | None:
        """Emits a linear layer on flattened maps, or returns None if its input is something else.

        Each map gets a convolution whose kernel covers it, and adds the one before as its residual.
        """
        order = view.places.ravel().argsort()
        sizes = [math.prod(shape) for shape in view.tensors.values()]
        if not np.array_equal(view.places.ravel()[order], np.arange(sum(sizes))):
            return None
        if len(sizes) > 1 and all(shape[:2] == (1, 1) for shape in view.tensors.values()):
            return None
        total, shape = None, (1, 1, node.size)
        for (tensor, covered), columns in zip(
            view.tensors.items(), np.split(order, np.cumsum(sizes)), strict=False
        ):
            weights = kernel.weights[:, 0, 0].take(columns, 1).reshape(-1, *covered)
            share = replace(kernel, weights=weights, bias=kernel.bias * (total is None))
            window, finish = Window(kernel=covered[:2]), Finish(residual=total)
            total = self._add_conv(node.name, shape, share, source=tensor, window=window, finish=finish)
        assert total is not None
        return tensor_view(total, shape).moved("reshape", node.shape)

    def _function(self, node: Node) -> View:
        """Emits an elementwise function: a rounding, a scaling, a clamp, or else a lookup table."""
        self._leave_decoding_to_host(node)
        (source,) = node.variables
        if node.qparams:
            view = self.views[source]
            if view.fill is None and all(
                self.draft.qparams.get(tensor) == node.qparams for tensor in view.tensors
            ):
                return view
            view = self.draft.pointwise(node.name, self._uncropped(source), Finish())
            self.draft.qparams[view.tensor] = node.qparams
            return view
        if form := affine_form(node):
            return add_scaling(self.draft, node, self._uncropped(source), *form)
        match node.function.terms:
            case [Term("maximum", (int(), float(number)) | (float(number), int()))]:
                finish = Finish(low=number)
            case [Term("minimum", (int(), float(number)) | (float(number), int()))]:
                finish = Finish(high=number)
            case [Term(op)] if op not in ACTIVATIONS and node not in self.required:
                raise Unsupported(DECODING)
            case terms:
                finish = Finish(function=Function(terms))
                if not Function(terms)(torch.linspace(-1e4, 1e4, 101, dtype=torch.float64)).isfinite().all():
                    self._whole(source)  # The function may be undefined at the pixels that are cropped.
        return self.draft.pointwise(node.name, self._uncropped(source), finish)

    def _broadcast(self, source: Node, node: Node) -> View:
        """Returns a whole view of an operand, repeated to the shape of the result."""
        if source.shape == node.shape:
            return self._whole(source)
        view = self._whole(source)
        return self.draft.make_whole(node.name, view.broadcast(node.shape))

    def _with_constant(self, node: Node) -> View:
        """Emits the sum or the product of a tensor and a constant array."""
        (values,) = (each for each in node.sources if not isinstance(each, Node))
        (source,) = node.variables
        view = self.views[source]
        constant(np.where(values == LOWEST, -np.inf, values), "operand")
        if node.op == "add" and node in self.required and (shifted := self._add_before_join(node, values)):
            return shifted
        cropped = source.shape == node.shape and not view.whole and view.cropped
        if not cropped or (row := view.by_channel(values)) is None:
            view = self._broadcast(source, node)
            laid = view.scatter(values)
            row = laid[0, 0] if (laid == laid[0, 0]).all() else None
        if row is not None:
            return add_scaling(self.draft, node, view, *((row, 0.0) if node.op == "mul" else (1.0, row)))
        if node not in self.required:
            raise Unsupported(DECODING)
        if node.op == "mul":
            return self._sequences.product(node, view, self.draft.constant(node.name, laid))
        return self.draft.pointwise(node.name, view, Finish(residual=self.draft.constant(node.name, laid)))

    def _add_before_join(self, node: Node, values: Array) -> View | None:
        """Adds a constant to a tensor and to the constants joined to it, apart. Returns None for other views.

        A position embedding that follows a class token can then be fused into the layer before.
        """
        view = self.views[node.variables[0]]
        if view.places.shape != node.shape or len(view.tensors) != 1 or (inside := view.places >= 0).all():
            return None
        if not np.array_equal(np.sort(view.places[inside]), ramp(view.tensor_shape).ravel()):
            return None
        values = np.broadcast_to(values, node.shape)
        elements = View(view.tensors, view.places[inside], whole=True)
        laid = elements.scatter(values[inside])
        if (laid == laid[0, 0]).all():
            return None
        total = self.draft.pointwise(
            node.name, elements, Finish(residual=self.draft.constant(node.name, laid))
        )
        fill = np.where(inside, 0, values if view.fill is None else values + view.fill)
        return replace(view.of(total.tensor), fill=fill)

    def _combine(self, node: Node) -> View:
        """Emits the sum or the product of two tensors. A product with one number a channel is a `Gate`."""

        def rank(operand: Node) -> tuple[int, bool, bool]:
            # After attention on a map, the map's layout is the one that the next layers want.
            view = self.views[operand]
            return -operand.size, not view.whole, view.reshaped and self.draft.rearranges

        first, second = sorted(node.variables, key=rank)
        view = self._broadcast(first, node)
        other = self.views[second].laid_like(view)
        if node.op == "add":
            return self.draft.pointwise(
                node.name, view, Finish(residual=self.draft.materialize(second.name, [other])[1])
            )
        if other.fill is not None or (other.places != other.places[0, 0]).any():
            if node not in self.required:
                raise Unsupported(LAST_PRODUCT)
            return self._sequences.product(node, view, self.draft.materialize(second.name, [other])[1])
        _, gate = self.draft.materialize(second.name, [View(other.tensors, other.places[:1, :1])])
        return view.of(self.draft.add(Gate, node.name, view.tensor_shape, source=view.tensor, gate=gate))

    def _reduce(self, node: Node, view: View) -> View:
        """Emits a mean, a sum or a maximum as a pool, given a whole view of its source."""
        sizes = view.tensor_shape
        groups = np.moveaxis(view.places, node.numbers, range(len(node.numbers))).reshape(-1, node.size)
        coordinates = np.unravel_index(groups, sizes)
        # The pool covers each axis of the tensor along which the reduced elements differ.
        height, width, channels = kernel = [
            1 if (each == each[0]).all() else size for each, size in zip(coordinates, sizes, strict=True)
        ]
        if channels > 1 or height * width != len(groups):
            if node not in self.required:
                raise Unsupported(HOST_ONLY)
            return self._reduce(node, self.draft.along_width(node.name, view, node.numbers))
        shape = tuple(size // taps for size, taps in zip(sizes, kernel, strict=True))
        fields: dict[str, Any] = {"source": view.tensor, "window": Window(kernel=(height, width))}
        if node.op != "max":
            rows, columns = (height, width) if node.op == "mean" else (1, 1)
            fields |= {"row_divisors": (rows,) * shape[0], "column_divisors": (columns,) * shape[1]}
        target = self.draft.add(MaxPool if node.op == "max" else AveragePool, node.name, shape, **fields)
        places = np.ravel_multi_index(tuple(each[0] for each in coordinates), shape, mode="clip")
        return View(
            {target: self.draft.shapes[target]}, places.astype(np.int32).reshape(node.shape), whole=True
        )
