"""Transposed convolutions give PyTorch's results, in about the time that their products need."""

import random

import pytest
import torch
from torch import nn

import bitdial
from bitdial_golden.frontend import import_model
from bitdial_golden.graph.floating import predict
from support.random_graphs import Apply, relative_error

CHOICES = (1, 2, 3, 4, 5, 7), (1, 2, 2, 3, 4), (1, 1, 1, 2)
"""Kernel sizes, strides and dilations."""


def random_layer(rng):
    rank, groups = rng.choice([1, 2, 2]), rng.choice([1, 1, 2, 4])
    kernel, stride, dilation = ([rng.choice(row) for _ in range(rank)] for row in CHOICES)
    padding = [rng.randrange(taps // 2 + 2) for taps in kernel]
    extra = [rng.randrange(step) for step in stride]
    kind = nn.ConvTranspose2d if rank == 2 else nn.ConvTranspose1d
    layer = kind(
        4, 4 * rng.choice([1, 2]), kernel, stride, padding, extra, groups, rng.random() < 0.7, dilation
    )
    return layer, (4, 9, 8)[: rank + 1]


@pytest.mark.parametrize("seed", range(24))
def test_a_random_layer_equals_pytorch(seed):
    torch.manual_seed(seed)
    layer, shape = random_layer(random.Random(seed))
    last = (nn.Conv2d if len(shape) == 3 else nn.Conv1d)(layer.out_channels, 2, 1)
    net, x = nn.Sequential(layer, nn.ReLU(), last).eval(), torch.randn(3, *shape)
    assert relative_error(predict(import_model(net, (x,)), x.numpy()), net(x).detach().numpy()) < 1e-5


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.LeakyReLU(0.2), nn.SiLU()])
def test_a_batch_norm_and_an_activation_are_fused_into_it(activation):
    torch.manual_seed(0)
    norm = nn.BatchNorm2d(8)
    norm.running_mean.normal_()
    norm.running_var.uniform_(0.5, 2)
    net = nn.Sequential(nn.ConvTranspose2d(4, 8, 4, 2, 1), norm, activation, nn.Conv2d(8, 2, 3)).eval()
    x = torch.randn(3, 4, 6, 6)
    graph = import_model(net, (x,))
    assert [type(layer).__name__ for layer in graph.layers] == ["Conv", "Gather", "Conv"]
    assert relative_error(predict(graph, x.numpy()), net(x).detach().numpy()) < 1e-5


def test_a_function_is_not_applied_to_cropped_pixels_where_it_is_undefined():
    first = nn.Conv2d(1, 1, 3, padding=1)
    first.weight.data[:], first.bias.data[:] = 1, -8  # The sum is positive only where no tap reads padding.
    net = Apply(lambda x, a, b: b(a(x)[..., 1:-1, 1:-1].log()), first, nn.Conv2d(1, 2, 1)).eval()
    x = 1 + torch.rand(16, 1, 12, 12) / 4
    assert relative_error(bitdial.quantize(net, x).golden(x), net(x).detach().numpy()) < 0.05


def test_overlapping_windows_cost_about_their_products():
    torch.manual_seed(0)
    x = torch.randn(8, 56, 32, 32)
    nets = (
        nn.ConvTranspose2d(56, 1, 9, 3, 4, 2),
        nn.Sequential(nn.Conv2d(56, 9, 3, padding=1), nn.PixelShuffle(3)),
    )
    transposed, plain = (bitdial.quantize(net, x).estimate_cycles(8) for net in nets)
    assert transposed < 1.2 * plain


@pytest.mark.parametrize(("groups", "outputs"), [(6, 6), (6, 12), (3, 6), (2, 2)])
@pytest.mark.parametrize(("kernel", "stride", "padding"), [(2, 2, 0), (3, 2, 1), (4, 2, 1), (8, 4, 2)])
def test_groups_run_at_the_sources_size(groups, outputs, kernel, stride, padding):
    torch.manual_seed(0)
    norm = nn.BatchNorm2d(outputs)
    norm.running_mean.normal_()
    layer = nn.ConvTranspose2d(6, outputs, kernel, stride, padding, groups=groups)
    net, x = nn.Sequential(layer, norm, nn.SiLU(), nn.Conv2d(outputs, 2, 1)).eval(), torch.randn(2, 6, 5, 7)
    graph = import_model(net, (x,))
    first, _ = graph.convs
    assert graph.shapes[first.source][:2] == (5, 7)
    assert first.window.kernel == (-(-kernel // stride),) * 2 and first.finish.function
    assert relative_error(predict(graph, x.numpy()), net(x).detach().numpy()) < 1e-5


def test_a_depthwise_upsampler_costs_less_than_its_taps_over_zeros():
    """Over zeros, each of the 64x64 outputs would take 256 taps, at three a cycle at best."""
    torch.manual_seed(0)
    up = nn.ConvTranspose2d(21, 21, 16, 8, 4, groups=21)
    net, x = nn.Sequential(up, nn.ReLU(), nn.Conv2d(21, 2, 1)).eval(), torch.randn(8, 21, 8, 8)
    model = bitdial.quantize(net, x, bits=8)
    assert relative_error(model.golden(x), net(x).detach().numpy()) < 0.05
    assert model.estimate_cycles(8) < 64 * 64 * 256 / 3 / 5
