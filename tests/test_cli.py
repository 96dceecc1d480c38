"""The command line, from the example's model file to the report in a browser."""

import contextlib
import csv
import hashlib
import html
import io
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image

from lipjax import cli, datasets, models, training
from lipjax.auditing import page, report

EXAMPLE = Path(__file__).parents[1] / "examples" / "make_model.py"
README_COMMAND = "audit model.onnx --data holdout.npz --norm 2 --eps 36/255 --out report/"


def run(command, *more):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = cli.main([*command.split(), *more])
    return status, out.getvalue(), err.getvalue()


def record(folder="report"):
    return json.loads(Path(folder, "audit.json").read_text())


def table(folder="report"):
    with Path(folder, "examples.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    """A folder in which the README's two commands have run."""
    folder = tmp_path_factory.mktemp("example")
    with contextlib.chdir(folder):
        runpy.run_path(str(EXAMPLE), run_name="__main__")
        status, out, err = run(README_COMMAND)
    assert status == 0
    assert "divided by 255" in out
    assert "Attacking" in err
    assert "Attacking" not in out
    return folder


def test_the_report_is_consistent_and_onnxruntime_confirms_it(example):
    found, rows = record(example / "report"), table(example / "report")
    assert found["format_version"] == 1
    digest = hashlib.sha256((example / "model.onnx").read_bytes()).hexdigest()
    assert found["model"]["sha256"] == digest
    (tally,) = found["radii"]
    assert tally["eps"] == 36 / 255
    assert (
        0.85 < tally["certified_accuracy"] <= tally["unbroken_accuracy"] < found["clean_accuracy"]
    )
    verdicts = [row["verdict at 36/255"] for row in rows]
    for kind in ("certified", "undecided", "broken"):
        by_class = sum(entry["radii"][0][kind] for entry in found["classes"])
        assert verdicts.count(kind) == tally[kind] == by_class

    test, broken = datasets.load("mnist-sample").test, np.load(example / "report/adversarial.npz")
    assert broken["index"].tolist() == [i for i, kind in enumerate(verdicts) if kind == "broken"]
    (logits,) = onnxruntime.InferenceSession(example / "model.onnx").run(
        None, {"image": broken["x"]}
    )
    originals = test[broken["index"]]
    assert (logits.argmax(1) != originals.labels).all()
    change = broken["x"].reshape(-1, 784).astype(float) - originals.images.reshape(-1, 784)
    assert np.linalg.norm(change, axis=1).max() <= 36 / 255


_PROBE = """<body><iframe width="%d" height="600" srcdoc="%s" onload="
const page = this.contentDocument, root = page.documentElement;
document.body.textContent = JSON.stringify({
  verdict: page.querySelector('#verdict').innerText,
  images: [...page.images].map(image => image.naturalWidth),
  curve: page.querySelector('polyline').getBBox().width,
  overflow: root.scrollWidth - root.clientWidth})"></iframe>"""


def test_the_page_in_a_browser(example, tmp_path):
    browser = next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)
    if browser is None:
        pytest.skip("needs Chromium")
    text = (example / "report/index.html").read_text("utf-8")
    assert not re.search(r"<script|<link|https?:", text)
    phone_width = 380
    (tmp_path / "probe.html").write_text(_PROBE % (phone_width, html.escape(text)), "utf-8-sig")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync --dump-dom"
    flags += " --disable-background-networking --disable-component-update"
    flags += " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    offline = "--host-resolver-rules=MAP * ~NOTFOUND"
    command = [browser, *flags.split(), offline, f"--user-data-dir={tmp_path / 'profile'}"]
    dom = subprocess.check_output([*command, (tmp_path / "probe.html").as_uri()], timeout=120)
    seen = json.loads(re.search(rb"<body>(.*)</body>", dom, re.DOTALL)[1])
    certified = record(example / "report")["radii"][0]["certified_accuracy"]
    assert f"provably stays right on {certified:.2%}" in seen["verdict"]
    assert seen["images"] == [28] * 36
    assert seen["curve"] > 0
    assert seen["overflow"] == 0


def test_the_example_spares_files_of_the_same_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model.onnx").write_text("mine")
    with pytest.raises(SystemExit, match=r"model\.onnx already exists"):
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert Path("model.onnx").read_text() == "mine"


