"""LipSDP's bound on a stretch of dense layers with slopes in [0, 1], solved layer by layer.

From M = I, each layer has F = Wᵀ M⁻¹ W and passes on M = Λ − ¼ Λ F Λ, for any positive diagonal Λ
that keeps it positive definite. The stretch's ℓ2 constant is at most √λ_max of the last F. With
Λ = 4c·D² / λ_max(D F D), every positive diagonal D and every c in (0, 1) is feasible.

References:
  Fazlyab et al. 2019, LipSDP; Xu and Sivaranjani 2024, ECLipsE (D = I and c = ½ is its Fast form).
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import linalg, optimize, special

from lipjax.bounds import logs
from lipjax.bounds.matrices import (
    gram,
    largest_eigenvalue,
    outwards,
    shifted_cholesky,
    spectral_norm,
)
from lipjax.errors import SoundnessError

_LARGEST_C = 1 - 1e-4  # Keeps M well enough conditioned for its rounding error to be negligible.
_SHARPNESS = (24, 96, 768)  # Schatten norms of these orders stand in for λ_max, in turn.
_WORK = 6e10  # Evaluations of the descent, times the cubed widths.


class Dense(NamedTuple):
    """The (in, out) matrix exp(scale) · kernel, with `gross` and `error` as in `rounding`."""

    kernel: np.ndarray
    scale: float
    gross: float = logs.ZERO
    error: float = logs.ZERO


class Multiplier(NamedTuple):
    """D's diagonal (None for the identity), and c."""

    diagonal: np.ndarray | None = None
    c: float = 0.5


def prove(layers: Sequence[Dense], multipliers: Sequence[Multiplier]) -> list[tuple[Dense, float]]:
    """Return, for each layer, a square root of its F and the log of the constant up to it.

    There is one multiplier for each layer but the last. The result holds whatever they are.
    """
    results = []
    factor, diagonal, scale, reach, conditioning = None, None, 0.0, 0.0, 1.0
    for layer, multiplier in zip(layers, [*multipliers, None], strict=True):
        root = layer.kernel if diagonal is None else layer.kernel / diagonal[:, None]
        if factor is not None:
            root = linalg.blas.dtrsm(1.0, factor, root.T, side=1, lower=True, trans_a=1).T
        root, size = logs.normalised(root)
        # `reach` bounds the log of the norm of the map that has just been applied to the kernel.
        whitened = Dense(root, scale + layer.scale + size, reach + layer.gross, reach + layer.error)
        margin = 1 + conditioning * (outwards(max(root.shape) ** 2) - 1)
        error = math.exp(min(whitened.error - whitened.scale, 300))
        if multiplier is None or multiplier.diagonal is not None:
            norm = spectral_norm(root[None]) * margin + error
        if multiplier is not None:
            diagonal, c = multiplier
            lower = gram(root.T if diagonal is None else (root * diagonal).T)
            top = largest_eigenvalue(lower)
            if diagonal is None:
                norm = scaled_norm = math.sqrt(top) * margin + error
            else:
                scaled_norm = math.sqrt(top) * margin + error * diagonal.max()
            # The exact D F D is at most the computed one plus (ceiling − top) · I.
            ceiling = scaled_norm**2 or 1.0
            factor = shifted_cholesky(ceiling / c - (ceiling - top), lower)
            if factor is None:
                raise SoundnessError("A multiplier that is feasible by construction is not.")
            scale = whitened.scale + math.log(ceiling / (2 * c)) + (0 if scaled_norm else logs.ZERO)
            least = 1.0 if diagonal is None else diagonal.min()
            reach = scale - math.log(least * math.sqrt(ceiling * (1 / c - 1)))
            conditioning = 1 / (1 - c)
        results.append(
            (
                whitened._replace(scale=whitened.scale + math.log(margin)),
                whitened.scale + float(logs.log(norm)),
            )
        )
    return results


def descend(kernels: Sequence[np.ndarray]) -> list[Multiplier]:
    """Search for the multipliers of the least bound. This proves nothing: pass them to `prove`."""
    widths = [kernel.shape[1] for kernel in kernels[:-1]]
    evaluations = int(
        np.clip(_WORK / sum(width**3 for width in widths), 12, max(210, 105 * len(widths)))
    )
    limits = [(-9.0, 9.0)] * (sum(widths) + len(widths))
    point = np.zeros(len(limits))
    for order in _SHARPNESS:
        options = {
            "maxfun": evaluations // len(_SHARPNESS),
            "maxcor": 20,
            "ftol": 1e-8,
            "gtol": 1e-9,
        }
        point = optimize.minimize(
            lambda point, order=order: _objective(point, kernels, order)[:2],
            point,
            jac=True,
            method="L-BFGS-B",
            bounds=limits,
            options=options,
        ).x
    return _objective(point, kernels, _SHARPNESS[-1])[2]


def _soft_top(matrix: np.ndarray, order: float) -> tuple[float, np.ndarray, np.ndarray, np.ndarray]:
    """Return the Schatten norm, the eigenvalues over it, their vectors and its log's gradient."""
    values, vectors = linalg.eigh(matrix, driver="evd", check_finite=False)
    top = max(values[-1], 1e-200)
    powers = np.maximum(values / top, 0) ** (order - 1)
    total = max(powers @ values / top, 1.0)
    heavy = powers > 1e-14
    gradient = (vectors[:, heavy] * (powers[heavy] / (top * total))) @ vectors[:, heavy].T
    norm = top * total ** (1 / order)
    return norm, values / norm, vectors, gradient


def _objective(
    point: np.ndarray, kernels: Sequence[np.ndarray], order: float
) -> tuple[float, np.ndarray, list[Multiplier]]:
    """Return the log of the smoothed squared bound, its gradient, and the multipliers.

    `point` holds, for each hidden layer, log D and then the logit of c.
    """
    ends = np.cumsum([kernel.shape[1] + 1 for kernel in kernels[:-1]])
    root, loss, tape, multipliers = kernels[0], 0.0, [], []
    for part, kernel in zip(np.split(point, ends[:-1]), kernels[1:], strict=True):
        d, c = np.exp(part[:-1]), special.expit(part[-1])
        scaled = (root * d).T @ (root * d)
        norm, values, vectors, slope = _soft_top(scaled, order)
        half = vectors / np.sqrt(1 - c * values)  # half · halfᵀ = (I − c · D F D / norm)⁻¹
        root = half.T @ (kernel / d[:, None])
        loss += math.log(norm / (4 * c))
        tape.append((d, c, scaled, norm, slope, half @ root, kernel))
        multipliers.append(Multiplier(d, float(np.clip(c * values[-1], 1e-6, _LARGEST_C))))
    norm, _, _, backward = _soft_top(root.T @ root, order)
    loss += math.log(norm)
    gradient = []
    for d, c, scaled, norm, slope, solved, kernel in reversed(tape):
        pulled = solved @ backward
        outer = pulled @ solved.T * (c / norm)
        by_log_c = np.vdot(outer, scaled) - 1
        backward = outer - by_log_c * slope
        by_log_d = 2 * ((backward * scaled).sum(axis=1) - (pulled * kernel).sum(axis=1) / d)
        backward = backward * np.outer(d, d)
        gradient.append(np.append(by_log_d, by_log_c * (1 - c)))
    return loss, np.concatenate(gradient[::-1]), multipliers
