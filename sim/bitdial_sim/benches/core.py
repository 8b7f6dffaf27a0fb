"""Runs models on the shipped Verilog, through the real compiler and driver, against the golden model."""

import copy
from collections.abc import Sequence

import numpy as np

from bitdial_compiler import compile_model, estimate
from bitdial_driver import CoreDevice, Net
from bitdial_golden.reference import run_codes
from bitdial_spec.layers import WIDTHS
from bitdial_spec.model import Bits, QuantizedModel

from ..stimulus import KINDS, Sketch, kinds_for, random_inputs, random_model, random_widths
from .bus import CHANNELS, BusTransport, bus_test
from .environment import CONFIG

TIMEOUT_CYCLES = 5000
MODEL_CYCLES = 2500
"""Random models are drawn until the cost model expects no more than this, since bus models are slow."""
DRAWS = 100


@bus_test(cycles=200_000)
def one_upload_at_every_width(bus: BusTransport) -> None:
    """Runs one upload at all eight bit widths.

    The model has a layer of few channels, one that ends just past a tile, a depthwise one with a residual,
    and one with int32 outputs. The first has one lookup table, and the second a set.
    """
    sketch = Sketch(_seed(bus))
    x = sketch.conv(sketch.input(3, 3, 3), 5, 3, pads=1, clamp=True, lookup=True)
    x = sketch.conv(x, CONFIG.columns + 1, 2, lookup=True, by_channel=True)
    x = sketch.conv(x, CONFIG.columns + 1, (3, 2), pads=(1, 0, 1, 1), groups=CONFIG.columns + 1, residual=x)
    sketch.conv(x, 10, wide=True)
    device = CoreDevice(bus, patience=TIMEOUT_CYCLES)
    net = device.load(sketch.model(), batch=1)
    uploaded = device.uploaded_bytes
    weight_bytes = {}
    for width in bus.random.permutation(WIDTHS).tolist():
        _check(bus, net, width)
        weight_bytes[width] = net.stats.weight_bytes
    assert device.uploaded_bytes == uploaded, "changing the width uploaded something"
    rising = [weight_bytes[width] for width in WIDTHS]
    assert rising == sorted(rising) and rising[0] < rising[-1], f"the weight bytes by width are {rising}"


@bus_test(cycles=200_000)
def each_kind_of_layer(bus: BusTransport) -> None:
    device = CoreDevice(bus, patience=TIMEOUT_CYCLES)
    for kind in kinds_for(CONFIG):
        model = _small_model(bus, layers=1, kinds=[kind])
        _check(bus, device.load(model, batch=1), random_widths(model, _seed(bus)), f"a {kind} layer")


@bus_test(cycles=300_000)
def random_graphs_take_turns(bus: BusTransport) -> None:
    """Runs three models twice each, with new bit widths and stalls and no reset. One keeps every tensor."""
    device = CoreDevice(bus, patience=TIMEOUT_CYCLES)
    choices = KINDS, kinds_for(CONFIG), kinds_for(CONFIG)
    first, second, third = (_small_model(bus, layers=3, kinds=kinds) for kinds in choices)
    nets = [
        device.load(first, batch=1),
        device.load(second, batch=2),
        device.load(third, batch=1, keep=[layer.target for layer in third.layers]),
    ]
    for turn, net in enumerate(nets * 2):
        bus.stalls.update({channel: float(bus.random.choice([0, 0.2, 0.6])) for channel in CHANNELS})
        widths = random_widths(net.model, _seed(bus))
        _check(bus, net, widths, f"turn {turn}", samples=2 if net.model is second else 1)


