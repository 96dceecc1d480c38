"""An optimiser that keeps matrices orthogonal, for far less than a parametrisation costs."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from lipjax.execution.kernels import rough_matmul
from lipjax.models.orthogonal import ORTHOGONAL

_MOMENTUM = 0.9
_ADAM_SHARE = 0.15  # The rate of biases and of the last layer, against that of the matrices.
# Muon's polynomial (Jordan et al. 2024), which lifts all singular values to about 1.
_EQUALISER, _EQUALISER_STEPS = (3.4445, -4.775, 2.0315), 4


def orthogonal_muon(learning_rate: Any) -> optax.GradientTransformation:
    """Return an optimiser that keeps each `OrthogonalDense` kernel orthogonal; Adam for the rest.

    A kernel's gradient is projected on the tangent space, averaged with momentum and equalised,
    so that the step turns every direction by about `learning_rate` radians. One Björck step,
    `W ← 1.5·W − 0.5·W·WᵀW`, then undoes the drift. Equalising matters: norm-preserving layers
    cannot whiten their inputs, so plain gradients are badly conditioned.
    """

    def labels(params: Any) -> Any:
        return jax.tree.map_with_path(
            lambda path, _: "turn" if ORTHOGONAL in str(path[-1:]) else "move", params
        )

    def each(function: Any) -> optax.GradientTransformation:
        return optax.stateless_with_tree_map(
            lambda u, w: function(u, w) if len(w) >= w.shape[1] else function(u.T, w.T).T
        )

    turn = optax.chain(
        each(_tangent),
        optax.trace(_MOMENTUM, nesterov=True),
        each(lambda u, w: bjorck(w - learning_rate * _equalised(u)) - w),
    )
    move = optax.adam(_ADAM_SHARE * learning_rate, b2=0.99, eps=1e-10)
    return optax.partition({"turn": turn, "move": move}, labels)


def bjorck(w: Array) -> Array:
    """Bring a tall matrix that is nearly orthogonal nearer: its error is squared.

    >>> round(bjorck(jnp.array([[1.1]])).item(), 2)
    0.98
    """
    error = jnp.matmul(w.T, w, precision="highest") - jnp.eye(w.shape[1], dtype=w.dtype)
    return w - 0.5 * rough_matmul(w, error)


def _tangent(gradient: Array, w: Array) -> Array:
    overlap = rough_matmul(w.T, gradient)
    return gradient - rough_matmul(w, (overlap + overlap.T) / 2)


def _equalised(x: Array) -> Array:
    linear, cubic, quintic = _EQUALISER
    x = x / (jnp.linalg.norm(x) + 1e-12)
    for _ in range(_EQUALISER_STEPS):
        gram = rough_matmul(x.T, x)
        x = linear * x + rough_matmul(x, cubic * gram + quintic * rough_matmul(gram, gram))
    return x
