import numpy as np
import pytest

from bitdial_golden import reference
from bitdial_golden.graph import floating
from bitdial_golden.ptq.quantize import quantize
from bitdial_spec.model import modelfile
from support.sketches import FloatSketch, classifier, relative_error


def widths(model, bits):
    return list(model.widths(bits).values())


def test_end_layers_take_only_the_widths_that_they_were_rounded_for(tmp_path):
    sketch = classifier()
    modelfile.save(quantize(sketch.graph(), sketch.samples(128), bits=(8, 6, 4, 2)), tmp_path / "model")
    model = modelfile.load(tmp_path / "model")
    for bits, first in zip(range(1, 9), (4, 4, 4, 4, 6, 6, 8, 8), strict=True):
        assert widths(model, bits)[:4] == [first, bits, 8, bits]


@pytest.mark.parametrize(
    ("count", "options"), [(128, {"pin_ends": True}), (128, {"bits": 8}), (128, {"bits": (8, 2)}), (8, {})]
)
def test_end_layers_stay_pinned_on_request_or_without_evidence(count, options):
    sketch = classifier()
    assert widths(quantize(sketch.graph(), sketch.samples(count), **options), 2) == [8, 2, 8, 2, 8]


@pytest.mark.parametrize("seed", range(3))
def test_a_layer_that_narrowing_harms_stays_as_it_would_have_been(seed):
    """Independent inputs leave rounding no way to make up for an error."""
    sketch = FloatSketch(x=(1, 1, 48))
    sketch.random = np.random.default_rng(seed)
    sketch.conv(sketch.conv(sketch.conv("x", 48, low=0), 48, low=0), 1)
    graph, samples = sketch.graph(), sketch.samples(256)
    judged, pinned = (quantize(graph, samples, pin_ends=each) for each in (False, True))
    assert judged.convs[0].pinned
    np.testing.assert_array_equal(judged.convs[0].weights, pinned.convs[0].weights)
    np.testing.assert_array_equal(judged.convs[1].weights, pinned.convs[1].weights)


def test_weights_that_fit_four_bits_follow_even_in_a_regression():
    sketch = FloatSketch(x=(1, 1, 16))
    signs = sketch.random.choice([-1.0, 1.0], (1, 1, 1, 16))
    sketch.conv("x", signs)
    graph, x = sketch.graph(), sketch.samples(64)
    model = quantize(graph, sketch.samples(256))
    assert widths(model, 4) == [4]
    assert relative_error(reference.run(model, x, 4), floating.predict(graph, x)) < 0.03
