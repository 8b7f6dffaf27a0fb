"""Compiles the extra programs that a cascade needs in order to stop at a model's early exits.

A route is a sequence of exits. Its program is cut into segments, each of which ends with one exit's head, so
that the host can read that head's scores and decide whether to start the next segment.
"""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from bitdial_spec.config import Config
from bitdial_spec.model import QuantizedModel
from bitdial_spec.model.cascades import Route

from .assembly import StageOrder, assemble_programs
from .image import Image
from .lowering import lower
from .stages import Stage


@dataclass(frozen=True, kw_only=True)
class CascadeImage(Image):
    """The image of a plain run, whose data also holds the programs of some routes."""

    routes: dict[Route, tuple[Image, ...]] = field(repr=False)
    """The segments of each route, in the order in which they run.

    Each has one output: a head's scores or, in the last segment, the model's output. A segment relies on what
    the one before left in memory and in the scratchpad, so nothing else may run between them.
    """


def compile_routes(
    model: QuantizedModel, config: Config, batch: int, kept: Sequence[str], routes: Iterable[Route]
) -> CascadeImage:
    """Compiles a model with a further program for each route. Heads that are on no route are left out."""
    routes = [route for route in dict.fromkeys(routes) if route]
    headed = model.headed(dict.fromkeys(name for route in routes for name in route))
    lowered = lower(headed, config, kept)
    orders = [_stage_order(model, lowered.stages, route) for route in ((), *routes)]
    [plain], *programs = assemble_programs(headed, lowered, batch, kept, orders)

    # Those images list every head's output and layers. Each is now narrowed to what its program computes.
    outputs = [port.tensor for port in model.boundary.outputs]
    plain = copy.replace(
        plain,
        outputs={name: plain.outputs[name] for name in outputs},
        width_layers=tuple(conv.name for conv in model.convs),
        macs={layer.name: plain.macs[layer.name] for layer in model.layers},
    )
    segments = {}
    for route, images in zip(routes, programs, strict=True):
        scores = [*(model.exits[name].scores for name in route), *outputs]
        segments[route] = tuple(map(_segment, images, scores, strict=True))
    return CascadeImage(**vars(plain), routes=segments)


def _segment(image: Image, output: str) -> Image:
    layers = {*image.trace_layers, *image.row_layers}
    macs = {name: count for name, count in image.macs.items() if name in layers}
    return copy.replace(image, outputs={output: image.outputs[output]}, kept={}, macs=macs)


def _stage_order(model: QuantizedModel, stages: Sequence[Stage], route: Route) -> StageOrder:
    """Returns the model's own stages, with each of the route's heads inserted as early as it can run."""
    own = {layer.name for layer in model.layers}
    ordered, pauses, place = [stage for stage in stages if stage.layer in own], set(), 0
    for name in route:
        layers = {layer.name for layer in model.exits[name].layers}
        head = [stage for stage in stages if stage.layer in layers]
        read = {buffer for stage in head for buffer in (*stage.operands, *stage.gates)}
        # A head goes after the head before it, and after every stage whose result it reads.
        place = max([place, *(index + 1 for index, stage in enumerate(ordered) if stage.target in read)])
        ordered[place:place] = head
        place += len(head)
        pauses.add(head[-1])
    return StageOrder(ordered, pauses)
