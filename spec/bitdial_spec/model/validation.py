"""Checks that a quantized model is consistent, so that no code that runs after loading has to.

The rules for one kind of layer are in that layer's `check` method.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from ..checks import check_array, check_range, require, within
from ..errors import BitdialError
from ..host.operations import OPERATIONS, Array, Numbers, result_shape
from ..layers import (
    WIDTHS,
    Gather,
    Permute,
    RowLayer,
    Shape,
    Tensor,
    sources,
)
from ..limits import MAX_LAYERS, MAX_NODES, MAX_TENSOR_ELEMENTS, MAX_WEIGHTS, check_limit
from . import QuantizedModel, check_width
from .boundary import Boundary, Input, Prelude, Step
from .cascades import MAX_CASCADES, MAX_EXITS, check_cascade, check_head
from .classifier import class_count


def validate(model: QuantizedModel) -> None:
    """Raises a `BitdialError` that names the first part of the model that is inconsistent."""
    check_limit("the model", len(model.layers), "layers", MAX_LAYERS)
    check_limit("the model", len(model.tensors), "tensors", MAX_NODES)
    check_limit("the model", sum(conv.weights.size for conv in model.convs), "weights", MAX_WEIGHTS)
    for name, tensor in model.tensors.items():
        with within(f"tensor {name!r}"):
            _check_tensor(tensor)
    _check_dataflow(model)
    for layer in model.layers:
        with within(f"layer {layer.name!r}"):
            if layer.finish:
                layer.finish.check(model.tensors[layer.target], model.tensors)
            if not isinstance(layer, Gather | Permute | RowLayer):
                for name in layer.operands:
                    require(not model.tensors[name].int16, f"it reads {name!r}, which is int16")
            layer.check(model.tensors)
    for port in model.boundary.inputs:
        with within(f"input {port.name!r}"):
            _check_input(port, model.tensors[port.tensor].shape)
    if model.boundary.prelude:
        _check_prelude(model.boundary.prelude, model.boundary.inputs)
    _check_postprocessing(model.boundary, model.tensors)
    if names := model.boundary.classes:
        require(len(names) == class_count(model.boundary), "the classes' names do not match the scores")
    _check_measurements(model)
    _check_cascades(model)


def _check_cascades(model: QuantizedModel) -> None:
    check_limit("the model", len(model.exits), "exits", MAX_EXITS)
    check_limit("the model", len(model.cascades), "cascades", MAX_CASCADES)
    if not model.exits and not model.cascades:
        return
    output, taken = model.class_scores(), dict(model.tensors)
    places = {name: layer.target for name, layer in model.inner_layers().items() if name in model.exits}
    require(list(places) == list(model.exits), "the exits do not follow inner layers, in their order")
    for name, head in model.exits.items():
        with within(f"the exit after {name!r}"):
            check_head(head, places[name], model.tensors[output], taken)
        taken |= head.tensors
    validate(model.headed(model.exits))
    for name, cascade in model.cascades.items():
        with within(f"cascade {name!r}"):
            require(name not in model.profiles, "a profile has the same name")
            check_cascade(cascade, list(model.exits))


def _check_measurements(model: QuantizedModel) -> None:
    """Checks what is recorded beside the layers: bit widths, agreement, errors, gains and profiles."""
    for width in (*model.prepared, *model.agreement, *model.width_samples):
        check_width(width, "a recorded width")
    profiles = model.profile_agreement
    require(profiles.keys() <= model.profiles.keys(), "an agreement is recorded for an unknown profile")
    shares = *model.agreement.values(), *(each.value for each in profiles.values())
    require(all(0 <= share <= 1 for share in shares), "an agreement is not between 0 and 1")
    for count in (
        model.agreement_samples,
        *model.width_samples.values(),
        *(each.samples for each in profiles.values()),
    ):
        check_range("the number of samples behind an agreement", count, 0, 1 << 32)
    names = {conv.name for conv in model.convs}
    for name, losses in model.sensitivity.items():
        valid = name in names and len(losses) == len(WIDTHS) and all(0 <= loss < math.inf for loss in losses)
        require(valid, f"the sensitivity of {name!r} is invalid")
    layers = {layer.name for layer in model.layers}
    for name, errors in model.errors.items():
        valid = name in layers and len(errors) == len(WIDTHS) and all(0 <= each < math.inf for each in errors)
        require(valid, f"the recorded errors of {name!r} are invalid")
    for what, rows in ("gains", model.gains), ("centres", model.centres):
        for name, row in rows.items():
            require(name in model.tensors, f"there are {what} for the unknown tensor {name!r}")
            check_array(f"the {what} of {name!r}", row, np.float32, model.tensors[name].shape[2:])
    for name, widths in model.profiles.items():
        with within(f"profile {name!r}"):
            for layer_name, width in widths.items():
                require(layer_name in names, f"no layer with weights is named {layer_name!r}")
                check_width(width, f"the width of {layer_name!r}")


def _check_tensor(tensor: Tensor) -> None:
    require(len(tensor.shape) == 3 and min(tensor.shape) >= 1, f"the shape is {tensor.shape}")
    check_limit("it", math.prod(tensor.shape), "elements", MAX_TENSOR_ELEMENTS)
    require(0 < tensor.scale < math.inf, f"the scale is {tensor.scale}")
    require(not (tensor.wide and tensor.int16), "it is both int16 and int32")
    check_range(
        "the zero point", tensor.zero_point, *((0, 0) if tensor.wide or tensor.int16 else (-128, 127))
    )
    if tensor.constant is not None:
        require(not tensor.wide, "a constant cannot be int32")
        check_array("the constant", tensor.constant, tensor.dtype, tensor.shape)


def _check_dataflow(model: QuantizedModel) -> None:
    """Checks that each tensor is written exactly once, before anything reads it."""
    tensors, boundary = model.tensors, model.boundary
    require(bool(boundary.inputs and boundary.outputs), "the model needs an input and an output")
    require(len({layer.name for layer in model.layers}) == len(model.layers), "two layers have the same name")
    for name in [port.tensor for port in boundary.inputs] + [port.tensor for port in boundary.outputs]:
        require(name in tensors, f"the boundary names the unknown tensor {name!r}")
    ready = {name for name, tensor in tensors.items() if tensor.constant is not None}
    for port in model.boundary.inputs:
        require(port.tensor not in ready, f"input {port.name!r} is a constant or another input")
        require(not tensors[port.tensor].wide, f"input {port.name!r} is int32")
        ready.add(port.tensor)
    for layer in model.layers:
        with within(f"layer {layer.name!r}"):
            for name in sources(layer):
                require(name in ready, f"it reads {name!r}, which no earlier layer writes")
                require(not tensors[name].wide, f"it reads {name!r}, which is int32")
            require(layer.target in tensors, f"it writes the unknown tensor {layer.target!r}")
            require(layer.target not in ready, f"it writes {layer.target!r} a second time")
            ready.add(layer.target)
    require(len(ready) == len(tensors), f"nothing writes {sorted(set(tensors) - ready)}")


def _check_input(port: Input, shape: Shape) -> None:
    _check_dtype(port.dtype)
    for layout in (port.shape, port.split or shape):
        require(
            min(layout, default=1) >= 1 and math.prod(layout) == math.prod(shape),
            f"{layout} cannot become {shape}",
        )
    require(
        sorted(port.order) == list(range(len(port.split))),
        f"{port.order} is not an order of the axes of {port.split}",
    )
    for row in (port.gain, port.offset):
        require(len(row) in (1, shape[2]) and np.isfinite(row).all(), "its gain or offset is invalid")


def _step_shapes(
    what: str, steps: Sequence[Step], constants: Mapping[str, Array], given: Mapping[str, Numbers]
) -> dict[str, Numbers]:
    """Follows the shapes through the host's steps, without computing any values."""
    for name, constant in constants.items():
        check_array(f"constant {name!r}", constant, np.float32, constant.shape)
    shapes = {name: constant.shape for name, constant in constants.items()} | dict(given)
    check_limit(what, len(steps), "steps", MAX_NODES)
    elements = 0
    for step in steps:
        with within(f"host step {step.target!r}"):
            require(step.op in OPERATIONS, f"the operation {step.op!r} is unknown; upgrade bitdial")
            require(shapes.keys() >= set(step.sources), "it reads a value that no earlier step makes")
            try:
                shape = result_shape(step.op, [shapes[name] for name in step.sources], step.numbers)
            except (ValueError, TypeError, IndexError, OverflowError) as error:
                raise BitdialError(str(error)) from None
            shapes[step.target] = shape
            # Reshapes and transposes return views, which take no memory.
            elements += 0 if step.op in ("reshape", "transpose") else math.prod(shape)
            check_limit(what, elements, "elements", MAX_TENSOR_ELEMENTS)
    return shapes


