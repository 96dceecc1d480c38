"""Radii against the closed form of linear models, and the risk bounds' published values."""

import functools
import itertools
import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from lipjax import certify, risk, upper_bound
from lipjax.errors import InputError
from lipjax.execution import as_logits
from lipjax.norms import dual

RNG = np.random.default_rng(0)
W, B = RNG.normal(size=(8, 4)).astype("float32"), RNG.normal(size=4).astype("float32")
HIDDEN = RNG.normal(size=(2, 8, 8)).astype("float32")
X = RNG.random((200, 8), "float32")
LOGITS = X.astype(float) @ W + B
Y = np.where(np.arange(200) < 20, LOGITS.argmin(1), LOGITS.argmax(1))
GAPS = np.where(np.eye(4)[Y], np.inf, LOGITS[np.arange(200), Y][:, None] - LOGITS)


def linear(x):
    return x @ W + B


def network(x):
    return linear(jax.nn.relu(jax.nn.relu(x @ HIDDEN[0]) @ HIDDEN[1]))


def distances(p):
    return np.linalg.norm(W.T.astype(float)[:, None] - W.T, dual(p), axis=2) + np.eye(4)


@pytest.mark.parametrize("p", [1, 1.5, 2, 4, math.inf])
def test_linear_radii_are_just_below_the_closed_form(p):
    exact = np.maximum(GAPS / distances(p)[Y], 0).min(1)
    radius = certify(linear, X, Y, p).radius
    assert (radius <= exact).all()
    np.testing.assert_allclose(radius, exact, atol=2e-5)


def test_the_best_float32_attack_breaks_no_certified_example():
    radius, rival = certify(linear, X, Y).radius, (GAPS / distances(2)[Y]).argmin(1)
    direction = (W.T[rival] - W.T[Y]) / distances(2)[Y, rival][:, None]
    attacked = (X + radius[:, None] * direction).astype("float32")
    assert (linear(attacked).argmax(1) == Y)[radius > 0].all()
    beyond = (X + (radius[:, None] + 1e-4) * direction).astype("float32")
    assert (linear(beyond).argmax(1) != Y).all()


@pytest.mark.parametrize("p", [1, 2, math.inf])
def test_proposition_1_and_the_order_of_the_methods(p):
    y = np.asarray(network(X)).argmax(1)
    found = [certify(network, X, y, p, m) for m in ("product", "paper", "pairwise", "tight")]
    for looser, tighter in itertools.pairwise(found):
        assert (looser.radius <= tighter.radius).all()
    paper, drop = found[1], 2 ** (1 / dual(p)) * upper_bound(network, X, p).value
    np.testing.assert_allclose(paper.radius, (paper.margin - paper.allowance) / drop, rtol=1e-8)
    hinge = np.maximum(1 - (paper.margin - drop * 0.01), 0)
    assert paper.hinge(0.01) == pytest.approx(hinge.mean(), abs=1e-2)
    bound = paper.risk_bound(0.001, loss="hinge", ceiling=4)
    assert bound == pytest.approx(paper.hinge(0.001, 4) + 4 * math.sqrt(math.log(40) / 400))


def test_the_best_norm_is_used():
    y = np.asarray(network(X)).argmax(1)
    two, infinity = (certify(network, X, y, p).radius for p in (2, math.inf))
    assert (infinity >= two / math.sqrt(8) * (1 - 1e-9)).all()


@pytest.mark.parametrize("squash", [jax.nn.softmax, jax.nn.log_softmax])
def test_a_final_softmax_is_stripped(squash):
    stripped = certify(lambda x: squash(linear(x)), X, Y)
    np.testing.assert_allclose(stripped.radius, certify(linear, X, Y).radius)


@pytest.mark.parametrize(
    "f", [lambda x: x @ W[:, 0] - 1, lambda x: jax.nn.sigmoid(x @ W[:, :1] - 1)]
)
def test_one_logit_is_a_binary_classifier(f):
    z = X.astype(float) @ W[:, 0] - 1
    radius = certify(f, X, (z > 0).astype(int)).radius
    np.testing.assert_allclose(radius, abs(z) / np.linalg.norm(W[:, 0]), atol=1e-5)


