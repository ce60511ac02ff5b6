import json
import shutil

import pyarrow.parquet
import pytest

import recsys
from tests.inference.shop import run_command, shop_rows


def test_it_prints_and_writes_the_scores_and_replaces_only_scores(artifact, run, tmp_path):
    pyarrow.parquet.write_table(rows := shop_rows(200, seed=3), tmp_path / "rows.parquet")
    for folder in (run, artifact):
        outcome = run_command("evaluate", tmp_path, f"run={folder}", "input=rows.parquet", "output=s.json")
        scores = json.loads((tmp_path / "s.json").read_text())
        assert scores == pytest.approx(recsys.load(folder).evaluate(rows))
        assert f"AUC {scores['auc']:.4f}" in outcome.out
    shutil.copy(run / "metrics.json", tmp_path)
    outcome = run_command("evaluate", tmp_path, f"run={run}", "input=rows.parquet", "output=metrics.json")
    assert "holds more than scores" in outcome.err


def test_only_a_chart_that_is_named_replaces_an_earlier_one(artifact, tmp_path):
    def chart(seed, *arguments):
        pyarrow.parquet.write_table(shop_rows(50, seed), tmp_path / "rows.parquet")
        keys = (f"run={artifact}", "input=rows.parquet", "importance=true", *arguments)
        return run_command("evaluate", tmp_path, *keys).out.partition("Chart:")[2].split()[0]

    assert chart(1) == "importance.png"
    first = (tmp_path / "importance.png").read_bytes()
    assert chart(2, "output=importance.json") == "importance_2.png"
    assert (tmp_path / "importance.png").read_bytes() == first
    assert chart(2, "chart=importance.png") == "importance.png"
    assert (tmp_path / "importance.png").read_bytes() == (tmp_path / "importance_2.png").read_bytes() != first


def test_rows_without_a_label_are_refused(artifact, tmp_path):
    pyarrow.parquet.write_table(shop_rows(20).drop(["clicked"]), tmp_path / "rows.parquet")
    outcome = run_command("evaluate", tmp_path, f"run={artifact}", "input=rows.parquet", "output=s.json")
    assert outcome.err == "error: evaluating needs the label 'clicked' in every row\n"
    assert not (tmp_path / "s.json").exists()
