"""Attention of a candidate to a history."""

import torch
from torch import Tensor, nn

from recsys.ops.dense.attention import attend

MOST_HIDDEN = 256  # A kernel's program holds the whole hidden layer of its keys.


class TargetAttention(nn.Module):
    """Sums each example's keys, weighted by how well they suit its query (DIN; Zhou et al., 2018).

    An MLP with one ReLU layer of `hidden` units scores each key from the query, the key and their product,
    and a softmax over the list turns the scores into weights. DIN also feeds it their difference, which a
    linear layer can form by itself.
    """

    def __init__(self, dim: int, hidden: int = 32) -> None:
        super().__init__()
        if dim < 1 or not 1 <= hidden <= MOST_HIDDEN:
            raise ValueError(
                f"dim must be at least 1, and hidden from 1 to {MOST_HIDDEN}, got {dim} and {hidden}"
            )
        self.dim, self.hidden = dim, hidden
        self.from_query = nn.Linear(dim, hidden)
        # Vectors start small, so a drawn bias would hold each unit on or off for all keys alike.
        nn.init.zeros_(self.from_query.bias)
        # In place: on the meta device, a product would import the compiler.
        self.from_key_and_product = nn.Parameter(torch.empty(2, hidden, dim).uniform_(-1, 1).mul_(dim**-0.5))
        self.head = nn.Parameter(torch.empty(hidden).uniform_(-1, 1).mul_(hidden**-0.5))

    def forward(self, query: Tensor, keys: Tensor, offsets: Tensor) -> Tensor:
        """`[batch, dim]` in the query's type, with zeros for an empty list.

        Args:
            query: `[batch, dim]`.
            keys: `[ids, dim]`. Those outside all lists may hold anything, and their gradient is zero.
            offsets: `[batch + 1]`. Example b has the keys from `offsets[b]` up to `offsets[b + 1]`.
        """
        fits = query.shape[1:] == keys.shape[1:] == (self.dim,) and offsets.shape == (query.shape[0] + 1,)
        if not fits or offsets.dtype not in (torch.int32, torch.int64):
            raise ValueError(
                f"expected a query [batch, {self.dim}], keys [ids, {self.dim}] and int32 or int64 offsets "
                f"[batch + 1], got {list(query.shape)}, {list(keys.shape)} and "
                f"{offsets.dtype} {list(offsets.shape)}"
            )
        if not query.device == keys.device == offsets.device:
            raise ValueError(
                f"the query is on {query.device}, the keys on {keys.device}, the offsets on {offsets.device}"
            )
        bias = self.from_query(query.to(self.head.dtype))
        return attend(query, keys, offsets, bias, self.from_key_and_product, self.head).to(query.dtype)

    def extra_repr(self) -> str:
        return f"{self.dim}, hidden={self.hidden}"
