"""Runs and an artifact as commit 9761ea5 wrote them. If this fails, mend the code, not the fixture."""

import json
import shutil
from pathlib import Path

import pytest

from tests.fixtures.make_ranker_9761ea5 import DERIVED, make, numbers

FIXTURE = Path(__file__).parents[1] / "fixtures/ranker_9761ea5"
EXPECTED = json.loads((FIXTURE / "expected.json").read_text())


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", EXPECTED)
def test_predicting_evaluating_exporting_resuming_and_going_on_give_the_same_numbers(name):
    if name in DERIVED:
        make(name)
    found = numbers(name)
    for key, expected in EXPECTED[name].items():
        assert found[key] == pytest.approx(expected, rel=1e-4, abs=1e-5), key
