"""Reads and writes `.bitdial` files.

Such a file is in safetensors format. One of its arrays holds a JSON description of the model, which refers to
the other arrays by name.
"""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from .. import formats
from ..errors import BitdialError
from ..folders import write_atomically
from ..limits import MAX_DESCRIPTION_BYTES, MAX_FILE_BYTES, check_limit
from . import QuantizedModel
from .validation import validate

FILE_VERSION = 2
"""The version that is written. Each version only adds to those before it, so all of them are read."""
IMAGE_MAGIC = b"BDLI"
"""The first bytes of a compiled memory image, which a user may mistake for a model."""

_STAMP = "bitdial"
_DESCRIPTION = "description"


class _Stamp(msgspec.Struct):
    """The file's only safetensors metadata. Every format version must keep these two fields."""

    version: int
    sha256: str


def save(model: QuantizedModel, path: str | os.PathLike[str]) -> None:
    """Writes the model. If that fails, whatever was at `path` is untouched."""
    write_atomically(path, encode(model))


def encode(model: QuantizedModel) -> bytes:
    """Checks a model and returns the contents of its file. The same model always gives the same bytes."""
    validate(model)
    description, arrays = flatten(model)
    _decode(description, arrays)  # Never write what cannot be read back.
    contents = seal(description, arrays)
    check_limit("the model", len(contents), "bytes", MAX_FILE_BYTES)
    return contents


def seal(description: bytes, arrays: Mapping[str, NDArray[Any]]) -> bytes:
    """Returns the contents of a file with a correct checksum. It does not check that they are a model."""
    stored = {**arrays, _DESCRIPTION: np.frombuffer(description, np.uint8)}
    stamp = msgspec.json.encode(_Stamp(FILE_VERSION, checksum(stored))).decode()
    return bytes(safetensors.numpy.save(stored, {_STAMP: stamp}))


def flatten(model: QuantizedModel) -> tuple[bytes, dict[str, NDArray[Any]]]:
    """Returns the JSON description and the arrays that it names. Equal arrays are stored once."""
    arrays: dict[str, NDArray[Any]] = {}
    names: dict[bytes, str] = {}

    def store(value: object) -> object:
        if isinstance(value, np.generic):
            return value.item()
        if not isinstance(value, np.ndarray):
            raise BitdialError(f"a model cannot hold a {type(value).__name__}")
        array = np.asarray(value, order="C")
        name = names.setdefault(_digest(array), str(len(names)))
        arrays[name] = array
        return name

    try:
        return msgspec.json.encode(model, enc_hook=store), arrays
    except UnicodeEncodeError as error:
        raise BitdialError(f"the name {error.object!a} is not valid Unicode; rename it") from error


def load(path: str | os.PathLike[str]) -> QuantizedModel:
    """Reads a model and checks it. Nothing in the file is executed."""
    try:
        arrays = _read_arrays(Path(path))
        description = arrays.pop(_DESCRIPTION, np.zeros(0, np.uint8))
        model = _decode(description.tobytes(), arrays)
        validate(model)
    except OSError as error:
        raise BitdialError(f"cannot read {path}: {error.strerror or error}") from error
    except BitdialError as error:
        raise BitdialError(f"{path}: {error}") from error
    return model


def _read_arrays(path: Path) -> dict[str, NDArray[Any]]:
    """Returns the file's arrays, after checking its size, format version and checksum."""
    size = path.stat().st_size
    if not path.is_file():
        raise BitdialError("this is not a regular file")
    check_limit("the file", size, "bytes", MAX_FILE_BYTES)
    with path.open("rb") as raw:
        start = raw.read(8)
    if start.startswith(IMAGE_MAGIC):
        raise BitdialError("this is a memory image for the C driver; give the .bitdial model instead")
    # A safetensors file starts with the length of its header.
    if int.from_bytes(start, "little") > MAX_DESCRIPTION_BYTES:
        found = formats.by_contents(path) or formats.by_suffix(path)
        if found and found not in (formats.BITDIAL, formats.SAFETENSORS):
            remedy = "; make one from it with `bitdial quantize`" * (found in formats.SOURCES)
            raise BitdialError(f"this is {found.name}, not a .bitdial model{remedy}")
        raise BitdialError("this is not a .bitdial model, or its header is damaged")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if _STAMP not in metadata:
                raise BitdialError("this is a safetensors file, but not a .bitdial model")
            stamp = msgspec.json.decode(metadata[_STAMP], type=_Stamp)
            if not 1 <= stamp.version <= FILE_VERSION:
                raise BitdialError(
                    f"the file has format version {stamp.version}, and this release reads versions 1 to "
                    f"{FILE_VERSION}; upgrade bitdial"
                )
            arrays = {name: file.get_tensor(name) for name in file.keys()}
    except (safetensors.SafetensorError, ValueError, TypeError, AttributeError, RecursionError) as error:
        # The last three are raised for element types that NumPy lacks, and for JSON nested too deeply.
        raise BitdialError(f"the file is truncated, damaged or not a .bitdial model ({error})") from error
    if checksum(arrays) != stamp.sha256:
        raise BitdialError("the file is damaged: its checksum does not match")
    return arrays


def _decode(description: bytes, arrays: Mapping[str, NDArray[Any]]) -> QuantizedModel:
    def fetch(_: type, name: object) -> NDArray[Any]:
        if not isinstance(name, str) or name not in arrays:
            raise ValueError(f"there is no array {name!r}")
        return arrays[name]

    check_limit("the model's description", len(description), "bytes", MAX_DESCRIPTION_BYTES)
    try:
        return msgspec.json.decode(description, type=QuantizedModel, dec_hook=fetch)
    except (ValueError, RecursionError) as error:
        raise BitdialError(f"the model's description is invalid: {error}") from error


def _digest(array: NDArray[Any]) -> bytes:
    return hashlib.sha256(f"{array.dtype.name}{list(array.shape)}".encode() + array.tobytes()).digest()


def checksum(arrays: Mapping[str, NDArray[Any]]) -> str:
    """Returns a SHA-256 over the arrays' names, types, shapes and contents."""
    return hashlib.sha256(
        b"".join(name.encode() + _digest(arrays[name]) for name in sorted(arrays))
    ).hexdigest()
