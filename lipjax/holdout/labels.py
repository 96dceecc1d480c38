"""Labels as numbers, a column, one-hot rows or names, turned into the model's class numbers."""

import contextlib
import unicodedata
from collections.abc import Sequence

import numpy as np

from lipjax.errors import InputError
from lipjax.holdout.request import listed


def number_labels(
    labels: np.ndarray, classes: int, names: Sequence[str] | None
) -> tuple[np.ndarray, tuple[str, ...], list[str]]:
    """Return the class numbers, the name of each class, and notes on what was assumed."""
    if names is not None and len(names) != classes:
        raise InputError(
            f"The model has {classes} classes, but {len(names)} are named ({listed(names)}). "
            "List one name for each with --classes."
        )
    if labels.ndim == 0 or labels.dtype.kind not in "biufUS":
        raise InputError(f"Labels must be numbers or names, not {labels.dtype} {labels.shape}.")
    numbered = tuple(names or map(str, range(classes)))
    if labels.ndim == 2 and min(labels.shape) > 1:
        return _from_one_hot(labels, classes), numbered, []
    distinct, inverse = np.unique(labels.ravel(), return_inverse=True)
    found = [_spelling(label) for label in distinct.tolist()]
    notes = []
    if names is not None and set(found) <= set(map(_spelling, names)):
        order = list(map(_spelling, names))
    elif set(found) <= set(order := list(map(str, range(classes)))):
        pass
    elif names is None and len(set(found)) == classes and not any(map(_is_number, found)):
        numbered = tuple(order := sorted(set(found)))
        notes = [f"Classes are taken in sorted order ({listed(order)}); --classes sets another."]
    else:
        raise InputError(_unmatched(found, classes, names))
    number = {name: i for i, name in enumerate(order)}
    return np.array([number[name] for name in found], np.int32)[inverse], numbered, notes


def is_one_hot(rows: np.ndarray) -> bool:
    """Say whether each row holds a single 1 among zeros."""
    return bool((((rows == 0) | (rows == 1)).all(1) & ((rows == 1).sum(1) == 1)).all())


def _from_one_hot(labels: np.ndarray, classes: int) -> np.ndarray:
    if labels.shape[1] != classes or not is_one_hot(labels):
        raise InputError(
            f"The labels have shape {labels.shape} but are not one-hot over the model's {classes} "
            "classes. Give one class number per example."
        )
    return labels.argmax(1).astype(np.int32)


def _spelling(label: object) -> str:
    """One spelling for 3, 3.0, "03" and " 3 "."""
    text = label.decode(errors="replace") if isinstance(label, bytes) else str(label)
    text = unicodedata.normalize("NFC", text.strip())  # macOS decomposes accents in file names.
    text = {"false": "0", "true": "1"}.get(text.lower(), text)
    with contextlib.suppress(ValueError):
        if "_" not in text and float(text).is_integer():
            return str(int(float(text)))
    return text


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def _unmatched(found: list[str], classes: int, names: Sequence[str] | None) -> str:
    if names is not None:
        known = set(map(_spelling, names))
        strange = [name for name in found if name not in known]
        return f"The labels {listed(strange)} are not among the classes {listed(names)}."
    return (
        f"The labels are {listed(found)} ({len(found)} kinds), but the model has {classes} "
        f"classes. Number them from 0 to {classes - 1}, or list the label of each of the model's "
        "outputs, in order, with --classes."
    )
