"""Converts the graph that `torch.export` has traced to the primitives of `ir`."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from bitdial_spec.errors import BitdialError

from ..ir import (
    UNKNOWN_OPERATOR,
    Network,
    Node,
    Terminal,
    Unsupported,
    check_size,
    input_node,
    label,
    refused,
)
from ..ops import quantized
from ..ops.quantized import Coded, ElementQParams
from . import pt2e
from .aten import OPERATORS, AtenCall
from .replay import Origin

MOVES_CODES = frozenset(
    "permute t transpose view reshape unsafe_view squeeze unsqueeze clone contiguous".split()
)
"""The operators that may rearrange dequantized weights before their layer reads them."""


def convert(program: ExportedProgram, input_names: Sequence[str] = ()) -> Network:
    """Returns the program's network, whose outputs have no names, types or shapes yet."""
    stored = program.state_dict | program.constants
    specs = {spec.arg.name: spec for spec in program.graph_signature.input_specs}
    converter, names = _Converter(), iter(input_names)
    values, inputs, tensors = converter.values, [], {}
    *body, last = program.graph.nodes
    for node in body:
        if node.op != "placeholder":
            values[node] = converter.call(node)
            if isinstance(values[node], Node):
                tensors[f"%{_origin(node).name}"] = values[node]
        elif specs[node.name].kind == InputKind.USER_INPUT:
            tensor, name = node.meta["val"], next(names, node.name)
            values[node] = input_node(name, tensor.shape)
            inputs.append(Terminal(name, values[node], user_type(tensor), values[node].shape))
        else:
            values[node] = stored[str(specs[node.name].target)]
    outputs = []
    for spec, result in zip(program.graph_signature.output_specs, last.args[0], strict=True):
        if spec.kind == OutputKind.BUFFER_MUTATION and isinstance(values[result], Node):
            raise BitdialError(f"the module keeps state in {spec.target!r}; make that an input and an output")
        if spec.kind == OutputKind.USER_OUTPUT and isinstance(result, fx.Node):
            outputs.append(Terminal("", operand(values[result]), "float32", ()))
    return Network(tuple(inputs), tuple(outputs), tensors)


