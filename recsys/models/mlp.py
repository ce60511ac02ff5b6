"""The dense blocks that towers are made of."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from recsys.models.dropout import KeyedDropout


def mlp(widths: Sequence[int], *, dropout: float = 0.0) -> nn.Sequential:
    """Linear, ReLU and dropout from each width to the next. `widths[0]` is the input's."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU(), KeyedDropout(dropout)]
    return nn.Sequential(*layers)


class LogitHead(nn.Linear):
    """`[batch, width]` to logits `[batch]`, in the weights' precision even under autocast."""

    def __init__(self, width: int) -> None:
        super().__init__(width, 1)

    def forward(self, input: Tensor) -> Tensor:
        # Autocast would round a matmul's result to bf16, which ties many rows' scores.
        return (input * self.weight).sum(1) + self.bias
