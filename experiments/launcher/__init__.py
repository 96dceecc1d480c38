"""The one launcher: a config goes in; checkpoints, tables and plots come out."""

from experiments.launcher.cells import Cell, Cells, Row
from experiments.launcher.main import Experiment, launch, run
from experiments.launcher.reports import Column, Report
from experiments.launcher.settings import preset_config

__all__ = [
    "Cell",
    "Cells",
    "Column",
    "Experiment",
    "Report",
    "Row",
    "launch",
    "preset_config",
    "run",
]
