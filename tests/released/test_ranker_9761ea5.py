"""Runs and an artifact as commit 9761ea5 wrote them. If this fails, mend the code, not the fixture."""

import json
import shutil
from pathlib import Path

import pytest

from tests.fixtures.make_ranker_9761ea5 import DERIVED, make, numbers

FIXTURE = Path(__file__).parents[1] / "fixtures/ranker_9761ea5"
EXPECTED = json.loads((FIXTURE / "expected.json").read_text())


@pytest.mark.parametrize("name", EXPECTED)
def test_every_use_gives_the_same_numbers(name, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "copy"))
    if name in DERIVED:
        make(name)
    found = numbers(name)
    for key, expected in EXPECTED[name].items():
        assert found[key] == pytest.approx(expected, rel=1e-4, abs=1e-5), key
