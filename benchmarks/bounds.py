"""Time the bounds: against eclipse-nn, against LipSDP by cvxpy, and on large networks.

    python -m benchmarks.bounds [eclipse] [lipsdp] [large]

The first two need `torch`, `eclipse-nn` and `cvxpy`. Both sides get the same weights and cores,
and run alternately. Each row gives wall time and, as wall time is noisy, CPU time.
"""

import argparse
import functools
import itertools
import math
import resource
import time
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import numpy as np

import lipjax
from tests.lipsdp import lipsdp

_SOLVER_LIMIT = 60  # Seconds.


def _timed(work: Callable[[], Any]) -> tuple[Any, float, float]:
    wall, cpu = time.perf_counter(), time.process_time()
    result = work()
    return result, time.perf_counter() - wall, time.process_time() - cpu


def _compare(name: str, sides: dict[str, Any], repeats: int = 1) -> None:
    runs = [[_timed(work) for work in sides.values()] for _ in range(repeats)]
    for side, results in zip(sides, zip(*runs, strict=True), strict=True):
        value, wall, cpu = np.median([(float(v), *times) for v, *times in results], axis=0)
        print(
            f"{name:24} {side:14} bound {value:<14.8g} {wall:8.3f} s {cpu:8.3f} CPU-s", flush=True
        )


def _kernels(*widths: int) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    shapes = itertools.pairwise(widths)
    return [(rng.normal(size=s) * math.sqrt(2 / s[0])).astype("float32") for s in shapes]


def _ours(kernels: Sequence[np.ndarray], method: str) -> Callable[[], float]:
    def f(x: jax.Array) -> jax.Array:
        return functools.reduce(lambda h, w: jax.nn.relu(h) @ w, kernels[1:], x @ kernels[0])

    return lambda: lipjax.upper_bound(f, np.zeros((1, len(kernels[0])), "float32"), 2, method).value


def against_eclipse() -> None:
    import torch
    from eclipse_nn.LipConstEstimator import LipConstEstimator

    def theirs(kernels: Sequence[np.ndarray]) -> float:
        weights = [torch.tensor(kernel.T, dtype=torch.float64) for kernel in kernels]
        return float(LipConstEstimator(weights=weights).estimate(method="ECLipsE_Fast"))

    for depth, width in [(20, 100), (20, 256), (10, 512), (5, 1024)]:
        kernels = _kernels(784, *[width] * depth, 10)
        sides = {
            "lipjax": _ours(kernels, "default"),
            "eclipse-nn": functools.partial(theirs, kernels),
        }
        _compare(f"MLP {depth} × {width}", sides, repeats=5)


def against_lipsdp() -> None:
    _ours(_kernels(2, 2, 2), "tight")()  # Imports are not timed.
    for widths in [(20, 30, 30, 10), (100, 100, 100, 10)]:
        kernels = _kernels(*widths)
        solve = functools.partial(lipsdp, kernels, solver="SCS", time_limit_secs=_SOLVER_LIMIT)
        sides = {method: _ours(kernels, method) for method in ("default", "tight")}
        _compare("-".join(map(str, widths)), {**sides, "LipSDP (SCS)": solve})
    kernels = _kernels(784, 512, 512, 10)
    _compare("784-512-512-10", {m: _ours(kernels, m) for m in ("product", "default", "tight")})


class _VGG11(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for stage in [(64,), (128,), (256, 256), (512, 512), (512, 512)]:
            for width in stage:
                x = nn.relu(nn.Conv(width, (3, 3))(x))
            x = nn.max_pool(x, (2, 2), (2, 2))
        return nn.Dense(10)(x.reshape(len(x), -1))


class _ResNet18(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def layer(x: jax.Array, width: int, size: int, stride: int) -> jax.Array:
            x = nn.Conv(width, (size, size), stride, size // 2, use_bias=False)(x)
            return nn.BatchNorm(use_running_average=True)(x)

        x = nn.max_pool(nn.relu(layer(x, 64, 7, 2)), (3, 3), (2, 2), ((1, 1), (1, 1)))
        for width in (64, 64, 128, 128, 256, 256, 512, 512):
            stride = width // x.shape[-1]
            branch = layer(nn.relu(layer(x, width, 3, stride)), width, 3, 1)
            x = nn.relu(branch + (x if stride == 1 else layer(x, width, 1, stride)))
        return nn.Dense(1000)(x.mean((1, 2)))


def large_networks() -> None:
    rng = np.random.default_rng(0)

    def draw(leaf: Any) -> np.ndarray:
        if leaf.ndim == 1:
            return rng.random(leaf.shape, "float32") + 0.5
        return rng.standard_normal(leaf.shape, "float32") / math.sqrt(math.prod(leaf.shape[:-1]))

    for name, module, size in [("VGG11", _VGG11(), 32), ("ResNet-18", _ResNet18(), 224)]:
        x = np.zeros((1, size, size, 3), "float32")
        variables = jax.tree.map(draw, jax.eval_shape(module.init, jax.random.key(0), x))
        bound = functools.partial(lipjax.upper_bound, functools.partial(module.apply, variables), x)
        _compare(f"{name} at {size}×{size}", {"lipjax": bound})
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GiB")


def main() -> None:
    parts = {"large": large_networks, "eclipse": against_eclipse, "lipsdp": against_lipsdp}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all by default")
    for name in parser.parse_args().parts or parts:
        if name not in parts:
            parser.error(f"unknown part {name!r}")
        parts[name]()


if __name__ == "__main__":
    main()
