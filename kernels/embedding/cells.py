"""The forward pass of a lookup in which each column has its own id."""

import triton
import triton.language as tl
from torch import Tensor

from ..common.arguments import FaultChannel
from ..common.faults import BAD_ID, report

CELLS_PER_PROGRAM = 512


@triton.jit(do_not_specialize=["num_ids", "rows", "padding", "sender"])
def gather_cells_kernel(
    weight,
    ids,
    output,
    keys,
    flag,
    mailbox,
    sender,
    num_ids,
    rows,
    padding,
    DIM: tl.constexpr,
    REPORT_IDS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    position = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = position < num_ids
    row = tl.load(ids + position, live, 0).to(tl.int64)
    in_table = (row >= 0) & (row < rows)
    cell = row * DIM + position % DIM
    tl.store(output + position, tl.load(weight + cell, live & in_table, 0.0), live)
    if keys is not None:
        tl.store(keys + position, tl.where(in_table & (row != padding), cell, rows.to(tl.int64) * DIM), live)
    if REPORT_IDS:
        culprit = tl.max(tl.where(live & ~in_table, position, -1))
        if culprit >= 0:
            report(flag, mailbox, BAD_ID, sender, 0, tl.load(ids + culprit), 0, 0)


def gather_cells(
    weight: Tensor, ids: Tensor, output: Tensor, keys: Tensor | None, faults: FaultChannel, padding: int
) -> None:
    """Fill `output[n, d] = weight[ids[n, d], d]`, and `keys` with each cell's flat index in `weight`.

    The key of padding and of bad ids is `weight.numel()`. All tensors are contiguous.
    """
    rows, dim = weight.shape
    num_ids = ids.numel()
    if num_ids:
        gather_cells_kernel[(-(-num_ids // CELLS_PER_PROGRAM),)](
            weight, ids, output, keys, *faults[:3], num_ids, rows, padding,
            DIM=dim, REPORT_IDS=faults.report_ids, BLOCK=CELLS_PER_PROGRAM,
        )  # fmt: skip
