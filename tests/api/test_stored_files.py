import errno
import json
import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pyarrow.parquet
import pytest

import recsys
from recsys.storage import list_files
from tests.inference.shop import run_command


@pytest.fixture
def run(fit, rows):
    return fit(rows, output_dir="run")


@pytest.fixture
def no_program(monkeypatch):
    """Tracing it is most of a small export's time."""
    monkeypatch.setattr(
        "recsys.export.artifact.save_program", lambda *arguments: arguments[-1].write_text("program")
    )


def test_a_flipped_byte_is_refused_by_name_or_changes_no_prediction(run, rows, no_program):
    draw, refused = random.Random(0), set()
    for folder in (run.path, run.export(output_dir="artifact")):
        expected = recsys.load(folder).predict(rows[:20])
        for name in list_files(folder):
            path, whole = folder / name, (folder / name).read_bytes()
            for at in draw.sample(range(len(whole)), min(len(whole), 3)):
                path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
                try:
                    assert (recsys.load(folder).predict(rows[:20]) == expected).all()
                except recsys.UserError as error:
                    refused |= {path} if str(path) in str(error) else {str(error)}
            path.write_bytes(whole)
    needed = [*Path("run/model").rglob("*.*"), *Path("artifact").rglob("*.*")]
    assert refused == set(needed) - {Path("artifact/report.json")}


def test_another_runs_weights_are_refused(run, fit, rows):
    shutil.copy(fit(rows, seed=1).path / "model/weights.safetensors", "run/model")
    with pytest.raises(ValueError, match=r"weights\.safetensors does not match its checksum"):
        recsys.load("run")


def edit_manifest(path, change):
    manifest = json.loads(path.read_text())
    del manifest["sha256"]
    change(manifest)
    path.write_text(json.dumps(manifest))


def test_a_name_outside_the_folder_is_refused(run, no_program):
    Path("outside").write_text("mine")
    artifact, (checkpoint,) = run.export(), Path("run/checkpoints").iterdir()
    for path in (artifact / "manifest.json", Path("run/model/model.json")):
        edit_manifest(path, lambda manifest: manifest["files"].update({"../../outside": {"sha256": ""}}))
        with pytest.raises(ValueError, match="leads out of"):
            recsys.load(path.parent)
    path, whole = checkpoint / "checkpoint.json", (checkpoint / "checkpoint.json").read_text()
    edit_manifest(path, lambda manifest: manifest["files"].update({"../../../outside": ""}))
    with pytest.raises(ValueError, match="leads out of"):
        recsys.fit(resume="run", output_dir="new")
    path.write_text(whole)
    edit_manifest(path, lambda manifest: manifest["tensors"]["tables.user"]["blocks"][0].update(file="../x"))
    with pytest.raises(ValueError, match=r"'\.\./x' is not among its files"):
        recsys.fit(resume="run", output_dir="new")
    assert Path("outside").read_text() == "mine"
    assert not Path("new").exists()


def test_a_model_that_links_elsewhere_is_neither_read_nor_written(run):
    Path("run/model").rename("elsewhere")
    Path("run/model").symlink_to(Path("elsewhere").resolve())
    before = {path: path.read_bytes() for path in Path().rglob("*.*") if path.is_file()}
    for use in (
        lambda: recsys.load("run"),
        run.export,
        lambda: recsys.fit(resume="run", trainer={"epochs": 2}),
    ):
        with pytest.raises(ValueError, match="'model' leads out of"):
            use()
    assert {path: path.read_bytes() for path in before} == before


def test_exports_at_once_get_their_own_folders(run, no_program):
    with ThreadPoolExecutor(3) as pool:
        paths = list(pool.map(lambda _: run.export(), range(3)))
    assert sorted(path.name for path in paths) == ["export_8bit", "export_8bit_2", "export_8bit_3"]


def test_a_full_disk_is_one_line_that_names_the_output(run, rows, no_program):
    pyarrow.parquet.write_table(rows[:5], "rows.parquet")
    commands = {
        "out": ("quantize_export", "output_dir=out"),
        "out.csv": ("predict", "input=rows.parquet", "output=out.csv"),
        "out.json": ("evaluate", "input=rows.parquet", "output=out.json"),
    }
    run.export(output_dir="first")  # So that the cache is built.
    before = sorted(os.listdir())
    with mock.patch.object(os, "fsync", side_effect=OSError(errno.ENOSPC, "No space left on device")):
        for output, (name, *arguments) in commands.items():
            error = run_command(name, ".", "run=run", *arguments).err
            assert error.startswith("error: cannot write ")
            assert error.endswith(f"{output}: No space left on device\n")
    assert sorted(os.listdir()) == before
