import asyncio
import json
import re

import numpy as np
import pytest

from recsys.config.commands import ServeSettings
from recsys.data import DataError
from recsys.serving.batching import Batcher
from recsys.serving.metrics import Metrics
from recsys.serving.plain import read_request
from recsys.serving.reloading import Served
from tests.inference.shop import shop_rows
from tests.serving.servers import ROW, read, serving

CONTEXT = {name: ROW[name] for name in ("user", "history", "recency")}
INFER = "/v2/models/recsys/infer"


def scores(answer):
    return answer["predictions"]["probability"]


def test_rows_with_and_without_a_context_get_the_predictors_scores(client, predictor):
    rows = shop_rows(500, seed=1)
    np.testing.assert_allclose(scores(client.predict(rows.to_pylist())), predictor(rows), atol=1e-6)
    candidates = rows.drop_columns(list(CONTEXT)).to_pylist()
    whole = rows.from_pylist([row | CONTEXT for row in candidates])
    np.testing.assert_allclose(
        scores(client.predict(candidates, context=CONTEXT)), predictor(whole), atol=1e-6
    )
    assert client.predict([ROW]).keys() == {"predictions", "model"}
    assert scores(client.predict([{}, {}], context=ROW)) == pytest.approx(scores(client.predict([ROW])) * 2)


@pytest.mark.parametrize("binary", [False, True])
def test_tritons_client_gets_them_too(client, predictor, binary):
    triton = pytest.importorskip("tritonclient.http")
    from tritonclient.utils import InferenceServerException, np_to_triton_dtype

    columns = {
        "user": np.array(["u0"], object),
        "item": np.array([[3], [4], [5]]),
        "price": np.array([2.5, 1, 0], np.float32),
        "tags": np.array([["tag1", "tag2"], ["tag3", ""], ["", ""]], object),
        "history": np.array([[1, 2]], np.uint8),
        "recency": np.array([[0.5, 3]]),
    }
    rows = {"item": [3, 4, 5], "price": [2.5, 1, 0], "tags": ["tag1|tag2", "tag3", None]}
    inputs = [
        triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(
            array, binary
        )
        for name, array in columns.items()
    ]
    with triton.InferenceServerClient(f"127.0.0.1:{client.port}") as theirs:
        assert theirs.is_server_live()
        assert theirs.is_server_ready()
        assert theirs.get_server_metadata()["extensions"] == ["binary_tensor_data"]
        described = theirs.get_model_metadata("recsys")
        (version,) = described["versions"]
        assert {tensor["name"] for tensor in described["inputs"]} == set(columns)
        assert [
            theirs.is_model_ready(*model) for model in (["recsys", version], ["recsys", "1"], ["other"])
        ] == [
            True,
            False,
            False,
        ]
        outputs = None if binary else [triton.InferRequestedOutput("probability", binary_data=False)]
        result = theirs.infer("recsys", inputs, version, outputs, request_id="r7")
        np.testing.assert_allclose(
            result.as_numpy("probability"), predictor(rows, context=CONTEXT), atol=1e-6
        )
        assert (result.get_response()["id"], result.get_response()["model_version"]) == ("r7", version)
        assert ("data" in result.get_output("probability")) != binary
        with pytest.raises(InferenceServerException, match=r"400.*column 'user' is missing"):
            theirs.infer("recsys", inputs[1:])


@pytest.mark.parametrize(("datatype", "dtype", "exact"), [("FP16", "f2", 2**11), ("FP32", "f4", 2**24)])
def test_ids_in_narrow_floats_count_while_they_are_exact(client, predictor, datatype, dtype, exact):
    triton = pytest.importorskip("tritonclient.http")

    def infer(item):
        columns = {
            name: triton.InferInput(name, [1, *np.shape(value)], "BYTES").set_data_from_numpy(
                np.array([value], object)
            )
            for name, value in ROW.items()
        }
        columns["item"] = triton.InferInput("item", [1], datatype).set_data_from_numpy(
            np.array([item], dtype)
        )
        with triton.InferenceServerClient(f"127.0.0.1:{client.port}") as theirs:
            return theirs.infer("recsys", list(columns.values())).as_numpy("probability")

    np.testing.assert_allclose(
        infer(3),
        predictor({"item": [3]}, context={name: ROW[name] for name in ROW.keys() - {"item"}}),
        atol=1e-6,
    )
    with pytest.raises(triton.InferenceServerException, match=r"row 1: column 'item' .* not an exact id"):
        infer(exact + 1)


