"""A small classification problem, and training runs on it that tests start as processes."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from lipjax import models, training


def blobs(count=90, seed=0):
    """Three classes of 8-bit 4×4 images: noise around one pattern for each."""
    patterns = np.random.default_rng(99).uniform(60, 195, (3, 4, 4, 1))
    rng = np.random.default_rng(seed)
    y = rng.integers(0, 3, count)
    pixels = np.rint(patterns[y] + rng.normal(0, 20, (count, 4, 4, 1))).clip(0, 255)
    return pixels.astype(np.float32) / np.float32(255), y


def same_weights(f, g):
    return jax.tree.all(jax.tree.map(np.array_equal, f.variables, g.variables))


@struct.dataclass
class Noisy:
    """Uses all that a resumed run could get wrong: state, both kinds of key, and progress."""

    weight: float = 0.01

    def init(self, model, x, key):
        return jnp.zeros(())

    def __call__(self, step):
        noise = jax.vmap(jax.random.uniform)(step.keys)
        state = 0.9 * step.state + jax.random.uniform(step.key) * step.progress
        size = sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(step.model.params))
        return training.cross_entropy(step) * (1 + noise) + self.weight * state * size, state


def full_run(checkpoint, **options):
    """Train with every feature on, and a batch size that no device count above 1 here divides."""
    return training.train(
        models.CNN((2,), classes=3),
        *blobs(),
        batch_size=25,
        objective=Noisy(),
        augment=training.FlipAndShift(shift=1),
        checkpoint=checkpoint,
        checkpoint_seconds=0,
        progress=False,
        **{"epochs": 4, **options},
    )


if __name__ == "__main__":
    path, epochs, *cluster = sys.argv[1:]
    if cluster:
        jax.distributed.initialize(cluster[0], 2, int(cluster[1]))
    full_run(path, epochs=int(epochs), on_epoch=lambda epoch, *_: print(epoch, flush=True))
