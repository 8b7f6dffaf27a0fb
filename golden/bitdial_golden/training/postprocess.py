"""The host's post-processing in PyTorch, so that a loss can be taken on what the source model returns."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from bitdial_spec.host.operations import Numbers
from bitdial_spec.model.boundary import Boundary, Step

_OPERATIONS: dict[str, Callable[[Sequence[Tensor], Numbers], Tensor]] = {
    "where": lambda x, _: torch.where(x[0] != 0, x[1], x[2]),
    "softplus": lambda x, _: torch.nn.functional.softplus(x[0]),
    "reshape": lambda x, shape: x[0].reshape(shape),
    "transpose": lambda x, order: x[0].permute(order),
    "concat": lambda x, axis: torch.cat(list(x), axis[0]),
    "take": lambda x, numbers: x[0].movedim(numbers[0], 0)[list(numbers[1:])].movedim(0, numbers[0]),
    "softmax": lambda x, axes: (x[0] - x[0].logsumexp(axes, True)).exp(),
    "log_softmax": lambda x, axes: x[0] - x[0].logsumexp(axes, True),
    "sum": lambda x, axes: x[0].sum(axes, True),
    "mean": lambda x, axes: x[0].mean(axes, True),
    "max": lambda x, axes: x[0].amax(axes, True),
    "argmax": lambda x, axis: x[0].argmax(axis[0], True),
    "cumsum": lambda x, axis: x[0].cumsum(axis[0]),
    "argsort": lambda x, axis: x[0].argsort(dim=axis[0], stable=True),
    "take_along": lambda x, axis: x[0].take_along_dim(x[1].long(), axis[0]),
    "matmul": lambda x, _: x[0] @ x[1],
    "lookup": lambda x, _: x[0][x[1].long()],
}
"""Any operation that is not listed here is the PyTorch function of the same name."""


def compute(op: str, operands: Sequence[Tensor], numbers: Numbers = ()) -> Tensor:
    """Does what `bitdial_spec.host.operations.compute` does, with gradients."""
    return (
        _OPERATIONS[op](operands, numbers) if op in _OPERATIONS else getattr(torch, op)(*operands)
    ).float()


def postprocess(
    boundary: Boundary, tensors: Mapping[str, Tensor], logits: bool = False
) -> tuple[Tensor, ...]:
    """Returns the source model's results as float32, given the core's output tensors.

    With `logits`, a final softmax is replaced by a log-softmax, which is what cross-entropy needs.
    """
    outputs = {port.tensor: tensors[port.tensor] for port in boundary.outputs}
    device = next(iter(outputs.values())).device
    constants = {name: torch.tensor(array, device=device) for name, array in boundary.constants.items()}
    final = _final_softmax(boundary) if logits else None

    def one_sample(given: dict[str, Tensor]) -> tuple[Tensor, ...]:
        values = constants | given
        for step in boundary.tail:
            op = "log_softmax" if step is final else step.op
            values[step.target] = compute(op, [values[name] for name in step.sources], step.numbers)
        return tuple(values[result.value].reshape(result.shape) for result in boundary.results)

    return tuple(
        stack.movedim(0, result.batch_axis).flatten(result.batch_axis, result.batch_axis + 1)
        for stack, result in zip(torch.vmap(one_sample)(outputs), boundary.results, strict=True)
    )


def _final_softmax(boundary: Boundary) -> Step | None:
    """Returns the softmax that produces the first result, or None. Later changes of layout are ignored."""
    name = boundary.results[0].value
    for step in reversed(boundary.tail):
        if step.target == name:
            if step.op not in ("reshape", "transpose"):
                return step if step.op == "softmax" else None
            name = step.sources[0]
    return None
