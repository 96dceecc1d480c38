"""Training on the points that an attack finds."""

import dataclasses
import math
import numbers

import jax
from flax import struct
from jax import Array

from lipjax.attacks import perturb
from lipjax.checks import Clip, check_count, check_norm, check_radius
from lipjax.training.objectives import Step, cross_entropy
from lipjax.training.settings import check_setting, warmed_up


@struct.dataclass
class Adversarial:
    """Adversarial training (Madry et al. 2018): cross-entropy at PGD's points near the batch.

    Attributes:
        eps: the attack's radius.
        norm: 1, 2 or `math.inf`.
        steps: PGD's steps, from a random start.
        clip: the valid range of the inputs, or None.
        warm_up: the fraction of training over which the radius grows from 0 to `eps`.

    >>> import numpy as np
    >>> from lipjax import models, training
    >>> x, y = np.array([[0.0], [1.0]]), np.array([0, 1])
    >>> options = {"epochs": 60, "learning_rate": 0.3, "progress": False}
    >>> f = training.train(models.MLP(classes=2), x, y, objective=Adversarial(0.3), **options)
    >>> f(np.array([[0.3], [0.7]])).argmax(1).tolist()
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
        if isinstance(self.eps, numbers.Real):  # Inside the step it is a tracer.
            check_radius(self.eps)
        check_setting(self, "eps")
        check_setting(self, "warm_up", most=1)

    def __call__(self, step: Step) -> Array:
        x = perturb(
            jax.lax.stop_gradient(step.model),
            step.x,
            step.y,
            eps=warmed_up(self.eps, self.warm_up, step),
            norm=self.norm,
            steps=self.steps,
            key=step.keys,
            clip=self.clip,
        )
        return cross_entropy(dataclasses.replace(step, x=x))
