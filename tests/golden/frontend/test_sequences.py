"""Imports normalizations, attention, products and resizes through both front ends, and compares them with the
modules themselves.
"""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import bitdial
from bitdial_golden.frontend import import_model
from bitdial_golden.graph.floating import predict
from bitdial_spec.errors import BitdialError
from support.hybrids import MapAttention
from support.random_graphs import Apply, export_onnx, relative_error

torch.manual_seed(0)
MAP, TOKENS = (8, 6, 4), (5, 8)
GAIN, OFFSET = torch.randn(2, 8)
BIAS, FUTURE = torch.randn(2, 5, 5), torch.ones(5, 5, dtype=torch.bool).triu(1)
ANGLES, TOKEN, PLACES = torch.randn(5, 4), torch.randn(1, 1, 8), torch.randn(25, 8)
LETTERS = {"MatMul": "X", "Product": "R", "Gate": "S"}


def module(function):
    module = function if isinstance(function, nn.Module) else Apply(function)
    for parameter in module.parameters():
        parameter.data += torch.randn_like(parameter) * 0.2
    return module


def on_map(function, channels=8):
    """Puts an operator between two layers, where it must run on the core."""
    return nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), module(function), nn.Conv2d(channels, 3, 1)), MAP


def on_tokens(function, channels=8):
    return nn.Sequential(nn.Linear(8, 8), module(function), nn.Linear(channels, 3)), TOKENS


def attention(function):
    """Calls `function` on queries, keys and values of two heads, which one linear layer makes."""

    def forward(x, qkv, project):
        q, k, v = qkv(x).reshape(-1, 5, 3, 2, 4).permute(2, 0, 3, 1, 4).unbind()
        return project(function(q, k, v).transpose(1, 2).flatten(2))

    return Apply(forward, nn.Linear(8, 24), nn.Linear(8, 3)), TOKENS


def scored(function):
    return attention(lambda q, k, v: function(q @ k.transpose(2, 3)).softmax(-1) @ v)


def spelled_layer_norm(x):
    mean = x.mean(1, keepdim=True)
    y = (x - mean) / torch.sqrt((x - mean).pow(2).mean(1, keepdim=True) + 0.1)
    return GAIN[:, None, None] * y + OFFSET[:, None, None]


def layer_norm_by_moments(x):
    mean = x.mean(-1, keepdim=True)
    scale = torch.rsqrt(((x * x).mean(-1, keepdim=True) - mean * mean).clamp(0) + 0.1) * GAIN
    return x * scale + (OFFSET - mean * scale)


def response_norm(x):
    lengths = x.norm(dim=(2, 3), keepdim=True)
    return x * (lengths / (lengths.mean(1, keepdim=True) + 1e-6)) * 0.3 + x


def rotated(x):
    return x * ANGLES.cos() + torch.cat([-x[..., 2:], x[..., :2]], -1) * ANGLES.sin()


def windows(x, block):
    y = x.roll((1, 1), (2, 3)).reshape(-1, 8, 2, 3, 2, 2).permute(0, 2, 4, 3, 5, 1).reshape(-1, 6, 8)
    y = block(y, y, y, need_weights=False)[0].reshape(-1, 2, 2, 3, 2, 8)
    return x + y.permute(0, 5, 1, 3, 2, 4).reshape(x.shape).roll((-1, -1), (2, 3))


def class_token(x, patches, norm, head):
    tokens = torch.cat([TOKEN.expand(x.shape[0], -1, -1), patches(x).flatten(2).transpose(1, 2)], 1)
    return head(norm(tokens + PLACES)[:, 0])


def spatial_gate(x, f):
    return x * f(torch.cat([x.mean(1, keepdim=True), x.amax(1, keepdim=True)], 1)).sigmoid()


def encoder(**options):
    return nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, **options)


def resized(size, **options):
    return on_map(nn.Upsample(size, mode="bilinear", **options))


