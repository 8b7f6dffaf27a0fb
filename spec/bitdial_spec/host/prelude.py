"""Runs a model's prelude: the embedding lookups and the masks that the host makes from the user's arrays."""

import math
from collections.abc import Sequence

import numpy as np

from ..errors import BitdialError
from ..model.boundary import Input, Prelude, Step
from .arrays import input_values
from .operations import Array, compute_samples

PIECE_ELEMENTS = 1 << 20
"""The most values that are made at once, unless one sample has more."""


def run_prelude(prelude: Prelude, ports: Sequence[Input], arrays: Sequence[Array]) -> list[Array]:
    """Returns a batch for each of `ports`, given one for each of the prelude's arguments."""
    batch = len(arrays[0])
    made = [np.empty((batch, *port.shape), np.float32) for port in ports]
    count = max(1, PIECE_ELEMENTS // sum(math.prod(port.shape) for port in ports))
    for first in range(0, batch, count):
        samples = slice(first, first + count)
        values = {name: array[None] for name, array in prelude.constants.items()}
        for argument, array in zip(prelude.arguments, arrays, strict=True):
            values[argument.name] = input_values(argument, array[samples], first)[:, None]
        for step in prelude.steps:
            operands = [values[name] for name in step.sources]
            if step.op in ("lookup", "take_along"):
                rows = operands[0].shape[1:][step.numbers[0] if step.op == "take_along" else 0]
                _check_ids(prelude, step, operands[1], rows, first)
            with np.errstate(all="ignore"):
                values[step.target] = compute_samples(step.op, operands, step.numbers)
        for port, stack in zip(ports, made, strict=True):
            stack[samples] = values[port.name].reshape(-1, *port.shape)
    return made


def _check_ids(prelude: Prelude, lookup: Step, ids: Array, rows: int, first: int) -> None:
    """Refuses ids that a lookup's table has no row for, and names the inputs that they come from."""
    wrong = np.argwhere(~((ids >= 0) & (ids < rows)))
    if not len(wrong):
        return
    origins = {lookup.sources[1]}
    for step in reversed(prelude.steps):
        if step.target in origins:
            origins.update(step.sources)
    names = " and ".join(repr(each.name) for each in prelude.arguments if each.name in origins)
    raise BitdialError(
        f"input {names} gives the id {ids[tuple(wrong[0])]:.0f} in sample {first + wrong[0][0]}, "
        f"but {lookup.target!r} has only the ids 0 to {rows - 1}"
    )
