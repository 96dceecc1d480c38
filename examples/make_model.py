"""Train a small digit classifier, and write model.onnx and holdout.npz for `lipjax audit`.

    python examples/make_model.py

Each weight matrix is kept orthogonal, so the network is 1-Lipschitz in ℓ2 and its margins turn
into certificates. Any exporter's ONNX file can be audited in the same way.
"""

import itertools
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import optax
from onnx import helper, numpy_helper

from lipjax import datasets

MODEL, HOLDOUT = Path("model.onnx"), Path("holdout.npz")
PRODUCER = "lipjax example"
WIDTHS = (784, 128, 128, 10)
EPOCHS, BATCH = 12, 200
MARGIN, TEMPERATURE = 0.5, 0.2

Layers = list[tuple[jax.Array, jax.Array]]


def loss(layers: Layers, x: jax.Array, y: jax.Array) -> jax.Array:
    """Cross-entropy that asks the right class to lead by MARGIN."""
    for kernel, bias in layers[:-1]:
        x = jax.nn.relu(x @ kernel + bias)
    logits = x @ layers[-1][0] + layers[-1][1] - MARGIN * jax.nn.one_hot(y, WIDTHS[-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits / TEMPERATURE, y).mean()


def orthogonalised(kernel: jax.Array) -> jax.Array:
    """Pull the singular values towards 1, by two steps of Björck's iteration."""
    for _ in range(2):
        kernel = 1.5 * kernel - 0.5 * kernel @ (kernel.T @ kernel)
    return kernel


def train(data: datasets.Split) -> Layers:
    rng = np.random.default_rng(0)
    layers = [
        (jnp.asarray(np.linalg.qr(rng.normal(size=shape))[0]), jnp.asarray(np.zeros(shape[1])))
        for shape in itertools.pairwise(WIDTHS)
    ]
    optimiser = optax.adam(optax.cosine_decay_schedule(4e-3, EPOCHS * len(data) // BATCH))

    @jax.jit
    def step(layers: Layers, state: optax.OptState, x: jax.Array, y: jax.Array) -> tuple:
        updates, state = optimiser.update(jax.grad(loss)(layers, x, y), state)
        return [(orthogonalised(w), b) for w, b in optax.apply_updates(layers, updates)], state

    state, x = jax.jit(optimiser.init)(layers), data.images.reshape(len(data), -1)
    for _ in range(EPOCHS):
        for rows in rng.permutation(len(data)).reshape(-1, BATCH):
            layers, state = step(layers, state, x[rows], data.labels[rows])
    return layers


def to_onnx(layers: Layers) -> onnx.ModelProto:
    nodes = [helper.make_node("Flatten", ["image"], ["x0"], "flatten")]
    weights: list[onnx.TensorProto] = []
    for i, layer in enumerate(layers, 1):
        names = [f"kernel{i}", f"bias{i}"]
        weights += map(numpy_helper.from_array, map(np.asarray, layer), names)
        output = "logits" if i == len(layers) else f"z{i}"
        nodes.append(helper.make_node("Gemm", [f"x{i - 1}", *names], [output], f"dense{i}"))
        if i < len(layers):
            nodes.append(helper.make_node("Relu", [output], [f"x{i}"], f"relu{i}"))
    image = helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, ["n", 1, 28, 28])
    logits = helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, ["n", WIDTHS[-1]])
    graph = helper.make_graph(nodes, "digits", [image], [logits], weights)
    opsets = [helper.make_opsetid("", 17)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8, producer_name=PRODUCER)


def is_someone_elses(path: Path) -> bool:
    """Both files carry PRODUCER near their start, so a second run may replace them."""
    if not path.exists():
        return False
    with path.open("rb") as file:
        return PRODUCER.encode() not in file.read(512)


def main() -> None:
    if taken := [path for path in (MODEL, HOLDOUT) if is_someone_elses(path)]:
        sys.exit(f"{taken[0]} already exists. Move it away, or run this in another folder.")
    data = datasets.load("mnist-sample")
    onnx.save(to_onnx(train(data.train)), MODEL)
    np.savez(HOLDOUT, producer=PRODUCER.encode(), x=data.test.pixels, y=data.test.labels)
    print(f"Wrote {MODEL}, and {HOLDOUT} with {len(data.test):,} digits that it never saw.")


if __name__ == "__main__":
    main()
