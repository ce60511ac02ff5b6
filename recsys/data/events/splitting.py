"""From the rows of a log to each user's events in order, each in its split."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import pyarrow.compute as pc

from recsys.config.dataset import DatasetSettings
from recsys.data.arrays import count_distinct, find_hashes, is_placeholder, mix, offsets_of, permutation
from recsys.data.cache.cuts import cut_sorted, ties_in
from recsys.data.cache.partition import SPLITS
from recsys.data.errors import DataError
from recsys.data.events.log import TEST, TRAIN, VALID, Events, Ids, event_keys, is_among
from recsys.data.events.reading import Log
from recsys.data.prefetch import map_ahead

_FREE = 3  # An event that has no split yet.
# Users come back to items if so many of their events are returns.
_LEAST_REPEATS = 0.05
_FEWEST_PAIRS = 50  # Fewer may all come twice by chance.
_LEAST_OVERLAP = 0.8  # Of the shorter of two logs with no time, for one to go on from within the other.
_MOST_LATE = 0.2  # Of the new events of known users.


def split_events(
    logs: Mapping[str, Log],
    earlier: Events | None,
    user_ids: Ids,
    item_ids: Ids,
    listed: np.ndarray,
    config: DatasetSettings,
    *,
    has_clock: bool,
) -> Events:
    """`logs` are by split. The events of an `earlier` run stay, and none that it trained on is held out."""
    parts = []
    for name, log in logs.items():
        split = _FREE if name == "train" else SPLITS.index(name)
        users, items = _positions(user_ids, log.users), _positions(item_ids, log.items)
        parts.append((users, items, log.times, np.full(len(users), split, np.uint8)))
    users, items, times, splits = map(np.concatenate, zip(*parts, strict=True))
    del parts
    if earlier is not None:
        old_users = _positions(user_ids, earlier.user_ids.hashes).repeat(np.diff(earlier.offsets))
        old_items = _positions(item_ids, earlier.item_ids.hashes)[earlier.items]
        old, new = event_keys(old_users, old_items, earlier.times), event_keys(users, items, times)
        splits[is_among(new, old[earlier.splits == TRAIN])] = TRAIN
        kept = ~(
            _repeated_without_time(old, new) if earlier.repeats and not len(times) else is_among(old, new)
        )
        if len(times) and not has_clock:
            is_new = ~is_among(new, old)
            _check_order(old_users, earlier.times, users[is_new], times[is_new], len(user_ids))
        users, items = np.append(old_users[kept], users), np.append(old_items[kept], items)
        times = np.append(earlier.times[kept], times) if len(times) else times
        splits = np.pad(splits, (int(kept.sum()), 0), constant_values=TRAIN)

    # Events at one time, or with none, are taken to have happened in the order of the rows.
    by_time = times.argsort(kind="stable") if len(times) else np.arange(len(users))
    wanted = [split for split in (TEST, VALID) if _fraction(config, split) and SPLITS[split] not in logs]
    if config.split != "last":
        _deal(splits, times, by_time, wanted, config)
    order = _by_user(users, by_time)
    for split in wanted if config.split == "last" else ():
        left = order[np.isin(splits[order], (TRAIN, _FREE))]
        keys = event_keys(users[left], items[left], times[left]) if len(times) else left
        splits[left[_is_last(users[left], keys) & (splits[left] == _FREE)]] = split
    splits[splits == _FREE] = TRAIN
    _check_sizes(splits, [*wanted, *(SPLITS.index(name) for name in logs)], config)

    if not len(times):
        order = _by_user(users, permutation(len(users), config.seed, 2))
    users, items, splits = users[order], items[order], splits[order]
    times = times[order] if len(times) else times
    repeats = _has_repeats(users, items, times, splits < TEST) if config.repeats is None else config.repeats
    _check_users(user_ids, lengths := np.bincount(users, minlength=len(user_ids)))
    _check_items(item_ids, np.bincount(items, minlength=len(item_ids)))
    return Events(user_ids, item_ids, offsets_of(lengths), items, times, splits, listed, has_clock, repeats)


def _positions(ids: Ids, hashes: np.ndarray) -> np.ndarray:
    pieces = np.array_split(hashes, len(hashes) // 2**22 + 1)
    return np.concatenate(
        list(map_ahead(lambda piece: find_hashes(ids.hashes, piece).astype(np.int32), pieces))
    )


def _repeated_without_time(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Which `old` events come again in `new`. None do if so few match that those are returns to an item."""

    def numbered(keys: np.ndarray) -> np.ndarray:
        order, places = keys.argsort(kind="stable"), np.empty_like(keys)
        in_order = keys[order]
        places[order] = np.arange(len(keys)) - in_order.searchsorted(in_order)
        return mix(keys) + places

    is_repeated = is_among(numbered(old), numbered(new))
    return is_repeated & (is_repeated.sum() >= _LEAST_OVERLAP * min(len(old), len(new)))


