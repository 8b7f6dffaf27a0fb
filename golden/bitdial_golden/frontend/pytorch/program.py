"""An exported program as plain data: the list of calls that a `.pt2` file or a graph is read into."""

import operator
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx, nn
from torch.utils import _pytree as pytree

from bitdial_spec.errors import BitdialError
from bitdial_spec.limits import MAX_LAYERS, MAX_NODES, MAX_WEIGHTS, check_limit

from ..cutting import check_names

WRAPPERS = frozenset(["wrap_with_set_grad_enabled", "wrap_with_autocast"])
"""Operators that run a subgraph under a setting that does not matter here. The subgraph takes their place."""
WEIGHTED = ("conv", "linear", "addmm")

ModuleCall = tuple[str, str, str]
"""A key that differs from call to call, the module's path, and the name of its class."""


@dataclass(frozen=True)
class Ref:
    """Stands for the value of that name."""

    name: str


@dataclass(frozen=True)
class Step:
    name: str
    op: str
    """The operator's name without its namespace, as in `relu_`."""
    target: Any
    """An operator of torch or a function of Python's `operator`, or None if there is no such thing here."""
    arguments: dict[str, Any]
    """By name, in the operator's order."""
    modules: tuple[ModuleCall, ...] = ()
    """The modules that it was called within, outermost first."""
    writes: bool = False
    """Whether it may change one of its arguments."""

    @property
    def reads(self) -> list[str]:
        return [each.name for each in pytree.tree_leaves(self.arguments) if isinstance(each, Ref)]


@dataclass(frozen=True)
class Argument:
    """One of the user's inputs."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    """That of the example that the program was exported with."""
    dynamic: tuple[bool, ...]


@dataclass
class Program:
    trusted: bool
    """Whether it is the caller's own object. A file's operators are run only if they are known."""
    inputs: dict[str, Argument] = field(default_factory=dict)
    stored: dict[str, Any] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    outputs: dict[str, str] = field(default_factory=dict)
    """The name of each output's value, by the output's own name."""
    is_cut: bool = False

    def add_item(self, name: str, whole: Any, index: int, modules: tuple[ModuleCall, ...] = ()) -> None:
        """Adds a step that picks one of several results."""
        self.steps.append(Step(name, "getitem", operator.getitem, {"of": whole, "index": index}, modules))

    def set_outputs(self, results: Sequence[Any]) -> None:
        names = [each.name for each in results if isinstance(each, Ref)]
        self.outputs = {
            f"output[{index}]" if len(names) > 1 else "output": name for index, name in enumerate(names)
        }

    def check_limits(self) -> None:
        check_limit("the program", len(self.steps), "nodes", MAX_NODES)
        weighted = sum(step.op.startswith(WEIGHTED) for step in self.steps)
        check_limit("the program", weighted, "convolutions and linear layers", MAX_LAYERS)
        tensors = {id(each): each.numel() for each in self.stored.values() if isinstance(each, torch.Tensor)}
        check_limit("the program", sum(tensors.values()), "weights", MAX_WEIGHTS)

    def cut(self, outputs: Sequence[str]) -> Program:
        """Returns the part that computes the named modules' or nodes' results, or else its own outputs."""
        results, steps = self.outputs, self.steps
        if outputs:
            known = {
                prefix + step.name: [step.name] for prefix in ("%", "") for step in steps
            } | self._module_results()
            check_names(outputs, known, "module or node")
            results = {
                f"{name}[{index}]" if len(known[name]) > 1 else name: value
                for name in outputs
                for index, value in enumerate(known[name])
            }
            last = max(index for index, step in enumerate(steps) if step.name in results.values())
            steps = steps[: last + 1]
        needed, kept = set(results.values()), []
        for step in reversed(steps):
            if step.writes or step.name in needed:
                needed.update(step.reads)
                kept.append(step)
        inputs = {name: each for name, each in self.inputs.items() if name in needed or not outputs}
        stored = {name: each for name, each in self.stored.items() if name in needed}
        return replace(
            self, inputs=inputs, stored=stored, steps=kept[::-1], outputs=results, is_cut=bool(outputs)
        )

    def _module_results(self) -> dict[str, list[str]]:
        """Returns the values that leave each call of a module. A second call is named `path#2`."""
        readers: dict[str, list[tuple[ModuleCall, ...]]] = {name: [()] for name in self.outputs.values()}
        for step in self.steps:
            for name in step.reads if "assert" not in step.op else ():
                readers.setdefault(name, []).append(step.modules)
        leaving: dict[ModuleCall, list[str]] = {}
        for step in self.steps:
            for call in step.modules:
                if call[1] and any(call not in each for each in readers.get(step.name, [])):
                    leaving.setdefault(call, []).append(step.name)
        counts: Counter[str] = Counter()
        results = {}
        for (_, path, _), names in leaving.items():
            counts[path] += 1
            results[path if counts[path] == 1 else f"{path}#{counts[path]}"] = names
        return results


def is_exported(module: nn.Module) -> bool:
    """Returns whether a module is a graph from `torch.export`, such as `convert_pt2e` returns."""
    nodes = module.graph.nodes if isinstance(module, fx.GraphModule) else ()
    return any(isinstance(node.target, torch._ops.OpOverload) and "val" in node.meta for node in nodes)


def from_graph(module: fx.GraphModule) -> Program:
    program, operands = Program(trusted=True), []
    for node in module.graph.find_nodes(op="placeholder"):
        example = node.meta.get("val")
        if isinstance(example, torch.Tensor):
            shape = tuple(
                size.node.hint if isinstance(size, torch.SymInt) else size for size in example.shape
            )
            dynamic = tuple(isinstance(size, torch.SymInt) for size in example.shape)
            program.inputs[node.name] = Argument(example.dtype, shape, dynamic)
        operands.append(Ref(node.name) if node.name in program.inputs else example)
    program.set_outputs(pytree.tree_leaves(_add_graph(program, module, "", operands)))
    return program


def _add_graph(program: Program, module: fx.GraphModule, prefix: str, operands: Sequence[Any]) -> Any:
    """Adds a graph's steps, with a prefix to their names, and returns its results."""
    values = dict(zip(module.graph.find_nodes(op="placeholder"), operands, strict=True))
    for node in module.graph.nodes:
        name = prefix + node.name
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        op = getattr(node.target, "__name__", "").partition(".")[0]
        stack = node.meta.get("nn_module_stack", {}).items()
        modules = tuple((key, path, str(kind)) for key, (path, kind) in stack)
        if node.op == "get_attr":
            found = operator.attrgetter(node.target)(module)
            program.stored[name] = found
            values[node] = found if isinstance(found, fx.GraphModule) else Ref(name)
        elif node.op == "call_module" and node.users:
            raise BitdialError(
                f"the graph still calls {node.target!r}; if that is an observer, call convert_pt2e first"
            )
        elif op in WRAPPERS:
            place = next(index for index, each in enumerate(args) if isinstance(each, fx.GraphModule))
            values[node] = _add_graph(program, args[place], f"{name}.", args[place + 1 :])
        elif node.op in ("call_function", "call_method"):
            schema = getattr(node.target, "_schema", None)
            names = [each.name for each in schema.arguments] if schema else map(str, range(len(args)))
            arguments = dict(zip(names, args, strict=False)) | kwargs
            writes = bool(schema and schema.is_mutable)
            program.steps.append(Step(name, op or str(node.target), node.target, arguments, modules, writes))
            values[node] = Ref(name)
    return args[0]
