"""Whatever form the data takes, the model gets the same arrays, or the user a clear message."""

import zipfile

import numpy as np
import pytest
from numpy.lib import format as npy
from PIL import Image

from lipjax.errors import InputError
from lipjax.holdout import Request, read_holdout, request, tables

PIXELS = np.random.default_rng(0).integers(256, size=(6, 7, 5, 3), dtype=np.uint8)
Y = np.array([0, 0, 1, 1, 2, 2])
LAYOUTS = {
    "hwc": lambda a: a,
    "chw": lambda a: a.transpose(0, 3, 1, 2),
    "flat hwc": lambda a: a.reshape(len(a), -1),
    "flat chw": lambda a: a.transpose(0, 3, 1, 2).reshape(len(a), -1),
}


@pytest.fixture
def npz(tmp_path):
    def read(arrays, shape=PIXELS.shape[1:], classes=3, **options):
        np.savez(tmp_path / "data.npz", **arrays)
        return read_holdout(str(tmp_path / "data.npz"), Request(shape, classes, **options))

    return read


def assert_holds(data, pixels=PIXELS, y=Y):
    np.testing.assert_array_equal(data.x, np.float32(pixels / 255), strict=True)
    np.testing.assert_array_equal(data.y, np.int32(y), strict=True)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("stored", LAYOUTS)
@pytest.mark.parametrize("wanted", LAYOUTS)
def test_layouts(stored, wanted, channels, npz):
    pixels, flat = PIXELS[..., :channels], [n[5:] for n in (stored, wanted) if "flat" in n]
    if len(flat) == 2:
        stored = wanted
    arrays, expected = {"x": LAYOUTS[stored](pixels), "y": Y}, LAYOUTS[wanted](pixels)
    order = flat[0] if len(flat) == 1 and channels > 1 else None
    if order:
        with pytest.raises(InputError, match=r"ambiguous.*--flat-order"):
            npz(arrays, expected.shape[1:])
    data = npz(arrays, expected.shape[1:], flat_order=order)
    assert_holds(data, expected)
    if len(flat) < 2:
        np.testing.assert_array_equal(
            data.x[0].ravel()[data.pixel_map], np.float32(pixels[0] / 255)
        )


def test_grey_images_need_no_channel_axis(npz):
    assert_holds(npz({"x": PIXELS[..., 0], "y": Y}, (1, 7, 5)), PIXELS[:, None, ..., 0])


@pytest.mark.parametrize("shape", [(5, 7, 3), (3, 5, 7), (7, 5, 1), (8, 5, 3), (104,)])
def test_another_size_is_never_reshaped_to_fit(shape, npz):
    with pytest.raises(InputError, match=r"shape \(7, 5, 3\), but the model takes"):
        npz({"x": PIXELS, "y": Y}, shape)


@pytest.mark.parametrize(
    "x", [PIXELS, np.int64(PIXELS), np.float32(PIXELS), PIXELS / 255, np.asfortranarray(PIXELS)]
)
def test_pixel_types(x, npz):
    data = npz({"x": x, "y": Y})
    assert_holds(data)
    assert ("divided by 255" if x.max() > 1 else "as they are") in " ".join(data.notes)


def test_a_stated_range_or_scale_is_obeyed(npz):
    assert_holds(npz({"x": PIXELS, "y": Y}, clip=(0, 255)), PIXELS * 255.0)
    assert_holds(npz({"x": PIXELS * 2.0, "y": Y}, scale=510))
    assert npz({"x": PIXELS / 100 - 1, "y": Y}, clip=None).clip is None


@pytest.mark.parametrize(
    "y",
    [
        *(Y[:, None], Y[None], np.float32(Y), np.eye(3)[Y], np.eye(3, dtype=bool)[Y]),
        *(Y.astype(str), np.array(["ant", "bee", "cat"])[Y], np.array([b"a", b"b", b"c"])[Y]),
    ],
)
def test_label_forms(y, npz):
    assert_holds(npz({"x": PIXELS, "y": y}))


def test_classes_give_the_order(npz):
    names = np.array(["zebra", "ant", "café"])
    assert_holds(npz({"x": PIXELS, "y": names[Y]}, class_names=["zebra", "ant", "cafe\u0301"]))
    assert_holds(npz({"x": PIXELS, "y": names[Y], "classes": names}))
    assert_holds(npz({"x": PIXELS, "y": Y + 1}, class_names=["1", "2", "3"]))
    assert npz({"x": PIXELS, "y": Y}, class_names=list(names)).class_names == tuple(names)


@pytest.mark.parametrize(
    "keys", ["X Y", "images labels", "data target", "x_test y_test", "testX testY", "arr_1 arr_0"]
)
def test_usual_keys(keys, npz):
    assert_holds(npz(dict(zip(keys.split(), (PIXELS, Y), strict=True))))


