"""Raw rows in the one form that fitting and encoding take, so that text is worked on once."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys.config.columns import MAX_BAG_IDS
from recsys.data.arrays import (
    MISSING_HASH,
    bag_lengths,
    bags_of_kept,
    hash_text,
    is_blank,
    is_coded_text,
    is_list,
    kept_lengths,
    make_vectors,
    null_where,
    plain,
    text_bytes,
)
from recsys.data.errors import BadValueError, DataError
from recsys.data.parse.times import read_times
from recsys.data.parse.values import (
    read_ids,
    read_labels,
    read_numbers,
    read_weights,
    refuse,
)
from recsys.data.schema import History, Rate, Schema, listed

# Parsed columns that no raw one can be named like, as those names are trimmed.
WEIGHT, TIME = " weight", " time"
_LONG_ID_BYTES = 256
_OLDEST_AGE = 1e9  # In seconds. Larger numbers are times since 1970.
_MOST_CLOCK_SKEW = 60  # An event may seem so many seconds later than its row.
_PRINTED_LISTS = {
    r"(?s)^\s*(?:array|tensor|DenseVector)\(\[(.*)\](?:,\s+\w+=[^()]*)?\)\s*$": r"[\1]",
    r"^\s*(?:ARRAY\[(.*)\]|\{(.*)\}|set\(\))\s*$": r"[\1\2]",
    r"^\s*(?:c|List|Vector|ArraySeq|ArrayBuffer|WrappedArray)\((.*)\)\s*$": r"[\1]",
    r"^\s*\((?:([^()]*),|([^()]*,[^()]*))?\)\s*$": r"[\1\2]",  # Not "(no genres listed)".
    r"np\.\w+\(([^()]*)\)": r"\1",
}


def parse_rows(rows: pa.Table, schema: Schema) -> pa.Table:
    """Labels and numbers become float32, ids their uint64 hashes, bags lists of those, and the time int64.

    `rows` has the schema's own column names. It has all outcomes or none, and any optional columns.
    """
    columns = dict(zip(rows.column_names, rows.columns, strict=True))
    ids = (*schema.categorical, *schema.keys)
    raw = {name: plain(columns[name]) for name in columns.keys() - ids}
    parsed: dict[str, np.ndarray | pa.Array] = {}
    if schema.label in raw:
        parsed |= {name: read_labels(raw[name], name, schema) for name in schema.targets}
        if schema.weight is not None:
            parsed[WEIGHT] = read_weights(plain(columns[schema.weight]), schema.weight)
        for name in (
            history.where
            for history in schema.histories
            if history.where and history.where not in schema.targets
        ):
            parsed[where_column(name)] = read_numbers(plain(columns[name]), name)
    if schema.time is not None:
        parsed[TIME] = read_times(plain(columns[schema.time]), schema)
    for name in filter(raw.__contains__, schema.dense):
        try:
            parsed[name] = read_numbers(
                raw[name], name, whole=schema.criteo and raw[name].type == pa.string()
            )
        except BadValueError as error:
            remedy = "; if it holds ids, train with it in dataset.categorical or dataset.lists"
            raise BadValueError(error.row, error.cause + ("" if schema.criteo else remedy)) from None
    for name in filter(columns.__contains__, ids):
        parsed[name] = _hash_column(columns[name], name, schema)
    for pair in schema.list_weights.items():
        if (pair[0] in raw) != (pair[1] in raw):
            raise DataError(
                f"columns {listed(pair)} must be given together, or both be left to the side table"
            )
    for name in filter(raw.__contains__, schema.lists):
        parsed[name], bag_weights = _read_bags(raw, name, schema)
        if bag_weights is not None:
            parsed[weights_column(name)] = bag_weights
    for name in filter(raw.__contains__, schema.vectors):
        parsed[name] = _read_vectors(raw[name], name, schema)
    for history in schema.histories:
        parsed |= _read_history(raw, history, schema)
    for name in filter(raw.__contains__, schema.rate_values):
        parsed[name] = read_numbers(raw[name], name)
    return pa.table(parsed)


def without_unused_label(rows: pa.Table, schema: Schema, *, wanted: bool | None = None) -> pa.Table:
    """`rows` with all of the outcomes, or none. Rows to be scored may have a `label` with nothing in it.

    Args:
        wanted: With True, rows that have a label must have the other outcomes. None takes them if they do.
    """
    found = [name for name in schema.outcomes if name in rows.column_names]
    if wanted is False or schema.targets.keys().isdisjoint(found):
        return rows.drop_columns(found) if found else rows
    absent = [name for name in schema.outcomes if name not in found]
    if absent and wanted:
        raise DataError(f"scoring these rows as the run's own were scored also needs {listed(absent)}")
    is_unlabelled = absent or (not schema.labels and is_blank(plain(rows[schema.label])))
    return rows.drop_columns(found) if is_unlabelled else rows


def without_timelines(rows: pa.Table, timelines: Iterable[History | Rate]) -> pa.Table:
    """For rows that get these histories and rates from the log, whatever they bring."""
    found = {name for timeline in timelines if timeline.name for name in timeline.columns} & {
        *rows.column_names
    }
    return rows.drop_columns(found) if found else rows


def brought_column(name: str) -> str:
    """Where parsed rows say whether they bring a history. One that is missing is the stored one."""
    return f" {name} given"


def where_column(name: str) -> str:
    """Where parsed rows keep a history's condition, if that is no label."""
    return f" where {name}"


