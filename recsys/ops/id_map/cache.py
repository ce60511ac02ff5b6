"""Tables that live on the host, behind a cache of their rows and of their optimizers' state."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from recsys.jagged import JaggedBatch
from recsys.kernels.common.arguments import index_dtype
from recsys.kernels.id_map.arguments import (
    PROBATION,
    Counters,
    Found,
    Ids,
    Overflow,
    RowStore,
    Section,
)
from recsys.ops.backends import id_map_for
from recsys.ops.id_map.hash_map import HashMap, only
from recsys.ops.id_map.host_memory import HostRows, caches, host_zeros, watch
from recsys.ops.id_map.rows import Claims, MovePlans, TensorGroup
from recsys.ops.layout import Layout
from recsys.torch_private import as_plain_tensors, version_of

_VALUES_AT_ONCE = 1 << 24


@dataclass(eq=False)
class _Copy:
    """The cached rows of one tensor."""

    table: int
    host: Tensor
    cached: Tensor
    seen: Sequence[int] = ()  # the host tensor's address and version when it was read


def _versions(tensors: Sequence[Tensor]) -> list[int]:
    """Empty if one is an inference tensor, whose changes are not counted."""
    try:
        return list(map(version_of, tensors))
    except RuntimeError:
        return []


def _marks(hosts: Sequence[Tensor]) -> list[int]:
    return [*map(Tensor.data_ptr, hosts), *_versions(hosts)]


def _recorded(stream: torch.cuda.Stream | None = None) -> torch.cuda.Event:
    """An event that work inside a CUDA graph and work outside it can share."""
    event = torch.cuda.Event(external=True)
    event.record(stream)
    return event


class _Prefetch(NamedTuple):
    """The last prefetch."""

    found: Found
    inputs: Sequence[Tensor]
    versions: list[int]
    number: int

    def has_all_of(self, inputs: Sequence[Tensor], receipt: Tensor | None) -> bool:
        """As far as the host can tell without waiting. If it is ahead, it has the time to ask again."""
        same = (
            list(map(id, inputs)) == list(map(id, self.inputs)) and _versions(inputs) == self.versions != []
        )
        return same and receipt is not None and receipt.item() == self.number


class Cache:
    """For the tables of `layout` that have `cache_rows`. A cached row is newer than the host's."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        sections = [
            Section(
                table.cache_rows,
                limit=table.rows,
                has_padding=int(table.padding_idx is not None),
                padding=table.padding_idx or 0,
                first_flag=PROBATION,
            )
            for table in layout.tables
        ]
        self.hash_map, self.claims = HashMap(layout, layout.first_features, sections, device), Claims()
        self.layout, self.device = layout, self.hash_map.device
        self.tables = [index for index, table in enumerate(layout.tables) if table.cache_rows]
        self._slot_dtype = index_dtype(max(rows for rows, _ in layout.resident_shapes))
        self._copies: dict[int, _Copy] = {}  # by the host tensor's id
        self._saved: set[int] = set()  # those whose host tensors have every update
        self._marks: list[int] = []
        self._plans = MovePlans()
        self._stream = torch.cuda.Stream(self.device, priority=-1) if self.device.type == "cuda" else None
        self._in_flight: object = None  # what the stream may still read
        self._prefetched: _Prefetch | None = None
        self.deferred: JaggedBatch | None = None  # to be prefetched after the next call
        # The number of the last prefetch that had room for all its ids. On a CPU, a change to the ids through
        # NumPy would go unseen.
        self._receipt = (
            torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=True) if self._stream else None
        )
        self._prefetches = 0
        # When each captured call has its slots, and its rows; and when the last other call has both.
        self._placed: list[torch.cuda.Event] = []
        self._fetched: list[torch.cuda.Event] = []
        self._fetched_eagerly: Any = self._stream and torch.cuda.Event()
        # When the last prefetch has moved its rows. A CUDA graph waits for it anew in every replay.
        self._moved: Any = self._stream and _recorded(self._stream)
        caches.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Cache, (self.layout, self.device)

    def __del__(self) -> None:
        if getattr(self, "_in_flight", None) is not None and self._stream is not None:
            self._stream.synchronize()

    def follow(self, groups: Sequence[TensorGroup], *, loaded: bool = False) -> None:
        """Cache these tensors. Those that are new, or have been written to, are read again."""
        hosts = [host for group in groups for host in group.tensors.values()]
        if (groups is self._plans.groups and self._marks == _marks(hosts)) or self.device.type == "meta":
            return
        self.wait()
        copies = {
            id(host): self._read(table, host, loaded)
            for group in groups
            for table, host in group.tensors.items()
        }
        self._copies, self._marks = copies, _marks(hosts)
        kinds = [
            {table: RowStore(host, self.resident(host)) for table, host in group.tensors.items()}
            for group in groups
        ]
        self._plans.renew(groups, kinds, self.hash_map.entries)

    @torch.inference_mode(False)
    def _read(self, table: int, host: Tensor, loaded: bool) -> _Copy:
        copy, described = self._copies.get(id(host)), self.layout.tables[table]
        if copy is not None and copy.seen == _marks([host]):
            return copy
        if host.shape not in (self.layout.shapes[table], (described.rows,)):
            raise ValueError(
                f"table {described.name!r} must have the shape {self.layout.shapes[table]}, "
                f"got {tuple(host.shape)}"
            )
        # Whatever a parameter's new `.data` was computed from had every update.
        replaced = copy is not None and isinstance(host, HostRows) and copy.seen[:1] != [host.data_ptr()]
        if copy is not None and not (loaded or replaced) and self._is_newer(copy):
            self._keep_cached_rows(copy)
        watch(host)
        if not (host.is_cpu and host.is_contiguous() and (self._stream is None or host.is_pinned())):
            host.data = host_zeros(host.shape, host.dtype, self.device).copy_(host.data)
        shape = (described.cache_rows, *host.shape[1:])
        if copy is None or copy.cached.dtype != host.dtype:
            copy = _Copy(table, host, torch.zeros(shape, dtype=host.dtype, device=self.device))
        for rows, cached in self._blocks(copy):
            cached.copy_(host.data[rows])
        copy.seen = _marks([host])
        self._saved.add(id(host))
        return copy

    def _is_newer(self, copy: _Copy) -> bool:
        """Whether the cache may hold updates that the host tensor lacks. A CUDA graph makes them unseen."""
        return bool(self._fetched) or id(copy.host) not in self._saved

    def _keep_cached_rows(self, copy: _Copy) -> NoReturn:
        """A write has reached the host tensor through a tensor that was behind the cache."""
        self.write_back([copy.host])
        copy.seen = _marks([copy.host])
        raise RuntimeError(
            f"table {self.layout.tables[copy.table].name!r}, or its optimizer's state, was changed through a "
            "tensor that lacked the latest steps, such as one from state_dict(). The cached rows keep their "
            "trained values, and only the others have changed; change the parameter itself, or use "
            "load_state_dict()"
        )

    def tensors_in(self, address: int) -> list[Tensor]:
        """Those in the storage that begins there."""
        hosts = (copy.host for copy in self._copies.values())
        return [host for host in hosts if host.untyped_storage().data_ptr() == address]

    def read_again(self, hosts: Sequence[Tensor]) -> None:
        """They were written back, and then changed. At once, since a CUDA graph may run next."""
        for host in hosts:
            self._copies[id(host)].seen = ()
            self._read(self._copies[id(host)].table, host, loaded=True)
        self._marks = []

    def _blocks(self, copy: _Copy) -> Iterable[tuple[Tensor, Tensor]]:
        """Row numbers, and their part of the cache. Waits for the device."""
        rows, size = self.hash_map.ids(copy.table).cpu(), _VALUES_AT_ONCE // copy.host[0].numel() + 1
        return zip(rows.split(size), copy.cached.data[: len(rows)].split(size), strict=True)

    def resident(self, tensor: Tensor) -> Tensor:
        """What kernels take in place of `tensor`."""
        copy = self._copies.get(id(tensor))
        return tensor if copy is None else copy.cached

    def read(self, host: Tensor, rows: Tensor) -> Tensor:
        """The present values of these rows, on the device. It fetches nothing."""
        if (copy := self._copies.get(id(host))) is None:
            return host.detach()[rows]
        self.wait(on_host=True)
        slots = self.hash_map.find(only(copy.table, rows, self.layout.tables), torch.int64).rows
        return copy.cached[slots].where((slots >= 0)[:, None], host.detach()[rows.cpu()].to(self.device))

    def note_update(self) -> None:
        self._saved.clear()

    def write_back(self, hosts: Iterable[Tensor] | None) -> None:
        """Bring these up to date, or all. Their rows stay cached."""
        self.wait(on_host=True)
        for copy in filter(None, map(self._copies.get, self._copies if hosts is None else map(id, hosts))):
            if self._is_newer(copy):
                with as_plain_tensors():
                    for rows, cached in self._blocks(copy):
                        copy.host.data.index_copy_(0, rows, cached.cpu())
                self._saved.add(id(copy.host))

    def notice_writes(self) -> None:
        """Notice any write to them, before they are written to in turn."""
        self.follow(self._plans.groups)

    def wait(self, *, on_host: bool = False) -> None:
        """Have the current stream wait for prefetched rows. `on_host` waits until no kernel is moving any."""
        if self._in_flight is not None or self._is_capturing():
            torch.cuda.current_stream(self.device).wait_event(self._moved)
        if not self._placed:  # Beside CUDA graphs, the next prefetch may come on another stream than this.
            self._in_flight = None
        if on_host and self._stream is not None:
            torch.cuda.synchronize(self.device)

    def _is_capturing(self) -> bool:
        return self._stream is not None and torch.cuda.is_current_stream_capturing()

    def fetch(self, ids: Ids, held: Sequence[Found], inputs: Sequence[Tensor] = ()) -> Found:
        """The slot of each id, with its row in it. `inputs` are the tensors that the ids were made from."""
        prefetched, self._prefetched = self._prefetched, None
        backend, capturing = id_map_for(self.device), self._is_capturing()
        if prefetched and inputs and not capturing and prefetched.has_all_of(inputs, self._receipt):
            self.wait()
            return prefetched.found
        found, moves = self.hash_map.place(ids, self._slot_dtype, held, self.hash_map.refusing(is_cache=True))
        if capturing:
            self._placed.append(_recorded())
        order = backend.order_moves(moves, self._plans) if prefetched is None or capturing else None
        self.wait()
        backend.swap(moves, self._plans, order)
        if capturing:
            self._fetched.append(_recorded())
        elif self._fetched:
            torch.cuda.current_stream(self.device).record_event(self._fetched_eagerly)
        return found

    @property
    def is_ahead(self) -> bool:
        """Whether rows have been prefetched since the last call."""
        return self._prefetched is not None

    def prefetch(self, make_ids: Callable[[], Ids], held: Sequence[Found], inputs: Sequence[Tensor]) -> None:
        """Begin to fetch as many rows as there is room for.

        Their slots are chosen on the current stream, while the last prefetch may still be moving its rows.
        """
        if self._is_capturing():
            return
        if self._placed:
            for event in (*self._placed, self._fetched_eagerly):
                torch.cuda.current_stream(self.device).wait_event(event)
            # As a part of the last call, whose step marks all rows that are in use.
            self.hash_map.entries.counters[:, Counters._fields.index("clock")].sub_(1)
            _, moves = self.hash_map.place(make_ids(), self._slot_dtype, (), Overflow())
        else:
            self._prefetches = self._prefetches % 2**30 + 1
            overflow = Overflow(mailbox=self._receipt, sender=self._prefetches)
            found, moves = self.hash_map.place(make_ids(), self._slot_dtype, held, overflow)
            self._prefetched = _Prefetch(found, inputs, _versions(inputs), self._prefetches)
        backend = id_map_for(self.device)
        order = backend.order_moves(moves, self._plans)
        if self._stream is None:
            return backend.swap(moves, self._plans, order)
        self.wait()  # so that what the last prefetch has read may be freed
        self._in_flight = moves, order
        self._stream.wait_stream(torch.cuda.current_stream(self.device))
        for event in self._fetched:
            self._stream.wait_event(event)
        with self._stream:
            backend.swap(moves, self._plans, order)
        self._moved.record(self._stream)
