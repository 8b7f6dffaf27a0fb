"""Layers that write straight into a concatenation."""

import random

import pytest
from msgspec.structs import replace

from bitdial_compiler import compile_model
from bitdial_sim.stimulus import Sketch
from bitdial_spec.config import PRESETS
from bitdial_spec.layers import Factor
from compiler.test_compile import check, random_config


def join(sketch, names):
    """Concatenates tensors that share their zero point with the result, as the quantizer has them do."""
    joined = sketch.concatenate(names)
    for name in *names, joined:
        sketch.tensors[name] = replace(sketch.tensors[name], zero_point=-9)
    layer = sketch.layers[-1]
    sketch.layers[-1] = replace(
        layer, parts=tuple(replace(p, factor=Factor(1 << 15, 15)) for p in layer.parts)
    )
    return joined


def test_the_branches_of_a_fire_module_are_not_copied():
    s = Sketch()
    x = s.input(12, 12, 16)
    s.conv(join(s, [s.conv(x, 64), s.conv(x, 40, 3, pads=1)]), 8)
    model, config = s.model(), PRESETS["reference"]
    assert set(compile_model(model, config).compute_layers) == {conv.name for conv in model.convs}
    check(model, config)
    check(model, config, keep=list(model.tensors))


@pytest.mark.parametrize("seed", range(50))
def test_any_branches_are_exact(seed):
    choose, s = random.Random(seed).choice, Sketch(seed)
    x = s.input(choose([1, 1, 5, 20]), choose([1, 7, 30]), choose([3, 8, 24, 70]))
    channels = s.shape(x)[2]
    branches = [
        lambda: s.conv(x, choose([5, 8, 12, 40])),
        lambda: s.conv(x, choose([8, 33]), 3, pads=1, lookup=True),
        lambda: s.conv(x, channels, 3, pads=1, groups=channels),
        lambda: s.conv(x, channels, residual=x),
        lambda: s.max_pool(x, 3, pads=1),
        lambda: s.gate(x, s.average_pool(x, s.shape(x)[:2])),
        lambda: join(s, [s.conv(x, 8), s.conv(x, 16)]),
    ]
    join(s, [choose(branches)() for _ in range(choose([2, 3]))])
    check(s.model(), random_config(seed), seeds=[seed], batch=choose([1, 2]))
