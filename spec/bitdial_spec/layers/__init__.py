"""The layers that the core runs, as plain data, each with the rules that make it valid.

Every tensor is one sample, laid out (height, width, channels). A vector is (1, 1, n) and a 1-D signal is
(1, length, channels), as is a sequence of tokens. Independent heads and windows lie along the height.
Most layers form an integer `sum` for each output element, and then requantize it:

    fixed = saturate(floor(sum * multiplier * 2^FRACTION_BITS / 2^shift), FIXED_BITS)
            + (residual - residual's zero point) * residual multiplier
    code  = lookup[clamp(((fixed + 2^(FRACTION_BITS - 1)) >> FRACTION_BITS) + zero_point, low, high) + 128]

This amounts to a single rounding, with ties towards plus infinity. An int32 tensor holds `fixed` itself.
A convolution may have CHANNEL_TABLES lookup tables, among which each channel's multiplier chooses.

An int16 tensor is like an int8 one with 8 more fraction bits, so `fixed` then counts 2^-12 of 256 codes:

    an int16 residual adds (residual * residual multiplier) >> 8
    an int16 target holds clamp((fixed + 8) >> 4, 256 * low, 256 * high + 255)

The layers of the row unit have their own arithmetic, which `rows` gives.

Saved models contain the names of these classes and their fields, so renaming one changes the file format.
"""

from .base import (
    ACCUMULATOR_BITS,
    CHANNEL_TABLES,
    FIXED_BITS,
    FRACTION_BITS,
    MAX_SHIFT,
    MULTIPLIER_BITS,
    RESIDUAL_MULTIPLIER_BITS,
    WEIGHT_ZERO_BITS,
    WIDTHS,
    Factor,
    Finish,
    Record,
    Residual,
    Shape,
    Tensor,
    Window,
)
from .maps import AveragePool, Conv, Gate, Gather, MaxPool, Part, Selection, Tables
from .rows import Divide, Exp, Norm, NormKind, Product, Rescale, RowLayer
from .sequences import Interpolate, MatMul, Permute, Transpose

__all__ = [
    "ACCUMULATOR_BITS",
    "CHANNEL_TABLES",
    "FIXED_BITS",
    "FRACTION_BITS",
    "MAX_SHIFT",
    "MULTIPLIER_BITS",
    "RESIDUAL_MULTIPLIER_BITS",
    "WEIGHT_ZERO_BITS",
    "WIDTHS",
    "AveragePool",
    "Conv",
    "Divide",
    "Exp",
    "Factor",
    "Finish",
    "Gate",
    "Gather",
    "Interpolate",
    "Layer",
    "MatMul",
    "MaxPool",
    "Norm",
    "NormKind",
    "Part",
    "Permute",
    "Product",
    "Record",
    "Rescale",
    "Residual",
    "RowLayer",
    "Selection",
    "Shape",
    "Tables",
    "Tensor",
    "Transpose",
    "Window",
    "sources",
]

Layer = Conv | MaxPool | AveragePool | Gate | Gather | MatMul | Permute | Transpose | Interpolate | RowLayer
"""Every kind of layer. Besides a `name` and a `target` tensor, each kind has these members:

- `operands`: the names of the tensors that its sum is formed from.
- `finish`: its requantization, or None if it has no residual or lookup table.
- `check(tensors)`: raises a `BitdialError` if its own fields do not fit each other or its tensors' shapes.

Code that needs more than that matches on the kind and ends in `assert_never`, so that mypy reports a kind
that it does not handle.
"""


def sources(layer: Layer) -> list[str]:
    """Returns the names of all the tensors that a layer reads: its operands, and then any residual."""
    residual = layer.finish.residual if layer.finish else None
    return [*layer.operands, residual.source] if residual else layer.operands
