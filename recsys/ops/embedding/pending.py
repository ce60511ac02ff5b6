"""Gradients that backward has recorded for a fused optimizer and that no step has used yet."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from recsys.ops.embedding.gradient import Gradient, join
from recsys.torch_private import never_compiled, version_of

_recording: WeakSet["PendingGradients"] = WeakSet()


@dataclass(eq=False)
class Record:
    gradient: Gradient
    tables: frozenset[int]  # those that it is still pending for
    version: int  # of the output gradient, which is not our copy
    factor: Tensor | None = None  # left by clipping, and by averaging over ranks


class PendingGradients:
    """The records of one set of tables.

    `Module.zero_grad()` only looks at `.grad`, so records are tied to a token in the `.grad` of a stand-in
    parameter. They lapse when the token is removed, or when `set_to_none=False` clears its `requires_grad`.
    """

    def __init__(self) -> None:
        self._records: list[Record] = []
        self._stand_in: Tensor | None = None
        self._token: Tensor | None = None
        self._token_version = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return PendingGradients, ()  # like `.grad`, records are not copied with a module

    def __bool__(self) -> bool:
        self.drop_lapsed()
        return bool(self._records)

    def drop_lapsed(self) -> None:
        if self._records and self._lapsed():
            self._drop_if_really_lapsed()

    def check(self) -> None:
        """Before a step: whether other code has tried to scale the records, or has dropped them."""
        if not self._records:
            return
        if not self._lapsed():
            scaled = version_of(self._token) != self._token_version
        else:
            present = None if self._stand_in is None else self._stand_in.grad
            scaled = present is not None and present is not self._token
            if not scaled:
                warnings.warn(
                    "the model's zero_grad() between backward() and step() dropped the tables' gradients, "
                    "like all others, so this step changes nothing",
                    stacklevel=1,
                )
        if scaled:
            raise RuntimeError(
                "the parameters' .grad was changed by code that cannot reach the gradients of fused tables; "
                "scale the loss instead, or use clip_grad_norm_. If the change is not meant for the tables, "
                "leave out the parameter _pending_gradients. zero_grad() drops this step"
            )

    def _lapsed(self) -> bool:
        stand_in, token = self._stand_in, self._token
        return stand_in is None or token is None or stand_in.grad is not token or not token.requires_grad

    # Dynamo takes `.grad` and the token for two tensors, so under it all records look lapsed.
    @never_compiled
    def _drop_if_really_lapsed(self) -> None:
        if self._lapsed():
            self._records = []

    def add(
        self, tables: Iterable[int], stand_in: Tensor, gradient: Gradient, factor: Tensor | None = None
    ) -> None:
        if stand_in is not self._stand_in or self._lapsed():
            self.drop_lapsed()
            if stand_in.grad is None or not stand_in.grad.requires_grad:
                stand_in.grad = torch.empty_like(stand_in, requires_grad=True)
            if self._stand_in is None:
                _recording.add(self)
            self._stand_in, self._token = stand_in, stand_in.grad
        if not self._records:
            self._token_version = version_of(self._token)
        version = version_of(gradient.output_gradient)
        self._records.append(Record(gradient, frozenset(tables), version, factor))

    def drop(self, tables: Iterable[int]) -> None:
        dropped = frozenset(tables)
        self._records = [
            replace(record, tables=record.tables - dropped)
            for record in self._records
            if not record.tables <= dropped
        ]

    def collect(self, tables: Iterable[int], dtype: torch.dtype) -> list[Record]:
        """Records that hold all that is pending for `tables`, each table in just one. They stay pending."""
        self.drop_lapsed()
        wanted = frozenset(tables)
        sources = [record for record in self._records if not wanted.isdisjoint(record.tables)]
        for record in sources:
            if version_of(record.gradient.output_gradient) != record.version:
                raise RuntimeError(
                    "the gradient of a lookup's output was modified in place between backward() and step(); "
                    "pass backward() a copy, or call zero_grad() to drop it"
                )
        if not sources or (len(sources) == 1 and sources[0].tables <= wanted):
            return sources

        groups: dict[tuple[Record, ...], set[int]] = defaultdict(set)
        for table in sorted(wanted):
            groups[tuple(record for record in sources if table in record.tables)].add(table)
        collected = [_merge(parts, frozenset(group), dtype) for parts, group in groups.items() if parts]
        self.drop(wanted)
        self._records += collected
        return collected


def sparing_records(zero_grad: Callable[..., None], *arguments: Any, **options: Any) -> None:
    """Call an optimizer's `zero_grad` with the tokens of all pending records out of its reach."""
    hidden: list[tuple[Any, Any]] = [
        (pending._stand_in, pending._token)
        for pending in _recording
        if pending._records and not pending._lapsed()
    ]
    for stand_in, _ in hidden:
        stand_in.grad = None
    try:
        zero_grad(*arguments, **options)
    finally:
        for stand_in, token in hidden:
            stand_in.grad = token


def _merge(parts: tuple[Record, ...], tables: frozenset[int], dtype: torch.dtype) -> Record:
    if len(parts) == 1:
        return replace(parts[0], tables=tables)
    gradient = join([part.gradient for part in parts], [part.factor for part in parts], dtype)
    return Record(gradient, tables, version_of(gradient.output_gradient))
