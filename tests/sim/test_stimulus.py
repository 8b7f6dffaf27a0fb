import typing

import numpy as np

from bitdial_golden.reference import run_codes
from bitdial_sim.stimulus import kinds_for, random_inputs, random_model, random_widths
from bitdial_spec.config import PRESETS
from bitdial_spec.layers import Layer
from bitdial_spec.model.modelfile import encode
from bitdial_spec.model.validation import validate

REFERENCE, TINY = PRESETS["reference"], PRESETS["tiny"]


def test_models_are_valid_varied_and_rarely_saturate():
    kinds, saturated = set(), []
    for seed in range(30):
        model = random_model(REFERENCE, seed, kinds=kinds_for(REFERENCE))
        validate(model)
        codes = run_codes(model, random_inputs(model, seed), random_widths(model, seed))
        kinds |= {type(layer) for layer in model.layers}
        saturated += [np.isin(codes[layer.target], (-128, 127)).mean() for layer in model.layers]
    assert kinds == set(typing.get_args(Layer))
    assert np.mean(saturated) < 0.1


def test_a_seed_gives_one_model():
    assert encode(random_model(TINY, 1)) == encode(random_model(TINY, 1)) != encode(random_model(TINY, 2))
