"""`DistributedDataParallel` around a model whose tables are sharded."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from recsys.distributed.ranks import Ranks
from recsys.torch_private import hide_from_ddp, running_ddp


class HoldsShards(nn.Module):
    """Marks a module that exchanges the gradients of its own parameters."""

    _ranks: Ranks | None


def is_sharded(layer: nn.Module) -> bool:
    return isinstance(layer, HoldsShards) and layer._ranks is not None


def data_parallel(model: nn.Module, **options: Any) -> nn.Module:
    """Wrap `model` in `DistributedDataParallel`, which leaves its sharded tables alone.

    `options` go to DDP. With no process group, or nothing to train but sharded tables, DDP has no job and
    `model` itself is returned.
    """
    if not (dist.is_available() and dist.is_initialized()):
        return model
    sharded = _sharded_parameters(model, options.get("process_group") or dist.group.WORLD)
    if not _trains_more_than(model, sharded):
        return model
    # Before DDP sees them, because it refuses a model on a GPU that has tables on the host.
    hide_from_ddp(model, sharded)
    return DistributedDataParallel(model, **options)


def average_(tensor: Tensor) -> Tensor:
    dist.all_reduce(tensor)
    return tensor.div_(dist.get_world_size())


def average_gradients(parameters: Iterable[Tensor]) -> None:
    """What DDP does for these, in one all-reduce that a CUDA graph can hold."""
    trained = {parameter: parameter.grad for parameter in parameters if parameter.grad is not None}
    if trained:
        flat = average_(torch.cat([gradient.flatten() for gradient in trained.values()]))
        for parameter, part in zip(trained, flat.split(list(map(torch.numel, trained))), strict=True):
            parameter.grad = part.view_as(parameter).to(parameter.dtype)


def refuse_unaveraged_tables() -> None:
    """Called by an unsharded layer under a fused optimizer: DDP cannot see its gradients to average them."""
    wrapper = running_ddp()
    if wrapper is not None and wrapper.process_group.size() > 1:
        raise RuntimeError(
            "DDP cannot average tables that a recsys.optim optimizer updates, so the ranks "
            'would drift apart; use a sharded layer, with "replicated" to keep a copy on every rank'
        )


@cache
def protect_shards_from_ddp() -> None:
    """From now on, every DDP leaves shards alone, instead of copying rank 0's over them."""
    nn.modules.module.register_module_module_registration_hook(_on_adoption)


def _on_adoption(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    # DDP sets `self.module` after it has chosen its group, and before it broadcasts or builds its buckets.
    if isinstance(parent, DistributedDataParallel) and name == "module" and child is not None:
        sharded = _sharded_parameters(child, parent.process_group)
        parent.parameters_to_ignore.update(sharded)
        # DDP has already made this check, with the shards counted, and would crash on having no parameters.
        if sharded and not _trains_more_than(child, parent.parameters_to_ignore):
            raise ValueError(
                "this model trains nothing but sharded tables, which need no DistributedDataParallel; "
                "use it as it is, or through recsys.distributed.data_parallel"
            )


def _trains_more_than(model: nn.Module, names: set[str]) -> bool:
    return any(value.requires_grad and name not in names for name, value in model.named_parameters())


def _sharded_parameters(model: nn.Module, group: Any) -> set[str]:
    names = set()
    for path, module in model.named_modules(remove_duplicate=False):
        if not isinstance(module, HoldsShards):
            continue
        members = dist.get_process_group_ranks(group)
        holders = (
            [dist.get_rank()] if module._ranks is None else dist.get_process_group_ranks(module._ranks.group)
        )
        if sorted(holders) != sorted(members):
            raise ValueError(
                f"the layer {path or type(module).__name__!r} is sharded over the ranks {holders}, but the "
                f"model is replicated over {members}; build it after init_process_group(), on the same group"
            )
        for name in module._parameters:
            # DDP spells a parameter of the outermost module both with and without a leading dot.
            names |= {f"{path}.{name}", f"{path}.{name}".removeprefix(".")}
    return names
