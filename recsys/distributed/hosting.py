"""Which tables go to the host when not all are to be on the device, and how large their caches are."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from recsys.distributed.costs import Workload
from recsys.tables import TableSpec

# Bags vary in size, and a batch that needs more rows than its cache has is refused.
HEADROOM = 1.25


def with_caches(
    specs: Sequence[TableSpec],
    workload: Workload,
    examples: int,
    staying: Collection[str],
    fits: Callable[[Sequence[TableSpec]], bool],
) -> list[TableSpec]:
    """With the largest caches that `fits` accepts, or else the least that hold the ids of `examples`.

    All caches hold the ids of equally many examples. A table that is no larger than that stays whole, as do
    those in `staying`, and one that has `cache_rows` keeps them.
    """

    def sized(held: float) -> list[TableSpec]:
        wanted = (math.ceil(held * max(workload.ids(spec) / workload.batch_size, 1)) for spec in specs)
        return [
            spec
            if spec.cache_rows or spec.name in staying or rows >= spec.num_embeddings
            else replace(spec, cache_rows=rows)
            for spec, rows in zip(specs, wanted, strict=True)
        ]

    least, most = HEADROOM * examples, float(max(spec.num_embeddings for spec in specs))
    if most <= least or fits(specs):
        return list(specs)
    while most > least * 1.01:
        middle = math.sqrt(least * most)
        least, most = (middle, most) if fits(sized(middle)) else (least, middle)
    return sized(least)
