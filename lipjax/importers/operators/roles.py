"""What the annotations of a converter mean.

A converter takes an operator's inputs by position and its attributes by their ONNX names, so
its signature states what it honours. Inputs that were attributes in older opsets are one
parameter. Defaults come from the ONNX schema, so only attributes that some opset lacks have one
here. Three more keywords are filled in for a converter that names them: `xp` (NumPy when the
node is folded, otherwise `jax.numpy`), `opset`, and `outputs` (how many the node declares).
"""

from collections.abc import Collection
from typing import Annotated, Any

import numpy as np

from lipjax.errors import InputError

Array = Any
"""A NumPy or JAX array, traced or not."""

Known = Annotated[Any, "known"]
"""An input whose value is needed while tracing. Whatever computes it is folded in NumPy."""

Like = Annotated[Any, "like"]
"""An input of which only the shape and the type are read."""


def one_of(name: str, value: Any, supported: Collection[Any]) -> None:
    """Refuse a setting that a converter cannot honour."""
    if value not in supported:
        choices = " or ".join(map(repr, supported))
        raise InputError(f"{name}={value!r} is not supported, only {choices}")


def inference_only(training: Any) -> None:
    if training:
        raise InputError(
            "it was exported in training mode. Export it again for inference (model.eval())"
        )


def integers(values: Any) -> tuple[int, ...]:
    """Return an attribute or a known input as Python integers; () if it is absent."""
    return () if values is None else tuple(map(int, values if np.ndim(values) else [values]))
