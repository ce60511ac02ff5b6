import hashlib
import io
import json
import tarfile
import threading
import time
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import pytest
from huggingface_hub import close_session, constants, file_download, hf_hub_download

from recsys.data import DataError, DatasetConfig, prepare
from recsys.data.sources import hub as hub_module
from tests.data.click_log import LOG, as_csv, custom
from tests.data.criteo_rows import as_text, make_rows

ROWS = as_text(make_rows(50)).encode()
CONFIG = DatasetConfig(synthetic_rows=30)


def archive(rows):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        for name, content in {
            "readme.txt": b"About",
            "license.txt": b"Terms",
            "dac_sample.txt": rows,
        }.items():
            member = tarfile.TarInfo(f"./{name}")
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


SAMPLES = {"web page": b"<html>", "short rows": archive(ROWS[:-9]), "whole": archive(ROWS)}
COMMITS = {"main": "a" * 40, "v1": "b" * 40}
REVISIONS = {"a" * 40: as_csv().encode(), "b" * 40: as_csv(LOG[:20]).encode()}


class Hub(BaseHTTPRequestHandler):
    """Serves Criteo's sample by way of a redirect, as the real hub does, and `someone/clicks`."""

    def do_GET(self):
        server, path = self.server, self.path.partition("?")[0]
        server.requests.append(path)
        commit = next((own for name, own in COMMITS.items() if f"/{name}" in path or own in path), "c" * 40)
        if server.behaviour == "silent":
            server.finished.wait()
        elif server.behaviour == "forbidden":
            self.send_error(403)
        elif "/tree/" in path:
            entry = {"type": "file", "size": len(REVISIONS[commit]), "oid": commit}
            self.answer(json.dumps([entry | {"path": name} for name in server.files]).encode(), commit)
        elif path.startswith("/api/"):
            info = {"id": "someone/clicks", "sha": commit, "siblings": [{"rfilename": "rows.csv"}]}
            self.answer(json.dumps(info).encode(), commit)
        elif "someone/clicks" in path:
            self.answer(REVISIONS[commit], commit)
        elif path.startswith("/storage"):
            self.answer(SAMPLES.get(server.behaviour, SAMPLES["whole"]), commit)
        else:
            time.sleep(server.delay)
            self.send_response(302)
            self.send_header("Location", "/storage" if path.startswith("/mirror") else "/mirror")
            self.end_headers()

    def do_HEAD(self):
        self.do_GET()

    def answer(self, body, commit):
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha256(self.path.encode() + body).hexdigest())
        self.send_header("X-Repo-Commit", commit)
        self.end_headers()
        is_cut = self.server.behaviour == "cut" or self.path.endswith(f"/{self.server.cut_file}")
        if self.command == "GET" and not is_cut:
            self.wfile.write(body)

    def log_message(self, *args):
        """Keeps the test's output clean."""


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.behaviour, server.requests, server.finished, server.delay = "working", [], threading.Event(), 0
        server.files, server.cut_file = ["rows.csv"], None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        # The library reads its environment once, when it is imported.
        endpoint = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "default"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(file_download, "time", mock.Mock(wraps=time, sleep=mock.Mock()))
        monkeypatch.setattr(hub_module, "SAMPLE_BYTES", len(ROWS))
        close_session()
        yield server
        server.finished.set()
        server.shutdown()


def test_the_sample_is_downloaded_once(hub, capsys, tmp_path):
    data = prepare(CONFIG)
    assert (data.source, data.notice) == ("hf://datasets/Recommenders/criteo/dac_sample.tar.gz", None)
    assert len(data.train) == 40
    assert "non-commercial" in capsys.readouterr().err
    assert hub.requests[0] == "/datasets/Recommenders/criteo/resolve/main/dac_sample.tar.gz"
    hub.requests.clear()
    assert prepare(replace(CONFIG, seed=1)).source == data.source
    assert (hub.requests, list(tmp_path.rglob("*.tar.gz"))) == ([], [])


