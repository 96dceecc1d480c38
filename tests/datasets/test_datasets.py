import gzip
import hashlib
import http.server
import io
import socket
import struct
import sys
import tarfile
import threading
from pathlib import Path

import numpy as np
import pytest
import scipy.io

from lipjax import datasets
from lipjax.datasets import catalogue, downloads, formats
from lipjax.datasets.downloads import published_files
from lipjax.errors import InputError

RNG = np.random.default_rng(0)
GREY = RNG.integers(256, size=(12, 28, 28, 1), dtype=np.uint8)
COLOUR = RNG.integers(256, size=(12, 32, 32, 3), dtype=np.uint8)
LABELS = (np.arange(12) * 3 % 10).astype(np.uint8)


def mnist_files():
    files = {}
    for prefix, rows in (("train", slice(10)), ("t10k", slice(10, 12))):
        count = len(LABELS[rows])
        images = struct.pack(">4I", 2051, count, 28, 28) + GREY[rows].tobytes()
        labels = struct.pack(">2I", 2049, count) + LABELS[rows].tobytes()
        files[f"{prefix}-images-idx3-ubyte"] = images
        files[f"{prefix}-labels-idx1-ubyte"] = labels
    return files


def cifar_files():
    records = [
        bytes([label]) + b"".join(image[:, :, channel].tobytes() for channel in range(3))
        for image, label in zip(COLOUR, LABELS, strict=True)
    ]
    return {
        f"cifar-10-batches-bin/{name}": records[2 * i] + records[2 * i + 1]
        for i, name in enumerate(formats.CIFAR_BATCHES)
    }


def svhn_files():
    files = {}
    for split, rows in (("train", slice(10)), ("test", slice(10, 12))):
        labels = np.array([[label or 10] for label in LABELS[rows]])
        scipy.io.savemat(file := io.BytesIO(), {"X": np.stack(COLOUR[rows], -1), "y": labels})
        files[f"{split}_32x32.mat"] = file.getvalue()
    return files


def gzipped(files):
    return {f"{name}.gz": gzip.compress(content) for name, content in files.items()}


def tarred(files):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for name, content in reversed(files.items()):
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return {"cifar-10-binary.tar": file.getvalue()}


def renamed(files, old, new):
    return {name.replace(old, new): content for name, content in files.items()}


LAYOUTS = {
    "mnist gz": gzipped(mnist_files()),
    "mnist unpacked": mnist_files(),
    "mnist dotted": renamed(mnist_files(), "-idx", ".idx"),
    "mnist unpacked-but-named-gz": renamed(mnist_files(), "ubyte", "ubyte.gz"),
    "fashion-mnist gz": gzipped(mnist_files()),
    "cifar10 tar.gz": gzipped(tarred(cifar_files())),
    "cifar10 tar": tarred(cifar_files()),
    "cifar10 unpacked": cifar_files(),
    "cifar10 flat": renamed(cifar_files(), "cifar-10-batches-bin/", ""),
    "svhn mat": svhn_files(),
}


@pytest.fixture(autouse=True)
def sandbox(tmp_path, monkeypatch):
    """An empty data folder, tiny CIFAR batches, and no address but those that a test sets."""
    monkeypatch.setenv("LIPJAX_DATA_DIR", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(formats, "CIFAR_BATCH_SIZE", 2)
    monkeypatch.setattr(downloads, "published_files", lambda _: pytest.fail("tried to download"))


def put(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def assert_right(data):
    pixels = GREY if "mnist" in data.name else COLOUR
    for split, rows in ((data.train, slice(10)), (data.test, slice(10, 12))):
        np.testing.assert_array_equal(split.images, np.float32(pixels[rows] / 255), strict=True)
        np.testing.assert_array_equal(split.labels, np.int32(LABELS[rows]), strict=True)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_arrays(layout, tmp_path):
    name = layout.split()[0]
    put(tmp_path / name, LAYOUTS[layout])
    assert_right(datasets.load(name))


@pytest.mark.parametrize("kept", [0, 3, 10, 150, 3073, -600])
@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name != "cifar10 tar"])
def test_a_truncated_file_is_named(layout, kept, tmp_path):
    name = layout.split()[0]
    file, content = next(iter(LAYOUTS[layout].items()))
    put(tmp_path / name, {**LAYOUTS[layout], file: content[:kept]})
    with pytest.raises(InputError, match=f"{file} is truncated or damaged"):
        datasets.load(name)


