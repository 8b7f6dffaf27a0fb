"""Opens a `.pt2` file, which is a zip archive, and reads its tensors. One that holds code is refused."""

import io
import json
import math
import operator
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch

from bitdial_spec.errors import BitdialError
from bitdial_spec.limits import MAX_WEIGHTS, check_limit

MAX_PT2_BYTES = 1 << 32
"""Applies to all the members together, once they are unpacked."""
MAX_JSON_BYTES = 1 << 28
DTYPES = {
    **dict(enumerate([torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64], start=1)),
    **{6: torch.float16, 7: torch.float32, 8: torch.float64, 12: torch.bool, 13: torch.bfloat16},
    28: torch.uint16,
}
"""By their numbers in torch's schema."""
FLAT_DESCRIPTION = "serialized_exported_program.json"
"""Up to torch 2.7, the archive had no folders."""


def code_error(path: Path, what: str) -> BitdialError:
    return BitdialError(
        f"{path} holds {what}, so loading it would execute code; "
        "save a model that has only plain tensors with torch.export.save, or export it to ONNX"
    )


class Archive:
    def __init__(self, path: Path, file: zipfile.ZipFile) -> None:
        self.path, self.file = path, file
        members = file.infolist()
        check_limit(str(path), sum(each.file_size for each in members), "bytes", MAX_PT2_BYTES)
        self.members = {each.filename.partition("/")[2] or each.filename: each for each in members}
        """By their names within the archive's one top folder."""
        if any(name.startswith("data/aotinductor/") for name in self.members):
            raise code_error(path, "a library that AOTInductor has compiled")
        models = [
            name[7:-5] for name in self.members if name.startswith("models/") and name.endswith(".json")
        ]
        if len(models) > 1 and "model" not in models:
            raise BitdialError(f"{path} holds {len(models)} models; save one of them with torch.export.save")
        self.model = models[0] if len(models) == 1 else "model"

    def description(self) -> Any:
        return self._json(
            FLAT_DESCRIPTION if FLAT_DESCRIPTION in self.members else f"models/{self.model}.json"
        )

    def tensors(self) -> dict[str, Any]:
        """Returns the parameters, buffers and constants, by name."""
        tensors: dict[str, Any] = {}
        entries: dict[str, Any] = {}
        for kind in "weights", "constants":
            if (listing := f"data/{kind}/{self.model}_{kind}_config.json") in self.members:
                entries |= {name: (kind, entry) for name, entry in self._json(listing)["config"].items()}
        for name, (_, entry) in entries.items():
            if entry["use_pickle"] or not entry["tensor_meta"]:
                raise code_error(self.path, f"{name!r:.60} as a pickled object")
        sizes = (math.prod(_numbers(entry["tensor_meta"]["sizes"])) for _, entry in entries.values())
        check_limit(str(self.path), sum(sizes), "weights", MAX_WEIGHTS)
        for name in self.members:
            if name.endswith(".pt") and name.startswith(("data/", "serialized_")):
                found = self._pickled(name)  # The example inputs are only checked.
                tensors |= found if found and "_inputs" not in name else {}  # Older files keep weights so.
        records: dict[str, bytearray] = {}
        for name, (kind, entry) in entries.items():
            record = f"data/{kind}/{entry['path_name']}"
            if record not in records:
                records[record] = bytearray(self.file.read(self.members[record]))
            tensors[name] = _tensor(records[record], entry["tensor_meta"])
        if not all(isinstance(each, torch.Tensor) for each in tensors.values()):
            raise TypeError("one of its weights is not a tensor")
        return tensors

    def _json(self, name: str) -> Any:
        check_limit(f"{name} in {self.path}", self.members[name].file_size, "bytes", MAX_JSON_BYTES)
        return json.loads(self.file.read(self.members[name]))

    def _pickled(self, name: str) -> Any:
        """Returns what a member from `torch.save` holds, provided that it is only tensors and containers."""
        if not (contents := self.file.read(self.members[name])):
            return None
        try:
            with warnings.catch_warnings(action="ignore"):
                return torch.load(io.BytesIO(contents), map_location="cpu", weights_only=True)
        except Exception as error:  # Unpickling fails in many ways.
            raise code_error(self.path, f"something other than tensors in {name!r:.60}") from error


def _numbers(sizes: Any) -> list[int]:
    numbers = [operator.index(size["as_int"]) for size in sizes]
    if min(numbers, default=0) < 0:
        raise ValueError("a tensor has a negative size")
    return numbers


def _tensor(record: bytearray, meta: Any) -> torch.Tensor:
    dtype, sizes = DTYPES[meta["dtype"]], _numbers(meta["sizes"])
    if not math.prod(sizes):
        return torch.zeros(sizes, dtype=dtype)
    if not record:
        raise ValueError("a tensor has no data")
    (offset,) = _numbers([meta["storage_offset"]])
    return torch.frombuffer(record, dtype=dtype).as_strided(sizes, _numbers(meta["strides"]), offset)