def test_a_download_with_no_checksums_is_kept_until_a_new_one_replaces_it(hub, tmp_path):
    (entry := tmp_path / "cache/downloads/criteo_small").mkdir(parents=True)
    (entry / "dac_sample.txt").write_bytes(b"earlier")
    hub.behaviour, usual = "forbidden", hub.behaviour
    assert (prepare(CONFIG).source, (entry / "dac_sample.txt").read_bytes()) == ("synthetic", b"earlier")
    hub.behaviour = usual
    assert len(prepare(CONFIG).train) == 40


@pytest.mark.parametrize(
    ("behaviour", "cause"),
    [("forbidden", "403"), ("silent", "silent"), ("cut", "closed"), ("web page", "not a readable archive")],
)
def test_generated_rows_stand_in_until_the_hub_works(hub, monkeypatch, behaviour, cause):
    hub.behaviour = behaviour
    with monkeypatch.context() as patch:
        if cause == "silent":
            patch.setattr(hub_module, "SILENCE_SECONDS", 0.2)
        data = prepare(CONFIG)
        with pytest.raises(DataError, match=rf"{cause}.*dataset\.allow_synthetic"):
            prepare(replace(CONFIG, allow_synthetic=False))
    assert (data.source, len(data.train)) == ("synthetic", 24)
    assert all(part in data.notice for part in ("SYNTHETIC", cause, "dataset.path="))
    hub.behaviour = "working"
    assert len(prepare(CONFIG).train) == 40


def test_redirects_do_not_add_up_to_silence(hub, monkeypatch):
    monkeypatch.setattr(hub_module, "SILENCE_SECONDS", 0.55)
    hub.delay = 0.3
    assert prepare(CONFIG).notice is None


def test_a_refused_connection(hub):
    hub.shutdown()
    hub.server_close()
    assert "refused" in prepare(CONFIG).notice


def test_offline_makes_no_request(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE" in prepare(CONFIG).notice
    assert hub.requests == []


def test_a_sample_of_the_wrong_size_is_an_error_and_is_not_kept(hub, tmp_path):
    hub.behaviour = "short rows"
    with pytest.raises(DataError, match=f"the published {len(ROWS):,}"):
        prepare(CONFIG)
    assert not list(tmp_path.rglob("dac_sample*"))


@pytest.mark.parametrize("listed", [True, False])
@pytest.mark.parametrize("address", ["someone/clicks", "hf://datasets/someone/clicks/*.csv"])
def test_a_download_that_was_cut_off_is_refused_offline(hub, tmp_path, address, listed):
    """Another program may have fetched single files, which leaves no list of them all."""

    def offline(address=address):
        with mock.patch.object(constants, "HF_HUB_OFFLINE", True):
            return prepare(custom(address))

    hub.files, hub.cut_file = ["a.csv", "b.csv"], "b.csv"
    if listed:
        with pytest.raises(DataError, match="cannot be fetched"):
            prepare(custom(address))
    else:
        hf_hub_download("someone/clicks", "a.csv", repo_type="dataset")
    assert [path.name for path in tmp_path.glob("default/*/snapshots/*/*")] == ["a.csv"]
    with pytest.raises(DataError, match="incomplete"):
        offline()
    assert len(offline("hf://datasets/someone/clicks/a.csv").train) == 32
    hub.cut_file = None
    assert len(prepare(custom(address)).train) == len(offline().train) == 64


def test_a_revision_is_downloaded_into_the_given_cache(hub, tmp_path):
    assert len(prepare(custom("someone/clicks@v1", cache_dir=str(tmp_path / "own"))).train) == 16
    assert [path.parts[0] for path in (p.relative_to(tmp_path) for p in tmp_path.rglob("rows.csv"))] == [
        "own"
    ]
    assert len(prepare(custom("hf://datasets/someone/clicks/*.csv")).train) == 32
