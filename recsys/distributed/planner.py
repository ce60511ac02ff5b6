"""Where each table lives, and how that is chosen. It needs no devices and no process group."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from recsys.devices import check_host_memory
from recsys.distributed import costs
from recsys.distributed.hosting import with_caches
from recsys.distributed.placement import Placement, Shard
from recsys.host import format_bytes
from recsys.tables import TableSpec, check_specs

# Where it can, the planner keeps every rank below the mean memory times this factor, plus this many bytes.
IMBALANCE, SLACK = 1.25, 64e6
# Caches that the planner chooses leave a quarter of the memory to the step.
CACHES_SHARE = 0.75


@dataclass(frozen=True, repr=False)
class Plan:
    """The result of `plan_sharding`. It prints as a table."""

    _placements: tuple[Placement, ...]
    _workload: costs.Workload

    @property
    def world_size(self) -> int:
        return self._placements[0].world_size

    @property
    def shardings(self) -> dict[str, str]:
        """Each table's sharding, by name."""
        return {placement.spec.name: placement.sharding for placement in self._placements}

    @property
    def specs(self) -> tuple[TableSpec, ...]:
        """The tables to build: those that were given, with any `cache_rows` that the planner has chosen."""
        placed = [placement.spec for placement in self._placements]
        declared = [self._workload.raw.get(spec.name, spec) for spec in placed]
        return tuple(
            spec if spec.cache_rows else replace(spec, cache_rows=chosen.cache_rows)
            for spec, chosen in zip(declared, placed, strict=True)
        )

    @property
    def memory(self) -> list[int]:
        """Bytes of weights, optimizer state and maps on each rank's device."""
        return self._total(costs.memory)

    @property
    def host_memory(self) -> list[int]:
        """Bytes that each rank keeps on its host, behind caches."""
        return self._total(costs.host_memory)

    def _total(self, cost: Callable[[Placement, costs.Workload], np.ndarray]) -> list[int]:
        per_table = [cost(placement, self._workload).tolist() for placement in self._placements]
        return [sum(per_rank) for per_rank in zip(*per_table, strict=True)]

    @property
    def bytes_per_step(self) -> float:
        """What a rank sends to others for the tables in a training step, averaged over ranks."""
        return sum(costs.traffic(placement, self._workload) for placement in self._placements)

    def shard(self, name: str, rank: int) -> Shard:
        """The block of the table `name` that `rank` holds."""
        if not 0 <= rank < self.world_size:
            raise ValueError(f"rank {rank} is outside the range [0, {self.world_size})")
        for placement in self._placements:
            if placement.spec.name == name:
                return placement.shard(rank)
        raise KeyError(f"there is no table {name!r}; the tables are {tuple(self.shardings)}")

    def _for_dtype(self, dtype: torch.dtype) -> "Plan":
        return Plan(self._placements, replace(self._workload, dtype=dtype))

    def __repr__(self) -> str:
        from tabulate import tabulate

        rows = [
            (
                placement.spec.name,
                placement.sharding,
                str(placement.owner) if placement.sharding == "table" else "all",
                f"{placement.spec.num_embeddings:,}",
                str(placement.spec.embedding_dim),
                format_bytes(costs.memory(placement, self._workload).max()),
                format_bytes(costs.traffic(placement, self._workload)),
            )
            for placement in self._placements
        ]
        headers = ("table", "sharding", "rank", "rows", "dim", "largest shard", "sent per step")
        table = tabulate(rows, headers, "plain", disable_numparse=True, colalign=["left"] * 2 + ["right"] * 5)
        memory = self.memory
        summary = (
            f"World size {self.world_size}: a rank holds {format_bytes(min(memory))} to "
            f"{format_bytes(max(memory))}, and sends {format_bytes(self.bytes_per_step)} in a step of "
            f"{self._workload.batch_size:,} examples."
        )
        caches = [
            f"{spec.name} is on the host, behind a cache of {spec.cache_rows:,} rows."
            for spec in self.specs
            if spec.cache_rows
        ]
        return "\n".join([table, summary, *caches])


