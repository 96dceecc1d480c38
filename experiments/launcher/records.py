"""The work directory's JSON files, and its claim by one config."""

import hashlib
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from experiments.launcher.settings import flatten
from lipjax.errors import InputError
from lipjax.execution import devices
from lipjax.files import atomic_path

FORMAT_VERSION = 1


def plain(value: Any) -> Any:
    """Return `value` as strict JSON holds it: lists, Python numbers, "inf" and null for NaN."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if hasattr(value, "__array__"):
        return plain(np.asarray(value).tolist())
    if isinstance(value, tuple | list):
        return [plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value


def write_text(path: Path, text: str) -> None:
    """Write a file atomically, from the one host that writes."""
    if devices.is_writer():
        with atomic_path(path) as temporary:
            temporary.write_text(text, encoding="utf-8", newline="")


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    versioned = {"format_version": FORMAT_VERSION, **plain(content)}
    write_text(path, json.dumps(versioned, indent=1) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
        newer = content["format_version"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"'{path}' is damaged, or not the launcher's. Delete it, or choose another --workdir."
        ) from error
    if newer:
        raise InputError(f"A newer lipjax wrote '{path}'. Upgrade, or choose another --workdir.")
    return content


def default_workdir(experiment: str, label: str, config: Mapping[str, Any]) -> Path:
    """Return a folder that no other experiment or config gets."""
    digest = hashlib.sha256(json.dumps([experiment, plain(config)], sort_keys=True).encode())
    return Path("runs") / f"{label}-{digest.hexdigest()[:10]}"


def claim(workdir: Path, experiment: str, config: Mapping[str, Any]) -> None:
    """Mark `workdir` as this config's, unless it holds the work of another."""
    path, ours = workdir / "config.json", {"experiment": experiment, "config": plain(config)}
    remedy = "Choose another --workdir, or leave it out for a folder named after the config."
    if workdir.is_file():
        raise InputError(f"The work directory '{workdir}' is a file. {remedy}")
    # Listed before config.json is looked for: another process may be claiming it just now.
    outputs = ("results.*", "*.safetensors", "*.png", "cells")
    present = [found.name for pattern in outputs for found in workdir.glob(pattern)]
    if not path.exists():
        if present:
            raise InputError(f"'{workdir}' holds files of unknown origin ({present[0]}). {remedy}")
        write_json(path, ours)
        return
    theirs = read_json(path)
    old, new = (flatten({"experiment": c["experiment"], **c["config"]}) for c in (theirs, ours))
    changes = [
        f"{key} was {old.get(key)!r}, is now {new.get(key)!r}"
        for key in old | new
        if old.get(key) != new.get(key)
    ]
    if changes:
        raise InputError(f"'{workdir}' holds another config's work: {'; '.join(changes)}. {remedy}")
