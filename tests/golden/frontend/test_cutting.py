"""Stopping at inner tensors, and the refusals that lead there."""

import gzip
import pickle
import shlex
import zipfile

import numpy as np
import onnx
import pytest
import torch
import torchvision
from onnx import helper, numpy_helper
from safetensors.torch import save_file
from torch import nn

import bitdial
from bitdial_golden.frontend import Cut, import_model
from bitdial_golden.graph.floating import predict
from support.random_graphs import Apply, relative_error
from support.tflite_files import classifier

X = torch.randn(8, 3, 4, 4, generator=torch.Generator().manual_seed(0))


class Detector(nn.Module):
    def __init__(self, branching):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.act, self.branching = nn.Conv2d(3, 4, 1), nn.ReLU(inplace=True), branching
        self.head = Apply(lambda x, f: {"boxes": (y := f(x))[:, :4], "scores": y[:, 4]}, nn.Conv2d(4, 5, 1))

    def forward(self, x):
        found = self.head(self.act(self.act(self.stem(x)) - 0.1))
        boxes, scores = found["boxes"].flatten(2)[0].T.exp(), found["scores"].sigmoid().flatten()
        if self.branching and scores.max() < 0.5:
            return boxes[:0]
        return boxes[torchvision.ops.nms(boxes, scores, 0.5)]


def refusal(source, example=(X,)):
    with pytest.raises(bitdial.BitdialError) as caught:
        import_model(source, example)
    return str(caught.value)


def advised(message):
    """Returns the names that a refusal's last line offers."""
    words = shlex.split(message.splitlines()[-1])
    return words[words.index("--outputs") + 1].split(",")


def test_a_failed_trace_takes_two_lines_and_prints_nothing(capfd):
    first, remedy = refusal(Detector(branching=True)).splitlines()
    assert "if self.branching and scores.max() < 0.5" in first and "--outputs" in remedy
    assert capfd.readouterr() == ("", "")


def test_a_module_stops_at_submodules_before_what_cannot_be_traced():
    module = Detector(branching=True).requires_grad_(False)
    model = bitdial.quantize(module, X, outputs=["head", "stem", "act#2"])
    inner = (module.stem(X).relu() - 0.1).relu()
    expected = tuple(y.numpy() for y in (*module.head(inner).values(), module.stem(X), inner))
    assert relative_error(model.golden(X), expected) < 0.05
    assert [each.name for each in model.boundary.results] == [
        "head['boxes']",
        "head['scores']",
        "stem",
        "act#2",
    ]
    assert "nearest names are 'head'" in refusal(Cut(module, "haed"))
    assert "never called" in refusal(Cut(module, "act#3"))


def test_the_advice_in_a_module_s_refusal_works():
    module = Detector(branching=False).requires_grad_(False)
    graph = import_model(Cut(module, advised(refusal(module))), (X,))
    boxes, scores = map(torch.from_numpy, predict(graph, X[:1]))
    assert (
        relative_error(boxes[torchvision.ops.nms(boxes, scores, 0.5)].numpy(), module(X[:1]).numpy()) < 1e-5
    )


@pytest.mark.parametrize("opset", [11, 17])
def test_the_advice_in_an_onnx_model_s_refusal_works(opset):
    weights = np.random.default_rng(0).normal(size=(4, 4)).astype(np.float32)
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["boxes"], "dense"),
        helper.make_node("Sigmoid", ["boxes"], ["scores"]),
        helper.make_node("NonMaxSuppression", ["boxes", "scores", "most"], ["y"]),
    ]
    x, most, y = (
        helper.make_tensor_value_info(*each)
        for each in [("x", 1, ["n", 4, 4]), ("most", 7, [1]), ("y", 7, None)]
    )
    graph = helper.make_graph(nodes, "g", [x, most], [y], [numpy_helper.from_array(weights, "w")])
    source = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])
    before, data = source.SerializeToString(), X[:, 0].numpy()
    assert advised(refusal(source, None)) == ["boxes", "scores"]
    found = predict(import_model(Cut(source, ["dense", "scores"])), data)
    assert relative_error(found, (data @ weights, 1 / (1 + np.exp(-data @ weights)))) < 1e-5
    assert "nearest names are 'scores'" in refusal(Cut(source, "score"))
    assert source.SerializeToString() == before
    onnx.external_data_helper.set_external_data(source.graph.initializer[0], "weights.bin")
    assert "load it with its external data" in refusal(source)


@pytest.mark.parametrize("outputs", [[], 3, ["stem", None], "", ["stem", "stem"]])
def test_outputs_are_distinct_names(outputs):
    assert refusal(Cut(Detector(False), outputs)).startswith("outputs ")


def test_each_cause_is_given_once_with_its_count():
    blocks = [each for _ in range(30) for each in (nn.LocalResponseNorm(1), nn.Conv2d(3, 3, 1))]
    module = nn.Sequential(*blocks, Apply(lambda x: x.cumprod(1).cumprod(1)))
    heading, *causes = refusal(module).splitlines()
    assert "32 of the model's nodes" in heading and len(causes) <= 2
    assert "30 x LocalResponseNorm (first '0')" in causes[0] and "2 x cumprod" in causes[-1]


@pytest.mark.filterwarnings("ignore")
def test_a_file_of_another_format_is_named(tmp_path):
    module = nn.Linear(2, 2)
    torch.save(module.state_dict(), tmp_path / "checkpoint")
    with zipfile.ZipFile(tmp_path / "script", "w") as archive:
        for name in "data.pkl", "constants.pkl":
            archive.writestr(f"script/{name}", b"")
    save_file(module.state_dict(), tmp_path / "weights")
    bitdial.quantize(module, torch.rand(4, 2)).save(tmp_path / "quantized")
    (tmp_path / "folder").mkdir()
    files = {
        "folder/saved_model.pb": b"\x08\x01",
        "keras": b"\x89HDF\r\n\x1a\n",
        "pickle": pickle.dumps(module),
        "packed": gzip.compress(b""),
        "pointer.onnx": b"version https://git-lfs.github.com/spec/v1",
        "net.mlmodel": b"\x08\x04",
    }
    for name, contents in files.items():
        (tmp_path / name).write_bytes(contents)
    for name, kind in {
        "checkpoint": "a PyTorch checkpoint",
        "script": "a TorchScript model",
        "weights": "a safetensors file",
        "quantized": "a .bitdial model",
        "folder": "a TensorFlow model",
        "folder/saved_model.pb": "a TensorFlow model",
        "keras": "an HDF5 file",
        "pickle": "a Python pickle",
        "packed": "an archive",
        "pointer.onnx": "a Git LFS pointer",
        "net.mlmodel": "a Core ML model",
    }.items():
        assert kind in refusal(tmp_path / name)
    misnamed = classifier().save(tmp_path / "net.onnx")
    assert import_model(misnamed).convs
    with pytest.raises(bitdial.BitdialError, match=r"is a TFLite model, not a .bitdial model; make one"):
        bitdial.load(misnamed)
