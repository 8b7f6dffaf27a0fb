"""Provides what the manual's examples assume to exist: a tiny network, its data and its files."""

import re
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from onnxruntime.quantization import quantize_static
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

import bitdial
from scale import Network, samples
from support.tflite_files import classifier

LAYERS = 6
X = torch.from_numpy(samples(128))


@pytest.fixture(scope="module")
def module():
    network = Network(LAYERS).eval()
    with torch.no_grad():
        network.head.bias -= network(X).mean(0)  # So that every class occurs.
    return network


@pytest.fixture(scope="module")
def labels(module):
    return module(X).argmax(1)


@pytest.fixture(scope="module")
def originals(tmp_path_factory, module, labels):
    """Returns a folder with one file of each kind that an example may name: `any.onnx`, `any.npy`..."""
    from safetensors.torch import save_file

    folder = tmp_path_factory.mktemp("originals")
    module.save_onnx(folder / "any.onnx")
    feeds = iter([{"x": X.numpy()}])
    quantize_static(
        folder / "any.onnx", folder / "int8.onnx", SimpleNamespace(get_next=lambda: next(feeds, None))
    )
    torch.export.save(torch.export.export(module, (X[:1],)), folder / "any.pt2")
    classifier().quantized(X[:4, :, :8, :9].permute(0, 2, 3, 1).numpy(), "int8").save(folder / "int8.tflite")
    save_file(module.state_dict(), folder / "any.safetensors")
    model = bitdial.quantize(folder / "any.onnx", X)
    model.with_images(bitdial.ImageOptions()).save(folder / "any.bitdial")
    pixels = (X[:32] * 255).byte().permute(0, 2, 3, 1).numpy()
    np.save(folder / "any.npy", X[:4])
    np.savez(folder / "any.npz", images=pixels, labels=labels[:32])
    for index, picture in enumerate(map(Image.fromarray, pixels[:8])):
        (home := folder / "any" / str(int(labels[index]))).mkdir(parents=True, exist_ok=True)
        for path in home / f"{index}.png", folder / "any.png", folder / "any.jpg":
            picture.save(path)
    (folder / "any.py").write_text(f"from scale import Network\n\nNAME = Network({LAYERS})\n")
    return folder


@pytest.fixture
def provide(originals, module, tmp_path, monkeypatch):
    """Returns a function that creates a file or folder that an example names, unless it exists already.

    Any timm model is the tiny network too.
    """
    monkeypatch.setattr(module, "pretrained_cfg", {"input_size": X.shape[1:], "mean": [0], "std": [1]}, False)
    monkeypatch.setattr("timm.create_model", lambda *_, **__: module)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def stand_in(word):
        name, _, member = word.partition(":")
        path = Path(name)
        original = originals / (("int8" if "int8" in name else "any") + path.suffix)
        if re.fullmatch(r"\w[\w/-]*(\.\w+|/)", name) and original.exists() and not path.exists():
            path.parent.mkdir(exist_ok=True)
            (shutil.copytree if original.is_dir() else shutil.copy)(original, path)
            if path.suffix == ".py":
                path.write_text(path.read_text().replace("NAME", member))

    return stand_in


@pytest.fixture
def names(module, labels, originals, monkeypatch):
    """Yields the variables that a page's Python may use. Connecting to a board opens the simulator."""
    connect = bitdial.connect

    def without_boards(target="sim", *arguments, **options):
        return (
            connect(target, *arguments, **options) if target in ("sim", "golden") else connect("sim", "tiny")
        )

    monkeypatch.setattr(bitdial, "connect", without_boards)
    model, dataset = bitdial.load(originals / "any.bitdial"), TensorDataset(X[:32], labels[:32])
    with connect("golden") as device:
        yield {
            "bitdial": bitdial,
            "torch": torch,
            "module": module,
            "source": module,
            "model": model,
            "net": device.load(model),
            "config": bitdial.Config(),
            "calibration": X[:32],
            "x": X[:2],
            "dataset": dataset,
            "loader": DataLoader(dataset, 32),
            "training": [(X, labels)],
            "held_out": [(X, labels)],
        }
