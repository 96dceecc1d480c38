"""The ensembles experiments, whole, on a few real digits."""

import json

import numpy as np
import pytest

import lipjax
from experiments import ensemble_study, mnist_ensembles
from experiments.launcher import main, settings
from lipjax.errors import InputError

TINY = """families=fnn train_examples=1000 validation=200 examples=32 fnn.hidden=(),(16,)
fnn.learning_rate=0.03 meta.epochs=3 adversarial.steps=1"""


def configured(changes, file="configs/mnist_ensembles.py"):
    config, _ = settings.read_config(file, "")
    settings.override(config, [f"--config.{change}" for change in changes.split()])
    return config


def test_the_table_agrees_with_its_checkpoints(tmp_path):
    main.run(mnist_ensembles.EXPERIMENT, configured(TINY), tmp_path)
    rows = {
        row["model"]: row for row in json.loads((tmp_path / "results.json").read_text())["rows"]
    }
    files = {"1 layer": "1-layer", "2 layer": "2-layer"}
    files |= {f"Bagged ({k})": f"bagged-{k}" for k in ("proposed", "equal", "reverse")}
    files |= {f"Stacked ({k})": f"stacked-{k}" for k in ("proposed", "reverse")}
    assert list(rows) == list(files)
    test = lipjax.datasets.load("mnist-sample").test
    for name, row in rows.items():
        f = lipjax.load(tmp_path / f"fnn-{files[name]}.safetensors")
        right = np.asarray(f(test.images)).argmax(1) == test.labels
        assert row["clean"] == pytest.approx(right.mean(), abs=1e-3)
        assert row["clean"] > 0.75
        assert row["auto"] <= row["fgsm"] < row["pgd"]
    inverses = np.array([1 / rows[f"{depth} layer"]["validation_llc"] for depth in (1, 2)])
    assert rows["Bagged (proposed)"]["weight_1"] == pytest.approx(inverses[0] / inverses.sum())
    proposed, reverse = rows["Stacked (proposed)"], rows["Stacked (reverse)"]
    assert proposed["meta_constant"] <= proposed["budget"] < reverse["meta_constant"]
    assert (tmp_path / "llc_vs_accuracy.png").read_bytes().startswith(b"\x89PNG")


def test_adversarial_options_reach_members_and_meta_learner(tmp_path, monkeypatch):
    seen = []

    def recorded(objective, step):
        seen.append(type(step.model.module).__name__)
        return lipjax.training.cross_entropy(step)

    monkeypatch.setattr(lipjax.training.Adversarial, "__call__", recorded)
    changes = "fnn.hidden=(), adversarial.members=true adversarial.meta=true adversarial.steps=99"
    main.run(mnist_ensembles.EXPERIMENT, configured(f"{TINY} {changes}"), tmp_path, ["*ked-pro*"])
    assert seen == ["MLP", "Stacking"]


@pytest.mark.parametrize("preset", ["quick", "cpu", "paper"])
@pytest.mark.parametrize(("name", "depths"), [("mnist", [2, 4, 5, 2, 4, 5]), ("cifar", [3, 5, 6])])
def test_every_preset_has_the_papers_rows(name, depths, preset):
    cells = list(ensemble_study.cells(configured("", f"configs/{name}_ensembles.py:{preset}")))
    assert [int(cell.split("-")[1]) for cell in cells if cell.endswith("layer")] == depths
    assert len(cells) == 8 * len(depths) // 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("families=rnn", "fnn.*cnn"),
        ("dataset=mnsit", "fashion-mnist"),
        ("score_on=train", "test or validation"),
        ("pgd.eps=-1", "negative"),
        ("cnn.epochs=1,2", "one entry per member"),
        ("fnn.hidden=(4,),(8,)", "named by depth"),
        ("examples=0", "examples"),
    ],
)
def test_a_bad_config_is_refused_before_training(change, message):
    with pytest.raises(InputError, match=message):
        ensemble_study.cells(configured(change))
