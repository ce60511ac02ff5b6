"""Following a model's folder, so that each new, whole model takes the place of the last.

Workers never map the user's files, since writing over a mapped file changes its tables, or kills the process.
The first worker to see a change copies the model to a scratch folder, tries the copy and publishes it. All
workers then map that one copy.
"""

import hashlib
import logging
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock

from recsys.config.serving import ServeSettings
from recsys.devices import choose_device
from recsys.errors import UserError
from recsys.inference.predictor import Predictor, find_model, open_model
from recsys.models.stored import ENCODER_FOLDER, WEIGHTS_FILE, copy_to
from recsys.storage import Format, StorageError, file_digest, list_files, write_text

_log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Served:
    """`id` depends on the model's content alone."""

    id: str
    predictor: Predictor


class Models:
    """One worker's view. `current` is replaced whole, so a request that has read it keeps its model."""

    current: Served

    def __init__(self, folder: Path, scratch: Path, device: str, settings: ServeSettings) -> None:
        self._folder, self._device, self._settings = folder, choose_device(device), settings
        self._copies, self._lock = scratch / "models", FileLock(scratch / "lock")
        # They hold the id of the newest good copy, and the state of the folder when it was last tried.
        self._published, self._tried = scratch / "published", scratch / "tried"
        self._followed = ""

    def start(self) -> None:
        with self._lock:
            self._follow()

    def refresh(self) -> str | None:
        """Look for a new model. Returns "switched", "refused", or None if there is nothing new."""
        try:
            with self._lock:
                if self._state() != self._tried.read_text():
                    self.publish()
                return "switched" if self._follow() else None
        except Exception as error:  # Whatever is wrong with a new model, the old one goes on.
            is_expected = isinstance(error, UserError | OSError)
            _log.warning("keeping model %s: %s", self.current.id, error, exc_info=not is_expected)
            return "refused"

    def publish(self) -> None:
        """Make the folder's model the one to follow, or raise."""
        write_text(self._tried, self._state())
        source, kind = find_model(self._folder)
        digests = _digests(source, kind)
        name = hashlib.sha256(repr(digests).encode()).hexdigest()[:12]
        copy = self._copies / name
        if not copy.exists():
            try:
                for file in digests:
                    (copy / file).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(source / file, copy / file)
                if _digests(copy, kind) != digests:
                    raise StorageError(f"{source} changed while it was read")
                self._open(copy, "cpu")
            except BaseException as error:
                shutil.rmtree(copy, ignore_errors=True)
                if isinstance(error, UserError):
                    raise StorageError(str(error).replace(str(copy), str(source))) from error
                raise
        write_text(self._published, name)
        # A worker that still maps an older copy keeps its pages.
        for older in set(self._copies.iterdir()) - {copy}:
            shutil.rmtree(older)

    def _follow(self) -> bool:
        name = self._published.read_text()
        if name == self._followed:
            return False
        self._followed = name  # Also if it fails here, as on a full GPU: it is tried once.
        self.current = Served(name, self._open(self._copies / name, self._device.type))
        _log.info("serving model %s", name)
        return True

    def _open(self, copy: Path, device_type: str) -> Predictor:
        model, _, encoder = open_model(*find_model(copy))
        device = choose_device("cpu") if device_type == "cpu" else self._device
        predictor = Predictor(model if device_type == "cpu" else copy_to(model, device), encoder, device)
        if not np.isfinite(predictor.warm_up(self._settings.max_rows)).all():
            raise StorageError(f"the model {copy} predicts NaN or infinity")
        return predictor

    def _state(self) -> str:
        """It changes when any file of the model does."""
        stamps = []
        with suppress(UserError, OSError):
            source, _ = find_model(self._folder)
            for path in sorted([*source.iterdir(), *(source / ENCODER_FOLDER).glob("*")]):
                status = path.stat()
                stamps.append((path.name, status.st_ino, status.st_size, status.st_ctime_ns))
        return ascii(stamps)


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
