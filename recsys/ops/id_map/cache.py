"""Tables that live on the host, behind a cache of their rows and of their optimizers' state."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from recsys.jagged import JaggedBatch
from recsys.kernels.common.arguments import index_dtype
from recsys.kernels.id_map.arguments import ON_TRIAL, Answer, Books, Found, Home, Ids, Moves, Section
from recsys.ops.backends import directory_for
from recsys.ops.id_map.hash_map import Directory, only
from recsys.ops.id_map.host_memory import HostRows, caches, host_zeros, watch
from recsys.ops.id_map.rows import Claims, Plane, Spans
from recsys.ops.layout import Layout
from recsys.torch_private import as_plain_tensors, version_of

_VALUES_AT_ONCE = 1 << 24


@dataclass(eq=False)
class _Copy:
    """The cached rows of one tensor."""

    table: int
    home: Tensor
    cached: Tensor
    seen: Sequence[int] = ()  # the home's address and version when it was read


def _versions(tensors: Sequence[Tensor]) -> list[int]:
    """Empty if one is an inference tensor, whose changes are not counted."""
    try:
        return list(map(version_of, tensors))
    except RuntimeError:
        return []


def _marks(homes: Sequence[Tensor]) -> list[int]:
    return [*map(Tensor.data_ptr, homes), *_versions(homes)]


class _Ahead(NamedTuple):
    """The last prefetch."""

    found: Found
    given: Sequence[Tensor]
    versions: list[int]
    number: int

    def has_all_of(self, given: Sequence[Tensor], receipt: Tensor | None) -> bool:
        """As far as the host can tell without waiting. If it is ahead, it has the time to ask again."""
        same = list(map(id, given)) == list(map(id, self.given)) and _versions(given) == self.versions != []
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
                first_mark=ON_TRIAL,
            )
            for table in layout.tables
        ]
        self.directory, self.claims = Directory(layout, layout.first_features, sections, device), Claims()
        self.layout, self.device = layout, self.directory.device
        self.tables = [index for index, table in enumerate(layout.tables) if table.cache_rows]
        self._slot_dtype = index_dtype(max(rows for rows, _ in layout.resident_shapes))
        self._copies: dict[int, _Copy] = {}  # by the home's id
        self._saved: set[int] = set()  # those whose homes have every update
        self._marks: list[int] = []
        self._spans = Spans()
        self._stream = torch.cuda.Stream(self.device, priority=-1) if self.device.type == "cuda" else None
        self._in_flight: Moves | None = None
        self._ahead: _Ahead | None = None
        self.deferred: JaggedBatch | None = None  # to be prefetched after the next call
        # The number of the last prefetch that had room for all its ids. On a CPU, a change to the ids through
        # NumPy would go unseen.
        self._receipt = (
            torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=True) if self._stream else None
        )
        self._prefetches = 0
        # When each captured call has its rows, and then the last other one.
        self._fetched: list[torch.cuda.Event] = []
        self._fetched_eagerly: Any = self._stream and torch.cuda.Event()
        caches.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Cache, (self.layout, self.device)

    def __del__(self) -> None:
        if getattr(self, "_in_flight", None) is not None and self._stream is not None:
            self._stream.synchronize()

    def follow(self, planes: Sequence[Plane], *, loaded: bool = False) -> None:
        """Cache these tensors. Those that are new, or have been written to, are read again."""
        homes = [home for plane in planes for home in plane.tensors.values()]
        if (planes is self._spans.planes and self._marks == _marks(homes)) or self.device.type == "meta":
            return
        self.wait()
        copies = {
            id(home): self._read(table, home, loaded)
            for plane in planes
            for table, home in plane.tensors.items()
        }
        self._copies, self._marks = copies, _marks(homes)
        kinds = [
            {table: Home(home, self.twin(home)) for table, home in plane.tensors.items()} for plane in planes
        ]
        self._spans.renew(planes, kinds, self.directory.entries)

    @torch.inference_mode(False)
    def _read(self, table: int, home: Tensor, loaded: bool) -> _Copy:
        copy, described = self._copies.get(id(home)), self.layout.tables[table]
        if copy is not None and copy.seen == _marks([home]):
            return copy
        if home.shape not in (self.layout.shapes[table], (described.rows,)):
            raise ValueError(
                f"table {described.name!r} must have the shape {self.layout.shapes[table]}, "
                f"got {tuple(home.shape)}"
            )
        # Whatever a parameter's new `.data` was computed from had every update.
        replaced = copy is not None and isinstance(home, HostRows) and copy.seen[:1] != [home.data_ptr()]
        if copy is not None and not (loaded or replaced) and self._is_newer(copy):
            self._keep_cached_rows(copy)
        watch(home)
        if not (home.is_cpu and home.is_contiguous() and (self._stream is None or home.is_pinned())):
            home.data = host_zeros(home.shape, home.dtype, self.device).copy_(home.data)
        shape = (described.cache_rows, *home.shape[1:])
        if copy is None or copy.cached.dtype != home.dtype:
            copy = _Copy(table, home, torch.zeros(shape, dtype=home.dtype, device=self.device))
        for rows, cached in self._blocks(copy):
            cached.copy_(home.data[rows])
        copy.seen = _marks([home])
        self._saved.add(id(home))
        return copy

    def _is_newer(self, copy: _Copy) -> bool:
        """Whether the cache may hold updates that the home lacks. A CUDA graph makes them unseen."""
        return bool(self._fetched) or id(copy.home) not in self._saved

    def _keep_cached_rows(self, copy: _Copy) -> NoReturn:
        """A write has reached the home through a tensor that was behind the cache."""
        self.write_back([copy.home])
        copy.seen = _marks([copy.home])
        raise RuntimeError(
            f"table {self.layout.tables[copy.table].name!r}, or its optimizer's state, was changed through a "
            "tensor that lacked the latest steps, such as one from state_dict(). The cached rows keep their "
            "trained values, and only the others have changed; change the parameter itself, or use "
            "load_state_dict()"
        )

    def homes_in(self, address: int) -> list[Tensor]:
        """Those in the storage that begins there."""
        homes = (copy.home for copy in self._copies.values())
        return [home for home in homes if home.untyped_storage().data_ptr() == address]

    def read_again(self, homes: Sequence[Tensor]) -> None:
        """They were written back, and then changed. At once, since a CUDA graph may run next."""
        for home in homes:
            self._copies[id(home)].seen = ()
            self._read(self._copies[id(home)].table, home, loaded=True)
        self._marks = []

    def _blocks(self, copy: _Copy) -> Iterable[tuple[Tensor, Tensor]]:
        """Row numbers, and their part of the cache. Waits for the device."""
        rows, size = self.directory.ids(copy.table).cpu(), _VALUES_AT_ONCE // copy.home[0].numel() + 1
        return zip(rows.split(size), copy.cached.data[: len(rows)].split(size), strict=True)

    def twin(self, tensor: Tensor) -> Tensor:
        """What kernels take in place of `tensor`."""
        copy = self._copies.get(id(tensor))
        return tensor if copy is None else copy.cached

    def read(self, home: Tensor, rows: Tensor) -> Tensor:
        """The present values of these rows, on the device. It fetches nothing."""
        if (copy := self._copies.get(id(home))) is None:
            return home.detach()[rows]
        self.wait(on_host=True)
        slots = self.directory.find(only(copy.table, rows, self.layout.tables), torch.int64).rows
        return copy.cached[slots].where((slots >= 0)[:, None], home.detach()[rows.cpu()].to(self.device))

    def note_update(self) -> None:
        self._saved.clear()

    def write_back(self, homes: Iterable[Tensor] | None) -> None:
        """Bring these up to date, or all. Their rows stay cached."""
        self.wait(on_host=True)
        for copy in filter(None, map(self._copies.get, self._copies if homes is None else map(id, homes))):
            if self._is_newer(copy):
                with as_plain_tensors():
                    for rows, cached in self._blocks(copy):
                        copy.home.data.index_copy_(0, rows, cached.cpu())
                self._saved.add(id(copy.home))

    def check_homes(self) -> None:
        """Notice any write to them, before they are written to in turn."""
        self.follow(self._spans.planes)

    def wait(self, *, on_host: bool = False) -> None:
        """Have the current stream wait for prefetched rows. `on_host` waits until no kernel is moving any."""
        # A capture begins with the device idle.
        if self._in_flight is not None and not torch.cuda.is_current_stream_capturing():
            torch.cuda.current_stream(self.device).wait_stream(self._stream)  # type: ignore[arg-type]
        self._in_flight = None
        if on_host and self._stream is not None:
            torch.cuda.synchronize(self.device)

    def fetch(self, ids: Ids, held: Sequence[Found], given: Sequence[Tensor] = ()) -> Found:
        """The slot of each id, with its row in it. `given` are the tensors that the ids were made from."""
        self.wait()
        ahead, self._ahead = self._ahead, None
        capturing = self._stream is not None and torch.cuda.is_current_stream_capturing()
        if ahead is not None and given and not capturing and ahead.has_all_of(given, self._receipt):
            return ahead.found
        found, moves = self.directory.place(
            ids, self._slot_dtype, held, self.directory.refusing(is_cache=True)
        )
        self._swap(moves, many=ahead is None or capturing)
        if capturing:
            self._fetched.append(torch.cuda.Event(external=True))
            self._fetched[-1].record()
        elif self._fetched:
            torch.cuda.current_stream(self.device).record_event(self._fetched_eagerly)
        return found

    @property
    def is_ahead(self) -> bool:
        """Whether rows have been prefetched since the last call."""
        return self._ahead is not None

    def prefetch(self, make_ids: Callable[[], Ids], held: Sequence[Found], given: Sequence[Tensor]) -> None:
        """Begin to fetch as many rows as there is room for."""
        if self._stream is not None and torch.cuda.is_current_stream_capturing():
            return
        self.wait()
        if self._fetched:
            return self._prefetch_beside_graphs(make_ids)
        self._prefetches = self._prefetches % 2**30 + 1
        answer = Answer(mailbox=self._receipt, sender=self._prefetches)
        found, moves = self.directory.place(make_ids(), self._slot_dtype, held, answer)
        self._ahead = _Ahead(found, given, _versions(given), self._prefetches)
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self.device))
            self._in_flight = moves
        with self._stream or nullcontext():
            self._swap(moves, many=True)

    def _prefetch_beside_graphs(self, make_ids: Callable[[], Ids]) -> None:
        """On the current stream, for a graph waits for no other. It may overlap the last step."""
        for event in (*self._fetched, self._fetched_eagerly):
            torch.cuda.current_stream(self.device).wait_event(event)
        # As a part of the last call, whose stamp is on all rows that are in use.
        self.directory.entries.books[:, Books._fields.index("clock")].sub_(1)
        self._swap(self.directory.place(make_ids(), self._slot_dtype, (), Answer())[1], many=True)

    def _swap(self, moves: Moves, *, many: bool) -> None:
        directory_for(self.device).swap(moves, self._spans, many=many)
