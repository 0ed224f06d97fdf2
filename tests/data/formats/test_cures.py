"""Each command that an error advises is run as it stands, and the data must then open."""

import gzip
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

from shmring import ShmringError
from shmring._cli.main import main
from shmring.data import TarShards, TFRecords, Tokens
from tests.data.formats.write_by_tools import FOLDER, RECORDS
from tests.data.writers import write_shards, write_tar

pytestmark = pytest.mark.rest

AWKWARD = '-it\'s "a" $HOME `echo` {1,2} [*] \\ ;猫\n'


@pytest.fixture
def folder(tmp_path):
    (tmp_path / AWKWARD).mkdir()
    return tmp_path / AWKWARD


def follow_advice(read):
    with pytest.raises(ShmringError) as caught:
        read()
    command = re.search(r"(?:with|run) `(.*)`\.$", str(caught.value), re.DOTALL)[1]
    path = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    subprocess.run(command, shell=True, check=True, timeout=60, env={**os.environ, "PATH": path})


def compress(tool, content):
    if not shutil.which(tool):
        pytest.skip(f"{tool} is not installed")
    return subprocess.run([tool, "-c"], input=content, capture_output=True, check=True).stdout


@pytest.mark.parametrize(
    ("tool", "suffix"),
    [
        ("gzip", ".tar.gz"),
        ("gzip", ".tgz"),
        ("gzip", ".tar"),
        ("bzip2", ".tar.bz2"),
        ("xz", ".tar.xz"),
        ("zstd", ".tar.zst"),
        ("lz4", ".tar.lz4"),
    ],
)
def test_a_compressed_shard_opens_after_the_advised_command(tmp_path, folder, tool, suffix):
    wanted = write_shards(tmp_path, 1, size=7000)
    (folder / (AWKWARD + suffix)).write_bytes(
        compress(tool, (tmp_path / "train-000.tar").read_bytes())
    )
    follow_advice(lambda: TarShards(folder))
    assert list(TarShards(folder)) == wanted and os.listdir(folder) == [AWKWARD + ".tar"]


@pytest.mark.parametrize("compression", ["gzip", "zlib"])
def test_tensorflows_compressed_files_open_after_the_advised_command(folder, compression):
    shutil.copytree(FOLDER / "tensorflow" / compression, folder, dirs_exist_ok=True)
    follow_advice(lambda: TFRecords(folder))
    assert [record["label"][0] for record in TFRecords(folder)] == list(range(RECORDS))


@pytest.mark.parametrize("name", ["a.bin", "a.bin.gz", "a.npy.gz"])
def test_compressed_tokens_open_after_the_advised_command(folder, name):
    (folder / name).write_bytes(gzip.compress(np.arange(8, dtype="<u2").tobytes()))
    follow_advice(lambda: Tokens(folder, 8, "uint16"))
    assert Tokens(folder, 8, "uint16")[0].tolist() == list(range(8))


def test_no_advised_command_loses_a_file(tmp_path):
    (packed := tmp_path / "a.tar.gz").write_bytes(
        cut := gzip.compress(np.random.default_rng(0).bytes(50_000))[:-100]
    )
    with pytest.raises(subprocess.CalledProcessError):
        follow_advice(lambda: TarShards(packed))
    assert packed.read_bytes() == cut
    (tmp_path / "a.tar").touch()
    with pytest.raises(ShmringError, match="leave this one out") as caught:
        TarShards(packed)
    assert "`" not in str(caught.value)


def test_a_change_that_the_index_cannot_see_is_cured_by_the_advised_command(folder):
    filler = [("a.bin", bytes(40_000)), ("z.bin", bytes(40_000))]
    path = write_tar(folder / f"{AWKWARD}.tar", [filler[0], ("m.txt", b"old"), filler[1]])
    assert main(["index", str(path)]) == 0
    write_tar(path, [filler[0], ("n.txt", b"new"), filler[1]])
    follow_advice(lambda: TarShards(path)[1])
    assert TarShards(path)[1]["txt"] == b"new"


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("files", [["a.jpg", "b.jpg", "a.cls"], ["a.cls", "link.cls"]])
def test_the_advised_options_of_tar_give_a_shard_without_a_warning(tmp_path, files):
    (source := tmp_path / "in").mkdir()
    for name in ("a.jpg", "b.jpg", "a.cls"):
        (source / name).touch()
    if "link.cls" in files:
        (source / "link.cls").symlink_to("a.cls")
    path = tmp_path / "a.tar"
    subprocess.run(["tar", "-cf", path, "-C", source, *files], check=True)
    with pytest.warns(UserWarning) as caught:
        TarShards(path)
    options = re.findall(r" (--[\w=-]+)", str(caught[0].message))
    subprocess.run(["tar", *options, "-cf", path, "-C", source, "."], check=True)
    assert sum(len(sample) - 1 for sample in TarShards(path)) == len(os.listdir(source))
