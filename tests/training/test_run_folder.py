import pytest

from recsys.training.run_folder import held_run, new_run


def create(path, config):
    with new_run(path) as run:
        run.config.write_text(config)
    return run


def test_runs_that_start_together_get_their_own_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs = [create(None, f"seed: {seed}") for seed in range(3)]
    assert [run.config.read_text() for run in runs] == ["seed: 0", "seed: 1", "seed: 2"]
    assert {run.path.parent.name for run in runs} == {"outputs"}


def test_an_empty_folder_is_claimed_once(tmp_path):
    run = create(tmp_path, "first")
    for taken in (tmp_path, run.config):
        with pytest.raises(FileExistsError, match="never overwrites"):
            create(taken, "second")
    assert run.config.read_text() == "first"


def test_a_folder_has_one_holder_at_a_time(tmp_path):
    with new_run(tmp_path):
        for hold in (new_run, held_run):
            with pytest.raises(FileExistsError, match="another process"), hold(tmp_path):
                pass
    assert create(tmp_path, "later").config.read_text() == "later"
