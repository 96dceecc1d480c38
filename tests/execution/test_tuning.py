import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from lipjax.execution import kernels, planning, transforms, tuned
from lipjax.execution.graph import trace
from lipjax.execution.tuning import Purpose, compile_tuned, evaluate

LAYOUTS = [("NHWC", "HWIO", "NHWC"), ("NCHW", "OIHW", "NCHW"), ("NHWC", "OIHW", "NCHW")]


def normal(rng, *shape):
    return rng.normal(size=shape).astype("float32")


def value_and_gradients(function, *arguments):
    def run(*arguments):
        value, pull = jax.vjp(function, *arguments)
        return value, pull(jnp.cos(jnp.arange(value.size, dtype=value.dtype)).reshape(value.shape))

    return jax.tree.leaves(compile_tuned(run)(*arguments))


def assert_close(ours, plain, tolerance=3e-5):
    for a, b in zip(ours, plain, strict=True):
        assert a.shape == b.shape
        assert np.linalg.norm(np.subtract(a, b)) <= tolerance * np.linalg.norm(b)


def transformed(combine, algorithm):
    def kernel(x, weights, axes, product):
        transform = combine(*map(algorithm, axes))
        return kernels.transformed_convolution(x, weights, axes, product, transform)

    return kernel


KERNELS = {
    "fourier": transformed(transforms.separable, transforms.fourier),
    "joint fourier": transformed(transforms.joint, transforms.fourier),
    "winograd": transformed(transforms.separable, transforms.winograd),
    "joint winograd": transformed(transforms.joint, transforms.winograd),
    "dense": kernels.dense_convolution,
    "patch": kernels.patch_convolution,
    "narrow": kernels.narrow_convolution,
    "widening": kernels.widening_convolution,
    "pointwise": kernels.pointwise_convolution,
    "depthwise": kernels.depthwise_convolution,
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", KERNELS)
def test_each_kernel_matches_the_native_convolution(name, seed, monkeypatch):
    """Odd sizes, strides, dilations and uneven or negative padding, in three layouts."""
    rng = np.random.default_rng([seed, len(name)])
    taps, strides, dilation = (rng.integers(1, top, 2).tolist() for top in (5, 4, 3))
    if "winograd" in name:
        taps, strides, dilation = [3, 3], [1, 1], [1, 1]
    taps = [1, 1] if name == "pointwise" else taps
    groups, features = (3, 3) if name == "depthwise" else (1, 4)
    sizes = dict(zip("NCHW", (2, 3, *rng.integers(9, 14, 2)), strict=True))
    weights = dict(zip("OIHW", (features, 3 // groups, *taps), strict=True))
    layout, padding = LAYOUTS[seed], rng.integers(-1, 5, (2, 2)).tolist()
    x, w = normal(rng, *map(sizes.get, layout[0])), normal(rng, *map(weights.get, layout[1]))

    def conv(x, w):
        return lax.conv_general_dilated(x, w, strides, padding, None, dilation, layout, groups)

    used = []
    monkeypatch.setattr(planning, "fastest", lambda *_, **__: used.append(name) or KERNELS[name])
    ours = value_and_gradients(lambda x, w: tuned(functools.partial(conv, w=w))(x), x, w)
    assert used
    assert_close(ours, value_and_gradients(conv, x, w))


@pytest.mark.parametrize(
    ("window", "strides", "padding"),
    [
        ((2, 2), (2, 2), "VALID"),
        ((3, 2), (3, 2), "VALID"),
        ((2, 2), (2, 2), "SAME"),
        ((3, 3), (2, 2), "VALID"),
    ],
)
def test_pooling_matches_even_at_ties(window, strides, padding):
    rng = np.random.default_rng(0)
    x, bias = rng.integers(-2, 2, (2, 7, 9, 3)).astype("float32"), np.float32([0, 1, -0.5])

    def pool(x, bias):
        return nn.max_pool(nn.relu(x + bias), window, strides, padding)

    ours = value_and_gradients(lambda x, b: tuned(functools.partial(pool, bias=b))(x), x, bias)
    assert_close(ours, value_and_gradients(pool, x, bias), 1e-6)


class Residual(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.max_pool(nn.relu(nn.Conv(32, (5, 5))(x)), (2, 2), (2, 2))
        x = nn.tanh(x + nn.Conv(32, (3, 3))(nn.relu(nn.Conv(32, (3, 3))(x))))
        x = nn.Conv(32, (3, 3), feature_group_count=32, strides=2)(x)
        x = nn.ConvTranspose(8, (2, 2), (2, 2))(nn.avg_pool(x, (2, 2), (2, 2)))
        return nn.Dense(10)(nn.gelu(nn.Dense(64)(nn.Dense(64)(x.reshape(len(x), -1)))))


@pytest.fixture(scope="module")
def network():
    rng = np.random.default_rng(0)
    x = normal(rng, 16, 15, 13, 3)
    shapes = jax.eval_shape(Residual().init, jax.random.key(0), x)
    variables = jax.tree.map(lambda leaf: 0.1 * normal(rng, *leaf.shape), shapes)
    return variables, x, value_and_gradients(Residual().apply, variables, x)


@pytest.mark.parametrize(("bfloat16", "tolerance"), [(False, 1e-4), (True, 3e-2)])
def test_a_whole_network_trains_the_same(network, bfloat16, tolerance):
    variables, x, plain = network

    def ours(variables, x):
        return tuned(functools.partial(Residual().apply, variables), bfloat16=bfloat16)(x)

    assert_close(value_and_gradients(ours, variables, x), plain, tolerance)


def test_a_search_has_exact_values_and_nearly_exact_directions(network, monkeypatch):
    monkeypatch.setattr(kernels, "has_fast_bfloat16", lambda: True)
    variables, x, plain = network
    graph = trace(lambda x: Residual().apply(variables, x), x.shape, x.dtype, keep_derivatives=True)
    value, gradient = value_and_gradients(lambda x: evaluate(graph, x, Purpose.SEARCH), x)
    assert_close([value], plain[:1])
    assert_close([gradient], plain[-1:], 3e-2)


def test_a_verdict_never_goes_through_a_transform():
    axis = transforms.Axis(14, 5, 1, 1, (2, 2))
    conv = planning.Convolution((axis, axis), 64, 32, 64, 1)
    assert planning.fastest(conv, direct=False, fixed_weights=True) is not None
    assert planning.fastest(conv, direct=True, fixed_weights=True) is None
