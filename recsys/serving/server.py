"""The server's start: who may reach it, its socket, and the first model."""

import copy
import ctypes
import os
import shutil
import signal
import socket
import sys
from contextlib import ExitStack, closing, nullcontext, suppress
from functools import partial
from ipaddress import ip_address
from pathlib import Path

import torch
import uvicorn
from filelock import FileLock
from starlette.applications import Starlette

from recsys.config.commands import ServeSettings
from recsys.devices import choose_device
from recsys.display import show
from recsys.errors import ConfigError
from recsys.inference.loading import find_model, find_retriever
from recsys.models.stored import SYNTHETIC, SYNTHETIC_NOTICE
from recsys.serving.app import Service
from recsys.serving.metrics import SHARED_FOLDER_VARIABLE
from recsys.serving.posting import open_store
from recsys.serving.reloading import Models
from recsys.serving.workers import GRACE_SECONDS, supervise
from recsys.storage import temporary_folder
from recsys.urls import locate

TOKEN_VARIABLE = "RECSYS_SERVE_TOKEN"
_SCRATCH_PREFIX, _IN_USE = "recsys-serve-", "in-use"
_MALLOC_OPTIONS = {
    -3: 2**25,
    -1: 2**26,
}  # M_MMAP_THRESHOLD and M_TRIM_THRESHOLD, as high as glibc itself goes.


def serve(folder: Path, settings: ServeSettings) -> None:
    """Until SIGINT or SIGTERM, after which the requests in flight are finished."""
    token = os.environ.get(TOKEN_VARIABLE)
    if token is not None and not token.strip():
        raise ConfigError(f"{TOKEN_VARIABLE} is empty; give it the token, or unset it to serve without one")
    choose_device(settings.device)
    with ExitStack() as held:
        # uvicorn raises the signal again once it has stopped, which would leave the scratch folder behind.
        held.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, lambda *_: sys.exit(0)))
        listener = held.enter_context(_bind(settings, has_token=token is not None))
        scratch = held.enter_context(temporary_folder(prefix=_SCRATCH_PREFIX))
        held.enter_context(FileLock(scratch / _IN_USE))
        _remove_abandoned(scratch)
        prepare(folder, scratch, settings)
        if not find_retriever(folder):
            source, kind = find_model(folder)
            if kind.read(source).get("data_source") == SYNTHETIC:
                show(Warning=SYNTHETIC_NOTICE)
        host, port = listener.getsockname()[:2]
        show(Address=f"http://{f'[{host}]' if ':' in host else host}:{port}")
        config = configure(folder, scratch, settings, token)
        if settings.workers == 1:
            uvicorn.Server(config).run([listener])
        else:
            os.environ[SHARED_FOLDER_VARIABLE] = str(scratch)
            supervise(config, listener, partial(shutil.rmtree, scratch, ignore_errors=True))


def prepare(folder: Path, scratch: Path, settings: ServeSettings) -> None:
    """Before the workers, so that what cannot be served is one error, and not one from each."""
    folders, store = _folders(folder, settings), open_store(settings)
    with nullcontext() if store is None else closing(store):
        if store is not None:
            store.prepare()
        for each, retrieves in folders:
            Models(each, scratch, "cpu", settings, store, retrieves=retrieves).publish()


def configure(folder: Path, scratch: Path, settings: ServeSettings, token: str | None) -> uvicorn.Config:
    """Of workers that follow the model published in `scratch`."""
    logs = copy.deepcopy(uvicorn.config.LOGGING_CONFIG)
    logs["loggers"]["recsys"] = {"handlers": ["default"], "level": "INFO", "propagate": False}
    return uvicorn.Config(
        partial(_start_worker, _folders(folder, settings), scratch, settings, token),
        factory=True,
        workers=settings.workers,
        lifespan="on",
        ws="none",
        log_config=logs,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        timeout_graceful_shutdown=GRACE_SECONDS,
    )


def _remove_abandoned(scratch: Path) -> None:
    """A server that is killed leaves its models' copies behind, and events that no erasure would reach."""
    for folder in scratch.parent.glob(f"{_SCRATCH_PREFIX}*"):
        with suppress(OSError):  # A lock's timeout is one.
            is_ours = folder != scratch and folder.lstat().st_uid == scratch.stat().st_uid
            if is_ours and (folder / _IN_USE).exists():
                with FileLock(folder / _IN_USE, timeout=0):
                    shutil.rmtree(folder)


def _folders(run: Path, settings: ServeSettings) -> list[tuple[Path, bool]]:
    """Each with whether it is a retriever's, which no reload changes."""
    retrieves = find_retriever(run) is not None
    if settings.retriever is None:
        return [(run, retrieves)]
    if retrieves:
        raise ConfigError("run is a retriever itself; give a ranker as run, or leave retriever out")
    return [(run, False), (locate(settings.retriever), True)]


def _bind(settings: ServeSettings, *, has_token: bool) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        address = socket.getaddrinfo(settings.host, settings.port, family, socket.SOCK_STREAM)[0][4]
        if not (has_token or settings.auth == "none" or ip_address(address[0]).is_loopback):
            raise ConfigError(
                f"anyone who can reach host={settings.host} could use the model; set {TOKEN_VARIABLE} to a "
                "token that requests must bring, or give auth=none to serve without one"
            )
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"cannot listen on host={settings.host} port={settings.port}: {error}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # Its connections inherit that.
    return listener


def _start_worker(
    folders: list[tuple[Path, bool]], scratch: Path, settings: ServeSettings, token: str | None
) -> Starlette:
    torch.set_num_threads(settings.threads)
    # In some processes glibc would hand each request's memory back, and faulting it in again adds a third.
    with suppress(AttributeError, TypeError):
        for option, size in _MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, size)
    store = open_store(settings)
    models = [
        Models(each, scratch, settings.device, settings, store, retrieves=retrieves)
        for each, retrieves in folders
    ]
    return Service(models, settings, token, store).application()
