import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from bitdial_golden import reference
from bitdial_golden.graph import floating
from bitdial_golden.metrics.agreement import agreement
from bitdial_golden.ptq.clipping import least_squares_range
from bitdial_golden.ptq.quantize import quantize
from bitdial_spec.errors import BitdialError
from bitdial_spec.host import batches
from bitdial_spec.model import modelfile
from support.sketches import FloatSketch, classifier, relative_error


def error(sketch, width, count=128, **options):
    """On samples that calibration has not seen."""
    sketch.random = np.random.default_rng(1)
    x, graph = sketch.samples(64), sketch.graph()
    model = quantize(graph, sketch.samples(count), **options)
    return relative_error(reference.run(model, x, width), floating.predict(graph, x))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"per_channel": False},
        {"symmetric": True, "symmetric_activations": True},
        {"weight_range": "minmax", "activation_range": "mse", "equalize": False},
        {"per_channel": False, "symmetric": True, "activation_range": "mse", "symmetric_activations": True},
    ],
)
def test_every_option_gives_a_good_model(options):
    sketch = classifier()
    graph, x = sketch.graph(), sketch.samples(64)
    model = quantize(graph, sketch.samples(128), **options)
    errors = {
        bits: relative_error(reference.run(model, x, bits), floating.predict(graph, x)) for bits in (8, 4, 1)
    }
    assert errors[8] < 0.02 and errors[8] < errors[4] < 0.05 and errors[4] < errors[1] < 0.5
    tables = model.convs[1].tables
    assert tables.weight_zero.any() != options.get("symmetric", False)
    assert (tables.multiplier == tables.multiplier[:, :1]).all() != options.get("per_channel", True)
    assert (model.tensors["conv0"].zero_point == 0) == options.get("symmetric_activations", False)


def test_the_model_records_what_it_is():
    sketch = classifier()
    model = quantize(sketch.graph(), sketch.samples(40), bits=[2, 4], pin_ends=True)
    assert model.prepared == (8, 4, 2)
    assert [conv.pinned for conv in model.convs] == [True, False, True, False, True]
    assert [name for name, tensor in model.tensors.items() if tensor.wide] == ["conv5"]
    assert model.agreement_samples == 40
    assert model.agreement[1] < model.agreement[8] > 0.9


def test_preparing_a_width_improves_it():
    assert error(classifier(), 3, bits=(8, 3)) < 0.8 * error(classifier(), 3, bits=8)


@pytest.mark.parametrize("count", [1, 2])
def test_very_little_data_still_gives_a_model(count):
    assert error(classifier(), 8, count) < 0.3


def test_equalization_saves_small_channels():
    """Features in their own units, the way that a table of measurements has them."""
    sketch, units = FloatSketch(x=(1, 1, 12)), np.geomspace(1, 300, 12, dtype=np.float32)
    sketch.conv(sketch.conv("x", sketch.random.normal(size=(16, 1, 1, 12)) / units, low=0), 4)
    graph, data, x = sketch.graph(), sketch.samples(256) * units, sketch.samples(64) * units
    even, uneven = (
        relative_error(reference.run(quantize(graph, data, equalize=on), x, 8), floating.predict(graph, x))
        for on in (True, False)
    )
    assert even < 0.06 < 0.3 < uneven


def test_equalization_before_a_depthwise_layer():
    sketch, sizes = FloatSketch(x=(4, 4, 3)), np.geomspace(1, 100, 8).reshape(8, 1, 1, 1)
    x = sketch.conv("x", sketch.random.normal(size=(8, 1, 1, 3)) * sizes, low=0)
    sketch.conv(x, sketch.random.normal(size=(8, 3, 3, 1)) / sizes, groups=8)
    assert error(sketch, 8) < 0.4 * error(sketch, 8, equalize=False)


def test_a_layer_used_twice_is_stored_once():
    sketch = FloatSketch(x=(2, 2, 64))
    weights = sketch.random.normal(size=(64, 3, 3, 64)) / 16
    sketch.conv(sketch.conv("x", weights, low=0), weights)
    model = quantize(sketch.graph(), sketch.samples(16))
    np.testing.assert_array_equal(*(conv.weights for conv in model.convs))
    assert len(modelfile.encode(model)) < 1.5 * weights.size


@pytest.mark.parametrize("size", [0, 1e-30, 1e-6])
def test_a_branch_with_negligible_weights_beside_a_shortcut(size):
    sketch = FloatSketch(x=(4, 4, 3))
    shortcut = sketch.conv(sketch.conv("x", 8, kernel=3, low=0), 8, kernel=3, low=0)
    branch = size * sketch.random.normal(size=(8, 3, 3, 8))
    sketch.conv(sketch.conv(shortcut, branch, residual=shortcut, low=0), 4)
    assert error(sketch, 8, bits=(8, 2)) < 0.1


def test_huge_and_tiny_activations():
    for size in (1e-22, 1e22):
        sketch = FloatSketch(x=(2, 2, 4))
        sketch.conv(sketch.conv("x", 8, low=0), 3)
        x = sketch.samples(32) * np.float32(size)
        found = reference.run(quantize(sketch.graph(), x), x, 8)
        assert relative_error(found / size, floating.predict(sketch.graph(), x) / size) < 0.03


