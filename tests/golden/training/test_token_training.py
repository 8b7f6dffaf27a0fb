"""Trains a small transformer whose inputs are token ids and a padding mask."""

import numpy as np
import pytest
import torch
from torch import nn

import bitdial
from support.sketches import relative_error

pytestmark = pytest.mark.filterwarnings("ignore::bitdial.BitdialWarning")


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.first, self.last = nn.Embedding(20, 16), nn.Linear(16, 16), nn.Linear(16, 4)
        self.block = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True)

    def forward(self, ids, mask):
        return self.last(self.block(self.first(self.embedding(ids)), src_key_padding_mask=mask == 0)[:, 0])


def tokens(count):
    return torch.randint(20, (count, 6)), (torch.arange(6) < torch.randint(2, 7, (count, 1))).long()


def test_training_starts_at_the_quantized_model_and_learns_labels():
    torch.manual_seed(0)
    module, data, unseen = Tagger().eval(), tokens(256), tokens(64)
    network = bitdial.Trainable(module, [data], bits=(8, 1))
    start = network.to_model()
    assert any(tensor.int16 for tensor in start.tensors.values())
    assert relative_error(network.untrained()(unseen, 8).detach().numpy(), start.golden(unseen, 8)) < 0.01

    batches = list(zip(*(x.split(16) for x in (*data, data[0][:, 0] % 4)), strict=True))
    options = {"bits": (8, 1), "epochs": 8, "learning_rate": 0.04, "teacher": "none", "fall_back": False}
    trained, (ids, mask) = bitdial.finetune(module, batches, **options), unseen
    for bits in 8, 1:
        before, after = (
            np.mean(each.golden(unseen, bits).argmax(1) == ids[:, 0].numpy() % 4) for each in (start, trained)
        )
        assert before < 0.5 < 0.8 < after
    np.testing.assert_array_equal(trained.golden((ids * mask, mask), 1), trained.golden(unseen, 1))
