"""What the allocators still hold after loaders have closed. The amounts go into the summary."""

import gc
import sys
from pathlib import Path

import pytest
import torch

import shmring.torch
from shmring import RingLoader
from tests.output.scenarios import Rows, assert_rows

pytestmark = [pytest.mark.rest, pytest.mark.timeout(50)]

# A staging loader has three pinned buffers, and a loop holds a few pinned batches. Each loader
# reuses the last one's, so this many are enough for any number of loaders in a row.
MOST_PINNED_BUFFERS = 8


def megabytes(nbytes):
    return f"{nbytes / 1e6:.0f} MB"


def use_ring_loader(backend, width, pinning="auto"):
    options = {"output": backend, "device": "cuda", "pinning": pinning}
    with RingLoader(Rows(12, width), 2, num_workers=1, **options) as loader:
        assert_rows([rows for rows, _ in loader], 6)


def use_pinning_loader(width):
    loader = shmring.torch.DataLoader(Rows(12, width), 2, num_workers=1, pin_memory=True)
    for number, (rows, _) in enumerate(loader):
        assert rows.is_pinned() and rows[0, -1] == 2 * number
    loader.close()


def ring_mappings():
    return Path("/proc/self/maps").read_text().count("memfd:shmring")


def test_device_memory_of_forty_loaders_can_be_given_back(backend, real, width, report):
    """torch hands out 32 streams in turn, and caches memory for each, so forty use them all."""
    if backend == "torch":
        cuda = torch.cuda
        used, reserved, release = cuda.memory_allocated, cuda.memory_reserved, cuda.empty_cache
    else:
        pool = sys.modules["cupy"].get_default_memory_pool()
        used, reserved, release = pool.used_bytes, pool.total_bytes, pool.free_all_blocks
    if real:
        gc.collect()  # Earlier tests' arrays, which would be freed in the middle of this one.
    release()
    used_before, reserved_before, growth = used(), reserved(), []
    for _ in range(40 if real else 3):
        use_ring_loader(backend, width)
        growth.append(reserved() - reserved_before)
    amounts = [
        f"{megabytes(growth[count - 1])} after {count}"
        for count in (1, 16, 32, 40)
        if count <= len(growth)
    ]
    name = f"device memory reserved by {backend}, loaders with batches of {megabytes(8 * width)}"
    report(name, ", ".join(amounts))
    assert used() <= used_before
    release()
    assert reserved() <= reserved_before


@pytest.mark.parametrize("pinning", ["register", "stage", "pin_memory"])
def test_page_locked_memory_kept_by_torch_is_reused(pinning, width, report):
    def locked():
        # Some releases count the cache only under the second name.
        stats = torch.cuda.host_memory_stats()
        return max(stats.get(f"{name}_bytes.current", 0) for name in ("allocated", "reserved"))

    # Where it can be emptied, what earlier tests left in the cache does not hide the amount.
    getattr(torch._C, "_host_emptyCache", lambda: None)()
    width = width * 5 // 4  # No power of two, so that the rounding shows.
    before, mappings, batch_bytes, kept = locked(), ring_mappings(), 8 * width, []
    for _ in range(6):
        if pinning == "pin_memory":
            use_pinning_loader(width)
        else:
            use_ring_loader("torch", width, pinning)
        torch.cuda.synchronize()  # torch reuses a buffer once an event behind it has happened.
        kept.append(locked() - before)
    report(
        f"page-locked by torch after close(), {pinning}, batches of {megabytes(batch_bytes)}",
        f"{megabytes(kept[0])} after 1 loader, {megabytes(kept[-1])} after 6",
    )
    rounded = 1 << batch_bytes.bit_length()
    assert kept[-1] < (batch_bytes if pinning == "register" else MOST_PINNED_BUFFERS * rounded)
    assert ring_mappings() <= mappings


@pytest.mark.parametrize("pinning", ["register", "stage"])
def test_page_locked_memory_kept_by_cupy_is_reused(pinning, width, report):
    pool = pytest.importorskip("cupy").get_default_pinned_memory_pool()
    pool.free_all_blocks()
    mappings = ring_mappings()
    for _ in range(6):
        use_ring_loader("cupy", width, pinning)
    kept = pool.n_free_blocks()
    report(f"page-locked by cupy after close(), {pinning}", f"{kept} buffers after 6 loaders")
    assert kept <= MOST_PINNED_BUFFERS and ring_mappings() <= mappings
    assert pinning == "register" or kept > 0, "The staging buffers never came back to the pool."
