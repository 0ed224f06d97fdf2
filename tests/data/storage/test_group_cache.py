"""Row groups are decoded once for all workers, within bounded memory, and through any kill."""

import collections
import gc
import multiprocessing
import os
import resource
import signal
import sys
import warnings
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import shmring.torch
from bench.file_server import serving
from shmring import RingLoader, RingMemoryError, data
from shmring._loader import locality
from shmring._os import regions
from shmring.data._formats.parquet_files import ParquetFiles
from shmring.data._storage import group_cache
from tests.data.storage.faulty_server import Scripted, next_answers, requests_to
from tests.support import worker_pids

pytestmark = [pytest.mark.rest, pytest.mark.filterwarnings("error:.*it will be slow")]

GROUPS, EACH, WIDTH = 48, 100, 100
ROWS, GROUP_BYTES = GROUPS * EACH, 90_000  # A little more than one takes.


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, n = tmp_path_factory.mktemp("table"), np.arange(ROWS)
    table = pa.table({"n": n, "wide": list(n[:, None] + np.arange(WIDTH)), "text": n.astype(str)})
    pq.write_table(table, folder / "a.parquet", row_group_size=EACH)
    return folder


@pytest.fixture(autouse=True)
def small_cache(monkeypatch):
    """Only what the order calls for is kept. Workers inherit that if they are forked."""
    monkeypatch.setattr(group_cache, "_ALWAYS_KEPT_BYTES", 0)
    monkeypatch.setattr(locality, "current", locality.Locality())


@pytest.fixture
def decoded(tmp_path, monkeypatch):
    """Returns how often each group has been decoded, by this process and its forks."""
    pieces, log = ParquetFiles.pieces, tmp_path / "decoded"

    def logged(self, group):
        with log.open("a") as stream:
            print(group, file=stream)
        return pieces(self, group)

    monkeypatch.setattr(ParquetFiles, "pieces", logged)
    return lambda: collections.Counter(log.read_text().split())


def numbers(batches):
    """The rows' numbers, each checked against its other columns."""
    found = []
    for batch in batches:
        n = np.asarray(batch["n"])
        assert np.array_equal(batch["wide"], n[:, None] + np.arange(WIDTH))
        assert list(batch["text"]) == n.astype(str).tolist()
        found += n.tolist()
    return found


def order(**options):
    with RingLoader(range(ROWS), 50, num_workers=0, **options) as loader:
        return np.concatenate(list(loader)).tolist()


def held_bytes(rows):
    return os.fstat(rows._cache._regions._file.fd).st_blocks * 512


def peak_bytes(rows, loader):
    with loader:
        return max(held_bytes(rows) for batch in loader if numbers([batch]))


class Wrapped:
    def __init__(self, rows, places):
        self.rows, self.places = rows, places

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[self.places[index]]


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": 0},
        {"num_workers": 3, "start_method": "fork"},
        {"num_workers": 2, "start_method": "spawn"},
        {"num_workers": 2, "start_method": "forkserver"},
        {"num_workers": 2, "threads_per_worker": 3, "decode": dict},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_a_full_shuffle_fetches_each_group_once_for_all_workers_and_epochs(folder, options):
    options = dict(options)
    with serving(folder, handler=Scripted) as url:
        rows = data.Parquet(f"{url}/a.parquet", decode=options.pop("decode", None))
        next_answers(folder)
        with RingLoader(rows, 50, shuffle=True, seed=1, **options) as loader:
            assert numbers(loader) == order(shuffle=True, seed=1)
            assert sorted(numbers(loader)) == list(range(ROWS))
    footer = pq.read_metadata(folder / "a.parquet").serialized_size
    assert len([size for _, size in requests_to(folder) if size < min(footer, 1 << 16)]) == GROUPS


