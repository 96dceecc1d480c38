"""Table 1 of the ensembles paper: feed-forward and convolutional ensembles on MNIST."""

from experiments import ensemble_study
from experiments.launcher import launch

EXPERIMENT = ensemble_study.experiment("mnist_ensembles")

if __name__ == "__main__":
    launch(EXPERIMENT)
