import signal
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import recsys
from recsys.training.step import TrainStep
from tests.cli.training_processes import before_step

TRACKED = {"epochs": 2, "batch_size": 32, "mlflow": True}


@pytest.fixture
def mlflow(fit, tmp_path_factory, monkeypatch, request):
    """With an experiment for this test, in a SQLite file that all share, since making one takes seconds."""
    if find_spec("mlflow") is None:
        pytest.skip("needs the extra mlflow")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path_factory.getbasetemp()}/mlflow.db")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", request.node.name)
    import mlflow

    mlflow.MlflowClient().create_experiment(request.node.name, str(Path("artifacts").absolute()))
    monkeypatch.setattr("recsys.api.fitting.write_summary_plot", lambda path, *_, **__: path.touch())
    return mlflow


def only_run(mlflow):
    (run,) = mlflow.search_runs(output_format="list")
    return run


def curve(mlflow, key):
    history = mlflow.MlflowClient().get_metric_history(only_run(mlflow).info.run_id, key)
    return sorted((point.step, point.value) for point in history)


def test_a_resumed_run_continues_its_mlflow_run(mlflow, fit, rows, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(TrainStep, "__call__", before_step(27, lambda _: signal.raise_signal(signal.SIGINT)))
        with pytest.raises(KeyboardInterrupt):
            fit(rows, trainer=TRACKED, output_dir="run")
    assert only_run(mlflow).info.status == "KILLED"
    metrics = recsys.fit(resume="run", trainer={"epochs": 3, "patience": None}, verbose=False).metrics

    logged = only_run(mlflow)
    assert (logged.info.status, logged.info.run_name, mlflow.active_run()) == ("FINISHED", "run", None)
    assert (logged.data.params["trainer.epochs"], logged.data.tags["trainer.epochs"]) == ("2", "3")
    assert "seed" in logged.data.params.keys() - logged.data.tags.keys()
    assert [step for step, _ in curve(mlflow, "train/logloss")] == [10, 15, 25, 30, 40, 45]
    assert curve(mlflow, "valid/auc") == [
        (epoch["step"], epoch["valid"]["auc"]) for epoch in metrics["epochs"]
    ]
    assert logged.data.metrics["test/auc"] == metrics["test"]["auc"]
    files = mlflow.MlflowClient().list_artifacts(logged.info.run_id)
    assert sorted(file.path for file in files) == ["config.yaml", "metrics.json", "summary.png"]

    mlflow.delete_run(logged.info.run_id)
    recsys.fit(resume="run", verbose=False)
    assert len(curve(mlflow, "train/logloss")) == 6


@pytest.mark.filterwarnings("ignore::recsys.data.DataWarning")
def test_the_callers_run_is_used_and_stays_open_whatever_the_label_is_called(mlflow):
    label = "liked (%)"
    rows = {label: [n % 2 for n in range(200)], "user": [f"u{n % 6}" for n in range(200)]}
    with mlflow.start_run() as outer:
        recsys.fit(rows, labels=[label], tasks={label: {"weight": 2}}, trainer=TRACKED, verbose=False)
        assert mlflow.active_run() is outer
    assert len(curve(mlflow, "valid/liked ___/auc")) == 2


def test_a_run_outlives_an_outage_and_a_resume_fills_the_gap(mlflow, fit, rows, monkeypatch):
    log_batch = mlflow.MlflowClient.log_batch

    def refuse_metrics(client, run_id, metrics=(), **rest):
        if metrics:
            raise ConnectionError("down")
        log_batch(client, run_id, **rest)

    with monkeypatch.context() as patch:
        patch.setattr(mlflow.MlflowClient, "log_batch", refuse_metrics)
        with pytest.warns(UserWarning, match="nothing more goes to MLflow.*down"):
            run = fit(rows, trainer=TRACKED)
    assert not curve(mlflow, "train/logloss")
    recsys.fit(resume=run, verbose=False)
    assert len(curve(mlflow, "train/logloss")) == 4


def test_an_error_marks_the_run_as_failed(mlflow, fit, rows):
    class Broken(recsys.Callback):
        def on_epoch(self, epoch, scores):
            raise LookupError

    with pytest.raises(LookupError):
        fit(rows, trainer=TRACKED, callbacks=[Broken()])
    assert only_run(mlflow).info.status == "FAILED"


def test_an_unusable_store_is_refused_before_there_is_a_run(mlflow, fit, rows, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nonsense:store")
    with pytest.raises(recsys.ConfigError, match="check MLFLOW_TRACKING_URI"):
        fit(rows, trainer=TRACKED)
    assert not Path("outputs").exists()


def test_without_the_extra_the_error_names_it(fit, rows, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    monkeypatch.delitem(sys.modules, "recsys.training.reporting.tracking", raising=False)
    with pytest.raises(recsys.ConfigError, match=r"extra \[mlflow\]"):
        fit(rows, trainer=TRACKED)
    assert not Path("outputs").exists()
