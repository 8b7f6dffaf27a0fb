"""Compares the reference with the spec's formulas, written out element by element in Python integers."""

import itertools

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from bitdial_golden import reference
from bitdial_spec.errors import BitdialError
from bitdial_spec.layers import (
    CHANNEL_TABLES,
    WIDTHS,
    AveragePool,
    Conv,
    Factor,
    Finish,
    Gate,
    Gather,
    MaxPool,
    Part,
    Residual,
    Tables,
    Tensor,
    Window,
)
from bitdial_spec.model import QuantizedModel
from bitdial_spec.model.boundary import plain_boundary
from bitdial_spec.model.validation import validate


def one_layer(layer, **tensors):
    inputs = {name: tensor.shape for name, tensor in tensors.items() if name != "y"}
    boundary = plain_boundary(inputs, {"y": tensors["y"].shape})
    model = QuantizedModel(tensors=tensors, layers=(layer,), boundary=boundary)
    validate(model)
    return model


def tensor(*shape, zero_point=0, wide=False):
    return Tensor(shape=shape, scale=1.0, zero_point=zero_point, wide=wide)


def conv(weights, multiplier=1, shift=0, bias=0, weight_zero=0, groups=1, window=None, finish=None):
    def table(values, dtype):
        return np.broadcast_to(values, (8, len(weights))).astype(dtype)

    tables = Tables(
        multiplier=table(multiplier, np.uint16),
        shift=table(shift, np.uint8),
        bias=table(bias, np.int32),
        weight_zero=table(weight_zero, np.int16),
    )
    return Conv(
        name="conv",
        source="x",
        target="y",
        window=window or Window(kernel=weights.shape[1:3]),
        groups=groups,
        weights=weights.astype(np.int8),
        tables=tables,
        finish=finish or Finish(zero_point=0),
    )


