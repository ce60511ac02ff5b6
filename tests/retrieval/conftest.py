from unittest import mock

import pytest

from tests.retrieval import logs


@pytest.fixture(autouse=True, scope="module")
def _no_plot():
    """It takes longer than these runs."""
    with mock.patch("recsys.api.fitting.write_summary_plot"):
        yield


@pytest.fixture
def fit(tmp_path, device):
    return lambda rows, name="run", **settings: logs.fit(rows, tmp_path / name, device=device, **settings)
