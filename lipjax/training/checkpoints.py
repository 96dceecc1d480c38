"""Checkpoints: one safetensors file with the weights, the architecture and a format version."""

import dataclasses
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

import flax.errors
import flax.linen as nn
import jax
import numpy as np
import safetensors
import safetensors.numpy
from flax import traverse_util

from lipjax.errors import InputError
from lipjax.execution import devices
from lipjax.files import atomic_path
from lipjax.models import Network, bind, registry
from lipjax.models.networks import output_shape

FORMAT_VERSION = 1
File = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """What a file holds.

    Attributes:
        variables: the model's weights.
        header: `architecture`, `input_shape` and, if `train` wrote it, `run`.
        state: the arrays that an unfinished run needs besides, in the order of its pytree.
    """

    variables: Mapping[str, Any]
    header: Mapping[str, Any]
    state: Sequence[np.ndarray] = ()


def save(path: File, model: Network, input_shape: Sequence[int] | None = None) -> None:
    """Write `model` so that `lipjax.load(path)` gives it back, whole or not at all.

    `input_shape` is needed only where the model does not know its own.
    """
    if not isinstance(model, Network):
        raise InputError(
            f"Cannot save a {type(model).__name__}: its architecture is unknown. For a Flax "
            "module, save lipjax.models.bind(module, variables, input_shape)."
        )
    architecture, shape = registry.describe(model.module), input_shape or model.input_shape
    if shape is None:
        raise InputError("This model does not know the shape of one example. Pass input_shape.")
    header = {"architecture": architecture, "input_shape": list(shape)}
    write(path, Checkpoint(model.variables, header))


def restore(path: File, module: nn.Module | None = None) -> Network:
    """Return the model in a checkpoint. `module` stands in for an architecture that it lacks."""
    saved = read(path)
    if module is None and saved.header.get("architecture") is None:
        raise InputError(
            f"'{path}' holds the weights of a module that was not registered. "
            "Pass that module: lipjax.load(path, module=...)."
        )
    try:
        module = registry.build(saved.header["architecture"]) if module is None else module
        model = bind(module, on_device(saved.variables), saved.header["input_shape"])
        output_shape(model, model.input_shape)  # Flax checks the name and shape of each weight.
    except (flax.errors.FlaxError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"Cannot rebuild the model in '{path}'. {error}") from error
    return model


def check_path(path: File) -> None:
    """Refuse a name under which `lipjax.load` would not find a checkpoint."""
    if not os.fspath(path).lower().endswith(".safetensors") or os.path.isdir(path):
        raise InputError(f"A checkpoint is a file whose name ends in .safetensors, not '{path}'.")


def write(path: File, checkpoint: Checkpoint) -> None:
    """Write a checkpoint atomically. Of several hosts, only the first does."""
    check_path(path)
    state = {str(i): array for i, array in enumerate(checkpoint.state)}
    tree = devices.fetch({"variables": checkpoint.variables, "state": state})
    if not devices.is_writer():
        return
    # safetensors copies raw memory, which would scramble a transposed array.
    arrays = {
        name: np.asarray(array, order="C")
        for name, array in traverse_util.flatten_dict(tree, sep="/").items()
    }
    header = json.dumps({"format_version": FORMAT_VERSION, **checkpoint.header})
    with atomic_path(os.path.expanduser(path)) as temporary:
        temporary.write_bytes(safetensors.numpy.save(arrays, {"lipjax": header}))


def read(path: File) -> Checkpoint:
    """Read a checkpoint of this or an earlier format version."""
    try:
        with safetensors.safe_open(os.path.expanduser(path), "numpy") as file:
            header = _header(path, file.metadata() or {})
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, OSError, json.JSONDecodeError) as error:
        raise InputError(
            f"Cannot read the checkpoint '{path}' ({error}). It is missing, cut short or damaged: "
            "copy it again, or delete it to train afresh."
        ) from error
    tree = traverse_util.unflatten_dict(arrays, sep="/")
    state = tree.get("state", {})
    return Checkpoint(tree.get("variables", {}), header, [state[i] for i in sorted(state, key=int)])


def on_device(variables: Mapping[str, Any]) -> Mapping[str, Any]:
    """Move weights to the default device. Float64 stays on the host, where it is not rounded."""
    return jax.tree.map(lambda a: a if a.dtype == np.float64 else jax.device_put(a), variables)


def _header(path: File, metadata: Mapping[str, str]) -> dict[str, Any]:
    header = json.loads(metadata.get("lipjax", "{}"))
    version = header.get("format_version") if isinstance(header, dict) else None
    if not isinstance(version, int):
        raise InputError(
            f"'{path}' holds weights but is no lipjax checkpoint, so their architecture is "
            "unknown. Export the model to ONNX, or write it with lipjax.training.save."
        )
    if version > FORMAT_VERSION:
        raise InputError(
            f"'{path}' has format version {version}, and this lipjax reads up to "
            f"{FORMAT_VERSION}. Upgrade lipjax."
        )
    return header
