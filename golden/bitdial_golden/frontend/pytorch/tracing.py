"""Copies, runs and traces a module. Whatever fails in the user's code or in torch becomes a short error."""

import contextlib
import copy
import io
import logging
import operator
import os
import traceback
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from bitdial_spec.errors import BitdialError
from bitdial_spec.limits import MAX_NODES, check_limit

from .aten import OPERATORS


class Runnable(NamedTuple):
    module: nn.Module
    names_outputs: bool
    """Whether the module returns a dictionary whose keys are the names of its outputs."""

    def run(self, batches: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        """Returns the module's output tensors, each named by its place in the returned structure."""
        outputs = {}
        path: Any
        for path, leaf in pytree.tree_leaves_with_path(self.module(*(batch.clone() for batch in batches))):
            if isinstance(leaf, torch.Tensor):
                first, rest = (path[0].key, path[1:]) if self.names_outputs else ("output", path)
                outputs[first + pytree.keystr(rest)] = leaf
        if not outputs:
            raise TypeError("it returns no tensor")
        return outputs

    def run_once(
        self, samples: tuple[torch.Tensor, ...]
    ) -> tuple[tuple[torch.Tensor, ...], dict[str, torch.Tensor]]:
        """Runs the module, and returns the samples that it accepted and its outputs.

        If it fails on integer samples, they are converted to float and tried again.
        """
        try:
            return samples, self.run(samples)
        except BitdialError:
            raise
        except Exception as error:
            if not all(sample.is_floating_point() for sample in samples):
                return self.run_once(tuple(sample.float() for sample in samples))
            shapes = ", ".join(str(tuple(sample.shape)) for sample in samples)
            raise BitdialError(
                f"the module fails on an input of shape {shapes}: {first_line(error):.300}"
            ) from error

    def trace(self, samples: tuple[torch.Tensor, ...]) -> ExportedProgram:
        try:
            with _silence(), fx.traceback.preserve_node_meta():
                program = torch.export.export(self.module, samples, strict=False)
                check_limit("the traced module", len(program.graph.nodes), "nodes", MAX_NODES)
                # Rewriting in-place operators takes as long as the export, so simple ones are left.
                return (
                    program.run_decompositions({})
                    if any(map(_needs_rewriting, program.graph.nodes))
                    else program
                )
        except BitdialError:
            raise
        except Exception as error:
            self.run_once(samples)  # If the module fails by itself too, that error is clearer.
            raise BitdialError(
                f"torch.export cannot trace the module{_users_line(error)}: {first_line(error):.200}\n"
                "Its control flow and shapes must not depend on the input's values. To import only what "
                "comes before, name submodules with --outputs (in Python, outputs=)."
            ) from None


@contextlib.contextmanager
def _silence() -> Iterator[None]:
    """Holds back torch's log and standard error. A failed trace prints the whole graph to both."""
    before = logging.root.manager.disable
    logging.disable()
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)


def _users_line(error: Exception) -> str:
    """Returns where in the model's own code an error arose, as words that can follow a sentence."""
    ours = tuple(os.path.dirname(file) + os.sep for file in (torch.__file__, __file__))
    frames = [
        each for each in traceback.extract_tb(error.__traceback__) if not each.filename.startswith(ours)
    ]
    frames = [each for each in frames if each.filename != contextlib.__file__ and each.line]
    return f" at {frames[-1].filename}, line {frames[-1].lineno} ({frames[-1].line:.80})" if frames else ""


def first_line(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def private_copy(module: nn.Module) -> nn.Module:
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
        raise BitdialError(f"cannot copy the module: {first_line(error)}") from error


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
