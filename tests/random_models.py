"""Seeded random models built from everything that has a rule, and the check of their bounds.

The suite runs a slice of this, and `benchmarks/soundness.py` ten thousand models. An architecture
is compiled once and serves many draws of its weights.
"""

import dataclasses
import functools
import itertools
import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import lipjax
from lipjax.bounds.program import read_model
from lipjax.bounds.proofs import Analysis
from lipjax.norms import dual

NORMS = (1.0, 1.5, 2.0, 3.0, math.inf)
ACTIVATIONS = [
    *(getattr(jax.nn, name) for name in ["celu", "elu", "gelu", "hard_sigmoid", "hard_silu"]),
    *(getattr(jax.nn, name) for name in ["hard_tanh", "leaky_relu", "log_sigmoid", "mish"]),
    *(getattr(jax.nn, name) for name in ["relu6", "selu", "sigmoid", "silu", "soft_sign"]),
    *(getattr(jax.nn, name) for name in ["softplus", "sparse_plus", "sparse_sigmoid"]),
    *[jax.nn.squareplus, jnp.tanh, jnp.abs, jnp.sin, *[jax.nn.relu] * 6],
    functools.partial(jax.nn.gelu, approximate=False),
    functools.partial(jax.nn.leaky_relu, negative_slope=-1.5),
    lambda x: jnp.clip(x, -0.5, 2.0),
    lambda x: x + jax.nn.relu(x),
]
_TOLERANCE = 1e-11  # The oracle's own rounding, in float64.


def _single(literal):
    """Round to float32, so that the float64 oracle traces the same function as the proof."""
    return float(np.float32(literal))


