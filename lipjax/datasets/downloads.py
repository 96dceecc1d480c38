"""Fetch a publisher's files, verify them, and put them in place atomically.

tensorflow-datasets supplies each address, size and SHA-256. The transfer is done here because
its own downloader has no timeout and retries for minutes when there is no network.
"""

import hashlib
import http.client
import urllib.request
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from lipjax.errors import InputError
from lipjax.files import atomic_path

TIMEOUT_SECONDS = 8.0  # Of silence, not for the whole transfer.


class Remote(NamedTuple):
    """A published file."""

    url: str
    size: int
    sha256: str


def published_files(tfds_name: str) -> dict[str, Remote]:
    """Look up a data set's files, by file name, in the catalogue of tensorflow-datasets."""
    import tensorflow_datasets as tfds  # Slow to import, and absent from many machines.

    return {
        url.rpartition("/")[2]: Remote(url, int(info.size), info.checksum)
        for url, info in tfds.builder_cls(tfds_name).url_infos.items()
    }


def fetch(tfds_name: str, names: Sequence[str], folder: Path) -> None:
    """Download the named files into `folder`. A file appears there whole and verified, or not."""
    try:
        remotes = published_files(tfds_name)
    except ImportError as error:
        raise InputError(
            f"{folder} lacks {', '.join(names)}, and downloading needs tensorflow-datasets "
            f"({error}). Install it, or put the publisher's files in that folder."
        ) from error
    for done, name in enumerate(names):
        try:
            folder.mkdir(parents=True, exist_ok=True)
            _download(remotes[name], folder / name)
        except (OSError, http.client.HTTPException) as error:
            urls = ", ".join(remotes[left].url for left in names[done:])
            raise InputError(
                f"Could not download {name} ({error}). Try again, or put these files in "
                f"{folder} by hand: {urls}"
            ) from error


def _download(remote: Remote, path: Path) -> None:
    from tqdm.auto import tqdm

    digest, received = hashlib.sha256(), 0
    with (
        urllib.request.urlopen(remote.url, timeout=TIMEOUT_SECONDS) as response,
        atomic_path(path) as temporary,
        open(temporary, "wb") as file,
        tqdm(desc=path.name, total=remote.size, unit="B", unit_scale=True, disable=None) as bar,
    ):
        while received <= remote.size and (block := response.read(1 << 16)):
            file.write(block)
            digest.update(block)
            received += len(block)
            bar.update(len(block))
        if received != remote.size:
            raise OSError(f"received {received:,} bytes, expected {remote.size:,}")
        if digest.hexdigest() != remote.sha256:
            raise OSError("its SHA-256 checksum is not the published one")
