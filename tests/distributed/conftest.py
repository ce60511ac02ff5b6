from functools import cache

import pytest

from tests.distributed.worlds import World


@pytest.fixture(scope="session")
def worlds(tmp_path_factory):
    """`worlds(size)` gives the same processes to every test."""
    started = []

    @cache
    def world(*arguments):
        started.append(World(tmp_path_factory, *arguments))
        return started[-1]

    yield world
    for each in started:
        each.stop()
