"""Configs: finding the file, choosing a preset and applying `--config.key=value`."""

import ast
import runpy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from flax import traverse_util
from ml_collections import ConfigDict

from lipjax.errors import InputError

DEFAULT_PRESET = "quick"
_SHIPPED = Path(__file__).parents[2] / "configs"
_KINDS = {bool: "True or False", int: "a whole number", float: "a number", tuple: "a list"}


def preset_config(
    defaults: Mapping[str, Any], presets: Mapping[str, Mapping[str, Any]], preset: str
) -> ConfigDict:
    """Return `defaults` with a preset's changes, whose keys may be dotted paths."""
    if preset not in presets:
        raise InputError(f"Unknown preset {preset!r}. The presets are: {', '.join(presets)}.")
    config = ConfigDict(dict(defaults))
    for key, value in presets[preset].items():
        _current(config, key)
        config.update_from_flattened_dict({key: value})
    return config.lock()


def read_config(argument: str | None, name: str) -> tuple[ConfigDict, str]:
    """Return the config that `FILE[:PRESET]`, or a preset alone, names, and a label for it."""
    argument = argument or ""
    file, _, preset = (argument + ":" * argument.endswith(".py")).rpartition(":")
    path = Path(file).expanduser() if file else _SHIPPED / f"{name}.py"
    if not path.exists() and path.parent == Path("configs"):  # Installed, outside a checkout.
        path = _SHIPPED / path.name
    if not path.is_file():
        shipped = ", ".join(f"configs/{found.name}" for found in sorted(_SHIPPED.glob("*.py")))
        raise InputError(f"There is no config file '{file}'. These come with lipjax: {shipped}.")
    get_config = runpy.run_path(str(path)).get("get_config")
    if get_config is None:
        raise InputError(f"The config file '{path}' must define get_config(preset).")
    preset = preset or DEFAULT_PRESET
    return get_config(preset), f"{path.stem}-{preset}"


def override(config: ConfigDict, arguments: Sequence[str]) -> None:
    """Apply `--config.key=value` and `--config.key value`. A value takes its key's type."""
    remaining = iter(arguments)
    for argument in remaining:
        if not argument.startswith("--config."):
            raise InputError(f"Unknown argument {argument!r}. Use --help to list the options.")
        key, equals, text = argument.removeprefix("--config.").partition("=")
        old = _current(config, key)
        given = text if equals else next(remaining, None)
        if given is None:
            raise InputError(f"{argument} needs a value, as in {argument}={old!r}.")
        with config.ignore_type():
            config.update_from_flattened_dict({key: _parse(key, given, old)})


def flatten(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a nested dictionary's values by dotted path."""
    return traverse_util.flatten_dict(dict(config), sep=".")


def _current(config: ConfigDict, key: str) -> Any:
    values = flatten(config.to_dict())
    if key not in values:
        raise InputError(f"Unknown config key {key!r}. The keys are: {', '.join(sorted(values))}.")
    return values[key]


def _parse(key: str, text: str, old: Any) -> Any:
    if isinstance(old, str):
        return text
    if isinstance(old, tuple) and old and isinstance(old[0], str):  # Quotes are optional.
        return tuple(filter(None, (part.strip(" '\"") for part in text.strip("()[]").split(","))))
    words = {"true": True, "false": False, "none": None, "inf": float("inf")}
    try:
        value = words[text.lower()] if text.lower() in words else ast.literal_eval(text)
    except (ValueError, SyntaxError):
        value = text
    try:
        return _like(old, value)
    except TypeError:
        kind = _KINDS.get(type(old), type(old).__name__)
        raise InputError(f"{key} must be {kind}, such as {old!r}; got {text!r}.") from None


def _like(old: Any, value: Any) -> Any:
    if isinstance(old, tuple):
        items = tuple(value) if isinstance(value, tuple | list) else (value,)
        return tuple(_like(old[0], item) for item in items) if old else items
    if type(old) is float and type(value) is int:
        return float(value)
    if old is not None and type(value) is not type(old):
        raise TypeError
    return value
