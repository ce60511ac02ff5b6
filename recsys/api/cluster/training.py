"""Training on Ray Train, which starts the ranks and replaces lost ones. Each runs the usual `train`."""

import io
import os
import pickle
import signal
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import ExitStack, redirect_stdout, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from recsys.api.arguments import UserCode
from recsys.api.cluster.session import LONG_WAIT_SECONDS, Session, connected
from recsys.api.fitting import Trained, Worker, train
from recsys.api.run import Run
from recsys.api.starting import fill_cache
from recsys.config.settings import TrainSettings
from recsys.data.entries import cache_root, shared_cache, working_folder
from recsys.data.sources.files import find_files, names_a_store
from recsys.errors import ConfigError, UserError
from recsys.models.description import name_tower
from recsys.storage import temporary_folder
from recsys.training.run_folder import DEFAULT_PARENT, check_unused
from recsys.training.stopping import StopRequest
from recsys.training.warm_start import choose_start
from recsys.training.world import PeerError
from recsys.urls import Url, locate

_POLL_SECONDS, _ABSENT_SECONDS = 0.25, 5


class WorkersLostError(UserError, RuntimeError):
    """They failed more often than `cluster.restarts`."""


class _Board:
    """An actor beside the driver, which outlives the workers.

    Its notes are the run's `folder` once that is open, a `signal` to stop for, its `error` or that
    it has `finished`, and `abandoned` once the driver waits no longer.
    """

    def __init__(self) -> None:
        self._notes: dict[str, Any] = {}
        self._shown: list[Any] = []
        self._last_beat = time.monotonic()

    def note(self, **notes: Any) -> dict[str, Any]:
        """The first of each name stays. Returns them all."""
        self._notes = notes | self._notes
        return self._notes

    def show(self, message: str | Warning) -> None:
        self._shown.append(message)

    def beat(self) -> dict[str, Any]:
        self._last_beat = time.monotonic()
        return self._notes

    def take_shown(self) -> tuple[list[str | Warning], float]:
        """Also for how many seconds no worker has been heard."""
        shown, self._shown = self._shown, []
        return shown, time.monotonic() - self._last_beat


def train_on_ray(settings: TrainSettings, code: UserCode, *, verbose: bool) -> Trained:
    _check_places(settings)
    with ExitStack() as held:
        session = held.enter_context(connected(settings.cluster, settings.device))
        _ingest(settings, session)
        import ray
        from ray.train import FailureConfig, RunConfig, ScalingConfig
        from ray.train.torch import TorchTrainer
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        board: Any = ray.remote(_Board).options(num_cpus=0, scheduling_strategy=here).remote()
        job = _Job(settings, code, verbose, session, board, _mark_local_output(settings, held))
        cluster, scratch = settings.cluster, held.enter_context(temporary_folder())
        trainer = TorchTrainer(
            lambda: job.work(),
            scaling_config=ScalingConfig(
                num_workers=cluster.workers,
                use_gpu=session.uses_gpus,
                resources_per_worker={"CPU": 1, "GPU": int(session.uses_gpus)},
                placement_strategy="PACK" if session.uses_gpus else "SPREAD",
            ),
            run_config=RunConfig(
                storage_path=str(scratch), failure_config=FailureConfig(max_failures=cluster.restarts)
            ),
        )
        # On the main thread it would answer Ctrl-C itself, with no checkpoint.
        fitted, stop = _on_a_thread(trainer.fit), held.enter_context(StopRequest())
        held.callback(lambda: fitted.done() or job.note(abandoned=True))
        notes = _follow(job, fitted, stop)
    if "error" in notes:
        raise pickle.loads(notes["error"])
    if "finished" in notes:
        device = "cpu" if settings.device == "cpu" else None
        return Trained(Run(notes["folder"], device=device, tower=code.tower), stop.signal_number)
    if stop.signal_number:
        raise KeyboardInterrupt
    remedy = f"; continue with resume={notes['folder']}" if "folder" in notes else ""
    raise WorkersLostError(
        f"the workers failed, with cluster.restarts={cluster.restarts} used up{remedy}. {fitted.exception()}"
    ) from fitted.exception()


def _ingest(settings: TrainSettings, session: Session) -> None:
    """Into a cache in a store, where the ranks will find the rows. No GPU is held meanwhile."""
    from ray.exceptions import RayError

    from recsys.api.cluster.ingest import RayWorkers

    config = settings.dataset
    if settings.cluster.workers == 1 or shared_cache(config.cache_dir) is None:
        return
    with ExitStack() as held:
        folders = {key: getattr(settings, key) for key in ("resume", "init_from", "output_dir")}
        start = choose_start(**folders, epochs=settings.trainer.most_epochs, locks=held)
        folder = held.enter_context(working_folder(cache_root(config.cache_dir)))
        try:
            with RayWorkers(folder, config.cache_dir, settings.cluster, session) as workers:
                fill_cache(settings, start, workers)
        except RayError as error:  # Ray repeats a lost task, but a lost node's files are gone.
            if not settings.cluster.restarts:
                raise WorkersLostError(f"the ingest failed, and cluster.restarts is 0. {error}") from error
            warnings.warn(f"the ingest failed, so the ranks will repeat it. {error}", stacklevel=5)


