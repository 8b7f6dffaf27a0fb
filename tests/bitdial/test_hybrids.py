"""Small forms of today's hybrid networks: they import, stay close to float, and equal golden on the RTL."""

import dataclasses

import numpy as np
import pytest
import timm
import torch
from timm.models import starnet
from torch import nn
from torch.nn import functional

import bitdial
from bitdial_golden.frontend import import_model
from bitdial_golden.graph.floating import predict
from bitdial_spec.config import PRESETS
from support.hybrids import Detector, UNet, settled
from support.random_graphs import relative_error


def mobilevit():
    """Keeps the stages up to the first with a transformer, which then has 16 patches."""
    network = timm.create_model("mobilevit_xxs", features_only=True, out_indices=[2])
    return nn.Sequential(*network.children(), nn.Conv2d(48, 10, 1))


def swin():
    """The first stage has four windows, which its second block shifts."""
    sizes = {"img_size": 56, "embed_dim": 24, "depths": (2, 1), "num_heads": (3, 6), "num_classes": 10}
    return timm.create_model("swin_tiny_patch4_window7_224", **sizes)


# By name: the network, the size of its pictures, and the kinds of layer that it must have.
NETWORKS = {
    "mobilevit": (mobilevit, 64, {"Norm", "MatMul", "Permute"}),
    "swin": (swin, 56, {"Norm", "MatMul", "Permute"}),
    "starnet": (lambda: starnet.StarNet(8, [1, 1, 1], num_classes=10), 48, {"Product"}),
    "detector": (lambda: Detector(width=2, classes=3), 96, {"MatMul", "Exp"}),
    "u-net": (UNet, 22, {"Interpolate"}),
}


def pictures(count, size):
    """Returns noise with both coarse and fine detail, so that deep layers still see samples differ."""
    coarse = functional.interpolate(torch.randn(count, 3, 4, 4), size, mode="bilinear")
    return coarse + 0.3 * torch.randn(coarse.shape)


@pytest.fixture(scope="module")
def device():
    with bitdial.connect("sim", config=dataclasses.replace(PRESETS["tiny"], transformers=True)) as device:
        yield device


@pytest.mark.filterwarnings("ignore::bitdial.BitdialWarning")
@pytest.mark.parametrize("name", NETWORKS)
def test_from_the_module_to_the_core(name, device):
    make, size, kinds = NETWORKS[name]
    torch.manual_seed(0)
    calibration, x = pictures(36, size).split([32, 4])
    module = settled(make(), calibration)
    with torch.no_grad():
        expected = module(x).numpy()
    graph = import_model(module, (x,))
    assert kinds <= {type(layer).__name__ for layer in graph.layers}
    assert relative_error(predict(graph, x), expected) < 1e-4
    model = bitdial.quantize(graph, calibration, bits=8)
    found, shared = model.golden(x), expected.mean(0)
    assert relative_error(found, expected) < 0.1
    # Much of an output can be the same for every sample, like a detector's grid.
    assert relative_error(found - shared, expected - shared) < 0.3
    net = device.load(model, force=True)
    for bits in 8, 4:
        np.testing.assert_array_equal(net.run(x[:1], bits), model.golden(x[:1], bits), strict=True)
