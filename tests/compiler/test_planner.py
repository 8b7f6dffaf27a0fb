import pytest

from bitdial_compiler import compile_model, estimate
from bitdial_sim.stimulus import Sketch
from bitdial_spec.config import PRESETS


def cycles(height):
    """At a height of 64, each inner tensor is exactly as large as the scratchpad."""
    s = Sketch()
    x = s.conv(s.input(height, 64, 8), 64)
    for _ in range(4):
        x = s.conv(x, 64, 3, pads=1, groups=64)
    s.conv(x, 8)
    model = s.model()
    return estimate(compile_model(model, PRESETS["reference"]), model.widths(8)).cycles


@pytest.mark.parametrize("height", [63, 64])
def test_a_tensor_that_nearly_fits_the_scratchpad_costs_no_more_than_a_larger_one(height):
    assert cycles(height) < 1.05 * cycles(66)
