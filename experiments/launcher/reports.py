"""Means and spreads over seeds, as tables and plots."""

import contextlib
import csv
import dataclasses
import decimal
import io
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict
from tabulate import tabulate

from experiments.launcher import records
from experiments.launcher.cells import Row
from lipjax.files import atomic_path


@dataclasses.dataclass(frozen=True)
class Column:
    """A column of a Markdown table: a row's `key`, under `title`, in a Python `format`.

    An `upper_bound` is rounded up, so that it is still one when printed.

    >>> column = Column("risk", format=".2%", upper_bound=True)
    >>> column.text({"risk": 0.290002}), column.text({"risk": 0.1 + 0.2})
    ('29.01%', '30.00%')
    """

    key: str
    title: str = ""
    format: str = ".4g"
    upper_bound: bool = False

    def text(self, row: Row) -> str:
        value, spread = row.get(self.key), row.get(f"{self.key}_std")
        if not _is_number(value):
            return _markdown_text("" if value is None else str(value))
        with decimal.localcontext(rounding=decimal.ROUND_CEILING):
            # Twelve digits drop float64's noise, and nothing more.
            shown = decimal.Decimal(f"{value:.12g}") if self.upper_bound else value
            mean = format(shown, self.format)
        if spread is None:
            return mean
        has_fixed_point = self.format.endswith(("%", "f"))
        return f"{mean} ± {spread:{self.format if has_fixed_point else '.2g'}}"


@dataclasses.dataclass
class Report:
    """What an experiment's `report` function reads, and writes through.

    Attributes:
        rows: one per table row: means over the seeds, each with its `<column>_std`.
        runs: every seed's own rows, with `seed`.
    """

    config: ConfigDict
    workdir: Path
    rows: list[Row]
    runs: list[Row]
    sections: list[str] = dataclasses.field(default_factory=list)

    def select(self, **values: Any) -> list[Row]:
        """Return the rows that hold all of these values."""
        return [row for row in self.rows if all(row.get(k) == v for k, v in values.items())]

    def table(self, title: str, columns: Sequence[Column], rows: Sequence[Row]) -> None:
        """Add a table to `results.md`, which is also printed."""
        body = [[column.text(row) for column in columns] for row in rows]
        titles = [column.title or column.key for column in columns]
        self.note(f"## {title}\n\n{tabulate(body, titles, 'github', disable_numparse=True)}")

    def note(self, markdown: str) -> None:
        """Add a paragraph to `results.md`."""
        self.sections.append(markdown)

    @contextlib.contextmanager
    def figure(self, name: str, rows: int = 1, columns: int = 1, **options: Any) -> Iterator[Any]:
        """Yield a grid of Matplotlib axes, of shape (rows, columns), and save it as `name.png`."""
        from matplotlib.figure import Figure  # Slow to import, and not needed before the end.

        figure = Figure((0.4 + 4.4 * columns, 0.4 + 3.3 * rows), dpi=110, layout="constrained")
        grid = figure.subplots(rows, columns, squeeze=False, **options)
        for axes in grid.flat:
            axes.grid(alpha=0.25)
            axes.spines[["top", "right"]].set_visible(False)
        yield grid
        with atomic_path(self.workdir / f"{name}.png") as temporary:
            figure.savefig(temporary)

    @staticmethod
    def plot(axes: Any, rows: Sequence[Row], x: str, y: str, **style: Any) -> None:
        """Draw column `y` against column `x`, with the spreads as error bars."""
        means = ([row[key] for row in rows] for key in (x, y))
        xerr, yerr = ([row.get(f"{key}_std") or 0 for row in rows] for key in (x, y))
        axes.errorbar(*means, xerr=xerr, yerr=yerr, **{"marker": "o", "elinewidth": 0.8, **style})


def over_seeds(runs: Sequence[Row], keys: Sequence[str]) -> list[Row]:
    """Merge the rows that agree in `keys`. A spread is the sample standard deviation.

    One seed has no spread. Values that are not numbers and differ are listed, joined by " / ".
    """
    groups: dict[tuple[Any, ...], list[Row]] = {}
    for run in runs:
        groups.setdefault(tuple(run.get(key) for key in keys), []).append(run)
    return [_merged(group, keys) for group in groups.values()]


def write_csv(path: Path, rows: Sequence[Row]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for row in rows for key in row)))
    writer.writeheader()
    writer.writerows({key: _sheet_text(value) for key, value in row.items()} for row in rows)
    records.write_text(path, text.getvalue())


def _merged(group: list[Row], keys: Sequence[str]) -> Row:
    if len({run["seed"] for run in group}) < len(group):
        raise ValueError(f"Two rows of one seed agree in all of {keys}: {group[0]}. Add a key.")
    merged: Row = {}
    for name in dict.fromkeys(name for run in group for name in run if name != "seed"):
        values: list[Any] = [run.get(name) for run in group]
        if name not in keys and all(map(_is_number, values)):
            merged[name] = statistics.mean(values)
            if len(values) > 1:
                merged[f"{name}_std"] = statistics.stdev(values)
        else:
            same = values.count(values[0]) == len(values)
            merged[name] = values[0] if same else " / ".join(map(str, values))
    return merged | {"seeds": len(group)}


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _markdown_text(text: str) -> str:
    escaped = (f"\\{character}" if character in "\\|<[*`" else character for character in text)
    return " ".join("".join(escaped).split())


def _sheet_text(value: Any) -> Any:
    """Keep a spreadsheet from running text as a formula."""
    is_formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if is_formula else value
