import json
import runpy
import subprocess
import sys
import warnings

import numpy as np
import pytest
import timm
import torch
from msgspec.structs import replace
from PIL import Image
from safetensors.torch import save_file

import bitdial
from bitdial.cli import main
from bitdial_driver.net import CoreNet

NETWORK = """
import torch
from torch import nn

def make():
    print("a module that talks")
    return nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(256, 3)
    )
"""
SOURCE = "--module net.py:make --weights net.pt"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A network, pictures filed under the classes that it gives them, and its quantized model."""
    folder = tmp_path_factory.mktemp("cli")
    (folder / "net.py").write_text(NETWORK)
    torch.manual_seed(0)
    network = runpy.run_path(folder / "net.py")["make"]().eval()
    pixels = np.random.default_rng(0).integers(0, 256, (30, 8, 8, 3), np.uint8)
    x = torch.from_numpy(pixels.transpose(0, 3, 1, 2) / 255 - 0.5).float()
    with torch.no_grad():
        network[-1].bias -= network(x).mean(0)
        labels = network(x).argmax(1).tolist()
    torch.save(network.state_dict(), folder / "net.pt")
    torch.save(network, folder / "pickled.pt")
    np.save(folder / "x.npy", x)
    np.savez(folder / "set.npz", images=pixels, labels=labels)
    for index, (picture, label) in enumerate(zip(pixels, labels, strict=True)):
        (folder / "photos" / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(folder / "photos" / str(label) / f"{index}.png")
    bitdial.quantize(network, x).with_images(bitdial.ImageOptions(mean=(0.5,))).save(folder / "net.bitdial")
    return folder


@pytest.fixture
def cli(folder, capsys, monkeypatch):
    """Runs a command line, and gives its standard output, parsed if it is JSON, and its standard error."""
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def run(line, status=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main(line.split())
        out, err = capsys.readouterr()
        assert stop.value.code == status, err
        return json.loads(out) if "--json" in line else out, err

    return run


@pytest.mark.parametrize("data", ["photos --input-shape 3,8,8", "set.npz", "x.npy"])
def test_quantize_stores_the_preprocessing(cli, folder, data):
    options = "--mean 0.5 --bits 8,3 --profile fast=90% --config tiny --limit 20"
    figures, _ = cli(f"quantize {SOURCE} --calibration {data} {options} -o new.bitdial --json")
    assert (figures["calibration_samples"], figures["prepared"]) == (20, [8, 3])
    model = bitdial.load("new.bitdial")
    assert list(model.profiles) == ["fast"]
    (photo,) = folder.glob("photos/*/7.png")
    np.testing.assert_allclose(model.read_pictures(photo)[0], np.load("x.npy")[7], atol=1e-6)


def test_run_checks_and_writes_what_golden_gives(cli):
    figures, _ = cli("run net.bitdial set.npz --limit 3 --bits 4 --config tiny --check -o y.npy --json")
    expected = bitdial.load("net.bitdial").golden(np.load("x.npy")[::10], 4)
    np.testing.assert_array_equal(np.load("y.npy"), expected)
    assert [row["classes"][0] for row in figures["predictions"]] == expected.argmax(1).tolist()
    assert figures["equals_golden"] and not figures["estimated"]
    assert figures["cycles"] == sum(layer["cycles"] for layer in figures["layers"]) > 0
    text, _ = cli("run net.bitdial set.npz --limit 3 --bits 4 --config tiny --layers")
    assert f"{figures['cycles']:,} cycles" in text


def test_check_fails_on_a_wrong_device(cli, monkeypatch):
    run_codes = CoreNet.run_codes

    def wrong(*arguments):
        outputs = run_codes(*arguments)
        for codes in outputs.values():
            codes[2:, 0, 0, 1] += 1
        return outputs

    monkeypatch.setattr(CoreNet, "run_codes", wrong)
    figures, message = cli("run net.bitdial x.npy --limit 4 --config tiny --check --json", status=1)
    assert not figures["equals_golden"]
    assert "sample 2 differs from golden in layer '5', at row 0, column 0, channel 1" in message


def test_eval_finds_labels_and_compares_with_float(cli):
    figures, _ = cli(f"eval net.bitdial photos {SOURCE} --bits 8,1 --config tiny --json")
    full, narrow = figures["widths"]
    assert figures["float_accuracy"] == 1
    assert 0.9 <= full["accuracy"] == full["agreement"] >= narrow["agreement"]
    assert (full["prepared"], narrow["prepared"]) == (True, False)
    counted, _ = cli("eval net.bitdial set.npz --bits 8,1 --config tiny --device sim --json")
    for estimate, count in zip(figures["widths"], counted["widths"], strict=True):
        assert (estimate["accuracy"], estimate["weight_bytes"]) == (count["accuracy"], count["weight_bytes"])
    assert "without labels" in cli("eval net.bitdial x.npy")[0]


def test_a_collapsed_width_runs_only_by_force_and_is_marked(cli):
    model = bitdial.load("net.bitdial")
    replace(model, agreement=model.agreement | {2: 0.2}).save("ruined.bitdial")
    line = "run ruined.bitdial x.npy --bits 2 --device golden"
    assert "collapsed at 2 bits" in cli(line, status=1)[1]
    assert cli(f"{line} --force --json")[0]["verdict"] == "collapsed"
    for command in "eval ruined.bitdial x.npy", "report ruined.bitdial -o r.html --device golden":
        assert cli(f"{command} --bits 8,2")[0].count("collapsed") == 1
    assert 2 in cli("compile ruined.bitdial --json")[0]["collapsed"]


def test_quantize_fails_if_8_bits_has_collapsed(cli, folder):
    """The result is a faint difference between two strong signals, which int8 cannot carry."""
    (folder / "faint.py").write_text(
        "import torch\n"
        "net = torch.nn.Sequential(torch.nn.Linear(2, 1, bias=False))\n"
        "net[0].weight.data = torch.tensor([[1.0, -1.0]])\n"
    )
    random = np.random.default_rng(0)
    np.save("close.npy", np.float32(random.normal(0, 1000, (64, 1)) + random.normal(size=(64, 2))))
    figures, message = cli(
        "quantize --module faint.py:net --calibration close.npy -o faint.bitdial --json", 1
    )
    assert figures["verdicts"]["8"] == "collapsed"
    assert "collapsed at 8 bits" in message and "the error jumps at layer" in message
    assert bitdial.load("faint.bitdial").assess().verdict == "collapsed"


def test_compile_lists_what_runs_where(cli):
    figures, _ = cli("compile net.bitdial --bits 8,2 --json")
    assert [layer["operation"] for layer in figures["core"]] == ["Conv"] * 3
    assert figures["estimates"]["2"]["cycles"] < figures["estimates"]["8"]["cycles"]
    assert f"{figures['estimates']['8']['cycles']:,}" in cli("compile net.bitdial")[0]


def test_a_warning_is_one_line(cli):
    np.save("twice.npy", np.load("x.npy") * 255)
    with warnings.catch_warnings(action="default"):
        _, message = cli("run net.bitdial twice.npy --device golden")
    assert message.startswith("bitdial: warning: over 10%") and message.count("\n") == 1


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("frobnicate", 2, "no command 'frobnicate'"),
        ("run net.bitdial", 2, "INPUTS"),
        ("run absent.bitdial x.npy", 1, "absent.bitdial"),
        ("run net.pt x.npy", 1, "net.pt"),
        ("run net.bitdial absent.png", 1, "absent.png"),
        ("run net.bitdial net.py", 1, "not a picture"),
        ("run net.bitdial x.npy --bits 9", 1, "1 to 8"),
        ("run net.bitdial x.npy --bits 0=four", 1, "LAYER=4"),
        ("run net.bitdial x.npy --config absent", 1, "absent"),
        ("run net.bitdial x.npy -o x.npy", 1, "one of this command's inputs"),
        ("run net.bitdial set.npz:images -o set.npz", 1, "one of this command's inputs"),
        ("run net.bitdial x.npy -o y.txt", 1, ".npy or .npz"),
        ("run net.bitdial x.npy -o absent/y.npy", 1, "folder is missing"),
        ("eval net.bitdial x.npy --labels net.py", 1, "a table labels pictures"),
        ("quantize -o m", 1, "either a model"),
        ("run net.bitdial x.npy --classes absent.txt", 1, "there is no file absent.txt"),
        ("quantize timm:resnet81 -o m", 1, "the nearest names are resnet"),
        (f"quantize {SOURCE} --calibration x.npy --outputs 9 -o m", 1, "no module or node called '9'"),
        ("quantize pickled.pt -o m", 1, "never run"),
        ("quantize --module net.py:make --weights pickled.pt -o m", 1, "state_dict"),
        ("quantize --module net.py:absent -o m", 1, "does not define absent"),
        ("quantize --module torch.nn:Linear -o m", 1, "raised TypeError"),
        ("quantize --module torch.nn:Identity --weights net.pt -o m", 1, "does not fit"),
        (f"quantize {SOURCE} --calibration photos -o m", 1, "--input-shape"),
        (f"quantize {SOURCE} --calibration photos --input-shape 3,8,8 -o m", 1, "--divisor"),
        (f"quantize {SOURCE} --calibration x.npy -o net.pt", 1, "one of this command's inputs"),
        ("verilog --config tiny -o net.py", 1, "net.py"),
    ],
)
def test_an_error_is_one_line(cli, folder, line, status, message):
    out, err = cli(line, status)
    (only,) = err.replace("a module that talks\n", "").splitlines()
    assert only.startswith("bitdial: error: ") and message in only
    assert not out and not (folder / "m").exists()


@pytest.mark.parametrize(
    ("line", "absent"),
    [("--help", "numpy"), ("verilog --config tiny -o core", "torch"), ("compile net.bitdial", "torch")],
)
def test_light_commands_stay_light(folder, line, absent):
    command = [sys.executable, "-X", "importtime", "-m", "bitdial", *line.split()]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True, timeout=600)
    imported = {row.rpartition("|")[2].strip() for row in done.stderr.splitlines()}
    assert done.stdout and "click" in imported and absent not in imported


def test_a_model_that_was_cut_is_compared_up_to_the_cut(cli):
    cli(f"quantize {SOURCE} --calibration x.npy --outputs 1,3 -o cut.bitdial")
    assert [each.shape for each in bitdial.load("cut.bitdial").boundary.results] == [
        (1, 8, 6, 6),
        (1, 16, 4, 4),
    ]
    assert cli(f"eval cut.bitdial x.npy {SOURCE} --bits 8 --json")[0]["widths"][0]["agreement"] > 0.9


@pytest.mark.parametrize("mode", ["center", "squash"])
def test_a_timm_model_brings_its_preprocessing_and_its_classes(cli, folder, mode):
    home, network = folder / mode, timm.create_model("test_resnet", num_classes=3)
    home.mkdir()
    settings = {"input_size": [3, 32, 32], "crop_pct": 0.8, "crop_mode": mode, "interpolation": "bicubic"}
    settings |= {"mean": [0.1, 0.2, 0.3], "std": [0.4, 0.5, 0.6]}
    description = {"architecture": "test_resnet", "num_classes": 3, "label_names": ["ant", "bee", "cat"]}
    (home / "config.json").write_text(json.dumps(description | {"pretrained_cfg": settings}))
    save_file(network.state_dict(), home / "model.safetensors")
    cli(f"quantize timm:local-dir:{mode} --calibration photos --limit 8 --bits 8 -o hub.bitdial")

    photo = Image.fromarray(np.random.default_rng(0).integers(0, 256, (10, 15, 3), np.uint8)).resize(
        (150, 100)
    )
    photo.save("photo.png")
    expected = timm.data.create_transform(**settings | {"input_size": (3, 32, 32)})(photo)
    np.testing.assert_allclose(bitdial.load("hub.bitdial").read_pictures("photo.png")[0], expected, atol=0.02)
    (prediction,) = cli("run hub.bitdial photo.png --device golden --force --json")[0]["predictions"]
    assert sorted(prediction["classes"]) == ["ant", "bee", "cat"]


def test_doctor_names_what_is_missing(cli, monkeypatch):
    monkeypatch.setenv("BITDIAL_CACHE", "net.py/cache")
    monkeypatch.setattr("importlib.metadata.requires", lambda _: ["numpy>=2", "not-installed>=1"])
    figures, message = cli("doctor --json", status=1)
    assert [check["name"] for check in figures["checks"] if not check["ok"]] == ["not-installed", "cache"]
    assert "not-installed, cache" in message


def test_demo(cli, folder):
    figures, _ = cli("demo --config tiny --samples 2 -o demo --json")
    assert [row["bits"] for row in figures["widths"]] == [8, 4, 2]
    assert all(row["equals_golden"] for row in figures["widths"])
    assert figures["widths"][0]["cycles"] > 1.5 * figures["widths"][1]["cycles"]
    assert "module bitdial_core" in (folder / "demo" / "bitdial_core.v").read_text()
    assert cli("eval demo/digits.bitdial demo/digits.npz --bits 4 --json")[0]["widths"][0]["accuracy"] > 0.95
