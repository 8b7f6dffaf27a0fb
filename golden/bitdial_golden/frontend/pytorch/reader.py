"""Reads a PyTorch model into the primitives of `ir`: a module, an exported program or a PT2E graph.

Each is traced for one sample by `torch.export`. A program is first wrapped as a module, in `replay`.
"""

import contextlib
import itertools
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.export import ExportedProgram

from bitdial_spec.errors import BitdialError
from bitdial_spec.host.operations import Array
from bitdial_spec.limits import MAX_LAYERS, MAX_NODES, MAX_SOURCE_ELEMENTS, MAX_WEIGHTS, check_limit

from ..batch_axis import MAX_SAMPLES, OutputLayout, mixing_error, output_layouts, trial_batch, trial_sizes
from ..cutting import check_names
from ..file_batches import batch_sizes, is_complete, sample_shape, with_layouts
from ..ir import Network, Node
from .convert import convert, operand, user_type
from .program import Program, from_graph, is_exported
from .replay import Replay
from .stopping import stop_after, submodule_paths
from .tracing import Runnable, private_copy


def read_pytorch(
    source: nn.Module | ExportedProgram, example: Sequence[Any] | None, outputs: Sequence[str]
) -> Network:
    if isinstance(source, ExportedProgram) or is_exported(source):
        return read_program(_as_program(source), example, outputs)
    if not example:
        raise BitdialError("a PyTorch module needs calibration data, which also gives the shape of its input")
    _check_limits(source, example)
    module, samples = private_copy(source), tuple(map(_first_sample, example))
    if any(isinstance(part, nn.Embedding) for part in module.modules()):
        # Zeros stand for a shape alone. If the module wants floats after all, `run_once` goes back to them.
        samples = tuple(sample if sample.any() else sample.long() for sample in samples)
    paths = submodule_paths(module)
    stops = bool(outputs) and all(name.partition("#")[0] in paths for name in outputs)
    if stops:
        stop_after(module, outputs)
    runnable = Runnable(module, names_outputs=stops)
    with _inference():
        if not all(sample.is_floating_point() for sample in samples):
            samples, _ = runnable.run_once(samples)
        if stops or not outputs:
            return _read(runnable, samples)
        try:
            traced = runnable.trace(samples)
        except BitdialError:  # Then only a submodule's name can be meant.
            check_names((name.partition("#")[0] for name in outputs), paths, "submodule")
            raise
    return read_program(_as_program(traced), example, outputs)


def read_program(program: Program, example: Sequence[Any] | None, outputs: Sequence[str]) -> Network:
    program = program.cut(outputs)
    if example is not None and len(example) < len(program.inputs):
        names = ", ".join(program.inputs)
        raise BitdialError(
            f"the program has {len(program.inputs)} inputs ({names}), but the data has {len(example)}"
        )
    program.check_limits()
    if not program.inputs or not program.outputs:
        raise BitdialError("none of the model's outputs depends on its inputs")
    samples = []
    for (name, declared), given in zip(
        program.inputs.items(), example or itertools.repeat(None), strict=False
    ):
        if not declared.shape or min(declared.shape) < 1:
            raise BitdialError(
                f"input {name!r} has shape {declared.shape}, but needs a batch axis and elements"
            )
        sizes = zip(declared.shape, declared.dynamic, strict=True)
        shape = sample_shape(
            name, ["" if free and given is not None else size for size, free in sizes], given
        )
        check_limit("one sample", math.prod(shape), "elements", MAX_SOURCE_ELEMENTS)
        samples.append(
            torch.zeros(shape, dtype=torch.float32 if declared.dtype.is_floating_point else declared.dtype)
        )
    first = next(iter(program.inputs.values()))
    batch = "" if first.dynamic[0] else first.shape[0]
    runnable = Runnable(Replay(program, batch), names_outputs=True)
    with _inference():
        return _read(
            runnable, tuple(samples), list(program.inputs), batch_sizes(batch, [x.shape for x in samples])
        )


def _as_program(source: Any) -> Program:
    with warnings.catch_warnings(action="ignore"):
        return from_graph(
            source.module(check_guards=False) if isinstance(source, ExportedProgram) else source
        )


@contextlib.contextmanager
def _inference() -> Iterator[None]:
    with torch.no_grad(), warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
        yield


def _read(
    runnable: Runnable,
    samples: tuple[torch.Tensor, ...],
    names: Sequence[str] = (),
    counts: Sequence[int] | None = None,
) -> Network:
    """Traces and converts a module. A program gives its inputs' `names`, and its batch sizes as `counts`."""
    network = convert(runnable.trace(samples), names)
    if not is_complete(network):
        return network  # Lowering reports the refused nodes. The module may be too large to run.
    _, single = runnable.run_once(samples)
    outputs = [
        each._replace(name=name, dtype=user_type(tensor))
        for (name, tensor), each in zip(single.items(), network.outputs, strict=True)
    ]
    network = network._replace(outputs=tuple(outputs))
    if counts is None:
        # A constant with a row for each sample fixes the batch size, which then shows as an output's length.
        lengths = {
            len(tensor) for tensor in single.values() if tensor.ndim and 1 < len(tensor) <= MAX_SAMPLES
        }
        counts = list(dict.fromkeys([*trial_sizes([sample.shape for sample in samples]), *sorted(lengths)]))
    if not (layouts := _batch_layouts(runnable, samples, network, counts)):
        return with_layouts(network, None)  # It has a batch of one built in.
    laid = (
        each._replace(shape=shape, batch_axis=axis)
        for each, (shape, axis) in zip(outputs, layouts, strict=True)
    )
    return network._replace(outputs=tuple(laid))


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


def _batch_layouts(
    runnable: Runnable, samples: tuple[torch.Tensor, ...], network: Network, counts: Sequence[int]
) -> list[OutputLayout] | None:
    """Returns each output's layout, found by running a real batch. A module that mixes samples is refused."""

    def run(batch: Sequence[Array]) -> list[Array]:
        return list(map(operand, runnable.run(list(map(torch.from_numpy, batch))).values()))

    constants = [not isinstance(each.value, Node) for each in network.outputs]
    for count in counts:
        try:
            layouts = output_layouts(run, run, [trial_batch(x.numpy(), count) for x in samples], constants)
        except Exception:  # The module does not take a batch of this size.
            continue
        for output, layout in zip(network.outputs, layouts, strict=True):
            if not layout:
                raise mixing_error(f"the module's {output.name}")
        return list(filter(None, layouts))
    return None
