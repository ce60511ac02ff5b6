"""Initial table values that depend on a seed and a position, and not on how the table is cut up."""

from collections.abc import Callable

import torch
from torch import Tensor

from recsys.distributed.ranks import Ranks
from recsys.kernels.common.arguments import compute_dtype
from recsys.ops.id_map.raw_ids import FIRST_VALUES
from recsys.ops.layout import Table
from recsys.tables import TableSpec

Initializer = Callable[[Tensor, TableSpec], object]
VALUES_PER_BLOCK = 1 << 22


def uniform_by_rows(block: Tensor, spec: TableSpec) -> None:
    bound = spec.num_embeddings**-0.5
    block.uniform_(-bound, bound)


def draw_seed(ranks: Ranks | None, device: torch.device) -> int:
    """All `ranks` get that of the first."""
    seed = int(torch.randint(2**62, (), device="cpu"))
    return seed if ranks is None else ranks.gather_numbers([seed], device)[0][0]


@torch.no_grad()
def initialize(
    weight: Tensor, part: Table, spec: TableSpec, init: Initializer, seed: int, device: torch.device
) -> None:
    """Fill `weight`, which holds `part` of a table. `init` fills blocks of rows, each under its own seed.

    For a table on the host, they are drawn on the `device` where lookups run.
    """
    if weight.is_meta or weight.numel() == 0:
        return
    block_rows = max(VALUES_PER_BLOCK // spec.embedding_dim, 1)
    step = part.row_step
    first, last = part.first_row, part.first_row + (part.rows - 1) * step + 1
    # Other devices have no generator that can be seeded alone, so their blocks are drawn on the CPU.
    on_gpu = device.type == "cuda"
    generator = torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator
    with torch.random.fork_rng([device] if on_gpu else []):
        for start in range(first - first % block_rows, last, block_rows):
            generator.manual_seed(hash((seed, part.salt, start)) % 2**63)
            shape = (min(block_rows, spec.num_embeddings - start), spec.embedding_dim)
            block = torch.empty(shape, dtype=compute_dtype(weight.dtype), device=generator.device)
            init(block, spec)
            if spec.padding_idx is not None and start <= spec.padding_idx < start + len(block):
                block[spec.padding_idx - start] = 0
            earlier = len(range(first, start, step))
            columns = slice(part.first_column, part.first_column + part.dim)
            values = block[first + earlier * step - start : last - start : step, columns]
            weight[earlier : earlier + len(values)] = values


@torch.no_grad()
def initialize_raw(weight: Tensor, part: Table, spec: TableSpec, init: Initializer, seed: int) -> Tensor:
    """Likewise for a raw-id table, where only the cold row needs values. Returns those of rows to come."""
    values = torch.empty((FIRST_VALUES, spec.embedding_dim), dtype=compute_dtype(weight.dtype), device="cpu")
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(hash((seed, part.salt)) % 2**63)
        init(values, spec)
    weight.zero_()
    if part.first_row == 0:
        weight[:1] = values[:1, part.first_column : part.first_column + part.dim]
    return values
