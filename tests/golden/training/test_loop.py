import copy
import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import bitdial
from bitdial.cli import main
from bitdial_golden.training import loop
from bitdial_spec.model import modelfile


def shuffled(pair, count=None, batch=32):
    return DataLoader(TensorDataset(*(each[:count] for each in pair)), batch, shuffle=True)


def golden_accuracy(model, pair, bits):
    return np.mean(bitdial.Model.of(model).golden(pair[0], bits).argmax(1) == pair[1].numpy())


def test_training_recovers_narrow_widths_and_reports_what_golden_gives(network, digits):
    train, test = digits
    before, state, outcomes = copy.deepcopy(network.state_dict()), torch.get_rng_state(), []
    model = bitdial.finetune(
        network, shuffled(train), epochs=6, validation=shuffled(test, batch=256), report=outcomes.append
    )
    assert torch.equal(state, torch.get_rng_state())
    assert network.training and all(torch.equal(before[name], x) for name, x in network.state_dict().items())
    plain = bitdial.quantize(network, train[0][:256])
    scores = {bits: golden_accuracy(model, test, bits) for bits in range(1, 9)}
    assert scores[1] > max(0.92, golden_accuracy(plain, test, 1) + 0.03)
    assert min(scores[bits] for bits in range(3, 9)) > golden_accuracy(plain, test, 8) - 0.02
    assert outcomes[0].accuracy == pytest.approx({bits: scores[bits] for bits in (8, 4, 2, 1)}, abs=0.003)
    assert model.prepared == (8, 4, 2, 1) and set(model.agreement) == set(range(1, 9))
    assert [conv.pinned for conv in model.convs] == [True, False, False, False, True]
    assert set(model.sensitivity) == set(model.widths(8))


@pytest.fixture(scope="module")
def untrained(graph, digits):
    return bitdial.finetune(graph, digits[0][0][:256].split(32), learning_rate=0)


def test_training_that_changes_nothing_gives_the_post_training_model(graph, digits, untrained):
    plain = bitdial.quantize(graph, digits[0][0][:256], bits=(8, 4, 2, 1), pin_ends=True)
    assert modelfile.encode(untrained) == modelfile.encode(plain)


@pytest.mark.parametrize(
    ("options", "measure"),
    [({}, "likeness"), ({"teacher": "none"}, "label score"), ({"validation": True}, "accuracy")],
)
def test_a_ruinous_run_falls_back_to_its_start(graph, digits, untrained, caplog, options, measure):
    batches = list(zip(*(each[:256].split(32) for each in digits[0]), strict=True))
    options = {"learning_rate": 1, "device": "cpu"} | options
    if "validation" in options:
        options["validation"] = digits[1]
    outcome = loop.finetune(graph, batches, **options)
    assert not outcome.trained and modelfile.encode(outcome.model) == modelfile.encode(untrained)
    assert f"training lowered the {measure}" in caplog.text
    if outcome.accuracy:
        assert outcome.accuracy[8] == pytest.approx(golden_accuracy(untrained, digits[1], 8), abs=0.003)


@pytest.mark.parametrize(
    "options",
    [
        {"normalization": "tanh", "scaled_gradient": True},
        {"teacher": "widest", "widths_per_step": 4},
        {"teacher": "none", "batch_norm": False},
        {"progressive": True, "bits": (8, 4, 1), "round_activations": True},
        {"quantizer": "round", "criterion": nn.CrossEntropyLoss(label_smoothing=0.1)},
    ],
    ids=lambda options: next(iter(options)),
)
def test_each_option_learns(graph, digits, untrained, options):
    """Two classes swap their labels, which leaves the start something to learn."""
    train, test = ((x, torch.where(labels < 2, 1 - labels, labels)) for x, labels in digits)
    options = {"epochs": 4, "learning_rate": 0.01, "distillation": 0.01, "hints": 0} | options
    model = bitdial.finetune(graph, shuffled(train), **options)
    assert golden_accuracy(model, test, 1) > golden_accuracy(untrained, test, 1) + 0.02
    assert golden_accuracy(model, test, 8) > 0.9


@pytest.mark.parametrize("batch", [1, 3, 32])
def test_a_few_steps_are_safe_on_sorted_data(graph, network, digits, batch):
    (x, labels), test = digits
    order = labels[:96].argsort()
    model = bitdial.finetune(graph, list(zip(x[order].split(batch), labels[order].split(batch), strict=True)))
    plain = bitdial.quantize(graph, x[:96])
    for bits in 8, 4:
        assert golden_accuracy(model, test, bits) > golden_accuracy(plain, test, bits) - 0.02


def test_a_final_softmax_changes_nothing(network, graph, digits):
    losses = [
        loop.finetune(source, shuffled(digits[0], 64), device="cpu").losses
        for source in (graph, nn.Sequential(network, nn.Softmax(1)))
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


def test_one_hot_labels_are_classes(graph, digits):
    x, labels = (each[:32] for each in digits[0])
    numbers, rows = (loop.finetune(graph, [(x, y)]).losses for y in (labels, torch.eye(10)[labels]))
    assert rows == pytest.approx(numbers, rel=1e-4)


def test_real_labels_are_the_results_wanted():
    torch.manual_seed(0)
    module, x = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1)), torch.randn(256, 4)
    batches = [{"input": part.numpy(), "y": part[:, 0].double().numpy()} for part in x.split(32)]
    model = bitdial.finetune(module, batches, epochs=15, teacher="none", learning_rate=0.1)
    assert np.mean((model.golden(x)[:, 0] - x[:, 0].numpy()) ** 2) < 0.05
    assert model.agreement[8] > 0.9  # It is far from its source, but has not collapsed.


