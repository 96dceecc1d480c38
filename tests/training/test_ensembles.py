"""Theorems 1 and 2, Lemma 1, `bag` and `stack`, against exact arithmetic and brute force."""

import itertools
import math
from fractions import Fraction

import jax.numpy as jnp
import numpy as np
import pytest
from toy_training import blobs, same_weights

import lipjax
from lipjax import bag, stack, training
from lipjax.errors import InputError
from lipjax.models import CNN, MLP
from lipjax.training import bagging_bound, stacking_bound, stacking_budget, target_weights

X, Y = blobs(120)
CONSTANTS = [4.0, 2.0, 8.0]


@pytest.fixture(scope="module")
def members():
    options = {"epochs": 40, "learning_rate": 0.1, "progress": False}
    modules = [MLP(classes=3), MLP((8,), 3), CNN((4,), classes=3)]
    return [training.train(module, X, Y, **options) for module in modules]


def accuracy(f):
    return np.mean(np.argmax(f(X), 1) == Y)


def product_of_norms(meta, norm):
    kernels = [np.asarray(layer["kernel"], np.float64) for layer in meta.params.values()]
    return math.prod(np.linalg.norm(kernel.T, norm) for kernel in kernels)


@pytest.mark.parametrize("norm", [1, 2, math.inf])
def test_theorem_1_is_met_by_a_sum_of_identities(norm):
    summing = np.hstack([np.eye(2)] * 3)
    assert stacking_bound(np.linalg.norm(summing, norm), [1, 1, 1], norm) == pytest.approx(3)


def test_bounds_round_outwards():
    for w, constants in np.random.default_rng(0).lognormal(size=(100, 2, 3)):
        exact, least = list(map(Fraction, constants)), Fraction(constants.min())
        dot = sum(Fraction(a) * b for a, b in zip(w, exact, strict=True))
        assert dot <= bagging_bound(-w, constants) <= dot * (1 + 1e-15)
        assert Fraction(stacking_budget(constants)) * sum(exact) <= least
        squares = sum(value**2 for value in exact)
        assert Fraction(stacking_budget(constants, 2)) ** 2 * squares <= least**2
        assert Fraction(stacking_bound(1, constants, 2)) ** 2 >= squares


@pytest.mark.parametrize(
    ("weights", "expected"),
    [("inverse", [2, 4, 1]), ("reversed", [2, 1, 4]), ("equal", [1, 1, 1]), ([3, 0, 1], [3, 0, 1])],
)
def test_a_bag_is_the_weighted_average(members, weights, expected):
    g, expected = bag(members, CONSTANTS, weights), np.divide(expected, sum(expected))
    np.testing.assert_allclose(g.weights, expected, rtol=1e-6)
    average = np.tensordot(expected, [f(X) for f in members], 1)
    np.testing.assert_allclose(g(X), average, atol=1e-4)
    assert all(map(same_weights, g.members, members))


def test_lemma_1_weights_that_majorise_give_the_smaller_bound(members):
    bags = [bag(members, CONSTANTS, kind) for kind in ("inverse", "equal", "reversed")]
    bounds = [bagging_bound(g.weights, CONSTANTS) for g in bags]
    np.testing.assert_allclose(bounds, [24 / 7, 14 / 3, 6], rtol=1e-6)


def test_any_model_can_be_a_member(members, tmp_path):
    def negated(x):
        return -members[0](x)

    negated.input_shape = (None, None, 1)
    g = bag([members[0], negated], weights="equal")
    assert g.members[1] is negated
    assert not lipjax.predict(g, X).any()
    with pytest.raises(InputError, match="'negated'"):
        training.save(tmp_path / "bag.safetensors", g)


@pytest.mark.parametrize(("count", "target"), [(2, 1.3), (2, 9), (3, 1.0), (3, 1.5), (3, math.inf)])
def test_target_weights_are_as_accurate_as_a_grid_search(count, target):
    rng, constants = np.random.default_rng(count), np.arange(1.0, count + 1)
    y = rng.integers(0, 4, 200)
    logits = np.eye(4)[y] + rng.normal(size=(count, 200, 4)) / constants[:, None, None]
    grid = [w for w in itertools.product(range(21), repeat=count) if sum(w) == 20]
    found = target_weights(logits, y, constants, target)

    def score(w):
        return np.mean(np.tensordot(w, logits, 1).argmax(1) == y)

    assert bagging_bound(found, constants) <= target
    assert found.min() >= 0
    assert found.sum() == pytest.approx(1)
    assert score(found) >= max(score(w) for w in grid if constants @ w <= 20 * target)


