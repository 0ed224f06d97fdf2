import os

import numpy as np
import pytest
import torch

from shmring import RingLoader, ShmringError
from shmring.data import Tokens
from tests.torch.helpers import python

pytestmark = pytest.mark.rest

TOKENS = np.arange(65_000, 65_103)


@pytest.fixture
def raw(tmp_path):
    TOKENS.astype(np.uint16).tofile(tmp_path / "a.bin")
    return tmp_path / "a.bin"


@pytest.mark.parametrize("options", [{}, {"threads_per_worker": 2}, {"collate_fn": np.stack}])
def test_batches_are_int64_windows_that_never_span_two_files(raw, options):
    np.save(raw.with_name("b.npy"), TOKENS[:8].astype(np.uint16))
    np.save(raw.with_name("c.npy"), TOKENS[::-1].astype(np.uint16))
    tokens = Tokens(raw.parent, 10, dtype="uint16")
    wanted = np.concatenate([TOKENS[:100], TOKENS[::-1][:100]]).reshape(20, 10)
    keys = [19, 0, np.int32(10), 9, torch.tensor(3), 5, -1]
    with RingLoader(tokens, 3, sampler=keys, num_workers=1, **options) as loader:
        found = np.concatenate(list(loader))
    assert found.dtype == np.int64 and np.array_equal(found, wanted[list(map(int, keys))])
    (batch,) = torch.utils.data.DataLoader(tokens, 20, num_workers=1)
    assert batch.dtype == torch.int64 and np.array_equal(batch, wanted)


@pytest.mark.parametrize("dtype", ["<u2", ">u2", "<i4", "<u4", "<i8", "<u8"])
def test_a_npy_file_gives_its_own_dtype(tmp_path, dtype):
    np.save(tmp_path / "a.npy", TOKENS[:100].astype(dtype).reshape(4, 25))
    with RingLoader(Tokens(tmp_path, 20), 5, num_workers=0) as loader:
        assert np.array_equal(next(iter(loader)).ravel(), TOKENS[:100])


def test_stride_lets_windows_share_a_token(raw):
    windows = list(Tokens(raw, 52, "uint16", stride=51))
    assert np.array_equal(windows, [TOKENS[:52], TOKENS[51:]])


def test_a_subclasss_getitem_is_used(raw):
    class Shifted(Tokens):
        def __getitem__(self, index):
            return super().__getitem__(index) + 1

    with RingLoader(Shifted(raw, 10, "uint16"), 2, num_workers=0) as loader:
        assert next(iter(loader))[0, 0] == TOKENS[0] + 1


def test_files_that_would_be_misread_are_refused(raw, tmp_path):
    np.save(tmp_path / "floats.npy", TOKENS / 2)
    np.save(tmp_path / "wide.npy", TOKENS)
    np.save(tmp_path / "cut.npy", TOKENS)
    os.truncate(tmp_path / "cut.npy", 400)
    (tmp_path / "header.npy").write_bytes((tmp_path / "wide.npy").read_bytes()[:50])
    for name, length, dtype, problem in [
        ("a.bin", 10, None, "Pass dtype"),
        ("a.bin", 10, "float32", "type of integer"),
        ("a.bin", 10, "uint32", "offset 204: the file ends within a token"),
        ("a.bin", 104, "uint16", "Lower length"),
        ("floats.npy", 10, None, "as integers"),
        ("wide.npy", 10, "uint16", "holds int64, not uint16"),
        ("cut.npy", 10, None, "offset 400: the file is cut short"),
        ("header.npy", 10, "uint16", "the .npy header is damaged"),
    ]:
        with pytest.raises(ValueError, match=problem):
            Tokens(tmp_path / name, length, dtype)


def test_a_file_that_is_cut_later_and_a_wrong_index_are_errors(raw):
    tokens = Tokens(raw, 10, "uint16")
    with RingLoader(tokens, 1, sampler=[10]) as loader, pytest.raises(IndexError):
        list(loader)
    os.truncate(raw, 50)
    with RingLoader(tokens, 10) as loader, pytest.raises(ShmringError, match="cut short"):
        list(loader)


def test_process_that_has_closed_its_descriptors_never_reads_another_file_as_tokens(tmp_path):
    np.arange(100, dtype=np.uint16).tofile(tmp_path / "web.bin")
    (tmp_path / "other").write_bytes(bytes(200))
    code = (
        "import os; from shmring.data import Tokens;"
        "tokens = Tokens('web.bin', 4, dtype='uint16'); tokens[0]; os.closerange(3, 64);"
        "files = [open('other') for _ in range(60)]; print(tokens[1])"
    )
    assert python("-c", code, cwd=tmp_path).stdout == "[4 5 6 7]\n"
