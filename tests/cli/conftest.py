import sys
from typing import NamedTuple
from unittest.mock import Mock

import pytest

from recsys.cli.train import main
from recsys.training.reporting.plots import write_summary_plot


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs `recsys-train` in this process, in an empty folder. The plot takes longer than a tiny run."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, plot=False):
        monkeypatch.setattr("recsys.api.fitting.write_summary_plot", write_summary_plot if plot else Mock())
        monkeypatch.setattr(sys, "argv", ["recsys-train", *arguments])
        try:
            main()
        except SystemExit as exit:
            return Outcome(exit.code, *capsys.readouterr())
        return Outcome(0, *capsys.readouterr())

    return run
