"""Constants with a known value. A triple is for the norms 1, 2 and infinity."""

import functools
import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from lipjax import upper_bound
from lipjax.bounds.slopes import SMOOTH

ROOT2 = math.sqrt(2)
W = np.array([[1.0, 2], [3, 4], [5, 6]], "float32")
RNG = np.random.default_rng(0)


def triple(f, *shape, **options):
    x = np.zeros((1, *shape), "float32")
    return [upper_bound(f, x, p, **options).value for p in (1, 2, math.inf)]


def exact(f, *shape):
    """Return the three norms of an affine function, from its matrix."""
    size = math.prod(shape)
    points = np.eye(size + 1, size, dtype="float32").reshape(-1, *shape)
    values = np.asarray(jax.jit(f)(points), float).reshape(size + 1, -1)
    return [np.linalg.norm((values[:-1] - values[-1]).T, p) for p in (1, 2, math.inf)]


def convolution(kernel, strides=None, padding="SAME", **options):
    space = "HWD"[: kernel.ndim - 2]
    return functools.partial(
        lax.conv_general_dilated,
        rhs=kernel.astype("float32"),
        window_strides=strides or (1,) * len(space),
        padding=padding,
        dimension_numbers=(f"N{space}C", f"{space}IO", f"N{space}C"),
        **options,
    )


def halves(combine):
    return lambda x: combine(*jnp.split(x, 2, axis=-1))


def joined(*parts):
    return jnp.concatenate(parts, axis=-1)


def pairs(x):
    return x.reshape(len(x), -1, 2)


