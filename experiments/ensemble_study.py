"""The study behind both tables of the ensembles paper: three members, bagged and stacked."""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flax.linen as nn
import numpy as np
from ml_collections import ConfigDict

import lipjax
from experiments import ensemble_report, splits
from experiments.launcher import Cell, Cells, Experiment, Row
from lipjax import models, training
from lipjax.checks import check_count, check_radius
from lipjax.datasets import Split
from lipjax.errors import InputError

BAGS = {"proposed": "inverse", "equal": "equal", "reverse": "reversed"}
STACKS = {"proposed": False, "reverse": True}


def experiment(name: str) -> Experiment:
    return Experiment(name, cells, keys=("family", "model"), report=ensemble_report.report)


def cells(config: ConfigDict) -> Cells:
    """One cell for each row of the table."""
    _check(config)
    found: dict[str, Callable[[Cell], list[Row]]] = {}
    for family in config.families:
        for index, name in enumerate(_member_names(config, family)):
            found[name] = functools.partial(_member, family, index)
        for kind in BAGS:
            found[f"{family}-bagged-{kind}"] = functools.partial(_bagged, family, kind)
        for kind in STACKS:
            found[f"{family}-stacked-{kind}"] = functools.partial(_stacked, family, kind)
    return found


def _member(family: str, index: int, cell: Cell) -> list[Row]:
    data, settings = splits.load(cell.config), cell.config[family]
    shift, flip = settings.shift, settings.flip

    def make(path: Path) -> models.Network:
        return training.train(
            _architecture(settings, index, data.classes),
            data.train,
            epochs=_of_member(settings.epochs, index),
            batch_size=settings.batch_size,
            learning_rate=settings.learning_rate,
            schedule=training.one_cycle if settings.one_cycle else training.constant,
            augment=training.FlipAndShift(flip, shift) if flip or shift else None,
            **_run_options(cell, path, cell.config.adversarial.members),
        )

    f = cell.model(cell.name, make)
    row = _scored(cell, f, family, f"{_depth(settings, index)} layer")
    return [row | {"validation_llc": _llc(cell, f, data.validation), "kind": "member"}]


def _bagged(family: str, kind: str, cell: Cell) -> list[Row]:
    members, constants, llcs = _members(cell, family)
    g: Any = cell.model(cell.name, lambda _: lipjax.bag(members, constants, BAGS[kind]))
    row = _scored(cell, g, family, f"Bagged ({kind})")
    row |= {"kind": "bag", "theorem": training.bagging_bound(g.weights, llcs)}
    return [row | {f"weight_{i + 1}": weight for i, weight in enumerate(g.weights)}]


def _stacked(family: str, kind: str, cell: Cell) -> list[Row]:
    members, constants, llcs = _members(cell, family)
    held_out, meta = splits.load(cell.config).validation, cell.config.meta

    def make(path: Path) -> models.Network:
        return lipjax.stack(
            members,
            constants,
            held_out.images,
            held_out.labels,
            hidden=meta.hidden,
            reverse=STACKS[kind],
            epochs=meta.epochs,
            **_run_options(cell, path, cell.config.adversarial.meta),
        )

    g: Any = cell.model(cell.name, make)
    row = _scored(cell, g, family, f"Stacked ({kind})")
    row |= {"kind": "stack", "theorem": training.stacking_bound(g.meta_constant, llcs)}
    return [row | {"meta_constant": g.meta_constant, "budget": g.budget}]


def _members(cell: Cell, family: str) -> tuple[list[Any], list[float], list[float]]:
    """Return the members, and their constants on the validation and on the scored images."""
    names = _member_names(cell.config, family)
    rows = [cell.needs(name)[0] for name in names]
    members = [lipjax.load(cell.checkpoint(name)) for name in names]
    return members, [row["validation_llc"] for row in rows], [row["llc"] for row in rows]


def _scored(cell: Cell, f: Any, family: str, model: str) -> Row:
    """Measure clean accuracy on all scored images, and the rest on the first `examples`."""
    config, scored = cell.config, splits.load(cell.config).scored
    logits = lipjax.predict(f, scored.images)
    subset = scored[: config.examples]

    def survives(method: str, eps: float, **options: Any) -> float:
        x, y, key = subset.images, subset.labels, cell.key("attack")
        return lipjax.attack(
            f, x, y, eps=eps, norm=math.inf, method=method, key=key, **options
        ).accuracy

    llc, margin = _llc(cell, f, subset), _margins(logits, scored.labels)[: len(subset)].mean()
    return {
        "family": family,
        "model": model,
        "llc": llc,
        "clean": np.mean(logits.argmax(1) == scored.labels),
        "fgsm": survives("fgsm", **config.fgsm),
        "pgd": survives("pgd", **config.pgd),
        "pgd_wide": survives("pgd", **config.pgd_wide),
        "auto": survives("auto", **config.auto),
        "margin_per_llc": margin / llc if llc else math.nan,
    }


def _llc(cell: Cell, f: Any, split: Split) -> float:
    x = split[: cell.config.examples].images
    return lipjax.local_lipschitz(f, x, key=cell.key("llc"), **cell.config.llc).mean


def _margins(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    is_true = labels[:, None] == np.arange(logits.shape[1])
    return logits[is_true] - np.where(is_true, -np.inf, logits).max(axis=1)


def _run_options(cell: Cell, path: Path, adversarial: bool) -> dict[str, Any]:
    options = {"key": cell.key(cell.name), "checkpoint": path, "progress": cell.label}
    if adversarial:
        attack = cell.config.adversarial
        options["objective"] = training.Adversarial(eps=attack.eps, steps=attack.steps)
    return options


def _architecture(settings: ConfigDict, index: int, classes: int) -> nn.Module:
    if "channels" not in settings:
        return models.MLP(settings.hidden[index], classes)
    return models.CNN(
        settings.channels[index],
        settings.hidden[index],
        classes,
        kernel_size=settings.kernel_size,
        mean=settings.mean,
        std=settings.std,
    )


def _depth(settings: ConfigDict, index: int) -> int:
    convolutions = len(settings.channels[index]) if "channels" in settings else 0
    return convolutions + len(settings.hidden[index]) + 1


def _member_names(config: ConfigDict, family: str) -> list[str]:
    settings = config[family]
    return [f"{family}-{_depth(settings, i)}-layer" for i in range(len(settings.hidden))]


def _of_member(values: tuple[int, ...], index: int) -> int:
    return values[index if len(values) > 1 else 0]


def _check(config: ConfigDict) -> None:
    """Refuse now what would otherwise fail only after training."""
    known = [family for family in ensemble_report.FAMILIES if family in config]
    if not config.families or not set(config.families) <= set(known):
        raise InputError(f"families must be among {known}; got {config.families}.")
    splits.check(config)
    for key in (
        "examples",
        "pgd.steps",
        "pgd_wide.steps",
        "meta.epochs",
        "llc.steps",
        "auto.steps",
    ):
        check_count(key, config[key])
    for attack in ("llc", "fgsm", "pgd", "pgd_wide", "auto", "adversarial"):
        check_radius(config[attack].eps)
    for family in config.families:
        settings, count = config[family], len(config[family].hidden)
        lengths = {len(settings.get("channels", settings.hidden)), count}
        if not count or len(lengths) > 1 or len(settings.epochs) not in (1, count):
            raise InputError(f"The lists in {family} need one entry per member ({count}).")
        if len(set(_member_names(config, family))) < count:
            raise InputError(
                f"Rows are named by depth: give the members of {family} different ones."
            )
        for width in sum((*settings.hidden, *settings.get("channels", ())), ()):
            check_count(f"A width in {family}", width)
