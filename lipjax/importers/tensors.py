"""ONNX tensors as NumPy arrays, and the types that they are computed in."""

import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from lipjax.errors import InputError
from lipjax.importers import limits

_TYPES = {"FLOAT", "DOUBLE", "FLOAT16", "BFLOAT16", "BOOL"} | {
    f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)
}


def numpy_type(code: int) -> np.dtype:
    """Return the NumPy type for an ONNX element type."""
    name = onnx.TensorProto.DataType.Name(code)
    if name not in _TYPES:
        raise InputError(f"the element type {name} is not supported")
    return (
        np.dtype(jnp.bfloat16) if name == "BFLOAT16" else onnx.helper.tensor_dtype_to_np_dtype(code)
    )


def is_float(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def widened(dtype: Any) -> np.dtype:
    """Return float32 for a half-precision type, whose every value it holds; else `dtype`."""
    return np.dtype(np.float32 if is_float(dtype) and np.dtype(dtype).itemsize < 4 else dtype)


def without_rounding(name: str, array: np.ndarray) -> np.ndarray:
    """Return `array` in the type that JAX gives it, unless that would change its values."""
    with np.errstate(over="ignore"):
        held = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
    if held.dtype != array.dtype and not np.array_equal(held, array, equal_nan=True):
        raise InputError(
            f"'{name}' holds {array.dtype} values that JAX would round to {held.dtype}, and a "
            "proof would then be about another model. Set JAX_ENABLE_X64=1 in the environment, "
            "or export the model in float32"
        )
    return held


def read_tensors(tensors: Mapping[str, onnx.TensorProto], folder: Path) -> dict[str, np.ndarray]:
    """Return the values of `tensors`, whose external files must lie inside `folder`."""
    total = sum(map(_byte_count, tensors.values()))
    if total > limits.WEIGHT_BYTES:
        raise InputError(
            f"its weights take {total:,} bytes, past the limit of {limits.WEIGHT_BYTES:,}"
        )
    arrays = {name: _read(name, tensor, folder) for name, tensor in tensors.items()}
    return {name: a.astype(widened(a.dtype), copy=False) for name, a in arrays.items()}


def external_files(tensors: Collection[onnx.TensorProto], folder: Path) -> list[Path]:
    """Return the files that hold those of `tensors` that are stored outside the model's own."""
    return sorted({_locate(tensor, folder) for tensor in tensors if uses_external_data(tensor)})


def _byte_count(tensor: onnx.TensorProto) -> int:
    if any(size < 0 for size in tensor.dims):
        raise InputError(f"'{tensor.name}' has a negative size, so the file is damaged")
    return math.prod(tensor.dims) * numpy_type(tensor.data_type).itemsize


def _read(name: str, tensor: onnx.TensorProto, folder: Path) -> np.ndarray:
    dtype = numpy_type(tensor.data_type)
    if not uses_external_data(tensor):
        return onnx.numpy_helper.to_array(tensor).astype(dtype, copy=False)
    file, entry, size = _locate(tensor, folder), ExternalDataInfo(tensor), _byte_count(tensor)
    offset = entry.offset or 0
    if entry.length not in (None, size) or offset + size > file.stat().st_size:
        raise InputError(
            f"the weights file '{entry.location}' does not hold the {size:,} bytes of '{name}': "
            "it is cut short or belongs to another model. Copy or export both files again"
        )
    return np.fromfile(file, dtype, size // dtype.itemsize, offset=offset).reshape(tensor.dims)


def _locate(tensor: onnx.TensorProto, folder: Path) -> Path:
    location = ExternalDataInfo(tensor).location
    file = (folder / location).resolve()  # Links are followed before the test.
    if not file.is_relative_to(folder.resolve()):
        raise InputError(
            f"the weights file {location!r} lies, or links to a file, outside the model's "
            "folder. Copy the file itself next to the model"
        )
    if not file.is_file():
        raise InputError(
            f"the weights file {location!r} is missing. It was written together with the model: "
            "put it in the same folder, under that name"
        )
    return file
