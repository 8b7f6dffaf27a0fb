"""Predicts a run's cycles without simulating it, and uses that to choose a batch size."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from bitdial_spec.config import Config
from bitdial_spec.isa import Compute
from bitdial_spec.model import QuantizedModel

from ..assembly import assemble
from ..image import Image
from ..ir import ceil_div
from ..lowering import lower
from ..schedule.heuristic_cost import PLANNING_WIDTH
from .instruction_cycles import bandwidth, work
from .timeline import timeline

LARGEST_BATCH = 64
REQUIRED_RATIO = 0.85
"""A larger batch is used only if it brings the cycles below this share of the smaller one's."""


@dataclass(frozen=True)
class LayerEstimate:
    name: str
    cycles: int
    macs: int
    weight_bytes: int
    width: int | None
    """The bit width of its weights, or None if it has none."""


@dataclass(frozen=True)
class Estimate:
    """The predicted cost of one start command, which covers all the samples of the image's batch."""

    cycles: int
    layers: tuple[LayerEstimate, ...]

    @property
    def macs(self) -> int:
        return sum(layer.macs for layer in self.layers)

    @property
    def weight_bytes(self) -> int:
        return sum(layer.weight_bytes for layer in self.layers)


def estimate(image: Image, widths: Mapping[str, int]) -> Estimate:
    """Predicts one run at the bit widths that `QuantizedModel.widths` returns. The byte counts are exact."""
    config, by_index = image.config, [widths[name] for name in image.width_layers]
    works = [
        work(c, c, c.planes or by_index[c.layer], config)
        for c in image.instructions
        if isinstance(c, Compute)
    ]
    times = timeline(image.instructions, works, config)
    cycles: Counter[str] = Counter()
    weight_bytes: Counter[str] = Counter()
    before = 0
    for name, effort, issued in zip(image.compute_layers, works, map(round, times.issued), strict=True):
        cycles[name] += issued - before
        weight_bytes[name] += effort.weight_bytes
        before = issued
    if image.trace_layers:
        cycles[image.trace_layers[-1]] += round(times.total) - before
    layers = (
        LayerEstimate(name, cycles[name], macs * image.batch, weight_bytes[name], widths.get(name))
        for name, macs in image.macs.items()
    )
    return Estimate(round(times.total), tuple(layers))


def choose_batch(model: QuantizedModel, config: Config, samples: int) -> int:
    """Returns the batch size that suits that many samples. It is 1 unless reading weights dominates."""
    # A quick test comes first, to save compiling. A layer waits for memory if it has fewer output pixels
    # (one a cycle) than the cycles that a block of weights takes to arrive.
    pixels_to_hide_a_block = config.block_bytes / bandwidth(config)
    computing = reading = 0.0
    for conv in model.convs:
        height, width, _ = model.tensors[conv.target].shape
        computing += conv.weights.size * height * width
        reading += conv.weights.size * max(pixels_to_hide_a_block - height * width, 0)
    if samples < 2 or computing >= REQUIRED_RATIO * (computing + reading):
        return 1

    lowered, widths = lower(model, config), model.widths(PLANNING_WIDTH)

    def cycles(batch: int) -> float:
        runs = ceil_div(samples, batch)
        return runs * estimate(assemble(model, lowered, batch), widths).cycles

    best, fewest = 1, cycles(1)
    limits = (LARGEST_BATCH // 16, LARGEST_BATCH // 4, LARGEST_BATCH)
    # Under each limit, try the smallest batch that needs no more runs than the limit itself would.
    for batch in dict.fromkeys(ceil_div(samples, ceil_div(samples, limit)) for limit in limits):
        if (taken := cycles(batch)) >= REQUIRED_RATIO * fewest:
            break
        best, fewest = batch, taken
    return best