@pytest.mark.parametrize("wraps", [False, True])
@pytest.mark.parametrize(("rank", "world_size"), [(0, 1), (1, 2)])
@pytest.mark.usefixtures("forked_workers")
def test_block_shuffle_decodes_each_group_once_within_two_windows(
    folder, decoded, wraps, rank, world_size
):
    rows = data.Parquet(folder)
    options = {"shuffle": data.BlockShuffle(EACH, 4), "rank": rank, "world_size": world_size}
    dataset = Wrapped(rows, range(ROWS)) if wraps else rows
    loader = RingLoader(dataset, 20, num_workers=2, prefetch=2, seed=0, **options)
    # With the window that the loader has prefetched from the next epoch.
    assert peak_bytes(rows, loader) < 11 * GROUP_BYTES
    assert len(decoded()) == GROUPS and decoded().total() <= GROUPS + 4


@pytest.mark.parametrize(
    ("shuffle", "most_groups"),
    [(False, 7), (data.BlockShuffle(130, 2), 15)],
    ids=["plain", "blocks"],
)
@pytest.mark.usefixtures("forked_workers")
def test_other_local_orders_keep_few_groups(folder, decoded, shuffle, most_groups):
    rows = data.Parquet(folder)
    loader = RingLoader(rows, 20, shuffle=shuffle, seed=0, num_workers=2, prefetch=2)
    assert peak_bytes(rows, loader) < most_groups * GROUP_BYTES
    assert decoded().total() < 2 * GROUPS


@pytest.mark.parametrize(
    ("options", "most_decoded"),
    [
        ({"sampler": range(ROWS)}, 1.5),
        ({"shuffle": False}, 8),
        ({"shuffle": data.BlockShuffle(EACH, 2)}, 8),
        ({"shuffle": data.BlockShuffle(1, 4)}, 8),
    ],
)
def test_an_order_that_turns_out_scattered_keeps_all_that_fits(
    folder, decoded, options, most_decoded
):
    rows = Wrapped(data.Parquet(folder), np.random.default_rng(0).permutation(ROWS))
    with RingLoader(rows, 20, num_workers=0, seed=0, **options) as loader:
        assert sorted(numbers(loader)) == list(range(ROWS))
    assert decoded().total() < most_decoded * GROUPS  # Within its window it would be about 90.


def test_a_wrapper_that_reads_more_widely_than_the_loader_still_keeps_few(folder, decoded):
    rows, rng = data.Parquet(folder), np.random.default_rng(0)
    places = rng.permuted(np.arange(ROWS).reshape(-1, 8 * EACH), axis=1).ravel()
    assert peak_bytes(rows, RingLoader(Wrapped(rows, places), 20, num_workers=0)) < 17 * GROUP_BYTES
    assert decoded().total() < 2 * GROUPS


@pytest.mark.parametrize("batch_size", [1, 8])
def test_reading_few_rows_in_order_keeps_few_groups_in_every_epoch(folder, batch_size):
    rows = data.Parquet(folder)
    loader = RingLoader(rows, batch_size, sampler=range(0, ROWS, 32), num_workers=0)
    with loader:
        peaks = [held_bytes(rows) for _ in range(3) for batch in loader]
    assert max(peaks) < 6 * GROUP_BYTES


def test_groups_that_another_process_has_dropped_are_unmapped(folder):
    rows = data.Parquet(folder)
    for group in range(0, GROUPS, 8):
        rows[group * EACH]
        later = np.arange(group + 1, group + 8) * EACH
        child = multiprocessing.get_context("fork").Process(target=rows._columns, args=(later,))
        child.start()
        child.join(60)
    assert len(rows._cache._mapped) == 1


def test_an_interrupt_as_a_group_is_unlocked_leaves_no_lock(folder, monkeypatch):
    def interrupted(self, number):
        raise KeyboardInterrupt

    rows = data.Parquet(folder)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(regions.SharedRegions, "unlock", interrupted)
        rows[0]
    with RingLoader(rows, 50, num_workers=1, timeout=20) as loader:
        assert numbers([next(iter(loader))]) == list(range(50))


def test_a_watchdogs_error_is_not_taken_for_damage(folder, monkeypatch):
    def timed_out(*_, **options):
        raise TimeoutError("my watchdog")

    rows = data.Parquet(folder)
    with monkeypatch.context() as patch, pytest.raises(TimeoutError):
        patch.setattr(pq.ParquetFile, "iter_batches", timed_out)
        rows[0]
    assert rows[0]["n"] == 0


