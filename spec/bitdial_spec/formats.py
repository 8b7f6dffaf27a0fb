"""Tells a model file's format, so that it gets the right reader or an error that says what it is."""

import zipfile
from pathlib import Path
from typing import NamedTuple


class Format(NamedTuple):
    name: str
    remedy: str
    """What to do with such a file where a source model is wanted."""


_CONVERT = "convert it to ONNX or TFLite"
_ORIGINAL = "give the model that it was made from"
_WEIGHTS = "give the code that makes its module as --module FILE.py:NAME, and this file as --weights"
_DATA = "give a model here; samples go after --calibration"

ONNX = Format("an ONNX model", "")
TFLITE = Format("a TFLite model", "")
PT2 = Format("a PyTorch .pt2 archive", "")
SOURCES = ONNX, TFLITE, PT2
"""The formats that can be quantized."""

BITDIAL = Format("a .bitdial model", f"it is quantized already, so run it, or {_ORIGINAL}")
SAFETENSORS = Format("a safetensors file of weights", _WEIGHTS)
_CHECKPOINT = Format("a PyTorch checkpoint, whose code is never run", _WEIGHTS)
_KERAS = Format("a Keras model", _CONVERT)
_TENSORFLOW = Format("a TensorFlow model", _CONVERT)
_CORE_ML = Format("a Core ML model", _ORIGINAL)
_ARCHIVE = Format("an archive", "unpack it, and give the model inside")
_PAGE = Format("a web page", "download the model itself, and not the page that shows it")

_SIGNATURES = [
    (4, b"TFL3", TFLITE),
    (4, b"ORTM", Format("an ONNX Runtime .ort model", _ORIGINAL)),
    (4, b"ET12", Format("an ExecuTorch program", _ORIGINAL)),
    (4, b"CIR0", Format("a Circle model", _ORIGINAL)),
    (0, b"BDLI", Format("a memory image for the C driver", _ORIGINAL)),
    (0, b"GGUF", Format("a GGUF model", _ORIGINAL)),
    (0, b"\x89HDF", Format("an HDF5 file, such as Keras saves", _CONVERT)),
    (0, b"\x80\x02\x8a\x0a", _CHECKPOINT),
    *((0, bytes([0x80, n]), Format("a Python pickle, which is never loaded", _CONVERT)) for n in range(2, 6)),
    (0, b"7767517", Format("an ncnn model", _ORIGINAL)),
    (
        0,
        b"version https://git-lfs",
        Format("a Git LFS pointer", "fetch the model itself with `git lfs pull`"),
    ),
    *((0, start, _PAGE) for start in (b"<!DOCTYPE html", b"<!doctype html", b"<html")),
    (0, b"\x1f\x8b", _ARCHIVE),
    (257, b"ustar", _ARCHIVE),
    (0, b"\x93NUMPY", Format("a NumPy array", _DATA)),
    *((0, start, Format("a picture", _DATA)) for start in (b"\x89PNG", b"\xff\xd8\xff")),
    (8, b'{"__metadata__":{"bitdial"', BITDIAL),
    (8, b'{"', SAFETENSORS),
]
"""The offset and the bytes that mark each format."""
_MEMBERS = {
    "archive_format": PT2,
    "serialized_exported_program.json": PT2,
    "constants.pkl": Format("a TorchScript model", "save the original module with torch.export.save"),
    "data.pkl": _CHECKPOINT,
    "model.weights.h5": _KERAS,
    "saved_model.pb": _TENSORFLOW,
    ".npy": Format("a NumPy archive", _DATA),
}
"""By the end of a member's name, the formats that are zip archives."""
_SUFFIXES = {
    ".onnx": ONNX,
    ".tflite": TFLITE,
    ".pt2": PT2,
    **dict.fromkeys([".pt", ".pth", ".ckpt"], _CHECKPOINT),
    **dict.fromkeys([".h5", ".keras"], _KERAS),
    **dict.fromkeys([".pb", ".pbtxt"], _TENSORFLOW),
    **dict.fromkeys([".mlmodel", ".mlpackage"], _CORE_ML),
    **dict.fromkeys([".caffemodel", ".prototxt"], Format("a Caffe model", _CONVERT)),
    **dict.fromkeys([".engine", ".trt", ".plan"], Format("a TensorRT engine", _ORIGINAL)),
    **dict.fromkeys(
        [".c", ".cc", ".cpp", ".h"], Format("C source code", "give the .tflite file that it holds")
    ),
    ".py": Format("Python code", "name the module in it, as in --module FILE.py:NAME"),
    ".xml": Format("an OpenVINO model", _ORIGINAL),
    ".pdmodel": Format("a PaddlePaddle model", _CONVERT),
    ".weights": Format("a Darknet model", _CONVERT),
    ".mnn": Format("an MNN model", _ORIGINAL),
    ".rknn": Format("an RKNN model", _ORIGINAL),
}


def by_contents(path: Path) -> Format | None:
    """Returns the format that a file's first bytes or members show. An ONNX file has no such mark."""
    if path.is_dir():
        return _TENSORFLOW if (path / "saved_model.pb").exists() else None
    if not path.is_file():
        return None
    with path.open("rb") as file:
        start = file.read(512)
    if start.startswith(b"PK\x03\x04"):
        return _by_members(path)
    return next((found for offset, mark, found in _SIGNATURES if start.startswith(mark, offset)), None)


def by_suffix(path: Path) -> Format | None:
    return _SUFFIXES.get(path.suffix.lower())


def _by_members(path: Path) -> Format | None:
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
            # In an archive that is cut short, zipfile finds the directory of another one inside it.
            if min(each.header_offset for each in archive.infolist()):
                return None
    except zipfile.BadZipFile, ValueError, NotImplementedError:
        return None
    found = (found for end, found in _MEMBERS.items() if any(name.endswith(end) for name in names))
    return next(found, _ARCHIVE)
