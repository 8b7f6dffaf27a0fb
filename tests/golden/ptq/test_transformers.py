"""Quantizes small graphs with attention and normalization, and compares golden with float on new samples."""

import dataclasses

import numpy as np
import pytest
import torch

from bitdial_golden import reference
from bitdial_golden.graph import Finish, QParams, floating
from bitdial_golden.graph.movement import Interpolate, Permute, Transpose
from bitdial_golden.graph.products import MatMul, Product
from bitdial_golden.graph.rows import Divide, Exp
from bitdial_golden.ptq.calibration import calibrate
from bitdial_golden.ptq.equalization import equalize
from bitdial_golden.ptq.options import Options
from bitdial_golden.ptq.quantize import quantize
from bitdial_spec import layers
from support.sketches import GELU, FloatSketch, classifier, encoder, padded_tokens, relative_error


def error_of(model, graph, x, bits=8):
    return relative_error(reference.run(model, x, bits), floating.predict(graph, x))


@pytest.fixture(scope="module")
def encoded():
    sketch = encoder()
    return sketch, quantize(sketch.graph(), padded_tokens(sketch, 64))


def test_an_encoder_stays_close_to_float(encoded):
    sketch, model = encoded
    x = padded_tokens(sketch, 16)
    assert error_of(model, sketch.graph(), x) < 0.03
    assert error_of(model, sketch.graph(), x, 4) < 0.15
    assert model.agreement_measure == "cosine"
    assert model.agreement[8] > 0.999 > model.agreement[4] > model.agreement[1]
    assert max(errors[-1] for errors in model.errors.values()) < 0.05
    assert model.sensitivity.keys() == {conv.name for conv in model.convs}


def test_a_stream_that_convolutions_read_has_two_copies(encoded):
    _, model = encoded
    copies = [layer for layer in model.layers if isinstance(layer, layers.Norm) and layer.kind == "none"]
    added = {conv.finish.residual.source for conv in model.convs if conv.finish.residual}
    assert copies
    for copy in copies:
        assert (model.tensors[copy.source].dtype, model.tensors[copy.target].dtype) == (np.int16, np.int8)
        assert copy.source in added


@pytest.mark.parametrize("masked", [-100.0, -1000.0, -3e38])
@pytest.mark.parametrize("seen", [False, True])
def test_masked_tokens_have_no_effect(masked, seen):
    sketch = FloatSketch(x=(1, 12, 16), mask=(1, 1, 12))
    sketch.attention(*(sketch.conv("x", 16) for _ in range(3)), heads=2, mask="mask")
    x, mask = padded_tokens(sketch, 32, masked)
    model = quantize(sketch.graph(), (x, mask * seen), bits=8)
    x, mask = padded_tokens(sketch, 8, masked)
    assert error_of(model, sketch.graph(), (x, mask)) < 0.04
    padding = mask.swapaxes(2, 3) < 0
    found, disturbed = (reference.run(model, (each, mask), 8) for each in (x, np.where(padding, -3 * x, x)))
    np.testing.assert_array_equal(found * ~padding, disturbed * ~padding)


def test_a_position_bias_survives_beside_a_mask():
    sketch = FloatSketch(x=(4, 6, 16))
    sketch.shapes["bias"] = 4, 6, 6
    bias = torch.from_numpy(2 * sketch.random.normal(size=(4, 6, 6))).float()
    bias[2:, :, :3] -= 1000
    sketch.attention(*(sketch.conv("x", 16) for _ in range(3)), heads=2, mask="bias")
    graph = sketch.graph(constants={"bias": bias})
    assert error_of(quantize(graph, sketch.samples(64), bits=8), graph, sketch.samples(8)) < 0.04


def test_rare_large_activations_take_a_side_path():
    sketch = FloatSketch(x=(1, 32, 32))
    wide = sketch.random.normal(size=(64, 1, 1, 32)) / 6
    wide[:3, 0, 0, 0], wide[3:, 0, 0, 0] = 10, 0
    sketch.norm(sketch.conv(sketch.conv("x", wide, function=GELU), 32))

    def samples(count):
        x = sketch.samples(count)
        x[..., 0] = 0
        x[:, :, 0, 0] = 4  # Only the first token excites the three channels.
        return x

    model = quantize(sketch.graph(), samples(64), bits=8)
    assert [conv.weights.shape[::3] for conv in model.convs] == [(8, 32), (64, 32), (32, 8), (32, 64)]
    assert error_of(model, sketch.graph(), samples(8)) < 0.03


