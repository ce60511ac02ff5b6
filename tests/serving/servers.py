"""The server on a thread of this process, on loopback, and a plain HTTP client for it."""

import http.client
import json
import shutil
import socket
import threading
import time
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import safetensors.torch
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from recsys.config.commands import ServeSettings
from recsys.inference import load
from recsys.models.stored import ARTIFACT
from recsys.serving.server import configure, prepare

ROW = {"user": "u0", "item": 3, "price": 2.0, "tags": ["tag1"], "history": [1, 2], "recency": [0.5, 3]}


class Client:
    def __init__(self, port, token=None):
        self.port, self.headers = port, {"Authorization": f"Bearer {token}"} if token else {}

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)

    def call(self, path, body=None, headers=None):
        """The status and the answer. A dict is sent as JSON."""
        body = json.dumps(body) if isinstance(body, dict) else body
        with closing(self.connect()) as connection:
            connection.request("GET" if body is None else "POST", path, body, self.headers | (headers or {}))
            return read(connection)

    def begin(self, body, sent):
        """A connection that has sent only the first bytes of a request to /predict."""
        connection = self.connect()
        connection.request("POST", "/predict", body[:sent], self.headers | {"Content-Length": str(len(body))})
        return connection

    def predict(self, rows, **more):
        status, answer = self.call("/predict", {"rows": rows, **more})
        assert status == 200, answer
        return answer

    def metric(self, name, **labels):
        samples = (
            sample
            for family in text_string_to_metric_families(self.call("/metrics")[1])
            for sample in family.samples
        )
        return sum(sample.value for sample in samples if sample.name == name and sample.labels == labels)


def read(connection):
    response = connection.getresponse()
    content = response.read().decode()
    return response.status, json.loads(content) if "json" in response.getheader("content-type") else content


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
    return pytest.approx(load(folder)({name: [value] for name, value in ROW.items()}).item(), abs=1e-6)


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def serving(folder, token=None, **keys):
    settings = ServeSettings(**keys)
    with TemporaryDirectory() as scratch, socket.create_server(("127.0.0.1", 0)) as listener:
        prepare(folder, Path(scratch), settings)
        server = uvicorn.Server(configure(folder, Path(scratch), settings, token))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            wait_for(lambda: server.started or not thread.is_alive())
            yield Client(listener.getsockname()[1], token)
        finally:
            server.should_exit = True
            thread.join()
