"""Telling one training run from another, so that a checkpoint resumes only its own."""

import dataclasses
import functools
import hashlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from lipjax.models.ensembles import Pretrained
from lipjax.models.registry import architecture_fields


def fingerprint(value: Any) -> str:
    """Return a digest that is the same in every process, and changes with any setting in `value`.

    A function counts by its name, its defaults, the numbers in its code and what it closes over,
    which is where an optax optimiser keeps its settings.

    >>> import optax
    >>> [fingerprint(optax.sgd(0.1)) == fingerprint(optax.sgd(rate)) for rate in (0.1, 0.2)]
    [True, False]
    """
    digest = hashlib.sha256()
    for piece in _pieces(value, ()):
        digest.update(piece.encode() + b"\0" if isinstance(piece, str) else piece)
    return digest.hexdigest()[:16]


def _pieces(value: Any, above: tuple[int, ...]) -> Iterator[Any]:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    if value is None or isinstance(value, int | float | str):
        yield repr(value)
    elif isinstance(value, np.ndarray | jax.Array):
        yield f"{value.dtype}{value.shape}"
        yield np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
    elif id(value) not in above:  # A function may close over itself.
        yield getattr(value, "__name__", type(value).__name__)
        for part in _parts(value):
            yield from _pieces(part, (*above, id(value)))
        yield "end"


def _parts(value: Any) -> list[Any]:
    if isinstance(value, tuple | list):
        return list(value)
    if isinstance(value, Mapping):
        return sorted(value.items(), key=lambda item: str(item[0]))
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, nn.Module):
        return [architecture_fields(value)]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, Pretrained):
        return [value.function]
    if inspect.ismethod(value):
        return [value.__self__]
    if inspect.isfunction(value):
        numbers = [item for item in value.__code__.co_consts if isinstance(item, int | float)]
        captured = [cell.cell_contents for cell in value.__closure__ or ()]
        return [value.__defaults__, value.__kwdefaults__, numbers, captured]
    return []
