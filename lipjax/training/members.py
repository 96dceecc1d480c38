"""Turning trained models into the members of an ensemble."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import numpy as np

from lipjax.errors import InputError
from lipjax.execution import Model, predict
from lipjax.models import Network
from lipjax.models.ensembles import Pretrained, member_name


class Members(NamedTuple):
    """The members as `Bagging` and `Stacking` take them, and their variables as those keep them."""

    modules: tuple[Any, ...]
    variables: dict[str, dict[str, Any]]
    input_shape: tuple[int, ...] | None


def gather(members: Sequence[Model]) -> Members:
    """Nest the variables of lipjax's own networks, and keep any other model as it is."""
    if not isinstance(members, Sequence) or not members:
        raise InputError("members must be a list of one or more models.")
    modules: list[Any] = []
    variables: dict[str, dict[str, Any]] = {}
    for index, f in enumerate(members):
        if isinstance(f, nn.Module) or not callable(f):
            raise InputError(
                f"Member {index} is a {type(f).__name__}, not a trained model. For a Flax module, "
                "pass lipjax.models.bind(module, variables, input_shape)."
            )
        modules.append(f.module if isinstance(f, Network) else Pretrained(f))
        for kind, tree in f.variables.items() if isinstance(f, Network) else ():
            variables.setdefault(kind, {})[member_name(index)] = tree
    stated = (getattr(f, "input_shape", None) for f in members)
    # An ONNX model may leave a size free, which it states as None.
    shapes = {tuple(shape) for shape in stated if shape is not None and None not in shape}
    if len(shapes) > 1:
        raise InputError(f"The members take examples of different shapes: {sorted(shapes)}.")
    return Members(tuple(modules), variables, next(iter(shapes), None))


def outputs(members: Sequence[Model], x: np.ndarray) -> list[np.ndarray]:
    """Return each member's outputs on `x`, one row per example."""
    results = [predict(f, x).reshape(len(x), -1) for f in members]
    for index, result in enumerate(results):
        if not np.isfinite(result).all():
            raise InputError(f"Member {index} gives NaN or infinite outputs. Check its weights.")
    return results
