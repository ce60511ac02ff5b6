import duckdb
import pytest

from recsys.engine import connect


@pytest.mark.parametrize(("cores", "expected"), [(2, 2), (64, 8)])
def test_every_thread_has_the_memory_that_duckdb_needs_for_one(monkeypatch, cores, expected):
    plain = duckdb.connect
    monkeypatch.setattr(duckdb, "connect", lambda config: plain(config={"threads": cores} | config))
    with connect() as engine:
        found = engine.sql("SELECT current_setting('threads'), current_setting('memory_limit')").fetchall()
    assert found == [(expected, "953.6 MiB")]
