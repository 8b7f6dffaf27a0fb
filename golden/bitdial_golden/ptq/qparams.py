"""Chooses each activation's quantization parameters, a scale and a zero point, from its range."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from bitdial_spec.errors import BitdialError
from bitdial_spec.layers import FIXED_BITS, FRACTION_BITS, RESIDUAL_MULTIPLIER_BITS

from ..graph import Function, FusingLayer, Graph, Layer, QParams, sources
from ..graph.elementwise import Classes, Int16Params
from ..graph.layers import Range, covering_range
from ..graph.products import MatMul
from ..graph.rows import EXP_QPARAMS, Exp
from .masks import Masks

MAX_RESIDUAL_RATIO = ((1 << RESIDUAL_MULTIPLIER_BITS) - 1) / (1 << FRACTION_BITS)
"""The largest ratio of a residual's scale to the sum's scale that the core's multiplier can hold."""
INT32_HEADROOM = 1 << (FIXED_BITS - FRACTION_BITS - 8)
"""How many times larger an int32 tensor's range is than that of an int8 tensor with the same scale."""

SHARING_LOSS = 1.25
"""Tensors share their parameters, so that copying needs no rescaling, if no scale grows by more than this."""


class Argument(NamedTuple):
    """The input of the lookup table that makes the tensor `target`."""

    target: str


Site = str | Argument
"""A place where values are rounded: the name of a tensor, or an `Argument`."""


def sum_site(layer: Layer) -> Site:
    """Returns where a layer's sum is rounded: at its lookup table's input if it has one, or at its target."""
    return Argument(layer.target) if layer.finish.function else layer.target


def is_lone_function(layer: Layer) -> bool:
    """Returns whether a layer only applies a function to each element of its source."""
    return layer.is_identity and bool(layer.finish.function) and not layer.finish.residual


def int32_tensors(graph: Graph) -> set[str]:
    """Returns the outputs that stay int32.

    These are the tensors that no layer reads, and that come from arithmetic with no clamp or activation.
    """
    read = {name for layer in graph.layers for name in sources(layer)}
    return {
        layer.target
        for layer in graph.layers
        if isinstance(layer, FusingLayer) and not _keeps_codes(layer) and layer.target not in graph.int16
        if layer.target not in read and layer.target not in graph.qparams and layer.finish.function is None
        if (layer.finish.low, layer.finish.high) == (-math.inf, math.inf)
    }


def choose_qparams(
    graph: Graph, ranges: Mapping[Site, Range], symmetric: bool = False
) -> dict[Site, QParams]:
    """Returns quantization parameters for every site. Those that the source model fixes are kept.

    The argument of a function with classes is left out, because `class_qparams` covers it.
    A site that is missing from `ranges` gets a range from its sources' ranges, where that is accurate enough.
    For an int32 tensor, the scale is that of an int8 tensor with the same range.
    """
    given: dict[Site, QParams] = dict(graph.qparams.items())
    for layer in graph.layers:
        if layer.finish.function and layer.finish.qparams:
            given[Argument(layer.target)] = layer.finish.qparams
        elif isinstance(layer, Exp):
            given[layer.target] = EXP_QPARAMS
    known = {site: covering_range([each]) for site, each in ranges.items()}
    known.update(Masks(graph).ranges(known).items())
    known |= {site: ((-128 - zero) * scale, (127 - zero) * scale) for site, (scale, zero) in given.items()}
    _infer_missing_ranges(graph, known)
    groups = _group_tensors(graph, known, given)
    centred = {groups[name] for name in _centred_tensors(graph)}
    for group in groups.values():
        group.qparams = group.qparams or _for_range(group.range, symmetric or group in centred)
    for layer in graph.layers:
        site = Argument(layer.target)
        if is_lone_function(layer) and site not in given:
            groups[site] = groups[layer.operands[0]]  # Rounding the source's codes again could only lose.
        elif layer.finish.function and not layer.finish.classes:
            useful = trim_argument(layer.finish.function, known[site], groups[layer.target].chosen)
            groups[site] = _Group(useful, 0, site in given, given.get(site) or _for_range(useful, symmetric))
    _make_room_for_residuals(graph, groups)
    return {
        site: Int16Params(group.chosen.scale / 256, 0) if site in graph.int16 else group.chosen
        for site, group in groups.items()
    }


