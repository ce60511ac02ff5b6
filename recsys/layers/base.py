"""What all trainable layers share: the lookup, and the link to fused optimizers."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Self
from weakref import WeakSet, finalize

import torch
from torch import Tensor, nn

from recsys.distributed.ddp import refuse_unaveraged_tables
from recsys.distributed.placement import Placement
from recsys.distributed.ranks import Ranks
from recsys.kernels.common.arguments import Bags, compute_dtype
from recsys.ops.embedding import autograd, custom_ops, passes
from recsys.ops.embedding.pending import PendingGradients, Record
from recsys.ops.faults import raise_before_reading, raise_reported
from recsys.ops.id_map.cache import Cache
from recsys.ops.id_map.rows import Found, TensorGroup
from recsys.ops.layout import Layout
from recsys.torch_private import as_plain_tensors, outside_the_graph

STAND_IN = "_pending_gradients"

_layers: WeakSet["TableLayer"] = WeakSet()
# How often living optimizers have fused each parameter, by its id: that is unique while one of them holds it.
_fusions: Counter[int] = Counter()
_optimizers: WeakSet[Any] = WeakSet()


class Planes:
    """Some weights, and the state that living optimizers keep for their rows."""

    def __init__(self) -> None:
        self._marks: list[object] = []
        self._planes: list[TensorGroup] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Planes, ()

    def of(self, weights: Sequence[Tensor], tables: Sequence[int], owner: object = None) -> list[TensorGroup]:
        """The same list for as long as they, and the `owner`, stay the same."""
        if self._marks != [owner, *self._whereabouts(weights)]:
            indices = {id(weights[index]): index for index in tables}
            states = (plane for optimizer in _optimizers for plane in optimizer._planes(indices))
            self._planes = [TensorGroup({index: weights[index] for index in tables}), *states]
            self._marks = [owner, *self._whereabouts(weights)]
        return self._planes

    def _whereabouts(self, weights: Sequence[Tensor]) -> list[int]:
        states = [state for optimizer in _optimizers for state in optimizer.state.values()]
        addresses = [tensor.data_ptr() for plane in self._planes for tensor in plane.tensors.values()]
        return [*map(id, weights), *[id(value) for state in states for value in state.values()], *addresses]


@dataclass(eq=False)
class TableSet:
    """Tables, or this rank's shards of them, that are looked up in one launch."""

    layout: Layout
    pending: PendingGradients = field(default_factory=PendingGradients)
    ranks: Ranks | None = None  # that hold the other shards or replicas
    by_column: bool = False
    replicated: bool = False
    cache: Cache | None = None
    cached: Planes = field(default_factory=Planes)
    raw: Planes = field(default_factory=Planes)

    def resident(self, weights: Sequence[Tensor], *, loaded: bool = False) -> Sequence[Tensor]:
        """What kernels take in place of all the set's `weights`. `loaded` excuses a write to them."""
        if self.cache is None:
            return weights
        with as_plain_tensors():
            self.cache.follow(self.cached.of(weights, self.cache.tables), loaded=loaded)
        return list(map(self.cache.resident, weights))

    def write_back(self, weights: Sequence[Tensor], homes: Iterable[Tensor] | None = None) -> None:
        """Bring `homes` on the host up to date; by default the `weights` and all their optimizers' state."""
        if self.cache is not None and self.cache.device.type != "meta":
            self.resident(weights)
            self.cache.write_back(homes)

    def held(self) -> list[Found]:
        """The earlier calls whose rows must stay in the cache."""
        assert self.cache is not None
        return self.cache.claims.keep(self.cache.claims.open(bool(self.pending)))


class TableLayer(nn.Module):
    """A module that holds embedding tables."""

    sparse: bool
    _staged: frozenset[int] = (
        frozenset()
    )  # the tables with raw ids or a cache, which only a fused optimizer trains

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # Here rather than in __init__, so that copies and unpickled layers are known too.
        layer = super().__new__(cls)
        _layers.add(layer)
        return layer

    def _table_sets(self) -> list[tuple[TableSet, Sequence[Tensor]]]:
        """Each set of tables with its weights, in the order of its layout."""
        raise NotImplementedError

    @property
    def _device(self) -> torch.device:
        """Where lookups run."""
        return next(self.parameters()).device

    def _follow_state(self) -> None:
        """An optimizer has made or moved its state. The next call may be captured, and could not prepare."""

    def check_ids(self) -> None:
        """Wait for the device, and raise now if a lookup on it has met a bad id or offset."""
        raise_reported(self._device, wait=True)

    def _lookup(
        self, tables: TableSet, weights: Sequence[Tensor], bags: Bags, output_dtype: torch.dtype
    ) -> Tensor:
        if not torch.compiler.is_compiling():
            return self._lookup_eagerly(tables, weights, bags, output_dtype)
        if torch.is_grad_enabled() and (self.sparse or STAND_IN in self._parameters):
            # A compiled backward would reuse the memory of a recorded gradient before step() reads it.
            return outside_the_graph(self._lookup_eagerly, tables, weights, bags, output_dtype)
        return custom_ops.lookup(tables.layout, weights, bags, output_dtype)

    def _lookup_eagerly(
        self,
        tables: TableSet,
        weights: Sequence[Tensor],
        bags: Bags,
        output_dtype: torch.dtype,
        slots: Tensor | None = None,
    ) -> Tensor:
        fused: list[int] = []
        returned: list[int] = []
        for index, weight in enumerate(weights if torch.is_grad_enabled() else ()):
            if weight.requires_grad:
                (fused if id(weight) in _fusions or index in self._staged else returned).append(index)
        if tables.cache is not None:
            weights = list(map(tables.cache.resident, weights))
        weighs = bags.per_sample_weights is not None and bags.per_sample_weights.requires_grad
        if not (fused or returned or (weighs and torch.is_grad_enabled())):
            return passes.pool(tables.layout, weights, bags, output_dtype, traced=False, slots=slots).output
        if fused:
            refuse_unaveraged_tables()
        tables.pending.drop_lapsed()
        record = partial(tables.pending.add, tables=fused, stand_in=self._stand_in()) if fused else None
        plan = autograd.GradientPlan(returned, self.sparse, record)
        return autograd.lookup(tables.layout, weights, bags, output_dtype, plan, slots)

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


