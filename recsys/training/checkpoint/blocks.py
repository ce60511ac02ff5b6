"""Tensors that ranks hold in rectangular blocks, stored through `torch.distributed.checkpoint`.

Its planners drop duplicates, check that blocks cover each tensor, and match stored blocks to wanted ones. Its
own files are pickles, so here the blocks go into safetensors files, and their index is plain data.
"""

import hashlib
import os
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from recsys.training.world import World

# The size of a file, and so of what passes through host memory at once.
FILE_BYTES = 1 << 28

# {name: {"dtype", "shape", "blocks": [{"offsets", "sizes", "file"}]}}
Index = dict[str, dict[str, Any]]


class Block(NamedTuple):
    """`values` lie at `offsets` in a tensor of `shape`."""

    values: Tensor
    offsets: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def whole(cls, tensor: Tensor) -> "Block":
        return cls(tensor, (0,) * tensor.dim(), tuple(tensor.shape))


def save_blocks(blocks: Mapping[str, Block], folder: Path, world: World) -> tuple[Index, dict[str, str]]:
    """Write all ranks' blocks. Returns their index, and each file's SHA-256."""
    pieces = {
        MetadataIndex(name, piece.offsets): piece for name, block in blocks.items() for piece in _cut(block)
    }
    with _plain_errors():
        metadata = dcp.save(
            {},
            planner=_SavePlanner(pieces),
            storage_writer=_Writer(folder, world.rank),
            process_group=world.group,
            no_dist=world.size == 1,
        )
    index: Index = {}
    for name, stored in metadata.state_dict_metadata.items():
        assert isinstance(stored, dcp.TensorStorageMetadata)
        index[name] = {
            "dtype": str(stored.properties.dtype).removeprefix("torch."),
            "shape": list(stored.size),
            "blocks": [
                {
                    "offsets": list(chunk.offsets),
                    "sizes": list(chunk.sizes),
                    "file": metadata.storage_data[MetadataIndex(name, chunk.offsets)][0],
                }
                for chunk in stored.chunks
            ],
        }
    return index, dict(metadata.storage_data.values())


def load_blocks(blocks: Mapping[str, Block], folder: Path, index: Index) -> None:
    """Fill `blocks`, however the tensors were cut when they were saved. No other rank takes part."""
    wanted = {name: index[name] for name in blocks}
    with _plain_errors(), torch.no_grad():
        dcp.load({}, planner=_LoadPlanner(blocks), storage_reader=_Reader(folder, wanted), no_dist=True)


def read_by_rows(name: str, folder: Path, index: Index) -> Iterator[Tensor]:
    """A whole stored tensor, on the CPU, in consecutive runs of rows of bounded size."""
    outline = torch.empty(index[name]["shape"], dtype=stored_dtype(index, name), device="meta")
    for piece in _cut(Block.whole(outline)):
        values = torch.empty_like(piece.values, device="cpu")
        load_blocks({name: piece._replace(values=values)}, folder, index)
        yield values


def stored_dtype(index: Index, name: str) -> torch.dtype:
    return getattr(torch, index[name]["dtype"])


def _cut(block: Block) -> Iterator[Block]:
    values = block.values.detach()
    if values.dim() == 0 or 0 in block.shape:
        yield block._replace(values=values)
    elif values.numel():
        rows = max(FILE_BYTES // values[0].nbytes, 1)
        for start in range(0, len(values), rows):
            offsets = (block.offsets[0] + start, *block.offsets[1:])
            yield Block(values[start : start + rows], offsets, block.shape)


def _chunk(offsets: Sequence[int], sizes: Sequence[int]) -> dcp.ChunkStorageMetadata:
    return dcp.ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))


def _key_in_file(index: MetadataIndex) -> str:
    return f"{index.fqn}@{','.join(map(str, index.offset or ()))}"


def _window(offsets: Sequence[int], lengths: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(start, start + length) for start, length in zip(offsets, lengths, strict=True))


