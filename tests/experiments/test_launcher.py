"""The launcher, on an experiment that does almost no work."""

import csv
import json
import math

import numpy as np
import pytest

import lipjax
from experiments.launcher import Column, Experiment, launch, main, reports, settings
from lipjax.models import MLP, initialise

CONFIG = """
from experiments.launcher import preset_config

def get_config(preset):
    defaults = {"seed": 0, "seeds": 2, "widths": (1, 2), "note": "=1+1", "on": False}
    defaults |= {"attack": {"eps": 0.5, "norm": float("inf")}, "names": ("a", "b")}
    return preset_config(defaults, {"quick": {}, "cpu": {"attack.eps": 0.25}}, preset)
"""


@pytest.fixture
def toy(tmp_path, monkeypatch):
    """A function that runs the command line, with `.calls`: the work that was really done."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(main, "_set_up_process", lambda options: None)
    (tmp_path / "toy.py").write_text(CONFIG)

    def make(cell):
        command.calls.append(f"train@{cell.seed}")
        return initialise(MLP(), (2,), cell.key("model"))

    def measure(cell, width):
        cell.model("model", lambda path: make(cell))
        command.calls.append(cell.label)
        return [{"width": width, "score": np.float32(width + cell.seed), "note": cell.config.note}]

    def cells(config):
        found = {f"w{w}": lambda cell, w=w: measure(cell, w) for w in config.widths}
        return found | {"twice": lambda c: [{"score": 2 * c.needs("w1")[0]["score"]}]}

    def report(results):
        results.table("Scores", [Column("note"), Column("score", format=".1f")], results.rows)

    def command(*arguments, config="toy.py"):
        launch(Experiment("toy", cells, ("width",), report), ["--config", config, *arguments])

    command.calls = []
    return command


def results(folder):
    def refuse(word):
        raise AssertionError(f"{word} is not JSON")

    return json.loads((folder / "results.json").read_text(), parse_constant=refuse)


def test_rows_hold_means_and_spreads(toy, tmp_path, capsys):
    toy("--workdir", "out")
    found = results(tmp_path / "out")
    assert [row["score"] for row in found["rows"]] == [1.5, 2.5, 3.0]
    assert found["rows"][0]["score_std"] == pytest.approx(math.sqrt(0.5))
    assert [run["seed"] for run in found["runs"]] == [0, 0, 0, 1, 1, 1]
    assert found["config"]["attack"] == {"eps": 0.5, "norm": "inf"}
    assert {"jax", "lipjax"} <= found["versions"].keys()
    assert "1.5 ± 0.7" in capsys.readouterr().out
    assert "1.5 ± 0.7" in (tmp_path / "out/results.md").read_text(encoding="utf-8")


def test_each_seed_has_a_checkpoint_of_its_own(toy, tmp_path):
    toy("--workdir", "out")
    first, second = (lipjax.load(f"out/model{s}.safetensors") for s in ("", "-seed1"))
    assert not np.array_equal(first.params["Dense_0"]["kernel"], second.params["Dense_0"]["kernel"])


def test_text_stays_text(toy, tmp_path):
    toy("--workdir", "out", "--config.note", "=a|<b>")
    with (tmp_path / "out/results.csv").open(newline="") as file:
        assert next(csv.DictReader(file))["note"] == "'=a|<b>"
    assert r"=a\|\<b>" in (tmp_path / "out/results.md").read_text(encoding="utf-8")


def test_cells_run_alone_and_nothing_runs_twice(toy, tmp_path):
    toy("--workdir", "out", "--cell", "twice@1")
    assert toy.calls == ["train@1", "w1@1"]
    toy("--workdir", "out", "--cell", "1")
    assert toy.calls[2:] == ["train@0", "w2@0"]
    assert not (tmp_path / "out/results.json").exists()
    toy("--workdir", "out", "--cell", "w*", "--cell", "twice")
    toy("--workdir", "out")
    assert toy.calls[4:] == ["w1@0", "w2@1"]
    assert len(results(tmp_path / "out")["rows"]) == 3


def test_listing_cells_does_no_work(toy, tmp_path, capsys):
    toy("--list-cells", "--config.seeds=1")
    assert capsys.readouterr().out.splitlines() == ["0 w1@0", "1 w2@0", "2 twice@0"]
    assert not (tmp_path / "runs").exists()


def test_default_folders_differ_between_configs(toy, tmp_path):
    for arguments in [(), ("--config.attack.eps=1",), ("--config.attack.eps=1.0",), ()]:
        toy(*arguments)
    assert len(list((tmp_path / "runs").iterdir())) == 2


def test_a_changed_config_is_refused_and_nothing_is_lost(toy, tmp_path):
    toy("--workdir", "out")
    before = {path: path.read_bytes() for path in (tmp_path / "out").rglob("*.*")}
    with pytest.raises(SystemExit, match=r"attack\.eps was 0\.5, is now 0\.25"):
        toy("--workdir", "out", config="toy.py:cpu")
    assert before == {path: path.read_bytes() for path in (tmp_path / "out").rglob("*.*")}


def test_files_of_unknown_origin_are_not_overwritten(toy, tmp_path):
    (tmp_path / "results.csv").write_text("mine")
    with pytest.raises(SystemExit, match="unknown origin"):
        toy("--workdir", ".")
    assert (tmp_path / "results.csv").read_text() == "mine"


@pytest.mark.parametrize(
    ("config", "argument", "message"),
    [
        ("toy.py:cpuu", "--config.seed=0", "'cpuu'.*quick, cpu"),
        ("toy.py", "--config.atack.eps=1", r"'atack\.eps'.*attack\.eps, attack\.norm"),
        ("toy.py", "--config.seed=one", "seed must be a whole number"),
        ("toy.py", "--config.widths=[1.5]", "widths must be a list"),
        ("toy.py", "--config.seeds=0", "at least 1"),
        ("toy.py", "--config.seed", "needs a value"),
        ("toy.py", "--seed=1", "Unknown argument"),
        ("toy.py", "--cell=w9", "No cell matches 'w9'.*w1@0"),
        ("missing.py:cpu", "--config.seed=0", "configs/mnist_ensembles.py"),
        ("configs/mnist_ensembles.py", "--config.seed=0", "not one for toy"),
    ],
)
def test_mistakes_name_the_right_choices(toy, tmp_path, config, argument, message):
    with pytest.raises(SystemExit, match=message):
        toy(argument, config=config)
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("widths", "4", (4,)),
        ("widths", "[4, 8]", (4, 8)),
        ("widths", "4,8", (4, 8)),
        ("names", "b", ("b",)),
        ("names", "(b,c)", ("b", "c")),
        ("on", "true", True),
        ("on", "False", False),
        ("attack.eps", "1e-2", 0.01),
        ("attack.eps", "inf", math.inf),
        ("note", "12", "12"),
    ],
)
def test_values_are_read_as_people_type_them(toy, key, text, expected):
    config, _ = settings.read_config("toy.py", "toy")
    settings.override(config, [f"--config.{key}={text}"])
    assert config[key] == expected


def test_shipped_configs_are_found_outside_a_checkout(toy):
    for argument in ("configs/mnist_ensembles.py:cpu", "cpu", ":cpu"):
        config, label = settings.read_config(argument, "mnist_ensembles")
        assert (config.dataset, label) == ("mnist", "mnist_ensembles-cpu")


def test_rows_of_one_seed_are_never_averaged():
    with pytest.raises(ValueError, match="Add a key"):
        reports.over_seeds([{"a": 1, "b": 1, "seed": 0}, {"a": 1, "b": 2, "seed": 0}], ["a"])
