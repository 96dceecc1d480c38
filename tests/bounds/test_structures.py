"""Dense stretches, ensembles, other libraries' models, and the table."""

import functools
import itertools
import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from lipsdp import lipsdp

from lipjax import upper_bound
from lipjax.bounds import multipliers
from lipjax.certificates import prove

X = np.zeros((1, 5), "float32")
NORMS = (1, 2, math.inf)


def kernels(seed, *widths):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=shape).astype("float32") for shape in itertools.pairwise(widths)]


def perceptron(weights, x, activation=jax.nn.relu):
    for kernel in weights[:-1]:
        x = activation(x @ kernel + 0.1)
    return x @ weights[-1]


def members(count, outputs):
    weights = [kernels(seed, 5, 7, 6, outputs) for seed in range(count)]
    stacked = [np.stack(layer) for layer in zip(*weights, strict=True)]
    under_vmap = functools.partial(jax.vmap(perceptron, (0, None), 1), stacked)
    return [functools.partial(perceptron, w) for w in weights], under_vmap


def product(weights):
    return math.prod(np.linalg.norm(w.astype(float), 2) for w in weights)


def eclipse(weights, c):
    """ECLipsE with one multiplier for each layer. Its Fast form has c = ½."""
    m = np.eye(len(weights[0]))
    for w in weights:
        f = w.T @ np.linalg.solve(m, w)
        largest = np.linalg.eigvalsh(f)[-1]
        m = 4 * c / largest * (np.eye(len(f)) - c / largest * f)
    return math.sqrt(largest)


def best_eclipse(weights):
    return min(eclipse(weights, c) for c in (0.5, 0.7))


@pytest.mark.parametrize("widths", [(5, 12, 12, 9, 3), (5, 150, 200, 140)])
def test_default_is_eclipse_and_product_is_the_product(widths):
    weights = kernels(0, *widths)
    f = functools.partial(perceptron, weights)
    assert upper_bound(f, X).value == pytest.approx(best_eclipse(weights), rel=1e-7)
    assert upper_bound(f, X, method="product").value == pytest.approx(product(weights), rel=1e-6)
    squashed = upper_bound(functools.partial(f, activation=jax.nn.sigmoid), X).value
    assert squashed == pytest.approx(best_eclipse(weights) / 4 ** (len(weights) - 1), rel=1e-7)


@pytest.mark.parametrize("method", ["default", "tight"])
@pytest.mark.parametrize("activation", [jnp.abs, lambda x: jax.nn.leaky_relu(x, -1.0)])
def test_slopes_below_zero_get_no_joint_bound(activation, method):
    def f(x):  # |x + 1| − |x − 1|
        return activation(x @ np.float32([[1, 1]]) + np.float32([1, -1])) @ np.float32([[1], [-1]])

    assert upper_bound(f, X[:, :1], method=method).value == pytest.approx(2)


@pytest.mark.parametrize("widths", [(5, 10, 3), (5, 8, 8, 8, 2)])
def test_tight_meets_the_semidefinite_program(widths):
    pytest.importorskip("cvxpy")
    weights = kernels(1, *widths)
    f, optimum = functools.partial(perceptron, weights), lipsdp(weights)
    tight = upper_bound(f, X, method="tight").value
    assert optimum * (1 - 1e-4) <= tight <= optimum * 1.005
    assert tight < upper_bound(f, X).value


def test_the_gradient_of_the_descent():
    weights = [w.astype(float) for w in kernels(2, 3, 4, 5, 2)]
    point, direction = np.random.default_rng(0).normal(size=(2, 11)) / 3
    ahead, behind = (
        multipliers._objective(point + h * direction, weights, 8)[0] for h in (1e-6, -1e-6)
    )
    gradient = multipliers._objective(point, weights, 8)[1]
    assert gradient @ direction == pytest.approx((ahead - behind) / 2e-6, rel=1e-6)


def test_adjacent_dense_maps_fold_unless_something_else_reads_them():
    a, b = kernels(3, 5, 5, 5)
    assert upper_bound(lambda x: (x @ a + 1) @ b, X).value == pytest.approx(product([a @ b]))
    both = upper_bound(lambda x: x @ a + x @ a @ b, X).value
    assert both == pytest.approx(product([a]) * (1 + product([b])))


@pytest.mark.parametrize("p", NORMS)
def test_bags_meet_theorem_2(p):
    singles, under_vmap = members(3, 4)
    weights = np.float32([0.5, 0.3, 0.2])
    proofs = [prove(f, X, p) for f in singles]
    for bag in (
        lambda x: sum(w * f(x) for w, f in zip(weights, singles, strict=True)),
        lambda x: (under_vmap(x) * weights[:, None]).sum(1),
    ):
        proof = prove(bag, X, p)
        assert proof.bound.value <= weights @ [m.bound.value for m in proofs] * (1 + 1e-8)
        if p == 2:
            expected = sum(w * m.pairwise for w, m in zip(weights, proofs, strict=True))
            assert (proof.pairwise <= expected * (1 + 1e-8)).all()