class Builder:
    """Draws layers as it applies them. Images are (n, *space, channels); vectors have no space."""

    def __init__(self, seed, weight):
        self.rng, self.weight = np.random.default_rng(seed), weight

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def between(self, low, high, count=None):
        return self.rng.integers(low, high + 1, count).tolist()

    def dense(self, x, width=None):
        width = width or self.between(1, 5)
        return x @ self.weight(x.shape[-1], width) + self.weight(width)

    def einsum(self, x):
        rows = x.reshape(len(x), -1, x.shape[-1])
        count, channels = rows.shape[1:]
        if self.between(0, 1):
            return jnp.einsum("npc,pcd->npd", rows, self.weight(count, channels, 2))
        return jnp.einsum("qp,npc->nqc", self.weight(3, count), rows)

    def convolution(self, x):
        rank, channels = x.ndim - 2, x.shape[-1]
        if rank == 0:
            return self.dense(x)
        groups = self.pick([g for g in (1, 1, 2, channels) if channels % g == 0])
        taps, dilation = self.between(1, 3, rank), self.between(1, 2, rank)
        spacing = self.between(1, 3, rank) if self.between(0, 3) == 0 else [1] * rank
        padding = []
        for n, k, r, d in zip(x.shape[1:], taps, dilation, spacing, strict=False):
            low = self.between(-1 if n > 1 else 0, 2)
            padding.append((low, max(self.between(0, 2), (k - 1) * r - (n - 1) * d - low)))
        kernel = self.weight(*taps, channels // groups, groups * self.between(1, 2))
        space = "HWD"[:rank]
        layout = f"N{space}C", f"{space}IO", f"N{space}C"
        strides = self.between(1, 3, rank)
        return lax.conv_general_dilated(
            x, kernel, strides, padding, spacing, dilation, layout, groups
        )

    def padded_convolution(self, x):
        mode = self.pick(["wrap", "reflect", "edge", "symmetric", "constant"])
        widths = [self.between(0, 2, 2) for _ in x.shape[1:-1]]
        return self.convolution(jnp.pad(x, [(0, 0), *widths, (0, 0)], mode))

    def pooling(self, x):
        window = tuple(self.between(1, 3, x.ndim - 2))
        if not window:
            return self.activation(x)
        average = functools.partial(nn.avg_pool, count_include_pad=bool(self.between(0, 1)))
        pool = self.pick([nn.max_pool, average])
        return pool(x, window, tuple(self.between(1, 2, len(window))), "SAME")

    def reduction(self, x):
        def euclidean(x, axis):
            return jnp.sqrt(jnp.sum(x * x, axis) + 0.25)

        axis = self.between(1, x.ndim - 1)
        reduced = self.pick([jnp.mean, jnp.sum, jnp.max, jnp.min, jax.nn.logsumexp, euclidean])(
            x, axis
        )
        return reduced if reduced.ndim > 1 else reduced[:, None]

    def activation(self, x):
        return self.pick(ACTIVATIONS)(x)

    def parametric(self, x):
        slopes, mask = self.weight(x.shape[-1]), self.rng.random(x.shape[-1]) < 0.5
        return self.pick(
            [
                lambda: jnp.where(x >= 0, x, slopes * x),
                lambda: jnp.maximum(x, slopes * x),
                lambda: jnp.where(mask, jnp.abs(x), x),
            ]
        )()

    def sorting(self, x):
        half = x.shape[-1] // 2
        if half == 0 or self.between(0, 1):
            return jnp.sort(x, axis=self.between(1, x.ndim - 1))
        a, b = x[..., :half], x[..., -half:]
        return jnp.concatenate([jnp.maximum(a, b), self.pick([jnp.minimum, jnp.maximum])(b, a)], -1)

    def batch_norm(self, x):
        mean, variance, scale, bias = (self.weight(x.shape[-1]) for _ in range(4))
        return (x - mean) * (lax.rsqrt(jnp.abs(variance) + _single(1e-5)) * scale) + bias

    def normalisation(self, x):
        module = self.pick([nn.LayerNorm, nn.RMSNorm])(
            epsilon=self.pick([_single(1e-3), 1.0]), use_fast_variance=False
        )
        params = {"scale": self.weight(x.shape[-1]), "bias": self.weight(x.shape[-1])}
        return module.apply({"params": params}, x)

    def softmax(self, x):
        return self.pick([jax.nn.softmax, jax.nn.log_softmax])(x, self.between(1, x.ndim - 1))

    def movement(self, x):
        axis = self.between(1, x.ndim - 1)
        size = x.shape[axis]
        return self.pick(
            [
                lambda: jnp.roll(x, self.between(-2, 2), axis),
                lambda: jnp.flip(x, axis),
                lambda: jnp.repeat(x, 2, axis),
                lambda: jnp.swapaxes(x, 1, axis),
                lambda: jnp.take(x, np.array(self.between(0, size - 1, 3)), axis),
                lambda: lax.slice_in_dim(x, self.between(0, size - 1), size, 2, axis),
                lambda: x.reshape(len(x), -1),
            ]
        )()

    def branches(self, x):
        """Run layers on whole copies or on slices that may overlap, and join the results."""
        size, parts = x.shape[-1], []
        for _ in range(self.between(2, 3)):
            start = self.pick([0, size // 2, self.between(0, size - 1)])
            stop = self.pick([size, max(size // 2, start + 1)])
            parts.append(self.layers(x[..., start:stop], self.between(0, 2), nested=True))
        parts = [part.reshape(len(x), -1) for part in parts]
        width = min(part.shape[1] for part in parts)
        join = self.pick([None, jnp.add, jnp.subtract, jnp.maximum])
        if join is None:
            return jnp.concatenate(parts, 1)
        return functools.reduce(join, [part[:, :width] for part in parts])

    def residual(self, x):
        return x + self.dense(self.activation(self.dense(x)), x.shape[-1])

    def perceptron(self, x):
        for _ in range(self.between(1, 3)):
            x = self.activation(self.dense(x))
        return self.dense(x)

    def scanned(self, x):
        act, kernels = self.pick(ACTIVATIONS), self.weight(2, x.shape[-1], x.shape[-1])
        return lax.scan(jax.checkpoint(lambda h, w: (act(h @ w), None)), x, kernels)[0]

    def members(self, x):
        """An ensemble under `vmap`: averaged, side by side, or with one output each."""
        x, act, width = x.reshape(len(x), -1), self.pick(ACTIVATIONS), self.pick([1, 3])
        weights = self.weight(3, x.shape[1], 4), self.weight(3, 4, width)
        outputs = jax.vmap(lambda a, b: act(x @ a) @ b, out_axes=1)(*weights)
        return outputs.mean(1) if self.between(0, 1) else outputs.reshape(len(x), -1)

    def layers(self, x, count, nested=False):
        kinds = [self.dense, self.einsum, self.pooling, self.reduction, self.parametric]
        kinds += [self.sorting, self.batch_norm, self.normalisation, self.softmax, self.movement]
        kinds += [self.convolution, self.padded_convolution, self.activation] * 2
        kinds += [self.residual, self.perceptron, self.scanned, self.members]
        for _ in range(count):
            x = self.pick(kinds if nested else [*kinds, *[self.branches] * 3])(x)
            if x[0].size > 200:
                x = x.reshape(len(x), -1)[:, :: x[0].size // 20]
        return x

    def model(self, x):
        # Shallow models have bounds close to their Jacobians, so that a small fault shows.
        x = self.layers(x, self.pick([1, 1, 2, 2, 3, 4])).reshape(len(x), -1)
        return self.pick([lambda x: x, self.dense, self.members])(x) if x.shape[1] < 40 else x


@dataclasses.dataclass(frozen=True)
class Architecture:
    seed: int

    @functools.cached_property
    def shape(self):
        rng = np.random.default_rng([self.seed, 1])
        rank = rng.choice([0, 1, 2, 2, 3])
        return (*rng.integers(2, [0, 9, 5, 3][rank] + 1, rank).tolist(), int(rng.integers(1, 5)))

    @functools.cached_property
    def weight_shapes(self):
        shapes = []

        def record(*shape):
            shapes.append(shape)
            return np.zeros(shape, "float32")

        jax.eval_shape(Builder(self.seed, record).model, np.zeros((2, *self.shape), "float32"))
        return shapes

    @functools.cached_property
    def apply(self):
        def apply(weights, x):
            remaining = iter(weights)
            return Builder(self.seed, lambda *_: next(remaining)).model(x)

        return jax.jit(apply)

    @functools.cached_property
    def _jacobians(self):
        def one(weights, x):
            return self.apply(weights, x.reshape(1, *self.shape))[0]

        options = {"xla_backend_optimization_level": 0}
        return jax.jit(jax.vmap(jax.jacfwd(one, 1), (None, 0)), compiler_options=options)

    def jacobians(self, weights, points):
        """Return the float64 Jacobian at each point, as (point, output, input)."""
        with jax.enable_x64():
            wide = [w.astype(float) for w in weights]
            found = np.asarray(self._jacobians(wide, points.reshape(len(points), -1)))
        return found[np.isfinite(found).all(axis=(1, 2))]

    def weights(self, rng):
        """Draw weights from tiny to huge, and with the structure that makes bounds tight."""
        spread = rng.choice([0, 0, 1, 6])
        kind = rng.choice(["normal", "positive", "signs", "sparse"])

        def draw(shape):
            w = rng.standard_normal(shape)
            w = {"positive": abs(w), "signs": np.sign(w), "sparse": w * (w > 0.5)}.get(kind, w)
            return (w * 10 ** rng.uniform(-spread, spread)).astype("float32")

        return [draw(shape) for shape in self.weight_shapes]


def _length(vectors, p):
    return np.linalg.norm(vectors, p, axis=-1)


def operator_norm(jacobians, p):
    """Return the largest ℓp norm of the matrices: exact for 1, 2 and ∞, otherwise from below."""
    if p in (1, 2, math.inf):
        return np.linalg.norm(jacobians, p, axis=(1, 2)).max(initial=0)
    scale = np.abs(jacobians).max(initial=0) or 1.0
    matrices, v = jacobians / scale, np.ones((len(jacobians), jacobians.shape[2]))
    for matrix, order in [(matrices, p), (matrices.swapaxes(1, 2), dual(p))] * 4:
        v = np.einsum("nij,nj->ni", matrix, v)  # Boyd's power method.
        v = np.sign(v) * (abs(v) / abs(v).max(1, keepdims=True).clip(1e-300)) ** (order - 1)
    ratios = _length(np.einsum("nij,nj->ni", matrices, v), p) / _length(v, p).clip(1e-300)
    return scale * ratios.max(initial=0)


def check(seed, draws, search=False):
    """Yield (what, witnessed, proved) for `draws` models of architecture number `seed`."""
    architecture = Architecture(seed)
    for draw in range(draws):
        rng = np.random.default_rng([seed, 2, draw])
        weights = architecture.weights(rng)
        f = jax.tree_util.Partial(architecture.apply, weights)
        sizes = 10.0 ** rng.integers(-3, 4, (16,) + (1,) * len(architecture.shape))
        points = rng.standard_normal((16, *architecture.shape)) * sizes
        x = points.astype("float32")
        jacobians, program = architecture.jacobians(weights, points), read_model(f, x)
        cases = [(program, p, "default") for p in (1.0, 2.0, math.inf, NORMS[1 + draw % 2 * 2])]
        if draw % 8 == 0:
            cases.append((program, 2.0, "tight"))
            cases.append((read_model(f, x, products=False), rng.choice(NORMS), "product"))
        for steps, p, method in cases:
            name, analysis = (
                f"seed {seed}, draw {draw}, {method}, p={p}",
                Analysis(steps, p, method),
            )
            yield name, operator_norm(jacobians, p), analysis.bound.value
            if search and method == "default" and p == NORMS[seed % 3 * 2]:
                witness = lipjax.lower_bound(f, x, norm=p, steps=5)
                yield f"{name}, search", witness.value, analysis.bound.value
            if 1 < steps.outputs <= 6:
                for y, j in itertools.combinations(range(steps.outputs), 2):
                    rows = jacobians[:, y], jacobians[:, j]
                    slack = _TOLERANCE * sum(_length(row, dual(p)) for row in rows)
                    slope = (_length(rows[0] - rows[1], dual(p)) - slack).max(initial=0)
                    yield f"{name}, K[{y}, {j}]", slope, math.exp(analysis.log_pairwise[y, j])


def is_violation(witnessed, proved):
    return not witnessed <= proved * (1 + _TOLERANCE)
