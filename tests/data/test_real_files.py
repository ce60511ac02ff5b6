"""An ordinary file gives what the clean one gives, or a message with the setting that makes it so."""

import gzip
import io
import json
import random
import struct
import tarfile
import tempfile
import zipfile
from pathlib import Path

import datasets
import deltalake
import pyarrow as pa
import pytest

from recsys.data import DataError, FeatureEncoder, read_batches
from recsys.data.readers import columnar, text
from recsys.storage import list_files
from tests.data.click_log import as_json_lines, contents
from tests.data.shop_log import (
    ROWS,
    as_csv,
    as_parquet,
    edited,
    joined,
    prepared,
    saved,
    seen_by_model,
    with_warnings,
)

INCHES = edited(user=lambda at, row: {10: '"12 inch', 300: 'wide"'}.get(at, row["user"]))
QUOTING = edited(user=lambda at, row: f'{row["user"]}, "the" user')
ACCENTED = edited(user=lambda at, row: f"{row['user']}é")
TAGGED = edited(tags=lambda at, row: "|".join(["a", "b c", "7"][: at % 4]))
UNPRICED = edited(price=lambda at, row: row["price"] if at >= 300 else None)
MILLIONS = edited(item=lambda at, row: (row["item"] + 10) * 10**6)


def scored(path, encoder, **options):
    return [contents(batch) for batch in read_batches(path, encoder, labels=True, **options)]


def check_as_clean(tmp_path, path, rows=ROWS, lists=(), **settings):
    clean = prepared(tmp_path / "clean.csv", as_csv(rows), lists=list(lists))
    data, warnings = with_warnings(lambda: prepared(path, **{"lists": list(lists)} | settings))
    assert (seen_by_model(data), warnings) == (seen_by_model(clean), [])
    return clean, data


NEED_A_SETTING = {
    "stray quotes": (INCHES, joined(INCHES, "\t"), "line 12: a quote .* line 302", {"quote": "none"}),
    "Spark": (QUOTING, as_csv(QUOTING).replace('""', '\\"'), "line 2: a backslash", {"escape": "backslash"}),
    "two colons": (ROWS, joined(ROWS, "::"), "line 1: column '.*' is missing", {"separator": "::"}),
    "a wide separator": (ROWS, joined(ROWS, "¦"), "line 1: column '.*' is missing", {"separator": "¦"}),
    "commas": (ROWS, joined(ROWS, ";").replace(".", ","), "line 2: column 'price'", {"decimal": "comma"}),
    "Latin-1": (
        ACCENTED,
        as_csv(ACCENTED).encode("latin-1"),
        "line 2: not UTF-8",
        {"text_encoding": "latin-1"},
    ),
    "UTF-16": (ACCENTED, as_csv(ACCENTED).encode("utf-16"), "line 1: not UTF-8", {"text_encoding": "utf-16"}),
    "words": (
        ROWS,
        as_csv(edited(y=lambda at, row: ["skip", "click"][row["y"]])),
        "'y'",
        {"positive": "click"},
    ),
    "signs": (ROWS, as_csv(edited(y=lambda at, row: 2 * row["y"] - 1)), "'y' holds '-1'", {"positive": "1"}),
}


@pytest.mark.parametrize("case", NEED_A_SETTING)
def test_a_refusal_names_the_setting_that_reads_the_file_as_clean(tmp_path, case):
    rows, content, cause, form = NEED_A_SETTING[case]
    path, (key,) = saved(tmp_path / "rows.txt", content), form
    with pytest.raises(DataError, match=rf"{cause}.*dataset\.{key}"):
        prepared(path)
    clean, data = check_as_clean(tmp_path, path, rows, **form)

    expected = scored(tmp_path / "clean.csv", clean.encoder)
    data.encoder.save(tmp_path / "encoder")
    assert scored(path, FeatureEncoder.load(tmp_path / "encoder"), form={key: None}) == expected
    assert scored(pa.Table.from_pylist(rows), data.encoder) == expected
    with pytest.raises(DataError, match=rf"{cause}.* {key}"):
        scored(path, clean.encoder)
    assert scored(path, clean.encoder, form=form) == expected


