import json
import os
import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import datasets
import numpy as np
import pandas
import pyarrow.parquet
import pytest
import torch

import recsys
from recsys.config.composing import read_config
from recsys.data import DataError, DataWarning
from recsys.training.step import TrainStep
from tests.api.conftest import SMALL
from tests.cli.custom_towers import Wide
from tests.cli.training_processes import assert_identical, before_step, finish_on_ranks
from tests.inference.shop import run_command, shop_rows

ARGUMENTS = (
    *("dataset=custom", "dataset.label=clicked", "dataset.list_weights=[[history,recency]]"),
    *("dataset.shared_tables=[[item,history]]", "model.embedding_dim=4", "model.bottom_mlp=[4]"),
    *("model.top_mlp=[8]", "trainer.epochs=1", "trainer.batch_size=64"),
)


def assert_same_model(first, second):
    weights = [recsys.load(path, device="cpu").model.state_dict() for path in (first, second)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_rows_of_any_kind_give_the_weights_of_the_command_on_the_file(fit, rows):
    polars = pytest.importorskip("polars")
    pyarrow.parquet.write_table(rows, "rows.parquet")
    assert run_command("train", ".", *ARGUMENTS, "dataset.path=rows.parquet", "output_dir=run").status == 0
    streamed = datasets.Dataset(rows).to_iterable_dataset()
    for form in (Path("rows.parquet"), rows, rows.to_pandas(), polars.from_arrow(rows), streamed):
        assert_same_model(fit(form).path, "run")


def test_movielens_from_a_frame_is_as_from_the_file(fit):
    if "RECSYS_TEST_DATA" not in os.environ:
        pytest.skip("needs RECSYS_TEST_DATA")
    path = next(Path(os.environ["RECSYS_TEST_DATA"], "movielens").glob("*train*"))
    arguments = ("dataset=custom", "dataset.label=liked", "dataset.lists=[genres]", "trainer.batch_size=2048")
    assert run_command("train", ".", *arguments, f"dataset.path={path}", "output_dir=run").status == 0
    run = recsys.fit(
        pandas.read_parquet(path), "liked", dataset={"lists": ["genres"]}, trainer={"batch_size": 2048}
    )
    assert_same_model(run.path, "run")


def test_a_run_predicts_evaluates_and_exports(fit, rows, device):
    held_out = shop_rows(200, seed=1)
    run = fit(rows, valid=shop_rows(100, seed=2), test=held_out.to_pandas(), output_dir=Path("runs/a"))
    assert run.path == Path("runs/a")
    assert run.metrics == json.loads(Path("runs/a/metrics.json").read_text())
    assert run.metrics["valid"]["rows"] == 100
    os.chdir("runs")
    assert run.evaluate(held_out) == pytest.approx(run.metrics["test"])
    assert recsys.evaluate("a", held_out, device=device) == run.evaluate(held_out)

    artifact = run.export(bits=8)
    report, predictor = json.loads((artifact / "report.json").read_text()), recsys.load(artifact)
    assert predictor.evaluate(held_out) == pytest.approx(report["test"]["after"], abs=1e-3)
    np.testing.assert_allclose(
        predictor.predict(held_out), run.predict(held_out.drop(["clicked"])), atol=0.01
    )
    with pytest.raises(DataError, match="needs the label 'clicked'"):
        run.evaluate(held_out.drop(["clicked"]))
    with pytest.raises(recsys.ConfigError, match="bits must be 8, 4, 2 or auto"):
        run.export(bits=3)


def test_a_run_is_resumed_and_continued_from_python(fit, rows):
    whole, half = fit(rows, trainer={"epochs": 2, "batch_size": 64}), fit(rows)
    before = half.predict(rows)
    recsys.fit(resume=half.path, trainer={"epochs": 2})
    assert_identical(half.path, whole.path)
    assert (half.predict(rows) == whole.predict(rows)).all()
    assert (half.predict(rows) != before).any()
    with pytest.raises(recsys.ConfigError, match="seed was 0 and is now 1"):
        recsys.fit(resume=half.path, seed=1)
    later = recsys.fit(shop_rows(600, seed=1), init_from=whole.path)
    assert later.metrics["epochs"][0]["train_loss"] < whole.metrics["epochs"][0]["train_loss"]


def test_a_large_encoder_is_stored_once_and_each_checkpoint_opens_alone(fit, rows, monkeypatch):
    def copies():
        return len({path.stat().st_ino for path in run.path.rglob("encoder.safetensors")})

    class Damaging(recsys.Callback):
        def on_epoch(self, epoch, scores):
            if epoch == 3:
                max(run.path.glob("checkpoints/*/encoder/encoder.safetensors")).write_bytes(b"")

    monkeypatch.setattr("recsys.training.run_folder._LINKED_BYTES", 1)
    run = fit(rows, trainer={"epochs": 2, "batch_size": 256})
    assert copies() == 1
    shutil.copytree(max(run.path.glob("checkpoints/*")), "alone")
    recsys.fit(resume="alone", trainer={"epochs": 3}, verbose=False)
    # A damaged file is not passed on, nor does a file system need links.
    recsys.fit(resume=run.path, trainer={"epochs": 4}, callbacks=[Damaging()], verbose=False)
    assert copies() == 2
    monkeypatch.setattr(Path, "hardlink_to", mock.Mock(side_effect=PermissionError))
    assert recsys.fit(resume=run.path, trainer={"epochs": 5}, verbose=False).predict(rows).shape == (600,)


def test_a_run_keeps_the_batch_size_and_rates_that_its_rows_gave_it(fit, rows, monkeypatch):
    def settled(run):
        config = read_config(run.path / "config.yaml")
        return config["trainer"]["batch_size"], *map(config["optimizer"].get, ("dense_lr", "weight_decay"))

    monkeypatch.setattr("recsys.config.settings._SMALL_LOG_ROWS", 150)
    left_open = {"trainer": {"epochs": 1, "batch_size": "auto"}, "optimizer": {"dense_lr": "auto"}}
    run = fit(rows, **left_open)
    assert (settled(run), run.metrics["epochs"][0]["step"]) == ((512, 0.0019, 0.00005), 1)
    monkeypatch.setattr("recsys.config.settings._SMALL_LOG_ROWS", 1000)
    assert settled(recsys.fit(resume=run.path, **left_open)) == (512, 0.0019, 0.00005)
    assert settled(recsys.fit(shop_rows(200, seed=1), init_from=run.path)) == (512, 0.0019, 0.00005)
    assert settled(recsys.fit(shop_rows(200, seed=1), init_from=run.path, **left_open))[:2] == (256, 0.0015)


@pytest.mark.parametrize(
    ("keywords", "argument"),
    [
        ({"trainer": {"epocs": 2}}, "trainer.epocs=2"),
        ({"sede": 2}, "sede=2"),
        ({"trainer": {"epochs": "two"}}, "trainer.epochs=two"),
        ({"trainer": {"epochs": 0}}, "trainer.epochs=0"),
        ({"optimizer": "lion"}, "optimizer=lion"),
        ({"model": {"cross_layers": 2}}, "model.cross_layers=2"),
        ({"tables": {"per_table": {"C1": {"mood": "max"}}}}, "+tables.per_table.C1.mood=max"),
        ({"device": "tpu"}, "device=tpu"),
        ({"resume": "absent"}, "resume=absent"),
        ({"rows": "absent.tsv"}, "dataset.path=absent.tsv"),
    ],
)
def test_a_bad_setting_raises_the_message_of_the_command(fit, tmp_path, keywords, argument):
    with pytest.raises(recsys.UserError) as raised:
        recsys.fit(**keywords)
    assert run_command("train", ".", argument).err == f"error: {raised.value}\n"
    assert not list(tmp_path.iterdir())


def test_bad_rows_are_named_and_bad_settings_read_none(fit, rows):
    with pytest.raises(DataError, match=r"row 2.*'clicked'"):
        fit({"clicked": [0, 7] * 20, "user": ["a", "b"] * 20}, dataset={})
    with pytest.raises(recsys.ConfigError, match="seed"):
        fit(datasets.IterableDataset.from_generator(lambda: 1 / 0), seed=-1)
    with pytest.raises(recsys.ConfigError, match=r"give rows or dataset\.path, not both"):
        fit(rows, dataset={"path": "rows.csv"})


def test_python_values_stand_for_plain_ones_and_text_stays_text(fit, rows):
    odd = "${oc.env:HOME}\\${x}"
    run = fit(
        rows.rename_columns({"clicked": odd}),
        label=odd,
        model={"name": "dcn_v2", "top_mlp": (8,), "embedding_dim": np.int64(4)},
        optimizer={"name": "adam", "lr": np.float32(0.5)},
        device=torch.device("cpu"),
    )
    text = (run.path / "config.yaml").read_text()
    assert all(line in text for line in ("cross_rank: 64", "name: adam", "lr: 0.5", "embedding_dim: 4"))
    assert len(recsys.fit(resume=run.path, trainer={"epochs": 2}).metrics["epochs"]) == 2


def test_the_process_is_left_as_it_was_and_does_not_reach_the_run(fit, rows, capsys):
    def process():
        generators = [torch.get_rng_state(), *torch.cuda.get_rng_state_all()]
        draws = (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            [state.tolist() for state in generators],
        )
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        return (
            draws,
            handlers,
            torch.get_num_threads(),
            Path.cwd(),
            torch.is_grad_enabled(),
            torch.get_default_dtype(),
        )

    first = fit(rows)
    torch.manual_seed(7)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.no_grad(), torch.autocast("cpu"), torch.device("meta"):
            before, second = process(), fit(rows)
            predicted = second.predict(rows)
            assert process() == before
    finally:
        torch.set_default_dtype(torch.float32)
    assert_identical(first.path, second.path)
    assert (predicted == first.predict(rows)).all()
    assert tuple(capsys.readouterr()) == ("", "")


def test_ctrl_c_saves_the_run_and_interrupts_the_caller(fit, rows, monkeypatch):
    handler = signal.getsignal(signal.SIGINT)  # A job in the background starts with another.
    with monkeypatch.context() as patch:
        patch.setattr(TrainStep, "__call__", before_step(3, lambda step: signal.raise_signal(signal.SIGINT)))
        with pytest.raises(KeyboardInterrupt, match="continue with resume='stopped'"):
            fit(rows, output_dir="stopped")
    assert signal.getsignal(signal.SIGINT) is handler
    assert_identical(recsys.fit(resume="stopped").path, fit(rows).path)


def test_ctrl_c_during_the_last_save_lets_it_finish_and_then_interrupts(fit, rows, monkeypatch):
    monkeypatch.setattr(
        "recsys.api.fitting.write_summary_plot", lambda *_, **__: signal.raise_signal(signal.SIGINT)
    )
    with pytest.raises(KeyboardInterrupt):
        fit(rows, output_dir="run")
    assert recsys.Run("run").metrics["best_epoch"] == 1


@pytest.mark.filterwarnings("ignore::recsys.data.DataWarning")
def test_pruning_keeps_the_ids_that_a_later_run_learnt(fit, monkeypatch):
    monkeypatch.setattr("recsys.export.artifact.save_program", lambda *arguments: arguments[-1].touch())

    def day(name):
        return {"clicked": [n % 2 for n in range(400)], "item": [f"{name}{n % 8}" for n in range(400)]}

    monday = fit(
        day("old"),
        dataset={"hashed": ["item"], "hash_rows": 10_000, "grow": False},
        model={},
        trainer={"batch_size": 32},
    )
    tuesday = recsys.fit(day("new"), init_from=monday)
    assert (recsys.load(tuesday).encoder.row_counts("item") > 0).sum() == 16
    # As the first release left it: with the earlier run's counts, and no checksums.
    shutil.copytree(tuesday.path, "old")
    recsys.load(monday).encoder.replaced(seen_rows=None).save("old/model/encoder")
    manifest = json.loads((path := Path("old/model/model.json")).read_text())
    path.write_text(json.dumps({key: manifest[key] for key in ("format_version", "model")}))
    for run in (tuesday, recsys.Run("old")):
        pruned = recsys.load(run.export(prune_below=2))
        assert len(pruned.model.tables.table("item")) == 16
        assert pruned.evaluate(day("new"))["auc"] == 1


def test_a_file_that_was_saved_otherwise_is_scored_with_its_form(fit):
    rows = {"clicked": [n % 3 == 0 for n in range(90)], "price": [n % 7 + 0.5 for n in range(90)]}
    run = fit(rows, dataset={})
    lines = [f"{int(label)}::{price}".replace(".", ",") for label, price in zip(*rows.values(), strict=True)]
    Path("other.txt").write_text("\n".join(["clicked::price", *lines]), encoding="utf-16")
    form = {"separator": "::", "decimal": "comma", "text_encoding": "utf-16"}
    assert (run.predict("other.txt", **form) == run.predict(rows)).all()
    arguments = (f"run={run.path}", "input=other.txt", *(f"{key}='{value}'" for key, value in form.items()))
    for name in ("predict", "evaluate"):
        assert f"log loss {run.evaluate(rows)['logloss']:.4f}" in run_command(name, ".", *arguments).out


def test_a_notebook_sees_the_progress_and_the_warnings(fit, rows, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ipykernel", None)
    with pytest.warns(DataWarning, match="'answer' gives the label away"):
        fit(
            rows.append_column("answer", rows["clicked"]),
            dataset={"categorical": ["answer"], "ignore": ["recency"]},
            verbose=True,
        )
    shown = capsys.readouterr()
    assert "Epoch 1/1: loss" in shown.out
    assert "Epoch 1/1:   0%" in shown.err


def test_a_class_that_cannot_be_imported_is_a_model_too(fit, rows):
    def define(sign):
        class Local(Wide):
            def forward(self, dense, pooled):
                return sign * super().forward(dense, pooled)

        return Local

    held_out = shop_rows(100, seed=1)
    first = fit(rows, test=held_out, model={"name": define(1), "args": {"width": 4}})
    second = fit(rows, test=held_out, model=define(-1))
    for run in (first, second):
        assert run.evaluate(held_out) == pytest.approx(run.metrics["test"])
    with pytest.raises(recsys.UserError, match="Local does not compute what it did"):
        recsys.load(first)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_the_tower_trains_in_the_precision_that_is_asked_for(fit, rows, precision):
    seen = set()

    class Spy(Wide):
        def forward(self, dense, pooled):
            logits = super().forward(dense, pooled)
            seen.add((self.training, logits.dtype))
            return logits

    fit(rows, model=Spy, trainer={"epochs": 1, "precision": precision})
    assert seen == {(True, getattr(torch, precision)), (False, torch.float32)}


def test_the_config_of_a_run_reruns_it(fit, rows):
    first = fit(rows, output_dir="first")
    second = recsys.fit(shop_rows(600, seed=1), init_from=first, output_dir="second")
    recsys.fit(resume=first)
    for run in (first, second):
        config = (f"--config-dir={run.path}", "--config-name=config")
        assert run_command("train", ".", *config, f"output_dir={run.path}_again").status == 0
        assert_identical(run.path, f"{run.path}_again")
        assert "resume: null" in Path(f"{run.path}_again/config.yaml").read_text()
    assert sorted(os.listdir()) == ["first", "first_again", "second", "second_again"]


def test_neither_the_package_nor_help_imports_torch():
    program = (
        "import sys, importlib; sys.modules['torch'] = None; sys.argv[1:] = ['--help']\n"
        "for name in 'train', 'quantize_export', 'predict', 'evaluate':\n"
        "    importlib.import_module('recsys.cli.' + name).main()"
    )
    result = subprocess.run(
        [sys.executable, "-c", program], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert all(key in result.stdout for key in ("batch_size: auto", "dlrm_kaggle", "bits:", "input: null"))


def fit_twice(rank):
    with mock.patch("recsys.api.fitting.write_summary_plot"):
        for name in ("first", "second"):
            run = recsys.fit(shop_rows(600), **SMALL, device="cpu", output_dir=name)
            assert not torch.distributed.is_initialized()
    assert rank > 0 or run.evaluate(shop_rows(50))["rows"] == 50


def test_ranks_fit_twice_and_as_the_command_does(fit, rows):
    pyarrow.parquet.write_table(rows, "rows.parquet")
    finish_on_ranks(
        2, *ARGUMENTS, "dataset.path=rows.parquet", "device=cpu", "output_dir=run", setup=fit_twice
    )
    assert_same_model("first", "run")
    assert_same_model("second", "run")


def test_a_model_of_one_label_does_not_go_on_as_one_of_several(fit, rows):
    run = fit(rows)
    with pytest.raises(recsys.UserError, match=r"dataset\.labels"):
        recsys.fit(rows, labels=["clicked"], dataset={"label": None}, init_from=run, verbose=False)
