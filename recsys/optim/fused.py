"""What the fused optimizers share: a step over recorded gradients, and the state that it keeps."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import wraps
from itertools import chain
from operator import attrgetter
from types import NoneType
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from recsys.devices import HOST, check_host_memory, device_memory
from recsys.distributed.placement import Placement
from recsys.distributed.ranks import Ranks
from recsys.distributed.shard_state import as_shard, local_part, may_be_whole
from recsys.kernels.common.arguments import Settings, compute_dtype
from recsys.layers.fusion import CalledTables, TableSubset, find_tables, fuse, is_stand_in, pending_records
from recsys.layers.torch_patches import patch_torch
from recsys.ops.backends import backend_for
from recsys.ops.embedding.gradient import TableState, by_rows
from recsys.ops.embedding.passes import check_weights
from recsys.ops.embedding.pending import Record
from recsys.ops.faults import fault_flag, raise_before_reading, raise_reported
from recsys.ops.id_map.host_memory import host_zeros
from recsys.ops.id_map.raw_ids import with_rows
from recsys.ops.id_map.rows import TensorGroup
from recsys.ops.layout import Layout
from recsys.torch_private import (
    add_each_,
    as_plain_tensors,
    outside_the_graph,
    step_is_observed,
    without_dynamo,
)


class FusedOptimizer(torch.optim.Optimizer):
    """An optimizer for tables alone. While it lives, their backward only records ids and output gradients."""

    _action: ClassVar[str]
    _moments: ClassVar[tuple[str, ...]] = ()
    # Makes GradScaler hand its scale to step(), which can then refuse it by name.
    _step_supports_amp_scaling = True

    def __init__(self, params: ParamsT, seed: int | None, **defaults: Any) -> None:
        self._forget()
        super().__init__(params, {**defaults, "seed": torch.initial_seed() if seed is None else seed})

    def _forget(self) -> None:
        """Drop what earlier steps have found out about the tables and their state."""
        self._called = defaultdict[int, CalledTables](CalledTables)  # by group
        self._prepared: dict[int, Any] = {}

    @staticmethod
    def profile_hook_step(step: Callable[..., Any]) -> Callable[..., Any]:
        """torch's wrapper takes a tenth of an eager step's time, so it runs only for hooks or a profiler."""
        observed = torch.optim.Optimizer.profile_hook_step(step)

        @wraps(step)
        def wrapper(self: FusedOptimizer, *args: Any, **kwargs: Any) -> Any:
            return (observed if step_is_observed(self) else step)(self, *args, **kwargs)

        return wrapper

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        without_dynamo(torch.optim.Optimizer.add_param_group)(self, param_group)
        group = self.param_groups.pop()
        kept = [index for index, parameter in enumerate(group["params"]) if not is_stand_in(parameter)]
        for key in {"params", "param_names"} & group.keys():
            group[key] = [group[key][index] for index in kept]
        _check_settings(group)
        subsets = find_tables(group["params"])
        tables = {id(weight) for subset in subsets for weight in subset.weights.values()}
        for parameter in group["params"]:
            if id(parameter) not in tables:
                raise ValueError(
                    f"{type(self).__name__} updates the tables of recsys layers, and the parameter of shape "
                    f"{tuple(parameter.shape)} is not one; give it to an optimizer from torch.optim"
                )
        # Replicas stay equal, and shards match one process, only if all ranks round with the same seed.
        for ranks, device in {subset.tables.ranks: subset.device for subset in subsets}.items():
            if ranks is not None:
                (group["seed"],) = ranks.gather_numbers([group["seed"] % 2**63], device)[0]
        on_host = [weight for subset in subsets for weight in subset.on_host]
        moments = sum(
            self._moment_shape(weight).numel() * compute_dtype(weight.dtype).itemsize for weight in on_host
        )
        if on_host:
            need = sum(weight.nbytes for weight in on_host) + len(self._moments) * moments
            check_host_memory(
                need, device_memory(HOST), f"the cached tables and the state of {type(self).__name__}"
            )
        self.param_groups.append(group)
        patch_torch()
        fuse(group["params"], self)

    def __getstate__(self) -> dict[str, Any]:
        # The weights too: they are copied with the groups, which may come before their layer.
        for subset in self._subsets():
            subset.tables.write_back(subset.all_weights)
        return super().__getstate__()

    def state_dict(self) -> dict[str, Any]:
        """The state of sharded tables is there from the start, so that a checkpoint can be read into it."""
        if shards := self._shards():
            self._create_state(trained_only=True)
        self._write_back()
        saved = super().state_dict()
        for number, weight in enumerate(self._parameters()):
            if id(weight) in shards and number in saved["state"]:
                placement, ranks, _ = shards[id(weight)]
                saved["state"][number] = {
                    name: as_shard(value, placement, ranks.rank) if isinstance(value, Tensor) else value
                    for name, value in saved["state"][number].items()
                }
        return saved

    def _shards(self) -> dict[int, tuple[Placement, Ranks, torch.device]]:
        """By the id of each weight that is sharded over ranks."""
        return {
            id(weight): (subset.tables.placements[index], ranks, subset.device)
            for subset in self._subsets()
            if (ranks := subset.tables.ranks) is not None
            for index, weight in subset.weights.items()
        }

    def _parameters(self) -> list[Tensor]:
        return list(chain.from_iterable([group["params"] for group in self.param_groups]))

    def _subsets(self) -> list[TableSubset]:
        return find_tables(self._parameters())

    def _write_back(self) -> None:
        for subset in self._subsets():
            raise_before_reading(subset.device)
            states = (self.state.get(weight, {}) for weight in subset.on_host)
            subset.tables.write_back(
                subset.all_weights, [moment for state in states for moment in state.values()]
            )

    def _moments_of(self, tables: Mapping[int, int]) -> Iterator[TensorGroup]:
        """The moments that there are of some weights. `tables` gives each one's index, by its id."""
        for group in self.param_groups if self._moments else ():
            moments = {
                name: TensorGroup({}, group.get("initial_accumulator_value", 0.0)) for name in self._moments
            }
            for weight in group["params"]:
                if (index := tables.get(id(weight))) is not None and (state := self.state.get(weight)):
                    for name, moment in moments.items():
                        moment.tensors[index] = self._moment(state, name, weight)
            yield from (moment for moment in moments.values() if moment.tensors)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._forget()
        patch_torch()
        fuse(self._parameters(), self)

    def zero_grad(self, set_to_none: bool = True) -> None:
        if torch.compiler.is_compiling():
            return outside_the_graph(self.zero_grad)
        for at, group in enumerate(self.param_groups):
            for subset in self._called[at].among(group["params"]):
                subset.tables.pending.drop(subset.indices)
        with as_plain_tensors():
            any_grad = _any_grad(self._parameters())
        if any_grad:
            super().zero_grad()

    def step(self, closure: Callable[[], Any] | None = None, *, skip: Tensor | bool | None = None) -> Any:  # type: ignore[override]
        """Update the rows that were looked up since the last step, and drop their recorded gradients.

        Args:
            skip: If true, leave weights and state as they are. A device tensor costs no host sync.
        """
        if hasattr(self, "found_inf"):
            del self.found_inf, self.grad_scale  # type: ignore[attr-defined]
            raise RuntimeError(
                f"GradScaler cannot see the gradients that {type(self).__name__} uses; "
                "autocast to bfloat16, which needs no scaler"
            )
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._apply_records(skip)
        return loss

    def _apply_records(self, skip: Tensor | bool | None) -> None:
        if torch.compiler.is_compiling():
            # Kernels reach the tables by address, which a graph cannot follow.
            return outside_the_graph(self._apply_records, skip)
        with as_plain_tensors():
            work = self._take_work()
            for _, _, record in work:
                raise_reported(record.gradient.output_gradient.device)
            for group, subset, record in work:
                self._update(group, subset, record, skip)

    def _take_work(self) -> list[tuple[dict[str, Any], TableSubset, Record]]:
        work = []
        for at, group in enumerate(self.param_groups):
            for parameter in group["params"] if _any_grad(group["params"]) else ():
                if parameter.grad is not None:
                    # This is how `torch.distributed.checkpoint` has an optimizer make its state.
                    if not any(other["lr"] for other in self.param_groups) and not parameter.grad.any():
                        self._create_state(trained_only=True)
                        return []
                    raise RuntimeError(
                        f"the table of shape {tuple(parameter.shape)} has an ordinary .grad, which "
                        f"{type(self).__name__} cannot apply: it was used outside its layer (for a penalty, "
                        "pass weight_decay), or backward ran before the optimizer was made (call zero_grad())"
                    )
            subsets = self._called[at].among(group["params"])
            for subset in subsets:
                subset.tables.pending.check()
            work += [(group, *pair) for pair in pending_records(subsets)]
        for _, subset, record in work:
            subset.tables.pending.drop(record.tables)
        return work

    def _update(
        self, group: dict[str, Any], subset: TableSubset, record: Record, skip: Tensor | bool | None
    ) -> None:
        layout, gradient, weights = subset.tables.layout, record.gradient, subset.weights
        if len(record.tables) < len(weights):
            weights = {index: weights[index] for index in sorted(record.tables)}
        device, cache = gradient.output_gradient.device, subset.tables.cache
        tensors = list((weights if cache is None else subset.resident(weights)).values())
        check_weights(layout, tuple(weights), tensors, device)
        if layout.cells and self._action == "rowwise_adagrad":
            gradient = by_rows(layout, gradient, compute_dtype(subset.first.dtype))
        update, steps = self._prepare(gradient.layout, subset, weights, group)
        hold = fault_flag(device)
        if skip is not None:
            hold = hold | (skip.to(device, torch.bool).reshape(()) if isinstance(skip, Tensor) else skip)
        if steps:
            add_each_(steps, [(hold == 0).long()] * len(steps))
        lr = group["lr"]
        settings = Settings(
            self._action,
            lr if isinstance(lr, Tensor) and lr.device == device else float(lr),
            float(group.get("eps", 0.0)),
            float(group["weight_decay"]),
            tuple(map(float, group.get("betas", (0.0, 0.0)))),  # type: ignore[arg-type]
            group["seed"] % 2**31,
        )
        ranks, squares = subset.tables.ranks, None
        if ranks is not None and self._action == "rowwise_adagrad" and subset.tables.sharding == "column":
            # All ranks see the same ids, so their rows' sums line up.
            resident = dict(zip(weights, tensors, strict=True))
            local = backend_for(device).row_squares(gradient, resident, record.factor, settings.weight_decay)
            squares = ranks.sum_(local)
        update(gradient, settings, factor=record.factor, hold=hold, squares=squares)
        torch.autograd.graph.increment_version(tensors)
        if cache is not None:
            cache.note_update()

    def _moment_shape(self, weight: Tensor) -> torch.Size:
        return weight.shape

    def _prepare(
        self, layout: Layout, subset: TableSubset, weights: dict[int, Tensor], group: dict[str, Any]
    ) -> tuple[Callable[..., None], list[Tensor]]:
        """The tables' updater and step counts, made anew only when a weight or its state has moved."""
        first, known = next(iter(weights.values())), self._prepared

        def identities() -> list[object]:
            # Looking a tensor up in `state` runs Python, so for most of the tables it is faster to take all.
            most = 2 * len(weights) > len(self.state)
            states = self.state.values() if most else [self.state[weight] for weight in weights.values()]
            held = [value for state in states for value in state.values() if isinstance(value, Tensor)]
            addresses = map(Tensor.data_ptr, [*weights.values(), *held])
            return [layout, subset.tables.cache, first.dtype, first.device, *weights, *addresses]

        last_seen, prepared, _ = known.get(id(first), (None, None, None))
        if last_seen is None or last_seen != identities():
            states = {index: self._state_of(subset, index, group) for index in weights}
            resident = subset.resident(weights)
            subset.layer._on_new_state()
            if (cache := subset.tables.cache) is not None:
                states = {index: TableState(*map(cache.resident, state)) for index, state in states.items()}  # type: ignore[arg-type]
            steps = [state.step for state in states.values() if state.step is not None]
            prepared = backend_for(subset.device).updater(layout, resident, states), steps
            # The states are kept so that no other tensor can come to lie at one of their addresses.
            known[id(first)] = identities(), prepared, (states, resident)
        return prepared

    def _create_state(self, *, trained_only: bool = False) -> None:
        """Now, and not at each table's first update."""
        for group in self.param_groups:
            for subset in find_tables(group["params"]):
                for index, weight in subset.weights.items():
                    if weight.requires_grad or not trained_only:
                        self._state_of(subset, index, group)

    def _moment(self, state: dict[str, Tensor], name: str, weight: Tensor) -> Tensor:
        """In the form that kernels take, and beside its weight."""
        moment, dtype, shape = state[name], compute_dtype(weight.dtype), self._moment_shape(weight)
        if moment.shape != shape:
            raise ValueError(f"the state {name!r} has shape {tuple(moment.shape)}, not {tuple(shape)}")
        if moment.dtype != dtype or moment.device != weight.device or not moment.is_contiguous():
            moment = state[name] = moment.to(weight.device, dtype).contiguous()
        return moment

    def _state_of(self, subset: TableSubset, index: int, group: dict[str, Any]) -> TableState:
        """The state of a table, made on first use."""
        weight, device = subset.weights[index], subset.device
        state, dtype, shape = self.state[weight], compute_dtype(weight.dtype), self._moment_shape(weight)
        for name in self._moments:
            if name not in state:
                blank = (
                    weight.new_empty(shape, dtype=dtype)
                    if weight.device == device
                    else host_zeros(shape, dtype, device)
                )
                state[name] = blank.fill_(group.get("initial_accumulator_value", 0.0))
        moments = [self._moment(state, name, weight) for name in self._moments]
        # Only Adam's bias correction and stochastic rounding count steps.
        if self._action != "adam" and weight.dtype == dtype:
            return TableState(*moments)
        step = state["step"] = torch.as_tensor(state.get("step", 0), dtype=torch.int64, device=device)
        return TableState(*moments)._replace(step=step)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Unlike torch's, this keeps the state of 16-bit tables in fp32, and checks its shapes first."""
        numbers = [number for group in state_dict["param_groups"] for number in group["params"]]
        shards = self._shards()
        raw = {
            id(subset.all_weights[index]) for subset in self._subsets() for index in subset.tables.raw_tables
        }

        def fitted(weight: Tensor, name: str, value: Any) -> Any:
            if name == "step":
                return int(value) if hasattr(value, "shard_part") else value
            shard = shards.get(id(weight))
            has_all_rows = shard is None or len(weight) == shard[0].spec.num_embeddings
            if id(weight) in raw and has_all_rows and may_be_whole(value):
                value = with_rows(value, len(weight))  # The table may have had another `num_embeddings`.
            if shard is None:
                return value
            return local_part(f"the state {name!r} of table {shard[0].spec.name!r}", value, *shard)

        states = (state_dict["state"].get(number, {}) for number in numbers)
        saved = [
            (weight, {name: fitted(weight, name, value) for name, value in state.items()})
            for weight, state in zip(self._parameters(), states, strict=False)
        ]
        for weight, state in saved:
            expected = dict.fromkeys(self._moments, tuple(self._moment_shape(weight)))
            found = {name: tuple(value.shape) for name, value in state.items() if name != "step"}
            if state and found != expected:
                raise ValueError(f"{type(self).__name__} needs the state {expected}, but was given {found}")
        earlier_groups = self.param_groups
        super().load_state_dict({**state_dict, "state": {}})
        # The state of another optimizer, such as torch's Adagrad, lacks some of our settings.
        for group, earlier in zip(self.param_groups, earlier_groups, strict=True):
            lacking = [name for name in self.defaults if name in earlier and name not in group]
            group.update({name: earlier[name] for name in lacking})
        for weight, state in saved:
            if state:
                self.state[weight] = {
                    name: torch.as_tensor(value).to(weight.device, copy=True) for name, value in state.items()
                }


def _any_grad(weights: list[Tensor]) -> bool:
    return not {NoneType}.issuperset(map(type, map(attrgetter("grad"), weights)))


def _check_settings(group: dict[str, Any]) -> None:
    for name in ("lr", "eps", "weight_decay", "initial_accumulator_value"):
        if not float(group.get(name, 0.0)) >= 0:
            raise ValueError(f"{name} must be at least 0, got {group[name]}")
    if "betas" in group and (len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"])):
        raise ValueError(f"betas must be two numbers in [0, 1), got {group['betas']}")
