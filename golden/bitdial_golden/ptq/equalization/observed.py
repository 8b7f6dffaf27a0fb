"""What calibration saw of each channel. Each pass of equalization updates it as it changes the graph."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bitdial_spec.host.batches import Inputs

from ...graph import Conv, Graph
from ...graph.layers import Range, covering_range
from ..calibration import Statistics
from ..options import Options
from ..qparams import Site

type Vector = NDArray[np.float64]

FEW_SAMPLES = 32
"""With this many calibration samples, every channel's headroom is doubled. With more, it is raised less."""
MOST_HEADROOM = 4.0


@dataclass(frozen=True, kw_only=True)
class Observed:
    ends: dict[Site, NDArray[np.float64]]
    """Each channel's lowest and highest value, as (2, channels)."""
    whole: set[str]
    """The inputs in which every value was a whole number."""
    frozen: set[str]
    """The names of the layers whose weights must not change."""
    headroom: dict[Site, Vector]
    """How many times the largest value that was seen each channel should have room for."""
    samples: Inputs
    """The samples to measure gradients on."""

    @classmethod
    def of(cls, graph: Graph, statistics: Statistics, options: Options, frozen: Iterable[Conv]) -> Observed:
        ends, headroom = {}, {}
        margin = 1 + FEW_SAMPLES / statistics.count
        for site, extent in statistics.extents.items():
            covered = extent.range(options.activation_range, options.symmetric_activations)
            ends[site] = np.array([extent.low.numpy(), extent.high.numpy()], np.float64).clip(*covered)
            # If the largest values are far apart, the next sample may well be far beyond them all.
            peaks = extent.peaks[: max(2, statistics.count // 4)].double().numpy().clip(min=1e-30)
            headroom[site] = margin * (peaks[0] / peaks[-1]).clip(max=MOST_HEADROOM)
        return cls(
            ends=ends,
            whole={port.tensor for port in graph.boundary.inputs if statistics.extents[port.tensor].whole},
            frozen={conv.name for conv in frozen},
            headroom=headroom,
            samples=statistics.samples,
        )

    def add_copies(self, copied: Mapping[str, str]) -> None:
        """Records that some new tensors hold the values of existing ones."""
        for copy, name in copied.items():
            self.ends[copy], self.headroom[copy] = self.ends[name], self.headroom[name]

    def ranges(self) -> dict[Site, Range]:
        return {site: covering_range([(low.min(), high.max())]) for site, (low, high) in self.ends.items()}

    def with_zero(self, site: Site) -> NDArray[np.float64]:
        """Returns each channel's ends, moved out to include zero, which must always have a code."""
        low, high = self.ends[site]
        return np.array([low.clip(max=0), high.clip(min=0)])

    def spans(self, site: Site) -> Vector:
        """Returns the length of each channel's range, with zero included."""
        low, high = self.with_zero(site)
        return high - low
