import flax.linen as nn
import jax
import numpy as np
import pytest

import lipjax
from lipjax import models
from lipjax.errors import InputError

X = np.random.default_rng(0).normal(size=(2, 4, 4, 8)).astype("float32")
LAYERS = [
    models.OrthogonalDense(8),
    models.ShiftMix(8),
    models.MaxMin(),
    models.HalfAbs(),
    models.SpaceToDepth(2),
    models.L2Pool(2),
]


@pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: type(layer).__name__)
def test_each_layer_keeps_the_norm_of_gradients_and_is_proved_to(layer):
    f = models.initialise(layer, X.shape[1:])
    jacobian = jax.jit(jax.jacrev(f))(X[:1]).reshape(-1, X[0].size)
    np.testing.assert_allclose(np.linalg.svd(jacobian, compute_uv=False), 1, atol=1e-4)
    assert 1 - 1e-6 <= lipjax.upper_bound(f, X).value <= 1 + 1e-4


def test_shift_mix_rolls_an_eighth_of_the_channels_each_way():
    identity = {"orthogonal_kernel": np.eye(8, dtype="f4"), "bias": np.zeros(8, "f4")}
    moved = models.ShiftMix(8).apply({"params": {"OrthogonalDense_0": identity}}, X)
    for channel, move in enumerate([(0, 1), (0, -1), (1, 0), (-1, 0), (0, 0)]):
        np.testing.assert_allclose(moved[..., channel], np.roll(X[..., channel], move, (1, 2)))


def test_the_tuned_shift_has_the_plain_gradient():
    f = models.initialise(models.ShiftMix(8), X.shape[1:])
    plain, tuned = (
        jax.jit(jax.grad(lambda x, g=g: (g(x) ** 3).sum()))(X) for g in (f, lipjax.tuned(f))
    )
    np.testing.assert_allclose(tuned, plain, atol=1e-4)


def test_a_name_is_not_trusted():
    f = models.initialise(nn.Sequential([models.ShiftMix(8), models.MaxMin()]), X.shape[1:])
    tripled = f.with_params(jax.tree.map(lambda w: 3 * w, f.params))
    assert lipjax.upper_bound(tripled, X).value == pytest.approx(3, rel=1e-4)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [(models.ShiftMix(8), (4, 4, 3)), (models.L2Pool(3), (4, 4, 8)), (models.MaxMin(), (5,))],
)
def test_sizes_that_do_not_fit_are_named(layer, shape):
    with pytest.raises(InputError, match=type(layer).__name__):
        models.initialise(layer, shape)
