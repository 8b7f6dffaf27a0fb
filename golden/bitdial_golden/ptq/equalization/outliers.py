"""Clips the rare extreme values of large maps, where that makes the outputs more accurate.

An edge filter at the start of a network can reach 40 standard deviations. A range that covers that leaves a
few codes for everything else, and the rounding errors of a smooth region add up instead of cancelling.
"""

import dataclasses
import math

import numpy as np
import torch
from torch import Tensor

from bitdial_spec.host.batches import Inputs

from ...graph import Graph, floating
from ..calibration import watch
from ..clipping import least_squares_range
from ..masks import Masks
from ..qparams import Argument, Site
from .observed import Observed

LEAST_PIXELS = 2048
"""Smaller maps are left alone: there, a rare large value tends to be the very thing that was looked for."""
BINS = 512
USUAL_DEVIATIONS = 10
"""The range of a bell-shaped channel, in standard deviations."""
MOST_NOISE_WEIGHT = 16
"""In a channel with a wider range than usual, rounding errors count up to this many times clipping errors."""
LEAST_GAIN = 1.1
"""A channel is clipped only if that shrinks its range by this factor."""


def clip_outliers(graph: Graph, seen: Observed, samples: Inputs) -> Observed | None:
    """Returns what was observed with narrower ends, or None if no channel gains from clipping."""
    ends, headroom = {}, {}
    for site, counts in _histograms(graph, seen, samples).items():
        whole = torch.from_numpy(seen.ends[site])
        clipped = _clipped_ends(counts.double(), *whole).clamp(whole[0], whole[1]).numpy()
        chosen = np.ptp(clipped, axis=0) * LEAST_GAIN < np.ptp(seen.ends[site], axis=0)
        if chosen.any():
            ends[site] = np.where(chosen, clipped, seen.ends[site])
            headroom[site] = np.where(chosen, 1, seen.headroom[site])
    if not ends:
        return None
    return dataclasses.replace(seen, ends=seen.ends | ends, headroom=seen.headroom | headroom)


def _histograms(graph: Graph, seen: Observed, samples: Inputs) -> dict[Site, Tensor]:
    """Returns (channels, BINS) counts between each channel's ends, for the large maps inside the graph."""
    ports = {port.tensor for port in graph.boundary.inputs} | {port.tensor for port in graph.boundary.outputs}
    masks = Masks(graph)
    large = [
        index
        for index, layer in enumerate(graph.layers)
        if layer.target not in masks and layer.target not in graph.int16
        if layer.target not in ports and math.prod(graph.shapes[layer.target][:2]) >= LEAST_PIXELS
    ]
    if not large:
        return {}
    targets = {graph.layers[index].target for index in large}
    counts: dict[Site, Tensor] = {}

    def observe(site: Site, x: Tensor) -> None:
        if (site.target if isinstance(site, Argument) else site) in targets:
            low, high = torch.from_numpy(seen.ends[site]).float()
            bins = (x - low).mul_(BINS / (high - low).clamp(min=1e-30)).clamp_(0, BINS - 1).int()
            bins += torch.arange(len(low), dtype=torch.int32) * BINS
            found = torch.bincount(bins.flatten(), minlength=len(low) * BINS).view(-1, BINS)
            counts.setdefault(site, torch.zeros_like(found)).add_(found)

    start = dataclasses.replace(graph, layers=graph.layers[: large[-1] + 1])
    for index in range(len(samples[0])):
        watch(start, floating.input_tensors(graph, tuple(x[index : index + 1] for x in samples)), observe)
    return counts


def _clipped_ends(counts: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Returns each channel's best ends, as (2, channels)."""
    values = torch.lerp(low[:, None], high[:, None], torch.linspace(0, 1, BINS, dtype=torch.float64))
    shares = counts / counts.sum(1, keepdim=True)
    mean = (shares * values).sum(1, keepdim=True)
    variance = (shares * (values - mean).square()).sum(1, keepdim=True)
    weight = ((high - low)[:, None] / USUAL_DEVIATIONS).square() / variance.clamp(min=1e-60)
    noise = weight.clamp(1, MOST_NOISE_WEIGHT) / (12 * 255**2)
    return (torch.cat(least_squares_range(values - mean, shares, noise, symmetric=False), 1) + mean).T
