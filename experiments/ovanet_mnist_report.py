"""The tables and figures of `ovanet_mnist`, and its verdict on the paper's central claim."""

import itertools

from experiments import ovanet_study as study
from experiments import splits
from experiments.launcher import Column, Report, Row, reports

_DEFENCES = {"none": "", "lmt": " + LMT", "lp": " + LP", "adversarial": " + adversarial"}
_NUMBERS = {"l2": 3, "linf": 4}  # Of the paper's figure and table.
_NAME = Column("name", "Model")
# Scaling the logits changes a constant and no prediction, so a radius stands beside it.
_CONSTANTS = (
    ("product", "product", ",.1f"),
    ("constant", "ours", ",.1f"),
    ("ours_radius", "median radius", ".3g"),
)


def report(results: Report) -> None:
    config = results.config
    for norm in config.norms:
        _sweep(results, norm, f"Figure {_NUMBERS[norm]}")
    results.note(
        f"{study.describe_data(config)} Paper: Proposition 2 with the product of norms. Ours: "
        "pairwise certificates with Clopper–Pearson. Gain: our radius over the paper's, the median "
        f"over the images. Spreads are standard deviations over the seeds ({config.seeds})."
    )
    _verdict(results)
    for norm in config.norms:
        _attacks(results, norm, f"Table {_NUMBERS[norm]}")
    results.note(
        "Clean error is on all scored images, and the rest on the first "
        f"{len(splits.load(config).scored[: config.examples]):,}. Each width is the one with the "
        "least PGD error on validation data. Auto goes on from PGD with a stronger attack."
    )
    _constants(results)


def differences(results: Report) -> list[Row]:
    """Return the OVANet's bound less the CNN's, seed by seed, as means with their spreads."""
    config, runs = results.config, []
    sweep = {
        (run["norm"], run["width"], run["seed"], run["model"]): run
        for run in results.runs
        if (run["part"], run["defence"]) == ("sweep", "lp")
    }
    for (norm, width, seed, model), ovanet in sweep.items():
        for eps in config[norm].bound_radii if model == "ovanet" else ():
            run = {"norm": study.SYMBOLS[norm], "width": width, "eps": eps, "seed": seed}
            for bound in study.BOUNDS:
                key = study.column(bound, eps)
                run[bound] = ovanet[key] - sweep[norm, width, seed, "cnn"][key]
                run[f"{bound}_wins"] = int(run[bound] < 0)
            runs.append(run)
    rows = reports.over_seeds(runs, ("norm", "width", "eps"))
    for row, bound in itertools.product(rows, study.BOUNDS):
        row[f"{bound}_ahead"] = f"{round(row[f'{bound}_wins'] * row['seeds'])} of {row['seeds']}"
    return rows


def _named(rows: list[Row]) -> list[Row]:
    return [r | {"name": study.ARCHITECTURES[r["model"]] + _DEFENCES[r["defence"]]} for r in rows]


def _sweep(results: Report, norm: str, title: str) -> None:
    config, symbol = results.config, study.SYMBOLS[norm]
    radii, rows = config[norm].bound_radii, results.select(part="sweep", norm=norm, defence="lp")
    columns = [_NAME, Column("width", "Width"), Column("clean", "Clean", ".2%")]
    columns += [
        Column(study.column(bound, eps), f"{bound.title()} {eps:g}", ".1%", upper_bound=True)
        for eps in radii
        for bound in study.BOUNDS
    ]
    columns += [Column("product", "Product", upper_bound=True), Column("gain", "Gain", ".2f")]
    heading = f"{title}: bounds on the {symbol} error rate, λ = {config[norm].weight:g}"
    results.table(heading, columns, _named(rows))
    with results.figure(f"widths_{norm}", 1, 1 + len(radii)) as ((clean, *panels),):
        for colour, (kind, name) in enumerate(study.ARCHITECTURES.items()):
            own = sorted((row for row in rows if row["model"] == kind), key=lambda r: r["width"])
            results.plot(clean, own, "width", "clean", color=f"C{colour}", label=name)
            for (axes, eps), bound in itertools.product(
                zip(panels, radii, strict=True), study.BOUNDS
            ):
                style = {"color": f"C{colour}", "linestyle": "--" if bound == "paper" else "-"}
                label = f"{name}, {study.BOUNDS[bound]}"
                results.plot(axes, own, "width", study.column(bound, eps), label=label, **style)
                axes.set(title=f"{symbol} radius {eps:g}", ylabel="Bound on the error rate")
        clean.set(title="No attack", ylabel="Error rate")
        for axes in (clean, *panels):
            axes.set(xlabel="Width", xticks=config.widths)
        clean.legend(frameon=False)
        panels[-1].legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)


def _verdict(results: Report) -> None:
    columns = [Column("norm", "Norm"), Column("width", "Width"), Column("eps", "Radius")]
    for bound, title in study.BOUNDS.items():
        columns += [Column(bound, f"Under {title}", ".1%"), Column(f"{bound}_ahead", "Seeds ahead")]
    results.table("The OVANet's bound less the CNN's, with LP", columns, differences(results))
    results.note("Below zero, the OVANet is the more certifiable, as the paper claims.")


def _attacks(results: Report, norm: str, title: str) -> None:
    columns = [_NAME, Column("chosen_width", "Width"), Column("clean", "Clean", ".2%")]
    columns += [
        Column(study.column(key, eps), f"{name} {eps:g}", ".1%")
        for eps in results.config[norm].attack_radii
        for key, name in (("pgd", "PGD"), ("auto", "Auto"), ("certified", "Certified"))
    ]
    rows = _named(results.select(part="table", norm=norm))
    results.table(f"{title}: {study.SYMBOLS[norm]} error rates", columns, rows)


def _constants(results: Report) -> None:
    def table(title: str, **selection: object) -> None:
        merged: dict[str, Row] = {}
        for row in _named(results.select(**selection)):
            own = {f"{row['norm']}_{key}": value for key, value in row.items()}
            merged.setdefault(row["name"], {"name": row["name"]}).update(own)
        columns = [
            Column(f"{norm}_{key}", f"{study.SYMBOLS[norm]} {name}", style, key != "ours_radius")
            for norm in results.config.norms
            for key, name, style in _CONSTANTS
        ]
        results.table(title, [_NAME, *columns], list(merged.values()))

    width = results.config.adversarial.width
    table("Table 5: proved Lipschitz constants of those models", part="table")
    table(f"The same for CNNs of one width, {width}", part="sweep", model="cnn", width=width)
