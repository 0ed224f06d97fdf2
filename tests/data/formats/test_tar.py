import os
import random
import subprocess
import tarfile

import pytest
import torch

from shmring import RingLoader, ShmringError
from shmring.data import BlockShuffle, TarShards
from tests.data.writers import flip_byte, sample, write_shards, write_tar, write_webdataset

pytestmark = pytest.mark.rest

NAMES = [
    "a.jpg",
    "a.seg.PNG",
    "dir.v1/deep/b.cls",
    "dir.v1/deep/b.jpg",
    f"{'long' * 20}/{'name' * 15}.txt",
    "猫 ñ.jpg",
]


def by_webdataset(path):
    dataset = pytest.importorskip("webdataset").WebDataset(str(path), shardshuffle=False)
    dropped = ("__url__", "__local_path__")
    return [{k: v for k, v in entry.items() if k not in dropped} for entry in dataset]


def test_reads_what_webdataset_wrote(tmp_path):
    path = write_webdataset(tmp_path / "a.tar", range(9))
    shards = TarShards(path)
    assert list(shards) == [sample(number) for number in range(9)] == by_webdataset(path)
    assert shards[-1] == sample(8)


@pytest.mark.parametrize("format", ["gnu", "oldgnu", "pax", "ustar"])
def test_groups_gnu_tars_files_as_webdataset_does(tmp_path, format):
    for name in [*NAMES, "README", "__meta__"]:
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).write_bytes(name.encode() * 30)
    path = tmp_path / "a.tar"
    command = ["tar", f"--format={format}", "--sort=name", "-cf", path, "-C", tmp_path / "in", "."]
    subprocess.run(command, check=True)
    # With `./` in front, webdataset also makes samples of the files that have no suffix.
    wanted = [entry for entry in by_webdataset(path) if not entry["__key__"].endswith("/")]
    assert list(TarShards(path)) == wanted and len(wanted) == 4
    assert wanted[0].keys() == {"__key__", "jpg", "seg.png"} and wanted[0]["__key__"] == "./a"


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_hidden_files_empty_files_and_very_long_names(tmp_path, format):
    key = "x" * 700
    files = [("._a.jpg", b"mac"), ("a.jpg", b""), ("d/._a.cls", b"mac"), ("a.cls", b"1")]
    files += [(".DS_Store", b"mac"), ("__meta__/m.json", b"{}"), (f"{key}.bin", b"2" * 512)]
    assert list(TarShards(write_tar(tmp_path / "a.tar", files, format))) == [
        {"__key__": "a", "jpg": b"", "cls": b"1"},
        {"__key__": key, "bin": b"2" * 512},
    ]


def test_archives_joined_with_cat_are_read_whole(tmp_path):
    wanted = write_shards(tmp_path)
    joined = b"".join(path.read_bytes() for path in sorted(tmp_path.glob("*.tar")))
    (tmp_path / "joined").write_bytes(joined)
    assert list(TarShards(tmp_path / "joined")) == wanted


def test_every_form_of_source(tmp_path, monkeypatch):
    wanted = write_shards(tmp_path)
    (tmp_path / "train-000.tar.idx").write_text("another tool's index")
    monkeypatch.chdir(tmp_path)
    listed = [tmp_path / "train-000.tar", "train-00{1,2}.tar"]
    for source in (tmp_path, "train-*", "train-{000..002}.tar", "train-00[0-2].tar", listed):
        assert list(TarShards(source)) == wanted, source
    os.rename("train-000.tar", "{1..2}*.tar")
    assert list(TarShards("{1..2}*.tar")) == wanted[:5]
    for source in ("train-{000..002}.tar", "val-*.tar"):
        with pytest.raises(FileNotFoundError, match="There is no tar file at"):
            TarShards(source)
    with pytest.raises(ValueError, match="source is empty"):
        TarShards([])


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_each_sample_comes_once_through_the_ring(tmp_path, start_method):
    wanted = write_shards(tmp_path, size=70_000)
    options = {"shuffle": BlockShuffle(2, 2), "num_workers": 2, "start_method": start_method}
    with RingLoader(TarShards(tmp_path), 4, **options) as loader:
        batches = list(loader)
    found = [
        dict(zip(b, row, strict=True)) for b in batches for row in zip(*b.values(), strict=True)
    ]
    assert found != wanted and sorted(found, key=lambda entry: entry["__key__"]) == wanted


@pytest.mark.usefixtures("picklable_locals")
def test_decode_runs_in_torchs_loader_too(tmp_path):
    write_shards(tmp_path)
    shards = TarShards(tmp_path, decode=lambda entry: int(entry["cls"]))
    loader = torch.utils.data.DataLoader(shards, 4, num_workers=2)
    assert torch.cat(list(loader)).tolist() == list(range(15))


