"""Compares the reference's row layers, products and int16 with the spec's formulas in Python integers."""

import math

import numpy as np
import pytest

from bitdial_golden import reference
from bitdial_spec import layers
from bitdial_spec.layers import Factor, Finish, Rescale, Residual, Tensor
from bitdial_spec.layers.rows import EXP_TABLE
from bitdial_spec.model import QuantizedModel
from bitdial_spec.model.boundary import plain_boundary
from bitdial_spec.model.validation import validate

NAMES = {"name": "layer", "source": "x", "target": "y"}


def tensor(random, *shape, int8=False, centred=False):
    int16 = not int8 and bool(random.integers(2))
    zero_point = 0 if int16 or centred else int(random.integers(-128, 128))
    return Tensor(shape=shape, scale=1.0, zero_point=zero_point, int16=int16)


def run(random, layer, **tensors):
    """Returns the codes of every tensor for one random sample, as Python integers."""
    inputs = {name: each.shape for name, each in tensors.items() if name != "y"}
    boundary = plain_boundary(inputs, {"y": tensors["y"].shape})
    model = QuantizedModel(tensors=tensors, layers=(layer,), boundary=boundary)
    validate(model)
    codes = {}
    for name, shape in inputs.items():
        limits = np.iinfo(tensors[name].dtype)
        codes[name] = random.integers(limits.min, limits.max, (2, *shape), limits.dtype, endpoint=True)
    return {name: x[1].astype(object) for name, x in reference.run_codes(model, codes, 8).items()}


def fine(codes, of):
    return codes if of.int16 else 256 * (codes - of.zero_point)


def rescale(random, channels, shift):
    gain, offset = (random.integers(-size, size, channels, np.int32) for size in (1 << 16, 1 << 13))
    return Rescale(shift=shift, gain=gain, gain_shift=16, offset=offset, low=-100, high=120)


