"""Reads an `nn.Module` into the primitives of `ir`, through `torch.export`."""

import copy
import itertools
import math
import operator
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from bitdial_spec.errors import BitdialError
from bitdial_spec.host.operations import Array
from bitdial_spec.limits import MAX_LAYERS, MAX_NODES, MAX_SOURCE_ELEMENTS, MAX_WEIGHTS, check_limit

from ..batch_axis import MAX_SAMPLES, OutputLayout, mixing_error, output_layouts, trial_batch, trial_sizes
from ..ir import (
    UNKNOWN_OPERATOR,
    Network,
    Node,
    Primitive,
    Terminal,
    Unsupported,
    ancestors,
    input_node,
    label,
    refused,
)
from .aten import OPERATORS, AtenCall


def read_module(module: nn.Module, example: Sequence[Any] | None) -> Network:
    if not example:
        raise BitdialError("a PyTorch module needs calibration data, which also gives the shape of its input")
    _check_limits(module, example)
    module = _private_copy(module)
    samples = tuple(map(_first_sample, example))
    with torch.no_grad(), warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
        warnings.simplefilter("ignore")
        if not all(sample.is_floating_point() for sample in samples):
            samples, _ = _run_once(module, samples)
        inputs, values = _convert(_export(module, samples))
        if any(node.op == Primitive.REFUSED for node in ancestors(values)):
            # Lowering will report the refused nodes. Do not run the module, which may be refused for its
            # size.
            return Network(inputs, tuple(Terminal("", _operand(value), "float32", ()) for value in values))
        _, single = _run_once(module, samples)
        layouts = _batch_layouts(module, samples, single, values)
    outputs = (
        Terminal(name, _operand(value), _dtype(tensor), *layout)
        for (name, tensor), value, layout in zip(single.items(), values, layouts, strict=True)
    )
    return Network(inputs, tuple(outputs))


def _check_limits(module: nn.Module, example: Sequence[Any]) -> None:
    """Checks the limits that can be checked before copying and tracing, which are slow for a huge module."""
    parts = [
        part for _, part in itertools.islice(module.named_modules(remove_duplicate=False), MAX_NODES + 1)
    ]
    weighted = sum(isinstance(part, nn.Linear | nn.modules.conv._ConvNd) for part in parts)
    check_limit("the module", weighted, "convolutions and linear layers", MAX_LAYERS)
    if len(parts) > MAX_NODES:
        raise BitdialError(f"the module has more than {MAX_NODES:,} submodules, which is the limit")
    weights = sum(each.numel() for each in module.parameters() if not nn.parameter.is_lazy(each))
    check_limit("the module", weights, "weights", MAX_WEIGHTS)
    for batch in example:
        check_limit("one sample", math.prod(np.shape(batch)[1:]), "elements", MAX_SOURCE_ELEMENTS)


def _private_copy(module: nn.Module) -> nn.Module:
    """Returns a float32 copy of the module on the CPU, in evaluation mode."""
    if isinstance(module, torch.jit.ScriptModule):
        raise BitdialError(
            "a TorchScript module cannot be imported; give the original module, or export it to ONNX"
        )
    module = getattr(module, "_orig_mod", module)  # Unwraps torch.compile.
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        module = module.module
    # Tensors that a module has computed and kept, as weight_norm does, cannot be deep-copied.
    kept = (
        value for part in module.modules() for value in vars(part).values() if isinstance(value, torch.Tensor)
    )
    try:
        return (
            copy.deepcopy(module, {id(value): value.detach().clone() for value in kept}).cpu().float().eval()
        )
    except Exception as error:
        raise BitdialError(f"cannot copy the module: {_first_line(error)}") from error


def _first_sample(batch: Any) -> torch.Tensor:
    """Returns a copy of a batch's first sample, as a batch of one."""
    tensor = batch.detach().cpu() if isinstance(batch, torch.Tensor) else torch.tensor(np.array(batch[:1]))
    if not tensor.ndim or not tensor.numel():
        raise BitdialError(
            f"the example must be a batch of at least one sample, not shape {tuple(tensor.shape)}"
        )
    return (tensor[:1].float() if tensor.is_floating_point() else tensor[:1]).clone(
        memory_format=torch.contiguous_format
    )


