"""VGG11 (Simonyan and Zisserman 2014) for 32×32 images, at any width."""

import flax.linen as nn
from jax import Array

from lipjax.checks import check_count
from lipjax.errors import InputError

# Each stage's convolutions, in multiples of the width. A max-pool ends each stage.
_STAGES = ((1,), (2,), (4, 4), (8, 8), (8, 8))


class VGG11(nn.Module):
    """Eight 3×3 convolutions with ReLUs, five max-pools and one dense layer. No batch norm.

    Attributes:
        width: the feature maps of the first convolution. The last four have eight times as many.
        classes: the number of logits.
        mean: with `std`, standardises the input to `(x - mean) / std`.

    >>> from lipjax.models import initialise
    >>> initialise(VGG11(width=4), input_shape=(32, 32, 3))
    Network(VGG11, input_shape=(32, 32, 3), 36,610 parameters)
    """

    width: int = 64
    classes: int = 10
    mean: float = 0.0
    std: float = 1.0

    @nn.compact
    def __call__(self, x: Array) -> Array:
        width, smallest = check_count("width", self.width), 2 ** len(_STAGES)
        if x.ndim != 4 or min(x.shape[1:3]) < smallest:
            raise InputError(
                f"VGG11 takes images (height, width, channels) of at least {smallest}×{smallest} "
                f"pixels, not {x.shape[1:]}. Pad smaller ones, or use CNN."
            )
        if (self.mean, self.std) != (0, 1):
            x = (x - self.mean) / self.std
        for stage in _STAGES:
            for multiple in stage:
                # Flax's default initialiser would halve the signal's power at each of eight ReLUs.
                layer = nn.Conv(multiple * width, (3, 3), kernel_init=nn.initializers.he_normal())
                x = nn.relu(layer(x))
            x = nn.max_pool(x, (2, 2), strides=(2, 2))
        return nn.Dense(self.classes)(x.reshape(x.shape[0], -1))