@pytest.mark.parametrize("bad", [2**24, 2**24 + 1, 2.0**24, -(2.0**30), 1e300, 10**400])
def test_ids_in_a_json_tensor_of_narrow_floats_do_too(client, bad):
    def infer(datatype, item, history):
        changes = {"item": {"shape": [1], "data": [item]}, "history": {"shape": [1, 2], "data": [history]}}
        changes["price"] = {"shape": [1], "data": [2.0**30]}
        return client.call(
            INFER, tensors(**{name: one | {"datatype": datatype} for name, one in changes.items()})
        )

    assert infer("FP32", 3.0, [1, 2.0]) == (200, infer("FP64", 3, [1, 2])[1])
    for column, (status, answer) in (
        ("item", infer("FP32", bad, [1, 2])),
        ("history", infer("FP32", 3, [None, bad])),
    ):
        assert status == 400
        assert re.match(f"row 1: column '{column}' .* not an exact id .* INT64", answer["error"])


def tensors(**changes):
    plain = {name: {"shape": [1, *np.shape(value)], "data": [value]} for name, value in ROW.items()}
    return {
        "inputs": [
            {"name": name, "datatype": "BYTES", **tensor} for name, tensor in (plain | changes).items()
        ]
    }


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/predict", b"{", "truncated"),
        ("/predict", b'{"rows": [{"user": "\xff"}]}', "(?i)utf-8"),
        ("/predict", {"rows": "shop.parquet"}, r"Expected `array`, got `str` - at `\$.rows`"),
        ("/predict", {"rows": [ROW], "contxt": {}}, "unknown field `contxt`"),
        ("/predict", {"rows": []}, "has 0 rows"),
        ("/predict", {"rows": [{}] * 601, "context": ROW}, r"601 rows.* 600 \(max_rows\)"),
        ("/predict", {"rows": [ROW, ROW | {"price": "cheap"}]}, "row 2: column 'price' holds 'cheap'"),
        ("/predict", {"rows": [{}], "context": ROW | {"price": "cheap"}}, "context: column 'price' holds"),
        ("/predict", {"rows": [ROW, ROW | {"item": 1e17}]}, "row 2: column 'item' .* not an exact id"),
        ("/predict", {"rows": [ROW, ROW | {"user": ["u0"]}]}, "row 2: column 'user'"),
        ("/predict", {"rows": [ROW, ROW | {"price": [1]}]}, "row 2: column 'price'"),
        ("/predict", {"rows": [ROW, ROW | {"recency": [1]}]}, "row 2: column 'recency'"),
        (
            "/predict",
            {"rows": [ROW | {"history": [1] * 20, "recency": [3e38] * 20}]},
            "row 1: .* no finite score",
        ),
        ("/predict", {"rows": [ROW, CONTEXT]}, "row 2: column 'price' is missing"),
        ("/predict", {"rows": [ROW], "context": {"user": "u1"}}, "'user' appears more than once"),
        ("/predict", {"rows": [ROW, ROW | {"tags": [["a"]]}]}, "row 2: column 'tags' must hold .* flat list"),
        ("/predict", {"rows": [{}], "context": ROW | {"user": {}}}, "context: column 'user' must hold"),
        ("/predict", b'{"rows": [{"price": 1e999}]}', "row 1: column 'price' must hold"),
        pytest.param("/predict", b'{"rows": [{"user": ' + b"[" * 150_000, "nested too deeply", id="deep"),
        (
            "/predict",
            {"rows": [ROW, ROW | {"tags": ["a"] * 21}]},
            "row 2: column 'tags' holds 21 items; the limit is 20",
        ),
        ("/predict", {"rows": [ROW | {"tags": "a|" * 20}]}, "row 1: column 'tags' holds 21 items"),
        (
            "/predict",
            {"rows": [{}], "context": ROW | {"history": [1] * 21, "recency": [1] * 21}},
            "context: column 'history' holds 21",
        ),
        (INFER, {"inputs": []}, "are missing"),
        (INFER, tensors() | {"outputs": [{"name": "logit"}]}, "no output 'logit'"),
        (INFER, tensors(item={"shape": [10**12], "data": [1]}), "max_rows"),
        (INFER, tensors(tags={"shape": [1, 10**12], "data": [1]}), "'tags' do not have its shape"),
        (INFER, tensors(item={"shape": [1, 2], "data": [1, 2]}), "'item' takes one value for each row"),
        (
            INFER,
            tensors(item={"shape": [2], "data": [1, 2]}, user={"shape": [3], "data": [1, 2, 3]}),
            "'item' has 2 rows",
        ),
        (INFER, tensors(item={"shape": [1], "parameters": {"binary_data_size": 8}}), "binary tensors take"),
    ],
)
def test_a_bad_request_is_told_why(client, path, body, message):
    status, answer = client.call(path, body)
    assert status == 400
    assert re.search(message, answer["error"]), answer


