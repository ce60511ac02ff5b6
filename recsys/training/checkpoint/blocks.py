"""Tensors that ranks hold in rectangular blocks, as safetensors files and an index of plain data.

`torch.distributed.checkpoint` stores pickles, and adapting it takes more code than this.
"""

import hashlib
import math
import os
from collections.abc import Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from recsys.distributed.ranks import Ranks
from recsys.ops.id_map.host_memory import up_to_date
from recsys.storage import StorageError, tensors_in
from recsys.training.world import World
from recsys.urls import Url

# The size of a file, and so of what passes through host memory at once.
FILE_BYTES = 1 << 28

# {name: {"dtype", "shape", "blocks": [{"offsets", "sizes", "file"}]}}
Index = dict[str, dict[str, Any]]


class Block(NamedTuple):
    """`values` lie at `offsets` in a tensor of `shape`, with their rows `row_step` apart."""

    values: Tensor
    offsets: tuple[int, ...]
    shape: tuple[int, ...]
    row_step: int = 1

    @classmethod
    def whole(cls, tensor: Tensor) -> "Block":
        return cls(tensor, (0,) * tensor.dim(), tuple(tensor.shape))


def save_blocks(blocks: Mapping[str, Block], folder: Path, world: World) -> tuple[Index, dict[str, str]]:
    """Write all ranks' blocks, one that several hold once. Returns their index, and each file's SHA-256."""
    blocks = {
        name: block if block.row_step == 1 else _regrouped(block, world) for name, block in blocks.items()
    }
    pieces = {(name, piece.offsets): piece for name, block in blocks.items() for piece in _cut(block)}
    written_below = set().union(*world.gather(set(pieces))[: world.rank])
    files: dict[str, dict[str, Tensor]] = {}
    listed, room = [], -1
    for (name, offsets), (values, _, shape, _) in pieces.items():
        if (name, offsets) not in written_below:
            if values.nbytes > room:
                file, room = f"rank-{world.rank}-{len(files)}.safetensors", FILE_BYTES
            files.setdefault(file, {})[_key_in_file(name, offsets)] = values
            room -= values.nbytes
            tensor = {"dtype": str(values.dtype).removeprefix("torch."), "shape": shape, "blocks": []}
            listed.append((name, tensor, {"offsets": offsets, "sizes": list(values.shape), "file": file}))
    try:
        written: Any = {file: _write_file(folder / file, tensors) for file, tensors in files.items()}
    except Exception as error:  # Every rank raises it.
        written = error
    index: Index = {}
    digests: dict[str, str] = {}
    for rank_listed, rank_written in world.gather((listed, written)):
        if isinstance(rank_written, Exception):
            raise rank_written
        digests |= rank_written
        for name, tensor, block in rank_listed:
            index.setdefault(name, tensor)["blocks"].append(block)
    return index, digests


@torch.no_grad()
def load_blocks(blocks: Mapping[str, Block], folder: Path, index: Index) -> None:
    """Fill `blocks`, however the tensors were cut when they were saved. No other rank takes part."""
    for name, (values, offsets, _, row_step) in blocks.items():
        filled, steps = 0, (row_step, *[1] * len(offsets))
        for stored in index[name]["blocks"]:
            # The overlap, counted from the wanted block's corner and from the stored one's.
            wanted, held = [], []
            for here, there, size, step in zip(
                offsets, stored["offsets"], stored["sizes"], steps, strict=False
            ):
                wanted.append(slice(len(range(here, there, step)), len(range(here, there + size, step))))
                held.append(slice(here + wanted[-1].start * step - there, None, step))
            if (target := values[tuple(wanted)]).numel():
                source = _read_block(folder, stored, name, stored_dtype(index, name))[tuple(held)]
                target.copy_(source[tuple(map(slice, target.shape))])
                filled += target.numel()
        if filled != values.numel():
            raise StorageError(f"the blocks in {folder} do not cover {name} exactly once")


def _read_block(folder: Path, stored: Mapping[str, Any], name: str, dtype: torch.dtype) -> Tensor:
    path, key = folder / stored["file"], _key_in_file(name, stored["offsets"])
    if not isinstance(path, Url):
        with safetensors.safe_open(path, "pt") as file:
            if key in file.keys():  # noqa: SIM118
                return file.get_tensor(key)
    else:  # The library reads only whole files, or local ones.
        with path.open() as remote:
            if entry := tensors_in(remote).get(key):
                _, shape, start, size = entry
                remote.seek(start)
                remote.readinto(content := bytearray(size))
                return torch.frombuffer(content, dtype=dtype).view(shape)
    raise StorageError(f"{path} does not hold {key}")


def read_by_rows(name: str, folder: Path, index: Index) -> Iterator[Tensor]:
    """A whole stored tensor, on the CPU, in consecutive runs of rows of bounded size."""
    outline = torch.empty(index[name]["shape"], dtype=stored_dtype(index, name), device="meta")
    for piece in _cut(Block.whole(outline)):
        # Of a meta tensor, `empty_like` would import SymPy.
        values = torch.empty(piece.values.shape, dtype=outline.dtype, device="cpu")
        load_blocks({name: piece._replace(values=values)}, folder, index)
        yield values


def stored_dtype(index: Index, name: str) -> torch.dtype:
    return getattr(torch, index[name]["dtype"])


def _regrouped(block: Block, world: World) -> Block:
    """Every rank's interleaved rows, exchanged for adjacent ones on the host. So files hold plain blocks."""
    assert world.group is not None
    rows, *rest = block.shape
    bounds = [rows * rank // world.size for rank in range(world.size + 1)]
    first, last, width = *bounds[world.rank : world.rank + 2], math.prod(rest)
    values = torch.empty((last - first, *rest), dtype=block.values.dtype, device="cpu")
    targets = [values[(rank - first) % world.size :: world.size] for rank in range(world.size)]
    ahead = [len(range(world.rank, bound, world.size)) for bound in bounds]
    sent = [(end - start) * width for start, end in pairwise(ahead)]
    received = [target.numel() for target in targets]
    arrived = Ranks(world.group).all_to_all(block.values.detach().cpu().flatten(), sent, received)
    for target, part in zip(targets, arrived.split(received), strict=True):
        target.copy_(part.view_as(target))
    return Block(values, (first, *[0] * len(rest)), block.shape)


def _cut(block: Block) -> Iterator[Block]:
    values = up_to_date(block.values)
    if values.dim() == 0 or 0 in block.shape:
        yield block._replace(values=values)
    elif values.numel():
        rows = max(FILE_BYTES // values[0].nbytes, 1)
        for start in range(0, len(values), rows):
            offsets = (block.offsets[0] + start, *block.offsets[1:])
            yield Block(values[start : start + rows], offsets, block.shape)


def _key_in_file(name: str, offsets: tuple[int, ...]) -> str:
    return f"{name}@{','.join(map(str, offsets))}"


def _write_file(path: Path, tensors: Mapping[str, Tensor]) -> str:
    content = safetensors.torch.save(
        {key: values.to("cpu", copy=True).contiguous() for key, values in tensors.items()}
    )
    if isinstance(path, Url):
        path.put(content)
    else:
        with path.open("wb") as file:
            file.write(content)
            file.flush()
            # Each rank for itself, since another host's cache is out of rank 0's reach.
            os.fsync(file.fileno())
    return hashlib.sha256(content).hexdigest()
