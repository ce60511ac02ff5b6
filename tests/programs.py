"""The servers that tests start, which `make test` installs in `.servers/`."""

import os
import shutil
import socket
from pathlib import Path

import pytest

_INSTALLED = Path(__file__).parents[1] / ".servers" / "bin"


def find_program(name):
    """Such as "minio" or "valkey-server". Without it, the test skips."""
    found = shutil.which(name, path=f"{_INSTALLED}{os.pathsep}{os.environ['PATH']}")
    return found or pytest.skip(f"needs {name}, which `make test` installs")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
