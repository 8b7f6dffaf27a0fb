"""Scores how closely a quantized model's results follow the float model's, from 0 to 1."""

import math

import numpy as np

from bitdial_spec.host import Results
from bitdial_spec.host.operations import Array
from bitdial_spec.layers import Conv, Norm
from bitdial_spec.model import QuantizedModel
from bitdial_spec.model.agreement import COLLAPSED, Agreement, Measure, Verdict
from bitdial_spec.model.boundary import Boundary
from bitdial_spec.model.classifier import class_count

from .parts import FEWEST_VALUES, Parts

TIE, TIED_SHARE = 0.05, 0.2
"""Two scores are tied if they differ by less than the first, in units of the scores' spread between samples.

If the best two are tied in more than the second of the samples, any rounding changes many classes.
"""
UNLIKE = 16
"""Elements whose spreads differ by more than this factor are not scores of one kind."""
SHORTEST_EMBEDDING = 32


def by_sample(boundary: Boundary, results: Results) -> tuple[Array, ...]:
    """Returns each result as (samples, ...), whichever axis the source model has its batch on."""
    arrays = []
    for result, array in zip(boundary.results, _listed(results), strict=True):
        moved = np.moveaxis(array, result.batch_axis, 0)
        rows = result.shape[result.batch_axis]
        arrays.append(moved if rows <= 1 else moved.reshape(-1, rows, *moved.shape[1:]))
    return tuple(arrays)


def ends_with_norm(model: QuantizedModel) -> bool:
    """Returns whether the first output is a normalization's result, which may be moved or pooled."""
    reached = {model.boundary.outputs[0].tensor}
    for layer in reversed(model.layers):
        if layer.target in reached and not isinstance(layer, Conv):
            if isinstance(layer, Norm) and layer.kind != "none":
                return True
            reached.update(layer.operands)
    return False


def choose_measure(boundary: Boundary, expected: Results, normalized: bool = False) -> Measure:
    """Returns `top-1` for a classifier, `cosine` for embeddings and otherwise `error`, given float results.

    Embeddings are long vectors that have unit length, or are `normalized` as `ends_with_norm` finds.

    A vector is not taken for class scores if it has the input's size, as an autoencoder's does, or if its
    elements are of unlike kinds. Nor is top-1 used where it says little: if the best scores are often tied,
    or if one class always wins and is not certain to.
    """
    first = _listed(expected)[0]
    if first.ndim > 1 and first.shape[-1] >= SHORTEST_EMBEDDING and first.dtype.kind == "f":
        unit = first.min() < 0 and np.allclose(np.linalg.norm(first, axis=-1), 1, atol=1e-3)
        if normalized or unit:
            return "cosine"
    if class_count(boundary) in (0, math.prod(boundary.arguments[0].shape)):
        return "error"
    (scores,) = _listed(expected)
    scores = np.nan_to_num(scores.reshape(len(scores), -1).astype(np.float32)).astype(np.float64)
    second, best = np.partition(scores, -2)[:, -2:].T
    chances = scores.min() >= 0 and scores.max() <= 1
    if len(set(scores.argmax(1))) == 1:
        return "top-1" if chances and (best - second).min() > 0.5 else "error"
    spreads = scores.std(0)
    tied = np.count_nonzero(best - second < TIE * np.sqrt(np.mean(spreads**2)))
    if tied > max(TIED_SHARE * len(scores), 2):
        return "error"
    unlike = len(scores) >= FEWEST_VALUES and spreads.max() > UNLIKE * spreads[spreads > 0].min()
    return "error" if unlike and not chances else "top-1"


def agreement(expected: Results, found: Results, measure: Measure) -> float:
    """Returns the figure of `worst_part`."""
    return worst_part(expected, found, measure).value


def worst_part(expected: Results, found: Results, measure: Measure) -> Agreement:
    """Returns the agreement of the part that has the worst verdict. Each result is (samples, ...).

    With `top-1`, it is the share of samples that get the same class. With `error`, a result is scored as a
    whole and in its `Parts`. Indices and truth values score the share that are equal.
    """
    figures, wholes, detects = [], [], False
    for wanted, given in zip(_listed(expected), _listed(found), strict=True):
        if measure == "top-1":
            figures.append(_matches(*(each.reshape(len(each), -1).argmax(1) for each in (wanted, given))))
        elif wanted.dtype.kind != "f" and wanted.dtype not in (np.int8, np.uint8):
            figures.append(_matches(wanted, given))
        elif wanted.size:
            finite = np.isfinite(wanted)
            if not np.isfinite(given[finite]).all():
                return Agreement(0.0, len(wanted))
            pair = [np.where(finite, each, np.float32(0)) for each in (wanted, given)]
            if measure == "cosine":
                figures.append(_cosine(*pair))
                continue
            parts = Parts(*(each[..., None] for each in pair))
            figures += [*parts.channels(), *filter(None, [parts.confident])]
            wholes.append(parts.whole())
            detects |= parts.confident is not None
    # Nearly all of a detector's result describes background, where errors do no harm.
    figures += [] if detects else wholes
    order = [Verdict.COLLAPSED, Verdict.DEGRADED, Verdict.USABLE]
    return min(
        figures, key=lambda each: (order.index(each.verdict(measure)), each.value), default=Agreement(1.0)
    )


def _cosine(expected: Array, found: Array) -> Agreement:
    """Returns the samples' mean cosine about the expected mean, so that a constant result scores about 0."""
    wanted, given = (each.reshape(len(each), -1).astype(np.float64) for each in (expected, found))
    if np.ptp(wanted, axis=0).any():
        wanted, given = wanted - wanted.mean(0), given - wanted.mean(0)
    lengths = np.linalg.norm(wanted, axis=1) * np.linalg.norm(given, axis=1)
    cosines = np.vecdot(wanted, given) / lengths.clip(min=1e-300)
    return Agreement(float(cosines.mean().clip(0, 1)), len(wanted))


def _matches(expected: Array, found: Array) -> Agreement:
    """Returns the share of equal answers.

    If always giving the commonest answer would pass, and the other answers have collapsed, it returns theirs.
    """
    equal = expected == found
    whole = Agreement(float(equal.mean()), len(expected))
    answers, counts = np.unique(expected, return_counts=True)
    if COLLAPSED * expected.size <= counts.max() < expected.size:
        rare = equal[expected != answers[counts.argmax()]]
        part = Agreement(float(rare.mean()), min(len(rare), len(expected)))
        if part.is_clearly_below(COLLAPSED, "top-1"):
            return part
    return whole


def _listed(results: Results) -> tuple[Array, ...]:
    return results if isinstance(results, tuple) else (results,)
