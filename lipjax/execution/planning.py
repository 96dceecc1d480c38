"""Which kernel computes a convolution fastest, by a count of its work."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator

from jax import Array

from lipjax.execution import kernels
from lipjax.execution.transforms import Axis, Transform, fourier, joint, separable, winograd

Kernel = Callable[[Array, Array, tuple[Axis, Axis], kernels.Product], Array]

# Costs in multiply-adds, fitted to timings on AVX-512 cores.
_MOVE = 20  # Writing an element and reading it back.
_LOAD = 32  # Packing a weight for a matrix product.
_LANES = 16  # A product with fewer columns than this leaves lanes idle.
_LONGEST_AXIS = 72  # Past this a transform costs more than it saves.
_LARGEST_WEIGHTS = 2**25  # Elements of a transformed kernel.


@dataclasses.dataclass(frozen=True)
class Convolution:
    """The shape of a 2-D convolution."""

    axes: tuple[Axis, Axis]
    examples: int
    channels: int
    features: int
    groups: int

    @property
    def inputs(self) -> int:
        return math.prod(axis.size for axis in self.axes)

    @property
    def outputs(self) -> int:
        return math.prod(axis.outputs for axis in self.axes)

    @property
    def taps(self) -> int:
        return math.prod(axis.taps for axis in self.axes)


def fastest(conv: Convolution, *, direct: bool, fixed_weights: bool) -> Kernel | None:
    """Return the best kernel, or None for XLA's own.

    Args:
      conv: what to compute.
      direct: allow only kernels that add up the same terms as the definition.
      fixed_weights: the weights are transformed once for many calls.
    """
    if min(axis.outputs for axis in conv.axes) < 1:
        return None
    if conv.groups > 1:
        is_depthwise = conv.groups == conv.channels == conv.features
        return kernels.depthwise_convolution if is_depthwise else None
    if conv.taps == 1:
        return kernels.pointwise_convolution
    if conv.inputs < conv.taps and conv.outputs <= conv.taps:  # XLA is 100 times slower here.
        return kernels.dense_convolution
    if conv.channels <= 3 and conv.features < _LANES <= conv.examples:
        return kernels.narrow_convolution
    return min(_candidates(conv, direct, fixed_weights), key=lambda pair: pair[0])[1]


def _candidates(
    conv: Convolution, direct: bool, fixed_weights: bool
) -> Iterator[tuple[float, Kernel | None]]:
    """Yield (work per example, kernel)."""
    terms, pairs = conv.outputs * conv.taps, conv.channels * conv.features
    # XLA's kernel needs many channels on its output side, which backwards is the input side.
    sides = (conv.features,) if direct and fixed_weights else (conv.features, conv.channels)
    idle = sum(1 if side >= _LANES else 4 * _LANES / side for side in sides) / len(sides)
    yield terms * pairs * idle, None
    copies = terms * conv.channels * (2 * _MOVE + max(conv.features, _LANES))
    copies += conv.outputs * conv.features * _MOVE
    yield copies, kernels.patch_convolution
    if conv.features >= 2 * _LANES and conv.channels < _LANES:
        yield (terms * pairs + copies) / 2, kernels.widening_convolution
    for transform in () if direct else _transforms(conv.axes):
        if len(transform.kernel) * pairs <= _LARGEST_WEIGHTS:
            kernel = functools.partial(kernels.transformed_convolution, transform=transform)
            yield _transformed_work(conv, transform, fixed_weights), kernel


@functools.lru_cache(maxsize=256)
def _transforms(axes: tuple[Axis, Axis]) -> list[Transform]:
    longest = max(axis.size + max(*axis.padding, 0) for axis in axes)
    if longest > _LONGEST_AXIS:
        return []
    is_3x3 = all((axis.taps, axis.stride, axis.dilation) == (3, 1, 1) for axis in axes)
    return [
        combine(*map(algorithm, axes))
        for algorithm in ([fourier, winograd] if is_3x3 else [fourier])
        for combine in ([separable, joint] if longest < 10 else [separable])
    ]


def _transformed_work(conv: Convolution, transform: Transform, fixed_weights: bool) -> float:
    def stages(matrices: tuple, elements: float) -> float:
        work = elements * _MOVE
        for matrix, _ in matrices:
            elements *= matrix.shape[0] / matrix.shape[1]
            work += elements * (matrix.shape[1] + _MOVE)
        return work

    planes = len(transform.kernel) * transform.tiles
    per_weight = _LOAD if fixed_weights else _LOAD + _MOVE + conv.taps
    return (
        stages(transform.analysis, conv.inputs) * conv.channels
        + stages(transform.synthesis, planes) * conv.features
        + planes * conv.channels * max(conv.features, _LANES)
        + len(transform.kernel) * conv.channels * conv.features * per_weight / conv.examples
    )
