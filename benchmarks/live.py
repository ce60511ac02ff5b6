"""Live serving through the real server, on Linux.

speed      /predict and /recommend, as ratios to frozen state
writes     /events in batches of 100, as ratios to the bare store
memory     what a large model adds to the memory of one worker, and of four
endurance  latency and memory while events keep coming, and are compacted
crashes    kill -9 of workers, the server and Valkey under writes, and then a full disk
replay     a file's rows in time order, each predicted and then posted, against `evaluate`
"""

import json
import os
import resource
import signal
import socket
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cache, partial
from http.client import HTTPConnection, HTTPException
from itertools import count, cycle, groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet

import recsys
from benchmarks.common import runner
from benchmarks.common.runner import Options, Result, Row
from benchmarks.servers import (
    Server,
    ValkeyServer,
    bare_writers,
    cpu_seconds,
    megabytes,
    post_together,
)
from recsys.config.commands import ServeSettings
from recsys.data.arrays import hash_text
from recsys.data.derive.event_log import LABEL_STEPS
from recsys.data.derive.seen_rows import Overlap
from recsys.serving.posting import open_store
from recsys.serving.reloading import Models
from recsys.serving.state.store import Store

START, CLIENTS, WARM_UP = 1_600_000_000, 32, 2
CRASH_BYTES = 16 * 10**6  # So few that the log is compacted between the kills.
RATES = {"user": "user", "item": "item", "author": "author", "tag": "tag"}
RATES_OF_PAIRS = {"item_tab": ["item", "tab"], "user_tab": ["user", "tab"]}


