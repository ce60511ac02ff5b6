import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from recsys import JaggedBatch, TableSpec
from recsys.config.settings import TABLE_DTYPES
from recsys.models import Task, Tasks, load_model, stored
from recsys.models.description import ModelDescription
from recsys.storage import atomic_path

DESCRIPTION = ModelDescription(
    "dlrm",
    {"embedding_dim": 4, "bottom_mlp": [8], "top_mlp": [8], "dropout": 0.5},
    num_dense=2,
    tables=(
        TableSpec("user", num_embeddings=5, embedding_dim=4),
        TableSpec("item", num_embeddings=7, embedding_dim=4, features=("a", "b"), mode="mean", padding_idx=0),
    ),
)


def save(folder, description=DESCRIPTION, device="cpu", save_encoder=lambda path: path.mkdir()):
    model = description.build(device).eval()
    with atomic_path(folder, update=True) as draft:
        weights = model.state_dict()
        stored.write_model(
            draft, stored.MODEL, weights, description, data_source="", save_encoder=save_encoder
        )
    return model


@pytest.mark.parametrize("dtype", TABLE_DTYPES)
def test_a_loaded_model_gives_the_same_logits(tmp_path, device, dtype):
    description = replace(DESCRIPTION, table_dtype=dtype)
    model = save(tmp_path / "model", description, device)
    dense = torch.randn(2, 2, device=device)
    sparse = JaggedBatch.from_lists({"user": [[1], [4]], "a": [[6], []], "b": [[0, 2, 3], [5]]}).to(device)
    assert torch.equal(
        load_model(str(tmp_path / "model"), device=device)(dense, sparse), model(dense, sparse)
    )
    assert stored.map_model(tmp_path / "model", stored.MODEL)[1] == description
    weights = load_file(tmp_path / "model/weights.safetensors")
    assert {name for name in weights if name.startswith("tables.")} == {"tables.user", "tables.item"}
    assert weights["tables.item"].dtype == getattr(torch, dtype)


def test_loading_does_not_wait_for_the_device_on_which_another_thread_may_capture(tmp_path, monkeypatch):
    save(tmp_path / "model")
    awaited = []
    monkeypatch.setattr("recsys.layers.base.raise_before_reading", awaited.append)
    target = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("meta")
    model = load_model(tmp_path / "model", device=target)
    assert {weight.device for weight in model.parameters()} == {target}
    assert awaited == [torch.device("cpu")]


def test_whoever_may_read_the_description_may_read_the_weights(tmp_path):
    save(tmp_path / "model")
    description, weights = (tmp_path / "model" / name for name in ("model.json", "weights.safetensors"))
    assert weights.stat().st_mode == description.stat().st_mode


def test_a_failed_save_leaves_nothing(tmp_path):
    def full_disk(path):
        raise OSError("No space left on device")

    with pytest.raises(OSError, match="No space"):
        save(tmp_path / "model", save_encoder=full_disk)
    assert not list(tmp_path.iterdir())


def test_failed_writes_leave_the_earlier_model(tmp_path, monkeypatch):
    def full_disk(weights, path, metadata):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    folder = tmp_path / "model"
    first = save(folder)
    monkeypatch.setattr(stored, "_write_streamed", full_disk)
    with pytest.raises(OSError, match="No space"):
        save(folder)
    torch.testing.assert_close(load_model(folder).state_dict(), first.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["model.json", "weights.safetensors"])
def test_a_truncated_or_missing_file_is_named(tmp_path, name):
    save(tmp_path / "model")
    path = tmp_path / "model" / name
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ValueError, match=name):
        load_model(path.parent)
    path.unlink()
    with pytest.raises(FileNotFoundError, match=name):
        load_model(path.parent)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda manifest: manifest.update(format_version=2), "format version 2"),
        (lambda manifest: manifest.pop("model"), "no 'model'"),
        (lambda manifest: manifest["model"]["tables"][0].update(embedding_dim=2**50), "model.json"),
        (lambda manifest: manifest["model"].update(architecture="os.system"), "architecture must be one of"),
        (
            lambda manifest: manifest["model"]["tables"][0].update(num_embeddings=6),
            r"does not fit the model.* user.*\[5, 4\]",
        ),
    ],
)
def test_a_description_that_does_not_fit_is_refused(tmp_path, edit, message):
    save(tmp_path / "model")
    path = tmp_path / "model/model.json"
    manifest = json.loads(path.read_text())
    del manifest["sha256"]  # As in the first models, where nothing else notices.
    edit(manifest)
    path.write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match=message):
        load_model(path.parent)


@pytest.mark.parametrize(
    "tasks",
    [Tasks(), Tasks((Task("y"),)), Tasks((Task("y"),), named=True), Tasks((Task("y"), Task("z")), True)],
)
def test_a_stored_description_keeps_its_tasks_and_their_shape(tasks):
    assert ModelDescription.from_stored(replace(DESCRIPTION, tasks=tasks).as_stored()).tasks == tasks


def test_a_stored_label_is_one_binary_task_and_allows_no_other():
    without_tasks = DESCRIPTION.as_stored() | {"label": "y", "tasks": []}
    assert ModelDescription.from_stored(without_tasks).tasks == Tasks((Task("y"),))
    other = replace(DESCRIPTION, tasks=Tasks((Task("z"),))).as_stored() | {"label": "y"}
    with pytest.raises(ValueError, match="the one task must be that of the label 'y'"):
        ModelDescription.from_stored(other)
