"""Token files as other programs write them, and files that are none."""

import gzip
import io
import lzma
import os
import pickle
import shutil
import sqlite3
import struct
import zlib

import numpy as np
import pytest
import torch

from bench.file_server import serving
from shmring import RingLoader, ShmringError
from shmring.data import Tokens
from tests.data.formats.write_by_tools import FIRST, FOLDER
from tests.data.writers import write_shards, write_tfrecord

pytestmark = [pytest.mark.rest, pytest.mark.filterwarnings("error::UserWarning")]
WIDE = np.arange(60) + FIRST["wide"]
# What each tool writes for the two sizes of vocabulary.
STATED = [
    (tool, width, dtype)
    for tool, wide in {
        "megatron": "int32",
        "datatrove": "uint32",
        "dolma": "uint32",
        "litdata": "int32",
    }.items()
    for width, dtype in (("narrow", "uint16"), ("wide", wide))
]


def all_of(tokens):
    return np.concatenate(list(tokens)).tolist()


def copy_of(tool, tmp_path):
    return shutil.copytree(FOLDER / tool / "wide", tmp_path / tool)


@pytest.mark.parametrize(("tool", "width", "dtype"), STATED)
def test_a_stated_dtype_is_used_and_another_is_an_error(tool, width, dtype):
    folder, wanted = FOLDER / tool / width, list(range(FIRST[width], FIRST[width] + 60))
    for source in (folder, folder / "*"):
        assert all_of(Tokens(source, 10)) == all_of(Tokens(source, 10, dtype)) == wanted
    with RingLoader(Tokens(folder, 10), 6, num_workers=0) as loader:
        assert next(iter(loader)).ravel().tolist() == wanted
    for other in ("uint8", "int64", "uint16" if width == "wide" else "uint32"):
        with pytest.raises(ShmringError, match=f"holds {dtype}, not {other}, as .* states"):
            Tokens(folder, 10, other)


def test_a_companion_is_found_at_a_url_too():
    with serving(FOLDER) as url:
        for name in (
            "megatron/wide/text_document.bin",
            "datatrove/wide/00000_unshuffled.ds",
            "dolma/wide/part-0-00000.npy",
            "litdata/wide/chunk-0-0.bin",
        ):
            assert all_of(Tokens(f"{url}/{name}", 10)) == WIDE.tolist()


@pytest.mark.parametrize("tool", ["datatrove", "dolma"])
def test_where_only_the_width_is_stated_either_sign_may_be_given(tool):
    assert all_of(Tokens(FOLDER / tool / "wide", 10, "int32")) == WIDE.tolist()


@pytest.mark.parametrize("tool", ["megatron", "datatrove", "dolma", "litdata"])
def test_a_file_with_fewer_tokens_than_stated_is_refused(tool, tmp_path):
    folder = copy_of(tool, tmp_path)
    (path,) = (path for path in folder.iterdir() if path.suffix in (".bin", ".ds", ".npy"))
    os.truncate(path, path.stat().st_size - 8)
    with pytest.raises(ShmringError, match=r"cut short, though .* counts 60 tokens"):
        Tokens(folder, 10)


@pytest.mark.parametrize("metadata", [None, "gpt2\n60\n60 T", "Unknown Tokenizer|4|4\n60\n60 T"])
def test_datatroves_other_companions_state_the_width_too(tmp_path, metadata):
    path = copy_of("datatrove", tmp_path) / "00000_unshuffled.ds.metadata"
    path.unlink() if metadata is None else path.write_text(metadata)
    (path.parent / "00001_unshuffled.ds").touch()  # Of a rank that had no document.
    (path.parent / "00001_unshuffled.ds.metadata").write_text("gpt2\n0\n0 T")
    assert all_of(Tokens(path.parent, 10, "uint32")) == WIDE.tolist()
    with pytest.raises(ShmringError, match="holds uint32, not uint16"):
        Tokens(path.parent, 10, "uint16")


def test_olmos_raw_files_are_read_with_a_dtype_and_without_their_masks():
    folder = FOLDER / "olmo" / "wide"
    assert all_of(Tokens(folder, 10, "uint32")) == WIDE.tolist()
    with pytest.raises(ValueError, match="Pass dtype") as caught:
        Tokens(folder, 10)
    assert "int16" not in str(caught.value)