def class_qparams(classes: Classes) -> list[QParams]:
    """Returns the quantization parameters of each class's argument."""
    return [_for_range(covered, symmetric=False) for covered in classes.ranges]


def limit_argument(layer: Layer, qparams: Mapping[Site, QParams], x: Tensor, *, rounded: bool) -> Tensor:
    """Clips the argument of a layer's activation function, if it has one, to its lookup tables' range.

    The gradient passes straight through the rounding.
    """
    if not layer.finish.function:
        return x
    if classes := layer.finish.classes:
        scale, zero_point = x.new_tensor(class_qparams(classes))[classes.of_channel].T
    else:
        scale, zero_point = x.new_tensor(qparams[Argument(layer.target)])
    steps = (x / scale).clamp_(-128 - zero_point, 127 - zero_point)
    if rounded:
        steps.detach().round_()
    return steps * scale


@dataclass(eq=False)
class _Group:
    """Sites that share one set of quantization parameters."""

    range: Range
    narrowest: float
    """The length of the narrowest range that any member would have had by itself."""
    fixed: bool
    """Whether the source model fixes the parameters."""
    qparams: QParams | None

    @property
    def chosen(self) -> QParams:
        assert self.qparams is not None
        return self.qparams


def _for_range(covered: Range, symmetric: bool) -> QParams:
    """Returns parameters that cover a range. Zero gets an exact code, since padding and ReLU need one."""
    low, high = covered if _span(covered) > 1e-30 else (-1.0, 1.0)
    if symmetric:
        return QParams(max(-low, high) / 127, 0)
    zero = round(-low / (high - low) * 255)
    # Rounding the zero point moves one end out of reach. Stretch the scale to reach it, if that costs at most
    # 1%.
    scale = max(-low / zero if zero else 0, high / (255 - zero) if zero < 255 else 0)
    if scale > 1.01 * (high - low) / 255:
        scale = (high - low) / 255
    return QParams(scale, zero - 128)


def _centred_tensors(graph: Graph) -> set[str]:
    """Returns the tensors whose zero point must be 0."""
    factors = {layer.source for layer in graph.layers if isinstance(layer, MatMul)}
    return factors | graph.int16 | int32_tensors(graph)


def _span(covered: Range) -> float:
    return covered[1] - covered[0]


def _keeps_codes(layer: Layer) -> bool:
    """Returns whether each output is zero or one of the inputs, so that it can keep that input's code."""
    finish = layer.finish
    at_most_relu = finish.low in (-math.inf, 0) and finish.high == math.inf
    return layer.copies_values and at_most_relu and not (finish.residual or finish.function)


def _group_tensors(
    graph: Graph, ranges: Mapping[Site, Range], given: Mapping[Site, QParams]
) -> dict[Site, _Group]:
    """Returns each tensor's group. A layer that only copies joins its target's group with its sources'."""
    copying = [layer for layer in graph.layers if _keeps_codes(layer)]
    used = {name for layer in graph.layers if not _keeps_codes(layer) for name in sources(layer)}
    used |= {port.tensor for port in graph.boundary.inputs} | {port.tensor for port in graph.boundary.outputs}
    groups: dict[Site, _Group] = {
        name: _Group(
            ranges[name], _span(ranges[name]) if name in used else math.inf, name in given, given.get(name)
        )
        for name in graph.shapes
    }
    # A tensor that is only copied needs no more range than the tensors that it is copied into.
    passed_on: dict[str, Range] = {}
    for layer in reversed(copying):
        for name in set(sources(layer)) - used - set(given):
            low, high = passed_on[name] = covering_range(
                [passed_on.get(name, (0, 0)), groups[layer.target].range]
            )
            groups[name].range = max(low, ranges[name][0]), min(high, ranges[name][1])
    # The tensors that must share their parameters are joined first, so that no free choice stands in the way.
    bound = [each for each in copying if each.shares_qparams or each.target in graph.int16]
    bound = [each for each in bound if not isinstance(each, FusingLayer)]
    centred = _centred_tensors(graph)
    for layer in *bound, *(each for each in copying if each.target not in graph.int16):
        names = list(dict.fromkeys(sources(layer)))
        for name in names:
            source, target = groups[name], groups[layer.target]
            both = covering_range([source.range, target.range])
            # A target with a single source gains nothing from a finer scale than that source has.
            narrowest = min(
                source.narrowest,
                max(target.narrowest, _span(source.range)) if len(names) == 1 else target.narrowest,
            )
            kept, dropped = (target, source) if target.fixed else (source, target)
            costly = _span(both) > SHARING_LOSS * narrowest or (kept.fixed and both != kept.range)
            unlike = kept.qparams and kept.qparams.zero_point and any(groups[n] is dropped for n in centred)
            if layer not in bound and (dropped.fixed or costly or unlike):
                continue
            kept.range, kept.narrowest = kept.range if kept.fixed else both, narrowest
            groups.update({site: kept for site, group in groups.items() if group is dropped})
    return groups


