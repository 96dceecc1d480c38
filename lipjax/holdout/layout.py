"""Channels first, channels last or flat: arranging examples as a model takes them."""

import math

import numpy as np

from lipjax.errors import InputError

_MOST_CHANNELS = 4


def channel_axis(shape: tuple[int, ...]) -> int | None:
    """Which axis of one image holds its channels: 0, 2, or None if the shape does not tell."""
    if len(shape) != 3 or min(shape[0], shape[2]) > _MOST_CHANNELS:
        return None
    return 0 if shape[0] < shape[2] else 2


def image_size(shape: tuple[int, ...]) -> tuple[int, int, int] | None:
    """(height, width, channels) of one example, or None if it is not shaped as an image."""
    if len(shape) == 2 and min(shape) > 1:
        return shape[0], shape[1], 1
    axis = channel_axis(shape)
    if axis is None or sum(size > 1 for size in shape) < 2:
        return None
    return (shape[1], shape[2], shape[0]) if axis == 0 else (shape[0], shape[1], shape[2])


def pixel_map(
    data: tuple[int, ...], model: tuple[int, ...], order: str | None
) -> np.ndarray | None:
    """Where each (row, column, channel) is in the model's flattened input, if it is an image."""
    size = image_size(model) or image_size(data)
    return None if size is None else _places(size, model, order)


def _places(size: tuple[int, int, int], shape: tuple[int, ...], order: str | None) -> np.ndarray:
    places = np.arange(math.prod(size))
    if channel_axis(shape) == 0 or (_is_flat(shape) and order == "chw"):
        return places.reshape(size[2], *size[:2]).transpose(1, 2, 0)
    return places.reshape(size)


def arrange(values: np.ndarray, model: tuple[int, ...], order: str | None) -> np.ndarray:
    """Return the batch `values` with each example in the shape `model`.

    `order` says how the flat side, if the data or the model is flat, lists a colour image.
    """
    data, shape = values.shape[1:], (len(values), *model)
    if _squeezed(data) == _squeezed(model):
        return values.reshape(shape)
    size = image_size(model) or image_size(data)
    one_is_flat = _is_flat(data) or _is_flat(model)
    if size is None or math.prod(data) != math.prod(model):
        raise _mismatch(data, model)
    if not one_is_flat and image_size(data) != image_size(model):
        raise _mismatch(data, model)
    if one_is_flat and size[2] > 1 and order is None:
        raise InputError(
            f"Examples have shape {data} and the model takes {model}. It is ambiguous how the flat "
            f"one lists the {size[2]} channels: pass --flat-order chw (one channel after another, "
            "as PyTorch does) or --flat-order hwc (pixel by pixel, as Keras and Flax do)."
        )
    source = np.empty(math.prod(model), np.intp)
    source[_places(size, model, order)] = _places(size, data, order)
    if (np.diff(source) == 1).all():
        return values.reshape(shape)
    return values.reshape(len(values), -1).take(source, axis=1).reshape(shape)


def _mismatch(data: tuple[int, ...], model: tuple[int, ...]) -> InputError:
    return InputError(
        f"Each example has shape {data}, but the model takes {model}. Give examples of that size, "
        "one per row along the first axis."
    )


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def _is_flat(shape: tuple[int, ...]) -> bool:
    return len(_squeezed(shape)) <= 1
