"""The integer reference: computes in PyTorch, bit for bit, what `bitdial_spec.layers` describes.

The core is tested against this package, so it shares no arithmetic with the compiler or the float graph.
"""

import functools
import itertools
import math
from collections.abc import Collection, Mapping
from typing import Any, assert_never

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from bitdial_spec import host
from bitdial_spec.errors import BitdialError
from bitdial_spec.layers import (
    CHANNEL_TABLES,
    FIXED_BITS,
    FRACTION_BITS,
    AveragePool,
    Conv,
    Divide,
    Exp,
    Finish,
    Gate,
    Gather,
    Interpolate,
    Layer,
    MatMul,
    MaxPool,
    Norm,
    Permute,
    Product,
    Transpose,
    sources,
)
from bitdial_spec.model import Bits, QuantizedModel
from bitdial_spec.model.cascades import Cascade, route

from ..im2col import windows
from .convolution import TruncatedConv
from .rows import row_codes
from .sequences import interpolated_sums, matmul_sums

STEP_ELEMENTS = 1 << 18
"""Samples run in groups whose largest tensor has about this many elements, so the work stays in cache."""

Codes = dict[str, NDArray[Any]]


def run(model: QuantizedModel, x: object, bits: Bits) -> host.Results:
    """Returns what a device would return for the user's `x`."""
    outputs = {port.tensor for port in model.boundary.outputs}
    return host.decode_outputs(model, run_codes(model, host.encode_inputs(model, x), bits, outputs))


def run_codes(
    model: QuantizedModel,
    codes: Mapping[str, NDArray[Any]],
    bits: Bits,
    keep: Collection[str] | None = None,
) -> Codes:
    """Runs the model on its inputs' codes, and returns the codes of the tensors named in `keep`.

    If `keep` is None, it returns every tensor. Each array is (N, H, W, C).
    """
    return reference_at(model, bits).run(codes, keep)


def reference_at(model: QuantizedModel, bits: Bits) -> Reference | CascadeReference:
    """Returns a reference that can run the model at `bits` any number of times."""
    cascade = model.cascade(bits)
    return CascadeReference(model, cascade) if cascade else Reference(model, bits)


class CascadeReference:
    """Runs a cascade.

    A device stops at the first exit that is confident. This computes the scores at every exit of a pass, and
    then takes the first that are confident, which gives the same answer.
    """

    def __init__(self, model: QuantizedModel, cascade: Cascade) -> None:
        self._model, self._output = model, model.class_scores()
        self._passes = []
        for checks in cascade.passes:
            exits = route(checks)
            reference = Reference(model.headed(exits), model.headed_widths(checks[0].bits, exits))
            names = [self._output if each.exit is None else model.exits[each.exit].scores for each in checks]
            self._passes.append((reference, dict(zip(names, checks, strict=True))))

    def run(self, codes: Mapping[str, NDArray[Any]], keep: Collection[str] | None = None) -> Codes:
        """Returns only the output, whatever `keep` says: no other tensor has a value for every sample."""
        return {self._output: self.answer(codes)[0]}

    def answer(self, codes: Mapping[str, NDArray[Any]]) -> tuple[NDArray[Any], NDArray[np.int64]]:
        """Returns the output's codes, and for each sample the index of the check that answered it."""
        tensor, count = self._model.tensors[self._output], len(next(iter(codes.values()), ()))
        scores = np.empty((count, *tensor.shape), tensor.dtype)
        answered, index = np.full(count, -1), itertools.count()
        for reference, checks in self._passes:
            samples = np.flatnonzero(answered < 0)
            found = reference.run({name: array[samples] for name, array in codes.items()}, checks)
            for name, check in checks.items():
                best, second = torch.from_numpy(found[name]).flatten(1).double().topk(2).values.T.numpy()
                sure = ((best - second) * tensor.scale >= check.margin) & (answered[samples] < 0)
                scores[samples[sure]], answered[samples[sure]] = found[name][sure], next(index)
        return scores, answered


