"""Finds which arguments of a module's `forward` the user's data is for."""

import copy
import inspect
import types
from collections.abc import Collection, Sequence
from typing import Any

from torch import nn


def argument_names(module: nn.Module, given: Collection[object]) -> list[str]:
    """Returns the names of the required arguments, and of the optional ones that are among `given`."""
    return [
        parameter.name
        for parameter in inspect.signature(module.forward).parameters.values()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if parameter.name in given
        or (parameter.default is parameter.empty and parameter.kind != parameter.KEYWORD_ONLY)
    ]


def taking_only(module: nn.Module, names: Sequence[str]) -> nn.Module:
    """Returns a module that takes these arguments by position. It shares everything with the original."""
    leading = list(inspect.signature(module.forward).parameters.values())[: len(names)]
    if [each.name for each in leading if each.kind != each.KEYWORD_ONLY] == list(names):
        return module

    def forward(self: nn.Module, *values: Any) -> Any:
        return type(self).forward(self, **dict(zip(names, values, strict=True)))

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    vars(forward)["__signature__"] = inspect.Signature(inspect.Parameter(n, kind) for n in ("self", *names))  # type: ignore[arg-type]
    adapted = copy.copy(getattr(module, "_orig_mod", module))  # Unwraps torch.compile.
    adapted.forward = types.MethodType(forward, adapted)
    return adapted
