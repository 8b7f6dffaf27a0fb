"""Adds early exits to a classifier, and calibrates cascades of exits and bit widths on the user's data."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from numbers import Real
from typing import Any

import numpy as np
from msgspec import structs
from numpy.typing import NDArray
from tqdm import tqdm

from bitdial_spec import host
from bitdial_spec.errors import BitdialError
from bitdial_spec.host.batches import BatchReader
from bitdial_spec.limits import check_limit
from bitdial_spec.model import QuantizedModel, check_width
from bitdial_spec.model.cascades import MAX_EXITS
from bitdial_spec.model.collapse import diagnose, has_collapsed
from bitdial_spec.model.validation import validate

from ..reference import Reference
from .heads import Labelled, default_places, train_heads
from .thresholds import Observed, Place, PlaceCycles, cheapest, find_options

CHUNK_ELEMENTS = 1 << 21
"""The most input values that are converted to codes at once."""
LARGEST_LOSS = 0.25

type CycleModel = Callable[[Sequence[int], Sequence[str]], list[PlaceCycles]]
"""Takes bit widths and exits, and returns the cycles of each place in the order that `observe` uses."""


def add_exits[AnyModel: QuantizedModel](
    model: AnyModel, reader: BatchReader, after: Iterable[str] | None
) -> AnyModel:
    """Returns the model with newly trained heads. Cascades that used the old heads are dropped."""
    output = _deciding_scores(model)
    last = next((layer for layer in model.layers if layer.target == output), None)
    if model.tensors[output].shape[:2] != (1, 1) or not last:
        raise BitdialError("a head can stand in only for scores that a layer writes as its channels")
    if last.finish and last.finish.lookup is not None:
        raise BitdialError(f"layer {last.name!r} ends in an activation function; a head needs plain scores")
    places, inner = default_places(model) if after is None else _listed(after), model.inner_layers()
    check_limit("`after`", len(places), "layers", MAX_EXITS)
    if not places or any(not isinstance(name, str) or name not in inner for name in places):
        raise BitdialError(f"an exit can follow {', '.join(inner) or 'no layer'}; `after` is {after!r:.80}")
    heads = train_heads(model, _encoded(model, reader), places)
    kept = {name: cascade for name, cascade in model.cascades.items() if not any(cascade.routes)}
    model = structs.replace(model, exits=heads, cascades=kept)
    validate(model)
    return model


def add_cascade[AnyModel: QuantizedModel](
    model: AnyModel,
    name: str,
    reader: BatchReader,
    cycle_model: CycleModel,
    *,
    loss: float,
    bits: int | Iterable[int] | None,
    exits: bool,
) -> AnyModel:
    """Returns the model with the quickest cascade whose measured loss on the data stays under `loss`."""
    tensor = model.tensors[_deciding_scores(model)]
    if not isinstance(name, str) or not name.strip() or name.strip().isdigit() or name in model.profiles:
        raise BitdialError(
            f"a cascade's name must be text that is neither a width nor a profile, not {name!r}"
        )
    if not isinstance(loss, Real) or not 0 < float(loss) <= LARGEST_LOSS:
        raise BitdialError(
            f"loss is a share above 0 and up to {LARGEST_LOSS}, 0.01 for a point; not {loss!r}"
        )
    if not isinstance(exits, bool):
        raise BitdialError(f"exits must be True or False, not {exits!r:.60}")
    wanted = sorted(set(map(check_width, {8, *model.prepared} if bits is None else _listed(bits))))
    widths = [width for width in wanted if not has_collapsed(model, width)]
    route = list(model.exits) if exits else []
    if not widths or len(widths) + len(route) < 2:
        reason = f", and {diagnose(model, max({*wanted} - {*widths}))}" if widths != wanted else ""
        raise BitdialError(
            f"a cascade needs two widths to escalate between, or a width and `with_exits`{reason}"
        )

    cycles = cycle_model(widths, route)
    parts, classes = [], []
    for scores, known in observe(model, _encoded(model, reader), widths, route):
        parts.append(Observed.of(scores, tensor))
        classes += [] if known is None else [known]
    observed = Observed.joined(parts)
    if (count := observed.answers.shape[1]) * loss < 1:
        raise BitdialError(
            f"{count} samples cannot show a loss of {loss:g}; give {math.ceil(1 / loss)} or more"
        )
    candidates = find_options(observed, cycles, np.concatenate(classes) if classes else None)
    model = structs.replace(model, cascades=model.cascades | {name: cheapest(candidates, loss)})
    validate(model)
    return model


def observe(
    model: QuantizedModel, batches: Iterable[Labelled], widths: Sequence[int], exits: Sequence[str]
) -> Iterator[tuple[dict[Place, NDArray[Any]], NDArray[np.int64] | None]]:
    """Yields, for each batch, the codes of the scores at every bit width and exit, and the labels."""
    names = {name: model.exits[name].scores for name in exits} | {None: model.class_scores()}
    references = {bits: Reference(model.headed(exits), model.headed_widths(bits, exits)) for bits in widths}
    for codes, labels in batches:
        found = {bits: reference.run(codes, list(names.values())) for bits, reference in references.items()}
        yield {(bits, exit): found[bits][names[exit]] for bits in widths for exit in names}, labels


def _deciding_scores(model: QuantizedModel) -> str:
    """Returns the name of the core's class scores, after checking that the highest of them decides the class.

    A cascade judges those scores before the host's post-processing, which must therefore keep the winner.
    This tries three made-up outputs, in which the first, the middle and the last class win.
    """
    output = model.class_scores()
    shape = model.tensors[output].shape
    classes = math.prod(shape)
    winners = np.array([0, classes // 2, classes - 1])
    probes = (winners[:, None] == np.arange(classes)).reshape(-1, *shape)
    results = host.run_tail(model.boundary, {output: 8.0 * probes})
    first = (results[0] if isinstance(results, tuple) else results).reshape(len(winners), -1)
    if ((first.argmax(1) if first.shape[1] > 1 else first[:, 0]) != winners).any():
        raise BitdialError(
            "exits and escalation need a classifier, whose result is its highest score's class"
        )
    return output


def _encoded(model: QuantizedModel, reader: BatchReader) -> Iterator[Labelled]:
    """Yields the data's input codes and labels, a batch at a time."""
    ports, classes = model.boundary.arguments, math.prod(model.tensors[model.class_scores()].shape)
    size = max(CHUNK_ELEMENTS // sum(math.prod(port.shape) for port in ports), 1)
    total = reader.sample_count(ports)
    with tqdm(desc="Samples", total=total, disable=None, delay=1, leave=False) as progress:
        # The batches decide the order in which heads see the samples, so regrouping would train other heads.
        for inputs, labels in reader.read(ports, size, classes, regroup=False):
            yield host.encode_inputs(model, inputs), labels
            progress.update(len(inputs[0]))


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
