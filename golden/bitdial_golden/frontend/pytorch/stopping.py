"""Makes a module stop once the submodules that the user names have run, so that the rest is never traced."""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils import _pytree as pytree

from bitdial_spec.errors import BitdialError


class _Finished(BaseException):
    """Unwinds `forward`. It is not an `Exception`, so that the user's own handlers let it pass."""


def submodule_paths(module: nn.Module) -> dict[str, nn.Module]:
    return {path: part for path, part in module.named_modules(remove_duplicate=False) if path}


@contextlib.contextmanager
def _restoring_the_tracer() -> Iterator[None]:
    """Takes the submodules that an exception has unwound off the tracer's stack, where it leaves them."""
    mode = get_proxy_mode()
    stack = mode.tracer.module_stack if mode else {}
    depth = len(stack)
    yield
    while len(stack) > depth:
        stack.popitem()


def stop_after(module: nn.Module, outputs: Sequence[str]) -> None:
    """Changes the module to return these submodules' tensors by name. `path#2` is a second call's result."""
    parts, forward = submodule_paths(module), module.forward
    found: dict[str, dict[str, torch.Tensor]] = {}
    calls: Counter[str] = Counter()

    def capture(path: str, _: nn.Module, __: Any, result: Any) -> None:
        calls[path] += 1
        name = path if calls[path] == 1 else f"{path}#{calls[path]}"
        if name in outputs:
            leaves = pytree.tree_leaves_with_path(result)
            # A copy, because the next operator may work in place.
            found[name] = {
                name + pytree.keystr(at): x.clone() for at, x in leaves if isinstance(x, torch.Tensor)
            }
        if len(found) == len(outputs):
            raise _Finished

    @functools.wraps(forward)
    def until_found(*inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        with _restoring_the_tracer(), contextlib.suppress(_Finished):
            calls.clear()
            found.clear()
            forward(*inputs)
        if missing := [name for name in outputs if not found.get(name)]:
            raise BitdialError(f"the submodule {missing[0]!r} is never called, or returns no tensor")
        return {name: tensor for each in outputs for name, tensor in found.pop(each).items()}

    for path in {name.partition("#")[0] for name in outputs}:
        parts[path].register_forward_hook(functools.partial(capture, path))
    module.forward = until_found