MASK, SIGNS = np.arange(6) < 3, np.array([1, -1] * 3, "float32")
VECTORS = {
    "dense": (lambda x: x[:, :3] @ W, (11, 9.525518, 12)),
    "einsum": (lambda x: jnp.einsum("io,ni->on", W, x[:, :3]).T, (11, 9.525518, 12)),
    "two copies": (lambda x: joined(x, x), (2, ROOT2, 1)),
    "three copies": (lambda x: jnp.repeat(x, 3, axis=1), (3, math.sqrt(3), 1)),
    "gather": (lambda x: x[:, np.array([1, 1, 4])], (2, ROOT2, 1)),
    "overwrite": (lambda x: jnp.asarray(x).at[:, 1].set(x[:, 0]), (2, ROOT2, 1)),
    "roll and pad": (lambda x: jnp.pad(jnp.roll(x, 2, 1), ((0, 0), (1, 3))), (1, 1, 1)),
    "residual": (lambda x: x + jax.nn.relu(x), (2, 2, 2)),
    "sum of halves": (halves(jnp.add), (1, ROOT2, 2)),
    "abs of a half": (halves(lambda a, b: joined(a, abs(b))), (1, 1, 1)),
    "dense on each half": (halves(lambda a, b: joined(a @ W, b @ W)), (11, 9.525518, 12)),
    "abs under a mask": (lambda x: jnp.where(MASK, abs(x), x), (1, 1, 1)),
    "abs by signs": (lambda x: jnp.maximum(x, SIGNS * x), (1, 1, 1)),
    "maxmin": (halves(lambda a, b: joined(jnp.maximum(a, b), jnp.minimum(b, a))), (1, 1, 1)),
    "maxmin by axis": (lambda x: joined(pairs(x).max(2), pairs(x).min(2)), (1, 1, 1)),
    "maxmax": (halves(lambda a, b: joined(jnp.maximum(a, b), jnp.maximum(b, a))), (2, ROOT2, 1)),
    "groupsort": (lambda x: jnp.sort(x.reshape(len(x), 2, 3), axis=-1), (1, 1, 1)),
    "l2 pooling": (lambda x: jnp.sqrt((pairs(x) * pairs(x)).sum(2) + 1e-6), (1, 1, ROOT2)),
    "length": (lambda x: jnp.linalg.norm(x, axis=1), (1, 1, math.sqrt(6))),
    "softmax": (jax.nn.softmax, (0.5, 0.5, 0.5)),
    "standardize": (lambda x: jax.nn.standardize(x, epsilon=0.01), (600**0.5, 10, 600**0.5)),
    "logsumexp": (lambda x: jax.nn.logsumexp(pairs(x), 2), (1, 1, 1)),
    "unshifted logsumexp": (lambda x: jnp.log(jnp.exp(x).sum(1)), (1, 1, 1)),
    "log softmax": (jax.nn.log_softmax, (5, math.sqrt(6), 2)),
    "normalised input": (lambda x: (x - 0.5) / np.float32([1, 2, 0.25] * 2), (4, 4, 4)),
    "bounded square": (lambda x: jnp.clip(x, -1, 3) ** 2, (6, 6, 6)),
    # The mask is that of float32, in which 1 + 1e-9 is 1.
    "rounded mask": (lambda x: jnp.where(jnp.ones(6) + 1e-9 > 1, x, 3 * x), (3, 3, 3)),
    "integer weights": (lambda x: x @ np.full((6, 1), -128, "int8"), (128, 128 * 6**0.5, 768)),
    "constant": (lambda x: jnp.ones_like(x), (0, 0, 0)),
    "zero weights": (lambda x: jax.nn.relu(x @ np.zeros((6, 3), "float32")) @ W, (0, 0, 0)),
    "mapped over the batch": (lambda x: lax.map(lambda v: abs(v[:3] @ W), x), (11, 9.525518, 12)),
}
IMAGES = {
    "ones": (convolution(np.ones((3, 3, 1, 1))), 4, (9, 6.854102, 9)),
    "max pool": (lambda x: nn.max_pool(x, (2, 2), (2, 2)), 8, (1, 1, 1)),
    "overlapping max pool": (lambda x: nn.max_pool(x, (3, 3), (2, 2)), 8, (4, 2, 1)),
    "default stride": (lambda x: nn.max_pool(x, (2, 2)), 8, (4, 2, 1)),
    "average pool": (lambda x: nn.avg_pool(x, (2, 2), (2, 2)), 8, (0.25, 0.5, 1)),
    "global average": (lambda x: x.mean((1, 2)), 4, (1 / 16, 1 / 4, 1)),
    "global max": (lambda x: x.max((1, 2)), 4, (1, 1, 1)),
}
SLOPES = {
    "celu": 1,
    "elu": 1,
    "gelu": 1.128994,
    "hard_sigmoid": 1 / 6,
    "hard_silu": 1.5,
    "hard_tanh": 1,
    "identity": 1,
    "leaky_relu": 1,
    "log_sigmoid": 1,
    "mish": 1.088499,
    "relu": 1,
    "relu6": 1,
    "selu": 1.7580993,
    "sigmoid": 0.25,
    "silu": 1.099840,
    "soft_sign": 1,
    "softplus": 1,
    "sparse_plus": 1,
    "sparse_sigmoid": 0.5,
    "squareplus": 1,
    "tanh": 1,
}
ACTIVATIONS = {name: (getattr(jax.nn, name), slope) for name, slope in SLOPES.items()} | {
    "exact gelu": (functools.partial(jax.nn.gelu, approximate=False), 1.128905),
    "gelu by erf": (lambda x: x * (lax.erf(x / ROOT2) + 1) * 0.5, 1.128905),
    "quick gelu": (lambda x: x * jax.nn.sigmoid(1.702 * x), 1.099840),
    "shifted silu": (lambda x: jax.nn.silu(x + 2), 1.099840),
    "hard swish by clip": (lambda x: x * jnp.clip(x * (1 / 6) + 0.5, 0, 1), 1.5),
    "clamp": (lambda x: lax.clamp(0.0, x, 6.0), 1),
    "steep leak": (functools.partial(jax.nn.leaky_relu, negative_slope=-3.0), 3),
    "steep elu": (functools.partial(jax.nn.elu, alpha=2.0), 2),
    "sigmoid by exp": (lambda x: 1 / (1 + jnp.exp(-x)), 0.25),
    "laplace": (lambda x: jnp.exp(-abs(x)), 1),
}


@pytest.mark.parametrize(("f", "expected"), VECTORS.values(), ids=VECTORS)
def test_vectors(f, expected):
    assert triple(f, 6) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(("f", "size", "expected"), IMAGES.values(), ids=IMAGES)
def test_images(f, size, expected):
    assert triple(f, size, size, 1) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(("f", "slope"), ACTIVATIONS.values(), ids=ACTIVATIONS)
def test_activations(f, slope):
    assert triple(f, 3) == pytest.approx([slope] * 3, rel=1e-6)
    under_vmap = jax.vmap(f, in_axes=2, out_axes=1)
    assert triple(under_vmap, 3, 4) == pytest.approx([slope] * 3, rel=1e-6)


