"""What float, sharded and quantized collections share: features, raw ids, and reading single vectors."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from recsys.jagged import JaggedBatch, check_indices
from recsys.kernels.common.arguments import Bags
from recsys.layers.id_mapper import IdMapper
from recsys.layers.inputs import bags_from_batch
from recsys.layers.unpooled import Embeddings, Unpooling
from recsys.ops.faults import raise_before_reading
from recsys.ops.id_map.raw_ids import RawIds, with_rows
from recsys.tables import TableSpec, check_specs
from recsys.torch_private import never_compiled


class BaseCollection(nn.Module):
    """The `state_dict` holds a raw-id table's map beside its rows, under names that begin with `_`."""

    _mapper: IdMapper
    _weights: Callable[..., list[Tensor]]

    def _set_specs(self, specs: Iterable[TableSpec]) -> None:
        """Call this before adding the tables, since one may have the name of an attribute."""
        self.specs = specs = tuple(specs)
        check_specs(specs)
        self._names = tuple(spec.name for spec in specs)
        self.features = tuple(feature for spec in specs for feature in spec.features)
        self.output_dim = sum(spec.pooled_dim for spec in specs)
        self._unpooling = Unpooling(specs) if any(spec.unpooled for spec in specs) else None

    @property
    def _device(self) -> torch.device:
        return self._mapper.device(self._weights())

    def _raw_ids(self) -> RawIds:
        return self._mapper.raw_ids(self._weights())

    def _read_rows(self, index: int, rows: Tensor) -> tuple[Tensor, Tensor | bool]:
        """Their values, and which of them are stored."""
        raise NotImplementedError

    def _index_of(self, name: str) -> int:
        if name not in self._names:
            raise KeyError(f"there is no table {name!r}; the tables are {self._names}")
        return self._names.index(name)

    def _bags(self, batch: JaggedBatch) -> Bags:
        bags = bags_from_batch(batch, self.features)
        return bags if self._unpooling is None or bags.batch_size == 0 else self._unpooling.bags(batch)

    def _results(self, batch: JaggedBatch, output: Tensor) -> Tensor | Embeddings:
        return output if self._unpooling is None else self._unpooling.embeddings(batch, output)

    def by_feature(self, pooled: Tensor) -> dict[str, Tensor]:
        """Each pooled feature's columns of a call's output, as views."""
        dims = {
            name: spec.embedding_dim
            for spec in self.specs
            for name in spec.features
            if name not in spec.unpooled
        }
        return dict(zip(dims, pooled.split(list(dims.values()), 1) if dims else (), strict=True))

    @never_compiled
    def rows_of(self, batch: JaggedBatch) -> JaggedBatch:
        """`batch` with each raw id replaced by the row that it reads in eval mode. It changes nothing."""
        if self._mapper.raw is None:
            return batch
        raw = self._raw_ids()
        return replace(
            batch, values=raw.find(raw.hash_map.ids_of(bags_from_batch(batch, self.features))).rows
        )

    def known_ids(self, name: str) -> Tensor:
        """The ids that have a row in the raw-id table `name`, in the order of their rows."""
        if not self.specs[index := self._index_of(name)].raw_ids:
            raise ValueError(f"table {name!r} has no raw ids")
        raise_before_reading(self._device)
        return self._raw_ids().hash_map.ids(index).clone()

    @torch.no_grad()
    def vectors(self, name: str, ids: Tensor | Sequence[int]) -> tuple[Tensor, Tensor]:
        """`[*ids.shape, dim]`, and whether each id has a row of its own. It changes nothing.

        A raw id without one gives the cold row. Padding, and ids outside a plain table, give zeros.
        """
        index = self._index_of(name)
        spec, ids = self.specs[index], torch.as_tensor(ids)
        ids = ids if ids.numel() else ids.long()
        check_indices(f"table {name!r}: ids", ids)
        raise_before_reading(self._device)
        rows, stored = ids.to(self._device, torch.int64).flatten().contiguous(), spec.as_rows()
        if spec.raw_ids:
            rows = self._raw_ids().rows_in(name, rows)
        read = (rows >= 0) & (rows < stored.num_embeddings)
        if stored.padding_idx is not None:
            read &= rows != stored.padding_idx
        values, kept = self._read_rows(index, rows * read)
        found = read & kept & (rows >= spec.reserved_rows)
        return values.where(read[:, None], 0).view(*ids.shape, spec.embedding_dim), found.view(ids.shape)

    def _raw_names(self) -> list[str]:
        return [spec.name for spec in self.specs if spec.raw_ids]

    def _map_state(self) -> dict[str, Tensor]:
        return {key: part for name in self._raw_names() for key, part in self._raw_ids().state(name).items()}

    def _load_maps(self, state: Mapping[str, Tensor]) -> None:
        """From the `_map_state` of tables like these."""
        for name in self._raw_names():
            self._raw_ids().check(name, state)
            self._raw_ids().load(name, state)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        maps = self._map_state()
        destination.update({prefix + key: values for key, values in maps.items()})
        self.__dict__.update(dict.fromkeys(maps))  # `torch.distributed.checkpoint` looks each key up.

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        """A raw-id table that was saved with another `num_embeddings` is cut or padded."""
        (_, _, missing, _, errors), rest, maps = args, dict(state_dict), {}
        for name in self._raw_names():
            spec, (needed, optional) = self.specs[self._index_of(name)], self._raw_ids().keys(name)
            state = {key: rest.pop(prefix + key) for key in (*needed, *optional) if prefix + key in rest}
            missing += (absent := [prefix + key for key in needed if key not in state])
            if (rows := rest.get(prefix + name)) is None:
                continue
            if absent:
                raise ValueError(
                    f"table {name!r}: its rows cannot be loaded without their ids; {absent} are missing"
                )
            self._raw_ids().check(name, state)
            maps[name] = state
            if len(rows) == spec.reserved_rows + len(state[needed[0]]):
                rest[prefix + name] = with_rows(rows, spec.as_rows().num_embeddings)
        earlier_errors = len(errors)
        super()._load_from_state_dict(rest, prefix, *args)
        for name, state in maps.items() if len(errors) == earlier_errors else ():
            self._raw_ids().load(name, state)