sdpa = F.scaled_dot_product_attention
ATTENTION = "CCCXEXDC"
# By name: the module, the shape of a sample, and a letter for each of the core's layers.
CASES = {
    "layer norm": (*on_tokens(nn.LayerNorm(8, 0.1)), "CNC"),
    "layer norm of a map": (*on_map(nn.LayerNorm(MAP)), "CNRAC"),
    "layer norm of rows": (*on_map(nn.LayerNorm(4, elementwise_affine=False)), None),
    "channels first": (*on_map(lambda x: F.layer_norm(x.transpose(1, 3), [8], GAIN).transpose(1, 3)), "CNC"),
    "spelled layer norm": (*on_map(spelled_layer_norm), "CNC"),
    "layer norm by moments": (*on_tokens(layer_norm_by_moments), "CNC"),
    "layer norm by deviation": (
        *on_tokens(lambda x: GAIN * (x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True) + 1e-6)),
        "CNC",
    ),
    "not quite a layer norm": (
        *on_tokens(lambda x: (x - x.mean(-1)[..., None]) / (x.var(-1)[..., None] + 1)),
        None,
    ),
    "rms norm": (*on_tokens(nn.RMSNorm(8, 0.1)), "CNC"),
    "spelled rms norm": (*on_tokens(lambda x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.1)), "CNC"),
    "unit length": (*on_map(F.normalize), "CNC"),
    "group norm": (*on_map(nn.Sequential(nn.GroupNorm(2, 8), nn.SiLU())), "CNAC"),
    "group norm of a concat": (*on_map(lambda x: F.group_norm(torch.cat([x, x.relu()], 1), 4), 16), "CAGNC"),
    "instance norm": (*on_map(nn.InstanceNorm2d(8, affine=True)), "CNC"),
    "response norm": (*on_map(response_norm), None),
    "softmax of channels": (*on_map(nn.Softmax(1)), "CEDC"),
    "softmax of pixels": (*on_map(lambda x: x.flatten(2).softmax(2).view(x.shape)), "CPTEDTPC"),
    "product": (*on_map(Apply(lambda x, f: F.relu6(f(x)) * x * 0.5, nn.Conv2d(8, 8, 1))), "CCRC"),
    "gated linear unit": (*on_tokens(nn.GLU(), 4), "CCRC"),
    "product with a constant map": (*on_tokens(lambda x: x * PLACES[:5]), "CRC"),
    "spatial gate": (*on_map(Apply(spatial_gate, nn.Conv2d(2, 1, 3, padding=1))), None),
    "selection": (*on_tokens(lambda x: torch.where(PLACES[:5] > 0, x, x.tanh())), None),
    "fused attention": (*attention(sdpa), ATTENTION),
    "causal": (*attention(lambda *x: sdpa(*x, is_causal=True, scale=0.7)), ATTENTION),
    "boolean mask": (*attention(lambda *x: sdpa(*x, ~FUTURE)), ATTENTION),
    "position bias": (*attention(lambda *x: sdpa(*x, BIAS)), ATTENTION),
    "shared keys": (*attention(lambda q, k, v: sdpa(q, k[:, :1], v[:, :1], enable_gqa=True)), None),
    "scaled queries": (
        *attention(lambda q, k, v: ((q * 0.5) @ k.transpose(2, 3)).softmax(-1) @ v),
        ATTENTION,
    ),
    "masked fill": (*scored(lambda s: (s / 2 + BIAS).masked_fill(FUTURE, -torch.inf)), ATTENTION),
    "where": (*scored(lambda s: torch.where(~FUTURE, s, torch.finfo().min) * 0.5), ATTENTION),
    "added infinity": (*scored(lambda s: s + torch.full((5, 5), -torch.inf).triu(1)), ATTENTION),
    "capped scores": (*scored(lambda s: (s / 3).tanh() * 3), ATTENTION),
    "einsum": (
        *attention(
            lambda q, k, v: torch.einsum(
                "...ij,...jd->...id", torch.einsum("bhid,bhjd->bhij", q, k).softmax(-1), v
            )
        ),
        ATTENTION,
    ),
    "einsum of three": (*on_tokens(lambda x: torch.einsum("bic,bjc,bjd->bid", x, x.tanh(), x)), None),
    "bmm": (
        *attention(
            lambda q, k, v: (
                torch.baddbmm(BIAS[0], q.flatten(0, 1), k.flatten(0, 1).transpose(1, 2), alpha=0.5)
                .softmax(-1)
                .bmm(v.flatten(0, 1))
                .view(v.shape)
            )
        ),
        ATTENTION,
    ),
    "linear attention": (*attention(lambda q, k, v: q.relu() @ (k.relu().transpose(2, 3) @ v)), None),
    "attention across channels": (*attention(lambda q, k, v: v @ (q.transpose(2, 3) @ k).softmax(-1)), None),
    "normalised heads": (
        *attention(lambda q, k, v: sdpa(F.layer_norm(q, [4]), F.normalize(k, dim=3), v)),
        None,
    ),
    "rotary": (*attention(lambda q, k, v: sdpa(rotated(q), rotated(k), v)), None),
    "learned queries": (
        *attention(lambda q, k, v: (ANGLES.expand(2, 5, 4) @ k.transpose(2, 3)).softmax(-1) @ v),
        None,
    ),
    "product with a vector": (*on_tokens(lambda x: x * (x @ x.mean(1)[..., None])), None),
    "multi-head attention": (
        *on_tokens(Apply(lambda x, f: f(x, x, x)[0], nn.MultiheadAttention(8, 2, batch_first=True))),
        "CCCCXEXDCC",
    ),
    "cross attention": (
        *on_tokens(
            Apply(
                lambda x, f: f(x[:, :2].transpose(0, 1), *[x.transpose(0, 1)] * 2)[0].transpose(0, 1),
                nn.MultiheadAttention(8, 4, add_bias_kv=True),
            )
        ),
        None,
    ),
    "encoder": (*on_tokens(encoder()), "CCCCXEXDCNCCNC"),
    "encoder, norm first": (*on_tokens(encoder(norm_first=True, activation="gelu")), "CNCCCXEXDCNCCC"),
    "attention on a map": (*on_map(MapAttention(8, 2)), "CCCCPPXEPXDPCCC"),
    "shifted windows": (
        *on_map(Apply(windows, nn.MultiheadAttention(8, 2, batch_first=True))),
        "CPCCCXEXDPCC",
    ),
    "class token": (Apply(class_token, nn.Conv2d(8, 8, 1), nn.LayerNorm(8), nn.Linear(8, 3)), MAP, "CGNGC"),
    "token mixing": (
        *on_tokens(
            Apply(lambda x, f: x + f(F.layer_norm(x, [8]).transpose(1, 2)).transpose(1, 2), nn.Linear(5, 5))
        ),
        "CNTCTAC",
    ),
    "patches": (
        Apply(lambda x, f: f(F.unfold(x, (3, 2), 1, 1, 2).transpose(1, 2)), nn.Linear(48, 3)),
        MAP,
        None,
    ),
    "resize up": (*resized((13, 9)), "CIIC"),
    "resize down": (*resized((3, 2)), "CIIC"),
    "resize with aligned corners": (*resized((12, 3), align_corners=True), "CIIC"),
    "resize one axis": (*resized((6, 7)), "CIC"),
    "resize one pixel": (
        *on_map(nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Upsample(14, mode="bilinear"))),
        "CAGC",
    ),
    "resize a signal": (*on_map(lambda x: F.interpolate(x[:, :, 0], 9, mode="linear")[:, :, None]), "CGIC"),
    "bicubic": (*on_map(nn.Upsample(scale_factor=2, mode="bicubic")), None),
}
OLD_EXPORTER_FAULTS = {"rms norm", "shared keys"}
"""The cases that PyTorch's TorchScript exporter refuses."""


