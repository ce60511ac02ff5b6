import datetime
import json
import math
import uuid

import numpy as np
import pyarrow as pa
import pytest
import torch

from recsys.data import DataError, DatasetConfig, FeatureEncoder
from recsys.data.arrays import MISSING_HASH, hash_text, mix
from recsys.data.encode.counting import count_ids, count_tables, total_counts
from recsys.data.encode.fitting import fit_encoder, scan_numbers
from recsys.data.encode.lookups import Vocabulary
from recsys.data.encode.request import RequestEncoder
from recsys.data.entries import write_tables
from recsys.data.parse.rows import parse_rows
from recsys.data.schema import Schema
from recsys.storage import Format, temporary_folder


def fit(*, chunk_rows=1000, x=None, item=None, **settings):
    table = pa.table({name: values for name, values in (("x", x), ("item", item)) if values is not None})
    schema = Schema("y", () if x is None else ("x",), () if item is None else ("item",))
    pieces = [table.slice(start, chunk_rows) for start in range(0, len(table), chunk_rows)]
    pieces = [parse_rows(piece, schema) for piece in pieces]
    config, groups = DatasetConfig(**{"min_count": 1} | settings), [(name,) for name in schema.categorical]
    numbers = [
        scan_numbers(piece, np.arange(len(piece)), schema, len(table), 0, at)
        for at, piece in enumerate(pieces)
    ]
    with temporary_folder() as folder:
        paths = [folder / str(at) for at in range(len(pieces))]
        for path, piece in zip(paths, pieces, strict=True):
            ids = {name: count_ids(piece[name], np.ones(len(piece), bool)) for name in schema.categorical}
            write_tables(count_tables(ids, groups, schema), path)
        return fit_encoder(numbers, total_counts(paths, groups, config.min_count, [], folder), schema, config)


def rows_of(encoder, **columns):
    return encoder.encode(pa.table(columns)).sparse.values.tolist()


def test_the_hash_is_the_documented_one():
    def scalar_mix(value):
        return int(mix(np.array([value % 2**64], np.uint64))[0])

    assert scalar_mix(0) == 0xE220A8397B1DCDAF  # SplitMix64's first output
    texts = ["skipped", "", "7", "ab", "ba", "é", "a\0", "12345678", "123456789", "x" * 300, None]
    expected = []
    for text in texts[1:]:
        data = (text or "").encode()
        state = len(data) * 0xD6E8FEB86659FD93 % 2**64
        for start in range(0, len(data) or 1, 8):
            state = scalar_mix(state ^ int.from_bytes(data[start : start + 8], "little"))
        expected.append(state)
    assert hash_text(pa.array(texts)[1:]).tolist() == expected
    assert hash_text(pa.array(texts[1:] * 20)).tolist() == expected * 20
    assert expected[0] == MISSING_HASH


@pytest.mark.parametrize("encoding", ["vocabulary", "hash"])
def test_ids_are_text(encoding):
    ids = ["007", "7", "NA", "null", "12e34567", "9007199254740993", "9007199254740992", ""]
    encoder = fit(item=ids, encoding=encoding)
    row = dict(zip(ids, rows_of(encoder, item=ids), strict=True))
    assert len(set(row.values())) == len(ids)
    assert rows_of(encoder, item=[9007199254740993, None, 7]) == [row["9007199254740993"], row[""], row["7"]]
    assert rows_of(encoder, item=[7.0, math.nan, None]) == [row["7"], row[""], row[""]]
    assert rows_of(encoder, item=pa.array(["NA", "7"]).dictionary_encode()) == [row["NA"], row["7"]]
    assert rows_of(encoder, item=[None]) == [row[""]]


@pytest.mark.parametrize("chunk_rows", [1, 7, 1000])
def test_rare_and_unseen_ids_share_the_unknown_row(chunk_rows):
    ids = [str(n) for repeat in range(5) for n in range(20) if n % 5 >= repeat]
    encoder = fit(item=ids, min_count=3, chunk_rows=chunk_rows)
    rows = rows_of(encoder, item=[str(n) for n in range(20)] + ["unseen", None])
    assert [row > 0 for row in rows] == [n % 5 >= 2 for n in range(20)] + [False, False]
    assert set(rows) == set(range(encoder.tables[0].num_embeddings))


