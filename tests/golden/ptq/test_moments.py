import numpy as np
import pytest
import torch

from bitdial_golden.graph import QParams
from bitdial_golden.im2col import windows
from bitdial_golden.ptq import moments, streams
from support.sketches import FloatSketch


@pytest.mark.parametrize("groups", [1, 2, 6])
def test_moments_in_pieces_equal_those_of_all_the_patches(groups, monkeypatch):
    monkeypatch.setattr(moments, "MAX_BLOCK", 20)
    monkeypatch.setattr(moments, "PANEL", 7)
    monkeypatch.setattr(moments, "CHUNK_ELEMENTS", 1000)
    monkeypatch.setattr(streams, "COHORT_BYTES", 2100)
    sketch = FloatSketch(x=(4, 4, 6))
    sketch.conv("x", 6, kernel=3, groups=groups)
    (conv,), x = sketch.layers, np.rint(sketch.samples(30) * 4 + 30)
    source = streams.Streams(sketch.graph(), {"x": QParams(1, -20)}, {}, (x,), [8])
    patches = source.patches(conv, [8], 30 * 16)
    mean = moments.tap_means(patches, 8)
    covariance = moments.tap_covariance(patches, 8, mean)
    for group, channels in enumerate(torch.from_numpy(x).chunk(groups, 3)):
        rows = windows(channels, conv.window, (4, 4, 6), 0).flatten(3).flatten(0, 2)
        np.testing.assert_allclose(mean[group, 0], rows.mean(0), atol=1e-4)
        for taps, block in covariance.spans():
            np.testing.assert_allclose(block[group], rows[:, taps].T.cov(correction=0), atol=1e-3)


@pytest.mark.parametrize("sizes", [(1,), (moments.PANEL,), (moments.PANEL + 1, 5), (2 * moments.PANEL + 7,)])
def test_a_triangle_gives_the_same_quadratic_form(sizes):
    torch.manual_seed(0)
    roots = [torch.randn(2, size, size, dtype=torch.float64) for size in sizes]
    covariance = moments.Covariance(blocks=[root @ root.mT for root in roots], observations=1)
    rows = torch.randn(2, 3, sum(sizes), dtype=torch.float64)
    torch.testing.assert_close(
        (covariance.times_triangle(rows) * rows).sum(2), (covariance.times(rows) * rows).sum(2)
    )
