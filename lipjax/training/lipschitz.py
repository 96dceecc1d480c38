"""Objectives that keep a model's Lipschitz bound small: the penalty, and margin training."""

import math

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from lipjax import bounds
from lipjax.bounds import logs
from lipjax.bounds.penalties import State
from lipjax.checks import check_norm
from lipjax.models import Network
from lipjax.training.objectives import Step
from lipjax.training.settings import check_setting, warmed_up


class WarmStarted:
    """An objective that carries each layer's singular vector from step to step."""

    norm: float

    def init(self, model: Network, x: Array, key: Array) -> State:
        return bounds.warm_start(model, x, self.norm)


@struct.dataclass
class LipschitzPenalty(WarmStarted):
    """Eq. 15 of the OVANet paper, with its weight: cross-entropy + `λ · Π‖W_l‖_p`.

    The product is that of `lipjax.penalty`: convolutions count as the operators that they are,
    and an OVANet's sub-networks join by Eq. 14.

    Above log(classes), the loss of a constant model, the term goes on growing as its logarithm.
    No minimum lies there, and no depth can overflow it.

    Attributes:
        weight: λ.
        norm: p, from 1 to `math.inf`.
        warm_up: the fraction of training over which the weight grows from 0 to λ.

    >>> from lipjax import models, training, upper_bound
    >>> x, y = jnp.array([[0.0], [1.0]]), jnp.array([0, 1])
    >>> options = {"epochs": 200, "learning_rate": 0.3, "progress": False}
    >>> f = training.train(models.MLP(classes=2), x, y, objective=LipschitzPenalty(0.1), **options)
    >>> round(upper_bound(f, x).value, 1)
    2.6
    """

    weight: float
    norm: float = struct.field(pytree_node=False, default=2)
    warm_up: float = 0.2

    def __post_init__(self) -> None:
        check_norm(self.norm)
        check_setting(self, "weight")
        check_setting(self, "warm_up", most=1)

    def __call__(self, step: Step) -> tuple[Array, State]:
        found = bounds.estimate(step.model, step.x, self.norm, step.state, pairwise=False)
        logits = step.f(step.x)
        knee = math.log(logits.shape[1])
        weight = warmed_up(self.weight, self.warm_up, step)
        excess = logs.log(weight / knee) + found.log_constant
        penalty = knee * (1 + jax.nn.elu(excess))  # exp(excess) below 0, and 1 + excess above.
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, step.y)
        return losses + penalty, found.state


@struct.dataclass
class LipschitzMargin(WarmStarted):
    """Lipschitz-margin training (Tsuzuku et al. 2018): cross-entropy with raised rivals.

    Each rival's logit gains `α · t · K_yj`, where `K_yj` bounds the constant of `f_y − f_j`, and
    `α = clip(min_j (f_y − f_j) / (t · K_yj), 0, 1)` has no gradient.

    Attributes:
        eps: t, the radius to certify.
        norm: p, from 1 to `math.inf`.
        warm_up: the fraction of training over which the radius grows from 0 to `eps`.

    >>> from lipjax import certify, models, training
    >>> x, y = jnp.array([[0.0], [1.0]]), jnp.array([0, 1])
    >>> options = {"epochs": 200, "learning_rate": 0.3, "progress": False}
    >>> f = training.train(models.MLP(classes=2), x, y, objective=LipschitzMargin(0.4), **options)
    >>> certify(f, x, y).accuracy(0.4)
    1.0
    """

    eps: float
    norm: float = struct.field(pytree_node=False, default=2)
    warm_up: float = 0.2

    def __post_init__(self) -> None:
        check_norm(self.norm)
        check_setting(self, "eps")
        check_setting(self, "warm_up", most=1)

    def __call__(self, step: Step) -> tuple[Array, State]:
        found = bounds.estimate(step.model, step.x, self.norm, step.state)
        eps = warmed_up(self.eps, self.warm_up, step)
        log_drops = logs.log(eps) + found.log_pairwise
        logits = _raise_rivals(step.f(step.x), step.y, log_drops[step.y])
        return optax.softmax_cross_entropy_with_integer_labels(logits, step.y), found.state


def _raise_rivals(logits: Array, y: Array, log_drops: Array) -> Array:
    """Add α · t · K_yj to each rival, given log(t · K_yj), which may be past float32's range."""
    is_rival = jnp.arange(logits.shape[1]) != y[:, None]
    gaps = jnp.take_along_axis(logits, y[:, None], axis=1) - logits
    log_ratios = jnp.log(jnp.maximum(gaps, 0)) - log_drops
    log_alpha = jnp.min(log_ratios, axis=1, keepdims=True, where=is_rival, initial=0)
    return logits + jnp.where(is_rival, jnp.exp(jax.lax.stop_gradient(log_alpha) + log_drops), 0)