def _follow(job: "_Job", fitted: Future[object], stop: StopRequest) -> dict[str, Any]:
    """Show what the workers say, and pass on a signal, until they end. Returns the board's notes."""
    import ray

    was_waiting = False
    while True:
        is_done = bool(wait([fitted], _POLL_SECONDS).done)
        notes = job.note(**({"signal": stop.signal_number} if stop.signal_number else {}))
        shown, silence = ray.get(job.board.take_shown.remote())
        for message in shown:
            if isinstance(message, Warning):
                warnings.warn(message, stacklevel=5)
            else:
                print(message, end="", flush=True)
        if is_done or (stop.signal_number and silence > _ABSENT_SECONDS):
            return notes
        if (is_waiting := silence > LONG_WAIT_SECONDS) and not was_waiting:
            warnings.warn(
                f"waiting until Ray has room for {job.settings.cluster.workers} workers", stacklevel=5
            )
        was_waiting = is_waiting


def _check_places(settings: TrainSettings) -> None:
    """Before the workers start, which takes long."""
    if "RANK" in os.environ:
        raise ConfigError("cluster=ray starts its own ranks, so run it without torchrun")
    if (path := settings.dataset.path) and names_a_store(path):
        find_files(path)
    if settings.resume is None and settings.output_dir is not None:
        check_unused(locate(settings.output_dir))


def _mark_local_output(settings: TrainSettings, held: ExitStack) -> Path | None:
    """A folder near the run's, by which workers tell that they have the driver's disk."""
    place = locate(settings.output_dir or settings.resume or DEFAULT_PARENT)
    if isinstance(place, Url):
        return None
    parent = next(folder for folder in place.absolute().parents if folder.is_dir())
    return held.enter_context(temporary_folder(parent)) if os.access(parent, os.W_OK) else parent


def _on_a_thread(work: Callable[[], object]) -> Future[object]:
    """One that does not keep the process alive."""
    result: Future[object] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return result


class _Lines(io.TextIOBase):
    def __init__(self, board: Any) -> None:
        self._board = board

    def write(self, text: str) -> int:
        self._board.show.remote(text)
        return len(text)


@dataclass(frozen=True)
class _Job:
    settings: TrainSettings
    code: UserCode
    verbose: bool
    session: Session
    board: Any
    mark: Path | None

    def note(self, **notes: Any) -> dict[str, Any]:
        import ray

        return ray.get(self.board.note.remote(**notes))

    def work(self) -> None:
        """On each worker, at each start. An error that it raises has Ray start them all again."""
        from ray.train.torch import get_device

        if (notes := self.note()).keys() & {"error", "signal", "abandoned"}:
            return
        self.session.enter()
        settings, stop = self.settings, StopRequest()
        if "folder" in notes:
            settings = replace(settings, resume=notes["folder"], output_dir=notes["folder"])
        if self.code.tower is not None:
            name_tower(self.code.tower)
        device = get_device() if self.session.uses_gpus else torch.device("cpu")
        has_begun = threading.Event()

        def begin(folder: Path) -> None:
            has_begun.set()
            self.note(folder=str(folder))

        _on_a_thread(lambda: self._watch(stop, has_begun))
        try:
            if self.mark is not None and not self.mark.exists():
                raise ConfigError("a worker lacks the driver's disk, so output_dir must be a URL")
            with redirect_stdout(_Lines(self.board)), warnings.catch_warnings():  # type: ignore[type-var]
                warnings.showwarning = lambda message, *_, **__: self.board.show.remote(message)
                train(settings, self.code, verbose=self.verbose, worker=Worker(device, stop, begin))
            self.note(finished=True)
        except PeerError:
            pass  # The rank that has the cause reports it.
        except BaseException as error:
            # A collective with a lost rank ends in one. Any other error would only come again.
            if isinstance(error, RuntimeError) and not isinstance(error, UserError):
                raise
            self.note(error=_pickled(error))

    def _watch(self, stop: StopRequest, has_begun: threading.Event) -> None:
        import ray

        while True:
            notes = ray.get(self.board.beat.remote())
            stop.signal_number = notes.get("signal", 0)
            if "abandoned" in notes or (stop.signal_number and not has_begun.is_set()):
                os._exit(128 + signal.SIGINT)  # There is nothing to save, and nothing else ends an ingest.
            time.sleep(_POLL_SECONDS)


def _pickled(error: BaseException) -> bytes:
    import cloudpickle

    trace = "".join(traceback.format_exception(error))
    if not isinstance(error, UserError | OSError | KeyboardInterrupt):
        error.add_note(f"On a worker:\n{trace}")
    with suppress(Exception):  # Not every error can be made again from its arguments.
        pickle.loads(pickled := cloudpickle.dumps(error))
        return pickled
    return pickle.dumps(RuntimeError(trace))
