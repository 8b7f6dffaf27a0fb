"""Holds the accuracy of real, trained models. Random weights would not show a quantizer that got worse.

Float rounding differs between processors, and that can change the codes that the quantizer picks. Each limit
leaves room for that.
"""

import runpy
import sys
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from huggingface_hub import constants
from numpy.linalg import norm

import bitdial
import labelled
from support.availability import unavailable
from support.manual import ROOT

LONGEST_TIMEOUT = 10**6
"""In seconds. The hub's client passes its timeout to `poll`, which overflows at 2^31 milliseconds."""


@pytest.fixture(scope="module", autouse=True)
def hub_timeout():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", min(constants.HF_HUB_ETAG_TIMEOUT, LONGEST_TIMEOUT))
        yield


@pytest.fixture(scope="module")
def example():
    return SimpleNamespace(**runpy.run_path(str(ROOT / "examples/resnet18.py")))


@pytest.fixture(scope="module")
def resnet18(example):
    try:
        return timm.create_model(example.NETWORK, pretrained=True).eval()
    except OSError as error:
        unavailable(f"needs timm/{example.NETWORK} from Hugging Face, and the download failed: {error}")


@pytest.fixture(scope="module")
def quantized(example, resnet18):
    return bitdial.quantize(resnet18, example.calibration_crops(), pin_ends=True)


@pytest.fixture(scope="module")
def crops(example):
    """Returns 48 corner crops. Calibration has none of them: these are mirrored, and at other scales."""
    corners = slice(example.SIZE), slice(-example.SIZE, None)
    photos = [
        photo[:, :, ::-1] for size in (232, 264, 304, 336) for photo in example.read(example.PHOTOS, size)
    ]
    return np.stack([photo[:, rows, columns] for photo in photos for rows in corners for columns in corners])


def centred(logits):
    """Removes each sample's mean. It changes no probability, and is large enough here to hide an error."""
    return logits - logits.mean(1, keepdims=True)


# The error is the sharper test. Without nested rounding it is over twice its limit at 4 bits.
@pytest.mark.parametrize(("bits", "least_agreeing", "most_error"), [(8, 45, 0.073), (4, 36, 0.185)])
def test_resnet18_agrees_with_its_float_model(resnet18, quantized, crops, bits, least_agreeing, most_error):
    with torch.no_grad():
        expected = centred(resnet18(torch.from_numpy(crops)).numpy())
    found = centred(quantized.golden(crops, bits))
    assert np.sum(found.argmax(1) == expected.argmax(1)) >= least_agreeing
    assert norm(found - expected) / norm(expected) < most_error


def test_the_resnet18_example_classifies_its_photo_on_the_rtl(
    example, resnet18, quantized, monkeypatch, capsys
):
    def quantize(module, calibration):
        """Saves a minute by reusing the fixture's model, after checking that the request is the same."""
        torch.testing.assert_close(module.state_dict(), resnet18.state_dict(), rtol=0, atol=0)
        np.testing.assert_array_equal(calibration, example.calibration_crops())
        return quantized

    monkeypatch.setattr(bitdial, "quantize", quantize)
    monkeypatch.setattr(sys, "argv", ["resnet18.py"])
    example.main()
    printed = capsys.readouterr().out
    assert "8 bits: bell cote," in printed and "4 bits: bell cote," in printed  # As the float model says.
    assert printed.count("equal to golden") == 2


def test_resnet8_keeps_its_documented_accuracy_on_cifar10(data):
    """The figures in the manual are for all 10,000 test images. This test takes the first 1,000."""
    path, task = data / "models/mlperf_tiny/resnet8_float.onnx", labelled.cifar10(data)
    x, labels = task.inputs[:1000], task.labels[:1000]
    session = onnxruntime.InferenceSession(path)
    (port,) = session.get_inputs()
    expected = np.array([session.run(None, {port.name: image[None]})[0].argmax() for image in x])
    assert np.sum(expected == labels) == pytest.approx(881, abs=1)

    model = bitdial.quantize(path, task.calibration)
    # Without nested rounding, 4 bits falls to 947 and 854.
    for bits, least_agreeing, least_right in (8, 982, 873), (4, 965, 868):
        found = model.golden(x, bits).argmax(1)
        assert np.sum(found == expected) >= least_agreeing, bits
        assert np.sum(found == labels) >= least_right, bits
