"""Table 2 of the ensembles paper: convolutional ensembles on CIFAR-10."""

from experiments import ensemble_study
from experiments.launcher import launch

EXPERIMENT = ensemble_study.experiment("cifar_ensembles")

if __name__ == "__main__":
    launch(EXPERIMENT)
