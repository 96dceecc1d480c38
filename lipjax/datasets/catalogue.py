"""The built-in data sets: which files each has, and where they are kept."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from lipjax.datasets import downloads, formats
from lipjax.datasets.splits import Dataset, Split
from lipjax.errors import InputError


@dataclasses.dataclass(frozen=True)
class _Source:
    read: Callable[[Sequence[Path]], tuple[Split, Split]]
    class_names: tuple[str, ...]
    tfds_name: str | None  # None: it ships inside the package.
    # Each published file, with the sets of files that may stand in for it once it is unpacked.
    files: dict[str, list[list[str]]]


_DIGITS = tuple("0123456789")
_CLOTHES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
_OBJECTS = (
    *("airplane", "automobile", "bird", "cat", "deer"),
    *("dog", "frog", "horse", "ship", "truck"),
)
_IDX_FILES = {
    # The second spelling is the name stored inside the archive, which some unpackers use.
    f"{split}-{kind}-{idx}.gz": [[f"{split}-{kind}-{idx}"], [f"{split}-{kind}.{idx}"]]
    for split in ("train", "t10k")
    for kind, idx in (("images", "idx3-ubyte"), ("labels", "idx1-ubyte"))
}
_CIFAR_FILES = {
    "cifar-10-binary.tar.gz": [
        [f"cifar-10-batches-bin/{name}" for name in formats.CIFAR_BATCHES],
        list(formats.CIFAR_BATCHES),
        ["cifar-10-binary.tar"],
    ]
}
_SOURCES = {
    "mnist-sample": _Source(formats.read_mnist, _DIGITS, None, _IDX_FILES),
    "mnist": _Source(formats.read_mnist, _DIGITS, "mnist", _IDX_FILES),
    "fashion-mnist": _Source(formats.read_mnist, _CLOTHES, "fashion_mnist", _IDX_FILES),
    "cifar10": _Source(formats.read_cifar10, _OBJECTS, "cifar10", _CIFAR_FILES),
    "svhn": _Source(
        formats.read_svhn, _DIGITS, "svhn_cropped", {"train_32x32.mat": [], "test_32x32.mat": []}
    ),
}
NAMES = tuple(_SOURCES)


def data_dir() -> Path:
    """The folder with one subfolder per data set: `$LIPJAX_DATA_DIR`, or ~/.cache/lipjax/data."""
    return Path(os.environ.get("LIPJAX_DATA_DIR") or "~/.cache/lipjax/data").expanduser()


def load(name: str, *, root: str | os.PathLike[str] | None = None) -> Dataset:
    """Read a built-in data set, first downloading any file that is missing.

    Args:
        name: one of `NAMES`. "mnist-sample" ships with lipjax and needs no download.
        root: the files are in `root/name/`. The default is `data_dir()`.

    >>> data = load("mnist-sample")
    >>> data.train.images.shape, data.test.labels.shape
    ((10000, 28, 28, 1), (2000,))
    """
    if name not in _SOURCES:
        raise InputError(f"There is no data set {name!r}. Choose from: {', '.join(NAMES)}.")
    source = _SOURCES[name]
    if source.tfds_name is None:
        folder = Path(__file__).parent / name
    else:
        folder = (data_dir() if root is None else Path(root).expanduser()) / name
    paths = [
        path
        for published, unpacked in source.files.items()
        for path in _locate(folder, published, unpacked)
    ]
    missing = [path.name for path in paths if not path.exists()]
    if missing and source.tfds_name is not None:
        downloads.fetch(source.tfds_name, missing, folder)
    return Dataset(name, *source.read(paths), source.class_names)


def _locate(folder: Path, published: str, unpacked: list[list[str]]) -> list[Path]:
    """The unpacked files where all are there, as they read faster; else the published one."""
    for names in unpacked:
        if all((folder / name).is_file() for name in names):
            return [folder / name for name in names]
    return [folder / published]
