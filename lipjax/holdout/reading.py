"""From a name or a path to float32 inputs in the model's shape, and class numbers."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lipjax import datasets
from lipjax.errors import InputError
from lipjax.holdout import layout
from lipjax.holdout.archives import read_npz
from lipjax.holdout.folders import read_folder
from lipjax.holdout.labels import number_labels
from lipjax.holdout.request import Raw, Request
from lipjax.holdout.tables import read_csv

_READERS = {".npz": read_npz, ".csv": read_csv, ".tsv": read_csv, ".txt": read_csv}
_UNIT = (0.0, 1.0)


@dataclasses.dataclass(frozen=True, eq=False)
class Holdout:
    """Examples ready for a model, and an account of how they were made so.

    Attributes:
        source: the name or path that they came from.
        x, y: float32 inputs in the model's shape, and int32 class numbers.
        rows: each example's position in the source, from 0.
        files: each example's file, for a folder of images.
        clip: the valid range of `x`, or None.
        scale: what the stored values were divided by.
        pixel_map: for images, `x[i].ravel()[pixel_map]` is (height, width, channels).
        notes: every choice made on the user's behalf, as sentences.
    """

    source: str
    x: np.ndarray
    y: np.ndarray
    class_names: tuple[str, ...]
    rows: np.ndarray
    files: Sequence[str] | None
    clip: tuple[float, float] | None
    scale: float
    pixel_map: np.ndarray | None
    notes: tuple[str, ...]


def read_holdout(source: str, request: Request) -> Holdout:
    """Read a built-in data set's test split, an .npz or CSV file, or a folder of images.

    >>> data = read_holdout("mnist-sample", Request(input_shape=(1, 28, 28), classes=10))
    >>> data.x.shape, data.scale
    ((2000, 1, 28, 28), 255.0)
    """
    raw = _read(source, request)
    values = raw.values[:, None] if raw.values.ndim == 1 else raw.values
    if values.dtype.kind not in "biuf" or values.size == 0:
        raise InputError(f"{source} must hold numbers, but holds {values.dtype} {values.shape}.")
    names = request.class_names or raw.class_names
    y, class_names, label_notes = number_labels(raw.labels, request.classes, names)
    rows = raw.rows
    if rows is None:
        if len(values) != len(y):
            raise InputError(
                f"{source} holds inputs of shape {values.shape} but {len(y):,} labels. There must "
                "be one label for each row along the first axis."
            )
        rows = request.sample(len(y))

    pixel_map = layout.pixel_map(values.shape[1:], request.input_shape, request.flat_order)
    scale, clip = _scale_and_clip(source, values, request, pixel_map is not None, raw.is_table)
    values = values[rows] if len(rows) < len(values) else values
    x = layout.arrange(values, request.input_shape, request.flat_order)
    x = x.astype(np.float32, copy=False) if scale == 1 else np.divide(x, scale, dtype=np.float32)

    notes = [*raw.notes, *label_notes, _scaling_note(values, x, scale, clip)]
    if values.shape != x.shape:
        notes.append(f"Each example was rearranged from {values.shape[1:]} to {x.shape[1:]}.")
    if len(rows) < len(y):
        notes.append(f"A random {len(rows):,} of the {len(y):,} examples were audited.")
    return Holdout(
        source, x, y[rows], class_names, rows, raw.files, clip, scale, pixel_map, tuple(notes)
    )


def _read(source: str, request: Request) -> Raw:
    path = Path(source).expanduser()
    if source and path.is_dir():
        return read_folder(path, request)
    if source in datasets.NAMES:
        data = datasets.load(source)
        names = data.class_names if len(data.class_names) == request.classes else None
        return Raw(data.test.pixels, data.test.labels, (f"The test split of {source}.",), names)
    if path.is_file() and path.suffix.lower() in _READERS:
        return _READERS[path.suffix.lower()](path, request)
    problem = "is not a kind of file that lipjax reads" if path.is_file() else "does not exist"
    raise InputError(
        f"The data {source!r} {problem}. Give an .npz or .csv file, a folder of images with one "
        f"subfolder per class, or one of: {', '.join(datasets.NAMES)}."
    )


def _scale_and_clip(
    source: str, values: np.ndarray, request: Request, is_image: bool, is_table: bool
) -> tuple[float, tuple[float, float] | None]:
    low, high = float(values.min()), float(values.max())
    if not max(-low, high) <= np.finfo(np.float32).max.item():
        first = np.argwhere(~(np.abs(values) <= np.finfo(np.float32).max))[0, 0]
        raise InputError(
            f"{source} holds NaN or infinity, first in example {first}. Fill or remove those."
        )
    scale = request.scale or _guess_scale(source, values, low, high, request, is_image)
    clip = _UNIT if isinstance(request.clip, str) else request.clip
    ends = np.divide([low, high], scale, dtype=np.float32)
    if clip is None or (np.float32(clip[0]) <= ends[0] and ends[1] <= np.float32(clip[1])):
        return scale, clip
    if is_table and not is_image and request.clip == "auto":
        return scale, None
    raise InputError(
        f"The values in {source} span [{ends[0]:.7g}, {ends[1]:.7g}], outside the valid range "
        f"[{clip[0]:g}, {clip[1]:g}]. State the range with --clip LOW HIGH or --clip none, or "
        "divide the values with --scale. If they are normalised images, give the raw ones with "
        "--mean and --std, so that the radius is in pixel units."
    )


def _guess_scale(
    source: str, values: np.ndarray, low: float, high: float, request: Request, is_image: bool
) -> float:
    """255 for bytes of an image; 1 for anything that is not; else the user must say."""
    if isinstance(request.clip, tuple) and request.clip[1] > 1 and high <= request.clip[1]:
        return 1.0  # The stated range is that of the stored values.
    if low < 0 or not 1 < high <= 255 or not _is_whole(values):
        return 1.0
    if is_image or values.dtype == np.uint8:
        return 255.0
    if request.clip is None:
        return 1.0
    raise InputError(
        f"{source} holds whole numbers from {low:g} to {high:g}, and it is ambiguous whether they "
        "are pixels. Pass --scale 255 if the model takes them divided by 255, or --clip none if "
        "it takes them as they are."
    )


def _is_whole(values: np.ndarray) -> bool:
    blocks = np.array_split(values, 1 + values.size // 2**22)
    return values.dtype.kind != "f" or all((block == np.rint(block)).all() for block in blocks)


def _scaling_note(
    values: np.ndarray, x: np.ndarray, scale: float, clip: tuple[float, float] | None
) -> str:
    how = "were used as they are" if scale == 1 else f"were divided by {scale:g}"
    limits = "Attacks may use any value" if clip is None else "Attacks stay within [{:g}, {:g}]"
    return (
        f"Values ({values.dtype}) {how} and span [{x.min():.4g}, {x.max():.4g}]; radii are in "
        f"these units. {limits.format(*clip or ())}."
    )
