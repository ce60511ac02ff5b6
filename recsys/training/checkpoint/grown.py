"""A checkpoint as a model with grown vocabularies reads it."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from recsys.data import FeatureEncoder
from recsys.training.checkpoint.blocks import FILE_BYTES, Block
from recsys.training.checkpoint.stored import Checkpoint


@dataclass(frozen=True)
class GrownCheckpoint(Checkpoint):
    """Each id has its stored row and state, in its new place. A new id has the cold row, and no state.

    Attributes:
        sources: For each tensor of a grown table, the stored row behind each of its rows. New ones have 0.
    """

    stored: Checkpoint
    sources: Mapping[str, Tensor]

    @classmethod
    def of(cls, stored: Checkpoint, encoder: FeatureEncoder) -> "GrownCheckpoint":
        rows = encoder.rows_in(stored.load_encoder())
        by_weight = {f"tables.{name}": torch.from_numpy(old_rows) for name, old_rows in rows.items()}
        sources, tensors = {}, dict(stored.tensors)
        for name, tensor in stored.tensors.items():
            weight = name.removeprefix("optimizer.").rpartition(".")[0] if _is_state(name) else name
            if weight in by_weight and tensor["shape"]:
                sources[name] = by_weight[weight]
                tensors[name] = tensor | {"shape": [len(sources[name]), *tensor["shape"][1:]]}
        return cls(stored.path, stored.manifest, stored.settings, stored.progress, tensors, stored, sources)

    @torch.no_grad()
    def load(self, blocks: Mapping[str, Block]) -> None:
        for name, block in blocks.items():
            if name not in self.sources:
                self.stored.load({name: block})
            elif block.values.numel():
                self._load_moved(name, block)

    def _load_moved(self, name: str, block: Block) -> None:
        """Kept ids keep their order, so a run of stored rows at a time will do."""
        values, (first, *columns) = block.values, block.offsets
        shape = tuple(self.stored.tensors[name]["shape"])

        def read(start: int, end: int) -> Tensor:
            rows = values.new_empty((end - start, *values.shape[1:]))
            self.stored.load({name: Block(rows, (start, *columns), shape)})
            return rows

        cold = read(0, 1)
        values.copy_(torch.zeros_like(cold) if _is_state(name) else cold)
        if first == 0:
            values[:1] = cold
        sources = self.sources[name][first :: block.row_step][: len(values)]
        places = sources.nonzero()[:, 0]
        sources, at_once = sources[places].long(), max(FILE_BYTES // cold.nbytes, 1)
        counts = (sources // at_once).unique_consecutive(return_counts=True)[1].tolist()
        for targets, wanted in zip(places.split(counts), sources.split(counts), strict=True):
            values[targets] = read(int(wanted[0]), int(wanted[-1]) + 1)[wanted - wanted[0]]


def _is_state(name: str) -> bool:
    return name.startswith("optimizer.")
