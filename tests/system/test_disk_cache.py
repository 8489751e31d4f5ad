import stat
import subprocess
import sys

import pytest

from demur.errors import DemurError
from demur.system.disk_cache import DiskCache

MIB = 2**20


def test_values_outlive_the_process_and_only_the_user_reads_them(tmp_path):
    DiskCache(tmp_path / "new", MIB).put({b"a": b"1", b"b": b"2"})
    assert DiskCache(tmp_path / "new", MIB).get([b"b", b"c"]) == {b"b": b"2"}
    for path in [tmp_path / "new", *(tmp_path / "new").iterdir()]:
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0


def test_it_keeps_within_its_size_by_dropping_what_was_used_longest_ago(tmp_path):
    cache = DiskCache(tmp_path, MIB)
    keys = [bytes([number]) for number in range(30)]
    for key in keys:
        cache.put({key: bytes(100_000)})
        cache.get(keys[:1])
    cache.put({b"too large": bytes(2 * MIB)})
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= MIB
    assert set(cache.get([*keys, b"too large"])) == {keys[0], *keys[-9:]}


def test_two_processes_can_fill_it_at_once(tmp_path):
    code = """if True:
        import logging, pathlib, sys
        from demur.system.disk_cache import DiskCache
        cache = DiskCache(pathlib.Path(sys.argv[1]), 2**20)
        for number in range(150):
            key = str(number % 40).encode()
            cache.put({key: key * 20_000})
            assert all(value == key * 20_000 for value in cache.get([key]).values())
        assert cache.enabled
    """
    processes = [subprocess.Popen([sys.executable, "-c", code, tmp_path]) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]


@pytest.mark.parametrize("fault", ["cache.sqlite", "."])
def test_one_that_cannot_be_used_is_passed_over_with_one_warning(fault, tmp_path, caplog):
    file = (tmp_path / "cache" / fault).resolve()
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(b"not a database, nor a folder" * 100)
    cache = DiskCache(tmp_path / "cache", MIB)
    cache.put({b"a": b"1"})
    assert cache.get([b"a"]) == {}
    assert caplog.text.count("Going on without the cache") == 1


def test_the_environment_moves_it_or_turns_it_off(tmp_path, monkeypatch):
    monkeypatch.setenv("DEMUR_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("DEMUR_CACHE_MIB", "0")
    DiskCache.of_user().put({b"a": b"1"})
    assert not list(tmp_path.iterdir())
    monkeypatch.setenv("DEMUR_CACHE_MIB", "1")
    DiskCache.of_user().put({b"a": b"1"})
    assert DiskCache(tmp_path, MIB).get([b"a"]) == {b"a": b"1"}
    monkeypatch.setenv("DEMUR_CACHE_MIB", "2 GB")
    with pytest.raises(DemurError, match="DEMUR_CACHE_MIB"):
        DiskCache.of_user()
