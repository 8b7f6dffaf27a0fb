"""Compiled programs on the RTL."""

import dataclasses

import numpy as np
import pytest

from bitdial_compiler import compile_model, estimate
from bitdial_driver import CoreDevice
from bitdial_golden.reference import run_codes
from bitdial_sim import Simulator
from bitdial_sim.stimulus import (
    MOVING_KINDS,
    ROW_KINDS,
    kinds_for,
    random_inputs,
    random_model,
    random_widths,
)
from bitdial_spec.config import PRESETS
from compiler.extremes import EXTREMES, ROW_EXTREMES, extreme_model
from cycles import measure
from shapes import SHAPES

TINY, REFERENCE = PRESETS["tiny"], PRESETS["reference"]
WITH_ROWS = dataclasses.replace(TINY, transformers=True)


def check(model, seed, batch=1, stalls=0, config=TINY, slack=200):
    codes, widths = random_inputs(model, seed, batch), random_widths(model, seed)
    image = compile_model(model, config, batch=batch)
    with CoreDevice(Simulator(config, stalls=stalls, seed=seed)) as device:
        found, stats = device.load_image(image).run(codes, widths)
    for name, expected in run_codes(model, codes, widths, list(found)).items():
        np.testing.assert_array_equal(found[name], expected, err_msg=name)
    predicted = estimate(image, widths)
    assert predicted.weight_bytes == stats.weight_bytes
    assert stalls or predicted.cycles == pytest.approx(stats.cycles, rel=0.05, abs=slack)


@pytest.mark.parametrize("seed", range(40))
def test_random_models_equal_golden(seed):
    model = random_model(TINY, seed, layers=5, elements=[500, 4000, 20000][seed % 3])
    check(model, seed, batch=1 + seed % 4 // 3, stalls=seed % 2 * 0.3)


@pytest.mark.parametrize("seed", range(30))
def test_every_option_equals_golden(seed):
    model = random_model(REFERENCE, seed, kinds=["conv", "linear", "depthwise", "grouped", "average"])
    check(model, seed, stalls=seed % 2 * 0.3, config=REFERENCE, slack=300)


@pytest.mark.parametrize("name", EXTREMES)
def test_extreme_shapes(name):
    check(extreme_model(name), 0)


@pytest.mark.parametrize(
    ("network", "at_8_bits", "at_4_bits"),
    [("resnet8", 56_000, 36_000), ("keywords", 17_000, 13_000), ("wake_words", 70_000, 54_500)],
)
def test_the_mlperf_tiny_shapes_keep_their_speed(network, at_8_bits, at_4_bits):
    with CoreDevice(Simulator(REFERENCE)) as device:
        rows = measure(device, REFERENCE, SHAPES[network](), range(1, 9))
    cycles = [row.cycles for row in rows]
    assert all(row.equals_golden for row in rows)
    assert cycles == sorted(cycles)
    assert cycles[7] <= at_8_bits
    assert cycles[3] <= at_4_bits
    assert [row.estimate for row in rows] == pytest.approx(cycles, rel=0.05)


@pytest.mark.parametrize("seed", range(24))
def test_random_transformer_layers_equal_golden(seed):
    kinds = [*MOVING_KINDS, *ROW_KINDS] if seed % 3 else kinds_for(WITH_ROWS)
    model = random_model(WITH_ROWS, seed, layers=4, elements=[500, 2000, 8000][seed // 8], kinds=kinds)
    check(model, seed, batch=1 + seed % 4 // 3, stalls=seed % 2 * 0.3, config=WITH_ROWS, slack=300)


@pytest.mark.parametrize("name", ROW_EXTREMES)
def test_extreme_shapes_of_transformer_layers(name):
    check(extreme_model(name), 0, config=WITH_ROWS)
