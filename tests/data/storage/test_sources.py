"""Which files a folder or a glob gives."""

import numpy as np
import pytest

from shmring._cli.main import main
from shmring.data import TarShards, TFRecords, Tokens
from tests.data.writers import write_tar, write_tfrecord

pytestmark = [pytest.mark.rest, pytest.mark.filterwarnings("error::UserWarning")]
KINDS = {
    "tokens": (lambda path: np.arange(4, dtype="<u2").tofile(path), lambda s: Tokens(s, 4, "<u2")),
    "tar": (lambda path: write_tar(path, [("a.txt", b"a")]), TarShards),
    "records": (lambda path: write_tfrecord(path, [0]), TFRecords),
}


def write(folder, kind, names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        KINDS[kind][0](folder / name)
    return KINDS[kind][1]


@pytest.mark.parametrize(
    ("kind", "names", "patterns"),
    [
        ("tokens", ["train.bin", "val.bin"], ["", "*.bin"]),
        ("tokens", ["fineweb_train_000001.bin", "fineweb_val_000000.bin"], [""]),
        ("tokens", ["test/a.bin", "train/a.bin"], ["*/*.bin"]),
        ("tar", ["Train2017-0.tar", "Validation2017-0.tar"], [""]),
        ("records", ["mnist-test.tfrecord-0-of-1", "mnist-train.tfrecord-0-of-1"], [""]),
    ],
)
def test_several_splits_warn_unless_each_is_named(tmp_path, kind, names, patterns):
    dataset = write(tmp_path, kind, names)
    for source in [f"{start}{tmp_path}/{end}" for start in ("", "file://") for end in patterns]:
        with pytest.warns(UserWarning, match=f"splits.*{names[0]}, .*{names[1]}") as caught:
            assert len(dataset(source)) == 2
        assert caught[0].filename == __file__
    assert len(dataset([tmp_path / name for name in names])) == 2
    assert len(dataset(f"{tmp_path}/{{{','.join(names)}}}")) == 2


@pytest.mark.parametrize(
    "names", [["train-0.bin", "train-1.bin"], ["pretrain.bin", "medieval.bin", "latest.bin"]]
)
def test_one_split_and_words_that_hold_a_splits_name_do_not_warn(tmp_path, names):
    assert len(write(tmp_path, "tokens", names)(tmp_path)) == len(names)


@pytest.mark.parametrize("name", ["part-r-0000{}", "part-0000{}", "part-0000{}-1f-c000.tfrecord"])
def test_a_folder_from_spark_is_read_without_its_markers(tmp_path, name):
    write(tmp_path, "records", [name.format(0), name.format(1)])
    for marker in ("_SUCCESS", "_committed_1", f".{name.format(0)}.crc"):
        (tmp_path / marker).write_text("a marker")
    assert len(TFRecords(tmp_path)) == len(TFRecords(tmp_path / "*")) == 2
    assert main(["index", str(tmp_path)]) == 0


@pytest.mark.parametrize("pattern", ["**/*.tar", "*/*.tar", "a/**", "[ab]/*.t?r", "a/b/*", "*.tar"])
def test_a_glob_gives_the_same_files_at_a_url(tmp_path, pattern):
    for name in ("0.tar", "a/1.tar", "a/b/2.tar", "b/3 %41.tar", "c/4.tar"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write_tar(tmp_path / name, [("a.txt", name.encode())])
    assert list(TarShards(f"file://{tmp_path}/{pattern}")) == list(TarShards(tmp_path / pattern))
