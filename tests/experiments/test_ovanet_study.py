"""The OVANet paper's experiments, whole, on a few images."""

import dataclasses
import math

import jax
import numpy as np
import pytest

import lipjax
from experiments import (
    ovanet_cifar,
    ovanet_mnist,
    ovanet_mnist_report,
    ovanet_study,
    splits,
    svm_tightness,
)
from experiments.launcher import main, settings
from lipjax import models, training
from lipjax.datasets import Split
from lipjax.errors import InputError, SoundnessError

EXPERIMENTS = {
    "svm_tightness": svm_tightness.EXPERIMENT,
    "ovanet_mnist": ovanet_mnist.EXPERIMENT,
    "ovanet_cifar": ovanet_cifar.EXPERIMENT,
    "ovanet_svhn": ovanet_cifar.EXPERIMENT,
}


def configured(name, changes="", preset="quick"):
    config, _ = settings.read_config(f"configs/{name}.py:{preset}", "")
    settings.override(config, [f"--config.{change}" for change in changes.split()])
    return config


def run(name, changes, workdir):
    return main.run(EXPERIMENTS[name], configured(name, changes), workdir)


def test_attack_and_certificate_meet_the_svms_closed_form(tmp_path):
    changes = "weights=0.03 examples=200 training.epochs=3 radii.l2=1,0.5 radii.linf=0,0.05"
    for row in run("svm_tightness", changes, tmp_path).rows:
        assert row["pgd"] <= row["auto"] == row["exact"] == pytest.approx(row["certified"])
        assert row["ours"] < min(row["paper"], 0.8)
    assert {path.name for path in tmp_path.glob("*.png")} == {"svm_l2.png", "svm_linf.png"}


def test_mnist_tables_follow_validation_and_verdicts_follow_seeds(tmp_path, monkeypatch):
    # Linear stand-ins keep compilation short. The wider one is blind, and must never be chosen.
    def architecture(kind, width):
        return models.MLP() if width == 10 else models.MLP((1,))

    monkeypatch.setattr(ovanet_mnist, "architecture", architecture)
    changes = "seeds=2 widths=20,10 train_examples=1000 examples=50 pgd.steps=2 auto.steps=2 "
    changes += "norms=l2,linf defences=none,lmt,lp "
    changes += "l2.selection_radius=0.1 linf.selection_radius=0.01 training.learning_rate=0.02"
    results = run("ovanet_mnist", changes, tmp_path)
    tables = results.select(part="table")
    assert len(tables) == 2 * 7
    assert {row["chosen_width"] for row in tables if row["defence"] != "adversarial"} == {10}
    assert {(row["defence"] == "lp", row["seeds"]) for row in results.select(part="sweep")} == {
        (True, 2),
        (False, 1),
    }
    (row,) = results.select(part="table", norm="l2", model="cnn", defence="lp")
    kernel = lipjax.load(tmp_path / "cnn-10-lp-l2.safetensors").params["Dense_0"]["kernel"]
    assert row["product"] == pytest.approx(np.linalg.norm(np.asarray(kernel), 2), rel=1e-4)
    assert row["pgd_0.5"] <= row["auto_0.5"] <= row["certified_0.5"] < 1
    for run_ in results.runs:
        if run_["model"] == "ovanet" and "ours_0.25" in run_:
            run_["ours_0.25"] += (-0.1, 0.3)[run_["seed"]]
    verdicts = ovanet_mnist_report.differences(results)
    verdict = next(row for row in verdicts if row["eps"] == 0.25)
    assert (verdict["ours"], verdict["ours_std"]) == pytest.approx((0.1, 0.2 * math.sqrt(2)))
    assert (verdict["ours_ahead"], verdict["paper_ahead"]) == ("1 of 2", "0 of 2")


