import json
import logging
import os
import re
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from threading import Event

import pytest
import safetensors.torch

from recsys.inference import load
from recsys.models.stored import ARTIFACT
from tests.inference.serving.servers import ROW, Client, read, serving, wait_for
from tests.inference.shop import run_command

ROOT = Path(__file__).parents[3]


def with_bias(artifact, folder, bias, name="tower.head.bias"):
    """Another whole artifact."""
    manifest = ARTIFACT.read(shutil.copytree(artifact, folder))
    weights = safetensors.torch.load_file(artifact / "weights.safetensors")
    weights[name] = weights[name] + bias
    safetensors.torch.save_file(weights, folder / "weights.safetensors")
    (folder / ARTIFACT.manifest).unlink()
    ARTIFACT.write(folder, manifest)
    return folder


def score_of(folder):
    """Its last digit depends on which requests happen to share a batch."""
    return pytest.approx(load(folder)({name: [own] for name, own in ROW.items()}).item(), abs=1e-6)


def test_the_old_model_answers_until_a_new_one_is_whole(artifact, run, tmp_path, caplog, monkeypatch):
    live, new = shutil.copytree(artifact, tmp_path / "live"), with_bias(artifact, tmp_path / "new", 1)
    weights, done = (new / "weights.safetensors").read_bytes(), Event()
    with serving(live, poll_seconds=0.02) as client, ThreadPoolExecutor() as pool:
        # Polling the captured stderr instead would lose a line that arrives as it is emptied.
        monkeypatch.setattr(logging.getLogger("recsys.serving.reloading"), "handlers", [caplog.handler])
        served = {}

        def ask():
            answer = client.predict([ROW])
            return answer["model"], *answer["predictions"]["probability"]

        def keep_asking():
            answers = set()
            while not done.wait(0.005):
                answers.add(ask())
            return answers

        def is_refused(cause):
            model, score = list(served.items())[-1]
            wait_for(lambda: re.search(f"keeping model {model}: .*{cause}", caplog.text))
            assert ask() == (model, score)

        def is_switched_to(folder):
            wait_for(lambda: ask()[0] not in served)
            model, score = ask()
            assert score == score_of(folder)
            assert score not in served.values()  # Or one model could answer for another unseen.
            served[model] = score_of(folder)

        asking = pool.submit(keep_asking)
        try:
            is_switched_to(artifact)
            (live / "weights.safetensors").unlink()
            shutil.copytree(new, live, ignore=shutil.ignore_patterns("weights.*"), dirs_exist_ok=True)
            is_refused("weights.safetensors")
            (live / "weights.safetensors").write_bytes(weights[: len(weights) // 2])
            is_refused(f"{live} is damaged: weights.safetensors has {len(weights) // 2:,} bytes")
            (live / "weights.safetensors").write_bytes(weights)
            is_switched_to(new)
            shutil.copytree(with_bias(artifact, tmp_path / "nan", float("nan")), live, dirs_exist_ok=True)
            is_refused("predicts NaN")
            shutil.rmtree(live)
            live.symlink_to(run)
            is_switched_to(run)
        finally:
            done.set()
        assert asking.result()
        assert [(model, score) for model, score in asking.result() if score != served[model]] == []
        wait_for(lambda: client.metric("recsys_reloads_total", outcome="switched") == 2)
        assert client.metric("recsys_model_info", model=list(served)[-1]) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_workers_share_one_copy_and_finish_their_requests_on_sigterm(artifact, tmp_path):
    command = [sys.executable, "scripts/serve.py", f"run={artifact}", "port=0", "workers=2", "device=cpu"]
    variables = os.environ | {
        "RECSYS_SERVE_TOKEN": "s3cret",
        "TMPDIR": str(tmp_path),
        "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]),
    }
    with subprocess.Popen(command, cwd=ROOT, env=variables, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = next(line for line in server.stdout if line.startswith("Address:"))
            client = Client(int(re.search(r"http://127\.0\.0\.1:(\d+)", address)[1]), "s3cret")

            def mapped():
                children = Path(f"/proc/{server.pid}/task/{server.pid}/children").read_text().split()
                found = (
                    re.search(r"\S+weights.safetensors", Path(f"/proc/{pid}/maps").read_text())
                    for pid in children
                )
                return [own[0] for own in found if own]

            def answers():
                with suppress(ConnectionError):
                    return client.call("/v2/health/ready")[0] == 200

            wait_for(lambda: len(mapped()) == 2 and answers())
            assert len(set(mapped())) == 1
            for _ in range(20):
                assert client.predict([ROW])["predictions"]["probability"] == [score_of(artifact)]
            assert client.metric("recsys_requests_total", status="200") == 20
            assert Client(client.port).call("/predict", {"rows": [ROW]})[0] == 401
            body = json.dumps({"rows": [ROW]}).encode()
            in_hand, idle = client.begin(body, 5), client.connect()
            idle.request("GET", "/v2/health/live")
            read(idle)
            server.send_signal(signal.SIGTERM)
            assert idle.sock.recv(1) == b""  # The workers have begun to stop.
            in_hand.send(body[5:])
            assert read(in_hand)[0] == 200
            assert server.wait(60) == 0
        finally:
            server.terminate()
    assert not list(tmp_path.glob("recsys-serve-*"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run=."], "give the folder of an artifact or of a finished run"),
        (["host=''"], "host must be an address"),
        (["workers=0"], "workers must be a positive number"),
        (["port={taken}"], "cannot listen on host=127.0.0.1"),
    ],
)
def test_a_mistake_gets_one_line(client, artifact, tmp_path, arguments, message):
    given = (own.format(taken=client.port) for own in arguments)
    outcome = run_command("serve", tmp_path, f"run={artifact}", "port=0", *given)
    assert (outcome.status, outcome.err.count("\n")) == (1, 1)
    assert message in outcome.err