def test_tabulated_slopes_hold_on_a_fine_grid():
    def slopes(f):
        with jax.enable_x64():
            return np.asarray(jax.jit(jax.vmap(jax.grad(f)))(np.linspace(-9, 9, 180_001)))

    for name, (_, (low, high), _) in SMOOTH.items():
        found = slopes(getattr(lax, name, None) or getattr(jax.nn, name))
        assert low - 1e-15 <= found.min() <= found.max() <= high + 1e-15, name
    for name in ("gelu", "exact gelu", "silu"):
        f, slope = ACTIVATIONS[name]
        assert slope - 2e-6 < slopes(f).max() < slope


def test_batch_norm_counts_and_folds():
    def norm(x, scale, variance):
        zeros = np.zeros(x.shape[-1], "float32")
        variables = {
            "params": {"scale": zeros + np.float32(scale), "bias": zeros + 1},
            "batch_stats": {"mean": zeros + 2, "var": zeros + variance},
        }
        return nn.BatchNorm(use_running_average=True).apply(variables, x)

    assert triple(lambda x: norm(x, -3, 0.25), 4) == pytest.approx([5.99988] * 3)
    kernel = RNG.normal(size=(3, 3, 2, 2)) * [1, 100]

    def f(x):
        return norm(convolution(kernel)(x), [100, 1], 1.0)

    assert triple(f, 4, 4, 2) == pytest.approx(exact(f, 4, 4, 2), rel=1e-4)
    assert triple(f, 4, 4, 2, method="product")[1] > 20 * triple(f, 4, 4, 2)[1]


@pytest.mark.parametrize(
    ("module", "width"),
    [
        (nn.LayerNorm(epsilon=1e-4), 6),
        (nn.LayerNorm(epsilon=1e-4, use_fast_variance=False), 6),
        (nn.RMSNorm(epsilon=1e-4), 6),
        (nn.GroupNorm(2, epsilon=1e-4), 15),
    ],
)
def test_normalisation(module, width):
    params = {"scale": np.float32([1, -3, 1, 2, 1, 0]), "bias": np.ones(6, "float32")}
    expected = [300 * math.sqrt(width), 300, 300 * math.sqrt(width)]
    f = functools.partial(module.apply, {"params": params})
    assert triple(f, 5, 6) == pytest.approx(expected)


def test_zero_padding_is_not_circular():
    f = convolution(np.array([1.0, 0, -1]).reshape(3, 1, 1))
    assert triple(f, 6, 1)[1] == pytest.approx(1.80194, rel=1e-5)
    assert 2 * math.cos(math.pi / 1001) <= triple(f, 1000, 1)[1] <= 2.00001


