"""Reads the core's counters for as many bit widths as there is time to simulate."""

import logging
from collections.abc import Mapping, Sequence

import numpy as np

from bitdial_compiler import Image, estimate
from bitdial_driver import Device, Stats
from bitdial_driver.progress import progress_bar
from bitdial_spec.model import Bits, QuantizedModel

from ..energy.estimate import run_parts
from ..evaluate.bits import ignoring_agreement, is_prepared

SIMULATION_BUDGET = 12_000_000
"""The cycles that a report simulates unless a device is named: about half a minute on `reference`."""

Counted = Stats | tuple[int, ...]
"""The counters of one run, or for a cascade the cycles until each of its checks."""

logger = logging.getLogger(__name__)


def within_budget(model: QuantizedModel, image: Image, choices: Sequence[Bits]) -> list[int]:
    """Returns the indices of the choices to simulate. Prepared ones come first, and then earlier ones."""
    cycles = [
        sum(estimate(part.image, part.widths).cycles for part in run_parts(model, image, bits))
        for bits in choices
    ]
    chosen, left = [], SIMULATION_BUDGET
    for index in sorted(range(len(choices)), key=lambda index: not is_prepared(model, choices[index])):
        if cycles[index] <= left:
            chosen.append(index)
            left -= cycles[index]
    if len(chosen) < len(cycles):
        logger.info(
            "Simulating %d of %d widths, and estimating the others; --device sim simulates all %s cycles",
            len(chosen),
            len(cycles),
            f"{sum(cycles):,}",
        )
    return chosen


def count(device: Device, model: QuantizedModel, runs: Mapping[int, Bits]) -> dict[int, Counted]:
    """Runs one blank sample for each of `runs`. The core's timing does not depend on the data."""
    net = device.load(model, batch=1, force=True)
    tensors = {port.tensor: model.tensors[port.tensor] for port in model.boundary.inputs}
    codes = {name: np.full((1, *each.shape), each.zero_point, each.dtype) for name, each in tensors.items()}
    counted: dict[int, Counted] = {}
    with ignoring_agreement(), progress_bar("Counting cycles", len(runs)) as bar:
        for key, bits in runs.items():
            if model.cascade(bits):
                counted[key] = net.path_cycles(bits)
            else:
                net.run_codes(codes, bits)
                counted[key] = net.stats
            bar.update()
    return counted
