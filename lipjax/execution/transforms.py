"""The constant matrices that turn a 2-D convolution into a few matrix products.

Each method has one form: transform the image and the kernel, multiply them plane by plane over
the channels, and transform back. Far fewer planes are needed than the direct sum has terms.
"""

import dataclasses
import functools
import math

import numpy as np


@dataclasses.dataclass(frozen=True)
class Axis:
    """One spatial axis of a convolution."""

    size: int
    taps: int
    stride: int
    dilation: int
    padding: tuple[int, int]

    @property
    def outputs(self) -> int:
        reach = (self.taps - 1) * self.dilation + 1
        return (self.size + sum(self.padding) - reach) // self.stride + 1

    @property
    def starts(self) -> np.ndarray:
        """Where each output's window starts in the unpadded input."""
        return np.arange(self.outputs) * self.stride - self.padding[0]

    def incidence(self) -> np.ndarray:
        """Return ones at each (input, output, tap) that meet."""
        positions = self.starts[:, None] + np.arange(self.taps) * self.dilation
        return (np.arange(self.size)[:, None, None] == positions).astype(float)


@dataclasses.dataclass(frozen=True, eq=False)
class Algorithm:
    """A 1-D convolution as `synthesis · ((kernel · taps) ⊙ (analysis · input))`.

    The shapes are (plane, tile, input), (plane, tap) and (output, plane, tile).
    """

    analysis: np.ndarray
    kernel: np.ndarray
    synthesis: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Transform:
    """A 2-D convolution. Each stage is a matrix and the number of blocks that it acts on."""

    analysis: tuple[tuple[np.ndarray, int], ...]
    kernel: np.ndarray
    synthesis: tuple[tuple[np.ndarray, int], ...]
    tiles: int


@functools.lru_cache(maxsize=256)
def fourier(axis: Axis) -> Algorithm:
    """Return the real DFT on a circle just large enough that nothing wraps onto the input.

    A complex product costs three real ones (Gauss): with planes a, b, a + b and p, q, p + q,
    (a + ib)(p + iq) = (1 − i)·ap − (1 + i)·bq + i·(a + b)(p + q).
    """
    period = axis.size + max(*axis.padding, 0)
    analysis, kernel, synthesis = [], [], []
    for frequency in range(period // 2 + 1):  # The other half are the conjugates.
        read, taps, written = (
            np.exp(2j * np.pi * frequency * positions / period)
            for positions in (
                -np.arange(axis.size),
                np.arange(axis.taps) * axis.dilation,
                axis.starts,
            )
        )
        is_real = 2 * frequency % period == 0
        for part, weight in [(1, 1)] if is_real else [(1, 2 - 2j), (-1j, -2 - 2j), (1 - 1j, 2j)]:
            analysis.append((part * read).real)
            kernel.append((part * taps).real)
            synthesis.append((weight * written).real / period)
    return Algorithm(
        np.array(analysis)[:, None], np.array(kernel), np.array(synthesis).T[..., None]
    )


_POINTS = np.array([0, 1, -1, 0.5, -2])  # And infinity. These keep the rounding error small.
_TILE = 4


@functools.lru_cache(maxsize=256)
def winograd(axis: Axis) -> Algorithm:
    """Return Winograd's F(4, 3) (Lavin and Gray 2016), for 3 taps with stride and dilation 1."""

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])

    width, tiles = _TILE + 2, -(-axis.outputs // _TILE)
    read = _TILE * np.arange(tiles)[:, None] + np.arange(width) - axis.padding[0]
    windows = read[..., None] == np.arange(axis.size)
    analysis = np.einsum("wp,twi->pti", np.linalg.inv(evaluation(width)), windows)
    synthesis = np.einsum("po,ut->uopt", evaluation(_TILE), np.eye(tiles))
    return Algorithm(analysis, evaluation(3), synthesis.reshape(-1, width, tiles)[: axis.outputs])


def separable(rows: Algorithm, columns: Algorithm) -> Transform:
    """Transform along the columns, then along the rows."""
    down, across = (a.analysis.reshape(-1, a.analysis.shape[2]) for a in (rows, columns))
    up, back = (a.synthesis.reshape(len(a.synthesis), -1) for a in (rows, columns))
    return Transform(
        analysis=((across, down.shape[1]), (down, 1)),
        kernel=np.kron(np.repeat(rows.kernel, rows.analysis.shape[1], axis=0), columns.kernel),
        synthesis=((up, 1), (back, len(up))),
        tiles=columns.analysis.shape[1],
    )


def joint(rows: Algorithm, columns: Algorithm) -> Transform:
    """Transform both axes by one matrix: more arithmetic and fewer passes, for small maps."""
    analysis = np.einsum("pti,quj->pqtuij", rows.analysis, columns.analysis)
    synthesis = np.einsum("ipt,jqu->ijpqtu", rows.synthesis, columns.synthesis)
    return Transform(
        analysis=((analysis.reshape(-1, math.prod(analysis.shape[4:])), 1),),
        kernel=np.kron(rows.kernel, columns.kernel),
        synthesis=((synthesis.reshape(math.prod(synthesis.shape[:2]), -1), 1),),
        tiles=math.prod(analysis.shape[2:4]),
    )