def delta_table(*versions, **options):
    """The files of a table that was overwritten with each of `versions` of its rows."""
    with tempfile.TemporaryDirectory() as folder:
        for rows in versions:
            deltalake.write_deltalake(folder, pa.Table.from_pylist(rows), mode="overwrite", **options)
        return {name: Path(folder, name).read_bytes() for name in list_files(Path(folder))}


def with_deletion_vector(files):
    name = f"_delta_log/{0:020}.json"
    actions = [json.loads(line) for line in files[name].splitlines()]
    vector = {
        "storageType": "u",
        "pathOrInlineDv": "ab^-aqEH.-t@S}K{vb[*k^",
        "sizeInBytes": 9,
        "cardinality": 1,
    }
    next(action for action in actions if "add" in action)["add"]["deletionVector"] = vector
    return files | {name: as_json_lines(actions)}


def archived(mode):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode=mode) as archive:
        member = tarfile.TarInfo("rows.csv")
        member.size = len(as_csv())
        archive.addfile(member, io.BytesIO(as_csv().encode()))
    return buffer.getvalue()


def zipped(*, flags=0, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("rows.csv", as_csv())
    content = bytearray(buffer.getvalue())
    struct.pack_into("<HH", content, content.rindex(b"PK\x01\x02") + 8, flags, method)
    return bytes(content)


def without_nulls(rows):
    return [{key: value for key, value in row.items() if value is not None} for row in rows]


def with_types(rows, **types):
    table = pa.Table.from_pylist(rows)
    return as_parquet(
        pa.table({name: table[name].cast(types.get(name, table[name].type)) for name in rows[0]})
    )


OVERWRITTEN = delta_table(ROWS[:50], ROWS)
MAY_DELETE = delta_table(ROWS, configuration={"delta.enableDeletionVectors": "true"})
AS_CLEAN = {
    "exponents": (MILLIONS, {"a.csv": as_csv(edited(item=lambda at, row: f"{row['item'] / 10 + 1:.1f}E7"))}),
    "binary ids": (ROWS, {"a.parquet": with_types(ROWS, user=pa.binary())}),
    "null part": (
        UNPRICED,
        {"0.parquet": as_parquet(UNPRICED[:300]), "1.parquet": as_parquet(UNPRICED[300:])},
    ),
    "null part of integers": (
        UNPRICED,
        {"0.parquet": with_types(UNPRICED[:300], price=pa.int32()), "1.parquet": as_parquet(UNPRICED[300:])},
    ),
    "ids as floats, then integers": (
        ROWS,
        {"0.parquet": with_types(ROWS[:300], item=pa.float64()), "1.parquet": as_parquet(ROWS[300:])},
    ),
    "null block": (UNPRICED, {"a.jsonl": as_json_lines(UNPRICED)}),
    "late key": (UNPRICED, {"a.jsonl": as_json_lines(without_nulls(UNPRICED))}),
    "empty cells": (UNPRICED, {"a.csv": as_csv(UNPRICED)}),
    "empty parts": (
        ROWS,
        {"0.csv.gz": gzip.compress(b""), "1.csv": as_csv(), "2.jsonl": "\n", "3.csv": "\n"},
    ),
    "Delta": (ROWS, OVERWRITTEN),
    "Delta that may have deletion vectors": (ROWS, MAY_DELETE),
    "tar.xz": (ROWS, {"a.tar.xz": archived("w:xz")}),
    "tar.bz2": (ROWS, {"a.tar.bz2": archived("w:bz2")}),
}


@pytest.mark.parametrize("case", AS_CLEAN)
def test_files_that_need_no_setting(tmp_path, monkeypatch, case):
    rows, files = AS_CLEAN[case]
    clean = prepared(tmp_path / "clean.csv", as_csv(rows))
    monkeypatch.setattr(text, "_BLOCK_CHARACTERS", 2000)
    data, warnings = with_warnings(lambda: prepared(tmp_path / "log", files))
    assert (seen_by_model(data), warnings) == (seen_by_model(clean), [])
    assert sum(map(len, read_batches(tmp_path / "log", clean.encoder, labels=True))) == len(rows)


def test_a_saved_data_set(tmp_path):
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "saved")
    check_as_clean(tmp_path, tmp_path / "saved")


