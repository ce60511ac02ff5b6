"""Runs, artifacts and predictions in a store, also when it fails or another job writes there."""

import io
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from itertools import count
from unittest import mock

import numpy as np
import pandas as pd
import pytest

import recsys
from recsys import UserError, urls
from recsys.config.commands import ServeSettings
from recsys.inference.results import write_predictions
from recsys.serving.reloading import Models
from recsys.storage import Format, atomic_path, list_files, write_output
from recsys.training.run_folder import new_run
from recsys.urls import TakenError, Url
from tests.cluster.stores import KEY, SECRET, proxied, put
from tests.data.shop_log import ROWS, as_csv, saved
from tests.retrieval import logs
from tests.serving.servers import serving

FRAME = pd.DataFrame(ROWS)
THING = Format("thing", "model.json")


def fit(rows=None, epochs=2, **settings):
    label = {} if "resume" in settings and rows is None else {"label": "y"}
    trainer = {"epochs": epochs, "decay_fraction": 0.0}
    return recsys.fit(rows, **label, trainer=trainer, device="cpu", verbose=False, **settings)


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    folder = tmp_path_factory.mktemp("local")
    return fit(saved(folder / "a.csv", as_csv()), output_dir=folder / "run")


@pytest.mark.filterwarnings("ignore:the model was trained on")
def test_the_daily_job(store, local, tmp_path):
    log = put(store / "a.csv", as_csv())
    fit(log, 1, output_dir=store / "run", dataset={"cache_dir": store / "cache"})
    run = fit(resume=store / "run")
    assert (run.path, run.metrics["test"]) == (store / "run", local.metrics["test"])
    assert run.metrics["data_source"] == str(log)
    names = {name.split("/")[0] for name in list_files(run.path)}
    assert names ^ {name.split("/")[0] for name in list_files(local.path)} == {".writer", ".lock"}
    assert np.array_equal(run.predict(log), local.predict(FRAME))

    artifact = run.export()
    assert artifact == store / "run/export_8bit"
    assert b'"not_scored": null' in (artifact / "report.json").read_bytes()
    with pytest.raises(UserError, match="an export never overwrites"):
        run.export(output_dir=artifact)
    predictor = recsys.load(str(artifact))
    for _ in range(2):
        write_predictions(predictor, str(log), store / "out.parquet", {}, ["user"])
    written = pd.read_parquet(io.BytesIO((store / "out.parquet").read_bytes()))
    assert np.array_equal(written.iloc[:, 1], predictor.predict(FRAME))
    with pytest.raises(UserError, match="holds more than predictions"):
        write_predictions(predictor, str(log), log, {})

    new_day = FRAME.assign(price=FRAME.price + 1)
    expected = fit(new_day, 1, init_from=local, output_dir=tmp_path / "next")
    assert (
        fit(new_day, 1, init_from=run, output_dir=store / "next").metrics["test"] == expected.metrics["test"]
    )
    assert any((store / "cache/rows").rglob("rows.parquet"))
    for file in store.rglob("*"):
        assert KEY.encode() not in (content := file.read_bytes())
        assert SECRET.encode() not in content


def test_a_retriever(store, tmp_path):
    (rows := logs.events()).to_parquet(log := tmp_path / "events.parquet")
    expected = logs.fit(rows, tmp_path / "run", trainer={"epochs": 2, "decay_fraction": 0.0})
    cache = {"cache_dir": store / "cache"}
    logs.fit(
        put(store / log.name, log.read_bytes()), store / "run", trainer={"decay_fraction": 0.0}, dataset=cache
    )
    run = fit(resume=store / "run")
    assert run.metrics["test"] == expected.metrics["test"]
    assert (
        recsys.load(run.export()).recommend(["u1"]).equals(recsys.load(expected.export()).recommend(["u1"]))
    )
    with serving(store / "run/export_8bit") as client:
        status, answer = client.call("/recommend", '{"user": "u1", "k": 10}')
    assert (status, answer["items"]) == (
        200,
        recsys.load(store / "run/export_8bit").recommend(["u1"])["item"].tolist(),
    )


