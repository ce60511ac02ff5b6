"""The contenders for raw ids and for host tables. Their batches are fresh, so new ids keep arriving."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from bench.lookups import LEARNING_RATE, Job, fbgemm_tables
from bench.workloads import Workload
from recsys import JaggedBatch, TableSpec
from recsys.distributed import plan_sharding
from recsys.layers import EmbeddingBagCollection
from recsys.optim import RowWiseAdagrad

CACHE_FRACTION = 0.1


class Entry(NamedTuple):
    call: Callable[[int], object]  # given the number of a batch, which is followed by at least one more
    tables: EmbeddingBagCollection | None = None
    kept: object = None  # what a graph needs to stay alive


def cached_specs(workload: Workload) -> Sequence[TableSpec]:
    specs = workload.specs()
    bag_sizes = {spec.name: size for spec, size in zip(specs, workload.bags, strict=True)}
    options: Any = {"batch_size": workload.batch_size, "bag_sizes": bag_sizes, "optimizer": "rowwise_adagrad"}
    return plan_sharding(specs, world_size=1, cache_fraction=CACHE_FRACTION, **options).specs


def _as_raw(job: Job) -> list[JaggedBatch]:
    """An odd factor spreads the ids over all 64 bits, and keeps them distinct."""
    return [replace(batch, values=batch.values.long() * 0x2545F4914F6CDD1D) for batch in job.batches]


def _raw_specs(job: Job, *, full: bool = False, admit_after: int = 1) -> list[TableSpec]:
    """`full` gives them only the rows that the caches have, so that each new id evicts one."""
    return [
        replace(
            spec,
            num_embeddings=(full and spec.cache_rows) or spec.num_embeddings,
            raw_ids=True,
            admit_after=admit_after,
            cache_rows=None,
        )
        for spec in cached_specs(job.workload)
    ]


def _tables(job: Job, specs: Sequence[TableSpec]) -> EmbeddingBagCollection:
    torch.manual_seed(0)
    return EmbeddingBagCollection(specs, device=job.device)


def _step(
    job: Job, specs: Sequence[TableSpec], batches: list[JaggedBatch], *, prefetch: bool = False
) -> Entry:
    tables, gradient = _tables(job, specs), job.workload.output_gradient(job.device)
    optimizer = RowWiseAdagrad(tables.parameters(), lr=LEARNING_RATE)

    def step(index: int) -> None:
        output = tables(batches[index])
        if prefetch:
            tables.prefetch(batches[index + 1])
        output.backward(gradient)
        optimizer.step()

    return Entry(step, tables)


def replayed_step(job: Job, specs: Sequence[TableSpec]) -> Entry:
    """As the trainer takes it: two graphs in turn, with each batch copied in and prefetched on a stream."""
    stream, buffers = (
        torch.cuda.Stream(),
        [batch.with_capacity(len(batch.values)) for batch in job.batches[:2]],
    )
    step, tables, _ = _step(job, specs, buffers)
    assert tables is not None
    graphs, used = [torch.cuda.CUDAGraph() for _ in buffers], [torch.cuda.Event() for _ in buffers]
    step(0)
    for index, graph in enumerate(graphs):
        with torch.cuda.graph(graph):
            step(index)

    def replay(index: int) -> None:
        if index:  # That step has been taken.
            stream.wait_event(used[index % 2])
            with stream:
                tables.prefetch(buffers[index % 2].copy_(job.batches[index]))
            torch.cuda.current_stream().wait_stream(stream)
            graphs[index % 2].replay()
            used[index % 2].record()

    return Entry(replay, tables, step)


def our_rows(job: Job, **options: Any) -> Entry:
    """Tables of one column, since rows are only given out."""
    specs = [replace(spec, embedding_dim=1) for spec in _raw_specs(job, **options)]
    tables = _tables(job, specs)
    raw = tables._raw_ids()
    ids = [raw.hash_map.ids_of(tables._bags(batch)) for batch in _as_raw(job)]
    return Entry(lambda index: raw.admit(ids[index], ()), tables)


def mpzch(job: Job) -> Entry:
    """FBGEMM's op under TorchRec's MPZCH, at its fastest: one launch, twice the room, and no eviction."""
    import fbgemm_gpu  # noqa: F401

    rows = 2 * torch.tensor(job.workload.rows, device=job.device)
    identities, _ = torch.ops.fbgemm.create_zch_buffer(int(rows.sum()), device=job.device, long_type=True)
    counts = job.batches[0].lengths.sum(1)
    sizes, starts = (part.repeat_interleave(counts) for part in (rows, rows.cumsum(0) - rows))
    ids = [batch.values & (2**63 - 1) for batch in _as_raw(job)]
    place = partial(
        torch.ops.fbgemm.zero_collision_hash, circular_probe=True, local_sizes=sizes, offsets=starts
    )
    return Entry(lambda index: place(ids[index], identities, 128))


def fbgemm(job: Job, *, cached: bool = False) -> Entry:
    tables = fbgemm_tables(job, CACHE_FRACTION if cached else None)
    gradient = job.workload.output_gradient(job.device)
    return Entry(
        lambda index: tables(job.batches[index].values, job.batches[index].offsets).backward(gradient)
    )


CASES: dict[str, dict[str, Callable[[Job], Entry]]] = {
    "rows": {
        "recsys": our_rows,
        "recsys-full": partial(our_rows, full=True),
        "recsys-admit2": partial(our_rows, admit_after=2),
        "fbgemm": mpzch,
    },
    "plain": {"recsys": lambda job: _step(job, job.workload.specs(), job.batches), "fbgemm": fbgemm},
    "raw": {
        "recsys": lambda job: _step(job, _raw_specs(job), _as_raw(job)),
        "recsys-full": lambda job: _step(job, _raw_specs(job, full=True), _as_raw(job)),
    },
    "cached": {
        "recsys": lambda job: _step(job, cached_specs(job.workload), job.batches, prefetch=True),
        "recsys-unprefetched": lambda job: _step(job, cached_specs(job.workload), job.batches),
        "recsys-graph": lambda job: replayed_step(job, cached_specs(job.workload)),
        "fbgemm": partial(fbgemm, cached=True),
    },
}