def test_spellings_of_one_id_are_counted_together():
    spellings = ["caf\u00e9", "cafe\u0301", " caf\u00e9 "]
    assert rows_of(fit(item=spellings, min_count=3), item=[*spellings, "cafe"]) == [1, 1, 1, 0]


NOON = datetime.datetime(2024, 3, 1, 12, 0, 0, 500_000, datetime.UTC)
KEY = uuid.UUID(int=2**127 + 9)
SPELLINGS = {
    "15000000": [["1.5E7"], ["1.5e+07"], [15e6], [15_000_000], [b"15000000"]],
    "2024-03-01 12:00:00.5": [
        ["2024-03-01T12:00:00.500Z"],
        ["2024-03-01 13:30:00.50+01:30"],
        ["2024-03-01 07:00:00.5-05"],
        ["2024-03-01 12:00:00.500000 UTC"],
        *(
            pa.array([NOON], pa.timestamp(unit, zone))
            for unit in ("ms", "ns")
            for zone in (None, "Asia/Tokyo")
        ),
    ],
    "2024-03-01": [["2024-02-29T23:00:00-0100"], ["2024-03-01 00:00"], [NOON.date()]],
    "12:00:00": [pa.array([datetime.time(12)], pa.time64("us"))],
    str(KEY): [[KEY.bytes], pa.array([KEY.bytes], pa.binary(16)), pa.array([KEY.bytes], pa.uuid())],
    "0009": [[b"\0\t"]],
    "0020": [[b"\0 "]],
}


def test_an_id_is_the_same_in_every_type_unit_and_zone():
    encoder = fit(item=list(SPELLINGS))
    for usual, others in SPELLINGS.items():
        assert [rows_of(encoder, item=other) for other in others] == [rows_of(encoder, item=[usual])] * len(
            others
        )
    assert rows_of(encoder, item=["15e6", "2024-03-01T12:00:00.5+01:00", "2024-13-01T12:00:00Z"]) == [0, 0, 0]


@pytest.mark.parametrize("coded", [False, True])
def test_an_id_that_a_spreadsheet_has_rounded_is_refused(coded):
    encoder, ids = fit(item=["a"]), pa.array(["4.006381330037E+12", "1E+05", "1E+05", None, "4.00638E+12"])
    ids = ids.dictionary_encode() if coded else ids
    assert rows_of(encoder, item=ids[:4]) == [0] * 4
    with pytest.raises(DataError, match=r"row 5: .*not an exact id"):
        rows_of(encoder, item=ids)
    with pytest.raises(DataError, match=r"row 5: column 'item' .*not an exact id"):
        RequestEncoder(encoder).encode({"item": ids.to_pylist()}, {}, 5)


def test_an_encoder_of_the_first_release_keeps_its_spellings(tmp_path):
    spellings = ["1.5E7", "15000000", "2024-03-01T12:00:00Z", "2024-03-01 12:00:00"]
    assert len(set(rows_of(fit(item=spellings, encoding="hash"), item=spellings))) == 2
    fit(item=spellings, encoding="hash").save(tmp_path)
    stored = json.loads((tmp_path / "encoder.json").read_text())
    del stored["schema"]["id_rules"], stored["sha256"]
    (tmp_path / "encoder.json").write_text(json.dumps(stored))
    old = FeatureEncoder.load(tmp_path)
    assert rows_of(old, item=spellings) == (hash_text(pa.array(spellings)) % 100_000).tolist()
    old.save(tmp_path)
    assert rows_of(FeatureEncoder.load(tmp_path), item=spellings) == rows_of(old, item=spellings)


def test_a_slice_of_text_is_parsed_as_its_copy_is():
    columns = {
        "x": ["12345", "na", "2.5"],
        "tags": ["a|bc|def", "", "bc|a"],
        "t": ["86400", "7", "1970-01-02"],
    }
    rows, schema = pa.table(columns).slice(1), Schema("y", ("x",), (), ("tags",), time="t")
    for name, column in parse_rows(pa.table(rows.to_pydict()), schema).to_pydict().items():
        np.testing.assert_equal(parse_rows(rows, schema)[name].to_pylist(), column)


def test_a_vocabulary_may_be_empty():
    assert rows_of(fit(item=["a", "b"], min_count=2), item=["a", "c"]) == [0, 0]


