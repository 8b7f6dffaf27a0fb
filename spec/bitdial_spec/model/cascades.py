"""Early exit and escalation as plain data. A cascade tries its checks in turn, until one is confident."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from ..errors import BitdialError
from ..layers import WIDTHS, Conv, Layer, Record, Tensor, sources

MAX_EXITS = 16
MAX_CASCADES = 256

Route = tuple[str, ...]
"""The exits at which a run pauses, in order."""


class Head(Record, frozen=True, kw_only=True):
    """A small classifier that reads one layer's output.

    Its last layer's target has the same shape and scale as the model's output, so it can be used in its
    place.
    """

    tensors: dict[str, Tensor]
    """The tensors that its layers write."""
    layers: tuple[Layer, ...]
    bits: int
    """The bit width of its layers that are not pinned. It does not depend on the model's bit width."""

    @property
    def scores(self) -> str:
        return self.layers[-1].target

    @property
    def widths(self) -> dict[str, int]:
        return {each.name: each.width(self.bits) for each in self.layers if isinstance(each, Conv)}


class Check(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A sample is answered here if its best score leads the second by `margin` or more."""

    bits: int
    exit: str | None = None
    """The layer whose head supplies the scores, or None for the model's own output."""
    margin: float = 0.0
    """The required lead, in the real values of the model's output tensor, before any softmax."""
    share: float = 0.0
    """The share of the calibration samples that were answered here."""


class Cascade(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    checks: tuple[Check, ...]
    """The checks, in rising bit width and then in the order of the layers. The last has margin 0."""
    loss: float = 0.0
    """The accuracy lost on the calibration samples, or without labels the share of answers changed."""
    samples: int = 0

    @property
    def passes(self) -> list[tuple[Check, ...]]:
        """The checks, grouped by bit width. Each pass starts from the input, and resumes after each check."""
        return [tuple(checks) for _, checks in itertools.groupby(self.checks, lambda check: check.bits)]

    @property
    def routes(self) -> list[Route]:
        return [route(checks) for checks in self.passes]


def route(checks: Sequence[Check]) -> Route:
    return tuple(check.exit for check in checks if check.exit is not None)


def margins(codes: NDArray[Any], tensor: Tensor) -> NDArray[np.float64]:
    """Returns, for each sample, how far its best score is above its second best."""
    scores = codes.reshape(len(codes), math.prod(tensor.shape)).astype(np.int64)
    second, best = np.partition(scores, -2)[:, -2:].T
    return np.asarray((best - second) * tensor.scale, np.float64)


def check_head(head: Head, source: str, output: Tensor, taken: Mapping[str, Tensor]) -> None:
    """Checks the rules that apply only to a head. Its layers are checked like any others."""
    if not head.layers or head.tensors.keys() != {layer.target for layer in head.layers}:
        raise BitdialError("its tensors are not the targets of its layers")
    if any(name in taken for name in head.tensors):
        raise BitdialError("one of its tensors has the name of another")
    if any(name != source and name not in head.tensors for layer in head.layers for name in sources(layer)):
        raise BitdialError("it reads a tensor other than its layer's output")
    scores = head.tensors[head.scores]
    if any(
        getattr(scores, name) != getattr(output, name) for name in ("shape", "scale", "zero_point", "dtype")
    ):
        raise BitdialError("its scores are not laid out and scaled like the model's output")
    if head.bits not in WIDTHS:
        raise BitdialError(f"its width is {head.bits}")


def check_cascade(cascade: Cascade, exits: Sequence[str]) -> None:
    """Checks a cascade against the model's `exits`, which are in the order of the layers."""
    if not cascade.checks or cascade.checks[-1].margin:
        raise BitdialError("it must end with a check of margin 0, which answers every sample")
    if not -1 <= cascade.loss <= 1 or cascade.samples < 0:
        raise BitdialError("the record of its calibration is invalid")
    order = {name: index for index, name in enumerate([*exits, None])}
    for check in cascade.checks:
        if check.exit not in order:
            raise BitdialError(f"there is no exit after {check.exit!r}")
        if check.bits not in WIDTHS or not 0 <= check.margin < math.inf or not 0 <= check.share <= 1:
            raise BitdialError(f"{check} has a width, margin or share that is out of range")
    places = [(check.bits, order[check.exit]) for check in cascade.checks]
    if any(earlier >= later for earlier, later in itertools.pairwise(places)):
        raise BitdialError("its checks must go up in width, and within a width follow the layers")
