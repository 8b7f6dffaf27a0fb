"""Finds each sample's class: in a table, in a NumPy file, or in the name of its subfolder."""

import bisect
import csv
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bitdial_spec.errors import BitdialError
from bitdial_spec.host.batches import LABEL_KEYS
from bitdial_spec.host.operations import Array
from bitdial_spec.limits import check_limit

from .arrays import is_array_file, read_arrays
from .samples import Samples, SampleSource

MAX_TABLE_BYTES = 1 << 28
LABEL_COLUMNS = (*LABEL_KEYS, "class", "category", "class_id", "label_id")

Row = tuple[int, list[str]]
"""A line number in a table, and the cells on that line."""


class Label(NamedTuple):
    text: str
    place: str
    """Where the label was found, for error messages."""
    is_folder: bool = False


def read_labels(samples: Samples, classes: int, file: str | None, names: Sequence[str] = ()) -> Array | None:
    """Returns the class of each chosen sample, or None if there are no labels.

    `names` lists the classes' names in order.
    """
    sources = samples.sources
    if file and is_array_file(file):
        arrays = read_arrays(file)
        keys = [key for key in arrays if len(arrays) == 1 or key.lower() in LABEL_KEYS]
        if len(keys) != 1:
            raise BitdialError(f"{file} has the arrays {', '.join(arrays)}; choose one, as in {file}:ARRAY")
        texts = _from_array(file, arrays[keys[0]], sum(source.count for source in sources))
    elif file:
        if not all(source.pictures for source in sources):
            raise BitdialError(
                f"a table labels pictures by name; for arrays, give a .npy file and not {file}"
            )
        texts = _from_table(Path(file), [picture for source in sources for picture in source.pictures])
    else:
        found = [_own_labels(source) for source in sources]
        if not any(found):
            return None
        if not all(found):
            raise BitdialError(f"{sources[found.index([])].name} has no labels, and other inputs have")
        texts = [text for part in found for text in part]
    return _numbered(texts, classes, names)[samples.chosen]


def read_class_names(path: Path, classes: int) -> list[str]:
    names = [line.strip() for line in _lines(path) if line.strip()]
    if len(names) != classes:
        raise BitdialError(f"{path} names {len(names)} classes, one a line, and the model has {classes}")
    return names


def _own_labels(source: SampleSource) -> list[Label]:
    """Returns the labels that come with a source: in its `.npz` file, its `labels.csv` or its subfolders."""
    if source.labels is not None:
        return _from_array(source.name, source.labels, source.count)
    folder = Path(source.name)
    if not folder.is_dir():
        return []
    if tables := [path for path in sorted(folder.iterdir()) if path.name.lower() == "labels.csv"]:
        return _from_table(tables[0], source.pictures)
    paths = [picture.relative_to(folder).parts for picture in source.pictures]
    loose = [parts[0] for parts in paths if len(parts) == 1]
    if loose and len(loose) < len(paths):
        raise BitdialError(f"{folder / loose[0]} is not in a class's subfolder, as the other pictures are")
    return [] if loose else [Label(parts[0], f"the folder {folder / parts[0]}", True) for parts in paths]


def _from_array(name: str, array: Array, count: int) -> list[Label]:
    """Returns the labels in an array of class numbers, class names or one-hot rows."""
    if (
        array.ndim == 2
        and array.shape[1] > 1
        and array.dtype.kind in "biuf"
        and ((array != 0).sum(1) == 1).all()
    ):
        array = (array != 0).argmax(1)
    if array.size != count:
        raise BitdialError(f"{name} has labels of shape {array.shape}, for {count} samples")
    return [Label(str(label), name) for label in array.reshape(-1).tolist()]


def _from_table(path: Path, pictures: Sequence[Path]) -> list[Label]:
    """Returns each picture's label from a text table.

    The separator and the column of file names are guessed, as those that name the most pictures. Rows that
    name no picture, such as a title or a header, are skipped. Every picture must have a row.
    """
    find = _PictureIndex(pictures)
    lines = _lines(path)
    best: tuple[int, int, list[Row]] = 0, 0, []
    for separator in ",;\t| ":
        rows = _rows(path, lines, separator)
        named = {(column, find(cell)) for _, cells in rows for column, cell in enumerate(cells)}
        counts = Counter(column for column, picture in sorted(named) if picture >= 0)
        if counts and (most := counts.most_common(1)[0])[1] > best[0]:
            best = most[1], most[0], rows
        if best[0] == len(pictures):
            break
    _, files, rows = best
    data = [(line, cells) for line, cells in rows if len(cells) > files and find(cells[files]) >= 0]
    if missing := sorted(set(range(len(pictures))) - {find(cells[files]) for _, cells in data}):
        raise BitdialError(
            f"{path} has no row for {pictures[missing[0]]} (pictures without one: {len(missing)})"
        )
    column = _label_column(path, [cells for line, cells in rows if line < data[0][0]], data, files)
    labels: dict[int, Label] = {}
    for line, cells in data:
        label = Label(cells[column] if column < len(cells) else "", f"{path}, line {line}")
        if labels.setdefault(find(cells[files]), label).text != label.text:
            raise BitdialError(f"{label.place}: {cells[files]} has another label on an earlier line")
    return [labels[index] for index in range(len(pictures))]


