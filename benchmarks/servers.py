"""Our server and Valkey as processes on loopback, which can be killed and started again."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any, Self


class _Process:
    def __init__(self) -> None:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = listener.getsockname()[1]
        self.command: list[Any] = []

    def start(self) -> None:
        """Returns once it answers."""
        command = list(map(str, self.command))
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL, start_new_session=True)
        while self.process.poll() is None:
            with suppress(OSError):
                if self._answers():
                    return
            time.sleep(0.01)
        raise RuntimeError(f"{' '.join(command)} ended with status {self.process.returncode}")

    def stop(self, number: int = signal.SIGKILL) -> None:
        """With its workers."""
        if self.process.poll() is None:
            os.killpg(self.process.pid, number)
            self.process.wait()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop(signal.SIGTERM)

    def _answers(self) -> bool:
        raise NotImplementedError


class ValkeyServer(_Process):
    def __init__(self, program: str, folder: Path) -> None:
        super().__init__()
        folder.mkdir()
        self.folder, self.address = folder, f"redis://127.0.0.1:{self.port}"
        self.command = [program, "--bind", "127.0.0.1", "--port", self.port, "--dir", folder, "--save", ""]
        self.command += ["--appendonly", "yes", "--appendfsync", "always"]

    def _answers(self) -> bool:
        with socket.create_connection(("127.0.0.1", self.port)) as connection:
            connection.sendall(b"PING\r\n")
            return connection.recv(100).startswith(b"+PONG")


class Server(_Process):
    def __init__(self, run: Path, **keys: object) -> None:
        super().__init__()
        keys = {"device": "cpu", **keys, "run": run, "port": self.port}
        arguments = (f"{key}='{value}'" for key, value in keys.items())
        self.command = [sys.executable, Path(__file__).parents[1] / "scripts/serve.py", *arguments]

    def connect(self) -> HTTPConnection:
        return HTTPConnection("127.0.0.1", self.port, timeout=120)

    def workers(self) -> list[int]:
        """Their process ids, on Linux."""
        pid = self.process.pid
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        return [int(at) for at in children if "spawn_main" in Path(f"/proc/{at}/cmdline").read_text()] or [
            pid
        ]

    def _answers(self) -> bool:
        with closing(self.connect()) as connection:
            connection.request("GET", "/v2/health/ready")
            return connection.getresponse().status == 200
