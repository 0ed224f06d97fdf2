import json
import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from shmring._cli.main import main
from shmring.data import JsonLines, TarShards, TFRecords
from shmring.data._formats import tar
from tests.data.writers import flip_byte, write_shards, write_tar, write_tfrecord

pytestmark = pytest.mark.rest


@pytest.fixture
def scanned(monkeypatch):
    """The names of the shards that have been walked through."""
    names, index = [], tar._Scan.index

    def noting(scan):
        names.append(os.path.basename(scan._file.name))
        return index(scan)

    monkeypatch.setattr(tar._Scan, "index", noting)
    return names


def test_the_index_is_built_once_and_outside_the_data(tmp_path, cache, scanned):
    wanted = write_shards(tmp_path)
    assert list(TarShards(tmp_path)) == list(TarShards(tmp_path)) == wanted
    assert list(TarShards(tmp_path / "train-001.tar")) == wanted[5:10]
    assert len(scanned) == len(list(cache.iterdir())) == len(list(tmp_path.iterdir())) == 3


def test_the_command_saves_an_index_that_travels_with_the_shards(tmp_path, cache, scanned, capsys):
    (folder := tmp_path / "data").mkdir()
    wanted = write_shards(folder)
    write_tfrecord(folder / "a.tfrecord", range(4))
    assert main(["index", str(folder), "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {"shards": 4, "samples": 19, "warnings": []}
    copy = shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copyfile)
    scanned.clear()
    assert list(TarShards(copy)) == wanted and len(TFRecords(copy)) == 4
    assert scanned == [] and not cache.exists()
    assert main(["index", str(tmp_path / "absent")]) == 2


@pytest.mark.parametrize("beside", [False, True])
@pytest.mark.parametrize("same_time", [False, True])
def test_a_changed_shard_of_the_same_size_is_indexed_again(tmp_path, beside, same_time):
    path = write_tar(tmp_path / "a.tar", [("a.txt", b"old")])
    assert main(["index", str(path)]) == 0 if beside else len(TarShards(path)) == 1
    before = path.stat()
    write_tar(path, [("b.txt", b"new"), ("c.txt", b"newer")])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns + (0 if same_time else 1)))
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # That clock ticks only now and then.
        path.chmod(0o644)
    assert path.stat().st_size == before.st_size
    assert [entry["txt"] for entry in TarShards(path)] == [b"new", b"newer"]


@pytest.mark.parametrize("damage", [0, 30, -20, -1, "cut", "empty"])
def test_a_damaged_index_is_noticed_and_built_again(tmp_path, cache, damage, caplog, scanned):
    wanted = write_shards(tmp_path, 1)
    TarShards(tmp_path)
    (index,) = cache.iterdir()
    if isinstance(damage, int):
        flip_byte(index, damage)
    else:
        os.truncate(index, index.stat().st_size - 16 if damage == "cut" else 0)
    assert list(TarShards(tmp_path)) == list(TarShards(tmp_path)) == wanted
    assert "is damaged" in caplog.text and len(scanned) == 2


def test_an_index_of_version_1_is_read(scanned, cache):
    folder = Path(__file__).with_name("version1")  # Never write these files anew.
    assert list(TarShards(folder)) == [
        {"__key__": "a", "cls": b"1", "txt": b"first"},
        {"__key__": "b", "txt": b"second"},
    ]
    assert list(TFRecords(folder, raw=True)) == [b"first", b"second"]
    assert list(JsonLines(folder)) == ["first", {"second": 2}]
    assert scanned == [] and not cache.exists()


def test_without_a_place_to_save_it_the_dataset_works_and_warns(tmp_path, monkeypatch):
    wanted = write_shards(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "train-000.tar"))
    with pytest.warns(UserWarning, match="XDG_CACHE_HOME"):
        assert list(TarShards(tmp_path)) == wanted


def test_ranks_that_start_together_leave_a_whole_index(tmp_path, cache, scanned):
    wanted, context = write_shards(tmp_path, 40), multiprocessing.get_context("fork")
    start = context.Barrier(6)

    def rank():
        start.wait(30)
        sys.exit(list(TarShards(tmp_path)) != wanted)

    ranks = [context.Process(target=rank) for _ in range(6)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(60)
    assert [process.exitcode for process in ranks] == [0] * 6
    assert list(TarShards(tmp_path)) == wanted and not scanned and len(list(cache.iterdir())) == 40


def test_a_pickled_dataset_stands_alone(tmp_path):
    wanted = write_shards(tmp_path)
    assert list(pickle.loads(pickle.dumps(TarShards(tmp_path)))) == wanted


def test_many_shards_need_few_descriptors(tmp_path):
    write_shards(tmp_path, 1, 1)
    for number in range(1, 1000):
        os.link(tmp_path / "train-000.tar", tmp_path / f"train-{number:03}.tar")
    code = f"""
import resource, shmring.data
resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
shards = shmring.data.TarShards({str(tmp_path)!r})
print(sum(len(b["cls"]) for b in shmring.RingLoader(shards, 50, shuffle=True, num_workers=1)))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=60) == "1000\n"


@pytest.mark.parametrize(("copied_bytes", "hard_limit"), [(None, 300), (0, 1000)])
def test_many_datasets_open_under_a_low_limit_of_descriptors(tmp_path, copied_bytes, hard_limit):
    write_shards(tmp_path, 1, 1)
    code = f"""
import resource
from shmring import RingLoader, data
if {copied_bytes} is not None:
    data._storage.indexing._MOST_COPIED_BYTES = {copied_bytes}
resource.setrlimit(resource.RLIMIT_NOFILE, (200, {hard_limit}))
mix = data.Mix([data.TarShards({str(tmp_path)!r}) for _ in range(400)], [1] * 400)
print(sum(len(b["cls"]) for b in RingLoader(mix, 50, num_workers=1, start_method="spawn")))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=60) == "400\n"
