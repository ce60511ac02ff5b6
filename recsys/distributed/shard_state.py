"""Shards in a `state_dict`: tensors that know where they lie in the whole table."""

import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recsys.distributed.placement import Placement
from recsys.distributed.ranks import Ranks
from recsys.torch_private import as_plain_tensors, called_by_checkpoint_loader

_COPIES = {"to", "cpu", "cuda", "clone", "detach", "contiguous", "pin_memory", "empty_like"}
_COPIES |= {"float", "double", "half", "bfloat16"}
_VALUES_AT_ONCE = 1 << 24


class Part(NamedTuple):
    """One rank's part of a table. Its optimizer's state is cut alike, in the dimensions that it has."""

    shape: tuple[int, ...]  # of the whole
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    row_step: int

    @classmethod
    def of(cls, placement: Placement, rank: int) -> "Part":
        shard, spec = placement.shard(rank), placement.spec
        first_row = rank if shard.row_step > 1 else shard.first_row  # also beyond the last row
        offsets, sizes = (first_row, shard.first_column), (shard.rows, shard.dim)
        return cls((spec.num_embeddings, spec.embedding_dim), offsets, sizes, shard.row_step)

    def region(self, dims: int) -> tuple[slice, ...]:
        cuts = zip(self.offsets[:dims], self.sizes, (self.row_step, 1), strict=False)
        return tuple(slice(first, first + size * step, step) for first, size, step in cuts)

    def __str__(self) -> str:
        (row, column), (rows, columns) = self.offsets, self.sizes
        apart = f", {self.row_step} apart," if self.row_step > 1 else ""
        return f"{rows} rows from {row}{apart} and {columns} columns from {column}"


