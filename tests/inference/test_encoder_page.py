"""A reader that was written from docs/encoder.md gives the package's inputs."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import recsys
from recsys.data.arrays import hash_text
from recsys.data.parse.values import read_ids
from tests.inference import encoder_reader
from tests.inference.ranker import ranked_rows
from tests.inference.shop import shop_rows

SPELLINGS = [
    "",
    " a ",
    "café",
    "TRUE",
    "tRUE",
    "-7.00",
    "007",
    "7.50",
    "1.5E7",
    "1e+5",
    "12e34567",
    "1.25e1",
    "x" * 17,
]
SPELLINGS += [
    f"2024-03-01{end}" for end in ("T00:00:00", " 18:30", "T18:30:00.500", "T18:30:00.0", "T01:00:00+01:00")
]


def test_ids_are_spelled_and_hashed_as_the_page_says():
    assert (
        list(map(encoder_reader.hash_id, SPELLINGS)) == hash_text(read_ids(pa.array(SPELLINGS), "")).tolist()
    )
    assert "import recsys" not in (source := Path(encoder_reader.__file__).read_text())
    assert "from recsys" not in source


@pytest.mark.filterwarnings("ignore::recsys.data.DataWarning")
@pytest.mark.parametrize(("model", "draw"), [("artifact", shop_rows), ("ranker_artifact", ranked_rows)])
def test_rows_are_encoded_as_the_page_says(model, draw, request):
    folder, rows = request.getfixturevalue(model), draw(500, seed=7).to_pylist()[::5]
    rows += [rows[0] | {"user": "new", "item": None, "price": -1.5, "tags": ["", "tag1"], "image": None}]
    found = encoder_reader.Reader(folder / "encoder").encode(rows)
    expected = recsys.load(folder).encode(pa.Table.from_pylist(rows))
    for actual, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=1e-6)
