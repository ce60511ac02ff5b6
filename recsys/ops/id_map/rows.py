"""What raw-id tables and caches share: moving rows, and keeping those that are in use where they are."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import ref

from torch import Tensor

from recsys.jagged import OffsetsError
from recsys.kernels.common.arguments import MOST_IDS, Bags
from recsys.kernels.id_map.arguments import Found as Found
from recsys.kernels.id_map.arguments import Ids as Ids
from recsys.kernels.id_map.arguments import MapTensors, RowStore
from recsys.ops.backends import id_map_for
from recsys.ops.layout import Layout
from recsys.torch_private import graph_is_kept


class TensorGroup(NamedTuple):
    """Tensors of one kind with a row for each row of their tables: weights, or a moment of one optimizer."""

    tensors: dict[int, Tensor]  # by table of a layout
    fresh: float | None = None  # what a new row holds; None for weights


class MovePlans:
    """Groups of tensors in the form in which a backend moves their rows."""

    def __init__(self) -> None:
        self.groups: Sequence[TensorGroup] = ()
        self._plans: dict[object, Any] = {}

    def __iter__(self) -> Iterator[Any]:
        return iter(self._plans.values())

    def renew(
        self, groups: Sequence[TensorGroup], kinds: Sequence[Mapping[int, RowStore]], entries: MapTensors
    ) -> None:
        """Those that have not moved stay the same objects, because a CUDA graph may hold their addresses."""
        earlier, self._plans = self._plans, {}
        self.groups = groups
        for stores in kinds:
            key = tuple(
                (table, *(part.data_ptr() if isinstance(part, Tensor) else part for part in store))
                for table, store in stores.items()
            )
            self._plans[key] = earlier.get(key) or id_map_for(entries.counters.device).plan_moves(
                stores, entries
            )


@dataclass(eq=False)
class _Claim:
    found: Found
    hook: Any = None  # a weak reference, for as long as backward may come
    recorded: bool = False
    void: bool = False


class _Hook:
    def __init__(self, claim: _Claim) -> None:
        self._claim, claim.hook = claim, ref(self)

    def __call__(self, gradients: object) -> None:
        if self._claim.void:
            raise RuntimeError(
                "a raw-id table was loaded or reset between a call and its backward(), so its rows may "
                "belong to other ids; call it again"
            )
        self._claim.recorded = True
        if not graph_is_kept():
            self._claim.hook = None


class Claims:
    """The calls whose rows must stay where they are, for a backward pass or a step that is still to come."""

    def __init__(self) -> None:
        self._claims: list[_Claim] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Claims, ()

    def add(self, found: Found, node: Any) -> None:
        """`node` is where backward reaches the call."""
        self._claims.append(_Claim(found))
        node.register_prehook(_Hook(self._claims[-1]))

    def void(self) -> None:
        """The rows have new owners, so no earlier call's gradient may reach them."""
        for claim in self._claims:
            claim.void = True
        self._claims = []

    def open(self, has_records: bool) -> list[bool]:
        """Which of them still are. `has_records` says if any gradient of the layer awaits its step."""
        for claim in self._claims:
            claim.recorded &= has_records
        return [
            claim.recorded or (claim.hook is not None and claim.hook() is not None) for claim in self._claims
        ]

    def keep(self, wanted: Sequence[bool]) -> list[Found]:
        """Forget the others."""
        self._claims = [claim for claim, kept in zip(self._claims, wanted, strict=True) if kept]
        return [claim.found for claim in self._claims]


def checked_bags(layout: Layout, bags: Bags) -> Bags:
    """The same bags in contiguous tensors, after the checks that need no look at the values."""
    ids, offsets, per_sample_weights, batch_size, padded = bags
    name, num_ids = layout.tables[0].name, ids.shape[0]
    if max(num_ids, batch_size * layout.num_features) > MOST_IDS:
        raise ValueError(f"table {name!r}: one call takes at most {MOST_IDS} ids or bags; split the batch")
    if batch_size == 0 and num_ids and not padded:
        raise OffsetsError(f"table {name!r}: got {num_ids} ids, but offsets that describe no bag")
    if ids.is_contiguous() and (offsets is None or offsets.is_contiguous()) and per_sample_weights is None:
        return bags
    return Bags(
        ids.contiguous(),
        None if offsets is None else offsets.contiguous(),
        None if per_sample_weights is None else per_sample_weights.contiguous(),
        batch_size,
        padded,
    )