class _Converter:
    def __init__(self) -> None:
        self.values: dict[fx.Node, Any] = {}
        """A value is a `Node`, or one of torch's if it is constant."""
        self.coded: dict[Any, Coded] = {}
        """What the results of quantizing stand for."""
        self.qparams: dict[Any, ElementQParams] = {}

    def call(self, node: fx.Node) -> Any:
        """Converts one operator. Torch computes a constant one, and an unsupported one is refused."""
        args: Any
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self.values.__getitem__)
        if node.target is operator.getitem:
            return args[0][args[1]]
        variables = tuple(leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Node))
        op, expected = _name(node), node.meta.get("val")
        try:
            if op == "bitdial::stand_in":
                result = refused(variables, None, args[1])
            else:
                result = self._apply(node, args, kwargs, variables)
        except (Unsupported, ValueError, IndexError, TypeError, ArithmeticError, RuntimeError) as error:
            reason = (
                str(error) if isinstance(error, Unsupported) else f"its arguments are not supported ({error})"
            )
            result = pytree.tree_map(
                lambda each: refused(variables, getattr(each, "shape", ()), reason), expected
            )
        label(pytree.tree_leaves(result), *_users_names(_origin(node)))
        return result

    def _apply(self, node: fx.Node, args: Any, kwargs: Any, variables: Sequence[Node]) -> Any:
        op, schema, expected = _name(node), getattr(node.target, "_schema", None), node.meta.get("val")
        random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        # `zeros_like` and similar read only the shape of their argument, so their results are constant.
        if variables and op.endswith("_like") and not random:
            dtype = node.all_input_nodes[0].meta["val"].dtype
            args, variables = (torch.zeros(args[0].shape, dtype=dtype), *args[1:]), ()
        if any(each.shapeless for each in variables):
            raise Unsupported("" if op in OPERATORS or op.startswith("bitdial::") else UNKNOWN_OPERATOR)
        if schema and not variables and (not random or "dropout" in op):
            return self._fold(node, args, kwargs)
        if expected is None and op.startswith(("assert", "sym_constrain")):
            return None
        if op == "bitdial::quantize":
            self.coded[node] = Coded(
                quantized.rounded(args[0], coding := pt2e.coding(*map(operand, args))), coding
            )
            return quantized.plain(self.coded[node])
        if op == "bitdial::dequantize":
            return quantized.dequantize(
                self.coded.get(node.args[0], args[0]), pt2e.coding(*map(operand, args))
            )
        if not schema or op not in OPERATORS:
            raise Unsupported(UNKNOWN_OPERATOR)
        named = {each.name: each.default_value for each in schema.arguments}
        named |= dict(zip(named, args, strict=False)) | kwargs
        first = next(iter(pytree.tree_leaves(expected)), None)
        call = AtenCall(
            pytree.tree_map_only(torch.Tensor, operand, named),
            tuple(getattr(first, "shape", ())),
            getattr(first, "dtype", None),
        )
        given = dict(zip(named, node.args, strict=False)) | node.kwargs
        sources = {name: each for name, each in given.items() if isinstance(each, fx.Node)}
        call.types = {name: getattr(each.meta.get("val"), "dtype", None) for name, each in sources.items()}
        call.qparams = [self.qparams.get(sources.get(name)) for name in named]
        result = OPERATORS[op](call)
        if isinstance(result, np.ndarray):
            return torch.tensor(result, dtype=call.dtype)
        if isinstance(result, Node) and result.shape != call.shape:
            raise Unsupported(f"its overload {node.target} is not supported; use the operator's common form")
        return result

    def _fold(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        """Computes a constant. If it moves quantized weights, their scales and zero points move too."""
        target: Any = node.target
        for each in pytree.tree_leaves(node.meta.get("val")):
            check_size(size for size in getattr(each, "shape", ()) if isinstance(size, int))
        if _name(node) == "bitdial::dequantize":
            self.qparams[node] = quantized.element_qparams(pt2e.coding(*map(operand, args)), args[0].shape)
        elif _name(node) in MOVES_CODES and (qparams := self.qparams.get(node.args[0])):
            scale, zero_point = (target(torch.tensor(each), *args[1:], **kwargs).numpy() for each in qparams)
            self.qparams[node] = scale, zero_point
        return target(*args, **kwargs)


def _name(node: fx.Node) -> str:
    """Returns the name of a node's operator, as the table of operators has it."""
    if schema := getattr(node.target, "_schema", None):
        return str(schema.name.removeprefix("aten::").strip("_"))
    return getattr(node.target, "__name__", node.name)


def _origin(node: fx.Node) -> Origin:
    """Returns the step of a program that a node replays, or else the same facts of the node itself."""
    modules = tuple(
        (key, path, str(kind)) for key, (path, kind) in node.meta.get("nn_module_stack", {}).items()
    )
    return node.meta.get("custom", {}).get("origin") or Origin(node.name, _name(node), modules)


def _users_names(origin: Origin) -> tuple[str, str, str]:
    """Returns a node's name, kind and call as the user knows them. A torch.nn layer's nodes share its own."""
    key, path, kind = (("", "", ""), *origin.modules)[-1]
    op, kind = origin.op, kind.rpartition(".")[2]
    own = hasattr(nn, kind) and kind not in ("Module", "Sequential")
    if path and (own or op.startswith(("conv", "linear"))):
        return path, kind if own else op, key
    return f"{path}.{op}" if path else op, op, origin.name


def operand(value: Any) -> Any:
    """Returns a torch tensor as a NumPy array, and any other value unchanged."""
    if not isinstance(value, torch.Tensor):
        return value
    return (value.detach().float() if value.is_floating_point() else value).numpy()


def user_type(tensor: torch.Tensor) -> str:
    return "float32" if tensor.is_floating_point() else str(tensor.dtype).removeprefix("torch.")