def test_a_stream_ends_in_int16():
    sketch = FloatSketch(x=(1, 6, 8))
    last = sketch.conv(sketch.norm("x"), 8, residual="x")
    model = quantize(sketch.graph(), sketch.samples(32), bits=8)
    assert model.tensors[last].int16
    assert error_of(model, sketch.graph(), sketch.samples(8)) < 0.02


def test_a_network_without_row_layers_has_no_int16():
    sketch = classifier()
    x = sketch.add(Permute, (1, 16, 24), source=sketch.layers[-3].target)
    sketch.conv(x, 24, residual=x)
    model = quantize(sketch.graph(), sketch.samples(32), bits=8)
    assert not any(tensor.int16 for tensor in model.tensors.values())


def test_a_given_zero_point_does_not_reach_a_product():
    sketch = FloatSketch(x=(1, 6, 8))
    moved = sketch.add(Permute, (2, 3, 8), source="x")
    sketch.add(MatMul, (2, 3, 3), source=moved, other=moved, transposed=True)
    graph = sketch.graph(qparams={"x": QParams(1 / 28, 20)})
    assert error_of(quantize(graph, sketch.samples(64), bits=8), graph, sketch.samples(8)) < 0.03


def random_sketch(seed):
    """Returns a chain of random layers between two convolutions, whose channels differ widely in size."""
    sketch = FloatSketch(seed, x=(4, 8, 8))
    random, shape = sketch.random, (4, 8, 8)

    def uneven(source, **finish):
        weights = random.normal(size=(8, 1, 1, 8)) * 2 ** random.uniform(-3, 0, (8, 1, 1, 1))
        return sketch.conv(source, weights / 2, random.normal(size=8) / 4, **finish)

    def affine():
        gain = random.uniform(0.3, 2, 8) * random.choice([-1, 1], 8)
        return {"gain": torch.tensor(gain).float(), "offset": torch.tensor(random.normal(size=8)).float()}

    def softmax(x):
        weights = sketch.add(Exp, shape, source=x)
        return sketch.add(Divide, shape, source=weights, weights=weights)

    def resized(x):
        first, weight = random.integers(0, 3, 4, np.int32), np.append(random.random(3), 0.9999)
        finish = Finish(residual=x)
        return sketch.add(Interpolate, shape, source=x, axis=0, first=first, weight=weight, finish=finish)

    steps = [
        lambda x: uneven(x, residual=x),
        lambda x: sketch.norm(x, **affine(), kind=str(random.choice(["standard", "rms", "none"]))),
        lambda x: sketch.norm(x, **affine(), groups=2),
        lambda x: sketch.attention(uneven(x), uneven(x), uneven(x), heads=2),
        lambda x: sketch.attention(x, x, x, heads=1),
        lambda x: sketch.add(Product, shape, source=x, other=uneven(x, low=0), **affine()),
        lambda x: sketch.add(Permute, shape, source=x, index=random.permutation(32).astype(np.int32)),
        lambda x: sketch.add(Permute, shape, source=sketch.add(Permute, (1, 16, 16), source=x)),
        lambda x: sketch.add(Transpose, shape, source=x),
        lambda x: sketch.conv(sketch.norm(sketch.concat(x, uneven(x))), 8),
        softmax,
        resized,
    ]
    x = uneven("x")
    for index in seed % len(steps), *random.integers(len(steps), size=2):
        x = steps[index](x)
    if seed % 2:
        sketch.conv(x, 8)
    return sketch


@pytest.mark.parametrize("seed", range(24))
def test_random_chains(seed):
    sketch = random_sketch(seed)
    graph, calibration, x = sketch.graph(), sketch.samples(64), sketch.samples(8)
    equalized = equalize(graph, calibrate(graph, [(calibration,)], False), Options(), []).graph
    exact = floating.predict(dataclasses.replace(equalized, qparams={}), x)
    assert relative_error(exact, floating.predict(graph, x)) < 1e-4
    assert error_of(quantize(graph, calibration, bits=8), graph, x) < 0.05
