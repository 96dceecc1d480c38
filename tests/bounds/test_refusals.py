"""What has no proved constant is refused, by name."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from lipjax import penalty, upper_bound
from lipjax.errors import InputError, UnsupportedOperationError

X = np.zeros((4, 6), "float32")


def claims_a_small_derivative(x):
    f = jax.custom_jvp(lambda x: 5 * x)
    f.defjvp(lambda primals, tangents: (5 * primals[0], tangents[0]))
    return f(x)


def row_mean(x):
    return x.mean(1, keepdims=True)


REFUSED = {
    "square": (lambda x: x * x, "mul"),
    "exp": (lambda x: jnp.tanh(jnp.exp(x)), "exp"),
    "sign": (jnp.sign, "sign"),
    "floor": (jnp.floor, "floor"),
    "root": (lambda x: jnp.sqrt(abs(x)), "sqrt"),
    "reciprocal": (lambda x: 1 / x, "div"),
    "a function called relu": (lambda x: jax.jit(jax.named_call(jnp.exp, name="relu"))(x), "exp"),
    "jump": (lambda x: jnp.where(x > 1, x, 0), "select_n"),
    "tiny jump": (lambda x: jnp.where(x > 0, x + 1e-30, x), "select_n"),
    "jump at one point": (lambda x: jnp.where(x == 1, 0, x), "select_n"),
    "jump in one channel": (lambda x: jnp.where(x > np.eye(6, dtype="f")[3], x, 0), "select_n"),
    "switch on another array": (lambda x: jnp.where(x[:, ::-1] > 0, x, 0), "select_n"),
    "switch on a curve": (lambda x: jnp.where(jnp.tanh(x) > 0.5, x, 0), "select_n"),
    "step": (lambda x: (x > 0).astype("float32"), "convert_element_type"),
    "integer cast": (lambda x: x.astype(int).astype("float32"), "convert_element_type"),
    "lower precision": (lambda x: x.astype("bfloat16").astype("float32"), "convert_element_type"),
    "argmax": (lambda x: x.argmax(1).astype("float32"), "argmax"),
    "glu": (jax.nn.glu, "mul"),
    "gate on another array": (lambda x: x * jax.nn.sigmoid(x[:, ::-1]), "mul"),
    "gate off centre": (lambda x: x * jax.nn.sigmoid(x + 30), "mul"),
    "gate on a cube": (lambda x: x * jax.nn.sigmoid(x**3 - x), "integer_pow"),
    "attention": (lambda x: jnp.einsum("ni,nj->nij", x, x), "dot_general"),
    "softmax over other elements": (lambda x: jnp.exp(x) / row_mean(jnp.exp(x[:, :3])), "exp"),
    "norm without epsilon": (lambda x: x * lax.rsqrt(row_mean(x * x)), "mul"),
    "norm by other elements": (lambda x: x * lax.rsqrt(row_mean(x[:, :3] ** 2) + 1), "integer_pow"),
    "uncentred over variance": (lambda x: x * lax.rsqrt(x.var(1, keepdims=True) + 1), "square"),
    "root of a difference": (lambda x: jnp.sqrt(row_mean(x * x) - 1), "mul"),
    "sort by key": (lambda x: lax.sort([x, x[:, ::-1]])[1], "sort"),
    "loop": (lambda x: lax.while_loop(lambda x: x.sum() < 1, lambda x: x + 1, x), "while"),
    "applied in place": (lambda x: jnp.asarray(x).at[:, 0].apply(jnp.exp), "scatter"),
    "summed once for each example": (lambda x: jnp.stack([x] * len(x)).sum(0), "reduce_sum"),
    "added once for each example": (lambda x: sum([x[:, ::-1], x] * len(x)), "add"),
    "tiled by the batch size": (lambda x: jnp.concatenate([x] * len(x), 1), "concatenate"),
    "later examples scaled": (lambda x: jnp.concatenate([x[:2], 9 * x[2:]]), "concatenate"),
    "scaled by the batch size": (lambda x: x * len(x), "mul"),
    "scaled by the place in the batch": (lambda x: x * jnp.arange(len(x))[:, None], "mul"),
}
MIXING = {
    "centred": lambda x: x - x.mean(0),
    "reversed": lambda x: x[::-1],
    "first example": lambda x: x + x[:1],
    "softmax": lambda x: jax.nn.softmax(x, axis=0),
    "total": lambda x: x.sum(),
    "reshaped": lambda x: x.T.reshape(x.shape),
    "two apart": lambda x: x + jnp.pad(x, ((2, 0), (0, 0)))[:-2],
}


@pytest.mark.parametrize(("f", "operation"), REFUSED.values(), ids=REFUSED)
def test_refused(f, operation):
    with pytest.raises(UnsupportedOperationError) as caught:
        upper_bound(f, X)
    assert caught.value.operation == operation


@pytest.mark.parametrize("f", MIXING.values(), ids=MIXING)
def test_mixing_examples_is_refused(f):
    with pytest.raises(UnsupportedOperationError, match="batch"):
        upper_bound(f, X)


@pytest.mark.parametrize("bound", [upper_bound, penalty])
def test_the_error_names_the_flax_layer(bound):
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.BatchNorm(use_running_average=False)(nn.Dense(3)(x))

    variables = jax.tree.map(
        lambda a: np.ones(a.shape, a.dtype), jax.eval_shape(Net().init, jax.random.key(0), X)
    )
    with pytest.raises(UnsupportedOperationError, match=r"BatchNorm_0.*mixes the examples"):
        bound(lambda x: Net().apply(variables, x, mutable=True)[0], X)


def test_dropout_only_in_inference():
    def dropout(x, deterministic):
        return nn.Dropout(0.5, deterministic=deterministic).apply({}, x, rngs=jax.random.key(0))

    assert upper_bound(lambda x: dropout(x, True), X).value == pytest.approx(1)
    with pytest.raises(UnsupportedOperationError, match="inference mode"):
        upper_bound(lambda x: dropout(x, False), X)


def test_a_proof_needs_concrete_weights():
    with pytest.raises(InputError, match=r"lipjax\.penalty"):
        jax.eval_shape(lambda w: upper_bound(lambda x: x * w, X).value, 2.0)


def test_a_stated_derivative_is_not_believed():
    assert upper_bound(claims_a_small_derivative, X).value == pytest.approx(5)


def test_a_broadcast_may_transpose():
    def swapped(a):
        return lax.broadcast_in_dim(a, (*a.shape, 1), (0, 2, 1))[..., 0]

    x, corner = np.zeros((1, 2, 2), "float32"), np.float32([[[0, 3], [0, 0]]])
    for f, constant in [
        (lambda x: swapped(x)[:, 0, 1] + x[:, 1, 0], 2),
        (lambda x: (x * swapped(corner))[:, 1, 0], 3),
    ]:
        assert np.abs(jax.jit(f)(np.eye(4, dtype="float32").reshape(4, 2, 2))).max() == constant
        assert upper_bound(f, x, 1).value == pytest.approx(constant)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("use", [jnp.matmul, jnp.add, jnp.multiply])
def test_weights_must_be_finite(use, bad):
    with pytest.raises(InputError, match="NaN or infinity"):
        upper_bound(functools.partial(lambda w, x: use(x, w), np.float32([1] * 5 + [bad])), X)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": X, "norm": 0.5}, "norm"),
        ({"x": X, "method": "best"}, "method"),
        ({"x": X[0]}, "batch"),
        ({"x": X.astype("uint8")}, "floats"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(InputError, match=message):
        upper_bound(jnp.tanh, **arguments)
