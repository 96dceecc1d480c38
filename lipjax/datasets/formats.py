"""Parsers for the publishers' files: IDX (MNIST), binary batches (CIFAR-10), MATLAB (SVHN)."""

import contextlib
import gzip
import math
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from lipjax.datasets.splits import Split
from lipjax.errors import InputError

CIFAR_BATCHES = (*(f"data_batch_{i}.bin" for i in range(1, 6)), "test_batch.bin")
CIFAR_BATCH_SIZE = 10_000
_CIFAR_RECORD = 1 + 3 * 32 * 32  # A label, then the red, green and blue planes.
_IDX_UNSIGNED_BYTES = b"\x00\x00\x08"


def read_mnist(paths: Sequence[Path]) -> tuple[Split, Split]:
    """Read IDX files: training images, training labels, test images, test labels."""
    return _idx_split(*paths[:2]), _idx_split(*paths[2:])


def read_cifar10(paths: Sequence[Path]) -> tuple[Split, Split]:
    """Read the archive, or the six batches that it holds."""
    if len(paths) == 1:
        batches = _cifar_archive(paths[0])
    else:
        batches = []
        for path in paths:
            with _blaming(path):
                batches.append(_cifar_batch(path.read_bytes(), path.name))
    *train, test = batches
    pixels = np.concatenate([batch.pixels for batch in train])
    return Split(pixels, np.concatenate([batch.labels for batch in train])), test


def read_svhn(paths: Sequence[Path]) -> tuple[Split, Split]:
    """Read the training and the test file of the cropped digits."""
    return _svhn_split(paths[0]), _svhn_split(paths[1])


@contextlib.contextmanager
def _blaming(*paths: Path) -> Iterator[None]:
    """Turn a parser's failure into an error that names the file."""
    names = " or ".join(map(str, paths))
    try:
        yield
    except PermissionError as error:
        raise InputError(f"Cannot read {names}: {error.strerror}.") from error
    except (OSError, EOFError, ValueError, zlib.error, tarfile.TarError) as error:
        raise InputError(
            f"{names} is truncated or damaged ({error}). Replace it, or delete it and it "
            "will be downloaded again."
        ) from error


def _split(pixels: np.ndarray, labels: np.ndarray) -> Split:
    if len(pixels) != len(labels):
        raise ValueError(f"{len(pixels)} images but {len(labels)} labels")
    if not np.isin(labels, range(10)).all():
        raise ValueError("it holds labels outside the ten classes")
    return Split(np.array(pixels, order="C"), labels.astype(np.int32))


def _idx_split(images: Path, labels: Path) -> Split:
    arrays = _idx_array(images, rank=3)[..., None], _idx_array(labels, rank=1)
    with _blaming(images, labels):
        return _split(*arrays)


def _idx_array(path: Path, rank: int) -> np.ndarray:
    with _blaming(path):
        content = path.read_bytes()
        # By content, not by name: some browsers unpack a download and keep its ".gz".
        if not content.startswith(_IDX_UNSIGNED_BYTES):
            content = gzip.decompress(content)
        if not content.startswith(_IDX_UNSIGNED_BYTES + bytes([rank])):
            raise ValueError(f"it is not an IDX array of bytes with {rank} axes")
        shape = np.frombuffer(content, ">u4", count=rank, offset=4).tolist()
        values = np.frombuffer(content, np.uint8, offset=4 + 4 * rank)
        if values.size != math.prod(shape):
            raise ValueError(f"it holds {values.size:,} of {math.prod(shape):,} values")
        return values.reshape(shape)


def _cifar_archive(path: Path) -> list[Split]:
    batches = {}
    opener = gzip.open if path.suffix == ".gz" else open
    # Streamed, so the archive is inflated once and nothing is extracted to disk.
    with _blaming(path), opener(path, "rb") as stream:
        with tarfile.open(fileobj=stream, mode="r|", bufsize=1 << 20) as archive:
            for member in archive:
                name = PurePosixPath(member.name).name
                if name in CIFAR_BATCHES and (file := archive.extractfile(member)):
                    batches[name] = _cifar_batch(file.read(), name)
        stream.read()  # gzip checks its CRC only at the very end.
        if missing := [name for name in CIFAR_BATCHES if name not in batches]:
            raise ValueError(f"it lacks {', '.join(missing)}")
    return [batches[name] for name in CIFAR_BATCHES]


def _cifar_batch(content: bytes, name: str) -> Split:
    expected = CIFAR_BATCH_SIZE * _CIFAR_RECORD
    if len(content) != expected:
        raise ValueError(f"{name} holds {len(content):,} of {expected:,} bytes")
    records = np.frombuffer(content, np.uint8).reshape(-1, _CIFAR_RECORD)
    return _split(records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), records[:, 0])


def _svhn_split(path: Path) -> Split:
    import scipy.io  # Slow to import, and only SVHN needs it.

    with _blaming(path), path.open("rb") as file:
        try:
            arrays = scipy.io.loadmat(file, variable_names=("X", "y"))
            pixels, labels = arrays["X"], arrays["y"].ravel()
        except (scipy.io.matlab.MatReadError, LookupError, TypeError) as error:
            raise ValueError("it lacks the MATLAB arrays X and y") from error
        if pixels.dtype != np.uint8 or pixels.shape[:-1] != (32, 32, 3):
            raise ValueError(f"X is {pixels.dtype} {pixels.shape}, not uint8 (32, 32, 3, n)")
        return _split(pixels.transpose(3, 0, 1, 2), np.where(labels == 10, 0, labels))
