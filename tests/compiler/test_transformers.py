"""The layers of transformers, compiled and run on the instruction interpreter."""

import dataclasses
import random

import pytest

from bitdial_compiler import estimate
from bitdial_sim.stimulus import MOVING_KINDS, ROW_KINDS, kinds_for, random_model
from bitdial_spec.config import PRESETS
from compiler.test_compile import check, random_config

REFERENCE = PRESETS["reference"]
SMALLEST = dataclasses.replace(PRESETS["tiny"], transformers=True, scratchpad_kib=4, accumulator_depth=16)


@pytest.mark.parametrize("seed", range(100))
def test_random_models_equal_golden_on_random_configurations(seed):
    choose = random.Random(seed).choice
    config = dataclasses.replace(random_config(seed), transformers=True)
    size = {"layers": choose([2, 4, 7]), "elements": choose([300, 1500, 3000])}
    model = random_model(config, seed, **size, kinds=kinds_for(config))
    keep = [name for name in model.tensors if choose(range(7)) == 0]
    image = check(model, config, [seed], batch=choose([1, 1, 2, 5]), keep=keep)
    predicted = estimate(image, model.widths(4))
    assert predicted.cycles == sum(layer.cycles for layer in predicted.layers) > 0


@pytest.mark.parametrize("kind", [*MOVING_KINDS, *ROW_KINDS])
@pytest.mark.parametrize("config", [SMALLEST, REFERENCE], ids=["smallest", "reference"])
def test_each_kind_of_layer(kind, config):
    for seed in range(5):
        check(random_model(config, seed, layers=1, elements=3000, kinds=[kind]), config, [5 * seed])
