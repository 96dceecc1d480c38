"""No Jacobian and no search exceeds a proved bound."""

import math

import numpy as np
import pytest
import random_models

from lipjax.bounds import convolutions, matrices
from lipjax.bounds.windows import Window


@pytest.mark.parametrize("seed", range(24))
def test_random_models(seed):
    cases = random_models.check(seed, draws=2, search=seed == 2)
    assert [case for case in cases if random_models.is_violation(*case[1:])] == []


def random_window(rng):
    size, width, stride, dilation, spacing = rng.integers(1, [9, 5, 4, 3, 4]).tolist()
    spacing, sources = spacing if rng.random() < 0.3 else 1, None
    low, high = rng.integers(-1, 4, 2).tolist()
    if rng.random() < 0.4:
        mode = rng.choice(["wrap", "wrap", "reflect", "edge"])
        sources = tuple(np.pad(np.arange(size), rng.integers(0, 3, 2), mode).tolist())
        size, low, high = len(sources), *(rng.integers(0, 2) * np.array([low, high])).tolist()
    room = (size - 1) * spacing + low + high - (width - 1) * dilation
    return Window(size, max(room, 0) // stride + 1, width, stride, low, dilation, spacing, sources)


def test_the_torus_is_never_below_the_operator():
    # Random models are small enough to have their operators written out, so they miss the torus.
    rng = np.random.default_rng(0)
    for _ in range(1500):
        windows = [random_window(rng) for _ in range(rng.integers(1, 3))]
        groups, *channels = rng.integers(1, 3, 3)
        kernel = rng.normal(size=(groups, math.prod(w.width for w in windows), *channels))
        true = np.linalg.norm(convolutions._operator(kernel, windows), 2, axis=(1, 2)).max()
        assert convolutions._torus_norm(kernel, windows) >= true, windows


@pytest.mark.parametrize("shape", [(9, 5, 7), (40, 20, 30), (5, 70, 90), (3, 200, 150)])
@pytest.mark.parametrize("imaginary", [0, 1j])
def test_spectral_norms_are_just_above_the_singular_value(shape, imaginary):
    real, other = np.random.default_rng(1).normal(size=(2, *shape))
    stack = real + imaginary * other
    true = np.linalg.norm(stack, 2, axis=(1, 2)).max()
    assert true <= matrices.spectral_norm(stack) <= true * (1 + 1e-8)


def test_a_wrong_guess_is_caught(monkeypatch):
    monkeypatch.setattr(matrices, "guess_largest_eigenvalue", lambda *_: 0.999)
    assert matrices.spectral_norm(np.eye(200)[None]) >= 1