def test_the_server_follows_only_whole_models(store, local, tmp_path):
    def copy(run, names):
        put(store, {name: (run.path / "model" / name).read_bytes() for name in names})

    copy(local, names := list_files(local.path / "model"))
    (models := Models(store, tmp_path / "scratch", "cpu", ServeSettings())).start()
    first, other = models.current, fit(FRAME, 1, seed=1, output_dir=tmp_path / "other")
    assert models.refresh() is None
    copy(other, ["model.json"])
    assert (models.refresh(), models.current) == ("refused", first)
    copy(other, names)
    assert models.refresh() == "switched"
    assert np.array_equal(models.current.predictor.predict(FRAME), other.predict(FRAME))


def test_a_checkpoint_that_was_cut_short_is_not_loaded(minio, store, local):
    def refuse(method, path):
        return 403 * (method == "PUT" and path.endswith("epoch-2/checkpoint.json"))

    with proxied(minio, refuse), pytest.raises(UserError, match=r"no access to .*2/checkpoint\.json"):
        fit(put(store / "a.csv", as_csv()), output_dir=store / "run")
    (cut,) = (store / "run/checkpoints").glob("*-epoch-2")
    put(cut / "rank-0-0.safetensors", "of an attempt on another machine")
    with pytest.raises(UserError, match=r"checkpoint\.json is missing"):
        fit(resume=cut, output_dir=store / "other")
    assert fit(resume=store / "run").metrics["test"] == local.metrics["test"]


@pytest.fixture
def short_leases(monkeypatch):
    monkeypatch.setattr(urls, "_LEASE_SECONDS", 3.0)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "waiting up to 3 s")
        yield


def test_a_run_that_is_alive_is_not_resumed(store, local, short_leases):
    class Resume(recsys.Callback):
        def on_epoch(self, epoch, scores):
            if epoch == 1:
                with pytest.raises(FileExistsError, match="another process is still training"):
                    fit(resume=store)

    assert fit(FRAME, output_dir=store, callbacks=[Resume()]).metrics["test"] == local.metrics["test"]
    assert [lease.read_bytes() for lease in (store / ".writer").iterdir()] == [b""]


def test_a_process_that_was_taken_for_dead_writes_no_more(store):
    class Suspended(recsys.Callback):
        def on_epoch(self, epoch, scores):
            put(store / ".writer/1", "another process")

    with pytest.raises(TakenError, match="another has taken"), pytest.warns(match="no more scalars"):
        fit(FRAME, output_dir=store, callbacks=[Suspended()])
    assert [path.name[-7:] for path in (store / "checkpoints").iterdir()] == ["epoch-1"]


def test_a_run_that_was_killed_before_its_config_leaves_the_folder_free(store, short_leases):
    put(store / ".writer/0", "a killed process")
    with pytest.warns(match="waiting up to 3 s"), new_run(store):
        assert list_files(store) == [".writer/0", ".writer/1"]


@pytest.mark.cluster
def test_two_runs_race_for_one_output(store, tmp_path, short_leases):
    """Both find the folder unused, and then take their leases at the same moment."""
    ready, held = threading.Barrier(2), Url.held

    def race(seed):
        with suppress(FileExistsError):
            return seed, fit(FRAME, 1, seed=seed, output_dir=store)

    with (
        mock.patch.object(Url, "held", lambda url: (ready.wait(60), held(url))[1]),
        ThreadPoolExecutor(2) as threads,
    ):
        ((seed, run),) = filter(None, threads.map(race, [1, 2]))
    assert f"\nseed: {seed}\n" in (store / "config.yaml").read_text()
    assert run.metrics["test"] == fit(resume=store, epochs=1).metrics["test"]


def test_a_run_that_is_copied_out_of_the_store_goes_on(store, local, tmp_path):
    fit(FRAME, 1, output_dir=store)
    saved(tmp_path, {name: (store / name).read_bytes() for name in list_files(store)})
    assert fit(resume=tmp_path).metrics["test"] == local.metrics["test"]


