"""A folder of images with one subfolder per class."""

import math
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from tqdm.auto import tqdm

from lipjax.errors import InputError
from lipjax.holdout.layout import image_size
from lipjax.holdout.request import Raw, Request, check_size, listed

_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp"}
_SUFFIXES |= {".ppm", ".pgm", ".pbm"}
_LITTER = {"__macosx", "thumbs.db", "desktop.ini"}


def read_folder(root: Path, request: Request) -> Raw:
    """Decode the images under each subfolder of `root`, whose name is their class."""
    folders = [path for path in sorted(root.iterdir()) if path.is_dir() and _is_wanted(path.name)]
    files = [
        path.relative_to(root)
        for folder in folders
        for path in sorted(folder.rglob("*"))
        if not path.is_dir() and all(map(_is_wanted, path.relative_to(root).parts))
    ]
    images = [path for path in files if path.suffix.lower() in _SUFFIXES]
    if not images:
        raise InputError(
            f"{root} has no subfolder with images. Put them in one subfolder per class, such as "
            f"{root / 'cat' / '1.png'}. The formats read are {', '.join(_FORMATS)}."
        )
    rows = request.sample(len(images))
    check_size((len(rows), *request.input_shape), root, "Audit a sample with --limit.")
    chosen = [images[row] for row in rows]
    values, changes = _decode_all([root / path for path in chosen], request)

    notes = [f"{count:,} images were {change}." for change, count in changes.items()]
    skipped = [path for path in files if path.suffix.lower() not in _SUFFIXES]
    skipped += [Path(path.name) for path in root.iterdir() if path.suffix.lower() in _SUFFIXES]
    if skipped:
        notes.append(f"Left out, as not images of a class: {listed(skipped, 3)} ({len(skipped)}).")
    names = [folder.name for folder in folders]
    if all(map(str.isdecimal, names)) and names != sorted(names, key=int):
        notes.append(
            "Unless --classes says otherwise, a folder's number is its class. (PyTorch's "
            "ImageFolder sorts them as text: 0, 1, 10, 2.)"
        )
    labels = np.array([path.parts[0] for path in images])
    return Raw(values, labels, tuple(notes), files=[path.as_posix() for path in chosen], rows=rows)


def _is_wanted(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _LITTER


def _decode_all(paths: list[Path], request: Request) -> tuple[np.ndarray, Counter[str]]:
    changes: Counter[str] = Counter()
    size = image_size(request.input_shape) or _size_for_flat_model(paths[0], request)
    values = np.empty((len(paths), *size), np.uint8)
    for i, path in enumerate(tqdm(paths, "Reading images", disable=None, leave=False, delay=1)):
        values[i] = _fitted(path, size, request.resize, changes)
    return values, changes


def _size_for_flat_model(first: Path, request: Request) -> tuple[int, int, int]:
    width, height = _open(first).size
    count = math.prod(request.input_shape)
    if count not in (width * height, 3 * width * height):
        raise InputError(
            f"{first} is {width}x{height} pixels, but the model takes {count:,} values and does "
            "not say in what shape. Give images of the size that it was trained on."
        )
    return height, width, count // (width * height)


def _open(path: Path) -> Image.Image:
    try:
        with (
            warnings.catch_warnings(action="error", category=Image.DecompressionBombWarning),
            Image.open(path, formats=_FORMATS) as image,
        ):
            return ImageOps.exif_transpose(image)
    except (
        *(OSError, SyntaxError, ValueError),
        *(Image.DecompressionBombError, Image.DecompressionBombWarning),
    ) as error:
        raise InputError(f"Cannot read the image {path} ({error}). Fix or remove it.") from error


def _fitted(
    path: Path, size: tuple[int, int, int], resize: bool, changes: Counter[str]
) -> np.ndarray:
    height, width, channels = size
    image = _open(path)
    if image.mode.startswith(("I", "F")):  # Pillow's conversion would clip these at 255.
        raise InputError(
            f"{path} has more than 8 bits a pixel, and its range is unknown. Save the images as "
            "8-bit files, or as a float array in an .npz file."
        )
    if channels != 4 and image.has_transparency_data:
        image = image.convert("RGBA")
        if np.asarray(image)[..., 3].min() < 255:
            raise InputError(f"{path} has transparent pixels. Put it on a background first.")
    if channels == 1 and image.mode != "L" and np.ptp(np.asarray(image.convert("RGB")), 2).any():
        changes["turned from colour to grey"] += 1
    image = image.convert({1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}[channels])
    if image.size != (width, height):
        if not resize:
            raise InputError(
                f"{path} is {image.width}x{image.height} pixels, but the model takes "
                f"{width}x{height}. Prepare the images as in training, or pass --resize to scale "
                "and crop them."
            )
        image = ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR)
        changes[f"scaled and centre-cropped to {width}x{height}"] += 1
    return np.asarray(image).reshape(size)
