"""Time raw-id tables and host tables beside FBGEMM, on fresh batches, so that new ids keep arriving."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import chain, count, product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.common import runner, timing
from benchmarks.common.runner import Result, Row
from benchmarks.common.workloads import LEARNING_RATE, MAIN, Job, Workload, scaled_down
from benchmarks.embedding import fbgemm_tables
from recsys import JaggedBatch, TableSpec
from recsys.layers import EmbeddingBagCollection
from recsys.optim import RowWiseAdagrad

CACHE_FRACTION = 0.1
TIMED_BATCHES = 170  # More than a measurement takes after the warm-up.


class Entry(NamedTuple):
    call: Callable[[int], object]  # given the number of a batch, which is followed by at least one more
    tables: EmbeddingBagCollection | None = None
    kept: object = None  # what a graph needs to stay alive


def cached_specs(workload: Workload) -> Sequence[TableSpec]:
    return workload.plan(1, cache_fraction=CACHE_FRACTION).specs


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


def graphed_step(job: Job, specs: Sequence[TableSpec]) -> Entry:
    """As the trainer takes it: two graphs in turn, with each batch copied in and prefetched on a stream."""
    stream = torch.cuda.Stream()
    buffers = [batch.with_capacity(len(batch.values)) for batch in job.batches[:2]]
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
        "recsys-graph": lambda job: graphed_step(job, cached_specs(job.workload)),
        "fbgemm": partial(fbgemm, cached=True),
    },
}


def _rows_moved(tables: EmbeddingBagCollection | None) -> Tensor:
    """The rows that have been admitted or fetched so far, and those that have been evicted."""
    counters = [] if tables is None else [tables.counters(spec.name) for spec in tables.specs]
    return torch.tensor([list(counts.values())[1:] for counts in counters if counts] or [[0, 0]]).sum(0)


def _time(job: Job, contender: str, warm_up: int, profiled: bool) -> tuple[Row, Tensor | None]:
    """Also returns what the tables then give for the first batch, if they are ours and take plain ids."""
    baseline = timing.free_memory(job.device)
    entry, turns = CASES[job.case][contender](job), count()

    def call(_: int) -> None:
        entry.call(next(turns))

    for index in range(warm_up):
        call(index)
    before = _rows_moved(entry.tables)
    row = timing.measure(call, job.device, profiled=profiled, warm=True, baseline=baseline)
    if profiled or entry.tables is None:
        return row, None
    steps = next(turns) - warm_up
    row["new_rows"], row["evicted_rows"] = ((_rows_moved(entry.tables) - before) / steps).tolist()
    with torch.no_grad():
        return row, entry.tables.eval()(job.batches[0]) if job.case in ("plain", "cached") else None


def measure(
    workloads: dict[str, Workload], wanted: list[tuple[str, str]], device: torch.device, warm_up: int
) -> Iterator[Result]:
    for profiled, (name, workload) in product(runner.passes(device), workloads.items()):
        batches, outputs = workload.batches(device, count=warm_up + TIMED_BATCHES), []
        for case, contender in wanted:
            if profiled and case == "cached":
                continue  # A cache's kernels wait for the bus, and overlap.
            figures, output = _time(Job(case, workload, batches, device), contender, warm_up, profiled)
            if output is not None:
                outputs.append(output)
                assert torch.equal(output, outputs[0]), f"{contender} differs on {name} {case}"
            yield {"workload": name, "case": case, "contender": contender}, figures


def main(arguments: list[str] | None = None) -> None:
    parser = runner.Parser(__doc__)
    parser.add_choices("--workloads", ["onehot", "multihot"])
    parser.add_choices("--cases", CASES)
    parser.add_choices("--contenders", chain(*CASES.values()))
    parser.add_argument("--warm-up", type=int, default=300, help="steps before the clock starts")
    options = parser.parse_args(arguments)

    workloads, note = {name: MAIN[name] for name in options.workloads}, ""
    contenders = set(options.contenders) - (set() if find_spec("fbgemm_gpu") else {"fbgemm"})
    if options.device.type == "cpu":
        workloads, note = scaled_down(workloads, 20_000, 16)
        contenders -= {"fbgemm", "recsys-graph"}
    wanted = [(case, name) for case in options.cases for name in CASES[case] if name in contenders]
    runner.report(measure(workloads, wanted, options.device, options.warm_up), options, note)


if __name__ == "__main__":
    main()
