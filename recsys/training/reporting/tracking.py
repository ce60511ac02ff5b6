"""A run's settings, scalars and results in MLflow. Importing this needs the extra `mlflow`."""

import posixpath
import re
import time
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import mlflow
from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException

from recsys.errors import ConfigError
from recsys.storage import fetched, write_text
from recsys.training.progress import Progress
from recsys.training.reporting.scalars import ScalarLog
from recsys.training.run_folder import RunFolder

if TYPE_CHECKING:
    from recsys.api.run import Run


def check_store() -> None:
    """Before the rows are read."""
    with _refusing():
        mlflow.MlflowClient().search_experiments(max_results=1)


class MLflowLog(ScalarLog):
    """Logs to MLflow's active run if the caller has one, and otherwise to a new one.

    A thread does the sending, so that no step waits for the server.
    """

    def __init__(
        self,
        folder: RunFolder,
        progress: Progress,
        settings: Mapping[str, object],
        *,
        data_source: str,
        loss: str,
    ) -> None:
        super().__init__(progress, loss, "nothing more goes to MLflow, until the run is resumed")
        self._folder, self._settings, self._data_source = folder, settings, data_source
        self._client, self._sender = mlflow.MlflowClient(), ThreadPoolExecutor(1)
        self._unsent: deque[Metric] = deque()
        self._earlier: set[tuple[str, int, float]] = set()
        self._run_id = ""

    @contextmanager
    def opened(self) -> Iterator["MLflowLog"]:
        starts_run, status = mlflow.active_run() is None, "FAILED"
        try:
            with _refusing():
                self._describe(mlflow.active_run() or self._start_run())
            yield self
            status = "FINISHED"
        except KeyboardInterrupt:
            status = "KILLED"
            raise
        finally:
            self._sender.shutdown()
            if starts_run:
                self._has_failed = False  # MLflow would otherwise take the run for still active.
                self._attempt(partial(mlflow.end_run, status))

    def add(self, scalars: dict[str, float], step: int) -> None:
        now = int(time.time() * 1000)
        for tag, value in scalars.items():
            if not self._has_failed and (_key(tag), step, value) not in self._earlier:
                self._unsent.append(Metric(_key(tag), value, now, step))
        self._sender.submit(self._attempt, self._send_metrics)

    def on_end(self, run: "Run") -> None:
        super().on_end(run)
        for path in (self._folder.config, self._folder.metrics, self._folder.summary_plot):
            self._sender.submit(self._attempt, partial(self._send_file, path))

    def _send_file(self, path: Path) -> None:
        with fetched(path) as local:
            self._client.log_artifact(self._run_id, str(local))

    def _start_run(self) -> mlflow.ActiveRun:
        if self._folder.mlflow_id.is_file():
            # A run that was deleted, or is in another store or experiment, is logged anew from its start.
            with suppress(MlflowException):
                return mlflow.start_run(self._folder.mlflow_id.read_text().strip())
        return mlflow.start_run(run_name=_text(self._folder.path.resolve().name))

    def _describe(self, run: mlflow.ActiveRun) -> None:
        self._run_id, logged = run.info.run_id, run.data.params
        write_text(self._folder.mlflow_id, self._run_id)
        settings = {_key(key): _text(value) for key, value in self._settings.items()}
        # MLflow lets no parameter change, so what a resume has changed is a tag.
        tags = {
            key: value for key, value in settings.items() if run.data.tags.get(key, logged.get(key)) != value
        }
        params = [Param(key, tags.pop(key)) for key in tags.keys() - logged.keys()]
        tags |= {"data_source": _text(self._data_source), "run_folder": _text(self._folder.path.resolve())}
        self._client.log_batch(self._run_id, params=params, tags=[RunTag(*tag) for tag in tags.items()])
        for key in run.data.metrics:
            history = self._client.get_metric_history(self._run_id, key)
            self._earlier |= {(key, point.step, point.value) for point in history}

    def _send_metrics(self) -> None:
        if metrics := [self._unsent.popleft() for _ in range(len(self._unsent))]:
            self._client.log_batch(self._run_id, metrics)


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ConfigError(
            f"cannot log to MLflow: {error}; check MLFLOW_TRACKING_URI, or set trainer.mlflow=false"
        ) from error


def _key(name: str) -> str:
    """MLflow takes few other characters than letters and digits, and a column's name may hold any."""
    return posixpath.normpath(re.sub(r"[^\w./ -]", "_", name))


def _text(value: object) -> str:
    return str(value).encode(errors="replace").decode()  # A path may hold bytes that are no text.
