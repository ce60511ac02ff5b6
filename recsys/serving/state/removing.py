"""Taking rows out of the log: the oldest, which a snapshot then stands for, and a user's who asks for it.

No lock is needed. A snapshot counts once it has replaced the one that it began from, and only then is
anything removed. What a crash leaves behind is not counted, and goes with the next snapshot.
"""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from recsys.data import DataError
from recsys.data.arrays import MISSING_HASH, hash_text
from recsys.data.derive.live_state import LiveState
from recsys.data.parse.values import read_ids
from recsys.data.schema import Schema, name_key
from recsys.serving.state.following import Follower, release_memory
from recsys.serving.state.snapshot import LOWEST, Snapshot, as_chunks
from recsys.serving.state.store import Change, Entry, Kind, Page, Store, header

_STEP_BYTES = 2**24  # Of the log, to compact at a time, or more if the snapshot to be rewritten is large.
_CHANGES = 64  # In one transaction, which other writers wait for.


def compact(store: Store, followers: Sequence[Follower], *, by_age: bool) -> bool:
    """Fold the oldest events into the snapshot, once the log takes half of the room. True if more are due.

    Args:
        by_age: Also those posted over `keep_seconds` ago, and that much older than each model's last row.
            Until then, a late event can still get into a log, and an earlier model can still be put back.
    """
    status, (snapshot, head) = store.status(), Snapshot.latest(store)
    is_large = status.size - snapshot.size > (store.most_bytes - snapshot.size) / 2
    # A host with a model that the snapshot has left behind would drop the chunks of the one that replaced it.
    if not (is_large or by_age) or any(follower.lacks_events(snapshot) for follower in followers):
        return False
    ends = [bounds.item(-1) for follower in followers if len(bounds := follower.empty.stored.bounds)]
    covered = min(ends, default=math.inf) - 1e9 * store.keep_seconds
    written = 1e6 * (time.time() - store.keep_seconds)
    room, oldest = min(max(_STEP_BYTES, 4 * snapshot.size), store.most_bytes / 4), Page()
    for position, packed in chain.from_iterable(store.pages(0, status.last)):
        if position > snapshot.position:
            newest, kind = header(packed)
            is_old = position < written and (kind == Kind.SIDE_ROWS or newest <= covered)
            if room <= 0 or not (is_large or is_old):
                break
            room -= len(packed)
        oldest.append((position, packed))
    side_rows = list(_needed_side_rows(oldest, followers, covered if ends else -math.inf))
    is_changed = any(old != new for _, old, new in side_rows) or any(
        at > snapshot.position for at, _ in oldest
    )
    if is_changed or snapshot.size > store.most_bytes / 2:  # A later model needs less of a large one.
        _replace_snapshot(store, followers, snapshot, head, oldest, side_rows)
        release_memory()
    return room <= 0


def erase(store: Store, followers: Sequence[Follower], column: str, ids: Sequence[Any]) -> int:
    """Remove the events and side rows that have one of `ids` in a column, and return their number.

    The snapshot loses the histories and totals that are kept by that column, and theirs in other histories.
    """
    erased, hashes = 0, _hashes(ids)
    if MISSING_HASH in hashes:
        raise DataError("an id to erase is empty")

    def spellings(names: Any) -> list[str]:
        return [name for name in names if name_key(name) == name_key(column)]

    is_known = any(spellings(follower.empty.schema.columns) for follower in followers)
    for page in store.pages(0, store.status().last):
        for position, packed in page:
            while packed and header(packed)[1] != Kind.SNAPSHOT:
                entry = Entry.unpack(packed)
                found = [np.isin(_hashes(entry.columns[name]), hashes) for name in spellings(entry.columns)]
                is_known, is_erased = is_known or bool(found), np.any(found, 0)
                if not is_erased.any():
                    break
                if store.replace([(position, packed, entry.only(np.flatnonzero(~is_erased).tolist()))]):
                    erased += int(is_erased.sum())
                    break
                packed = dict(store.read(position - 1, 1)).get(position, b"")  # Another change came between.
    if not is_known:
        raise DataError(f"neither the models nor the rows that were posted have a column {column[:60]!r}")

    def without(state: LiveState) -> LiveState:
        for name in spellings(state.schema.columns):
            state = state.without(name, _hashes(ids, state.schema.id_rules))
        return state

    # Even with no snapshot, so that a compaction fails if it has read what is now erased.
    is_done = False
    while not is_done:
        snapshot, head = Snapshot.latest(store)
        oldest = list(chain.from_iterable(store.pages(0, snapshot.position)))
        side_rows = [(at, packed, packed) for at, packed in oldest if header(packed)[1] == Kind.SIDE_ROWS]
        is_done = _replace_snapshot(store, followers, snapshot, head, oldest, side_rows, without)
    store.finish_erasure()  # Even with none: an earlier try may have failed just here.
    return erased


