"""The files of the prefix cache on disk, with no model."""

import os
import random
import shutil
import stat
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from octavo.errors import ConfigurationError
from octavo.scheduler.disk.entry_files import EntryFiles
from octavo.scheduler.disk.folder import SUBFOLDER, open_folder

KIB = 1024
on_posix = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no modes")


def open_files(path, limit=2**30, identity=b"model"):
    return EntryFiles(open_folder(str(path), limit), identity)


def content(key, size=4000):
    return random.Random(key).randbytes(size)


def write(files, key, seconds=1, size=4000):
    files.write(key, [memoryview(content(key, size))], 0, seconds * 10**9)


def is_readable(files, key, size=4000):
    piece = bytearray(size)
    return files.read(key, [memoryview(piece)]) is not None and piece == content(key, size)


def entries(path):
    return sorted((path / SUBFOLDER).glob("*.kv"))


def test_pieces_larger_than_the_buffer_come_back_with_their_count(tmp_path):
    pieces = [content(bytes([size % 251]), size) for size in (5, 1500 * KIB, 0, 700 * KIB, 700 * KIB, 9)]
    open_files(tmp_path).write(b"key", list(map(memoryview, pieces)), 3, 0)
    found = [bytearray(len(piece)) for piece in pieces]
    assert open_files(tmp_path).read(b"key", list(map(memoryview, found))) == 3
    assert found == pieces
    assert not open_files(tmp_path, identity=b"another").has(b"key")


def test_no_changed_byte_and_no_other_length_is_read(tmp_path):
    files = open_files(tmp_path)
    write(files, b"key", size=20)
    [path] = entries(tmp_path)
    whole = path.read_bytes()
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(len(whole))]
    for damaged in (*flipped, *(whole[:end] for end in range(len(whole))), whole + b"\0", bytes(len(whole))):
        path.write_bytes(damaged)
        assert files.read(b"key", [memoryview(bytearray(20))]) is None
        assert not path.exists()


def test_the_oldest_go_first_whichever_model_they_are_of(tmp_path):
    first, second = open_files(tmp_path, 40 * KIB), open_files(tmp_path, 40 * KIB, b"another")
    for number in range(10):
        write((first, second)[number % 2], b"%d" % number, seconds=10 + number)
    assert first.touch(b"0", 30 * 10**9)
    write(first, b"10", seconds=31)
    assert [number for number in range(11) if not (first, second)[number % 2].has(b"%d" % number)] == [1, 2]
    with pytest.raises(OSError, match="Raise --prefix-cache-dir-gb"):
        write(first, b"large", size=41 * KIB)
    assert len(entries(tmp_path)) == 9


def test_writers_keep_to_one_limit_together(tmp_path):
    def fill(number):
        files, counts = open_files(tmp_path, 80 * KIB), []
        for index in range(40):
            write(files, b"%d %d" % (number, index), seconds=index)
            with files.folder._locked():
                counts.append(len(entries(tmp_path)))
        return max(counts)

    with ThreadPoolExecutor(3) as threads:
        assert max(threads.map(fill, range(3))) == 20
    files = open_files(tmp_path)
    keys = [b"%d %d" % (number, index) for number in range(3) for index in range(40)]
    assert sum(is_readable(files, key) for key in keys) == len(entries(tmp_path)) >= 18


def test_only_entries_are_ever_deleted(tmp_path):
    files = open_files(tmp_path, 8 * KIB)
    write(files, b"first")
    [entry] = entries(tmp_path)
    others = [tmp_path / "notes.txt", tmp_path / entry.name, entry.with_name("notes.kv"), entry.with_suffix(".kv.bak")]
    for path in others:
        path.write_bytes(bytes(9 * KIB))
        os.utime(path, (0, 0))
    for number in range(5):
        write(files, b"%d" % number, seconds=2 + number)
    assert not entry.exists() and is_readable(files, b"4")
    files.remove_all()
    assert all(path.exists() for path in others) and not files.has(b"4")


@pytest.mark.parametrize("name", ["usage", "secret"])
def test_a_damaged_count_or_secret_is_made_again(tmp_path, name):
    files = open_files(tmp_path, 8 * KIB)
    for number in range(4):
        write(files, b"%d" % number, seconds=number)
        (tmp_path / SUBFOLDER / name).write_bytes(bytes(12))
        assert len(entries(tmp_path)) <= 2
    assert open_files(tmp_path).has(b"3") == (name == "usage")


def test_what_is_saved_after_the_folder_was_deleted_is_found_again(tmp_path):
    files = open_files(tmp_path, 64 * KIB)
    shutil.rmtree(tmp_path / SUBFOLDER)
    write(files, b"later")
    assert is_readable(open_files(tmp_path, 64 * KIB), b"later")


def test_names_differ_from_folder_to_folder(tmp_path):
    for name in "ab":
        write(open_files(tmp_path / name), b"key")
    [first], [second] = (entries(tmp_path / name) for name in "ab")
    assert not set(first.stem.split("-")) & set(second.stem.split("-"))


@on_posix
def test_only_the_owner_can_read_and_the_users_folder_keeps_its_mode(tmp_path):
    (tmp_path / SUBFOLDER).mkdir()
    for path in (tmp_path, tmp_path / SUBFOLDER):
        path.chmod(0o755)
    write(open_files(tmp_path), b"key")
    assert {stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / SUBFOLDER).iterdir()} == {0o600}
    assert [stat.S_IMODE(path.stat().st_mode) for path in (tmp_path, tmp_path / SUBFOLDER)] == [0o755, 0o700]


@on_posix
def test_a_file_or_a_link_in_the_folders_place_is_refused(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / SUBFOLDER).symlink_to(tmp_path / "elsewhere")
    for path in (tmp_path / "file", tmp_path):
        with pytest.raises(ConfigurationError, match="Give --prefix-cache-dir a folder of your own"):
            open_files(path)
    assert not any((tmp_path / "elsewhere").iterdir())
