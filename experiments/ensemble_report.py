"""The ensembles paper's tables, and the plot of constant against robust accuracy."""

from experiments.launcher import Column, Report

FAMILIES = {"fnn": "Feed-forward networks", "cnn": "Convolutional networks"}
_STYLES = {"member": ("o", "Greys"), "bag": ("s", "Blues"), "stack": ("^", "Oranges")}


def report(results: Report) -> None:
    config = results.config
    attacks = [
        Column("fgsm", f"FGSM {config.fgsm.eps:g}", ".1%"),
        Column("pgd", f"PGD {config.pgd.eps:g}", ".1%"),
        Column("pgd_wide", f"PGD {config.pgd_wide.eps:g}", ".1%"),
        Column("auto", f"Auto {config.auto.eps:g}", ".1%"),
    ]
    columns = [
        Column("model", "Network"),
        Column("llc", "LLC", ".0f"),
        Column("clean", "Clean", ".2%"),
    ]
    columns += [*attacks, Column("margin_per_llc", "Margin / LLC", ".5f")]
    for family in config.families:
        results.table(
            f"{FAMILIES[family]}, {config.dataset}", columns, results.select(family=family)
        )
    seeds = f"Mean ± standard deviation over {config.seeds} seeds. " * (config.seeds > 1)
    results.note(
        f"{seeds}Clean accuracy is on the whole {config.score_on} set, the rest on at most "
        f"its first {config.examples:,} images. An attack's column is the accuracy that it leaves, "
        "and the number in its heading is its ℓ∞ radius. "
        f"Auto takes {config.auto.steps} steps a run, against {config.auto.get('targets', 'all')} "
        f"rivals. LLC is the estimated local Lipschitz constant at radius {config.llc.eps:g}. "
        "docs/ensembles.md explains the rows."
    )
    _plot(results, [attacks[0], attacks[3]])


def _plot(results: Report, attacks: list[Column]) -> None:
    from matplotlib import colormaps, ticker  # Slow to import, and not needed before the end.

    families = results.config.families
    with results.figure("llc_vs_accuracy", len(families), len(attacks)) as grid:
        for panels, family in zip(grid, families, strict=True):
            for axes, attack in zip(panels, attacks, strict=True):
                for kind, (marker, palette) in _STYLES.items():
                    rows = results.select(family=family, kind=kind)
                    for rank, row in enumerate(rows):
                        colour = colormaps[palette](0.9 - 0.7 * rank / len(rows))
                        style = {"marker": marker, "color": colour, "label": row["model"]}
                        results.plot(axes, [row], "llc", attack.key, linestyle="", **style)
                axes.set(title=FAMILIES[family], xlabel="Local Lipschitz constant (estimated)")
                axes.set_ylabel(f"Accuracy under {attack.title}")
                axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
            panels[-1].legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
