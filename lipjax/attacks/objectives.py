"""What an attack ascends, for one example."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

UNTARGETED = -1


class Aim(NamedTuple):
    """The true label, a rival or `UNTARGETED`, and the unit in which to read the logits."""

    label: Any
    target: Any
    unit: Any


def misclassification(logits: Array, _: Array, aim: Aim) -> tuple[Array, Array]:
    """Return a loss to ascend, and the score: how far the rival is ahead of the true class.

    Untargeted, the loss is `logsumexp(rivals) − z_y`. Cross-entropy is the softplus of this, so
    the two gradients point the same way, but this one never vanishes in float32. Targeted, the
    loss and the score are `z_target − z_y`; any other class that wins ends the search too.
    """
    classes = jnp.arange(len(logits))
    is_true = classes == aim.label
    ahead = (logits - jnp.sum(jnp.where(is_true, logits, 0))) / aim.unit
    is_aimed_at = ~is_true & ((aim.target == UNTARGETED) | (classes == aim.target))
    aimed = jnp.where(is_aimed_at, ahead, -math.inf)
    leader = jnp.max(jnp.where(is_true, -math.inf, ahead))
    return jax.nn.logsumexp(aimed), jnp.where(leader > 0, leader, jnp.max(aimed))