def _check_prelude(prelude: Prelude, ports: Sequence[Input]) -> None:
    given = {each.name: (1, *each.shape) for each in prelude.arguments}
    require(0 < len(given) == len(prelude.arguments), "the prelude needs arguments, with different names")
    for argument in prelude.arguments:
        with within(f"input {argument.name!r}"):
            _check_dtype(argument.dtype)
            require(min(argument.shape, default=1) >= 1, f"the shape is {argument.shape}")
            check_limit("it", math.prod(argument.shape), "elements", MAX_TENSOR_ELEMENTS)
    shapes = _step_shapes("the host's prelude", prelude.steps, prelude.constants, given)
    for port in ports:
        fits = port.name in shapes and math.prod(shapes[port.name]) == math.prod(port.shape)
        require(fits, f"the prelude makes no {port.name!r} of shape {port.shape}")


def _check_postprocessing(boundary: Boundary, tensors: Mapping[str, Tensor]) -> None:
    given = {port.tensor: tensors[port.tensor].shape for port in boundary.outputs}
    shapes = _step_shapes("the host's post-processing", boundary.tail, boundary.constants, given)
    require(bool(boundary.results), "the model has no results")
    for result in boundary.results:
        with within(f"result {result.name!r}"):
            _check_dtype(result.dtype)
            require(result.value in shapes, f"nothing makes its value {result.value!r}")
            check_range("the batch axis", result.batch_axis, 0, len(result.shape) - 1)
            found = shapes[result.value]
            require(
                min(result.shape) >= 0 and math.prod(result.shape) == math.prod(found),
                f"{found} cannot become {result.shape}",
            )


def _check_dtype(name: str) -> None:
    known = {np.dtype(code).name for code in "?bBhHiIqQefd"}
    require(name in known, f"the type {name!r} is none of {', '.join(sorted(known))}")
