import shutil
from unittest.mock import Mock

import numpy as np
import pytest

from tests.docs.pages import PAGES, ROOT, blocks
from tests.docs.reader import Reader, write_files

QUICKSTART = ROOT / "docs/quickstart.md"
# What a block may need, and the test that runs it or does as it does.
NEEDS = {
    "accelerate": "tests/optim/test_frameworks.py",
    "lightning": "tests/optim/test_frameworks.py",
    "torchrec": "tests/layers/adapters/test_torchrec.py",
    "onnx": "tests/inference/test_requests.py",
    "compiler": "tests/export/test_program.py",
    "gpu": "tests/layers/sharded/test_router.py",
    "faiss": "tests/retrieval/test_recommending.py",
    "store": "tests/cluster/test_ray.py",
    "download": None,
}
pytestmark = pytest.mark.filterwarnings("ignore::recsys.data.DataWarning")


def follow(page, folder):
    with Reader(folder) as reader:
        for block in blocks(page):
            reader.follow(block)
    return reader


@pytest.fixture(scope="module")
def quickstart(tmp_path_factory):
    """The folder after the quickstart, from which the other pages go on."""
    folder = tmp_path_factory.mktemp("quickstart")
    write_files(folder)
    follow(QUICKSTART, folder)
    return folder


def test_the_quickstart_leads_from_a_csv_to_predictions(quickstart):
    sample = next(block.code for block in blocks(QUICKSTART) if block.language == "csv")
    assert sample.split()[0] == (quickstart / "clicks.csv").read_text().split()[0]
    shoes, hat = np.genfromtxt(quickstart / "predictions.csv", names=True)["probability"]
    assert hat < 0.5 < shoes
    assert (quickstart / "run/summary.png").is_file()


@pytest.mark.parametrize("page", [page for page in PAGES if page != QUICKSTART], ids=lambda page: page.stem)
def test_the_examples_run(page, quickstart, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("recsys.api.fitting.write_summary_plot", Mock())  # It takes longer than these runs.
    reader = follow(page, shutil.copytree(quickstart, tmp_path / "reader"))
    if page.stem == "serving":
        assert reader.answers[0]["predictions"]["probability"][0] > 0.5
    if page.stem == "live":
        assert (len(reader.answers[2]["items"]), reader.answers[3]) == (3, {"erased": 1})
    if page.stem == "python":
        assert "test AUC 0." in capsys.readouterr().out
        assert len(reader.names["run"].metrics["epochs"]) == 1


def test_every_block_is_seen_and_says_what_it_is():
    for page in PAGES:
        assert page.read_text().count("```") == 2 * len(blocks(page)), page
        for language, needs, code in blocks(page):
            assert language in ("python", "sh", "text", "csv", "json"), code
            assert needs in ("", *NEEDS), code
    assert all((ROOT / test).is_file() for test in NEEDS.values() if test)
