import pytest

from tests.serving.state.stores import Embedded, Valkey


@pytest.fixture(params=[Embedded, Valkey], ids=["embedded", "valkey"])
def store(request, tmp_path):
    store = request.param(tmp_path / "state")
    yield store
    store.stop()
