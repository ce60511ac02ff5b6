"""Sending a call's ids to the ranks that serve them: at once, ahead of time, or inside a CUDA graph."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

import recsys.kernels.sharding.messages as m
from recsys.distributed.capacities import Capacities, Headers
from recsys.distributed.placement import Placement
from recsys.distributed.ranks import INPUT_ERRORS, Ranks
from recsys.distributed.routes import Routes
from recsys.kernels.common.arguments import Bags, FaultChannel
from recsys.kernels.sharding.messages import Message
from recsys.layers.lanes import Parcel, lanes_of
from recsys.layers.recordings import Recordings
from recsys.ops.backends import is_on_kernels, routing_for
from recsys.ops.embedding.torch_pooling import check_bags
from recsys.ops.faults import RefusedError, fault_channel, raise_reported
from recsys.ops.id_map.rows import checked_bags
from recsys.ops.layout import Layout
from recsys.torch_private import version_of

# The next batch is prefetched while the present one may still be waiting for its call.
MOST_PREFETCHED = 2


class Order(NamedTuple):
    """What a call wants sent."""

    arguments: tuple[Any, ...]  # the call's tensors, or whatever it was given in their place
    read: Callable[[], Bags]  # may raise on one rank alone
    device: torch.device
    trained: int  # tables

    def signature(self) -> list[object]:
        """Changes when an argument is replaced, or changed in place."""
        counted = [at for at in self.arguments if isinstance(at, Tensor) and not at.is_inference()]
        return [*map(id, self.arguments), *map(version_of, counted), self.device]


class _Shipment(NamedTuple):
    order: Order  # which keeps the arguments, and so their ids, alive
    parcel: Parcel
    error: Exception | None
    books: Tensor  # on the host, once the event has passed
    done: torch.Event | None


class Courier:
    """Every rank must make the same calls in the same order. `layout` is that of the whole tables."""

    def __init__(self, layout: Layout, placements: Sequence[Placement], ranks: Ranks) -> None:
        self._layout, self._placements, self.ranks = layout, placements, ranks
        self.routes = Routes(placements, ranks.rank)
        self.lanes = lanes_of(placements, self.routes, ranks)
        self._capacities = Capacities(self.routes)
        self._prefetched: list[tuple[list[object], _Shipment]] = []
        self._streams: dict[torch.device, tuple[torch.Stream, Recordings]] = {}
        # A graph holds the addresses of its frames, and nothing tells when it is freed.
        self._captured: list[tuple[Capacities, torch.cuda.Event]] = []

    def __deepcopy__(self, memo: Any) -> "Courier":
        copy = Courier(self._layout, self._placements, self.ranks)
        for lane, own in zip(copy.lanes, self.lanes, strict=True):
            lane.tables.cache = deepcopy(own.tables.cache, memo)
        return copy

    def prefetch(self, order: Order) -> None:
        device = order.device
        if device.type != "cuda":
            shipment = self._ship(order)
        elif torch.cuda.is_current_stream_capturing():
            return
        else:
            if device not in self._streams:
                self._streams[device] = torch.Stream(device), Recordings()
            stream, recordings = self._streams[device]
            # This also makes the stream's memory safe to reuse, which the main stream has been reading.
            stream.wait_stream(torch.accelerator.current_stream(device.index))
            with stream:
                shipment = self._ship_by_graph(order, stream, recordings)
        self._prefetched.append((order.signature(), shipment))
        if len(self._prefetched) > MOST_PREFETCHED and (done := self._prefetched.pop(0)[1].done):
            done.synchronize()

    def upcoming(self) -> Parcel | None:
        """The oldest prefetched parcel that has not been given here before, ready for the current stream.

        It may be one that is refused, whose ids mean nothing.
        """
        for _, (_, parcel, _, _, done) in self._prefetched:
            if not parcel.is_announced:
                parcel.is_announced = True
                if done is not None:
                    torch.accelerator.current_stream(parcel.sources.device.index).wait_event(done)
                return parcel
        return None

    def deliver(self, order: Order) -> Parcel:
        """If a rank's input is bad, all raise its error. In a CUDA graph they report a refusal instead."""
        if order.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return self._capture(order)
        shipment = self._claim(order) or self._ship(order)
        while True:
            if shipment.done is not None:
                shipment.done.synchronize()
            sent, headers = (list(zip(*books, strict=True)) for books in shipment.books.tolist())
            parcel, refused = shipment.parcel, headers[m.REFUSED][0]
            self._raise_faults(shipment, headers)
            if refused or self._capacities.are_excessive(headers):
                self._capacities = self._capacities.fitted_to(headers, self.ranks, order.device)
            if not refused:
                parcel.books, parcel.weighted = (sent, headers), max(headers[m.WEIGHTED])
                return parcel
            shipment = self._ship(order)

    def was_refused(self, device: torch.device) -> bool:
        """Whether a replayed call was. Waits until the graphs that are running have exchanged their ids."""
        for _, exchanged in self._captured:
            exchanged.synchronize()
        try:
            raise_reported(device)
        except RefusedError:
            return True
        return False

    def _claim(self, order: Order) -> _Shipment | None:
        signature = order.signature() if self._prefetched else None
        found = next((at for at, (other, _) in enumerate(self._prefetched) if other == signature), None)
        return None if found is None else self._prefetched.pop(found)[1]

    def _read(self, order: Order) -> Bags:
        """The call's bags, with all their offsets."""
        bags = checked_bags(self._layout, order.read())
        if bags.ids.device != order.device:
            name = self._layout.tables[0].name
            raise ValueError(f"table {name!r} is on {order.device}, but the ids are on {bags.ids.device}")
        num_ids, num_bags = bags.ids.shape[0], bags.batch_size * self._layout.num_features
        if bags.offsets is None or num_bags == 0:
            offsets = torch.arange(num_bags + 1, dtype=torch.int32, device=order.device)
            size = num_ids // max(num_bags, 1)
            return bags._replace(
                ids=bags.ids[: size * num_bags], offsets=offsets if size == 1 else offsets * size
            )
        if bags.offsets.shape[0] == num_bags:
            return bags._replace(offsets=F.pad(bags.offsets, (0, 1), value=num_ids))
        return bags

    def _try_reading(self, order: Order) -> tuple[Bags, Exception | None]:
        try:
            return self._read(order), None
        except INPUT_ERRORS as error:
            nothing = torch.zeros(1, dtype=torch.int32, device=order.device)
            return Bags(nothing[:0], nothing, None, 0), error

    def _ship_by_graph(self, order: Order, stream: torch.Stream, recordings: Recordings) -> _Shipment:
        """Or in the ordinary way, where no graph serves. `stream` is the current one."""
        bags, error = read = self._try_reading(order)
        ids, offsets = bags.ids, cast(Tensor, bags.offsets)
        form = (ids.shape, ids.dtype, offsets.dtype, bags.batch_size, bags.padded, _weighted(bags))
        shape = (*form, order.trained, self._capacities)
        # PyTorch's backend waits for the device, which a graph cannot.
        is_fit = error is None and is_on_kernels(order.device)
        if not is_fit or (recording := recordings.free_one(shape)) is None:
            return self._ship(order, read)
        if recording.shape != shape:
            recording.record(shape, bags, partial(self._pack, trained=order.trained), self._unpack)
        parcel = recording.replay(bags, self.ranks.exchange)
        return _Shipment(order, parcel, None, recording.books, stream.record_event())

    def _ship(self, order: Order, read: tuple[Bags, Exception | None] | None = None) -> _Shipment:
        bags, error = read or self._try_reading(order)
        parcel = self._send(self._pack(bags, order.trained, bad=error is not None))
        books, done = parcel.both_books.to("cpu", non_blocking=order.device.type == "cuda"), None
        if order.device.type == "cuda":
            done = torch.accelerator.current_stream(order.device.index).record_event()
        return _Shipment(order, parcel, error, books, done)

    def _capture(self, order: Order) -> Parcel:
        bags = self._read(order)
        if self._is_unfit(bags):
            raise RuntimeError(
                "a sharded lookup is captured with the room that its last eager call made; "
                "first call it eagerly on every rank, with a batch of this size and kind"
            )
        parcel = self._send(self._pack(bags, order.trained, fixed=True))
        self._captured.append((self._capacities, torch.cuda.Event(external=True)))
        self._captured[-1][1].record()
        return parcel

    def _is_unfit(self, bags: Bags) -> bool:
        capacities = self._capacities
        return (
            bags.batch_size != capacities.batch_sizes[self.ranks.rank]
            or _weighted(bags) > capacities.weighted
        )

    def _send(self, parcel: Parcel) -> Parcel:
        """Like packing, this does not wait for the device."""
        self._unpack(parcel, self.ranks.exchange(parcel.sent.words, *parcel.capacities.sizes))
        return parcel

    def _pack(self, bags: Bags, trained: int, *, bad: bool = False, fixed: bool = False) -> Parcel:
        device, capacities = bags.ids.device, self._capacities
        routing, (outgoing, _) = routing_for(device), capacities.frames(device)
        parcel = Parcel(bags, capacities, self.routes, routing, fixed)
        parcel.both_books = outgoing.new_zeros((2, *outgoing.shape))
        words, origins = outgoing.new_empty(sum(capacities.sizes[0]), dtype=self.routes.id_dtype), None
        if bags.per_sample_weights is not None:
            origins = torch.full_like(words, bags.per_sample_weights.shape[0], dtype=torch.int32)
        parcel.sent = sent = Message(words, outgoing, parcel.both_books[0], origins)
        if bad:
            sent.headers[0, m.BAD] = 1
        routing.check(parcel.sources, bags, sent.headers, self._layout.out_of_range == "error")
        for lane in self.lanes:
            lane.pack(parcel)
        facts = (bags.batch_size, trained, _weighted(bags), bags.ids.shape[0])
        routing.write_headers(sent, self._faults(parcel), self._is_unfit(bags), *facts)
        return parcel

    def _unpack(self, parcel: Parcel, words: Tensor) -> None:
        parcel.received = Message(words, parcel.capacities.frames(words.device)[1], parcel.both_books[1])
        parcel.routing.read_headers(parcel.received, parcel.sent.headers, self._faults(parcel))
        for lane in self.lanes:
            lane.unpack(parcel)

    def _faults(self, parcel: Parcel) -> FaultChannel | None:
        line = fault_channel(
            self._layout, parcel.sources.device
        )  # made by an eager call, as a capture cannot
        return line if parcel.fixed else None

    def _raise_faults(self, shipment: _Shipment, headers: Headers) -> None:
        raise_reported(shipment.order.device)
        if any(bad := headers[m.BAD]):
            rank, error = bad.index(1), None
            if rank == self.ranks.rank:
                error = shipment.error or _fault_in(self._layout, shipment.parcel.bags)
            self.ranks.raise_from(rank, error, shipment.order.device)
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
