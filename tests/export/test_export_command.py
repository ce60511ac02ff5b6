import json
import os
import shlex
import shutil
from pathlib import Path
from unittest import mock

import pyarrow.parquet
import pytest
import torch
from safetensors.torch import load_file, save_file

from recsys.data import FeatureEncoder
from tests.inference.shop import run_command, shop_rows


@pytest.fixture
def export(tmp_path, monkeypatch):
    """Exports from an empty folder, without the seconds that tracing the program takes."""
    monkeypatch.setattr("recsys.export.artifact.save_program", lambda *arguments: arguments[-1].touch())
    return lambda *arguments: run_command("quantize_export", tmp_path, *arguments)


@pytest.fixture
def report_of(export, tmp_path):
    def report(run, name, *arguments):
        outcome = export(f"run={run}", f"output_dir={name}", *arguments)
        assert outcome.status == 0, outcome.err
        return json.loads((tmp_path / name / "report.json").read_text())

    return report


@pytest.fixture
def copied_run(run, tmp_path):
    """A copy of the run, whose data is looked for in `tmp_path`."""
    copy = shutil.copytree(run, tmp_path / "run", ignore=shutil.ignore_patterns("export*"))
    metrics = json.loads((copy / "metrics.json").read_text())
    (copy / "metrics.json").write_text(json.dumps(metrics | {"data_source": str(tmp_path / "shop.parquet")}))
    return copy


def auc_drop(report, split):
    return report[split]["before"]["auc"] - report[split]["after"]["auc"]


def test_with_no_argument_it_exports_the_latest_run_and_reports(run, exported, artifact):
    assert f"outputs/{run.name} (the latest finished one)" in exported
    report, metrics = (
        json.loads(path.read_text()) for path in (artifact / "report.json", run / "metrics.json")
    )
    for split in ("valid", "test"):
        assert report[split]["before"]["auc"] == pytest.approx(metrics[split]["auc"], abs=1e-4)
        assert 0 < abs(report[split]["after"]["logloss"] - report[split]["before"]["logloss"]) < 1e-3
    assert report["table_bytes"]["after"] * 2 == report["table_bytes"]["before"]
    for name, table in report["tables"].items():
        assert table["bits"] == 8
        assert 0 < table["relative_error"] < 0.01
        assert f"\n{name} " in exported


def test_the_latest_run_is_the_one_that_finished_last(export, run, tmp_path):
    for name, finished in (("a", 2), ("b", 1), ("c", None)):
        copy = shutil.copytree(run, tmp_path / "outputs" / name, ignore=shutil.ignore_patterns("export*"))
        if finished:
            os.utime(copy / "metrics.json", (finished, finished))
        else:
            (copy / "metrics.json").unlink()
    assert "outputs/a/export_4bit\n" in export("bits=4").out
    assert "outputs/a/export_4bit_2\n" in export("bits=4").out
    assert "has not finished" in export("run=outputs/c").err


def test_the_suggested_command_works_for_an_awkward_folder(export, run, tmp_path):
    out = export(f"run={run}", 'output_dir="day=1, (new)"').out
    pyarrow.parquet.write_table(shop_rows(3), tmp_path / "FILE")
    name, *arguments = shlex.split(out.partition("Next:")[2])
    assert name == "recsys-predict"
    assert "FILE.csv, 3 rows" in run_command("predict", tmp_path, *arguments).out


def test_auto_bits_stay_within_the_budget(report_of, run):
    narrow = report_of(run, "narrow", "bits=2")
    budget = auc_drop(narrow, "valid") / 2
    assert budget > 0
    auto = report_of(run, "auto", "bits=auto", f"max_auc_drop={budget}")
    assert auc_drop(auto, "valid") <= budget
    assert narrow["table_bytes"]["after"] < auto["table_bytes"]["after"] < auto["table_bytes"]["before"] / 2
    searched = report_of(run, "searched", "bits=2", "search_range=true")
    for name, table in narrow["tables"].items():
        assert searched["tables"][name]["relative_error"] < table["relative_error"]