class Interrupted(DataLoader):
    def __iter__(self):
        for batch in super().__iter__():
            self.left -= 1
            if self.left < 0:
                raise KeyboardInterrupt
            yield batch


def test_a_resumed_run_gives_the_same_file(graph, digits, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    caplog.set_level("INFO")
    options = {"epochs": 3, "learning_rate": 0.01, "device": "cpu", "fall_back": False}
    whole = modelfile.encode(bitdial.finetune(graph, shuffled(digits[0], 128), **options))
    loader = Interrupted(shuffled(digits[0], 128).dataset, 32, shuffle=True)
    loader.left, path = 8 + 10, tmp_path / "run.safetensors"  # Two epochs are read before training.
    with pytest.raises(KeyboardInterrupt):
        bitdial.finetune(graph, loader, checkpoint=path, **options)
    for step in 10, 12:
        resumed = bitdial.finetune(graph, shuffled(digits[0], 128), checkpoint=path, **options)
        assert f"at step {step} of 12" in caplog.text and modelfile.encode(resumed) == whole
    saved = path.read_bytes()
    with pytest.raises(bitdial.BitdialError, match="epochs = 3, not 4"):
        bitdial.finetune(graph, shuffled(digits[0], 128), checkpoint=path, **options | {"epochs": 4})
    flipped, rewound = saved[:-1] + bytes([saved[-1] ^ 1]), saved.replace(rb"step\": 12", rb"step\": 10")
    for contents in saved[:-9], flipped, rewound, b"", whole, b"my notes":
        path.write_bytes(contents)
        with pytest.raises(bitdial.BitdialError, match="not a training checkpoint"):
            bitdial.finetune(graph, shuffled(digits[0], 128), checkpoint=path, **options)
        assert path.read_bytes() == contents


X, LABELS = torch.rand(8, 1, 8, 8, generator=torch.Generator().manual_seed(0)), torch.arange(8)


@pytest.mark.parametrize(
    ("loader", "options", "message"),
    [
        ([], {}, "no batches"),
        (iter([(X, LABELS)]), {}, "generator"),
        ((X, X), {}, "ambiguous"),
        ({"input": X, "labels": LABELS[:7]}, {}, "a row for each of 8"),
        (X[:0], {}, "empty"),
        ([X, X[:0]], {}, "at least one sample"),
        (None, {}, "not a NoneType"),
        (X, {"batch": 0}, "batch"),
        ([(X, LABELS + 3)], {}, "label 10 is not a class"),
        ([(X, LABELS[:7])], {}, r"shape \(7,\)"),
        ([(X, LABELS.float())], {}, "whole-number"),
        ([(X, ["cat"] * 8)], {}, "criterion"),
        ([(X / 0, LABELS)], {}, "infinity"),
        ([X], {"teacher": "none"}, "without labels"),
        ([X], {"validation": [X]}, "validation"),
        ([X], {"fall_back": "no"}, "fall_back"),
        ([X], {"epochs": 0}, "epochs"),
        ([X], {"device": "abacus"}, "abacus"),
        ([X], {"checkpoint": "no/such/folder/run"}, "folder is missing"),
        ([(X, LABELS)], {"criterion": lambda y, _: y.sum() / 0}, "NaN or infinite at step 1"),
    ],
)
def test_bad_input_is_named(graph, loader, options, message):
    with pytest.raises(bitdial.BitdialError, match=message):
        bitdial.finetune(graph, loader, **options)


MAKE = """
from torch import nn
def make():
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU()),
        *(nn.Conv2d(8, 8, 3, 2, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.Conv2d(8, 12, 3, 2, 1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(48, 16), nn.ReLU(), nn.Linear(16, 10)),
    )
"""


def test_the_command_alone_and_under_torchrun(network, digits, tmp_path, monkeypatch, capsys):
    """Two processes that divide each batch take the steps that one takes, if no statistics are a batch's."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(MAKE)
    save_file(network.state_dict(), "net.safetensors")
    for name, (x, labels) in zip(("train", "test"), digits, strict=True):
        np.savez(name, x=x[:500], labels=labels[:500])
    command = (
        "finetune --module net.py:make --weights net.safetensors --data train.npz --validation test.npz "
        "--json --batch 125 --learning-rate 0.01 --no-batch-norm --hints 0 "
        "--no-fall-back --no-refit --device cpu -o"
    ).split()
    with pytest.raises(SystemExit) as stop:
        main([*command, "one.bitdial"])
    assert stop.value.code == 0
    one = json.loads(capsys.readouterr().out)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    launch = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    launch += " --local-addr 127.0.0.1 -m -- bitdial"
    arguments = [sys.executable, *launch.split(), *command, "two.bitdial", "--checkpoint", "run"]
    done = subprocess.run(arguments, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    two = json.loads(done.stdout)
    assert two["steps"] == 4 and two["losses"] == pytest.approx(one["losses"], rel=1e-2)
    models = [bitdial.load(name) for name in ("one.bitdial", "two.bitdial")]
    for a, b in zip(*(model.convs for model in models), strict=True):
        assert np.mean(a.weights == b.weights) > 0.95
    test = tuple(each[:500] for each in digits[1])
    assert golden_accuracy(models[1], test, 2) == pytest.approx(two["accuracy"]["2"], abs=0.003)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_is_used(graph, digits, tmp_path):
    train, test = digits
    for _ in range(2):
        outcome = loop.finetune(
            graph,
            shuffled(train),
            epochs=4,
            validation=shuffled(test),
            checkpoint=tmp_path / "run",
            fall_back=False,
        )
        assert outcome.device == "cuda:0"
        assert golden_accuracy(outcome.model, test, 2) == pytest.approx(outcome.accuracy[2], abs=0.003)
