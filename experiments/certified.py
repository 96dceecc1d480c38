"""Networks that are certifiable by construction, alone and in ensembles."""

import fractions
import functools
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from ml_collections import ConfigDict

import lipjax
from experiments import splits
from experiments.launcher import Cell, Cells, Column, Experiment, Report, Row, launch
from lipjax import models, training
from lipjax.checks import check_count, check_radius
from lipjax.datasets.splits import Split
from lipjax.errors import InputError
from lipjax.models import Network

_CURVE_POINTS = 41


def cells(config: ConfigDict) -> Cells:
    """Return the main model, and the study of ensembles unless it has no members."""
    splits.check(config)
    check_count("cooling.epochs", config.cooling.epochs, least=0)
    for label in config.radii:
        _number(label)
    makers: dict[str, Any] = {"model": _main_model}
    if config.study.members:
        makers |= {name: functools.partial(_trained, "study.member") for name in _members(config)}
        makers |= {"bag": _bag, "stack": _stack}
        makers |= {"single": functools.partial(_trained, "study.single")}
        makers |= {"ovanet": functools.partial(_trained, "study.ovanet")}
    return {name: functools.partial(_scored, make) for name, make in makers.items()}


def architecture(config: ConfigDict, part: str) -> nn.Module:
    """Return the module that the config's section `part` describes."""
    spec = config[part]
    module: nn.Module = models.OrthogonalMLP(spec.hidden, mean=config.mean)
    if spec.stages:
        module = models.OrthogonalCNN(spec.stages, spec.pool, spec.hidden, mean=config.mean)
    return models.OVANet(module) if part == "study.ovanet" else module


def _members(config: ConfigDict) -> list[str]:
    return [f"member-{number}" for number in range(1, config.study.members + 1)]


def _splits(config: ConfigDict) -> tuple[Split, Split]:
    """Return the data to train on and to score. A final run chooses nothing, so holds none out."""
    data = splits.load(config, hold_out=config.score_on != "test")
    return data.train, data.scored


def _trained(part: str, cell: Cell, path: Path, **changes: Any) -> Network:
    config, spec = cell.config, cell.config[part]
    is_augmented = config.flip or spec.shift
    settings = {
        "model": architecture(config, part),
        "temperature": config.temperature,
        "epochs": spec.epochs,
        "learning_rate": spec.learning_rate,
        "key": cell.key(cell.name),
    }
    return training.train_certified(
        x=_splits(config)[0],
        radius=config.radius,
        target=config.target,
        batch_size=config.batch_size,
        augment=training.FlipAndShift(config.flip, spec.shift) if is_augmented else None,
        checkpoint=path,
        progress=cell.label,
        **settings | changes,
    )


def _main_model(cell: Cell, path: Path) -> Network:
    """Train, then go on at a lower temperature, which trades large radii for small ones."""
    if not cell.config.cooling.epochs:
        return _trained("model", cell, path)
    warm = cell.model("before-cooling", functools.partial(_trained, "model", cell))
    return _trained("model", cell, path, model=warm, key=cell.key("cooling"), **cell.config.cooling)


def _members_and_constants(cell: Cell) -> tuple[list[Network], list[float]]:
    names = _members(cell.config)
    constants = [cell.needs(name)[0]["constant"] for name in names]
    return [lipjax.load(cell.checkpoint(name)) for name in names], constants


def _bag(cell: Cell, _: Path) -> Network:
    return lipjax.bag(*_members_and_constants(cell))


def _stack(cell: Cell, path: Path) -> Network:
    """Fit the meta-learner on the whole stack's certificate, within Eq. 8's budget."""
    config = cell.config
    data = _splits(config)[0][: config.study.meta_examples]
    return lipjax.stack(
        *_members_and_constants(cell),
        data.images,
        data.labels,
        output_norm=2,
        objective=training.CertifiedMargin(
            config.radius, config.temperature, config.target, warm_up=0
        ),
        epochs=1,
        key=cell.key(cell.name),
        checkpoint=path,
    )


def _scored(make: Any, cell: Cell) -> list[Row]:
    config = cell.config
    f, data = cell.model(cell.name, functools.partial(make, cell)), _splits(config)[1]
    certificate = lipjax.certify(f, data.images, data.labels)
    cell.cached(f"{cell.name}.curve", lambda: certificate.curve(_curve_radii(config)).tolist())
    row = {"model": cell.name, "parameters": f.parameter_count, "mflops": _mflops(f)}
    row |= {"constant": certificate.bound.value, "clean": certificate.correct.mean()}
    for label in config.radii:
        row[f"certified_{label}"] = certificate.accuracy(_number(label))
        row[f"risk_{label}"] = certificate.risk_bound(_number(label))
    return [row]


def _mflops(f: Network) -> float:
    """Return the millions of operations that one example costs."""
    example = jax.ShapeDtypeStruct((1, *(f.input_shape or ())), "float32")
    costs: Any = jax.jit(Network.__call__).lower(f, example).cost_analysis()
    return costs["flops"] / 1e6


def _number(label: str) -> float:
    try:
        return check_radius(float(fractions.Fraction(label)))
    except (ValueError, ZeroDivisionError) as error:
        raise InputError(f"radii must be like '1.58' or '36/255'; got {label!r}.") from error


def _curve_radii(config: ConfigDict) -> np.ndarray:
    return np.linspace(0, 1.5 * max(map(_number, config.radii)), _CURVE_POINTS)


def report(results: Report) -> None:
    config = results.config
    columns = [Column("model", "Model"), Column("mflops", "MFLOP", ".1f")]
    columns += [Column("clean", "Clean", ".2%")]
    columns += [Column(f"certified_{r}", f"Certified {r}", ".2%") for r in config.radii]
    columns += [
        Column(f"risk_{r}", f"Error bound {r}", ".2%", upper_bound=True) for r in config.radii
    ]
    results.table(f"Certified ℓ2 accuracy, {config.dataset}", columns, results.rows)
    results.note(
        f"All of the {config.score_on} set is scored. Error bounds are on the population's "
        "adversarial error, each at 95% confidence (Clopper–Pearson)."
    )
    with results.figure("certified_accuracy") as grid:
        axes = grid[0, 0]
        for name in (row["model"] for row in results.rows):
            cell = Cell(name, config.seed, config, results.workdir, {})
            axes.plot(_curve_radii(config), cell.cached(f"{name}.curve", list), label=name)
        axes.set(xlabel="ℓ2 radius", ylabel="Certified accuracy", title=config.dataset, ylim=(0, 1))
        axes.legend(frameon=False, fontsize="small")


EXPERIMENT = Experiment("certified", cells, ("model",), report, default_config="certified_mnist")

if __name__ == "__main__":
    launch(EXPERIMENT)
