"""Routing on our Triton kernels. `torch_routing` documents the functions."""

from typing import Any

from recsys.kernels import partials, requests
from recsys.kernels.blocks import merge, move, pack
from recsys.kernels.headers import check, seal, unseal
from recsys.kernels.messages import Message
from recsys.kernels.partials import combine, spread_gradient
from recsys.kernels.requests import ask, keys_of
from recsys.ops.layout import Layout
from recsys.ops.triton_backend import geometry_of

__all__ = [
    "ask", "check", "combine", "keys_of", "merge", "move", "pack", "seal", "serve", "spread_gradient",
    "trace_requests", "unseal",
]  # fmt: skip


def trace_requests(layout: Layout, message: Message, *arguments: Any) -> None:
    requests.trace_requests(geometry_of(layout, message.words.device), message, *arguments)


def serve(layout: Layout, message: Message, *arguments: Any) -> None:
    partials.serve(geometry_of(layout, message.words.device), message, *arguments)