def spelled_out(model, codes, width, y, x, c):
    """Returns one output element of a one-layer model, for one sample."""
    (layer,), tensors = model.layers, model.tensors

    def centred(name, *place):
        return int(codes[name][place]) - tensors[name].zero_point

    def taps(channel, padding):
        window, (rows, columns, _) = layer.window, tensors["x"].shape
        for i, j in np.ndindex(*window.kernel):
            row = y * window.stride[0] + i * window.dilation[0] - window.pads[0]
            column = x * window.stride[1] + j * window.dilation[1] - window.pads[1]
            yield (
                int(codes["x"][row, column, channel])
                if 0 <= row < rows and 0 <= column < columns
                else padding
            )

    zero_point = tensors["x"].zero_point
    finish = Finish(zero_point=tensors["y"].zero_point) if isinstance(layer, Gather) else layer.finish
    match layer:
        case Conv(tables=tables):
            outputs, _, _, inputs = layer.weights.shape
            total = int(tables.bias[width - 1, c])
            for k in range(inputs):
                seen = taps(c // (outputs // layer.groups) * inputs + k, zero_point)
                for q, code in zip(layer.weights[c, :, :, k].ravel().tolist(), seen, strict=True):
                    level = (2 * (q >> 8 - width) + 1) << 8 - width
                    total += (level - int(tables.weight_zero[width - 1, c])) * code
            factor = Factor(int(tables.multiplier[width - 1, c]), int(tables.shift[width - 1, c]))
        case MaxPool(factor=factor):
            total = max(taps(c, -128)) - zero_point
        case AveragePool():
            total = sum(code - zero_point for code in taps(c, zero_point))
            factor = layer.factors[layer.row_divisors[y] * layer.column_divisors[x]]
        case Gate():
            factor = layer.channel_factors[c] if layer.channel_factors else layer.factor
            total = 2 * centred("x", y, x, c) * centred("g", 0, 0, c)
        case Gather():
            total, factor = 0, Factor(0, 0)
            for part in layer.parts:
                if min(place := (part.rows[y], part.columns[x], part.channels[c])) >= 0:
                    total, factor = centred(part.source, *place), part.factor
    fixed = min(max(total * factor.multiplier * 4096 // 2**factor.shift, -(2**26)), 2**26 - 1)
    if finish.residual:
        fixed += centred("r", y, x, c) * finish.residual.multiplier
    if tensors["y"].wide:
        return fixed
    code = min(max((fixed + 2048) // 4096 + finish.zero_point, finish.low), finish.high)
    if finish.lookup is None:
        return code
    table = finish.lookup[factor.multiplier % 4] if finish.lookup.shape == (4, 256) else finish.lookup
    return int(table[code + 128])


def random_model(kind, rng):
    def numbers(low, high, count=2):
        return tuple(rng.integers(low, high + 1, count).tolist())

    def activation(*shape):
        return tensor(*shape, zero_point=int(rng.integers(-128, 128)))

    def factor(shift):
        return Factor(int(rng.integers(1 << 15, 1 << 16)), shift)

    window = Window(kernel=numbers(1, 3), stride=numbers(1, 3), dilation=numbers(1, 2), pads=numbers(0, 2))
    groups, inputs, outputs = numbers(1, 3, 3)
    x = activation(*numbers(2, 6), groups * inputs)
    shape = x.shape if kind is Gate else (*numbers(1, 4), groups * (outputs if kind is Conv else inputs))
    tensors = {"x": x, "r": activation(*shape), "y": activation(*shape)}
    if kind is Gather:
        owner = rng.integers(3, size=shape[2])
        parts = []
        for number, name in enumerate("xr"):
            indices = [
                rng.integers(-1, limit, size) for limit, size in zip(tensors[name].shape, shape, strict=True)
            ]
            indices[2][owner != number] = -1
            rows, columns, channels = (index.astype(np.int32) for index in indices)
            parts.append(Part(source=name, rows=rows, columns=columns, channels=channels, factor=factor(16)))
        return one_layer(Gather(name="gather", target="y", parts=tuple(parts)), **tensors)
    if rng.random() < 0.3:
        tensors["y"] = tensor(*shape, wide=True)
    lookup_shape = (CHANNEL_TABLES, 256) if kind is Conv and rng.random() < 0.5 else 256
    finish = Finish(
        zero_point=numbers(-40, 40)[0],
        low=numbers(-128, -60)[0],
        high=numbers(60, 127)[0],
        residual=Residual(source="r", multiplier=numbers(0, 3000)[0]) if rng.random() < 0.5 else None,
        lookup=rng.integers(-128, 128, lookup_shape, np.int8) if rng.random() < 0.5 else None,
    )
    common = {"name": "layer", "source": "x", "target": "y", "finish": finish}
    if kind is Conv:
        tables = ((1 << 15, 1 << 16), (24, 28), (-9999, 9999), (-512, 512))
        columns = (rng.integers(*limits, (8, shape[2])) for limits in tables)
        layer = conv(
            rng.integers(-128, 128, (shape[2], *window.kernel, inputs)), *columns, groups, window, finish
        )
    elif kind is MaxPool:
        layer = MaxPool(**common, window=window, factor=factor(17))
    elif kind is Gate:
        own = tuple(factor(25) for _ in range(shape[2] * (shape[0] % 2)))
        layer = Gate(**common, gate="g", factor=factor(25), channel_factors=own)
        tensors["g"] = activation(1, 1, shape[2])
    else:
        rows, columns = numbers(1, 3, shape[0]), numbers(1, 3, shape[1])
        factors = {divisor: factor(18) for divisor in range(1, 10)}
        layer = AveragePool(
            **common, window=window, row_divisors=rows, column_divisors=columns, factors=factors
        )
    return one_layer(layer, **tensors)


def random_codes(model, count, rng):
    return {
        port.tensor: rng.integers(-128, 128, (count, *port.shape), np.int8) for port in model.boundary.inputs
    }


@pytest.mark.parametrize("kind", [Conv, MaxPool, AveragePool, Gate, Gather])
def test_every_element_follows_the_spec(kind):
    for seed in range(64):
        rng, width = np.random.default_rng(seed), seed % 8 + 1
        model = random_model(kind, rng)
        codes = random_codes(model, 2, rng)
        found = reference.run_codes(model, codes, width)["y"]
        for sample, *place in np.ndindex(found.shape):
            one = {name: array[sample] for name, array in codes.items()}
            assert found[sample, *place] == spelled_out(model, one, width, *place), (seed, place)


def test_steps_and_strips_do_not_change_results(monkeypatch):
    rng = np.random.default_rng(1)
    models = [random_model(Conv, rng) for _ in range(8)]
    cases = [(model, random_codes(model, 5, rng)) for model in models]
    expected = [reference.run_codes(model, codes, 5)["y"] for model, codes in cases]
    monkeypatch.setattr(reference, "STEP_ELEMENTS", 100)
    monkeypatch.setattr(reference.convolution, "PATCH_ELEMENTS", 1)
    for (model, codes), y in zip(cases, expected, strict=True):
        np.testing.assert_array_equal(reference.run_codes(model, codes, 5, ["y"])["y"], y)


@pytest.mark.parametrize(("taps", "groups"), [(512, 1), (32768, 1), (65535, 1), (4096, 2)])
def test_long_sums_are_exact(taps, groups):
    """The bias cancels all but 77 of a sum far past 2^24, so an error of one would show."""
    weights, x = np.full((groups, taps, 1, 1), -128), np.full((1, taps, 1, groups), -128, np.int8)
    weights[:, ::7], x[:, ::3] = -127, -127
    total = int(((2 * weights[0] + 1).ravel() * x[0, :, 0, 0]).sum())
    model = one_layer(
        conv(weights, bias=77 - total, groups=groups), x=tensor(taps, 1, groups), y=tensor(1, 1, groups)
    )
    with torch.autocast("cpu"):
        assert (reference.run_codes(model, {"x": x}, 8)["y"] == 77).all()


@pytest.mark.parametrize(
    ("total", "multiplier", "shift", "code"),
    [
        (1, 1, 1, 1),  # Ties go up, for negative numbers too.
        (-1, 1, 1, 0),
        (-3, 1, 1, -1),
        (2**19 - 1, 1, 20, 0),  # Just short of a tie, which a second rounding would carry over.
        (-(2**19) - 1, 1, 20, -1),
        (2**31 - 1, 65535, 16, 127),
        (-(2**31), 65535, 16, -128),
        (2**31 - 1, 65535, 0, 127),
        (-(2**31), 65535, 62, 0),
    ],
)
def test_rounding_and_limits(total, multiplier, shift, code):
    layer = conv(np.zeros((1, 1, 1, 1)), multiplier, shift, bias=total)
    model = one_layer(layer, x=tensor(1, 1, 1), y=tensor(1, 1, 1))
    assert reference.run(model, np.zeros((1, 1, 1, 1)), 8).item() == code


def test_the_multiplier_at_the_running_width_chooses_the_table_and_keeps_its_low_bits():
    """Table t adds 20 t to its code, and the code is the multiplier itself."""
    tables = (np.arange(-128, 128) + 20 * np.arange(CHANNEL_TABLES)[:, None]).clip(max=127).astype(np.int8)
    multipliers = np.add.outer(WIDTHS, np.arange(6))
    layer = conv(np.zeros((6, 1, 1, 1)), multipliers, bias=1, finish=Finish(zero_point=0, lookup=tables))
    model = one_layer(layer, x=tensor(1, 1, 1), y=tensor(1, 1, 6))
    for width, codes in [(8, [8, 29, 50, 71, 12, 33]), (3, [63, 4, 25, 46, 67, 8])]:
        assert reference.run(model, np.zeros((1, 1, 1, 1)), width).ravel().tolist() == codes


@pytest.mark.parametrize(
    ("kind", "shape", "message"),
    [
        *((kind, (CHANNEL_TABLES, 256), "only a convolution") for kind in (MaxPool, AveragePool, Gate)),
        *((Conv, shape, "lookup table must be") for shape in [(1, 256), (3, 256), (4, 255), (1024,), ()]),
    ],
)
def test_other_numbers_of_tables_are_refused(kind, shape, message):
    model = random_model(kind, np.random.default_rng(0))
    layer = replace(model.layers[0], finish=Finish(zero_point=0, lookup=np.zeros(shape, np.int8)))
    with pytest.raises(BitdialError, match=message):
        one_layer(layer, **model.tensors)


def test_all_weights_at_all_widths():
    weights = np.arange(-128, 128).reshape(256, 1, 1, 1)
    model = one_layer(conv(weights, shift=12), x=tensor(1, 1, 1), y=tensor(1, 1, 256, wide=True))
    for width, x in itertools.product(WIDTHS, (-128, 1, 127)):
        step = 256 // 2**width
        middles = 2 * (weights.ravel() // step * step) + step
        np.testing.assert_array_equal(
            reference.run(model, np.full((1, 1, 1, 1), x), width).ravel(), middles * x
        )
    assert set(reference.run(model, np.ones((1, 1, 1, 1)), 1).ravel()) == {-128, 128}


def test_empty_batch_and_bad_arguments():
    model = one_layer(conv(np.ones((2, 1, 1, 3))), x=tensor(1, 1, 3), y=tensor(1, 1, 2))
    x = np.zeros((1, 1, 1, 3), np.int8)
    assert reference.run(model, x[:0], 4).shape == (0, 1, 1, 2)
    for codes, bits, message in [
        ({"x": x}, 9, "from 1 to 8"),
        ({"z": x}, 8, "inputs are"),
        ({"x": x[..., :2]}, 8, "of shape"),
        ({"x": x.astype(np.int32)}, 8, "int8 codes"),
    ]:
        with pytest.raises(BitdialError, match=message):
            reference.run_codes(model, codes, bits)
