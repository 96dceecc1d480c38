"""CSV: one example per row, with its features and its label."""

import contextlib
import csv
import itertools
import math
import re
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from lipjax.errors import InputError
from lipjax.holdout.labels import is_one_hot
from lipjax.holdout.request import Raw, Request, check_size, listed

MAX_BYTES = 2**30
_DELIMITERS = ",;\t| "
_PREVIEW = 200  # Rows from which the layout is worked out.
_LABEL_HEADS = {"label", "labels", "class", "target", "y", "category", "outcome"}
_INDEX_HEADS = {"", "unnamed: 0", "index", "id"}
_NUMBER = re.compile(r"[-+−]?[\d.,]*\d[\d.,]*([eE][-+]?\d+)?")
_MAY_BE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")

Row = tuple[int, list[str]]  # A line number, and the cells on that line.


def read_csv(path: Path, request: Request) -> Raw:
    """Read the features, in the order of their columns, and the labels."""
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is past the limit of 1 GiB for CSV. Save it as an .npz file.")
    delimiter = max(_DELIMITERS, key=lambda candidate: _most_numbers(path, candidate))
    preview = list(itertools.islice(_rows(path, delimiter), _PREVIEW))
    header, body = _split_preview(path, preview)
    width = len(header) or statistics.mode(len(cells) for _, cells in body)
    if request.label_column is None and _LABEL_HEADS.isdisjoint(map(str.lower, header)):
        rest = (row for row in _rows(path, delimiter) if row[0] > body[-1][0] and row[1] != header)
        body += list(_with_new_ends(rest, request.classes + 1))
    sample = [cells + [""] * (width - len(cells)) for _, cells in body]
    label, features = _choose_columns(path, header, width, sample, request)

    numbers = _Numbers(path, header)
    values, labels = [], []
    for line, cells in _rows(path, delimiter):
        if line < body[0][0] or cells == header:  # Files joined end to end repeat the header.
            continue
        if len(cells) > width:
            raise InputError(
                f"{path}, line {line}, has {len(cells)} cells ({listed(cells, 4)}) where "
                f"{width} are expected. Correct or remove that row."
            )
        cells += [""] * (width - len(cells))
        if not cells[label[0]]:
            raise InputError(f"{path}, line {line}, has no label. Complete or remove that row.")
        values.append(numbers.parse(line, cells, features))
        labels.append(numbers.parse(line, cells, label) if label[1:] else cells[label[0]])
        check_size((len(values), len(features)), f"{path}, so far,", "Save a part of it.")
    numbers.check_decimal_mark()

    notes = [
        f"Examples start on line {body[0][0]}. Labels are in column "
        f"{listed([_column_name(header, i) for i in label])}, and the features are taken in the "
        f"order {listed([_column_name(header, i) for i in features])}."
    ]
    if unused := [_column_name(header, i) for i in range(width) if i not in {*label, *features}]:
        notes.append(f"Column {listed(unused)} was left out.")
    return Raw(np.array(values), np.array(labels), tuple(notes), is_table=True)


def _rows(path: Path, delimiter: str) -> Iterator[Row]:
    """Rows that hold something, without the padding that spreadsheets and typists add."""
    with path.open(newline="", encoding="utf-8-sig") as file:
        reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
        try:
            for row in reader:
                cells = [cell.strip() for cell in row]
                while cells and not cells[-1]:
                    cells.pop()
                if cells:
                    yield reader.line_num, cells
        except UnicodeDecodeError as error:
            raise InputError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
        except csv.Error as error:
            raise InputError(f"{path}, line {reader.line_num}, is not CSV ({error}).") from error


def _most_numbers(path: Path, delimiter: str) -> int:
    """The most numbers that any of the first rows holds, if split at this delimiter."""
    widest = 0
    with contextlib.suppress(InputError):  # A wrong delimiter can make one endless cell.
        for _, cells in itertools.islice(_rows(path, delimiter), 20):
            widest = max(widest, _count_numbers(cells) if len(cells) > 1 else 0)
    return widest


def _count_numbers(cells: Sequence[str]) -> int:
    return sum(bool(_NUMBER.fullmatch(cell)) for cell in cells)


def _split_preview(path: Path, preview: list[Row]) -> tuple[list[str], list[Row]]:
    """Return the header, if any, and the data. Titles and comments above them are dropped."""
    widths = [len(cells) for _, cells in preview if _count_numbers(cells) and len(cells) > 1]
    if not widths:
        raise InputError(f"{path} has no rows of numbers. Give one example per row.")
    width = statistics.mode(widths)
    body = list(preview)
    while len(body[0][1]) < width and 2 * _count_numbers(body[0][1]) <= len(body[0][1]):
        body.pop(0)
    header: list[str] = []
    if _is_header(body[0][1]):
        header = body.pop(0)[1]
        # numpy.savetxt starts its header with "# ".
        header = header[1:] if header[0] == "#" and len(header) > width else header
        header[0] = header[0].removeprefix("#").strip()
    body = list(itertools.dropwhile(lambda row: not _count_numbers(row[1]), body))  # Units, say.
    if not body:
        raise InputError(f"{path} has a header and no examples.")
    return header, body


def _with_new_ends(rows: Iterator[Row], most: int) -> Iterator[Row]:
    """Rows that add a first or last value. A file sorted by class hides its labels at the top."""
    firsts: set[str] = set()
    lasts: set[str] = set()
    for line, cells in rows:
        for seen, cell in ((firsts, cells[0]), (lasts, cells[-1])):
            if cell not in seen and len(seen) < most:
                seen.add(cell)
                yield line, cells


