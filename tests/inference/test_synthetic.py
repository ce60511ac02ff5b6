"""A model of generated rows says so wherever it is used, and no other model does."""

import json

import pyarrow.parquet
import pytest

import recsys
from recsys.data import DataWarning, FeatureEncoder
from tests.data.criteo_rows import as_text, make_rows
from tests.inference.shop import run_command, shop_rows
from tests.serving.servers import serving

NOTICE = "trained on synthetic rows"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its run was to be on Criteo's sample, which cannot be downloaded."""
    folder = tmp_path_factory.mktemp("synthetic")
    small = ("dataset.synthetic_rows=200", "trainer.epochs=1", "model.embedding_dim=2", "model.top_mlp=[4]")
    keys = ("dataset=criteo_small", f"dataset.cache_dir={folder}", "output_dir=run", "device=cpu")
    assert run_command("train", folder, *keys, *small).status == 0
    (folder / "rows.tsv").write_text(as_text(make_rows(20)))
    return folder


def test_the_export_the_predictions_and_the_scores_say_so(folder, monkeypatch):
    monkeypatch.setattr("recsys.export.artifact.save_program", lambda *arguments: arguments[-1].touch())
    assert "synthetic, so the scores say nothing" in run_command("quantize_export", folder, "run=run").out
    with pytest.warns(DataWarning, match=NOTICE):
        recsys.Run(folder / "run").export(output_dir=folder / "artifact")
    for model in ("run", "artifact"):
        for command, output in (("predict", "p.parquet"), ("evaluate", "s.json")):
            outcome = run_command(command, folder, f"run={model}", "input=rows.tsv", f"output={output}")
            assert NOTICE in outcome.out, outcome.err
        assert json.loads((folder / "s.json").read_text())["data_source"] == "synthetic"
        assert pyarrow.parquet.read_schema(folder / "p.parquet").metadata == {b"data_source": b"synthetic"}
        with pytest.warns(DataWarning, match=NOTICE):
            recsys.load(folder / model)


def test_the_server_says_so_at_its_start_and_in_every_answer(folder, monkeypatch):
    row = dict.fromkeys(FeatureEncoder.load(folder / "run/model/encoder").schema.inputs)
    inputs = [{"name": name, "shape": [1], "datatype": "BYTES", "data": [None]} for name in row]
    with serving(folder / "run") as client:
        assert client.predict([row])["data_source"] == "synthetic"
        answer = client.call("/v2/models/recsys/infer", {"inputs": inputs})[1]
        assert answer["parameters"] == {"data_source": "synthetic"}
    monkeypatch.setattr("uvicorn.Server.run", lambda *_: None)
    assert NOTICE in run_command("serve", folder, "run=run", "port=0").out


def test_a_model_of_real_rows_does_not(artifact, tmp_path):
    pyarrow.parquet.write_table(shop_rows(20), tmp_path / "rows.parquet")
    for command in ("predict", "evaluate"):
        outcome = run_command(command, tmp_path, f"run={artifact}", "input=rows.parquet")
        assert (outcome.status, NOTICE in outcome.out + outcome.err) == (0, False)
    assert "data_source" not in recsys.evaluate(artifact, shop_rows(20))
