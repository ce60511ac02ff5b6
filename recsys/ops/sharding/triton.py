"""Routing on our Triton kernels. `torch.py` documents the functions."""

from typing import Any

from recsys.kernels.sharding import partials, requests
from recsys.kernels.sharding.blocks import merge, move, pack
from recsys.kernels.sharding.headers import check, read_headers, write_headers
from recsys.kernels.sharding.messages import Message
from recsys.kernels.sharding.partials import combine, spread_gradient
from recsys.kernels.sharding.requests import keys_of, write_requests
from recsys.ops.embedding.triton import geometry_of
from recsys.ops.layout import Layout

__all__ = [
    "check",
    "combine",
    "keys_of",
    "merge",
    "move",
    "pack",
    "read_headers",
    "serve",
    "spread_gradient",
    "trace_requests",
    "write_headers",
    "write_requests",
]  # fmt: skip


def trace_requests(layout: Layout, message: Message, *arguments: Any) -> None:
    requests.trace_requests(geometry_of(layout, message.words.device), message, *arguments)


def serve(layout: Layout, message: Message, *arguments: Any) -> None:
    partials.serve(geometry_of(layout, message.words.device), message, *arguments)
