"""Fuzzes model files. Whatever a file holds, the only failure is a `BitdialError`, and never a
wrong model.
"""

import contextlib
import copy
import json
import math
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy
import torch
from onnx import helper, numpy_helper
from torch import nn

import bitdial
from bitdial_golden.frontend import import_model
from bitdial_golden.frontend.onnx.operators import OPERATORS
from bitdial_golden.graph.floating import predict
from bitdial_spec.model import modelfile
from support.tflite_files import KINDS, classifier

GOOD = Path(__file__).parents[1] / "spec/version1.bitdial"
NUMBERS = [-1, 0, 1, 2, 3, 7, 63, 127, 128, -129, 1 << 16, 1 << 31, 1 << 63, 1 << 70, -(1 << 40)]
VALUES = [*NUMBERS, 0.5, 1e-320, 1e38, 1e308, None, True, "", "\0", "é\n", [], {}, [[]]]
RUNNABLE_ELEMENTS = 1 << 16
"""A fuzzed model with a larger tensor than this is loaded, but not run."""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fuzzed"


def test_a_damaged_model_is_refused_or_unchanged(damage, path):
    contents, expected = GOOD.read_bytes(), modelfile.encode(modelfile.load(GOOD))
    for _ in range(1000):
        path.write_bytes(damage(contents))
        with contextlib.suppress(bitdial.BitdialError):
            assert modelfile.seal(*modelfile.flatten(bitdial.load(path))) == expected