def test_numbers_are_log_scaled_alike_in_every_table():
    encoder = fit(x=[-3, -1, 0, 5, None])
    logs = np.array([-math.log(4), -math.log(2), 0, math.log(6)])
    expected = [*(logs - logs.mean()) / logs.std(), 0]
    for values in ([-3, -1, 0, 5, None], ["-3", " -1", "0", "5.0", ""]):
        assert encoder.encode(pa.table({"x": values})).dense[:, 0].tolist() == pytest.approx(expected)
    assert encoder.encode(pa.table({"x": [5.0]})).dense.item() == pytest.approx(expected[3])


@pytest.mark.parametrize("values", [[0.1] * 7, [None, None], [-1e308, 1e308]])
def test_degenerate_numbers_stay_small(values):
    assert fit(x=values).encode(pa.table({"x": [0.0, 3.0, None]})).dense.abs().max() < 2


def test_buckets_are_quantiles_with_a_row_for_missing():
    encoder = fit(x=list(range(100)), dense_buckets=4)
    assert [(table.name, table.num_embeddings) for table in encoder.tables] == [("x_bucket", 5)]
    assert rows_of(encoder, x=[None, -9, 24, 25, 74, 75, 1000]) == [0, 1, 1, 2, 3, 4, 4]


def test_batch_layout():
    encoder = fit(x=[1, 2], item=["a", "b"])
    table = pa.table(
        {"other": [0, 0, 0], "item": ["?", "?", "?"], "x": [None, 1, 2], "y": [True, False, True]}
    )
    batch = encoder.encode(table).to("cpu")
    assert len(batch) == 3
    assert batch.sparse.keys == ("item", "x_bucket")
    assert batch.sparse.values.tolist() == [0, 0, 0, 0, 1, 2]
    assert batch.sparse.offsets.tolist() == list(range(7))
    assert batch.sparse.values.dtype == batch.sparse.offsets.dtype == torch.int32
    assert batch.dense.dtype == batch.labels.dtype == torch.float32
    assert batch.labels.tolist() == [1, 0, 1]
    assert encoder.encode(table.drop_columns("y")).labels is None
    assert encoder.encode(table.slice(0, 0)).dense.shape == (0, 1)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"x": [1]}, "column 'item' is missing"),
        ({"x": ["1", "one"], "item": ["a", "a"]}, "row 2: column 'x' holds 'one'"),
        ({"x": [1], "item": [2.0**53]}, "column 'item' .* not an exact id"),
        ({"x": [1], "item": [["a"]]}, "column 'item' has type list"),
        ({"x": [1], "item": ["a"], "y": [0.5]}, "column 'y' holds 0.5"),
    ],
)
def test_bad_columns_are_named(columns, message):
    with pytest.raises(DataError, match=message):
        fit(x=[1, 2], item=["a", "b"]).encode(pa.table(columns))


@pytest.mark.parametrize("encoding", ["vocabulary", "hash"])
def test_a_saved_encoder_encodes_alike(tmp_path, encoding):
    encoder = fit(x=[1, 2, 9], item=["a", "b", "c"], encoding=encoding)
    table = pa.table({"x": [2, None, 50], "item": ["c", "new", None]})
    parsed = parse_rows(table, encoder.schema)
    encoder.add_counts("x_bucket", np.array([0, 2, 3]), np.ones(3, int))
    encoder.save(tmp_path / "new")
    loaded = FeatureEncoder.load(tmp_path / "new")
    assert loaded.digest() == encoder.digest() != fit(x=[1, 2, 9], item=["a", "b", "d"]).digest()
    np.testing.assert_equal(vars(loaded.encode_parsed(parsed)), vars(encoder.encode_parsed(parsed)))
    assert loaded.row_counts("x_bucket").tolist() == [1, 0, 1, 1]


