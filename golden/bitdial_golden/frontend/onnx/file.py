"""Opens an ONNX file: reads its side files, fixes its inputs' shapes, and converts an old opset."""

import copy
import graphlib
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper, helper, inliner, numpy_helper, shape_inference, version_converter

from bitdial_spec import formats
from bitdial_spec.errors import BitdialError
from bitdial_spec.host.operations import Array, Numbers
from bitdial_spec.limits import MAX_LAYERS, MAX_NODES, MAX_WEIGHTS, check_limit

from ..cutting import check_names
from ..file_batches import sample_shape

OLDEST_OPSET = 7
BASE_OPSET = 13
"""Older files are converted to this opset. The operators are implemented for it and for all later ones."""
MAX_ONNX_BYTES = 1 << 31
MAX_SHAPE_OPERAND = 256
"""Larger initializers are hidden from onnx's passes, which would otherwise copy every weight."""
WEIGHTED = frozenset(["Conv", "ConvTranspose", "Gemm", "MatMul"])

Origin = Path | str
"""A model's file, or what messages call a model that is in memory."""


@dataclass(frozen=True)
class OnnxFile:
    path: Origin
    model: onnx.ModelProto
    """The model for a batch of one, with inferred types and shapes and without its large initializers."""
    initializers: dict[str, Array]
    inputs: list[onnx.ValueInfoProto]
    batch: int | str
    """The batch size that is built into the file, or the name of its symbolic batch size."""


def open_onnx(
    source: Path | onnx.ModelProto, example: Sequence[Any] | None, outputs: Sequence[str]
) -> OnnxFile:
    """Reads and checks a model, and cuts it at any `outputs`. `example` supplies its open sizes."""
    path: Origin = source if isinstance(source, Path) else "the ModelProto"
    model = _parse(source) if isinstance(source, Path) else source
    _check_limits(model, path)
    model = copy.deepcopy(model) if model is source else model
    graph = model.graph
    if not all(isinstance(name, str) for name in _names(model)):  # Protobuf returns those as bytes.
        raise BitdialError(f"{path} is damaged, or has a name that is not UTF-8")
    if outputs:
        _cut(graph, outputs)
    for tensor in _inner_tensors(_all_nodes(model)):  # Otherwise onnx would open their side files itself.
        read_tensor(tensor, path)
    if graph.sparse_initializer:
        raise BitdialError(f"{path} has sparse initializers; export it with dense weights")
    initializers = {tensor.name: read_tensor(tensor, path) for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in initializers]
    names = ", ".join(value.name for value in inputs)
    if not inputs or not graph.output:
        raise BitdialError(f"{path} has no {'outputs' if inputs else 'inputs'}")
    if example is not None and len(example) < len(inputs):
        raise BitdialError(f"{path} has {len(inputs)} input(s) ({names}), but the data has {len(example)}")
    batch = next(iter(dimensions(inputs[0])), "")
    inputs = [
        helper.make_tensor_value_info(value.name, _element_type(value), _input_shape(value, batch_of))
        for value, batch_of in zip(inputs, example or [None] * len(inputs), strict=False)
    ]
    small = [
        numpy_helper.from_array(array, name)
        for name, array in initializers.items()
        if array.size <= MAX_SHAPE_OPERAND
    ]
    stored = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in initializers.items()
    ]
    for value in graph.output:
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
    without_weights = helper.make_graph(
        _in_order(graph.node, path), graph.name, inputs + stored, graph.output, small
    )
    model = _upgraded(
        helper.make_model(without_weights, opset_imports=model.opset_import, functions=model.functions), path
    )
    initializers |= {each.name: read_tensor(each, path) for each in model.graph.initializer}
    return OnnxFile(path, model, initializers, inputs, batch)


def _parse(path: Path) -> onnx.ModelProto:
    try:
        check_limit(str(path), path.stat().st_size, "bytes", MAX_ONNX_BYTES)
        model = onnx.load(path, format="protobuf", load_external_data=False)
        if not model.graph.node:
            raise DecodeError("it has no nodes")
        return model
    except OSError as error:
        raise BitdialError(f"cannot read {path}: {error.strerror}") from error
    except DecodeError as error:
        if (likely := formats.by_suffix(path)) and likely.remedy:
            raise BitdialError(f"{path} seems to be {likely.name}; {likely.remedy}") from error
        others = "" if likely else " (nor a TFLite or .pt2 file)"
        raise BitdialError(f"{path} is not an ONNX model{others}, or is cut short ({error})") from error


