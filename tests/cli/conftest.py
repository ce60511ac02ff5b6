import sys
from typing import NamedTuple

import pytest

from recsys.cli.train import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs `recsys-train` in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["recsys-train", *arguments])
        try:
            main()
        except SystemExit as exit:
            return Outcome(exit.code, *capsys.readouterr())
        return Outcome(0, *capsys.readouterr())

    return run
