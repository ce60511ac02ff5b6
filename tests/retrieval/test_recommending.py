"""`recommend`, `similar`, the vectors, artifacts and the command."""

import json
import shutil
import uuid
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import recsys
from recsys.data import DataError
from recsys.inference.retrieval.search import Search, Weights
from recsys.inference.retrieval.stored import StoredRetriever
from recsys.storage import StorageError
from tests.inference.shop import run_command
from tests.retrieval import logs
from tests.retrieval.logs import lists

SEEN = {"t": "ab", "u": "abcd", "v": "abcde", "w": "z"}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    # With features, the network has a part in the scores however little it has learnt.
    dataset = {"time": "at", "side_tables": {"items": logs.side_tables()["items"]}}
    return logs.fit(logs.events(), tmp_path_factory.mktemp("run"), dataset=dataset)


@pytest.fixture(scope="module")
def letters(tmp_path_factory):
    rows = pd.DataFrame([(user, item) for user in SEEN for item in SEEN[user]], columns=["user", "item"])
    dataset = {"valid_fraction": 0, "test_fraction": 0}
    return logs.fit(rows, tmp_path_factory.mktemp("letters"), dataset=dataset)


@pytest.fixture
def with_vectors(letters, tmp_path, monkeypatch):
    """The model of `letters` with these item vectors and no bonus, in which every user is [1, 0]."""
    monkeypatch.setattr(Search, "queries", lambda self, histories, users: torch.eye(8)[[0] * len(users)])

    def build(**vectors):
        stored = StoredRetriever.read(letters.path / "model", torch.device("cpu"))
        rows = [[*vectors.get(item, (-9, 0)), *[0.0] * 6] for item in stored.events.item_ids.text.to_pylist()]
        replace(stored, vectors={"items": torch.tensor(rows)}, weights=Weights(0, 0)).write(
            tmp_path / "model"
        )
        return recsys.load(tmp_path / "model", device="cpu")

    return build


@pytest.mark.parametrize("best", [5, -1])
def test_seen_items_go_before_the_cut_and_nothing_fills_a_list(with_vectors, best):
    model = with_vectors(**{item: (best - at, 0) for at, item in enumerate("abcde")})
    found = model.recommend(["t", "u", "v", "w"], k=3, allowed=list("abcde"))
    assert lists(found) == {"t": list("cde"), "u": ["e"], "w": list("abc")}
    assert found["rank"].tolist() == [1, 2, 3, 1, 1, 2, 3]
    assert found["score"].tolist()[:3] == [best - 2, best - 3, best - 4]
    assert lists(model.recommend(["v"], k=100, exclude_seen=False)) == {"v": list("abcdez")}


def test_repeated_users_and_allowed_items(with_vectors):
    model = with_vectors(a=(5, 0), b=(4, 0), c=(3, 0))
    found = model.recommend(["w", "t", "w"], k=5, allowed=["a", "c", "a", "unknown"])
    assert list(zip(found["user"], found["item"], strict=True)) == [
        *map(tuple, ["wa", "wc", "tc", "wa", "wc"])
    ]


def test_similar_gives_cosines_and_never_the_item_itself(with_vectors):
    model = with_vectors(a=(3, 4), b=(6, 8), c=(40, 30), z=(0, 0))
    found = model.similar(["a", "z"], k=100)
    assert list(found) == ["item", "similar", "score", "rank"]
    assert found["similar"].tolist()[:2] == ["b", "c"]
    assert found["score"].tolist()[:2] == pytest.approx([1, 0.96])
    assert len(found) == 10
    assert (found["item"] != found["similar"]).all()
    assert found["score"].notna().all()
    assert model.similar("a", allowed=["a", "c"])["similar"].tolist() == ["c"]


def test_a_score_of_nan_is_an_error(with_vectors):
    with pytest.raises(ValueError, match="NaN"):
        with_vectors(c=(np.nan, 0)).recommend(["t"])