def _run_once(
    module: nn.Module, samples: tuple[torch.Tensor, ...]
) -> tuple[tuple[torch.Tensor, ...], dict[str, torch.Tensor]]:
    """Runs the module, and returns the samples that it accepted and its outputs.

    If it fails on integer samples, they are converted to float and tried again.
    """
    try:
        return samples, _run(module, samples)
    except Exception as error:
        if not all(sample.is_floating_point() for sample in samples):
            return _run_once(module, tuple(sample.float() for sample in samples))
        shapes = ", ".join(str(tuple(sample.shape)) for sample in samples)
        raise BitdialError(f"the module fails on an input of shape {shapes}: {_first_line(error)}") from error


def _run(module: nn.Module, batches: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
    """Returns the module's output tensors, each named by its place in the returned structure."""
    leaves, _ = pytree.tree_flatten_with_path(module(*(batch.clone() for batch in batches)))
    outputs = {
        f"output{pytree.keystr(path)}": leaf for path, leaf in leaves if isinstance(leaf, torch.Tensor)
    }
    if not outputs:
        raise TypeError("it returns no tensor")
    return outputs


def _export(module: nn.Module, samples: tuple[torch.Tensor, ...]) -> ExportedProgram:
    try:
        program = torch.export.export(module, samples, strict=False)
        if len(program.graph.nodes) > MAX_NODES:
            raise ValueError(f"it has more than {MAX_NODES:,} nodes")
        # Rewriting in-place operators takes as long as the export, so simple ones such as `relu_` are left.
        return program.run_decompositions({}) if any(map(_needs_rewriting, program.graph.nodes)) else program
    except Exception as error:
        _run_once(module, samples)  # If the module fails by itself too, that error is clearer.
        raise BitdialError(
            f"torch.export cannot trace the module: {_first_line(error)} "
            "(its control flow and shapes must not depend on the input's values)"
        ) from error


def _needs_rewriting(node: fx.Node) -> bool:
    """Returns whether a node holds a subgraph, or writes to a tensor that is visible under another name."""
    if node.op != "call_function" or node.target is operator.getitem:
        return False
    schema = getattr(node.target, "_schema", None)
    if schema is None or not schema.is_mutable:
        return schema is None
    written = node.args[0]
    if (
        not isinstance(written, fx.Node)
        or "out" in node.kwargs
        or schema.name.removeprefix("aten::")[:-1] not in OPERATORS
    ):
        return True
    others = [user for user in written.users if user is not node]
    return _is_alias(written) or any(_is_alias(user) or user > node for user in others)


def _is_alias(node: fx.Node) -> bool:
    """Returns whether a node's result may share its memory with another tensor."""
    schema = getattr(node.target, "_schema", None)
    if schema is None:
        return True
    views = any(each.alias_info and not each.alias_info.is_write for each in schema.returns)
    return views or "dropout" in schema.name


def _convert(program: ExportedProgram) -> tuple[tuple[Terminal, ...], list[Any]]:
    """Returns the program's inputs and its results. A result is a `Node`, or a torch value if it
    is constant.
    """
    stored = program.state_dict | program.constants
    specs = {spec.arg.name: spec for spec in program.graph_signature.input_specs}
    values: dict[fx.Node, Any] = {}
    inputs = []
    *body, last = program.graph.nodes
    for node in body:
        if node.op != "placeholder":
            values[node] = _call(node, *fx.node.map_arg((node.args, node.kwargs), values.__getitem__))
        elif specs[node.name].kind == InputKind.USER_INPUT:
            tensor = node.meta["val"]
            values[node] = input_node(node.name, tensor.shape)
            inputs.append(Terminal(node.name, values[node], _dtype(tensor), values[node].shape))
        else:
            values[node] = stored[str(specs[node.name].target)]
    results = []
    for spec, result in zip(program.graph_signature.output_specs, last.args[0], strict=True):
        if spec.kind == OutputKind.BUFFER_MUTATION and isinstance(values[result], Node):
            raise BitdialError(f"the module keeps state in {spec.target!r}; make that an input and an output")
        if spec.kind == OutputKind.USER_OUTPUT and isinstance(result, fx.Node):
            results.append(values[result])
    return tuple(inputs), results


def _call(node: fx.Node, args: Any, kwargs: Any) -> Any:
    """Converts one operator. If it is constant, torch computes it, and if it is unsupported, it
    is refused.
    """
    if node.target is operator.getitem:
        return args[0][args[1]]
    variables = tuple(leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Node))
    schema = getattr(node.target, "_schema", None)
    op = (
        schema.name.removeprefix("aten::").strip("_")
        if schema
        else getattr(node.target, "__name__", node.name)
    )
    random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    expected = node.meta.get("val")
    # `zeros_like` and similar read only the shape of their argument, so their results are constant.
    if variables and op.endswith("_like") and not random:
        args, variables = (torch.zeros(args[0].shape, dtype=node.args[0].meta["val"].dtype), *args[1:]), ()  # type: ignore[union-attr]
    try:
        if any(each.shapeless for each in variables):
            raise Unsupported("" if op in OPERATORS else UNKNOWN_OPERATOR)
        if schema and not variables and (not random or "dropout" in op):
            return node.target(*args, **kwargs)  # type: ignore[operator]
        if expected is None and op.startswith(("assert", "sym_constrain")):
            return None
        if not schema or op not in OPERATORS:
            raise Unsupported(UNKNOWN_OPERATOR)
        named = {each.name: each.default_value for each in schema.arguments}
        named |= dict(zip(named, args, strict=False)) | kwargs
        first = next(iter(pytree.tree_leaves(expected)), None)
        call = AtenCall(
            pytree.tree_map_only(torch.Tensor, _operand, named),
            tuple(getattr(first, "shape", ())),
            getattr(first, "dtype", None),
        )
        given = dict(zip(named, node.args, strict=False)) | node.kwargs
        call.types = {
            name: getattr(each.meta.get("val"), "dtype", None)
            for name, each in given.items()
            if isinstance(each, fx.Node)
        }
        result = OPERATORS[op](call)
        if isinstance(result, np.ndarray):
            return torch.tensor(result, dtype=call.dtype)
        if isinstance(result, Node) and result.shape != call.shape:
            raise Unsupported(f"its overload {node.target} is not supported; use the operator's common form")
    except (Unsupported, ValueError, IndexError, TypeError, ArithmeticError) as error:
        reason = (
            str(error) if isinstance(error, Unsupported) else f"its arguments are not supported ({error})"
        )
        result = pytree.tree_map(
            lambda each: refused(variables, getattr(each, "shape", ()), reason), expected
        )
    label(pytree.tree_leaves(result), *_origin(node, op))
    return result


