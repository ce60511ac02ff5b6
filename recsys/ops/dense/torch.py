"""Target attention in PyTorch's own ops. The other dense layers have `torch.nn`'s modules for that."""

import torch
import torch.nn.functional as F
from torch import Tensor

from recsys.kernels.common.arguments import compute_dtype


def attend(
    query: Tensor, keys: Tensor, offsets: Tensor, bias: Tensor, weights: Tensor, head: Tensor
) -> Tensor:
    """ONNX has all of these. The room before and after the lists counts as two more lists."""
    traced, dtype = torch.compiler.is_compiling(), compute_dtype(keys.dtype)
    if not traced:
        first, last = _checked_span(offsets, len(keys))
        keys, offsets = keys if last - first == len(keys) else keys[first:last], offsets - first
    starts = offsets.new_zeros(keys.shape[0] + 1).scatter_add(0, offsets, torch.ones_like(offsets))
    owners = starts.cumsum(0)[:-1]
    if traced:  # A graph's shapes cannot depend on the offsets, so the room stays, and it may hold NaN.
        keys = keys.where(((owners > 0) & (owners < offsets.shape[0]))[:, None], 0)
    query, bias = (F.pad(rows.to(dtype), (0, 0, 1, 1)) for rows in (query, bias))
    keys, (from_key, from_product) = keys.to(dtype), weights.to(dtype).mT

    # In place, since on a CPU each pass over the hidden layer costs about as much as a product.
    hidden = bias.index_select(0, owners).addmm_(keys, from_key)
    hidden = hidden.addmm_(keys * query.index_select(0, owners), from_product).relu_()
    scores = (hidden @ head.to(dtype)).to(dtype)

    zeros = keys.new_zeros(query.shape[0])
    highest = (zeros - torch.inf).scatter_reduce(0, owners, scores.detach(), "amax")
    shares = (scores - highest.gather(0, owners)).exp()
    shares = shares / zeros.scatter_add(0, owners, shares).gather(0, owners)
    places = owners[:, None].expand_as(keys)
    return torch.zeros_like(query).scatter_add(0, places, keys * shares[:, None])[1:-1]


def _checked_span(offsets: Tensor, num_keys: int) -> list[int]:
    bounded = F.pad(F.pad(offsets, (1, 0)), (0, 1), value=num_keys)
    if len(falls := (bounded.diff() < 0).nonzero()):
        at = min(int(falls[0]), len(offsets) - 1)
        raise ValueError(
            f"offsets must rise from 0 or more to at most the {num_keys} keys, "
            f"but offset {at} is {int(offsets[at])}"
        )
    return offsets[[0, -1]].tolist()
