"""The training loop against a loop written by hand, and under interruption."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.tree_util import Partial
from toy_training import Noisy, blobs, full_run, same_weights

import lipjax
from lipjax.datasets import Split
from lipjax.errors import InputError, TrainingError
from lipjax.models import MLP, initialise
from lipjax.training import Adversarial, FlipAndShift, cross_entropy, loop, train

X, Y = blobs()
LINEAR = MLP(classes=3)
SGD = optax.sgd(0.1)


def fit(x=X, y=Y, model=LINEAR, **options):
    return train(model, x, y, **{"epochs": 3, "batch_size": 30, "progress": False, **options})


def test_equals_gradient_descent_by_hand():
    start = initialise(LINEAR, X.shape[1:])
    w, b = (np.array(start.params["Dense_0"][name], np.float64) for name in ("kernel", "bias"))
    flat, losses = X.reshape(len(X), -1), []
    for _ in range(3):
        z = np.exp(flat @ w + b)
        p = z / z.sum(1, keepdims=True)
        losses.append(-np.log(p[np.arange(len(Y)), Y]).mean())
        error = (p - np.eye(3)[Y]) / len(Y)
        w, b = w - 0.5 * flat.T @ error, b - 0.5 * error.sum(0)
    seen = []
    f = fit(
        model=start, batch_size=999, optimizer=optax.sgd(0.5), on_epoch=lambda *a: seen.append(a)
    )
    np.testing.assert_allclose(f.params["Dense_0"]["kernel"], w, atol=1e-5)
    np.testing.assert_allclose([loss for _, _, loss in seen], losses, rtol=1e-5)
    assert not same_weights(seen[0][1], f), "a later step overwrote an epoch's model"
    assert same_weights(start, initialise(LINEAR, X.shape[1:]))


def test_every_example_is_seen_in_each_epoch_in_a_new_order():
    first, second = (loop._shuffled(10, 4, np.array([0, 1]), epoch) for epoch in (0, 1))
    assert first.shape == (3, 4)
    assert set(first.flat) == set(second.flat) == set(range(10))
    assert not np.array_equal(first, second)


def test_only_exact_bytes_are_kept_as_bytes():
    assert loop._examples(X, Y, None)[0].dtype == np.uint8
    for other in (X + 1e-4, X - 1, X * 255):
        values, scale, _ = loop._examples(other, Y, None)
        assert np.array_equal(values / scale, other)
    assert same_weights(fit(), fit(Split(np.rint(X * 255).astype(np.uint8), Y), None))


def test_other_seeds_and_numbers_need_no_new_step(capsys):
    def scaled(factor, step):
        print("traced")
        return factor * cross_entropy(step)

    def run(factor=1.0, decay=0.1, **options):
        optimizer = Partial(optax.adamw, weight_decay=decay)
        return fit(objective=Partial(scaled, factor), optimizer=optimizer, **options)

    first = run()
    others = [run(key=1), run(learning_rate=0.1), run(epochs=4), run(-1.0), run(decay=0.5)]
    assert capsys.readouterr().out == "traced\n"
    assert not any(same_weights(first, other) for other in others)
    assert same_weights(first, run(key=jax.random.PRNGKey(0)))


WEIGHT = 1.0


def weighted(step):
    return WEIGHT * cross_entropy(step)


def test_a_changed_global_gets_neither_the_old_step_nor_the_old_checkpoint(tmp_path, monkeypatch):
    path = tmp_path / "run.safetensors"
    first = fit(objective=weighted, checkpoint=path)
    monkeypatch.setitem(weighted.__globals__, "WEIGHT", -1.0)
    assert not same_weights(first, fit(objective=weighted))
    with pytest.raises(InputError, match="objective"):
        fit(objective=weighted, checkpoint=path)


def test_a_changed_attribute_gets_a_new_step():
    class Weighted:
        def __call__(self, step):
            return self.weight * cross_entropy(step)

    objective, results = Weighted(), []
    for weight in (1.0, -1.0):
        objective.weight = weight
        results.append(fit(objective=objective))
    assert not same_weights(*results)


def test_the_projection_holds_at_every_step():
    def checked(step):
        inside = jnp.abs(step.model.params["Dense_0"]["kernel"]).max() <= 0.01
        return cross_entropy(step) * jnp.where(inside, 1, jnp.nan)

    def project(params):
        return jax.tree.map(lambda leaf: leaf.clip(-0.01, 0.01), params)

    f = fit(objective=checked, project=project, learning_rate=0.1)
    assert np.abs(f.params["Dense_0"]["kernel"]).max() == np.float32(0.01)


@pytest.mark.parametrize("last_epoch", [1, 3, 4])
def test_an_interrupted_run_ends_with_the_same_weights(tmp_path, last_epoch):
    def interrupt(epoch, *_):
        if epoch == last_epoch:
            raise KeyboardInterrupt

    path, epochs = tmp_path / "run.safetensors", []
    with pytest.raises(KeyboardInterrupt):
        full_run(path, on_epoch=interrupt)
    resumed = full_run(path, on_epoch=lambda epoch, *_: epochs.append(epoch))
    assert epochs == list(range(min(last_epoch + 1, 4), 5))
    assert same_weights(resumed, full_run(None))
    assert same_weights(resumed, lipjax.load(path))
    assert same_weights(resumed, full_run(path, on_epoch=lambda *_: pytest.fail("trained again")))


def test_a_run_resumes_inside_an_epoch(tmp_path, monkeypatch):
    unbroken, path, write = full_run(None), tmp_path / "run.safetensors", loop._Record.write

    def write_and_die(record, state, finished):
        write(record, state, finished)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(loop, "_STEPS_PER_LOOK", 3)
        patch.setattr(loop._Record, "write", write_and_die)
        with pytest.raises(KeyboardInterrupt):
            full_run(path)
    assert same_weights(full_run(path), unbroken)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"key": 1}, "key"),
        ({"epochs": 5}, "total_steps"),
        ({"optimizer": optax.sgd(0.2)}, "optimizer"),
        ({"objective": Noisy()}, "objective"),
        ({"augment": FlipAndShift()}, "augment"),
        ({"y": (Y + 1) % 3}, "data"),
        ({"model": MLP(classes=4)}, "initial model"),
    ],
)
def test_another_runs_checkpoint_is_refused(tmp_path, change, named):
    options = {"checkpoint": tmp_path / "run.safetensors", "optimizer": SGD}
    fit(**options)
    before = options["checkpoint"].read_bytes()
    with pytest.raises(InputError, match=f"another run.*{named}"):
        fit(**options | change)
    assert options["checkpoint"].read_bytes() == before


@pytest.mark.parametrize("what", ["loss", "weights"])
def test_nan_stops_training_and_keeps_the_last_good_checkpoint(tmp_path, what):
    def failing(step):
        late = step.progress > 0.6  # The last step of epoch 2.
        bias = step.model.params["Dense_0"]["bias"][0]
        steep = jnp.sqrt(jnp.where(late, bias - jax.lax.stop_gradient(bias), 1))
        return cross_entropy(step) + (jnp.where(late, jnp.nan, 0) if what == "loss" else steep)

    path, good = tmp_path / "run.safetensors", []
    options = {"checkpoint": path, "checkpoint_seconds": 0, "batch_size": 90, "epochs": 4}
    with pytest.raises(TrainingError, match=f"{what} became NaN.*run.safetensors"):
        fit(objective=failing, on_epoch=lambda _, f, loss: good.append(f), **options)
    assert same_weights(lipjax.load(path), good[2])


def test_adversarial_training_gives_up_a_brittle_feature():
    rng = np.random.default_rng(0)
    y = rng.integers(0, 2, 400)
    sturdy = np.where(rng.random(400) < 0.9, y, 1 - y)
    x = np.stack([sturdy, *[0.45 + 0.1 * y] * 8], 1).astype(np.float32)
    options = {"model": MLP(classes=2), "epochs": 30, "learning_rate": 0.2}
    plain, hardened = (
        fit(x, y, **options),
        fit(x, y, objective=Adversarial(0.1, steps=3), **options),
    )

    def robust_accuracy(f):  # In closed form, for a linear model.
        z, w = np.asarray(f(x)), np.diff(f.params["Dense_0"]["kernel"])
        return np.mean((2 * y - 1) * (z[:, 1] - z[:, 0]) > 0.1 * np.abs(w).sum())

    assert robust_accuracy(plain) < 0.5
    assert robust_accuracy(hardened) == np.mean(sturdy == y)


def test_flips_and_shifts_cover_every_move_and_no_other():
    image = np.zeros((7, 7, 1), np.float32)
    image[3, 1] = 1
    moved = jax.jit(FlipAndShift(shift=1))(jax.random.key(0), np.stack([image] * 300))
    found = {tuple(place[1:3]) for place in np.argwhere(moved).tolist()}
    assert found == {(row, column) for row in (2, 3, 4) for column in (0, 1, 2, 4, 5, 6)}


def test_the_progress_bar_shows_the_time_left(capsys):
    fit(progress="label")
    assert "label: 100%" in (shown := capsys.readouterr().err)
    assert "<00:00" in shown


class _TrainingBatchNorm(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.BatchNorm(use_running_average=False)(x.reshape(len(x), -1))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": Y + 1}, "out of range"),
        ({"y": Y[1:]}, "lengths must match"),
        ({"y": None}, "labels y"),
        ({"x": X[:0], "y": Y[:0]}, "empty"),
        ({"x": Split(np.zeros((0, 4, 4, 1), np.uint8), Y[:0]), "y": None}, "empty"),
        ({"x": X * np.nan}, "NaN"),
        ({"x": (X * 255).astype(np.uint8)}, "integer images"),
        ({"x": X * 9, "objective": Adversarial(0.1)}, "clip"),
        ({"epochs": 0}, "epochs"),
        ({"learning_rate": -1.0}, "learning_rate"),
        ({"optimizer": SGD, "learning_rate": 0.1}, "no effect"),
        ({"checkpoint": "weights.pkl"}, "safetensors"),
        ({"objective": lambda step: cross_entropy(step).mean()}, "one loss per example"),
        ({"model": MLP(classes=1)}, "one logit per class"),
        ({"model": lambda x: x}, "flax.linen"),
        ({"model": _TrainingBatchNorm()}, "inference mode"),
    ],
)
def test_mistakes_get_clear_errors(change, message):
    with pytest.raises(InputError, match=message):
        fit(**change)


def test_a_negative_radius_is_refused():
    with pytest.raises(InputError, match="negative"):
        Adversarial(-0.1)
