"""Layers for inference whose tables hold 8, 4 or 2 bits a value. They pool in fp32 and have no gradient."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor, nn

from recsys.devices import Device
from recsys.jagged import JaggedBatch, kind_of
from recsys.kernels.common.arguments import Bags, Packing
from recsys.layers.base_collection import BaseCollection
from recsys.layers.id_mapper import IdMapper
from recsys.layers.inputs import bags_from_arguments
from recsys.layers.single import single_table_spec
from recsys.ops.embedding import custom_ops, packing, passes
from recsys.ops.faults import raise_before_reading, raise_reported
from recsys.ops.id_map.host_memory import up_to_date
from recsys.ops.layout import Table, layout_of
from recsys.tables import TableSpec


class _PackedTables(nn.Module):
    """Each table is a buffer of packed rows. A pruned one has a second buffer, its index map."""

    def __init__(
        self,
        specs: Sequence[TableSpec],
        bits: Sequence[int],
        keys: Sequence[tuple[str, str]],
        device: Device,
        out_of_range: str,
    ) -> None:
        super().__init__()
        self._layout = layout_of(map(Table.from_spec, specs), out_of_range=out_of_range)
        self._bits = tuple(bits)
        self._table_keys, self._map_keys = zip(*keys, strict=True)
        for spec, table_bits, key in zip(specs, bits, self._table_keys, strict=True):
            packing.check_bits(spec.name, table_bits)
            shape = (spec.num_embeddings, packing.row_bytes(spec.embedding_dim, table_bits))
            # Not register_buffer, which refuses a name such as "type" because modules have that method.
            self._buffers[key] = torch.zeros(shape, dtype=torch.uint8, device=device)

    def check_ids(self) -> None:
        """Wait for the device, and raise now if a lookup on it has met a bad id or offset."""
        raise_reported(next(self.buffers()).device, wait=True)

    def _quantize(self, index: int, weight: Tensor, search_range: bool, keep: Tensor | None) -> None:
        table, key, map_key = self._layout.tables[index], self._table_keys[index], self._map_keys[index]
        raise_before_reading(weight.device)
        if keep is not None:
            if not isinstance(keep, Tensor) or keep.dtype != torch.bool or keep.shape != (table.rows,):
                shape = f" of shape {tuple(keep.shape)}" if isinstance(keep, Tensor) else ""
                raise ValueError(
                    f"table {table.name!r}: keep must be a bool tensor of shape ({table.rows},), "
                    f"got {kind_of(keep)}{shape}"
                )
            keep = keep.to(weight.device)
            self._set_index_map(map_key, packing.index_map_of(keep))
        self._buffers[key] = packing.pack(
            table.name, weight, self._bits[index], search_range=search_range, keep=keep
        )

    def _set_index_map(self, map_key: str, index_map: Tensor | None) -> None:
        if map_key not in self._buffers:  # Each follows its table, as an exported program takes them.
            for key in chain(*zip(self._table_keys, self._map_keys, strict=True)):
                self._buffers[key] = self._buffers.pop(key, None)
        self._buffers[map_key] = index_map

    def _weights(self) -> list[Tensor]:
        return list(map(self._buffers.get, self._table_keys))  # type: ignore[arg-type]

    def _pool(self, bags: Bags) -> Tensor:
        buffer: Any = self._buffers.get
        tables = self._weights()
        maps = {}
        if len(self._buffers) > len(tables):  # Otherwise none is pruned, and a small call saves the search.
            maps = {at: rows for at, rows in enumerate(map(buffer, self._map_keys)) if rows is not None}
        if bags.per_sample_weights is not None:
            bags = bags._replace(per_sample_weights=bags.per_sample_weights.detach())
        if torch.compiler.is_compiling():
            return custom_ops.pool_packed(
                self._layout.text, tables, list(self._bits), list(maps), list(maps.values()), *bags
            )
        stored = Packing(self._bits, maps)
        return passes.pool(self._layout, tables, bags, torch.float32, traced=False, packing=stored).output

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        raise_before_reading(next(self.buffers()).device)
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        # Whether a table is pruned, and to how many rows, is for the loaded state to say.
        for table, key, map_key in zip(self._layout.tables, self._table_keys, self._map_keys, strict=True):
            packed, index_map = state_dict.get(prefix + key), state_dict.get(prefix + map_key)
            if packed is None:
                continue
            current = self._buffers[key]
            assert current is not None
            rows = table.rows if index_map is None else len(packed)
            _check_loaded(table.name, packed, (rows, current.shape[1]), index_map, table.rows)
            if rows != len(current):
                self._buffers[key] = current.new_empty(packed.shape)
            if (index_map is None) != (self._buffers.get(map_key) is None):
                blank = None if index_map is None else current.new_empty(table.rows, dtype=torch.int32)
                self._set_index_map(map_key, blank)
        super()._load_from_state_dict(state_dict, prefix, *args)


def _check_loaded(
    name: str, packed: Tensor, shape: tuple[int, int], index_map: Tensor | None, num_ids: int
) -> None:
    if packed.dtype != torch.uint8 or packed.shape != shape:
        raise ValueError(
            f"table {name!r}: expected packed uint8 rows of shape {shape}, got {packed.dtype} of shape "
            f"{tuple(packed.shape)}; check the bits, or use from_float for a float table"
        )
    if index_map is not None and (
        index_map.dtype != torch.int32
        or index_map.shape != (num_ids,)
        or index_map.min() < -1
        or index_map.max() >= len(packed)
    ):
        raise ValueError(
            f"table {name!r}: the index map must hold {num_ids} int32 values in [-1, {len(packed)})"
        )


class QuantizedEmbeddingBag(_PackedTables):
    """One packed table, called like `nn.EmbeddingBag`. Make it with `from_float`, or load a state into it.

    `weight` holds the rows as `torch.ops.quantized.embedding_bag_{byte,4bit,2bit}_prepack` packs them.
    A pruned table also has `index_map`: for each id its row in `weight`, or -1.
    """

    weight: Tensor
    index_map: Tensor | None

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        bits: int = 8,
        mode: str = "mean",
        padding_idx: int | None = None,
        include_last_offset: bool = False,
        device: Device = None,
        out_of_range: str = "error",
    ) -> None:
        spec = single_table_spec(num_embeddings, embedding_dim, mode, padding_idx, False)
        super().__init__([spec], [bits], [("weight", "index_map")], device, out_of_range)
        self._set_index_map("index_map", None)
        self._spec = spec
        self.include_last_offset = include_last_offset

    # These are fixed with the table.
    num_embeddings = property(lambda self: self._spec.num_embeddings)
    embedding_dim = property(lambda self: self._spec.embedding_dim)
    mode = property(lambda self: self._spec.mode)
    padding_idx = property(lambda self: self._spec.padding_idx)
    bits = property(lambda self: self._bits[0])

    @classmethod
    def from_float(
        cls, bag: Any, bits: int = 8, *, search_range: bool = False, keep: Tensor | None = None
    ) -> Self:
        """Quantize an `EmbeddingBag`: ours, torch's or, when every rank calls this, a sharded one.

        Args:
            bits: 8, 4 or 2.
            search_range: Fit each row's range for the least squared error, not to its extremes. Slower.
            keep: A bool per row. The others are not stored, and read as zeros.
        """
        if not hasattr(bag, "include_last_offset") or isinstance(bag, _PackedTables):
            raise TypeError(f"from_float takes a float EmbeddingBag, got {type(bag).__name__}")
        weight = (bag.full_weight() if hasattr(bag, "full_weight") else bag.weight).detach()
        if getattr(bag, "max_norm", None) is not None:
            # The float layer would shrink each row when it is first looked up.
            weight = weight.renorm(bag.norm_type, 0, bag.max_norm)
        layer = cls(
            *weight.shape,
            bits=bits,
            mode=bag.mode,
            padding_idx=bag.padding_idx,
            include_last_offset=bag.include_last_offset,
            device="meta",
            out_of_range=getattr(bag, "out_of_range", "error"),
        )
        layer._quantize(0, weight, search_range, keep)
        return layer

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        bags = bags_from_arguments(self._spec.name, self, input, offsets, per_sample_weights)
        return self._pool(bags)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, bits={self.bits}, mode={self.mode!r}"


class QuantizedEmbeddingBagCollection(BaseCollection, _PackedTables):
    """Packed tables, called like `EmbeddingBagCollection` and looked up in one launch.

    `bits` is 8, 4 or 2, or a mapping that gives one of them for each table's name. In the `state_dict`, a
    table's packed rows go by its name, and the index map of a pruned one by `_index_map_NAME`.
    A raw-id table keeps the ids that it has, in any mode. All rows are on the device, cached or not.
    """

    def __init__(
        self,
        specs: Iterable[TableSpec],
        *,
        bits: int | Mapping[str, int] = 8,
        device: Device = None,
        out_of_range: str = "error",
    ) -> None:
        self._set_specs(specs)
        by_name = bits if isinstance(bits, Mapping) else dict.fromkeys(self._names, bits)
        keys = [(name, f"_index_map_{name}") for name in self._names]
        rows = [replace(spec.as_rows(), cache_rows=None) for spec in self.specs]
        super().__init__(rows, _in_order("bits", by_name, self._names), keys, device, out_of_range)
        self._mapper = IdMapper(self.specs, self._layout, (), self._weights()[0].device)

    @classmethod
    def from_float(
        cls,
        tables: Any,
        bits: int | Mapping[str, int] = 8,
        *,
        search_range: bool = False,
        keep: Mapping[str, Tensor] | None = None,
    ) -> Self:
        """Quantize an `EmbeddingBagCollection` or, when every rank calls this, a sharded one.

        The options are those of `QuantizedEmbeddingBag.from_float`. `keep` names only the tables to prune.
        """
        if not hasattr(tables, "specs") or isinstance(tables, _PackedTables):
            raise TypeError(f"from_float takes a float EmbeddingBagCollection, got {type(tables).__name__}")
        layer = cls(tables.specs, bits=bits, device="meta", out_of_range=tables._tables.layout.out_of_range)
        names = layer._names
        weight_of = getattr(tables, "full_weight", tables.table)
        for index, mask in enumerate(_in_order("keep", keep or {}, names)):
            layer._quantize(index, up_to_date(weight_of(names[index])), search_range, mask)
        layer.to(tables._device)  # A cached table has been packed on the host.
        layer._load_maps(tables._map_state())
        return layer

    @property
    def bits(self) -> dict[str, int]:
        return {spec.name: bits for spec, bits in zip(self.specs, self._bits, strict=True)}

    def table(self, name: str) -> Tensor:
        """The packed rows of the table `name`."""
        return self._buffers[self._keys_of(name)[0]]  # type: ignore[return-value]

    def index_map(self, name: str) -> Tensor | None:
        """For each id its row in `table(name)`, or -1. None if the table is not pruned."""
        return self._buffers.get(self._keys_of(name)[1])

    def forward(self, batch: JaggedBatch) -> Any:
        return self._results(
            batch, self._pool(self._bags(batch if self._mapper.raw is None else self.rows_of(batch)))
        )

    def _read_rows(self, index: int, rows: Tensor) -> tuple[Tensor, Tensor | bool]:
        spec = self.specs[index]
        packed, index_map = self.table(spec.name), self.index_map(spec.name)
        rows = rows if index_map is None else index_map[rows].long()
        values = packed.new_zeros((len(rows), spec.embedding_dim), dtype=torch.float32)
        values[rows >= 0] = packing.unpack(packed[rows[rows >= 0]], spec.embedding_dim, self._bits[index])
        return values, rows >= 0

    def extra_repr(self) -> str:
        return "\n".join(
            f"{spec.name}: {spec.num_embeddings} x {spec.embedding_dim}, {spec.mode}, {bits} bits"
            for spec, bits in zip(self.specs, self._bits, strict=True)
        )

    def _keys_of(self, name: str) -> tuple[str, str]:
        index = self._index_of(name)
        return self._table_keys[index], self._map_keys[index]


def _in_order(argument: str, by_name: Mapping[str, Any], names: Sequence[str]) -> list[Any]:
    if unknown := [name for name in by_name if name not in names]:
        raise ValueError(f"{argument} names {unknown}, but the tables are {list(names)}")
    return [by_name.get(name) for name in names]
