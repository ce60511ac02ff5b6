"""The quantized lookup on our Triton kernel."""

from collections.abc import Sequence

from torch import Tensor

from recsys.kernels.arguments import Bags
from recsys.kernels.quantized_pool import quantized_pool
from recsys.ops.faults import fault_line
from recsys.ops.layout import Layout
from recsys.ops.triton_backend import geometry_of, on_device


def pool(
    layout: Layout,
    tables: Sequence[Tensor],
    bits: Sequence[int],
    index_maps: Sequence[Tensor | None],
    bags: Bags,
    output: Tensor,
) -> None:
    device = bags.ids.device
    with on_device(device):
        quantized_pool(
            geometry_of(layout, device),
            tables,
            tuple(bits),
            index_maps,
            bags,
            output,
            fault_line(layout, device),
            report_ids=layout.out_of_range == "error",
        )