def _replace_snapshot(
    store: Store,
    followers: Sequence[Follower],
    snapshot: Snapshot,
    head: bytes,
    oldest: Page,
    side_rows: list[Change],
    edit: Callable[[LiveState], LiveState] = lambda state: state,
) -> bool:
    """By one of the `oldest` entries. False if `head`, the entry at position 0, has changed meanwhile."""
    events = [entry for entry in oldest if header(entry[1])[1] != Kind.SIDE_ROWS]
    chunks = {
        follower.model: as_chunks(replace(edit(follower.fold(oldest)), side_rows={}).arrays())
        for follower in followers
        if events and follower.empty.schema.lagged and not follower.lacks_events(snapshot)
    }
    added = [(position, b"", chunk) for position, chunk in chain(*chunks.values())]
    packed = Snapshot(
        max([snapshot.time, *(header(entry)[0] for _, entry in events)]),
        max([snapshot.position, *(position for position, _ in oldest[-1:])]),
        sum(len(new) for _, _, new in added + side_rows),
        {model: (page[0][0] - 1, page[-1][0]) for model, page in chunks.items()},
    ).pack()
    # Listed now, since chunks that are written later may be those of a snapshot that follows this one.
    unneeded = list(chain(events[:-1], *store.pages(LOWEST, -1)))
    _apply(store, added)
    if not store.replace([(0, head, packed), *((position, old, packed) for position, old in events[-1:])]):
        _apply(store, [(position, chunk, b"") for position, _, chunk in added])
        return False
    _apply(store, [(position, old, b"") for position, old in unneeded] + side_rows)
    return True


def _apply(store: Store, changes: list[Change]) -> None:
    """Those that another has not come before."""
    changes = [(position, old, new) for position, old, new in changes if old != new]
    for start in range(0, len(changes), _CHANGES):
        if not store.replace(some := changes[start : start + _CHANGES]):
            for change in some:
                store.replace([change])


def _needed_side_rows(entries: Page, followers: Sequence[Follower], covered: float) -> Iterator[Change]:
    """A row goes once a later one replaces it, or if it is `covered` and the model's table has its key."""
    later: dict[tuple[str, ...], set[int]] = defaultdict(set)
    for position, packed in reversed(entries):
        if header(packed)[1] == Kind.SIDE_ROWS:
            name = str((entry := Entry.unpack(packed)).side_table)
            rest = b"" if entry.time <= covered else packed
            with suppress(DataError):  # The model has no such table, or reads it otherwise.
                keys = followers[0].posted.side_rows(name, entry.columns)[0]
                side, replaced = followers[0].empty.side_rows[name], later[name, *sorted(entry.columns)]
                is_needed = (side.find(keys) == len(side.keys)) | (entry.time > covered)
                is_needed &= [key not in replaced for key in keys.tolist()]
                replaced.update(keys.tolist())
                rest = packed if is_needed.all() else entry.only(np.flatnonzero(is_needed).tolist())
            yield position, packed, rest


def _hashes(ids: Sequence[Any], rules: int = Schema.id_rules) -> np.ndarray:
    text = pa.array(["" if cell is None else str(cell) for cell in ids], pa.string())
    return hash_text(read_ids(text, "", rules))
