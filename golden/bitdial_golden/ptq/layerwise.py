"""Chooses the weights of a network layer by layer, each against what the layers before it really compute."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np
from torch import Tensor
from tqdm import tqdm

from bitdial_spec.host.batches import Inputs

from ..graph import Conv, Graph, QParams
from ..graph.rows import Norm
from .correction import correct
from .end_layers import USUAL, Attempt, EndLayers
from .matching import MATCHED_POSITIONS, match_outputs
from .moments import Covariance, tap_covariance, tap_means
from .options import Options
from .qparams import Site
from .rounding import MAX_TRIALS, Rounded, round_to_nearest, round_to_targets
from .streams import FLOAT, Patches, Streams
from .targets import Target, grouped, refit
from .weights import Weights, midpoint_weights, pinned_layers, shared_layers

PATCHES_PER_TAP = 64
PATCHES = range(2048, 16385)
"""A layer is fitted to PATCHES_PER_TAP patches for each of a channel's weights, within these limits."""
PATCH_ELEMENTS = 1 << 27
"""It takes fewer if they would have more elements than this, or their sums more bytes."""
MAP_PIXELS = 64
"""An output with at least this many positions counts as a map."""
END_TRIALS = 256
"""A first or last layer that is narrowed tries up to this many ranges, since its few weights matter most."""


def nearest_weights(graph: Graph, options: Options) -> dict[str, Weights]:
    """Returns the codes and tables by layer name, for a graph that has no calibration data."""
    weights = {}
    for uses in shared_layers(graph):
        plain = _plain(uses[0], None, options)
        for conv in uses:
            own = dataclasses.replace(plain, bias=conv.bias.numpy())
            weights[conv.name] = _switched_off(conv, own, plain, grouped(conv))
    return weights


def fitted_weights(
    graph: Graph, qparams: Mapping[Site, QParams], samples: Inputs, options: Options
) -> dict[str, Weights]:
    """Returns the codes and tables by layer name. Layers that share weights get the same array of codes."""
    pinned, groups = pinned_layers(graph), shared_layers(graph)
    uses = {conv.name: group for group in groups for conv in group}
    pooled = _pooled_covariances(graph, qparams, samples, [group for group in groups if len(group) > 1])
    weights: dict[str, Weights] = {}
    chosen: dict[Conv, Weights] = {}
    streams = Streams(graph, qparams, weights, samples, options.bits)
    # In a detector's map of scores, nearly every position is background. A refit to the average position
    # lowers the few scores that matter, which at 8 bits does more harm than the errors that it removes.
    tokens = {layer.target for layer in graph.layers if isinstance(layer, Norm)}
    outputs = {port.tensor for port in graph.boundary.outputs} & {layer.target for layer in graph.layers}
    maps = any(math.prod(graph.shapes[name][:2]) >= MAP_PIXELS for name in outputs - tokens)
    ends = EndLayers(graph, samples, options)

    def choose(conv: Conv) -> Weights:
        group, count = uses[conv.name], patch_count(conv)
        if len(group) == 1 and ends.may_follow(conv):
            patches = streams.patches(conv, ends.widths, count)
            even, odd = patches.halves()
            for attempt in ends.attempts(conv):
                if ends.admit(conv, fit(conv, ends.widths, even, attempt), odd):
                    streams.unpin(conv, ends.floor)
                    return dataclasses.replace(fit(conv, ends.widths, patches, attempt), allowed=ends.widths)
            del patches, even, odd
        widths = (8,) if all(each.name in pinned for each in group) else options.bits
        return fit(conv, widths, streams.patches(conv, widths, count))

    def fit(conv: Conv, widths: Sequence[int], patches: Patches, attempt: Attempt = USUAL) -> Weights:
        group = uses[conv.name]
        fixed = bool(conv.given) or conv.delicate or len(group) > 1
        targets = aims = refit(
            conv, patches, widths, keep_weights=fixed, keep_widest=maps, damping=attempt.damping
        )
        targets[8] = dataclasses.replace(targets[8], emphasis=attempt.emphasis_at_8)
        patches = patches.some(MATCHED_POSITIONS[-1])
        if covariance := pooled.pop(conv, None):
            aims = {n: dataclasses.replace(each, covariance=covariance) for n, each in targets.items()}
        if conv is group[0]:
            chosen[conv] = _plain(conv, aims, options, END_TRIALS if conv.name in pinned else MAX_TRIALS)
        plain = chosen[group[0]]
        corrected = match_outputs(conv, correct(conv, plain, targets, options), patches, options)
        return _switched_off(conv, corrected, plain, targets[8].weights)

    total = sum(conv.weights.numel() for conv in graph.convs)
    with tqdm(
        desc="rounding", total=total, unit="", unit_scale=True, disable=None, delay=1, leave=False
    ) as progress:
        for conv in graph.convs:
            weights[conv.name] = choose(conv)
            progress.update(conv.weights.numel())
    return weights


def patch_count(conv: Conv) -> int:
    taps = conv.weights[0].numel()
    # A delicate layer's inputs are zero at nearly every position.
    count = PATCHES[-1] if conv.delicate else min(max(PATCHES_PER_TAP * taps, PATCHES[0]), PATCHES[-1])
    return max(min(count, PATCH_ELEMENTS // max(conv.groups * taps, 4 * len(conv.weights))), 1)


def _pooled_covariances(
    graph: Graph, qparams: Mapping[Site, QParams], samples: Inputs, groups: Sequence[Sequence[Conv]]
) -> dict[Conv, Covariance]:
    """Returns, by the first layer of each group that shares weights, the mean of its layers' covariances.

    The codes are needed before the later layers' inputs are known, so these come from the float network.
    """
    firsts = {conv: group for group in groups for conv in group}
    streams = Streams(graph, qparams, {}, samples, ())
    pooled: dict[Conv, Covariance] = {}
    for conv in graph.convs:
        if group := firsts.get(conv):
            patches = streams.patches(conv, (), patch_count(conv))
            own = tap_covariance(patches, FLOAT, tap_means(patches, FLOAT)).regularised()
            size = own.variances().mean(1)[:, None, None] * len(group)
            for block in own.blocks:
                block.div_(size)
            if (total := pooled.setdefault(group[0], own)) is not own:
                for block, more in zip(total.blocks, own.blocks, strict=True):
                    block.add_(more)
    return pooled


def _plain(conv: Conv, targets: Mapping[int, Target] | None, options: Options, trials: int = 1) -> Weights:
    """Returns a layer's codes, with the same tables for every width. A source model's own codes are kept."""
    if given := conv.given:
        rounded = Rounded(given.codes, given.scale / 2, given.zero_point * 2 + 1)
    else:
        rounded = (
            round_to_targets(targets, options, trials)
            if targets
            else round_to_nearest(grouped(conv), options)
        )
    codes = rounded.codes.reshape(conv.weights.shape).contiguous().numpy()
    return midpoint_weights(codes, np.ravel(rounded.scale), np.ravel(rounded.zero), conv.bias.numpy())


def _switched_off(conv: Conv, weights: Weights, plain: Weights, wanted: Tensor) -> Weights:
    """Switches off the channels whose `wanted` weights are all far below a step: no level is exactly 0."""
    if conv.given:
        return weights
    return weights.without(np.ravel(wanted.abs().amax(2)) <= np.divide(plain.scale, 256), conv.bias.numpy())