def trim_argument(function: Function, covered: Range, output: QParams) -> Range:
    """Returns the range of a function's argument without the ends over which its code hardly changes."""
    x = torch.linspace(*covered, 4097, dtype=torch.float64)
    y = (function(x) / output.scale + output.zero_point).clamp(-128, 127)
    # The points whose code is more than a quarter from that at the low end, and from that at the high end.
    from_low, from_high = ((~((y - end).abs() <= 0.25)).nonzero() for end in (y[0], y[-1]))
    if not len(from_low) or not len(from_high):
        return covered
    first, last = max(int(from_low[0]) - 1, 0), min(int(from_high[-1]) + 1, len(x) - 1)
    return covering_range([(x[first].item(), x[last].item())])


def _make_room_for_residuals(graph: Graph, groups: Mapping[Site, _Group]) -> None:
    """Raises each sum's scale until its residual's multiplier fits.

    That sum may be another layer's residual, so this repeats until nothing changes.
    """
    widened = True
    while widened:
        widened = False
        for layer in graph.layers:
            if not layer.finish.residual:
                continue
            total = groups[sum_site(layer)]
            least = groups[layer.finish.residual].chosen.scale / MAX_RESIDUAL_RATIO
            if total.chosen.scale >= least:
                continue
            if total.fixed:
                raise BitdialError(
                    f"layer {layer.name!r} adds a tensor whose scale is over {MAX_RESIDUAL_RATIO:.0f} times "
                    "the sum's, which the core cannot do; quantize the float model instead"
                )
            total.qparams, widened = QParams(least, total.chosen.zero_point), True


def _infer_missing_ranges(graph: Graph, ranges: dict[Site, Range]) -> None:
    """Adds the missing sites to `ranges` by interval arithmetic, or raises if they need calibration."""
    for name, constant in graph.constants.items():
        ranges.setdefault(name, covering_range([(constant.min().item(), constant.max().item())]))
    for port in graph.boundary.inputs:
        if port.tensor not in ranges:
            raise _needs_calibration(f"input {port.name!r}")
    int32 = int32_tensors(graph)
    for layer in graph.layers:
        finish, site = layer.finish, sum_site(layer)
        if site not in ranges:
            clamped = math.isfinite(finish.high - finish.low)  # As by the range of a source's int16 codes.
            if not (layer.tight_range or clamped or layer.target in int32):
                raise _needs_calibration(f"the output of layer {layer.name!r}")
            low, high = layer.sum_range([ranges[name] for name in layer.operands])
            extra = ranges[finish.residual] if finish.residual else (0, 0)
            low, high = (min(max(end, finish.low), finish.high) for end in (low + extra[0], high + extra[1]))
            # An int32 tensor reaches far beyond its nominal range, which can therefore be smaller.
            shrink = INT32_HEADROOM if layer.target in int32 and not finish.residual else 1
            ranges[site] = covering_range([(low / shrink, high / shrink)])
        if finish.function and layer.target not in ranges:
            x = torch.linspace(*ranges[site], 256, dtype=torch.float64)
            y = finish.function(x).nan_to_num(0, 0, 0)
            ranges[layer.target] = covering_range([(y.min().item(), y.max().item())])


def _needs_calibration(what: str) -> BitdialError:
    return BitdialError(
        f"calibration data is needed, because the source model does not quantize {what}; "
        "give some typical inputs, 256 if you can"
    )
