"""The kinds of float layer. Each is the counterpart of the class of the same name in `bitdial_spec.layers`.

A class holds all that the importer, the quantizer and training need to know about its kind: how to compute
it, the range of its result, and how to build its integer counterpart. Those passes use the members of
`BaseLayer`, so a new kind needs no change in them. Activations are (N, H, W, C).
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, Protocol, final

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from bitdial_spec import layers as integer
from bitdial_spec.layers import Selection, Shape, Window

from .elementwise import Finish
from .padding import margins, padded

Range = tuple[float, float]
"""The lowest and the highest value that a tensor takes."""


def covering_range(ranges: Iterable[Range]) -> Range:
    """Returns the smallest range that holds zero and all of `ranges`."""
    ends = [0.0, *(float(end) for each in ranges for end in each)]
    return min(ends), max(ends)


class Link(NamedTuple):
    """Says that scaling channel `sources[i]` of a tensor scales channel `targets[i]` of a layer's sum."""

    source: str
    sources: NDArray[np.intp]
    targets: NDArray[np.intp]

    @classmethod
    def by_channel(cls, source: str, channels: int) -> Link:
        return cls(source, np.arange(channels), np.arange(channels))


class Quantizer(Protocol):
    """What a layer can ask for while it builds its integer counterpart. `ptq.assembly` implements it."""

    def scale(self, tensor: str) -> float:
        """Returns the scale that was chosen for a tensor."""

    def tensor(self, name: str) -> integer.Tensor:
        """Returns a tensor as the integer model has it."""

    def rescaling(self, source: str) -> float:
        """Returns the scale of `source` divided by the scale of an int8 step of the layer's sum."""

    def factor(self, real: float) -> integer.Factor:
        """Returns the multiplier and shift that are nearest to a real number."""

    def requantization(self) -> integer.Finish:
        """Returns the layer's residual, clamp and activation function in integers."""

    def weights(self, source: str) -> tuple[NDArray[np.int8], integer.Tables]:
        """Returns the layer's weight codes, and the tables for applying them to `source`."""

    @property
    def allowed(self) -> tuple[int, ...]:
        """The widths that the layer may take when the user gives one bit width for the whole model."""


@dataclass(frozen=True, kw_only=True, eq=False)
class BaseLayer(ABC):
    """What every kind of float layer provides.

    The default of each flag is safe for any kind. Mark a new kind `@final`, so that mypy names the abstract
    members that it lacks.
    """

    name: str
    target: str

    copies_values: ClassVar[bool] = False
    """Whether each sum is zero or an operand's element, so the target can share its quantization."""
    passes_gains: ClassVar[bool] = False
    """Whether scaling a channel of the first operand by a positive gain scales that of the sum alike."""
    tight_range: ClassVar[bool] = False
    """Whether `sum_range` is close enough to the real range to round to int8 without calibration data."""
    shares_qparams: ClassVar[bool] = False
    """Whether the codes are copied unchanged, so the target must have its source's quantization."""
    needs_row_unit: ClassVar[bool] = False
    """Whether the layer runs only on a core with the `transformers` option."""

    @property
    def is_identity(self) -> bool:
        """Whether the sum is the source itself."""
        return False

    @property
    def int16_operands(self) -> list[str]:
        """The operands that may be int16. A residual always may."""
        return []

    @property
    def writes_int16(self) -> bool:
        """Whether the target may be int16."""
        return False

    @property
    @abstractmethod
    def operands(self) -> list[str]:
        """The names of the tensors that the sum is formed from. A residual is not among them."""

    @abstractmethod
    def compute(self, values: Mapping[str, Tensor], shape: Shape) -> Tensor:
        """Returns the sum, before any residual, clamp or activation. `shape` is the target's."""

    @abstractmethod
    def sum_range(self, operands: Sequence[Range]) -> Range:
        """Returns a range that holds every possible sum, given the ranges of the operands."""

    @abstractmethod
    def quantize(self, quantizer: Quantizer) -> integer.Layer:
        """Returns the integer layer that the core runs for this one."""

    def links(self, shapes: Mapping[str, Shape]) -> list[Link]:
        """Returns the operands' channels whose gains pass on to the sum."""
        return [Link.by_channel(self.operands[0], shapes[self.target][2])] if self.passes_gains else []

    def passes_shifts(self, shapes: Mapping[str, Shape]) -> bool:
        """Returns whether adding a constant to linked channels adds the same constant to the sum."""
        return False


@dataclass(frozen=True, kw_only=True, eq=False)
class FusingLayer(BaseLayer):
    """A layer that a residual, a clamp and an activation function can be fused into."""

    source: str
    finish: Finish = field(default_factory=Finish)

    @property
    def operands(self) -> list[str]:
        return [self.source]

    @property
    def writes_int16(self) -> bool:
        """Lookup tables are int8, and the bounds of a clamp count whole int8 steps."""
        return not self.finish.function and self.finish.low in (-math.inf, 0) and self.finish.high == math.inf