def test_a_budget_that_is_given_holds_for_any_bits(export, report_of, run, copied_run, tmp_path):
    drop = auc_drop(report_of(run, "unlimited", "bits=2"), "valid")
    assert drop > 0.001
    assert (
        report_of(run, "within", "bits=2", f"max_auc_drop={drop * 1.01}")["settings"]["max_auc_drop"] > drop
    )
    for arguments in (
        ("bits=2", f"max_auc_drop={drop * 0.99}"),
        ("prune_below=1000000", "max_auc_drop=0.001"),
    ):
        assert (
            "of a validation score, more than max_auc_drop"
            in export(f"run={run}", "output_dir=no", *arguments).err
        )
    assert "max_auc_drop needs the run's validation rows" in export("run=run", "max_auc_drop=0.5").err
    shutil.copy(run.parents[1] / "shop.parquet", tmp_path)
    metrics = json.loads((copied_run / "metrics.json").read_text())
    for absent, message in ((["valid"], "of a test score"), (["valid", "test"], "the run had none")):
        (copied_run / "metrics.json").write_text(json.dumps(metrics | dict.fromkeys(absent)))
        assert message in export("run=run", "output_dir=no", "prune_below=1000000", "max_auc_drop=0.01").err
    assert not (tmp_path / "no").exists()


def test_pruning_drops_rare_rows_where_that_saves_bytes(report_of, run):
    counts = FeatureEncoder.load(run / "model" / "encoder").row_counts("user")
    tables = report_of(run, "pruned", "prune_below=10")["tables"]
    assert tables["user"]["kept_rows"] == (counts >= 10).sum() < len(counts)
    assert tables["user"]["relative_error"] > 0.1
    assert tables["tags"]["kept_rows"] == tables["tags"]["rows"]
    assert report_of(run, "bare", "prune_below=1000000")["tables"]["user"]["kept_rows"] == 1


def test_a_large_split_is_sampled(report_of, run):
    assert report_of(run, "sampled", "max_rows=100")["valid"]["after"]["rows"] == 100


@pytest.mark.parametrize(
    ("rows", "cause"), [(None, "shop.parquet"), (500, "has changed"), (3000, "has changed")]
)
def test_without_the_runs_data_accuracy_is_not_reported(export, report_of, copied_run, tmp_path, rows, cause):
    if rows:
        pyarrow.parquet.write_table(shop_rows(rows, seed=1), tmp_path / "shop.parquet")
    report = report_of(copied_run, "out")
    assert report["valid"] is None
    assert cause in report["not_scored"]
    assert "bits=auto needs the run's validation rows" in export("run=run", "bits=auto").err


def test_a_row_that_cannot_be_quantized_is_named(export, copied_run):
    path = copied_run / "model" / "weights.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    weights["tables.user"][5, 0] = torch.nan
    save_file(weights, path)
    assert "weights.safetensors has " in export("run=run").err
    # The first models had no checksums.
    manifest = json.loads(path.with_name("model.json").read_text())
    del manifest["files"], manifest["sha256"]
    path.with_name("model.json").write_text(json.dumps(manifest))
    assert export("run=run").err == "error: table 'user': row 5 holds nan, which cannot be quantized\n"
    path.write_bytes(path.read_bytes()[:-9])
    assert "weights.safetensors is damaged" in export("run=run").err


def test_a_failed_export_leaves_nothing(export, run, tmp_path):
    with mock.patch("recsys.export.artifact.save_program", side_effect=OSError("No space left on device")):
        assert export(f"run={run}", "output_dir=out").err == "error: No space left on device\n"
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "there is no finished run in outputs/; first run `recsys-train`"),
        (["run=nowhere"], "run 'nowhere' does not exist"),
        (["bits=3"], "bits must be 8, 4, 2 or auto, got '3'"),
        (["max_auc_drop=-1"], "max_auc_drop must be from 0 to 1"),
        (["run={run}", "output_dir={run}"], "exists and is not an empty folder"),
        (["run={run}", "bits=auto", "prune_below=1000000"], "even 8 bits lose"),
    ],
)
def test_mistakes_get_one_line(export, run, arguments, message):
    outcome = export(*(argument.format(run=run) for argument in arguments))
    assert (outcome.status, outcome.err.count("\n")) == (1, 1)
    assert message in outcome.err


def test_the_cost_in_auc_on_criteo(report_of, tmp_path):
    if "RECSYS_TEST_DATA" not in os.environ:
        pytest.skip("RECSYS_TEST_DATA does not name a folder of real data")
    folder = Path(os.environ["RECSYS_TEST_DATA"], "criteo")
    files = (f"dataset.path={folder / 'train.tsv.gz'}", f"dataset.test_path={folder / 'test.tsv.gz'}")
    assert (
        run_command("train", tmp_path, *files, "trainer.epochs=1", "output_dir=run", "device=cpu").status == 0
    )
    for bits, budget in ((8, 0.0005), (4, 0.002)):
        assert auc_drop(report_of("run", f"out{bits}", f"bits={bits}"), "test") <= budget
