import os
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper
from onnxruntime import quantization
from torch import nn

import bitdial
from bitdial_golden.frontend import import_model
from bitdial_golden.graph.floating import predict
from bitdial_spec.errors import BitdialError
from support.random_graphs import Apply, as_tuple, export_onnx, relative_error

RNG = np.random.default_rng(0)
node = helper.make_node


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def write(path, nodes, shape, opset=13, **constants):
    """Returns a model from input `x` to output `y`."""
    x, y = (helper.make_tensor_value_info(*each) for each in (("x", 1, shape), ("y", 1, None)))
    stored = [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()]
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("custom", 1)]
    onnx.save(
        helper.make_model(
            helper.make_graph(nodes, "g", [x], [y], stored), opset_imports=opsets, ir_version=9
        ),
        path,
    )
    return path


def runtime(path, x):
    """Without optimisation, onnxruntime runs a QDQ model as written, not on its int8 kernels."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    session = onnxruntime.InferenceSession(path, options)
    return tuple(session.run(None, {session.get_inputs()[0].name: x}))


def pair(source, target, scale="s"):
    return [
        node("QuantizeLinear", [source, scale, "z"], [f"{target}_codes"]),
        node("DequantizeLinear", [f"{target}_codes", scale, "z"], [target]),
    ]


def refusal(path, example=None):
    with pytest.raises(BitdialError) as caught:
        import_model(path, example)
    return str(caught.value)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


W = {"w": normal(3, 2, 3, 2)}
SCALES = {"s": np.float32([1, 1, 2.5, 0.6])}
CROP = {"r": np.float32([0.1, -0.2, 0.8, 1.3]), "n": [6, 7]}
CROPPING = {
    "coordinate_transformation_mode": "tf_crop_and_resize",
    "axes": [2, 3],
    "extrapolation_value": 3.0,
}
BY_ATTRIBUTE = [
    *(
        (13, "Conv", "xw", W, {"auto_pad": mode, "strides": [2, 1]})
        for mode in ("SAME_UPPER", "SAME_LOWER", "VALID")
    ),
    (7, "Conv", "xwb", W | {"b": normal(3)}, {"pads": [0, 1, 2, 3], "dilations": [1, 2]}),
    (13, "ConvTranspose", "xw", {"w": normal(2, 3, 3, 3)}, {"auto_pad": "SAME_UPPER", "strides": [2, 2]}),
    (13, "ConvTranspose", "xw", {"w": normal(2, 3, 3, 3)}, {"output_shape": [8, 10], "strides": [2, 2]}),
    (8, "MaxPool", "x", {}, {"kernel_shape": [3, 2], "strides": [2, 2], "auto_pad": "SAME_LOWER"}),
    (12, "MaxPool", "x", {}, {"kernel_shape": [2, 2], "strides": [2, 2], "pads": [1] * 4, "ceil_mode": 1}),
    (7, "AveragePool", "x", {}, {"kernel_shape": [3, 3], "pads": [0, 1, 2, 0], "count_include_pad": 1}),
    (19, "AveragePool", "x", {}, {"kernel_shape": [2, 2], "pads": [1] * 4, "dilations": [2, 1]}),
    (7, "Clip", "x", {}, {"min": -0.5, "max": 0.25}),
    (7, "Pad", "x", {}, {"pads": [0, 0, 1, 0, 0, 1, 0, 2], "value": 1.5}),
    (9, "Slice", "x", {}, {"axes": [3, 1], "starts": [-3, 1], "ends": [100, 2]}),
    (13, "Slice", "xabcd", {"a": [-1], "b": [-99], "c": [2], "d": [-2]}, {}),
    (7, "Softmax", "x", {}, {"axis": 2}),
    (13, "Softmax", "x", {}, {"axis": 2}),
    (7, "Upsample", "x", {}, {"scales": [1.0, 1.0, 2.0, 3.0]}),
    (9, "Upsample", "xs", {"s": np.float32([1, 1, 2, 1.5])}, {"mode": "linear"}),
    (10, "Resize", "xs", SCALES, {}),
    (
        13,
        "Resize",
        ["x", "", "s"],
        SCALES,
        {"nearest_mode": "ceil", "coordinate_transformation_mode": "align_corners"},
    ),
    (13, "Resize", ["x", "", "s"], SCALES, {"mode": "linear"}),
    *((19, "Resize", ["x", "", "s"], SCALES, {"mode": "cubic", "exclude_outside": n}) for n in (0, 1)),
    (19, "Resize", ["x", "", "s"], SCALES, {"mode": "cubic", "cubic_coeff_a": -0.5, "antialias": 1}),
    *(
        (19, "Resize", ["x", "", "s"], SCALES, {"mode": "linear", "antialias": 1, "exclude_outside": n})
        for n in (0, 1)
    ),
    *(
        (19, "Resize", ["x", "r", "", "n"], CROP, CROPPING | {"mode": mode})
        for mode in ("nearest", "linear", "cubic")
    ),
    *(
        (
            19,
            "Resize",
            ["x", "", "", "n"],
            {"n": [7, 3]},
            {"axes": [2, 3], "keep_aspect_ratio_policy": policy},
        )
        for policy in ("not_larger", "not_smaller")
    ),
    (11, "ReduceMean", "x", {}, {"axes": [-1, 2], "keepdims": 0}),
    (18, "ReduceMax", "xa", {"a": [2]}, {}),
    (13, "HardSigmoid", "x", {}, {"alpha": 0.7, "beta": 0.1}),
    (13, "PRelu", "xs", {"s": normal(2, 1, 1)}, {}),
    (13, "Sub", "sx", {"s": normal(2, 1, 1)}, {}),
    (13, "MatMul", "ax", {"a": normal(3, 4)}, {}),
]


@pytest.mark.parametrize(("opset", "op", "inputs", "constants", "attributes"), BY_ATTRIBUTE)
def test_attributes_are_honoured(path, opset, op, inputs, constants, attributes):
    write(path, [node(op, list(inputs), ["y"], **attributes)], ["batch", 2, 4, 5], opset, **constants)
    x = normal(3, 2, 4, 5)
    assert relative_error(predict(import_model(path), x), runtime(path, x)) < 1e-5


@pytest.mark.parametrize("turned", [0, 1])
def test_gemm_is_one_layer(path, turned):
    gemm = node("Gemm", ["x", "w", "b"], ["y"], alpha=0.5, beta=-2.0, transB=turned)
    write(path, [gemm], [None, 10], w=normal(10, 10), b=normal(1, 10))
    graph, x = import_model(path), normal(3, 10)
    assert relative_error(predict(graph, x), runtime(path, x)) < 1e-5
    assert len(graph.layers) == 1


def test_a_built_in_batch_size(path):
    nodes = [node("Reshape", ["x", "s"], ["flat"]), node("MatMul", ["flat", "w"], ["y"])]
    write(path, nodes, [4, 2, 3], s=[4, -1], w=normal(6, 2))
    x = normal(4, 2, 3)
    assert relative_error(predict(import_model(path), x[:3]), runtime(path, x)[0][:3]) < 1e-5


def test_nodes_out_of_order_and_fused_names(path):
    nodes = [
        node("Relu", ["a"], ["y"]),
        node("Conv", ["x", "w"], ["a"], "stem/Relu;stem/BiasAdd;stem/Conv2D"),
    ]
    graph, x = import_model(write(path, nodes, [1, 2, 4, 5], **W)), normal(1, 2, 4, 5)
    assert relative_error(predict(graph, x), runtime(path, x)) < 1e-5
    assert [layer.name for layer in graph.layers] == ["stem/Relu"]


@pytest.mark.parametrize("domain", ["", "custom"])
def test_unknown_operators_of_an_old_opset_are_listed(path, domain):
    nodes = [
        node("Mystery", ["x"], ["a"], "first", domain=domain),
        node("LRN", ["a"], ["y"], "second", size=3),
    ]
    message = refusal(write(path, nodes, [1, 2, 4, 5], 9))
    assert "Mystery 'first'" in message and "LRN 'second'" in message


def test_open_sizes_come_from_the_example(path):
    write(path, [node("Conv", ["x", "w"], ["y"])], ["n", 2, "height", "width"], **W)
    x = normal(2, 2, 5, 7)
    assert relative_error(predict(import_model(path, (x,)), x), runtime(path, x)) < 1e-5
    assert "(n, 2, height, width)" in refusal(path)
    assert "(2, 3, 5, 7)" in refusal(path, (normal(2, 3, 5, 7),))


def test_every_unsupported_node_is_listed(path):
    nodes = [
        node("LRN", ["x"], ["a"], "first", size=3),
        node("LogSoftmax", ["a"], ["b"], "second"),
        node("Conv", ["b", "w"], ["c"], "fine"),
        node("Relu", ["c"], ["d"], "third", slope=0.5),
        node("Softmax", ["d"], ["e"], "fourth", axis=0),
        node("Mystery", ["e"], ["f"], "fifth", domain="custom"),
        node("Relu", ["f"], ["g"], "harmless"),
        node("NonZero", ["g"], ["y"], "sixth"),
        node("Det", ["x"], ["unused"], "dead"),
    ]
    message = refusal(write(path, nodes, ["n", 2, 4, 5], **W))
    assert all(f"'{name}'" in message for name in ("first", "second", "third", "fourth", "fifth", "sixth"))
    assert "6 of" in message and "slope" in message and "samples of a batch" in message


def test_weights_that_are_not_finite(path):
    write(path, [node("Conv", ["x", "w"], ["y"], "stem")], [1, 2, 4, 5], w=W["w"] * np.nan)
    assert "'stem': there is NaN in its weights" in refusal(path)


def test_a_huge_constant_is_refused_before_it_is_made(path):
    write(
        path, [node("ConstantOfShape", ["s"], ["c"]), node("Add", ["x", "c"], ["y"])], [1, 1], s=[1 << 20] * 2
    )
    assert "limit" in refusal(path)


@pytest.mark.parametrize(
    ("only", "message"),
    [
        (node("Celu", ["x"], ["y"], alpha=0.0), "malformed"),
        (node("Or", ["x"], ["y"]), "takes 2 operand"),
        (node("MaxPool", ["x"], ["y"], kernel_shape=[2, 2], strides=[2, 1 << 31]), "must be from 1 to"),
        (node("MaxPool", ["x"], ["y"], kernel_shape=[2, 2], strides=[99, 99], pads=[1 << 15] * 4), "padding"),
        (node("SplitToSequence", ["w"], ["y"]), "'y' is not a tensor"),
    ],
)
def test_malformed_nodes(path, only, message):
    assert message in refusal(write(path, [only], [1, 2, 4, 5], **W))


def test_a_name_that_is_not_text(path):
    write(path, [node("Relu", ["x"], ["y"], name="cafe")], [1, 2])
    path.write_bytes(path.read_bytes().replace(b"cafe", b"caf\xe9"))
    assert "not UTF-8" in refusal(path)


def test_files_that_are_not_models(path):
    assert "no file" in refusal(path)
    whole = write(path, [node("Conv", ["x", "w"], ["y"])], [1, 2, 4, 5], **W).read_bytes()
    for content in (b"", b"PK\x03\x04 a zip archive", whole[: len(whole) // 2]):
        path.write_bytes(content)
        assert "not an ONNX model" in refusal(path)
    assert "opset 6" in refusal(write(path, [node("Relu", ["x"], ["y"])], [1, 2], 6))
    assert "'z'" in refusal(write(path, [node("Relu", ["z"], ["y"])], [1, 2]))


@pytest.fixture
def split_model(tmp_path):
    """Writes a model with its weights in a side file."""
    (tmp_path / "folder").mkdir()
    path = write(tmp_path / "folder" / "model.onnx", [node("Conv", ["x", "w"], ["y"])], [1, 2, 4, 5], **W)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    return path


def test_a_side_file_is_found_beside_the_model(split_model):
    (conv,) = import_model(split_model).convs
    np.testing.assert_array_equal(conv.weights.permute(0, 3, 1, 2), W["w"])
    side = split_model.with_name("weights.bin")
    side.write_bytes(side.read_bytes()[:10])
    assert "weights.bin is cut short" in refusal(split_model)
    side.unlink()
    assert "weights.bin, which is missing" in refusal(split_model)


def locate(tensor, location):
    tensor.ClearField("raw_data")
    tensor.ClearField("external_data")
    tensor.external_data.add(key="location", value=location)
    tensor.data_location = onnx.TensorProto.EXTERNAL
    return tensor


@pytest.mark.parametrize("place", ["initializer", "attribute", "branch", "function"])
def test_a_side_file_cannot_leave_the_folder(split_model, tmp_path, place):
    outside = split_model.with_name("weights.bin").rename(tmp_path / "weights.bin")
    split_model.with_name("link.bin").symlink_to(outside)
    split_model.with_name("up").symlink_to(tmp_path)
    linked_model = tmp_path / "folder" / "linked.onnx"
    linked_model.symlink_to(split_model)
    for location in "../weights.bin", "a/../../weights.bin", str(outside), "link.bin", "up/weights.bin":
        model = onnx.load(write(split_model, [node("Conv", ["x", "w"], ["y"])], [1, 2, 4, 5], **W))
        tensor = locate(numpy_helper.from_array(W["w"], "v"), location)
        constant = node("ConstantOfShape", ["w"], ["v"], value=tensor)
        branch = helper.make_graph([], "branch", [], [], [tensor])
        match place:
            case "initializer":
                locate(model.graph.initializer[0], location)
            case "attribute":
                model.graph.node.append(constant)
            case "branch":
                model.graph.node.append(node("If", ["w"], ["v"], then_branch=branch, else_branch=branch))
            case "function":
                model.functions.append(helper.make_function("custom", "f", ["w"], ["v"], [constant], []))
        split_model.write_bytes(model.SerializeToString())
        assert "outside its folder" in refusal(split_model)
        assert "outside its folder" in refusal(linked_model)


def test_a_download_cache_may_link_the_model_and_its_side_file_into_one_store(split_model, tmp_path):
    for name in "model.onnx", "weights.bin":
        (tmp_path / name).symlink_to(split_model.with_name(name))
    assert import_model(tmp_path / "model.onnx").convs


def test_only_the_tensor_is_read_of_a_side_file_and_only_from_a_regular_one(split_model):
    model = onnx.load(split_model, load_external_data=False)
    locate(model.graph.initializer[0], "weights.bin")  # Without a length.
    split_model.write_bytes(model.SerializeToString())
    side = split_model.with_name("weights.bin")
    os.truncate(side, 1 << 40)
    np.testing.assert_array_equal(import_model(split_model).convs[0].weights.permute(0, 3, 1, 2), W["w"])
    for make in os.mkfifo, lambda path: path.symlink_to(path):
        side.unlink()
        make(side)
        assert "weights.bin, which is missing" in refusal(split_model)


def mixed_network():
    def forward(x, stem, depthwise, excite, branch, head):
        x = nn.functional.max_pool2d(stem(x).relu(), 2)
        y = nn.functional.silu(depthwise(x))
        y = y * excite(y.mean((2, 3), keepdim=True)).sigmoid() + x
        y = torch.cat([nn.functional.leaky_relu(branch(y)), y], 1)
        return head(nn.functional.avg_pool2d(y, 2).flatten(1))

    torch.manual_seed(0)
    convs = (
        nn.Conv2d(3, 8, 3, padding=1),
        nn.Conv2d(8, 8, 3, padding=1, groups=8),
        nn.Conv2d(8, 8, 1),
        nn.Conv2d(8, 4, 1),
    )
    return Apply(forward, *convs, nn.Linear(48, 5)).eval()


def quantize_mixed(path, x, **options):
    source = export_onnx(mixed_network(), [x], path.with_name("float.onnx"))
    feeds = iter([{"input0": x}])
    options |= {
        name: quantization.QuantType[kind] for name, kind in options.items() if name.endswith("_type")
    }
    quantization.quantize_static(source, path, SimpleNamespace(get_next=lambda: next(feeds, None)), **options)


@pytest.mark.parametrize("dedicated", [False, True])
@pytest.mark.parametrize(
    ("activations", "weights"),
    [("QInt8", "QInt8"), ("QInt16", "QInt8"), ("QUInt16", "QUInt8"), ("QInt16", "QInt16")],
)
def test_every_fully_quantized_form_needs_no_calibration(path, activations, weights, dedicated):
    x, extra = normal(16, 3, 8, 8), {"DedicatedQDQPair": dedicated}
    quantize_mixed(path, x, activation_type=activations, weight_type=weights, extra_options=extra)
    model = bitdial.quantize(path, None)
    assert relative_error(model.golden(x), runtime(path, x)) < (0.01 if activations == "QInt8" else 0.03)
    assert len(model.layers) <= 12


@pytest.mark.parametrize("made_by", ["Identity", "Conv"])
def test_a_tensor_that_each_reader_quantizes_with_its_own_scale(path, made_by):
    nodes = (
        [*pair("x", "a"), node("Conv", ["a", "w"], ["t"])]
        if made_by == "Conv"
        else [node(made_by, ["x"], ["t"])]
    )
    nodes += [
        *pair("t", "fine"),
        *pair("t", "coarse", "wide"),
        node("Concat", ["fine", "coarse"], ["y"], axis=1),
    ]
    write(path, nodes, [1, 2, 4, 5], s=np.float32(0.05), wide=np.float32(0.1), z=np.int8(3), **W)
    x = normal(1, 2, 4, 5)
    assert relative_error(bitdial.quantize(path, None).golden(x), runtime(path, x)) < 0.03


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("kind", ["QInt8", "QUInt8"])
def test_qdq_keeps_its_codes_and_needs_no_calibration(path, kind, per_channel):
    x = normal(16, 3, 8, 8)
    quantize_mixed(path, x, activation_type=kind, weight_type=kind, per_channel=per_channel)

    graph = import_model(path)
    assert relative_error(predict(graph, x), runtime(path, x)) < 0.01
    assert set(graph.qparams) == set(graph.shapes)
    with_functions = [layer for layer in graph.convs if layer.finish.function]
    assert with_functions and all(layer.finish.qparams for layer in with_functions)
    stored = {each.name: numpy_helper.to_array(each) for each in onnx.load(path).graph.initializer}
    codes = stored["parts.0.weight_quantized"].astype(int) - 128 * (kind == "QUInt8")
    np.testing.assert_array_equal(graph.convs[0].given.codes.permute(0, 3, 1, 2), codes)
    assert all(conv.given for conv in graph.convs)


@pytest.mark.parametrize("op", ["Mul", "Add", "Sub", "Div", "Max"])
@pytest.mark.parametrize("shape", [(), (1,)])
def test_qdq_with_a_quantized_scalar_constant(path, op, shape):
    nodes = [
        *pair("x", "a"),
        *pair("k", "once"),
        *pair("once", "b"),
        node(op, ["a", "b"], ["c"]),
        *pair("c", "y"),
    ]
    write(path, nodes, ["n", 8], s=np.float32(0.02), z=np.int8(3), k=np.full(shape, 0.741, np.float32))
    x = normal(8, 8)
    assert relative_error(predict(import_model(path), x), runtime(path, x)) < 0.005


def test_public_models_match_onnxruntime(data):
    paths = sorted(data.glob("models/*/*.onnx"))
    assert paths
    for path in paths:
        graph = import_model(path)
        (port,) = graph.boundary.inputs
        x = (normal(1, *port.shape) * (20 if port.dtype == "int8" else 1)).astype(port.dtype)
        found, expected = as_tuple(predict(graph, x)), runtime(path, x)
        assert [each.dtype for each in found] == [each.dtype for each in expected], path
        assert relative_error(found, expected) < (0.02 if graph.qparams else 1e-4), path
