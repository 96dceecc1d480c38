"""Cells: the pieces of an experiment that run, are cached and can go to different machines."""

import dataclasses
import functools
import urllib.parse
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
from jax.experimental import multihost_utils
from ml_collections import ConfigDict

import lipjax
from experiments.launcher import records
from lipjax.execution import devices
from lipjax.models import Network

Row = dict[str, Any]
Cells = Mapping[str, Callable[["Cell"], list[Row]]]


@dataclasses.dataclass(frozen=True)
class Cell:
    """One named piece of work under one seed, with the means to keep what it finishes.

    Names passed to `key`, `model` and `cached` are shared by all cells of a seed.
    """

    name: str
    seed: int
    config: ConfigDict
    workdir: Path
    cells: Cells = dataclasses.field(repr=False)

    @property
    def label(self) -> str:
        return f"{self.name}@{self.seed}"

    @property
    def finished(self) -> bool:
        return self._record(f"{self.name}.rows").exists()

    def rows(self) -> list[Row]:
        """Return the cell's rows, running it unless it has finished before."""
        return self.cached(f"{self.name}.rows", functools.partial(self.cells[self.name], self))

    def needs(self, name: str) -> list[Row]:
        """Return the rows of another cell under the same seed, running it first if need be."""
        return dataclasses.replace(self, name=name).rows()

    def key(self, name: str) -> jax.Array:
        """Return a random key that depends on the seed and `name`, not on what ran before."""
        return jax.random.fold_in(jax.random.key(self.seed), zlib.crc32(name.encode()) >> 1)

    def checkpoint(self, name: str) -> Path:
        """Return the file of the finished model `name`. The first seed's has no suffix."""
        suffix = "" if self.seed == self.config.seed else f"-seed{self.seed}"
        return self.workdir / f"{_file_name(name)}{suffix}.safetensors"

    def model(self, name: str, make: Callable[[Path], Network]) -> Network:
        """Return the model `name`, from its checkpoint or else from `make(path)`.

        Hand `path` to `train` as its `checkpoint`, and an interrupted run resumes.
        """
        final = self.checkpoint(name)
        if _exists(final):
            return lipjax.load(final)
        unfinished = self.workdir / "cells" / final.name
        model = make(unfinished)
        lipjax.training.save(final, model)
        if devices.is_writer():
            unfinished.unlink(missing_ok=True)
        return model

    def cached(self, name: str, compute: Callable[[], Any]) -> Any:
        """Return `compute()` as JSON holds it, computing it only once."""
        path = self._record(name)
        if _exists(path):
            return records.read_json(path)["value"]
        value = records.plain(compute())
        records.write_json(path, {"value": value})
        return value

    def _record(self, name: str) -> Path:
        return self.workdir / "cells" / f"{_file_name(name)}-seed{self.seed}.json"


def _file_name(name: str) -> str:
    return urllib.parse.quote(name, safe="=+,")


def _exists(path: Path) -> bool:
    """Ask the writer, so that all hosts take the same branch."""
    if jax.process_count() == 1:
        return path.exists()
    return bool(multihost_utils.broadcast_one_to_all(path.exists()))