def test_a_large_body_is_refused_before_it_is_read_or_as_it_comes(client):
    connection = client.begin(b" " * 200_001, 0)
    assert read(connection) == (413, {"error": "the body has more than 200,000 bytes (max_body_bytes)"})
    connection.close()
    assert client.call("/predict", iter([b" " * 70_000] * 3))[0] == 413
    assert client.call("/predict", json.dumps({"rows": [ROW]}).ljust(200_000))[0] == 200


def test_only_the_malformed_request_of_a_batch_fails(predictor):
    large, small = shop_rows(200, seed=2).to_pylist(), [{"item": 5, "price": None, "tags": []}] * 2
    bodies = [{"rows": large}, {"rows": small, "context": CONTEXT}, {"rows": large}]
    # Beside text in its column, this inexact id would be read as text.
    malformed, unusual = {"rows": [ROW | {"user": 1e17}]}, {"rows": [ROW | {"item": 3.0}]}
    model, sizes = Served("id", predictor), []
    metrics = Metrics([], None)
    metrics.count_batch = lambda _, request: sizes.append(len(request))

    async def together(*bodies):
        batcher, jobs = Batcher(ServeSettings(), metrics), (json.dumps(body).encode() for body in bodies)
        return await asyncio.gather(
            *(batcher.submit(read_request(job, model, 999)) for job in jobs), return_exceptions=True
        )

    apart = [asyncio.run(together(body))[0] for body in (*bodies, unusual)]
    np.testing.assert_allclose(
        np.concatenate(asyncio.run(together(*bodies))), np.concatenate(apart[:3]), atol=1e-6
    )
    assert sizes == [200, 2, 200, 1, 402]
    answers = asyncio.run(together(*bodies[:2], malformed, bodies[2], unusual))
    assert isinstance(error := answers.pop(2), DataError)
    assert str(error).startswith("row 1: column 'user'")
    np.testing.assert_allclose(np.concatenate(answers), np.concatenate(apart), atol=1e-6)


def test_a_batch_counts_the_missing_values_of_each_request_that_it_scores(predictor):
    bodies = [
        {"rows": [ROW | {"user": 7, "price": None}]},
        {"rows": [{"item": " ", "price": 0, "tags": []}] * 2, "context": CONTEXT | {"user": None}},
        {"rows": [ROW | {"user": "u1", "item": "3"}]},
        {"rows": [ROW | {"user": None, "price": "cheap"}]},
    ]
    model, metrics = Served("id", predictor), Metrics([], None)

    async def together():
        batcher = Batcher(ServeSettings(), metrics)
        jobs = (read_request(json.dumps(body).encode(), model, 9) for body in bodies)
        await asyncio.gather(*map(batcher.submit, jobs), return_exceptions=True)

    asyncio.run(together())
    text = metrics.text().decode()
    found = dict(re.findall(r'missing_values_total{column="(\w+)"} ([1-9])', text))
    assert found == {"user": "2", "item": "2", "price": "1", "tags": "2"}
    assert "recsys_batches_total 2.0" in text