def plan_sharding(
    specs: Iterable[TableSpec],
    *,
    world_size: int,
    batch_size: int = 8192,
    bag_sizes: float | Mapping[str, float] = 1.0,
    memory_per_device: float | None = None,
    dtype: torch.dtype = torch.float32,
    optimizer: str | None = None,
    overrides: str | Mapping[str, str] | None = None,
    host_memory: float | None = None,
    cache_fraction: float | None = None,
    cached_examples: int | None = None,
) -> Plan:
    """Place tables on ranks so that work and memory are balanced. The same arguments give the same plan.

    Args:
        batch_size: Examples in a step, over all ranks.
        bag_sizes: Mean ids in a bag: one number, or one for each feature that does not have 1.
        memory_per_device: Bytes that the tables and their optimizer state may take on a rank.
        optimizer: Whose state to count: `"sgd"`, `"adagrad"`, `"rowwise_adagrad"` or `"adam"`.
        overrides: A sharding for all tables, or for some by name: `"row"`, `"column"`, `"table"` or
            `"replicated"`.
        host_memory: Bytes that a rank may keep on its host. With this, tables that would not fit go there.
        cache_fraction: Even if all would fit, keep about this share of the tables' bytes on the devices.
        cached_examples: A chosen cache holds the ids of at least so many; by default two batches.

    Raises:
        ValueError: If the tables do not fit. It says by how much, and what would help.
    """
    specs = tuple(specs)
    check_specs(specs)
    for name, value in (("world_size", world_size), ("batch_size", batch_size)):
        if not isinstance(value, int) or value < 1:
            raise ValueError(f"{name} must be an integer of at least 1, got {value!r}")
    if optimizer not in costs.OPTIMIZER_STATE:
        raise ValueError(f"optimizer must be one of {tuple(costs.OPTIMIZER_STATE)}, got {optimizer!r}")
    capacity, on_host = (math.inf if size is None else size for size in (memory_per_device, host_memory))
    for name, limit in (("memory_per_device", capacity), ("host_memory", on_host)):
        if not isinstance(limit, int | float) or not limit > 0:
            raise ValueError(f"{name} must be a positive number of bytes, got {limit!r}")
    if cached_examples is not None and not cached_examples >= 0:
        raise ValueError(f"cached_examples must be at least 0, got {cached_examples!r}")
    if cache_fraction is not None and not 0 < cache_fraction <= 1:
        raise ValueError(f"cache_fraction must be above 0 and at most 1, got {cache_fraction!r}")
    raw = {spec.name: spec for spec in specs if spec.raw_ids}
    workload = costs.Workload(batch_size, _bag_sizes(specs, bag_sizes), dtype, optimizer, raw)
    fixed, specs = _overrides(specs, overrides), [spec.as_rows() for spec in specs]
    replicated = {name for name, sharding in fixed.items() if sharding == "replicated"}

    def planned(fits: Callable[[Sequence[TableSpec]], bool]) -> Plan:
        chosen = with_caches(specs, workload, cached_examples or 2 * batch_size, replicated, fits)
        plan = _balance(chosen, world_size, workload, fixed, capacity)
        if max(plan.host_memory) > on_host and world_size > 1:
            spread = {spec.name: "row" for spec in chosen if spec.cache_rows}
            plan = _balance(chosen, world_size, workload, {**spread, **fixed}, capacity)
        return plan

    def is_small(tables: Sequence[TableSpec]) -> bool:
        rows = replace(workload, raw={})
        whole = sum(_size(replace(spec, cache_rows=None), rows) for spec in tables)
        return cache_fraction is None or sum(_size(spec, rows) for spec in tables) <= cache_fraction * whole

    def leaves_room(tables: Sequence[TableSpec]) -> bool:
        limit = CACHES_SHARE * capacity
        return max(_balance(tables, world_size, workload, fixed, limit).memory) <= limit

    plan = planned(is_small)
    if max(plan.memory) > capacity and host_memory is not None:
        plan = planned(lambda tables: is_small(tables) and leaves_room(tables))
    check_fit(plan, memory_per_device, host_memory)
    return plan


