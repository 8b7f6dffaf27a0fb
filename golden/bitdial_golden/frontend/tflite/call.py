"""One TFLite operator, as its converter sees it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from bitdial_spec.host.operations import Array, Numbers

from ..file_batches import for_one_sample
from ..ir import Node, constant
from ..ops.quantized import ElementQParams
from .file import Tensor


@dataclass
class TfliteCall:
    operands: list[Any]
    """Real values, whether or not the tensors are quantized. One that is left out is None."""
    tensors: list[Tensor | None]
    """How the file declares each operand."""
    qparams: list[ElementQParams]
    results: list[Tensor]
    options: Any
    batch: int
    """The batch size that is built into the file's constants, if it is being read for a smaller one."""
    phases: dict[Node, tuple[Node, Numbers]]
    """For each result of a SPACE_TO_BATCH_ND so far, its padded source and its block's shape."""

    def __getitem__(self, index: int) -> Any:
        return self.operands[index] if index < len(self.operands) else None

    def option(self, name: str, default: Any = 0) -> Any:
        """Returns an option by its name in the schema package. A file may leave out the whole table."""
        return getattr(self.options, name)() if hasattr(self.options, name) else default

    def numbers(self, index: int, what: str) -> list[int]:
        """Returns a constant operand as a flat list."""
        return list(map(int, constant(self[index], what).ravel().tolist()))

    def for_one_sample(self, sizes: list[int]) -> list[int]:
        """Returns sizes for the first operand, without the batch size that may be built into them."""
        return for_one_sample(sizes, self[0].shape, self.batch)

    def bias(self, index: int, source: int = 0) -> Array | None:
        """Returns a layer's real bias. An integer one has the source's scale times the weights'."""
        if self[index] is None:
            return None
        bias = constant(self[index], "bias")
        if bias.dtype.kind == "f":
            return bias
        source_scale, weight_scale = (each.scale for each in (self.tensors[source], self.tensors[1]) if each)
        return np.asarray(bias * source_scale.astype(np.float64) * weight_scale)


Converter = Callable[[TfliteCall], Any]
