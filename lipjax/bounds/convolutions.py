"""Operator norms of convolutions, and of dense maps as those with no spatial axes.

A kernel is (groups, taps, channels in, channels out), with one `Window` for each spatial axis.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lipjax.bounds import logs
from lipjax.bounds.logs import Log
from lipjax.bounds.matrices import outwards, spectral_norm
from lipjax.bounds.windows import Window, along_axes

_CHUNK = 2**21  # Entries of frequency responses held at once.


def absolute_norm(kernel: Any, windows: Sequence[Window], p: float) -> Log:
    """Return the ℓ1 norm (largest column sum) or the ℓ∞ norm (largest row sum), differentiably.

    It is exact unless padding lets one window read the same input twice.
    """
    sums = abs(kernel).sum(axis=3 if p == 1 else 2).swapaxes(1, 2)
    sums = sums.reshape(*sums.shape[:2], *(window.width for window in windows))
    patterns = [w.column_patterns if p == 1 else w.row_patterns for w in windows]
    return logs.log(along_axes(patterns, sums).max())


def euclidean_norm(kernel: np.ndarray, windows: Sequence[Window], effort: int = 1) -> float:
    """Bound the ℓ2 norm from above. `effort` multiplies the size up to which it is exact."""
    if not windows:
        return spectral_norm(kernel[:, 0])
    groups, _, channels_in, channels_out = kernel.shape
    inputs = math.prod(window.inputs for window in windows)
    outputs = math.prod(window.outputs for window in windows)
    short, long = sorted([inputs * channels_in, outputs * channels_out])
    # The torus is loosest on the smallest maps, so they are worth the most work.
    budget = 2**33 if min(inputs, outputs) <= 16 else 2**30 if min(inputs, outputs) <= 64 else 2**25
    fits = groups * short * long <= 2**23 * effort and inputs * outputs * kernel.shape[1] <= 2**24
    if fits and groups * short**2 * long <= budget * effort**2:
        norm = spectral_norm(_operator(kernel, windows)) * outwards(kernel.size)
        return norm + _summing_error(kernel) * math.sqrt(_most_copies(windows))
    sums = [absolute_norm(kernel, windows, p) for p in (1, math.inf)]
    return min(_torus_norm(kernel, windows), math.exp(sum(sums) / 2) * outwards(kernel.size))


def _summing_error(kernel: np.ndarray) -> float:
    """Bound the norm that rounding can hide where taps are added up, however they cancel.

    It also covers a norm so far below the kernel's entries that its powers underflow.
    """
    return (outwards(kernel.shape[1]) - 1) * float(np.abs(kernel).sum(axis=(1, 2, 3)).max())


def _most_copies(windows: Sequence[Window]) -> float:
    """Return the most outputs that read one input at one tap."""
    return math.prod(float(window.column_patterns.max()) for window in windows)


def _operator(kernel: np.ndarray, windows: Sequence[Window]) -> np.ndarray:
    """Return each group's matrix, written out."""
    meets = [(w.taps[:, None] == np.arange(w.inputs)[:, None]).astype(float) for w in windows]
    incidence = functools.reduce(np.kron, meets)  # (output, input, tap)
    blocks = np.tensordot(incidence, kernel, (2, 1)).transpose(2, 0, 4, 1, 3)
    return blocks.reshape(len(kernel), len(incidence) * kernel.shape[3], -1)


def _torus_norm(kernel: np.ndarray, windows: Sequence[Window]) -> float:
    """Bound the norm by that of a circular convolution that holds this one as a submatrix.

    Strides split the input into phases, and a transposed convolution splits the output. The
    Fourier transform then leaves one small matrix for each frequency.
    """
    responses, copies = zip(*map(_response, windows), strict=True)
    counts = [len(response) for response in responses]
    counts[-1] = counts[-1] // 2 + 1  # The kernel is real: the other half are conjugates.
    phases_out, phases_in = (math.prod(r.shape[axis] for r in responses) for axis in (1, 2))
    groups, taps, channels_in, channels_out = kernel.shape
    flat = kernel.swapaxes(0, 1).reshape(taps, -1)
    # In a shuffled order, few frequencies set a new record and need an eigenvalue.
    order = np.random.default_rng(0).permutation(math.prod(counts))
    chunk = max(1, _CHUNK // (phases_in * phases_out * max(flat.shape)))
    largest = 0.0
    for start in range(0, len(order), chunk):
        frequencies = np.unravel_index(order[start : start + chunk], counts)
        waves = functools.reduce(
            _kron_each, [r[f] for r, f in zip(responses, frequencies, strict=True)]
        )
        rows = waves.reshape(-1, taps)
        blocks = rows.real @ flat
        if rows.imag.any():
            blocks = blocks + 1j * (rows.imag @ flat)
        blocks = blocks.reshape(-1, phases_out, phases_in, groups, channels_in, channels_out)
        shape = -1, phases_in * channels_in, phases_out * channels_out
        largest = spectral_norm(blocks.transpose(0, 3, 2, 4, 1, 5).reshape(shape), largest)
    return (largest + _summing_error(kernel)) * math.sqrt(math.prod(copies))


def _kron_each(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    product = np.einsum("fabk,fcdl->facbdkl", a, b)
    return product.reshape(len(a), *(m * n for m, n in zip(a.shape[1:], b.shape[1:], strict=True)))


def _response(window: Window) -> tuple[np.ndarray, int]:
    """Return one axis's (frequency, output phase, input phase, tap) factors of the transform.

    The second result is the most copies of one input that the torus takes for distinct ones.
    """
    stride, spacing = window.stride, window.spacing
    # Output spacing·o + a reads, at tap k, input stride·(o + shift) + b.
    reach = np.arange(spacing)[:, None] * stride + np.arange(window.width) * window.dilation
    step, between = np.divmod(reach - window.low, spacing)
    a, k = np.nonzero(between == 0)
    shift, b = np.divmod(step[a, k], stride)
    inputs, outputs = -(-window.size // stride), -(-window.outputs // spacing)
    copies = 1
    if len(np.unique(shift)) <= 1 and window.sources is None:  # No two windows overlap.
        period, shift = 1, shift * 0
    elif _is_circular(window):
        period = window.inputs // stride
    else:
        period = max(inputs - shift.min(initial=0), outputs + shift.max(initial=0))
        if window.sources is not None:
            sources = np.array(window.sources)
            copies = np.bincount(sources[sources >= 0]).max()
    distinct, b = np.unique(b, return_inverse=True)
    factors = np.zeros((period, spacing, max(len(distinct), 1), window.width), complex)
    factors[:, a, b, k] = np.exp(
        2j * np.pi * (np.outer(np.arange(period), shift) % period) / period
    )
    return factors, copies


def _is_circular(window: Window) -> bool:
    """Say whether the window slides at most once round a ring of its inputs."""
    size, taps = window.inputs, window.taps
    if window.sources is None or window.spacing > 1 or size % window.stride or taps.min() < 0:
        return False
    starts = np.arange(window.outputs)[:, None] * window.stride
    ring = (taps[0, 0] + starts + np.arange(window.width) * window.dilation) % size
    return window.outputs * window.stride <= size and np.array_equal(taps, ring)