class Reference:
    """Runs a model at fixed bit widths. It unpacks the weights once, for any number of runs."""

    def __init__(self, model: QuantizedModel, bits: Bits) -> None:
        self._model = model
        widths = model.widths(bits)
        self._convs = {conv.name: TruncatedConv(conv, widths[conv.name]) for conv in model.convs}

    def run(self, codes: Mapping[str, NDArray[Any]], keep: Collection[str] | None = None) -> Codes:
        """Returns the codes of the tensors named in `keep`, or of all tensors if that is None."""
        tensors = self._model.tensors
        count = self._count_samples(codes)
        results: Codes = {}
        for name in tensors if keep is None else keep:
            if name not in tensors:
                raise BitdialError(f"the model has no tensor named {name!r}")
            results[name] = np.empty((count, *tensors[name].shape), tensors[name].dtype)
        step = max(1, STEP_ELEMENTS // max(math.prod(tensor.shape) for tensor in tensors.values()))
        last_reader = {name: layer for layer in self._model.layers for name in sources(layer)}
        with torch.inference_mode(), torch.autocast("cpu", enabled=False):
            for start in range(0, count, step):
                samples = slice(start, min(start + step, count))
                live = {name: torch.from_numpy(array[samples].copy()) for name, array in codes.items()}
                for name, tensor in tensors.items():
                    if tensor.constant is not None:
                        live[name] = torch.tensor(tensor.constant).expand(samples.stop - start, *tensor.shape)
                for layer in self._model.layers:
                    live[layer.target] = self._apply(layer, live)
                    for name in set(sources(layer)):
                        if last_reader[name] is layer and name not in results:
                            del live[name]
                for name, result in results.items():
                    result[samples] = live[name].numpy()
        return results

    def _count_samples(self, codes: Mapping[str, NDArray[Any]]) -> int:
        """Checks that `codes` holds exactly the model's inputs, and returns the batch size."""
        written = {layer.target for layer in self._model.layers}
        needed = {
            name: tensor
            for name, tensor in self._model.tensors.items()
            if name not in written and tensor.constant is None
        }
        if set(codes) != set(needed):
            raise BitdialError(f"the model's inputs are {sorted(needed)}, not {sorted(codes)}")
        count = len(next(iter(codes.values())))
        for name, array in codes.items():
            shape, dtype = (count, *needed[name].shape), np.dtype(needed[name].dtype)
            if array.dtype != dtype or array.shape != shape:
                raise BitdialError(
                    f"{name!r} needs {dtype} codes of shape {shape}, not {array.dtype} {array.shape}"
                )
        return count

    def _apply(self, layer: Layer, live: dict[str, torch.Tensor]) -> torch.Tensor:
        """Returns the codes of a layer's target, given those of the `live` tensors."""
        tensors = self._model.tensors
        target = tensors[layer.target]

        def centred(name: str) -> torch.Tensor:
            return live[name].int() - tensors[name].zero_point

        match layer:
            case Conv():
                conv, zero_point = self._convs[layer.name], tensors[layer.source].zero_point
                x = live[layer.source].to(conv.dtype)
                sums = conv.sums(windows(x, layer.window, target.shape, zero_point))
                fixed = _scale(sums, conv.multiplier, conv.shift)
            case MaxPool():
                patches = windows(live[layer.source], layer.window, target.shape, -128)
                rows = functools.reduce(torch.maximum, patches.unbind(3))
                sums = (
                    functools.reduce(torch.maximum, rows.unbind(3)).int() - tensors[layer.source].zero_point
                )
                fixed = _scale(sums, layer.factor.multiplier, layer.factor.shift)
            case AveragePool():
                sums = windows(centred(layer.source).double(), layer.window, target.shape, 0).sum((3, 4))
                # Each position takes the factor for its own divisor.
                divisors, index = np.unique(
                    np.outer(layer.row_divisors, layer.column_divisors), return_inverse=True
                )
                factors = [layer.factors[divisor] for divisor in divisors.tolist()]
                table = np.array([(factor.multiplier, factor.shift) for factor in factors])
                table = table[index.reshape(*target.shape[:2], 1)]
                fixed = _scale(sums, table[..., 0], table[..., 1])
            case Gate():
                sums = centred(layer.source) * (2 * centred(layer.gate))
                fixed = _scale(sums, *layer.factors)
            case MatMul():
                sums = matmul_sums(layer, live[layer.source], centred(layer.other))
                fixed = _scale(sums, layer.factor.multiplier, layer.factor.shift)
            case Interpolate():
                sums = interpolated_sums(layer, centred(layer.source))
                fixed = _scale(sums, layer.factor.multiplier, layer.factor.shift)
            case Permute():
                pixels = live[layer.source].flatten(1, 2)
                moved = pixels if layer.index is None else pixels[:, torch.tensor(layer.index)]
                return moved.reshape(-1, *target.shape)
            case Transpose():
                return live[layer.source].transpose(2, 3).contiguous()
            case Norm() | Exp() | Divide() | Product():
                return row_codes(layer, tensors, live)
            case Gather():
                return self._gather(layer, live)
            case _:
                assert_never(layer)
        if residual := layer.finish.residual:
            if tensors[residual.source].int16:
                addend = (live[residual.source].long() * residual.multiplier >> 8).int()
            else:
                addend = centred(residual.source).mul_(residual.multiplier)
            fixed.unflatten(1, (-1, addend.shape[1])).add_(addend[:, None])
        if target.wide:
            return fixed
        if target.int16:
            low, high = 256 * layer.finish.low, 256 * layer.finish.high + 255
            return fixed.add_(8).bitwise_right_shift_(4).clamp_(low, high).to(torch.int16)
        choice = self._convs[layer.name].multiplier % CHANNEL_TABLES if layer.finish.by_channel else 0
        return _round(fixed, layer.finish, choice)

    def _gather(self, layer: Gather, live: dict[str, torch.Tensor]) -> torch.Tensor:
        target = self._model.tensors[layer.target]
        count = len(next(iter(live.values())))
        codes = torch.full(
            (count, *target.shape), target.zero_point, dtype=torch.int16 if target.int16 else torch.int8
        )
        for part in layer.parts:
            x, covered = live[part.source], []
            for axis, index in enumerate(part.indices, 1):
                covered.append(np.flatnonzero(index >= 0))
                x = x.index_select(axis, torch.from_numpy(index[covered[-1]]))
            if not target.int16:
                sums = x.int() - self._model.tensors[part.source].zero_point
                fixed = _scale(sums, part.factor.multiplier, part.factor.shift)
                x = _round(fixed, Finish(zero_point=target.zero_point))
            rows, columns, channels = map(torch.from_numpy, np.ix_(*covered))
            codes[:, rows, columns, channels] = x
        return codes


def _scale(sums: torch.Tensor, multiplier: ArrayLike, shift: ArrayLike) -> torch.Tensor:
    """Multiplies sums by their factors, and returns the saturated fixed-point values as int32.

    It may overwrite `sums`. float64 holds a 32-bit sum times a 16-bit multiplier exactly, and unlike int64 it
    has vector instructions.
    """
    factor = torch.as_tensor(
        np.ldexp(np.asarray(multiplier, np.float64), FRACTION_BITS - np.asarray(shift, np.int32))
    )
    limit = 1 << (FIXED_BITS - 1)
    return sums.double().mul_(factor).floor_().clamp_(-limit, limit - 1).int()


def _round(fixed: torch.Tensor, finish: Finish, table: ArrayLike = 0) -> torch.Tensor:
    """Rounds fixed-point values to int8 codes, clamps them and applies any lookup table.

    `table` is the number of each channel's lookup table. `fixed` is overwritten.
    """
    fixed.add_((1 << (FRACTION_BITS - 1)) + (finish.zero_point << FRACTION_BITS))
    codes = fixed.bitwise_right_shift_(FRACTION_BITS).clamp_(finish.low, finish.high)
    if finish.lookup is None:
        return codes.to(torch.int8)
    codes.add_(torch.as_tensor(256 * np.asarray(table, np.int32) + 128))
    return torch.tensor(finish.lookup).flatten().index_select(0, codes.flatten()).view(codes.shape)