def _balance(
    specs: Sequence[TableSpec],
    world_size: int,
    workload: costs.Workload,
    fixed: Mapping[str, str],
    capacity: float,
) -> Plan:
    """The best plan that fits, or else the one that takes the least memory."""
    balanced = IMBALANCE * sum(_size(spec, workload) for spec in specs) / world_size
    if 0 < len(fixed) < len(specs):
        # Overrides may rule that balance out, and then it must not dictate where the other tables go.
        forced = _place([spec for spec in specs if spec.name in fixed], world_size, workload, fixed, balanced)
        balanced = max(balanced, *forced.memory)
    # A limit of 0 makes every choice the one that takes the least memory.
    for limit in (min(balanced + SLACK, capacity), capacity, 0):
        plan = _place(specs, world_size, workload, fixed, limit)
        if max(plan.memory) <= capacity:
            break
    return plan


def check_fit(plan: Plan, memory_per_device: float | None, host_memory: float | None = None) -> None:
    if memory_per_device is not None and max(plan.memory) > memory_per_device:
        raise ValueError(_shortfall(plan, memory_per_device))
    cached = [spec.name for spec in plan.specs if spec.cache_rows]
    state = "" if plan._workload.optimizer is None else " and their optimizer state"
    check_host_memory(max(plan.host_memory), host_memory, f"the cached tables {cached}{state}")


def _bag_sizes(specs: Sequence[TableSpec], bag_sizes: float | Mapping[str, float]) -> dict[str, float]:
    features = [feature for spec in specs for feature in spec.features]
    sizes = bag_sizes if isinstance(bag_sizes, Mapping) else dict.fromkeys(features, bag_sizes)
    _check_names("bag_sizes", sizes, "features", features)
    for feature, size in sizes.items():
        if not 0 <= size < math.inf:
            raise ValueError(f"feature {feature!r}: a bag size must be finite and at least 0, got {size}")
    return {feature: float(sizes.get(feature, 1)) for feature in features}


def _overrides(specs: Sequence[TableSpec], overrides: str | Mapping[str, str] | None) -> Mapping[str, str]:
    names = [spec.name for spec in specs]
    if overrides is None or isinstance(overrides, str):
        return {} if overrides is None else dict.fromkeys(names, overrides)
    if not isinstance(overrides, Mapping):
        raise TypeError(f"expected a sharding, or a mapping of table names to shardings, got {overrides!r}")
    _check_names("the plan", overrides, "tables", names)
    return overrides


def _check_names(argument: str, names: Iterable[str], kind: str, known: Collection[str]) -> None:
    if unknown := sorted(set(names) - set(known)):
        raise ValueError(f"{argument} names {unknown}, but the {kind} are {list(known)}")


def _size(spec: TableSpec, workload: costs.Workload) -> int:
    return int(costs.memory(Placement(spec, "table", 1), workload)[0])


def _place(
    specs: Sequence[TableSpec], ranks: int, workload: costs.Workload, fixed: Mapping[str, str], limit: float
) -> Plan:
    """Each kind of sharding has a cost of its own, so they are given up one by one. The best plan wins."""
    free = tuple(costs.PER_KIND) if ranks > 1 else ("table",)
    best = latest = _place_greedily(specs, ranks, workload, fixed, limit, free)
    while len(free) > 1:
        used = {sharding for name, sharding in latest.shardings.items() if name not in fixed}
        fewer = [tuple(kind for kind in free if kind != dropped) for dropped in free if dropped in used]
        if any(spec.cache_rows for spec in specs):
            fewer = [kinds for kinds in fewer if kinds != ("replicated",)]
        plans = {kinds: _place_greedily(specs, ranks, workload, fixed, limit, kinds) for kinds in fewer}
        free = min(plans, key=lambda kinds: _rating(plans[kinds], limit), default=())
        latest = plans.get(free, latest)
        best = min(best, latest, key=lambda plan: _rating(plan, limit))
    return best


