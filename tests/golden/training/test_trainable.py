import itertools

import numpy as np
import pytest
import torch
from torch import nn

import bitdial
from bitdial_golden import reference
from bitdial_golden.graph import floating
from bitdial_golden.training.loop import finetune
from bitdial_spec import host
from bitdial_spec.layers import FRACTION_BITS
from bitdial_spec.model import modelfile
from support.random_graphs import Apply, random_case


def error(found, expected):
    pairs = zip(*(x if isinstance(x, tuple) else (x,) for x in (found, expected)), strict=True)
    return max(np.linalg.norm(np.asarray(a) - b) / np.linalg.norm(b) for a, b in pairs)


def assert_layers_match_golden(network, model, x, bits):
    """Checks every output of every layer, given the same input codes as the golden model's layer.

    The final results cannot be compared this closely. The core's integer bias and 16-bit multiplier move a
    sum by a few thousandths of a step, so one next to a tie rounds the other way. If that sum belongs to
    the pictures' blank background, nearly every sample differs from there on.
    """
    codes = reference.run_codes(model, host.encode_inputs(model, x), bits)
    rounded = network.tensors(network.inputs(x), bits, keep=codes)
    for layer, trained in zip(model.convs, network.convs, strict=True):
        source, target = model.tensors[layer.source], model.tensors[layer.target]
        steps = rounded[layer.source].numpy() / source.scale
        np.testing.assert_allclose(steps, steps.round(), atol=1e-3)  # It rounds with the model's scale.
        reals = (torch.tensor(codes[layer.source]).float() - source.zero_point) * source.scale
        sums = trained(reals, model.widths(bits)[layer.name]).numpy() / target.scale + target.zero_point
        if target.wide:
            assert abs(sums - codes[layer.target]).max() < 0.01 * 2**FRACTION_BITS
        else:
            assert abs(sums.clip(layer.finish.low, layer.finish.high) - codes[layer.target]).max() < 0.51


@pytest.mark.parametrize("quantizer", ["floor", "round"])
def test_a_loop_of_ones_own(graph, digits, quantizer):
    (x, labels), (others, _) = digits
    network = bitdial.Trainable(graph, x[:128], bits=(4, 2, 1), quantizer=quantizer)
    optimizer, losses = network.optimizer(), []
    for _ in range(20):
        optimizer.zero_grad()
        loss = sum(nn.functional.cross_entropy(network(x[:64], n), labels[:64]) for n in (8, 4, 2, 1))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 2
    before = {name: value.clone() for name, value in network.state_dict().items()}
    model, settled = network.to_model(), network.settled()
    assert network.training and all(torch.equal(before[name], x) for name, x in network.state_dict().items())
    mixed = dict(zip(model.widths(8), (4, 1, 2, 4, 2), strict=True))
    with torch.no_grad():
        for bits in 8, 4, 2, 1, mixed:
            assert error(settled(others, bits), model.golden(others, bits)) < 0.02
            assert_layers_match_golden(settled, model, others, bits)
    errors = [sum(by_width[n] for by_width in network.qt_errors().values()) for n in (4, 2)]
    assert min(errors) > 0 if quantizer == "round" else errors == [0, 0]
    with pytest.raises(bitdial.BitdialError, match="trained for"):
        network(x[:2], 3)


def test_no_steps_give_the_post_training_model(graph, digits):
    x = digits[0][0][:128]
    plain = bitdial.quantize(graph, x, bits=(4, 2, 1), pin_ends=True)
    network = bitdial.Trainable(graph, x, bits=(4, 2, 1))
    network(x[:16] * 2, 2)  # This moves statistics and ranges, but is no step.
    assert modelfile.encode(network.to_model()) == modelfile.encode(plain)
    for bits in plain.prepared:
        with torch.no_grad():
            assert_layers_match_golden(network.settled(), plain, x, bits)


@pytest.mark.parametrize("options", [{}, {"normalization": "tanh"}, {"quantizer": "round"}], ids=str)
def test_refitting_repairs_wide_widths_and_keeps_the_narrow_one(graph, digits, options):
    x, labels = (each[:256] for each in digits[0])
    network = bitdial.Trainable(graph, x, bits=(4, 1), learning_rate=0.02, **options)
    network.fix_pinned_layers()
    optimizer = network.optimizer()
    for _ in range(10):
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(x, 1), labels).backward()
        optimizer.step()
    settled, others = network.settled(), digits[1][0]
    before, after = (each.to_model(settle=False) for each in (settled, settled.refitted(1)))
    expected = floating.predict(graph, others)
    assert all(
        ((a.weights < 0) == (b.weights < 0)).all() for a, b in zip(before.convs, after.convs, strict=True)
    )
    assert error(after.golden(others, 1), before.golden(others, 1)) < 0.002
    for bits in 8, 4:
        assert error(after.golden(others, bits), expected) < 0.6 * error(
            before.golden(others, bits), expected
        )


