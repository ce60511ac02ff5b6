import json
import re
import shutil

import numpy as np
import pyarrow as pa
import pytest
import torch

from recsys.data import DataError
from recsys.errors import ConfigError
from recsys.inference import load
from tests.inference.shop import shop_rows

ROW = {"user": ["u0"], "item": [3], "price": [2.0], "tags": [["tag1"]], "history": [[]], "recency": [[]]}


@pytest.fixture(scope="module")
def predictor(artifact):
    return load(artifact)


def test_an_artifact_is_close_to_its_run_on_each_backend(on, run, artifact):
    rows = shop_rows(9, seed=1)
    probabilities = load(artifact, device=on)(rows)
    assert (probabilities.dtype, probabilities.shape) == (np.float32, (9,))
    assert np.ptp(probabilities) > 0.1
    np.testing.assert_allclose(probabilities, load(run, device=on)(rows), atol=5e-3)


def test_every_kind_of_rows_gives_the_same(predictor):
    rows = shop_rows(50, seed=1)
    expected, frame = predictor(rows), rows.to_pandas()
    for form in (
        rows.to_pydict(),
        rows.to_batches()[0],
        frame,
        frame.astype({"user": "category", "item": float}).set_axis(range(100, 50, -1)),
        frame.rename(columns=str.upper).assign(CLICKED="?", note=[object()] * 50),
        rows.to_pydict() | {"item": torch.tensor(frame["item"].tolist())},
        rows.to_pydict() | {"item": [str(item) if item % 2 else item for item in frame["item"]]},
    ):
        # On a GPU, requests and files take paths that round differently.
        np.testing.assert_allclose(predictor(form), expected, rtol=1e-5 * (predictor.device.type == "cuda"))
    assert predictor(rows.slice(0, 0)).shape == predictor({name: [] for name in ROW}).shape == (0,)


def test_unseen_categories_share_a_row_and_missing_values_are_alike(predictor):
    def one(**changes):
        return predictor(ROW | {name: [value] for name, value in changes.items()}).item()

    assert one(user="new") == one(user="newer") == one(user=2**70) != one()
    assert one(price=None) == one(price=float("nan")) == one(price="") != one()
    assert one(tags=None) == one(tags=[]) != one()


def test_many_rows_are_scored_in_pieces(predictor):
    rows = shop_rows(100)
    many = pa.concat_tables([rows] * 90)
    np.testing.assert_allclose(predictor(many), np.tile(predictor(rows), 90), atol=1e-6)
    with pytest.raises(DataError, match="row 9000: column 'price' holds 'cheap'"):
        predictor(many.to_pydict() | {"price": [1.5] * 8999 + ["cheap"]})


@pytest.mark.parametrize(
    ("rows", "error", "message"),
    [
        ({name: values for name, values in ROW.items() if name != "item"}, DataError, "'item' is missing"),
        (ROW | {"user": "u"}, DataError, "column 'user' must be a list with one value per row"),
        (ROW | {"item": [1, 2]}, DataError, "column 'item' has 2 values, but 'user' has 1"),
        ([ROW], TypeError, "a dict of columns, a DataFrame or an Arrow table, got list"),
    ],
)
def test_bad_rows_are_named(predictor, rows, error, message):
    with pytest.raises(error, match=message):
        predictor(rows)


def test_an_artifact_stands_alone_and_outlives_its_files(predictor, artifact, tmp_path):
    state = torch.get_rng_state()
    moved = load(shutil.copytree(artifact, tmp_path / "moved"))
    assert torch.equal(torch.get_rng_state(), state)
    weights = tmp_path / "moved" / "weights.safetensors"
    weights.write_bytes(bytes(weights.stat().st_size))
    assert moved(ROW) == predictor(ROW)


@pytest.mark.parametrize("damage", ["truncated", "changed", "missing"])
@pytest.mark.parametrize(
    "name",
    [
        "manifest.json",
        "weights.safetensors",
        "program.pt2",
        "encoder/encoder.json",
        "encoder/encoder.safetensors",
    ],
)
def test_a_damaged_file_is_refused_by_name(artifact, tmp_path, name, damage):
    path = shutil.copytree(artifact, tmp_path / "copy") / name
    content = path.read_bytes()
    if damage == "missing":
        path.unlink()
    else:
        path.write_bytes(content[:-9] if damage == "truncated" else content[:-1] + bytes([content[-1] ^ 1]))
    with pytest.raises((ValueError, FileNotFoundError), match=re.escape(str(path))):
        load(tmp_path / "copy")


def test_a_manifest_that_does_not_fit_is_refused(artifact, tmp_path):
    path = shutil.copytree(artifact, tmp_path / "copy") / "manifest.json"
    manifest = json.loads(path.read_text())
    del manifest["sha256"]  # As in the first artifacts, where nothing else notices.
    for changes, message in (
        ({"format_version": 2}, "has format version 2, and this recsys reads 1"),
        (
            {"bits": manifest["bits"] | {"user": 4}},
            "weights.safetensors does not fit the model: table 'user'",
        ),
    ):
        path.write_text(json.dumps(manifest | changes))
        with pytest.raises(ValueError, match=message):
            load(path.parent)


def test_a_device_that_is_not_there_is_refused(artifact):
    for device, message in (("gpu", "must be auto, cpu, cuda or cuda:N"), ("cuda:99", "PyTorch finds")):
        with pytest.raises(ConfigError, match=message):
            load(artifact, device=device)
