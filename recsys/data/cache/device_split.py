"""A copy of a split on a GPU, where gathering shuffled rows costs the host next to nothing."""

from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from recsys.data.batch import Batch
from recsys.data.cache.split import MappedLists, Split
from recsys.data.encode.batches import assembled, jagged
from recsys.data.encode.records import LABELS, Unpacked
from recsys.data.parse.times import SECOND
from recsys.data.prefetch import map_ahead
from recsys.jagged import JaggedBatch

_PIECE_BYTES = 16 * 2**20


class _Ranges(NamedTuple):
    """A feature's lists in several batches: `[batches, batch]` starts and lengths within `items`."""

    items: Tensor
    starts: Tensor
    lengths: Tensor


def arrays_of(split: Split) -> dict[Any, np.ndarray]:
    """All that a copy of it holds."""
    arrays: dict[Any, np.ndarray] = {"records": split.records.array.view(np.int32)}
    for lists in filter(None, (split.lists, split.weights)):
        arrays |= {(lists, "offsets"): lists.offsets.array, (lists, "items"): lists.items.array}
    for ages in filter(None, (history.ages for history in split.layout.histories)):
        arrays[ages.name, "edges"] = ages.keys
    return arrays | {(feature, "events"): events for feature, events in split.events.items()}


class DeviceSplit:
    """Gives the batches that `Split.read` gives, on `device`, for use on the stream that is current now."""

    def __init__(self, split: Split, device: torch.device) -> None:
        self._split, self._device = split, device
        self._tensors = {key: _upload(array, device) for key, array in arrays_of(split).items()}
        self._constants = [torch.tensor(array, device=device) for array in (split.layout.places, LABELS)]
        self._stream = self._reader = None
        if device.type == "cuda":
            # torch deals out the streams of a priority in turn. No graph is captured on one of these.
            self._stream, self._reader = torch.cuda.Stream(device, -2), torch.cuda.current_stream(device)
            self._reader.synchronize()

    def read(self, rows: np.ndarray) -> list[Batch]:
        """`rows` is `[batches, batch]`. It waits until they are gathered, so call it from a thread."""
        if self._stream is None:
            return self._gather(torch.tensor(rows, device=self._device))
        with torch.cuda.stream(self._stream):
            batches = self._gather(torch.tensor(rows, device=self._device))
        self._stream.synchronize()
        first, sparse = batches[0], batches[0].sparse  # The others lie in the same allocations.
        for part in (*vars(first).values(), *vars(sparse).values()):
            if isinstance(part, Tensor):
                part.record_stream(self._reader)  # type: ignore[arg-type]
        return batches

    def _gather(self, rows: Tensor) -> list[Batch]:
        layout = self._split.layout
        records = self._tensors["records"].view(len(self._split), -1)[rows]
        (floats,), (words,) = layout.dtype["floats"].shape, layout.dtype["words"].shape
        halves = records[..., floats:].clone(memory_format=torch.contiguous_format)
        packed = halves.flatten().view(torch.int64).view(*rows.shape, words).transpose(1, 2)
        found = layout.unpack(records[..., :floats].view(torch.float32), packed, *self._constants)
        ids = found.ids.to(torch.int64 if layout.has_raw_ids else torch.int32).contiguous()
        if layout.bags:
            sparse = self._ragged(rows, ids, found)
        else:
            offsets = torch.arange(ids[0].numel() + 1, dtype=ids.dtype, device=self._device)
            sparse = [jagged(layout, values, offsets) for values in ids.flatten(1)]
        outcomes = {name: values.contiguous() for name, values in found.outcomes.items()}
        return assembled(layout, found.dense.contiguous(), sparse, outcomes)

    def _ragged(self, rows: Tensor, single_ids: Tensor, unpacked: Unpacked) -> list[JaggedBatch]:
        split, layout = self._split, self._split.layout
        bags, weighted = self._lists(split.lists, rows), self._lists(split.weights, rows)
        for history, spans in zip(layout.histories, unpacked.ranges, strict=True):
            bags |= {name: _Ranges(self._tensors[name, "events"], *spans) for name in history.features}
        ones = torch.ones_like(rows)
        lengths = torch.stack([bags[name].lengths if name in bags else ones for name in layout.features], 1)
        places = _starts(lengths)  # Among the ids of all these batches.
        totals = lengths.sum(2).cpu().numpy()
        counts = totals.sum(1).tolist()

        values = single_ids.new_empty(sum(counts))
        values[places[:, [layout.features.index(name) for name in layout.singles]]] = single_ids
        weights = torch.ones_like(values, dtype=torch.float32) if weighted else None
        ages = {name: spec.ages for spec in layout.histories for name in spec.features if spec.is_age(name)}
        for name, (items, starts, sizes) in bags.items():
            total = int(totals[:, (at := layout.features.index(name))].sum())
            owners = torch.repeat_interleave(sizes.flatten(), output_size=total)
            within = torch.arange(total, device=self._device) - _starts(sizes).flatten()[owners]
            targets, found = (
                places[:, at].flatten()[owners] + within,
                items[starts.flatten()[owners] + within],
            )
            if (table := ages.get(name)) is not None:
                # By a tensor: a GPU would multiply by a number's reciprocal, which rounds otherwise.
                seconds = (unpacked.times.flatten()[owners] - found).double() / ones.new_full((), SECOND)
                found = torch.bucketize(seconds.float(), self._tensors[table.name, "edges"]) + 1
            values[targets] = found.to(values.dtype)
            if weights is not None and name in weighted:
                weights[targets] = weighted[name].items[weighted[name].starts.flatten()[owners] + within]

        offsets = torch.nn.functional.pad(lengths.flatten(1).cumsum(1), (1, 0)).to(values.dtype)
        factors = repeat(None) if weights is None else weights.split_with_sizes(counts)
        parts = values.split_with_sizes(counts), offsets, factors, totals.max(1).tolist()
        return list(map(jagged, repeat(layout), *parts))

    def _lists(self, lists: MappedLists | None, rows: Tensor) -> dict[str, _Ranges]:
        if lists is None:
            return {}
        offsets, items, found = self._tensors[lists, "offsets"], self._tensors[lists, "items"], {}
        for at, name in enumerate(lists.features):
            start, end = (
                offsets[rows * len(lists.features) + at + edge] // items.itemsize for edge in (0, 1)
            )
            found[name] = _Ranges(items, start, end - start)
        return found


def _starts(lengths: Tensor) -> Tensor:
    """Of lists that lie end to end."""
    return lengths.flatten().cumsum(0).view_as(lengths) - lengths


def _upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Through pinned pieces, which several threads read from the mapped file."""
    dtype, step = getattr(torch, array.dtype.name), _PIECE_BYTES // array.itemsize
    whole, starts = torch.empty(len(array), dtype=dtype, device=device), range(0, len(array), step)

    def read(start: int) -> Tensor:
        if whole.is_cuda:
            torch.cuda.set_device(whole.device)  # Pinning would otherwise open a context on device 0.
        source = array[start : start + step]
        piece = torch.empty(len(source), dtype=dtype, device="cpu", pin_memory=whole.is_cuda)
        np.copyto(piece.numpy(), source)
        return piece

    for start, piece in zip(starts, map_ahead(read, starts), strict=True):
        whole[start : start + step].copy_(piece, non_blocking=True)
    return whole
