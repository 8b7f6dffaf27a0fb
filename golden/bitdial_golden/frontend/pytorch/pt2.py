"""Reads the graph in a `.pt2` file, which is JSON, into a `Program`.

`torch.export.load` evaluates the file's expressions, and calls any function that the file names. So this
reads the JSON itself: an operator is only looked up by its name, and a size is only ever a number.
"""

import ast
import builtins
import lzma
import operator
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

from bitdial_spec.errors import BitdialError
from bitdial_spec.limits import MAX_NODES, check_limit

from .program import WRAPPERS, Argument, ModuleCall, Program, Ref, Step
from .pt2_archive import DTYPES, Archive, code_error
from .replay import ON_SIZES

SCHEMA_VERSION = 8
MAX_EXPRESSION = 10_000
"""The length of a symbolic size or a guard."""
PLAIN = frozenset("int ints bool bools string strings int_lists float_lists".split())
"""The kinds of argument that JSON holds as they are."""
MEMORY_FORMATS = dict(
    enumerate(
        [None, torch.contiguous_format, torch.channels_last, torch.channels_last_3d, torch.preserve_format]
    )
)
FORBIDDEN_NAMES = frozenset(dir(builtins)) - {
    "abs",
    "bool",
    "float",
    "int",
    "len",
    "max",
    "min",
    "pow",
    "round",
}
DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, RuntimeError, SyntaxError),
    *(ValueError, TypeError, LookupError, AttributeError, ArithmeticError, MemoryError),
)


def read_pt2(path: Path) -> Program:
    try:
        with zipfile.ZipFile(path) as file:
            archive = Archive(path, file)
            description = archive.description()
            if (version := description["schema_version"]["major"]) != SCHEMA_VERSION:
                raise BitdialError(
                    f"{path} has schema version {version!s:.20}; save it again with this release of torch"
                )
            graph = description["graph_module"]["graph"]
            check_limit(str(path), len(graph["nodes"]), "nodes", MAX_NODES)
            for text in {*description.get("guards_code", []), *_expressions(graph)}:
                _check_expression(path, text)
            return _program(path, description["graph_module"], archive.tensors())
    except DAMAGE as error:
        raise BitdialError(
            f"{path} is not a .pt2 file from torch.export.save, or is damaged "
            f"({type(error).__name__}: {error!s:.100})"
        ) from error


def _expressions(value: Any) -> Iterator[str]:
    """Yields the symbolic sizes anywhere in a JSON value."""
    waiting = [value]
    while waiting:
        if isinstance(value := waiting.pop(), dict):
            yield from [value["expr_str"]] if "expr_str" in value else []
            waiting.extend(value.values())
        elif isinstance(value, list):
            waiting.extend(value)


def _check_expression(path: Path, text: str) -> None:
    """Refuses a size or a guard that is more than arithmetic. Torch would evaluate it."""
    check_limit(f"an expression in {path}", len(text), "characters", MAX_EXPRESSION)
    for node in ast.walk(ast.parse(text, mode="eval")):
        name = getattr(node, "id", "") or getattr(node, "attr", "")
        if name.startswith("__") or (isinstance(node, ast.Name) and name in FORBIDDEN_NAMES):
            raise code_error(path, f"the expression {text!r:.60}")


def _program(path: Path, module: Any, tensors: dict[str, Any]) -> Program:
    program, graph, operands = Program(trusted=False), module["graph"], []
    for given, spec in zip(graph["inputs"], module["signature"]["input_specs"], strict=True):
        ((kind, details),), operand = spec.items(), _argument(given)
        if kind == "user_input" and isinstance(operand, Ref):
            program.inputs[operand.name] = _input(graph["tensor_values"][operand.name])
        elif kind in ("parameter", "buffer", "tensor_constant"):
            program.stored[operand.name] = tensors[details[f"{kind}_name"]]
        elif kind not in ("user_input", "constant_input"):
            raise BitdialError(f"{path} has an input of the kind {kind!r:.40}; export the model without it")
        operands.append(operand)
    buffers = {
        each["buffer"]["buffer_name"]: each["buffer"]["arg"]["name"]
        for each in module["signature"]["input_specs"]
        if "buffer" in each
    }
    results = []
    for result, spec in zip(
        _add_graph(path, program, graph, "", operands), module["signature"]["output_specs"], strict=True
    ):
        if "user_output" in spec:
            results.append(result)
        elif "buffer_mutation" in spec:
            state = {"self": Ref(buffers[spec["buffer_mutation"]["buffer_name"]]), "src": result}
            program.steps.append(
                Step(f"{result.name}.kept", "copy_", torch.ops.aten.copy_.default, state, writes=True)
            )
    program.set_outputs(results)
    return program