def _check_order(
    old_users: np.ndarray, old_times: np.ndarray, users: np.ndarray, times: np.ndarray, count: int
) -> None:
    """A counter that starts again in each file would put a user's new events among the old ones."""
    never = np.iinfo(np.int64).min
    last = np.full(count, never)
    np.maximum.at(last, old_users, old_times)
    early, returning = np.count_nonzero(times < last[users]), np.count_nonzero(last[users] > never)
    if early > _MOST_LATE * returning and times.min() <= np.quantile(old_times, 0.1):
        raise DataError(
            f"dataset.time is a counter, and it puts {early:,} new events before their users' last ones in "
            "the earlier run; let it count on from there, or train a new model with real times"
        )


def _is_last(users: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Each user's last event and its copies, unless that is also the first."""
    firsts = np.flatnonzero(np.diff(users, prepend=-1))
    lengths = np.diff(firsts, append=len(users))
    last = keys[firsts + lengths - 1]
    return (keys == last.repeat(lengths)) & (keys[firsts] != last).repeat(lengths)


def _by_user(users: np.ndarray, order: np.ndarray) -> np.ndarray:
    """`order`, with each user's events together. A plain sort is many times faster than a stable one."""
    keys = users[order].astype(np.int64) << 32
    keys |= np.arange(len(users))
    keys.sort()
    keys &= 2**32 - 1
    return order[keys]


def _fraction(config: DatasetSettings, split: int) -> float:
    return config.test_fraction if split == TEST else config.valid_fraction


def _deal(
    splits: np.ndarray, times: np.ndarray, by_time: np.ndarray, wanted: list[int], config: DatasetSettings
) -> None:
    """Hold out shares of the free events."""
    free = by_time[splits[by_time] == _FREE]
    valid, test = (max(round(len(free) * _fraction(config, at)), 1) * (at in wanted) for at in (VALID, TEST))
    shares = len(free) - valid - test, valid, test
    if shares[0] < 1:
        return
    cuts = [shares[0], shares[0] + valid]
    if config.split == "ordered":
        free.sort()
    elif config.split == "random" or not len(times):
        free = free[permutation(len(free), config.seed, 1)]
    else:
        cuts = cut_sorted(partial(ties_in, times[free]), shares, may_part_ties=config.split == "auto")
    splits[free[cuts[0] : cuts[1]]], splits[free[cuts[1] :]] = VALID, TEST


def _check_sizes(splits: np.ndarray, wanted: list[int], config: DatasetSettings) -> None:
    sizes = np.bincount(splits, minlength=len(SPLITS))
    for name in (SPLITS[split] for split in wanted if not sizes[split]):
        cause = "no user has enough new events" if config.split == "last" else "there are too few new events"
        raise DataError(
            f"{cause} to hold out any as the {name} split; give a longer log, or set "
            f"dataset.{name}_fraction=0 and no dataset.{name}_path"
        )


def _busy_placeholder(ids: Ids, counts: np.ndarray) -> int | None:
    """An id such as NA may be a name, but not if it has far more events than any other."""
    is_vague, busiest = is_placeholder(ids.hashes), int(counts.argmax())
    is_busy = is_vague[busiest] and counts[busiest] > 2 * counts[~is_vague].max(initial=0) + 10
    return busiest if is_busy else None


def _check_users(users: Ids, counts: np.ndarray) -> None:
    if (at := _busy_placeholder(users, counts)) is not None:
        raise DataError(
            f"{counts[at]:,} events have the user {users.text[at].as_py()!r}, which seems to "
            "stand for many visitors; leave those rows out, or give each visit an id of its own"
        )


def _check_items(items: Ids, counts: np.ndarray) -> None:
    """Even a rare placeholder could be recommended. Among codes with digits, a word is no item's name."""
    at, is_vague = _busy_placeholder(items, counts), is_placeholder(items.hashes) & (counts > 0)
    if at is None and is_vague.any():
        is_code = np.asarray(pc.match_substring_regex(items.text, r"^\S*\d\S*$"))
        if (words := np.flatnonzero(is_vague & ~is_code)).size and is_code.sum() > 0.9 * (~is_vague).sum():
            at = words[0]
    if at is not None:
        raise DataError(
            f"{counts[at]:,} events have the item {items.text[at].as_py()!r}, which seems to stand for a "
            "missing one; leave those rows out, or if it is an item give it another id"
        )


def _has_repeats(users: np.ndarray, items: np.ndarray, times: np.ndarray, counted: np.ndarray) -> bool:
    """A row that was logged twice is no return. With no time, that shows only if the whole log was."""

    def distinct(times: np.ndarray) -> int:
        (keys := event_keys(users, items, times)[counted]).sort()
        return int(np.count_nonzero(keys[1:] != keys[:-1])) + 1

    if len(times):
        events = distinct(times)
    else:
        sizes = count_distinct(event_keys(users, items, times))[1]
        events = counted.sum() // (np.gcd.reduce(sizes) if len(sizes) >= _FEWEST_PAIRS else 1)
    return bool(events - distinct(times[:0]) >= _LEAST_REPEATS * events)
