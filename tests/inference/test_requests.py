"""The quick way for a few rows of Python values is held to the way of files and frames."""

import pickle
import random
import re
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from dataclasses import replace
from functools import partial
from itertools import pairwise, product

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

import recsys
from recsys import TableSpec
from recsys.data import DataError, DataWarning, read_batches
from recsys.data.encode.records import Column
from recsys.data.encode.request import UnusualValueError
from recsys.inference.folding import FoldedDLRM
from recsys.inference.host_lookup import HostLookup
from recsys.layers import EmbeddingBagCollection, QuantizedEmbeddingBagCollection
from recsys.models import DLRM
from tests.api.test_ranking import feed
from tests.docs.pages import python_in
from tests.inference.ranker import ranked_rows
from tests.inference.shop import shop_rows
from tests.reference import draw_batch
from tests.serving.servers import serving

pytestmark = pytest.mark.filterwarnings("ignore::recsys.data.DataWarning")
PLAIN_IDS = [None, "", "u1", " u2 ", "i3", 3, "3", "3.0", "007", "tag1", "é", "TRUE", 2**53 + 1, 2**70, -1]
PLAIN_IDS += ["2024-03-01T00:00:00", "1.5E7", "an id of more than eight bytes"]
ODD_IDS = [3.0, 1.5, 1e17, float("nan"), True, "[1, 2]", "(1,)"]
PLAIN_NUMBERS = [None, 0, -3, 2.5, 1e-50, 16_777_217, float("nan"), 0.1]
ODD_NUMBERS = ["2.5", "", "n/a", "cheap", float("inf"), 1e300, 2**70, 10**400, True]


@pytest.fixture(scope="module")
def shop(artifact):
    return recsys.load(artifact)


@pytest.fixture(scope="module")
def ranker(ranker_artifact):
    return recsys.load(ranker_artifact)


def draw_request(draw, requests):
    """Columns and a context. Most are plain, and some bring what the model has stored."""
    schema, rows = requests.schema, draw.choice([1, 2, 5])
    names = [
        *schema.inputs,
        *(name for name in ("parity", "seen") if name in schema.optional and draw.random() < 0.3),
    ]
    weights = {weights: name for name, weights in schema.list_weights.items()}
    shared = {name for name in names if name not in weights and draw.random() < 0.4}
    shared |= {name for name in weights if weights[name] in shared}
    columns = {}
    for name in names:
        is_odd, as_text = draw.random() < 0.1, draw.random() < 0.3
        values = (
            PLAIN_NUMBERS + ODD_NUMBERS * is_odd if name in requests.numeric else PLAIN_IDS + ODD_IDS * is_odd
        )

        def cell(row, name=name, values=values, as_text=as_text):
            if name == schema.time:
                return 1_700_000_000 + draw.randrange(30_000)
            if name in weights:
                ids = columns[weights[name]][row] or []
                return [draw.choice([1, 0.5]) for _ in (ids.split("|") if isinstance(ids, str) else ids)]
            if name not in requests.listed:
                return draw.choice(values)
            items = draw.choices(values, k=schema.vectors.get(name, draw.randrange(7)))
            return None if draw.random() < 0.1 else "|".join(map(str, items)) if as_text else items

        columns[name] = [cell(row) for row in range(1 if name in shared else rows)]
    return (
        {name: columns[name] for name in names if name not in shared},
        {name: columns[name][0] for name in shared},
        rows,
    )


def filled(columns, context, rows):
    return columns | {name: [value] * rows for name, value in context.items()}


@pytest.mark.parametrize("model", ["shop", "ranker"])
def test_requests_are_encoded_and_refused_as_in_training(model, request):
    predictor, draw, accepted = request.getfixturevalue(model), random.Random(0), []
    for _ in range(100):
        columns, context, rows = drawn = draw_request(draw, predictor.requests)
        try:
            (batch,) = read_batches(filled(*drawn), predictor.encoder, labels=False)
        except DataError as error:
            with pytest.raises(DataError, match=f"^{re.escape(str(error))}$"):
                predictor(filled(*drawn))
            with pytest.raises(DataError):
                predictor.requests.encode(*drawn)
            continue
        encoded = predictor.requests.encode(columns, context, rows)
        ids, lengths, weights = encoded.repeated()
        assert encoded.dense.tolist() == batch.dense.tolist(), drawn
        assert (ids.tolist(), lengths.tolist()) == (
            batch.sparse.values.tolist(),
            batch.sparse.lengths.tolist(),
        )
        assert weights is batch.sparse.weights or weights.tolist() == batch.sparse.weights.tolist()
        expected = predictor.model.tasks.predict(predictor.run(batch))
        np.testing.assert_allclose(predictor.score(encoded), expected, rtol=1e-5, atol=1e-6)
        accepted.append((filled(*drawn), rows, batch.dense.tolist(), batch.sparse.values.tolist()))
    assert 50 < len(accepted) < 100

    joined = 0
    for (first, rows, dense, ids), (second, more, _, _) in pairwise(accepted):
        if first.keys() == second.keys():
            both = {name: first[name] + second[name] for name in first}
            try:
                leading = next(
                    predictor.requests.encode(both, {}, rows + more, joined=True).pieces(rows, 10**6)
                )
            except UnusualValueError:
                continue
            assert (leading.dense.tolist(), leading.repeated()[0].tolist()) == (dense, ids)
            joined += 1
    assert joined > 3