def letters(graph):
    return "".join(LETTERS.get(type(layer).__name__, type(layer).__name__[0]) for layer in graph.layers)


def check(source, name):
    module, shape, layers = CASES[name]
    x = torch.randn(3, *shape, generator=torch.Generator().manual_seed(1))
    graph = import_model(source, (x,))
    with torch.no_grad():
        assert relative_error(predict(graph, x), module.eval()(x).numpy()) < 1e-5
    # The front ends may order the layers differently.
    assert layers is None or sorted(layers) == sorted(letters(graph))


@pytest.mark.parametrize("name", CASES)
def test_module(name):
    check(CASES[name][0], name)


@pytest.mark.parametrize("name", [name for name in CASES if name not in OLD_EXPORTER_FAULTS])
def test_onnx(name, tmp_path):
    module, shape, _ = CASES[name]
    opset = 14 if "encoder" in name else 17  # Before opset 17, LayerNorm is spelled out.
    check(export_onnx(module.eval(), [torch.randn(2, *shape)], tmp_path / "model.onnx", opset), name)


@pytest.mark.parametrize(
    ("name", "opset"), [("rms norm", 23), ("group norm", 21), ("boolean mask", 18), ("causal", 23)]
)
def test_newer_exporter(name, opset, tmp_path):
    module, shape, _ = CASES[name]
    check(export_onnx(module.eval(), [torch.randn(2, *shape)], tmp_path / "model.onnx", opset, True), name)


@pytest.mark.parametrize("name", ["resize down", "resize one pixel"])
def test_a_resize_is_close_in_golden(name):
    """NanoDet halves a map, and DeepLab spreads one pixel over one."""
    module, shape, _ = CASES[name]
    x = torch.randn(16, *shape, generator=torch.Generator().manual_seed(1))
    assert relative_error(bitdial.quantize(module, x, bits=8).golden(x), module(x).detach().numpy()) < 0.05


def test_a_bias_repeats_instead_of_being_stored_for_each_head():
    graph = import_model(CASES["causal"][0], (torch.randn(1, *TOKENS),))
    assert [tuple(values.shape) for values in graph.constants.values()] == [(1, 5, 5)]


def test_infinity_is_refused_outside_a_softmax():
    module, shape = on_tokens(lambda x: x + torch.full((5, 8), -torch.inf).triu(1))
    with pytest.raises(BitdialError, match="infinity in its operand"):
        import_model(module, (torch.randn(1, *shape),))


def test_the_last_normalization_and_product_stay_on_the_host():
    module = Apply(lambda x, f: F.layer_norm(f(x), [8]) * x, nn.Linear(8, 8))
    assert letters(import_model(module, (torch.randn(1, *TOKENS),))) == "C"
