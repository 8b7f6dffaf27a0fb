"""The core that the simulator runs is the one that users get."""

import dataclasses

import numpy as np

from bitdial_driver import CoreDevice
from bitdial_sim import Simulator
from bitdial_sim.stimulus import kinds_for, random_inputs, random_model, random_widths
from bitdial_spec.config import PRESETS

CONFIG = dataclasses.replace(PRESETS["tiny"], ecp5_adders=True, depthwise_taps=3, transformers=True)


def test_the_fast_and_the_shipped_core_give_the_same_codes_and_counters():
    shipped, fast = (CoreDevice(Simulator(CONFIG, fast_cells=form, stalls=0.2)) for form in (False, True))
    with shipped, fast:
        for seed in range(12):
            model = random_model(CONFIG, seed, elements=600, kinds=kinds_for(CONFIG))
            codes, widths = random_inputs(model, seed), random_widths(model, seed)
            nets = [device.load(model, batch=1) for device in (shipped, fast)]
            np.testing.assert_equal(*(net.run_codes(codes, widths) for net in nets))
            assert nets[0].stats == nets[1].stats
        assert shipped.transport.cycles == fast.transport.cycles
