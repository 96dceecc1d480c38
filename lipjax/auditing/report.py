"""The report folder: audit.json, examples.csv, adversarial.npz and index.html."""

import contextlib
import csv
import dataclasses
import datetime
import hashlib
import itertools
import json
import math
import os
import shutil
import uuid
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from numpy.lib import format as npy

import lipjax
from lipjax.auditing import page, wording
from lipjax.auditing.results import Audit
from lipjax.errors import InputError
from lipjax.holdout import Holdout

FORMAT, FORMAT_VERSION = "lipjax-audit", 1
PAGE, RECORD = "index.html", "audit.json"
# The record comes last, so a folder that has one holds a whole report.
FILES = ("examples.csv", "adversarial.npz", PAGE, RECORD)
_VERDICTS = ("certified", "undecided", "broken")


def check_destination(folder: Path) -> None:
    """Refuse, before any work is done, a folder that cannot take a report without loss."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"{nearest} is not a folder that can be written to. Give another --out.")
    taken = [name for name in FILES if os.path.lexists(folder / name)]
    if taken and not _is_record(folder / RECORD):
        raise InputError(
            f"{folder / taken[0]} exists and is not part of a lipjax report. Move it away, or "
            "give another --out."
        )


def write_report(
    folder: Path,
    result: Audit,
    data: Holdout,
    model_files: Sequence[Path],
    settings: Mapping[str, Any],
) -> Path | None:
    """Write the report. An earlier one moves to a subfolder, which is returned."""
    check_destination(folder)
    record = _record(result, data, model_files, settings)
    staging = folder / f".partial-{uuid.uuid4().hex[:8]}"
    staging.mkdir(parents=True)
    try:
        _write_examples(staging / FILES[0], result, data)
        _write_adversarial(staging / FILES[1], result, data)
        # A file name that is not valid Unicode must not cost the report.
        (staging / PAGE).write_text(page.render(result, data, record), "utf-8", "replace")
        (staging / RECORD).write_text(json.dumps(_plain(record), indent=2, allow_nan=False) + "\n")
        earlier = _set_aside(folder)
        for name in FILES:
            (staging / name).replace(folder / name)
    finally:
        shutil.rmtree(staging)
    return earlier


def _is_record(path: Path) -> bool:
    with contextlib.suppress(OSError, ValueError, AttributeError):
        return bool(json.loads(path.read_bytes()).get("format") == FORMAT)
    return False


def _set_aside(folder: Path) -> Path | None:
    present = [name for name in reversed(FILES) if os.path.lexists(folder / name)]
    if not present:
        return None
    places = (folder / f"earlier-{i}" for i in itertools.count(1))
    earlier = next(place for place in places if not os.path.lexists(place))
    earlier.mkdir()
    for name in present:
        (folder / name).rename(earlier / name)
    return earlier


def _record(
    result: Audit, data: Holdout, model_files: Sequence[Path], settings: Mapping[str, Any]
) -> dict[str, Any]:
    digests = {os.path.relpath(path, model_files[0].parent): _sha256(path) for path in model_files}
    obstacle = result.obstacle
    return {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "created": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "versions": {"lipjax": lipjax.__version__, "jax": jax.__version__},
        "device": jax.devices()[0].device_kind,
        "model": {
            "name": model_files[0].name,
            "sha256": next(iter(digests.values())),
            "files": digests,
            "input_shape": data.x.shape[1:],
        },
        "data": {"name": Path(data.source).name, "examples": len(data.y), "notes": data.notes},
        "settings": {**settings, "scale": data.scale, "clip": data.clip},
        "clean_accuracy": result.clean_accuracy,
        "radii": [dataclasses.asdict(tally) for tally in result.tallies],
        "constant": {"proved": result.proved_constant, "witnessed": result.witnessed_constant},
        "obstacle": obstacle and {"operation": obstacle.operation, "layer": obstacle.layer},
        "notes": result.notes,
        "layers": [
            {
                key: getattr(layer, key)
                for key in ("name", "operation", "factor", "running", "trunk")
            }
            for layer in (() if result.bound is None else result.bound.layers)
        ],
        "classes": _by_class(result, data.class_names),
    }


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _by_class(result: Audit, names: Sequence[str]) -> list[dict[str, Any]]:
    def count(chosen: Any) -> list[int]:
        return np.bincount(result.labels[chosen], minlength=len(names)).tolist()

    examples, correct = count(...), count(result.predictions == result.labels)
    counts = {kind: list(map(count, np.atleast_2d(getattr(result, kind)))) for kind in _VERDICTS}
    return [
        {
            "name": name,
            "examples": examples[label],
            "correct": correct[label],
            "radii": [
                {"eps": tally.eps} | {kind: counts[kind][i][label] for kind in _VERDICTS}
                for i, tally in enumerate(result.tallies)
            ],
        }
        for label, name in enumerate(names)
    ]


def _plain(value: Any) -> Any:
    """JSON has no infinity, so that is written as the string "inf"."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _write_examples(path: Path, result: Audit, data: Holdout) -> None:
    names = list(map(_as_text, data.class_names))
    found = np.isfinite(result.distance)
    columns: dict[str, Any] = {"index": data.rows}
    if data.files:
        columns["file"] = map(_as_text, data.files)
    columns |= {
        "label": result.labels,
        "class": (names[label] for label in result.labels),
        "prediction": result.predictions,
        "certified_radius": result.radius.astype(np.float64),
        "adversarial_distance": np.where(found, result.distance.astype(object), ""),
        "adversarial_prediction": np.where(
            found, result.adversarial_predictions.astype(object), ""
        ),
    }
    verdicts = np.atleast_2d(result.undecided + 2 * result.broken)
    for tally, row in zip(result.tallies, verdicts, strict=True):
        columns[f"verdict at {wording.radius_name(tally.eps)}"] = map(_VERDICTS.__getitem__, row)
    with path.open("w", newline="", encoding="utf-8", errors="replace") as file:
        writer = csv.writer(file)
        writer.writerow(columns)
        writer.writerows(zip(*columns.values(), strict=True))


def _as_text(cell: str) -> str:
    """Keep a spreadsheet from running a name as a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def _write_adversarial(path: Path, result: Audit, data: Holdout) -> None:
    rows = np.flatnonzero(np.isfinite(result.distance))
    np.savez(
        path,
        index=data.rows[rows],
        y=result.labels[rows],
        prediction=result.adversarial_predictions[rows],
        distance=result.distance[rows],
    )
    # The inputs are streamed in, as a second copy of them could be gigabytes.
    header = npy.header_data_from_array_1_0(result.inputs[:0])
    header |= {"shape": (len(rows), *result.inputs.shape[1:])}
    with (
        zipfile.ZipFile(path, "a") as archive,
        archive.open("x.npy", "w", force_zip64=True) as file,
    ):
        npy.write_array_header_1_0(file, header)
        for row in rows:
            file.write(result.inputs[row].tobytes())
