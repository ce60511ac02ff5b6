"""The all-to-all that sends a call's ids to their shards: at once, ahead of time, or in a CUDA graph."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

import recsys.kernels.sharding.messages as m
from recsys.distributed.placement import Placement
from recsys.distributed.ranks import INPUT_ERRORS, Ranks
from recsys.kernels.common.arguments import Bags, FaultChannel
from recsys.kernels.sharding.messages import Message
from recsys.layers.base import Trained
from recsys.layers.sharded.capacities import Capacities, Headers
from recsys.layers.sharded.exchanges import BlockExchange, RoutedIds, RowExchange
from recsys.layers.sharded.prefetch_graphs import PrefetchGraphs
from recsys.layers.sharded.routes import Routes
from recsys.ops.backends import is_on_kernels, routing_for
from recsys.ops.embedding.torch_pooling import check_bags
from recsys.ops.faults import RefusedError, fault_channel, raise_reported
from recsys.ops.id_map.rows import checked_bags
from recsys.ops.layout import Layout
from recsys.torch_private import version_of

# The next batch is prefetched while the present one may still be waiting for its call.
MOST_PREFETCHED = 2


class LookupInput(NamedTuple):
    """A call's arguments, before they have been checked."""

    arguments: tuple[Any, ...]  # with the tensors of any batch among them
    read: Callable[[], Bags]  # may raise on one rank alone
    device: torch.device
    trained: Trained

    @property
    def num_trained(self) -> int:
        return sum(map(len, self.trained))  # type: ignore[arg-type]

    def signature(self) -> list[object]:
        """Changes when an argument is replaced, or changed in place."""
        counted = [at for at in self.arguments if isinstance(at, Tensor) and not at.is_inference()]
        return [*map(id, self.arguments), *map(version_of, counted), self.device]


class _Transfer(NamedTuple):
    """Ids that have been sent, and may still be on their way."""

    input: LookupInput  # which keeps the arguments, and so their ids, alive
    routed: RoutedIds
    error: Exception | None
    headers: Tensor  # of both messages; on the host, once the event has passed
    done: torch.Event | None


