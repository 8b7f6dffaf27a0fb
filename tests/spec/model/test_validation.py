"""Changes one field of a valid model at a time. Each result must either be refused or run."""

import contextlib
from pathlib import Path

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

from bitdial_golden import reference
from bitdial_sim.stimulus import random_inputs, random_model
from bitdial_sim.stimulus.random_sequences import MOVING_KINDS, ROW_KINDS
from bitdial_spec.config import Config
from bitdial_spec.errors import BitdialError
from bitdial_spec.limits import MAX_LAYERS
from bitdial_spec.model import modelfile
from bitdial_spec.model.validation import validate

MODEL = modelfile.load(Path(__file__).parents[1] / "version1.bitdial")


def mutations(value):
    """Yields copies of a value, each with one leaf changed."""
    match value:
        case msgspec.Struct():
            for name in value.__struct_fields__:
                yield from (replace(value, **{name: each}) for each in mutations(getattr(value, name)))
        case dict():
            for key in value:
                yield {other: value[other] for other in value if other != key}
                yield from (value | {key: each} for each in mutations(value[key]))
        case tuple():
            for index, item in enumerate(value):
                yield from ((*value[:index], each, *value[index + 1 :]) for each in mutations(item))
        case np.ndarray():
            yield from (value[:-1], value.astype(np.int64), np.full_like(value, 99))
        case bool():
            yield not value
        case int():
            yield from (-1, 0, value + 1, 1 << 70)
        case float():
            yield 0.0
        case str():
            yield "unknown"


def test_what_passes_runs():
    x = np.ones((1, *MODEL.boundary.inputs[0].shape), np.float32)
    refused = ran = 0
    for model in mutations(replace(MODEL, sensitivity={}, agreement={})):
        try:
            validate(model)
        except BitdialError:
            refused += 1
        else:
            with contextlib.suppress(BitdialError):
                reference.run(model, x, 3)
                ran += 1
    assert refused > 500 and ran > 100


@pytest.mark.parametrize("kind", [*MOVING_KINDS, *ROW_KINDS])
def test_a_layer_of_a_transformer_is_saved_whole_and_what_passes_runs(kind, tmp_path):
    valid = random_model(Config(), 1, layers=1, elements=100, kinds=[kind])
    modelfile.save(valid, tmp_path / "model.bitdial")
    assert modelfile.encode(modelfile.load(tmp_path / "model.bitdial")) == modelfile.encode(valid)
    refused = 0
    for field in "layers", "tensors":
        for value in mutations(getattr(valid, field)):
            model = replace(valid, **{field: value})
            try:
                validate(model)
            except BitdialError:
                refused += 1
            else:
                reference.run_codes(model, random_inputs(model, 0), 8)
    assert refused > 20


def with_first_layer(**fields):
    return replace(MODEL, layers=(replace(MODEL.layers[0], **fields), *MODEL.layers[1:]))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (replace(MODEL, layers=MODEL.layers[::-1]), "no earlier layer writes"),
        (replace(MODEL, layers=MODEL.layers * MAX_LAYERS), "the limit is"),
        (replace(MODEL, layers=MODEL.layers * 2), "same name"),
        (replace(MODEL, prepared=(9,)), "from 1 to 8"),
        (replace(MODEL, agreement={8: 1.5}), "between 0 and 1"),
        (replace(MODEL, profiles={"lean": {"missing": 4}}), "profile 'lean'.*missing"),
        (with_first_layer(weights=MODEL.layers[0].weights[1:]), "the weights must be int8"),
        (
            with_first_layer(tables=replace(MODEL.layers[0].tables, shift=MODEL.layers[0].tables.shift | 63)),
            "a shift is 63",
        ),
    ],
)
def test_the_message_names_the_fault(model, message):
    with pytest.raises(BitdialError, match=message):
        validate(model)
