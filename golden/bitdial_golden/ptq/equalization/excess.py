"""Sends the rare large values of an activation function's widest channels through a small side path.

In a transformer, a few of GELU's channels are hundreds of times larger on a few tokens than on the others.
No gain suits both kinds of token. But for any function f and any bound t,

    f(x) = f(min(x, t)) + (f(max(x, t)) - f(t))

So the layer is clamped at t, a second one computes the excess of its widest channels, and a third adds their
share to the reader's sum.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import torch

from ...graph import Conv, Finish, Function, Graph, Layer, Term, sources
from ..precision import unused_name
from ..qparams import Argument
from .links import Indices
from .observed import Observed, Vector

SIDE_CHANNELS = 32
"""The side path has this many channels, and at most an eighth of the layer's."""
LEAST_NARROWING = 1.5
LEAST_BENEFIT = 2e-4
"""It must narrow the range by the first, and so save the second in the outputs' relative squared error."""


def divert_excess(graph: Graph, seen: Observed, importance: Mapping[str, Vector]) -> Graph:
    """Returns the graph with a side path wherever one pays, and updates `seen` to match."""
    readers: dict[str, list[Layer]] = defaultdict(list)
    for layer in graph.layers:
        for name in sources(layer):
            readers[name].append(layer)
    barred = graph.qparams.keys() | {port.tensor for port in graph.boundary.outputs}
    shapes, taken = dict(graph.shapes), {*graph.shapes, *(layer.name for layer in graph.layers)}
    replaced: dict[Layer, list[Conv]] = {}
    for writer in graph.convs:
        if len(readers[writer.target]) != 1 or writer.target in barred or writer in replaced:
            continue
        if not isinstance(reader := readers[writer.target][0], Conv):
            continue
        if not _can_divert(writer, reader, seen) or not (split := _split(writer, seen, importance)):
            continue
        wanted = f"{writer.target}.bounded", f"{writer.name}.excess", f"{reader.name}.excess"
        bounded, excess, share = names = [unused_name(each, taken) for each in wanted]
        taken.update(names)
        chosen, bound = split
        replaced[writer] = [
            _excess(writer, excess, chosen, bound, seen),
            _bounded(writer, bounded, bound, seen),
        ]
        finish = dataclasses.replace(reader.finish, residual=share)
        replaced[reader] = [
            _share(reader, share, excess, chosen, seen),
            dataclasses.replace(reader, source=bounded, finish=finish),
        ]
        shapes[bounded], shapes[share] = shapes.pop(writer.target), shapes[reader.target]
        shapes[excess] = *shapes[bounded][:2], len(chosen)
    layers = tuple(each for layer in graph.layers for each in replaced.get(layer, [layer]))
    return dataclasses.replace(graph, layers=layers, shapes=shapes) if replaced else graph


def _can_divert(writer: Conv, reader: Conv, seen: Observed) -> bool:
    plain = writer.finish.function and writer.finish == Finish(function=writer.finish.function)
    dense = writer.groups == reader.groups == 1 and reader.source == writer.target
    return bool(plain) and dense and not seen.frozen & {writer.name, reader.name}


def _split(writer: Conv, seen: Observed, importance: Mapping[str, Vector]) -> tuple[Indices, float] | None:
    """Returns the channels of the side path and the bound t, or None if it would not pay."""
    highs, (low, high) = seen.ends[Argument(writer.target)][1], seen.with_zero(writer.target)
    count, order = min(SIDE_CHANNELS, len(highs) // 8), np.argsort(-highs, kind="stable")
    bound = float(highs[order[count]])
    before, after = high.max() - low.min(), high[order[count:]].max() - low.min()
    benefit = importance[writer.target].sum() * (before**2 - after**2) / (12 * 255**2)
    pays = bound > 0 and before > LEAST_NARROWING * after and benefit > LEAST_BENEFIT
    return (np.sort(order[:count]), bound) if pays else None


def _excess(writer: Conv, name: str, chosen: Indices, bound: float, seen: Observed) -> Conv:
    """Returns the layer that computes `f(max(x, t)) - f(t)` for the chosen channels."""
    function, site = writer.finish.function, Argument(writer.target)
    assert function
    level = function(torch.tensor(bound, dtype=torch.float64)).item()
    beyond = Function((Term("add", (0, bound)),)).then(function).then(Function((Term("sub", (0, level)),)))
    seen.ends[Argument(name)] = (seen.ends[site][:, chosen] - bound).clip(min=0)
    seen.ends[name] = _results(beyond, seen.ends[Argument(name)])
    seen.headroom[name] = seen.headroom[Argument(name)] = seen.headroom[site][chosen]
    return Conv(
        name=name,
        source=writer.source,
        target=name,
        window=writer.window,
        weights=writer.weights[chosen],
        bias=writer.bias[chosen] - bound,
        finish=Finish(low=0, function=beyond),
        delicate=True,
    )


def _bounded(writer: Conv, target: str, bound: float, seen: Observed) -> Conv:
    """Returns the layer that computes `f(min(x, t))`. It takes the writer's place in `seen`."""
    function, site = writer.finish.function, Argument(writer.target)
    assert function
    arguments = seen.ends.pop(site)
    seen.ends[Argument(target)] = clamped = arguments.clip(max=bound)
    seen.ends[target] = np.where(
        arguments[1] > bound, _results(function, clamped), seen.ends.pop(writer.target)
    )
    seen.headroom[target] = seen.headroom.pop(writer.target)
    seen.headroom[Argument(target)] = seen.headroom.pop(site)
    return dataclasses.replace(writer, target=target, finish=Finish(high=bound, function=function))


def _share(reader: Conv, name: str, excess: str, chosen: Indices, seen: Observed) -> Conv:
    """Returns the layer that applies the reader's weights to the excess, and adds the reader's residual."""
    weights, residual = reader.weights[..., chosen].contiguous(), reader.finish.residual
    terms = weights.numpy()[None] * seen.with_zero(excess)[:, None, None, None]
    ends = np.array([terms.min(0).sum((1, 2, 3)), terms.max(0).sum((1, 2, 3))])
    seen.ends[name] = ends + (seen.ends[residual] if residual else 0)
    seen.headroom[name] = np.ones(len(weights))
    return Conv(
        name=name,
        source=excess,
        target=name,
        window=reader.window,
        weights=weights,
        bias=torch.zeros_like(reader.bias),
        finish=Finish(residual=residual),
        delicate=True,
    )


def _results(function: Function, arguments: Vector) -> Vector:
    """Returns the ends of a function's results in each channel, given those of its arguments."""
    results = function(torch.from_numpy(np.linspace(arguments[0], arguments[1], 1024))).nan_to_num(0, 0, 0)
    return torch.stack(results.aminmax(dim=0)).numpy()