def _is_header(cells: list[str]) -> bool:
    numbers = [cell for cell in cells if _NUMBER.fullmatch(cell)]
    words = {cell.lower() for cell in cells if not _NUMBER.fullmatch(cell)}
    # pandas heads unnamed columns 0, 1, 2, ...
    counts_up = numbers == [str(i) for i in range(len(numbers))]
    return not numbers or bool(words & _LABEL_HEADS) or (counts_up and len(numbers) > 3)


def _choose_columns(
    path: Path, header: list[str], width: int, sample: list[list[str]], request: Request
) -> tuple[list[int], list[int]]:
    """Return the label's column (several if one-hot) and the features' columns."""
    count = math.prod(request.input_shape)
    columns = [i for i in range(width) if (header and header[i]) or any(row[i] for row in sample)]
    if header and header[columns[0]].lower() in _INDEX_HEADS:
        columns.pop(0)
    features = [_named_column(path, header, width, name) for name in request.features or ()]

    if request.label_column is not None:
        choices = [[_named_column(path, header, width, request.label_column)]]
    else:
        others = [i for i in columns if i not in features]
        choices = _label_columns(header, sample, others, request.classes, len(columns) - count)
    if len(choices) != 1:
        raise InputError(
            f"It is ambiguous which of the {width} columns of {path} holds the labels (the model "
            f"takes {count} features). Head it 'label', or pass --label-column with its name or "
            "its position, from 1."
        )
    features = features or [i for i in columns if i not in choices[0]]
    if len(features) > count:  # Such as a column of names or remarks.
        features = [i for i in features if _count_numbers([row[i] for row in sample])]
    if len(features) != count:
        raise InputError(
            f"{path} has {len(features)} columns of features "
            f"({listed([_column_name(header, i) for i in features])}), but the model takes "
            f"{count}. Name them, in the model's order, with --features."
        )
    return choices[0], features


def _label_columns(
    header: list[str], sample: list[list[str]], columns: list[int], classes: int, spare: int
) -> list[list[int]]:
    """Every place where the labels could be, given `spare` more columns than features."""
    if spare == classes:
        blocks = columns[-classes:], columns[:classes]
        if found := [
            e for e in blocks if _is_one_hot_text([[row[i] for i in e] for row in sample])
        ]:
            return found
    kinds = {i: {row[i] for row in sample} for i in columns}
    possible = [i for i in columns if not any(map(_is_fraction, kinds[i]))]
    heads = {i: header[i].lower() for i in possible} if header else {}
    named = [i for i, head in heads.items() if head in _LABEL_HEADS and head != "y"]
    ys = [i for i, head in heads.items() if head == "y"]
    if not named and "x" not in map(str.lower, header):  # Beside an x, y may be a coordinate.
        named = ys
    ends = [i for i in columns[:1] + columns[-1:] if i in possible and 1 < len(kinds[i]) <= classes]
    return [[i] for i in named or {*ys, *ends}]


def _named_column(path: Path, header: list[str], width: int, name: str) -> int:
    if name in header:
        return header.index(name)
    if name.isdecimal() and 1 <= int(name) <= width:
        return int(name) - 1
    raise InputError(
        f"{path} has no column {name!r}. Give a position from 1 to {width}"
        + (f", or one of: {listed(header)}." if header else ".")
    )


def _is_fraction(cell: str) -> bool:
    try:
        return not float(cell.replace(",", ".")).is_integer()
    except ValueError:
        return False


def _is_one_hot_text(rows: list[list[str]]) -> bool:
    try:
        return is_one_hot(np.array(rows, np.float32))
    except ValueError:
        return False


def _column_name(header: list[str], column: int) -> str:
    return repr(header[column]) if header and header[column] else str(column + 1)


class _Numbers:
    """Parses cells, and remembers enough to tell whether their commas were decimal marks."""

    def __init__(self, path: Path, header: list[str]) -> None:
        self._path, self._header = path, header
        self._first_comma = ""
        self._has_point = self._has_sure_comma = False

    def parse(self, line: int, cells: list[str], columns: list[int]) -> np.ndarray:
        chosen = [cells[i] for i in columns]
        self._has_point = self._has_point or "." in "".join(chosen)
        with contextlib.suppress(ValueError), np.errstate(over="ignore"):
            if np.isfinite(values := np.array(chosen, np.float32)).all():
                return values
        return np.array([self._parse_cell(line, cells[i], i) for i in columns])

    def _parse_cell(self, line: int, cell: str, column: int) -> float:
        place = f"{self._path}, line {line}, column {_column_name(self._header, column)}"
        text = {"false": "0", "true": "1"}.get(cell.lower(), cell).replace("−", "-")
        if "," in text:
            self._first_comma = self._first_comma or f"{place}: {cell!r}"
            self._has_sure_comma |= not _MAY_BE_THOUSANDS.fullmatch(text)
        with contextlib.suppress(ValueError):
            if math.isfinite(value := float(text.replace(",", "."))):
                return value
        raise InputError(
            f"{place}: {repr(cell) if cell else 'the empty cell'} is not a plain number. Write "
            "numbers like -1234.5, and fill or remove rows with missing values."
        )

    def check_decimal_mark(self) -> None:
        if self._first_comma and (self._has_point or not self._has_sure_comma):
            raise InputError(
                f"{self._first_comma} is ambiguous, as its comma may mark decimals or thousands. "
                "Write all numbers like 1234.5."
            )