def test_unknown_ids_are_counted_and_draw_no_warning(artifact, recwarn):
    with serving(artifact) as client:
        client.predict([ROW | {"item": "new"}])
        client.predict([ROW] * 3)
        client.call("/predict", b"")
        assert client.metric("recsys_unknown_share", column="item") == 0.25
        assert client.metric("recsys_ids_total", column="history") == 8
        assert [client.metric("recsys_requests_total", status=status) for status in ("200", "400")] == [2, 1]
    assert not [warning for warning in recwarn if "unknown" in str(warning.message)]


def test_missing_values_are_counted_by_column_and_row(artifact):
    prices, users = [None, "", "NA", 0, 1.5], [None, " ", "NA", 0, "u1"]
    rows = [
        {"price": price, "user": user, "tags": ["tag1"]} for price, user in zip(prices, users, strict=True)
    ]
    nan = np.array([np.nan], "f4").tobytes()
    text = json.dumps(
        tensors(price={"shape": [1], "datatype": "FP32", "parameters": {"binary_data_size": 4}})
    )
    with serving(artifact) as client:
        client.predict(rows, context={"item": None, "history": [], "recency": []})
        client.predict([ROW, ROW | {"tags": [""], "user": ""}])
        assert (
            client.call(INFER, text.encode() + nan, {"Inference-Header-Content-Length": len(text)})[0] == 200
        )
        assert client.call("/predict", {"rows": [ROW | {"user": None, "price": "cheap"}]})[0] == 400
        found = {name: client.metric("recsys_missing_values_total", column=name) for name in ROW}
        assert found == {"user": 3, "item": 5, "price": 4, "tags": 1, "history": 5, "recency": 5}
        assert client.metric("recsys_rows_total") == 8


def test_a_token_is_asked_for_and_a_full_queue_refuses(artifact):
    body = json.dumps({"rows": [ROW]}).encode()
    with serving(artifact, token="s3cret", max_queue=2) as client:
        paths = client.call("/openapi.json")[1]["paths"]
        for path, described in paths.items():
            for wrong in ("", "Bearer s3cre", "Basic s3cret", "Bearer é"):
                status, _ = client.call(path, body if "post" in described else None, {"Authorization": wrong})
                assert status == (200 if "health" in path else 401)
        waiting = [client.begin(body, 5) for _ in range(2)]
        assert client.call("/v2/health/ready")[0] == 200
        assert client.call("/predict", body) == (503, {"error": "the queue is full; try again"})
        for connection in waiting:
            connection.send(body[5:])
            assert read(connection)[0] == 200
            connection.close()
        assert client.call("/predict", body)[0] == 200


def test_the_openapi_description_has_every_type_that_it_names(client):
    description = client.call("/openapi.json")[1]
    named = set(re.findall(r"#/components/schemas/(\w+)", json.dumps(description)))
    assert named == set(description["components"]["schemas"]) > {"PredictRequest", "InferResponse"}
    assert description["components"]["schemas"]["PredictRequest"]["required"] == ["rows"]


def test_score_blends_the_outputs_and_top_k_orders_the_rows(client):
    rows = [ROW | {"item": item} for item in (4, 3, 4, 5)]
    answer = client.predict(rows)
    assert answer.keys() == {"predictions", "model"}
    found = answer["predictions"]["probability"]
    order = sorted(range(4), key=lambda at: -found[at])
    assert client.predict(rows, top_k=9) == answer | {"score": found, "order": order}
    worst = client.predict(rows, score={"clicked": 1, "probability": -3}, top_k=2)
    assert (worst["score"], worst["order"]) == (pytest.approx([-2 * each for each in found]), [0, 2])
    for keys, cause in [
        ({"score": {"like": 1}}, "score names 'like', but the outputs are 'probability'"),
        ({"score": {}}, "$.score"),
        ({"score": {"clicked": 1e300}}, "$.score"),
        ({"top_k": 0}, "$.top_k"),
    ]:
        status, refusal = client.call("/predict", {"rows": rows, **keys})
        assert status == 400
        assert cause in refusal["error"]
