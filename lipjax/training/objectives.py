"""What training minimises: a function from a `Step` to one loss per example."""

import dataclasses
from collections.abc import Callable
from typing import Any

import optax
from jax import Array

from lipjax.execution import Model
from lipjax.models import Network


@dataclasses.dataclass(frozen=True)
class Step:
    """What an objective sees. Gradients reach the weights through `f` and through `model`.

    Attributes:
        f: the model with tuned kernels. Run batches through this.
        model: the plain model. Take bounds and weights (`model.params`) from this.
        x: this device's part of the batch, augmented.
        y: its labels.
        key: a random key for this step, the same on every device.
        keys: a key for each example, the same however the batch is cut among devices.
        progress: the fraction of all steps that are done, from 0 to just under 1.
        state: what the objective returned at the last step, or its `init` at the first.
    """

    f: Model
    model: Network
    x: Array
    y: Array
    key: Array
    keys: Array
    progress: Array
    state: Any


Objective = Callable[[Step], Any]
"""Returns losses of shape (examples,); add a penalty to each.

One with a method `init(model, x, key) -> state` returns `(losses, state)`, and its state is
checkpointed. Make it a pytree (`flax.struct.dataclass`), and its float fields can change with no
new compilation. If it has a `clip`, `train` refuses data outside that range.
"""


def cross_entropy(step: Step) -> Array:
    """Return `−log softmax(f(x))_y` for each example."""
    return optax.softmax_cross_entropy_with_integer_labels(step.f(step.x), step.y)
