"""Reads a user's data, in whichever form it comes, as batches of inputs and labels. It never imports torch.

The data is one of three things:

- One batch.
- An iterable of batches, such as a list, a generator or a `DataLoader`.
- A `Dataset` of single samples. A sample is laid out like a batch, without the batch axis.

A batch is one of these, where an array may also be a tensor or nested lists:

- An array, if the model has one input.
- A tuple or list with an array for each input, followed by any labels. The inputs may be grouped in a tuple
  or dict of their own, as in `((left, right), labels)`.
- A dict with an array under each input's name, and any labels under other keys. The key does not matter if
  the model has one input and only one entry could be that input.
"""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from numbers import Number
from typing import Any, NamedTuple, TypeGuard

import numpy as np
from numpy.typing import NDArray

from ..errors import BitdialError
from ..model.boundary import Input
from .arrays import class_labels, input_array, input_values, to_numpy
from .operations import Array

BATCH_ELEMENTS = 1 << 22
MAX_BATCH = 256
LABEL_KEYS = ("labels", "label", "targets", "target", "y")
"""The names that mark labels, in a dict or in a `.npz` file."""
MAX_NESTING = 64
"""Nested lists are followed no deeper than this, since a list can contain itself."""
MIN_COMPARED, MAX_COMPARED = 16, 32
"""To tell batches from targets, arrays need at least 16 elements, and their first 32 rows are compared."""
MAX_SPAN_RATIO = 3
"""Two batches together span at most this many times the range of either."""
MAX_CORRELATION = 0.5
"""Two batches are correlated no more than this, element by element."""

type Inputs = tuple[Array, ...]
"""One array of samples for each of a model's inputs, in the source model's layout."""


class Batch(NamedTuple):
    """One of the user's batches, split into inputs and the rest. Its arrays have not been converted."""

    inputs: tuple[Any, ...]
    extras: Mapping[Any, Any]
    """Everything in the batch that is not an input, by its key or its position."""

    @property
    def labels(self) -> Any:
        """The only extra, or the one under a key of `LABEL_KEYS`. Otherwise a tuple of them all, or None."""
        named = [value for key, value in self.extras.items() if _is_label_key(key)]
        values = named if len(named) == 1 else list(self.extras.values())
        return values[0] if len(values) == 1 else tuple(values) or None