def test_the_vgg_table_is_proposition_2_on_its_checkpoints(tmp_path, monkeypatch):
    labels = np.arange(256, dtype=np.int32) % 2
    noise = np.random.default_rng(0).integers(0, 150, (256, 32, 32, 3))
    is_tinted = labels[:, None, None, None] == np.arange(3)
    images = Split((noise + 100 * is_tinted).astype(np.uint8), labels)
    train, test = images.hold_out(64)
    monkeypatch.setattr(splits, "load", lambda _: splits.Data(train, train, test, 2))
    monkeypatch.setattr(models, "VGG11", lambda width, classes, *_: models.MLP((), classes))
    changes = "weights=0.003 examples=4 radii=4,1000 training.epochs=30 pgd.steps=1 auto.steps=1"
    results = run("ovanet_svhn", changes, tmp_path)
    for row, kind in zip(results.rows, ("cnn", "ovanet"), strict=True):
        f = lipjax.load(tmp_path / f"{kind}-lambda=0.003.safetensors")
        margins = np.diff(lipjax.predict(f, test.images))[:, 0] * (2 * test.labels - 1)
        for level in (4, 1000):
            errors = np.mean(margins <= math.sqrt(2) * row["product"] * level / 255)
            expected = min(1, errors + math.sqrt(math.log(40) / 128))
            assert row[f"paper_{level}"] == pytest.approx(expected)
        assert row["ours_4"] < row["paper_4"] < 0.5
        assert row["least_gain"] >= 1
    assert "svhn (a sample only)" in (tmp_path / "results.md").read_text()


def test_a_broken_certificate_stops_the_experiment(tmp_path):
    config = configured("svm_tightness")
    cell = main.all_cells(svm_tightness.EXPERIMENT, config, tmp_path)[0]
    f, split = models.initialise(models.MLP(), (28, 28, 1)), splits.load(config).scored[:50]
    proved = lipjax.certify(f, split.images, split.labels)
    inflated = dataclasses.replace(proved, radius=proved.radius * 1e4)
    with pytest.raises(SoundnessError, match="certified at radius 2"):
        ovanet_study.attacked(cell, f, split, inflated, [2.0])


@pytest.mark.parametrize(
    ("kind", "size", "objective"),
    [
        ("cnn", 9_225_610, training.LipschitzPenalty(1e-3, warm_up=0)),
        ("ovanet", 23_064_970, training.cross_entropy),
    ],
)
def test_one_real_step_at_the_papers_size(kind, size, objective):
    config = configured("ovanet_cifar", preset="paper")
    module, rng = ovanet_cifar.architecture(config, kind, 10), np.random.default_rng(0)
    x = rng.random((2, 32, 32, 3), np.float32)
    shapes = jax.eval_shape(module.init, jax.random.key(0), x)
    weights = jax.tree.map(lambda a: rng.standard_normal(a.shape, np.float32) / 50, shapes)
    before = models.bind(module, weights, x.shape[1:])
    after = training.train(before, x, [0, 1], epochs=1, objective=objective, progress=False)
    assert after.parameter_count == size
    moved = jax.tree.map(
        lambda a, b: a.ndim == 1 or (a != np.asarray(b)).any(), weights, after.variables
    )
    assert jax.tree.all(moved)


@pytest.mark.parametrize("preset", ["quick", "cpu", "paper"])
@pytest.mark.parametrize("name", EXPERIMENTS)
def test_every_preset_has_cells(name, preset):
    assert len(EXPERIMENTS[name].cells(configured(name, preset=preset))) >= 2


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("ovanet_mnist", "widths=20,25", "multiples of 10"),
        ("ovanet_mnist", "widths=30", "adversarial.width"),
        ("ovanet_mnist", "l2.weight=-1", "weight must be"),
        ("ovanet_mnist", "norms=l1", "some of l2, linf"),
        ("ovanet_mnist", "defences=none", "include lp"),
        ("ovanet_mnist", "dataset=cifar", "dataset must be"),
        ("ovanet_cifar", "weights=0.1,0.1", "distinct"),
        ("ovanet_cifar", "dataset=mnist", "32×32"),
        ("svm_tightness", "confidence=95", "between 0 and 1"),
        ("svm_tightness", "radii.l2=-1", "0 or more"),
    ],
)
def test_bad_configs_are_refused_before_training(name, change, message):
    with pytest.raises(InputError, match=message):
        EXPERIMENTS[name].cells(configured(name, change))
