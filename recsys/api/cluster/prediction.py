"""Batch prediction as Ray tasks, one for each file. The driver writes their results in order."""

import warnings
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from recsys.api.cluster.session import Session, connected, result_of
from recsys.config.cluster import ClusterSettings
from recsys.data import Batch
from recsys.data.derive.seen_rows import Overlap
from recsys.data.readers.reading import no_rows, unchanged
from recsys.data.readers.row_file import EmptyFileError
from recsys.data.sources.files import find_files
from recsys.devices import choose_device
from recsys.inference import Predictor
from recsys.models.stored import copy_to
from recsys.urls import locate

Scored = tuple[Tensor, Batch]


def outputs_on_ray(
    predictor: Predictor,
    cluster: ClusterSettings,
    device: str,
    rows: str,
    form: Mapping[str, Any],
    overlap: Overlap | None,
) -> Iterator[Scored]:
    """As `Predictor.outputs`, of one that is on the CPU. The batches have lost their features."""
    paths, told, is_empty = [locate(path.absolute()) for path in find_files(rows)], set(), True
    with unchanged(paths), connected(cluster, device) as session:
        import ray

        # In a tuple, so that a worker fetches it once, and not for each task.
        model, waiting = (ray.put(predictor),), deque[Any]()
        options = {"num_gpus": int(session.uses_gpus), "max_retries": cluster.restarts, "max_calls": 0}
        task = ray.remote(**options)(_score)
        for at in range(len(paths)):
            for path in paths[at + len(waiting) : at + cluster.workers]:
                waiting.append(task.remote(model, session, path, form, overlap is not None))
            scored, tally, found = result_of(waiting.popleft())
            for warning in found:
                # Many files draw the same one.
                if (text := str(warning).replace(str(paths[at]), rows)) not in told:
                    told.add(text)
                    warnings.warn(text, type(warning), stacklevel=2)
            if overlap is not None:
                overlap.merge(tally)
            is_empty &= not scored
            yield from scored
    if is_empty:
        raise no_rows(paths)


def _score(
    model: tuple[Any], session: Session, path: Path, form: Mapping[str, Any], reads_labels: bool
) -> tuple[list[Scored], np.ndarray, list[Any]]:
    session.enter()
    predictor, scored = _on_this_worker(*model, session.uses_gpus), []
    overlap = Overlap(predictor.encoder.seen_rows, predictor.encoder.schema)
    with warnings.catch_warnings(record=True, action="always") as caught, suppress(EmptyFileError):
        for outputs, batch in predictor.outputs(
            path, form, overlap if reads_labels else None, processes=False
        ):
            no_features: Any = {"dense": batch.dense.new_empty(len(batch), 0), "sparse": None}
            scored.append((outputs, replace(batch, **no_features)))
    return scored, overlap.tally(), [warning.message for warning in caught]


@lru_cache(1)
def _on_this_worker(stored: Any, uses_gpu: bool) -> Predictor:
    import ray

    found, device = ray.get(stored), choose_device("cuda" if uses_gpu else "cpu")
    return (
        Predictor(copy_to(found.model, device), found.encoder, device, found.data_source)
        if uses_gpu
        else found
    )