def places(value):
    """Yields each container in a JSON value, once with each of its keys."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def alter(generator, description, arrays):
    every = list(places(description))
    holder, key = generator.choice(every)
    old = holder[key]
    match generator.randrange(8):
        case 0:
            del holder[key]
        case 1 if isinstance(holder, list):
            holder.insert(key, old)
        case 2:
            holder[key] = generator.choice(VALUES)
        case 3:
            name = generator.choice(sorted(arrays))
            array = arrays[name] = arrays[name].copy()
            array.flat[generator.randrange(array.size)] = np.int64(generator.choice(NUMBERS[:12])).astype(
                array.dtype
            )
        case 4 | 5 if type(old) is int:
            holder[key] = generator.choice((old - 1, old + 1, 2 * old, generator.choice(NUMBERS)))
        case _:
            alike = [each[at] for each, at in every if type(each[at]) is type(old)]
            holder[key] = json.loads(json.dumps(generator.choice(alike)))


def is_small(model):
    model = model.headed(model.exits)
    windows = [layer.window for layer in model.layers if hasattr(layer, "window")]
    sizes = [math.prod(tensor.shape) for tensor in model.tensors.values()]
    sizes += [max(*each.kernel, *each.stride, *each.dilation, *each.pads) ** 2 for each in windows]
    return max(sizes) <= RUNNABLE_ELEMENTS


@pytest.mark.parametrize("name", ["version1", "version1_cascade"])
def test_a_wrong_model_under_a_right_checksum_is_refused_or_runs(generator, path, name):
    stored, ran = safetensors.numpy.load_file(GOOD.with_stem(name)), 0
    text = stored.pop("description").tobytes()
    for _ in range(200):
        description, arrays = json.loads(text), dict(stored)
        for _ in range(generator.choice((1, 1, 2, 4))):
            alter(generator, description, arrays)
        path.write_bytes(modelfile.seal(json.dumps(description).encode(), arrays))
        with contextlib.suppress(bitdial.BitdialError):
            model = bitdial.load(path)
            if is_small(model):
                bits = generator.choice([generator.randint(1, 8), *model.cascades])
                model.golden([np.ones((1, *port.shape)) for port in model.boundary.inputs], bits)
                if (ran := ran + 1) % 4 == 0:
                    model.estimate_cycles(bits, "tiny")
    assert ran > 10


def small_onnx(opset):
    node = helper.make_node
    nodes = [
        node("Conv", ["x", "w"], ["a"], pads=[1, 1, 1, 1], strides=[1, 1], group=1),
        node("BatchNormalization", ["a", "c", "c", "c", "c"], ["b"], epsilon=0.5),
        node("LeakyRelu", ["b"], ["d"], alpha=0.5),
        node("Concat", ["d", "a"], ["e"], axis=1),
        node("MaxPool", ["e"], ["f"], kernel_shape=[2, 2], strides=[2, 2]),
        node("Constant", [], ["s"], value=numpy_helper.from_array(np.int64([-1, 4]))),
        node("GlobalAveragePool", ["f"], ["g"]),
        node("Reshape", ["g", "s"], ["h"]),
        node("Gemm", ["h", "v", "c"], ["i"], transB=1),
        node("Softmax", ["i"], ["y"], axis=1),
    ]
    shapes = {"w": (2, 1, 2, 2), "c": (2,), "v": (2, 4)}
    stored = [numpy_helper.from_array(np.ones(shape, np.float32), name) for name, shape in shapes.items()]
    x, y = (helper.make_tensor_value_info(*each) for each in (("x", 1, ["n", 1, 4, 4]), ("y", 1, ["n", 2])))
    graph = helper.make_graph(nodes, "g", [x], [y], stored)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)]).SerializeToString()


def rewire(generator, contents):
    """Returns an ONNX file that still parses, but has a different operator, operand, attribute or size."""
    model = onnx.load_from_string(contents)
    graph = model.graph
    for _ in range(generator.choice((1, 1, 2))):
        node, other = generator.choices(graph.node, k=2)
        number = generator.choice(NUMBERS[:10] + NUMBERS[11:12])
        match generator.randrange(6):
            case 0:
                node.op_type = generator.choice(sorted(OPERATORS))
            case 1 if node.input:
                node.input[generator.randrange(len(node.input))] = generator.choice([*other.input, ""])
            case 2:
                node.input.pop() if node.input and number % 2 else node.input.extend(other.input[-1:])
            case 3:
                generator.choice(graph.input[0].type.tensor_type.shape.dim).dim_value = number
            case _ if node.attribute:
                attribute = generator.choice(node.attribute)
                if attribute.ints:
                    attribute.ints[generator.randrange(len(attribute.ints))] = number
                else:
                    attribute.i, attribute.f = number, number
    return model.SerializeToString()


def runs(path):
    """Returns whether a source model was imported and run, and not refused."""
    with contextlib.suppress(bitdial.BitdialError):
        graph = import_model(path)
        if max(map(math.prod, graph.shapes.values())) <= RUNNABLE_ELEMENTS:
            x = [np.ones((1, *port.shape)) for port in graph.boundary.arguments]
            predict(graph, x)
            if graph.qparams:
                bitdial.quantize(graph).golden(x)
            return True
    return False


@pytest.mark.parametrize("opset", [11, 17])
def test_a_damaged_onnx_file_is_refused_or_runs(generator, damage, path, opset):
    """ONNX has no checksum, so damage may give another valid model."""
    contents, ran = small_onnx(opset), 0
    for turn in range(400):
        path.write_bytes(damage(contents) if turn % 2 else rewire(generator, contents))
        ran += runs(path)
    assert ran > 10


def miswire(generator, sketch):
    """Returns a TFLite file that still parses, but has another operator, operand, option, shape or scale."""
    sketch = copy.deepcopy(sketch)
    for _ in range(generator.choice((1, 1, 2))):
        operator, tensor = generator.choice(sketch.graph.operators), generator.choice(sketch.graph.tensors)
        number = generator.choice([*NUMBERS[:11], (1 << 31) - 1])
        match generator.randrange(8):
            case 0 | 1:
                code = sketch.model.operatorCodes[operator.opcodeIndex]
                code.deprecatedBuiltinCode, code.builtinCode = 0, generator.choice(list(KINDS))
            case 2:
                ends = generator.choice((operator.inputs, operator.outputs, sketch.graph.inputs))
                ends[generator.randrange(len(ends) + 1) :] = [
                    generator.randrange(-1, len(sketch.graph.tensors))
                ]
            case 3 if tensor.shape:
                tensor.shape[generator.randrange(len(tensor.shape))] = number
            case 4:
                tensor.type = generator.randrange(24)
            case 5 if coding := tensor.quantization:
                coding.scale = [generator.choice((0, -1, 1e-38, 1e38, math.nan, 0.5))] * generator.choice(
                    (1, 2)
                )
                coding.zeroPoint = [number]
            case 6 if tensor.buffer:
                stored = sketch.model.buffers[tensor.buffer]
                stored.data = np.resize(np.int32([number]).view(np.uint8), len(stored.data))
            case _ if table := operator.builtinOptions:
                name = generator.choice(sorted(name for name, old in vars(table).items() if old is not None))
                setattr(
                    table, name, number if name.startswith(("stride", "dilation", "filter")) else number % 2
                )
    return sketch.encode()


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_a_damaged_tflite_file_is_refused_or_runs(generator, damage, path, dtype):
    sketch, ran = classifier(), 0
    if dtype == "int8":
        sketch = sketch.quantized(
            np.random.default_rng(0).normal(size=(2, 8, 9, 3)).astype(np.float32), dtype
        )
    contents = sketch.encode()
    for turn in range(200):
        path.write_bytes(damage(contents) if turn % 2 else miswire(generator, sketch))
        ran += runs(path)
    assert ran > 10


@pytest.mark.filterwarnings("ignore")
def test_a_damaged_pt2_file_is_refused_or_runs(generator, damage, path):
    layers = nn.Conv2d(1, 2, 2), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(2, 2)
    program = torch.export.export(nn.Sequential(*layers), (torch.ones(1, 1, 4, 4),))
    torch.export.save(program, path := path.with_suffix(".pt2"))
    contents, ran = path.read_bytes(), 0
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    described = [name for name in members if name.endswith(("model.json", "weights_config.json"))]
    for turn in range(120):
        if turn % 3:
            description = json.loads(members[chosen := generator.choice(described)])
            alter(generator, description, {"unused": np.zeros(1)})
            with zipfile.ZipFile(path, "w") as archive:
                for name, member in (members | {chosen: json.dumps(description)}).items():
                    archive.writestr(name, member)
        else:
            path.write_bytes(damage(contents))
        ran += runs(path)
    assert ran > 10