def test_the_least_squares_range_is_the_best_one():
    values = torch.from_numpy(np.random.default_rng(0).laplace(0.5, 1, 500))
    mass, noise = torch.linspace(0.1, 1, 500).double(), 1 / (12 * 16**2)

    def loss(low, high):
        return (mass * ((values - values.clamp(low, high)) ** 2 + noise * (high - low) ** 2)).sum()

    low, high = least_squares_range(values, mass, noise, symmetric=False)
    assert all(loss(low, high) <= loss(low * a, high * b) for a in (0.97, 1, 1.03) for b in (0.97, 1, 1.03))
    low, high = least_squares_range(values, mass, noise, symmetric=True)
    assert all(loss(-high, high) <= loss(low * a, high * a) for a in (0.97, 1.03))


def test_agreement_sees_a_model_that_ignores_its_input():
    expected = np.random.default_rng(0).normal(100, 1, (50, 4))
    assert agreement(expected, expected, "error") == agreement(expected, expected, "top-1") == 1
    assert agreement(expected, np.full((50, 4), 100.0), "error") == 0
    assert agreement((expected, expected), (expected, expected + 0.1), "error") == pytest.approx(
        0.9, abs=0.02
    )


def small():
    sketch = FloatSketch(x=(2, 2, 3))
    sketch.conv(sketch.conv("x", 4, low=0), 2)
    return sketch


def test_the_form_of_the_data_does_not_matter(monkeypatch):
    monkeypatch.setattr(batches, "BATCH_ELEMENTS", 100)
    sketch = small()
    x, labels = sketch.samples(20), np.arange(20)

    def reusing_its_buffer():
        buffer = np.empty_like(x[:1])
        for sample in x:
            buffer[:] = sample
            yield buffer

    forms = [
        x,
        x.astype(np.float64),
        x.tolist(),
        torch.tensor(x, requires_grad=True),
        (x,),
        (x, labels),
        {"x": x},
        [x[:3], x[3:3], x[3:]],
        [{"x": x[:9], "label": labels[:9]}, {"x": x[9:], "label": labels[9:]}],
        reusing_its_buffer(),
        DataLoader(TensorDataset(torch.tensor(x), torch.tensor(labels)), batch_size=7),
    ]
    assert len({modelfile.encode(quantize(sketch.graph(), form)) for form in forms}) == 1


def test_several_inputs():
    sketch = FloatSketch(a=(2, 2, 3), b=(2, 2, 4))
    sketch.conv("a", 4, residual="b")
    a, b = sketch.samples(10)
    forms = [
        (a, b),
        [a, b],
        {"b": b, "a": a},
        [(a[:4], b[:4]), (a[4:], b[4:])],
        iter([((a, b), np.arange(10))]),
    ]
    assert len({modelfile.encode(quantize(sketch.graph(), form)) for form in forms}) == 1
    with pytest.raises(BitdialError, match="an array for each of"):
        quantize(sketch.graph(), a)
    with pytest.raises(BitdialError, match="batch sizes differ"):
        quantize(sketch.graph(), (a, b[:5]))


def test_a_module_and_a_loader_with_labels_under_inference_mode():
    torch.manual_seed(0)
    module, x = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3)), torch.randn(64, 6)
    with torch.inference_mode():
        model = quantize(module, DataLoader(TensorDataset(x, torch.zeros(64, 3)), batch_size=10))
        assert relative_error(reference.run(model, x, 8), module(x).numpy()) < 0.02


GOOD = np.ones((4, 2, 2, 3), np.float32)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (GOOD[:0], {}, "empty"),
        ([], {}, "empty"),
        ([GOOD[:0]], {}, "empty"),
        (iter([]), {}, "empty"),
        (None, {}, "calibration data is needed"),
        (GOOD * 0, {}, "all zeros"),
        (GOOD * np.nan, {}, "NaN"),
        ([GOOD, GOOD * np.inf], {}, r"infinity at index \(4, 0, 0, 0\)"),
        (GOOD * 3e38, {}, "float model gives NaN or infinity"),
        (GOOD[0], {}, "add a batch axis"),
        (GOOD.transpose(0, 3, 1, 2), {}, "another order"),
        ("data.npy", {}, "not a str"),
        (["a.jpg", "b.jpg"], {}, "array of real numbers"),
        (7, {}, "must have shape"),
        (np.array(1.0), {}, "must have shape"),
        (GOOD, {"bits": 9}, "from 1 to 8"),
        (GOOD, {"bits": (8, 0)}, "from 1 to 8"),
        (GOOD, {"bits": ()}, "at least one"),
        (GOOD, {"weight_range": "max"}, "weight_range must be"),
        (GOOD, {"per_channel": "no"}, "True or False"),
        (GOOD, {"bitz": 4}, "no option 'bitz'"),
    ],
)
def test_bad_input(data, options, message):
    with pytest.raises(BitdialError, match=message):
        quantize(small().graph(), data, **options)
