import errno
import json
import os
from contextlib import contextmanager
from unittest import mock

import pytest

from recsys.storage import (
    Format,
    StorageError,
    atomic_path,
    inside,
    list_files,
    remove_abandoned_drafts,
    remove_folder,
    temporary_folder,
    write_output,
)
from recsys.stored_fields import Fields

BOX = Format("box", "box.json")


@pytest.fixture
def box(tmp_path):
    with atomic_path(tmp_path / "box") as draft:
        (draft / "inner").mkdir(parents=True)
        (draft / "inner/a").write_text("apples")
        BOX.write(draft, {"count": 3})
    return tmp_path / "box"


def test_a_folder_appears_whole_or_not_at_all(tmp_path):
    def fill_the_disk():
        with atomic_path(tmp_path / "box") as draft:
            draft.mkdir()
            (draft / "a").write_text("apples")
            raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(OSError, match=r"cannot write .*box: No space left"):
        fill_the_disk()
    assert list(tmp_path.iterdir()) == []


def test_a_killed_writer_s_draft_is_removed_and_a_live_one_s_is_not(tmp_path):
    (tmp_path / ".note-killed").mkdir()
    for name in (".writer", "note"):
        (tmp_path / ".note-killed" / name).touch()
    with atomic_path(tmp_path / "note") as first:
        first.write_text("first")
        with atomic_path(tmp_path / "note") as second:
            second.write_text("second")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"note": "first"}


def test_writers_that_replace_nothing_each_get_a_name(tmp_path):
    def slow(draft):
        draft.write_text("slow")
        assert write_output(path, lambda own: own.write_text("quick"), replace=False) == path

    path = tmp_path / "a.b.csv"
    assert write_output(path, slow, replace=False) == tmp_path / "a.b_2.csv"
    assert {own.name: own.read_text() for own in tmp_path.iterdir()} == {
        "a.b.csv": "quick",
        "a.b_2.csv": "slow",
    }


@contextmanager
def still_mapped(name):
    """As on NFS and Windows, the files of this name cannot be removed."""
    unlink = os.unlink

    def busy(path, **options):
        if os.path.basename(path) == name:
            raise OSError(errno.EBUSY, "Device or resource busy")
        unlink(path, **options)

    with mock.patch("os.unlink", busy):
        yield


def test_a_file_that_cannot_be_removed_yet_fails_nothing_and_is_removed_later(box, tmp_path):
    with still_mapped("a"):
        remove_folder(box)
        with atomic_path(box) as draft:
            draft.mkdir()
            with temporary_folder(draft) as staging, temporary_folder(staging) as inner:
                (staging / "a").write_text("staged")
                (inner / "a").write_text("staged")
            (draft / "b").write_text("beans")
            BOX.write(draft, {})
    assert list_files(box) == ["b", "box.json"]
    assert list(BOX.read(box)["files"]) == ["b"]
    assert len(list(tmp_path.rglob("a"))) == 3
    remove_abandoned_drafts(tmp_path)
    assert list(tmp_path.iterdir()) == [box]


def test_any_changed_byte_is_refused_by_name_or_changes_nothing(box):
    expected = {key: own for key, own in BOX.read(box).items() if key != "sha256"}
    for name in ("box.json", "inner/a"):
        whole = (box / name).read_bytes()
        for at in range(len(whole)):
            (box / name).write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
            try:
                BOX.verify(box, found := BOX.read(box))
            except StorageError as error:
                found = str(error)
            assert name in found if isinstance(found, str) else expected.items() <= found.items()
        (box / name).write_bytes(whole)


@pytest.mark.parametrize("name", ["../outside", "/outside", "inner/../../outside", "..\\outside", "link/a"])
def test_a_name_that_leaves_the_folder_is_refused(box, name):
    (box / "link").symlink_to(box.parent)
    with pytest.raises(StorageError, match="leads out of"):
        inside(box, name)


def test_an_old_version_is_upgraded_and_a_newer_one_refused(box):
    second = Format("box", "box.json", upgrades=(lambda old: old | {"dozens": old["count"] / 12},))
    assert second.read(box)["dozens"] == 0.25
    (box / "box.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(StorageError, match="format version 2, and this recsys reads 1; upgrade it"):
        BOX.read(box)


def test_a_field_that_a_file_lacks_has_its_stated_default():
    fields = Fields("name", colour="red")
    assert fields.read({"name": "a"}) == {"name": "a", "colour": "red"}
    with pytest.raises(ValueError, match="'size' is from a newer recsys"):
        fields.read({"name": "a", "size": 1})