def test_ties_and_nan_are_never_certified():
    assert certify(lambda x: x, np.ones((1, 2), "float32"), [0]).accuracy(0) == 0
    huge = np.full((2, 2), 1e38, "float32")  # Nine of these overflow float64 too.
    overflows = functools.partial(functools.reduce, lambda x, w: abs(x @ w), [huge] * 9)
    assert certify(overflows, np.float32([[2, 1]]), [0]).radius.tolist() == [0]
    c = certify(linear, X, Y)
    assert not c.certified(c.radius[-1])[-1]


def test_a_constant_classifier_has_an_infinite_radius():
    c = certify(lambda x: x @ (0 * W) + B, X[:2], [B.argmax(), B.argmin()])
    assert c.radius.tolist() == [math.inf, 0]


@pytest.mark.parametrize("bias", [1e4, 1e9, 1e17, 1e30])
def test_cancelling_biases_cannot_inflate_a_margin(bias):
    shift, x = np.float32([bias, 0]), np.float32([[9.0, 8.5], [-3.0, -3.5], [-0.3, -0.2]])
    radius = certify(lambda x: jax.nn.relu(x + shift) - shift, x, [0, 0, 0], math.inf).radius
    exact = [max(Fraction(float(a)) - max(Fraction(float(b)), 0), 0) / 2 for a, b in x]
    assert all(r <= e for r, e in zip(radius, exact, strict=True))


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_the_scale_of_the_logits_changes_nothing(size):
    scaled = certify(lambda x: linear(x) * size, X, Y)
    np.testing.assert_allclose(scaled.radius, certify(linear, X, Y).radius, rtol=1e-6, atol=1e-9)


def test_a_proof_is_reused_only_where_it_holds():
    first = certify(linear, X, Y)
    again = certify(linear, X[50:], Y[50:], proof=first.proof)
    np.testing.assert_allclose(again.radius, first.radius[50:], rtol=1e-12)
    for f, norm in [(network, 2), (linear, 1)]:
        with pytest.raises(InputError, match="another model"):
            certify(f, X, Y, norm, proof=first.proof)


def test_a_forward_pass_is_reused_only_for_the_same_inputs():
    first = certify(linear, X, Y)
    assert certify(linear, X, Y, 1, "paper", like=first).logits is first.logits
    with pytest.raises(InputError, match="other inputs"):
        certify(linear, X[::-1], Y, like=first)


def test_nothing_is_reused_once_the_weights_have_changed_in_place():
    weights = W.copy()

    def f(x):
        return x @ weights

    first = certify(f, X, Y)
    weights *= 10
    with pytest.raises(InputError, match="has changed"):
        certify(f, X, Y, proof=first.proof)
    with pytest.raises(InputError, match="another model"):
        certify(f, X, Y, like=first)


def test_a_forward_pass_is_not_reused_for_the_same_bytes_in_another_shape():
    def f(x):
        return x[:, 0, :2]

    first = certify(f, X.reshape(-1, 2, 4), Y % 2)
    with pytest.raises(InputError, match="other inputs"):
        certify(f, X.reshape(-1, 4, 2), Y % 2, like=first)


@pytest.mark.parametrize(
    "f", [lambda z: 1 / (1 + jnp.exp(-z)), lambda z: 1.0 / (jnp.exp(-z) + 1), lambda z: z]
)
def test_a_sigmoid_that_is_written_out_is_stripped(f):
    found = certify(f, np.float32([[0.1], [-0.2]]), [1, 0])
    assert found.radius == pytest.approx([0.1, 0.2], rel=1e-5)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: jax.nn.softmax(x)[:, 1],
        lambda x: jax.nn.sigmoid(x).mean(1),
        lambda x: jax.nn.sigmoid(x) @ np.full(8, 1 / 8, "float32"),
        lambda x: 1 - jax.nn.sigmoid(x[:, 0]),
        lambda x: (1 + jnp.tanh(x[:, 0])) / 2,
        lambda x: jnp.clip(jax.nn.sigmoid(x[:, 0]), 1e-7, 1 - 1e-7),
        lambda x: jax.lax.map(jax.nn.sigmoid, x[:, 0]),
    ],
)
def test_a_probability_is_not_taken_for_a_logit(f):
    with pytest.raises(InputError, match="never negative"):
        certify(f, X, Y % 2)
    assert jax.eval_shape(as_logits(lambda x: f(x) - 0.5), X[:2]).shape == (2, 2)


