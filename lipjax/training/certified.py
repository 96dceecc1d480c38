"""Training on the certificate itself."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from lipjax import bounds
from lipjax.bounds.penalties import State
from lipjax.errors import InputError
from lipjax.execution import tuned
from lipjax.models import Network
from lipjax.training.lipschitz import WarmStarted
from lipjax.training.loop import train
from lipjax.training.objectives import Step
from lipjax.training.orthogonal import orthogonal_muon
from lipjax.training.settings import check_setting, warmed_up

_TARGET_WEIGHT, _TARGET_SHARPNESS = 10.0, 8.0  # Chosen on MNIST's validation data.


@struct.dataclass
class CertifiedMargin(WarmStarted):
    """A loss on the pairwise certified ℓ2 radii, `m_j = (f_y − f_j) / K_yj`.

    It is `logsumexp_j((clip(m_j, 0, r) − m_j) / T)`, with no gradient through the clip and a term
    of 0 for the true class: every rival closer than r is pushed away, and errors are pushed most.

    Attributes:
        radius: r, in the units of the inputs. Set it somewhat above the radius to certify.
        temperature: T, in the same units. Lower favours clean accuracy, higher large radii.
        target: if positive, a radius at which to maximise certified accuracy, at some cost at other
            radii: adds a smooth count of the examples that fall short of it.
        warm_up: the fraction of training over which r grows from 0.
        bfloat16: run wide dense layers in bfloat16 on CPUs that have it. No certificate does.
    """

    radius: float
    temperature: float
    target: float = 0.0
    warm_up: float = 0.5
    bfloat16: bool = struct.field(pytree_node=False, default=True)
    norm = 2

    def __post_init__(self) -> None:
        check_setting(self, "radius")
        check_setting(self, "temperature")
        check_setting(self, "target")
        check_setting(self, "warm_up", most=1)
        if isinstance(self.temperature, float) and self.temperature == 0:
            raise InputError("CertifiedMargin's temperature must be positive; try radius / 5.")

    def __call__(self, step: Step) -> tuple[Array, State]:
        found = bounds.estimate(step.model, step.x, self.norm, step.state)
        assert found.log_pairwise is not None
        logits = tuned(step.model, bfloat16=self.bfloat16)(step.x)
        is_true = jax.nn.one_hot(step.y, logits.shape[1], dtype=bool)
        gaps = jnp.sum(logits, axis=1, where=is_true, keepdims=True) - logits
        radii = gaps * jnp.exp(-jnp.where(is_true, 0, found.log_pairwise[step.y]))
        held = jnp.clip(radii, 0, warmed_up(self.radius, self.warm_up, step))
        exponents = (jax.lax.stop_gradient(held) - radii) / self.temperature
        nearest = jnp.min(radii, axis=1, where=~is_true, initial=jnp.inf)
        shortfall = 1 - nearest / jnp.where(self.target > 0, self.target, 1)
        weight = warmed_up(_TARGET_WEIGHT * (self.target > 0), self.warm_up, step)
        missed = weight * jax.nn.sigmoid(_TARGET_SHARPNESS * shortfall)
        return jax.nn.logsumexp(exponents, axis=1) + missed, found.state


def train_certified(
    model: nn.Module | Network,
    x: Any,
    y: Any = None,
    *,
    radius: float,
    temperature: float | None = None,
    target: float = 0.0,
    **options: Any,
) -> Network:
    """Train a network of orthogonal layers so that `certify` proves large ℓ2 radii.

    This is `train` with `CertifiedMargin`, `orthogonal_muon` and settings that suit them.

    Args:
      model: a module of `OrthogonalDense` layers, such as `OrthogonalMLP` or `OrthogonalCNN`.
      x: the inputs, or a `lipjax.datasets.Split` in place of both `x` and `y`.
      y: their integer labels.
      radius: how far to push the rivals. Set it somewhat above the radius to certify.
      temperature: that of `CertifiedMargin`; a fifth of `radius` by default.
      target: that of `CertifiedMargin`.
      **options: for `train`, such as `epochs`, `augment` or `checkpoint`.

    >>> from lipjax import certify, models
    >>> x, y = jnp.array([[0.0, 0.0], [1.0, 0.0]]), jnp.array([0, 1])
    >>> net = models.OrthogonalMLP(hidden=(2,), classes=2)
    >>> f = train_certified(net, x, y, radius=0.6, epochs=300, progress=False)
    >>> certify(f, x, y).accuracy(0.45)
    1.0
    """
    objective = CertifiedMargin(radius, radius / 5 if temperature is None else temperature, target)
    settings = {"batch_size": 256, "learning_rate": 0.04, "schedule": _triangle, **options}
    return train(model, x, y, objective=objective, optimizer=orthogonal_muon, **settings)


def _triangle(progress: Array) -> Array:
    """Rise briefly, then fall in a line to 0, where the kernels settle to exactly orthogonal."""
    return jnp.minimum(0.05 + 30 * progress, 1 - progress)
