"""Removes copies from around attention, by changing the convolutions that they follow.

A convolution that is only read in slices of channels, as for queries, keys and values, becomes one for each
slice. Each then gets a scale of its own. A `Permute` moves ahead of a 1x1 convolution, where the slices share
it, and where it no longer keeps a residual from being fused.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import fields, replace
from typing import Any

import numpy as np
import torch

from bitdial_spec.host.operations import Array
from bitdial_spec.layers import Window

from ...graph import Conv, Layer, sources
from ...graph.layers import AveragePool, Gather
from ...graph.movement import Permute
from .draft import Draft


def take_shortcuts(draft: Draft, layers: Sequence[Layer], outputs: Collection[str]) -> list[Layer]:
    """Returns the layers with fewer copies. The ones that are no longer read are still among them."""
    return _hoist_permutes(draft, _split_convs(draft, layers, outputs), outputs)


def _movable_convs(draft: Draft, layers: Sequence[Layer], outputs: Collection[str]) -> dict[str, Conv]:
    """Returns, by target, the convolutions whose results only other layers see."""
    return {
        layer.target: layer
        for layer in layers
        if isinstance(layer, Conv) and layer.groups == 1 and not layer.finish.residual and not layer.given
        if layer.target not in outputs and layer.target not in draft.qparams
    }


def _readers(layers: Sequence[Layer]) -> defaultdict[str, list[Layer]]:
    readers = defaultdict(list)
    for layer in layers:
        for name in sources(layer):
            readers[name].append(layer)
    return readers


def _split_convs(draft: Draft, layers: Sequence[Layer], outputs: Collection[str]) -> list[Layer]:
    readers = _readers(layers)
    slices: dict[Layer, list[Layer]] = {}
    for target, conv in _movable_convs(draft, layers, outputs).items():
        found = [_channels(draft, reader) for reader in readers[target]]
        channels = [each for each in found if each is not None]
        if len(channels) == len(found) and sum(map(len, channels)) <= len(conv.weights):
            slices[conv] = []
            for reader, index in zip(readers[target], channels, strict=True):
                norm = conv.norm and _sliced(conv.norm, index)
                slices[conv].append(replace(_sliced(conv, index), target=reader.target, norm=norm))
                slices[reader] = []
    return [each for layer in layers for each in slices.get(layer, [layer])]


def _channels(draft: Draft, layer: Layer) -> Array | None:
    """Returns the channels that a layer selects from every pixel, if that is all it does."""
    if not isinstance(layer, Gather) or len(layer.parts) > 1:
        return None
    (part,) = layer.parts
    pixels = zip(part.indices[:2], draft.shapes[part.source], strict=False)
    unmoved = all(np.array_equal(index, np.arange(size)) for index, size in pixels)
    return part.channels if unmoved and part.channels.min() >= 0 else None


def _sliced(record: Any, channels: Array) -> Any:
    """Returns a convolution or its BatchNorm with only these output channels."""
    values = {field.name: getattr(record, field.name) for field in fields(record)}
    index = torch.tensor(channels, dtype=torch.int64)
    return replace(record, **{name: x[index] for name, x in values.items() if isinstance(x, torch.Tensor)})


def _hoist_permutes(draft: Draft, layers: Sequence[Layer], outputs: Collection[str]) -> list[Layer]:
    readers, convs = _readers(layers), _movable_convs(draft, layers, outputs)
    permutes = {each.target: each for each in layers if isinstance(each, Permute) and each.index is not None}
    made: dict[object, str] = {}
    kept: list[Layer] = []
    for layer in layers:
        conv = convs.get(layer.source) if isinstance(layer, Permute) else None
        if not conv or not isinstance(layer, Permute) or not _is_worth_hoisting(draft, layer, conv, readers):
            kept.append(layer)
            continue
        shape = (*draft.shapes[layer.target][:2], draft.shapes[conv.source][2])
        key = conv.source, shape, None if layer.index is None else layer.index.tobytes()
        if key not in made:
            made[key] = draft.tensor(f"{conv.name}.source", shape)
            hoisted = replace(layer, source=conv.source, target=made[key])
            earlier = permutes.get(conv.source)
            kept.append(_composed(earlier, hoisted) if earlier else hoisted)
        kept.append(replace(conv, source=made[key], target=layer.target))
    return kept


def _composed(first: Permute, second: Permute) -> Permute:
    assert first.index is not None
    index = first.index if second.index is None else first.index[second.index]
    return replace(second, source=first.source, index=index)


def _is_worth_hoisting(draft: Draft, permute: Permute, conv: Conv, readers: dict[str, list[Layer]]) -> bool:
    before, middle, after = (draft.shapes[name] for name in (conv.source, conv.target, permute.target))
    if conv.window != Window() or before[:2] != middle[:2] or middle[2] != after[2]:
        return False
    if len(readers[conv.target]) > 1 or after[0] * after[1] > middle[0] * middle[1]:
        return False
    added = any(isinstance(each, AveragePool) and each.finish.residual for each in readers[permute.target])
    return added or (permute.index is not None and before[2] <= middle[2])
