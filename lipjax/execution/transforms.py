"""The constant matrices that turn a 2-D convolution into a few matrix products.

Each method has one form: transform the image and the kernel, multiply them plane by plane over
the channels, and transform back. Far fewer planes are needed than the direct sum has terms.
"""

import dataclasses
import functools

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
class Transform:
    """Matrices to apply in turn. Each stage is (matrix, number of blocks that it acts on)."""

    analysis: tuple[tuple[np.ndarray, int], ...]
    kernel: np.ndarray
    synthesis: tuple[tuple[np.ndarray, int], ...]
    tiles: int = 1


@functools.lru_cache(maxsize=256)
def fourier(rows: Axis, columns: Axis) -> Transform:
    """Return the real DFT on a torus just large enough that nothing wraps onto the image.

    A complex product costs three real ones (Gauss): with planes a, b, a + b and p, q, p + q,
    (a + ib)(p + iq) = (1 − i)·ap − (1 + i)·bq + i·(a + b)(p + q).
    """
    row_in, row_taps, row_out = _waves(rows)
    column_in, column_taps, column_out = _waves(columns)
    period = len(row_in)
    half = np.arange(period // 2 + 1)  # The image is real: the other half is the conjugate.
    row_out = row_out[half] * np.where(2 * half % period == 0, 1, 2)[:, None]

    def planes(z: np.ndarray) -> np.ndarray:
        return np.stack([z.real, z.imag, z.real + z.imag], axis=-2)

    first = np.stack([row_in[half].real, row_in[half].imag], axis=1).reshape(-1, rows.size)
    second = planes(np.hstack([column_in, 1j * column_in])).reshape(-1, 2 * columns.size)
    taps = np.einsum("ua,vb->uvab", row_taps[half], column_taps)
    kernel = planes(taps.reshape(*taps.shape[:2], -1)).reshape(-1, rows.taps * columns.taps)
    third = np.kron(column_out.T, [1 - 1j, -1 - 1j, 1j])
    fourth = np.stack([row_out.real, -row_out.imag], axis=1).reshape(-1, rows.outputs).T
    return Transform(
        analysis=((first, 1), (second, len(half))),
        kernel=kernel,
        synthesis=((np.vstack([third.real, third.imag]), len(half)), (fourth, 1)),
    )


def _waves(axis: Axis) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    period = axis.size + max(*axis.padding, 0)

    def wave(positions: np.ndarray) -> np.ndarray:
        return np.exp(2j * np.pi * np.outer(np.arange(period), positions) / period)

    taps = np.arange(axis.taps) * axis.dilation
    return wave(-np.arange(axis.size)), wave(taps), wave(axis.starts) / period


_POINTS = np.array([0, 1, -1, 0.5, -2])  # And infinity. These keep the rounding error smallest.
_TILE = 4


@functools.lru_cache(maxsize=256)
def winograd(rows: Axis, columns: Axis) -> Transform:
    """Return Winograd's F(4×4, 3×3) (Lavin and Gray 2016), for stride and dilation 1.

    All tiles share 36 kernel planes, which suits small maps with many channels.
    """
    (row_in, taps, row_out), (column_in, _, column_out) = _toom_cook(rows), _toom_cook(columns)
    analysis = np.einsum("pti,quj->pqtuij", row_in, column_in)
    synthesis = np.einsum("ipt,jqu->ijpqtu", row_out, column_out)
    return Transform(
        analysis=((analysis.reshape(-1, rows.size * columns.size), 1),),
        kernel=np.kron(taps, taps),
        synthesis=((synthesis.reshape(rows.outputs * columns.outputs, -1), 1),),
        tiles=row_in.shape[1] * column_in.shape[1],
    )


def _toom_cook(axis: Axis) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return (point, tile, input), (point, tap) and (output, point, tile) for one axis."""

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])

    width, tiles = _TILE + 2, -(-axis.outputs // _TILE)
    read = _TILE * np.arange(tiles)[:, None] + np.arange(width) - axis.padding[0]
    windows = read[..., None] == np.arange(axis.size)
    analysis = np.einsum("wp,twi->pti", np.linalg.inv(evaluation(width)), windows)
    synthesis = np.einsum("po,ut->uopt", evaluation(_TILE), np.eye(tiles))
    return analysis, evaluation(3), synthesis.reshape(-1, width, tiles)[: axis.outputs]
