"""Folded planes, depthwise sweeps and parked weights."""

import dataclasses
import random

import pytest
from msgspec.structs import replace

from bitdial_compiler import compile_model, estimate
from bitdial_compiler.perf.events import count_events
from bitdial_compiler.schedule import parking
from bitdial_sim.stimulus import Sketch
from bitdial_spec.config import PRESETS, Config
from bitdial_spec.isa import Compute, Mode
from bitdial_spec.layers import WIDTHS
from compiler.test_compile import check

REFERENCE = PRESETS["reference"]


def computes(model, config=REFERENCE):
    return [each for each in compile_model(model, config).instructions if isinstance(each, Compute)]


def busy_cycles(model, width, config=REFERENCE):
    events = count_events(compile_model(model, config), model.widths(width))
    return sum(each.busy_cycles for each in events.values())


def pointwise(inputs, outputs):
    s = Sketch(inputs)
    s.conv(s.input(16, 16, inputs), outputs)
    return s.model()


@pytest.mark.parametrize("inputs", [16, 32, 48, 80, 96])
def test_no_row_idles_at_8_bits_if_the_inputs_are_whole_quarters(inputs):
    model = pointwise(inputs, 16)
    assert busy_cycles(model, 8) == 16 * 16 * inputs * 16 // REFERENCE.macs
    check(model, REFERENCE)


@pytest.mark.parametrize("seed", range(12))
def test_fewer_bits_never_take_more_passes(seed):
    choose = random.Random(seed).randint
    model = pointwise(choose(8, 200), choose(1, 100))
    cycles = [busy_cycles(model, width) for width in WIDTHS]
    assert cycles == sorted(cycles)


def test_a_model_prepared_for_2_bits_is_not_slowed_by_folding():
    model = replace(pointwise(48, 16), prepared=(8, 4, 2))
    assert busy_cycles(model, 2) == busy_cycles(model, 2, Config(fold_planes=False))


@pytest.mark.parametrize("seed", range(60))
def test_any_depthwise_geometry_is_exact(seed):
    choose = random.Random(seed).choice
    s, channels = Sketch(seed), choose([3, 8, 16, 24, 40])
    x = s.input(choose([1, 9, 40]), choose([1, 6, 23, 50]), channels)
    kernel, stride, dilation = (
        (choose(row), choose(row)) for row in ([1, 2, 3, 3, 5, 7], [1, 1, 2, 3], [1, 1, 2])
    )
    pads = [choose([(k - 1) * d // 2, 0, 3]) for k, d in zip(kernel * 2, dilation * 2, strict=True)]
    geometry = kernel, stride, tuple(pads), dilation
    s.conv(x, channels, *geometry, groups=channels) if seed % 4 else s.average_pool(x, *geometry)
    config = dataclasses.replace(
        REFERENCE, scratchpad_kib=choose([4, 256]), accumulator_depth=choose([16, 512])
    )
    check(s.model(), config, seeds=[seed], batch=choose([1, 1, 2]))


@pytest.mark.parametrize(
    ("channels", "kernel", "stride", "passes"), [(32, 3, 1, 3), (32, 5, 1, 10), (32, 5, 2, 10), (8, 3, 1, 3)]
)
def test_a_depthwise_pass_takes_three_taps(channels, kernel, stride, passes):
    s = Sketch()
    s.conv(s.input(40, 40, channels), channels, kernel, stride, kernel // 2, groups=channels)
    first = computes(s.model())[0]
    assert (first.mode, first.kernel_height * first.kernel_width, first.tile_words) == (
        Mode.DEPTHWISE,
        passes,
        4,
    )


@pytest.mark.parametrize(("inputs", "outputs"), [(64, 300), (176, 72), (1024, 2000), (16, 400)])
def test_parked_weights_are_exact_and_save_cycles(inputs, outputs, monkeypatch):
    s = Sketch()
    x = s.conv(s.conv(s.input(20, 20, 64), 64), 64, 5, pads=2)
    s.conv(s.conv(s.conv(s.max_pool(x, 20), inputs), outputs), 900)
    model = s.model()
    assert any(each.parked for each in computes(model))
    check(model, REFERENCE, seeds=range(3))
    parked = compile_model(model, REFERENCE)
    monkeypatch.setattr(parking, "FURTHEST", 0)
    plain = compile_model(model, REFERENCE)
    for width in WIDTHS:
        with_it, without = (estimate(image, model.widths(width)) for image in (parked, plain))
        assert with_it.weight_bytes == without.weight_bytes
        assert with_it.cycles < without.cycles or width < 4
