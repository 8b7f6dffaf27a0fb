"""On seeded random networks, compares float with the source, golden with float, and the RTL with golden."""

import dataclasses

import numpy as np
import pytest

import bitdial
from bitdial_golden.frontend import import_model
from bitdial_golden.graph.floating import predict
from bitdial_spec.config import PRESETS
from support.random_graphs import Layers, TransformerLayers, as_tuple, random_case, relative_error

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


@pytest.fixture(scope="module")
def device():
    with bitdial.connect("sim", config=dataclasses.replace(PRESETS["tiny"], transformers=True)) as device:
        yield device


def matches_the_source(case, folder, opset):
    x = case.inputs(64, seed=1)
    expected = case.expected(x)
    for source in (case.module, case.export(folder / "model.onnx", opset)):
        graph = import_model(source, x)
        assert relative_error(predict(graph, x), expected) < 1e-4
    assert relative_error(bitdial.quantize(graph, [case.inputs(256)]).golden(x, bits=8), expected) < 0.05


@pytest.mark.parametrize("seed", range(30))
def test_float_matches_the_source_and_golden_is_close(seed, tmp_path):
    matches_the_source(random_case(seed), tmp_path, (13, 17, 20)[seed % 3])


@pytest.mark.parametrize("seed", range(30, 58))
def test_the_core_equals_golden(seed, device):
    case = random_case(seed, Layers if seed < 50 else TransformerLayers)
    model, x = bitdial.quantize(case.module, [case.inputs(32)]), case.inputs(2, seed=1)
    net = device.load(model, force=True)
    for bits in (8, 4, 1):
        widths = {conv.name: bits for conv in model.convs}
        for found, expected in zip(
            as_tuple(net.run(x, widths)), as_tuple(model.golden(x, widths)), strict=True
        ):
            np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("seed", range(12))
def test_a_transformer_matches_the_source_and_golden_is_close(seed, tmp_path):
    matches_the_source(random_case(seed, TransformerLayers), tmp_path, (14, 17, 20)[seed % 3])
