"""Checks what each kind of float layer for maps declares about itself against what it computes."""

import typing

import numpy as np
import pytest
import torch

from bitdial_golden.graph import kinds, layers
from bitdial_golden.ptq.quantize import quantize
from bitdial_spec import layers as integer
from support.sketches import FloatSketch

KINDS = layers.Conv, layers.MaxPool, layers.AveragePool, layers.Gate, layers.Gather


def example(kind):
    """Returns a sketch whose only layer is of this kind."""
    shape = 4, 4, 3
    second = {layers.Gate: {"y": (1, 1, 3)}, layers.Gather: {"y": shape}}.get(kind, {})
    sketch = FloatSketch(x=shape, **second)
    {
        layers.Conv: lambda: sketch.conv("x", 5, bias=0.5, kernel=3),
        layers.MaxPool: lambda: sketch.pool("x", 2, layers.MaxPool),
        layers.AveragePool: lambda: sketch.pool("x", 2),
        layers.Gate: lambda: sketch.add(layers.Gate, shape, source="x", gate="y"),
        layers.Gather: lambda: sketch.concat("x", "y"),
    }[kind]()
    return sketch


def operands(sketch):
    """Returns a batch for each input, each with a different range that is not symmetric."""
    return {
        name: torch.from_numpy(sketch.random.uniform(-1 - index, 3, (256, *shape)))
        for index, (name, shape) in enumerate(sketch.inputs.items())
    }


def compute(sketch, values):
    (layer,) = sketch.layers
    return layer.compute(values, sketch.shapes[layer.target])


def test_float_and_integer_layers_have_the_same_kinds():
    assert {kind.__name__ for kind in typing.get_args(kinds.Layer)} == {
        kind.__name__ for kind in typing.get_args(integer.Layer)
    }


@pytest.mark.parametrize("kind", KINDS)
def test_a_layer_quantizes_to_its_counterpart(kind):
    sketch = example(kind)
    (layer,), (counterpart,) = sketch.layers, quantize(sketch.graph(), sketch.samples(8)).layers
    assert type(counterpart) is getattr(integer, kind.__name__)
    assert counterpart.operands == layer.operands == list(sketch.inputs)


@pytest.mark.parametrize("kind", KINDS)
def test_the_range_holds_every_sum(kind):
    sketch = example(kind)
    (layer,), values = sketch.layers, operands(sketch)
    low, high = layer.sum_range([(values[name].min().item(), values[name].max().item()) for name in values])
    sums = compute(sketch, values)
    assert low <= sums.min() and sums.max() <= high
    if kind.tight_range:
        assert high - low < 2 * (sums.max() - sums.min())


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind.copies_values])
def test_a_layer_that_copies_makes_no_new_values(kind):
    sketch = example(kind)
    values = operands(sketch)
    known = np.concatenate([[0], *(x.flatten() for x in values.values())])
    assert np.isin(compute(sketch, values), known).all()


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind.passes_gains])
def test_gains_pass_through_a_layer_that_says_so(kind):
    sketch = example(kind)
    values, gains = operands(sketch), torch.tensor([1.0, 3.0, 40.0])
    scaled = compute(sketch, values | {"x": values["x"] * gains})
    torch.testing.assert_close(scaled, compute(sketch, values) * gains)
