"""Fetch a file of a public dataset on the Hugging Face hub, giving up quickly when it is out of reach.

`huggingface_hub` retries with back-off and lets the environment stretch its timeouts, which would keep
a machine with no network waiting for minutes.
"""

import os
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from http.client import HTTPException, HTTPResponse
from pathlib import Path
from urllib.request import urlopen

from tqdm import tqdm

from recsys.data.errors import DataError

SILENCE_SECONDS = 5.0
_BLOCK_BYTES = 1 << 16


class HubUnavailableError(DataError):
    """The hub is switched off, refuses, or does not answer."""


def file_url(repository: str, filename: str) -> str:
    endpoint = os.environ.get("HF_ENDPOINT") or "https://huggingface.co"
    return f"{endpoint.rstrip('/')}/datasets/{repository}/resolve/main/{filename}"


def download(url: str, target: Path) -> None:
    if os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE"):
        raise HubUnavailableError("HF_HUB_OFFLINE is set")
    with target.open("wb") as file:
        file.writelines(_receive(url, target.name))


def _receive(url: str, title: str) -> Iterator[bytes]:
    """A generator, so that a full disk in the caller is not taken for a network failure."""
    try:
        with _connect(url) as response:
            size, received = response.length, 0
            with tqdm(desc=f"Downloading {title}", total=size, unit="B", unit_scale=True) as progress:
                while block := response.read(_BLOCK_BYTES):
                    received += len(block)
                    progress.update(len(block))
                    yield block
    except TimeoutError as error:
        raise HubUnavailableError(f"the hub was silent for {SILENCE_SECONDS:g} s") from error
    except (OSError, HTTPException, ValueError) as error:
        raise HubUnavailableError(str(error)) from error
    if size is not None and received != size:
        raise HubUnavailableError(f"the download broke off after {received:,} of {size:,} bytes")


def _connect(url: str) -> HTTPResponse:
    """Waits on a thread, as a socket's timeout leaves out name resolution and restarts for each address."""
    response: Future[HTTPResponse] = Future()

    def request() -> None:
        try:
            response.set_result(urlopen(url, timeout=SILENCE_SECONDS))
        except Exception as error:
            response.set_exception(error)

    threading.Thread(target=request, daemon=True).start()
    return response.result(SILENCE_SECONDS)
