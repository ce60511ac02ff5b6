"""Scoring the requests that have arrived together in one call of the model.

It runs on the event loop's own thread. Requests that come in meanwhile make the next batch, so none waits for
a timer, and a lone one is spared two changes of thread.
"""

import asyncio
from collections import deque
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np

from recsys.config.commands import ServeSettings
from recsys.serving.metrics import Metrics
from recsys.serving.reloading import Served

# Joining repeats a request's context in each of its rows. Past this many bytes it is quicker alone.
_MOST_REPEATED_BYTES = 2**16


@dataclass(eq=False)
class Job:
    """A request's values, under the model's own names. `body_bytes` is its size as it was sent."""

    model: Served
    columns: dict[str, list[Any]]
    context: dict[str, Any]
    rows: int
    body_bytes: int
    score: dict[str, float] | None = None
    top_k: int | None = None
    answer: asyncio.Future[np.ndarray] = field(default_factory=asyncio.Future)

    def joins(self, other: "Job") -> bool:
        return self.model is other.model and self._names() == other._names()

    @property
    def is_small(self) -> bool:
        return self.body_bytes * (self.rows if self.context else 1) <= _MOST_REPEATED_BYTES

    def _names(self) -> set[str]:
        return {*self.columns, *self.context}


class Batcher:
    def __init__(self, settings: ServeSettings, metrics: Metrics) -> None:
        self._settings, self._metrics = settings, metrics
        self._waiting: deque[Job] = deque()

    def submit(self, job: Job) -> asyncio.Future[np.ndarray]:
        """The job's predictions, or the error that it would have had alone."""
        if not self._waiting:
            asyncio.get_running_loop().call_soon(self._take_turn)
        self._waiting.append(job)
        return job.answer

    def _take_turn(self) -> None:
        """One batch, after which the loop reads and writes its sockets."""
        waiting = self._waiting
        jobs = [first := waiting.popleft()]
        room = self._settings.max_rows - first.rows
        while waiting and first.is_small and waiting[0].is_small and waiting[0].rows <= room:
            if not first.joins(waiting[0]):
                break
            room -= waiting[0].rows
            jobs.append(waiting.popleft())
        if waiting:
            asyncio.get_running_loop().call_soon(self._take_turn)
        self._answer([job for job in jobs if not job.answer.cancelled()])

    def _answer(self, jobs: list[Job]) -> None:
        if not jobs:
            return
        model, values, longest = jobs[0].model, _joined(jobs), self._settings.max_list_length
        try:
            predictor = model.fresh()
            request = predictor.requests.encode(*values, longest_list=longest, joined=len(jobs) > 1)
            predictions = predictor.score(request)
        except Exception as error:
            if len(jobs) == 1:
                jobs[0].answer.set_exception(error)
            else:  # The halves without the bad request stay batched.
                self._answer(jobs[: len(jobs) // 2])
                self._answer(jobs[len(jobs) // 2 :])
            return
        self._metrics.count_batch(model, request)
        start = 0
        for job in jobs:
            job.answer.set_result(predictions[start : start + job.rows])
            start += job.rows
        # Once the answers are on their way.
        asyncio.get_running_loop().call_soon(self._metrics.count_missing, model, *values)


def _joined(jobs: list[Job]) -> tuple[dict[str, list[Any]], dict[str, Any], int]:
    """The columns, the context and the number of rows of a batch."""
    if len(jobs) == 1:
        return jobs[0].columns, jobs[0].context, jobs[0].rows
    filled = [job.columns | {name: [value] * job.rows for name, value in job.context.items()} for job in jobs]
    columns = {name: list(chain.from_iterable([cells[name] for cells in filled])) for name in filled[0]}
    return columns, {}, sum(job.rows for job in jobs)
