import pytest

from recsys.training.run_folder import RunFolder


def test_runs_that_start_together_get_their_own_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs = [RunFolder.create(None, f"seed: {seed}") for seed in range(3)]
    assert [run.config.read_text() for run in runs] == ["seed: 0", "seed: 1", "seed: 2"]
    assert {run.path.parent.name for run in runs} == {"outputs"}


def test_an_empty_folder_is_claimed_once(tmp_path):
    run = RunFolder.create(tmp_path, "first")
    for taken in (tmp_path, run.config):
        with pytest.raises(FileExistsError, match="never overwrites"):
            RunFolder.create(taken, "second")
    assert run.config.read_text() == "first"