def test_an_unknown_user_gets_popular_items_with_no_score(letters):
    for found in (letters.recommend(["nobody"], k=4), letters.recommend(histories=[["unknown"]], k=4)):
        assert {*found["item"][:2]} == {"a", "b"}
        assert {*found["item"][2:]} == {"c", "d"}
        assert found["score"].isna().all()
    assert list(letters.recommend([])) == ["user", "item", "score", "rank"]


def test_all_of_a_users_events_are_known(run):
    found, rows = run.recommend(k=48), logs.events()
    assert len(found) == rows["user"].nunique() * 48 - len(rows)
    assert found.merge(rows).empty


def test_a_history_gives_its_users_list(fit):
    rows = logs.events().sort_values("at").assign(at=lambda rows: np.arange(len(rows)))
    run, history = fit(rows, dataset={"time": "at"}), rows[rows["user"] == "u3"]["item"].tolist()
    given = run.recommend(histories=[[], history])
    pd.testing.assert_frame_equal(
        given[given["user"] == 1].iloc[:, 1:].reset_index(drop=True),
        run.recommend("u3").iloc[:, 1:],
        atol=1e-4,
    )


def test_the_vectors_give_the_networks_scores(run):
    model = recsys.load(run, device="cpu")
    model._weights = Weights(0, 0)
    (ids, vectors), found = model.item_vectors(), model.recommend(["u1"], k=5, exclude_seen=False)
    scores = vectors @ model.user_vectors(["u1"])[0]
    assert vectors.dtype == np.float32
    assert ids[(-scores).argsort()[:5]].tolist() == found["item"].tolist()
    assert np.sort(scores)[::-1][:5] == pytest.approx(found["score"].tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run: run.recommend(["u1"], k=0), "k must be a whole number of at least 1"),
        (lambda run: run.similar([1], k=1.5), "k must be a whole number"),
        (lambda run: run.similar([1, 777]), "does not know the item '777'"),
        (lambda run: run.recommend(["u1"], allowed=["x"]), "allowed has no item that the model knows"),
        (lambda run: run.recommend(["u1"], allowed=[]), "allowed has no item"),
        (lambda run: run.recommend(["u1"], histories=[[1]]), "not both"),
        (lambda run: run.recommend(histories=[1, 2]), "a list of lists"),
        (lambda run: run.recommend(logs.events()), "one column"),
        (lambda run: run.predict(logs.events()), "is a retriever"),
        (lambda run: run.evaluate(logs.events()), "is a retriever"),
        (lambda run: recsys.evaluate(run.path, logs.events()), "is a retriever"),
        (lambda run: run.export(onnx=True), "false for a retriever"),
    ],
)
def test_a_bad_call_names_its_cause(run, call, message):
    with pytest.raises(recsys.UserError, match=message):
        call(run)


def test_a_ranker_recommends_nothing(tmp_path):
    run = recsys.Run(logs.FIXTURES / "ranker_9761ea5/run", device="cpu")
    with pytest.raises(recsys.ConfigError, match="is a ranker"):
        run.recommend(["u1"])
    assert "is a ranker" in run_command("recommend", tmp_path, f"run={run.path}").err


def test_an_artifact_recommends_as_its_run_does_and_reports_the_cost(run, tmp_path):
    path = shutil.move(run.export(bits=8), tmp_path / "moved")
    model, report = recsys.load(path, device="cpu"), json.loads((path / "report.json").read_text())
    both = model.recommend(k=48).merge(run.recommend(k=48), on=["user", "item"])
    assert 0 < (both["score_x"] - both["score_y"]).abs().max() < 0.5
    assert model.similar([3], k=1)["similar"].tolist() == run.similar([3], k=1)["similar"].tolist()
    assert report["test"]["before"] == run.metrics["test"]
    assert report["test"]["after"]["ndcg"] == pytest.approx(run.metrics["test"]["ndcg"], abs=0.02)
    assert report["table_bytes"] == {"before": 48 * 32, "after": 48 * 16}
    chosen = json.loads((run.export(bits="auto", max_auc_drop=1) / "report.json").read_text())
    assert chosen["tables"]["items"]["bits"] == 2
    (path / "events.safetensors").write_bytes(b"")
    with pytest.raises(StorageError, match=r"events\.safetensors"):
        recsys.load(path)


