"""The server's processes: one socket, and the workers that answer on it."""

import copy
import os
import signal
import socket
import sys
import warnings
from contextlib import ExitStack
from functools import partial
from ipaddress import ip_address
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import uvicorn
from starlette.applications import Starlette
from uvicorn.supervisors import Multiprocess

from recsys.config.serving import ServeSettings
from recsys.devices import choose_device
from recsys.display import show
from recsys.errors import ConfigError
from recsys.serving.app import Service
from recsys.serving.metrics import SHARED_FOLDER_VARIABLE
from recsys.serving.reloading import Models

TOKEN_VARIABLE = "RECSYS_SERVE_TOKEN"
_GRACE_SECONDS = 30
# Importing torch, or loading a model, can keep a worker from answering its supervisor for a while.
_HUNG_SECONDS = 120


def serve(folder: Path, settings: ServeSettings) -> None:
    """Until SIGINT or SIGTERM, after which the requests in hand are finished."""
    token = os.environ.get(TOKEN_VARIABLE)
    if token is not None and not token.strip():
        raise ConfigError(f"{TOKEN_VARIABLE} is empty; give it the token, or unset it to serve without one")
    choose_device(settings.device)
    with ExitStack() as held:
        # uvicorn raises the signal again once it has stopped, which would leave the scratch folder behind.
        held.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, lambda *_: sys.exit(0)))
        scratch = held.enter_context(TemporaryDirectory(prefix="recsys-serve-"))
        listener = held.enter_context(_bind(settings))
        host, port = listener.getsockname()[:2]
        if token is None and not ip_address(host).is_loopback:
            warnings.warn(
                f"anyone who can reach {host} can use the model; set {TOKEN_VARIABLE}", stacklevel=1
            )
        # Here, so that a model that cannot be served is one error, and not one from each worker.
        Models(folder, Path(scratch), "cpu", settings).publish()
        show(Address=f"http://{f'[{host}]' if ':' in host else host}:{port}")
        config = configure(folder, Path(scratch), settings, token)
        if settings.workers == 1:
            uvicorn.Server(config).run([listener])
        else:
            os.environ[SHARED_FOLDER_VARIABLE] = scratch
            Multiprocess(config, sockets=[listener]).run()


def configure(folder: Path, scratch: Path, settings: ServeSettings, token: str | None) -> uvicorn.Config:
    """Of workers that follow the model published in `scratch`."""
    logs = copy.deepcopy(uvicorn.config.LOGGING_CONFIG)
    logs["loggers"]["recsys"] = {"handlers": ["default"], "level": "INFO", "propagate": False}
    return uvicorn.Config(
        partial(_start_worker, folder, scratch, settings, token),
        factory=True,
        workers=settings.workers,
        lifespan="on",
        ws="none",
        log_config=logs,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        timeout_graceful_shutdown=_GRACE_SECONDS,
        timeout_worker_healthcheck=_HUNG_SECONDS,
    )


def _bind(settings: ServeSettings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family)
    except OSError as error:
        raise ConfigError(f"cannot listen on host={settings.host} port={settings.port}: {error}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # Its connections inherit that.
    return listener


def _start_worker(folder: Path, scratch: Path, settings: ServeSettings, token: str | None) -> Starlette:
    torch.set_num_threads(settings.threads)
    return Service(Models(folder, scratch, settings.device, settings), settings, token).application()
