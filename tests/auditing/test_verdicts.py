import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import lipjax
from lipjax import attacks
from lipjax.auditing import verdicts
from lipjax.errors import InputError, SoundnessError

RNG = np.random.default_rng(0)
W = RNG.normal(size=(6, 3)).astype("float32")
X = RNG.normal(size=(200, 6)).astype("float32")
Y = (X @ W + RNG.normal(size=(200, 3)) / 2).argmax(1)
RADII = [0.3, 0, 1.0, 0.1]


def linear(x):
    return x @ W


def exact_radius(norm):
    """The distance to a linear classifier's nearest decision boundary."""
    w, dual = W.astype(float), {1: math.inf, 2: 2, math.inf: 1}[norm]
    gaps = w.T[Y][:, None] - w.T
    with np.errstate(invalid="ignore"):
        radii = np.einsum("nd,nkd->nk", X, gaps) / np.linalg.norm(gaps, dual, axis=2)
    return np.maximum(np.nanmin(radii, axis=1), 0)


@pytest.mark.parametrize("norm", [1, 2, math.inf])
def test_a_linear_model_gets_the_closed_form_verdicts(norm):
    result, exact = lipjax.audit(linear, X, Y, RADII, norm, clip=None), exact_radius(norm)
    is_robust = exact > np.array(RADII)[:, None]
    np.testing.assert_array_equal(result.certified, is_robust)
    np.testing.assert_array_equal(result.broken, ~is_robust)
    assert not result.undecided.any()
    np.testing.assert_array_equal(result.accuracy, [is_robust.mean(1)] * 2)
    errors = (~is_robust).sum(1)
    clopper_pearson = np.nan_to_num(scipy.stats.beta.ppf(0.95, errors + 1, 200 - errors), nan=1)
    np.testing.assert_allclose(result.risk_bound, clopper_pearson, rtol=1e-6)
    constant = np.linalg.norm(W.T.astype(float), norm)
    assert 0.99 * constant < result.witnessed_constant <= constant <= result.proved_constant

    found = np.isfinite(result.distance)
    assert (linear(result.inputs).argmax(1) != Y)[found].all()
    np.testing.assert_array_equal(result.adversarial_predictions, linear(result.inputs).argmax(1))
    moved = np.linalg.norm(result.inputs.astype(float) - X, norm, axis=1)
    np.testing.assert_allclose(moved, np.where(found, result.distance, 0))
    assert result.notes == []


def test_one_radius_gives_one_verdict_each():
    result = lipjax.audit(linear, X, Y, eps=0.3, clip=None)
    assert (1 * result.certified + result.broken + result.undecided).tolist() == [1] * 200
    assert result.accuracy == (result.certified.mean(), 1 - result.broken.mean())
    assert f"{result.certified.sum()}" in repr(result)


def test_adversarial_inputs_stay_in_range():
    x = np.clip(X, 0, 1)
    result = lipjax.audit(linear, x, linear(x).argmax(1), eps=0.5)
    assert result.broken.sum() > 20
    assert result.inputs.min() == 0
    assert result.inputs.max() == 1


@pytest.mark.parametrize("ending", [jax.nn.sigmoid, lambda z: z])
def test_a_single_output_is_two_classes(ending):
    y = (X[:, 0] > 0).astype(int)
    result = lipjax.audit(lambda x: ending(x[:, :1]), X, y, eps=0.3, clip=None)
    np.testing.assert_array_equal(result.broken, abs(X[:, 0]) < 0.3)
    assert not result.undecided.any()


def loose(x):
    """The linear model again, by a detour that a product of norms cannot see through."""
    stretch = np.diag(np.float32([1, 1, 1, 1, 1, 1024]))
    with jax.named_scope("stretcher"):
        halves = x @ np.hstack([stretch, -stretch])
    return jax.nn.relu(halves) @ (np.vstack([W, -W]) / np.tile(np.diag(stretch), 2)[:, None])


def test_work_is_shared_between_radii(monkeypatch):
    calls, attack = [], attacks.attack

    def spy(f, x, y, eps, *args, **options):
        found = attack(f, x, y, eps, *args, **options)
        calls.extend((X[:, 0].tolist().index(row[0]), eps) for row in x[~found.success] if eps)
        return found

    monkeypatch.setattr(attacks, "attack", spy)
    lipjax.audit(linear, X, Y, RADII, clip=None)
    assert calls == []  # All that could withstand an attack was certified.
    result = lipjax.audit(loose, X, Y, RADII, clip=None)
    np.testing.assert_array_equal(result.broken, exact_radius(2) <= np.array(RADII)[:, None])
    assert len(calls) == len(dict(calls)) > 100  # No example withstood two attacks.


def test_a_vacuous_bound_blames_its_layer():
    (note,) = lipjax.audit(loose, X, Y, 0.1, clip=None).notes
    assert "vacuous at radius 0.1" in note
    assert "Most to blame: stretcher" in note
    assert "lipjax.penalty" in note


def test_without_a_proof_the_attacks_still_run():
    result = lipjax.audit(lambda x: jnp.exp(linear(x) / 4), X, Y, 0.3, clip=None)
    assert result.obstacle.operation == "exp"
    assert "'exp'" in repr(result)
    assert (result.proved_constant, result.risk_bound, result.certified.any()) == (None, 1, False)
    np.testing.assert_array_equal(result.broken, exact_radius(2) <= 0.3)


@pytest.mark.parametrize("y", [(Y + 1) % 3, np.random.default_rng(1).permutation(Y)])
def test_chance_accuracy_blames_the_preprocessing(y):
    assert "class order is probably wrong" in repr(lipjax.audit(linear, X, y, 0, clip=None))


@pytest.mark.parametrize("shift", [0, 50], ids=["not misclassified", "outside the ball"])
def test_an_attack_is_not_taken_at_its_word(shift, monkeypatch):
    def boaster(f, x, y, eps, norm, *_, **__):
        return attacks.Attack(x - shift * W.T[y], np.ones(len(x), bool), eps, norm, "auto")

    monkeypatch.setattr(attacks, "attack", boaster)
    result = lipjax.audit(loose, X, Y, 0.1, clip=None)
    assert not result.broken[exact_radius(2) > 0.1].any()


def test_a_contradicted_proof_is_an_error(monkeypatch):
    def inflated(*args, **options):
        certificate = lipjax.certify(*args, **options)
        return dataclasses.replace(certificate, radius=2 * certificate.radius)

    monkeypatch.setattr(verdicts, "certify", inflated)
    with pytest.raises(SoundnessError, match="certified to radius"):
        lipjax.audit(linear, X, Y, 1.0, clip=None)
    steep = dataclasses.replace(lipjax.lower_bound(linear, X), value=100.0)
    monkeypatch.setattr(verdicts, "lower_bound", lambda *_, **__: steep)
    with pytest.raises(SoundnessError, match="exceeds the proved"):
        lipjax.audit(linear, X, Y, 0, clip=None)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"eps": [0.1, -1]}, "negative"),
        ({"eps": []}, "from 1 to 100"),
        ({"norm": 3}, "1, 2 or"),
        ({"y": Y + 1}, "out of range"),
        ({"clip": (0, 1)}, "clip"),
        ({"attack": "apgd", "eps": 0}, "Choose from"),
        ({"confidence": 95}, "confidence"),
        ({"f": lambda x: jnp.log(linear(x))}, "NaN"),
    ],
)
def test_mistakes(change, message):
    with pytest.raises(InputError, match=message):
        lipjax.audit(**{"f": linear, "x": X, "y": Y, "eps": 0.1, "clip": None, **change})
