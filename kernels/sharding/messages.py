"""The message in which a rank sends a call's ids to the others. Importing this needs no Triton.

It has a part for each rank: a header, then a section for each kind of sharding. The room in a section is
agreed beforehand, so no rank waits to learn a size.

    WHOLE, COLUMNS, REPLICAS    the offsets of the features that the rank serves, then their ids
    ROWS                        for each request its first id, its vector's place and its table; then the ids

A request asks a row shard for one vector: the sum of a bag's ids that lie there, or one row for several bags.
Vectors lie end to end, and their places are counted in units: the greatest common divisor of the dims.
"""

from typing import NamedTuple

from torch import Tensor

# The words of a header. The first six count what the part holds: ids, and for row shards requests and units.
WHOLE, COLUMNS, REPLICAS, ROWS, REQUESTS, UNITS, BAD, FULL, EXAMPLES, TRAINED, WEIGHTED, IDS = range(12)
COUNTS, HEADER = 6, 12
# Further columns of a frame, which has the room for each count, and the sender's EXAMPLES.
FIRST_UNIT, PART, SECTIONS = 9, 10, 11
# Further columns of the headers. The last two are in the first row only.
FIRST_SERVED, REFUSED, REQUESTED = 12, 13, 14
WIDTH = 16  # of a frame and of the headers

# In `RequestMap.places`: an id that is part of an earlier id's request, and one that is in no request.
FOLLOWS, UNUSED = -1, -2
# Equal ids share a request within stretches of this many, so that no sum in backward is long.
MOST_SHARERS = 32


class Message(NamedTuple):
    words: Tensor
    frame: Tensor  # int64 [ranks, WIDTH]: where each part and section starts, and how much it can hold
    headers: Tensor  # int64 [ranks, WIDTH]: the header of each part
    origins: Tensor | None = None  # like words: the position in the batch that each id came from


class Source(NamedTuple):
    """What the rank that sends a feature's ids knows of it."""

    rows: int
    padding: int  # -1 for none
    dim: int
    column: int  # in the output
    mode: int
    block: int  # rows in the tallest row shard; 0 under any other sharding
    interleaved: int
    shareable: int  # whether equal ids may share a request
    table: int  # among the row shards
    first_key: int


class BlockMaps(NamedTuple):
    """For a kind of sharding whose vectors return from each rank as one `[batch, width]` block."""

    kind: int
    slots: Tensor  # for each feature at each rank: the feature, the rank, that rank's first and last slot
    groups: Tensor  # for each `align` columns: earlier blocks' widths, own width, place in block and output
    align: int


class RowMaps(NamedTuple):
    """For row shards. Ids are sorted by a key: their rank times `span`, plus their feature's `first_key`."""

    sources: Tensor  # [features, fields of Source]
    members: Tensor  # the features that are sharded by row
    rank_keys: Tensor  # [ranks + 1]: the first key of each, in the keys' type
    span: int
    dims: tuple[int, ...]  # of the members
    unit: int
    align: int
    has_mean: bool
    has_max: bool


class RequestMap(NamedTuple):
    """What a rank remembers of the requests that it has sent."""

    places: Tensor  # per id: where its vector will be
    bags: Tensor  # per id
    order: Tensor  # the positions of the ids, request by request
    firsts: Tensor  # per request, and one more: where it starts in `order`


def shared_requests(num_ids: float, distinct: float) -> float:
    """About how many requests a feature's ids take if equal ones share theirs."""
    return distinct + (num_ids - distinct) / MOST_SHARERS
