"""Following a model's folder, so that each new, whole model takes the place of the last.

Workers never map the user's files, since writing over a mapped file changes its tables, or kills the process.
The first worker to see a change copies the model to a scratch folder, tries the copy and publishes it. All
workers then map that one copy. Anything in the scratch folder may vanish, and is then made again.
"""

import hashlib
import json
import logging
import math
import os
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import BaseFileLock, FileLock

from recsys.config.commands import ServeSettings
from recsys.devices import choose_device
from recsys.errors import UserError
from recsys.inference import Predictor
from recsys.inference.loading import find_model, find_retriever, open_model
from recsys.inference.observing import NO_LAG
from recsys.inference.retrieval.live import LiveRecommender
from recsys.models.stored import ENCODER_FOLDER, RETRIEVER, SYNTHETIC_NOTICE, WEIGHTS_FILE, copy_to
from recsys.serving.state.following import Follower
from recsys.serving.state.snapshot import Snapshot
from recsys.serving.state.store import StateError, Store
from recsys.storage import (
    Format,
    StorageError,
    atomic_path,
    copy_file,
    discard,
    file_digest,
    list_files,
    remove_drafts,
    write_json,
    write_text,
)

_log = logging.getLogger(__name__)
# The longest wait, in polls, after a failure that is the machine's and not the model's.
_MOST_POLLS = 16


@dataclass(frozen=True, eq=False)
class Served:
    """`id` depends on the model's content alone. `predictor` is a `Predictor` or a `LiveRecommender`."""

    id: str
    predictor: Any
    follower: Follower | None = None

    def fresh(self) -> Any:
        """The predictor, once it has been told of all that was posted. For the event loop."""
        if self.follower is not None:
            self.predictor.follow(self.follower.current())
        return self.predictor


class _Attempts(NamedTuple):
    """The tries at one `subject` that have not succeeded, and when the next one is due."""

    subject: str = ""
    failures: int = 0
    due: float = 0.0

    def allow(self, subject: str) -> bool:
        return subject != self.subject or time.monotonic() >= self.due

    def failed(self, subject: str, poll_seconds: float, most_polls: float = math.inf) -> "_Attempts":
        """Each wait is twice the last."""
        failures = self.failures + 1 if subject == self.subject else 1
        polls = min(2 ** min(failures, 40), most_polls)
        return _Attempts(subject, failures, time.monotonic() + polls * poll_seconds)


