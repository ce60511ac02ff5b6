"""Taking rows out of the log: those of a user who asks for it, and those that the models have long held."""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

import numpy as np
import pyarrow as pa

from recsys.data import DataError
from recsys.data.arrays import MISSING_HASH, hash_text
from recsys.data.parse.values import read_ids
from recsys.data.schema import name_key
from recsys.serving.state.following import Follower
from recsys.serving.state.store import Entry, Store


def erase(store: Store, column: str, ids: Sequence[Any]) -> int:
    """Remove the events and side rows that have one of `ids` in a column, and return their number."""
    erased, has_column, hashes = 0, [], _hashes(ids)
    if MISSING_HASH in hashes:
        raise DataError("an id to erase is empty")
    for page in store.pages():
        while True:
            changes, count = [], 0
            for position, packed in page:
                entry = Entry.unpack(packed)
                found = [cells for name, cells in entry.columns.items() if name_key(name) == name_key(column)]
                has_column.append(bool(found))
                if (
                    found
                    and (is_erased := np.any([np.isin(_hashes(cells), hashes) for cells in found], 0)).any()
                ):
                    changes.append((position, packed, entry.only(np.flatnonzero(~is_erased).tolist())))
                    count += int(is_erased.sum())
            if not changes or store.replace(changes):
                break
            page = store.read(page[0][0] - 1)  # Another erasure came between.
        erased += count
    if has_column and not any(has_column):
        raise DataError(f"no row that was posted has a column {column[:60]!r}")
    store.finish_erasure()  # Even with none: an earlier try may have failed just here.
    return erased


def expire(store: Store, followers: Sequence[Follower]) -> None:
    """Remove what was posted over `keep_seconds` ago, and is also that much older than each model's last row.

    Until then, a late event can still get into a log, and an earlier model can still be put back.
    """
    ends = [bounds.item(-1) for follower in followers if len(bounds := follower.empty.stored.bounds)]
    covered = min(ends, default=math.inf) - 1e9 * store.keep_seconds
    written = 1e6 * (time.time() - store.keep_seconds)

    def is_due(position: int, packed: bytes) -> bool:
        newest, is_side = Entry.header(packed)
        return position < written and (is_side or newest <= covered)

    def rest_of(packed: bytes) -> bytes:
        newest, is_side = Entry.header(packed)
        if not is_side:
            return b""
        return _unknown_rows(Entry.unpack(packed), followers) if ends and newest <= covered else packed

    for page in store.pages():
        due = list(takewhile(lambda entry: is_due(*entry), page))
        changes = [(position, old, new) for position, old in due if (new := rest_of(old)) != old]
        if (changes and not store.replace(changes)) or len(due) < len(page):
            return  # Another worker is at it, or the rest is newer.


def _unknown_rows(entry: Entry, followers: Sequence[Follower]) -> bytes:
    """A side row stays for as long as the model's own table lacks its key."""
    for follower in followers:
        if side := follower.empty.side_rows.get(name := str(entry.side_table)):
            with suppress(DataError):
                keys = follower.posted.side_rows(name, entry.columns)[0]
                return entry.only(np.flatnonzero(side.find(keys) == len(side.keys)).tolist())
    return b""


def _hashes(ids: Sequence[Any]) -> np.ndarray:
    return hash_text(read_ids(pa.array(["" if cell is None else str(cell) for cell in ids], pa.string()), ""))
