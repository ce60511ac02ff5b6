"""`cluster=ray`, on one cluster of two nodes with a cache each. All of it stays on loopback.

The nodes and the commands run a wheel that is installed outside the checkout.
"""

import io
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from types import SimpleNamespace
from unittest import mock
from urllib.request import urlopen

import numpy as np
import pandas as pd
import pytest

import recsys
from recsys import ConfigError, UserError, urls
from recsys.api.cluster import training
from recsys.api.cluster.session import connected
from recsys.api.run import Run
from recsys.config.composing import Request
from recsys.data import prepare
from recsys.data.cache import partition, preparation
from recsys.data.workers import Workers
from recsys.storage import list_files
from tests.cluster.stores import KEY, SECRET, client_of, proxied, put, wait_until
from tests.data.shop_log import ROWS, as_parquet, edited, saved
from tests.data.test_parts import RICH, SETTINGS, everything, in_small_parts
from tests.docs.pages import ROOT, blocks
from tests.programs import free_port
from tests.retrieval import logs
from tests.serving.servers import serving

pytestmark = [
    pytest.mark.cluster,
    pytest.mark.filterwarnings("ignore:the model was trained on", "ignore::DeprecationWarning"),
]
READ_BY_A_TASK = r"GET .*/log/.*parquet"  # The driver reads their footers first.
FRAME = pd.DataFrame(ROWS)
DAYS = {f"day={day}/0.parquet": as_parquet(ROWS[75 * day - 75 : 75 * day]) for day in range(1, 9)}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The folder of the package and its `bin`. pip builds the wheel from a copy, and fetches nothing."""
    sources, folder = tmp_path_factory.mktemp("sources"), tmp_path_factory.mktemp("installed")
    shutil.copytree(ROOT / "recsys", sources / "recsys", ignore=shutil.ignore_patterns("__pycache__"))
    for name in "pyproject.toml", "README.md":
        shutil.copy(ROOT / name, sources)
    options = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check", "--quiet"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *options, "--target", folder, sources], check=True
    )
    return folder


@pytest.fixture(scope="module")
def outside(installed, tmp_path_factory):
    """The requests that were meant for other machines. A proxy on loopback takes them instead."""
    requests = []

    class Sink(BaseHTTPRequestHandler):
        def answer(self):
            requests.append(self.path)
            self.send_error(404)

        do_GET = do_POST = do_PUT = do_CONNECT = answer

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Sink) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        sink, home = f"http://127.0.0.1:{server.server_port}", tmp_path_factory.mktemp("home")
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        variables = {
            **dict.fromkeys(["http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"], sink),
            "HOME": str(home),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": f"{sink}/report",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "GLOO_SOCKET_IFNAME": "lo",
            "PYTHONPATH": os.pathsep.join(filter(None, [str(installed), os.environ.get("PYTHONPATH")])),
            "PATH": f"{installed / 'bin'}{os.pathsep}{os.environ['PATH']}",
        }
        with mock.patch.dict(os.environ, variables):
            yield requests
        server.shutdown()


@pytest.fixture(scope="module")
def cluster(outside, minio, tmp_path_factory):
    """`cluster.before` sees each request to the store first."""
    found = SimpleNamespace(before=None, caches=[])
    pytest.importorskip("ray")
    from ray.cluster_utils import Cluster

    def add_node():
        found.caches.append(tmp_path_factory.mktemp("node"))
        with mock.patch.dict(os.environ, RECSYS_CACHE_DIR=str(found.caches[-1])):
            found.node = nodes.add_node(node_ip_address="127.0.0.1", num_cpus=1, include_dashboard=False)

    def lose_node():
        """With its processes, which would outlive their raylet long enough to finish a checkpoint."""
        import psutil

        processes = psutil.Process(found.node.all_processes["raylet"][0].process.pid).children(recursive=True)
        nodes.remove_node(found.node, False)
        for process in processes:
            with suppress(psutil.Error):
                process.kill()

    with proxied(minio, lambda method, path: found.before and found.before(method, path)):
        nodes = Cluster()
        try:
            add_node()
            add_node()
            found.settings = {"name": "ray", "workers": 2, "address": nodes.address}
            found.add_node, found.lose_node = add_node, lose_node
            yield found
        finally:
            nodes.shutdown()


def descendants(title=""):
    import psutil  # Ray brings it.

    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            found += [process] * (title in " ".join(process.cmdline()) and process.status() != "zombie")
    return found


def workers():
    return descendants("ray::RayTrainWorker")


def kill_tasks():
    tasks = descendants("ray::_run")
    assert tasks
    for task in tasks:
        task.kill()


def fit(rows, **settings):
    trainer = {"epochs": 2, "batch_size": 64}
    return recsys.fit(rows, label="y", trainer=trainer, device="cpu", **{"verbose": False} | settings)


@contextmanager
def suffering(cluster, *losses):
    """Each is a request to the store and what is lost when it comes, in this order."""
    losses, has_lost_a_node, matching = list(losses), threading.Event(), threading.Lock()

    def before(method, path):
        with matching:  # Two requests that match one loss must not take the next one too.
            if not (losses and re.match(losses[0][0], f"{method} {path}")):
                return
            if losses[0][0] is READ_BY_A_TASK and not descendants("ray::_run"):
                return
            _, lose = losses.pop(0)
        lose()
        if lose is cluster.lose_node:
            has_lost_a_node.set()
        raise ConnectionError

    def run(work, *arguments, **settings):
        with ThreadPoolExecutor(1) as beside:  # Only the main thread can start a node.
            done = beside.submit(work, *arguments, **settings)
            while not done.done() or has_lost_a_node.is_set():
                if has_lost_a_node.wait(0.05):
                    has_lost_a_node.clear()
                    cluster.add_node()
        return done.result()

    cluster.before = before
    try:
        yield run
    finally:
        cluster.before = None
    assert not losses


def test_tasks_prepare_the_rows_though_one_is_killed(cluster, store, tmp_path, monkeypatch):
    in_small_parts(monkeypatch, 2)
    monkeypatch.setattr(partition, "CHUNK_ROWS", 32)
    files = {f"log/{at}.parquet": as_parquet(RICH[at : at + 100]) for at in range(0, len(RICH), 100)}
    put(store, files | {"items.csv": "item,brand\n" + "".join(f"{at},b{at % 3}\n" for at in range(18))})
    side_tables = {"items": {"path": str(store / "items.csv"), "key": "item"}}
    dataset = SETTINGS | {
        "name": "custom",
        "label": "y",
        "path": str(store / "log"),
        "side_tables": side_tables,
    }
    expected = everything(prepare(Request.of({"dataset": dataset}).from_scratch().dataset))

    dataset["cache_dir"] = str(store / "cache")
    settings = Request.of({"dataset": dataset, "cluster": cluster.settings}).from_scratch()
    monkeypatch.setenv("RECSYS_CACHE_DIR", str(tmp_path))
    with (
        suffering(cluster, (READ_BY_A_TASK, kill_tasks)),
        connected(settings.cluster, "cpu") as session,
    ):
        training._ingest(settings, session)
    assert not any(path.stat().st_size for path in tmp_path.rglob("*.records"))
    assert {name.split("/")[0] for name in list_files(store / "cache")} == {"encoded", "shards"}
    assert not [path for folder in cluster.caches for path in folder.glob("encoded/.share-*")]
    with mock.patch.object(preparation, "build_entry", side_effect=AssertionError):
        assert everything(prepare(settings.dataset)) == expected


def test_a_task_that_finds_its_file_gone_counts_as_lost_and_not_as_a_bad_cache(cluster, store, tmp_path):
    def scan(*arguments, **options):
        (workers,) = [each for each in (*arguments, *options.values()) if isinstance(each, Workers)]
        list(workers.map(os.stat, [str(tmp_path / "moved")], parts=1, size=0, owners=[0]))

    put(store, {"log/0.parquet": as_parquet(ROWS)})
    dataset = {"name": "custom", "label": "y", "path": str(store / "log"), "cache_dir": str(store / "cache")}
    settings = Request.of({"dataset": dataset, "cluster": cluster.settings}).from_scratch()
    with (
        mock.patch.object(preparation, "scan_log", scan),
        connected(settings.cluster, "cpu") as session,
        pytest.warns(UserWarning, match="the ranks will repeat it"),
    ):
        training._ingest(settings, session)


def test_workers_are_lost_in_ingest_in_training_and_in_a_checkpoint(cluster, store, tmp_path, capsys):
    expected = fit(saved(tmp_path / "log", DAYS), output_dir=tmp_path / "run")
    settings = {"cluster": cluster.settings, "checkpoint": {"every_steps": 3}, "verbose": True}
    settings |= {"output_dir": store / "run", "dataset": {"cache_dir": store / "cache"}}
    with (
        suffering(
            cluster,
            (READ_BY_A_TASK, cluster.lose_node),
            (r"HEAD .*/step-00000006$", cluster.lose_node),
            (r"PUT .*epoch-2/rank-1", lambda: workers()[0].kill()),
        ) as run_beside,
        pytest.warns(match="the ingest failed, so the ranks will repeat it"),
    ):
        run = run_beside(fit, put(store / "log", DAYS), **settings)
    assert re.findall(r"Resumes:.*step-0*(\d+)", capsys.readouterr().out) == ["3", "15"]
    assert np.allclose(run.predict(FRAME), expected.predict(FRAME), atol=1e-5)
    assert [epoch["epoch"] for epoch in run.metrics["epochs"]] == [1, 2]


def test_with_no_cache_in_the_store_each_node_keeps_its_own_shards(cluster, store, tmp_path):
    expected = fit(saved(tmp_path / "log", DAYS), output_dir=tmp_path / "run")
    before = {path for folder in cluster.caches for path in folder.glob("shards/*")}
    with suffering(cluster, (r"PUT .*epoch-2/rank-1", lambda: workers()[0].kill())) as run_beside:
        run = run_beside(fit, put(store / "log", DAYS), output_dir=store / "run", cluster=cluster.settings)
    assert np.allclose(run.predict(FRAME), expected.predict(FRAME), atol=1e-5)
    new = {path for folder in cluster.caches for path in folder.glob("shards/*")} - before
    assert len({path.parent for path in new}) == 2
    assert {name.split("/")[0] for name in list_files(store)} == {"log", "run"}
    assert recsys.load(run.export(output_dir=store / "model")).predict(FRAME).shape == (len(FRAME),)


def test_a_retriever_equals_the_local_one(cluster, store, tmp_path):
    expected = logs.fit(rows := logs.events(), tmp_path / "run")
    log, cache = put(store / "events.parquet", rows.to_parquet()), {"cache_dir": store / "cache"}
    run = logs.fit(log, store / "run", dataset=cache, cluster=cluster.settings)
    found, wanted = (recsys.load(each).recommend(["u1", "u2"]) for each in (run, expected))
    assert logs.lists(found) == logs.lists(wanted)
    assert np.allclose(found["score"], wanted["score"], atol=1e-4)

    items = recsys.load(artifact := run.export(output_dir=store / "model")).recommend(["u1"])["item"].tolist()
    put(store / "users.csv", "user\nu1\n")
    finished(f"recsys-recommend run={artifact} users={store}/users.csv output={store}/lists.parquet")
    assert pd.read_parquet(io.BytesIO((store / "lists.parquet").read_bytes()))["item"].tolist() == items
    with serving(artifact) as client:
        assert client.call("/recommend", '{"user": "u1", "k": 10}')[1]["items"] == items


def test_mistakes_reach_the_driver(cluster, minio, store, tmp_path):
    log = put(store / "a.parquet", as_parquet(edited(y=lambda at, row: 7 if at == 500 else row["y"])))
    with pytest.raises(ConfigError, match=r"cluster\.workers is 3, .* the cluster has 2"):
        fit(log, output_dir=store / "run", cluster=cluster.settings | {"workers": 3})
    with pytest.raises(UserError, match="the bucket 'no-such-bucket' does not exist"):
        fit("s3://no-such-bucket/log", cluster=cluster.settings)
    with client_of(minio.port, AWS_ACCESS_KEY_ID="wrong"), pytest.raises(UserError, match="the credentials"):
        fit(log, cluster=cluster.settings)
    with mock.patch.dict(sys.modules, ray=None), pytest.raises(ConfigError, match=r"its extra \[ray\]"):
        fit(log, cluster="ray")
    with pytest.raises(UserError, match="row 501: column 'y' holds"):
        fit(log, output_dir=tmp_path / "run", cluster=cluster.settings | {"workers": 1})
    assert list(tmp_path.iterdir()) == []
    with pytest.raises(UserError, match="row 501: column 'y' holds"):
        fit(log, output_dir=store / "run", dataset={"cache_dir": store / "cache"}, cluster=cluster.settings)
    assert list_files(store) == ["a.parquet"]


@contextmanager
def started(line, *more, **variables):
    command = [*shlex.split(line), *more]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=os.environ["HOME"], env=os.environ | variables, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def finished(line, *more, **variables):
    with started(line, *more, **variables) as process:
        output, _ = process.communicate(timeout=200)
    assert process.returncode == 0, output
    return output


def test_the_guide_after_a_killed_driver_and_ctrl_c(cluster, installed):
    urls._file_system("s3", os.getpid()).mkdir("logs")
    days = {
        name: pd.read_parquet(io.BytesIO(day)).rename(columns={"y": "clicked"}) for name, day in DAYS.items()
    }
    put(urls.Url("s3://logs/clicks"), {name: rows.to_parquet() for name, rows in days.items()})
    guide = next(iter(blocks(ROOT / "docs/cluster.md"))).code.replace("\\\n", "")
    train, export, predict, serve = guide.splitlines()
    assert finished(f"{sys.executable} -c 'import recsys; print(recsys.__file__)'").startswith(str(installed))
    on_ray = "cluster=ray", "cluster.workers=2", f"cluster.address={cluster.settings['address']}"
    run = urls.Url("s3://team/runs/7")

    def interrupted(number, written):
        def before(method, path):
            if method == "PUT" and written in path and next(puts) == 1:
                process.send_signal(number)

        cluster.before, puts = before, count()
        with started(
            train, *on_ray, f"resume={run}", "trainer.epochs=1000", "trainer.patience=null"
        ) as process:
            output, _ = process.communicate(timeout=200)
        wait_until(lambda: not (workers() or descendants("ray::_run") or descendants("ray::_Folder")), 30)
        return process.returncode, output

    assert interrupted(signal.SIGINT, "/cache/shards/")[0] == 130
    assert not list(cluster.caches[0].glob("encoded/.share-*"))
    assert interrupted(signal.SIGKILL, "/checkpoint.json")[0] == -signal.SIGKILL
    status, output = interrupted(signal.SIGINT, "/checkpoint.json")
    assert status == 130, output
    assert "Resumes:" in output
    assert "waiting up to 30 s" in output
    step = re.search(rf"stopped by SIGINT and saved as step-(\d+).*; continue with resume={run}", output)[1]
    cluster.before, epochs = None, int(step) // 2 + 1
    finished(f"recsys-train resume={run} trainer.epochs={epochs}")  # Without Ray, on the workers' shards.
    assert len(Run(run).metrics["epochs"]) == epochs

    assert "not measured" not in finished(export)
    predictor = recsys.load("s3://team/models/7")
    finished(predict.replace("day=8", "day=6..8"), *on_ray)
    written = pd.read_parquet(io.BytesIO(urls.Url("s3://team/scores/8.parquet").read_bytes()))
    assert np.allclose(written["probability"], predictor.predict(FRAME[375:]), atol=1e-6)

    def answer():
        assert server.poll() is None, server.stdout.read()
        with (
            suppress(OSError),
            urlopen(f"http://127.0.0.1:{port}/predict", json.dumps(request).encode()) as reply,
        ):
            return json.load(reply)

    port, request = free_port(), {"rows": FRAME[:3].drop(columns="y").to_dict("records")}
    with started(serve, f"port={port}") as server:
        assert np.allclose(wait_until(answer)["predictions"]["probability"], predictor.predict(FRAME[:3]))
        server.terminate()
        server.communicate(timeout=60)


def test_a_cluster_of_its_own_asks_no_other_machine_and_is_gone_afterwards(outside, minio, store, tmp_path):
    pytest.importorskip("ray")
    outside.clear()
    others, log = set(descendants()), put(store / "a.parquet", as_parquet())
    line = f"recsys-train dataset=custom dataset.path={log} dataset.label=y trainer.epochs=1 cluster=ray"
    # The keys are in the user's home, which Ray is not given.
    keys = f"[default]\naws_access_key_id={KEY}\naws_secret_access_key={SECRET}\n"
    variables = {"HOME": str(tmp_path), "AWS_SHARED_CREDENTIALS_FILE": "~/keys", "AWS_ACCESS_KEY_ID": ""}
    saved(tmp_path / "keys", keys)
    with started(line, f"output_dir={tmp_path / 'run'}", **variables) as process:
        wait_until(lambda: process.poll() is not None or workers())
        its_own = [
            found
            for found in set(descendants()) - others
            if process.pid in {at.pid for at in found.parents()}
        ]
        output, _ = process.communicate(timeout=200)
    assert process.returncode == 0, output
    assert Run(tmp_path / "run").metrics["test"]["rows"] == 60
    assert outside == []
    assert its_own
    wait_until(lambda: not any(found.is_running() and found.status() != "zombie" for found in its_own), 30)