@pytest.mark.parametrize("size", [0, 100, 512, 700, 1024, 1536, 2000, 2560])
def test_a_cut_shard_is_refused_wherever_the_cut_falls(tmp_path, size):
    write_shards(tmp_path)
    os.truncate(tmp_path / "train-001.tar", size)
    with pytest.raises(ShmringError, match=r"train-001\.tar, offset \d+"):
        TarShards(tmp_path)


def test_a_damaged_header_and_an_unfinished_download_are_refused(tmp_path):
    write_shards(tmp_path, 2)
    flip_byte(tmp_path / "train-000.tar", 1024 + 3)
    with pytest.raises(ShmringError, match=r"000\.tar, offset 1024: .* checksum"):
        TarShards(tmp_path / "train-000.tar")
    os.truncate(tmp_path / "train-001.tar", 2000)
    os.truncate(tmp_path / "train-001.tar", 50 << 20)
    with pytest.raises(ShmringError, match="interrupted download"):
        TarShards(tmp_path / "train-001.tar")


def test_a_sample_that_is_damaged_after_indexing_can_be_skipped(tmp_path):
    write_shards(tmp_path, 1)
    shards, path = TarShards(tmp_path), tmp_path / "train-000.tar"
    before = path.stat()
    flip_byte(path, 2560 + 3)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(ShmringError, match=r"000\.tar, offset 2560"):
        shards[1]
    with RingLoader(shards, 5, num_workers=1, on_error="skip") as loader:
        assert [batch["cls"] for batch in loader] == [[b"0", b"2", b"3", b"4"]]


def test_a_shard_that_is_rewritten_under_the_dataset_is_an_error(tmp_path):
    write_shards(tmp_path, 1)
    shards = TarShards(tmp_path)
    flip_byte(tmp_path / "train-000.tar", 512)
    os.utime(tmp_path / "train-000.tar", (1, 1))
    with pytest.raises(ShmringError, match="has changed since it was indexed"):
        shards[0]


@pytest.mark.parametrize("kind", [tarfile.REGTYPE, tarfile.XHDTYPE, tarfile.GNUTYPE_LONGNAME])
def test_a_huge_length_is_refused_without_reading_it(tmp_path, kind):
    entry = tarfile.TarInfo("a.bin")
    entry.size, entry.type = 9 << 30, kind
    (path := tmp_path / "a.tar").write_bytes(entry.tobuf(tarfile.GNU_FORMAT))
    os.truncate(path, 512 + entry.size + 1024)  # A sparse file, which takes no room.
    with pytest.raises(ShmringError, match="past the limit"):
        TarShards(path)


def test_what_webdataset_would_lose_in_silence_gives_a_warning_at_every_opening(tmp_path):
    apart = write_tar(tmp_path / "a.tar", [("a.jpg", b""), ("b.jpg", b""), ("a.cls", b"")])
    (tmp_path / "x.jpg").write_bytes(b"x")
    os.link(tmp_path / "x.jpg", tmp_path / "y.jpg")
    subprocess.run(["tar", "-cf", "links.tar", "x.jpg", "y.jpg"], cwd=tmp_path, check=True)
    for path, cure in [(apart, "--sort=name"), (tmp_path / "links.tar", "--hard-dereference")] * 2:
        with pytest.warns(UserWarning, match=cure) as caught:
            TarShards(path)
        assert caught[0].filename == __file__


def test_two_files_with_one_suffix_fail_their_sample_only(tmp_path):
    files = [("a.jpg", b"1"), ("a.JPG", b"2"), ("b.jpg", b"3")]
    shards = TarShards(write_tar(tmp_path / "a.tar", files))
    with pytest.raises(ShmringError, match="two files with the suffix 'jpg'"):
        shards[0]
    assert shards[1]["jpg"] == b"3"


@pytest.mark.filterwarnings("ignore:.*Pack it again")
def test_fuzzed_headers_give_samples_or_our_own_error(tmp_path):
    files = [(name, b"data" * 50) for name in NAMES]
    seeds = [write_tar(tmp_path / "s", files, f).read_bytes()[:9216] for f in (1, 2)]
    rng, outcomes = random.Random(0), set()
    for number in range(600):
        data = bytearray(rng.choice(seeds) + bytes(1024))
        block = 512 * rng.randrange(17)
        for _ in range(rng.randrange(1, 4)):
            place = rng.choice([rng.randrange(512), rng.randrange(124, 136), rng.randrange(8), 156])
            data[block + place] = rng.choice([rng.randrange(256), *b"0179 -\0\x80\xffxgLKS"])
        if data[block + 257 : block + 262] == b"ustar":  # Let it pass the checksum.
            data[block + 148 : block + 156] = b" " * 8
            data[block + 148 : block + 155] = b"%06o\0" % sum(data[block : block + 512])
        (path := tmp_path / f"{number}.tar").write_bytes(data)
        try:
            assert all("__key__" in entry for entry in TarShards(path))
            outcomes.add("read")
        except ShmringError as error:
            assert path.name in str(error)
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}
