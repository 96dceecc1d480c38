"""What the OVANet paper's experiments share: training a model, bounding it and attacking it."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import numpy as np
from ml_collections import ConfigDict

import lipjax
from experiments import splits
from experiments.launcher import Cell, Row
from lipjax import training
from lipjax.certificates import Certificate
from lipjax.checks import check_count
from lipjax.datasets import Split
from lipjax.errors import InputError, SoundnessError
from lipjax.models import Network

NORMS = {"l2": 2.0, "linf": math.inf}
SYMBOLS = {"l2": "ℓ2", "linf": "ℓ∞"}
ARCHITECTURES = {"cnn": "CNN", "ovanet": "OVANet"}
BOUNDS = {"paper": "the paper's bound", "ours": "our bound"}


class Certificates(NamedTuple):
    """Proposition 1 with the plain product of norms, and lipjax's default, on the same weights."""

    paper: Certificate
    ours: Certificate

    def risk_bounds(self, eps: float, confidence: float) -> Row:
        """Bound the adversarial error rate by Proposition 2, and by Clopper and Pearson."""
        return {
            "paper": self.paper.risk_bound(eps, confidence, "paper"),
            "ours": self.ours.risk_bound(eps, confidence),
        }

    def summary(self) -> Row:
        """Return the clean error, both constants, and how much longer our radii are."""
        proved = self.paper.radius > 0
        gains = self.ours.radius[proved] / self.paper.radius[proved]
        return {
            "clean": 1 - self.ours.correct.mean(),
            "product": self.paper.bound.value,
            "constant": self.ours.bound.value,
            "paper_radius": np.median(self.paper.radius),
            "ours_radius": np.median(self.ours.radius),
            "gain": np.median(gains) if proved.any() else math.nan,
            "least_gain": gains.min() if proved.any() else math.nan,
        }

    def columns(self, radii: Mapping[float, float], confidence: float) -> Row:
        """Return `summary`, and `paper_R` and `ours_R` for each radius, keyed by its label R."""
        return self.summary() | {
            column(bound, label): value
            for label, eps in radii.items()
            for bound, value in self.risk_bounds(eps, confidence).items()
        }


def column(name: str, radius: float) -> str:
    """Return the key under which a row holds `name` at `radius`."""
    return f"{name}_{radius:g}"


def trained(
    cell: Cell, module: nn.Module, objective: training.Objective, **options: Any
) -> Network:
    """Return the cell's model. All models of one seed see their batches in the same order."""

    def make(path: Path) -> Network:
        return training.train(
            module,
            splits.load(cell.config).train,
            objective=objective,
            key=cell.key("training"),
            checkpoint=path,
            progress=cell.label,
            **cell.config.training,
            **options,
        )

    return cell.model(cell.name, make)


def certified(f: Network, split: Split, norm: float) -> Certificates:
    ours = lipjax.certify(f, split.images, split.labels, norm)
    paper = lipjax.certify(f, split.images, split.labels, norm, "product", like=ours)
    return Certificates(paper, ours)


def attacked(
    cell: Cell,
    f: Network,
    split: Split,
    proved: Certificate,
    radii: Sequence[float],
    **options: Any,
) -> list[Row]:
    """Return, for each radius, the error rates under both attacks and the certified one.

    `split` is the start of the examples in `proved`. "auto" goes on from where PGD stops, and a
    success counts for all larger radii. Certified examples are attacked too, as a check.
    """
    broken = {"pgd": np.zeros(len(split), bool), "auto": np.zeros(len(split), bool)}
    options |= {"norm": proved.norm, "key": cell.key("attack")}
    found = {}
    for eps in sorted(radii):
        for method, success in broken.items():
            success |= broken["pgd"]
            if len(left := split[~success]):
                settings = {"method": method, **cell.config[method], **options}
                success[~success] = lipjax.attack(
                    f, left.images, left.labels, eps, **settings
                ).success
        safe = proved.certified(eps)[: len(split)]
        if len(both := np.flatnonzero(safe & broken["auto"])):
            raise SoundnessError(
                f"{cell.label}: example {both[0]} is certified at radius {eps:g}, yet an attack "
                "broke it. This is a fault in lipjax: please report it, with the checkpoint."
            )
        found[eps] = {name: success.mean() for name, success in broken.items()}
        found[eps]["certified"] = 1 - safe.mean()
    return [found[eps] for eps in radii]


def attack_columns(labels: Sequence[float], errors: Sequence[Row]) -> Row:
    """Return `attacked`'s rows as one, with `pgd_R`, `auto_R` and `certified_R` for each label."""
    pairs = zip(labels, errors, strict=True)
    return {column(name, label): value for label, row in pairs for name, value in row.items()}


def describe_data(config: ConfigDict) -> str:
    """Say what the risk bounds rest on."""
    data = splits.load(config)
    trained_on = f"Trained on {len(data.train):,} images of {config.dataset}."
    if config.score_on != "test":
        return (
            f"{trained_on} **For tuning only:** the figures come from the {len(data.scored):,} "
            "validation images, so they bound no risk once anything is chosen by them."
        )
    return (
        f"{trained_on} Each bound holds, by itself, with {100 * config.confidence:g}% confidence. "
        f"It comes from {len(data.scored):,} test images, on which nothing was chosen."
    )


def check(config: ConfigDict, lists: Sequence[str]) -> None:
    """Refuse now what would otherwise fail after training. `lists` names the lists of numbers."""
    splits.check(config)
    for key in ("examples", "training.epochs", "training.batch_size", "pgd.steps", "auto.steps"):
        check_count(key, config[key])
    check_count("auto.targets", config.auto.targets, least=0)
    if not 0 < config.confidence < 1:
        raise InputError(f"confidence must lie between 0 and 1; got {config.confidence!r}.")
    for key in lists:
        values = config[key]
        is_distinct = len({f"{value:g}" for value in values}) == len(values) > 0
        if not (is_distinct and all(0 <= value < math.inf for value in values)):
            raise InputError(f"{key} must list distinct finite numbers, 0 or more; got {values}.")
