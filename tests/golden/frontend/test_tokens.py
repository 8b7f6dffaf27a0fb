"""Imports models that start from token ids: their embeddings and masks are made on the host."""

import numpy as np
import pytest
import torch
from torch import nn

import bitdial
from bitdial_golden.frontend import import_model
from bitdial_golden.graph.floating import predict
from bitdial_spec import host
from support.random_graphs import Apply, export_onnx, relative_error

WORDS, LENGTH = 1000, 6


def pooled(x, mask):
    weights = mask[..., None].expand(x.shape).float()
    return (x * weights).sum(1) / weights.sum(1).clamp(1e-9)


def additive(x, mask, qkv):
    q, k, v = qkv(x).chunk(3, -1)
    scores = q @ k.transpose(1, 2) / 3 + (1.0 - mask[:, None].float()) * torch.finfo().min
    return scores.softmax(-1) @ v


class Encoder(nn.Module):
    """Two blocks of attention, each with a mask of its own making, and then masked mean pooling."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.places = nn.Embedding(WORDS, 8), nn.Embedding(LENGTH + 1, 8)
        self.qkv, self.last = nn.Linear(8, 24), nn.Linear(8, 8)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def forward(self, ids, mask=None, unused=None, types=None):
        mask = (ids != 0).long() if mask is None else mask
        x = self.words(ids) + self.places(mask.cumsum(1) * mask)
        x = x if types is None else x + self.places(types)
        x = self.layer(x + additive(x, mask, self.qkv), src_key_padding_mask=mask == 0)
        return pooled(self.last(x + additive(x, mask, self.qkv)), mask)


def sentences(count, seed=0):
    rng = np.random.default_rng(seed)
    mask = (np.arange(LENGTH) < rng.integers(1, LENGTH + 1, (count, 1))).astype(np.int64)
    return rng.integers(1, WORDS, (count, LENGTH)) * mask, mask


def expected(module, *x, **named):
    with torch.no_grad():
        return module(*map(torch.tensor, x), **{key: torch.tensor(named[key]) for key in named}).numpy()


@pytest.fixture(scope="module")
def encoder():
    return Encoder().eval()


@pytest.fixture(scope="module")
def model(encoder):
    return bitdial.quantize(encoder, dict(zip(("ids", "mask"), sentences(64), strict=True)))


@pytest.mark.parametrize("inputs", [1, 2])
@pytest.mark.parametrize("front_end", ["pytorch", "onnx"])
def test_float_matches_the_source(encoder, inputs, front_end, tmp_path):
    x = sentences(5)[:inputs]
    source = encoder if front_end == "pytorch" else export_onnx(encoder, x, tmp_path / "model.onnx")
    graph = import_model(source, x)
    assert relative_error(predict(graph, x), expected(encoder, *x)) < 1e-5
    # Besides the embeddings, only rows of masks go to the core, and a mask that is made twice goes once.
    shapes = [graph.shapes[port.tensor] for port in graph.boundary.inputs]
    assert sorted(map(np.prod, shapes)) == [LENGTH] * 3 + [LENGTH * 8]


def test_golden_is_close_and_survives_a_file(encoder, model, tmp_path):
    x = sentences(16, seed=1)
    assert relative_error(model.golden(x), expected(encoder, *x)) < 0.05
    model.save(tmp_path / "model.bitdial")
    np.testing.assert_array_equal(bitdial.load(tmp_path / "model.bitdial").golden(x), model.golden(x))


def test_padding_changes_nothing(model):
    ids, mask = sentences(16, seed=1)
    np.testing.assert_array_equal(model.golden((ids + 7 * (1 - mask), mask)), model.golden((ids, mask)))


def test_a_mask_of_zeros_and_ones_is_not_taken_for_a_wrongly_scaled_input(model):
    x = sentences(16, seed=1)
    assert host.slivers(model, x, host.encode_inputs(model, x)) == []


def test_an_id_out_of_range_is_refused(model):
    ids, mask = sentences(2)
    ids[1, 0] = WORDS
    with pytest.raises(bitdial.BitdialError, match=f"'ids' gives the id {WORDS} in sample 1.*'words'"):
        model.golden((ids, mask))


def test_a_dict_names_optional_arguments_in_any_order(encoder):
    ids, mask = sentences(32)
    data = {"types": ids % 2, "labels": ids[:, 0] % 3, "ids": ids, "mask": mask}
    model = bitdial.quantize(encoder, data)
    assert [port.name for port in model.boundary.arguments] == ["ids", "mask", "types"]
    assert relative_error(model.golden(data), expected(encoder, ids, mask, types=ids % 2)) < 0.05


def test_ids_cannot_come_from_a_layer():
    module = Apply(
        lambda x, f, table, g: g(table(f(x).argmax(1))), nn.Linear(4, 4), nn.Embedding(4, 4), nn.Linear(4, 2)
    )
    with pytest.raises(bitdial.BitdialError, match="only the host can"):
        import_model(module, (torch.randn(1, 4),))


def test_a_shape_alone_is_enough_to_import(encoder):
    """The command line gives zeros of a float type."""
    graph = import_model(encoder, (np.zeros((1, LENGTH), np.float32),))
    assert [port.dtype for port in graph.boundary.arguments] == ["int64"]
