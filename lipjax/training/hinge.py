"""The multi-class support vector machine's objective."""

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from lipjax.training.objectives import Step
from lipjax.training.settings import check_setting


@struct.dataclass
class CrammerSinger:
    """The hinge `max(0, 1 − (f_y − max_{j≠y} f_j))`, plus `λ/2 · ‖W‖²` over all but the biases.

    On `MLP()`, which is linear, this trains the SVM of Crammer and Singer (2001).

    Attributes:
        weight: λ.

    >>> from lipjax import models, training
    >>> x, y = jnp.array([[-1.0], [1.0]]), jnp.array([0, 1])
    >>> options = {"epochs": 300, "learning_rate": 0.05, "progress": False}
    >>> f = training.train(models.MLP(classes=2), x, y, objective=CrammerSinger(0.5), **options)
    >>> [round(w, 1) for w in f.params["Dense_0"]["kernel"][0].tolist()]
    [-0.5, 0.5]
    """

    weight: float = 0.0

    def __post_init__(self) -> None:
        check_setting(self, "weight")

    def __call__(self, step: Step) -> Array:
        kernels = [leaf for leaf in jax.tree.leaves(step.model.params) if leaf.ndim > 1]
        squares = sum(jnp.square(kernel).sum() for kernel in kernels)
        hinges = optax.losses.multiclass_hinge_loss(step.f(step.x), step.y)
        return hinges + self.weight / 2 * squares
