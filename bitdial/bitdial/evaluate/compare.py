"""Compares a device with the golden model, and finds the first layer in which they differ."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from bitdial_compiler.image import Codes
from bitdial_driver import Device, Net
from bitdial_spec.errors import BitdialError
from bitdial_spec.host import encode_inputs
from bitdial_spec.model import Bits, QuantizedModel


@dataclass(frozen=True, kw_only=True)
class Difference:
    layer: str
    sample: int
    element: tuple[int, ...]
    """The row, column and channel of the first element that differs."""
    expected: int
    found: int
    count: int
    """How many elements differ, in this layer and sample."""
    first: bool = True
    """False if the inner layers could not be examined. `layer` is then just the output that is wrong."""

    def __str__(self) -> str:
        row, column, channel = self.element
        differs = "first differs" if self.first else "differs"
        return (
            f"sample {self.sample} {differs} from golden in layer {self.layer!r}, "
            f"at row {row}, column {column}, channel {channel}: the device gives code {self.found}, not "
            f"{self.expected} ({self.count:,} elements differ)"
            + ("" if self.first else "; a second run that keeps every tensor did not fit or did not show it")
        )


def find_difference(device: Device, net: Net, x: object, bits: Bits = 8) -> Difference | None:
    """Runs `x` on a net of this device. Returns None if every output code equals the golden model's."""
    codes = encode_inputs(net.model, x)
    return compare(device, net.model, codes, bits, net.run_codes(codes, bits))


def compare(
    device: Device,
    model: QuantizedModel,
    codes: Mapping[str, Codes],
    bits: Bits,
    outputs: Mapping[str, Codes],
) -> Difference | None:
    """Returns the first difference between an ordinary run's `outputs` and the golden model, or None.

    A wrong sample is run again with a program that keeps every tensor, to find the layer. That program is not
    used from the start, because keeping tensors changes the schedule that is being checked.
    """
    from bitdial_golden.reference import reference_at

    reference = reference_at(model, bits)
    inputs = {name: np.asarray(array, model.tensors[name].dtype) for name, array in codes.items()}
    expected = reference.run(inputs, list(outputs))
    wrong = [sample for name in outputs for sample in np.nonzero(outputs[name] != expected[name])[0][:1]]
    if not wrong:
        return None
    sample, cascade = int(min(wrong)), model.cascade(bits)

    def only(arrays: Mapping[str, Codes]) -> dict[str, Any]:
        return {name: array[sample : sample + 1] for name, array in arrays.items()}

    try:
        probe = device.load(model, batch=1, keep=[layer.target for layer in model.layers], force=True)
        try:
            for width in [checks[0].bits for checks in cascade.passes] if cascade else [bits]:
                tensors = reference_at(model, width).run(only(inputs))
                if difference := _earliest_difference(
                    model, tensors, probe.run_codes(only(inputs), width), sample, first=True
                ):
                    return difference
        finally:
            probe.unload()
    except BitdialError:
        pass  # The second run may not fit in memory. The wrong output is still reported below.
    return _earliest_difference(model, only(expected), only(outputs), sample, first=False)


def _earliest_difference(
    model: QuantizedModel,
    expected: Mapping[str, Codes],
    found: Mapping[str, Codes],
    sample: int,
    *,
    first: bool,
) -> Difference | None:
    """Returns the difference in the earliest layer that has one. The arrays hold a single sample."""
    names = {layer.target: layer.name for layer in model.layers}
    for tensor in (name for name in names | dict(found) if name in found):
        right, given = expected[tensor][0], found[tensor][0]
        if len(places := np.argwhere(right != given)):
            element = tuple(places[0].tolist())
            return Difference(
                layer=names.get(tensor, tensor),
                sample=sample,
                element=element,
                expected=int(right[element]),
                found=int(given[element]),
                count=len(places),
                first=first,
            )
    return None
