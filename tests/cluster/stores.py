"""A real MinIO on loopback, and a proxy in front of it that counts requests or fails them."""

import http.client
import os
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

from recsys import urls
from tests.programs import find_program, free_port

KEY, SECRET = "test-key-id", "test-secret-value"


def wait_until(is_done, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := is_done()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return found


class Minio:
    def __init__(self, folder):
        self.folder, self.port, self._program = folder, free_port(), find_program("minio")
        self.start()

    def start(self):
        quiet = dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off")
        self._process = subprocess.Popen(
            [self._program, "server", self.folder / "data", "--address", f"127.0.0.1:{self.port}"],
            env={**quiet, "HOME": str(self.folder), "MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        wait_until(self._is_ready, 60)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def _is_ready(self):
        with suppress(OSError):
            (connection := http.client.HTTPConnection("127.0.0.1", self.port)).request(
                "GET", "/minio/health/cluster"
            )
            return connection.getresponse().status == 200


@contextmanager
def client_of(port, **changes):
    """Clients, in this process and in those that it starts, know no other address and no other keys."""
    variables = {
        name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "FSSPEC_"))
    }
    variables |= {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "BOTO_CONFIG": os.devnull,
        **dict.fromkeys(["no_proxy", "NO_PROXY"], "127.0.0.1,localhost"),
    }
    with mock.patch.dict(os.environ, variables | changes, clear=True):
        urls._file_system.cache_clear()
        try:
            yield
        finally:
            urls._file_system.cache_clear()


def _nothing(method, path):
    pass


@contextmanager
def proxied(minio, before=_nothing, after=_nothing, halfway=_nothing, **variables):
    """Yields each request's method, path and answer's size.

    The first two hooks may give a status to answer with. The third is called once half of a body has passed.
    """
    requests = []

    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def answer(self):
            body, headers, content = self.rfile.read(int(self.headers["Content-Length"] or 0)), {}, b""
            if not (status := before(self.command, self.path)):
                (store := http.client.HTTPConnection("127.0.0.1", minio.port)).request(
                    self.command, self.path, body[: len(body) // 2], dict(self.headers)
                )
                halfway(self.command, self.path)
                store.send(body[len(body) // 2 :])
                reply = store.getresponse()
                status, headers, content = reply.status, dict(reply.headers), reply.read()
                store.close()
                if lost := after(self.command, self.path):
                    status, headers, content = lost, {}, b""
            requests.append((self.command, self.path, len(content)))
            self.send_response_only(status)
            for name, value in ({"Content-Length": len(content)} | headers).items():
                if name != "Transfer-Encoding":
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *arguments: None  # The client then finds its connection closed.
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            with client_of(server.server_port, **variables):
                yield requests
        finally:
            server.shutdown()


def put(url, content):
    """An object, or those of a dict of them."""
    if isinstance(content, dict):
        for name, part in content.items():
            put(url / name, part)
    else:
        url.put(content if isinstance(content, bytes) else content.encode(), replace=True)
    return url
