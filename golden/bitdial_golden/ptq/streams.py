"""Runs the calibration samples through a network that is being rounded, one layer at a time.

A stream is one version of the network: the float one, or a bit width with the weights chosen so far. A
width's activations are held as the codes that the core would compute, and the float ones in half
precision. Both are counted in steps of the tensor's scale, from its zero point. The float stream is clipped
to the same ranges, because a rare clipped value would otherwise move the bias of every position.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bitdial_spec.host.batches import Inputs, batch_size

from ..graph import Conv, Graph, Layer, QParams, floating, sources
from ..im2col import windows
from .gradients import position_importance
from .precision import needs_row_unit
from .qparams import Site, limit_argument
from .weights import Weights, pinned_layers

FLOAT = 0
"""The key of the float network's stream. The key of any other is its bit width."""

HELD_BYTES = 1 << 29
"""The memory for activations. Where maps are large, a layer sees only the samples that fit in it."""

COHORT_BYTES = 1 << 27
"""Samples move through the network in cohorts, whose activations never take more than this."""

KEY_POSITION = 16
"""A position matters this many times more than the average one, or it is treated like all the others."""
KEY_SHARE = 0.5
"""Key positions, such as a class token, are repeated up to this much of their share of the importance.

Each sample has only one class token, so a layer that saw nothing else would overfit.
"""


