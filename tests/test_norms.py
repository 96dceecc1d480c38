import math

import cvxpy
import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lipjax import norms

length = jax.jit(norms.length, static_argnums=1)
steepest = jax.jit(norms.steepest, static_argnums=1)
project = jax.jit(norms.project, static_argnums=2)
best_corner = jax.jit(norms.best_corner)
seeds = st.integers(0, 2**31)


@pytest.mark.parametrize("p", [1, 1.5, 2, 3, math.inf])
@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_length_matches_numpy_at_any_scale(p, scale):
    v = (scale * np.random.default_rng(0).normal(size=12)).astype("float32")
    assert length(v, p) == pytest.approx(np.linalg.norm(v.astype(float), p), rel=1e-5, abs=0)


@pytest.mark.parametrize("p", [1, 2, math.inf])
@given(seed=seeds, exponent=st.integers(-30, 30))
@settings(max_examples=20)
def test_steepest_direction_attains_the_dual_norm(p, seed, exponent):
    g = (10.0**exponent * np.random.default_rng(seed).normal(size=9)).astype("float32")
    direction, exact = np.asarray(steepest(g, p), float), g.astype(float)
    assert np.linalg.norm(direction, p) == pytest.approx(1, rel=1e-5)
    assert direction @ exact / np.linalg.norm(exact, norms.dual(p)) == pytest.approx(1, rel=1e-5)


@pytest.mark.parametrize("p", [1, 2, math.inf])
def test_zero_has_no_direction_and_no_nan_gradient(p):
    zero = np.zeros(9, "float32")
    assert not np.any(steepest(zero, p))
    assert np.isfinite(jax.jit(jax.grad(norms.length), static_argnums=1)(zero, p)).all()


@pytest.mark.parametrize("p", [1, math.inf])
@given(seed=seeds, eps=st.floats(0.01, 6))
@settings(max_examples=10)
def test_projection_matches_a_convex_solver(p, seed, eps):
    rng = np.random.default_rng(seed)
    delta, x = rng.normal(size=8).astype("float32"), rng.random(8, "float32")
    z = cvxpy.Variable(8)
    inside = [cvxpy.norm(z, p) <= eps, z >= -x, z <= 1 - x]
    cvxpy.Problem(cvxpy.Minimize(cvxpy.sum_squares(z - delta)), inside).solve("CLARABEL")
    np.testing.assert_allclose(project(delta, eps, p, -x, 1 - x), z.value, atol=1e-3)


@given(seed=seeds, eps=st.floats(0.01, 6))
@settings(max_examples=10)
def test_best_corner_matches_a_linear_program(seed, eps):
    rng = np.random.default_rng(seed)
    g, room = rng.normal(size=8).astype("float32"), rng.random(8, "float32")
    z = cvxpy.Variable(8)
    best = cvxpy.Problem(cvxpy.Maximize(g @ z), [cvxpy.norm1(z) <= eps, cvxpy.abs(z) <= room])
    corner = np.asarray(best_corner(g, eps, room))
    assert g @ corner == pytest.approx(best.solve("CLARABEL"), rel=1e-4)
    assert np.abs(corner).sum() <= eps * (1 + 1e-5)
