import os
from pathlib import Path

import pytest

from recsys.data import prepare
from tests.data.click_log import as_csv, custom


@pytest.fixture(autouse=True)
def _private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RECSYS_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # Hundreds of tiny caches need not last.


def pytest_collection_modifyitems(items):
    """Tiny tables draw many warnings. The tests that are about them say so."""
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.filterwarnings("ignore::recsys.data.DataWarning"), append=False)


@pytest.fixture(scope="session")
def clean(tmp_path_factory):
    """The click log, prepared from a plain CSV."""
    folder = tmp_path_factory.mktemp("clean")
    return prepare(custom(folder / "clean.csv", as_csv(), cache_dir=str(folder)))


@pytest.fixture
def public_data():
    folder = os.environ.get("RECSYS_TEST_DATA")
    if not folder:
        pytest.skip("RECSYS_TEST_DATA does not name a folder of public data sets")
    return Path(folder)