@pytest.mark.usefixtures("forked_workers")
def test_buckets_with_a_block_shuffle_keep_few_groups(folder, decoded):
    rows = data.Parquet(folder)
    buckets = data.Buckets(rows.lengths("wide"), 20 * WIDTH, shuffle=data.BlockShuffle(EACH, 4))
    loader = RingLoader(rows, batch_sampler=buckets, num_workers=2, prefetch=2, seed=0)
    assert peak_bytes(rows, loader) < 11 * GROUP_BYTES and decoded().total() < 1.5 * GROUPS


def leave_memory_for(groups, rows, monkeypatch):
    free = groups * GROUP_BYTES
    monkeypatch.setattr(group_cache, "available_bytes", lambda: free - held_bytes(rows))


@pytest.mark.usefixtures("forked_workers")
def test_a_full_shuffle_that_does_not_fit_warns_once_with_a_cure_that_works(
    folder, decoded, monkeypatch, tmp_path
):
    def log_warnings(worker):
        warnings.simplefilter("always", RuntimeWarning)
        stream = log.open("a", buffering=1)
        warnings.showwarning = lambda text, *_: print(text, file=stream)

    rows, log = data.Parquet(folder), tmp_path / "warnings"
    leave_memory_for(20, rows, monkeypatch)
    options = {"num_workers": 2, "worker_init_fn": log_warnings}
    with RingLoader(rows, 20, shuffle=True, **options) as loader:
        for _, batch in zip(range(12), loader, strict=False):
            assert numbers([batch]) and held_bytes(rows) < 13 * GROUP_BYTES
    (warning,) = log.read_text().splitlines()
    assert "it will be slow" in warning
    cure = eval(warning.split("shuffle=")[1].split(" to ")[0], vars(data))

    rows, before = data.Parquet(folder), decoded().total()
    leave_memory_for(20, rows, monkeypatch)
    with RingLoader(rows, 20, shuffle=cure, **options) as loader:
        assert sorted(numbers(loader)) == list(range(ROWS))
    assert log.read_text().count("\n") == 1 and decoded().total() - before < 1.5 * GROUPS


def test_a_group_that_does_not_fit_is_an_error_and_leaves_nothing(folder, monkeypatch):
    rows = data.Parquet(folder)
    leave_memory_for(0.5, rows, monkeypatch)
    with pytest.raises(RingMemoryError, match=r"100 rows needs over .* smaller row groups"):
        rows[0]
    assert held_bytes(rows) <= 8192


def test_samples_are_copies_that_outlive_their_group(folder):
    rows = data.Parquet(folder)
    first, batch = rows[5], rows.__getitems__([6, 7])
    rows[5]["wide"][:] = -1
    assert rows[5]["wide"][0] == 5
    assert [row["n"] for row in rows] == list(range(ROWS)) and not rows._cache._version[0]
    assert [(row["n"], row["wide"][-1]) for row in [first, *batch]] == [
        (5, 104),
        (6, 105),
        (7, 106),
    ]


def test_a_process_may_be_killed_at_any_line_of_the_cache(folder):
    def read_until(last_line):
        lines = iter(range(last_line))

        def trace(frame, event, _):
            if frame.f_code.co_filename not in (group_cache.__file__, regions.__file__):
                return None
            is_repetitive = frame.f_code.co_name.startswith(("persistent_", "_rows_in"))
            if not is_repetitive and event == "line" and next(lines, None) is None:
                os.kill(os.getpid(), signal.SIGKILL)
            return trace

        sys.settrace(trace)
        rows[0]  # It decodes a group, drops another, and reads.

    rows, exit_code, line = data.Parquet(folder), None, 0
    while exit_code != 0:
        for part in np.split(np.arange(EACH, 5 * EACH), 4):
            rows._columns(part)
        assert not rows._cache._version[0]
        child = multiprocessing.get_context("fork").Process(target=read_until, args=(line,))
        child.start()
        child.join(60)
        exit_code, line = child.exitcode, line + 1
        assert exit_code in (0, -signal.SIGKILL)
        indices = np.arange(0, 5 * EACH)
        for part in np.split(indices, 5)[::-1]:
            assert numbers([rows._columns(part)]) == part.tolist()
        assert held_bytes(rows) < 5 * GROUP_BYTES
    assert line > 60


