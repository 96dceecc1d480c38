"""Compare the proved bounds of many random models with their Jacobians and with a search.

    python -m benchmarks.soundness --seeds 0 125 --draws 80

Each seed is one architecture, with `--draws` sets of weights. A line is printed for each seed, so
a run that was stopped goes on with `--seeds NEXT 125`. The exit status is 1 after any violation.
"""

import argparse
import collections
import sys

import jax

from tests import random_models


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs=2, default=(0, 125), metavar=("FIRST", "END"))
    parser.add_argument("--draws", type=int, default=80)
    parser.add_argument("--search", action=argparse.BooleanOptionalAction, default=True)
    arguments = parser.parse_args()
    jax.config.update("jax_disable_most_optimizations", True)  # Compiling is most of the cost.
    totals: collections.Counter[str] = collections.Counter()
    for seed in range(*arguments.seeds):
        for name, witnessed, proved in random_models.check(seed, arguments.draws, arguments.search):
            totals["comparisons"] += 1
            totals["searches"] += name.endswith("search")
            totals["within 1%"] += bool(0 < 0.99 * proved <= witnessed)
            if random_models.is_violation(witnessed, proved):
                totals["violations"] += 1
                print(f"VIOLATION: {name}: witnessed {witnessed!r}, proved {proved!r}")
        totals["models"] += arguments.draws
        print(f"seed {seed} done: {dict(totals)}", flush=True)
        jax.clear_caches()
    print(f"{totals['models']} models, {totals['violations']} violations")
    sys.exit(totals["violations"] > 0)


if __name__ == "__main__":
    main()