def draw_events(options: Options, first: int, size: int) -> pa.Table:
    """Ten to a second. Few users and items have most of them."""
    draw = np.random.default_rng(first)
    users, items = ((most * draw.random(size) ** 3).astype(int) for most in (options.users, options.items))
    columns = {"user": users, "item": items, "tab": draw.integers(4, size=size)}
    labels = {name: (draw.random(size) < 0.3).astype(int) for name in ("click", "like")}
    return pa.table(columns | labels | {"time": START + np.arange(first, first + size) // 10})


def draw_request(options: Options, number: int, events: int) -> Row:
    """For one of the users whose stored history is full."""
    items = (options.items * np.random.default_rng(number).random(500) ** 3).astype(int).tolist()
    context = {"user": number % 10, "tab": 1, "time": START + events // 10 + 1}
    return {"rows": [{"item": item} for item in items], "context": context}


def fit(rows: Any, folder: Path, **keys: Any) -> Path:
    trainer = {"epochs": 1, "batch_size": 8192}
    return recsys.fit(rows, output_dir=folder, trainer=trainer, device="cpu", verbose=False, **keys).path


def fit_model(options: Options, folder: Path, name: str) -> Path:
    """The ranker has the history and the rates of `dataset=kuairand`."""
    log, items = draw_events(options, 0, options.rows), np.arange(options.items)
    side = pa.table({"item": items, "author": items // 10, "tag": items % 40})
    dataset = {"time": "time", "side_tables": {"items": {"path": side, "key": "item"}}}
    if name == "retriever":
        dataset |= {"categorical": ["author", "tag"], "valid_fraction": 0, "test_fraction": 0}  # type: ignore[dict-item]
        return fit(log, folder / name, user="user", item="item", label="click", dataset=dataset)
    derived = {
        "categorical": ["user", "item", "tab", "author", "tag"],
        "lag_seconds": 0,
        "histories": {"watched": {"of": "item", "by": "user"}},
        "rates": {name: {"by": by} for name, by in (RATES | RATES_OF_PAIRS).items()},
    }
    return fit(log, folder / name, labels=["click", "like"], model="deepfm", dataset=dataset | derived)


def call(connection: HTTPConnection, path: str, body: Any, key: object = None) -> Any:
    content = body if isinstance(body, bytes) else msgspec.json.encode(body)
    connection.request("POST", path, content, {} if key is None else {"Idempotency-Key": str(key)})
    answer = (response := connection.getresponse()).read()
    if response.status != 200:
        raise HTTPException(response.status, answer)
    return answer


def as_rows(events: pa.Table) -> list[Row]:
    rows = zip(*(column.to_numpy().tolist() for column in events.columns), strict=True)
    return [dict(zip(events.column_names, row, strict=True)) for row in rows]


def as_body(events: pa.Table) -> bytes:
    return msgspec.json.encode({"rows": as_rows(events)})


def with_pages(events: pa.Table, size: int) -> pa.Table:
    """A log has columns that no model reads, and they fill the store."""
    return events.append_column("page", [os.urandom(size * len(events)).hex(" ", size).split()])


def post_until_accepted(connection: HTTPConnection, body: bytes) -> None:
    """A server that is behind with compacting says to try again."""
    for _ in range(1000):
        with suppress(HTTPException):
            return call(connection, "/events", body)
        time.sleep(0.2)
    raise TimeoutError("the state stays full")


def wait_until_idle(server: Server) -> None:
    """Until it has taken in, folded and compacted what was posted. It looks for such work every second."""
    while True:
        before = cpu_seconds(server)
        time.sleep(1.2)
        if cpu_seconds(server) - before < 0.05:
            return


def seconds(work: Callable[..., object], *arguments: Any) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


@contextmanager
def new_state(options: Options, kind: str) -> Iterator[tuple[str, Store, ValkeyServer | None]]:
    with TemporaryDirectory() as folder, ExitStack() as stack:
        valkey = (
            stack.enter_context(ValkeyServer(options.valkey, Path(folder, kind)))
            if kind == "valkey"
            else None
        )
        store = open_store(ServeSettings(state=(address := valkey.address if valkey else folder)))
        assert store is not None
        stack.enter_context(closing(store)).prepare()
        yield address, store, valkey


def speed(options: Options, model: Callable[[str], Path], kind: str) -> Iterator[Result]:
    """The cases take turns, so that a machine whose speed drifts treats all alike."""
    with ExitStack() as stack:
        state = stack.enter_context(new_state(options, kind))
        frozen = stack.enter_context(Server(model("ranker")))
        server = stack.enter_context(Server(model("ranker"), retriever=model("retriever"), state=state[0]))
        live, old, now = server.connect(), frozen.connect(), options.rows
        for _ in range(options.rows // 1000):
            call(live, "/events", as_body(draw_events(options, now, 1000)))
            now += 1000
        times: dict[str, list[tuple[float, float]]] = {}

        def timed(name: str, work: Callable[..., object], *arguments: Any) -> None:
            before, wall = cpu_seconds(frozen, server), seconds(work, *arguments)
            times.setdefault(name, []).append((wall, cpu_seconds(frozen, server) - before))

        for number in range(WARM_UP + options.repeats):
            batch, now = draw_events(options, now, 102), now + 102
            body = msgspec.json.encode(request := draw_request(options, number, now))
            asked = {"user": request["context"].pop("user"), "context": request["context"]}
            call(live, "/events", as_body(batch[:100]), number)
            timed("/predict, after 100 events", call, live, "/predict", body)
            call(live, "/events", as_body(batch[100:101]))
            timed("/predict, after one event", call, live, "/predict", body)
            call(old, "/predict", body)  # So that its caches are as warm as the other's.
            timed("/predict, frozen", call, old, "/predict", body)
            timed("/predict", call, live, "/predict", body)
            call(live, "/events", as_body(batch[101:]))
            timed("/recommend, after events", call, live, "/recommend", asked)
            timed("/recommend", call, live, "/recommend", asked)

    medians = {name: 1000 * np.median(values[WARM_UP:], 0) for name, values in times.items()}
    for name, (wall, cpu) in medians.items():
        ratio, cpu_ratio = medians[name] / medians["/predict, frozen"]
        yield {"case": name}, {"p50_ms": wall, "ratio": ratio, "server_cpu_ms": cpu, "cpu_ratio": cpu_ratio}


def rates(times: list[float]) -> np.ndarray:
    return 100 / np.array([np.median(times), np.mean(times)])


def writes(options: Options, model: Callable[[str], Path], kind: str) -> Iterator[Result]:
    """The usual rate is that of the median write. The sustained one counts them all, and the server's
    work on the histories and rates, be it after the last."""
    rows, encode = as_rows(draw_events(options, options.rows, 100 * options.batches)), msgspec.json.encode
    batches = [
        (os.urandom(16).hex().encode(), encode({"rows": some}), [(row["user"], encode(row)) for row in some])
        for some in (rows[start : start + 100] for start in range(0, len(rows), 100))
    ]
    for clients in (1, 8):
        groups = [batches[stop - clients : stop] for stop in range(clients, len(batches) + 1, clients)]

        with new_state(options, kind) as (state, _, _), ExitStack() as stack:
            writers = bare_writers(state, stack).items()
            bare = {name: rates([seconds(write, group) for group in groups]) for name, write in writers}
        with new_state(options, kind) as (state, _, _), ExitStack() as stack:
            address = "127.0.0.1", (server := stack.enter_context(Server(model("ranker"), state=state))).port
            sockets = [stack.enter_context(socket.create_connection(address)) for _ in range(clients)]
            times, before = [seconds(post_together, sockets, group) for group in groups], cpu_seconds(server)
            wait_until_idle(server)
            times[-1] += cpu_seconds(server) - before
        ours = rates(times)
        for at, name in enumerate(("usual", "sustained")):
            figures = {"events_a_second": clients * ours[at]}
            for record, rate in bare.items():
                figures |= {f"bare_by_{record}": clients * rate[at], f"of_by_{record}": ours[at] / rate[at]}
            yield {"case": f"{clients} in flight, {name}"}, figures


def memory(options: Options, folder: Path) -> Iterator[Result]:
    """Proportional set sizes, less those with a tiny model, once requests have touched every page."""
    sizes = {}
    for ids in (1000, options.ids):
        log = {"user": (users := np.arange(ids)), "click": users % 2, "time": START + users}
        dataset = {"categorical": ["user"], "min_count": 1, "time": "time", "rates": {"user": {"by": "user"}}}
        run = fit(
            log, folder / f"{ids}", label="click", dataset=dataset | {"valid_fraction": 0, "test_fraction": 0}
        )
        for workers in (1, 4):
            with Server(run, workers=workers) as server:
                while (
                    sum("indexes" in Path(f"/proc/{pid}/maps").read_text() for pid in server.workers())
                    < workers
                ):
                    time.sleep(0.1)
                for number in range(100):  # Each connection goes to any worker.
                    rows = [
                        {"user": int(user)} for user in np.random.default_rng(number).integers(ids, size=4000)
                    ]
                    with closing(server.connect()) as connection:
                        call(connection, "/predict", {"rows": rows, "context": {"time": START + ids}})
                sizes[ids, workers] = megabytes(server.workers())
    added = {workers: sizes[options.ids, workers] - sizes[1000, workers] for workers in (1, 4)}
    for workers, size in added.items():
        yield {"case": f"workers: {workers}"}, {"model_mb": size, "ratio": size / added[1]}


def endurance(options: Options, model: Callable[[str], Path], kind: str) -> Iterator[Result]:
    with (
        new_state(options, kind) as (state, store, valkey),
        Server(model("ranker"), state=state, max_state_bytes=options.state_mb * 10**6) as server,
    ):
        connection, now, size = server.connect(), options.rows, min(4000, options.events // 5)
        for part in range(6):
            while now - options.rows < part * options.events // 5:
                events, now = with_pages(draw_events(options, now, size), 16), now + size
                post_until_accepted(connection, as_body(events))
            wait_until_idle(server)
            connection.close()  # The server may have closed it by now.
            requests = (draw_request(options, number, now) for number in range(options.repeats))
            median = np.median([seconds(call, connection, "/predict", request) for request in requests])
            sizes = {f"{name.lower()}_mb": megabytes(server.workers(), name) for name in ("Anonymous", "Rss")}
            figures = {"p50_ms": 1000 * median, **sizes, "store_mb": store.status().size / 1e6}
            figures |= {"valkey_mb": megabytes([valkey.process.pid], "Rss")} if valkey else {}
            yield {"case": f"{now - options.rows:,} events"}, figures


def count_items(run: Path, store: Store, items: np.ndarray) -> tuple[np.ndarray, int]:
    """Each one's events as a worker that starts now finds them, and the number of the log's entries."""
    with TemporaryDirectory() as scratch:
        (models := Models(run, Path(scratch), "cpu", ServeSettings(), store)).start()
        counts, keys = np.zeros(len(items)), hash_text(pa.array(items).cast(pa.string()))
        for layer in models.current.fresh().state.event_log.posted:
            starts, stops = layer["item"].events_of(keys)
            counts += layer["item"].values[stops, 0] - layer["item"].values[starts, 0]
    unit = LABEL_STEPS if models.current.predictor.encoder.schema.weighted_rates else 1
    return counts / unit, sum(map(len, store.pages()))


def crashes(options: Options, model: Callable[[str], Path], kind: str) -> Iterator[Result]:
    """Each client sends its batch again, with its key, until it is acknowledged. A batch has its own item."""
    numbers, acknowledged, done = count(), list[int](), Event()

    def batch(number: int) -> pa.Table:
        events = draw_events(options, options.rows + 5 * number, 5).drop_columns("item")
        return events.append_column("item", [[options.items + number] * 5])

    def post(number: int, body: bytes) -> None:
        with closing(server.connect()) as connection:
            call(connection, "/events", body, number)
        acknowledged.append(number)

    def keep_posting() -> None:
        while not done.is_set():
            body = as_body(with_pages(batch(number := next(numbers)), 1000))
            for _ in range(1000):
                with suppress(OSError, HTTPException):
                    post(number, body)
                    break
                time.sleep(0.2)

    def wait_for_writes() -> None:
        wanted, deadline = len(acknowledged) + 4 * CLIENTS, time.monotonic() + 120
        while len(acknowledged) < wanted and time.monotonic() < deadline:
            time.sleep(0.01)

    with (
        new_state(options, kind) as (state, store, valkey),
        Server(model("ranker"), state=state, workers=options.workers, max_state_bytes=CRASH_BYTES) as server,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        clients = [pool.submit(keep_posting) for _ in range(CLIENTS)]
        victims = cycle([*[valkey] * (valkey is not None), server, *[None] * (options.workers > 1)])
        try:
            for _ in range(options.kills):
                wait_for_writes()
                if (victim := next(victims)) is None:
                    os.kill(server.workers()[0], signal.SIGKILL)
                else:
                    victim.stop()
                    victim.start()
            wait_for_writes()
        finally:
            done.set()
        for client in clients:
            client.result()
        # To a process, a limit on its files' size is a full disk.
        writers, number, status = [valkey.process.pid] if valkey else server.workers(), next(numbers), 200
        limits = [
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (1, resource.RLIM_INFINITY)) for pid in writers
        ]
        try:
            post(number, as_body(batch(number)))
        except HTTPException as refusal:
            status = refusal.args[0]
        if valkey:  # It ends when it cannot write.
            valkey.stop()
            valkey.start()
        for pid, limit in zip(writers, limits, strict=True) if valkey is None else ():
            resource.prlimit(pid, resource.RLIMIT_FSIZE, limit)
        post(number, as_body(batch(number)))
        counted, in_log = count_items(model("ranker"), store, options.items + np.arange(number + 1))
        request = draw_request(options, 0, options.rows + 5 * number + 5)
        served = json.loads(call(server.connect(), "/predict", request))["predictions"]
    (predictor := recsys.load(model("ranker"), device="cpu")).observe(
        pa.concat_tables(map(batch, set(acknowledged)))
    )
    expected = predictor(pa.Table.from_pylist(request["rows"]), context=request["context"])
    counts = {
        "batches": len(acknowledged),
        "compacted": max(len(acknowledged) - in_log, 0),
        "lost": int((counted[acknowledged] < 5).sum()),
        "twice": int((counted > 5).sum()),
    }
    error = np.abs(np.transpose(list(served.values())) - expected).max()
    yield {"case": f"{options.kills} kills"}, counts | {"full_disk": status, "error": float(error)}


def replay(options: Options, kind: str) -> Iterator[Result]:
    """The error is absolute for a probability, and otherwise relative. Rows that share a time go together."""
    predictor = recsys.load(options.run, device="cpu")
    schema = predictor.encoder.schema
    table = pyarrow.parquet.read_table(options.input).sort_by(schema.time)
    outputs = predictor.outputs(table, {}, Overlap(predictor.encoder.seen_rows, schema))
    expected = np.concatenate([predictor.model.tasks.predict(each) for each, _ in outputs]).reshape(
        len(table), -1
    )
    rows, (part, parts), served = table.to_pylist(), options.part, []
    start, stop = (len(rows) * at // parts for at in (part - 1, part))
    with new_state(options, kind) as (state, _, _), Server(options.run, state=state) as server:
        connection = server.connect()
        for first in range(0, start, 1000):
            call(connection, "/events", {"rows": rows[first : min(first + 1000, start)]})
        for _, alike in groupby(rows[start:stop], lambda row: row[schema.time]):
            body = {"rows": list(alike)}
            served.append(
                np.transpose(list(json.loads(call(connection, "/predict", body))["predictions"].values()))
            )
            call(connection, "/events", body)
    errors = np.abs(np.concatenate(served) - expected[start:stop]) / np.maximum(
        np.abs(expected[start:stop]), 1
    )
    yield {"case": f"{stop - start:,} rows"}, {"error": float(errors.max())}


def measure(options: Options, folder: Path) -> Iterator[Result]:
    model = cache(partial(fit_model, options, folder))
    of_stores = {"speed": speed, "writes": writes, "endurance": endurance, "crashes": crashes}
    for name in options.cases:
        for kind in [""] if name == "memory" else options.stores:
            if name in of_stores:
                results = of_stores[name](options, model, kind)
            else:
                results = memory(options, folder) if name == "memory" else replay(options, kind)
            yield from (({"workload": f"{name} {kind}".strip()} | case, figures) for case, figures in results)


def main(arguments: list[str] | None = None) -> list[Row]:
    parser = runner.Parser(__doc__, device=False)
    parser.add_choices(
        "--cases", ["speed", "writes", "memory", "endurance", "crashes", "replay"], ["speed", "writes"]
    )
    parser.add_choices("--stores", ["embedded", "valkey"])
    parser.add_argument("--valkey", default=".servers/bin/valkey-server", help="the program")
    sizes = {"rows": 100_000, "users": 10_000, "items": 100_000, "repeats": 200, "ids": 3_000_000}
    sizes |= {"batches": 3000, "events": 10_000_000, "state-mb": 200, "kills": 20, "workers": 2}
    for name, size in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=size, help="default: %(default)s")
    parser.add_argument("--run", type=Path, help="to replay with: a model with dataset.lag_seconds")
    parser.add_argument("--input", type=Path, help="to replay: a Parquet file of its later rows")
    parser.add_argument("--part", nargs=2, type=int, default=[1, 1], help="replay only one of so many")
    options = parser.parse_args(arguments)
    if "replay" in options.cases and None in (options.run, options.input):
        parser.error("replay needs --run and --input")
    with TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        return runner.report(measure(options, Path(folder)), options)


if __name__ == "__main__":
    main()