def _cut(graph: onnx.GraphProto, outputs: Sequence[str]) -> None:
    """Makes the named tensors, or the named nodes' results, the outputs, and drops the rest."""
    makers = {name: index for index, node in enumerate(graph.node) for name in node.output if name}
    named = {node.name: list(filter(None, node.output)) for node in graph.node} | {
        name: [name] for name in makers
    }
    check_names(outputs, named, "tensor or node")
    results = list(dict.fromkeys(tensor for name in outputs for tensor in named[name]))
    needed, kept, waiting = set(results), set(), list(results)
    while waiting:
        if (index := makers.get(waiting.pop())) is not None and index not in kept:
            kept.add(index)
            read = [name for node in _nested([graph.node[index]]) for name in node.input]
            branches = [each.g for each in graph.node[index].attribute if each.HasField("g")]
            read += [value.name for branch in branches for value in branch.output]
            needed.update(read)
            waiting.extend(read)
    for index in sorted(set(range(len(graph.node))) - kept, reverse=True):
        del graph.node[index]
    for values in graph.input, graph.initializer:
        for index in reversed(range(len(values))):
            if values[index].name not in needed:
                del values[index]
    graph.ClearField("output")
    graph.output.extend(map(helper.make_empty_tensor_value_info, results))


def _check_limits(model: onnx.ModelProto, path: Origin) -> None:
    """Checks the model's size. This must come before reading side files or running any of onnx's passes."""
    check_limit(str(path), len(model.graph.node), "nodes", MAX_NODES)
    calls: dict[tuple[str, str], int] = {}

    def count(nodes: Iterable[onnx.NodeProto]) -> int:
        return sum(calls.get((node.domain, node.op_type), 0) + 1 for node in _nested(nodes))

    # A function's body is repeated for each call, so a small file can stand for a vast graph.
    bodies = {(function.domain, function.name): function.node for function in model.functions}
    callees = {name: {(n.domain, n.op_type) for n in _nested(body)} for name, body in bodies.items()}
    for name in _sorted(callees, path):
        calls[name] = count(bodies.get(name, ()))
    check_limit(str(path), count(model.graph.node), "nodes", MAX_NODES)
    weighted = sum(node.op_type in WEIGHTED for node in model.graph.node)
    check_limit(str(path), weighted, "convolutions and matrix products", MAX_LAYERS)
    tensors = *model.graph.initializer, *_inner_tensors(_all_nodes(model))
    check_limit(str(path), sum(abs(math.prod(tensor.dims)) for tensor in tensors), "weights", MAX_WEIGHTS)


def _names(model: onnx.ModelProto) -> Iterator[object]:
    graph = model.graph
    yield from (each.name for each in (graph, *graph.input, *graph.output, *graph.initializer))
    yield from (size.dim_param for value in graph.input for size in value.type.tensor_type.shape.dim)
    for node in _all_nodes(model):
        yield from (node.name, node.op_type, node.domain, *node.input, *node.output)
        yield from (attribute.name for attribute in node.attribute)


def _all_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    for body in model.graph, *model.functions:
        yield from _nested(body.node)


