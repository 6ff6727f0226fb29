import errno
import os

import pytest

from worldprobe.errors import InputError
from worldprobe.keys import digest
from worldprobe.store.files import claim, folder_name, write_whole
from worldprobe.store.records import read_versioned, write_json


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_whole(tmp_path / "file", b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(InputError, match="No space left"):
        write_whole(tmp_path / "file", b"new")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"file": b"old"}


@pytest.mark.parametrize("content", ["", "{", "[]", "{}", '{"format": "one"}'])
def test_a_file_that_is_not_ours_is_refused(tmp_path, content):
    (tmp_path / "file").write_text(content)
    with pytest.raises(InputError, match="did not write it"):
        read_versioned(tmp_path / "file", 1)


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    write_json(tmp_path / "file", {"format": 2})
    assert read_versioned(tmp_path / "file", 2) == {"format": 2}
    with pytest.raises(InputError, match="Upgrade"):
        read_versioned(tmp_path / "file", 1)


def test_a_digest_follows_values_and_not_the_order_of_keys():
    assert digest({"a": 1, "b": 2}) == digest({"b": 2, "a": 1}) != digest({"a": 2, "b": 1})


def test_a_folder_has_one_holder_at_a_time(tmp_path):
    with (
        claim(tmp_path / "new", "marker"),
        pytest.raises(InputError, match="in use"),
        claim(tmp_path / "new", "marker"),
    ):
        pass
    with claim(tmp_path / "new", "marker"):
        pass


def test_someones_files_are_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match=r"such as notes\.txt"), claim(tmp_path, "marker"):
        pass
    with pytest.raises(InputError, match="Cannot write"), claim(tmp_path / "notes.txt", "marker"):
        pass
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"notes.txt": "mine"}


@pytest.mark.parametrize("names", [[".marker.partial"], ["marker", "other"]])
def test_our_own_files_do_not_block_a_claim(tmp_path, names):
    for name in names:
        (tmp_path / name).touch()
    with claim(tmp_path, "marker"):
        assert all((tmp_path / name).exists() for name in names)


@pytest.mark.parametrize("name", [".DS_Store", "._notes", "Thumbs.db", "desktop.ini", "Desktop.ini", ".directory"])
def test_what_a_desktop_leaves_behind_does_not_block_a_claim(tmp_path, name):
    (tmp_path / name).write_text("theirs")
    with claim(tmp_path, "marker"):
        assert (tmp_path / name).read_text() == "theirs"


@pytest.mark.parametrize("name", ["w" * 255, "é" * 127, os.fsdecode(b"\xe9" * 255)], ids=["ascii", "utf-8", "latin-1"])
def test_the_longest_name_can_be_written(tmp_path, name):
    write_whole(tmp_path / name, b"new")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {name: b"new"}


def test_long_names_give_short_folders_that_stay_apart():
    one, other = (folder_name("é" * 200 + end) for end in "ab")
    assert one != other
    assert len(one.encode()) <= 100


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("w" * 256, "shorter name"),
        ("folder", "away the folder"),
        ("file/new", "away the file"),
        ("file/a/b", "through"),
    ],
    ids=["long", "folder", "file", "below a file"],
)
def test_a_failed_write_gets_the_advice_for_its_cause(tmp_path, name, advice):
    (tmp_path / "folder").mkdir()
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=advice):
        write_whole(tmp_path / name, b"new")


@pytest.mark.parametrize(
    ("code", "advice"), [(errno.EACCES, "Get permission"), (errno.EROFS, "can be written"), (errno.EDQUOT, "quota")]
)
def test_a_disk_that_refuses_gets_the_advice_for_its_cause(tmp_path, monkeypatch, code, advice):
    def refuse(_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", refuse)
    with pytest.raises(InputError, match=advice):
        write_whole(tmp_path / "file", b"new")