class Holding(NamedTuple):
    """Some of the tables of one set."""

    layer: TableLayer
    tables: TableSet
    weights: dict[int, Tensor]  # by index in the set's layout
    members: Sequence[Tensor]  # all the set's weights

    @property
    def first(self) -> Tensor:
        """One of the weights, which all share a type."""
        return next(iter(self.weights.values()))

    @property
    def device(self) -> torch.device:
        return self.first.device if self.tables.cache is None else self.tables.cache.device

    @property
    def hosted(self) -> list[Tensor]:
        return [
            weight for index, weight in self.weights.items() if self.tables.layout.tables[index].cache_rows
        ]

    @property
    def raw(self) -> list[Tensor]:
        """The weights that have a row for every row of a raw-id table."""
        raw, shards = getattr(self.layer, "_raw", None), self.tables.layout.tables
        sizes = (
            {spec.name: spec.as_rows().num_embeddings for spec in raw.specs if spec.raw_ids} if raw else {}
        )
        return [
            weight for index, weight in self.weights.items() if sizes.get(shards[index].name) == len(weight)
        ]

    def placement(self, index: int) -> tuple[Placement, Ranks] | None:
        """Of a table that is sharded over ranks."""
        if (ranks := self.tables.ranks) is None:
            return None
        plan: Any = self.layer.plan
        name = self.tables.layout.tables[index].name
        return next(own for own in plan._placements if own.spec.name == name), ranks

    def resident(self, indices: Iterable[int]) -> dict[int, Tensor]:
        resident = self.tables.resident(self.members)
        return {index: resident[index] for index in indices}


def find_holdings(parameters: Iterable[Tensor]) -> list[Holding]:
    """The layers that hold `parameters` as tables, in the parameters' order. Others are passed over."""
    keys = list(map(id, parameters))
    wanted, holdings = set(keys), []
    for layer in list(_layers):
        # A layer whose constructor raised lingers until it is collected.
        for tables, weights in layer._table_sets() if "_tables" in layer.__dict__ else ():
            held = {index: weight for index, weight in enumerate(weights) if id(weight) in wanted}
            if held:
                holdings.append(Holding(layer, tables, held, weights))
    if len(holdings) > 1:
        ranks = {key: rank for rank, key in enumerate(keys)}
        holdings.sort(key=lambda holding: ranks[id(holding.first)])
    return holdings


def pending_records(holdings: list[Holding]) -> list[tuple[Holding, Record]]:
    """What backward has recorded for these tables, each table in just one record."""
    found = [
        (holding, record)
        for holding in holdings
        for record in holding.tables.pending.collect(holding.weights, compute_dtype(holding.first.dtype))
    ]
    if len(found) > 1:
        uses = Counter(id(holding.weights[index]) for holding, record in found for index in record.tables)
        if max(uses.values()) > 1:
            raise RuntimeError(
                "two layers share one table's parameter, and a fused optimizer cannot join their gradients; "
                "call one layer twice, or give one TableSpec several features"
            )
    return found


def is_stand_in(parameter: Tensor) -> bool:
    return parameter.numel() == 0 and any(
        layer.__dict__.get("_parameters", {}).get(STAND_IN) is parameter for layer in _layers
    )


def is_fused(weight: Tensor) -> bool:
    return id(weight) in _fusions


def fuse(parameters: Sequence[Tensor], optimizer: torch.optim.Optimizer) -> None:
    """While `optimizer` lives, have backward record these tables' gradients instead of forming them."""
    for holding in find_holdings(parameters):
        holding.layer._stand_in()
    keys = list(map(id, parameters))
    _fusions.update(keys)
    _optimizers.add(optimizer)
    finalize(optimizer, _unfuse, keys)


def _unfuse(keys: list[int]) -> None:
    for key in keys:
        _fusions[key] -= 1
        if not _fusions[key]:
            del _fusions[key]
