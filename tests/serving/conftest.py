import pytest

from recsys.inference import load
from tests.inference.fixtures import artifact, exported, run  # noqa: F401
from tests.serving.servers import serving


@pytest.fixture(scope="session")
def predictor(artifact):  # noqa: F811
    return load(artifact)


@pytest.fixture(scope="session")
def client(artifact):  # noqa: F811
    with serving(artifact, max_body_bytes=200_000, max_rows=600, max_list_length=20) as client:
        yield client
