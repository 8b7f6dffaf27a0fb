"""Builds quantized models with random weights, to test a core and to time a network from its shapes."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from bitdial_spec.config import Config
from bitdial_spec.layers import WIDTHS
from bitdial_spec.model import QuantizedModel

from .random_maps import KINDS, MapGenerator
from .random_sequences import MOVING_KINDS, ROW_KINDS, SequenceGenerator
from .sequences import Sketch

__all__ = [
    "KINDS",
    "MOVING_KINDS",
    "ROW_KINDS",
    "Sketch",
    "kinds_for",
    "random_inputs",
    "random_model",
    "random_widths",
]


def random_inputs(model: QuantizedModel, seed: int, batch: int = 1) -> dict[str, NDArray[np.int8 | np.int16]]:
    """Returns codes for every input tensor, drawn from the whole range of its type."""
    random, codes = np.random.default_rng(seed), {}
    for port in model.boundary.inputs:
        tensor = model.tensors[port.tensor]
        limits = np.iinfo(tensor.dtype)
        codes[port.tensor] = random.integers(limits.min, limits.max + 1, (batch, *tensor.shape), limits.dtype)
    return codes


def random_widths(model: QuantizedModel, seed: int) -> dict[str, int]:
    random = np.random.default_rng(seed)
    return {conv.name: int(random.choice(WIDTHS)) for conv in model.convs}


def kinds_for(config: Config) -> tuple[str, ...]:
    """Returns every kind of layer that `random_model` can add and that a core can run."""
    return (*KINDS, *MOVING_KINDS, *(ROW_KINDS if config.transformers else ()))


def random_model(
    config: Config, seed: int, *, layers: int = 4, elements: int = 4096, kinds: Sequence[str] = KINDS
) -> QuantizedModel:
    """Returns a model of about `layers` layers of the given kinds, with tensors of up to about `elements`.

    Sizes are often 1, N - 1, N, N + 1 or 2N + 1 for a dimension N of the configuration, to reach its edge
    cases. With any kind beyond KINDS, residuals may be broadcast, and tensors int16 if the core has those.
    """
    generator = MapGenerator if set(kinds) <= set(KINDS) else SequenceGenerator
    return generator(config, seed, elements).grow(layers, kinds)