def _input(meta: Any) -> Argument:
    dynamic = tuple("as_expr" in size for size in meta["sizes"])
    shape = (size["as_expr"]["hint"] if "as_expr" in size else size for size in meta["sizes"])
    return Argument(DTYPES[meta["dtype"]], tuple(operator.index(size["as_int"]) for size in shape), dynamic)


def _add_graph(path: Path, program: Program, graph: Any, prefix: str, operands: Sequence[Any]) -> list[Any]:
    """Adds a graph's steps, with a prefix to their names, and returns its results."""
    given = zip(map(_argument, graph["inputs"]), operands, strict=True)
    values = {each.name: operand for each, operand in given if isinstance(each, Ref)}

    def resolved(argument: Any) -> Any:
        return pytree.tree_map_only(Ref, lambda each: values[each.name], _argument(argument))

    for index, node in enumerate(graph["nodes"]):
        op, target = _operator(path, node["target"])
        modules, results = _modules(node), list(map(_argument, node["outputs"]))
        inputs = [(each["name"], resolved(each["arg"])) for each in node["inputs"]]
        name = f"{prefix}{op}.{index}"
        if op in WRAPPERS:
            place, inner = next(
                (at, each["arg"]) for at, each in enumerate(node["inputs"]) if "as_graph" in each["arg"]
            )
            found = _add_graph(
                path,
                program,
                inner["as_graph"]["graph"],
                f"{name}.",
                [each for _, each in inputs[place + 1 :]],
            )
            values |= {each.name: value for each, value in zip(results, found, strict=True) if each}
            continue
        is_operator = isinstance(target, torch._ops.OpOverload)
        arguments = {
            key if key and (is_operator or not target) else str(at): value
            for at, (key, value) in enumerate(inputs)
        }
        if op.lstrip("_").startswith(("assert", "sym_constrain")):
            continue
        writes = target._schema.is_mutable if is_operator else op.endswith("_") or not results
        whole = results[0] if len(results) == 1 else results
        name = prefix + whole.name if isinstance(whole, Ref) else name
        program.steps.append(Step(name, op, target, arguments, modules, writes))
        values |= _named_results(program, whole, name, prefix, modules)
    return list(map(resolved, graph["outputs"]))


def _named_results(
    program: Program, results: Any, name: str, prefix: str, modules: tuple[ModuleCall, ...]
) -> dict[str, Ref]:
    """Returns the values that the step `name` makes, adding a step for each if there are several."""
    if isinstance(results, Ref):
        return {results.name: Ref(name)}
    values: dict[str, Ref] = {}
    for index, item in enumerate(results or ()):
        part = prefix + item.name if isinstance(item, Ref) else f"{name}.{index}"
        program.add_item(part, Ref(name), index, modules)
        values |= _named_results(program, item, part, prefix, modules)
    return values


def _operator(path: Path, name: str) -> tuple[str, Any]:
    """Returns a target's short name, and the operator if it is one of ATen's or arithmetic on sizes."""
    match name.split("."):
        case ["torch", "ops", "aten", op, overload]:
            target = getattr(getattr(torch.ops.aten, op, None), overload, None)
            # The same names have overloads for TorchScript's lists and strings.
            on_tensors = isinstance(target, torch._ops.OpOverload) and "Tensor" in str(target._schema)
            return op, target if on_tensors else None
        case ["torch", "ops", _, op, *_]:
            return op, None
        case ["_operator", "getitem"]:
            return "getitem", operator.getitem
        case ["_operator" | "math", op]:
            return op, ON_SIZES.get(op)
        case ["torch", op] if op.startswith("sym_"):
            return op, ON_SIZES.get(op)
    raise code_error(path, f"a call of {name!r:.60}")


def _modules(node: Any) -> tuple[ModuleCall, ...]:
    entries = (each.split(",") for each in node["metadata"].get("nn_module_stack", "").split(";"))
    return tuple((entry[0], entry[1], entry[2]) for entry in entries if len(entry) == 3)


def _argument(argument: Any) -> Any:
    """Decodes an argument, which is a dictionary from its kind to its contents."""
    ((kind, value),) = argument.items()
    match kind.removeprefix("as_"):
        case plain if plain in PLAIN:
            return value
        case "float":
            return float(value)  # Infinity is written as text.
        case "floats":
            return list(map(float, value))
        case "name":
            return Ref(str(value))
        case "tensor":
            return Ref(str(value["name"]))
        case "tensors":
            return [Ref(str(each["name"])) for each in value]
        case "sym_int" | "sym_bool" | "sym_float" | "optional_tensor":
            return _argument(value)
        case "sym_ints" | "sym_bools" | "sym_floats" | "optional_tensors":
            return list(map(_argument, value))
        case "scalar_type":
            return DTYPES[value]
        case "memory_format":
            return MEMORY_FORMATS[value]
        case "layout":
            return torch.strided
        case "device":
            return torch.device("cpu")
    return None  # Only operators that are refused take the other kinds.
