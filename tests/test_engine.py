import pytest

from recsys import engine


@pytest.mark.parametrize(
    ("cores", "gibibytes", "expected"),
    [(2, 8, (2, "1.0 GiB")), (64, 8, (8, "1.0 GiB")), (16, 128, (16, "16.0 GiB")), (4, 1, (2, "256.0 MiB"))],
)
def test_every_thread_has_the_memory_that_duckdb_needs_for_one(monkeypatch, cores, gibibytes, expected):
    monkeypatch.setattr(engine, "available_cores", lambda sharers: cores)
    monkeypatch.setattr(engine, "host_memory", lambda: gibibytes << 30)
    with engine.connect() as connection:
        found = connection.sql(
            "SELECT current_setting('threads'), current_setting('memory_limit')"
        ).fetchall()
    assert found == [expected]