def test_the_same_scores_are_certified_whatever_the_batch():
    def in_chunks(size):
        return as_logits(
            lambda x: jnp.concatenate(
                [jax.nn.softmax(x[i : i + size]) for i in range(0, len(x), size)]
            )
        )

    f = jax.jit(in_chunks(1))
    assert f(X[:1]) == pytest.approx(np.asarray(f(X[:2]))[:1])
    with pytest.raises(InputError, match="not for 4"):
        in_chunks(2)(X[:4])


def test_the_default_is_never_below_the_product_even_where_rounding_decides():
    """Folding the shift into the first layer changes what is proved about the rounding."""
    first, last = RNG.normal(size=(8, 64)).astype("f4"), RNG.normal(size=(64, 3)).astype("f4")

    def f(x):
        return jax.nn.relu((x - 1000) * 4 @ first) @ last

    x, y = X + 1000, f(X + 1000).argmax(1)
    default, product = (certify(f, x, y, method=m) for m in ("pairwise", "product"))
    assert (default.allowance <= product.allowance).all()
    assert (default.radius >= product.radius).all()
    assert product.radius.any()


def test_risk_bounds():
    found = [risk.clopper_pearson(errors, 10_000) for errors in (0, 100, 1000, 10_000)]
    assert found == pytest.approx([0.0002995, 0.011797, 0.105071, 1], rel=1e-4)
    assert stats.binom.cdf(7, 50, risk.clopper_pearson(7, 50, 0.9, models=4)) == pytest.approx(
        0.025
    )
    c = certify(linear, X, Y)
    error = 1 - c.accuracy(0.1)
    assert (
        error
        < c.risk_bound(0.1)
        < c.risk_bound(0.1, method="dkw")
        < c.risk_bound(0.1, 0.95, "paper")
    )
    assert c.risk_bound(0.1, method="paper") == pytest.approx(error + 0.013581 * 50**0.5, rel=1e-4)
    assert c.risk_curve([0.1, 99]) == pytest.approx([error + 0.012239 * 50**0.5, 1], rel=1e-4)


@pytest.mark.parametrize(
    "options",
    [{"confidence": 95}, {"method": "best"}, {"loss": "hinge", "method": "exact"}, {"models": 0}],
)
def test_bad_risk_arguments(options):
    with pytest.raises(InputError):
        certify(linear, X, Y).risk_bound(0.1, **options)


@pytest.mark.parametrize(
    ("weight", "held"),
    [
        (lambda: jnp.float32(1.003).astype(jnp.bfloat16), 1.0),
        (lambda: jnp.float32(1.0004).astype(jnp.float16), 1.0),
        (lambda: jnp.float32(3.3 * 2.0**-24).astype(jnp.float16), 3 * 2.0**-24),
        (lambda: jnp.float32(300).astype(jnp.float8_e4m3fn), 288.0),
        (lambda: jnp.bfloat16(17) * jnp.bfloat16(19), 324.0),
        (lambda: jnp.int32(2**24 + 1), 2.0**24),
    ],
)
def test_weights_that_the_model_rounds_are_rounded_in_the_proof_and_the_logits(weight, held):
    def f(x):
        return x * weight().astype("float32")

    found = certify(f, np.float32([[1]]), [1])
    assert found.logits.tolist() == [[0, held]]
    assert held <= found.bound.value <= held * (1 + 1e-9)


def test_an_example_that_only_unrounded_weights_get_right_is_not_certified():
    def f(x):
        return x * jnp.array([1.003, 1]).astype(jnp.bfloat16).astype("float32")

    assert certify(f, np.float32([[1, 1.001]]), [0]).radius == [0]


def test_nothing_is_reused_once_a_setting_has_changed_in_place():
    settings = {"width": 2}

    def f(x):
        return x[:, : settings["width"]].sum(1)

    first = certify(f, X, Y % 2)
    assert (certify(f, X, Y % 2, proof=first.proof).radius == first.radius).all()
    settings["width"] = 7
    with pytest.raises(InputError, match="has changed"):
        certify(f, X, Y % 2, proof=first.proof)
    with pytest.raises(InputError, match="another model"):
        certify(f, X, Y % 2, like=first)


def test_a_printed_radius_is_rounded_down():
    assert "median_radius=0.9999)" in repr(certify(lambda z: z, np.float32([[0.99999]]), [1]))
