"""Profiles, policies, the report and the energy estimate, on a model with attention."""

import dataclasses

import numpy as np
import pytest
import torch
from torch import nn

import bitdial
from bitdial_spec.config import PRESETS

CONFIG = dataclasses.replace(PRESETS["tiny"], transformers=True)
X = np.random.default_rng(0).normal(size=(16, 20, 16)).astype(np.float32)


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return bitdial.quantize(nn.TransformerEncoderLayer(16, 2, 64, batch_first=True).eval(), X)


@pytest.fixture(scope="module")
def device():
    with bitdial.connect("sim", CONFIG) as device:
        yield device


def cycles(net, bits):
    np.testing.assert_array_equal(net.run(X[:1], bits), net.model.golden(X[:1], bits))
    return net.stats.cycles


def test_a_profile_and_a_policy_keep_their_budget_on_the_core(model, device):
    net = device.load(model, batch=1)
    assert bitdial.find_difference(device, net, X[:2], 4) is None
    budget = (cycles(net, 8) + cycles(net, 4)) // 2
    assert cycles(net, bitdial.Policy(net).latency(budget / 1e6, mhz=1, choices=(8, 4))()) <= budget
    net = device.load(model.with_profile("half", budget, CONFIG), batch=1)
    assert cycles(net, "half") <= 1.02 * budget


def test_the_report_accounts_for_every_layer(model, device, tmp_path):
    figures = bitdial.write_report(model, tmp_path / "report.html", config=CONFIG, bits=(8, 4))
    assert {"MatMul", "Exp", "Divide", "Norm"} <= {layer.kind for layer in figures.layers}
    for setting in figures.settings:
        assert setting.cycles == sum(layer.cycles for layer in setting.layers)
        assert setting.cycles == cycles(device.load(model, batch=1), setting.bits)
        assert setting.estimated_energy.joules == bitdial.estimate_energy(model, setting.bits, CONFIG).joules
        for layer, effort in zip(figures.layers, setting.layers, strict=True):
            assert effort.estimated_energy.joules > 0 or layer.kind == "Permute"
            if layer.kind == "MatMul":
                assert layer.macs == 20 * 20 * 16 and 0 < effort.utilisation < 1
