import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from bitdial_golden.frontend import import_model
from bitdial_golden.graph import floating
from bitdial_spec.errors import BitdialError
from support.random_graphs import Apply, relative_error

X = torch.randn(3, 3, 6, 6, generator=torch.Generator().manual_seed(0))


def small():
    torch.manual_seed(0)
    module = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(), nn.Flatten(), nn.Linear(64, 2)
    )
    module(X)
    module[1].weight.data = torch.tensor([1.5, -1.0, 0.0, 0.2])
    return module


def refusal(module, x=X):
    with pytest.raises(BitdialError) as caught:
        import_model(module, (x,))
    return str(caught.value)


def test_a_module_in_training_mode_is_read_in_evaluation_mode_and_not_changed():
    module = small().double()
    before, x, generator = copy.deepcopy(module.state_dict()), X.clone(), torch.get_rng_state()
    graph = import_model(module, (x,))
    assert all(part.training for part in module.modules())
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(x, X) and torch.equal(torch.get_rng_state(), generator)
    assert relative_error(floating.predict(graph, X), module.eval()(X.double()).detach().numpy()) < 1e-5


@pytest.mark.parametrize("batch", [0, 1, 3])
def test_any_batch_size(batch):
    assert floating.predict(import_model(small(), (X.numpy(),)), X[:batch]).shape == (batch, 2)


def test_layers_have_their_modules_names():
    shared = nn.Conv2d(3, 3, 3, padding=1, padding_mode="reflect")
    graph = import_model(
        nn.Sequential(nn.Sequential(shared, nn.ReLU()), Apply(lambda x, f: f(x), shared)), (X,)
    )
    first, second = (conv.name for conv in graph.convs)
    assert first == "0.0" and second != first
    assert [conv.name for conv in import_model(small(), (X,)).convs] == ["0", "5"]


def test_a_conv_remembers_its_batch_norm():
    module = small()
    conv = import_model(module, (X,)).convs[0]
    torch.testing.assert_close(conv.norm.weights, module[0].weight.permute(0, 2, 3, 1))
    for found, name in zip(
        (conv.norm.gamma, conv.norm.beta, conv.norm.mean, conv.norm.variance),
        ("weight", "bias", "running_mean", "running_var"),
        strict=True,
    ):
        torch.testing.assert_close(found, getattr(module[1], name))


def test_the_float_graph_has_the_modules_gradient():
    module = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1, padding_mode="reflect"), nn.SiLU(), nn.AvgPool2d(2))
    graph = import_model(module, (X,))
    weights = graph.convs[0].weights.requires_grad_()
    *_, (_, y) = floating.trace(graph, floating.input_tensors(graph, X))
    y.square().sum().backward()
    module(X).square().sum().backward()
    torch.testing.assert_close(weights.grad, module[0].weight.grad.permute(0, 2, 3, 1))


def test_several_inputs_and_a_dictionary_of_outputs():
    module = Apply(lambda x, v, f: {"sum": x.mean((2, 3)) + f(v), "input": v}, nn.Linear(2, 3))
    v = torch.randn(3, 2)
    expected = tuple(y.detach().numpy() for y in module(X, v).values())
    assert relative_error(floating.predict(import_model(module, (X, v)), (X, v)), expected) < 1e-5


def test_integer_inputs_keep_their_type():
    module = Apply(lambda x, f: f(x.float() / 255).flatten(1).argmax(1), nn.Conv2d(3, 2, 3))
    pixels = torch.randint(256, X.shape, dtype=torch.uint8)
    graph = import_model(module, (pixels,))
    assert graph.boundary.inputs[0].dtype == "uint8"
    np.testing.assert_array_equal(floating.predict(graph, pixels), module(pixels).numpy(), strict=True)


def test_a_batch_of_one_built_in():
    module = Apply(lambda x, f: f(x.view(1, 108)), nn.Linear(108, 2))
    expected = torch.cat([module(x[None]) for x in X]).detach().numpy()
    assert relative_error(floating.predict(import_model(module, (X,)), X), expected) < 1e-5


def test_every_unsupported_node_is_listed():
    message = refusal(
        nn.Sequential(
            nn.LogSoftmax(1),
            nn.Conv2d(3, 3, 1),
            Apply(lambda x: x.cumsum(1)),
            nn.Upsample(scale_factor=2),
            nn.Conv2d(3, 3, 1),
            nn.Flatten(2),
            nn.LSTM(144, 2, batch_first=True),
        )
    )
    assert all(node in message for node in ("LogSoftmax '0'", "cumsum '2.cumsum'", "LSTM '6'"))
    assert "3 of" in message


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("name", ["0.weight", "0.bias", "1.weight", "1.running_var", "5.weight"])
def test_parameters_that_are_not_finite(name, value):
    module = small()
    module.state_dict()[name].view(-1)[1] = value
    message = refusal(module)
    assert f"'{name[0]}'" in message and ("NaN" if np.isnan(value) else "infinity") in message


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.total = nn.Buffer(torch.zeros(1))

    def forward(self, x):
        return self.total.add_(x.sum()) + x


@pytest.mark.parametrize(
    ("module", "cause"),
    [
        (Apply(lambda x: x - x.mean(0)), "others in its batch"),
        (Apply(lambda x: x.softmax(0)), "others in its batch"),
        (Apply(lambda x: x.sum()), "others in its batch"),
        (Apply(lambda x: x if x.sum() > 0 else -x), "control flow"),
        (Apply(lambda x: F.dropout(x)), "training=self.training"),
        (Apply(lambda x: x + torch.randn_like(x)), "randn_like"),
        (Apply(lambda x: x[x > 0]), "index"),
        (Apply(lambda x: F.max_pool2d(x, 2, return_indices=True)), "return_indices"),
        (Apply(lambda x, f: f(x[:, None]), nn.Conv3d(1, 1, 2)), "3-D"),
        (Apply(lambda x: 1), "no tensor"),
        (nn.Conv2d(4, 4, 1), r"(1, 3, 6, 6)"),
        (nn.BatchNorm2d(3, track_running_stats=False), "track_running_stats"),
        (nn.Upsample(scale_factor=3000), "limit"),
        (Stateful(), "keeps state in 'total'"),
        ({"weight": X}, "not a dict"),
    ],
)
def test_refusals_name_their_cause(module, cause):
    assert cause in refusal(module)


def test_an_example_is_needed():
    assert "at least one sample" in refusal(small(), X[:0])
    with pytest.raises(BitdialError, match="calibration data"):
        import_model(small())
