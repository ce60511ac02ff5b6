"""What all trainable layers share: their sets of tables, and what fused optimizers know of them."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from operator import attrgetter
from typing import Any, ClassVar, NamedTuple, Self
from weakref import WeakSet

import torch
from torch import Tensor, nn

from recsys.distributed.placement import Placement
from recsys.distributed.ranks import Ranks
from recsys.ops.embedding.pending import PendingGradients
from recsys.ops.faults import raise_before_reading, raise_reported
from recsys.ops.id_map.cache import Cache
from recsys.ops.id_map.rows import TensorGroup
from recsys.ops.layout import Layout
from recsys.torch_private import as_plain_tensors

STAND_IN = "_pending_gradients"

live_layers: WeakSet["TableLayer"] = WeakSet()
live_optimizers: WeakSet[Any] = WeakSet()
# How many live optimizers have fused each parameter, by its id: that is unique while one of them holds it.
fusions: Counter[int] = Counter()
_requires_grad = attrgetter("requires_grad")


def is_fused(weight: Tensor) -> bool:
    return id(weight) in fusions


class Trained(NamedTuple):
    """The tables that get a gradient from a call."""

    fused: frozenset[int]  # theirs is recorded
    returned: tuple[int, ...]  # theirs goes to autograd


@lru_cache(maxsize=256)
def _trained(requiring: tuple[bool, ...], fused: tuple[bool, ...], mapped: frozenset[int]) -> Trained:
    tables = [table for table, requires in enumerate(requiring) if requires]
    recorded = frozenset(table for table in tables if fused[table] or table in mapped)
    return Trained(recorded, tuple(table for table in tables if table not in recorded))


class RowTensors:
    """Finds the tensors with a row for each row of some tables: their weights and their optimizers' state."""

    def __init__(self) -> None:
        self._seen: list[object] = []
        self._groups: list[TensorGroup] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return RowTensors, ()

    def of(self, weights: Sequence[Tensor], tables: Sequence[int], owner: object = None) -> list[TensorGroup]:
        """The same list for as long as the tensors, and the `owner`, stay the same."""
        if self._seen != [owner, *self._identities(weights)]:
            indices = {id(weights[index]): index for index in tables}
            states = (group for optimizer in live_optimizers for group in optimizer._moments_of(indices))
            self._groups = [TensorGroup({index: weights[index] for index in tables}), *states]
            self._seen = [owner, *self._identities(weights)]
        return self._groups

    def _identities(self, weights: Sequence[Tensor]) -> list[int]:
        states = [state for optimizer in live_optimizers for state in optimizer.state.values()]
        addresses = [tensor.data_ptr() for group in self._groups for tensor in group.tensors.values()]
        return [*map(id, weights), *[id(value) for state in states for value in state.values()], *addresses]


@dataclass(eq=False)
class TableSet:
    """Plain tables, or this rank's shards of some, that are looked up and updated in one launch."""

    layout: Layout
    members: Sequence[int]  # as ascending indices into the layer's tables
    ranks: Ranks | None = None  # that hold the other shards or replicas
    placements: Sequence[Placement] = ()  # with `ranks`, of each member
    pending: PendingGradients = field(default_factory=PendingGradients)
    # The rest is the `IdMapper`'s.
    raw_tables: Sequence[int] = ()  # those in the layout that have raw ids
    raw_tensors: RowTensors = field(default_factory=RowTensors)
    cache: Cache | None = None
    cached_tensors: RowTensors = field(default_factory=RowTensors)

    @property
    def sharding(self) -> str | None:
        """That of the first member. Column shards, and replicas, are each in a set of their own."""
        return self.placements[0].sharding if self.placements else None

    def select(self, weights: Sequence[Tensor]) -> Sequence[Tensor]:
        """The members' among all the layer's `weights`."""
        return weights if len(weights) == len(self.members) else [weights[table] for table in self.members]

    def resident(self, weights: Sequence[Tensor], *, loaded: bool = False) -> Sequence[Tensor]:
        """What kernels take in place of the members' `weights`. `loaded` excuses a write to them."""
        if self.cache is None:
            return weights
        with as_plain_tensors():
            self.cache.follow(self.cached_tensors.of(weights, self.cache.tables), loaded=loaded)
        return list(map(self.cache.resident, weights))

    def write_back(self, weights: Sequence[Tensor], hosts: Iterable[Tensor] | None = None) -> None:
        """Bring `hosts` up to date from the cache; by default the `weights` and all optimizers' state."""
        if self.cache is not None and self.cache.device.type != "meta":
            self.resident(weights)
            self.cache.write_back(hosts)


