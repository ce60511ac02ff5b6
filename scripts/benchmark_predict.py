"""Time predictions from raw Python values: calls in this process, and requests to a server on loopback."""

import argparse
import inspect
import json
import os
import re
import selectors
import socket
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from recsys.data import read_rows
from recsys.data.sources import synthetic
from recsys.inference import Predictor, load

Row = dict[str, Any]
Request = tuple[list[Row], Row]  # The rows and their context.
Timing = tuple[list[float], float]  # The seconds of each call, and of all.
ROUNDS, WARM_UP = 20, 10
CLIENTS = 32


def draw_requests(predictor: Predictor, arguments: argparse.Namespace) -> dict[str, list[Request]]:
    """By workload. Each request has other rows than the one before it."""
    schema, path = predictor.encoder.schema, arguments.input
    table = next(synthetic.generate(4096, 0) if path is None else read_rows(path, predictor.encoder))
    rows = table.select(schema.inputs).slice(0, 4096).to_pylist()
    for row in rows:  # A text file's numbers.
        row |= {
            name: float(own) if own else None
            for name in schema.dense
            if isinstance(own := row.get(name), str)
        }
    candidates = cycle([{name: row[name] for name in row if name not in arguments.context} for row in rows])
    many = [
        (list(islice(candidates, arguments.rows)), {name: row[name] for name in arguments.context})
        for row in rows[:64]
    ]
    return {"one row": [([row], {}) for row in rows], f"{arguments.rows:,} rows": many}


def as_call(predictor: Predictor, rows: list[Row], context: Row) -> Callable[[], object]:
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    if "context" in inspect.signature(predictor.__call__).parameters:
        return lambda: predictor(columns, context=context)
    columns |= {name: [value] * len(rows) for name, value in context.items()}  # For an earlier release.
    return lambda: predictor(columns)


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
    script = Path(__file__).with_name("serve.py")
    command = [sys.executable, str(script), f"run='{artifact}'", "port=0", f"device={device}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield next(
                int(found[1]) for line in process.stdout or () if (found := re.search(r"//.*:(\d+)$", line))
            )
        finally:
            process.terminate()


@contextmanager
def other_release(
    arguments: argparse.Namespace, workloads: dict[str, list[Request]]
) -> Iterator[Callable[[str], Timing]]:
    """A function that times one round of a workload's calls, in a process of that release."""
    command = [sys.executable, __file__, str(arguments.artifact), f"--device={arguments.device}"]
    command += [f"--repeats={arguments.repeats}", "--driven"]
    variables = os.environ | {"PYTHONPATH": str(arguments.beside)}
    with subprocess.Popen(
        command, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:

        def ask(question: object) -> Any:
            print(json.dumps(question), file=process.stdin, flush=True)
            return json.loads(next(iter(process.stdout or ())))

        print(f"Beside {ask(workloads)}")
        yield ask


def report(name: str, timings: Sequence[Timing]) -> None:
    seconds = np.concatenate([own for own, _ in timings])
    median, high = 1000 * np.percentile(seconds, [50, 99])
    rate = len(seconds) / sum(elapsed for _, elapsed in timings)
    print(f"{name:<32}p50 {median:7.3f} ms   p99 {high:7.3f} ms   {rate:7,.0f} a second")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("artifact", type=Path, help="the folder of an artifact, or of a run")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--input", help="a file of rows to score; by default, generated Criteo rows")
    parser.add_argument("--rows", type=int, default=500, help="of the larger request")
    parser.add_argument("--context", nargs="*", default=[], help="the columns that its rows share")
    parser.add_argument("--repeats", type=int, default=1000)
    parser.add_argument("--http", action="store_true", help="also time the server, with its defaults")
    parser.add_argument("--beside", type=Path, help="also time the calls of the release checked out there")
    parser.add_argument("--driven", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", ".* unknown to the model")

    predictor = load(arguments.artifact, device=arguments.device)
    workloads = json.loads(input()) if arguments.driven else draw_requests(predictor, arguments)
    calls = {
        name: cycle([as_call(predictor, *own) for own in requests]) for name, requests in workloads.items()
    }
    repeats = -(-arguments.repeats // ROUNDS)
    if arguments.driven:
        print(json.dumps(str(Path(inspect.getfile(load)).parents[1])), flush=True)
        for line in sys.stdin:
            print(json.dumps(time_calls(calls[json.loads(line)], repeats)), flush=True)
        return
    hardware = "CPU" if arguments.device == "cpu" else torch.cuda.get_device_name(arguments.device)
    print(f"{hardware}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    with ExitStack() as stack:
        ask = arguments.beside and stack.enter_context(other_release(arguments, workloads))
        port = arguments.http and stack.enter_context(server(arguments.artifact, arguments.device))
        timers: dict[str, Callable[[], Timing]] = {}
        for name, requests in workloads.items():
            if ask:
                timers[f"{name}, the other release"] = partial(ask, name)
            timers[name] = partial(time_calls, calls[name], repeats)
            messages = cycle([as_message(*own) for own in requests])
            for clients in (1, CLIENTS)[: 2 if name == "one row" else 1] if port else ():
                timers[f"{name}, HTTP, clients: {clients}"] = partial(
                    time_requests, port, messages, clients, repeats
                )
        # In turns, so that a machine whose speed drifts treats all alike.
        rounds = [[timer() for timer in timers.values()] for _ in range(ROUNDS)]
    for name, timings in zip(timers, zip(*rounds, strict=True), strict=True):
        report(name, timings)


if __name__ == "__main__":
    main()
