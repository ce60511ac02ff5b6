"""Our server and Valkey as loopback processes, which can be killed and started again, and their writers."""

import os
import re
import signal
import socket
import sqlite3
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection, HTTPException
from itertools import chain
from pathlib import Path
from typing import Any, Self

from valkey import Valkey

BY_EVENT = """
    if redis.call('SET', KEYS[1], 1, 'NX') then
        for at = 1, #ARGV, 2 do redis.call('RPUSH', ARGV[at], ARGV[at + 1]) end
    end
"""
Batch = tuple[bytes, bytes, list[tuple[int, bytes]]]  # Its key, its body, and each event's user and record.
Writer = Callable[[list[Batch]], object]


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


def cpu_seconds(*servers: Server) -> float:
    # The id of a process's CPU clock, as Linux spells it.
    return sum(time.clock_gettime(~server.process.pid << 3 | 2) for server in servers)


def megabytes(pids: list[int], field: str = "Pss") -> float:
    texts = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids)
    return sum(int(re.findall(rf"{field}: +(\d+)", text)[0]) for text in texts) / 1000


def bare_writers(state: str, stack: ExitStack) -> dict[str, Writer]:
    """Each commits encoded batches with their keys, unchecked, and those in flight in one write to the disk.

    With a record for each batch, a store does the least that is durable, and could find no user's events.
    """
    if "://" in state:
        client: Any = stack.enter_context(Valkey.from_url(state))
        script = client.script_load(BY_EVENT)

        def send(commands: list[tuple[Any, ...]]) -> None:
            connection.send_packed_command(connection.pack_commands(commands))
            for _ in commands:
                connection.read_response()

        connection = client.connection_pool.get_connection("SET")
        return {
            "batch": lambda batches: send([("SET", key, body, "NX") for key, body, _ in batches]),
            "event": lambda batches: send(
                [("EVALSHA", script, 1, b"+" + key, *chain(*events)) for key, _, events in batches]
            ),
        }
    file = stack.enter_context(closing(sqlite3.connect(Path(state, "bare.sqlite"))))
    file.executescript("""
        PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;
        CREATE TABLE batches (key PRIMARY KEY, body); CREATE TABLE keys (key PRIMARY KEY) WITHOUT ROWID;
        CREATE TABLE events (user, record); CREATE INDEX events_by_user ON events (user);
    """)

    def commit(**tables: list[Any]) -> None:
        with file:
            for name, rows in tables.items():
                file.executemany(f"INSERT INTO {name} VALUES ({','.join('?' * len(rows[0]))})", rows)

    return {
        "batch": lambda batches: commit(batches=[batch[:2] for batch in batches]),
        "event": lambda batches: commit(
            keys=[batch[:1] for batch in batches], events=[each for batch in batches for each in batch[2]]
        ),
    }


def post_together(connections: list[socket.socket], batches: list[Batch]) -> None:
    """On plain sockets, since `http.client` takes as long as a store does."""
    head = b"POST /events HTTP/1.1\r\nHost: x\r\nIdempotency-Key: %b\r\nContent-Length: %d\r\n\r\n"
    for connection, (key, body, _) in zip(connections, batches, strict=True):
        connection.sendall(head % (key, len(body)) + body)
    for connection in connections:
        answer = connection.recv(4096)
        while answer and not answer.endswith(b"}"):
            answer += connection.recv(4096)
        if not answer.endswith(b'{"accepted":100}'):
            raise HTTPException(answer)
