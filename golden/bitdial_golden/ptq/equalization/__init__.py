"""Rewrites a float graph so that channels of unlike range all get enough of their tensor's 256 codes.

A tensor has one scale and one zero point, so a channel that is a hundredth of the largest would get two or
three codes. These passes change the values inside the graph, but not what it returns:

- `shifts` centres channels that lie far from zero, such as a raw sensor reading.
- `gains` multiplies small channels by a gain, and divides the weights that read them.
- `functions` lets an activation function have a lookup table for each of four classes of channel.
- `excess` gives the rare large values of a transformer's activation function a path of their own.
- `outliers` clips rare extreme values in large maps, and `trial` measures whether that helps.
- `ends` keeps small integers exact in the inputs, and leaves room above the outputs.
"""

from collections.abc import Iterable

import numpy as np
import torch

from ...graph import Conv, Graph
from ..calibration import Statistics, work
from ..gradients import measured_importance
from ..masks import Masks
from ..options import Options
from ..precision import needs_row_unit, with_free_operands, with_int16
from .ends import keep_integers_exact, leave_room_in_outputs
from .excess import divert_excess
from .functions import separate_functions
from .gains import apply_gains, choose_gains
from .observed import Observed, Vector
from .outliers import clip_outliers
from .shifts import centre_channels, make_room_for_offsets
from .trial import Equalized, most_accurate

TRIAL_SAMPLES = range(4, 33)
TRIAL_WORK = 10**11
"""Clipping is chosen and tried on as many samples as take this much `work`, within those limits."""
INT16_HEADROOM = 2.0
"""An int16 tensor has room for this many times the range that calibration saw."""


def equalize(graph: Graph, statistics: Statistics, options: Options, frozen: Iterable[Conv]) -> Equalized:
    """Evens out the channels. The weights of a `frozen` layer are not changed."""
    seen = Observed.of(graph, statistics, options, frozen)
    count = min(max(TRIAL_WORK // work(graph), TRIAL_SAMPLES[0]), TRIAL_SAMPLES[-1])
    if needs_row_unit(graph):
        graph = _typed(graph, seen, options)
    with torch.no_grad():
        first, last = (tuple(x[part] for x in statistics.samples) for part in np.s_[:count, -count:])
        clipped = clip_outliers(graph, seen, first) if options.equalize else None
        whole = _rewritten(graph, seen, options)
        if clipped is None:
            return whole
        candidates = whole, _rewritten(graph, clipped, options)
        return most_accurate(candidates, graph, last, options.symmetric_activations)


def _typed(graph: Graph, seen: Observed, options: Options) -> Graph:
    """Returns the graph with int16 tensors and side paths where they are needed."""
    importance = measured_importance(graph, seen.samples)
    if options.equalize and (diverted := divert_excess(graph, seen, importance)) is not graph:
        graph, importance = diverted, measured_importance(diverted, seen.samples)
    masks = Masks(graph)
    for name in seen.whole:
        if name in masks:  # It holds only zero and values that may saturate, so int8 loses nothing.
            importance[name] *= 0
    graph, copied = with_int16(graph, seen.ranges(), importance)
    seen.add_copies(copied)
    return graph


def _rewritten(graph: Graph, seen: Observed, options: Options) -> Equalized:
    gains: dict[str, Vector] = {}
    centres: dict[str, Vector] = {}
    if options.equalize:
        graph, centres = centre_channels(graph, seen)
    make_room_for_offsets(graph, seen)
    graph, copied = with_free_operands(keep_integers_exact(graph, seen))
    seen.add_copies(copied)
    if options.equalize:
        graph = separate_functions(graph, seen)
        plan = choose_gains(graph, seen)
        graph, gains = apply_gains(graph, seen, plan), plan.gains
    ranges = seen.ranges()
    for name in graph.int16:
        ranges[name] = INT16_HEADROOM * ranges[name][0], INT16_HEADROOM * ranges[name][1]
    return Equalized(
        graph,
        leave_room_in_outputs(graph, ranges),
        *({name: row.astype(np.float32) for name, row in rows.items()} for rows in (gains, centres)),
    )
