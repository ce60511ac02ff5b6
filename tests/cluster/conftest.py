import os
import secrets

import pytest

from recsys import urls
from tests.cluster.stores import Minio, client_of


@pytest.fixture(scope="session")
def _minio(tmp_path_factory):
    pytest.importorskip("s3fs")
    server = Minio(tmp_path_factory.mktemp("minio"))
    with client_of(server.port):
        urls._file_system("s3", os.getpid()).mkdir("team")
    yield server
    server.kill()


@pytest.fixture(scope="module")
def minio(_minio):
    with client_of(_minio.port):
        yield _minio


@pytest.fixture
def store(minio):
    """An empty folder in it."""
    return urls.Url("s3://team", secrets.token_hex(4))
