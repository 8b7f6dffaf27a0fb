"""Converts QuantizeLinear and DequantizeLinear so that a QDQ model keeps its codes and scales."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..ir import Node, Unsupported
from ..ops import quantized
from ..ops.quantized import CODE_RANGES, Coded, Coding, plain, real
from .operators import OnnxCall


def through_codes(convert: Callable[[OnnxCall], Any], call: OnnxCall, unchanged: bool) -> Any:
    """Converts an operator whose operands may be `Coded`.

    If the operator only moves codes (`unchanged`) and all have the same quantization parameters, it is
    applied to the real values and its results are `Coded` too. Otherwise it is applied to the codes.
    """
    codings = {each.coding for each in call.operands if isinstance(each, Coded)}
    others = [each for each in call.operands if not isinstance(each, Coded | None)]
    if (
        not unchanged
        or len(codings) != 1
        or any(isinstance(each, Node) or each.dtype.itemsize < 4 for each in others)
    ):
        call.operands = list(map(plain, call.operands))
        return convert(call)
    call.operands = list(map(real, call.operands))
    results, (coding,) = convert(call), codings
    return [Coded(each, coding) for each in results] if isinstance(results, list) else Coded(results, coding)


def _coding(call: OnnxCall, dtype: np.dtype[Any]) -> Coding:
    for name in ("saturate", "output_dtype", "precision"):  # These matter to float8, or show in the types.
        call.attribute(name)
    if dtype.name not in CODE_RANGES:
        raise Unsupported(f"its codes are {dtype.name}; quantize to int8 or uint8")
    if call.attribute("block_size", 0):
        raise Unsupported("attribute block_size is not supported; quantize per tensor or per channel")
    zero_point = 0 if call[2] is None else call[2]
    return Coding.of(call[0], call[1], zero_point, call.attribute("axis", 1), CODE_RANGES[dtype.name])


def _quantize(call: OnnxCall) -> Any:
    dtype = call.dtype if call[2] is None else call[2].dtype
    codes = quantized.quantize(call[0], _coding(call, dtype))
    return codes.astype(dtype) if isinstance(codes, np.ndarray) else codes


def _code_type(call: OnnxCall) -> np.dtype[Any]:
    return next((each.dtype for each in (call[0], call[2]) if isinstance(each, np.ndarray)), call.dtype)


def _dequantize(call: OnnxCall) -> Any:
    return quantized.dequantize(call[0], _coding(call, _code_type(call)))


def element_qparams(call: OnnxCall) -> quantized.ElementQParams:
    """Returns the parameters of the constant that a DequantizeLinear makes."""
    return quantized.element_qparams(_coding(call, _code_type(call)), call[0].shape)


OPERATORS = {"QuantizeLinear": _quantize, "DequantizeLinear": _dequantize}