def test_dolmas_table_is_read_once(tmp_path, monkeypatch):
    folder = copy_of("dolma", tmp_path)
    Tokens(folder, 10)
    monkeypatch.delattr(gzip, "GzipFile")
    assert all_of(Tokens(folder, 10)) == WIDE.tolist()


def test_chunks_of_litdata_that_are_not_plain_tokens_are_refused(tmp_path):
    for name in ("compressed", "items"):
        with pytest.raises(ShmringError, match="TokensLoader"):
            Tokens(FOLDER / "litdata" / name, 10, "int32")
    shutil.copy(FOLDER / "litdata" / "wide" / "chunk-0-0.bin", tmp_path / "alone.bin")
    with pytest.raises(ShmringError, match=r"no index\.json beside it"):
        Tokens(tmp_path, 10, "int32")


def llmc_header(magic, *numbers):
    return np.array([magic, *numbers], "<i4").tobytes().ljust(1024, b"\0")


@pytest.mark.parametrize(
    ("header", "index"),
    [
        (llmc_header(20240801, 7, 60), None),
        (b"LITPKDS" + struct.pack("<QBQ", 1, 4, 60), None),
        (b"", b"MMIDIDX\0\0" + struct.pack("<QBQ2i2q", 1, 9, 2, 10, 50, 0, 40)),
        (b"", b"TNTIDX\0\0" + struct.pack("<5Q", 1, 4, 4, 1, 1)),
    ],
    ids=["llm.c", "litgpt's packed files", "fairseq", "Megatron before mmap"],
)
def test_formats_built_from_their_source_state_their_dtype(tmp_path, header, index):
    (tmp_path / "a.bin").write_bytes(header + WIDE.astype("<u4").tobytes())
    if index:
        (tmp_path / "a.idx").write_bytes(index)
    assert all_of(Tokens(tmp_path, 10)) == WIDE.tolist()
    with pytest.raises(ShmringError, match="int32, not uint16"):
        Tokens(tmp_path, 10, "uint16")


