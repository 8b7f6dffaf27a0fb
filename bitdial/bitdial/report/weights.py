"""Describes how each layer's weights use their 256 codes."""

from dataclasses import dataclass

import numpy as np

from bitdial_spec.layers import FRACTION_BITS, Conv
from bitdial_spec.model import QuantizedModel

CODES = 256
CROWDED_SPAN = 64
"""A layer with a narrower span leaves most of its weights fewer than 4 of the 16 levels at 4 bits."""
OUTLIER_SHARE = 0.05
"""The share of a channel's weights, at each end, that its span leaves out."""
CHUNK = 1 << 20


@dataclass(frozen=True, kw_only=True)
class WeightFigures:
    layer: str
    count: int
    histogram: list[int]
    """The number of weights with each code, from -128 up. Constant channels are left out."""
    lows: list[float]
    """Each output channel's smallest weight at 8 bits, as a share of `largest`."""
    highs: list[float]
    largest: float | None
    """The largest weight's magnitude, with BatchNorm and equalization folded in.

    It is None for a layer that ends in a lookup table, whose scale the model does not store.
    """
    constant_channels: int
    """The number of channels whose codes are all equal, such as dead ones. Truncation costs them nothing."""
    span: int | None
    """How many codes the middle 90% of a channel's weights cover, in the median channel."""
    crowded: bool


def describe_weights(model: QuantizedModel) -> list[WeightFigures]:
    return [_describe(model, conv) for conv in model.convs]


def _describe(model: QuantizedModel, conv: Conv) -> WeightFigures:
    rows = np.sort(conv.weights.reshape(len(conv.weights), -1), kind="stable")
    ends = rows[:, [0, -1]].T.astype(np.float64)
    varied = rows[ends[0] < ends[1]]
    outliers = int(rows.shape[1] * OUTLIER_SHARE)
    spans = varied[:, -1 - outliers].astype(int) - varied[:, outliers] + 1
    span = int(np.median(spans)) if len(spans) else None
    histogram, codes = np.zeros(CODES, np.int64), varied.ravel().view(np.uint8) ^ 0x80
    for start in range(0, len(codes), CHUNK):
        histogram += np.bincount(codes[start : start + CHUNK], minlength=CODES)

    tables = conv.tables
    factors = np.ldexp(tables.multiplier[-1].astype(np.float64), -tables.shift[-1].astype(np.int32))
    ranges = (2 * ends + 1 - tables.weight_zero[-1]) * factors
    lows, highs = (ranges / (np.abs(ranges).max() or 1)).round(4).tolist()
    source, target = model.tensors[conv.source], model.tensors[conv.target]
    step = target.scale * (1 << FRACTION_BITS if target.wide else 256 if target.int16 else 1) / source.scale
    return WeightFigures(
        layer=conv.name,
        count=conv.weights.size,
        histogram=histogram.tolist(),
        lows=lows,
        highs=highs,
        largest=float(np.abs(ranges).max() * step) if conv.finish.lookup is None else None,
        constant_channels=len(rows) - len(varied),
        span=span,
        crowded=span is not None and span < CROWDED_SPAN,
    )
