"""The command: its settings, its processes and their ends."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import pytest
from filelock import FileLock

from tests.inference.shop import run_command
from tests.serving.servers import ROW, Client, read, score_of, wait_for, with_bias

ROOT = Path(__file__).parents[2]
needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@contextmanager
def two_workers(folder, temporary):
    """The supervisor's process, and a client. Both workers have loaded the model."""
    keys = [f"run={folder}", "port=0", "workers=2", "device=cpu", "poll_seconds=0.1"]
    variables = os.environ | {
        "RECSYS_SERVE_TOKEN": "s3cret",
        "TMPDIR": str(temporary),
        "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]),
    }
    options = {"cwd": ROOT, "env": variables, "stdout": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen([sys.executable, "scripts/serve.py", *keys], text=True, **options) as server:
        try:
            address = next(line for line in server.stdout if line.startswith("Address:"))
            client = Client(int(re.search(r"http://127\.0\.0\.1:(\d+)", address)[1]), "s3cret")

            def answers():
                with suppress(ConnectionError):
                    return client.call("/v2/health/ready")[0] == 200

            wait_for(lambda: len(mapped(server)) == 2 and answers())
            yield server, client
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)


def mapped(server):
    """The last file of its model that each worker maps, by its process id."""
    found = {}
    for pid in Path(f"/proc/{server.pid}/task/{server.pid}/children").read_text().split():
        with suppress(OSError):
            found[int(pid)] = re.search(r"\S+indexes.safetensors", Path(f"/proc/{pid}/maps").read_text())
    return {pid: paths[0] for pid, paths in found.items() if paths}


def is_running(pid):
    with suppress(OSError):
        return "zombie" not in Path(f"/proc/{pid}/status").read_text()
    return False


@needs_proc
def test_workers_share_one_copy_and_finish_their_requests_on_sigterm(artifact, tmp_path):
    for name in ("killed", "running"):
        (tmp_path / f"recsys-serve-{name}").mkdir()
        (tmp_path / f"recsys-serve-{name}/in-use").touch()
    with (
        FileLock(tmp_path / "recsys-serve-running/in-use"),
        two_workers(artifact, tmp_path) as (server, client),
    ):
        maps = (Path(f"/proc/{pid}/maps").read_text() for pid in mapped(server))
        first, second = ({*re.findall(r"\S+\.safetensors", text)} for text in maps)
        assert first == second
        assert {Path(path).stem for path in first} == {"weights", "encoder", "indexes"}
        for _ in range(20):
            assert client.predict([ROW])["predictions"]["probability"] == [score_of(artifact)]
        assert client.metric("recsys_requests_total", status="200") == 20
        assert Client(client.port).call("/predict", {"rows": [ROW]})[0] == 401
        body = json.dumps({"rows": [ROW]}).encode()
        in_flight, idle = client.begin(body, 5), client.connect()
        idle.request("GET", "/v2/health/live")
        read(idle)
        server.send_signal(signal.SIGTERM)
        assert idle.sock.recv(1) == b""  # The workers have begun to stop.
        in_flight.send(body[5:])
        assert read(in_flight)[0] == 200
        assert server.wait(60) == 0
    assert [path.name for path in tmp_path.glob("recsys-serve-*")] == ["recsys-serve-running"]


@needs_proc
def test_the_server_outlasts_its_temporary_folder_and_a_worker_but_not_its_supervisor(artifact, tmp_path):
    live, new = shutil.copytree(artifact, tmp_path / "live"), with_bias(artifact, tmp_path / "new", 1)
    with two_workers(live, tmp_path) as (server, client):
        (killed, old), (kept, _) = mapped(server).items()
        next(tmp_path.glob("recsys-serve-*")).rename(tmp_path / "cleaned")
        wait_for(lambda: len(list(tmp_path.glob("recsys-serve-*/counter_*"))) == 2)
        shutil.copytree(new, live, dirs_exist_ok=True)
        wait_for(lambda: client.metric("recsys_reloads_total", outcome="switched") == 2)
        os.kill(killed, signal.SIGKILL)
        wait_for(lambda: len(mapped(server).keys() - {killed}) == 2)
        workers = mapped(server)
        assert kept in workers
        assert old not in workers.values()
        assert client.predict([ROW])["predictions"]["probability"] == [score_of(new)]
        server.kill()
        wait_for(lambda: not any(map(is_running, workers)))
    assert not list(tmp_path.glob("recsys-serve-*"))


@pytest.mark.parametrize("end", ["os._exit(0)", "os.kill(os.getpid(), 9)"])
def test_it_fails_if_every_worker_does(artifact, tmp_path, end):
    (tmp_path / "sitecustomize.py").write_text(
        f"import os, sys\nif '--multiprocessing-fork' in sys.argv: {end}"
    )
    with mock.patch.dict(os.environ, PYTHONPATH=str(tmp_path)):
        outcome = run_command("serve", tmp_path, f"run={artifact}", "port=0", "workers=2")
    assert outcome.status == 1
    assert "error: 2 workers in a row ended before they could answer" in outcome.err


@pytest.mark.parametrize("host", ["0.0.0.0", "0", "'::'", "192.0.2.1"])
def test_beyond_loopback_it_needs_a_token_or_auth_none(artifact, tmp_path, monkeypatch, host):
    def error(*arguments):
        with mock.patch("socket.create_server", side_effect=OSError("it would listen")):
            return run_command("serve", tmp_path, f"run={artifact}", f"host={host}", *arguments).err

    monkeypatch.delenv("RECSYS_SERVE_TOKEN", raising=False)
    assert re.search("set RECSYS_SERVE_TOKEN .* auth=none", error())
    assert "it would listen" in error("auth=none")
    assert "it would listen" in error("host=localhost")
    monkeypatch.setenv("RECSYS_SERVE_TOKEN", "s3cret")
    assert "it would listen" in error()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run=."], "give the folder of an artifact or of a finished run"),
        (["host=''"], "host must be an address"),
        (["auth=off"], "auth must be one of token, none"),
        (["workers=0"], "workers must be a positive number"),
        (["port={taken}"], "cannot listen on host=127.0.0.1"),
    ],
)
def test_a_mistake_gets_one_line(client, artifact, tmp_path, arguments, message):
    filled = (argument.format(taken=client.port) for argument in arguments)
    outcome = run_command("serve", tmp_path, f"run={artifact}", "port=0", *filled)
    assert (outcome.status, outcome.err.count("\n")) == (1, 1)
    assert message in outcome.err
