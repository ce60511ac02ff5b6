"""Turning bad ids and offsets into Python errors, on a GPU without waiting for it.

A kernel that meets bad input masks it, sets its device's flag and writes a report into pinned host
memory. The flag holds back every table update on that device until the host has raised the report.
"""

import atexit
import os
import sys
import time
import traceback
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from recsys.errors import UserError
from recsys.jagged import OffsetsError
from recsys.kernels.common.arguments import (
    BAD_ID_REPORT,
    BAD_TARGET_REPORT,
    NO_ROOM_REPORT,
    REFUSAL_REPORT,
    FaultChannel,
)
from recsys.ops.layout import Layout, Table, layout_from_number

# Stands for the offsets of an unpooled feature that fall, or that span more ids than there is room for.
UNFIT_OFFSET = -(2**31) + 1
# Bounded, because the device may be waiting in a collective for a rank that is gone.
SECONDS_TO_WAIT_AT_EXIT = 10


class RefusedError(RuntimeError):
    def __init__(self) -> None:
        super().__init__(
            "a sharded lookup in a CUDA graph met bad input, or more ids than it has room for, and no table "
            "has been updated since; run that batch eagerly on every rank, and capture the step again"
        )


class NoRoomError(UserError, ValueError, RuntimeError):
    """More distinct ids than a raw-id table or a cache has rows."""


def no_room(name: str, needed: int, room: int, is_cache: bool) -> NoRoomError:
    what, key = (
        ("its cache has", "cache_rows (the trainer's tables.cache_fraction)")
        if is_cache
        else ("it has", "num_embeddings (the trainer's dataset.hash_rows)")
    )
    return NoRoomError(
        f"table {name!r}: this call and those that still await their backward pass or step need "
        f"{needed:,} rows, but {what} room for {room:,}, so no row was changed; "
        f"raise {key}, or use smaller batches"
    )


def bad_id(table: Table, value: int) -> IndexError:
    return IndexError(
        f"table {table.name!r}: id {value} is outside the valid range [0, {table.rows}); "
        'pass out_of_range="ignore" to treat such ids as padding'
    )


def bad_target(query: int, value: int, num_items: int) -> IndexError:
    return IndexError(
        f"softmax_loss: target {value} of query {query} is outside the valid range [0, {num_items})"
    )


def bad_offsets(table: Table, bag: int, start: int, end: int, num_ids: int) -> OffsetsError:
    if UNFIT_OFFSET in (start, end):
        return OffsetsError(
            f"table {table.name!r}: the offsets of an unpooled feature must rise, and span no more ids than "
            "the batch has, nor than its feature_capacity"
        )
    if bag == 0 and start != 0:
        cause = f"the first offset is {start}, not 0"
    elif not (0 <= start <= num_ids and 0 <= end <= num_ids):
        cause = f"offset {end if 0 <= start <= num_ids else start} is outside the valid range [0, {num_ids}]"
    elif start > end:
        cause = f"offsets fall from {start} to {end} at bag {bag}, which gives it a negative length"
    else:
        cause = f"the last offset is {end}, so ids lie past it"
    return OffsetsError(f"table {table.name!r}: {cause}; offsets must rise from 0 to the {num_ids} ids given")


class _Mailbox:
    def __init__(self, device: torch.device) -> None:
        # A first lookup under inference mode must not leave tensors that training cannot reset.
        with torch.inference_mode(False):
            self.flag = torch.zeros((), dtype=torch.int32, device=device)
            self.memory = torch.zeros(6, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
        self.report = self.memory.numpy()
        atexit.register(_raise_at_exit, device, os.getpid())


_mailboxes: dict[torch.device, _Mailbox] = {}


def _mailbox(device: torch.device) -> _Mailbox:
    if device not in _mailboxes:
        indexed = torch.empty(0, device=device).device
        _mailboxes[device] = _mailboxes.get(indexed) or _Mailbox(indexed)
        _mailboxes[indexed] = _mailboxes[device]
    return _mailboxes[device]


def fault_flag(device: torch.device | str) -> Tensor:
    """An int32 scalar on `device` that is non-zero from a bad lookup until its error is raised."""
    return _mailbox(torch.device(device)).flag


def fault_channel(layout: Layout, device: torch.device) -> FaultChannel:
    mailbox = _mailbox(device)
    return FaultChannel(mailbox.flag, mailbox.memory, layout.number, layout.out_of_range == "error")


def report_channel(device: torch.device) -> tuple[Tensor, Tensor]:
    """The flag and the mailbox, for a kernel whose report is about no table."""
    return _mailbox(device).flag, _mailbox(device).memory


def refuse(device: torch.device) -> None:
    """Report a refusal from the host. The next replay of a sharded lookup passes it on to all ranks."""
    _mailbox(device).flag.fill_(1)
    _mailbox(device).report[0] = REFUSAL_REPORT


def raise_reported(device: torch.device, *, wait: bool = False) -> None:
    """Raise the report that has arrived from `device`, if any. `wait` lets its queued work finish first."""
    mailbox = _mailboxes.get(device)
    if mailbox is None or not (wait or mailbox.report[0]):
        return
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    _raise_from(mailbox)


def raise_before_reading(device: torch.device) -> None:
    """Tables that are read or saved lack every update since a bad lookup. A graph cannot wait to find out."""
    if torch.compiler.is_compiling() or device not in _mailboxes:
        return
    if device.type != "cuda" or not torch.cuda.is_current_stream_capturing():
        raise_reported(device, wait=True)


def _raise_at_exit(device: torch.device, owner: int) -> None:
    if os.getpid() != owner:
        return
    deadline = time.monotonic() + SECONDS_TO_WAIT_AT_EXIT
    with suppress(RuntimeError):  # CUDA has failed, and has said so.
        while device.type == "cuda" and time.monotonic() < deadline:
            if torch.cuda.current_stream(device).query():
                break
            time.sleep(0.01)
    try:
        _raise_from(_mailboxes[device])
    except Exception as error:
        error.add_note("This came from one of the last lookups. No table has been updated since.")
        traceback.print_exception(error)
        sys.stderr = _FailingAtExit(sys.stderr)


class _FailingAtExit:
    """An exit handler's exception leaves the status at 0, and `os._exit` would lose what is still buffered.

    Python does exit with 120 if its last flush of a standard stream fails.
    """

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def flush(self) -> None:
        self._stream.flush()
        if sys.is_finalizing():
            raise OSError


def _raise_from(mailbox: _Mailbox) -> None:
    kind, sender, where, value, end, num_ids = mailbox.report.tolist()
    if not kind:
        return
    mailbox.report[:] = 0
    mailbox.flag.zero_()
    if kind == REFUSAL_REPORT:
        raise RefusedError
    if kind == BAD_TARGET_REPORT:
        raise bad_target(where, value, end)
    layout = layout_from_number(sender)
    if kind == NO_ROOM_REPORT:
        raise no_room("deleted" if layout is None else layout.tables[where].name, value, end, bool(num_ids))
    if layout is None:
        error, what = (IndexError, "id") if kind == BAD_ID_REPORT else (OffsetsError, "offset")
        raise error(f"a layer that has since been deleted met the bad {what} {value}")
    tables = layout.feature_tables
    if kind == BAD_ID_REPORT:
        raise bad_id(tables[where], value)
    # For bad offsets, the kernel packs the feature above the bag.
    raise bad_offsets(tables[where >> 32], where & 0xFFFFFFFF, value, end, num_ids)