@dataclass(frozen=True, kw_only=True, eq=False)
class BatchNorm:
    """A Conv's parameters from before its BatchNorm was folded in, which training starts from.

    The Conv's sum equals `(conv(x, weights) + bias - mean) / sqrt(variance + epsilon) * gamma + beta`.
    """

    weights: Tensor
    bias: Tensor
    mean: Tensor
    variance: Tensor
    gamma: Tensor
    beta: Tensor
    epsilon: float


@dataclass(frozen=True, kw_only=True, eq=False)
class GivenCodes:
    """The weights of a source model that is quantized already. Each is `(code - zero_point) * scale`."""

    codes: Tensor
    """int8, in the shape of the weights."""
    scale: Tensor
    """float64, one for each output channel."""
    zero_point: Tensor
    """int64, one for each output channel, from -128 to 127."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Conv(FusingLayer):
    """A dense, grouped or depthwise convolution, or a linear layer. Its padding holds 0."""

    window: Window = field(default_factory=Window)
    groups: int = 1
    weights: Tensor
    """float32, as (output channels, kernel height, kernel width, source channels / groups)."""
    bias: Tensor
    norm: BatchNorm | None = None
    given: GivenCodes | None = None
    delicate: bool = False
    """Whether the layer handles such large values that it must stay at 8 bits."""

    @property
    def depthwise(self) -> bool:
        return self.groups > 1 and self.weights.shape[3] == 1

    def compute(self, values: Mapping[str, Tensor], shape: Shape) -> Tensor:
        return self.convolve(values[self.source], shape, self.weights, self.bias)

    def convolve(self, x: Tensor, shape: Shape, weights: Tensor, bias: Tensor | None) -> Tensor:
        """Returns the sum that this layer would compute from `x` with other weights of the same shape."""
        window = self.window
        # conv2d pads both ends of an axis alike. Where that yields the right outputs, it saves a copy.
        sides = zip(margins(window, x.shape[1:], shape), window.stride, strict=True)
        if all(before >= after > before - stride for (before, after), stride in sides):
            x, padding = x.permute(0, 3, 1, 2), window.pads
        else:
            x, padding = padded(x, window, shape), (0, 0)
        kernel, bias = weights.to(x).permute(0, 3, 1, 2), None if bias is None else bias.to(x)
        y = functional.conv2d(x, kernel, bias, window.stride, padding, window.dilation, self.groups)
        return y.permute(0, 2, 3, 1)

    def sum_range(self, operands: Sequence[Range]) -> Range:
        ((low, high),) = operands
        largest = (self.weights.abs().sum((1, 2, 3)) * max(-low, high) + self.bias.abs()).max().item()
        return -largest, largest

    def quantize(self, quantizer: Quantizer) -> integer.Conv:
        finish = quantizer.requantization()
        codes, tables = quantizer.weights(self.source)
        return integer.Conv(
            name=self.name,
            source=self.source,
            target=self.target,
            window=self.window,
            groups=self.groups,
            weights=codes,
            tables=tables,
            finish=finish,
            pinned=quantizer.allowed == (8,),
            allowed=quantizer.allowed,
        )


@final
@dataclass(frozen=True, kw_only=True, eq=False)
class MaxPool(FusingLayer):
    """Max pooling, which ignores its padding."""

    window: Window

    copies_values = True
    passes_gains = True
    tight_range = True

    def compute(self, values: Mapping[str, Tensor], shape: Shape) -> Tensor:
        window = self.window
        x = padded(values[self.source], window, shape, -math.inf)
        return functional.max_pool2d(x, window.kernel, window.stride, 0, window.dilation).permute(0, 2, 3, 1)

    def sum_range(self, operands: Sequence[Range]) -> Range:
        return operands[0]

    def passes_shifts(self, shapes: Mapping[str, Shape]) -> bool:
        return True

    def quantize(self, quantizer: Quantizer) -> integer.MaxPool:
        return integer.MaxPool(
            name=self.name,
            source=self.source,
            target=self.target,
            window=self.window,
            factor=quantizer.factor(quantizer.rescaling(self.source)),
            finish=quantizer.requantization(),
        )


@final
@dataclass(frozen=True, kw_only=True, eq=False)
class AveragePool(FusingLayer):
    """Average pooling. Output (y, x) is the sum of its taps over `row_divisors[y] * column_divisors[x]`.

    With a 1x1 window, this is an addition or an activation that is not fused into another layer.
    """

    window: Window = field(default_factory=Window)
    row_divisors: tuple[int, ...]
    column_divisors: tuple[int, ...]

    passes_gains = True
    tight_range = True

    @property
    def growth(self) -> float:
        """The number of taps over the largest divisor. It is 1 for a mean, and more for a pool that sums."""
        return math.prod(self.window.kernel) / (max(self.row_divisors) * max(self.column_divisors))

    @property
    def is_identity(self) -> bool:
        return self.window == Window() and self.growth == 1

    def compute(self, values: Mapping[str, Tensor], shape: Shape) -> Tensor:
        x, window = values[self.source], self.window
        if window != Window() or x.shape[1:] != shape:
            x = padded(x, window, shape)
            if window.dilation == (1, 1):
                x = functional.avg_pool2d(x, window.kernel, window.stride, divisor_override=1)
            else:  # avg_pool2d has no dilation.
                ones = x.new_ones(shape[2], 1, *window.kernel)
                x = functional.conv2d(x, ones, None, window.stride, 0, window.dilation, shape[2])
            x = x.permute(0, 2, 3, 1)
        return x / torch.outer(x.new_tensor(self.row_divisors), x.new_tensor(self.column_divisors))[..., None]

    def sum_range(self, operands: Sequence[Range]) -> Range:
        ((low, high),) = operands
        return low * self.growth, high * self.growth

    def passes_shifts(self, shapes: Mapping[str, Shape]) -> bool:
        ones = torch.ones(1, *shapes[self.source][:2], 1, dtype=torch.float64)
        return bool((self.compute({self.source: ones}, (*shapes[self.target][:2], 1)) == 1).all())

    def quantize(self, quantizer: Quantizer) -> integer.AveragePool:
        rescaling = quantizer.rescaling(self.source)
        divisors = {row * column for row in set(self.row_divisors) for column in set(self.column_divisors)}
        return integer.AveragePool(
            name=self.name,
            source=self.source,
            target=self.target,
            window=self.window,
            row_divisors=self.row_divisors,
            column_divisors=self.column_divisors,
            factors={divisor: quantizer.factor(rescaling / divisor) for divisor in sorted(divisors)},
            finish=quantizer.requantization(),
        )


@final
@dataclass(frozen=True, kw_only=True, eq=False)
class Gate(FusingLayer):
    """The product of the source with a (1, 1, channels) tensor, as in squeeze-and-excite."""

    gate: str
    scales: Tensor | None = None
    """A further factor for each channel. It absorbs the gains of both operands and of the target."""

    tight_range = True

    @property
    def operands(self) -> list[str]:
        return [self.source, self.gate]

    def compute(self, values: Mapping[str, Tensor], shape: Shape) -> Tensor:
        gate = values[self.gate]
        return values[self.source] * (gate if self.scales is None else gate * self.scales.to(gate))

    def sum_range(self, operands: Sequence[Range]) -> Range:
        (low, high), gate = operands
        most = 1 if self.scales is None else self.scales.max().item()
        return covering_range((low * end * most, high * end * most) for end in gate)

    def quantize(self, quantizer: Quantizer) -> integer.Gate:
        # The integer sum is twice the product, so the factor halves it.
        factor = quantizer.rescaling(self.source) * quantizer.scale(self.gate) / 2
        scales = [] if self.scales is None else self.scales.tolist()
        return integer.Gate(
            name=self.name,
            source=self.source,
            gate=self.gate,
            target=self.target,
            factor=quantizer.factor(factor),
            channel_factors=tuple(quantizer.factor(factor * scale) for scale in scales),
            finish=quantizer.requantization(),
        )


@final
@dataclass(frozen=True, kw_only=True, eq=False)
class Gather(BaseLayer):
    """Copies elements from one or more tensors. An element that no part covers is 0."""

    parts: tuple[Selection, ...]

    finish: ClassVar[Finish] = Finish()
    """Nothing can be fused into a Gather, so its target is always its sum."""
    copies_values = True
    tight_range = True

    @property
    def operands(self) -> list[str]:
        return [part.source for part in self.parts]

    @property
    def int16_operands(self) -> list[str]:
        return self.operands

    def compute(self, values: Mapping[str, Tensor], shape: Shape) -> Tensor:
        first = values[self.parts[0].source]
        target = first.new_zeros(len(first), *shape)
        for part in self.parts:
            block, covered = values[part.source], []
            for axis, index in enumerate(part.indices, start=1):
                covered.append(torch.from_numpy((index >= 0).nonzero()[0]).to(block.device))
                block = block.index_select(axis, torch.from_numpy(index[index >= 0]).to(block.device))
            target[:, covered[0][:, None, None], covered[1][:, None], covered[2]] = block
        return target

    def sum_range(self, operands: Sequence[Range]) -> Range:
        return covering_range(operands)

    def links(self, shapes: Mapping[str, Shape]) -> list[Link]:
        return [
            Link(
                part.source,
                part.channels[part.channels >= 0].astype(np.intp),
                np.flatnonzero(part.channels >= 0),
            )
            for part in self.parts
        ]

    def passes_shifts(self, shapes: Mapping[str, Shape]) -> bool:
        covered = sum(
            math.prod(np.count_nonzero(index >= 0) for index in part.indices) for part in self.parts
        )
        return covered == math.prod(shapes[self.target])

    def quantize(self, quantizer: Quantizer) -> integer.Gather:
        parts = tuple(
            integer.Part(
                source=part.source,
                rows=part.rows,
                columns=part.columns,
                channels=part.channels,
                factor=quantizer.factor(quantizer.rescaling(part.source)),
            )
            for part in self.parts
        )
        return integer.Gather(name=self.name, target=self.target, parts=parts)
