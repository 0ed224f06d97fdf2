import os
import pickle
import shutil
import struct

import numpy as np
import pytest
import torch

import shmring.torch
from bench.file_server import serving
from shmring import RingLoader, ShmringError
from shmring.data import Documents
from tests.data.formats.write_by_tools import FIRST, FOLDER, documents

pytestmark = [pytest.mark.rest, pytest.mark.filterwarnings("error::UserWarning:shmring")]


def lists(arrays):
    return [array.tolist() for array in arrays]


@pytest.mark.parametrize("width", FIRST)
@pytest.mark.parametrize(
    "source",
    [
        "megatron/{}/text_document",
        "megatron/{}/text_document.bin",
        "megatron/{}/text_document.idx",
        "datatrove/{}/00000_unshuffled.ds",
    ],
)
def test_each_tools_files_give_their_documents(source, width):
    source = source.format(width)
    with serving(FOLDER) as url:
        for docs in Documents(FOLDER / source), Documents(f"{url}/{source}"):
            assert lists(docs) == lists(documents(width)) and docs[-1].dtype == np.int64
            assert docs.lengths().tolist() == [10, 25, 25] and docs.lengths().dtype == np.int64
            assert docs._part(1, 3, 99).tolist() == documents(width)[1][3:].tolist()
        assert lists(docs.__getitems__([2, 0])) == lists(documents(width)[::-2])


def test_folders_globs_and_prefixes_of_both_tools_join():
    sources = ["megatron/wide", "datatrove/narrow/*", "megatron/n*/*_document", "datatrove/wide/"]
    docs = Documents([f"{FOLDER}/{source}" for source in sources])
    wanted = [d for width in ("wide", "narrow", "narrow", "wide") for d in documents(width)]
    assert lists(docs) == lists(pickle.loads(pickle.dumps(docs))) == lists(wanted)
    assert docs.lengths().tolist() == [10, 25, 25] * 4


def test_sentences_are_joined_and_an_empty_document_keeps_its_place():
    docs, wanted = Documents(FOLDER / "megatron_sentences"), lists(documents("narrow"))
    assert lists(docs) == [wanted[0], [], *wanted[1:]]
    assert docs.lengths().tolist() == [10, 0, 25, 25]


def test_each_of_fairseqs_sequences_is_a_document(tmp_path):
    np.arange(5, dtype="<u4").tofile(tmp_path / "a.bin")
    (tmp_path / "a.idx").write_bytes(b"MMIDIDX\0\0" + struct.pack("<QBQ2i2q", 1, 9, 2, 2, 3, 0, 8))
    assert lists(Documents(tmp_path / "a")) == [[0, 1], [2, 3, 4]]


def test_a_datatrove_task_without_documents_is_passed_over(tmp_path):
    for name in "0.ds", "0.ds.index":
        (tmp_path / name).touch()
    with pytest.raises(ShmringError, match="no document"):
        Documents(tmp_path)
    docs = Documents([tmp_path, FOLDER / "datatrove/wide", tmp_path])
    assert lists(docs) == lists(documents("wide")) and docs.lengths().tolist() == [10, 25, 25]


@pytest.mark.parametrize(
    ("tool", "suffix", "edit", "message"),
    [
        ("megatron", ".idx", None, "has no text_document.idx beside it.*data.Tokens"),
        ("megatron", ".idx", lambda b: b[:-3], "cut short"),
        ("megatron", ".idx", lambda b: b[:-8] + bytes(8), "do not cover its sequences"),
        ("megatron", ".idx", lambda b: b"TNTIDX" + b[6:], "not an index of Megatron's"),
        ("megatron", ".idx", lambda b: b[:34] + b"\x0b" + b[35:], "do not lie end to end"),
        ("megatron", ".bin", lambda b: b[:-4], "cut short"),
        ("datatrove", ".index", None, "has no 00000_unshuffled.ds.index beside it"),
        ("datatrove", ".index", lambda b: b[:-8], "do not lie end to end"),
        ("datatrove", ".index", lambda b: b[8:16] + b[:8] + b[16:], "do not lie end to end"),
    ],
)
def test_boundaries_that_do_not_fit_are_refused_on_opening(tmp_path, tool, suffix, edit, message):
    shutil.copytree(FOLDER / tool / "wide", tmp_path, dirs_exist_ok=True)
    (path,) = tmp_path.glob(f"*{suffix}")
    if edit is None:
        path.unlink()
    else:
        path.write_bytes(edit(path.read_bytes()))
    with pytest.raises(ShmringError, match=message):
        Documents(tmp_path)


def test_a_file_that_has_changed_since_opening_is_an_error(tmp_path):
    shutil.copytree(FOLDER / "megatron/wide", tmp_path, dirs_exist_ok=True)
    os.utime(path := tmp_path / "text_document.bin", (0, 0))
    docs = Documents(tmp_path)
    path.write_bytes(bytes(path.stat().st_size))
    with pytest.raises(ShmringError, match="has changed"):
        docs[0]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (RingLoader, {"start_method": "spawn"}),
        (shmring.torch.DataLoader, {}),
        (torch.utils.data.DataLoader, {}),
    ],
)
def test_workers_share_the_boundaries_of_many_documents(tmp_path, kind, options):
    np.arange(80_000, dtype="<u4").tofile(tmp_path / "a.ds")
    np.arange(2, 80_001, 2, dtype="<u8").tofile(tmp_path / "a.ds.index")
    sampler = range(0, 40_000, 400)
    loader = kind(Documents(tmp_path), 10, sampler=sampler, num_workers=2, **options)
    assert np.concatenate(list(loader)).tolist() == [[2 * n, 2 * n + 1] for n in sampler]
