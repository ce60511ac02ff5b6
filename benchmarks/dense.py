"""Time target attention on jagged lists beside compiled PyTorch on padded ones."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.common import runner, timing
from benchmarks.common.runner import Options, Result
from benchmarks.common.workloads import NUM_BATCHES
from recsys.models import TargetAttention

Attend = Callable[..., Tensor]


def on_padded(module: TargetAttention, query: Tensor, keys: Tensor, present: Tensor) -> Tensor:
    """With the query folded into the weights, as in the kernels, so that a key costs one product here too."""
    from_key, from_product = module.from_key_and_product
    folded = from_key + from_product * query[:, None]
    hidden = (keys @ folded.mT + module.from_query(query)[:, None]).relu()
    scores = (hidden * module.head).sum(2).masked_fill(~present, torch.finfo(torch.float32).min)
    return ((scores.softmax(1) * present)[:, :, None] * keys).sum(1)


def draw_inputs(options: Options, seed: int, padded: bool) -> tuple[Tensor, Tensor, Tensor]:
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


def both_passes(
    module: TargetAttention, attend: Attend, options: Options, padded: bool
) -> Callable[[int], Any]:
    inputs = [draw_inputs(options, seed, padded) for seed in range(NUM_BATCHES)]

    def call(index: int) -> list[Tensor]:
        query, keys, bounds = inputs[index]
        with torch.autocast(options.device.type, torch.bfloat16, enabled=not options.fp32):
            output = attend(query, keys, bounds)
        *gradients, _ = torch.autograd.grad(output, [query, *module.parameters(), keys], query.detach())
        return [output.detach(), *gradients]

    return call


def measure(options: Options) -> Iterator[Result]:
    """The peak memory leaves out the inputs."""
    torch.manual_seed(0)
    module = TargetAttention(options.dim, options.hidden).to(options.device)
    calls = {
        "recsys": both_passes(module, module, options, padded=False),
        "pytorch-padded": both_passes(module, torch.compile(partial(on_padded, module)), options, True),
    }
    for ours, theirs in zip(*(call(0) for call in calls.values()), strict=True):
        if not (error := (ours - theirs).norm() / theirs.norm()) < (0.005 if options.fp32 else 0.1):
            raise SystemExit(f"the two differ by {error:.2g}")
    for profiled in runner.passes(options.device):
        for contender, call in calls.items():
            inputs = torch.cuda.memory_allocated(options.device) if options.device.type == "cuda" else 0
            case = {
                "workload": "attention",
                "case": "fp32" if options.fp32 else "bf16",
                "contender": contender,
            }
            yield case, timing.measure(call, options.device, profiled=profiled, baseline=inputs)


def main(arguments: list[str] | None = None) -> None:
    parser = runner.Parser(__doc__)
    for name, default in (("batch", 8192), ("mean", 50), ("longest", 1000), ("dim", 64), ("hidden", 32)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--fp32", action="store_true", help="without autocast to bf16")
    options = parser.parse_args(arguments)
    runner.report(measure(options), options)


if __name__ == "__main__":
    main()