def weights_column(name: str) -> str:
    """Where parsed rows keep a list's weights."""
    return f" {name} weights"


def _hash_column(column: pa.ChunkedArray, name: str, schema: Schema) -> np.ndarray:
    """Where a file spells each id once, in a dictionary, it is hashed once."""
    chunks = column.chunks
    if not is_coded_text(column.type) or not 0 < sum(len(chunk.dictionary) for chunk in chunks) <= len(
        column
    ):
        return _hash_ids(plain(column), name, schema)
    try:
        hashes = _hash_ids(plain(pa.concat_arrays([chunk.dictionary for chunk in chunks])), name, schema)
    except BadValueError:  # It must name a row, if any has that id.
        return hash_text(read_ids(plain(column), name, schema.id_rules, exact=True))
    codes = pa.concat_arrays([chunk.indices for chunk in chunks])
    starts = np.cumsum([0, *(len(chunk.dictionary) for chunk in chunks[:-1])]).repeat(list(map(len, chunks)))
    found = hashes.take(starts + np.asarray(codes.fill_null(0), np.int64), mode="clip")
    if codes.null_count:
        found[np.asarray(codes.is_null())] = MISSING_HASH
    return found


def _hash_ids(column: pa.Array, name: str, schema: Schema) -> np.ndarray:
    if pa.types.is_integer(column.type) and len(column) and not column.null_count:
        ids = column.to_numpy()
        least = ids.min()
        if (span := int(ids.max()) - int(least) + 1) < len(ids) // 2:  # Spell each number once.
            every = pa.array(np.arange(span).astype(ids.dtype) + least)
            return _hash_ids(every, name, schema).take((ids - least).view(f"u{ids.itemsize}").astype(np.intp))
    # Hashing takes a step for every eight bytes of the longest id, so long ones are worth doing once.
    if column.type == pa.string() and column.get_total_buffer_size() > _LONG_ID_BYTES * len(column) > 0:
        coded = column.dictionary_encode()
        if len(coded.dictionary) < len(column):
            return _hash_column(pa.chunked_array([coded]), name, schema)
    return hash_text(read_ids(column, name, schema.id_rules, exact=True))


