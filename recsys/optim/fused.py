"""The fused optimizers. In their rules, `g` is a row's summed gradient plus `weight_decay * w`.

Only rows that were looked up change. `lr` may be a scalar tensor on the tables' device, for CUDA graphs.
`seed` keys the stochastic rounding of 16-bit tables, and is `torch.initial_seed()` by default.
"""

import warnings
from collections import Counter
from collections.abc import Callable
from functools import partialmethod, wraps
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from recsys.kernels.arguments import Settings, compute_dtype
from recsys.layers.base import Holding, find_holdings, fuse, is_stand_in
from recsys.ops.backends import backend_for
from recsys.ops.faults import fault_flag, raise_reported
from recsys.ops.gradient import TableState, by_rows
from recsys.ops.layout import Layout
from recsys.ops.passes import check_weights
from recsys.ops.pending import Record
from recsys.torch_private import add_each_, outside_the_graph, step_is_observed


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


class FusedOptimizer(torch.optim.Optimizer):
    """An optimizer for tables alone. While it lives, their backward only records ids and output gradients."""

    _action: ClassVar[str]
    _moments: ClassVar[tuple[str, ...]] = ()
    # Makes GradScaler hand its scale to step(), which can then refuse it by name.
    _step_supports_amp_scaling = True

    def __init__(self, params: ParamsT, seed: int | None, **defaults: Any) -> None:
        super().__init__(params, {**defaults, "seed": torch.initial_seed() if seed is None else seed})

    @staticmethod
    def profile_hook_step(step: Callable[..., Any]) -> Callable[..., Any]:
        """torch's wrapper takes a tenth of an eager step's time, so it runs only for hooks or a profiler."""
        observed = torch.optim.Optimizer.profile_hook_step(step)

        @wraps(step)
        def wrapper(self: FusedOptimizer, *args: Any, **kwargs: Any) -> Any:
            return (observed if step_is_observed(self) else step)(self, *args, **kwargs)

        return wrapper

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        kept = [index for index, parameter in enumerate(group["params"]) if not is_stand_in(parameter)]
        for key in {"params", "param_names"} & group.keys():
            group[key] = [group[key][index] for index in kept]
        _check_settings(group)
        holdings = find_holdings(group["params"])
        tables = {id(weight) for holding in holdings for weight in holding.weights.values()}
        for parameter in group["params"]:
            if id(parameter) not in tables:
                raise ValueError(
                    f"{type(self).__name__} updates the tables of recsys layers, and the parameter of shape "
                    f"{tuple(parameter.shape)} is not one; give it to an optimizer from torch.optim"
                )
        # Replicas stay equal, and shards match one process, only if all ranks round with the same seed.
        for ranks, device in {holding.tables.ranks: holding.first.device for holding in holdings}.items():
            if ranks is not None:
                (group["seed"],) = ranks.gather_numbers([group["seed"] % 2**63], device)[0]
        self.param_groups.append(group)
        fuse(group["params"], self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.__dict__.pop("_prepared", None)
        fuse([parameter for group in self.param_groups for parameter in group["params"]], self)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for group in self.param_groups:
            for holding in find_holdings(group["params"]):
                holding.tables.pending.drop(holding.weights)
        if any(parameter.grad is not None for group in self.param_groups for parameter in group["params"]):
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
        work = self._take_work()
        for _, _, record in work:
            raise_reported(record.gradient.output_gradient.device)
        for group, holding, record in work:
            self._update(group, holding, record, skip)

    def _take_work(self) -> list[tuple[dict[str, Any], Holding, Record]]:
        work = []
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    raise RuntimeError(
                        f"the table of shape {tuple(parameter.shape)} has an ordinary .grad, which "
                        f"{type(self).__name__} cannot apply: it was used outside its layer (for a penalty, "
                        "pass weight_decay), or backward ran before the optimizer was made (call zero_grad())"
                    )
            holdings = find_holdings(group["params"])
            for holding in holdings:
                if mishap := holding.tables.pending.mishap():
                    warnings.warn(mishap, stacklevel=1)
            work += [(group, *pair) for pair in pending_records(holdings)]
        for _, holding, record in work:
            holding.tables.pending.drop(record.tables)
        return work

    def _update(
        self, group: dict[str, Any], holding: Holding, record: Record, skip: Tensor | bool | None
    ) -> None:
        layout, gradient, weights = holding.tables.layout, record.gradient, holding.weights
        if len(record.tables) < len(weights):
            weights = {index: weights[index] for index in sorted(record.tables)}
        device, tensors = gradient.output_gradient.device, list(weights.values())
        check_weights(layout, tuple(weights), tensors, device)
        if layout.cells and self._action == "rowwise_adagrad":
            gradient = by_rows(layout, gradient, compute_dtype(holding.first.dtype))
        update, steps = self._prepare(gradient.layout, weights, group)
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
        ranks, squares = holding.tables.ranks, None
        if ranks is not None and holding.tables.by_column and self._action == "rowwise_adagrad":
            local = backend_for(device).row_squares(gradient, weights, record.factor, settings.weight_decay)
            squares = ranks.sum_(local)
        update(gradient, settings, factor=record.factor, hold=hold, squares=squares)
        torch.autograd.graph.increment_version(tensors)

    def _moment_shape(self, weight: Tensor) -> torch.Size:
        return weight.shape

    def _prepare(
        self, layout: Layout, weights: dict[int, Tensor], group: dict[str, Any]
    ) -> tuple[Callable[..., None], list[Tensor]]:
        """The tables' updater and step counts, made anew only when a weight or its state has moved."""
        first, known = next(iter(weights.values())), self.__dict__.setdefault("_prepared", {})

        def whereabouts() -> list[object]:
            # Looking a tensor up in `state` runs Python, so for most of the tables it is faster to take all.
            most = 2 * len(weights) > len(self.state)
            states = self.state.values() if most else [self.state[weight] for weight in weights.values()]
            held = [value for state in states for value in state.values() if isinstance(value, Tensor)]
            addresses = map(Tensor.data_ptr, [*weights.values(), *held])
            return [layout, first.dtype, first.device, *weights, *addresses]

        last_seen, prepared, _ = known.get(id(first), (None, None, None))
        if last_seen is None or last_seen != whereabouts():
            states = {index: self._state_of(weight, group) for index, weight in weights.items()}
            steps = [state.step for state in states.values() if state.step is not None]
            prepared = backend_for(first.device).updater(layout, weights, states), steps
            # The states are kept so that no other tensor can come to lie at one of their addresses.
            known[id(first)] = whereabouts(), prepared, states
        return prepared

    def _state_of(self, weight: Tensor, group: dict[str, Any]) -> TableState:
        """The state of a table, made on first use and kept on its device."""
        state, dtype, shape = self.state[weight], compute_dtype(weight.dtype), self._moment_shape(weight)
        device, moments = weight.device, []
        for name in self._moments:
            moment = state.get(name)
            if moment is None:
                initial = group.get("initial_accumulator_value", 0.0)
                moment = state[name] = weight.new_full(shape, initial, dtype=dtype)
            elif moment.shape != shape:
                raise ValueError(f"the state {name!r} has shape {tuple(moment.shape)}, not {tuple(shape)}")
            elif moment.dtype != dtype or moment.device != device or not moment.is_contiguous():
                moment = state[name] = moment.to(device, dtype).contiguous()
            moments.append(moment)
        # Only Adam's bias correction and stochastic rounding count steps.
        if self._action != "adam" and weight.dtype == dtype:
            return TableState(*moments)
        step = state["step"] = torch.as_tensor(state.get("step", 0), dtype=torch.int64, device=device)
        return TableState(*moments)._replace(step=step)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Unlike torch's, this keeps the state of 16-bit tables in fp32, and checks its shapes first."""
        numbers = [number for group in state_dict["param_groups"] for number in group["params"]]
        weights = [weight for group in self.param_groups for weight in group["params"]]
        saved = [
            (weight, state_dict["state"].get(number))
            for number, weight in zip(numbers, weights, strict=False)
        ]
        for weight, state in saved:
            expected = dict.fromkeys(self._moments, tuple(self._moment_shape(weight)))
            found = {name: tuple(value.shape) for name, value in (state or {}).items() if name != "step"}
            if state and found != expected:
                raise ValueError(f"{type(self).__name__} needs the state {expected}, but was given {found}")
        own_groups = self.param_groups
        super().load_state_dict({**state_dict, "state": {}})
        # The state of another optimizer, such as torch's Adagrad, lacks some of our settings.
        for group, own in zip(self.param_groups, own_groups, strict=True):
            group.update({name: own[name] for name in self.defaults if name in own and name not in group})
        for weight, state in saved:
            if state:
                self.state[weight] = {
                    name: torch.as_tensor(value).to(weight.device, copy=True) for name, value in state.items()
                }


def _check_settings(group: dict[str, Any]) -> None:
    for name in ("lr", "eps", "weight_decay", "initial_accumulator_value"):
        if not float(group.get(name, 0.0)) >= 0:
            raise ValueError(f"{name} must be at least 0, got {group[name]}")
    if "betas" in group and (len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"])):
        raise ValueError(f"betas must be two numbers in [0, 1), got {group['betas']}")


class SparseSGD(FusedOptimizer):
    """`w -= lr * g`."""

    _action = "sgd"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        *,
        weight_decay: float = 0.0,
        seed: int | None = None,
    ) -> None:
        super().__init__(params, seed, lr=lr, weight_decay=weight_decay)


class _Adagrad(FusedOptimizer):
    _moments = ("sum",)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        *,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        seed: int | None = None,
    ) -> None:
        super().__init__(
            params,
            seed,
            lr=lr,
            eps=eps,
            weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value,
        )


class SparseAdagrad(_Adagrad):
    """`sum += g²; w -= lr * g / (sqrt(sum) + eps)`, as `torch.optim.Adagrad`."""

    _action = "adagrad"


class RowWiseAdagrad(_Adagrad):
    """Adagrad with one number per row: `sum += mean(g²); w -= lr * g / (sqrt(sum) + eps)`."""

    _action = "rowwise_adagrad"
    __init__ = partialmethod(_Adagrad.__init__, eps=1e-8)  # type: ignore[assignment]

    def _moment_shape(self, weight: Tensor) -> torch.Size:
        return weight.shape[:1]


class SparseAdam(FusedOptimizer):
    """Lazy Adam, as `torch.optim.SparseAdam`: a row's moments move only when it is looked up."""

    _action = "adam"
    _moments = ("exp_avg", "exp_avg_sq")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        *,
        weight_decay: float = 0.0,
        seed: int | None = None,
    ) -> None:
        super().__init__(params, seed, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)
