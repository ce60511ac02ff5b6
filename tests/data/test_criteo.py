import bz2
import gzip
import tarfile

import pyarrow as pa
import pytest

from recsys.data import DataError
from recsys.data.arrays import plain
from recsys.data.parse.rows import parse_rows, read_ids, read_numbers
from recsys.data.readers import text
from recsys.data.readers.reading import read_files
from recsys.data.readers.row_file import Findings
from recsys.data.schema import CRITEO
from tests.data.criteo_rows import HEADER, as_text, make_rows

ROWS = make_rows(6)
CLEAN = as_text(ROWS)
LONG_NAMES = [n.replace("I", "integer_feature_").replace("C", "categorical_feature_") for n in HEADER]


def read(path, **options):
    def checked(rows):
        parse_rows(rows, CRITEO)
        return rows

    return pa.concat_tables(read_files([path], CRITEO, checked, Findings(), **options))


def as_fields(table):
    numbers = [read_numbers(plain(table[name]), name) for name in (CRITEO.label, *CRITEO.dense)]
    columns = [[f"{value:g}".replace("nan", "") for value in column] for column in numbers]
    columns += [read_ids(plain(table[name]), name).fill_null("").to_pylist() for name in CRITEO.categorical]
    return [list(row) for row in zip(*columns, strict=True)]


def with_field(rows, row, column, value):
    rows = [list(fields) for fields in rows]
    rows[row][column] = value
    return rows


SAME_ROWS = {
    "clean": CLEAN,
    "commas": as_text(ROWS, ","),
    "semicolons and CRLF": as_text(ROWS, ";", "\r\n"),
    "spaces after commas": as_text([HEADER, *ROWS], ", "),
    "BOM": "\ufeff" + CLEAN,
    "BOM and blank line": "\ufeff\n" + CLEAN,
    "no final newline": CLEAN[:-1],
    "blank lines": "\n" + as_text(ROWS, newline="\n\n") + "  \n",
    "empty spreadsheet rows": as_text([*ROWS[:2], [""] * 40, *ROWS[2:]], ","),
    "header in another case": as_text([[name.swapcase() for name in HEADER], *ROWS]),
    "long names": as_text([LONG_NAMES, *ROWS]),
    "numbered header": as_text([[str(n) for n in range(40)], *ROWS], ","),
    "title": 'Clicks, "March"\n\n' + as_text([HEADER, *ROWS], ","),
    "reversed columns": as_text([row[::-1] for row in [HEADER, *ROWS]]),
    "index column": as_text([["", *HEADER], *([str(n), *row] for n, row in enumerate(ROWS))], ","),
    "index column, no header": as_text([[str(n), *row] for n, row in enumerate(ROWS)], ","),
    "shuffled index": as_text([[str(n * 5 % 7), *row] for n, row in enumerate(ROWS)], ","),
    "index and numbered header": as_text(
        [["", *map(str, range(40))], *([str(n), *row] for n, row in enumerate(ROWS))], ","
    ),
    **{
        f"header from {prefix}{first}": as_text([[f"{prefix}{n + first}" for n in range(40)], *ROWS], ",")
        for prefix, first in (("_", 1), ("_c", 0), ("V", 1), ("column_", 1))
    },
    "trailing separator": as_text(ROWS, newline="\t\n"),
    "quoted": as_text([[f'"{field}"' for field in row] for row in [HEADER, *ROWS]], ","),
    "floats": CLEAN.replace("\t260\t", "\t260.0\t"),
    "missing count spelt out": as_text(with_field(ROWS, 3, 3, "NA")),
}


@pytest.mark.parametrize("form", SAME_ROWS)
def test_resaved_files_give_the_same_rows(tmp_path, form):
    path = tmp_path / "rows.txt"
    path.write_bytes(SAME_ROWS[form].encode())
    assert as_fields(read(path)) == ROWS


