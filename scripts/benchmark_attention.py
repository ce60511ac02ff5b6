"""Time target attention on jagged lists beside compiled PyTorch on padded ones. See docs/performance.md."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from tabulate import tabulate
from torch import Tensor

from bench import timing
from bench.workloads import NUM_BATCHES
from recsys.models import TargetAttention

Attend = Callable[..., Tensor]


def on_padded(module: TargetAttention, query: Tensor, keys: Tensor, present: Tensor) -> Tensor:
    """With the query folded into the weights, as in the kernels, so that a key costs one product here too."""
    from_key, from_product = module.from_key_and_product
    folded = from_key + from_product * query[:, None]
    hidden = (keys @ folded.mT + module.from_query(query)[:, None]).relu()
    scores = (hidden * module.head).sum(2).masked_fill(~present, torch.finfo(torch.float32).min)
    return ((scores.softmax(1) * present)[:, :, None] * keys).sum(1)


def draw_inputs(options: Any, seed: int, padded: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Lengths are log-normal, and the first is the longest. Padded keys have a mask in place of offsets."""
    torch.manual_seed(seed)
    with options.device:
        spread = torch.empty(options.batch).log_normal_(0, 1)
        lengths = (spread * options.mean / spread.mean()).round().clamp(max=options.longest).long()
        lengths[0] = options.longest
        query, keys = torch.randn(options.batch, options.dim), torch.randn(int(lengths.sum()), options.dim)
        bounds = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
        if padded:
            bounds = torch.arange(options.longest) < lengths[:, None]
            keys = torch.zeros(*bounds.shape, options.dim).index_put_((bounds,), keys)
    return query.requires_grad_(), keys.requires_grad_(), bounds


def both_passes(module: TargetAttention, attend: Attend, options: Any, padded: bool) -> Callable[[int], Any]:
    inputs = [draw_inputs(options, seed, padded) for seed in range(NUM_BATCHES)]

    def call(index: int) -> list[Tensor]:
        query, keys, bounds = inputs[index]
        with torch.autocast(options.device.type, torch.bfloat16, enabled=not options.fp32):
            output = attend(query, keys, bounds)
        *gradients, _ = torch.autograd.grad(output, [query, *module.parameters(), keys], query.detach())
        return [output.detach(), *gradients]

    return call


def peak_mib(call: timing.Call) -> float:
    """Beyond the inputs."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call(0)
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("batch", 8192), ("mean", 50), ("longest", 1000), ("dim", 64), ("hidden", 32)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--fp32", action="store_true", help="without autocast to bf16")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()

    torch.manual_seed(0)
    module = TargetAttention(options.dim, options.hidden).to(options.device)
    calls = {
        "recsys, jagged": both_passes(module, module, options, padded=False),
        "torch.compile, padded": both_passes(
            module, torch.compile(partial(on_padded, module)), options, True
        ),
    }
    for ours, theirs in zip(*(call(0) for call in calls.values()), strict=True):
        if not (error := (ours - theirs).norm() / theirs.norm()) < (0.005 if options.fp32 else 0.1):
            raise SystemExit(f"the two differ by {error:.2g}")
    rows = [{"": name, "Wall µs": timing.wall_time(call, options.device)} for name, call in calls.items()]
    for row, call in zip(rows, calls.values(), strict=True) if options.device.type == "cuda" else ():
        row |= {"GPU µs": sum(timing.kernel_times(call, options.device).values()), "Peak MiB": peak_mib(call)}
    print(tabulate(rows, headers="keys", tablefmt="github", floatfmt=",.0f"))


if __name__ == "__main__":
    main()