def _read_bags(
    raw: Mapping[str, pa.Array], name: str, schema: Schema
) -> tuple[pa.LargeListArray, pa.LargeListArray | None]:
    """Each row's id hashes, and their weights if it has any.

    Empty items are left out, and a missing value is an empty bag.
    """
    weight_name = schema.list_weights.get(name)
    lengths, items = split_items(raw[name], name, schema)
    with _rows_of_items(lengths):
        if weight_name == name:
            items, weights = _split_pairs(read_ids(items, name), name)
        hashes = _hash_ids(items, name, schema)
    kept = hashes != MISSING_HASH
    if name in schema.padding:
        kept &= hashes != _hash_ids(pa.array([schema.padding[name]]), name, schema)
    bags = bags_of_kept(lengths, hashes, kept)
    if weight_name is None:
        return bags, None

    if weight_name != name:
        counts, weights = split_items(raw[weight_name], weight_name, schema)
        refuse(counts != lengths, raw[weight_name], weight_name, f"one weight for each id in {name!r}")
    with _rows_of_items(lengths):
        values = read_numbers(weights, weight_name)
        refuse(np.isnan(values) & kept, weights, weight_name, "a weight")
    return bags, bags_of_kept(lengths, values, kept)


def _read_vectors(column: pa.Array, name: str, schema: Schema) -> pa.FixedSizeListArray:
    widths = np.full(len(column), schema.vectors[name])
    numbers = _read_number_lists(column, name, schema, widths, f"a list of {schema.vectors[name]} numbers")
    return make_vectors(numbers.reshape(len(column), schema.vectors[name]))


def _read_number_lists(
    column: pa.Array, name: str, schema: Schema, lengths: np.ndarray, expected: str
) -> np.ndarray:
    """All the items of lists that have these `lengths`. An empty list stands for as many NaN."""
    counts, items = split_items(column, name, schema)
    refuse((counts != lengths) & (counts > 0), column, name, expected)
    numbers = np.full(lengths.sum(), np.nan, np.float32)
    with _rows_of_items(counts):
        numbers[np.repeat(counts > 0, lengths)] = read_numbers(items, name)
    return numbers


def _read_history(raw: Mapping[str, pa.Array], history: History, schema: Schema) -> dict[str, pa.Array]:
    """The newest events of a history that the rows bring. What they do not tell of them is NaN."""
    name = history.name
    if name not in raw:
        if extras := [extra for extra in history.extras if extra in raw]:
            raise DataError(f"column {extras[0]!r} needs the column {name!r}, whose events it tells of")
        return {}
    lengths, items = split_items(raw[name], name, schema)
    with _rows_of_items(lengths):
        parts = {name: _hash_ids(items, name, schema)}
    for extra in history.extras:
        column = raw[extra] if extra in raw else pa.nulls(len(lengths), pa.list_(pa.float32()))
        parts[extra] = _read_number_lists(
            column, extra, schema, lengths, f"one number for each id in {name!r}"
        )
    if history.ages:
        owners, ages = np.arange(len(lengths)).repeat(lengths), parts[history.extras[0]]
        # An event comes before its row, so these are padding.
        is_filler = np.isin(parts[name], hash_text(pa.array(["0", "-1"]))) & (ages <= 0)
        with _rows_of_items(lengths):
            is_no_age = (ages >= _OLDEST_AGE) | ((ages < -_MOST_CLOCK_SKEW) & ~is_filler)
            expected = "an age; give the seconds from each event to its row"
            refuse(is_no_age, pa.array(ages), history.extras[0], expected)
        parts[name] = np.where(is_filler, MISSING_HASH, parts[name])
        # An event of unknown age stays beside the one before it.
        starts = (lengths.cumsum() - lengths)[owners]
        dated = np.maximum.accumulate(np.where(np.isnan(ages), starts, np.arange(len(ages))))
        oldest_first = np.lexsort((-np.fmin(ages[dated], np.inf), owners))
        parts = {part: values[oldest_first] for part, values in parts.items()}
    kept = parts[name] != MISSING_HASH
    newer = np.repeat(kept_lengths(kept, lengths).cumsum(), lengths) - kept.cumsum()
    kept &= newer < history.length
    bags = {part: bags_of_kept(lengths, values, kept) for part, values in parts.items()}
    is_missing = pc.is_null(raw[name], nan_is_null=True)
    if raw[name].type == pa.string():
        is_missing = pc.or_kleene(is_missing, pc.equal(pc.utf8_trim_whitespace(raw[name]), ""))
    return bags | {brought_column(name): pc.invert(is_missing).cast(pa.uint8())}


