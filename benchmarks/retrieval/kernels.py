"""Time the softmax loss and the top k over a whole catalogue, in bf16, beside PyTorch.

A shape is QUERIESxITEMSxDIM. The floor is the matrix products at the rate of a large one, three for the loss
and one for the top k, or reading the items if that takes longer. The peak memory leaves out the inputs.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.common import runner, timing
from benchmarks.common.runner import Options, Result, Row
from recsys.cuda_graphs import GraphPool
from recsys.layers import QuantizedEmbeddingBag, softmax_loss, top_k

Contenders = Iterator[tuple[str, timing.Call, Row]]  # with what is known of each
SOFTMAX_SHAPES = ["16384x16384x64", "32768x131072x128", "16384x1048576x64"]
TOP_K_SHAPES = ["4096x1048576x64", "4096x1048576x128", "16x10485760x128"]
MOST_LOGITS, SCORES_AT_A_TIME = 2**32, 2**29


def draw(shape: str, device: torch.device) -> tuple[Tensor, Tensor]:
    count, num_items, dim = map(int, shape.split("x"))
    torch.manual_seed(0)
    queries, items = (
        torch.randn(rows, dim, device=device, dtype=torch.bfloat16) for rows in (count, num_items)
    )
    return queries * 2 / dim**0.5, items


def product_rate(device: torch.device) -> float:
    """Operations per microsecond."""
    matrix = (
        torch.randn(8192, 8192, device=device).bfloat16() if device.type == "cuda" else torch.randn(512, 512)
    )
    return 2 * len(matrix) ** 3 / timing.wall_time(lambda _: matrix @ matrix.T, device)


def plain_loss(queries: Tensor, items: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy((queries @ items.T).float(), targets, reduction="none")


def for_softmax(queries: Tensor, items: Tensor, options: Options) -> Contenders:
    inputs = queries.requires_grad_(), items.requires_grad_()
    targets = torch.randint(len(items), (len(queries),), device=items.device)

    def both_passes(loss: Callable[..., Tensor], _: int = 0) -> list[Tensor]:
        losses = loss(*inputs, targets)
        return [losses.detach(), *torch.autograd.grad(losses.mean(), inputs)]

    yield "recsys", partial(both_passes, softmax_loss), {}
    if len(queries) * len(items) <= MOST_LOGITS:
        peer = partial(both_passes, torch.compile(plain_loss, dynamic=False))
        for ours, theirs in zip(both_passes(softmax_loss), peer(), strict=True):
            if not (error := (ours - theirs).float().norm() / theirs.float().norm()) < 0.02:
                raise SystemExit(f"the two differ by {error:.2g}")
        yield "torch.compile", peer, {}
    if items.is_cuda:  # As the trainer runs it. The smallest shape is otherwise bound by the host.
        graph = GraphPool(torch.cuda.Stream()).capture(partial(both_passes, softmax_loss))
        yield "recsys-graph", lambda _: graph.replay(), {}


def plain_top_k(queries: Tensor, items: Tensor, k: int, exact: bool, _: int = 0) -> Tensor:
    """Scores that are rounded to bf16 are quicker to rank, but give other items."""

    def product(rows: Tensor) -> Tensor:
        if exact:
            return (
                torch.mm(rows, items.T, out_dtype=torch.float32)
                if rows.is_cuda
                else rows.float() @ items.float().T
            )
        return rows @ items.T

    chunks = queries.split(max(SCORES_AT_A_TIME // len(items), 1))
    return torch.cat([product(rows).topk(k).indices for rows in chunks])


def for_top_k(queries: Tensor, items: Tensor, options: Options) -> Contenders:
    yield "recsys", lambda _: top_k(queries, items, options.k), {}
    ours = top_k(queries, items, options.k)[1]
    for name, exact in (("pytorch", True), ("pytorch-bf16", False)):
        peer = partial(plain_top_k, queries, items, options.k, exact)
        same = (ours[:, :, None] == peer()[:, None]).any(2).double().mean().item()
        if exact and same < 0.9999:  # Rounding may swap a last item for the next.
            raise SystemExit(f"the two share only {same:.2%} of the items")
        yield name, peer, {"same_items": same}
    table = QuantizedEmbeddingBag.from_float(torch.nn.EmbeddingBag.from_pretrained(items))
    yield "recsys-int8", lambda _: top_k(queries, table, options.k), {}


def measure(options: Options) -> Iterator[Result]:
    device = options.device
    operations, copied = product_rate(device), timing.copy_rate(device)
    cases = [("softmax_loss", shape, for_softmax, 3) for shape in options.softmax]
    cases += [("top_k", shape, for_top_k, 1) for shape in options.top_k]
    for profiled in runner.passes(device):
        for workload, shape, contenders, products in cases:
            queries, items = draw(shape, device)
            floor = max(products * 2 * len(queries) * items.numel() / operations, items.nbytes / copied)
            for contender, call, known in contenders(queries, items, options):
                inputs = timing.free_memory(device)
                figures = timing.measure(call, device, profiled=profiled, baseline=inputs)
                floors = {"floor_us": floor} if contender == "recsys" else {}
                yield {"workload": workload, "case": shape, "contender": contender}, figures | floors | known


def main(arguments: list[str] | None = None) -> None:
    parser = runner.Parser(__doc__)
    parser.add_argument("--softmax", nargs="*", default=SOFTMAX_SHAPES, metavar="SHAPE")
    parser.add_argument("--top-k", nargs="*", default=TOP_K_SHAPES, metavar="SHAPE")
    parser.add_argument("--k", type=int, default=100)
    options = parser.parse_args(arguments)
    runner.report(measure(options), options)


if __name__ == "__main__":
    main()
