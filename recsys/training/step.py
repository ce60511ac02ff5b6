"""One optimizer step. On a GPU nothing here waits for the device, but for the ids of sharded tables."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from recsys.data import Batch, Loader
from recsys.distributed import data_parallel
from recsys.distributed.ddp import average_, average_gradients, is_sharded
from recsys.jagged import JaggedBatch
from recsys.models import DLRM, ClickModel
from recsys.models.dropout import keyed_dropout
from recsys.models.input_block import WithInputBlock, core_of, is_built_in
from recsys.models.mlp import fused
from recsys.models.ready_inputs import ready_inputs
from recsys.ops import fault_flag
from recsys.ops.backends import dry_run, is_on_kernels
from recsys.ops.dense.towers import hooked
from recsys.ops.streams import SideStream, sorting_ahead
from recsys.optim import clip_grad_norm_
from recsys.torch_private import mark_length_dynamic
from recsys.training.graphed_step import Batches, GraphedStep
from recsys.training.optimizers import Optimizers
from recsys.training.world import ALONE, World

# Kernels chosen by timing them would round differently from run to run. Padding is then not timed either.
COMPILER_OPTIONS: dict[str, Any] = {"deterministic": True, "force_shape_pad": True}
# A gradient of so many numbers is worth an all-reduce of its own, as soon as backward has formed it.
LARGE_WEIGHT = 2**18


def replicate_tower(model: ClickModel, num_dense: int, device: torch.device) -> nn.Module:
    """The tower under DDP, or with no process group the tower itself."""
    tower = data_parallel(model.tower)
    if tower is not model.tower:
        # DDP rearranges its buckets after its first pass, and with them the order in which ranks' gradients
        # are added. A resumed run would round its first step differently, so that pass is spent here.
        tower.eval()
        dense, pooled = (
            torch.zeros(1, width, device=device) for width in (num_dense, model.tables.output_dim)
        )
        looked_up = model.tower.with_lists(pooled) if isinstance(model.tower, WithInputBlock) else pooled
        tower(dense, looked_up).sum().backward()
        tower.zero_grad()
        tower.train()
    return tower


def _with_ids_counted(batch: Batch) -> Batch:
    return replace(batch, sparse=replace(batch.sparse, feature_capacity=batch.sparse.most_ids_in_a_feature()))


@dataclass(eq=False)
class _Prefetched:
    on_host: Batch
    moved: Batch
    bags: JaggedBatch


class TrainStep:
    """Forward, backward and update. What changes from step to step is kept in device tensors.

    Args:
        tower: Runs in place of `model.tower` and shares its weights: see `replicate_tower`.
        bfloat16: Whether the tower runs under autocast. By default it does on a GPU that computes in bf16.

    Attributes:
        count: Steps taken, 0-dim int64.
        diverged: Whether a loss or gradient norm has been non-finite, 0-dim bool. No update is made once
            it is set, nor while a bad id is unreported.
    """

    def __init__(
        self,
        model: ClickModel,
        optimizers: Optimizers,
        *,
        device: torch.device,
        seed: int,
        max_grad_norm: float | None = None,
        world: World = ALONE,
        tower: nn.Module | None = None,
        bfloat16: bool | None = None,
    ) -> None:
        self.model = model
        self.optimizers = optimizers
        self.device = device
        self.seed = seed
        self.max_grad_norm = max_grad_norm
        self.world = world
        self.tower = model.tower if tower is None else tower
        if bfloat16 is None:
            bfloat16 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
        self.bfloat16 = bfloat16
        self.count = torch.zeros((), dtype=torch.int64, device=device)
        self.diverged = torch.zeros((), dtype=torch.bool, device=device)
        self._copies = optimizers.keep_copies(model.tower) if self.bfloat16 else {}
        self._has_lists = any(spec.unpooled for spec in model.tables.specs)
        self._large = [weight for weight in model.tower.parameters() if weight.numel() >= LARGE_WEIGHT]
        self._ahead: deque[_Prefetched] = deque(maxlen=2)
        self._usual_rows: float | None = None
        self._usual_loss: Callable[..., Tensor] = self._loss
        self._graphed: GraphedStep | None = None

    def __call__(self, batches: Batches, rows: float) -> Tensor:
        """Accumulate gradients over `batches` and update once. Returns the loss over all ranks, 0-dim.

        The next call may overwrite the loss.

        Args:
            batches: Each with the position of its first row among all the step's rows. On the host, and
                for a GPU best in pinned memory.
            rows: What the summed loss is divided by: the step's rows per rank.
        """
        self.optimizers.refresh_copies()
        if rows != self._usual_rows:
            # An epoch's last step would need a compilation and a capture of its own.
            return self._run(self._on_device(batches), rows, self._loss)
        if self._graphed is not None:
            return self._graphed(batches, rows)
        return self._run(self._on_device(batches), rows, self._usual_loss)

    def prefetch(self, batches: Batches) -> None:
        """Start to exchange the first ids of the step after the coming one, unless steps are replayed."""
        tables: Any = self.model.tables
        if self._graphed is None and is_sharded(tables):
            moved = self._moved(on_host := batches[0][0])
            self._ahead.append(_Prefetched(on_host, moved, self.model.bags(moved.sparse)))
            tables.prefetch(self._ahead[-1].bags)

    def speed_up(self, usual_rows: float, *, compiled: bool, replayed: bool) -> None:
        """In steps of `usual_rows` rows per rank, compile the tower and replay a CUDA graph."""
        self._usual_rows = usual_rows
        if compiled or replayed:
            # DDP would break the one graph and cannot be captured in the other, so `_run` averages instead.
            self.tower = self.model.tower
        if compiled:
            self._usual_loss = torch.compile(self._loss, dynamic=False, options=COMPILER_OPTIONS)
        if replayed:
            was_refused = self._was_refused if is_sharded(self.model.tables) else None
            self._graphed = GraphedStep(
                partial(self._run, loss_of=self._usual_loss),
                self.device,
                was_refused,
                has_lists=self._has_lists,
                prefetch=self._prefetch_rows
                if any(spec.cache_rows for spec in self.model.tables.specs)
                else None,
            )

    def feed_from_device(self, loader: Loader) -> bool:
        """Only a replayed step is faster than the host's loader. Cached tables need the memory themselves."""
        if self._graphed is None or any(spec.cache_rows for spec in self.model.tables.specs):
            return False
        self.optimizers.create_table_state()  # It must not count as free memory.
        return loader.keep_on(self.device)

    @property
    def can_dry_run(self) -> bool:
        """A user's code, the id maps and other ranks would all read what no kernel has written."""
        return (
            is_on_kernels(self.device)
            and is_built_in(self.model.tower)
            and not any(task.custom_loss for task in self.model.tasks.members)
            and not any(spec.raw_ids or spec.cache_rows for spec in self.model.tables.specs)
            and self.world.group is None
        )

    def dry_run(self, steps: Iterable[Sequence[Batch]], scored: Iterable[Batch]) -> None:
        """Compile the kernels for such steps, and for scoring such batches, all at once. Nothing changes."""

        def as_in_a_graph(batch: Batch) -> Batch:
            return batch.with_capacity(len(batch.sparse.values), batch.sparse.feature_capacity)

        def work() -> None:
            self.model.train()
            for batches in steps:
                rows, moved = sum(map(len, batches)), map(self._moved, batches)
                if self._graphed is not None and rows == self._usual_rows:
                    moved = map(as_in_a_graph, moved)
                self._run([(batch, 0) for batch in moved], rows, self._loss)
            self.model.eval()
            with torch.no_grad():
                for batch in map(self._moved, scored):
                    self.model(batch.dense, batch.sparse)

        count, diverged = self.count.clone(), self.diverged.clone()
        self.diverged.fill_(True)  # It holds back what torch's own ops would update.
        dry_run(work)
        self.count.copy_(count)
        self.diverged.copy_(diverged)

    def _prefetch_rows(self, batch: Batch) -> None:
        self.model.tables.prefetch(self.model.bags(batch.sparse))

    def set_table_rule(self, lr: float, weight_decay: float) -> None:
        if self.optimizers.set_table_rule(lr, weight_decay) and self._graphed is not None:
            self._graphed.forget()

    def drop_graphs(self) -> None:
        """NCCL cannot be closed while a graph holds its collectives."""
        self._graphed = None

    def _was_refused(self) -> bool:
        if refused := self.model.tables.replay_was_refused():  # type: ignore[operator]
            self.count -= 1
        return refused

    def _on_device(self, batches: Batches) -> Batches:
        moved = {ahead.on_host: ahead.moved for ahead in self._ahead}
        return [(moved[batch] if batch in moved else self._moved(batch), first) for batch, first in batches]

    def _moved(self, batch: Batch) -> Batch:
        if batch.dense.device.type == self.device.type:
            # A matmul rounds according to its input's alignment, and where a batch lies in the loader's
            # buffer depends on the step that the run was resumed at.
            batch = replace(batch, dense=batch.dense.clone())
        if self.device.type == "cpu":
            return batch
        # Counted here, so that the lookup need not wait for the device.
        return (_with_ids_counted(batch) if self._has_lists else batch).to(self.device, non_blocking=True)

    def _bags(self, batch: Batch) -> JaggedBatch:
        if (ahead := next((ahead for ahead in self._ahead if ahead.moved is batch), None)) is None:
            return self.model.bags(batch.sparse)
        self._ahead.remove(ahead)
        return ahead.bags

    def _run(self, batches: Batches, rows: float, loss_of: Callable[..., Tensor]) -> Tensor:
        *early, last = batches
        with self.tower.no_sync() if isinstance(self.tower, DistributedDataParallel) else nullcontext():
            losses = [self._backward(*batch, rows, loss_of) for batch in early]
        averages = self.world.group is not None and self.tower is self.model.tower
        # A rank with no rows would run no fused layer, and leave the others waiting.
        with hooked(self._large if averages and not early and rows >= 1 else (), average_) as averaged:
            loss = reduce(torch.add, [*losses, self._backward(*last, rows, loss_of)])
        with SideStream(self.device) as side_stream:
            if self.world.group is not None:
                average_(loss)  # All ranks must hold back the same step.
            if averages:
                # Beside the tables' update, on the stream that then updates the tower. Clipping cannot wait.
                rest = [weight for weight in self.tower.parameters() if weight not in averaged]
                gradients = [weight.grad for weight in rest]
                with side_stream.branch(gradients) if self.max_grad_norm is None else nullcontext():
                    average_gradients(rest)
            # Fewer kernels than `isfinite`. NaN fails the comparison, and neither is negative.
            self.diverged |= ~(loss < math.inf)
            if self.max_grad_norm is not None:
                self.diverged |= ~(clip_grad_norm_(self.model.parameters(), self.max_grad_norm) < math.inf)
            self.optimizers.step(skip=self.diverged.logical_or(fault_flag(self.device)))
        self.count += 1
        return loss

    def _backward(self, batch: Batch, first_row: int, rows: float, loss_of: Callable[..., Tensor]) -> Tensor:
        copies = self._copies if len(batch.dense) else {}
        with sorting_ahead(self.device), fused(copies), self._looked_up(batch) as pooled:
            for vectors in pooled.unpooled.values() if self._has_lists else ():
                mark_length_dynamic(vectors.values)
            inputs = batch.dense, pooled, *batch.more_inputs
            loss = loss_of(inputs, batch.labels, batch.weights, first_row, rows)
        loss.backward()
        return loss.detach()

    @contextmanager
    def _looked_up(self, batch: Batch) -> Iterator[Any]:
        """The pooled vectors. A built-in tower runs its bottom MLP while they travel, or are joined to it."""
        tables, exact = self.model.tables, self.model.tables.output_dtype
        tower: Any = core_of(self.tower)
        # The kernels round to bf16 as they store, which spares autocast a pass in each direction.
        tables.output_dtype = torch.bfloat16 if self.bfloat16 else exact

        def look_up() -> Any:
            return tables(self._bags(batch))

        inputs: AbstractContextManager[Any]
        # An input block joins the vectors itself, and DLRM's kernels read them where they are.
        joins = tower is self.tower and not isinstance(tower, DLRM) and is_on_kernels(self.device)
        try:
            if not (is_built_in(tower) and (joins or is_sharded(tables))):
                inputs = nullcontext(look_up())
            else:
                dtype = None if is_sharded(tables) else tables.output_dtype or next(tables.parameters()).dtype
                inputs = ready_inputs(tower, batch.dense, look_up, self._autocast(), dtype)
            with inputs as pooled:
                yield pooled
        finally:
            tables.output_dtype = exact

    def _autocast(self) -> torch.autocast:
        # Autocast's weight cache cannot be captured in a CUDA graph, and each weight is cast once anyway.
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bfloat16, cache_enabled=False)

    def _loss(
        self, inputs: tuple[Any, ...], labels: Tensor, weights: Tensor | None, first_row: int, rows: float
    ) -> Tensor:
        with (
            keyed_dropout(self.model.tower, seed=self.seed, step=self.count, first_row=first_row),
            self._autocast(),
        ):
            outputs = self.tower(*inputs)
        return self.model.tasks.loss(outputs, labels, weights) / rows
