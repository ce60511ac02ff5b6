import numpy as np
import pandas as pd
import pyarrow.parquet
import pytest
import torch
from torchmetrics.functional.classification import binary_auroc

from recsys.inference import load
from tests.inference.ranker import ranked_rows
from tests.inference.shop import run_command, shop_rows


@pytest.fixture
def predict(artifact, tmp_path):
    pyarrow.parquet.write_table(shop_rows(40, seed=3), tmp_path / "rows.parquet")
    return lambda *arguments: run_command("predict", tmp_path, f"run={artifact}", *arguments)


@pytest.mark.parametrize(("output", "read"), [("out.csv", pd.read_csv), ("new/out.parquet", pd.read_parquet)])
def test_every_row_of_several_files_is_scored_in_order(predict, artifact, tmp_path, output, read):
    rows = shop_rows(500, seed=2)
    (tmp_path / "parts").mkdir()
    for part in range(2):
        pyarrow.parquet.write_table(rows.slice(250 * part, 250), tmp_path / "parts" / f"{part}.parquet")
    expected = load(artifact)(rows)
    auc = binary_auroc(torch.tensor(expected), torch.tensor(rows["clicked"].to_pylist()))
    for _ in range(2):  # The second call replaces the first one's output.
        assert f"AUC {auc:.4f}" in predict("input=parts", f"output={output}").out
        written = read(tmp_path / output)
        assert list(written.columns) == ["probability"]
        np.testing.assert_allclose(written["probability"], expected, atol=1e-6)


def test_an_unlabelled_csv_gives_what_parquet_gives(predict, tmp_path):
    frame = shop_rows(40, seed=3).to_pandas().drop(columns="clicked")
    for column in ("tags", "history", "recency"):
        frame[column] = ["|".join(map(str, bag)) for bag in frame[column]]
    frame.to_csv(tmp_path / "rows.csv")
    assert "no rows have a label" in predict("input=rows.csv").out
    predict("input=rows.parquet", "output=expected.csv")
    lines = (tmp_path / "predictions.csv").read_text().splitlines()
    assert (lines[0], len(lines)) == ("probability", 41)
    assert lines == (tmp_path / "expected.csv").read_text().splitlines()


def test_with_no_output_no_file_is_replaced(predict, tmp_path):
    (tmp_path / "predictions_2.csv").write_text("my notes")
    pyarrow.parquet.write_table(shop_rows(7), tmp_path / "other.parquet")
    assert "predictions.csv, 40 rows" in predict("input=rows.parquet").out
    assert "predictions_3.csv, 7 rows" in predict("input=other.parquet").out
    lines = {path.name: len(path.read_text().splitlines()) for path in tmp_path.glob("*.csv")}
    assert lines == {"predictions.csv": 41, "predictions_2.csv": 1, "predictions_3.csv": 8}


def test_a_column_of_unknown_ids_is_scored_with_a_warning(predict, tmp_path):
    rows = shop_rows(40).to_pydict() | {"user": [f"User {number}" for number in range(40)]}
    pyarrow.parquet.write_table(pyarrow.table(rows), tmp_path / "respelled.parquet")
    outcome = predict("input=respelled.parquet")
    assert "40 rows" in outcome.out
    assert outcome.err.startswith("warning: ")
    assert "ids in column 'user' are unknown to the model" in outcome.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "input=FILE"),
        (["input=absent.csv"], "absent.csv"),
        (["input=rows.parquet", "output=out.xlsx"], "output must end in .csv or .parquet"),
        (["input=rows.parquet", "output=rows.parquet"], "holds more than predictions"),
        (["input=rows.parquet", "output=bad.csv"], "holds more than predictions"),
        (["input=rows.parquet", "run=."], "give the folder of an artifact or of a finished run"),
        (["input=rows.parquet", "output=new.csv", "keep=[id]"], "column 'id' is missing"),
        (["input=rows.parquet", "keep=[probability]"], "keep must be distinct columns"),
        (["input=predictions.csv", "output=predictions.csv"], "is part of the input"),
        (["input=short.parquet"], "column 'user' is missing"),
        (["input=bad.csv"], "bad.csv, line 3: column 'price' holds 'cheap'"),
    ],
)
def test_mistakes_get_one_line_and_change_no_file(predict, tmp_path, arguments, message):
    pyarrow.parquet.write_table(shop_rows(2).drop_columns("user"), tmp_path / "short.parquet")
    (tmp_path / "bad.csv").write_text("user,item,price,tags,history,recency\nu1,1,2.5,,,\nu1,1,cheap,,,\n")
    (tmp_path / "predictions.csv").write_text("probability\n0.5\n")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    outcome = predict(*arguments)
    assert (outcome.status, outcome.err.count("\n")) == (1, 1)
    assert message in outcome.err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("output", ["out.csv", "out.parquet"])
def test_kept_columns_come_first_as_they_were_written(predict, artifact, tmp_path, output):
    rows = shop_rows(9000, seed=5)
    notes = pyarrow.array(["007", 'a, "b"', "9007199254740993"] * 3000)
    (tmp_path / "parts").mkdir()
    for part, table in enumerate(
        (rows[:10].append_column("Note", pyarrow.nulls(10)), rows.append_column("Note", notes)[10:])
    ):
        pyarrow.parquet.write_table(table, tmp_path / "parts" / f"{part}.parquet")
    for _ in range(2):
        assert predict("input=parts", f"output={output}", "keep=[note,tags,clicked]").status == 0
    path, is_csv = tmp_path / output, output.endswith("csv")
    written = pd.read_csv(path, dtype={"note": str}) if is_csv else pd.read_parquet(path)
    assert list(written.columns) == ["note", "tags", "clicked", "probability"]
    assert list(written["note"].fillna("")) == [""] * 10 + notes[10:].to_pylist()
    assert list(written["tags"].fillna("") if is_csv else map("|".join, written["tags"])) == list(
        map("|".join, rows["tags"].to_pylist())
    )
    assert list(written["clicked"]) == rows["clicked"].to_pylist()
    np.testing.assert_allclose(written["probability"], load(artifact)(rows), atol=1e-6)


def test_a_kept_formula_is_text_in_a_csv_and_ids_are_unchanged(predict, tmp_path):
    formulas, ids = (
        ["=1+1", " =A1", "@SUM(A1)", "-1+cmd|'x'!A1", "+\nf()"],
        ["-7", "+4930", "@me", "-x_1", "a=(b)"],
    )
    pyarrow.parquet.write_table(
        shop_rows(10).append_column("note", [formulas + ids]), tmp_path / "in.parquet"
    )
    for output in ("out.csv", "out.parquet"):
        assert predict("input=in.parquet", f"output={output}", "keep=[note]").status == 0
    assert list(pd.read_csv(tmp_path / "out.csv")["note"]) == [f"'{formula}" for formula in formulas] + ids
    assert list(pd.read_parquet(tmp_path / "out.parquet")["note"]) == formulas + ids


def test_labels_in_the_input_change_no_history(ranker_artifact, tmp_path):
    rows = ranked_rows(50, seed=2)
    rows = rows.set_column(rows.column_names.index("at"), "at", [np.array(rows["at"]) + 10**6])
    pyarrow.parquet.write_table(rows, tmp_path / "log.parquet")
    outcome = run_command("predict", tmp_path, f"run={ranker_artifact}", "input=log.parquet")
    assert "no label is read" in outcome.out
    np.testing.assert_allclose(
        pd.read_csv(tmp_path / "predictions.csv"), load(ranker_artifact)(rows), rtol=1e-5
    )
