"""A figure for how closely a model follows its float model, and the one rule that judges such a figure."""

import enum
import itertools
import math
from typing import Any, Literal

from msgspec import Struct

from ..layers import Record

Measure = Literal["top-1", "cosine", "error"]
"""`top-1` is the share of samples that get the float model's class.

`cosine` is the mean cosine between an embedding and the float model's, once their common part is removed.
`error` is 1 minus the outputs' error divided by their spread between samples.
"""

SOUND = 0.9
COLLAPSED = 0.6
CHANCE = 0.025
"""A figure is put down to sampling noise unless a sound model would score so low less often than this."""
DEVIATIONS = 1.96
"""A normal distribution has `CHANCE` of its mass beyond this many standard deviations above its mean."""


class Verdict(enum.StrEnum):
    USABLE = "usable"
    """Its figure is sound, or lower only by what sampling noise explains."""
    DEGRADED = "degraded"
    """It runs, with a warning."""
    COLLAPSED = "collapsed"
    """It is refused."""
    UNKNOWN = "unknown"
    """It has no figure, or none that can be relied on."""


class Agreement(Struct, frozen=True, forbid_unknown_fields=True):
    """A figure from 0 to 1, and the number of samples behind it. With no samples, it counts as exact."""

    value: float
    samples: int = 0

    def verdict(self, measure: Measure) -> Verdict:
        if not self.is_clearly_below(SOUND, measure):
            return Verdict.USABLE
        return Verdict.COLLAPSED if self.value < COLLAPSED else Verdict.DEGRADED

    def is_clearly_below(self, level: float, measure: Measure) -> bool:
        """Returns whether the figure is lower than `level` by more than sampling noise explains."""
        count = self.samples
        if self.value >= level or not count:
            return self.value < level
        if measure == "top-1":
            return _binomial_tail(round(self.value * count), count, level) < CHANCE
        # The error and the spread are each a root mean square. With one number a sample, which is the
        # noisiest case, the logarithm of their ratio has a variance of about 1 / (count - 1).
        return 1 - self.value > (1 - level) * math.exp(DEVIATIONS / math.sqrt(max(count - 1, 1)))


class Probe(Record, frozen=True, dict=True):
    """Keeps the samples that a new model was measured on, so that profiles can be measured on them later.

    They are the user's data, so they are deliberately not a field: a file, a pickle and a deep copy get an
    empty probe.
    """

    @classmethod
    def of(cls, samples: object) -> Probe:
        probe = cls()
        vars(probe)["held"] = samples
        return probe

    @property
    def samples(self) -> Any:
        """A `bitdial_golden.metrics.measuring.Samples`, or None."""
        return vars(self).get("held")


def _binomial_tail(hits: int, count: int, rate: float) -> float:
    """Returns the probability of at most `hits` in `count` trials, for fewer hits than `rate` leads to."""
    ways = math.lgamma(count + 1) - math.lgamma(hits + 1) - math.lgamma(count - hits + 1)
    last = math.exp(ways + hits * math.log(rate) + (count - hits) * math.log1p(-rate))
    ratios = (each / (count - each + 1) * (1 - rate) / rate for each in range(hits, 0, -1))
    return sum(itertools.takewhile(bool, itertools.accumulate(ratios, float.__mul__, initial=last)))