@dataclass(frozen=True, kw_only=True, eq=False)
class Patches:
    """What one layer reads at a random choice of output positions, in each stream."""

    rows: dict[int, Tensor]
    """By stream, the source's patches as they are held: (positions, groups, taps)."""
    qparams: QParams
    """Those of the source."""
    residuals: dict[int, Tensor]
    """By stream, the real values of the residual as (positions, channels). It is empty if there is none."""
    split: int
    """The positions before this one come from other samples than the rest."""

    def __len__(self) -> int:
        return len(self.rows[FLOAT])

    def some(self, count: int) -> Patches:
        """Returns a random choice of at most `count` of the positions."""
        chosen = torch.from_numpy(np.sort(np.random.default_rng(0).permutation(len(self))[:count]))
        return self._at(chosen, int((chosen < self.split).sum()))

    def halves(self) -> list[Patches]:
        """Returns the patches of the even samples, and those of the odd ones."""
        return [self._at(each, len(each) // 2) for each in torch.arange(len(self)).tensor_split([self.split])]

    def _at(self, chosen: Tensor, split: int) -> Patches:
        return Patches(
            rows={stream: each.index_select(0, chosen) for stream, each in self.rows.items()},
            qparams=self.qparams,
            residuals={stream: each[chosen] for stream, each in self.residuals.items()},
            split=split,
        )

    def steps(self, stream: int, positions: slice) -> Tensor:
        """Returns some of the patches in steps of the source's scale, as (groups, positions, taps)."""
        return _steps(self.rows[stream][positions], self.qparams).movedim(1, 0)


class _Pick(NamedTuple):
    """Some output positions, each with the sample of the cohort that it belongs to."""

    cohort: _Cohort
    samples: Tensor
    positions: Tensor


@dataclass(eq=False)
class _Cohort:
    samples: Inputs
    first: int
    """The number of its first sample among all the samples."""
    done: int = 0
    """The number of layers that these samples have passed."""
    held: dict[str, dict[int, Tensor]] = field(default_factory=dict)
    """The tensors that later layers read, by name and then by stream."""

    def __len__(self) -> int:
        return len(self.samples[0])

    def draw(
        self, parity: int, positions: int, share: float, keys: Tensor, random: np.random.Generator
    ) -> _Pick:
        """Returns a random share of the positions in the even or the odd samples, and `keys` in them all."""
        members = torch.arange(len(self))[(self.first + parity) % 2 :: 2]
        total = len(members) * positions
        drawn = torch.from_numpy(np.sort(random.choice(total, math.ceil(share * total), replace=False)))
        samples = torch.cat([members[drawn // positions], members.repeat_interleave(len(keys))])
        return _Pick(self, samples, torch.cat([drawn % positions, keys.repeat(len(members))]))


class Streams:
    """Supplies each layer's inputs, once all the layers before it are in `weights`.

    A cohort starts only when every later layer has room for it, and then catches up. So each sample passes
    each layer at most once, and the small maps at a network's end, which need the most samples, get them all.
    """

    def __init__(
        self,
        graph: Graph,
        qparams: Mapping[Site, QParams],
        weights: Mapping[str, Weights],
        samples: Inputs,
        widths: Sequence[int],
    ) -> None:
        self._graph, self._qparams, self._weights, self._samples = graph, qparams, weights, samples
        self._floors, self._streams = dict.fromkeys(pinned_layers(graph), 8), (FLOAT, *widths)
        self._places = {layer.name: place for place, layer in enumerate(graph.layers)}
        self._last_read = {name: self._places[each.name] for each in graph.layers for name in sources(each)}
        self._find_varying()
        size = max(1, COHORT_BYTES // max([1, *self._peaks]))
        self._cohorts = [
            _Cohort(tuple(x[start : start + size] for x in samples), start)
            for start in range(0, len(samples[0]), size)
        ]

    def unpin(self, conv: Conv, floor: int) -> None:
        """Lets a pinned layer, which no sample has passed yet, follow each width down to `floor`."""
        self._floors[conv.name] = floor
        self._find_varying()

    def patches(self, conv: Conv, widths: Sequence[int], wanted: int) -> Patches:
        """Returns about `wanted` patches in float and at each width. Layers must be asked for in order."""
        place = self._places[conv.name]
        room = HELD_BYTES // (max(self._peaks[place], 1) * len(self._cohorts[0]))
        cohorts = self._cohorts[: max(room, 1)]
        for cohort in cohorts:
            self._advance(cohort, place)
        height, width, _ = self._graph.shapes[conv.target]
        share = min(1, wanted / (height * width * sum(map(len, cohorts))))
        keys = self._key_positions(conv.target, share * height * width)
        share, random = share - len(keys) / (height * width), np.random.default_rng(place)
        even, odd = (
            [cohort.draw(parity, height * width, share, keys, random) for cohort in cohorts]
            for parity in (0, 1)
        )
        picks, window = even + odd, _window_pixels(conv, self._graph)
        read = [window[pick.positions // width, pick.positions % width].flatten(1) for pick in picks]

        def gather(name: str, stream: int, pixels: Sequence[Tensor]) -> Tensor:
            """Returns a tensor's values at each pick's pixels, as (positions, pixels, channels)."""
            zero = 0 if stream == FLOAT else self._qparams[name].zero_point
            parts = [
                _pixels_of(self._held(pick.cohort, name, stream), pick.samples, each, zero)
                for pick, each in zip(picks, pixels, strict=True)
            ]
            return torch.cat(parts)

        rows, residuals = {}, {}
        for stream in FLOAT, *widths:
            by_group = gather(conv.source, stream, read).unflatten(2, (conv.groups, -1))
            rows[stream] = by_group.movedim(2, 1).flatten(2)
            if name := conv.finish.residual:
                period, length, _ = self._graph.shapes[name]  # The residual may repeat.
                added = [
                    each.positions // width % period * length + each.positions % length for each in picks
                ]
                held = gather(name, stream, [each[:, None] for each in added])
                residuals[stream] = self._real(name, held[:, 0])
        split = sum(len(pick.samples) for pick in even)
        return Patches(rows=rows, qparams=self._qparams[conv.source], residuals=residuals, split=split)

    def _find_varying(self) -> None:
        self._varying: set[str] = set()  # The tensors that differ between bit widths.
        for layer in self._graph.layers:
            narrowed = isinstance(layer, Conv) and self._floors.get(layer.name) != 8
            if narrowed or self._varying.intersection(sources(layer)):
                self._varying.add(layer.target)
        self._peaks = list(itertools.accumulate(reversed(self._bytes_by_layer()), max))[::-1]

    @functools.cached_property
    def _importance(self) -> dict[str, NDArray[np.float64]]:
        return position_importance(self._graph, self._samples) if needs_row_unit(self._graph) else {}

    def _key_positions(self, name: str, count: float) -> Tensor:
        """Returns the key positions among the `count` that each sample supplies, with their repeats."""
        importance = self._importance.get(name, np.zeros(1))
        shares = importance / (importance.sum() or 1)
        repeats = np.floor(count * KEY_SHARE * shares) * (shares > KEY_POSITION / len(shares))
        return torch.arange(len(shares)).repeat_interleave(torch.from_numpy(repeats).long())

    def _bytes_by_layer(self) -> list[int]:
        """Returns the memory that one sample holds while each layer runs."""
        written = {layer.target: place for place, layer in enumerate(self._graph.layers)}
        totals = np.zeros(len(self._graph.layers), np.int64)
        for name, last in self._last_read.items():
            if name in self._graph.constants:
                continue
            # The float stream takes two bytes an element.
            element = 2 + (len(self._streams_of(name)) - 1) * self._qparams[name].dtype.itemsize
            size = math.prod(self._graph.shapes[name]) * element
            totals[written.get(name, 0) : last + 1] += size
        return list(map(int, totals))

    def _streams_of(self, name: str) -> Sequence[int]:
        return self._streams if name in self._varying else self._streams[:2]

    def _held(self, cohort: _Cohort, name: str, stream: int) -> Tensor:
        return cohort.held[name][stream if stream in self._streams_of(name) else 8]

    def _advance(self, cohort: _Cohort, place: int) -> None:
        """Runs a cohort up to the layer at `place`."""
        graph = self._graph
        if not cohort.done and not cohort.held:
            values = floating.input_tensors(graph, cohort.samples)
            values |= {name: x[None] for name, x in graph.constants.items()}
            for name, x in values.items():
                if name in self._last_read:
                    cohort.held[name] = {
                        stream: self._stored(name, x, stream).expand(len(cohort), -1, -1, -1)
                        for stream in self._streams[:2]
                    }
        for layer in graph.layers[cohort.done : place]:
            if layer.target in self._last_read:
                cohort.held[layer.target] = {
                    stream: torch.cat(list(self._run(layer, cohort, stream)))
                    for stream in self._streams_of(layer.target)
                }
            for name in set(sources(layer)):
                if self._last_read[name] == cohort.done:
                    del cohort.held[name]
            cohort.done += 1

    def _run(self, layer: Layer, cohort: _Cohort, stream: int) -> Iterator[Tensor]:
        """Yields the layer's target as it is held, for a few samples at a time."""
        shapes = self._graph.shapes
        if isinstance(layer, Conv) and stream != FLOAT:
            real = self._weights[layer.name].real(max(stream, self._floors.get(layer.name, 1)))
            layer = dataclasses.replace(
                layer, weights=torch.from_numpy(real[0]), bias=torch.from_numpy(real[1])
            )
        size = batch_size(4 * max(math.prod(shapes[name]) for name in (layer.target, *sources(layer))))
        for start in range(0, len(cohort), size):
            values = {
                name: self._real(name, self._held(cohort, name, stream)[start : start + size])
                for name in sources(layer)
            }
            total = floating.clamped(layer.finish, layer.compute(values, shapes[layer.target]), values)
            total = limit_argument(layer, self._qparams, total, rounded=stream != FLOAT)
            yield self._stored(layer.target, floating.activate(layer.finish, total), stream)

    def _real(self, name: str, held: Tensor) -> Tensor:
        return _steps(held, self._qparams[name]).mul_(self._qparams[name].scale)

    def _stored(self, name: str, real: Tensor, stream: int) -> Tensor:
        qparams = self._qparams[name]
        if stream == FLOAT:
            real = floating.snap(real, self._graph.qparams.get(name))
            return (real / qparams.scale).clamp_(*qparams.steps).half().contiguous()
        # A function can be undefined just outside the range that the float network gave it.
        steps = (real / qparams.scale).nan_to_num_(0).round_().clamp_(*qparams.steps)
        return steps.add_(qparams.zero_point).to(qparams.dtype).contiguous()


def _steps(held: Tensor, qparams: QParams) -> Tensor:
    """Returns a new float32 tensor of held values, in steps of the scale from the zero point."""
    return held.float() if held.is_floating_point() else held.float().sub_(qparams.zero_point)


def _window_pixels(conv: Conv, graph: Graph) -> Tensor:
    """Returns the numbers of the source's pixels in each output position's window. Padding is -1."""
    height, width, _ = graph.shapes[conv.source]
    numbers = torch.arange(height * width).view(1, height, width, 1)
    return windows(numbers, conv.window, graph.shapes[conv.target], -1)[0]


def _pixels_of(x: Tensor, samples: Tensor, pixels: Tensor, fill: int) -> Tensor:
    """Returns the channels of `x` at `pixels[i]` of `samples[i]`, with `fill` for padding."""
    index = samples[:, None] * (x.shape[1] * x.shape[2]) + pixels.clamp(min=0)
    found = x.flatten(0, 2).index_select(0, index.flatten())
    return found.index_fill_(0, (pixels < 0).flatten().nonzero()[:, 0], fill).unflatten(0, pixels.shape)
