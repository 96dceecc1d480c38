"""The plain networks against NumPy, and `Network` as a pytree."""

import jax
import numpy as np
import pytest
from scipy import signal

from lipjax.errors import InputError
from lipjax.models import CNN, MLP, Bagging, initialise

X = np.random.default_rng(0).random((3, 4, 4, 1), np.float32)


def test_the_cnn_is_convolution_relu_pooling_and_dense():
    f = initialise(CNN((1,), classes=2, mean=0.5, std=0.25), X.shape[1:])
    kernel = np.asarray(f.params["Conv_0"]["kernel"])[None, :, :, 0, 0]
    maps = signal.correlate((X[..., 0] - 0.5) / 0.25, kernel, "same").clip(0)
    pooled = maps.reshape(3, 2, 2, 2, 2).max(axis=(2, 4)).reshape(3, 4)
    np.testing.assert_allclose(f(X), pooled @ np.asarray(f.params["Dense_0"]["kernel"]), atol=1e-2)


def test_other_weights_need_no_new_trace():
    traces = []
    run = jax.jit(lambda f, x: traces.append(1) or f(x))
    outputs = [run(initialise(Bagging([MLP([2]), MLP()]), X.shape[1:], key), X) for key in (0, 1)]
    assert len(traces) == 1
    assert not np.allclose(*outputs)


@pytest.mark.parametrize(
    ("module", "shape", "message"),
    [
        (CNN(), (28, 28), "grey images"),
        (CNN((1, 1, 1)), (4, 4, 1), "too small"),
        (Bagging([]), (2,), "at least one"),
        (Bagging([MLP()], [0.5, 0.5]), (2,), "2 weights"),
    ],
)
def test_mistakes_get_clear_errors(module, shape, message):
    with pytest.raises(InputError, match=message):
        initialise(module, shape)