def rescaled(a, b, e, how, channel, target):
    scaled = min(max((a * b) >> min(max(e + how.shift, 0), 31), -(1 << 17)), (1 << 17) - 1)
    result = (scaled * int(how.gain[channel]) + (1 << how.gain_shift - 1)) >> how.gain_shift
    result = min(max(result + int(how.offset[channel]), 256 * how.low), 256 * how.high + 255)
    return result if target.int16 else result >> 8


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("kind", "groups"), [("standard", 0), ("standard", 2), ("rms", 0), ("none", 0)])
def test_norm(kind, groups, seed):
    random = np.random.default_rng(seed)
    x, y, how = tensor(random, 2, 3, 6), tensor(random, 2, 3, 6), rescale(random, 6, 16 * (kind == "none"))
    layer = layers.Norm(**NAMES, kind=kind, groups=groups, epsilon=1 << 11 * seed, rescale=how)
    codes = run(random, layer, x=x, y=y)
    values = fine(codes["x"], x)
    for row, column, channel in np.ndindex(x.shape):
        peers = (values[..., channel // 3 * 3 :][..., :3] if groups else values[row, column]).ravel()
        mean = (sum(peers) + len(peers) // 2) // len(peers) if kind == "standard" else 0
        v = sum((peers - mean) ** 2) + layer.epsilon
        e = (v.bit_length() + 1) // 2
        b, e = (1 << 15, 0) if kind == "none" else ((2**30 - 1) // math.isqrt((v << 30) >> 2 * e), e)
        a = values[row, column, channel] - mean
        assert codes["y"][row, column, channel] == rescaled(a, b, e, how, channel, y)


@pytest.mark.parametrize("seed", range(4))
def test_exp(seed):
    random = np.random.default_rng(seed)
    x, y = tensor(random, 2, 3, 40), tensor(random, 2, 3, 40, int8=True, centred=True)
    codes = run(random, layers.Exp(**NAMES, factor=Factor(54321, 22 - seed)), x=x, y=y)
    values = fine(codes["x"], x)
    for place in np.ndindex(x.shape):
        t = (max(values[place[:2]]) - values[place]) * 54321 >> 22 - seed
        assert codes["y"][place] == ((EXP_TABLE[t % 128] >> t // 128) + 1) >> 1


@pytest.mark.parametrize("seed", range(4))
def test_divide_and_product(seed):
    random = np.random.default_rng(seed)
    x, y, z = (tensor(random, 2, 3, 6) for _ in range(3))
    how, weights = rescale(random, 6, 5), tensor(random, 4, 3, 5, int8=True, centred=True)
    codes = run(random, layers.Divide(**NAMES, weights="w", heads=2, rescale=how), x=x, y=y, w=weights)
    for (row, column, channel), a in np.ndenumerate(fine(codes["x"], x)):
        v = max(sum(codes["w"][2 * row + channel // 3, column] % 256), 1)
        e = v.bit_length()
        b = (2**30 - 1) // ((v << 15) >> e)
        assert codes["y"][row, column, channel] == rescaled(a, b, e, how, channel, y)
    how = rescale(random, 6, 14)
    codes = run(random, layers.Product(**NAMES, other="z", rescale=how), x=x, y=y, z=z)
    for place, a in np.ndenumerate(fine(codes["x"], x)):
        assert codes["y"][place] == rescaled(a, fine(codes["z"][place], z), 0, how, place[2], y)


def finished(total, factor, addend, added, target):
    fixed = (total * factor.multiplier << 12) >> factor.shift
    fixed += addend * 1234 >> 8 if added.int16 else (addend - added.zero_point) * 1234
    if target.int16:
        return min(max((fixed + 8) >> 4, -32768), 32767)
    return min(max(((fixed + 2048) >> 12) + target.zero_point, -128), 127)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("transposed", [False, True])
def test_matmul_with_a_repeating_residual(transposed, seed):
    random, terms = np.random.default_rng(seed), 1100 if seed else 3
    joined, apart = ((2, 3, 2 * terms), (4, 3, 5)) if transposed else ((2, 3, 10), (4, 3, terms))
    source, target = (joined, apart) if transposed else (apart, joined)
    x, y = tensor(random, *source, int8=True, centred=True), tensor(random, *target)
    z = tensor(random, 2, apart[2], joined[2], int8=True)
    r = tensor(random, 1 + seed % 2, 3 if seed < 2 else 1, target[2])
    finish = Finish(zero_point=y.zero_point, residual=Residual(source="r", multiplier=1234))
    factor = Factor(45678, 29)
    layer = layers.MatMul(**NAMES, other="z", heads=2, transposed=transposed, factor=factor, finish=finish)
    codes = run(random, layer, x=x, y=y, z=z, r=r)
    other = codes["z"] - z.zero_point
    for (row, column, channel), code in np.ndenumerate(codes["y"]):
        if transposed:
            head = slice(row % 2 * terms, (row % 2 + 1) * terms)
            total = codes["x"][row // 2, column, head] @ other[row // 2, channel, head]
        else:
            total = codes["x"][2 * row + channel // 5, column] @ other[row, :, channel]
        addend = codes["r"][row % r.shape[0], column % r.shape[1], channel]
        assert code == finished(2 * total, factor, addend, r, y)


@pytest.mark.parametrize("axis", [0, 1])
def test_interpolate(axis):
    random = np.random.default_rng(axis)
    x, y, r = tensor(random, 3, 3, 2, int8=True), tensor(random, 3, 3, 2), tensor(random, 3, 3, 2)
    first, weight, factor = np.int32([1, 0, 2]), np.uint8([255, 77, 0]), Factor(45678, 26)
    finish = Finish(zero_point=y.zero_point, residual=Residual(source="r", multiplier=1234))
    layer = layers.Interpolate(**NAMES, axis=axis, first=first, weight=weight, factor=factor, finish=finish)
    codes = run(random, layer, x=x, y=y, r=r)
    values = np.moveaxis(codes["x"] - x.zero_point, axis, 0)
    for place, code in np.ndenumerate(codes["y"]):
        line, i, w = values[:, place[1 - axis], place[2]], first[place[axis]], int(weight[place[axis]])
        total = 2 * ((256 - w) * line[i] + (w and w * line[i + 1]))
        assert code == finished(total, factor, codes["r"][place], r, y)