def test_an_export_takes_the_place_of_a_killed_one(minio, store, local, short_leases):
    def refuse(method, path):
        return 403 * (method == "PUT" and path.endswith("/manifest.json"))

    with proxied(minio, refuse), pytest.raises(UserError, match="no access"):
        local.export(bits=4, output_dir=store)
    put(store / ".writer/0", "a killed process")
    with pytest.raises(UserError, match=r"manifest\.json is missing"):
        recsys.load(store)
    put(store / "notes.txt", "the user's")
    with pytest.raises(UserError, match="an export never overwrites"):
        local.export(output_dir=store)
    (store / "notes.txt").unlink()
    assert np.allclose(
        recsys.load(local.export(output_dir=store)).predict(FRAME), local.predict(FRAME), atol=1e-3
    )


def write_thing(draft, content):
    THING.write(saved(draft, {"alike": "for all", "inner/b": content, "z": content}), {})


def read_thing(folder):
    THING.verify(folder, THING.read(folder))
    return (folder / "z").read_bytes()


@pytest.mark.parametrize("replace", [True, False])
def test_two_writers_never_mix(store, replace, short_leases):
    ready = threading.Barrier(2)

    def race(content):
        def write(draft):
            write_thing(draft, content)
            ready.wait()

        try:
            return read_thing(write_output(store / "thing", write, replace=replace)) == content
        except TakenError:
            return None

    with ThreadPoolExecutor(2) as threads:
        assert set(threads.map(race, [b"one", b"two"])) == ({True, None} if replace else {True})


def test_nothing_is_put_if_the_writer_fails(store):
    def write(draft):
        write_thing(draft, "a")
        raise KeyError

    with pytest.raises(KeyError):
        write_output(store / "thing", write, replace=True)
    assert list_files(store) == []


def test_a_put_whose_answer_is_lost_is_not_taken_for_anothers(minio, store):
    calls = count()
    with proxied(minio, after=lambda method, _: 503 * (next(calls) == 0)), atomic_path(store) as draft:
        write_thing(draft, "a")
    assert read_thing(store) == b"a"


@pytest.mark.cluster
@pytest.mark.parametrize("is_brief", [True, False])
def test_the_store_restarts_in_the_middle_of_a_write(minio, store, local, is_brief, short_leases):
    """It is killed with half of a checkpoint's weights. A long outage ends the job, which is then resumed."""
    crashes, restart = [], threading.Thread(target=minio.start)

    def crash(method, path):
        if method == "PUT" and "epoch-2/rank-0" in path and not crashes:
            crashes.append(minio.kill())
            if is_brief:
                restart.start()

    with (
        proxied(minio, halfway=crash, AWS_MAX_ATTEMPTS="10" if is_brief else "1"),
        mock.patch("s3fs.S3FileSystem.retries", 1),
        nullcontext() if is_brief else pytest.raises(UserError, match="cannot read or write"),
        warnings.catch_warnings(action="ignore"),
    ):
        run = fit(FRAME, output_dir=store)
    assert crashes
    if is_brief:
        restart.join()
    else:
        minio.start()
        run = fit(resume=store)
    assert np.array_equal(run.predict(FRAME), local.predict(FRAME))


@pytest.mark.cluster
def test_a_tenth_of_the_requests_fail(minio, store, local):
    calls = count()
    with proxied(minio, lambda *_: 503 * (next(calls) % 10 == 3)) as requests:
        run = fit(
            put(store / "a.csv", as_csv()), output_dir=store / "run", dataset={"cache_dir": store / "c"}
        )
        assert np.array_equal(run.predict(FRAME), local.predict(FRAME))
    assert len(requests) > 100


def test_a_url_is_not_taken_for_a_local_folder(store, local, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = fit(resume=local.path, output_dir=type(tmp_path)(store))
    assert isinstance(run.path, Url)
    assert (run.metrics["test"], list(tmp_path.iterdir())) == (local.metrics["test"], [])
