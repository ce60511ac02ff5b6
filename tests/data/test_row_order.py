"""A file of n rows gives n predictions, in order, or a refusal that names the line."""

import pytest

from recsys.data import DataError, read_batches
from recsys.data.readers import text
from tests.data.click_log import as_json_lines
from tests.data.shop_log import ROWS, as_csv, as_parquet, prepared, saved

RENAMED = [
    {"y": row["y"], "item": row["item"], "visitor": row["user"], "price": row["price"]} for row in ROWS
]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("log")
    return prepared(folder / "log.csv", as_csv(), ignore=["price"], cache_dir=str(folder)).encoder


def count(path, content, encoder):
    return sum(map(len, read_batches(saved(path, content), encoder, labels=False)))


@pytest.mark.parametrize("block", [1, 1000])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("user,item\nu1,1\n,\nu2,2\n", "line 3: a line with no values"),
        ("user\titem\nu1\t1\nu2\t2\n\t\n", "line 4: a line with no values"),
        ("y,user,item\n1,u1,1\n,,\n0,u2,2\n", "line 3: a line with no values"),
        ("user,item,note\nu1,1,a\n,\nu2,2,b\n", "line 3: a line with no values"),
        ('user,item\n"u1,1\nu2",2\nu3,3\n', "line 2: a quote opens a value that runs to line 3"),
        ('user,item,note\nu1,1,"5 inch\nu2,2,wide"\n', "line 2: a quote opens a value that runs to line 3"),
        ("user,item\nu1,1\nu2,2\nTotal,3\n", "line 4: this looks like a total"),
        ("user,item\nu1,1\nuser,item\nu2,2\n", "line 3: the header is repeated"),
    ],
)
def test_a_line_that_would_shift_the_predictions_is_named(
    tmp_path, monkeypatch, encoder, block, content, message
):
    monkeypatch.setattr(text, "_BLOCK_CHARACTERS", block)
    with pytest.raises(DataError, match=message):
        count(tmp_path / "new.csv", content, encoder)


@pytest.mark.parametrize(
    "content",
    [
        'user,item\nu1,1\n"",\nu2,2\n',
        "user,item\n\nu1,1\n\nu2,2\nu3,\n\n",
        "user,item,note\nu1,1,\n,,a\nu2,2,\n",
        'user,item,note\nu1,1,"a\n,,\nb"\nu2,2,\nu3,3,\n',
        "y,user,item\n1,u1,1\n0,u2,2\n1,u3,3\n,,\n,,\n",
    ],
)
def test_three_rows_give_three_predictions(tmp_path, encoder, content):
    assert count(tmp_path / "new.csv", content, encoder) == 3


def test_the_first_row_of_a_file_with_no_header_is_not_lost(tmp_path):
    rows = as_csv().partition("\n")[2]
    encoder = prepared(tmp_path / "log.csv", rows, columns=list(ROWS[0])).encoder
    with pytest.raises(DataError, match="line 1: a line with no values"):
        count(tmp_path / "new.csv", ",,\n3,u1,1.5\n", encoder)


@pytest.mark.parametrize("write", [as_csv, as_parquet, as_json_lines])
def test_a_column_that_was_renamed_is_not_taken_for_an_empty_one(tmp_path, encoder, write):
    files = {"0": write(ROWS[:300]), "1": write(RENAMED[300:])}
    with pytest.raises(DataError, match=r"log/1.*: column 'user' is missing, .*renamed.* lack 'visitor'"):
        count(tmp_path / "log", files, encoder)
    with pytest.raises(DataError, match="is missing, and seems to be renamed"):
        prepared(tmp_path / "log")


def test_a_key_that_was_renamed_within_a_file(tmp_path, encoder):
    with pytest.raises(DataError, match="line 4: column 'user' is missing, and seems to be renamed"):
        count(tmp_path / "new.jsonl", as_json_lines(ROWS[:3] + RENAMED[:3]), encoder)
    assert count(tmp_path / "new.jsonl", as_json_lines([*ROWS[:2], {"item": 1}]), encoder) == 3