def _label_column(path: Path, headers: list[list[str]], data: list[Row], files: int) -> int:
    """Returns the column of labels: the one with a label's heading, or else the only other one."""
    filled = {column for _, cells in data for column, cell in enumerate(cells) if cell} - {files}
    titled = {
        column for cells in headers for column, cell in enumerate(cells) if cell.lower() in LABEL_COLUMNS
    } & filled
    if len(titled or filled) != 1:
        raise BitdialError(
            f"{path} has {len(filled)} columns beside the file names; head one of them 'label'"
        )
    return (titled or filled).pop()


class _PictureIndex:
    """Finds the index of the picture that a table's cell names, or -1.

    The cell may leave out leading folders and the suffix, and may differ in letter case, as long as only one
    picture fits.
    """

    def __init__(self, pictures: Sequence[Path]) -> None:
        self._indices: dict[tuple[str, ...], int] = {}
        for index, picture in enumerate(pictures):
            *folders, name = _folded(picture.absolute().as_posix()).split("/")
            for last in {name, name.rpartition(".")[0]}:
                for start in range(len(folders) + 1):
                    key = *folders[start:], last
                    self._indices[key] = -1 if key in self._indices else index

    def __call__(self, cell: str) -> int:
        parts = tuple(re.split(r"[/\\]+", _folded(cell)))[-32:]
        keys = (parts[start:] for start in range(len(parts)))
        return next((self._indices[key] for key in keys if key in self._indices), -1)


def _folded(name: str) -> str:
    """Returns a name in the form in which it is compared. macOS writes accents as separate characters."""
    return unicodedata.normalize("NFC", name).casefold()


def _lines(path: Path) -> list[str]:
    try:
        if not path.is_file():
            raise BitdialError(f"{path} is not a text file" if path.exists() else f"there is no file {path}")
        check_limit(str(path), path.stat().st_size, "bytes", MAX_TABLE_BYTES)
        return path.read_text(encoding="utf-8-sig").split("\n")
    except OSError as error:
        raise BitdialError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise BitdialError(f"{path} is not UTF-8 text; save it as UTF-8") from error


def _rows(path: Path, lines: list[str], separator: str) -> list[Row]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        return [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise BitdialError(f"{path}, line {reader.line_num}: {error}") from error


def _whole_number(text: str) -> int | None:
    """Parses a whole number written as 7, 7.000, 7,0 or 7.0e+00. Returns None otherwise."""
    if not re.fullmatch(r"[-+]?[0-9]{1,18}([.,][0-9]*)?([eE][-+]?[0-9]{1,3})?", text):
        return None
    value = float(text.replace(",", "."))
    return int(value) if value.is_integer() else None


def _refuse_thousands(places: dict[str, str], classes: int) -> None:
    """Refuses a label such as 1.000 if the model has a class 1000, and other labels have no decimals."""
    if not any(re.fullmatch("[0-9]+", text) for text in places):
        return
    for text, place in places.items():
        if re.fullmatch("[1-9][0-9]{0,2}[.,]000", text) and (small := int(text[:-4])) * 1000 < classes:
            raise BitdialError(
                f"{place}: the label {text!r} could be {small} or {small}000; write it that way"
            )


def _refuse_two_orders(folders: dict[str, str], numbers: dict[str, int], classes: int) -> None:
    """Refuses folders named by numbers if sorting all classes' names as text would number them differently.

    torchvision's ImageFolder sorts them in that way, so a model may have been trained in either order.
    """
    digits = max((len(text) for text in folders if re.fullmatch("0[0-9]+", text)), default=1)
    spelled = {numbers[text]: text for text in folders}
    as_text = sorted(spelled.get(number, str(number).zfill(digits)) for number in range(classes))
    for text, place in folders.items():
        if as_text[numbers[text]] != text:
            other = bisect.bisect_left(as_text, text)
            raise BitdialError(
                f"{place} could be class {numbers[text]}, or class {other} if the names are sorted as text, "
                "as torchvision does; list the folders' names in the model's order with --classes"
            )


def _numbered(labels: list[Label], classes: int, names: Sequence[str]) -> Array:
    """Turns labels into class numbers. A label that is a number is that class.

    Names are looked up in `names`. Without `names` they are numbered in sorted order, provided that every
    class occurs.
    """
    places = {label.text: label.place for label in reversed(labels)}
    if "" in places:
        raise BitdialError(f"{places['']}: the label is empty")
    numbers = {text: number for text in places if (number := _whole_number(text)) is not None}
    indices = {name.casefold(): index for index, name in enumerate(names)}
    by_name = not numbers or all(text.casefold() in indices for text in places)
    if names and by_name:
        numbers = {text: indices[text.casefold()] for text in places if text.casefold() in indices}
    elif by_name:
        if len(places) != classes:
            raise BitdialError(
                f"the labels are {len(places)} names, such as {labels[0].text!r}, and the model has "
                f"{classes} classes; list their names in order with --classes"
            )
        numbers = {text: index for index, text in enumerate(sorted(places))}
    for text, place, is_folder in labels:
        if not 0 <= numbers.get(text, -1) < classes:
            also = ", or a name from --classes" if names or is_folder else ""
            raise BitdialError(f"{place}: the label {text!r} is not a class from 0 to {classes - 1}{also}")
    if not by_name:
        _refuse_thousands(places, classes)
        _refuse_two_orders({label.text: label.place for label in labels if label.is_folder}, numbers, classes)
    return np.array([numbers[label.text] for label in labels])
