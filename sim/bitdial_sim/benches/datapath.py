"""Drives a unit that never stalls, and asks the golden model what its outputs should be."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from cocotb.triggers import FallingEdge
from numpy.typing import ArrayLike, NDArray

from bitdial_golden.reference import run_codes
from bitdial_spec.layers import WIDTHS, Conv, Finish, Tables, Tensor, Window
from bitdial_spec.model import QuantizedModel
from bitdial_spec.model.boundary import plain_boundary

from .environment import start_clock

RESIDUAL = "residual"
"""The name of the residual tensor, for a `Finish` that is passed to `golden_linear`."""


class Schedule:
    """Holds a value for each input port in each cycle. A port without one is driven with 0."""

    def __init__(self, *ports: str) -> None:
        self._ports = ports
        self._cycles: defaultdict[int, dict[str, int]] = defaultdict(dict)

    def drive(self, cycle: int, **values: int) -> None:
        self._cycles[cycle].update(values)

    async def play(self, dut: Any, outputs: Sequence[str], *, latency: int) -> dict[str, list[int]]:
        """Drives the inputs, and returns each output's values until `latency` cycles after the last input."""
        inputs = {name: getattr(dut, name) for name in self._ports}
        seen: dict[str, list[int]] = {name: [] for name in outputs}
        dut.rst.value = 0
        start_clock(dut.clk)
        for cycle in range(max(self._cycles) + latency + 1):
            await FallingEdge(dut.clk)
            for name, values in seen.items():
                values.append(int(getattr(dut, name).value))
            for name, port in inputs.items():
                port.value = self._cycles[cycle].get(name, 0)
        return seen


def port_value(array: NDArray[Any]) -> int:
    """Returns an array's elements packed into one number, the first in the lowest bits."""
    return int.from_bytes(array.tobytes(), "little")


def golden_linear(
    x: NDArray[np.int8],
    weights: NDArray[np.int8],
    *,
    width: int = 8,
    bias: ArrayLike = 0,
    multiplier: ArrayLike,
    shift: ArrayLike,
    finish: Finish,
    wide: bool,
    int16: bool = False,
    residual: NDArray[np.int8 | np.int16] | None = None,
    residual_zero_point: int = 0,
) -> NDArray[Any]:
    """Returns the golden model's (samples, channels) codes for (samples, inputs) times (channels, inputs)."""
    channels, size = weights.shape

    def table(values: ArrayLike, dtype: type) -> NDArray[Any]:
        return np.broadcast_to(values, (len(WIDTHS), channels)).astype(dtype)

    conv = Conv(
        name="linear",
        source="x",
        target="y",
        window=Window(),
        groups=1,
        weights=weights[:, None, None],
        tables=Tables(
            multiplier=table(multiplier, np.uint16),
            shift=table(shift, np.uint8),
            bias=table(bias, np.int32),
            weight_zero=table(0, np.int16),
        ),
        finish=finish,
    )
    tensors = {
        "x": Tensor(shape=(1, 1, size), scale=1.0, zero_point=0),
        "y": Tensor(shape=(1, 1, channels), scale=1.0, zero_point=0, wide=wide, int16=int16),
    }
    codes: dict[str, NDArray[Any]] = {"x": x[:, None, None]}
    if residual is not None:
        tensors[RESIDUAL] = Tensor(
            shape=(1, 1, channels), scale=1.0, zero_point=residual_zero_point, int16=residual.itemsize > 1
        )
        codes[RESIDUAL] = residual[:, None, None]
    boundary = plain_boundary({name: tensors[name].shape for name in codes}, {"y": tensors["y"].shape})
    model = QuantizedModel(tensors=tensors, layers=(conv,), boundary=boundary)
    return run_codes(model, codes, {conv.name: width}, keep=["y"])["y"][:, 0, 0]
