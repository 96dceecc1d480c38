"""Figures 1 and 2 of the OVANet paper: how close the bounds come to a linear SVM's true risk."""

import functools
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from experiments import ovanet_study as study
from experiments import splits
from experiments.launcher import Cell, Cells, Column, Experiment, Report, Row, launch
from lipjax import models, training
from lipjax.datasets import Split
from lipjax.norms import dual

_CURVES: dict[str, dict[str, Any]] = {
    "paper": {"label": "The paper's bound", "color": "tab:red", "marker": ""},
    "ours": {"label": "Our bound", "color": "tab:blue", "marker": ""},
    "exact": {"label": "Closed form (test)", "color": "black", "marker": "", "linestyle": ":"},
    "pgd": {"label": "PGD (test)", "color": "tab:green", "linestyle": "", "markersize": 4},
}


def cells(config: ConfigDict) -> Cells:
    """One cell for each regularisation strength."""
    study.check(config, ["weights", *(f"radii.{norm}" for norm in study.NORMS)])
    return {f"svm-lambda={w:g}": functools.partial(_svm, w) for w in config.weights}


def exact_radii(f: models.Network, split: Split, norm: float) -> np.ndarray:
    """Return each image's signed distance to a linear classifier's nearest decision boundary."""
    kernel, bias = (np.asarray(f.params["Dense_0"][name], float) for name in ("kernel", "bias"))
    logits, rows = split.images.reshape(len(split), -1) @ kernel + bias, np.arange(len(split))
    gaps = logits[rows, split.labels, None] - logits
    gaps[rows, split.labels] = np.inf
    slopes = np.linalg.norm(kernel[:, :, None] - kernel[:, None], dual(norm), axis=0)
    return (gaps / slopes[split.labels]).min(axis=1)


def _svm(weight: float, cell: Cell) -> list[Row]:
    config, data = cell.config, splits.load(cell.config)
    f = study.trained(cell, models.MLP(classes=data.classes), training.CrammerSinger(weight))
    test, rows = data.scored[: config.examples], []
    for name, norm in study.NORMS.items():
        held_out, exact = study.certified(f, data.validation, norm), exact_radii(f, test, norm)
        radii, proved = config.radii[name], study.certified(f, test, norm).ours
        # Unclipped, as the bounds and the closed form let pixels leave [0, 1].
        errors = study.attacked(cell, f, test, proved, radii, clip=None)
        for eps, attacks in zip(radii, errors, strict=True):
            row = {"norm": name, "lambda": weight, "eps": eps, "exact": np.mean(exact <= eps)}
            rows.append(row | attacks | held_out.risk_bounds(eps, config.confidence))
    return rows


def report(results: Report) -> None:
    config, data = results.config, splits.load(results.config)
    titles = {"pgd": "PGD", "auto": "Auto", "exact": "Closed form", "certified": "Certified"}
    titles |= {"ours": "Our bound", "paper": "The paper's bound"}
    columns = [Column("lambda", "λ"), Column("eps", "Radius")]
    columns += [Column(key, title, ".2%", key in study.BOUNDS) for key, title in titles.items()]
    for number, (norm, symbol) in enumerate(study.SYMBOLS.items(), 1):
        results.table(f"Figure {number}: {symbol} error rates", columns, results.select(norm=norm))
        with results.figure(f"svm_{norm}", 1, len(config.weights), sharey=True) as (panels,):
            for axes, weight in zip(panels, config.weights, strict=True):
                rows = results.select(**{"norm": norm, "lambda": weight})
                for key, style in _CURVES.items():
                    results.plot(axes, sorted(rows, key=lambda r: r["eps"]), "eps", key, **style)
                axes.set(title=f"λ = {weight:g}", xlabel=f"{symbol} radius", ylim=(0, 1.02))
            panels[0].set_ylabel("Error rate under attack")
            panels[-1].legend(frameon=False)
    results.note(
        f"Trained on {len(data.train):,} images of {config.dataset}. Each bound holds with "
        f"{100 * config.confidence:g}% confidence and comes from {len(data.validation):,} others. "
        f"The other columns come from {len(data.scored[: config.examples]):,} {config.score_on} "
        "images: a second sample, which can exceed a tight bound on the population."
    )


EXPERIMENT = Experiment("svm_tightness", cells, keys=("norm", "lambda", "eps"), report=report)

if __name__ == "__main__":
    launch(EXPERIMENT)