def _rating(plan: Plan, limit: float) -> tuple[float, float]:
    """The bytes beyond `limit`, and the slowest rank's time."""
    work = np.sum([costs.work(placement, plan._workload) for placement in plan._placements], 0)
    kinds = {"row" if placement.by_row else placement.sharding for placement in plan._placements}
    return max(max(plan.memory) - limit, 0), work.max() + sum(costs.PER_KIND[kind] for kind in kinds)


def _place_greedily(
    specs: Sequence[TableSpec],
    ranks: int,
    workload: costs.Workload,
    fixed: Mapping[str, str],
    limit: float,
    free: Sequence[str],
) -> Plan:
    """Largest table first: stay within `limit` bytes, then keep the slowest rank fast."""
    options = {
        spec.name: [
            Placement(spec, sharding, ranks)
            for sharding in ((fixed[spec.name],) if spec.name in fixed else free)
            if spec.name in fixed or not (spec.cache_rows and sharding == "replicated")
        ]
        for spec in specs
    }
    least_work = {
        name: min(costs.work(option, workload).sum() for option in choices)
        for name, choices in options.items()
    }
    work_to_come = sum(least_work.values())
    memory, work = np.zeros(ranks), np.zeros(ranks)

    def outcome(option: Placement) -> tuple[float, float, float]:
        excess = max((memory + costs.memory(option, workload)).max() - limit, 0)
        after = work + costs.work(option, workload)
        # A rank that is ahead now costs nothing if the tables to come will bring the others level with it.
        return excess, max(after.max(), (after.sum() + work_to_come) / ranks), after.sum()

    chosen = {}
    for spec in sorted(specs, key=lambda spec: (spec.name not in fixed, -_size(spec, workload))):
        work_to_come -= least_work[spec.name]
        overflow = np.maximum(memory + _size(spec, workload) - limit, 0)
        owner = int(np.lexsort((memory, work, overflow))[0])
        best = chosen[spec.name] = min(
            (
                replace(option, owner=owner) if option.sharding == "table" else option
                for option in options[spec.name]
            ),
            key=outcome,
        )
        memory += costs.memory(best, workload)
        work += costs.work(best, workload)
    return Plan(tuple(chosen[spec.name] for spec in specs), workload)


def _shortfall(plan: Plan, capacity: float) -> str:
    workload, specs = plan._workload, [placement.spec for placement in plan._placements]
    need, total = max(plan.memory), sum(_size(spec, workload) for spec in specs)

    remedies = []
    spread = Plan(tuple(Placement(spec, "row", plan.world_size) for spec in specs), workload)
    if max(spread.memory) <= capacity:
        remedies.append('"row" sharding of the tables that are replicated or kept whole')
    else:
        remedies.append(
            f"sharding over at least {max(math.ceil(total / capacity), plan.world_size + 1)} devices"
        )
    cheaper = {}
    if workload.dtype.itemsize > 2:
        cheaper["bfloat16 tables"] = plan._for_dtype(torch.bfloat16)
    if costs.OPTIMIZER_STATE[workload.optimizer][0]:
        cheaper["row-wise Adagrad"] = replace(plan, _workload=replace(workload, optimizer="rowwise_adagrad"))
    for name, other in cheaper.items():
        remedies.append(f"{name} ({format_bytes(max(other.memory))} needed)")
    if not any(spec.cache_rows for spec in specs):
        remedies.append("on a GPU, cache_rows, which keeps a table on the host")
    largest = max(specs, key=lambda spec: _size(spec, workload))
    remedies.append(
        f"fewer rows or columns (the largest table, {largest.name!r}, is {largest.num_embeddings:,} x "
        f"{largest.embedding_dim} and takes {format_bytes(_size(largest, workload))})"
    )
    what = "tables" if workload.optimizer is None else "tables and their optimizer state"
    where = "the device" if plan.world_size == 1 else f"the fullest of {plan.world_size} devices"
    return (
        f"the {what} do not fit: they need {format_bytes(need)} on {where}, which has "
        f"{format_bytes(capacity)}, so {format_bytes(need - capacity)} too much. "
        f"What would help: {'; '.join(remedies)}"
    )