def batch_size(elements: int) -> int:
    """Returns how many samples to process together, if one sample takes `elements` values of memory."""
    return max(1, min(MAX_BATCH, BATCH_ELEMENTS // elements))


class BatchReader:
    """Makes one pass over the data, so that a generator works and a shuffling loader shuffles once.

    `labels` go with data that is one batch, and take the place of any in it. `what` names the data in errors.
    """

    def __init__(self, data: Any, labels: object = None, what: str = "data") -> None:
        self._data, self._labels, self._what = data, labels, what
        self._rest = _iterate(data)
        self._peeked: list[Any] = []

    def example(self, names: Sequence[str] | None, *, any_count: bool = False) -> list[Any]:
        """Returns the inputs of the first batch that has samples, for importing the model.

        `names` are the model's inputs. If they are not known, every array in the batch is returned.
        `any_count` says that the model will not tell how many inputs it has either, like `forward(*inputs)`.
        A list of arrays of one shape is then taken as several batches, and a tuple as several inputs.
        """
        data = self._data
        whole = _is_single_item(data) or (isinstance(data, list | tuple) and _holds_numbers(data))
        # A list that starts with an array may be one batch or several. Its first arrays serve either way.
        listed = isinstance(data, list | tuple) and bool(data) and _is_array(data[0])
        if listed and any_count and isinstance(data, list):
            listed = len({_shape(item)[1:] for item in data}) > 1
        for item in itertools.chain([data] if whole or listed else [], [] if whole else self._peek()):
            if self._holds_samples(names, None):
                item = _with_batch_axis(item)
            inputs = [self._example_array(value) for value in _split(item, names, None).inputs]
            if inputs and len(inputs[0]):
                return inputs
        raise self._empty()

    def input_keys(self) -> list[Any]:
        """Returns the keys under which the first batch could hold inputs, if it holds them in a dict."""
        first = self._data if _is_single_item(self._data) else next(self._peek(), None)
        if isinstance(first, list | tuple) and first:
            first = first[0]  # As in `({"ids": ids, "mask": mask}, labels)`.
        entries = first.items() if isinstance(first, Mapping) else ()
        return [key for key, value in entries if not _is_label_key(key) and _shape(value)]

    def is_one_batch(self, ports: Sequence[Input]) -> bool:
        data, rank = self._data, len(ports[0].shape)
        if not isinstance(data, list | tuple):
            return _is_single_item(data)
        if not data:
            return False
        if len(ports) > 1:
            return _is_input(data[0], rank)
        if _is_input(data, rank):
            return True
        if len(data) != 2 or not _is_input(data[0], rank):
            return False
        if not _is_input(data[1], rank) and _is_array(data[0]) and not _is_array(data[1]):
            return True  # The labels are a tuple or a dict of their own.
        # Two arrays are inputs and labels if they have as many rows, of different shapes.
        first, second = map(_shape, data)
        return first[:1] == second[:1] and first[1:] != second[1:]

    def is_dataset(self, ports: Sequence[Input]) -> bool:
        """Returns whether the data is a `Dataset` of single samples."""
        return self._holds_samples([port.name for port in ports], len(ports[0].shape))

    def sample_count(self, ports: Sequence[Input]) -> int | None:
        """Returns the number of samples, or None if only reading them all would tell."""
        if self.is_one_batch(ports):
            return len(next(self.batches(ports)).inputs[0])
        samples = self._data if self.is_dataset(ports) else getattr(self._data, "dataset", None)
        return len(samples) if isinstance(samples, Sized) else None

    def batches(self, ports: Sequence[Input]) -> Iterator[Batch]:
        """Yields the batches as the user cut them, with checked shapes. A `Dataset` yields batches of one."""
        items: Iterable[Any] = [self._data]
        if not self.is_one_batch(ports):
            if self._labels is not None:
                raise BitdialError(
                    "with a Dataset or an iterable of batches, the labels belong at the end of each batch"
                )
            single = self.is_dataset(ports)
            items = itertools.chain(self._peeked, self._rest)
            items = map(_with_batch_axis, items) if single else items
        seen = 0
        for item in items:
            try:
                batch = _checked(item, ports)
            except BitdialError as error:
                raise BitdialError(f"from sample {seen} on: {error}" if seen else str(error)) from error
            seen += len(batch.inputs[0])
            yield batch if self._labels is None else Batch(batch.inputs, {"labels": self._labels})

    def arrays(self, ports: Sequence[Input]) -> list[Array]:
        """Returns all the samples, as one array for each input. One batch of NumPy arrays is not copied."""
        parts = (map(input_array, ports, batch.inputs, strict=True) for batch in self.batches(ports))
        if self.is_one_batch(ports):
            return list(next(parts))
        empty = [np.empty((0, *port.shape), np.float32) for port in ports]
        copies = [list(map(np.array, part)) for part in parts]  # A generator may reuse its buffer.
        return list(_joined(copies or [empty]))

    def read(
        self, ports: Sequence[Input], size: int, classes: int = 0, *, regroup: bool = True
    ) -> Iterator[tuple[Inputs, NDArray[np.int64] | None]]:
        """Yields `size` samples at a time as checked float32 arrays, with their class numbers or None.

        Labels are read only if the number of `classes` is given. With `regroup=False`, the user's batches
        are cut down to `size`, but small ones are not joined. Data without any sample is refused, and so is
        data in which targets could be taken for inputs.
        """
        self._refuse_possible_targets(ports)
        pieces = self._pieces(ports, size, classes)
        for arrays in _regrouped(pieces, size) if regroup or self.is_dataset(ports) else pieces:
            yield arrays[: len(ports)], arrays[-1] if len(arrays) > len(ports) else None

    def _refuse_possible_targets(self, ports: Sequence[Input]) -> None:
        """Refuses `(x, target)` if both have the input's shape, since they would be read as more inputs."""
        data = self._data
        if len(ports) > 1 or self._labels is not None or _is_single_item(data) or self.is_dataset(ports):
            return
        shape = ports[0].shape
        if _is_group(data) and shape in (_shape(data[0]), _shape(data[0])[1:]):
            # A list is the usual way to give batches, and `x.split(n)` returns a tuple of any length.
            if (isinstance(data, tuple) and len(data) == 2) or not _could_be_one_kind(data):
                raise BitdialError(
                    f"the {self._what} is ambiguous: its {len(data)} arrays of shape {_shape(data[0])} "
                    "could all be inputs, or be inputs and their targets; give the inputs alone as one "
                    "array, or with their targets as [(x, target)]"
                )
        elif not self.is_one_batch(ports):
            first = next(self._peek(), None)
            if _is_group(first) and len(first) == 2 and _is_array(first[0]) and _shape(first[0]) == shape:
                raise BitdialError(
                    f"the {self._what} is ambiguous: each of its pairs could be two samples, or a sample "
                    "and its target; give the inputs alone as one array, or put the pairs in a DataLoader"
                )

    def _pieces(self, ports: Sequence[Input], size: int, classes: int) -> Iterator[tuple[Array, ...]]:
        """Yields copies of up to `size` samples: an array for each input, and then any labels."""
        seen, labelled = 0, set()
        for batch in self.batches(ports):
            count, labels = len(batch.inputs[0]), []
            if classes and batch.labels is not None:
                labels = [_batch_classes(batch, classes)]
            labelled.add(bool(labels))
            if len(labelled) > 1:
                raise BitdialError("some batches have labels, and others do not")
            # Cutting comes before converting, because a large array may be a memory-mapped file.
            for start in range(0, count, size):
                cut = slice(start, start + size)
                inputs = [
                    input_values(port, input_array(port, array[cut]), seen + start)
                    for port, array in zip(ports, batch.inputs, strict=True)
                ]
                yield (*(array.copy() for array in inputs), *(array[cut] for array in labels))
            seen += count
        if not seen:
            raise self._empty()

    def _peek(self) -> Iterator[Any]:
        """Yields the data's items, and keeps them so that `batches` yields them again."""
        yield from self._peeked.copy()
        for item in self._rest:
            self._peeked.append(item)
            yield item

    def _holds_samples(self, names: Sequence[str] | None, rank: int | None) -> bool:
        """Tells a `Dataset` of samples from an iterable of batches, which can be a `Dataset` too.

        The number of axes in the first item decides. Before the model is imported, `rank` is None and
        cannot tell. An indexed `Dataset` then holds samples, and an iterable one does if its first label is
        a single number.
        """
        data = self._data
        if _is_single_item(data) or isinstance(data, Sequence) or not hasattr(data, "__getitem__"):
            return False
        if rank is None and not isinstance(data, Iterable):
            return True
        if (item := next(self._peek(), None)) is None:
            return False
        first = _split(_with_batch_axis(item), names, rank)
        if rank is not None:
            return len(_shape(first.inputs[0])) <= rank + 1
        return any(_shape(value) == (1,) for value in (*first.inputs[1:], first.labels))

    def _example_array(self, value: Any) -> Any:
        problem = f"the {self._what} must be an array of numbers, a Dataset or an iterable of batches"
        if not _is_array(value) and not isinstance(value, list | tuple):
            raise BitdialError(f"{problem}, not a {type(value).__name__}")
        try:
            array = value if _is_array(value) else np.asarray(value, np.float32)
        except (ValueError, TypeError) as error:
            raise BitdialError(f"{problem}: {error}") from error
        if not array.shape:
            raise BitdialError(f"the {self._what} must be an array with a batch axis, not a single number")
        return array

    def _empty(self) -> BitdialError:
        return BitdialError(f"the {self._what} is empty: it holds no samples")


def _iterate(data: Any) -> Iterator[Any]:
    """Yields the data's items. Nothing is asked of the data until the first item is wanted."""
    if isinstance(data, Sized) and not isinstance(data, Iterable):  # An indexed Dataset need not end itself.
        yield from (data[index] for index in range(len(data)))  # type: ignore[index]
    else:
        for item in data:  # noqa: UP028  `yield from` would close the user's generator along with this one.
            yield item


def _checked(item: Any, ports: Sequence[Input]) -> Batch:
    """Splits a batch and checks its shapes. An array of the right shape is not converted."""
    names = [port.name for port in ports]
    values, extras = _split(item, names, len(ports[0].shape))
    inputs = tuple(
        value
        if _is_array(value) and value.shape and value.shape[1:] == port.shape
        else input_array(port, value)
        for port, value in zip(ports, values, strict=True)
    )
    if len({len(array) for array in inputs}) > 1:
        sizes = ", ".join(f"{name} has {len(array)}" for name, array in zip(names, inputs, strict=True))
        raise BitdialError(f"the inputs' batch sizes differ: {sizes}")
    return Batch(inputs, extras)


def _split(item: Any, names: Sequence[str] | None, rank: int | None) -> Batch:
    """Separates a batch's inputs from the rest. `rank` is the number of axes in a sample of the first input.

    Before the model is imported, `rank` is None, and so may `names` be. Every array is then an input.
    """
    if isinstance(item, Mapping):
        keys = _input_keys(item, names)
        return Batch(tuple(item[key] for key in keys), {key: item[key] for key in item if key not in keys})
    lone = names is None or len(names) == 1
    if not isinstance(item, list | tuple) or not item or (lone and _is_input(item, rank)):
        item = [item]
    elif not _is_input(item[0], rank):
        return Batch(_split(item[0], names, rank).inputs, dict(enumerate(item[1:])))
    if names is None:
        others = {place: value for place, value in enumerate(item[1:]) if not _is_array(value)}
        return Batch((item[0], *filter(_is_array, item[1:])), others)
    if len(item) < len(names):
        raise BitdialError(
            f"the model has {len(names)} inputs ({', '.join(names)}), "
            "so a batch is a tuple or a dict with an array for each of them"
        )
    return Batch(tuple(item[: len(names)]), dict(enumerate(item[len(names) :])))


def _input_keys(item: Mapping[Any, Any], names: Sequence[str] | None) -> Sequence[Any]:
    """Returns the keys under which a dict holds the inputs."""
    if names is None:
        keys = [key for key, value in item.items() if _is_array(value)] or list(item)
        return sorted(keys, key=lambda key: _is_label_key(key) and len(_shape(item[key])) < 2)
    if not (missing := [name for name in names if name not in item]):
        return names
    keys = [key for key, value in item.items() if not _is_label_key(key) and len(_shape(value)) > 1]
    if len(names) == len(keys) == 1:
        return keys
    raise BitdialError(f"input {missing[0]!r} is missing; there are {', '.join(map(repr, item))}")


def _batch_classes(batch: Batch, classes: int) -> NDArray[np.int64]:
    if not any(batch.labels is value for value in batch.extras.values()):
        raise BitdialError(
            f"a batch has {len(batch.extras)} entries beside its inputs; "
            "keep only the labels, or use a dict and name them 'labels'"
        )
    return class_labels(batch.labels, (len(batch.inputs[0]),), classes)


def _with_batch_axis(sample: Any, depth: int = 2) -> Any:
    """Turns a `Dataset`'s sample into a batch of one. Tuples and dicts may be nested `depth` deep."""
    if _is_array(sample):
        return sample[None]
    if depth and isinstance(sample, Mapping):
        return {key: _with_batch_axis(value, depth - 1) for key, value in sample.items()}
    if depth and (isinstance(sample, tuple) or (isinstance(sample, list) and not _holds_numbers(sample))):
        return tuple(_with_batch_axis(value, depth - 1) for value in sample)
    return [sample]


def _regrouped(pieces: Iterable[tuple[Array, ...]], size: int) -> Iterator[tuple[Array, ...]]:
    """Turns pieces of at most `size` samples into pieces of exactly `size`, except for the last."""
    waiting, count = [], 0
    for piece in pieces:
        waiting.append(piece)
        count += len(piece[0])
        if count >= size:
            joined = _joined(waiting)
            yield tuple(array[:size] for array in joined)
            waiting, count = [tuple(array[size:] for array in joined)], count - size
    if count:
        yield _joined(waiting)


def _joined(pieces: Iterable[Sequence[Array]]) -> tuple[Array, ...]:
    return tuple(map(np.concatenate, zip(*pieces, strict=True)))


def _is_group(value: Any) -> TypeGuard[Sequence[Any]]:
    """Returns whether a value is two or three arrays of one shape, as an input and its targets would be."""
    if not isinstance(value, list | tuple) or len(value) not in (2, 3):
        return False
    # Nested lists of numbers are one array, unless a tuple holds them apart.
    arrays = all(map(_is_array, value)) or (
        isinstance(value, tuple) and all(isinstance(each, list) and _holds_numbers(each) for each in value)
    )
    return arrays and len({_shape(each) for each in value}) == 1


def _could_be_one_kind(arrays: Sequence[Any]) -> bool:
    """Returns whether arrays of one shape look like separate draws from the same data.

    Targets do not: they span another range than the inputs, or else they follow them element by element.
    """
    rows = [to_numpy(array[:MAX_COMPARED], "a batch must be an array of numbers") for array in arrays]
    if any(
        each.dtype.kind not in "biuf" or each.size < MIN_COMPARED or not np.isfinite(each).all()
        for each in rows
    ):
        return True  # There is too little to judge by, or reading the data will refuse it.
    first, *others = (each.astype(float) for each in rows)
    for other in others:
        if np.ptp([first, other]) > MAX_SPAN_RATIO * min(np.ptp(first), np.ptp(other)):
            return False
        # Removing the mean sample leaves out what all samples share, such as a background.
        a, b = ((each - each.mean(0)).ravel() for each in (first, other))
        chance = 5 / np.sqrt(len(a))
        follows = abs(a @ b) > max(MAX_CORRELATION, chance) * np.linalg.norm(a) * np.linalg.norm(b)
        if follows and not np.array_equal(first, other):
            return False
    return True


def _is_single_item(data: Any) -> bool:
    """Returns whether the data is not to be iterated over: an array, a dict, or something unusable."""
    if _is_array(data) or isinstance(data, Mapping | str | bytes | os.PathLike):
        return True
    return not isinstance(data, Iterable) and not hasattr(data, "__getitem__")


def _is_input(value: Any, rank: int | None) -> bool:
    """Returns whether a value is the array for one input, and not a tuple or dict of such arrays."""
    if not isinstance(value, list | tuple):
        return not isinstance(value, Mapping)
    if rank is None:
        return _holds_numbers(value)
    return not isinstance(_innermost(value)[1], Mapping) and len(_shape(value)) <= rank + 1


def _is_array(value: object) -> bool:
    return hasattr(value, "shape") and hasattr(value, "__array__")


def _is_label_key(key: object) -> bool:
    return isinstance(key, str) and key.lower() in LABEL_KEYS


def _holds_numbers(value: Any) -> bool:
    return isinstance(_innermost(value)[1], Number)


def _shape(value: Any) -> tuple[int, ...]:
    """Returns the shape of an array or of nested lists, judging by their first elements alone."""
    lengths, inner = _innermost(value)
    return (*lengths, *(inner.shape if _is_array(inner) else ()))


def _innermost(value: Any) -> tuple[list[int], Any]:
    """Follows the first elements of nested lists. Returns the lists' lengths, and what they end in."""
    lengths: list[int] = []
    while isinstance(value, list | tuple) and len(lengths) < MAX_NESTING:
        lengths.append(len(value))
        value = value[0] if value else None
    return lengths, value