@bus_test(cycles=300_000)
def short_runs_at_every_width(bus: BusTransport) -> None:
    """Runs each kind of tail, paired and not, alone and after a whole chunk."""
    sketch, quarter = Sketch(_seed(bus)), CONFIG.rows // 4
    x = sketch.input(1, 2, quarter)
    for quarters in 2, 3, 5, 7:
        x = sketch.conv(x, quarters * quarter)
    sketch.conv(x, quarter, (1, 2), pads=(0, 1, 0, 0))
    x = sketch.input(1, 3, 2 * quarter)
    sketch.conv(sketch.conv(x, CONFIG.columns // 2), 2 * quarter, residual=x)
    for quarters in 1, 3:
        sketch.conv(sketch.input(1, 1, quarters * quarter), CONFIG.columns // 2)
    net = CoreDevice(bus, patience=TIMEOUT_CYCLES).load(sketch.model(), batch=1)
    for width in WIDTHS:
        _check(bus, net, width)


@bus_test(cycles=300_000)
def depthwise_sweeps(bus: BusTransport) -> None:
    """Runs kernels whose passes have one, two and three taps: along rows, down columns, and at stride 2."""
    sketch, channels = Sketch(_seed(bus)), CONFIG.columns
    x = sketch.input(2, 9, channels)
    x = sketch.conv(x, channels, (2, 3), pads=(1, 1, 0, 1), groups=channels, residual=x)
    x = sketch.conv(x, channels, (1, 7), pads=(0, 3, 0, 3), groups=channels)
    sketch.average_pool(x, (1, 5), pads=(0, 0, 0, 0))
    sketch.conv(x, channels, (1, 5), 2, (0, 2, 0, 2), groups=channels)
    sketch.average_pool(x, (2, 7), (1, 9))
    sketch.conv(sketch.input(12, 2, channels), channels, (3, 1), pads=(1, 0, 1, 0), groups=channels)
    net = CoreDevice(bus, patience=TIMEOUT_CYCLES).load(sketch.model(), batch=1)
    for width in 8, 3:
        _check(bus, net, width)


@bus_test(cycles=300_000)
def parked_weights(bus: BusTransport) -> None:
    """A long pool leaves the bus idle, so the layers of one pixel after it find their top planes parked."""
    # The compiler parks weights only if it is told that the memory is slower than the core's port.
    bus.memory = copy.replace(bus.memory, bytes_per_cycle=min(bus.memory.bytes_per_cycle, 5))
    sketch, fifo = Sketch(_seed(bus)), min(CONFIG.weight_fifo_kib, 16) * 1024
    x = sketch.input(4, 4, CONFIG.columns)
    for _ in range(3):  # These share their time with the input's load.
        x = sketch.max_pool(x, 1)
    x = sketch.max_pool(x, (1, fifo // 8), 4, pads=(0, 0, 0, fifo // 8))
    # The FIFO runs dry, since the weights are five times its size.
    inputs = 3 * CONFIG.rows // 2
    sketch.conv(sketch.conv(x, inputs), 5 * fifo // inputs + CONFIG.columns)
    net = CoreDevice(bus, patience=TIMEOUT_CYCLES).load(sketch.model(), batch=1)
    for width in 8, 2, 1:
        _check(bus, net, width)


def _seed(bus: BusTransport) -> int:
    return int(bus.random.integers(1 << 32))


def _small_model(bus: BusTransport, *, layers: int, kinds: Sequence[str]) -> QuantizedModel:
    for _ in range(DRAWS):
        model = random_model(CONFIG, _seed(bus), layers=layers, elements=512, kinds=kinds)
        if estimate(compile_model(model, CONFIG), model.widths(8)).cycles <= MODEL_CYCLES:
            return model
    raise AssertionError(f"none of {DRAWS} random models takes under {MODEL_CYCLES} cycles")


def _check(bus: BusTransport, net: Net, bits: Bits, what: str = "the model", *, samples: int = 1) -> None:
    """Runs random inputs, and checks the results and the READ_BYTES counter."""
    codes = random_inputs(net.model, _seed(bus), samples)
    found = net.run_codes(codes, bits)
    outputs = {port.tensor for port in net.model.boundary.outputs}
    for name, expected in run_codes(net.model, codes, bits, keep=sorted({*outputs, *found})).items():
        np.testing.assert_array_equal(
            found[name], expected, f"tensor {name} of {what} at {bits}", strict=True
        )
    carried = sum(map(len, bus.take_bursts("ar")))
    assert net.stats.read_bytes == carried, f"READ_BYTES is {net.stats.read_bytes}; the bus carried {carried}"
