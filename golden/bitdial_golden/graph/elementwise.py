"""What a float layer does to each element of its sum: a residual, a clamp, an activation and rounding."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch


class QParams(NamedTuple):
    """The quantization parameters of an int8 tensor, whose real value is `(code - zero_point) * scale`."""

    scale: float
    zero_point: int

    @property
    def steps(self) -> tuple[int, int]:
        """The lowest and the highest `code - zero_point`."""
        return -128 - self.zero_point, 127 - self.zero_point

    @property
    def dtype(self) -> torch.dtype:
        return torch.int8

    @property
    def coarse(self) -> QParams:
        """The parameters of an int8 tensor with the same range."""
        return self


class Int16Params(QParams):
    """The quantization parameters of an int16 tensor, whose zero point is always 0."""

    @property
    def steps(self) -> tuple[int, int]:
        return -32768, 32767

    @property
    def dtype(self) -> torch.dtype:
        return torch.int16

    @property
    def coarse(self) -> QParams:
        return QParams(self.scale * 256, 0)


class Term(NamedTuple):
    """One step of a `Function`: an elementwise operation, named as in torch.

    A float operand is a constant. An int operand refers to a value: 0 is the function's argument, and n is
    the result of the nth term.
    """

    op: str
    operands: tuple[int | float, ...]


@dataclass(frozen=True)
class Function:
    """A differentiable function of one number that is applied to each element, such as an activation.

    Its terms are evaluated in order, and the last one is its result.
    """

    terms: tuple[Term, ...]

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        values = [x]
        for op, operands in self.terms:
            arguments = [values[each] if isinstance(each, int) else x.new_tensor(each) for each in operands]
            if op == "where":
                arguments[0] = arguments[0] != 0
            operation = getattr(torch.nn.functional if op == "softplus" else torch, op)
            values.append(operation(*arguments).to(x.dtype))
        return values[-1]

    def then(self, other: Function) -> Function:
        """Returns the function that applies this one first and `other` to its result."""
        renumbered = (
            Term(op, tuple(each + len(self.terms) if isinstance(each, int) else each for each in operands))
            for op, operands in other.terms
        )
        return Function((*self.terms, *renumbered))


@dataclass(frozen=True, eq=False)
class Classes:
    """Sorts a function's channels by their range, so that each class can have its own lookup table."""

    of_channel: torch.Tensor
    ranges: tuple[tuple[float, float], ...]
    """For each class, the lowest and the highest argument that its table covers."""
    gains: tuple[float, ...]
    """For each class, a factor on the function's results."""


@dataclass(frozen=True, kw_only=True)
class Finish:
    """The steps that become a layer's requantization: `target = function(clamp(sum + residual, low, high))`.

    With the default values, the target is the sum itself.
    """

    residual: str | None = None
    """It has the target's shape, or repeats: its height may divide the target's, and its width may be 1."""
    low: float = -math.inf
    high: float = math.inf
    function: Function | None = None
    qparams: QParams | None = None
    """The quantization parameters of the function's argument, if the source model fixes them."""
    classes: Classes | None = None
    """Only a convolution without a residual can have them."""