def save_model(body, source="float[n, 2]", result="float[n, 2]"):
    text = f'<ir_version: 8, opset_import: ["" : 17]> g ({source} x) => ({result} y) {{ {body} }}'
    onnx.save(onnx.parser.parse_model(text), "m.onnx")


@pytest.fixture
def tiny(tmp_path, monkeypatch):
    """Logits 2x, and examples whose ℓ∞ radii are 0.4, 0.1, 0.3 and (misclassified) 0."""
    monkeypatch.chdir(tmp_path)
    save_model("y = Add(x, x)")
    Path("d.csv").write_text("a,b,label\n0.9,0.1,0\n0.6,0.4,0\n0.2,0.8,1\n0.7,0.3,1\n")


TINY = "audit m.onnx --data d.csv --norm inf"


@pytest.mark.usefixtures("tiny")
class TestTinyModel:
    @pytest.mark.parametrize("radii", ["0.05 1/5 0.35", "0.35,0.2,5%", "1/5 --eps 0.05 0.35 0.2"])
    def test_several_radii(self, radii):
        assert run(f"{TINY} --out report --eps {radii}")[0] == 0
        counts = [(t["eps"], t["certified"], t["broken"]) for t in record()["radii"]]
        assert counts == [(0.05, 3, 1), (0.2, 2, 2), (0.35, 1, 3)]
        assert record()["settings"]["norm"] == "inf"
        assert "Feature 1: 0.6 →" in Path("report/index.html").read_text("utf-8")

    @pytest.mark.parametrize(("share", "status"), [("0.5", 0), ("51%", 1)])
    def test_require(self, share, status):
        assert run(f"{TINY} --eps 0.05 0.2 --require {share} --out report")[0] == status
        assert record()["radii"]

    def test_data_too_coarse_in_float32_for_the_radius_is_pointed_out(self):
        np.savez("far.npz", x=1e8 + np.array([[3.0, 9], [9, 3]]), y=[1, 0])
        out = run("audit m.onnx --data far.npz --clip none --mean 1e8 --eps 1")[1]
        assert "can move an example by 5.657" in out
        assert "float32, which" not in run(f"{TINY} --eps 0.01")[1]

    def test_the_radius_stays_in_raw_units(self):
        run(f"{TINY} --eps 0.01 --mean 0.1,0 --std 0.25 --clip -1,1 --out report")
        radii = [float(row["certified_radius"]) for row in table()]
        assert radii == pytest.approx([0.35, 0.05, 0.35, 0], abs=1e-3)
        assert record()["constant"]["proved"] == pytest.approx(8, rel=1e-4)
        assert record()["settings"]["clip"] == [-1, 1]

    @pytest.mark.parametrize(("shape", "axes"), [("3, 5, 5", "2, 3"), ("5, 5, 3", "1, 2")])
    def test_images_with_a_mean_per_channel_and_hostile_names(self, shape, axes):
        body = f"y = ReduceMean<axes = [{axes}], keepdims = 0>(x)"
        save_model(body, f"float[1, {shape}]", "float[1, 3]")
        names = ["=1+1", "<img src=x>", "blue"]
        for name, colour in zip(names, [(9, 0, 0), (0, 60, 0), (0, 0, 110)], strict=True):
            Path("images", name).mkdir(parents=True)
            Image.new("RGB", (5, 5), colour).save(Path("images", name, "0.png"))
        Path("names.txt").write_text("\r\n".join(names) + "\r\n", "utf-8-sig")
        options = "--norm inf --eps 0.3 --classes names.txt --mean 0 0.2 0.4 --out report"
        assert run(f"audit m.onnx --data images {options}")[0] == 0
        radii = [float(row["certified_radius"]) for row in table()]
        # Half the lead over the best rival, with the means (0, 51, 102) / 255 taken off.
        assert radii == pytest.approx(np.array([60 - 51, 9 + 51, 110 - 102]) / 510, abs=1e-4)
        assert [row["class"] for row in table()] == ["<img src=x>", "'=1+1", "blue"]
        assert "<img src=x>" not in Path("report/index.html").read_text("utf-8")

    def test_a_model_with_no_proof(self):
        save_model("y = Mul(x, x)")
        status, out, _ = run(f"{TINY} --eps 0.2 --out report")
        assert (status, record()["obstacle"]["operation"]) == (0, "mul")
        assert record()["radii"][0]["broken"] == 2
        assert "No proof is possible" in out
        assert run("bound m.onnx")[0] == 2

    @pytest.mark.parametrize("eps", ["0", "1e-30", "1e30"])
    def test_a_constant_model_at_extreme_radii(self, eps):
        save_model(
            "w = Constant<value = float[2] {0, 0}>() z = Mul(x, w) "
            "b = Constant<value = float[2] {1, 0}>() y = Add(z, b)"
        )
        assert run(f"{TINY} --eps {eps} --tight --out report")[0] == 0
        assert [row["prediction"] for row in table()] == ["0"] * 4
        assert record()["radii"][0]["certified"] == record()["radii"][0]["broken"] == 2

    def test_bound_prints_the_layers(self):
        status, out, _ = run("bound m.onnx --norm 1 --std 1/4")
        assert status == 0
        assert "normalisation" in out
        assert re.search(r"\b8(\.0+\d?)?\b", out)

    def test_a_checkpoint(self):
        training.save("m.safetensors", models.initialise(models.MLP((4,), classes=2), (2,)))
        assert run("audit m.safetensors --data d.csv --eps 0 --out report")[0] == 0
        assert record()["model"]["name"] == "m.safetensors"

    def test_free_sizes_must_be_given(self):
        save_model("y = Add(x, x)", "float[n, k]", "float[n, k]")
        assert "--input-shape" in run("bound m.onnx")[2]
        assert run("bound m.onnx --input-shape 2")[0] == 0

    def test_an_earlier_report_and_other_files_survive(self):
        run(f"{TINY} --eps 0.05 --out .")
        assert "earlier-1" in run(f"{TINY} --eps 0.2 --out .")[1]
        assert [record(at)["radii"][0]["eps"] for at in (".", "earlier-1")] == [0.2, 0.05]
        assert set(os.listdir()) == {*report.FILES, "earlier-1", "m.onnx", "d.csv"}

    @pytest.mark.parametrize("name", ["index.html", "audit.json"])
    def test_a_file_of_the_user_is_never_replaced(self, name):
        Path(name).write_text("[]")
        status, _, err = run(f"{TINY} --eps 0.2 --out .")
        assert (status, Path(name).read_text()) == (2, "[]")
        assert name in err

    def test_a_failed_write_leaves_the_old_report_whole(self, monkeypatch):
        def full_disk(*_):
            raise OSError("No space left on device")

        run(f"{TINY} --eps 0.05 --out report")
        before = {path: path.read_bytes() for path in Path("report").iterdir()}
        monkeypatch.setattr(page, "render", full_disk)
        assert run(f"{TINY} --eps 0.2 --out report")[0] == 2
        assert {path: path.read_bytes() for path in Path("report").iterdir()} == before

    @pytest.mark.parametrize(
        ("command", "cause"),
        [
            ("", "required"),
            (TINY, "--eps"),
            *((f"{TINY} --eps {eps}", "not a radius") for eps in ("-1/255", "1/0", "nan", "big")),
            (f"{TINY} --eps 0,5", "ambiguous"),
            (f"{TINY} --eps 1 --norm 0", "not a norm"),
            (f"{TINY} --eps 1 --norm 3", "1, 2 or"),
            (f"{TINY} --eps 1 --require 90", "share from 0 to 1"),
            (f"{TINY} --eps 1 --std 0", "above 0"),
            (f"{TINY} --eps 1 --mean 1 2 3", "--mean has 3 values"),
            (f"{TINY} --eps 1 --clip 1 0", "--clip takes"),
            (f"{TINY} --eps 1 --clip 0 0.5", "outside the valid range"),
            (f"{TINY} --eps 1 --classes a,b,c", "2 classes, but 3"),
            (f"{TINY} --eps 1 --out d.csv/report", "not a folder"),
            ("audit m.onnx --data nothing --eps 1", "does not exist"),
            ("bound d.csv", "reads .onnx"),
        ],
    )
    def test_a_mistake_gets_one_line(self, command, cause):
        status, out, err = run(command)
        assert (status, out, len(err.splitlines())) == (2, "", 1)
        assert cause in err


def test_help_loads_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "lipjax", "audit", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(name in done.stdout for name in datasets.NAMES if name != "fashion-mnist")
    assert not re.search(r"\| +(jax|numpy)$", done.stderr, re.MULTILINE)