def _ready(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future


@contextmanager
def _plain_errors() -> Iterator[None]:
    """Raise the first rank's own error, instead of a `BaseException` that holds every rank's traceback."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            yield
    except dcp.CheckpointException as failure:
        raise next(iter(failure.failures.values()))[0] from None


class _SavePlanner(dcp.DefaultSavePlanner):
    def __init__(self, pieces: Mapping[MetadataIndex, Block]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._pieces = pieces

    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for index, (values, offsets, shape) in self._pieces.items():
            data = TensorWriteData(
                _chunk(offsets, values.shape), TensorProperties(values.dtype), torch.Size(shape)
            )
            items.append(dcp.WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        return dcp.SavePlan(items)

    def lookup_object(self, index: MetadataIndex) -> Tensor:
        return self._pieces[index].values


class _Writer(dcp.FileSystemWriter):
    def __init__(self, folder: Path, rank: int) -> None:
        super().__init__(folder)
        self._folder, self._rank = folder, rank

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        files: list[dict[MetadataIndex, Tensor]] = []
        room = 0
        for item in plan.items:
            values = planner.resolve_data(item)
            assert isinstance(values, Tensor)
            if not files or values.nbytes > room:
                files.append({})
                room = FILE_BYTES
            files[-1][item.index] = values
            room -= values.nbytes
        results = []
        for number, pieces in enumerate(files):
            name = f"rank-{self._rank}-{number}.safetensors"
            digest = self._write_file(name, pieces)
            results += [WriteResult(index, values.nbytes, (name, digest)) for index, values in pieces.items()]
        return _ready(results)

    def _write_file(self, name: str, pieces: Mapping[MetadataIndex, Tensor]) -> str:
        content = safetensors.torch.save(
            {
                _key_in_file(index): values.to("cpu", copy=True).contiguous()
                for index, values in pieces.items()
            }
        )
        with self.fs.create_stream(self._folder / name, "wb") as file:
            file.write(content)
            file.flush()
            # Each rank for itself, since another host's cache is out of rank 0's reach.
            os.fsync(file.fileno())
        return hashlib.sha256(content).hexdigest()

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        metadata.storage_data = {result.index: result.storage_data for own in results for result in own}


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def __init__(self, blocks: Mapping[str, Block]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._blocks = blocks

    def create_local_plan(self) -> dcp.LoadPlan:
        assert self.metadata is not None
        items = []
        for name, stored in self.metadata.state_dict_metadata.items():
            assert isinstance(stored, dcp.TensorStorageMetadata)
            values, offsets, _ = self._blocks[name]
            if values.numel():
                items += create_read_items_for_chunk_list(name, stored, [_chunk(offsets, values.shape)])
        return dcp.LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self._blocks[index.fqn].values.detach()


class _Reader(dcp.FileSystemReader):
    def __init__(self, folder: Path, index: Index) -> None:
        super().__init__(folder)
        self._folder, self._index = folder, index

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        tensors: dict[str, Any] = {}
        files: dict[MetadataIndex, str] = {}
        for name, stored in self._index.items():
            chunks = [_chunk(block["offsets"], block["sizes"]) for block in stored["blocks"]]
            properties = TensorProperties(stored_dtype(self._index, name))
            tensors[name] = dcp.TensorStorageMetadata(properties, torch.Size(stored["shape"]), chunks)
            files |= {MetadataIndex(name, block["offsets"]): block["file"] for block in stored["blocks"]}
        return dcp.Metadata(tensors, storage_data=files)

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        by_file = defaultdict(list)
        for item in plan.items:
            by_file[self.storage_data[item.storage_index]].append(item)
        for name, items in by_file.items():
            with safetensors.safe_open(self._folder / name, "pt") as file:
                for item in items:
                    stored = file.get_tensor(_key_in_file(item.storage_index))
                    planner.resolve_tensor(item).copy_(stored[_window(item.storage_offsets, item.lengths)])
        return _ready(None)