def test_a_context_is_encoded_once_and_goes_with_any_rows_in_memory(ranker, tmp_path):
    context = {"user": "u1", "at": np.int64(1_700_020_000), "image": np.array([1, 0.5]), "tags": "tag1"}
    rows = feed(9000, seed=1).select(["item", "price"])
    whole = pa.table(filled(rows.to_pydict(), context, len(rows)))
    expected = ranker(whole)
    np.testing.assert_allclose(ranker(rows, context=context), expected, rtol=1e-5)
    for few in (
        rows[:70].to_pandas(),
        {name: np.array(column) for name, column in rows[:70].to_pydict().items()},
    ):
        np.testing.assert_allclose(ranker(few, context=context), expected[:70], rtol=1e-5)
    assert ranker(rows[:0], context=context).shape == (0, 4)
    encoded = ranker.requests.encode(
        rows[:70].to_pydict(), context | {"image": None, "at": 1_700_020_000}, 70
    )
    sizes = dict(
        zip(ranker.encoder.layout.features, (column.rows for column in encoded.features), strict=True)
    )
    assert [sizes[name] for name in ("user", "seen", "seen_age", "item", "viewers")] == [1, 1, 1, 70, 70]
    for bad_rows, message in (
        (rows.to_pydict() | {"price": [1] * 8999 + ["cheap"]}, "row 9000: column 'price'"),
        (whole, "appears more than once"),
        ({}, "the rows have no column"),
        (tmp_path, "a context goes with rows in memory"),
    ):
        with pytest.raises(DataError, match=message):
            ranker(bad_rows, context=context)


def test_a_row_of_a_frame_and_numpy_scalars_mean_the_same_in_a_context(ranker):
    rows = ranked_rows(1, seed=3).to_pydict()
    items, context = {"item": rows.pop("item")}, {name: column[0] for name, column in rows.items()}
    expected = ranker(items | rows)
    instant = np.datetime64(context["at"], "s").astype("datetime64[ns]")
    for shared in (pd.Series(context), context | {"at": instant, "price": np.float32(context["price"])}):
        np.testing.assert_allclose(ranker(items, context=shared), expected, rtol=1e-5)
    with pytest.raises(DataError, match=r"context: column 'user' .* not an exact id"):
        ranker(items, context=context | {"user": np.float32(2**24 + 1)})


def test_requests_of_any_size_follow_each_other_on_any_thread(shop):
    """On a GPU they share graphs, and the long lists need more room than those have."""
    tables = [shop_rows(size, seed=size) for size in (500, 3, 500, 1, 65, 5000)]
    tables.insert(2, pa.table(shop_rows(3).to_pydict() | {"tags": [["tag1"] * 900, [], ["tag2"]]}))
    expected = [shop(table) for table in tables]
    with ThreadPoolExecutor(3) as pool:
        for found, wanted in zip(
            pool.map(shop, [table.to_pydict() for table in tables] * 2), expected * 2, strict=True
        ):
            np.testing.assert_allclose(found, wanted, atol=1e-6)
    np.testing.assert_allclose(
        pickle.loads(pickle.dumps(shop))(tables[1].to_pydict()), expected[1], atol=1e-6
    )


def test_many_candidates_get_the_scores_of_whole_rows(shop):
    rows = shop_rows(60, seed=6).select(["item", "price"]).to_pydict()
    context = {"user": "u1", "tags": ["tag1", "tag2"], "history": [1, 2], "recency": [0.5, 3]}
    np.testing.assert_allclose(
        shop(rows, context=context), shop(pa.table(filled(rows, context, 60))), atol=1e-6
    )


@pytest.mark.parametrize("wrap", [dict, partial(pd.DataFrame, dtype=object)])
def test_half_of_a_surrogate_pair_is_refused_with_its_place(shop, wrap):
    rows = shop_rows(2, seed=0).select(shop.encoder.schema.inputs).to_pydict()
    with pytest.raises(DataError, match=r"^row 2: column 'user' holds 'u\\ud800', which is not valid"):
        shop(wrap(rows | {"user": ["u1", "u\ud800"]}))
    del rows["user"]
    with pytest.raises(DataError, match=r"^context: column 'user' holds"):
        shop(wrap(rows), context={"user": "u\ud800"})


def test_a_dropped_predictor_frees_its_tables_at_once(artifact):
    predictor = recsys.load(artifact)
    predictor(shop_rows(2).to_pydict())
    table = weakref.ref(predictor.model.tables.table("user"))
    del predictor
    assert table() is None