@pytest.mark.filterwarnings("ignore:.*[Ww]orker")
@pytest.mark.usefixtures("forked_workers")
def test_workers_that_wait_for_a_killed_decoder_go_on(folder, monkeypatch, tmp_path):
    pieces = ParquetFiles.pieces

    def dying(self, group):
        yield from pieces(self, group)
        if group % 16 == 3 and not (tmp_path / str(group)).exists():
            (tmp_path / str(group)).touch()
            os.kill(os.getpid(), signal.SIGKILL)

    monkeypatch.setattr(ParquetFiles, "pieces", dying)
    options = {"shuffle": data.BlockShuffle(EACH, 2), "seed": 0}
    with RingLoader(data.Parquet(folder), 50, num_workers=3, **options) as loader:
        assert numbers(loader) == order(**options)
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.filterwarnings("ignore:.*[Ww]orker")
def test_a_run_survives_a_kill_and_resumes_on_another_world_size(folder):
    options = {"shuffle": data.BlockShuffle(EACH, 4), "seed": 2, "num_workers": 2}
    with RingLoader(data.Parquet(folder), 60, **options) as loader:
        batches = iter(loader)
        seen = numbers(next(batches) for _ in range(10))
        os.kill(worker_pids(loader)[0], signal.SIGKILL)
        seen += numbers(next(batches) for _ in range(20))
        state = loader.state_dict()
    for rank in range(2):
        with RingLoader(data.Parquet(folder), 30, rank=rank, world_size=2, **options) as loader:
            loader.load_state_dict(state)
            seen += numbers(loader)
    assert sorted(seen) == list(range(ROWS))


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_torchs_loader_and_the_drop_in_give_the_same_batches(folder, context):
    def epoch(kind, rows):
        options = {"num_workers": 1 + (context == "fork"), "multiprocessing_context": context}
        generator = torch.Generator().manual_seed(0)
        return list(kind(rows, 200, shuffle=True, generator=generator, **options))

    rows = data.Parquet(folder)
    theirs = epoch(torch.utils.data.DataLoader, rows)
    assert held_bytes(rows) > GROUPS * GROUP_BYTES * 0.8  # Its workers have shared their groups.
    ours = epoch(shmring.torch.DataLoader, rows)
    assert sorted(numbers(theirs)) == list(range(ROWS)) and numbers(ours) == numbers(theirs)
    for kinds in type, lambda value: getattr(value, "dtype", None):
        assert list(map(kinds, ours[0].values())) == list(map(kinds, theirs[0].values()))


def test_nothing_is_left_once_the_dataset_is_gone(folder):
    def ours():
        links = (path.resolve().name for path in Path("/proc/self/fd").iterdir())
        files = [name for name in links if "shmring" in name or name.endswith(".parquet")]
        return len(files), Path("/proc/self/maps").read_text().count("memfd:shmring")

    gc.collect()
    before, rows = ours(), data.Parquet(folder)
    assert rows[0]["n"] == 0 and ours() > before
    gc.disable()
    try:
        del rows
        assert ours() == before
    finally:
        gc.enable()


def test_without_sparse_files_each_process_keeps_its_own_groups(folder):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 32, limits[1]))
    try:
        rows = data.Parquet(folder)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert type(rows._cache._regions) is regions.Regions and rows[0]["n"] == 0
    options = {"shuffle": data.BlockShuffle(EACH, 2), "seed": 0}
    for workers in 2, 0:
        with RingLoader(rows, 50, num_workers=workers, **options) as loader:
            assert numbers(loader) == order(**options)
    assert len(rows._cache._regions._contents) < 8
