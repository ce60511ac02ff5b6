"""The bodies of `/recommend`, and the ranker's request for a retriever's candidates."""

import time
from typing import Any

import msgspec
import numpy as np

from recsys.config.commands import ServeSettings
from recsys.data import DataError
from recsys.data.schema import name_key
from recsys.serving import plain
from recsys.serving.batching import Job
from recsys.serving.reloading import Served

Id = str | int


class RecommendRequest(msgspec.Struct, forbid_unknown_fields=True):
    """A `user`, or in the place of their events a `history` of items, oldest first.

    So many `candidates` are retrieved, at least `k`. The ranker scores them with the `context`, which has its
    other columns, and `score` weighs its outputs.
    """

    user: Id | None = None
    history: list[Id] | None = None
    k: plain.Count = 10
    candidates: plain.Count = 200
    exclude_seen: bool | None = None
    allowed: list[Id] | None = None
    context: dict[str, plain.Value] = {}
    score: plain.Weights | None = None


class RecommendResponse(msgspec.Struct, omit_defaults=True):
    """The best first. `model` is the id of `run`. A retriever alone has no scores for an unknown user."""

    items: list[Id]
    scores: list[float | None]
    model: str
    retriever: str | None = None
    data_source: str | None = None


def retrieve(
    request: RecommendRequest, retriever: Served, settings: ServeSettings, *, is_ranked: bool
) -> tuple[list[Id], list[float | None]]:
    if request.user is None and request.history is None:
        raise DataError("give a user, or a history of items")
    if request.score is not None and not is_ranked:
        raise DataError("score weighs a ranker's outputs; serve one with run=RANKER retriever=RUN")
    if (count := max(request.k, request.candidates * is_ranked)) > settings.max_rows:
        raise DataError(f"k and candidates must be at most {settings.max_rows:,} (max_rows)")
    if len(request.history or ()) > settings.max_list_length:
        raise DataError(f"history must have at most {settings.max_list_length:,} items (max_list_length)")
    found: tuple[list[Id], list[float | None]] = retriever.fresh().best(
        request.user, request.history, count, request.exclude_seen, request.allowed
    )
    return found


def as_job(request: RecommendRequest, items: list[Id], ranker: Served, retriever: Served, size: int) -> Job:
    """The time is the present, unless the context has one."""
    schema, (user, item) = ranker.predictor.encoder.schema, retriever.predictor.columns
    known: dict[str, Any] = {user: request.user}
    if schema.time is not None:
        known[schema.time] = str(np.datetime64(time.time_ns(), "ns"))
    names = set(map(name_key, request.context))
    if taken := names & {name_key(item), *[name_key(user)] * (request.user is not None)}:
        raise DataError(f"leave {item if name_key(item) in taken else user!r} out of the context")
    context = {name: value for name, value in known.items() if name_key(name) not in names} | request.context
    per_row, shared = ranker.predictor.requests.match((item,), tuple(context))
    if not per_row:
        raise DataError(
            f"the ranker reads no column {item!r}; give the items' column one name in both models"
        )
    context = {name: context[key] for name, key in shared.items()}
    return Job(ranker, dict.fromkeys(per_row, items), context, len(items), size, request.score, request.k)