def test_an_archive_with_a_wrong_crc_is_refused(tmp_path):
    ((file, content),) = LAYOUTS["cifar10 tar.gz"].items()
    put(tmp_path / "cifar10", {file: content[:-8] + bytes(4) + content[-4:]})
    with pytest.raises(InputError, match="CRC"):
        datasets.load("cifar10")


def test_labels_of_another_split_are_refused(tmp_path):
    files = mnist_files()
    put(tmp_path / "mnist", {**files, "t10k-labels-idx1-ubyte": files["train-labels-idx1-ubyte"]})
    with pytest.raises(InputError, match="2 images but 10 labels"):
        datasets.load("mnist")


def test_an_unknown_name_lists_the_right_ones():
    with pytest.raises(InputError, match="fashion-mnist, cifar10"):
        datasets.load("cifar")


def test_the_sample_is_real_and_small():
    data = datasets.load("mnist-sample")
    assert data.train.labels[:10].tolist() == [5, 0, 4, 1, 9, 2, 1, 3, 1, 4]
    assert data.train.images.mean() == pytest.approx(0.1307, abs=0.002)
    assert np.bincount(data.test.labels).min() > 150
    folder = Path(datasets.__file__).parent / "mnist-sample"
    assert sum(path.stat().st_size for path in folder.iterdir()) <= 2_000_000


def test_hold_out_cuts_the_last_rows():
    split = datasets.Split(GREY, LABELS)
    rest, held = split.hold_out(3)
    np.testing.assert_array_equal(rest.pixels, GREY[:9])
    np.testing.assert_array_equal(held.labels, LABELS[9:])
    assert len(split.hold_out(0)[0]) == 12
    for count in (-1, 12, 0.1):
        with pytest.raises(InputError, match="from 0 to 11"):
            split.hold_out(count)


def publish(monkeypatch, port):
    remotes = {
        name: downloads.Remote(
            f"http://127.0.0.1:{port}/{name}", len(content), hashlib.sha256(content).hexdigest()
        )
        for name, content in LAYOUTS["mnist gz"].items()
    }
    monkeypatch.setattr(downloads, "published_files", lambda _: remotes)


@pytest.fixture
def served(monkeypatch):
    """The files of a loopback server. Each is served once, and then is gone."""
    files = dict(LAYOUTS["mnist gz"])

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            content = files.pop(self.path[1:], None)
            self.send_response(404 if content is None else 200)
            self.end_headers()
            self.wfile.write(content or b"")

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        publish(monkeypatch, server.server_port)
        yield files
        server.shutdown()


def test_only_missing_files_are_downloaded(served, tmp_path):
    present = "train-images-idx3-ubyte"
    put(tmp_path / "mnist", {present: mnist_files()[present]})
    assert_right(datasets.load("mnist"))
    assert_right(datasets.load("mnist"))
    assert list(served) == [f"{present}.gz"]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda content: content[:-1], "bytes, expected"),
        (lambda content: content + b"x", "bytes, expected"),
        (lambda content: content[::-1], "checksum"),
        (lambda content: None, "404"),
    ],
)
def test_a_bad_download_leaves_nothing_behind(spoil, cause, served, tmp_path):
    first = next(iter(served))
    served[first] = spoil(served[first])
    with pytest.raises(InputError, match=f"{first}.*{cause}"):
        datasets.load("mnist")
    assert not list((tmp_path / "mnist").iterdir())


@pytest.mark.parametrize("silent", [False, True], ids=["refused", "silent"])
def test_without_a_network_the_error_names_files_source_and_folder(silent, tmp_path, monkeypatch):
    monkeypatch.setattr(downloads, "TIMEOUT_SECONDS", 0.1)
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if silent:
            port.listen()
        publish(monkeypatch, port.getsockname()[1])
        with pytest.raises(InputError) as error:
            datasets.load("mnist")
    assert str(tmp_path / "mnist") in str(error.value)
    assert all(remote.url in str(error.value) for remote in downloads.published_files("").values())


def test_without_tensorflow_datasets_the_error_says_so(monkeypatch):
    monkeypatch.setattr(downloads, "published_files", published_files)
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    with pytest.raises(InputError, match=r"train_32x32\.mat.*needs tensorflow-datasets"):
        datasets.load("svhn")


@pytest.mark.parametrize("name", ["mnist", "fashion-mnist", "cifar10", "svhn"])
def test_the_catalogue_has_a_checksum_for_every_file(name, monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("used the network"))
    source = catalogue._SOURCES[name]
    remotes = published_files(source.tfds_name)
    assert all(len(remotes[file].sha256) == 64 and remotes[file].size for file in source.files)