@pytest.mark.parametrize(("name", "compress"), [("day_0.gz", gzip.compress), ("rows.tsv.bz2", bz2.compress)])
def test_compressed_files_are_read_whole_or_refused(tmp_path, name, compress):
    rows = make_rows(3000)
    path, content = tmp_path / name, compress(as_text(rows).encode())
    path.write_bytes(content)
    assert as_fields(read(path)) == rows
    for cut in (len(content) // 2, len(content) - 4):
        path.write_bytes(content[:cut])
        with pytest.raises(DataError, match=f"{name} cannot be read"):
            read(path)


def test_the_published_archive_is_read_in_place(tmp_path):
    rows = make_rows(3000)
    (tmp_path / "rows").write_text(as_text(rows))
    path = tmp_path / "dac_sample.tar.gz"
    with tarfile.open(path, "w:gz") as archive:
        archive.add(tmp_path / "rows", "./dac_sample.txt")
    assert as_fields(read(path)) == rows
    path.write_bytes(path.read_bytes()[:-2000])
    with pytest.raises(DataError, match="cannot be read"):
        read(path)


FAULTS = {
    "": "has no rows",
    as_text([HEADER]): "has no rows",
    "Clicks\n" + CLEAN: "line 1: expected Criteo's 40 columns.*found 1 column$",
    as_text([ROWS[0][:20], *ROWS]): "line 1: .*found 20 columns",
    as_text([["7", *row] for row in with_field(ROWS, 0, 39, "a")]): "line 1: .*found 41 columns",
    CLEAN + "\n1\t2\n": "line 8: expected 40 columns.*found 2",
    as_text([row[1:] for row in ROWS]): "no label column",
    as_text(with_field(ROWS, 2, 0, "2")): "line 3: column 'label' holds '2', which is not 0 or 1",
    as_text(with_field(ROWS, 2, 0, "")): "line 3: column 'label' holds an empty value",
    "\n" + as_text(with_field(ROWS, 4, 5, "1,5")): "line 6: column 'I5' holds '1,5', which is not a number",
    as_text(with_field(ROWS, 1, 5, "4.406")): "line 2: column 'I5' holds '4.406', which is not a whole",
    as_text(with_field(ROWS, 0, 5, "inf")): "line 1: column 'I5' holds 'inf', which is not a finite",
    as_text(with_field(ROWS, 1, 39, '"abc')): "line 2: a quote is not closed",
    as_text(with_field([HEADER, *ROWS], 0, 7, "other")): "line 1: column 'I7' is missing",
    as_text(with_field([HEADER, *ROWS], 0, 7, "I6")): "line 1: column 'I6' appears more than once",
    as_text([*ROWS, HEADER, *ROWS]): "line 1: this looks like a row, but the header is on line 7",
    as_text([HEADER, *ROWS, HEADER, *ROWS]): "line 8: the header is repeated",
    "x" * 5_000_000: "line 1: longer than 4,194,304",
}


@pytest.mark.parametrize(("content", "message"), FAULTS.items(), ids=FAULTS.values())
def test_a_fault_names_file_line_and_cause(tmp_path, content, message):
    path = tmp_path / "rows.txt"
    path.write_text(content)
    with pytest.raises(DataError, match=rf"rows\.txt.*{message}"):
        read(path)


def test_lines_are_counted_across_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "_BLOCK_CHARACTERS", 4096)
    path = tmp_path / "rows.txt"
    path.write_text(as_text([HEADER, [""] * 40, *with_field(make_rows(200), 150, 1, "x")], newline="\n\n"))
    with pytest.raises(DataError, match="line 305: column 'I1' holds 'x'"):
        read(path)


@pytest.mark.parametrize("encoding", ["utf-16", "latin-1"])
def test_other_encodings_are_refused(tmp_path, encoding):
    content = as_text(with_field(make_rows(400), 399, 20, "café")).encode(encoding)
    path = tmp_path / "rows.txt"
    path.write_bytes(content)
    with pytest.raises(DataError, match="not UTF-8"):
        read(path)


@pytest.mark.parametrize(
    ("name", "rows", "labelled"),
    [
        ("criteo_csv_header_floats.txt", 200, True),
        ("criteo_csv_numeric_header.txt", 100, True),
        ("criteo_1tb_tsv.gz", 1000, True),
        ("criteo_tsv_nolabel.txt", 100, False),
    ],
)
def test_public_forms(public_data, name, rows, labelled):
    table = read(public_data / "forms" / name, require_label=False)
    assert len(table) == rows
    assert table.column_names == HEADER[0 if labelled else 1 :]
    assert {len(value) for value in table["C2"].to_pylist()} == {8}
