import pytest

from tests.inference.ranker import export_ranker
from tests.inference.shop import run_command, train_shop


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    return train_shop(tmp_path_factory.mktemp("shop"))


@pytest.fixture(scope="session")
def exported(run):
    """What the export prints when it is given no argument."""
    outcome = run_command("quantize_export", run.parents[1])
    assert outcome.status == 0, outcome.err
    return outcome.out


@pytest.fixture(scope="session")
def artifact(run, exported):
    return run / "export_8bit"


@pytest.fixture(scope="session")
def ranker_artifact(tmp_path_factory):
    return export_ranker(tmp_path_factory.mktemp("ranker"))
