"""A long run of random layers and graphs on the native simulator, against the golden model."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bitdial_compiler import compile_model
from bitdial_driver import CoreDevice
from bitdial_driver.progress import progress_bar
from bitdial_golden.reference import run_codes
from bitdial_spec.config import PRESETS, Config
from bitdial_spec.errors import BitdialError
from bitdial_spec.model import QuantizedModel
from bitdial_spec.registers import REGISTERS, Control

from ..simulator import Simulator
from ..stimulus import KINDS, kinds_for, random_inputs, random_model, random_widths
from ..tools.design import core_sources
from .power_up import without_initial_values

_SMALL = Config(rows=16, columns=8, lanes=4, scratchpad_kib=4, accumulator_depth=16, weight_fifo_kib=1)
CONFIGS = {
    "smallest": replace(_SMALL, axi_bits=32),
    "tiny": PRESETS["tiny"],
    "ulx3s-25f": PRESETS["ulx3s-25f"],
    "32-lanes": replace(_SMALL, rows=32, columns=32, lanes=32, accumulator_depth=1024, address_bits=64),
    "reference": PRESETS["reference"],
    "64-columns": replace(
        _SMALL, rows=64, columns=64, lanes=8, scratchpad_kib=16, axi_bits=128, address_bits=40
    ),
}
"""Between them they have every number of rows, columns and lanes, and every width of bus."""
GUARD_BYTES = 4096
TIMEOUT_CYCLES = 50_000

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Soaked:
    """The result of the cases that one configuration ran."""

    config: str
    cases: int
    layers: int
    elements: int
    """The number of tensor elements that were compared with the golden model."""
    cycles: int
    failures: dict[int, str]
    """The message of each case that failed, by the case's seed."""


def soak(configs: Mapping[str, Config], cases: int, *, seed: int = 0) -> list[Soaked]:
    """Runs cases with seeds from `seed` up, on each configuration in turn. A seed alone decides its case."""
    seeds = range(seed, seed + cases)
    shares = (seeds[index :: len(configs)] for index in range(len(configs)))
    return [_soak(*entry, share) for entry, share in zip(configs.items(), shares, strict=True) if share]


def check_run(
    device: CoreDevice, model: QuantizedModel, seed: int, *, batch: int = 1, abandon: bool = False
) -> int:
    """Runs a model at random bit widths, and returns the number of elements compared with the golden model.

    Raises if an element is wrong, or if the run changed the image, an input or the memory past its window.
    With `abandon`, a run on other inputs and bit widths comes first, and is reset at a random time.
    """
    random, transport = np.random.default_rng(seed), device.transport
    kept = [layer.target for layer in model.layers if random.random() < 0.3]
    program = device.load_image(image := compile_model(model, device.config, batch=batch, keep=kept))
    start = program.window.offset
    beyond = transport.read_memory(start + image.size, GUARD_BYTES)
    if abandon:
        _, stats = program.run(random_inputs(model, seed + 1, batch), model.widths(1))
        transport.write_registers(REGISTERS["CONTROL"].offset, [Control.START])
        transport.wait(int(random.integers(stats.cycles)))
        transport.write_registers(REGISTERS["CONTROL"].offset, [Control.RESET])

    codes, widths = random_inputs(model, seed, batch), random_widths(model, seed)
    found, _ = program.run(codes, widths)
    for name, expected in run_codes(model, codes, widths, list(found)).items():
        np.testing.assert_array_equal(found[name], expected, f"tensor {name} at {widths}", strict=True)
    guards = {"the image": (0, image.data), "the memory past the window": (image.size, beyond)}
    guards |= {f"input {name}": (at.offset, at.pack(codes[name])) for name, at in image.inputs.items()}
    for name, (offset, contents) in guards.items():
        if transport.read_memory(start + offset, len(contents)) != contents:
            raise AssertionError(f"the run changed {name}")
    return sum(array.size for array in found.values())


def _soak(name: str, config: Config, seeds: Sequence[int]) -> Soaked:
    logger.info("Configuration %s", name)
    sources = without_initial_values(core_sources(config, fast_cells=True))
    Simulator(config, sources=sources).close()  # A failed build is not a failure of each case.
    layers = elements = cycles = 0
    failures = {}
    with progress_bar(name, len(seeds)) as bar:
        for seed in seeds:
            pick = np.random.default_rng(seed).choice
            size = {"layers": int(pick([1, 1, 1, 3, 5, 8])), "elements": int(pick([300, 1500, 6000]))}
            model = random_model(config, seed, **size, kinds=kinds_for(config) if seed % 3 else KINDS)
            rate, latency = int(pick([2, 5, 16])), int(pick([1, 20, 100]))
            timed = replace(config, memory_bytes_per_cycle=rate, memory_latency=latency)
            stalls, poison = float(pick([0.05, 0.3, 0.6])), int(pick([0x7F, 0x80, 0xFF]))
            simulator = Simulator(timed, sources=sources, seed=seed, stalls=stalls, poison=poison)
            try:
                with CoreDevice(simulator, patience=TIMEOUT_CYCLES) as device:
                    elements += check_run(
                        device, model, seed, batch=int(pick([1, 1, 2])), abandon=pick(4) == 0
                    )
                    cycles += simulator.cycles
            except (AssertionError, BitdialError) as error:
                failures[seed] = str(error).strip()
            layers += len(model.layers)
            bar.update()
    return Soaked(
        config=name, cases=len(seeds), layers=layers, elements=elements, cycles=cycles, failures=failures
    )