def _split_pairs(items: pa.StringArray, name: str) -> tuple[pa.Array, pa.Array]:
    pairs = pc.extract_regex(items, r"(?s)^(?P<id>.*):(?P<weight>[^:]*)$")
    refuse(
        np.asarray(pc.and_(pairs.is_null(), pc.not_equal(items.fill_null(""), ""))), items, name, "id:weight"
    )
    return pc.struct_field(pairs, "id"), pc.struct_field(pairs, "weight")


def split_items(column: pa.Array, name: str, schema: Schema) -> tuple[np.ndarray, pa.Array]:
    """The number of items in each row, and all the items."""
    separator = schema.list_separator
    if not is_list(column.type):
        text = column if column.type == pa.string() else read_ids(column, name, schema.id_rules)
        if schema.id_rules > 1 and any(bracket in text_bytes(text) for bracket in (b"[", b"{", b"(")):
            text = _in_square_brackets(text, name)
        if b"[" in text_bytes(text):
            text = _join_printed_lists(text, separator)
        if schema.id_rules > 1 and separator == " ":  # Numbers are often aligned by several spaces.
            text = pc.replace_substring_regex(pc.utf8_trim(text, " "), "  +", " ")
        column = pc.split_pattern(null_where(pc.equal(text, ""), text), separator)
    lengths = bag_lengths(column)
    if lengths.max(initial=0) > MAX_BAG_IDS:
        row = int(lengths.argmax())
        raise BadValueError(
            row, f"column {name!r} holds {lengths[row]:,} items; the limit is {MAX_BAG_IDS:,}"
        )
    return lengths, plain(column.flatten())


def _in_square_brackets(text: pa.StringArray, name: str) -> pa.StringArray:
    """The lists that databases, Spark, R and NumPy print, as Python prints them."""
    cut_short = pc.match_substring_regex(text, r"^\s*\[.*[\s,]\.\.\.[\s,].*\]\s*$").fill_null(False)
    refuse(np.asarray(cut_short), text, name, "a whole list; it was cut short when it was printed")
    for pattern, replacement in _PRINTED_LISTS.items():
        text = pc.replace_substring_regex(text, pattern, replacement)
    # Some quote only the items that need it, so all quotes at the ends of an item go.
    mixed = pc.match_substring_regex(text, r"""^\[([^'"].*['"]|.*['"].*[^'"]\]$|.*['"],\s*[^'"\s])""")
    bare = pc.replace_substring_regex(text, r"""(^\[|,)\s*['"]([^'"]*)['"]""", r"\1\2")
    text = pc.if_else(mixed, bare, text)
    return pc.replace_substring_regex(
        text, r"""^\s*\[([^\[\],'"]*[^-+.e\d\s\[\],'"][^\[\],'"]*)\]\s*$""", r"\1"
    )


def _join_printed_lists(text: pa.StringArray, separator: str) -> pa.StringArray:
    """A list column that is saved as CSV becomes `[1, 2]`, `[1 2]` or `['a', 'b']`."""
    joint = separator.replace("\\", "\\\\")
    inner = pc.replace_substring_regex(text, r"""^\s*\[\s*['"]?|['"]?\s*\]\s*$""", "")
    forms = {
        r"""(?s)^\s*\[\s*['"].*['"]\s*\]\s*$""": r"""['"](\s*,\s*|\s+)['"]""",
        r"^\s*\[[^\[\]]*,[^\[\]]*\]\s*$": r"\s*,\s*",
        r"^\s*\[[-+.e\d\s]*\]\s*$": r"\s+",
    }
    for form, between in forms.items():
        joined = pc.replace_substring_regex(inner, between, joint)
        text = pc.if_else(pc.match_substring_regex(text, form), joined, text)
    return text


@contextmanager
def _rows_of_items(lengths: np.ndarray) -> Iterator[None]:
    try:
        yield
    except BadValueError as error:
        raise BadValueError(int(lengths.cumsum().searchsorted(error.row, "right")), error.cause) from None