def _nested(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Yields the nodes, and those of their subgraphs."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _nested(attribute.g.node)


def _inner_tensors(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.TensorProto]:
    """Yields the tensors that nodes hold as attributes, and the initializers of their subgraphs."""
    for node in nodes:
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield attribute.t
            elif attribute.HasField("g"):
                yield from attribute.g.initializer


def _sorted[Key](needs: Mapping[Key, Iterable[Key]], path: Origin) -> list[Key]:
    try:
        return list(graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError as error:
        raise BitdialError(f"{path} is not a valid ONNX model: its nodes form a loop") from error


def _in_order(nodes: Sequence[onnx.NodeProto], path: Origin) -> Sequence[onnx.NodeProto]:
    """Returns the nodes sorted so that each follows its inputs.

    ONNX requires that order, but runtimes do not enforce it, so some tools write files without it.
    """
    makers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    needs = {
        index: [makers[name] for name in node.input if name in makers] for index, node in enumerate(nodes)
    }
    if all(maker < index for index, needed in needs.items() for maker in needed):
        return nodes
    return [nodes[index] for index in _sorted(needs, path)]


def _upgraded(model: onnx.ModelProto, path: Origin) -> onnx.ModelProto:
    """Returns the model with its functions inlined, at BASE_OPSET or later, and with inferred shapes."""
    opset = opset_of(model)
    names = {node.output[0]: node.name for node in model.graph.node if node.output}
    if opset < OLDEST_OPSET:
        raise BitdialError(f"{path} has opset {opset}; export it with opset {OLDEST_OPSET} or later")
    try:
        if model.functions:
            model = inliner.inline_local_functions(model)
        if opset < BASE_OPSET:
            model = version_converter.convert_version(_convertible(model), BASE_OPSET)
        model = shape_inference.infer_shapes(model, data_prop=True)
    except Exception as error:
        raise BitdialError(f"{path} (opset {opset}) is not a valid ONNX model: {error}") from error
    for node in model.graph.node:
        node.name = node.name or names.get(next(iter(node.output), ""), "")
        # The converter gives a Resize from opsets 7 to 10 the later defaults, which behave differently.
        if opset < 11 and node.op_type == "Resize":
            older = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "simple"}
            node.attribute.extend(helper.make_attribute(*each) for each in older.items())
    return model


def _convertible(model: onnx.ModelProto) -> onnx.ModelProto:
    """Works around two things that stop onnx's version converter: unknown operators, and `spatial=0`."""
    model.opset_import.append(helper.make_opsetid("unknown", 1))
    for node in model.graph.node:
        if not node.domain and not onnx.defs.has(node.op_type):
            node.domain = "unknown"  # It is refused later, along with any others.
        for attribute in node.attribute:
            if attribute.name == "spatial":
                attribute.i = 1  # Nothing is lost: the shape of the parameters shows the mode.
    return model


def opset_of(model: onnx.ModelProto) -> int:
    return next((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), 0)


def read_tensor(tensor: onnx.TensorProto, path: Origin) -> Array:
    """Returns a tensor of the model at `path`, reading it from its side file if it has one."""
    try:
        if external_data_helper.uses_external_data(tensor):
            place = external_data_helper.ExternalDataInfo(tensor)
            with _side_file(path, place.location).open("rb") as file:
                # Read no more than the tensor can hold, however long the file is.
                most = math.prod(tensor.dims) * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
                end = (place.offset or 0) + (place.length or 0)
                if end > os.fstat(file.fileno()).st_size:
                    raise BitdialError(
                        f"{file.name} is cut short: tensor {tensor.name!r} needs {end:,} bytes"
                    )
                file.seek(place.offset or 0)
                tensor.raw_data = file.read(max(0, min(place.length or most, most)))
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
        return numpy_helper.to_array(tensor)
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise BitdialError(f"cannot read tensor {tensor.name!r} of {path}: {error}") from error


def _side_file(path: Origin, location: str) -> Path:
    """Returns the path of a side file, which must lie in the model's folder."""
    if not isinstance(path, Path):
        raise BitdialError(
            f"{path} keeps weights in {location!r}; load it with its external data, or give its path"
        )
    side = Path(os.path.realpath(path.parent / location))
    # A download cache links a model and its side files into one store, which then counts as their folder.
    linked = path.is_symlink() and ".." not in Path(location).parts and side.parent == path.resolve().parent
    if Path(location).is_absolute() or not (side.is_relative_to(path.parent.resolve()) or linked):
        raise BitdialError(f"{path} keeps weights in {location!r}, which is outside its folder")
    if not side.is_file():
        raise BitdialError(f"{path} keeps weights in {path.parent / location}, which is missing")
    return side


def dimensions(value: onnx.ValueInfoProto) -> list[int | str]:
    """Returns a value's shape. Each entry is a length, or else a symbolic name, which may be empty."""
    return [
        each.dim_value if each.dim_value > 0 else each.dim_param for each in value.type.tensor_type.shape.dim
    ]


def _element_type(value: onnx.ValueInfoProto) -> int:
    kind = value.type.tensor_type.elem_type
    if kind not in helper.get_all_tensor_dtypes() or kind == onnx.TensorProto.STRING:
        raise BitdialError(f"input {value.name!r} is not a tensor of numbers")
    return kind


def _input_shape(value: onnx.ValueInfoProto, batch: Any) -> Numbers:
    """Returns an input's shape for a batch of one. Sizes that the file leaves open come from `batch`."""
    declared = dimensions(value)
    if value.type.tensor_type.HasField("shape") and not declared:
        raise BitdialError(f"input {value.name!r} is a scalar, but every input needs a batch axis first")
    return sample_shape(value.name, declared, batch)
