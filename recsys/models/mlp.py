"""The dense blocks that towers are made of."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import pairwise

from torch import Tensor, nn

from recsys.models.dropout import KeyedDropout
from recsys.ops.dense import towers


class MLP(nn.Sequential):
    """Runs on fused kernels for as long as it is given `copies` of its weights: see `fused`."""

    copies: Sequence[Tensor] = ()

    def forward(self, input: Tensor) -> Tensor:
        return self.run_fused(input) if self.copies else super().forward(input)

    def run_fused(self, input: Tensor, cross: Sequence[nn.Module] = ()) -> Tensor:
        """`cross` are the projections of cross layers that come first, as their `copies` do."""
        dropouts = [layer for layer in self if isinstance(layer, KeyedDropout) and layer.p and self.training]
        keys = [layer.first_row_key for layer in dropouts if layer.first_row_key is not None]
        assert len(keys) == len(dropouts), "the kernels draw only keyed masks"
        parameters = [parameter for block in (*cross, self) for parameter in block.parameters()]
        return towers.layers(
            input, parameters, self.copies, keys, dropouts[0].p if dropouts else 0.0, len(cross)
        )


def copies_for(tower: nn.Module, copy_of: Callable[[Tensor], Tensor]) -> dict[MLP, list[Tensor]]:
    """What each MLP of one of our towers needs in order to run fused."""
    blocks = {name: block for name, block in tower.named_children() if isinstance(block, MLP) and len(block)}
    cross = list(getattr(tower, "cross", nn.Module()).parameters())
    return {
        block: [
            copy_of(weight)
            for weight in (*(cross if name == "top" else ()), *block.parameters())
            if weight.dim() == 2
        ]
        for name, block in blocks.items()
    }


@contextmanager
def fused(copies: Mapping[MLP, Sequence[Tensor]]) -> Iterator[None]:
    """Give MLPs their copies while the block runs. Evaluation and export never see them."""
    for block, weights in copies.items():
        block.copies = weights
    try:
        yield
    finally:
        for block in copies:
            del block.copies


def mlp(widths: Sequence[int], *, dropout: float = 0.0) -> MLP:
    """Linear, ReLU and dropout from each width to the next. `widths[0]` is the input's."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU(), KeyedDropout(dropout)]
    return MLP(*layers)


class LogitHead(nn.Linear):
    """Gives `[batch]` or `[batch, num_labels]`, in the weights' precision even under autocast."""

    def __init__(self, width: int, num_labels: int | None = None) -> None:
        super().__init__(width, num_labels or 1)
        self.num_labels = num_labels

    def forward(self, input: Tensor) -> Tensor:
        # Autocast would round a matmul's result to bf16, which ties many rows' scores.
        if self.num_labels is None:
            return (input * self.weight).sum(1) + self.bias
        return (input[:, None] * self.weight).sum(2) + self.bias
