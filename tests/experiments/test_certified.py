"""The experiment on certifiable networks, whole, on a few real digits."""

import json

import jax
import numpy as np
import pytest

import lipjax
from experiments import certified
from experiments.launcher import main, settings
from lipjax import training
from lipjax.errors import InputError

TINY = """train_examples=2000 batch_size=100 model.stages=(7,32,1), model.pool=2 model.hidden=32,
model.epochs=6 study.members=2 study.meta_examples=500 study.member.hidden=32, study.member.epochs=3
study.single.hidden=32, study.single.epochs=6 study.ovanet.hidden=4, study.ovanet.epochs=3
cooling.epochs=1 radii=0.5"""


@pytest.fixture(scope="module")
def workdir(tmp_path_factory):
    config, _ = settings.read_config("configs/certified_mnist.py", "")
    settings.override(config, [f"--config.{c}" for c in TINY.split()])
    main.run(certified.EXPERIMENT, config, path := tmp_path_factory.mktemp("certified"))
    return path


def test_every_figure_holds_on_its_checkpoint(workdir):
    rows = json.loads((workdir / "results.json").read_text())["rows"]
    names = ["model", "member-1", "member-2", "bag", "stack", "single", "ovanet"]
    assert [row["model"] for row in rows] == names
    assert min(row["certified_0.5"] for row in rows) > 0.5
    test = lipjax.datasets.load("mnist-sample").test
    f = lipjax.load(workdir / "model.safetensors")
    audit = lipjax.audit(f, test.images, test.labels, 0.5, steps=5)
    assert audit.certified.mean() == pytest.approx(rows[0]["certified_0.5"])


def test_training_leaves_the_body_orthogonal(workdir):
    f = lipjax.load(workdir / "model.safetensors")
    kernels = [w for path, w in jax.tree.leaves_with_path(f.params) if "orthogonal_k" in str(path)]
    assert len(kernels) == 3
    for kernel in kernels:
        np.testing.assert_allclose(np.linalg.svd(kernel, compute_uv=False), 1, atol=1e-3)
    bound = lipjax.upper_bound(f, np.zeros((1, 28, 28, 1), "float32"))
    assert bound.layers[-2].running == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("name", ["mnist", "cifar"])
@pytest.mark.parametrize("preset", ["quick", "cpu", "paper"])
def test_every_preset_describes_a_classifier(name, preset):
    config, _ = settings.read_config(f"configs/certified_{name}.py:{preset}", "")
    x = np.zeros((1, 28, 28, 1) if name == "mnist" else (1, 32, 32, 3), "float32")
    for part in ("model", "study.member", "study.single"):
        module = certified.architecture(config, part)
        assert jax.eval_shape(module.init_with_output, jax.random.key(0), x)[0].shape == (1, 10)


def test_the_loss_follows_its_formula():
    kernel, x = np.float32([[2, 0, 0], [0, 0, 1]]), np.float32([[1, 0.5], [-1, 0]])
    params = {"Dense_0": {"kernel": kernel, "bias": np.zeros(3, "f4")}}
    f = lipjax.models.bind(lipjax.models.MLP(classes=3), {"params": params}, (2,))
    objective, y = training.CertifiedMargin(radius=0.8, temperature=0.5), np.array([0, 0])
    step = training.Step(f, f, x, y, None, None, 1.0, objective.init(f, x, None))
    radii = np.array([[0, 2 / 2, 1.5 / 5**0.5], [0, -2 / 2, -2 / 5**0.5]])
    expected = np.log(np.exp((radii.clip(0, 0.8) - radii) / 0.5).sum(1))
    np.testing.assert_allclose(objective(step)[0], expected, rtol=1e-5)


def test_a_zero_temperature_is_refused():
    with pytest.raises(InputError, match="temperature"):
        training.CertifiedMargin(radius=1, temperature=0)
