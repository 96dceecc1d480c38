"""What training minimises: a function from a `Step` to one loss per example."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax import Array

from lipjax.attacks import perturb
from lipjax.checks import Clip, check_count, check_norm, check_radius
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


@struct.dataclass
class Adversarial:
    """Adversarial training (Madry et al. 2018): cross-entropy at PGD's points near the batch.

    Attributes:
        eps: the attack's radius.
        norm: 1, 2 or `math.inf`.
        steps: PGD's steps, from a random start.
        clip: the valid range of the inputs, or None.
        warm_up: the fraction of training over which the radius grows from 0 to `eps`.

    >>> from lipjax import models, training
    >>> x, y = jnp.array([[0.0], [1.0]]), jnp.array([0, 1])
    >>> options = {"epochs": 60, "learning_rate": 0.3, "progress": False}
    >>> f = training.train(models.MLP(classes=2), x, y, objective=Adversarial(0.3), **options)
    >>> f(jnp.array([[0.3], [0.7]])).argmax(1).tolist()
    [0, 1]
    """

    eps: float
    norm: float = struct.field(pytree_node=False, default=math.inf)
    steps: int = struct.field(pytree_node=False, default=7)
    clip: Clip = struct.field(pytree_node=False, default=(0, 1))
    warm_up: float = 0.2

    def __post_init__(self) -> None:
        check_norm(self.norm, searchable=True)
        check_count("steps", self.steps)
        if isinstance(self.eps, int | float | np.generic):  # Inside the step it is a tracer.
            check_radius(self.eps)

    def __call__(self, step: Step) -> Array:
        share = jnp.where(step.progress < self.warm_up, step.progress / self.warm_up, 1)
        x = perturb(
            jax.lax.stop_gradient(step.model),
            step.x,
            step.y,
            eps=share * self.eps,
            norm=self.norm,
            steps=self.steps,
            key=step.keys,
            clip=self.clip,
        )
        return cross_entropy(dataclasses.replace(step, x=x))