def as_first_released(**roles):
    """With no checksum of its own."""

    def change(content):
        stored = json.loads(content)
        del stored["sha256"]
        return json.dumps(stored | {"schema": stored["schema"] | roles}).encode()

    return change


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("encoder.safetensors", lambda content: content[:-1], "encoder.safetensors does not match"),
        ("encoder.json", lambda content: content[:-9], "encoder.json cannot be parsed"),
        ("encoder.json", lambda content: json.dumps({"format_version": 3}).encode(), "format version 3"),
        ("encoder.json", lambda content: content.replace(b'"|"', b'";"'), "encoder.json does not match"),
        ("encoder.json", as_first_released(list_weights=[[]]), "encoder.json: expected dict"),
        ("encoder.json", as_first_released(vectors={"image": 10**30}), "encoder.json: its vectors are wider"),
        ("encoder.json", as_first_released(categorical=["other"]), "cannot read .*encoder.json"),
    ],
)
def test_damaged_files_are_named(tmp_path, name, change, message):
    fit(item=["a"]).save(tmp_path)
    (tmp_path / name).write_bytes(change((tmp_path / name).read_bytes()))
    with pytest.raises(DataError, match=message):
        FeatureEncoder.load(tmp_path)
    with pytest.raises(DataError, match="cannot read the feature encoder"):
        FeatureEncoder.load(tmp_path / "absent")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"columns": ["x"]}, "cannot look up"),
        ({"features": ["x_bucket"]}, "one name"),
        ({"name": "x_bucket"}, "one name"),
        ({"num_embeddings": []}, "expected int"),
    ],
)
def test_parts_that_do_not_fit_are_refused_whatever_the_checksum(tmp_path, change, message):
    fit(x=[1], item=["a"]).save(tmp_path)
    stored = json.loads((tmp_path / "encoder.json").read_text())
    del stored["sha256"]
    stored["tables"][0] |= change
    (tmp_path / "encoder.json").write_text(json.dumps(Format("", "").sealed(stored)))
    with pytest.raises(DataError, match=f"encoder.json: .*{message}"):
        FeatureEncoder.load(tmp_path)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64", "uint64"])
def test_repeated_integers_are_hashed_as_their_text(dtype):
    limits, schema = np.iinfo(dtype), Schema("y", (), ("item",))
    for least in (limits.min, limits.max - 200):
        ids = [least + n * 7 % 201 for n in range(600)]
        parsed = parse_rows(pa.table({"item": np.array(ids, dtype)}), schema)
        assert parsed["item"].to_pylist() == hash_text(pa.array(map(str, ids))).tolist()


@pytest.mark.parametrize("kind", [pa.string(), pa.large_string()])
def test_dictionaries_that_differ_from_chunk_to_chunk_give_the_same_ids(kind):
    chunks = [["a", None, " b", "a"] * 3, [None] * 3, ["7.0", "", "a", "7.0"] * 3, [None]]
    coded = pa.chunked_array(pa.array(chunk, kind).dictionary_encode() for chunk in chunks)
    parsed = parse_rows(pa.table({"item": coded}).slice(1), Schema("y", (), ("item",)))
    spelled = ["a", "", "b", "a"] * 3 + [""] * 3 + ["7", "", "a", "7"] * 3 + [""]
    assert parsed["item"].to_pylist() == hash_text(pa.array(spelled[1:])).tolist()


@pytest.mark.parametrize("width", [1, 7, 8, 9, 16, 36])
def test_ids_of_one_length_hash_as_they_do_among_others(width):
    ids = [
        None if at % 5 == 0 else "" if at % 7 == 0 else f"{at:x}".zfill(width)[-width:] for at in range(60)
    ]
    among_others = hash_text(pa.array([*ids, "x" * 40]))[:-1]
    assert np.array_equal(hash_text(pa.array(ids)), among_others)
    assert np.array_equal(hash_text(pa.array(ids)[21:]), among_others[21:])
    full = list(filter(None, ids))
    assert np.array_equal(hash_text(pa.array(full)), among_others[list(map(bool, ids))])


@pytest.mark.parametrize("count", [0, 1, 2, 16, 17, 500])
def test_a_vocabulary_gives_the_same_rows_to_few_ids_as_to_many(count):
    hashes = np.sort(mix(np.arange(601, dtype=np.uint64)))
    vocabulary = Vocabulary("item", 301, (), hashes[1::2])
    places = np.r_[600, 1, 0, 599, np.random.default_rng(0).integers(601, size=count)][:count]
    rows = vocabulary.rows(hashes[places])
    assert (rows.dtype, rows.tolist()) == (np.int32, np.where(places % 2, places // 2 + 1, 0).tolist())
