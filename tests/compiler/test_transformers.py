"""The layers of transformers, compiled and run on the instruction interpreter."""

import dataclasses
import random

import numpy as np
import pytest
from msgspec.structs import replace

from bitdial_compiler import compile_model, estimate
from bitdial_compiler.perf.events import count_events
from bitdial_compiler.perf.row_cycles import row_work
from bitdial_sim.stimulus import MOVING_KINDS, ROW_KINDS, Sketch, kinds_for, random_model
from bitdial_spec.config import PRESETS
from bitdial_spec.errors import BitdialError
from bitdial_spec.isa import Gains, Opcode, Row, Turn
from bitdial_spec.layers import Factor
from compiler.extremes import ROW_EXTREMES, extreme_model
from compiler.test_compile import check, computes, moved, random_config

REFERENCE, TINY = PRESETS["reference"], PRESETS["tiny"]
SMALLEST = dataclasses.replace(TINY, transformers=True, scratchpad_kib=4, accumulator_depth=16)


def encoder(tokens, channels, heads):
    s = Sketch()
    x = s.input(1, tokens, channels, int16=True)
    y = s.norm(x)
    y = s.attention(s.centred(y, channels), s.conv(y, channels), s.conv(y, channels), heads)
    x = s.conv(y, channels, residual=x, int16=True)
    s.conv(s.conv(s.norm(x), 4 * channels, lookup=True), channels, residual=x, int16=True)
    return s.model()


@pytest.mark.parametrize("seed", range(60))
def test_random_models_equal_golden_on_random_configurations(seed):
    choose = random.Random(seed).choice
    config = dataclasses.replace(random_config(seed), transformers=True)
    size = {"layers": choose([2, 4, 7]), "elements": choose([300, 1000, 2000])}
    model = random_model(config, seed, **size, kinds=kinds_for(config))
    keep = [name for name in model.tensors if choose(range(7)) == 0]
    image = check(model, config, [seed], batch=choose([1, 1, 2, 3]), keep=keep)
    predicted = estimate(image, model.widths(4))
    assert predicted.cycles == sum(layer.cycles for layer in predicted.layers) > 0


@pytest.mark.parametrize("kind", [*MOVING_KINDS, *ROW_KINDS])
@pytest.mark.parametrize("config", [SMALLEST, REFERENCE], ids=["smallest", "reference"])
def test_each_kind_of_layer(kind, config):
    for seed in range(3):
        check(random_model(config, seed, layers=1, elements=3000, kinds=[kind]), config, [7 * seed])


@pytest.mark.parametrize("name", ROW_EXTREMES)
def test_extreme_shapes(name):
    check(extreme_model(name), SMALLEST, [9], batch=2)


@pytest.mark.parametrize(
    "build",
    [
        pytest.param(lambda s: s.norm(s.input(1, 2, 4100)), id="more channels than the row unit's table"),
        pytest.param(lambda s: s.norm(s.input(1, 2, 4202), groups=2), id="a group longer than that table"),
        pytest.param(lambda s: s.exp(s.input(1, 1, 65537)), id="more channels than an instruction has"),
    ],
)
def test_rows_that_fit_the_scratchpad_but_not_one_instruction(build):
    build(s := Sketch())
    check(s.model(), REFERENCE, [0])


def test_the_smallest_scratchpad_holds_a_tile_of_the_largest_array():
    s = Sketch()
    s.matmul(s.input(1, 3, 70, zero_point=0), s.input(1, 40, 70), transposed=True)
    check(s.model(), dataclasses.replace(REFERENCE, columns=64, scratchpad_kib=4))


def test_any_order_of_the_queues_gives_the_same_result():
    check(encoder(20, 16, 2), dataclasses.replace(SMALLEST, scratchpad_kib=8), range(24))


def test_the_row_unit_works_while_the_array_does():
    model = encoder(128, 192, 3)
    image = compile_model(model, REFERENCE)
    array = sum(each.busy_cycles for each in count_events(image, model.widths(8)).values())
    rows = sum(row_work(each).cycles for each in image.instructions if isinstance(each, Row | Turn))
    transfers = (moved(image, Opcode.LOAD) + image.outputs[model.layers[-1].target].size) / 5
    assert estimate(image, model.widths(8)).cycles < array + transfers + rows / 4


def test_a_table_is_read_once_for_all_the_strips():
    s = Sketch(1)
    s.norm(s.input(1, 2000, 64))
    image = check(s.model(), dataclasses.replace(TINY, transformers=True), [0])
    gains = [each.gains for each in image.instructions if isinstance(each, Row)]
    assert gains == [Gains.LOADED] + [Gains.KEPT] * (len(gains) - 1) and len(gains) > 2
    assert moved(image, Opcode.LOAD) == 2000 * 64 + 64 * 8


def test_a_reshape_costs_nothing():
    s = Sketch()
    s.conv(s.reshape(s.reshape(s.conv(s.input(4, 6, 16), 16), 1, 24), 3, 4), 8)
    assert set(check(s.model(), TINY).compute_layers) == {"conv0", "conv3"}


def test_windows_are_copied_with_about_an_instruction_each():
    s = Sketch()
    s.permute(s.input(28, 28, 32), np.arange(784).reshape(4, 7, 4, 7).swapaxes(1, 2).reshape(16, 49))
    assert len(computes(check(s.model(), REFERENCE, [0]))) <= 20


def test_a_permutation_can_be_concatenated():
    s = Sketch(3)
    x = s.permute(s.input(4, 30, 16), np.arange(120).reshape(4, 10, 3).swapaxes(0, 1).reshape(1, -1))
    y = s.concatenate([x, s.input(1, 120, 16, zero_point=s.tensors[x].zero_point)])
    s.tensors[y] = replace(s.tensors[y], zero_point=s.tensors[x].zero_point)
    s.layers[-1] = replace(
        s.layers[-1], parts=tuple(replace(p, factor=Factor(1, 0)) for p in s.layers[-1].parts)
    )
    check(s.model(), SMALLEST)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda s, x: s.norm(x), "'norm0': Norm"),
        (lambda s, x: s.softmax(x), "'exp0': Exp"),
        (lambda s, x: s.product(x, x), "'product0': Product"),
        (lambda s, x: s.transpose(x), "'transpose0': Transpose"),
        (lambda s, x: s.matmul(s.centred(x, 8), x, transposed=True), "'matmul1': MatMul"),
        (lambda s, x: s.conv(x, 8, int16=True), "'conv0': its int16 tensor"),
        (lambda s, x: s.conv(x, 8, residual=s.input(2, 2, 8, int16=True)), "'conv0': its int16 tensor"),
    ],
)
def test_a_core_without_the_option_refuses_by_name(build, message):
    build(s := Sketch(), s.input(2, 2, 8))
    with pytest.raises(BitdialError, match=f"{message} needs a core with the option transformers"):
        compile_model(s.model(), TINY)


@pytest.mark.parametrize("seed", range(6))
def test_a_core_without_the_option_permutes_and_interpolates(seed):
    config = PRESETS["ulx3s-25f"]
    check(random_model(config, seed, elements=1000, kinds=MOVING_KINDS), config, [seed])
