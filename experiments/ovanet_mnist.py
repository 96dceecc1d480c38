"""Figures 3 and 4 and Tables 3 to 5 of the OVANet paper: CNNs against OVANets on MNIST."""

import functools
from collections.abc import Callable

import flax.linen as nn
from ml_collections import ConfigDict

import lipjax
from experiments import ovanet_mnist_report, splits
from experiments import ovanet_study as study
from experiments.launcher import Cell, Cells, Experiment, Row, launch
from lipjax import models, training
from lipjax.checks import check_count, check_radius
from lipjax.errors import InputError

DEFENCES = ("none", "lmt", "lp")
_CLASSES = 10


def cells(config: ConfigDict) -> Cells:
    """One cell for each model, and one for each row of Tables 3 and 4, which picks among them."""
    _check(config)
    found: dict[str, Callable[[Cell], list[Row]]] = {}
    for kind in study.ARCHITECTURES:
        for norm in config.norms:
            for defence in config.defences:
                for width in config.widths:
                    name = _name(kind, width, defence, norm)
                    found[name] = functools.partial(_model, kind, width, defence, norm)
    adversarial = ("cnn", config.adversarial.width, "adversarial", config.adversarial.norm)
    found[_name(*adversarial)] = functools.partial(_model, *adversarial)
    rows = [(kind, defence) for kind in study.ARCHITECTURES for defence in config.defences]
    for norm in config.norms:
        for kind, defence in [*rows, ("cnn", "adversarial")]:
            row = functools.partial(_table_row, kind, defence, norm)
            found[f"table-{norm}-{kind}-{defence}"] = row
    return found


def architecture(kind: str, width: int) -> nn.Module:
    """An OVANet's width is that of its sub-networks together."""
    if kind == "cnn":
        return models.mnist_cnn(width)
    return models.OVANet(models.mnist_cnn(width // _CLASSES))


def _name(kind: str, width: int, defence: str, norm: str) -> str:
    """A defence that does not depend on the threat model gives one model for both."""
    return f"{kind}-{width}-{defence}" + f"-{norm}" * (defence in ("lmt", "lp"))


def _objective(config: ConfigDict, defence: str, norm: str) -> training.Objective:
    if defence == "lp":
        return training.LipschitzPenalty(config[norm].weight, study.NORMS[norm])
    if defence == "lmt":
        return training.LipschitzMargin(config[norm].margin, study.NORMS[norm])
    if defence == "adversarial":
        attack = config.adversarial
        return training.Adversarial(attack.eps, study.NORMS[norm], attack.steps)
    return training.cross_entropy


def _has_tables(cell: Cell) -> bool:
    return cell.seed < cell.config.seed + cell.config.table_seeds


def _model(kind: str, width: int, defence: str, norm: str, cell: Cell) -> list[Row]:
    """Train one model and bound it. Past `table_seeds`, only the sweep's models are needed."""
    if defence != "lp" and not _has_tables(cell):
        return []
    config, rows = cell.config, []
    f = study.trained(cell, architecture(kind, width), _objective(config, defence, norm))
    for threat in [norm] if defence in ("lmt", "lp") else config.norms:
        proved = study.certified(f, splits.load(config).scored, study.NORMS[threat])
        radii = {eps: eps for eps in config[threat].bound_radii}
        row = {"part": "sweep", "norm": threat, "model": kind, "defence": defence, "width": width}
        rows.append(row | proved.columns(radii, config.confidence))
    return rows


def _table_row(kind: str, defence: str, norm: str, cell: Cell) -> list[Row]:
    """Pick the width whose model stands up best to PGD on validation data, and attack it."""
    if not _has_tables(cell):
        return []
    config, data, p = cell.config, splits.load(cell.config), study.NORMS[norm]
    widths = [config.adversarial.width] if defence == "adversarial" else config.widths
    validation, test = data.validation[: config.examples], data.scored[: config.examples]
    rows, networks, accuracies = {}, {}, {}
    for width in widths:
        name = _name(kind, width, defence, norm)
        (rows[width],) = (row for row in cell.needs(name) if row["norm"] == norm)
        networks[width] = lipjax.load(cell.checkpoint(name))
        x, y, eps = validation.images, validation.labels, config[norm].selection_radius
        attack = lipjax.attack(networks[width], x, y, eps, p, "pgd", **config.pgd)
        accuracies[width] = attack.accuracy
    width, radii = max(widths, key=accuracies.__getitem__), config[norm].attack_radii
    proved = lipjax.certify(networks[width], test.images, test.labels, p)
    errors = study.attacked(cell, networks[width], test, proved, radii)
    kept = ("norm", "model", "defence", "clean", "product", "constant", "ours_radius")
    row = {"part": "table", "chosen_width": width} | {key: rows[width][key] for key in kept}
    row |= {study.column("validation_pgd", w): 1 - accuracy for w, accuracy in accuracies.items()}
    return [row | study.attack_columns(radii, errors)]


def _check(config: ConfigDict) -> None:
    radii = [f"{norm}.{use}_radii" for norm in study.NORMS for use in ("bound", "attack")]
    study.check(config, ["widths", *radii])
    check_count("table_seeds", config.table_seeds)
    for key, known in (("norms", study.NORMS), ("defences", DEFENCES)):
        if not 0 < len(config[key]) == len(set(config[key]) & set(known)):
            raise InputError(f"{key} must list some of {', '.join(known)}; got {config[key]}.")
    if "lp" not in config.defences:
        raise InputError("defences must include lp, which the width sweep uses.")
    if any(width < _CLASSES or width % _CLASSES for width in config.widths):
        raise InputError(
            f"widths must be positive multiples of {_CLASSES}, as an OVANet shares them among "
            f"its sub-networks; got {config.widths}."
        )
    if config.adversarial.width not in config.widths:
        raise InputError(
            f"adversarial.width ({config.adversarial.width}) must be one of widths "
            f"{config.widths}, so that an undefended model of that width is there to compare with."
        )
    if config.adversarial.norm not in study.NORMS:
        raise InputError(f"adversarial.norm must be l2 or linf; got {config.adversarial.norm!r}.")
    for norm in study.NORMS:
        check_radius(config[norm].selection_radius)
        for defence in (*DEFENCES, "adversarial"):
            _objective(config, defence, norm)


EXPERIMENT = Experiment(
    "ovanet_mnist",
    cells,
    keys=("part", "norm", "model", "defence", "width"),
    report=ovanet_mnist_report.report,
)

if __name__ == "__main__":
    launch(EXPERIMENT)
