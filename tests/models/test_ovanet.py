"""OVANets and the paper's architectures."""

import math

import flax.linen as nn
import jax
import numpy as np
import pytest

import lipjax
from lipjax import certificates, models, training
from lipjax.errors import InputError

X = np.random.default_rng(0).random((5, 8, 8, 1), np.float32)


def shapes(module, shape):
    return jax.eval_shape(module.init, jax.random.key(0), np.zeros((1, *shape), np.float32))


def count(module, shape):
    return sum(leaf.size for leaf in jax.tree.leaves(shapes(module, shape)))


@pytest.fixture(scope="module")
def ovanet():
    return models.initialise(models.OVANet(models.CNN((2,), (4,)), classes=3), X.shape[1:])


def parts(f):
    module = models.CNN((2,), (4,), classes=1)
    return [models.bind(module, {"params": f.params[f"class_{i}"]}, None) for i in range(3)]


def test_each_logit_is_its_own_subnetworks(ovanet):
    logits = lipjax.predict(ovanet, X)
    expected = np.hstack([lipjax.predict(part, X) for part in parts(ovanet)])
    np.testing.assert_allclose(logits, expected, atol=1e-6)
    assert len(np.unique(logits[0])) == 3


@pytest.mark.parametrize("norm", [1, 2, math.inf])
def test_bounds_are_eq_14_and_the_sum_of_two_constants(ovanet, norm):
    products = [lipjax.upper_bound(part, X, norm, "product").value for part in parts(ovanet)]
    eq_14 = np.linalg.norm(products, norm)
    assert lipjax.upper_bound(ovanet, X, norm, "product").value == pytest.approx(eq_14)
    assert lipjax.upper_bound(ovanet, X, norm).value <= eq_14 * (1 + 1e-9)
    k = np.array([lipjax.upper_bound(part, X, norm).value for part in parts(ovanet)])
    assert (certificates.prove(ovanet, X, norm).pairwise <= (k[:, None] + k) * (1 + 1e-6)).all()


def test_nested_layers_are_not_shared_between_classes():
    module = models.OVANet(nn.Sequential([nn.Dense(3), nn.relu, nn.Dense(1)]), classes=4)
    assert list(shapes(module, (2,))["params"]) == [f"class_{i}" for i in range(4)]
    assert count(module, (2,)) == 4 * (9 + 4)


def test_a_score_may_lack_its_axis():
    class Scalar(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(1)(x)[:, 0]

    assert models.initialise(models.OVANet(Scalar(), 3), (2,))(np.ones((5, 2))).shape == (5, 3)


def test_a_checkpoint_holds_the_architecture(ovanet, tmp_path):
    training.save(tmp_path / "f.safetensors", ovanet)
    loaded = lipjax.load(tmp_path / "f.safetensors")
    np.testing.assert_array_equal(lipjax.predict(loaded, X), lipjax.predict(ovanet, X))


def test_parameter_counts_at_the_papers_sizes():
    assert count(models.VGG11(), (32, 32, 3)) == 9_225_610
    assert count(models.OVANet(models.VGG11(32)), (32, 32, 3)) == 23_064_970
    layers = [25 * 20 + 20, 25 * 20 * 40 + 40, 16 * 40 * 128 + 128, 128 * 10 + 10]
    assert count(models.mnist_cnn(20), (28, 28, 1)) == sum(layers)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (models.OVANet(nn.Dense(2)), "one score per example"),
        (models.OVANet(models.MLP), "instance of a Flax module"),
        (models.OVANet(models.MLP(), classes=1), "classes"),
        (models.VGG11(), "at least 32×32"),
        (models.VGG11(0), "width"),
    ],
)
def test_mistakes_are_named(module, message):
    with pytest.raises(InputError, match=message):
        shapes(module, (28, 28, 1))
