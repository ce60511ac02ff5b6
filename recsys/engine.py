"""The engine for joins, sorts and windows beyond memory: DuckDB, in this process, with no file of its own."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

MEMORY_LIMIT = "1GB"
_MOST_THREADS = 8  # DuckDB needs 125 MB of that limit for each.


@contextmanager
def connect(folder: Path | None = None) -> Iterator["DuckDBPyConnection"]:
    """What does not fit in `MEMORY_LIMIT` goes into `folder`, by default the system's temporary one."""
    import duckdb

    with (
        TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as spill,
        duckdb.connect(
            config={
                "memory_limit": MEMORY_LIMIT,
                "temp_directory": spill,
                "autoinstall_known_extensions": False,
                "autoload_known_extensions": False,
                "python_enable_replacements": False,
            }
        ) as connection,
    ):
        # Its own choice follows the cores that the process may use.
        ((threads,),) = connection.execute("SELECT current_setting('threads')").fetchall()
        connection.execute(f"SET threads = {min(threads, _MOST_THREADS)}")
        connection.execute("SET enable_progress_bar = false")
        yield connection
