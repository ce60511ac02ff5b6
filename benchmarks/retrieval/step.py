"""Time sasrec's training step, beside the same model and batches in plain PyTorch.

The log has the columns user, item and position, and few enough items for the full softmax. The peers run
the same query tower with torch's own dropout, cross-entropy and optimizers, in the same precision.
"""

import copy
from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.common import runner, timing
from benchmarks.common.runner import Options, Result
from benchmarks.common.workloads import NUM_BATCHES
from recsys.api.arguments import read_arguments
from recsys.api.retrieval.fitting import Retrieval
from recsys.data.events.preparation import prepare_events
from recsys.devices import choose_device
from recsys.models.retrieval import unit
from recsys.training.step import TrainStep
from recsys.training.world import ALONE

COMPILER_MODES = {"pytorch": None, "torch.compile": "reduce-overhead"}


class PlainModel(nn.Module):
    """With the weights of `step`. The candidates of `batch` are those of all batches."""

    def __init__(self, step: TrainStep, batch: Any) -> None:
        super().__init__()
        with torch.no_grad():
            self.items = nn.Parameter(step.model.tables(batch.sparse.to(step.device)).clone())
        self.query, self.rounds = copy.deepcopy(step.model.tower.get_submodule("query")), step.bfloat16

    def forward(self, sequences: Tensor, targets: Tensor) -> Tensor:
        with torch.autocast(targets.device.type, torch.bfloat16, enabled=self.rounds):
            items = unit(self.items)
            return F.cross_entropy(self.query(items, sequences) @ items.T, targets)


def plain_step(model: PlainModel, batches: list[Any], mode: str | None) -> timing.Call:
    device, loss = (
        model.items.device,
        model if mode is None else torch.compile(model, mode=mode, dynamic=False),
    )
    optimizers = (
        torch.optim.Adagrad([model.items], 0.05),
        torch.optim.AdamW(model.query.parameters(), fused=True),
    )

    def call(number: int) -> None:
        inputs = batches[number].sequences, batches[number].labels
        loss(*(part.to(device, non_blocking=True) for part in inputs)).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    return call


def ours(log: str, device: torch.device, **settings: Any) -> tuple[TrainStep, list[Any]]:
    """The step as `fit` builds it, and its first batches."""
    settings |= {"user": "user", "item": "item", "dataset": {"time": "position", "split": "last"}}
    chosen = read_arguments(log, None, None, None, None, (), settings)[0]
    data = prepare_events(chosen, None, resumes=False)
    pipeline = Retrieval(chosen.for_rows(len(data.train)), data, device, ALONE, {})
    return pipeline.step, list(islice(pipeline.batches().epoch(0), NUM_BATCHES))


def check_same_model(log: str, device: torch.device) -> None:
    step, (batch, *_) = ours(log, device, model={"dropout": 0}, trainer={"cuda_graph": False})
    theirs = PlainModel(step, batch)(batch.sequences.to(device), batch.labels.to(device)).item()
    if not abs((loss := step([(batch, 0)], len(batch.labels)).item()) - theirs) < 0.01:
        raise SystemExit(f"the losses differ: {loss} and {theirs}")


def measure(options: Options) -> Iterator[Result]:
    check_same_model(options.log, device := choose_device(str(options.device)))
    step, batches = ours(options.log, device)
    events = len(batches[0].labels)
    calls: dict[str, timing.Call] = {"recsys": lambda number: step([(batches[number], 0)], events)}
    for peer in options.peers:
        calls[peer] = plain_step(PlainModel(step, batches[0]), batches, COMPILER_MODES[peer])
    for profiled in runner.passes(device):
        for contender, call in calls.items():
            case = {"workload": "sasrec", "case": f"{events} events", "contender": contender}
            yield case, timing.measure(call, device, profiled=profiled)


def main(arguments: list[str] | None = None) -> None:
    parser = runner.Parser(__doc__)
    parser.add_argument("log")
    parser.add_choices("--peers", COMPILER_MODES)
    options = parser.parse_args(arguments)
    runner.report(measure(options), options)


if __name__ == "__main__":
    main()