def test_the_test_split_is_preferred(npz):
    arrays = {"x_train": PIXELS[:2], "y_train": Y[:2], "x_test": PIXELS, "y_test": Y}
    assert_holds(npz(arrays))
    assert len(npz(arrays, keys=["x_train", "y_train"]).y) == 2


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": PIXELS, "y": Y + 1}, "labels are 1, 2, 3.*--classes"),
        ({"x": PIXELS, "y": Y + 0.5}, "labels are 0.5"),
        ({"x": PIXELS, "y": np.array(list("aabbbb"))}, "2 kinds.*3 classes"),
        ({"x": PIXELS, "y": np.full((6, 3), 1 / 3)}, "not one-hot"),
        ({"x": PIXELS, "y": Y[:5]}, "5 labels"),
        ({"x": PIXELS[:0], "y": Y[:0]}, "must hold numbers"),
        ({"x": PIXELS.astype(object), "y": Y}, "pickled"),
        ({"x": PIXELS / 100 - 1, "y": Y}, "--clip.*--mean"),
        ({"x": np.where(Y[:, None, None, None] == 1, np.nan, PIXELS), "y": Y}, "NaN.*example 2"),
        ({"a": PIXELS, "b": Y, "c": Y}, "a, b, c.*--keys"),
        ({"x": PIXELS, "images": PIXELS, "y": Y}, "--keys"),
    ],
)
def test_mistakes_in_arrays(arrays, message, npz):
    with pytest.raises(InputError, match=message):
        npz(arrays)


def test_a_huge_array_is_refused_from_its_header(tmp_path):
    with zipfile.ZipFile(tmp_path / "huge.npz", "w") as archive:
        for key, shape in (("x", (10**6, 10**4)), ("y", (10**6,))):
            with archive.open(f"{key}.npy", "w") as file:
                header = {"descr": "<f4", "fortran_order": False, "shape": shape}
                npy.write_array_header_1_0(file, header)
    with pytest.raises(InputError, match="past the limit"):
        read_holdout(str(tmp_path / "huge.npz"), Request((10**4,), 2))


@pytest.mark.parametrize(
    ("name", "message"), [("a.npz", "damaged"), ("a.pkl", "not a kind"), ("b.npz", "not exist")]
)
def test_unreadable_files(name, message, tmp_path):
    for present in ("a.npz", "a.pkl"):
        (tmp_path / present).write_bytes(b"PK\x03\x04")
    with pytest.raises(InputError, match=message):
        read_holdout(str(tmp_path / name), Request((2,), 2))


def test_a_sample_keeps_rows_and_labels_together(npz):
    data = npz({"x": PIXELS, "y": Y}, limit=3)
    assert len(set(data.rows)) == 3
    assert_holds(data, PIXELS[data.rows], Y[data.rows])


@pytest.fixture
def folder(tmp_path):
    for i, (image, label) in enumerate(zip(PIXELS, Y, strict=True)):
        (tmp_path / "abc"[label]).mkdir(exist_ok=True)
        mode, suffix = [("RGB", "png"), ("RGBA", "PNG"), ("RGB", "bmp")][i % 3]
        Image.fromarray(image).convert(mode).save(tmp_path / "abc"[label] / f"{i}.{suffix}")
    return tmp_path


def read_images(folder, shape=(7, 5, 3), **options):
    return read_holdout(str(folder), Request(shape, 3, **options))


def test_a_folder_with_litter(folder):
    (folder / ".ipynb_checkpoints").mkdir()
    for name in ("a/._0.png", "a/Thumbs.db", ".ipynb_checkpoints/0.png", "b/notes.txt"):
        (folder / name).write_text("not an image")
    data = read_images(folder, (3, 7, 5))
    assert_holds(data, PIXELS.transpose(0, 3, 1, 2))
    assert data.files[2] == "b/2.bmp"
    assert "notes.txt" in data.notes[0]
    sample = read_images(folder, limit=2)
    assert_holds(sample, PIXELS[sample.rows], Y[sample.rows])


def test_numbered_folders_are_those_classes(tmp_path):
    for name in ("2", "10"):
        (tmp_path / name).mkdir()
        Image.fromarray(PIXELS[0, ..., 0]).save(tmp_path / name / "0.png")
    data = read_holdout(str(tmp_path), Request((35,), 12))
    assert_holds(data, np.tile(PIXELS[0, ..., 0].ravel(), (2, 1)), [10, 2])


def test_images_are_resized_only_on_request(folder):
    with pytest.raises(InputError, match=r"0\.png is 5x7.*--resize"):
        read_images(folder, (5, 5, 3))
    assert_holds(read_images(folder, (5, 5, 3), resize=True), PIXELS[:, 1:6])
    assert "6 images were turned from colour to grey." in read_images(folder, (7, 5, 1)).notes


