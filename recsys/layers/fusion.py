"""From an optimizer's parameters to the tables that they are, and to the gradients recorded for them."""

from collections import Counter
from collections.abc import Iterable, Sequence
from operator import is_
from typing import NamedTuple
from weakref import finalize

import torch
from torch import Tensor

from recsys.kernels.common.arguments import compute_dtype
from recsys.layers.base import STAND_IN, TableLayer, TableSet, fusions, live_layers, live_optimizers
from recsys.ops.embedding.pending import Record


class TableSubset(NamedTuple):
    """Some of the tables of one set."""

    layer: TableLayer
    tables: TableSet
    weights: dict[int, Tensor]  # by index in the set's layout
    indices: frozenset[int]  # of those
    all_weights: Sequence[Tensor]  # of the set

    @property
    def first(self) -> Tensor:
        """One of the weights, which all share a type."""
        return next(iter(self.weights.values()))

    @property
    def device(self) -> torch.device:
        return self.first.device if self.tables.cache is None else self.tables.cache.device

    @property
    def on_host(self) -> list[Tensor]:
        """The weights that lie behind a cache."""
        tables = self.tables.layout.tables
        return [weight for index, weight in self.weights.items() if tables[index].cache_rows]

    def resident(self, indices: Iterable[int]) -> dict[int, Tensor]:
        resident = self.tables.resident(self.all_weights)
        return {index: resident[index] for index in indices}


def find_tables(parameters: Iterable[Tensor]) -> list[TableSubset]:
    """Those of the `parameters` that are tables, set by set in the parameters' order."""
    keys = list(map(id, parameters))
    wanted, subsets = set(keys), []
    for layer in list(live_layers):
        # A layer whose constructor raised lingers until it is collected.
        for tables, weights in layer._table_sets() if "_tables" in layer.__dict__ else ():
            if found := {index: weight for index, weight in enumerate(weights) if id(weight) in wanted}:
                subsets.append(TableSubset(layer, tables, found, frozenset(found), weights))
    if len(subsets) > 1:
        positions = {key: position for position, key in enumerate(keys)}
        subsets.sort(key=lambda subset: positions[id(subset.first)])
    return subsets


class CalledTables:
    """`find_tables` for a step. It searches again only when the parameters, or a call's weights, change."""

    def __init__(self) -> None:
        self._parameters: list[Tensor] = []
        self._subsets: list[TableSubset] = []
        self._changes = -1

    def among(self, parameters: list[Tensor]) -> list[TableSubset]:
        are_same = len(parameters) == len(self._parameters) and all(map(is_, parameters, self._parameters))
        if not are_same or self._changes != TableLayer.weight_changes:
            self._changes, self._parameters = TableLayer.weight_changes, list(parameters)
            self._subsets = find_tables(parameters)
        return self._subsets


def pending_records(subsets: list[TableSubset]) -> list[tuple[TableSubset, Record]]:
    """What backward has recorded for these tables, each table in just one record."""
    found = [
        (subset, record)
        for subset in subsets
        for record in subset.tables.pending.collect(subset.indices, compute_dtype(subset.first.dtype))
    ]
    if len(found) > 1:
        uses = Counter(id(subset.weights[index]) for subset, record in found for index in record.tables)
        if max(uses.values()) > 1:
            raise RuntimeError(
                "two layers share one table's parameter, and a fused optimizer cannot join their gradients; "
                "call one layer twice, or give one TableSpec several features"
            )
    return found


def is_stand_in(parameter: Tensor) -> bool:
    return parameter.numel() == 0 and any(
        layer.__dict__.get("_parameters", {}).get(STAND_IN) is parameter for layer in live_layers
    )


def fuse(parameters: Sequence[Tensor], optimizer: torch.optim.Optimizer) -> None:
    """While `optimizer` lives, have backward record these tables' gradients instead of forming them."""
    for subset in find_tables(parameters):
        subset.layer._stand_in()
    keys = list(map(id, parameters))
    fusions.update(keys)
    live_optimizers.add(optimizer)
    finalize(optimizer, _unfuse, keys)


def _unfuse(keys: list[int]) -> None:
    for key in keys:
        fusions[key] -= 1
        if not fusions[key]:
            del fusions[key]
