"""The Lipschitz penalty, margin training and the hinge, against their formulas."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax
from toy_training import blobs

import lipjax
from lipjax import models, training
from lipjax.errors import InputError
from lipjax.training import CrammerSinger, LipschitzMargin, LipschitzPenalty

RNG = np.random.default_rng(0)
X, W = RNG.normal(size=(40, 4)).astype("f"), RNG.normal(size=(4, 3)).astype("f")
Y = np.where(np.arange(40) < 32, (X @ W).argmax(1), (X @ W).argmin(1))
LINEAR = models.bind(nn.Dense(3), {"params": {"kernel": W, "bias": np.ones(3, "f")}}, (4,))


def losses_and_gradient(objective, f, x=X, y=Y, progress=0.5):
    state = objective.init(f, x, None) if hasattr(objective, "init") else None

    def mean(params):
        model = f.with_params(params)
        result = objective(training.Step(model, model, x, y, None, None, progress, state))
        losses = result if state is None else result[0]
        return losses.mean(), losses

    return jax.jit(jax.grad(mean, has_aux=True))(f.params)[::-1]


def cross_entropy(logits):
    return -log_softmax(logits, axis=1)[np.arange(len(Y)), Y]


@pytest.mark.parametrize("norm", [2, math.inf])
@pytest.mark.parametrize(("progress", "share"), [(0.0, 0), (0.05, 0.25), (0.5, 1)])
def test_the_penalty_is_eq_15(norm, progress, share):
    losses, gradient = losses_and_gradient(LipschitzPenalty(0.1, norm), LINEAR, progress=progress)
    expected = cross_entropy(X @ W) + share * 0.1 * np.linalg.norm(W.T, norm)
    np.testing.assert_allclose(losses, expected, rtol=1e-5, atol=1e-6)
    assert np.isfinite(gradient["kernel"]).all()


def test_the_penalty_counts_a_convolution_as_an_operator():
    class Summing(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Conv(1, (3, 3), kernel_init=nn.initializers.ones)(x).reshape(len(x), -1)

    f, x = models.initialise(Summing(), (4, 4, 1)), np.zeros((1, 4, 4, 1), "f")
    losses, _ = losses_and_gradient(LipschitzPenalty(0.1), f, x, np.array([0]))
    assert losses[0] == pytest.approx(math.log(16) + 0.6854102, rel=1e-5)


@pytest.mark.parametrize(("norm", "dual"), [(2, 2), (math.inf, 1)])
def test_margin_training_and_its_gradient_follow_the_formula(norm, dual):
    rival, rows = np.arange(3) != Y[:, None], np.arange(len(Y))

    def drops(w):
        differences = jnp.where(rival[..., None], w.T[Y][:, None] - w.T, 1)
        return 0.5 * jnp.linalg.norm(differences, dual, axis=2)

    gaps = (X @ W)[rows, Y][:, None] - X @ W
    alpha = np.where(rival, gaps / drops(W), np.inf).min(1, keepdims=True).clip(0, 1)
    assert {0, 1} < set(alpha.ravel().tolist())

    def expected(w):
        return -jax.nn.log_softmax(X @ w + rival * alpha * drops(w))[rows, Y]

    losses, gradient = losses_and_gradient(LipschitzMargin(0.5, norm), LINEAR)
    np.testing.assert_allclose(losses, jax.jit(expected)(W), rtol=1e-4, atol=1e-6)
    wanted = jax.jit(jax.grad(lambda w: expected(w).mean()))(W)
    np.testing.assert_allclose(gradient["kernel"], wanted, atol=1e-5)


@pytest.mark.parametrize("kind", [LipschitzPenalty, LipschitzMargin])
@pytest.mark.parametrize("scale", [1e12, 0.0])
def test_a_product_past_float32_or_of_zero_gives_finite_gradients(kind, scale):
    # The second unit is never active, so the logits stay small while the product is 1e48.
    layer = {"kernel": np.diag([min(scale, 1), scale]).astype("f"), "bias": np.array([0, -1], "f")}
    params = {f"Dense_{i}": layer for i in range(4)}
    f = models.bind(models.MLP((2, 2, 2), classes=2), {"params": params}, (2,))
    x, y = np.array([[1, 0], [2, 0]], "f"), np.array([0, 1])
    found = losses_and_gradient(kind(0.1, math.inf), f, x, y)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(found))


def test_the_hinge_is_crammer_and_singers_and_spares_the_biases():
    logits = X @ W
    rivals = np.where(np.arange(3) == Y[:, None], -np.inf, logits).max(1)
    expected = np.maximum(0, 1 - logits[np.arange(len(Y)), Y] + rivals) + 0.1 * (W**2).sum()
    np.testing.assert_allclose(losses_and_gradient(CrammerSinger(0.2), LINEAR)[0], expected, 1e-5)


@pytest.mark.parametrize(
    ("kind", "strength", "norm"), [(LipschitzPenalty, 0.05, 2), (LipschitzMargin, 0.2, math.inf)]
)
def test_training_lengthens_radii_and_a_new_strength_compiles_nothing(
    kind, strength, norm, counting_compilations
):
    x, y = blobs()
    module = models.OVANet(models.CNN((4,), mean=0.5), classes=3)
    options = {"epochs": 150, "learning_rate": 0.03, "progress": False}
    plain = training.train(module, x, y, objective=kind(0, norm), **options)
    with counting_compilations() as compiled:
        defended = training.train(module, x, y, objective=kind(strength, norm), **options)
    assert not compiled
    before, after = (np.median(lipjax.certify(f, x, y, norm).radius) for f in (plain, defended))
    assert after > 1.1 * before > 0


@pytest.mark.parametrize("kind", [LipschitzPenalty, LipschitzMargin, CrammerSinger])
@pytest.mark.parametrize("value", [-1, math.nan, math.inf, "0.1", None])
def test_bad_strengths_are_refused(kind, value):
    with pytest.raises(InputError, match=f"{kind.__name__}'s (weight|eps) must be"):
        kind(value)
