"""Proved spectral norms of matrices, in float64 and rounded outwards."""

import functools
import math
from typing import Any

import numpy as np
from scipy import linalg
from threadpoolctl import ThreadpoolController

from lipjax.bounds.logs import ROUNDOFF

_SMALL = 64  # Up to this order, a batched eigensolver beats one factorisation per matrix.
_LANCZOS_STEPS = 96


@functools.cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


def one_thread() -> Any:
    """Return a context in which BLAS uses one thread.

    A proof alternates between NumPy's and SciPy's BLAS, whose idle threads spin. Left alone they
    starve each other, and on a busy machine a proof takes ten times as long.
    """
    return _thread_pools().limit(limits=1, user_api="blas")


def outwards(terms: int) -> float:
    """Return a relative margin above the rounding error of a stable method on `terms` entries."""
    return 1 + ROUNDOFF * (8 * terms + 1024)


def spectral_norm(matrices: np.ndarray, at_least: float = 0.0) -> float:
    """Bound the largest singular value among a stack of real or complex matrices from above.

    Their entries must be of moderate size. The result is never below `at_least`.

    >>> round(spectral_norm(np.array([[[1.0, 2], [3, 4], [5, 6]]])), 6)
    9.525518
    """
    if matrices.shape[-2] > matrices.shape[-1]:
        matrices = matrices.swapaxes(-1, -2)
    margin = outwards(math.prod(matrices.shape[-2:]))
    largest = (at_least / margin) ** 2
    if matrices.shape[-2] <= _SMALL:
        grams = matrices @ matrices.conj().swapaxes(-1, -2)
        squares = grams @ grams if grams.shape[-1] > 8 else None
        if squares is not None:  # ‖G²‖_F ≥ ‖G‖² rules most matrices out at once.
            ceilings = np.sqrt(np.linalg.norm(squares, axis=(-2, -1))) * margin
            largest = max(largest, np.linalg.eigvalsh(grams[ceilings.argmax()])[-1])
            grams = grams[ceilings >= largest]
        largest = np.linalg.eigvalsh(grams).max(initial=largest)
    else:
        for matrix in matrices:
            lower = gram(matrix)
            if not (largest > 0 and is_above(largest, lower)):
                largest = max(largest, largest_eigenvalue(lower))
    return max(math.sqrt(largest) * margin, at_least)


def gram(matrix: np.ndarray) -> np.ndarray:
    """Return the lower triangle of matrix · matrixᴴ, or of its conjugate."""
    name = "herk" if np.iscomplexobj(matrix) else "syrk"
    update = linalg.get_blas_funcs(name, (matrix,))
    if matrix.flags.f_contiguous:
        return update(1.0, matrix, lower=True)
    return update(1.0, matrix.T, trans=2, lower=True)


def shifted_cholesky(ceiling: float, lower: np.ndarray) -> np.ndarray | None:
    """Return the Cholesky factor of ceiling · I − A, if that is positive definite."""
    shifted = np.negative(lower, order="F")
    shifted[np.diag_indices_from(shifted)] += ceiling
    factorise = linalg.get_lapack_funcs("potrf", (shifted,))
    factor, failure = factorise(shifted, lower=True, overwrite_a=True, clean=False)
    return None if failure or not np.isfinite(factor[-1, -1]) else factor


def is_above(ceiling: float, lower: np.ndarray) -> bool:
    """Say whether `ceiling` exceeds every eigenvalue of the Hermitian matrix `lower`."""
    return shifted_cholesky(ceiling, lower) is not None


def largest_eigenvalue(lower: np.ndarray) -> float:
    """Return the largest eigenvalue of a positive semi-definite matrix, given its lower triangle.

    A quick guess counts only once a Cholesky factorisation has proved that nothing lies above it.
    """
    if len(lower) > 2 * _SMALL:
        guess = guess_largest_eigenvalue(lower, 1e-11) * (1 + 1e-9)
        if is_above(guess, lower):
            return guess
    return max(float(linalg.eigvalsh(lower, driver="ev", check_finite=False)[-1]), 0.0)


def guess_largest_eigenvalue(lower: np.ndarray, tolerance: float) -> float:
    """Approach the largest eigenvalue from below, by Lanczos' method. This proves nothing."""
    multiply = linalg.get_blas_funcs("hemv" if np.iscomplexobj(lower) else "symv", (lower,))
    vector = np.random.default_rng(0).standard_normal(len(lower)).astype(lower.dtype)
    vector /= np.linalg.norm(vector)
    previous, length, guess = np.zeros_like(vector), 0.0, 0.0
    diagonal: list[float] = []
    beside: list[float] = []
    for step in range(1, _LANCZOS_STEPS + 1):
        residual = multiply(1.0, lower, vector, beta=-length, y=previous, lower=True)
        diagonal.append(np.vdot(vector, residual).real)
        residual -= diagonal[-1] * vector
        length = math.sqrt(np.vdot(residual, residual).real)
        exhausted = length <= 1e-10 * diagonal[0]
        if exhausted or step % 6 == 0:
            earlier, guess = guess, linalg.lapack.dsterf(diagonal, beside or [0.0])[0][-1]
            if exhausted or guess - earlier <= tolerance * guess:
                break
        beside.append(length)
        previous, vector = vector, residual / length
    return float(guess)