def test_the_narrow_files_of_llm_c_and_nanogpt_are_read(tmp_path):
    tokens = np.arange(50_000, 50_060, dtype="<u2")
    (tmp_path / "llmc").write_bytes(llmc_header(20240520, 1, 60) + tokens.tobytes())
    assert all_of(Tokens(tmp_path / "llmc", 10)) == tokens.tolist()
    (nanogpt := tmp_path / "nanogpt").mkdir()
    tokens.tofile(nanogpt / "train.bin")
    (nanogpt / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": 50_304}))
    assert all_of(Tokens(nanogpt / "*", 10, "uint16")) == tokens.tolist()


def test_megatrons_index_of_floats_or_cut_short_is_refused(tmp_path):
    index = copy_of("megatron", tmp_path) / "text_document.idx"
    whole = index.read_bytes()
    for content, problem in [
        (whole[:17] + b"\7" + whole[18:], "does not hold integers"),
        (whole[:20], r"\.idx, offset 20: the file is cut short"),
        (whole[:50], r"\.idx, offset 50: the file is cut short"),
    ]:
        index.write_bytes(content)
        with pytest.raises(ShmringError, match=problem):
            Tokens(index.parent, 10, "int32")


def test_wide_tokens_that_nothing_states_warn_when_read_as_narrow_ones(tmp_path):
    np.random.default_rng(0).integers(128_000, size=500).astype("<u4").tofile(tmp_path / "a.bin")
    with pytest.warns(UserWarning, match="seems to hold wider tokens than uint16") as caught:
        Tokens(tmp_path, 10, "uint16")
    assert caught[0].filename == __file__ and len(Tokens(tmp_path, 10, "uint32")) == 50


def saved(save):
    save(stream := io.BytesIO())
    return stream.getvalue()


def write_other_kinds(folder):
    """Pairs of what the error calls a file, and its content."""
    pa = pytest.importorskip("pyarrow")
    feather, parquet = (pytest.importorskip(f"pyarrow.{name}") for name in ("feather", "parquet"))
    safetensors = pytest.importorskip("safetensors.numpy")
    image = pytest.importorskip("PIL.Image").new("RGB", (8, 8))
    table, tensor = pa.table({"input_ids": [WIDE]}), torch.from_numpy(WIDE)
    with pa.ipc.new_stream(arrow_stream := io.BytesIO(), table.schema) as writer:
        writer.write(table)
    database = sqlite3.connect(folder / "db")
    database.execute("create table tokens (id)")
    database.close()
    write_shards(folder, 1)
    return [
        ("Parquet", saved(lambda to: parquet.write_table(table, to))),
        ("Arrow", saved(lambda to: feather.write_feather(table, to))),
        ("Arrow", arrow_stream.getvalue()),
        ("zip", saved(lambda to: np.savez(to, WIDE))),
        ("zip", saved(lambda to: torch.save(tensor, to))),
        ("pickle", saved(lambda to: torch.save(tensor, to, _use_new_zipfile_serialization=False))),
        *(("pickle", pickle.dumps(x, n)) for n in (2, 3, 4, 5) for x in (WIDE, WIDE.tolist())),
        ("safetensors", safetensors.save({"input_ids": WIDE})),
        ("SQLite", (folder / "db").read_bytes()),
        ("tar", (folder / "train-000.tar").read_bytes()),
        ("TFRecord", write_tfrecord(folder / "records", range(3)).read_bytes()),
        ("JPEG", saved(lambda to: image.save(to, "JPEG"))),
        ("PNG", saved(lambda to: image.save(to, "PNG"))),
        ("gzip", gzip.compress(np.random.default_rng(0).bytes(50_000))),
        ("gzip", gzip.compress(WIDE.tobytes())[:-20]),
        ("zlib", zlib.compress(WIDE.tobytes())),
        ("Megatron's index", (FOLDER / "megatron/wide/text_document.idx").read_bytes()),
        ("llm.c", llmc_header(20240326, 3, 1024, 50257, 12, 12, 768) + bytes(100)),
        ("web page", b"\n<!DOCTYPE html><title>Sign in</title>"),
        ("Git LFS", b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"),
        ("text", '{"text": "猫"}\n'.encode() * 2000),
        ("text", b"464 2068 7586 21831\r\n" * 20),
    ]


def test_a_file_of_another_kind_is_refused_by_that_name_whatever_its_own(tmp_path):
    for kind, content in write_other_kinds(tmp_path):
        (path := tmp_path / "a.bin").write_bytes(content + b" " * (len(content) % 2))
        for dtype in (None, "uint16"):
            with pytest.raises(ShmringError, match=f"(but|compressed with) .*{kind}"):
                Tokens(path, 2, dtype)


def test_a_mask_or_an_index_is_refused_even_if_it_is_named():
    for name in (
        "datatrove/wide/00000_unshuffled.ds.loss",
        "datatrove/wide/00000_unshuffled.ds.index",
        "olmo/wide/labels_mask_part_0000.npy",
    ):
        with pytest.raises(ShmringError, match="a mask or an index"):
            Tokens(FOLDER / name, 2, "uint16")


def test_text_is_read_as_bytes_if_that_is_asked_for(tmp_path):
    (path := tmp_path / "input.txt").write_bytes(text := b"First Citizen:\nBefore we proceed")
    assert bytes(all_of(Tokens(path, len(text), "uint8"))) == text


def test_a_compression_without_a_mark_is_refused_by_its_suffix(tmp_path):
    (path := tmp_path / "a.bin.lzma").write_bytes(lzma.compress(WIDE, lzma.FORMAT_ALONE))
    with pytest.raises(ShmringError, match="a compressed file"):
        Tokens(path, 2, "uint8")


@pytest.mark.parametrize("count", [20, 10_000])
def test_tokens_that_begin_as_another_kind_does_are_read(tmp_path, count):
    rng, path = np.random.default_rng(0), tmp_path / "a.bin"
    for start in (b"\x1f\x8b", b"\x78\x01", b"\x78\x9c", b"BZ", b"PK", b"\x80\x02", b'{"') * 10:
        path.write_bytes(start + rng.integers(50_000, size=count - 1).astype("<u2").tobytes())
        assert len(Tokens(path, count, "uint16")) == 1
    np.array([1, 12, *range(count - 2)], "<u4").tofile(path)  # As litdata's header begins.
    assert len(Tokens(path, count, "uint32")) == 1