class IdRouter:
    """Every rank must make the same calls in the same order. `layout` is that of the whole tables."""

    def __init__(self, layout: Layout, placements: Sequence[Placement], ranks: Ranks) -> None:
        self._layout, self.ranks, self.routes = layout, ranks, Routes(placements, ranks.rank)
        self.exchanges = [
            (RowExchange if kind == m.ROWS else BlockExchange)(kind, placements, self.routes, ranks)
            for kind in self.routes.served
        ]
        self._capacities = Capacities(self.routes)
        self._prefetched: list[tuple[list[object], _Transfer]] = []
        self._streams: dict[torch.device, tuple[torch.Stream, PrefetchGraphs]] = {}
        # A graph holds the addresses of its frames, and nothing tells when it is freed.
        self._captured: list[tuple[Capacities, torch.cuda.Event]] = []

    def __getstate__(self) -> dict[str, Any]:
        """A copy has made no call yet."""
        unused = {"_capacities": Capacities(self.routes), "_prefetched": [], "_streams": {}, "_captured": []}
        return self.__dict__ | unused

    def prefetch(self, input: LookupInput) -> None:
        device = input.device
        if device.type != "cuda":
            transfer = self._start(input)
        elif torch.cuda.is_current_stream_capturing():
            return
        else:
            if device not in self._streams:
                self._streams[device] = torch.Stream(device), PrefetchGraphs()
            stream, graphs = self._streams[device]
            # This also makes the stream's memory safe to reuse, which the main stream has been reading.
            stream.wait_stream(torch.accelerator.current_stream(device.index))
            with stream:
                transfer = self._start_by_graph(input, stream, graphs)
        self._prefetched.append((input.signature(), transfer))
        if len(self._prefetched) > MOST_PREFETCHED and (done := self._prefetched.pop(0)[1].done):
            done.synchronize()

    def upcoming(self) -> RoutedIds | None:
        """The oldest prefetched ids that this has not returned before, ready for the current stream.

        Their call may yet be refused, and then they mean nothing.
        """
        for _, (_, routed, _, _, done) in self._prefetched:
            if not routed.is_prefetching_rows:
                routed.is_prefetching_rows = True
                if done is not None:
                    torch.accelerator.current_stream(routed.sources.device.index).wait_event(done)
                return routed
        return None

    def route(self, input: LookupInput) -> RoutedIds:
        """If a rank's input is bad, all raise its error. In a CUDA graph they report a refusal instead."""
        if input.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return self._capture(input)
        transfer = self._take_prefetched(input) or self._start(input)
        while True:
            if transfer.done is not None:
                transfer.done.synchronize()
            sent, headers = (list(zip(*rows, strict=True)) for rows in transfer.headers.tolist())
            routed, refused = transfer.routed, headers[m.REFUSED][0]
            self._raise_faults(transfer, headers)
            if refused or self._capacities.are_excessive(headers):
                self._capacities = self._capacities.fitted_to(headers, self.ranks, input.device)
            if not refused:
                routed.host_headers, routed.weighted = (sent, headers), max(headers[m.WEIGHTED])
                return routed
            transfer = self._start(input)

    def was_refused(self, device: torch.device) -> bool:
        """Whether a replayed call was. Waits until the graphs that are running have exchanged their ids."""
        for _, exchanged in self._captured:
            exchanged.synchronize()
        try:
            raise_reported(device)
        except RefusedError:
            return True
        return False

    def _take_prefetched(self, input: LookupInput) -> _Transfer | None:
        signature = input.signature() if self._prefetched else None
        found = next((at for at, (other, _) in enumerate(self._prefetched) if other == signature), None)
        return None if found is None else self._prefetched.pop(found)[1]

    def _read(self, input: LookupInput) -> Bags:
        """The call's bags, with all their offsets."""
        bags = checked_bags(self._layout, input.read())
        if bags.ids.device != input.device:
            name = self._layout.tables[0].name
            raise ValueError(f"table {name!r} is on {input.device}, but the ids are on {bags.ids.device}")
        num_ids, num_bags = bags.ids.shape[0], bags.batch_size * self._layout.num_features
        if bags.offsets is None or num_bags == 0:
            offsets = torch.arange(num_bags + 1, dtype=torch.int32, device=input.device)
            size = num_ids // max(num_bags, 1)
            return bags._replace(
                ids=bags.ids[: size * num_bags], offsets=offsets if size == 1 else offsets * size
            )
        if bags.offsets.shape[0] == num_bags:
            return bags._replace(offsets=F.pad(bags.offsets, (0, 1), value=num_ids))
        return bags

    def _try_reading(self, input: LookupInput) -> tuple[Bags, Exception | None]:
        try:
            return self._read(input), None
        except INPUT_ERRORS as error:
            nothing = torch.zeros(1, dtype=torch.int32, device=input.device)
            return Bags(nothing[:0], nothing, None, 0), error

    def _start_by_graph(self, input: LookupInput, stream: torch.Stream, graphs: PrefetchGraphs) -> _Transfer:
        """Or in the ordinary way, where no graph serves. `stream` is the current one."""
        bags, error = read = self._try_reading(input)
        ids, offsets = bags.ids, cast(Tensor, bags.offsets)
        form = (ids.shape, ids.dtype, offsets.dtype, bags.batch_size, bags.padded, _weighted(bags))
        shape = (*form, input.num_trained, self._capacities)
        # PyTorch's backend waits for the device, which a graph cannot.
        is_fit = error is None and is_on_kernels(input.device)
        if not is_fit or (graphed := graphs.free_one(shape)) is None:
            return self._start(input, read)
        if graphed.shape != shape:
            graphed.capture(shape, bags, partial(self._pack, trained=input.num_trained), self._unpack)
        routed = graphed.replay(bags, self.ranks.all_to_all)
        return _Transfer(input, routed, None, graphed.headers, stream.record_event())

    def _start(self, input: LookupInput, read: tuple[Bags, Exception | None] | None = None) -> _Transfer:
        bags, error = read or self._try_reading(input)
        routed = self._send(self._pack(bags, input.num_trained, bad=error is not None))
        headers, done = routed.device_headers.to("cpu", non_blocking=input.device.type == "cuda"), None
        if input.device.type == "cuda":
            done = torch.accelerator.current_stream(input.device.index).record_event()
        return _Transfer(input, routed, error, headers, done)

    def _capture(self, input: LookupInput) -> RoutedIds:
        bags = self._read(input)
        if self._is_unfit(bags):
            raise RuntimeError(
                "a sharded lookup is captured with the room that its last eager call made; "
                "first call it eagerly on every rank, with a batch of this size and kind"
            )
        routed = self._send(self._pack(bags, input.num_trained, is_captured=True))
        self._captured.append((self._capacities, torch.cuda.Event(external=True)))
        self._captured[-1][1].record()
        return routed

    def _is_unfit(self, bags: Bags) -> bool:
        capacities = self._capacities
        return (
            bags.batch_size != capacities.batch_sizes[self.ranks.rank]
            or _weighted(bags) > capacities.weighted
        )

    def _send(self, routed: RoutedIds) -> RoutedIds:
        """Like packing, this does not wait for the device."""
        self._unpack(routed, self.ranks.all_to_all(routed.sent.words, *routed.capacities.sizes))
        return routed

    def _pack(self, bags: Bags, trained: int, *, bad: bool = False, is_captured: bool = False) -> RoutedIds:
        device, capacities = bags.ids.device, self._capacities
        routing, (outgoing, _) = routing_for(device), capacities.frames(device)
        routed = RoutedIds(bags, capacities, self.routes, routing, is_captured)
        routed.device_headers = outgoing.new_zeros((2, *outgoing.shape))
        words, origins = outgoing.new_empty(sum(capacities.sizes[0]), dtype=self.routes.id_dtype), None
        if bags.per_sample_weights is not None:
            origins = torch.full_like(words, bags.per_sample_weights.shape[0], dtype=torch.int32)
        routed.sent = sent = Message(words, outgoing, routed.device_headers[0], origins)
        if bad:
            sent.headers[0, m.BAD] = 1
        routing.check(routed.sources, bags, sent.headers, self._layout.out_of_range == "error")
        for exchange in self.exchanges:
            exchange.pack(routed)
        facts = (bags.batch_size, trained, _weighted(bags), bags.ids.shape[0])
        routing.write_headers(sent, self._faults(routed), self._is_unfit(bags), *facts)
        return routed

    def _unpack(self, routed: RoutedIds, words: Tensor) -> None:
        routed.received = Message(words, routed.capacities.frames(words.device)[1], routed.device_headers[1])
        routed.routing.read_headers(routed.received, routed.sent.headers, self._faults(routed))
        for exchange in self.exchanges:
            exchange.unpack(routed)

    def _faults(self, routed: RoutedIds) -> FaultChannel | None:
        # An eager call must make it too, since a capture cannot.
        channel = fault_channel(self._layout, routed.sources.device)
        return channel if routed.is_captured else None

    def _raise_faults(self, transfer: _Transfer, headers: Headers) -> None:
        raise_reported(transfer.input.device)
        if any(bad := headers[m.BAD]):
            rank, error = bad.index(1), None
            if rank == self.ranks.rank:
                error = transfer.error or _fault_in(self._layout, transfer.routed.bags)
            self.ranks.raise_from(rank, error, transfer.input.device)
        if len(set(trained := list(headers[m.TRAINED]))) > 1:
            raise RuntimeError(
                f"the ranks train {trained} tables in this call, so backward would hang; "
                "freeze the same tables, and use no_grad(), on all ranks or on none"
            )


def _weighted(bags: Bags) -> int:
    return 0 if bags.per_sample_weights is None else 1 + bags.per_sample_weights.requires_grad


def _fault_in(layout: Layout, bags: Bags) -> Exception:
    """The error that an unsharded lookup gives for these bags."""
    try:
        check_bags(layout, bags)
    except INPUT_ERRORS as error:
        return error
    raise AssertionError("the ids were flagged as faulty, but all are in range")
