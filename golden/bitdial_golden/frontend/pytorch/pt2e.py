"""The quantizing operators of a PT2E graph.

Torch defines them in a deprecated package, and in several forms. Two operators of our own stand for them all.
"""

from typing import Any

import numpy as np
import torch

from ..ops import quantized
from ..ops.quantized import Coding

OPERATORS = frozenset(
    f"{verb}_per_{unit}" for verb in ("quantize", "dequantize") for unit in ("tensor", "channel")
)
NOT_STATIC = "it quantizes at run time or by groups; quantize statically, per tensor or per channel"


def is_other_quantization(op: str) -> bool:
    return op not in OPERATORS and op.startswith(("choose_qparams", "quantize_", "dequantize_"))


def call(op: str, arguments: dict[str, Any]) -> torch.Tensor:
    """Calls our operator in place of one of `OPERATORS`."""
    x, scale, zero_point, *_ = arguments.values()
    scale, zero_point = (
        each if isinstance(each, torch.Tensor) else torch.full((), each or 0, dtype=dtype)
        for each, dtype in ((scale, torch.float32), (zero_point, torch.int64))
    )
    rest = arguments.get("axis", 0), int(arguments["quant_min"]), int(arguments["quant_max"])
    if op.startswith("quantize"):
        return quantize(x, scale, zero_point, *rest, arguments["dtype"])
    return dequantize(x, scale, zero_point, *rest)


def coding(x: Any, scale: Any, zero_point: Any, axis: int, low: int, high: int, *_: Any) -> Coding:
    """Returns the parameters in either operator's arguments."""
    return Coding.of(x, scale, zero_point, axis, (low, high))


@torch.library.custom_op("bitdial::quantize", mutates_args=())
def quantize(
    x: torch.Tensor,
    scale: torch.Tensor,
    zero_point: torch.Tensor,
    axis: int,
    low: int,
    high: int,
    dtype: torch.dtype,
) -> torch.Tensor:
    arrays: Any = [each.detach().numpy() for each in (x, scale, zero_point)]
    return torch.tensor(np.asarray(quantized.quantize(arrays[0], coding(*arrays, axis, low, high)))).to(dtype)


@torch.library.custom_op("bitdial::dequantize", mutates_args=())
def dequantize(
    x: torch.Tensor, scale: torch.Tensor, zero_point: torch.Tensor, axis: int, low: int, high: int
) -> torch.Tensor:
    arrays: Any = [each.detach().numpy() for each in (x, scale, zero_point)]
    return torch.tensor(quantized.dequantize(arrays[0], coding(*arrays, axis, low, high)))


quantize.register_fake(lambda x, *rest: torch.empty_like(x, dtype=rest[-1]))
dequantize.register_fake(lambda x, *_: torch.empty_like(x, dtype=torch.float32))
