"""The small model that `doctor --device` runs on a core, and its expected results.

The golden model needs PyTorch, which a board's host does not have. So this computes the results from the
formulas in `bitdial_spec.layers`, with NumPy's integers. A test holds them to the golden model.
"""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from bitdial_sim.stimulus import Sketch
from bitdial_spec.config import Config
from bitdial_spec.layers import CHANNEL_TABLES, FIXED_BITS, FRACTION_BITS, Conv
from bitdial_spec.model import QuantizedModel


def probe_model(config: Config) -> tuple[QuantizedModel, dict[str, str]]:
    """Returns a model that uses every row and column of the array, and what each of its outputs shows."""
    sketch = Sketch()
    source = sketch.input(3, 3, config.rows)
    parts = {
        sketch.conv(source, config.columns, wide=True): "the array's sums",
        sketch.conv(source, config.columns, lookup=True, by_channel=True): "the output lanes' codes",
        sketch.conv(source, config.rows, 3, groups=config.rows): "the depthwise results",
    }
    return sketch.model(), parts


def expected_outputs(
    model: QuantizedModel, codes: dict[str, NDArray[Any]], bits: int
) -> dict[str, NDArray[Any]]:
    """Returns the probe model's outputs, by tensor, with every layer's weights read at `bits`."""
    outputs = {}
    for conv in model.convs:
        sums = _sums(conv, codes[conv.source], bits)
        multiplier, shift = conv.tables.multiplier[bits - 1], conv.tables.shift[bits - 1]
        limit = 1 << (FIXED_BITS - 1)
        fixed = np.clip(((sums * multiplier) << FRACTION_BITS) >> shift, -limit, limit - 1)
        outputs[conv.target] = fixed if model.tensors[conv.target].wide else _rounded(conv, fixed, bits)
    return outputs


def _sums(conv: Conv, x: NDArray[np.int8], bits: int) -> NDArray[np.int64]:
    """Returns a convolution's sums. The probe model's have no padding, stride or dilation."""
    dropped = 8 - bits
    levels = (2 * (conv.weights.astype(np.int64) >> dropped) + 1) << dropped
    weights = levels - conv.tables.weight_zero[bits - 1].reshape(-1, 1, 1, 1)
    weights = weights.reshape(conv.groups, -1, *weights.shape[1:])
    grouped = x.astype(np.int64).reshape(*x.shape[:3], conv.groups, -1)
    patches = sliding_window_view(grouped, conv.window.kernel, axis=(1, 2))
    # n: sample; y, x: pixel; g: group; c, o: input and output channel in the group; i, j: kernel position.
    sums = np.einsum("nyxgcij,goijc->nyxgo", patches, weights)
    return sums.reshape(*sums.shape[:3], -1) + conv.tables.bias[bits - 1]


def _rounded(conv: Conv, fixed: NDArray[np.int64], bits: int) -> NDArray[Any]:
    """Returns a convolution's codes. The probe model's lookup tables are a set."""
    finish, half = conv.finish, 1 << (FRACTION_BITS - 1)
    codes = np.clip(((fixed + half) >> FRACTION_BITS) + finish.zero_point, finish.low, finish.high)
    table = conv.tables.multiplier[bits - 1] % CHANNEL_TABLES
    return codes if finish.lookup is None else finish.lookup[table, codes + 128]