class Models:
    """One worker's view. `current` is replaced whole, so a request that has read it keeps its model."""

    current: Served

    def __init__(
        self,
        folder: Path,
        scratch: Path,
        device: str,
        settings: ServeSettings,
        store: Store | None = None,
        *,
        retrieves: bool = False,
    ) -> None:
        self._folder, self._scratch, self._settings, self._store = folder, scratch, settings, store
        self._device, self.retrieves, prefix = choose_device(device), retrieves, "retriever-" * retrieves
        self._copies, self._lock = scratch / f"{prefix}models", f"{prefix}lock"
        # They hold the id of the newest good copy, and all workers' attempts at the folder's present state.
        self._published, self._tried = scratch / f"{prefix}published", scratch / f"{prefix}tried"
        self._followed, self._loads, self._refusal = "", _Attempts(), ("", "")
        self._make_scratch()

    def start(self) -> None:
        with self.lock(self._lock):
            with suppress(StorageError, OSError):
                self._follow()
            if not self._followed:  # The copy is lost.
                self.publish()
                self._loads = _Attempts()
                self._follow()

    def refresh(self) -> str | None:
        """Look for a new model. Returns "switched", "refused", or None if there is nothing new."""
        state = self._state()
        try:
            with self.lock(self._lock):
                switched = self._follow()
                if not switched and self._attempts().allow(state):
                    self.publish()
                    switched = self._follow()
            return "switched" if switched else None
        except Exception as error:  # Whatever is wrong with a new model, the old one goes on.
            if self._refusal == (refusal := (state, type(error).__name__)):
                return None
            self._refusal, is_expected = refusal, isinstance(error, UserError | OSError)
            _log.warning("keeping model %s: %s", self.current.id, error, exc_info=not is_expected)
            return "refused"

    def maintain(self) -> None:
        """See to the model's live state."""
        if self.current.follower is not None:
            self._make_scratch()
            self.current.follower.maintain()

    def publish(self) -> None:
        """Make the folder's model the one to follow, or raise."""
        state, before, poll = self._state(), self._attempts(), self._settings.poll_seconds
        # It counts as a failure until it has succeeded, since loading the model may kill this worker.
        write_json(self._tried, before.failed(state, poll))
        try:
            name = self._copy()
            write_text(self._published, name)
        except (OSError, MemoryError, StateError):
            write_json(self._tried, before.failed(state, poll, _MOST_POLLS))
            raise
        write_json(self._tried, _Attempts(state, 0, math.inf))
        # A worker that still maps an older copy keeps its pages.
        for older in set(self._copies.iterdir()) - {self._copies / name}:
            discard(older)

    def _copy(self) -> str:
        """The id of the folder's model. A copy gets that name only once it has been verified and tried."""
        source, kind = self._find()
        digests = _digests(source, kind)
        name = hashlib.sha256(repr(digests).encode()).hexdigest()[:12]
        with suppress(StorageError, OSError):
            if _digests(self._copies / name, kind) == digests:
                return name
        shutil.rmtree(self._copies / name, ignore_errors=True)
        remove_drafts(self._copies, "*")
        with atomic_path(self._copies / name) as draft:
            for file in digests:
                copy_file(source / file, draft / file)
            try:
                if _digests(draft, kind) != digests:
                    raise StorageError(f"{source} changed while it was read")
                state = self._open(draft, "cpu").state
            except UserError as error:
                raise StorageError(str(error).replace(str(draft), str(source))) from error
            if self._store is not None and state.schema.lagged:
                Follower(self._store, name, state, draft).check(Snapshot.latest(self._store)[0])
        return name

    def _follow(self) -> bool:
        """Switch to the published model, if there is a new one."""
        name = self._published.read_text() if self._published.exists() else self._followed
        if name == self._followed or not self._loads.allow(name):
            return False
        try:
            predictor = self._open(self._copies / name, self._device.type)
            follower = None
            if self._store is not None:
                follower = Follower(self._store, name, predictor.state, self._copies / name / "state")
                with suppress(StateError):  # Requests say so until it is back.
                    follower.maintain()
        except Exception as error:  # As on a GPU that is full for now.
            is_damaged, poll = isinstance(error, StorageError), self._settings.poll_seconds
            self._loads = self._loads.failed(name, poll, math.inf if is_damaged else _MOST_POLLS)
            if is_damaged:  # The copy was good once, so have it made again.
                shutil.rmtree(self._copies / name, ignore_errors=True)
                self._published.unlink(missing_ok=True)
                self._tried.unlink(missing_ok=True)
            raise
        self.current, self._followed = Served(name, predictor, follower), name
        _log.info("serving model %s%s", name, f": {SYNTHETIC_NOTICE}" if predictor.synthetic_mark else "")
        if follower and not follower.empty.schema.lagged:
            _log.warning(NO_LAG)
        return True

    def _find(self) -> tuple[Path, Format]:
        if not self.retrieves:
            return find_model(self._folder)
        if (source := find_retriever(self._folder)) is None:
            raise StorageError(f"{self._folder} holds no retriever; give the folder of one's run or artifact")
        return source, RETRIEVER

    def _open(self, copy: Path, device_type: str) -> Any:
        device = choose_device("cpu") if device_type == "cpu" else self._device
        predictor: Any
        if self.retrieves:
            predictor = LiveRecommender(copy, device)
        else:
            model, _, encoder, data_source = open_model(*find_model(copy), map_encoder=True)
            encoder.share_indexes(copy / "indexes.safetensors")
            model = model if device_type == "cpu" else copy_to(model, device)
            predictor = Predictor(model, encoder, device, data_source)
        if not np.isfinite(predictor.warm_up(self._settings.max_rows)).all():
            raise StorageError(f"the model {copy} predicts NaN or infinity")
        return predictor

    def _attempts(self) -> _Attempts:
        return _Attempts(*json.loads(self._tried.read_text())) if self._tried.exists() else _Attempts()

    def lock(self, name: str, timeout: float = -1) -> BaseFileLock:
        """Among the workers of this host."""
        self._make_scratch()
        return FileLock(self._scratch / name, timeout)

    def _make_scratch(self) -> None:
        """Once it has been cleaned away, anyone could take its name and publish a model there."""
        self._scratch.mkdir(mode=0o700, parents=True, exist_ok=True)
        if hasattr(os, "geteuid") and self._scratch.lstat().st_uid != os.geteuid():
            raise StorageError(f"{self._scratch} now belongs to another user; start the server again")
        self._scratch.chmod(0o700)  # A write that was under way may have made it first.

    def _state(self) -> str:
        """It changes when any file of the model does."""
        files = []
        with suppress(UserError, OSError):
            source, _ = self._find()
            for path in sorted([*source.iterdir(), *(source / ENCODER_FOLDER).glob("*")]):
                status = path.stat()
                files.append((path.name, status.st_ino, status.st_size, status.st_ctime_ns))
        return ascii(files)


def _digests(folder: Path, kind: Format) -> dict[str, str]:
    """By file, as the manifest has them. That of the first release's runs lists no file."""
    manifest = kind.read(folder)
    listed = manifest["files"]
    for name, entry in listed.items():
        if not (folder / name).is_file() or (folder / name).stat().st_size != entry.get("bytes"):
            kind.verify(folder, manifest, [name])  # It raises now, before gigabytes are copied in vain.
    encoder = (f"{ENCODER_FOLDER}/{name}" for name in list_files(folder / ENCODER_FOLDER))
    names = sorted({kind.manifest, *(listed or (WEIGHTS_FILE, *encoder))})
    return {name: listed[name]["sha256"] if name in listed else file_digest(folder / name) for name in names}