def test_the_commands_lead_from_a_csv_to_a_file_of_lists(tmp_path, monkeypatch):
    rows = logs.events().assign(user=lambda rows: rows["user"].str[1:].astype(int) + 2**62)
    rows.to_csv(tmp_path / "log.csv", index=False)
    (tmp_path / "users.csv").write_text(f"User,other\n{2**62 + 1},x\n7,y\n")
    keys = "dataset=custom dataset.path=log.csv dataset.user=user dataset.item=item dataset.time=at"
    trained = run_command(
        "train", tmp_path, *keys.split(), "model.embedding_dim=8", "trainer.epochs=1", "output_dir=run"
    )
    assert ": neighbours" in trained.out
    assert "name: sasrec" in (tmp_path / "run/config.yaml").read_text()
    assert "ndcg 0." in run_command("quantize_export", tmp_path, "run=run", "output_dir=packed").out
    outcome = run_command("recommend", tmp_path, "run=packed", "users=users.csv", "k=2", "output=out.parquet")
    assert "1 of them" in outcome.out
    expected = recsys.load(tmp_path / "packed").recommend([2**62 + 1, 7], k=2)
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "out.parquet"), expected)

    monkeypatch.setattr("recsys.inference.retrieval.recommender._PIECE_ROWS", 50)
    run_command("recommend", tmp_path, "run=run", "k=2")
    assert pd.read_parquet(tmp_path / "recommendations.parquet").groupby("user").size().tolist() == [2] * 80
    rows.to_parquet(tmp_path / "log.parquet")
    assert "name another file" in run_command("recommend", tmp_path, "run=run", "output=log.parquet").err
    assert "is a retriever" in run_command("predict", tmp_path, "run=run", "input=log.csv").err


def test_ids_of_the_wrong_shape_are_refused(run):
    with pytest.raises(DataError, match="one id"):
        run.recommend([["u1"]])


def test_the_users_of_a_request_come_back_exactly(run):
    for users in ([2**63 + 1, 7], pd.Series([2**62 + 1, None], dtype="Int64"), np.array(7), 7.0):
        expected = [None if user is pd.NA else user for user in np.atleast_1d(np.array(users, object))]
        assert run.recommend(users, k=1)["user"].replace({pd.NA: None}).tolist() == expected
    assert run.recommend([user := uuid.UUID(int=9)], k=1)["user"].tolist() == [str(user)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("u2\nu1\n", "2 users"),
        ("u999\nu1\n", "2 users"),
        ("V1\nu1\n", "'user' is missing among 'V1'"),
        ("customer\nu1\n", "dataset.csv, line 1: column 'user' is missing among 'customer'; name what"),
        ("user id\nu1\n", "'user' is missing among 'user id'"),
        ("user id,item id\nu1,3\n", "among 'user id', 'item id'; name it in a header line"),
        ("user id,seen at\nu1,2024-01-01 10:00\n", "among 'user id', 'seen at'"),
        ("user id,seen\nu1,2024-01-01 10:00\n", "among 'user id', 'seen'"),
        ("user tags\nu1 a,b\nu2 b,c\n", "2 users"),
    ],
)
def test_a_file_of_users_has_their_column_or_is_a_plain_list(run, tmp_path, text, message):
    (tmp_path / "dataset.csv").write_text(text)
    outcome = run_command("recommend", tmp_path, f"run={run.path}", "users=dataset.csv")
    assert message in outcome.out + outcome.err
