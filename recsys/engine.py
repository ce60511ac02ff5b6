"""The engine for joins, sorts and windows beyond memory: DuckDB, in this process, with no file of its own."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from recsys.host import available_cores, host_memory

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_MEMORY_SHARE, _LEAST_BYTES = 0.125, 256 << 20
_THREAD_BYTES = 128 << 20  # DuckDB needs so much of its limit for each.


@contextmanager
def connect(folder: Path | None = None, sharers: int = 1) -> Iterator["DuckDBPyConnection"]:
    """What does not fit in its share of memory goes into `folder`, by default the system's temporary one.

    `sharers` is the number of processes that each do a part of the query, perhaps on one machine.
    """
    import duckdb

    limit = max(int((host_memory() or 8 << 30) * _MEMORY_SHARE / sharers), _LEAST_BYTES)
    with (
        TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as spill,
        duckdb.connect(
            config={
                "memory_limit": f"{limit}B",
                "threads": min(available_cores(1), limit // _THREAD_BYTES),
                "temp_directory": spill,
                "autoinstall_known_extensions": False,
                "autoload_known_extensions": False,
                "python_enable_replacements": False,
            }
        ) as connection,
    ):
        connection.execute("SET enable_progress_bar = false")
        try:
            yield connection
        except duckdb.IOException as error:  # As a rule, the disk that it spills to is full.
            raise OSError(str(error)) from error
        except duckdb.OutOfMemoryException as error:
            raise MemoryError(str(error).splitlines()[0]) from error
