"""A run and its artifact as commit f631bc6 wrote them. If this fails, mend the code, not the fixture."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from tests.fixtures.make_run_v1 import make, numbers
from tests.inference.shop import run_command

FIXTURE = Path(__file__).parents[1] / "fixtures/run_v1"
EXPECTED = json.loads((FIXTURE / "expected.json").read_text())


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", EXPECTED)
def test_predicting_exporting_resuming_and_going_on_give_the_same_numbers(name):
    if not Path(name).exists():
        make(name)
    assert numbers(name) == pytest.approx(EXPECTED[name], abs=1e-5)


def test_every_released_key_is_taken_and_the_same_model_is_trained():
    stored = yaml.safe_load(Path("run/config.yaml").read_text())
    del stored["data_source"], stored["output_dir"]
    tags = stored["tables"].pop("per_table")["tags"]
    keys = {f"+tables.per_table.tags.{key}": value for key, value in tags.items()}
    for group, values in stored.items():
        inner = values.items() if isinstance(values, dict) else [("", values)]
        keys |= {f"{group}.{key}".rstrip("."): value for key, value in inner}
    arguments = [f"{key}={json.dumps(value)}" for key, value in keys.items()]
    outcome = run_command("train", ".", *arguments, "dataset.grow=false", "output_dir=again")
    assert outcome.status == 0, outcome.err
    assert numbers("again") == pytest.approx(EXPECTED["run"], abs=1e-5)


def test_the_released_keys_of_predict():
    outcome = run_command(
        "predict", ".", "run=artifact", "input=tuesday.parquet", "output=p.csv", "device=cpu"
    )
    assert outcome.status == 0, outcome.err
    header, *lines = Path("p.csv").read_text().split()
    assert header == "probability"
    assert list(map(float, lines[:20])) == pytest.approx(EXPECTED["artifact"][:20], abs=1e-5)