class ShardTensor(Tensor):
    """Has the shard's shape and values. Copies keep its `part`, and so does `torch.save`.

    The methods with double underscores are those that `torch.distributed.checkpoint` looks for.
    """

    # A plain tuple in a plain attribute, which `torch.load` reads with neither this class nor a flag.
    shard_part: tuple[Any, ...]

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with as_plain_tensors():
            result, name = function(*args, **kwargs or {}), getattr(function, "__name__", "")
            # `async_save` stages a tensor by copying it into a new one, or by giving one its attributes.
            source = args[1] if name == "copy_" and len(args) > 1 else args[0] if args else None
            if type(result) is Tensor and hasattr(source, "shard_part"):
                if name == "new_empty" and not (result.dim() and result.numel()):
                    result.__class__ = cls
                elif name in (*_COPIES, "copy_") and result.shape == source.shape:  # type: ignore[union-attr]
                    _mark(result, source.shard_part)  # type: ignore[union-attr]
            return result

    def _plain(self) -> Tensor:
        with as_plain_tensors():
            plain = self.detach()
        plain.__dict__.update(self.__dict__)
        return plain

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def size(self, dim: Any = None) -> Any:
        if dim is None and called_by_checkpoint_loader():
            return self._stored_shape()
        return self.shape if dim is None else self.shape[dim]

    def _stored_shape(self) -> torch.Size:
        """A checkpoint holds blocks, so interleaved rows go into `[rows / ranks, ranks, ...]`."""
        part = Part(*self.shard_part)
        shape = part.shape[: self.dim()]
        if shape and part.row_step > 1:
            shape = (-(-shape[0] // part.row_step), part.row_step, *shape[1:])
        return torch.Size(shape)

    def _blocks(self) -> dict[torch.Size, Tensor]:
        """By their offsets in the stored shape."""
        part, values, shape = Part(*self.shard_part), self._plain().detach(), self._stored_shape()
        offsets = part.offsets[: values.dim()]
        if len(shape) == values.dim():
            # A rank with none of the table has not counted its steps.
            return {torch.Size(offsets): values} if all(part.sizes) else {}
        # A rank that is a row short adds one of zeros, since blocks must fill the shape.
        rank, rest = part.offsets[0], offsets[1:]
        blocks = {0: values} if len(values) else {}
        if len(values) < shape[0]:
            blocks[len(values)] = values.new_zeros(1, *values.shape[1:])
        return {torch.Size((first, rank, *rest)): rows[:, None] for first, rows in blocks.items()}

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint import ChunkStorageMetadata

        return [ChunkStorageMetadata(offsets, block.shape) for offsets, block in self._blocks().items()]

    def __create_write_items__(self, fqn: str, _: object) -> list[Any]:
        from torch.distributed.checkpoint import metadata, planner

        properties = metadata.TensorProperties(self.dtype)
        return [
            planner.WriteItem(
                metadata.MetadataIndex(fqn, chunk.offsets),
                planner.WriteItemType.SHARD,
                tensor_data=planner.TensorWriteData(chunk, properties, self._stored_shape()),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        return self._blocks()[index.offset]


def _mark(tensor: Tensor, part: tuple[Any, ...]) -> Tensor:
    tensor.__class__, tensor.shard_part = ShardTensor, tuple(part)  # type: ignore[attr-defined]
    return tensor


def as_shard(tensor: Tensor, placement: Placement, rank: int) -> Tensor:
    """The same memory, for a `state_dict`. `tensor` is this rank's part of a table, or of its state."""
    with as_plain_tensors():
        return (
            tensor if placement.sharding == "replicated" else _mark(tensor.detach(), Part.of(placement, rank))
        )


def may_be_whole(tensor: Tensor) -> bool:
    """False for a shard that is known to lack some of its table's rows."""
    saved = getattr(tensor, "shard_part", None)
    return saved is None or len(tensor) == Part(*saved).shape[0]


def local_part(what: str, tensor: Tensor, placement: Placement, ranks: Ranks, device: torch.device) -> Tensor:
    """Cut this rank's part from a whole tensor, or check that a shard is that part."""
    part, dims = Part.of(placement, ranks.rank), tensor.dim()
    saved = Part(*tensor.shard_part) if hasattr(tensor, "shard_part") else None
    with as_plain_tensors():
        tensor = tensor.detach()
    if tensor.shape == part.shape[:dims] and (saved is None or all(saved.sizes)):
        return tensor if tensor.shape == part.sizes[:dims] else tensor[part.region(dims)]
    if saved is not None:
        if saved != part and (all(part.sizes) or all(saved.sizes)):
            raise _refusal(what, f"it holds {saved}, but rank {ranks.rank} needs {part}")
    # Where the last rank's shard is empty, another's shows by its shape.
    elif all(Part.of(placement, ranks.size - 1).sizes) and placement.sharding not in ("table", "replicated"):
        # Some formats, such as safetensors, keep only values. A shard then shows by being on several ranks.
        sums = [value for (value,) in ranks.gather_numbers([_checksum(tensor)], device)]
        if same := [rank for rank, value in enumerate(sums) if value and sums.count(value) > 1]:
            raise _refusal(what, f"the ranks {same} were given the same shard")
    return tensor


def _checksum(shard: Tensor) -> int:
    """0 if all rows are alike, as before any step, since such shards are rightly equal."""
    if shard.is_meta or not shard.dim() or not shard.numel():
        return 0
    checksum, varies = 0, False
    for rows in shard.split(_VALUES_AT_ONCE // shard[0].numel() + 1):
        varies = varies or bool((rows != (shard[0] if len(shard) > 1 else shard.flatten()[0])).any())
        checksum = zlib.crc32(rows.cpu().contiguous().view(torch.uint8).numpy().data, checksum)
    return (checksum + 1) * varies


def _refusal(what: str, cause: str) -> ValueError:
    return ValueError(
        f"{what} cannot be loaded: {cause}. A state_dict() has only the shards of the rank that made it; "
        "give each rank its own, or use torch.distributed.checkpoint or full_state_dict()"
    )
