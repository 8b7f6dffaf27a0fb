"""Orders a model's stages so that the row unit can work while the array does."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence

from bitdial_spec.config import Config

from ..ir import Buffer
from ..schedule.heuristic_cost import stage_price
from ..stages import Stage
from ..stages.maps import MapStage
from ..stages.matrices import MatrixStage
from ..stages.rows import RowStage


def overlapping(stages: Sequence[Stage], config: Config) -> list[Stage]:
    """Returns the stages in a better order, each with the row unit's work beside it filled in."""
    stages = _urgent_first(_weights_first(stages))
    cycles = [
        stage_price(each, 0, each.target.words, config).cycles if _by_pixel(each) else 0 for each in stages
    ]
    fresh: dict[Buffer, float] = {}
    for index, stage in enumerate(stages):
        if isinstance(stage, RowStage):
            beside = fresh[stage.target] = cycles[index]
        else:
            feeds = index + 1 < len(stages) and stage.target in stages[index + 1].operands
            beside = sum(fresh.get(buffer, 0) for buffer in stage.operands) + (
                cycles[index + 1] if feeds else 0
            )
            fresh = {}
        if beside:
            stages[index] = dataclasses.replace(stage, beside_rows=beside)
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
