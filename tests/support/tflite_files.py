"""Writes small TFLite files with LiteRT's own schema, and runs them on its interpreter."""

import copy

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

KEEP_CODES = """RESHAPE TRANSPOSE PAD MAX_POOL_2D AVERAGE_POOL_2D STRIDED_SLICE SPACE_TO_BATCH_ND
BATCH_TO_SPACE_ND EXPAND_DIMS RESIZE_NEAREST_NEIGHBOR RESIZE_BILINEAR DEPTH_TO_SPACE""".split()
FIXED_CODES = {"SOFTMAX": (1 / 256, -128), "LOGISTIC": (1 / 256, -128), "TANH": (1 / 128, 0)}
WEIGHT_AXES = {"CONV_2D": 0, "DEPTHWISE_CONV_2D": 3, "FULLY_CONNECTED": 0, "TRANSPOSE_CONV": 0}
KINDS = {number: name for name, number in vars(schema.BuiltinOperator).items() if name.isupper()}


def type_number(dtype):
    return getattr(schema.TensorType, np.dtype(dtype).name.upper())


def options(name, /, **fields):
    table = getattr(schema, f"{name}OptionsT")()
    assert fields.keys() <= vars(table).keys()
    vars(table).update(fields)
    return table


class Sketch:
    """A model under construction. Calling it adds an operator, and returns the name of its result."""

    def __init__(self, shape, dtype="float32"):
        self.model = schema.ModelT(version=3, operatorCodes=[], subgraphs=[], buffers=[schema.BufferT()])
        self.add_subgraph(shape, dtype)

    def add_subgraph(self, shape, dtype="float32"):
        self.graph = schema.SubGraphT(tensors=[], inputs=[0], operators=[])
        self.model.subgraphs.append(self.graph)
        self.tensor("x", shape, dtype)

    def tensor(self, name, shape, dtype):
        self.graph.tensors.append(schema.TensorT(name=name, shape=list(shape), type=type_number(dtype)))
        return len(self.graph.tensors) - 1

    def index(self, operand):
        """Returns a named tensor's index, or stores a constant. A list becomes int32 or float32."""
        if operand is None or isinstance(operand, str):
            return [tensor.name for tensor in self.graph.tensors].index(operand) if operand else -1
        array = np.asarray(operand)
        array = array.astype({"int64": np.int32, "float64": np.float32}.get(array.dtype.name, array.dtype))
        index = self.tensor(f"constant{len(self.graph.tensors)}", array.shape, array.dtype)
        self.store(self.graph.tensors[index], array)
        return index

    def store(self, tensor, array):
        tensor.buffer, tensor.type = len(self.model.buffers), type_number(array.dtype)
        self.model.buffers.append(schema.BufferT(data=np.frombuffer(array.tobytes(), np.uint8)))

    def stored(self, tensor):
        return self.model.buffers[tensor.buffer].data.view(np.float32).reshape(tensor.shape)

    def __call__(self, kind, *operands, table=None, types=("float32",), shape=()):
        custom = not hasattr(schema.BuiltinOperator, kind)
        number = getattr(schema.BuiltinOperator, "CUSTOM" if custom else kind)
        code = schema.OperatorCodeT(
            min(number, 127), kind if custom else None, 1 + (kind == "BROADCAST_TO"), number
        )
        operator = schema.OperatorT(len(self.model.operatorCodes), list(map(self.index, operands)))
        names = [f"{kind.lower()}{len(self.graph.operators)}" + "'" * place for place in range(len(types))]
        operator.outputs = [self.tensor(name, shape, dtype) for name, dtype in zip(names, types, strict=True)]
        if table and hasattr(schema.BuiltinOptions, name := type(table).__name__[:-1]):
            operator.builtinOptionsType, operator.builtinOptions = getattr(schema.BuiltinOptions, name), table
        elif table:
            operator.builtinOptions2Type, operator.builtinOptions2 = (
                getattr(schema.BuiltinOptions2, name),
                table,
            )
        self.model.operatorCodes.append(code)
        self.graph.operators.append(operator)
        self.graph.outputs = operator.outputs
        return names[0] if len(names) == 1 else names

    def encode(self):
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())

    def save(self, path):
        path.write_bytes(self.encode())
        return path

    def quantized(self, x, dtype):
        """Returns a copy with codes throughout: int8 by channel, or uint8 by tensor."""
        interpreter = open_interpreter(self.encode(), experimental_preserve_all_tensors=True)
        ranges = {}
        for sample in x:
            interpreter.set_tensor(0, sample[None])
            interpreter.invoke()
            for index, tensor in enumerate(self.graph.tensors):
                if tensor.type == schema.TensorType.FLOAT32:
                    values = np.append(interpreter.get_tensor(index), ranges.get(index, 0))
                    ranges[index] = values.min(), values.max()
        other, shift = copy.deepcopy(self), 128 * (dtype == "uint8")
        tensors = other.graph.tensors

        def encode(index, scale, zero_point, kind=dtype, axis=0):
            tensor, scale = tensors[index], np.float32(np.ravel(scale))
            tensor.type = type_number(kind)
            tensor.quantization = schema.QuantizationParametersT(scale=scale, quantizedDimension=axis)
            tensor.quantization.zeroPoint = np.full(len(scale), zero_point, np.int64)
            if tensor.buffer:
                real = self.stored(self.graph.tensors[index])
                steps = np.swapaxes(np.swapaxes(np.atleast_1d(real), axis, -1) / scale, axis, -1)
                other.store(
                    tensor,
                    (np.rint(steps) + zero_point).clip(np.iinfo(kind).min, np.iinfo(kind).max).astype(kind),
                )

        for index, (low, high) in ranges.items():
            encode(index, (high - low) / 255, round(-low * 255 / (high - low)) - 128 + shift)
        for operator in other.graph.operators:
            kind, operands = (
                KINDS[other.model.operatorCodes[operator.opcodeIndex].builtinCode],
                operator.inputs,
            )
            source = tensors[operands[2 if kind == "TRANSPOSE_CONV" else 0]].quantization
            if kind in KEEP_CODES:
                tensors[operator.outputs[0]].quantization = source
            elif kind in FIXED_CODES:
                encode(operator.outputs[0], FIXED_CODES[kind][0], FIXED_CODES[kind][1] + shift)
            elif kind in WEIGHT_AXES:
                if dtype == "int8":
                    weights = np.moveaxis(self.stored(self.graph.tensors[operands[1]]), WEIGHT_AXES[kind], 0)
                    largest = np.abs(weights).reshape(len(weights), -1).max(1)
                    encode(operands[1], largest / 127, 0, axis=WEIGHT_AXES[kind])
                if operands[-1] >= 0:
                    encode(operands[-1], source.scale * tensors[operands[1]].quantization.scale, 0, "int32")
        return other

    def input_codes(self, x, dtype):
        coding, limits = self.graph.tensors[0].quantization, np.iinfo(dtype)
        return (np.rint(x / coding.scale) + coding.zeroPoint).clip(limits.min, limits.max).astype(dtype)


