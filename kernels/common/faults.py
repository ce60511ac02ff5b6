"""Reporting bad input from inside a kernel, without killing the CUDA context."""

import triton
import triton.language as tl

from .arguments import BAD_ID_REPORT, BAD_OFFSETS_REPORT

BAD_ID = tl.constexpr(BAD_ID_REPORT)
BAD_OFFSETS = tl.constexpr(BAD_OFFSETS_REPORT)


@triton.jit
def report(flag, mailbox, kind, sender, where, value, end, num_ids):
    """The first program to get here files the report; it stays until the host has read it."""
    if tl.atomic_cas(flag, 0, 1) == 0:
        tl.store(mailbox + 1, sender)
        tl.store(mailbox + 2, where)
        tl.store(mailbox + 3, value)
        tl.store(mailbox + 4, end)
        tl.store(mailbox + 5, num_ids)
        tl.store(mailbox, kind)
