"""What float and quantized collections share when they have raw-id tables, and reading single vectors."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from recsys.jagged import JaggedBatch, check_indices
from recsys.layers.inputs import bags_from_batch
from recsys.ops.faults import raise_before_reading
from recsys.ops.id_map.raw_ids import RawIds, with_rows
from recsys.tables import TableSpec
from recsys.torch_private import never_compiled


class KnowsIds(nn.Module):
    """The `state_dict` holds a raw-id table's map beside its rows, under names that begin with `_`."""

    specs: tuple[TableSpec, ...]
    features: tuple[str, ...]
    _raw: RawIds | None = None

    @property
    def _device(self) -> torch.device:
        """Where lookups run."""
        raise NotImplementedError

    def _raw_ids(self) -> RawIds:
        """Brought to the tables, which may have moved."""
        assert self._raw is not None
        self._raw.follow(self._device)
        return self._raw

    def _read_rows(self, index: int, rows: Tensor) -> tuple[Tensor, Tensor | bool]:
        """Their values, and which of them are stored."""
        raise NotImplementedError

    def _index_of(self, name: str) -> int:
        names = tuple(spec.name for spec in self.specs)
        if name not in names:
            raise KeyError(f"there is no table {name!r}; the tables are {names}")
        return names.index(name)

    @never_compiled
    def rows_of(self, batch: JaggedBatch) -> JaggedBatch:
        """`batch` with each raw id replaced by the row that it reads in eval mode. It changes nothing."""
        if self._raw is None:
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
        spec, given = self.specs[index], torch.as_tensor(ids)
        given = given if given.numel() else given.long()
        check_indices(f"table {name!r}: ids", given)
        raise_before_reading(self._device)
        rows, stored = given.to(self._device, torch.int64).flatten().contiguous(), spec.as_rows()
        if spec.raw_ids:
            rows = self._raw_ids().rows_in(name, rows)
        read = (rows >= 0) & (rows < stored.num_embeddings)
        if stored.padding_idx is not None:
            read &= rows != stored.padding_idx
        values, kept = self._read_rows(index, rows * read)
        found = read & kept & (rows >= spec.reserved_rows)
        return values.where(read[:, None], 0).view(*given.shape, spec.embedding_dim), found.view(given.shape)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        maps = self._map_state()
        destination.update({prefix + key: values for key, values in maps.items()})
        self.__dict__.update(dict.fromkeys(maps))  # `torch.distributed.checkpoint` looks each key up.

    def _map_state(self) -> dict[str, Tensor]:
        names = self._raw.tables if self._raw else ()
        return {key: values for name in names for key, values in self._raw_ids().state(name).items()}

    def _load_maps(self, state: Mapping[str, Tensor]) -> None:
        """From the `_map_state` of tables like these."""
        for name in self._raw.tables if self._raw else ():
            self._raw_ids().check(name, state)
            self._raw_ids().load(name, state)

    def _with_own_room(self, state_dict: Any, prefix: str) -> Any:
        """Raises if a raw-id table's state cannot be loaded. One from another room is cut or padded."""
        for name, index in self._raw.tables.items() if self._raw else ():
            spec, (needed, optional) = self.specs[index], self._raw_ids().keys(name)
            own = {
                key: state_dict[prefix + key] for key in (*needed, *optional) if prefix + key in state_dict
            }
            if own.keys() >= set(needed):
                self._raw_ids().check(name, own)
                rows, given = spec.reserved_rows + len(own[needed[0]]), state_dict.get(prefix + name)
                if given is not None and len(given) == rows:
                    state_dict = {
                        **state_dict,
                        prefix + name: with_rows(given, spec.as_rows().num_embeddings),
                    }
        return state_dict

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        if self._raw is None:
            return super()._load_from_state_dict(state_dict, prefix, *args)
        (_, _, missing, _, errors), rest, maps = args, dict(self._with_own_room(state_dict, prefix)), {}
        earlier = len(errors)
        for name in self._raw.tables:
            needed, optional = self._raw.keys(name)
            own = {key: rest.pop(prefix + key) for key in (*needed, *optional) if prefix + key in rest}
            absent = [prefix + key for key in needed if key not in own]
            missing += absent
            if not absent and prefix + name in rest:
                maps[name] = own
            elif prefix + name in rest:
                raise ValueError(
                    f"table {name!r}: its rows cannot be loaded without their ids; {absent} are missing"
                )
        super()._load_from_state_dict(rest, prefix, *args)
        for name, own in maps.items() if len(errors) == earlier else ():
            self._raw_ids().load(name, own)