def open_interpreter(contents, **settings):
    plain = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = Interpreter(model_content=contents, experimental_op_resolver_type=plain, **settings)
    interpreter.allocate_tensors()
    return interpreter


def litert(contents, x):
    """Returns LiteRT's outputs for a batch, which it runs in parts of the size that the file states."""
    interpreter, rows = open_interpreter(contents), []
    (port,) = interpreter.get_input_details()
    for part in x.reshape(-1, *port["shape"]):
        interpreter.set_tensor(port["index"], part)
        interpreter.invoke()
        rows.append(
            [
                np.atleast_1d(interpreter.get_tensor(each["index"]))
                for each in interpreter.get_output_details()
            ]
        )
    return tuple(map(np.concatenate, zip(*rows, strict=True)))


def classifier(batch=1):
    """Returns a small residual network with most kinds of layer, for inputs of (8, 9, 3)."""
    random, s = np.random.default_rng(0), Sketch((batch, 8, 9, 3))

    def layer(*shape, outputs=0):
        return random.normal(size=shape) / np.sqrt(np.prod(shape) / shape[outputs]), random.normal(
            size=shape[outputs]
        ) / 4

    steps = {"strideH": 1, "strideW": 1}
    x = s(
        "CONV_2D",
        "x",
        *layer(8, 3, 3, 3),
        table=options("Conv2D", strideH=2, strideW=2, fusedActivationFunction=3),
    )
    y = s(
        "DEPTHWISE_CONV_2D",
        x,
        *layer(1, 3, 3, 8, outputs=3),
        table=options("DepthwiseConv2D", depthMultiplier=1, **steps),
    )
    y = s("MUL", y, s("LOGISTIC", y), table=options("Mul"))
    gate = s("LOGISTIC", s("MEAN", y, [1, 2], table=options("Reducer", keepDims=True)))
    x = s("ADD", x, s("MUL", y, gate, table=options("Mul")), table=options("Add", fusedActivationFunction=1))
    x = s("PAD", x, [[0, 0], [1, 1], [0, 1], [0, 0]])
    x = s("HARD_SWISH", s("CONV_2D", x, *layer(4, 3, 2, 8), table=options("Conv2D", padding=1, **steps)))
    x = s("MAX_POOL_2D", x, table=options("Pool2D", strideH=2, strideW=2, filterHeight=3, filterWidth=3))
    x = s("FULLY_CONNECTED", s("RESHAPE", x, [batch, 24]), *layer(5, 24), table=options("FullyConnected"))
    s("SOFTMAX", x, table=options("Softmax", beta=1.0))
    return s