def test_kernels_are_not_composed_across_a_crop():
    left, right = (np.float32(k).reshape(3, 1, 1) for k in ([1, 0, 0], [0, 0, 1]))
    assert triple(lambda x: convolution(left)(convolution(right)(x)), 5, 1) == pytest.approx(
        [1] * 3
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"strides": (2, 3), "padding": "VALID"},
        {"rhs_dilation": (2, 3)},
        {"feature_group_count": 2, "padding": ((3, -1), (0, 2))},
        {"lhs_dilation": (2, 3), "strides": (3, 1), "padding": ((2, 1), (1, 1))},
    ],
    ids=str,
)
def test_one_convolution_is_exact(options):
    f = convolution(
        RNG.normal(size=(3, 2, 4 // options.get("feature_group_count", 1), 2)), **options
    )
    assert triple(f, 5, 6, 4) == pytest.approx(exact(f, 5, 6, 4), rel=1e-5)


@pytest.mark.parametrize("strides", [(1, 1), (2, 2)])
def test_large_convolution_is_within_five_percent(strides):
    f = convolution(RNG.normal(size=(3, 3, 3, 8)), strides)
    v = jnp.asarray(RNG.normal(size=(1, 32, 32, 3)), "float32")
    step = jax.jit(lambda v: jax.linear_transpose(f, v)(f(v))[0] / jnp.linalg.norm(v))
    for _ in range(200):
        v = step(v)
    below = math.sqrt(np.linalg.norm(v))
    assert below <= triple(f, 32, 32, 3)[1] <= 1.05 * below


@pytest.mark.parametrize("padding", ["CIRCULAR", "REFLECT"])
def test_padding_is_part_of_its_convolution(padding):
    variables = {"params": {"kernel": RNG.normal(size=(3, 3, 2, 2)).astype("float32")}}
    f = functools.partial(nn.Conv(2, (3, 3), padding=padding, use_bias=False).apply, variables)
    found, true = triple(f, 6, 6, 2), exact(f, 6, 6, 2)
    assert found[1] == pytest.approx(true[1], rel=1e-5)
    if padding == "CIRCULAR":
        assert found == pytest.approx(true, rel=1e-5)
        assert triple(f, 48, 48, 2)[1] == pytest.approx(true[1], rel=0.1)


@pytest.mark.parametrize(
    ("module", "shape"),
    [
        (nn.ConvTranspose(2, (3, 3), (2, 2)), (3, 4, 2)),
        (nn.ConvTranspose(2, (3,), (2,), "VALID", transpose_kernel=True), (5, 3)),
        (nn.Conv(2, (3,), padding="CAUSAL", kernel_dilation=2), (7, 2)),
        (nn.Conv(2, (2, 2, 2), (1, 2, 1)), (3, 3, 3, 2)),
        (nn.DenseGeneral((2, 3), (-2, -1)), (2, 3, 4)),
        (nn.remat(nn.Dense)(3), (4,)),
    ],
)
def test_flax_layers_are_exact(module, shape):
    shapes = jax.eval_shape(module.init, jax.random.key(0), np.zeros((1, *shape), "float32"))
    variables = jax.tree.map(lambda a: RNG.standard_normal(a.shape, "float32"), shapes)
    f = functools.partial(module.apply, variables)
    assert triple(f, *shape) == pytest.approx(exact(f, *shape), rel=1e-5)


def test_a_deep_residual_network():
    def f(x):
        return functools.reduce(lambda x, _: x + jnp.tanh(x @ W) @ W.T * 1e-5, range(400), x)

    assert triple(f, 3)[0] == pytest.approx((1 + 132e-5) ** 400)


def test_other_norms_interpolate_and_one_output_is_exact():
    x = np.zeros((1, 3), "float32")
    assert upper_bound(lambda x: x @ W, x, 4).value <= math.sqrt(9.525519 * 12)
    assert upper_bound(lambda x: x @ W[:, 0], x, 3).value == pytest.approx(
        np.linalg.norm(W[:, 0], 1.5)
    )


def test_a_network_that_is_1_lipschitz_by_construction():
    def orthogonal(size):
        return np.linalg.qr(RNG.normal(size=(size, size)))[0].astype("float32")

    def patches(x, k):
        n, h, w, c = x.shape
        x = x.reshape(n, h // k, k, w // k, k, c).transpose(0, 1, 3, 2, 4, 5)
        return x.reshape(n, h // k, w // k, -1)

    kernels = [orthogonal(16), orthogonal(16), orthogonal(64)]

    def f(x):
        x = jnp.pad(patches(x, 2), [(0, 0)] * 3 + [(0, 4)])
        for kernel in kernels[:2]:
            shifted = jnp.pad(x[:, 1:, :, 2:4], [(0, 0), (0, 1), (0, 0), (0, 0)])
            x = joined(jnp.roll(x[..., :2], 1, 2), shifted, x[..., 4:]) @ kernel + 0.1
            x = joined(abs(x[..., :8]), x[..., 8:])
        x = patches(x, 2)
        return jnp.sqrt(jnp.sum(x * x, (1, 2)) + 1e-6) @ kernels[2]

    assert triple(f, 8, 8, 3)[1] == pytest.approx(1, rel=1e-5)


def test_taps_that_cancel_in_the_padding_do_not_hide_the_rest():
    cancelling = convolution(np.array([1e30, 1, -1e30]).reshape(3, 1, 1), padding="VALID")
    assert (
        min(triple(lambda x: cancelling(jnp.pad(x, [(0, 0), (1, 1), (0, 0)], "edge")), 1, 1)) >= 1
    )


def test_huge_taps_that_read_only_padding_do_not_hide_the_rest():
    kernel = np.zeros((3, 9, 18))
    kernel[0], kernel[1] = 1e30, np.hstack([1e-14 * np.eye(9), 2.0**-40 * np.eye(9)])
    assert min(triple(convolution(kernel, feature_group_count=2), 1, 18)) >= 2.0**-40
