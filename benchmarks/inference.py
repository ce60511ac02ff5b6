"""Time predictions from raw Python values: calls in this process, and requests to a server on loopback."""

import json
import re
import selectors
import socket
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import runner
from benchmarks.common.runner import Options, Result, Row
from recsys.data.sources import synthetic
from recsys.data.streaming import read_columns
from recsys.inference import Predictor, load

Request = tuple[list[Row], Row]  # The rows and their context.
Timing = tuple[list[float], float]  # The seconds of each call, and of all.
ROUNDS, WARM_UP = 20, 10
CLIENTS = 32


def draw_requests(predictor: Predictor, options: Options) -> dict[str, list[Request]]:
    """By workload. Each request has other rows than the one before it."""
    schema, path = predictor.encoder.schema, options.input
    table = next(synthetic.generate(4096, 0) if path is None else read_columns(path, schema, schema.inputs))
    rows = table.select(schema.inputs).slice(0, 4096).to_pylist()
    for row in rows:  # A text file's numbers.
        row |= {
            name: float(cell) if cell else None
            for name in schema.dense
            if isinstance(cell := row.get(name), str)
        }
    candidates = cycle([{name: row[name] for name in row if name not in options.context} for row in rows])
    many = [
        (list(islice(candidates, options.rows)), {name: row[name] for name in options.context})
        for row in rows[:64]
    ]
    return {"one row": [([row], {}) for row in rows], f"{options.rows:,} rows": many}


def as_call(predictor: Predictor, rows: list[Row], context: Row) -> Callable[[], object]:
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    return lambda: predictor(columns, context=context)


def as_message(rows: list[Row], context: Row) -> bytes:
    body = json.dumps({"rows": rows, "context": context}).encode()
    return b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)


def time_calls(calls: Iterator[Callable[[], object]], repeats: int) -> Timing:
    seconds = []
    for call in islice(calls, WARM_UP + repeats):
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return seconds[WARM_UP:], sum(seconds[WARM_UP:])


def time_requests(port: int, messages: Iterator[bytes], clients: int, repeats: int) -> Timing:
    """Each client sends a request when its last is answered."""
    sent, received, ends, skipped = {}, {}, [], WARM_UP * clients
    seconds: list[float] = []

    def send(connection: Any) -> None:
        sent[connection], received[connection] = time.perf_counter(), b""
        connection.sendall(next(messages))

    # Bare sockets, as a library's client would take more of the CPU than the server does.
    with selectors.DefaultSelector() as selector, ExitStack() as stack:
        for _ in range(clients):
            connection: Any = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            selector.register(connection, selectors.EVENT_READ)
            send(connection)
        while len(seconds) < skipped + repeats * clients:
            for connection in (key.fileobj for key, _ in selector.select()):
                received[connection] += (part := connection.recv(2**20))
                if not part or not received[connection].startswith(b"HTTP/1.1 200"):
                    raise RuntimeError(f"a request failed: {received[connection]!r}")
                if received[connection].endswith(b'"}'):
                    ends.append(time.perf_counter())
                    seconds.append(ends[-1] - sent[connection])
                    send(connection)
    return seconds[skipped:], ends[-1] - ends[skipped - 1]


@contextmanager
def server(artifact: Path, device: str) -> Iterator[int]:
    """Its port, once it answers."""
    script = Path(__file__).parents[1] / "scripts/serve.py"
    command = [sys.executable, str(script), f"run='{artifact}'", "port=0", f"device={device}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield next(
                int(found[1]) for line in process.stdout or () if (found := re.search(r"//.*:(\d+)$", line))
            )
        finally:
            process.terminate()


def measure(options: Options, port: int | None) -> Iterator[Result]:
    predictor, repeats = load(options.artifact, device=options.device), -(-options.repeats // ROUNDS)
    timers: dict[tuple[str, str], Callable[[], Timing]] = {}
    for name, requests in draw_requests(predictor, options).items():
        calls = cycle([as_call(predictor, *request) for request in requests])
        timers[name, "call"] = partial(time_calls, calls, repeats)
        if port is not None:
            messages = cycle([as_message(*request) for request in requests])
            for clients in (1, CLIENTS) if name == "one row" else (1,):
                timers[name, f"HTTP, clients: {clients}"] = partial(
                    time_requests, port, messages, clients, repeats
                )
    # In turns, so that a machine whose speed drifts treats all alike.
    rounds = [[timer() for timer in timers.values()] for _ in range(ROUNDS)]
    for (name, case), timings in zip(timers, zip(*rounds, strict=True), strict=True):
        seconds = np.concatenate([each for each, _ in timings])
        median, high = 1000 * np.percentile(seconds, [50, 99])
        rate = len(seconds) / sum(elapsed for _, elapsed in timings)
        yield {"workload": name, "case": case}, {"p50_ms": median, "p99_ms": high, "calls_per_s": rate}


def main(arguments: list[str] | None = None) -> None:
    parser = runner.Parser(__doc__)
    parser.add_argument("artifact", type=Path, help="the folder of an artifact, or of a run")
    parser.add_argument("--input", help="a file of rows to score; by default, generated Criteo rows")
    parser.add_argument("--rows", type=int, default=500, help="of the larger request")
    parser.add_argument("--context", nargs="*", default=[], help="the columns that its rows share")
    parser.add_argument("--repeats", type=int, default=1000)
    parser.add_argument("--http", action="store_true", help="also time the server, with its defaults")
    options = parser.parse_args(arguments)
    warnings.filterwarnings("ignore", ".* unknown to the model")
    with server(options.artifact, str(options.device)) if options.http else nullcontext() as port:
        runner.report(measure(options, port), options)


if __name__ == "__main__":
    main()