REFUSED = {
    "libsvm or libffm": {"a.txt": "1 0:3:1 1:20:1\n0 0:4:1 1:21:0.5\n"},
    "libsvm or": {"a.txt": "+1 3:1 20:0.5\n-1 qid:7 4:1\n"},
    "a Delta table whose live": {name: data for name, data in OVERWRITTEN.items() if "0" * 20 not in name},
    "a Delta table.*is missing": {
        name.replace("part-", "moved-"): data for name, data in OVERWRITTEN.items()
    },
    "a Delta table.*deletion vectors": with_deletion_vector(MAY_DELETE),
    "an Iceberg table": {"data/a.parquet": as_parquet(), "metadata/snap-1.avro": "Obj"},
    "a Hudi table": {"a.parquet": as_parquet(), ".hoodie/hoodie.properties": ""},
    "a transactional Hive table": {f"base_000000{at}/000000_0": as_parquet() for at in (1, 2)},
    "a.zip cannot be read: .*compression method": {"a.zip": zipped(method=9)},
    "a.zip cannot be read: .*encrypted": {"a.zip": zipped(flags=1)},
    "a.orc is in a format that is not read": {"a.orc": "ORC"},
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_format_that_is_not_read_is_named(tmp_path, message):
    with pytest.raises(DataError, match=message):
        prepared(tmp_path / "log", REFUSED[message])


def test_settings_do_not_let_other_values_pass(tmp_path):
    thousands = edited(price=lambda at, row: "1.234" if at == 7 else "0,5")
    with pytest.raises(DataError, match=r"line 9: column 'price' holds '1\.234', but dataset\.decimal"):
        prepared(tmp_path / "a.csv", joined(thousands, ";"), decimal="comma")


def test_a_value_of_several_lines_is_no_stray_quote(tmp_path):
    rows = edited(
        user=lambda at, row: f"{row['user']}\nwell, yes, no, maybe\nand, so, on, too\nto, the, very, end"
    )
    assert with_warnings(lambda: len(prepared(tmp_path / "a.csv", as_csv(rows)).train)) == (480, [])
    adjacent = edited(user=lambda at, row: {10: '"12 inch', 11: 'wide"'}.get(at, row["user"]))
    with pytest.raises(DataError, match="line 12: a quote opens a value that runs to line 13"):
        prepared(tmp_path / "a.tsv", joined(adjacent, "\t"))


def test_an_empty_value_in_the_only_column_is_a_row(tmp_path):
    encoder = prepared(tmp_path / "a.csv", as_csv(), ignore=["item", "price"]).encoder
    expected = scored({"user": ["u1", None, "u2"]}, encoder)
    path = saved(tmp_path / "new.csv", 'user\nu1\n""\nu2\n\n')
    assert with_warnings(lambda: scored(path, encoder)) == (expected, [])
    with pytest.raises(DataError, match="line 3: a line with no values"):
        scored(saved(path, "user\nu1\n\nu2\n"), encoder)
    with pytest.raises(DataError, match="line 2: a quote opens a value that runs to line 4"):
        scored(saved(path, 'user\n"u1\nu2\nu3"\n'), encoder)


def test_recboles_header_gives_the_roles(tmp_path):
    rows = edited(tags=lambda at, row: "|".join("abc"[: at % 4]), age=lambda at, row: at % 50)
    header = "y:float\titem:token\tuser:token\tprice:float\ttags:token_seq\tage:float\n"
    path = saved(tmp_path / "a.inter", header + joined(rows, "\t").partition("\n")[2].replace("|", " "))
    clean = prepared(tmp_path / "clean.csv", as_csv(rows), lists=["tags"], dense=["age"])
    assert (
        seen_by_model(prepared(path))
        == seen_by_model(prepared(path, label="y:float"))
        == seen_by_model(clean)
    )
    assert scored(path, clean.encoder) == scored(tmp_path / "clean.csv", prepared(path).encoder)


PRINTERS = {
    "Spark": lambda tags: f"[{', '.join(tags)}]",
    "old Spark": lambda tags: f"WrappedArray({', '.join(tags)})",
    "PostgreSQL": lambda tags: "{" + ",".join(f'"{tag}"' if " " in tag else tag for tag in tags) + "}",
    "DuckDB": lambda tags: "[" + ", ".join(repr(tag) if " " in tag else tag for tag in tags) + "]",
    "JSON": json.dumps,
    "tuple": lambda tags: repr(tuple(tags)),
    "R": lambda tags: f"c({json.dumps(tags)[1:-1]})",
    "NumPy": lambda tags: f"array({tags!r}, dtype=object)",
    "NumPy's scalars": lambda tags: f"[{', '.join(f'np.str_({tag!r})' for tag in tags)}]",
}


@pytest.mark.parametrize("printer", PRINTERS)
def test_printed_lists(tmp_path, printer):
    rows = edited(TAGGED, tags=lambda at, row: PRINTERS[printer]([*filter(None, row["tags"].split("|"))]))
    check_as_clean(tmp_path, saved(tmp_path / "a.csv", as_csv(rows)), TAGGED, lists=["tags"])


def test_a_list_that_was_printed_in_part_is_refused(tmp_path):
    rows = edited(TAGGED, tags=lambda at, row: "[1 2 3 ... 7 8 9]" if at == 5 else row["tags"])
    with pytest.raises(DataError, match=r"line 7: column 'tags' .* cut short"):
        prepared(tmp_path / "a.csv", as_csv(rows), lists=["tags"])


def test_pairs_of_id_and_weight(tmp_path):
    path = saved(
        tmp_path / "a.csv", as_csv(edited(seen=lambda at, row: f"{at % 9}:0.{at}|99:1.0" * (at % 3 > 0)))
    )
    for lists in ([], ["seen"]):
        with pytest.raises(
            DataError, match=r"'seen' holds lists of id:weight .*list_weights=\[\[seen,seen\]\]"
        ):
            prepared(path, lists=lists)
    apart = edited(
        seen=lambda at, row: f"{at % 9}|99" * (at % 3 > 0), w=lambda at, row: f"0.{at}|1" * (at % 3 > 0)
    )
    clean = prepared(tmp_path / "clean.csv", as_csv(apart), list_weights=[["seen", "w"]])
    assert seen_by_model(prepared(path, list_weights=[["seen", "seen"]])) == seen_by_model(clean)


@pytest.mark.parametrize("order", [1, -1])
def test_a_column_that_some_parts_lack_is_read_and_named(tmp_path, order):
    parts = [ROWS[:300], edited(ROWS[300:], city=lambda at, row: f"c{at % 3}")][::order]
    files = {"0.csv": as_csv(parts[0]), "1.parquet": as_parquet(parts[1])}
    data, (warning,) = with_warnings(lambda: prepared(tmp_path / "log", files))
    assert "column 'city' is in other files, but not in" in warning
    clean = prepared(tmp_path / "clean.csv", as_csv([{"city": None} | row for part in parts for row in part]))
    assert seen_by_model(data) == seen_by_model(clean)
    assert seen_by_model(prepared(tmp_path / "log", categorical=["city"])) == seen_by_model(clean)


@pytest.mark.parametrize(("column", "write"), [("item", as_parquet), ("item", as_csv), ("y", as_csv)])
def test_a_folders_name_is_a_column_once_a_setting_names_it(tmp_path, column, write):
    rows, files = sorted(ROWS, key=lambda row: row[column]), {}
    for value in {row[column] for row in rows}:
        own = [{key: row[key] for key in row if key != column} for row in rows if row[column] == value]
        files[f"{column}={value}/part"] = write(own)
    path = saved(tmp_path / "log", files)
    if column == "item":
        assert "note: the folders' names give 'item'" in prepared(path).table
    clean, data = check_as_clean(tmp_path, path, rows, categorical=["item"])
    assert "note" not in data.table
    assert sum(map(len, read_batches(path, clean.encoder, labels=True))) == len(rows)


def repeated(value, count):
    return pa.DictionaryArray.from_arrays(pa.repeat(pa.scalar(0, pa.int32()), count), [value])


@pytest.mark.parametrize("store_schema", [False, True])
def test_pieces_are_sized_by_what_they_expand_to(tmp_path, monkeypatch, store_schema):
    monkeypatch.setattr(columnar, "_PIECE_BYTES", 50_000)
    table = pa.Table.from_pylist(ROWS).append_column("note", repeated("x" * 2000, len(ROWS)))
    path = saved(tmp_path / "a.parquet", as_parquet(table, store_schema=store_schema))
    encoder = prepared(path).encoder
    sizes = [len(batch) for batch in read_batches(path, encoder, labels=True)]
    assert (sum(sizes), max(sizes) * 2000 <= 2 * 50_000) == (len(ROWS), True)

    monkeypatch.setattr(columnar, "_FREE_BYTES", 100_000)
    monkeypatch.setattr(columnar, "_MAX_EXPANSION", 10)
    with pytest.raises(DataError, match=r"a\.parquet, from row \d+: the values expand beyond the limit"):
        scored(path, encoder)


def test_limits_on_columns_and_table_rows(tmp_path):
    wide = {f"c{number}": 1 for number in range(10_000)} | {"y": 1}
    for name, content in (("a.csv", as_csv([wide])), ("a.jsonl", as_json_lines([wide]))):
        with pytest.raises(DataError, match="10,001 columns; the limit is 10,000"):
            prepared(tmp_path / name, content)
    many = dict(list(wide.items())[-300:])
    with pytest.raises(DataError, match=r"dataset\.hash_rows is 2,000,000,000: .* this machine has"):
        prepared(tmp_path / "a.csv", as_csv([many]), encoding="hash", hash_rows=2 * 10**9)


def random_form(draw, rows):
    """The name and content of a file with `rows`, and the settings that it needs."""
    names = draw.sample(list(rows[0]), len(rows[0]))
    rows = [{name: row[name] for name in names} for row in rows]
    kind, settings = draw.choice(["text"] * 5 + ["jsonl", "parquet", "arrow"]), {}
    if draw.random() < 0.3:
        rows, settings["positive"] = edited(rows, y=lambda at, row: ["bad", "good"][row["y"]]), "good"
    if kind == "parquet":
        return "a.parquet", as_parquet(rows, row_group_size=draw.randint(1, 50)), settings
    if kind == "arrow":
        table, new_writer = pa.Table.from_pylist(rows), draw.choice([pa.ipc.new_file, pa.ipc.new_stream])
        with new_writer(buffer := io.BytesIO(), table.schema) as writer:
            writer.write_table(table, max_chunksize=draw.randint(1, 50))
        return "a.arrow", buffer.getvalue(), settings
    content = as_json_lines(rows) if kind == "jsonl" else random_text(draw, rows, settings)
    settings["text_encoding"] = draw.choice(["utf-8", "utf-8", "utf-16", "cp1252"])
    content = content.encode(settings["text_encoding"])
    return (
        (f"a.{kind}.gz", gzip.compress(content), settings)
        if draw.random() < 0.3
        else (f"a.{kind}", content, settings)
    )


def random_text(draw, rows, settings):
    separator, quote = draw.choice([",", "\t", ";", "|", "::", "~|~", "§"]), draw.choice('""\'')
    settings |= {
        "quote": quote,
        "escape": draw.choice(["none", "backslash"]),
        "decimal": draw.choice(["point", "comma"]),
    }
    if separator not in ",\t;|" or draw.random() < 0.5:
        settings["separator"] = separator
    quotes_all = draw.random() < 0.3

    def cell(value):
        spelled = "" if value is None else "|".join(value) if isinstance(value, list) else str(value)
        if isinstance(value, float) and settings["decimal"] == "comma":
            spelled = spelled.replace(".", ",")
        if not (quotes_all or {*spelled} & {*separator, quote, "\n", "\\"}):
            return spelled
        if settings["escape"] == "none":
            return quote + spelled.replace(quote, quote * 2) + quote
        return quote + spelled.replace("\\", "\\\\").replace(quote, f"\\{quote}") + quote

    ending = draw.choice(["\n", "\r\n"])
    return "".join(separator.join(map(cell, row)) + ending for row in [rows[0], *(r.values() for r in rows)])


@pytest.mark.parametrize("seed", range(12))
def test_random_tables_in_random_forms_read_as_clean(tmp_path, monkeypatch, seed):
    draw = random.Random(seed)
    words = ["w" + "".join(draw.choices("ab7é ,;:|\t\n\"'\\§", k=draw.randint(0, 5))) + "w" for _ in range(6)]
    rows = [
        {
            "y": draw.randrange(2),
            "item": draw.choice([None, 0, -3, 2**53 + 1, 2**53 + 2]),
            "user": draw.choice([None, *words]),
            "price": draw.choice([None, round(draw.uniform(-99, 99), 3)]),
            "tags": draw.choices(["a", "7", "b c"], k=draw.randrange(4)),
        }
        for _ in range(60)
    ]
    clean = prepared(tmp_path / "clean.parquet", as_parquet(rows), lists=["tags"])
    monkeypatch.setattr(text, "_BLOCK_CHARACTERS", draw.choice([400, 10_000]))
    name, content, settings = random_form(draw, rows)
    assert seen_by_model(prepared(tmp_path / name, content, lists=["tags"], **settings)) == seen_by_model(
        clean
    )


def test_a_side_table_has_a_form_of_its_own(tmp_path):
    items = [{"item": at, "title": f'"Été" {at % 5}', "weight": at / 4, "price": "low"} for at in range(20)]
    plain = {"path": str(saved(tmp_path / "items.csv", as_csv(items))), "key": "item", "ignore": ["Price"]}
    clean = prepared(tmp_path / "log.csv", as_csv(), side_tables={"items": plain})
    assert clean.encoder.schema.side_tables[0].columns == ("title", "weight")
    assert clean.encoder.schema.dense == ("price", "weight")

    content = joined(items, "::").partition("\n")[2].replace(".", ",").encode("latin-1")
    table = plain | {"path": str(saved(tmp_path / "items.dat", content))}
    form = {"text_encoding": "latin-1", "columns": list(items[0]), "separator": "::"}
    for key, value in form.items():
        with pytest.raises(DataError, match=rf"items\.dat.*dataset\.side_tables\.items\.{key}"):
            prepared(tmp_path / "log.csv", side_tables={"items": table})
        table[key] = value
    table |= {"quote": "none", "decimal": "comma"}
    assert seen_by_model(prepared(tmp_path / "log.csv", side_tables={"items": table})) == seen_by_model(clean)
    with pytest.raises(DataError, match=r"side_tables\.items\.ignore names 'cost'"):
        prepared(tmp_path / "log.csv", side_tables={"items": table | {"ignore": ["cost"]}})
