"""Models for the tests of export, inference and serving.

Each folder that imports a fixture gets its own instance, so a cache keeps it to one training in a session.
"""

from functools import cache

import pytest

from tests.inference.ranker import export_ranker
from tests.inference.shop import run_command, train_shop


@cache
def _train(folder):
    folder.mkdir()
    return train_shop(folder)


@cache
def _export(run):
    outcome = run_command("quantize_export", run.parents[1])
    assert outcome.status == 0, outcome.err
    return outcome.out


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    return _train(tmp_path_factory.getbasetemp() / "shop")


@pytest.fixture(scope="session")
def exported(run):
    """What the export prints when it has no argument."""
    return _export(run)


@pytest.fixture(scope="session")
def artifact(run, exported):
    return run / "export_8bit"


@pytest.fixture(scope="session")
def ranker_artifact(tmp_path_factory):
    return export_ranker(tmp_path_factory.mktemp("ranker"))
