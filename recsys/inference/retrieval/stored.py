"""A stored retriever, float or quantized: its query tower, its vectors, the neighbours and the events."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors
import torch
from torch import Tensor

from recsys.data.arrays import with_prefix, without_prefix
from recsys.data.encode.stored import describe, read_arrays, save_arrays, schema_of
from recsys.data.events.log import Events
from recsys.data.events.neighbours import Neighbours
from recsys.data.schema import Schema
from recsys.inference.retrieval.search import Vectors, Weights
from recsys.layers import EmbeddingBagCollection, QuantizedEmbeddingBagCollection
from recsys.models.retrieval import QueryTower
from recsys.models.stored import RETRIEVER, WEIGHTS_FILE
from recsys.storage import StorageError
from recsys.stored_fields import conforming
from recsys.tables import TableSpec


@dataclass(frozen=True, eq=False)
class StoredRetriever:
    """
    Attributes:
        options: The arguments of the `QueryTower`.
        vectors: Of the `items`, and of the `users`' features if they have any.
        is_filled_in: Which items have only the mean of their neighbours' vectors.
        columns: The user's and the item's, in the log.
        schema: How that was read, which is how posted events are.
    """

    tower: QueryTower
    options: dict[str, Any]
    vectors: dict[str, Vectors]
    is_filled_in: np.ndarray
    neighbours: Neighbours
    weights: Weights
    events: Events
    columns: tuple[str, str]
    data_source: str
    bits: int | None = None
    schema: Schema | None = None

    def quantized(self, bits: int, *, search_range: bool) -> Self:
        packed: dict[str, Vectors] = {}
        for name, vectors in self.vectors.items():
            assert isinstance(vectors, Tensor)
            with torch.random.fork_rng([]):  # Building draws a seed.
                tables = EmbeddingBagCollection([_spec(name, *vectors.shape)], device="meta")
            tables.load_state_dict({name: vectors}, assign=True)
            packed[name] = QuantizedEmbeddingBagCollection.from_float(tables, bits, search_range=search_range)
        return replace(self, vectors=packed, bits=bits)

    def tables(self) -> dict[str, Tensor]:
        """The vectors as they are stored."""
        return {
            name: rows if isinstance(rows, Tensor) else rows.table(name)
            for name, rows in self.vectors.items()
        }

    def write(self, draft: Path) -> None:
        """Fill a folder from `atomic_path`."""
        draft.mkdir()
        tensors = {**self.tower.state_dict(prefix="tower."), **self.tables()}
        arrays = {name: values.cpu().contiguous().numpy() for name, values in tensors.items()}
        arrays |= with_prefix("neighbours.", self.neighbours._asdict()) | {"is_filled_in": self.is_filled_in}
        save_arrays(arrays, draft / WEIGHTS_FILE)
        self.events.save(draft)
        described = {key: getattr(self, key) for key in ("data_source", "options", "columns", "bits")}
        described |= {"schema": describe(self.schema, ())["schema"]} if self.schema else {}
        RETRIEVER.write(draft, described | {"weights": self.weights._asdict()})

    @classmethod
    def read(cls, folder: Path, device: torch.device, *, mapped: bool = False) -> Self:
        manifest = RETRIEVER.read(folder)
        RETRIEVER.verify(folder, manifest)
        try:
            with RETRIEVER.interpreting(folder), torch.random.fork_rng([]):
                arrays, options = read_arrays(folder / WEIGHTS_FILE, mapped=mapped), manifest["options"]
                tower, state = QueryTower(**options), without_prefix("tower.", arrays)
                tower.load_state_dict({name: torch.from_numpy(values) for name, values in state.items()})
                vectors = {
                    name: _vectors(name, arrays[name], len(tower.start), manifest["bits"], device)
                    for name in ("items", "users")[: 1 + ("users" in arrays)]
                }
                return cls(
                    tower.to(device).eval().requires_grad_(False),
                    options,
                    vectors,
                    arrays["is_filled_in"],
                    Neighbours(**without_prefix("neighbours.", arrays)),
                    Weights(**conforming(dict[str, float], manifest["weights"])),
                    Events.load(folder, mapped=mapped),
                    conforming(tuple[str, str], manifest["columns"]),
                    manifest["data_source"],
                    manifest["bits"],
                    schema_of(manifest) if "schema" in manifest else None,
                )
        except safetensors.SafetensorError as error:
            raise StorageError(f"the retriever {folder} is damaged: {error}") from error


def _spec(name: str, rows: int, dim: int) -> TableSpec:
    return TableSpec(name, num_embeddings=rows, embedding_dim=dim)


def _vectors(name: str, rows: np.ndarray, dim: int, bits: int | None, device: torch.device) -> Vectors:
    values = torch.from_numpy(rows).to(device)
    if bits is None:
        return values
    tables = QuantizedEmbeddingBagCollection([_spec(name, len(rows), dim)], bits=bits, device="meta")
    tables.load_state_dict({name: values}, assign=True)
    return tables