def test_unknown_ids_draw_the_warning_of_a_file(shop):
    with pytest.warns(DataWarning, match="100% of the ids in column 'item'"):
        shop(shop_rows(20).to_pydict() | {"item": list(range(100, 120))})


@pytest.mark.parametrize("kind", [8, 4, 2, torch.float32, torch.bfloat16, torch.float64])
def test_the_host_lookup_pools_as_the_layers_do(kind):
    specs = [
        TableSpec(
            "a", num_embeddings=9, embedding_dim=5, features=("a1", "a2"), unpooled=("a2",), padding_idx=0
        ),
        TableSpec("b", num_embeddings=6, embedding_dim=3, mode="mean", padding_idx=1),
        TableSpec("c", num_embeddings=4, embedding_dim=5),
        TableSpec("d", num_embeddings=6, embedding_dim=1, mode="max"),
    ]
    tables = EmbeddingBagCollection(
        specs, dtype=torch.float32 if isinstance(kind, int) else kind, output_dtype=torch.float32
    )
    if isinstance(kind, int):
        keep = {"b": torch.arange(6) % 3 > 0, "c": torch.zeros(4, dtype=bool), "d": torch.arange(6) > 1}
        tables = QuantizedEmbeddingBagCollection.from_float(tables, kind, keep=keep)
    lookup, draw = HostLookup(tables.requires_grad_(False)), random.Random(0)
    for size in (1, 1, 1, 2, 3, 30, 31):
        batch = draw_batch(draw, specs, weighted=size % 2, size=size)
        bounds, weights = batch.offsets[::size].tolist(), batch.weights
        features = [
            Column(
                batch.values[start:stop].numpy(),
                lengths.numpy(),
                weights if weights is None else weights[start:stop].numpy(),
            )
            for start, stop, lengths in zip(bounds, bounds[1:], batch.lengths, strict=False)
        ]
        (pooled, lists), expected = (
            lookup(features, size),
            tables(replace(batch, feature_capacity=bounds[2] - bounds[1])),
        )
        torch.testing.assert_close(pooled, expected.pooled)
        torch.testing.assert_close(tuple(lists["a2"]), tuple(expected.unpooled["a2"]), check_dtype=False)


@pytest.mark.parametrize(("concat_vectors", "num_labels"), [(False, None), (True, 3)])
def test_a_folded_dlrm_gives_the_towers_outputs(concat_vectors, num_labels):
    sizes = {"num_dense": 2, "num_sparse": 3, "embedding_dim": 4, "bottom_mlp": [8], "top_mlp": [6, 5]}
    tower = DLRM(**sizes, dropout=0.5, concat_vectors=concat_vectors, num_labels=num_labels).eval()
    for is_shared in product([False, True], repeat=4):
        dense, *vectors = (
            torch.randn(1 if once else 7, width).expand(7, -1)
            for once, width in zip(is_shared, (2, 4, 4, 4), strict=True)
        )
        pooled = torch.cat(vectors, 1)
        torch.testing.assert_close(
            FoldedDLRM(tower)(dense, pooled, is_shared[1:]), tower(dense, pooled).view(7, -1)
        )


def test_vectors_are_those_of_the_table(run, shop):
    exact = recsys.load(run)
    vectors, found = exact.vectors("history", [3, "3", "new", None, 4])
    assert (vectors.shape, vectors.dtype, found.tolist()) == (
        (5, 8),
        np.float32,
        [True, True, False, False, True],
    )
    _, ids, _, _ = exact.encode(shop_rows(2).to_pydict() | {"item": [3, 4]})
    start = 2 * exact.encoder.layout.features.index("item")
    rows = [ids[start], ids[start], 0, 0, ids[start + 1]]
    np.testing.assert_array_equal(vectors, exact.model.tables.table("item").detach().cpu()[rows,])
    np.testing.assert_allclose(shop.vectors("item", np.array([3, 4]))[0], vectors[[0, 4]], atol=0.01)
    assert shop.vectors("item", [])[0].shape == (0, 8)
    with pytest.raises(DataError, match="'price' is no column of ids; the model has 'item'"):
        shop.vectors("price", [1])


def test_the_server_and_onnx_agree_with_a_model_of_several_labels_and_histories(ranker, ranker_artifact):
    rows = ranked_rows(30, seed=3)
    expected = ranker(rows)
    with serving(ranker_artifact) as client:
        predictions = client.predict(rows.to_pylist())["predictions"]
    assert list(predictions) == ["click", "like", "share", "ms"]
    np.testing.assert_allclose(np.transpose(list(predictions.values())), expected, rtol=1e-5)
    (lines,) = python_in("inference", containing="onnxruntime")
    names = dict(
        zip(("dense", "ids", "lengths", "weights"), map(np.asarray, ranker.encode(rows)), strict=True)
    )
    with chdir(ranker_artifact.parent):
        exec(lines, names)
    np.testing.assert_allclose(names["probabilities"], expected, rtol=1e-5)