@pytest.mark.parametrize("function", [nn.SiLU, nn.Hardswish])
def test_a_network_of_uneven_channels_trains(function):
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 16, 1), nn.Conv2d(16, 16, 3, padding=1), nn.Conv2d(16, 16, 3), nn.Conv2d(16, 4, 1)]
    spans = torch.logspace(-0.5, 1.5, 16)
    for writer, reader in itertools.pairwise(layers):
        writer.weight.data *= 2 * spans[:, None, None, None]
        reader.weight.data /= spans[:, None, None]
    module = nn.Sequential(*(each for layer in layers for each in (layer, function())))[:-1]
    units, offsets = torch.tensor([[1, 0.01, 1], [0, 5, 0]])[..., None, None]
    layers[0].weight.data /= units
    layers[0].bias.data -= (layers[0].weight.data * offsets).sum((1, 2, 3))
    x, others = (torch.randn(640, 3, 5, 5) * units + offsets).split(512)

    network = bitdial.Trainable(module, x, bits=2, learning_rate=0.01)
    optimizer, wanted, losses = network.optimizer(), -module(x).detach(), []
    for chosen in torch.arange(640).remainder(512).split(32):
        optimizer.zero_grad()
        loss = sum(nn.functional.mse_loss(network(x[chosen], n), wanted[chosen]) for n in (8, 2))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 2
    model, settled = network.to_model(), network.settled()
    assert model.centres and any(conv.finish.lookup.ndim == 2 for conv in model.convs[:3])
    far = (others - offsets) * 2 + offsets  # These reach past the ends of the lookup tables.
    with torch.no_grad():
        for bits in 8, 2:
            assert error(settled(far, bits), model.golden(far, bits)) < 0.01

    start = bitdial.quantize(module, x, bits=2)
    tuned, expected = bitdial.finetune(module, x, bits=2, fall_back=False), module(others).detach().numpy()
    for bits in 8, 2:
        assert error(tuned.golden(others, bits), expected) < 1.05 * error(
            start.golden(others, bits), expected
        )


def test_settling_keeps_what_small_batches_have_learnt(graph, digits):
    (x, labels), (others, _) = digits
    network = bitdial.Trainable(graph, x[:128], bits=2, learning_rate=0.01)
    optimizer = network.optimizer()
    for step in range(20):
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(x[step::256], 2), labels[step::256]).backward()
        optimizer.step()
    with torch.no_grad():
        assert error(network.settled()(others, 2), network.eval()(others, 2).numpy()) < 0.03


@pytest.mark.parametrize("seed", range(8))
def test_a_few_steps_leave_any_network_good(seed):
    case = random_case(seed)
    x = case.inputs(96)
    x = x if isinstance(x, tuple) else (x,)
    batches = [tuple(each[start : start + 16] for each in x) for start in range(0, 96, 16)]
    plain = bitdial.Trainable(case.module, batches, bits=4).eval()
    model = bitdial.Model.of(finetune(case.module, batches, bits=(4, 2, 1), device="cpu").model)
    expected = floating.predict(plain._start.source, x)
    untrained = plain.to_model().golden(x, 8)
    with torch.no_grad():
        assert error(plain.settled()(x, 8), untrained) < 0.02
    assert error(model.golden(x, 8), expected) < 1.5 * error(untrained, expected) + 0.02


def test_dead_channels_and_shared_weights_stay_so():
    torch.manual_seed(0)
    first, twice, last = nn.Linear(6, 8), nn.Linear(8, 8), nn.Linear(8, 3)
    twice.weight.data[0], twice.bias.data[0], last.weight.data[1], last.bias.data[1] = 0, 0.5, 0, 0.25
    module = Apply(lambda x, a, b, c: c(b(b(a(x).relu()).relu()).relu()), first, twice, last)
    x = torch.randn(64, 6)
    model = bitdial.finetune(module, list(x.split(8)))
    assert (model.convs[1].weights == model.convs[2].weights).all()
    for bits in range(1, 9):
        np.testing.assert_allclose(model.golden(x, bits)[:, 1], 0.25, atol=2e-3)


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_training_does_not_depend_on_the_weights_scale(scale):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 3))
    x = torch.randn(128, 6)
    expected = bitdial.finetune(module, list(x.split(16)), learning_rate=0.003).golden(x, 8)
    for parameter, factor in (
        (module[2].weight, scale),
        (module[2].bias, scale),
        (module[4].weight, 1 / scale),
    ):
        parameter.data *= factor
    assert (
        error(bitdial.finetune(module, list(x.split(16)), learning_rate=0.003).golden(x, 8), expected) < 0.05
    )
