import io
import tarfile
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from recsys.data import DataError, DatasetConfig, criteo_sample, download, prepare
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


class Hub(BaseHTTPRequestHandler):
    """Redirects to a storage address, as the real hub does."""

    def do_GET(self):
        server = self.server
        server.requests.append(self.path)
        if server.behaviour == "silent":
            server.finished.wait()
        elif server.behaviour == "forbidden":
            self.send_error(403)
        elif self.path != "/storage":
            self.send_response(302)
            self.send_header("Location", "/storage")
            self.end_headers()
        else:
            body = {"web page": b"<html>", "short rows": archive(ROWS[:-9])}.get(
                server.behaviour, archive(ROWS)
            )
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[:100] if server.behaviour in ("cut", "stalled") else body)
            if server.behaviour == "stalled":
                server.finished.wait()

    def log_message(self, *args):
        """Keeps the test's output clean."""


@pytest.fixture
def hub(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.behaviour, server.requests, server.finished = "working", [], threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(criteo_sample, "ROWS_FILE_BYTES", len(ROWS))
        yield server
        server.finished.set()
        server.shutdown()


def test_the_sample_is_downloaded_once(hub, capsys, monkeypatch):
    data = prepare(CONFIG)
    assert (data.source, data.notice) == ("hf://datasets/Recommenders/criteo/dac_sample.tar.gz", None)
    assert len(data.train) == 40
    output = capsys.readouterr().err
    assert "100%" in output
    assert "non-commercial" in output
    assert prepare(replace(CONFIG, seed=1)).source == data.source
    assert hub.requests == ["/datasets/Recommenders/criteo/resolve/main/dac_sample.tar.gz", "/storage"]
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert prepare(CONFIG).source == data.source


@pytest.mark.parametrize(
    ("behaviour", "cause"),
    [
        ("forbidden", "403"),
        ("silent", "silent"),
        ("stalled", "silent"),
        ("cut", "broke off after 100 "),
        ("web page", "not a readable archive"),
    ],
)
def test_generated_rows_stand_in_until_the_hub_works(hub, monkeypatch, behaviour, cause):
    hub.behaviour = behaviour
    with monkeypatch.context() as patch:
        if cause == "silent":
            patch.setattr(download, "SILENCE_SECONDS", 0.2)
        data = prepare(CONFIG)
        with pytest.raises(DataError, match=rf"{cause}.*dataset\.allow_synthetic"):
            prepare(replace(CONFIG, allow_synthetic=False))
    assert (data.source, len(data.train)) == ("synthetic", 24)
    assert all(part in data.notice for part in ("SYNTHETIC", cause, "dataset.path="))
    hub.behaviour = "working"
    assert len(prepare(CONFIG).train) == 40


def test_a_refused_connection(hub):
    hub.shutdown()
    hub.server_close()
    assert "refused" in prepare(CONFIG).notice


def test_offline_makes_no_request(hub, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "true")
    assert "HF_HUB_OFFLINE" in prepare(CONFIG).notice
    assert hub.requests == []


def test_a_sample_of_the_wrong_size_is_an_error_and_is_not_kept(hub, tmp_path):
    hub.behaviour = "short rows"
    with pytest.raises(DataError, match=f"not the published {len(ROWS):,}"):
        prepare(CONFIG)
    assert not list(tmp_path.rglob("dac_sample*"))
