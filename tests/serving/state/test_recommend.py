"""`/recommend`, with a retriever alone and with a ranker."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from recsys.errors import UserError
from recsys.inference import load
from tests.serving.servers import serving, wait_for
from tests.serving.state.models import counter, event, fit

# Each user takes three items in the alphabet's order. u7 has taken only a, and passed over z.
LOG = [event("abcxyz"[(user + n) % 6], user + n / 4, f"user{user}") for user in range(40) for n in range(3)]
LOG += [event("a", 50), event("z", 51, clicked=0)]
KEYS = {"user": "user", "item": "item", "label": "clicked", "model": {"embedding_dim": 8}}
pytestmark = pytest.mark.filterwarnings("ignore::recsys.data.DataWarning")


@pytest.fixture(scope="module")
def retrievers(tmp_path_factory):
    """The second one's log also has u7's c."""
    folder, dataset = tmp_path_factory.mktemp("retrievers"), {"time": "at"}
    logs = {"first": LOG, "second": [*LOG, event("c", 70)]}
    return [fit(log, folder / name, **KEYS, dataset=dataset) for name, log in logs.items()]


def recommend(client, **body):
    status, answer = client.call("/recommend", body)
    assert status == 200, answer
    return answer


def lists(frame):
    return {"items": frame["item"].tolist(), "scores": pytest.approx(frame["score"].tolist(), abs=1e-5)}


def test_a_retriever_alone_answers_as_in_python(retrievers):
    model = load(retrievers[0])
    with serving(retrievers[0]) as client:
        answer = recommend(client, user="u7", k=3)
        assert answer == lists(model.recommend(["u7"], 3)) | {"model": answer["model"]}
        asked = {"k": 9, "exclude_seen": False, "allowed": ["a", "b"]}
        expected = lists(model.recommend(histories=[["a", "hat"]], **asked))
        assert recommend(client, history=["a", "hat"], **asked) == expected | {"model": answer["model"]}
        assert recommend(client, user=12, k=2)["scores"] == [None, None]
        assert client.call("/predict", {"rows": [event("a", 1)]})[0] == 409
        for body, cause in [
            ({}, "give a user"),
            ({"user": "u7", "k": 0}, "$.k"),
            ({"user": "u7", "k": 10**30}, "k"),
            ({"user": "u7", "allowed": ["hat"]}, "allowed has no item"),
            ({"user": "u7", "score": {"clicked": 1}}, "retriever=RUN"),
        ]:
            status, refusal = client.call("/recommend", body)
            assert (status, cause in refusal["error"]) == (400, True)


def test_posted_events_count_once_across_a_reload(retrievers, store, tmp_path):
    folder = shutil.copytree(retrievers[0] / "model", tmp_path / "served")
    with serving(folder, state=store.address, poll_seconds=0.02) as client:
        rows = [
            event("c", 70),
            event("x", 75, clicked=0),
            event("hat", 76),
            event("b", 60),
            event("y", 1, "new"),
        ]
        assert client.call("/events", {"rows": rows}) == (200, {"accepted": 5})
        for deployed in retrievers:
            if deployed != retrievers[0]:
                old = recommend(client, user="u7")["model"]
                shutil.copytree(deployed / "model", folder, dirs_exist_ok=True)
                wait_for(lambda old=old: recommend(client, user="u7")["model"] != old)
            for user, history in (("u7", ["a", "b", "c"]), ("new", ["y"])):
                answer = recommend(client, user=user)
                assert answer == lists(load(deployed).recommend(histories=[history])) | {
                    "model": answer["model"]
                }
                assert {*answer["items"]} == {*"abcxyz"} - {*history}


def test_a_retriever_with_no_time_or_label_takes_every_event(tmp_path):
    model = fit(LOG, tmp_path / "run", **KEYS | {"label": None})
    with serving(model, state=str(tmp_path / "state")) as client:
        client.call("/events", {"rows": [{"user": "u7", "item": item} for item in "ab"]})
        answer = recommend(client, user="u7")
        assert answer == lists(load(model).recommend(histories=[list("azb")])) | {"model": answer["model"]}


def test_a_stored_retriever_s_own_events_change_nothing(tmp_path):
    """It has a clock, and so reads the time between events."""
    log = [row | {"at": 1_700_000_000 + int(1000 * row["at"])} for row in LOG]
    later = [row | {"user": "twin"} for row in log[:3]]
    with serving(
        fit(log, tmp_path / "run", **KEYS, dataset={"time": "at", "valid_fraction": 0}),
        state=str(tmp_path / "state"),
    ) as client:
        before = recommend(client, user="user0")
        assert client.call("/events", {"rows": log + later})[0] == 200
        assert recommend(client, user="user0") == before == recommend(client, user="twin")
        assert recommend(client, history=[row["item"] for row in later]) != before


def test_the_ranker_orders_the_candidates(retrievers, tmp_path_factory, tmp_path):
    ranker, folder = counter(tmp_path_factory.getbasetemp()), tmp_path / "retriever"
    shutil.copytree(retrievers[0] / "model", folder)
    with serving(ranker, retriever=str(folder), state=str(tmp_path / "state"), poll_seconds=0.02) as client:
        assert client.call("/events", {"rows": [event("b", 60)]})[0] == 200
        candidates = load(folder).recommend(histories=[["a", "b"]], k=3)["item"].tolist()
        ranked = client.predict([{"item": item} for item in candidates], context={"user": "u7", "at": 80})
        scores = -2 * np.array(ranked["predictions"]["probability"])
        asked = {"user": "u7", "k": 2, "candidates": 3, "context": {"at": 80}}
        answer = recommend(client, **asked, score={"clicked": -2})
        assert answer["items"] == [candidates[at] for at in (-scores).argsort()[:2]]
        assert (answer["scores"], answer["model"]) == (pytest.approx(sorted(scores)[:0:-1]), ranked["model"])
        assert len(recommend(client, history=["a"], k=4, candidates=1, context={"at": 80})["items"]) == 4
        assert recommend(client, **asked, allowed=["a"])["items"] == []
        for context, cause in (
            ({}, "give each row its real time"),
            ({"at": 80, "item": "a"}, "leave 'item' out"),
        ):
            assert cause in client.call("/recommend", asked | {"context": context})[1]["error"]
        shutil.copytree(retrievers[1] / "model", folder, dirs_exist_ok=True)
        wait_for(lambda: recommend(client, **asked)["retriever"] != answer["retriever"])
        assert recommend(client, **asked)["model"] == answer["model"]


def test_each_key_takes_its_own_kind_of_model(retrievers, artifact, client):
    status, answer = client.call("/recommend", {"user": "u7"})
    assert (status, "retriever=" in answer["error"]) == (409, True)
    for run, retriever, cause in (
        (artifact, artifact, "holds no retriever"),
        (*retrievers, "run is a retriever"),
    ):
        with pytest.raises(UserError, match=cause), serving(run, retriever=str(retriever)):
            pass
    with serving(Path(__file__).parents[2] / "fixtures/retriever_v1/artifact") as frozen:
        assert len(recommend(frozen, history=[], k=2)["items"]) == 2
