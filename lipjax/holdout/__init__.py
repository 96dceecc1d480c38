"""A user's held-out data, from whatever file it is in, arranged as a given model takes it."""

from lipjax.holdout.reading import Holdout, read_holdout
from lipjax.holdout.request import Request

__all__ = ["Holdout", "Request", "read_holdout"]