@pytest.mark.parametrize("p", NORMS)
def test_stacks_meet_theorem_1(p):
    (singles, under_vmap), meta = members(3, 4), functools.partial(perceptron, kernels(9, 12, 6, 4))
    constants = [upper_bound(f, X, p).value for f in singles]
    theorem = upper_bound(meta, np.zeros((1, 12)), p).value * np.linalg.norm(constants, p)
    for stack in (
        lambda x: meta(jnp.concatenate([f(x) for f in singles], 1)),
        lambda x: meta(under_vmap(x).reshape(len(x), -1)),
    ):
        assert upper_bound(stack, X, p).value <= theorem * (1 + 1e-8)


@pytest.mark.parametrize("p", NORMS)
def test_ovanets_meet_equation_14(p):
    singles, under_vmap = members(4, 1)
    k = np.array([upper_bound(f, X, p).value for f in singles])
    plain = [upper_bound(f, X, p, "product").value for f in singles]
    for net in (
        lambda x: jnp.concatenate([f(x) for f in singles], 1),
        lambda x: under_vmap(x)[..., 0],
    ):
        proof = prove(net, X, p)
        assert proof.bound.value <= np.linalg.norm(k, p) * (1 + 1e-8)
        assert (proof.pairwise <= (k[:, None] + k) * (1 + 1e-8)).all()
        assert upper_bound(net, X, p, "product").value <= np.linalg.norm(plain, p) * (1 + 1e-8)


def test_equinox():
    eqx = pytest.importorskip("equinox")
    net = eqx.nn.MLP(5, 3, 8, 1, key=jax.random.key(0))
    expected = best_eclipse([np.asarray(layer.weight.T, float) for layer in net.layers])
    assert upper_bound(jax.vmap(net), X).value == pytest.approx(expected)
    assert upper_bound(jax.vmap(eqx.nn.LayerNorm(5, eps=0.01)), X).value == pytest.approx(10)


def test_flax_nnx():
    nnx = pytest.importorskip("flax.nnx", exc_type=(ImportError, AttributeError))
    layer = nnx.Linear(5, 3, rngs=nnx.Rngs(0))
    assert upper_bound(layer, X).value == pytest.approx(product([np.asarray(layer.kernel[...])]))


def test_the_table_names_layers_and_its_trunk_multiplies_to_the_bound():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.BatchNorm(use_running_average=True)(nn.Conv(2, (3,), name="stem")(x))
            x = x + nn.Conv(2, (3,), name="branch")(nn.relu(x))
            return nn.Dense(3, name="head")(x.reshape(len(x), -1))

    x, rng = np.zeros((1, 6, 1), "float32"), np.random.default_rng(0)
    shapes = jax.eval_shape(Net().init, jax.random.key(0), x)
    variables = jax.tree.map(lambda a: rng.random(a.shape, "float32"), shapes)
    bound = upper_bound(functools.partial(Net().apply, variables), x)
    rows = {layer.name: layer for layer in bound.layers}
    assert rows["Net/stem + Net/BatchNorm_0"].trunk
    assert not rows["Net/branch"].trunk
    assert rows["Net/head"].factor == pytest.approx(
        product([variables["params"]["head"]["kernel"]])
    )
    assert math.prod(row.factor for row in bound.layers if row.trunk) == pytest.approx(bound.value)
    assert all(name in str(bound) for name in rows)


@pytest.mark.parametrize("activation", [jax.nn.relu, jnp.abs, jax.nn.identity])
@pytest.mark.parametrize("size", [1e30, 1e-30])
def test_products_beyond_the_range_of_floats(activation, size):
    weights = [np.eye(5, dtype="float32") * size] * 12
    bound = upper_bound(lambda x: perceptron(weights, x, activation), X)
    assert bound.log10 == pytest.approx(12 * math.log10(size))
    assert bound.value > 0
    assert bound.overflowed == (size > 1) == ("overflow" in str(bound)) == math.isinf(bound.value)


@pytest.mark.parametrize(
    ("factor", "times", "written"),
    [
        (1.000004, 1, "1.00001"),
        (0, 1, "0"),
        (2.0**100, 11, "1.35830e+331"),
        (2.0**-100, 11, "7.36216e-332"),
    ],
)
def test_a_printed_bound_is_rounded_up(factor, times, written):
    def f(x):
        for _ in range(times):
            x = jnp.tanh(factor * x)
        return x

    bound = upper_bound(f, np.zeros((1, 2), "float32"))
    assert f"value={written}," in repr(bound)
    assert str(bound).split("2-norm: ")[1].split()[0] == written
