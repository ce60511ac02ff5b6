"""What an embedding table is, apart from where it lives."""

import operator
from collections import Counter
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace

MODES = ("sum", "mean", "max")
# The one-id bags that an unpooled feature adds to each example of a lookup; see `layers/unpooled.py`.
SLOTS = 32
# Of a raw-id table or a cache.
MOST_MAPPED_ROWS = 2**30 - 2**16
LEAST_WAITING_ROOM = 4096


@dataclass(frozen=True)
class TableSpec:
    """One table of a collection.

    Args:
        name: The name of the table's parameter.
        num_embeddings: Rows. Valid ids are `0 <= id < num_embeddings`, unless they are raw.
        embedding_dim: Columns.
        features: The features that look this table up. By default one, named after the table.
        mode: How a bag is pooled: `"sum"`, `"mean"` or `"max"`.
        padding_idx: An id that is left out of its bag. A negative one counts from the end.
        scale_grad_by_freq: Divide a row's gradient by how often its id occurs in the call.
        unpooled: Those of the `features` that give a vector for each id, not for each bag.
        raw_ids: Any int64 is an id, `padding_idx` too, and `num_embeddings` of them can have a row at a time.
        admit_after: A raw id gets its row in the call that brings its occurrences in training to this number.
        cache_rows: Keep the table and its optimizer's state on the host, and this many rows on the device.
    """

    name: str
    _: KW_ONLY
    num_embeddings: int
    embedding_dim: int
    features: Sequence[str] = ()
    mode: str = "sum"
    padding_idx: int | None = None
    scale_grad_by_freq: bool = False
    unpooled: Sequence[str] = ()
    raw_ids: bool = False
    admit_after: int = 1
    cache_rows: int | None = None

    def __post_init__(self) -> None:
        if not is_valid_table_name(self.name):
            raise ValueError(
                f"{self.name!r} cannot name a table's parameter: use a non-empty string with no '.' and no "
                "leading '_', other than 'training'"
            )
        cache = () if self.cache_rows is None else ("cache_rows",)
        for field in ("num_embeddings", "embedding_dim", "admit_after", *cache):
            size = self._integer(field)
            if size < 1:
                raise ValueError(f"table {self.name!r}: {field} must be at least 1, got {size}")
            object.__setattr__(self, field, size)
        if isinstance(self.features, str):
            raise TypeError(
                f"table {self.name!r}: features must be a sequence of names, such as ({self.features!r},)"
            )
        object.__setattr__(self, "features", tuple(self.features) or (self.name,))
        if isinstance(self.unpooled, str) or not set(self.unpooled) <= set(self.features):
            raise ValueError(
                f"table {self.name!r}: unpooled must be a sequence of some of its features {self.features}, "
                f"got {self.unpooled!r}"
            )
        object.__setattr__(self, "unpooled", tuple(name for name in self.features if name in self.unpooled))
        if self.mode not in MODES:
            raise ValueError(f"table {self.name!r}: mode must be one of {MODES}, got {self.mode!r}")
        self._check_mapping()
        if self.padding_idx is not None:
            padding_idx, rows = self._integer("padding_idx"), 2**63 if self.raw_ids else self.num_embeddings
            if not -rows <= padding_idx < rows:
                raise ValueError(
                    f"table {self.name!r}: padding_idx {padding_idx} is outside the range [{-rows}, {rows})"
                )
            object.__setattr__(self, "padding_idx", padding_idx if self.raw_ids else padding_idx % rows)

    def _check_mapping(self) -> None:
        if not isinstance(self.raw_ids, bool):
            raise TypeError(f"table {self.name!r}: raw_ids must be True or False, got {self.raw_ids!r}")
        if self.admit_after > 1 and not self.raw_ids:
            raise ValueError(f"table {self.name!r}: admit_after needs raw_ids=True")
        mapped = {
            "num_embeddings": self.num_embeddings if self.raw_ids else 0,
            "admit_after": self.admit_after,
            "cache_rows": min(self.cache_rows or 0, self.num_embeddings),
        }
        for field, size in mapped.items():
            if size > MOST_MAPPED_ROWS:
                raise ValueError(
                    f"table {self.name!r}: {field} must be at most {MOST_MAPPED_ROWS:,}, got {size:,}"
                )

    @property
    def reserved_rows(self) -> int:
        """Those that no raw id owns: first the cold row, then any for padding."""
        return self.raw_ids * (1 + (self.padding_idx is not None))

    @property
    def waiting_room(self) -> int:
        """How many raw ids can be counted while they have no row."""
        return max(self.num_embeddings, LEAST_WAITING_ROOM) if self.admit_after > 1 else 0

    def as_rows(self) -> "TableSpec":
        """The table whose ids are this one's row numbers: itself, unless its ids are raw."""
        if not self.raw_ids:
            return self
        rows, padding = self.num_embeddings + self.reserved_rows, None if self.padding_idx is None else 1
        # A cache of as many rows as there is room for ids holds the cold row too.
        cache = self.cache_rows and (rows if self.cache_rows >= self.num_embeddings else self.cache_rows)
        return replace(
            self, num_embeddings=rows, padding_idx=padding, raw_ids=False, admit_after=1, cache_rows=cache
        )

    @property
    def pooled_dim(self) -> int:
        """Its columns in a collection's pooled output."""
        return self.embedding_dim * (len(self.features) - len(self.unpooled))

    @property
    def num_slots(self) -> int:
        """Its bags for each example of a lookup: the features that the engine sees."""
        return len(self.features) + (SLOTS - 1) * len(self.unpooled)

    def _integer(self, field: str) -> int:
        value = getattr(self, field)
        try:
            return operator.index(value)
        except TypeError:
            raise TypeError(f"table {self.name!r}: {field} must be an integer, got {value!r}") from None


def is_valid_table_name(name: object) -> bool:
    """Whether `nn.Module` can hold a parameter of this name."""
    return isinstance(name, str) and name not in ("", "training") and "." not in name and name[0] != "_"


def check_specs(specs: Sequence[TableSpec]) -> None:
    """Raise unless `specs` can form one collection."""
    if not specs:
        raise ValueError("a collection needs at least one table")
    for spec in specs:
        if not isinstance(spec, TableSpec):
            raise TypeError(f"a collection is made of TableSpec objects, got {type(spec).__name__}")
    features = [feature for spec in specs for feature in spec.features]
    for kind, names in (("table", [spec.name for spec in specs]), ("feature", features)):
        repeated = [name for name, count in Counter(names).items() if count > 1]
        if repeated:
            raise ValueError(f"{kind} names must be unique, but these repeat: {repeated}")


@dataclass(frozen=True)
class Attended:
    """Features, by their names.

    Attributes:
        name: A list, oldest first.
        query: The one that attends to it, in the same table.
        extras: Lists of the same lengths, with tables of their own, that tell more of each event.
    """

    name: str
    query: str
    extras: Sequence[str] = ()
