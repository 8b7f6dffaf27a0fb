"""Orders a model's stages so that the row unit can work while the array does."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence

from ..ir import Buffer
from ..stages import Stage
from ..stages.maps import MapStage
from ..stages.matrices import MatrixStage
from ..stages.rows import RowStage


def overlapping(stages: Sequence[Stage]) -> list[Stage]:
    """Returns the stages in a better order, with those marked that should run in halves."""
    stages = _urgent_first(_weights_first(stages))
    fresh: set[Buffer] = set()
    for index, stage in enumerate(stages):
        if isinstance(stage, RowStage):
            fresh |= {stage.target} if _by_pixel(stage) else set()
            halved = True
        else:
            following = stages[index + 1] if index + 1 < len(stages) else stage
            feeds = _by_pixel(following) and stage.target in following.operands
            halved, fresh = feeds or not fresh.isdisjoint(stage.operands), set()
        if halved:
            stages[index] = dataclasses.replace(stage, halved=True)
    return stages


def _by_pixel(stage: Stage) -> bool:
    """Returns whether it is a stage of the row unit that can start on half of its source."""
    return isinstance(stage, MapStage) and not stage.group


def _weights_first(stages: Sequence[Stage]) -> list[Stage]:
    """Reorders what leads up to each MatMul, so that its weights are made before its source.

    Attention then runs as values, keys, queries. The row unit makes planes of each while the array computes
    the next, and nothing comes between the two products.
    """
    readers: dict[Buffer, list[Stage]] = defaultdict(list)
    waiting: dict[Buffer, Stage] = {}
    """The stages that run only when they are needed."""
    for stage in reversed(stages):
        own = readers[stage.target]
        if any(isinstance(each, MatrixStage) for each in own) or (len(own) == 1 and own[0].target in waiting):
            waiting[stage.target] = stage
        for buffer in (*stage.operands, *stage.gates):
            readers[buffer].append(stage)
    ordered = []
    for last in [stage for stage in stages if stage.target not in waiting]:
        path = [last]
        while path:
            if needed := [buffer for buffer in (*path[-1].gates, *path[-1].operands) if buffer in waiting]:
                path.append(waiting.pop(needed[0]))
            else:
                ordered.append(path.pop())
    return ordered


def _urgent_first(stages: list[Stage]) -> list[Stage]:
    """Swaps neighbouring stages of the row unit if the second's result is needed sooner."""
    first_use = {
        buffer: index for index, stage in reversed([*enumerate(stages)]) for buffer in stage.operands
    }
    for index in range(len(stages) - 1):
        first, second = pair = stages[index : index + 2]
        uses = [first_use.get(stage.target, len(stages)) for stage in pair]
        if all(map(_by_pixel, pair)) and first.target not in second.operands and uses[1] < uses[0]:
            stages[index : index + 2] = second, first
    return stages
