"""A module that runs a `Program` step by step, so that it can be traced and checked like any other module.

No code is generated from the program, and a step is run only if its operator is known only to compute.
"""

import operator
import re
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch.utils import _pytree as pytree

from ..file_batches import for_one_sample
from ..ir import UNKNOWN_OPERATOR
from . import pt2e
from .aten import OPERATORS
from .program import ModuleCall, Program, Ref, Step
from .tracing import first_line

ON_SIZES = {
    function.__name__: function
    for function in (
        *(operator.add, operator.sub, operator.mul, operator.truediv, operator.floordiv, operator.mod),
        *(operator.neg, operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge),
        *(torch.sym_float, torch.sym_int, torch.sym_max, torch.sym_min, torch.sym_not),
    )
}
"""The arithmetic that a program does on its dynamic sizes."""
OF_SHAPES = frozenset("sym_size sym_numel zeros_like ones_like full_like empty_like".split())
"""Operators that read only the shape of a tensor."""
ON_CONSTANTS = frozenset(
    """arange linspace zeros ones full eye empty scalar_tensor meshgrid tril triu weight_norm einsum outer
    diag embedding index_put prod var std any all item local_scalar_dense""".split()
)
"""Besides those that can be imported, the operators that a file may apply to its constants."""
TAKE_SIZES = frozenset("view reshape unsafe_view expand".split())
MAX_SIZE = 1 << 62


class Origin(NamedTuple):
    """The step that a traced node comes from."""

    name: str
    op: str
    modules: tuple[ModuleCall, ...]


@torch.library.custom_op("bitdial::stand_in", mutates_args=())
def stand_in(operands: list[torch.Tensor], reason: str) -> torch.Tensor:
    """Takes the place of a step that cannot be run, so that tracing goes on and all of them are reported.

    The reason is empty if the step only reads another stand-in.
    """
    raise RuntimeError(reason)


stand_in.register_fake(lambda operands, reason: torch.empty(1))


class Replay(nn.Module):
    """Returns a program's outputs by name. It is in evaluation mode, in float32 and on the CPU."""

    def __init__(self, program: Program, batch: int | str) -> None:
        """`batch` is the batch size that is built into the program, if it is a number."""
        super().__init__()
        self._read = lambda: program  # Hidden in a function, so that tracing does not search it for tensors.
        self._batch, self._buffer_names = batch, {}
        by_identity: dict[int, str] = {}
        for name, value in program.stored.items():
            if isinstance(value, torch.Tensor):
                if id(value) not in by_identity:
                    by_identity[id(value)] = re.sub(r"[^A-Za-z0-9]", "_", name[:100]) + f"_{len(by_identity)}"
                    copy = value.detach().to("cpu", _normalized(value.dtype), copy=True)
                    self.register_buffer(by_identity[id(value)], copy)
                self._buffer_names[name] = by_identity[id(value)]

    def forward(self, *inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        program = self._read()
        values = {name: getattr(self, buffer) for name, buffer in self._buffer_names.items()}
        values |= zip(program.inputs, inputs, strict=True)
        variable, failed = set(program.inputs), set[str]()
        lost_writes: dict[str, torch.Tensor] = {}
        last_reader = {name: step for step in program.steps for name in step.reads}
        wanted, results = set(program.outputs.values()), {}
        for step in program.steps:
            reads, op = step.reads, step.op.strip("_")
            is_variable = op not in OF_SHAPES and not variable.isdisjoint(reads)
            reason = None if _may_run(step, is_variable, program.trusted) else UNKNOWN_OPERATOR
            reason = pt2e.NOT_STATIC if pt2e.is_other_quantization(op) else reason
            if not failed.isdisjoint(reads):
                reason = reason or ""
            with fx.traceback.annotate({"origin": Origin(step.name, op, step.modules)}):
                if reason is None:
                    try:
                        values[step.name] = self._run(step, values, len(inputs[0]))
                    except Exception as error:  # Torch's operators fail in many ways.
                        reason = self._explained(error)
                if reason is not None:
                    operands = [values[name] for name in reads if isinstance(values.get(name), torch.Tensor)]
                    values[step.name] = stand_in(operands, reason)
                    failed.add(step.name)
                    lost_writes |= {step.name: values[step.name]} if step.writes else {}
                if program.is_cut and step.name in wanted:  # A later step may write to it.
                    results[step.name] = pytree.tree_map_only(torch.Tensor, torch.clone, values[step.name])
            if is_variable:
                variable.add(step.name)
            for name in set(reads) - wanted:
                if last_reader[name] is step:
                    values.pop(name, None)
        values |= results
        return {name: values[value] for name, value in program.outputs.items()} | lost_writes

    def _run(self, step: Step, values: dict[str, Any], count: int) -> Any:
        op = step.op.strip("_")
        arguments = pytree.tree_map(
            lambda each: values[each.name] if isinstance(each, Ref) else _normalized(each), step.arguments
        )
        if op in pt2e.OPERATORS:
            return pt2e.call(op, arguments)
        if step.target is operator.getitem:
            whole, index = arguments.values()
            return list(whole)[index] if isinstance(whole, list | tuple) else whole[int(index)]
        if not isinstance(step.target, torch._ops.OpOverload):
            if not all(isinstance(each, int | float) and abs(each) < MAX_SIZE for each in arguments.values()):
                raise ValueError("it computes with something other than sizes")
            return step.target(*arguments.values())
        arguments |= dict.fromkeys(arguments.keys() & {"train", "training"}, False)
        if op in TAKE_SIZES and count == 1:
            source, sizes, *_ = arguments
            if isinstance(arguments[sizes], list):
                arguments[sizes] = for_one_sample(arguments[sizes], arguments[source].shape, self._batch)
        if op in ("view", "unsafe_view") and "size" in arguments:  # The source may have had other strides.
            return torch.ops.aten.reshape.default(*arguments.values())
        schema = step.target._schema.arguments
        positional = [arguments.pop(each.name, each.default_value) for each in schema if not each.kwarg_only]
        return step.target(*positional, **arguments)

    def _explained(self, error: Exception) -> str:
        fixed = isinstance(self._batch, int) and self._batch > 1
        remedy = "; export the model with a batch of 1, or with a dynamic one" * fixed
        return f"it fails on one sample ({first_line(error):.200}){remedy}"


def _may_run(step: Step, is_variable: bool, trusted: bool) -> bool:
    op, target = step.op.strip("_"), step.target
    if op in pt2e.OPERATORS or target is operator.getitem or (target and target is ON_SIZES.get(step.op)):
        return True
    if not isinstance(target, torch._ops.OpOverload) or torch.Tag.nondeterministic_seeded in target.tags:
        return isinstance(target, torch._ops.OpOverload) and op in OPERATORS
    if op in OPERATORS or op in OF_SHAPES:
        return True
    return not is_variable and (trusted or op in ON_CONSTANTS)


def _normalized(argument: Any) -> Any:
    """Returns float32 for any floating-point type, the CPU for any device, and anything else unchanged."""
    if isinstance(argument, torch.dtype) and argument.is_floating_point:
        return torch.float32
    return torch.device("cpu") if isinstance(argument, torch.device) else argument
