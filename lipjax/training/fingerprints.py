"""Telling one run from another, so that none gets another's checkpoint or compiled step."""

import contextlib
import dataclasses
import dis
import functools
import hashlib
import inspect
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from lipjax.models.registry import architecture_fields

# Their code is not read: it changes from release to release, and not from run to run.
_LIBRARIES = {"flax", "jax", "jaxlib", "lipjax", "numpy", "optax"}
_DEEPEST = 64


def fingerprint(value: Any) -> str:
    """Return a digest that is the same in every process, and changes with any setting in `value`.

    A function counts by what it closes over, which is where an optax optimiser keeps its
    settings. A user's own also counts by its code and the globals that it reads.

    >>> import optax
    >>> [fingerprint(optax.sgd(0.1)) == fingerprint(optax.sgd(rate)) for rate in (0.1, 0.2)]
    [True, False]
    """
    return _digest(value, {}, 0).hex()[:16]


def _digest(value: Any, seen: dict[int, tuple[Any, bytes]], depth: int) -> bytes:
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, int | float | str | bytes):
        return hashlib.sha256(repr(value).encode()).digest()
    if id(value) not in seen:
        seen[id(value)] = value, b""  # Ends cycles, and keeps the id from being reused.
        digest = hashlib.sha256()
        if isinstance(value, np.ndarray | jax.Array) and not isinstance(value, jax.core.Tracer):
            is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
            array = np.asarray(jax.random.key_data(value) if is_key else value, order="C")
            digest.update(f"{array.dtype}{array.shape}".encode())
            digest.update(array.reshape(-1).view(np.uint8).data if array.dtype != object else b"")
        elif depth < _DEEPEST:
            for part in [getattr(value, "__name__", type(value).__name__), *_parts(value)]:
                digest.update(_digest(part, seen, depth + 1))
        seen[id(value)] = value, digest.digest()
    return seen[id(value)][1]


def _parts(value: Any) -> list[Any]:
    if isinstance(value, tuple | list):
        return list(value)
    if isinstance(value, Mapping):
        return sorted(value.items(), key=lambda item: str(item[0]))
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, nn.Module):
        return [architecture_fields(value)]
    if inspect.isclass(value) or inspect.ismodule(value):
        return []
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    if inspect.ismethod(value):
        return [value.__self__]
    if inspect.isfunction(value):
        return list(_function_parts(value))
    if inspect.iscode(value):
        return [value.co_code, value.co_consts, value.co_names]
    if type(value).__module__.startswith("jax"):  # Such as a jitted function.
        return [getattr(value, "__wrapped__", None)]
    return [getattr(value, "__dict__", None)]


def _function_parts(function: FunctionType) -> Iterator[Any]:
    yield from (function.__defaults__, function.__kwdefaults__)
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # A variable that is not yet assigned.
            yield cell.cell_contents
    if (function.__module__ or "").partition(".")[0] not in _LIBRARIES:
        yield function.__code__
        yield [function.__globals__.get(name) for name in _names(function.__code__)]


def _names(code: CodeType) -> Iterator[str]:
    """Yield the global names that `code` and the functions inside it read."""
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names(inner)
