"""The penalty is the constant that is later proved, and has its gradient."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lipjax import penalty, upper_bound
from lipjax.bounds import estimate, warm_start
from lipjax.certificates import prove

RNG = np.random.default_rng(0)


class Net(nn.Module):
    outputs: int = 3

    @nn.compact
    def __call__(self, x):
        x = nn.Conv(3, (3, 3), strides=2, padding="CIRCULAR")(x)
        x = nn.PReLU()(nn.BatchNorm(use_running_average=True)(x))
        x = nn.avg_pool(x + nn.Conv(3, (2, 2), feature_group_count=3)(x), (2, 2))
        return nn.Dense(self.outputs)(x.reshape(len(x), -1))


X = np.zeros((1, 6, 6, 2), "float32")


def drawn(module):
    shapes = jax.eval_shape(module.init, jax.random.key(0), X)
    return jax.tree.map(lambda a: np.float32(RNG.random(a.shape) + 1), shapes)


@pytest.mark.parametrize("p", [1, 2, 3, math.inf])
def test_the_penalty_matches_the_proved_bound(p):
    variables = drawn(Net())
    found = jax.jit(lambda v: penalty(lambda x: Net().apply(v, x), X, p))(variables)
    assert found == pytest.approx(
        upper_bound(lambda x: Net().apply(variables, x), X, p).value, 1e-3
    )


def test_other_weights_compile_nothing(caplog):
    first, second = (
        [RNG.random((3, 200), "float32"), RNG.random((200, 200), "float32")] for _ in "ab"
    )

    def value(weights):
        return penalty(lambda x: jax.nn.relu(x @ weights[0]) @ weights[1], np.zeros((1, 3)))

    value(first)
    with jax.log_compiles():
        found = float(value(second))
    assert "Compiling" not in caplog.text
    assert found == pytest.approx(math.prod(np.linalg.norm(w, 2) for w in second), rel=1e-5)


def test_the_gradient_of_a_spectral_norm():
    w = RNG.normal(size=(4, 3)).astype("float32")
    u, _, vt = np.linalg.svd(w)
    gradient = jax.grad(lambda w: penalty(lambda x: x @ w, np.zeros((1, 4))))(w)
    np.testing.assert_allclose(gradient, np.outer(u[:, 0], vt[0]), atol=1e-5)


@pytest.mark.parametrize("activation", [jax.nn.relu, jax.nn.identity])
def test_the_logarithm_and_its_gradient_stay_finite(activation):
    def log_penalty(w):
        def f(x):
            for _ in range(4):
                x = activation(x @ w)
            return x

        return penalty(f, np.zeros((1, 2)), log=True)

    both = jax.jit(jax.value_and_grad(log_penalty))
    for size in (1e15, 1e-15, 0):
        value, gradient = both(np.diag(np.float32([size, size / 2])))
        assert np.isfinite(gradient).all()
        assert value == pytest.approx(4 * math.log(size), rel=1e-5) if size else value < -1e6


@pytest.mark.parametrize("p", [2, math.inf])
@pytest.mark.parametrize("one_versus_all", [False, True])
def test_a_warm_start_follows_the_weights(p, one_versus_all):
    axes = {"variable_axes": {True: 0}, "split_rngs": {"params": True}}
    module = (
        nn.vmap(Net, **axes, in_axes=None, out_axes=1, axis_size=3)(1) if one_versus_all else Net()
    )

    def model(variables):
        return lambda x: module.apply(variables, x).reshape(len(x), 3)

    state, variables = warm_start(model(drawn(module)), X, p), drawn(module)
    structure = jax.tree.structure(state)
    step = jax.jit(lambda variables, state: estimate(model(variables), X, p, state))
    for _ in range(200):
        log_constant, log_pairwise, state = step(variables, state)
    assert jax.tree.structure(state) == structure
    proof = prove(model(variables), X, p)
    assert math.exp(log_constant) == pytest.approx(proof.bound.value, rel=1e-3)
    if p == 2:
        np.testing.assert_allclose(np.exp(log_pairwise), proof.pairwise, rtol=1e-3)


def test_pairwise_constants_have_the_gradient_of_the_closed_form():
    w, x = RNG.normal(size=(4, 3)).astype("float32"), np.zeros((1, 4))
    found = jax.grad(lambda w: estimate(lambda x: x @ w, x, 2, {}).pairwise.sum())
    closed = jax.grad(lambda w: 2 * jnp.linalg.norm(w - jnp.roll(w, 1, 1), axis=0).sum())
    np.testing.assert_allclose(jax.jit(found)(w), jax.jit(closed)(w), atol=1e-5)
