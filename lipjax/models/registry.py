"""Architectures as JSON and back. A name from a file is only ever looked up in a table."""

import dataclasses
import functools
import importlib
import pkgutil
from pathlib import Path
from typing import Any, TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from lipjax.errors import InputError

Named = TypeVar("Named")

_ACTIVATIONS = ("relu", "leaky_relu", "elu", "selu", "gelu", "silu", "sigmoid", "softplus", "tanh")
_REGISTERED: dict[str, Any] = {}


def register(item: Named) -> Named:
    """Let checkpoints name a module class, or a function that a module holds, of your own.

    Use it as a decorator. Everything in `lipjax.models` is known without it.
    """
    name = item.__name__  # type: ignore[attr-defined]
    if _built_in().get(name, item) is not item:
        raise InputError(f"lipjax has its own {name}. Give yours another name.")
    _REGISTERED[name] = item
    return item


def architecture_fields(module: nn.Module) -> dict[str, Any]:
    """Return the arguments that made `module`, less those that place it in a parent."""
    names = [field.name for field in dataclasses.fields(module) if field.init]
    return {name: vars(module)[name] for name in names if name not in ("parent", "name")}


def describe(value: Any) -> Any:
    """Return a module, or one of its fields, in a form that `json` can write.

    >>> from lipjax.models import MLP
    >>> describe(MLP(hidden=(8,), classes=2))["fields"]
    {'hidden': [8], 'classes': 2, 'activation': {'function': 'relu'}}
    """
    if isinstance(value, nn.Module):
        fields = {name: describe(item) for name, item in _stated_fields(value).items()}
        return {"module": _name_of(type(value)), "fields": fields}
    if isinstance(value, tuple | list):
        return [describe(item) for item in value]
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, int | float | str):
        return value
    return {"function": _name_of(value)}


def build(description: Any) -> Any:
    """Undo `describe`."""
    if isinstance(description, list):
        return tuple(map(build, description))
    if not isinstance(description, dict):
        return description
    if "function" in description:
        return _named(description["function"])
    kind = _named(description["module"])
    if not _is_module_class(kind):
        raise InputError(f"{description['module']!r} is not a module.")
    return kind(**{name: build(item) for name, item in description["fields"].items()})


def _stated_fields(module: nn.Module) -> dict[str, Any]:
    """Leave out defaults that have no name (initialisers), and Flax's, which it may rename."""
    defaults = {field.name: field.default for field in dataclasses.fields(module)}
    stock = type(module).__module__.startswith("flax.")

    def implied(name: str, value: Any) -> bool:
        return value is defaults[name] and (stock or (callable(value) and not _find(value)))

    return {k: v for k, v in architecture_fields(module).items() if not implied(k, v)}


def _find(item: Any) -> str | None:
    return next((name for name, known in _known().items() if known is item), None)


def _name_of(item: Any) -> str:
    if name := _find(item):
        return name
    shown = getattr(item, "__name__", None) or type(item).__name__
    raise InputError(
        f"The architecture holds {shown!r}, which a checkpoint cannot name. Decorate your own "
        "modules and functions with lipjax.models.register; give an ensemble members from "
        "lipjax.training.train or lipjax.models.bind."
    )


def _named(name: str) -> Any:
    if name not in _known():
        raise InputError(
            f"The architecture names {name!r}, which this lipjax does not know. If it is your "
            "own, decorate it with lipjax.models.register before loading; else upgrade lipjax."
        )
    return _known()[name]


def _known() -> dict[str, Any]:
    return {**_built_in(), **_REGISTERED}


def _is_module_class(item: Any) -> bool:
    return isinstance(item, type) and issubclass(item, nn.Module)


@functools.cache
def _built_in() -> dict[str, Any]:
    """Every module class in this package, three stock layers and the usual activations."""
    table: dict[str, Any] = {name: getattr(jax.nn, name) for name in _ACTIVATIONS}
    table |= {"abs": jnp.abs, "Dense": nn.Dense, "Conv": nn.Conv, "Sequential": nn.Sequential}
    for found in pkgutil.iter_modules([str(Path(__file__).parent)], f"{__package__}."):
        for name, item in vars(importlib.import_module(found.name)).items():
            if _is_module_class(item) and item.__module__ == found.name:
                table[name] = item
    return table
