"""MNIST, Fashion-MNIST, CIFAR-10 and SVHN as arrays, read from their publishers' files."""

from lipjax.datasets.catalogue import NAMES, data_dir, load
from lipjax.datasets.splits import Dataset, Split

__all__ = ["NAMES", "Dataset", "Split", "data_dir", "load"]
