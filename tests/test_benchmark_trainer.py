from importlib import import_module
from pathlib import Path

import pytest
import torch


@pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU it would compile three towers")
@pytest.mark.parametrize("name", ["kaggle", "onehot", "multihot"])
def test_the_trainer_is_timed_on_the_tower_of_the_step_benchmark(name, monkeypatch, tmp_path, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "scripts")
    script = import_module("benchmark_trainer")
    workload = script.MAIN[name].capped(50, 4)
    model, tower = script.Request.of({"model": script.MODELS[name]}).from_scratch().model, workload.tower
    assert ((*model.bottom_mlp, model.embedding_dim), tuple(model.top_mlp)) == (tower.bottom, tower.top)
    assert (model.cross_layers, model.cross_rank or 0) == (tower.cross_layers, tower.cross_rank)

    script.measure(name, workload, tmp_path, rows=32, epochs=1)
    printed = capsys.readouterr().out
    assert f"32 rows in batches of 4; 26 tables of {sum(workload.rows):,} rows" in printed
    assert "epoch 1: " in printed
