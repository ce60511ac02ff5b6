"""Runs and artifacts as earlier commits wrote them. If this fails, mend the code, not the fixture."""

import json
import shutil
from pathlib import Path

import pytest

from tests.fixtures import make_encoder_v2, make_ranker_9761ea5
from tests.fixtures.make_ranker_9761ea5 import make, numbers

FIXTURES = Path(__file__).parents[1] / "fixtures"
SCRIPTS = {"ranker_9761ea5": make_ranker_9761ea5, "encoder_v2": make_encoder_v2}
USES = [(folder, name) for folder, script in SCRIPTS.items() for name in script.STORED | script.DERIVED]


@pytest.mark.parametrize(("folder", "name"), USES)
def test_every_use_gives_the_same_numbers(folder, name, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / folder, tmp_path / "copy"))
    if name in SCRIPTS[folder].DERIVED:
        make(name, *SCRIPTS[folder].DERIVED[name])
    found = numbers(name)
    for key, expected in json.loads(Path("expected.json").read_text())[name].items():
        assert found[key] == pytest.approx(expected, rel=1e-4, abs=1e-5), key
