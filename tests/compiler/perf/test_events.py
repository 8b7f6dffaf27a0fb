import dataclasses
import math

import pytest

import bitdial
from bitdial_compiler import compile_model
from bitdial_compiler.perf.events import count_events
from bitdial_sim.stimulus import ROW_KINDS, Sketch, random_inputs, random_model, random_widths
from bitdial_spec.config import PRESETS
from bitdial_spec.layers import RowLayer

HALTING_CYCLES = 16
"""The few cycles at the end of a run that the core counts as neither busy nor stalled."""


@pytest.fixture(scope="module")
def device():
    with bitdial.connect("sim", "tiny") as device:
        yield device


@pytest.mark.parametrize("seed", range(12))
def test_the_counts_equal_the_cores_counters(device, seed):
    model = random_model(device.config, seed)
    widths, net = random_widths(model, seed), device.load(model, batch=1)
    net.run_codes(random_inputs(model, seed), widths)
    stats, events = net.stats, count_events(compile_model(model, device.config), widths)
    assert sum(layer.read_bytes for layer in events.values()) == stats.read_bytes
    assert sum(layer.write_bytes for layer in events.values()) == stats.write_bytes
    assert all(events[layer.name].weight_bytes == layer.weight_bytes for layer in stats.layers)
    busy = sum(layer.busy_cycles for layer in events.values())
    assert 0 <= stats.cycles - stats.stalls - busy <= HALTING_CYCLES


@pytest.mark.parametrize("seed", range(4))
def test_the_counts_include_the_row_unit(seed):
    config = dataclasses.replace(PRESETS["tiny"], transformers=True)
    model = random_model(config, seed, elements=1000, kinds=ROW_KINDS)
    with bitdial.connect("sim", config) as device:
        net = device.load(model, batch=1)
        net.run_codes(random_inputs(model, seed))
    stats, events = net.stats, count_events(compile_model(model, config), model.widths(8))
    assert sum(layer.read_bytes for layer in events.values()) == stats.read_bytes
    assert sum(layer.write_bytes for layer in events.values()) == stats.write_bytes
    assert sum(layer.cycles for layer in stats.layers) == stats.cycles
    for layer in model.layers:
        if isinstance(layer, RowLayer):
            assert events[layer.name].outputs >= math.prod(model.tensors[layer.target].shape)


@pytest.mark.parametrize("bits", range(1, 9))
def test_a_layer_that_fills_the_array(bits):
    sketch = Sketch()
    sketch.conv(sketch.input(5, 10, 128), 64)
    model = sketch.model()
    (events,) = count_events(compile_model(model, PRESETS["reference"]), model.widths(bits)).values()
    windows = 50 * 2 * 2  # Pixels, halves of the inputs, and halves of the outputs.
    assert events.plane_operations == 50 * 128 * 64 * bits
    assert events.multiplies == windows * 32
    assert events.outputs == 50 * 64
    assert events.weight_bytes == 128 * 64 * bits // 8
    assert events.scratchpad_bytes == 50 * 128 + windows * bits * 64 + 2 * 50 * 64
    assert events.buffer_bytes == 2 * (windows * bits * 32 * 4 + events.weight_bytes + 64 * 8)