def _origin(node: fx.Node, op: str) -> tuple[str, str]:
    """Returns a node's name and kind as the user knows them, which are its module's if that is a torch.nn
    layer.
    """
    path, kind = [("", ""), *node.meta.get("nn_module_stack", {}).values()][-1]
    kind = str(kind).rpartition(".")[2]
    own = hasattr(nn, kind) and kind not in ("Module", "Sequential")
    if path and (own or op.startswith(("conv", "linear"))):
        return path, kind if own else op
    return f"{path}.{op}" if path else op, op


def _batch_layouts(
    module: nn.Module, samples: tuple[torch.Tensor, ...], single: dict[str, torch.Tensor], values: list[Any]
) -> list[OutputLayout]:
    """Returns each output's layout, found by running a real batch. A module that mixes samples is refused."""

    def run(batch: Sequence[Array]) -> list[Array]:
        return list(map(_operand, _run(module, list(map(torch.from_numpy, batch))).values()))

    constants = [not isinstance(value, Node) for value in values]
    # A constant with a row for each sample fixes the batch size, which then shows as an output's length.
    lengths = {len(tensor) for tensor in single.values() if tensor.ndim and 1 < len(tensor) <= MAX_SAMPLES}
    for count in dict.fromkeys([*trial_sizes([sample.shape for sample in samples]), *sorted(lengths)]):
        try:
            layouts = output_layouts(run, run, [trial_batch(x.numpy(), count) for x in samples], constants)
        except Exception:  # The module does not take a batch of this size.
            continue
        for name, layout in zip(single, layouts, strict=True):
            if not layout:
                raise mixing_error(f"the module's {name}")
        return list(filter(None, layouts))
    # The module has a batch of one built in.
    return [OutputLayout(tuple(tensor.shape) or (1,)) for tensor in single.values()]


def _operand(value: Any) -> Any:
    """Returns a torch tensor as a NumPy array, and any other value unchanged."""
    if not isinstance(value, torch.Tensor):
        return value
    return (value.detach().float() if value.is_floating_point() else value).numpy()


def _dtype(tensor: torch.Tensor) -> str:
    return "float32" if tensor.is_floating_point() else str(tensor.dtype).removeprefix("torch.")


def _first_line(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
