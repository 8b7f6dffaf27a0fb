"""The TFLite front end against LiteRT's interpreter."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import bitdial
from bitdial_golden.frontend import Cut, import_model
from bitdial_golden.frontend.tflite.operators import OPERATORS
from bitdial_golden.graph.floating import predict
from support.random_graphs import as_tuple, relative_error
from support.tflite_files import KINDS, Sketch, classifier, litert, options

RNG = np.random.default_rng(0)
MAP = (1, 6, 8, 4)
SAME, VALID = 0, 1


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def one(kind, *operands, table=None, types=("float32",)):
    return lambda s: s(kind, *operands, table=table, types=types)


def strides(name, height=1, width=1, **fields):
    return options(name, strideH=height, strideW=width, **fields)


def dilated(s, block, crops, weights):
    x = s("SPACE_TO_BATCH_ND", "x", block, [[2, 2], [3, 4]])
    x = s("CONV_2D", x, weights, normal(3), table=strides("Conv2D", padding=VALID))
    s("BATCH_TO_SPACE_ND", x, block, crops)


def dilated_signal(s):
    x = s("SPACE_TO_BATCH_ND", s("RESHAPE", "x", [1, 48, 4]), [4], [[4, 4]])
    x = s(
        "CONV_2D",
        s("EXPAND_DIMS", x, 1),
        normal(3, 1, 3, 4),
        normal(3),
        table=strides("Conv2D", padding=VALID),
    )
    s("BATCH_TO_SPACE_ND", s("RESHAPE", x, [-1, 12, 3]), [4], [[0, 0]])


def computed_shape(s):
    whole = {"types": ["int32"]}
    shape = s("SHAPE", "x", table=options("Shape", outType=schema.TensorType.INT32), **whole)
    batch = s("STRIDED_SLICE", shape, [0], [1], [1], table=options("StridedSlice", shrinkAxisMask=1), **whole)
    rows = s(
        "REDUCE_PROD",
        s("GATHER", shape, [1, 2], table=options("Gather"), **whole),
        0,
        table=options("Reducer"),
        **whole,
    )
    x = s(
        "RESHAPE",
        "x",
        s("PACK", batch, rows, s("RANK", "x", **whole), table=options("Pack", valuesCount=3), **whole),
    )
    x = s("ADD_N", x, s("FILL", s("BROADCAST_ARGS", [1, 48, 1], [1, 4], **whole), 2.0), s("ZEROS_LIKE", x))
    s("MUL", x, s("CAST", s("RANGE", 1, 9, 2, **whole)), table=options("Mul"))


def logic(s):
    truth = {"types": ["bool"]}
    a, b, c, d, e, f = (s(kind, s("ROUND", "x"), limit, **truth) for kind, limit in COMPARISONS.items())
    mixed = s("LOGICAL_OR", s("LOGICAL_AND", a, b, **truth), s("LOGICAL_NOT", c, **truth), **truth)
    found = [s("SELECT", mixed, "x", s("NEG", "x")), s("SELECT_V2", d, "x", 2.0), s("CAST", e)]
    found += [s(kind, f, 3, table=options("Reducer"), **truth) for kind in ("REDUCE_ANY", "REDUCE_ALL")]
    s.graph.outputs = list(map(s.index, found))


def best_rows(s):
    rows = s("RESHAPE", "x", [1, 48, 4])
    _, best = s("TOPK_V2", s("SUM", rows, 2, table=options("Reducer")), 3, types=["float32", "int32"])
    s("GATHER", rows, best, table=options("Gather", axis=1, batchDims=1))


def one_hot(s):
    best = s("ARG_MAX", "x", 3, table=options("ArgMax", outputType=schema.TensorType.INT32), types=["int32"])
    s("ONE_HOT", best, 4, 2.0, -1.0, table=options("OneHot", axis=1))


def layer_norm(s, x, corrected):
    """Spells it out as Keras does. Its newer releases correct the variance."""

    def mean(x):
        return s("MEAN", x, [-1], table=options("Reducer", keepDims=True))

    middle = mean(x)
    variance = mean(s("SQUARED_DIFFERENCE", x, middle))
    if corrected:
        variance = s("SUB", variance, s("SQUARE", mean(s("SUB", x, middle))))
    gain = s("MUL", s("RSQRT", s("ADD", variance, 1e-3)), normal(4))
    return s("ADD", s("MUL", x, gain), s("SUB", normal(4), s("MUL", middle, gain)))


def transformer(s):
    def dense(x):
        return s(
            "FULLY_CONNECTED", x, normal(4, 4) / 2, None, table=options("FullyConnected", keepNumDims=True)
        )

    x = layer_norm(s, dense(s("RESHAPE", "x", [1, 48, 4])), corrected=True)
    scores = s("BATCH_MATMUL", dense(x), dense(x), table=options("BatchMatMul", adjY=True))
    weights = s("SOFTMAX", scores, table=options("Softmax", beta=0.5))
    x = s("BATCH_MATMUL", weights, dense(x), table=options("BatchMatMul"))
    dense(s("GELU", dense(layer_norm(s, x, corrected=False)), table=options("Gelu")))


COMPARISONS = {
    "GREATER": -1.0,
    "LESS": 1.0,
    "LESS_EQUAL": 1.0,
    "GREATER_EQUAL": 0.0,
    "EQUAL": 0.0,
    "NOT_EQUAL": 1.0,
}
LAYERS = {
    "conv, same": one("CONV_2D", "x", normal(5, 3, 2, 4), normal(5), table=strides("Conv2D", 2, 3)),
    "conv, dilated": one(
        "CONV_2D",
        "x",
        normal(5, 2, 3, 4),
        normal(5),
        table=strides("Conv2D", dilationHFactor=3, dilationWFactor=2, fusedActivationFunction=2),
    ),
    "depthwise": one(
        "DEPTHWISE_CONV_2D",
        "x",
        normal(1, 3, 3, 8),
        normal(8),
        table=strides("DepthwiseConv2D", 2, 2, depthMultiplier=2, padding=VALID, fusedActivationFunction=3),
    ),
    **{
        f"transposed to {size}": one(
            "TRANSPOSE_CONV",
            [1, *size, 3],
            normal(3, 3, 4, 4),
            "x",
            normal(3),
            table=strides("TransposeConv", 2, 2, padding=padding, fusedActivationFunction=1),
        )
        for size, padding in [((12, 16), SAME), ((11, 15), SAME), ((13, 18), VALID), ((14, 19), VALID)]
    },
    "dense, flattened": one("FULLY_CONNECTED", "x", normal(3, 192), None, table=options("FullyConnected")),
    "dense, by pixel": one(
        "FULLY_CONNECTED", "x", normal(3, 4), normal(3), table=options("FullyConnected", keepNumDims=True)
    ),
    "dense, to rows": one("FULLY_CONNECTED", "x", normal(3, 4), normal(3), table=options("FullyConnected")),
    "max": one("MAX_POOL_2D", "x", table=strides("Pool2D", 2, 2, filterHeight=3, filterWidth=2)),
    "average": one("AVERAGE_POOL_2D", "x", table=strides("Pool2D", 1, 3, filterHeight=3, filterWidth=4)),
    "mean": one("MEAN", "x", [1, 2], table=options("Reducer")),
    "space to batch": lambda s: dilated(s, [2, 3], [[0, 0], [0, 1]], normal(3, 3, 3, 4)),
    "space to batch, 1-D": dilated_signal,
    "prelu": one("PRELU", "x", normal(1, 1, 4)),
    "leaky": one("LEAKY_RELU", "x", table=options("LeakyRelu", alpha=0.3)),
    "scaled": one("MUL", "x", normal(4), table=options("Mul")),
    "offset": one("SUB", normal(4), "x", table=options("Sub", fusedActivationFunction=1)),
    "tanh": one("TANH", "x"),
    "upsampled": one(
        "RESIZE_BILINEAR", "x", [12, 16], table=options("ResizeBilinear", halfPixelCenters=True)
    ),
}
"""Each is also tried with int8 and with uint8 codes."""
OTHERS = {
    **{
        kind: one(kind, "x")
        for kind in "RELU RELU6 RELU_N1_TO_1 RELU_0_TO_1 ELU ABS SIGN EXP SIN COS FLOOR CEIL SQUARE".split()
    },
    **{kind: lambda s, kind=kind: s(kind, s("EXP", "x")) for kind in ("LOG", "SQRT", "RSQRT")},
    **{
        kind: one(kind, "x", np.float32([1, 2, 3, 2]))
        for kind in "DIV FLOOR_DIV FLOOR_MOD POW MAXIMUM MINIMUM SQUARED_DIFFERENCE".split()
    },
    **{
        kind: one(kind, "x", [-1, 1], table=options("Reducer", keepDims=True))
        for kind in ("REDUCE_MAX", "REDUCE_MIN")
    },
    **{
        f"{kind} {fields}": one(kind, "x", [9, 5], table=options(name, **dict.fromkeys(fields, True)))
        for kind, name in [
            ("RESIZE_BILINEAR", "ResizeBilinear"),
            ("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor"),
        ]
        for fields in [(), ("alignCorners",), ("halfPixelCenters",)]
    },
    **{f"gelu {n}": one("GELU", "x", table=options("Gelu", approximate=n)) for n in (False, True)},
    **{
        f"mirror {n}": one(
            "MIRROR_PAD", "x", [[0, 0], [1, 2], [2, 0], [0, 0]], table=options("MirrorPad", mode=n)
        )
        for n in (0, 1)
    },
    **{
        f"cumsum {n}": one("CUMSUM", "x", 2, table=options("Cumsum", exclusive=n, reverse=n))
        for n in (False, True)
    },
    "atan2": one("ATAN2", "x", normal(*MAP)),
    "groups": one("CONV_2D", "x", normal(6, 1, 1, 2), normal(6), table=strides("Conv2D")),
    "l2 pool": one("L2_POOL_2D", "x", table=strides("Pool2D", 2, 2, filterHeight=3, filterWidth=3)),
    "l2 norm": one("L2_NORMALIZATION", "x", table=options("L2Norm")),
    "product": one("BATCH_MATMUL", "x", normal(3, 8), table=options("BatchMatMul", adjX=True, adjY=True)),
    "product of two": one("BATCH_MATMUL", "x", "x", table=options("BatchMatMul", adjY=True)),
    "softmax": one("SOFTMAX", "x", table=options("Softmax", beta=0.5)),
    "log softmax": one("LOG_SOFTMAX", "x"),
    "argmin": one(
        "ARG_MIN", "x", 1, table=options("ArgMin", outputType=schema.TensorType.INT64), types=["int64"]
    ),
    "fake quant": one("FAKE_QUANT", "x", table=options("FakeQuant", min=-1.1, max=2.0, numBits=8)),
    "cast": one("CAST", "x", types=["int32"]),
    "reshape by option": one("RESHAPE", "x", table=options("Reshape", newShape=[1, -1, 2])),
    "squeeze": lambda s: s(
        "SQUEEZE", s("SLICE", "x", [0, 2, 1, 0], [-1, 1, 3, -1]), table=options("Squeeze", squeezeDims=[1])
    ),
    "transpose": one("TRANSPOSE", "x", [0, 3, 1, 2]),
    "concat": one("CONCATENATION", "x", normal(1, 6, 8, 1), table=options("Concatenation", axis=-1)),
    "unpack": one("UNPACK", "x", table=options("Unpack", num=4, axis=-1), types=["float32"] * 4),
    "split": one("SPLIT", 2, "x", table=options("Split", numSplits=2), types=["float32"] * 2),
    "split unevenly": one(
        "SPLIT_V", "x", [1, -1, 2], 1, table=options("SplitV", numSplits=3), types=["float32"] * 3
    ),
    "slice": one(
        "STRIDED_SLICE",
        "x",
        [0, -2, 9, 1],
        [1, -9, 0, 2],
        [1, -2, -1, 1],
        table=options("StridedSlice", beginMask=4, endMask=5, shrinkAxisMask=8),
    ),
    "ellipsis": one(
        "STRIDED_SLICE",
        "x",
        [0, 0, 1],
        [0, 0, 3],
        [1, 1, 1],
        table=options("StridedSlice", ellipsisMask=1, newAxisMask=2),
    ),
    "padded by a value": one("PADV2", "x", [[0, 0], [1, 0], [0, 2], [1, 1]], 1.5),
    "reverse": one("REVERSE_V2", "x", [2]),
    "tile": one("TILE", "x", [1, 2, 1, 3]),
    "broadcast": lambda s: s("BROADCAST_TO", s("EXPAND_DIMS", "x", 1), [1, 2, 6, 8, 4]),
    "gather": one("GATHER", "x", [[3, 0], [1, 1]], table=options("Gather", axis=2)),
    "gather nd": one("GATHER_ND", "x", [[[0, 5, 1], [0, 2, 7]]]),
    "write": one("DYNAMIC_UPDATE_SLICE", "x", normal(1, 2, 3, 4), [0, 1, 7, 0]),
    "write channels": one("DYNAMIC_UPDATE_SLICE", "x", normal(1, 6, 8, 2), [0, 0, 0, 1]),
    "depth to space": one("DEPTH_TO_SPACE", "x", table=options("DepthToSpace", blockSize=2)),
    "space to depth": one("SPACE_TO_DEPTH", "x", table=options("SpaceToDepth", blockSize=2)),
    "float16 weights": lambda s: s(
        "FULLY_CONNECTED",
        "x",
        s("DEQUANTIZE", np.float16(normal(3, 4))),
        None,
        table=options("FullyConnected"),
    ),
    "computed shape": computed_shape,
    "transformer": transformer,
    "inner resize": lambda s: s(
        "MEAN",
        s(
            "MAX_POOL_2D",
            s("RESIZE_BILINEAR", "x", [9, 11], table=options("ResizeBilinear")),
            table=strides("Pool2D", filterHeight=2, filterWidth=2),
        ),
        [1],
        table=options("Reducer"),
    ),
    "logic": logic,
    "best rows": best_rows,
    "one hot": one_hot,
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.tflite"


def sketch(build):
    build(result := Sketch(MAP))
    return result


def refusal(source):
    with pytest.raises(bitdial.BitdialError) as caught:
        import_model(source)
    return str(caught.value)


def assert_same(path, x, tolerance=1e-5):
    found, expected = as_tuple(predict(import_model(path), x)), litert(path.read_bytes(), x)
    assert [each.dtype for each in found] == [each.dtype for each in expected]
    assert relative_error(found, expected) < tolerance


@pytest.mark.parametrize("name", LAYERS | OTHERS)
def test_float(path, name):
    assert_same(sketch((LAYERS | OTHERS)[name]).save(path), normal(3, *MAP[1:]), 1e-4)


def test_every_operator_has_a_case():
    sketches = [classifier(), *map(sketch, (LAYERS | OTHERS).values())]
    tried = {KINDS[code.builtinCode] for each in sketches for code in each.model.operatorCodes}
    assert set(OPERATORS) - tried == {
        "QUANTIZE",
        "DENSIFY",
        "EMBEDDING_LOOKUP",
    }  # These have their own tests.


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("name", [*LAYERS, "classifier"])
def test_a_quantized_file_gives_litert_s_codes_without_calibration(path, name, dtype):
    source = sketch(LAYERS[name]) if name in LAYERS else classifier()
    x = normal(8, *source.graph.tensors[0].shape[1:])
    source = source.quantized(x, dtype)
    model, codes = bitdial.quantize(source.save(path)), source.input_codes(x, dtype)
    found, (expected,) = model.golden(codes), litert(path.read_bytes(), codes)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert np.abs(found.astype(int) - expected).max() <= (1 if name in LAYERS else 4)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_weights_keep_their_codes_and_activations_their_scales(path, dtype):
    source = classifier().quantized(normal(8, 8, 9, 3), dtype)
    weights, result = source.graph.tensors[1], source.graph.tensors[source.index("conv_2d0")].quantization
    model = bitdial.quantize(source.save(path))
    first, shift = model.convs[0], 128 * (dtype == "uint8")
    stored = source.model.buffers[weights.buffer].data.view(dtype).reshape(weights.shape)
    np.testing.assert_array_equal(first.weights, stored.astype(int) - shift)
    target = model.tensors[first.target]
    assert (target.scale, target.zero_point + shift) == (result.scale[0], result.zeroPoint[0])


@pytest.mark.parametrize("ends", ["float32", "uint8"])
def test_quantize_and_dequantize_at_the_ends(path, ends):
    x = normal(8, 8, 9, 3)
    s = classifier().quantized(x, "int8")
    graph, inner = s.graph, s.graph.tensors[0].quantization
    s("QUANTIZE" if ends == "uint8" else "DEQUANTIZE", graph.tensors[graph.outputs[0]].name, types=[ends])
    outputs, graph.inputs = graph.outputs, [s.tensor("outer", (1, 8, 9, 3), ends)]
    s("QUANTIZE", "outer")
    graph.tensors.pop()
    graph.operators, graph.outputs = [graph.operators[-1], *graph.operators[:-1]], outputs
    graph.operators[0].outputs = [0]
    if ends == "uint8":
        graph.tensors[-1].quantization = schema.QuantizationParametersT(
            scale=inner.scale, zeroPoint=inner.zeroPoint + 128
        )
        graph.tensors[outputs[0]].quantization = schema.QuantizationParametersT(
            scale=[1 / 256], zeroPoint=[0]
        )
        x = (s.input_codes(x, "int8").astype(int) + 128).astype(np.uint8)
    assert relative_error(bitdial.quantize(s.save(path)).golden(x), litert(s.encode(), x)) < 0.02


@pytest.mark.parametrize("bits", [8, 4])
def test_quantized_weights_in_a_float_model(path, bits):
    codes, scales = RNG.integers(-7, 8, (4, 192)).astype(np.int8), np.float32([0.1, 0.2, 0.3, 0.4])
    s = sketch(one("FULLY_CONNECTED", "x", codes, None, table=options("FullyConnected")))
    weights = s.graph.tensors[1]
    weights.quantization = schema.QuantizationParametersT(scale=scales, zeroPoint=[0] * 4)
    if bits == 4:
        s.store(weights, codes.ravel()[::2] & 15 | codes.ravel()[1::2] << 4)
        weights.type = schema.TensorType.INT4
    x = normal(3, *MAP[1:])
    assert_same(s.save(path), x, 0.02)  # LiteRT rounds the input too.
    assert relative_error(predict(import_model(path), x), x.reshape(3, -1) @ (codes.T * scales)) < 1e-5


def test_sparse_weights(path):
    """Rows of 1x2 blocks: the first row has blocks 0 and 1, the second none, and the third block 1."""
    s = Sketch(MAP)
    s("FULLY_CONNECTED", "x", s("DENSIFY", normal(6), shape=(3, 4)), None, table=options("FullyConnected"))
    vectors = [
        (schema.SparseIndexVector.Int32Vector, schema.Int32VectorT(each))
        for each in ([0, 2, 2, 3], [0, 1, 1])
    ]
    levels = [(0, 3), (1, 0, *vectors[0], *vectors[1]), (0, 2)]
    s.graph.tensors[1].shape = [3, 4]
    s.graph.tensors[1].sparsity = schema.SparsityParametersT(
        [0, 1, 2], [1], [schema.DimensionMetadataT(*each) for each in levels]
    )
    assert_same(s.save(path), normal(3, *MAP[1:]))


def test_spelled_out_layer_norms_and_attention_become_the_core_s_layers(path):
    kinds = [type(layer).__name__ for layer in import_model(sketch(transformer).save(path)).layers]
    assert (kinds.count("Norm"), kinds.count("MatMul"), kinds.count("Exp")) == (2, 2, 1)


@pytest.mark.parametrize("kind", ["GATHER", "EMBEDDING_LOOKUP"])
def test_embeddings(path, kind):
    s, table = Sketch((1, 5), "int32"), normal(300, 4)
    operands = (table, "x") if kind == "GATHER" else (s("RESHAPE", "x", [5], types=["int32"]), table)
    s("FULLY_CONNECTED", s(kind, *operands), normal(3, 20), None, table=options("FullyConnected"))
    assert_same(s.save(path), RNG.integers(0, 300, (3, 5), np.int32))


def test_a_built_in_batch_size(path):
    x = normal(4, 8, 9, 3)
    expected = litert(classifier(4).save(path).read_bytes(), x)[0]
    assert relative_error(predict(import_model(path), x[:3]), expected[:3]) < 1e-5
    s = Sketch((4, 3))
    s("SUB", "x", s("MEAN", "x", 0, table=options("Reducer", keepDims=True)), table=options("Sub"))
    assert "others in its batch" in refusal(s.save(path))


def test_an_input_without_a_batch_axis_gains_one(path):
    s, weights, x = Sketch((6,)), normal(2, 6), normal(3, 6)
    s("RESHAPE", s("FULLY_CONNECTED", "x", weights, None, table=options("FullyConnected")), [2])
    assert relative_error(predict(import_model(s.save(path)), x), x @ weights.T) < 1e-5


def test_open_sizes_come_from_the_example(path):
    s, x = sketch(LAYERS["conv, same"]), normal(2, *MAP[1:])
    expected = litert(s.encode(), x)
    s.graph.tensors[0].shape, s.graph.tensors[0].shapeSignature = [1, 1, 1, 4], [-1, -1, -1, 4]
    assert "open shape (?, ?, ?, 4)" in refusal(s.save(path))
    assert relative_error(predict(import_model(path, [x]), x), expected) < 1e-5


def test_signatures(path):
    s, x = sketch(one("ABS", "x")), normal(2, *MAP[1:])
    s.add_subgraph(MAP)
    s("NEG", "x")
    s.model.signatureDefs = [
        schema.SignatureDefT([schema.TensorMapT("image", 0)], [schema.TensorMapT(name, 1)], key, index)
        for index, (key, name) in enumerate([("other", "size"), ("serving_default", "negative")])
    ]
    for outputs, name, expected in (
        (None, "negative", -x),
        ("other", "size", abs(x)),
        ("size", "size", abs(x)),
    ):
        graph = import_model(Cut(s.save(path), outputs))
        assert (graph.boundary.inputs[0].name, graph.boundary.results[0].name) == ("image", name)
        np.testing.assert_array_equal(predict(graph, x), expected)


def test_a_composite_is_read_as_its_decomposition(path):
    table = options("StableHLOComposite", name="odml.any", decompositionSubgraphIndex=1)
    s, x = sketch(one("STABLEHLO_COMPOSITE", "x", table=table)), normal(2, *MAP[1:])
    s.add_subgraph(MAP)
    s("NEG", s("ABS", "x"))
    np.testing.assert_array_equal(predict(import_model(s.save(path)), x), -abs(x))
    s("STABLEHLO_COMPOSITE", "x", table=table)
    assert "nested over 16 deep" in refusal(s.save(path))


def test_a_detector_is_cut_before_its_custom_operator(path):
    s, x = Sketch(MAP), normal(8, *MAP[1:])
    boxes, logits = LAYERS["dense, by pixel"](s), LAYERS["conv, same"](s)
    scores = s("LOGISTIC", logits)
    s.graph.outputs = [s.index(boxes), s.index(scores)]
    expected, s = litert(s.encode(), x), s.quantized(x, "uint8")
    s("TFLite_Detection_PostProcess", boxes, scores, types=["float32"] * 4)
    message = refusal(s.save(path))
    assert "1 of the model's nodes" in message and "a custom operator" in message
    assert f"--outputs {boxes},{scores} " in message
    model = bitdial.quantize(path, outputs=[boxes, scores])
    assert relative_error(model.golden(s.input_codes(x, "uint8")), expected) < 0.03


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (one("ethos-u", "x"), "compiled for an Ethos-U by Vela"),
        (one("FlexErf", "x"), "FlexErf 'flexerf0': it is one of TensorFlow's own"),
        (one("UNIDIRECTIONAL_SEQUENCE_LSTM", "x"), "no such operator"),
        (one("ADD", "x", "x", table=options("Add", fusedActivationFunction=5)), "SIGN_BIT"),
        (
            one("CONV_2D", "x", normal(2, 1, 1, 4) * np.nan, None, table=strides("Conv2D")),
            "NaN in its weights",
        ),
        (one("CONV_2D", "x", normal(2, 1, 1, 4), None), "its stride is"),
        (
            one("FULLY_CONNECTED", "x", normal(2, 4), table=options("FullyConnected", weightsFormat=1)),
            "shuffled",
        ),
        (one("TILE", "x", [1, 1 << 20, 1 << 20, 1]), "limit"),
        (one("CAST", "x", types=["complex64"]), "complex64"),
    ],
)
def test_refusals_name_their_cause(path, build, message):
    assert message in refusal(sketch(build).save(path))


def test_limits_and_truncation(path):
    s = sketch(LAYERS["dense, flattened"])
    whole = s.encode()
    for length in 0, 7, 40, len(whole) // 2, len(whole) - 8:
        path.write_bytes(whole[:length])
        assert "damaged" in refusal(path)
    s.graph.operators *= 4097
    assert "4,097 convolutions and matrix products, and the limit is 4,096" in refusal(s.save(path))
    s = sketch(LAYERS["dense, flattened"])
    s.graph.tensors[1].shape = [1 << 20, 1 << 20]
    assert "weights, and the limit is" in refusal(s.save(path))


def test_mlperf_tiny_matches_litert_on_the_rtl(data):
    paths = sorted(data.glob("models/mlperf_tiny/*.tflite"))
    assert len(paths) == 4
    random = np.random.default_rng(0)
    with bitdial.connect("sim", config="tiny") as device:
        for path in paths:
            model = bitdial.quantize(path)
            x = random.integers(-60, 60, (64, *model.boundary.inputs[0].shape), np.int8)
            if (
                "resnet8" in path.name
            ):  # On noise it ties, and one code of a logit then moves its softmax far.
                x = (np.load(data / "cifar10/test.npz")["images"][:64] ^ 0x80).view(np.int8)
            found = model.golden(x)
            np.testing.assert_array_equal(device.load(model).run(x[:2]), found[:2])
            assert relative_error(found, litert(path.read_bytes(), x)) < 0.05, path
