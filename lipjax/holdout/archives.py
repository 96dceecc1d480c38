"""NumPy's .npz files."""

import re
import zipfile
import zlib
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from lipjax.errors import InputError
from lipjax.holdout.request import Raw, Request, check_size, listed

_INPUTS = ("x", "xs", "images", "image", "imgs", "inputs", "input", "features", "data")
_LABELS = ("y", "ys", "labels", "label", "targets", "target")
_SPLITS = ("test", "holdout", "", "val", "valid", "validation")  # In order of preference.
_NAMES = ("class_names", "classes", "target_names", "label_names")


def read_npz(path: Path, request: Request) -> Raw:
    """Read the inputs and labels, and no other array. Nothing is ever unpickled."""
    try:
        with zipfile.ZipFile(path) as archive:
            headers = {
                name.removesuffix(".npy"): _header(archive, name)
                for name in archive.namelist()
                if name.endswith(".npy")
            }
            keys = _choose(path, {key: shape for key, (shape, _) in headers.items()}, request)
            for key in keys:
                _check_header(f"Array {key!r} of {path}", *headers[key])
            values, labels = (_array(archive, key) for key in keys)
            names = [
                _array(archive, key).astype(str).tolist()
                for key, (shape, dtype) in headers.items()
                if key in _NAMES and shape == (request.classes,) and dtype.kind in "US"
            ]
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise InputError(
            f"{path} is damaged or is not an .npz file ({error}). "
            "Write it with numpy.savez(path, x=inputs, y=labels)."
        ) from error
    note = f"Inputs are the array {keys[0]!r} and labels are {keys[1]!r}."
    return Raw(values, labels, (note,), class_names=names[0] if names else None)


def _header(archive: zipfile.ZipFile, name: str) -> tuple[tuple[int, ...], np.dtype]:
    with archive.open(name) as file:
        is_first_version = npy.read_magic(file) == (1, 0)
        read = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, _, dtype = read(file)
    return shape, dtype


def _check_header(what: str, shape: tuple[int, ...], dtype: np.dtype) -> None:
    if dtype.hasobject:
        raise InputError(
            f"{what} holds pickled Python objects, which are never loaded. Save it as an array of "
            "numbers (all examples of one shape) or of strings."
        )
    if not shape:
        raise InputError(f"{what} is a single value. It needs one row per example.")
    check_size(shape, what, "Save a part of it.")


def _array(archive: zipfile.ZipFile, key: str) -> np.ndarray:
    with archive.open(f"{key}.npy") as file:
        return npy.read_array(file, allow_pickle=False)


def _choose(path: Path, shapes: dict[str, tuple[int, ...]], request: Request) -> list[str]:
    found = f"{path} holds the arrays: {listed(list(shapes)) or 'none'}."
    if request.keys:
        if missing := [key for key in request.keys if key not in shapes]:
            raise InputError(f"There is no array {missing[0]!r}. {found}")
        return list(request.keys)
    for split in _SPLITS:
        inputs, labels = (
            [key for key in shapes if _is_called(key, words, split)] for words in (_INPUTS, _LABELS)
        )
        if len(inputs) == len(labels) == 1:
            return inputs + labels
        if inputs and labels:
            break
    if len(shapes) == 2:  # Such as arr_0 and arr_1: the inputs are the ones that fit the model.
        fit = [key for key in shapes if np.prod(shapes[key][1:]) == np.prod(request.input_shape)]
        if len(fit) == 1:
            return fit + [key for key in shapes if key not in fit]
    raise InputError(f"{found} Say which are the inputs and the labels: --keys INPUTS LABELS.")


def _is_called(key: str, words: tuple[str, ...], split: str) -> bool:
    plain = re.sub(r"[\W_]", "", key.lower())
    return any(plain in (word + split, split + word) for word in words)
