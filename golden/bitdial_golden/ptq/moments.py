"""Measures the mean and covariance of a convolution's input patches, in steps of its source's scale.

Here a tap is one element of a patch: one input channel at one kernel position.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from .streams import FLOAT, Patches

MAX_BLOCK = 4608
"""For a kernel with more taps than this, only blocks along the covariance's diagonal are kept."""

MAX_COVARIANCE_ELEMENTS = 1 << 26
"""The limit for one layer. Above it the blocks get smaller, so that memory grows no faster than
the weights.
"""

PANEL = 384
"""The covariance is updated this many rows at a time, so that most of its upper triangle is skipped."""

CHUNK_ELEMENTS = 1 << 21
"""Patches are converted to float32 in chunks of about this size."""

DAMPING = 0.03
"""The fraction of the mean variance that is added to every tap's variance."""

SHRINKAGE = 0.7
"""Each tap's variance is raised by the fraction `SHRINKAGE * taps / observations`, to avoid fitting noise."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Covariance:
    """The covariance of one layer's taps, which are in the order of a channel's weights."""

    blocks: list[Tensor]
    """The blocks on its diagonal. Each is (groups, n, n), for the next n taps."""
    observations: int

    def spans(self) -> Iterator[tuple[slice, Tensor]]:
        """Yields each block, preceded by the slice of taps that it covers."""
        ends = itertools.accumulate(block.shape[1] for block in self.blocks)
        return (
            (slice(end - block.shape[1], end), block) for end, block in zip(ends, self.blocks, strict=True)
        )

    def variances(self) -> Tensor:
        """Returns the variance of each tap, as (groups, taps)."""
        return torch.cat([block.diagonal(dim1=1, dim2=2) for block in self.blocks], 1)

    def times(self, rows: Tensor) -> Tensor:
        """Returns the product of `rows`, which is (groups, any number, taps), and the covariance."""
        return torch.cat([rows[..., taps] @ block for taps, block in self.spans()], 2)

    def times_triangle(self, rows: Tensor) -> Tensor:
        """Returns something whose dot product with each row is that of `times`, for about half the work."""
        parts = []
        for taps, block in self.spans():
            own = rows[..., taps]
            for start in range(0, block.shape[1], PANEL):
                panel = slice(start, start + PANEL)
                inside = own[..., panel] @ block[:, panel, panel]
                parts.append(inside.baddbmm_(own[..., :start], block[:, :start, panel], alpha=2))
        return torch.cat(parts, 2)

    def regularised(self, share: float = DAMPING) -> Covariance:
        """Makes the covariance positive definite, in place, and returns it."""
        damping = share * self.variances().mean(1, keepdim=True).clamp(min=1e-3)
        for block in self.blocks:
            diagonal = block.diagonal(dim1=1, dim2=2)
            diagonal.mul_(1 + SHRINKAGE * block.shape[1] / self.observations).add_(damping)
        return self


def chunks(patches: Patches, start: int = 0, stop: int | None = None) -> Iterator[slice]:
    """Yields slices that together cover the positions from `start` to `stop`."""
    count, groups, taps = patches.rows[FLOAT].shape
    stop, size = count if stop is None else stop, max(CHUNK_ELEMENTS // (groups * taps), 1)
    return (slice(first, min(first + size, stop)) for first in range(start, stop, size))


def tap_means(patches: Patches, stream: int) -> Tensor:
    """Returns the mean of each tap, as (groups, 1, taps)."""
    totals = [patches.steps(stream, part).sum(1, keepdim=True) for part in chunks(patches)]
    return torch.stack(totals).sum(0) / len(patches)


def tap_covariance(patches: Patches, stream: int, mean: Tensor) -> Covariance:
    count, groups, taps = patches.rows[stream].shape
    largest = min(MAX_BLOCK, max(64, MAX_COVARIANCE_ELEMENTS // (groups * taps)))
    size = math.ceil(taps / math.ceil(taps / largest))
    sizes = [min(size, taps - start) for start in range(0, taps, size)]
    blocks = [torch.zeros(groups, each, each, dtype=torch.float32) for each in sizes]
    for part in chunks(patches):
        centred = patches.steps(stream, part).sub_(mean).contiguous()
        for rows, block in zip(centred.split(size, 2), blocks, strict=True):
            for start in range(0, rows.shape[2], PANEL):  # The lower triangle only.
                end = start + PANEL
                block[:, start:end, :end].baddbmm_(rows[..., start:end].mT, rows[..., :end], alpha=1 / count)
    for block in blocks:
        block.tril_().add_(block.tril(-1).mT)
    return Covariance(blocks=blocks, observations=count)


def cholesky(matrix: Tensor) -> Tensor:
    """Returns the lower Cholesky factors of a batch of regularised covariances, which it may change."""
    while True:
        factor, failed = torch.linalg.cholesky_ex(matrix)
        if not failed.any():
            return factor
        matrix.diagonal(dim1=1, dim2=2).mul_(1.5)  # Rounding in float32 can outweigh the damping.
