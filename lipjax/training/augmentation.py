"""Random changes to a batch of images, made on the device inside the training step."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from lipjax.checks import check_count
from lipjax.errors import InputError


@dataclasses.dataclass(frozen=True)
class FlipAndShift:
    """Mirror half of the images, and move each by up to `shift` pixels along both axes.

    Attributes:
        flip: whether to mirror, left to right. Digits must not be.
        shift: the largest move. Pixels that enter repeat the edge.

    >>> FlipAndShift(flip=False, shift=1)(jax.random.key(0), jnp.ones((5, 8, 8, 3))).shape
    (5, 8, 8, 3)
    """

    flip: bool = True
    shift: int = 2

    def __call__(self, key: Array, x: Array) -> Array:
        shift = check_count("shift", self.shift, least=0)
        if x.ndim != 4:
            raise InputError(f"Flips and shifts need images (n, h, w, channels), not {x.shape}.")
        count, height, width, _ = x.shape
        draws = jax.random.uniform(key, (count, 3))
        moves = jnp.floor(draws[:, :2] * (2 * shift + 1)).astype(jnp.int32)
        if self.flip:
            x = jnp.where(draws[:, 2, None, None, None] < 0.5, x[:, :, ::-1], x)
        padded = jnp.pad(x, [(0, 0), (shift, shift), (shift, shift), (0, 0)], mode="edge")

        def window(image: Array, move: Array) -> Array:
            corner = (move[0], move[1], jnp.int32(0))
            return jax.lax.dynamic_slice(image, corner, (height, width, image.shape[2]))

        return jax.vmap(window)(padded, moves)
