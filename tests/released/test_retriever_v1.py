"""A retriever's run and artifact in their first format. If this fails, mend the code, not the fixture."""

import json
import shutil
from pathlib import Path

import pytest

from tests.fixtures.make_retriever_v1 import answers, resumed


@pytest.mark.parametrize("name", ["run", "artifact", "resumed"])
def test_it_gives_the_same_lists(name, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "fixtures/retriever_v1", tmp_path / "copy"))
    expected = json.loads(Path("expected.json").read_text())[name]
    assert answers(resumed() if name == "resumed" else name) == pytest.approx(expected, rel=1e-3)