def test_a_photo_is_turned_upright(folder):
    exif = Image.Exif()
    exif[0x0112] = 6  # To be viewed a quarter turn clockwise.
    Image.fromarray(np.rot90(PIXELS[0])).save(folder / "a/0.png", exif=exif)
    assert_holds(read_images(folder))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:90]), "Cannot read the image"),
        (lambda path: Image.new("RGBA", (5, 7)).save(path), "transparent"),
        (lambda path: Image.new("I;16", (5, 7), 999).save(path), "more than 8 bits"),
    ],
)
def test_mistakes_in_images(spoil, message, folder):
    spoil(folder / "a/0.png")
    with pytest.raises(InputError, match=message) as error:
        read_images(folder)
    assert "0.png" in str(error.value)


def test_limits_on_folders_and_tables(folder, table, monkeypatch):
    monkeypatch.setattr(request, "MAX_VALUES", 300)
    monkeypatch.setattr(tables, "MAX_BYTES", 5)
    with pytest.raises(InputError, match=r"past the limit.*--limit"):
        read_images(folder)
    with pytest.raises(InputError, match="past the limit"):
        table("1,2,0\n")


@pytest.fixture
def table(tmp_path):
    def read(text, **options):
        (tmp_path / "t.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_holdout(str(tmp_path / "t.csv"), Request((2,), 3, **options))

    return read


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("a,b,label\n0.5,-2,2\n1.25,3,0\n", {}),
        ("0.5,-2,2\n1.25,3,0", {}),
        ("2,0.5,-2\n0,1.25,3\n", {"label_column": "1"}),
        ("\ufeffLabel,a,b\r\n2,0.5,-2\r\n\r\n0,1.25,3\r\n,,\r\n", {}),
        ("sep=;\nMy data, 2024;;\na;b;class\ncm;cm;\n0,5;-2;2\n1,25;3;0\n", {}),
        ('a\tb\ty\n"0.5"\t−2\t2.0\n1.25\t3\t0.0\n', {}),
        ("# a b label\n5.0e-01 -2.0e+00 2.0e+00\n1.25e+00 3.0e+00 0.0e+00\n", {}),
        (",0,1,target\n0,0.5,-2,2\n1,1.25,3,0\n", {}),
        ("x,y,kind\n0.5, -2, c\n1.25, 3, a\n", {"label_column": "kind", "class_names": "abc"}),
        ("a,b,is0,is1,is2\n0.5,-2,0,0,1\n1.25,3,1,0,0\n", {}),
        ("a,b,label,remark\n0.5,-2,2,odd\na,b,label,remark\n1.25,3,0,\n", {}),
        ("b,c,a,label\n-2,9,0.5,2\n3,9,1.25,0\n", {"features": ["a", "b"]}),
    ],
)
def test_tables_as_people_save_them(text, options, table):
    data = table(text, **options)
    assert (data.x.tolist(), data.y.tolist(), data.clip) == ([[0.5, -2], [1.25, 3]], [2, 0], None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0,0.5,1\n1,0.5,0\n", "ambiguous which.*--label-column"),
        ("x,y,kind\n0.5,0,1\n0.5,1,0\n", "ambiguous which"),
        ("a;b;label\n1,250;2;0\n", "line 2, column 'a': '1,250' is ambiguous"),
        ("a;b;label\n1,25;2.000;0\n", "ambiguous"),
        ("a,b,label\n0.5,,1\n", "line 2, column 'b': the empty cell"),
        ("a,b,label\n0.5,1,1\n0.5,NaN,1\n", "line 3, column 'b': 'NaN'"),
        ("0.5,n/a,1\n0.5,1,0\n", "line 1, column 2"),
        ("a,b,label\n0.5,1,1\n0.5,1\n", "line 3, has no label"),
        ("a,b,label\n0.5,1,1\n0,5,1,1\n", "line 3, has 4 cells"),
        ("a,b,c,label\n0.5,1,1,1\n", "3 columns of features.*--features"),
        ("id,a,label\n0,0.5,1\n", "1 columns of features"),
        ("a,b,label\n17,200,1\n", "ambiguous whether they are pixels"),
        ("é,b,label\n0.5,1,1\n".encode("latin1"), "not UTF-8"),
        ("a,b,label\n", "no rows"),
        ("", "no rows"),
    ],
)
def test_mistakes_in_tables(text, message, table):
    with pytest.raises(InputError, match=message):
        table(text)


def test_a_table_sorted_by_class_does_not_mislead(table):
    labels = [0] * 300 + [1, 2]
    assert table("".join(f"0.5,0.25,{label}\n" for label in labels)).y.tolist() == labels
    with pytest.raises(InputError, match="ambiguous which"):
        table("".join(f"{i % 2},0.25,{label}\n" for i, label in enumerate(labels)))
