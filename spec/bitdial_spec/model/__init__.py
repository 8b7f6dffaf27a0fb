"""A quantized network as plain data."""

import itertools
from collections.abc import Iterable, Mapping
from numbers import Integral

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from ..errors import BitdialError
from ..layers import WIDTHS, Conv, Layer, Record, Tensor
from .agreement import Agreement, Measure, Probe
from .boundary import Boundary, Output
from .cascades import Cascade, Head
from .classifier import score_count

Bits = int | str | Mapping[str, int]
"""One bit width, the name of a profile or a cascade, or bit widths by layer name."""


class QuantizedModel(Record, frozen=True, kw_only=True):
    tensors: dict[str, Tensor]
    layers: tuple[Layer, ...]
    """The layers, in an order that they can run in. Names are unique, and each tensor is written once."""
    boundary: Boundary
    prepared: tuple[int, ...] = (8,)
    """The bit widths that the codes were chosen or trained for."""
    agreement: dict[int, float] = {}  # noqa: RUF012
    """Each bit width's measured agreement with the float model, from 0 to 1."""
    agreement_measure: Measure = "top-1"
    agreement_samples: int = 0
    width_samples: dict[int, int] = {}  # noqa: RUF012
    """The number of samples behind a bit width's agreement, where it is less than `agreement_samples`."""
    profile_agreement: dict[str, Agreement] = {}  # noqa: RUF012
    """The agreement of each profile that has been measured."""
    probe: Probe = Probe()
    sensitivity: dict[str, tuple[float, ...]] = {}  # noqa: RUF012
    """For each layer, the relative squared error that it adds to the outputs at 1 to 8 bits."""
    errors: dict[str, tuple[float, ...]] = {}  # noqa: RUF012
    """For each layer, its output's relative L2 error against float, with the whole model at 1 to 8 bits."""
    profiles: dict[str, dict[str, int]] = {}  # noqa: RUF012
    """Named choices of bit widths by layer."""
    gains: dict[str, NDArray[np.float32]] = {}  # noqa: RUF012
    """For each tensor, the factors by which equalization scaled its channels. Running ignores them."""
    centres: dict[str, NDArray[np.float32]] = {}  # noqa: RUF012
    """For each tensor, what equalization subtracted from its channels before that. Running ignores them."""
    exits: dict[str, Head] = {}  # noqa: RUF012
    """The early-exit heads, by the name of the layer that each follows, in the layers' order.

    Only a cascade runs them.
    """
    cascades: dict[str, Cascade] = {}  # noqa: RUF012

    @property
    def convs(self) -> list[Conv]:
        """The layers that have weights, and therefore a bit width."""
        return [layer for layer in self.layers if isinstance(layer, Conv)]

    def widths(self, bits: Bits) -> dict[str, int]:
        """Returns the bit width of each of `convs`, by name. Layers that a mapping leaves out run at 8."""
        if isinstance(bits, str):
            if bits in self.cascades:
                raise BitdialError(f"{bits!r} is a cascade, whose widths depend on the input; give a width")
            if bits not in self.profiles:
                stored = ", ".join([*self.profiles, *self.cascades]) or "none"
                kinds = "profile or cascade" if self.cascades else "profile"
                raise BitdialError(f"bits must be 1 to 8 or a stored {kinds} ({stored}), not {bits!r}")
            bits = self.profiles[bits]
        if not isinstance(bits, Mapping):
            width = check_width(bits)
            return {conv.name: conv.width(width) for conv in self.convs}
        widths = {conv.name: 8 for conv in self.convs}
        for name, width in bits.items():
            if name not in widths:
                raise BitdialError(f"no layer with weights is named {name!r}; there are {', '.join(widths)}")
            widths[name] = check_width(width, f"the width of {name!r}")
        return widths

    def cascade(self, bits: Bits) -> Cascade | None:
        """Returns the cascade that `bits` names, or None if it names none."""
        return self.cascades.get(bits) if isinstance(bits, str) else None

    def class_scores(self) -> str:
        """Returns the name of the core's output tensor, which must be one vector of class scores."""
        shapes = [self.tensors[port.tensor].shape for port in self.boundary.outputs]
        if not score_count(shapes):
            found = f"{len(shapes)} outputs" if len(shapes) > 1 else f"an output of shape {shapes[0]}"
            raise BitdialError(f"exits and escalation need one vector of class scores; the model has {found}")
        return self.boundary.outputs[0].tensor

    def inner_layers(self) -> dict[str, Layer]:
        """Returns the layers of a classifier that an exit can follow, by name. They write int8."""
        output = self.class_scores()
        before = itertools.takewhile(lambda layer: layer.target != output, self.layers)
        return {layer.name: layer for layer in before if self.tensors[layer.target].dtype is np.int8}

    def headed(self, exits: Iterable[str]) -> QuantizedModel:
        """Returns a model without exits, in which these exits' heads are ordinary layers at the end.

        Their scores are further outputs.
        """
        heads = [self.exits[name] for name in exits]
        outputs = (*self.boundary.outputs, *(Output(tensor=head.scores) for head in heads))
        return structs.replace(
            self,
            tensors=self.tensors | {name: tensor for head in heads for name, tensor in head.tensors.items()},
            layers=(*self.layers, *(layer for head in heads for layer in head.layers)),
            boundary=structs.replace(self.boundary, outputs=outputs),
            exits={},
            cascades={},
        )

    def headed_widths(self, bits: Bits, exits: Iterable[str]) -> dict[str, int]:
        """Returns the bit widths for the model that `headed(exits)` returns."""
        return self.widths(bits) | {
            n: width for name in exits for n, width in self.exits[name].widths.items()
        }


def check_width(width: object, what: str = "bits") -> int:
    if isinstance(width, bool) or not isinstance(width, Integral) or int(width) not in WIDTHS:
        raise BitdialError(f"{what} must be a whole number from 1 to 8, not {width!r}")
    return int(width)
