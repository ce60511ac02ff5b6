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
WARM_UP = 50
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


def time_calls(calls: Sequence[Callable[[], object]], repeats: int) -> list[float]:
    seconds = []
    for call in islice(cycle(calls), WARM_UP + repeats):
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return seconds[WARM_UP:]


def time_requests(
    port: int, requests: Sequence[Request], clients: int, repeats: int
) -> tuple[list[float], float]:
    """Each client sends a request when its last is answered. Returns the latencies, and requests a second."""
    bodies = [json.dumps({"rows": rows, "context": context}).encode() for rows, context in requests]
    head = b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
    messages, sent, received, ends = cycle([head % len(body) + body for body in bodies]), {}, {}, []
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
        while len(seconds) <= WARM_UP + repeats:
            for connection in (key.fileobj for key, _ in selector.select()):
                received[connection] += (part := connection.recv(2**20))
                if not part or not received[connection].startswith(b"HTTP/1.1 200"):
                    raise RuntimeError(f"a request failed: {received[connection]!r}")
                if received[connection].endswith(b'"}'):
                    ends.append(time.perf_counter())
                    seconds.append(ends[-1] - sent[connection])
                    send(connection)
    return seconds[WARM_UP:], (len(ends) - 1 - WARM_UP) / (ends[-1] - ends[WARM_UP])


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


def report(name: str, seconds: list[float], more: str = "") -> None:
    median, high = 1000 * np.percentile(seconds, [50, 99])
    print(f"{name:<32}p50 {median:7.3f} ms   p99 {high:7.3f} ms{more}", flush=True)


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
    parser.add_argument("--requests-on-stdin", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", ".* unknown to the model")

    predictor = load(arguments.artifact, device=arguments.device)
    workloads = json.load(sys.stdin) if arguments.requests_on_stdin else draw_requests(predictor, arguments)
    device = torch.device(arguments.device)
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    print(
        f"{Path(inspect.getfile(load)).parents[1]}\n"
        f"{hardware}, {torch.get_num_threads()} threads, torch {torch.__version__}"
    )
    for name, requests in workloads.items():
        report(f"call, {name}", time_calls([as_call(predictor, *own) for own in requests], arguments.repeats))
    if arguments.http:
        with server(arguments.artifact, arguments.device) as port:
            for name, clients in (*((name, 1) for name in workloads), ("one row", CLIENTS)):
                seconds, rate = time_requests(port, workloads[name], clients, arguments.repeats * clients)
                report(f"HTTP, {name}, clients: {clients}", seconds, f"   {rate:,.0f} requests/s")
    if arguments.beside is not None:
        command = [sys.executable, __file__, str(arguments.artifact), f"--device={arguments.device}"]
        command += [f"--repeats={arguments.repeats}", "--requests-on-stdin"]
        variables = os.environ | {"PYTHONPATH": str(arguments.beside)}
        subprocess.run(command, input=json.dumps(workloads).encode(), env=variables, check=True)


if __name__ == "__main__":
    main()