class TableLayer(nn.Module):
    """A module that holds embedding tables as parameters, and has its `_tables` look them up."""

    sparse: bool
    _names: tuple[str, ...]  # of the parameters
    _tables: Any  # `LocalTables` or `ShardedTables`
    _bags: Callable[..., Any]  # turns the arguments of a call into `Bags`
    # The tables with raw ids or a cache, which only a fused optimizer can train.
    _mapped: frozenset[int] = frozenset()
    # How often any layer has been called with other weights than the last time.
    weight_changes: ClassVar[int] = 0

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # Here rather than in __init__, so that copies and unpickled layers are known too.
        layer = super().__new__(cls)
        live_layers.add(layer)
        return layer

    def _weights(self) -> list[Tensor]:
        return list(map(self._parameters.__getitem__, self._names))  # type: ignore[arg-type]

    def _trained(self, weights: Sequence[Tensor]) -> Trained:
        """Every call that may record a gradient comes through here."""
        if not (torch.is_grad_enabled() and any(map(_requires_grad, weights))):
            return _trained((), (), self._mapped)
        if (keys := list(map(id, weights))) != self._tables.called_with:
            self._tables.called_with = keys
            TableLayer.weight_changes += 1
        fused = tuple(map(fusions.__contains__, keys))
        return _trained(tuple(map(_requires_grad, weights)), fused, self._mapped)

    def _table_sets(self) -> list[tuple[TableSet, Sequence[Tensor]]]:
        """Each set of tables with its weights, in the order of its layout."""
        weights = self._weights()
        return [(tables, tables.select(weights)) for tables in self._tables.sets]

    @property
    def _device(self) -> torch.device:
        """Where lookups run."""
        return next(self.parameters()).device

    def _on_new_state(self) -> None:
        """An optimizer has made or moved its state. The next call may be captured, and could not prepare."""

    def check_ids(self) -> None:
        """Wait for the device, and raise now if a lookup on it has met a bad id or offset."""
        raise_reported(self._device, wait=True)

    def _stand_in(self) -> Tensor:
        """The empty parameter through which `zero_grad()` reaches recorded gradients; added on first use."""
        if STAND_IN not in self._parameters:
            _, weights = self._table_sets()[0]
            self._parameters[STAND_IN] = nn.Parameter(
                weights[0].new_empty(0, device=self._device), requires_grad=False
            )
            # So `torch.distributed.checkpoint` does not look for it in a state.
            self._non_persistent_buffers_set.add(STAND_IN)
        return self._parameters[STAND_IN]  # type: ignore[return-value]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        self._check_before_reading()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.pop(prefix + STAND_IN, None)

    def __getstate__(self) -> dict[str, Any]:
        self._check_before_reading()
        return super().__getstate__()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._check_before_reading()
        return super()._apply(fn, recurse)  # type: ignore[no-any-return]

    def _check_before_reading(self) -> None:
        with suppress(StopIteration):  # A wrapper has taken the parameters away.
            raise_before_reading(self._device)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        if STAND_IN in self._parameters:
            state_dict = {**state_dict, prefix + STAND_IN: self._parameters[STAND_IN]}
        super()._load_from_state_dict(state_dict, prefix, *args)