def test_a_bag_meets_its_target(members):
    g = bag(members, CONSTANTS, target=2.5, x=X, y=Y)
    assert bagging_bound(g.weights, CONSTANTS) <= 2.5
    assert accuracy(g) >= accuracy(members[1])


@pytest.mark.parametrize(("norm", "hidden"), [(1, ()), (2, ()), (math.inf, ()), (1, (6,))])
def test_a_stack_is_within_its_budget_throughout(members, norm, hidden):
    seen = []
    options = {"hidden": hidden, "output_norm": norm, "epochs": 100, "progress": False}
    g = stack(members, CONSTANTS, X, Y, on_epoch=lambda _, meta, loss: seen.append(meta), **options)
    assert g.budget == pytest.approx(2 / np.linalg.norm(CONSTANTS, norm))
    assert max(product_of_norms(meta, norm) for meta in seen) <= g.budget
    assert 0.9 * g.budget < g.meta_constant <= g.budget
    if not hidden:
        assert g.meta_constant >= product_of_norms(g.meta, norm)
    np.testing.assert_allclose(g(X), g.meta(np.hstack([f(X) for f in members])), atol=1e-4)
    assert accuracy(g) > 0.95


def test_a_stack_learns_what_no_bag_can(members):
    shuffled = [lambda x, f=f: jnp.roll(f(x), 1, axis=1) for f in members[:2]]
    g = stack([*shuffled, lambda x: x[:, 0, :2, 0]], CONSTANTS, X, Y, progress=False)
    assert accuracy(g) > 0.95


def test_a_reverse_stack_violates_the_budget(members):
    g = stack(members, CONSTANTS, X, Y, reverse=True, epochs=20, progress=False)
    assert g.meta_constant >= product_of_norms(g.meta, 1) > 1.99 * g.budget


def test_adversarial_stacking_changes_only_the_meta_learner(members):
    options = {"epochs": 10, "progress": False}
    plain = stack(members[:2], [1, 2], X, Y, **options)
    g = stack(members[:2], [1, 2], X, Y, objective=training.Adversarial(0.2, steps=2), **options)
    assert all(map(same_weights, g.members, members))
    assert g.meta_constant <= g.budget
    assert not np.allclose(g(X), plain(X), atol=1e-3)


def test_ensembles_of_ensembles_are_saved_whole(members, tmp_path):
    inner = stack(members, CONSTANTS, X, Y, epochs=1, progress=False)
    g = bag([inner, bag(members, CONSTANTS)], [1, 3])
    training.save(tmp_path / "all.safetensors", g)
    loaded = lipjax.load(tmp_path / "all.safetensors")
    assert np.array_equal(loaded(X), g(X))
    assert loaded.weights.tolist() == [0.75, 0.25]
    kept = loaded.members[0]
    assert (kept.budget, kept.meta_constant) == (inner.budget, inner.meta_constant)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: bag([], []), "one or more"),
        (lambda m: bag(m), "constants must be a list"),
        (lambda m: bag(m, [1, 2]), "3 members but 2 constants"),
        (lambda m: bag(m, [1, 0, 2]), "positive"),
        (lambda m: bag(m, [1, math.nan, 2]), "finite"),
        (lambda m: bag(m, CONSTANTS, "reverse"), "'reversed'"),
        (lambda m: bag(m, weights=[1, -1, 1]), "not negative"),
        (lambda m: bag(m, weights=[0, 0, 0]), "all zero"),
        (lambda m: bag([MLP()], [1]), "not a trained model"),
        (lambda m: bag([m[0], lambda x: m[0](x)[:, :1]], [1, 1]), "one shape"),
        (lambda m: bag(m, CONSTANTS, target=3), "x and y"),
        (lambda m: bag(m, CONSTANTS, target=1, x=X, y=Y), "smallest constant, 2"),
        (lambda m: stack(m, CONSTANTS, X, Y + 1), "out of range"),
        (lambda m: stack(m, CONSTANTS, X, Y[1:]), "lengths must match"),
        (lambda m: stack(m, CONSTANTS, X[:, 1:], Y), "shape"),
        (lambda m: stack(m, CONSTANTS, X.astype(int), Y), "integer images"),
        (lambda m: stack(m, CONSTANTS, X, Y, output_norm=3), "1, 2 or"),
        (lambda m: stack([lambda x: x * jnp.nan], [1], X, Y), "Member 0 gives NaN"),
    ],
)
def test_mistakes_get_clear_errors(members, call, message):
    with pytest.raises(InputError, match=message):
        call(members)
