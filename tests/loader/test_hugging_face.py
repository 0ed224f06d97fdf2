"""Hugging Face's datasets give every row once, through epochs, kills and resumes."""

import itertools
import json
import os
import signal

import datasets
import pytest
import torch
from torchdata import stateful_dataloader as torchdata

from shmring import RingLoader
from shmring.torch import StatefulDataLoader
from tests.engine.support import alive
from tests.support import wait_until, worker_pids

pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore:Worker .* takes over")]

ROWS = 48


class Wrapped(torch.utils.data.IterableDataset):
    def __init__(self, stream):
        self.stream = stream
        self.state_dict, self.load_state_dict = stream.state_dict, stream.load_state_dict

    def __iter__(self):
        return iter(self.stream)


class TwoStreams(torch.utils.data.IterableDataset):
    """Its second stream is read only now and then, so a resumed batch may not touch it."""

    def __init__(self, *streams):
        self.streams, self.given = streams, 0

    def __iter__(self):
        often, seldom = map(iter, self.streams)
        while self.given < 100:
            self.given += 1
            yield next(often if self.given % 20 else seldom)

    def state_dict(self):
        return {"given": self.given, "streams": [each.state_dict() for each in self.streams]}

    def load_state_dict(self, state):
        self.given = state["given"]
        for stream, part in zip(self.streams, state["streams"], strict=True):
            stream.load_state_dict(part)


def numbered(shards):
    for shard in shards:
        yield from ({"n": n} for n in range(shard * 12, shard * 12 + 12))


@pytest.fixture(scope="module")
def kinds(tmp_path_factory):
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    folder = tmp_path_factory.mktemp("rows")
    table = datasets.Dataset.from_dict({"n": range(ROWS)})
    for shard in range(4):
        table.shard(4, shard).to_parquet(folder / f"{shard}.parquet")

    def parquet():
        files = sorted(map(str, folder.glob("*.parquet")))
        return datasets.IterableDataset.from_parquet(files, cache_dir=str(folder / "cache"))

    def part(first, end):
        return datasets.Dataset.from_dict({"n": range(first, end)}).to_iterable_dataset()

    def generated():
        return datasets.IterableDataset.from_generator(
            numbered, gen_kwargs={"shards": [0, 1, 2, 3]}
        )

    return {
        "indexed": lambda: table,
        "indexed and shuffled": lambda: table.shuffle(seed=0, keep_in_memory=True),
        "generated": generated,
        "parquet": parquet,
        "mapped in batches": lambda: parquet().map(dict, batched=True, batch_size=5),
        "shuffled": lambda: generated().shuffle(seed=0, buffer_size=10),
        "shuffled table": lambda: table.to_iterable_dataset(4).shuffle(seed=0, buffer_size=10),
        "wrapped": lambda: Wrapped(generated()),
        "interleaved": lambda: datasets.interleave_datasets(
            [part(0, 400), part(400, 440).shuffle(seed=1, buffer_size=20)], [0.9, 0.1], seed=3
        ),
        "two streams": lambda: TwoStreams(part(0, 100), part(100, 200)),
        "one shard": lambda: part(0, 100),
    }


STREAMS = ["generated", "parquet", "mapped in batches", "shuffled", "shuffled table", "wrapped"]
KINDS = pytest.mark.parametrize("kind", ["indexed", "indexed and shuffled", *STREAMS])


def make(dataset, workers=2, **options):
    return RingLoader(dataset, 4, num_workers=workers, seed=0, **options)


def numbers(batches):
    return [batch["n"].tolist() for batch in batches]


def is_whole(batches):
    return sorted(itertools.chain(*batches)) == list(range(ROWS))


@KINDS
def test_each_epoch_is_the_one_that_torchs_loader_gives(kinds, kind):
    theirs = kinds[kind]()
    with make(kinds[kind]()) as loader:
        for epoch in range(12):
            found = numbers(loader)
            assert is_whole(found)
            if epoch < 3:
                getattr(theirs, "set_epoch", int)(epoch)
                assert found == numbers(torch.utils.data.DataLoader(theirs, 4, num_workers=2))


@KINDS
@pytest.mark.parametrize("workers", [0, 2])
def test_it_resumes_exactly(kinds, kind, workers):
    with make(kinds[kind](), workers) as loader:
        steps = [(b["n"].tolist(), loader.state_dict()) for _ in range(3) for b in loader]
    whole = [batch for batch, _ in steps]
    for done in (1, 2, 7, 12, 13, 19, 23):
        state = json.loads(json.dumps(steps[done - 1][1]))
        with make(kinds[kind](), workers) as loader:
            loader.load_state_dict(state)
            assert numbers(loader) + numbers(loader) == whole[done : 12 * state["epoch"] + 24]


@KINDS
def test_killed_workers_lose_no_row(kinds, kind):
    with make(kinds[kind]()) as loader:
        whole = [numbers(loader) for _ in range(2)]
    with make(kinds[kind]()) as loader:
        for wanted in whole:
            found = []
            for batch in loader:
                found.append(batch["n"].tolist())
                # The loader may not have noticed the last death yet.
                if len(found) in (1, 6) and alive(pid := next(iter(worker_pids(loader)), 0)):
                    os.kill(pid, signal.SIGKILL)
                    wait_until(lambda: not alive(pid))
            assert found == wanted


@pytest.mark.parametrize("kind", ["generated", "shuffled"])
@pytest.mark.parametrize("workers", [0, 2])
def test_epoch_that_is_run_again_after_a_resume_is_whole(kinds, kind, workers):
    with make(kinds[kind](), workers) as loader:
        list(itertools.islice(loader, 5))
        loader.load_state_dict(loader.state_dict())
        assert len(list(loader)) == 7
        loader.set_epoch(0)
        assert is_whole(numbers(loader))


@pytest.mark.parametrize("kind", ["generated", "shuffled"])
def test_stream_starts_again_to_fill_batches_per_epoch(kinds, kind):
    with make(kinds[kind](), batches_per_epoch=30) as loader:
        steps = [(batch["n"].tolist(), loader.state_dict()) for batch in loader]
    whole = [batch for batch, _ in steps]
    assert len(whole) == 30 and is_whole(whole[:12]) and is_whole(whole[12:24])
    for done in (5, 13, 20):
        with make(kinds[kind](), batches_per_epoch=30) as loader:
            loader.load_state_dict(steps[done - 1][1])
            assert numbers(loader) == whole[done:]


def test_stream_works_in_workers_that_are_not_forked(kinds):
    with make(kinds["shuffled table"]()) as loader:
        wanted = [numbers(loader) for _ in range(2)]
    with make(kinds["shuffled table"](), start_method="spawn") as loader:
        assert [numbers(loader) for _ in range(2)] == wanted


@pytest.mark.filterwarnings("ignore:.set_vital")
@pytest.mark.parametrize("kind", ["generated", "wrapped"])
@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
@pytest.mark.parametrize("saver", [StatefulDataLoader, torchdata.StatefulDataLoader])
def test_stateful_loader_resumes_twice_and_its_later_epochs_are_whole(
    kinds, kind, workers, persistent, saver
):
    def build(cls, state):
        loader = cls(kinds[kind](), 4, num_workers=workers, persistent_workers=persistent)
        loader.load_state_dict(state)
        return loader

    found = numbers(itertools.islice(loader := build(saver, {}), 5))
    loader = build(StatefulDataLoader, build(StatefulDataLoader, loader.state_dict()).state_dict())
    found += numbers(itertools.islice(loader, 1))
    loader = build(StatefulDataLoader, loader.state_dict())
    assert is_whole(found + numbers(loader))
    assert is_whole(numbers(loader)) and is_whole(numbers(loader))


@pytest.mark.parametrize(
    ("kind", "cls"),
    [("interleaved", RingLoader), ("two streams", RingLoader), ("two streams", StatefulDataLoader)],
)
def test_source_that_the_resumed_batch_does_not_touch_loses_no_row(kinds, kind, cls):
    loader = cls(kinds[kind](), 4, num_workers=1)
    steps = [(batch["n"].tolist(), loader.state_dict()) for batch in loader]
    for done in range(11, 20):
        loader = cls(kinds[kind](), 4, num_workers=1)
        loader.load_state_dict(steps[done - 1][1])
        assert numbers(loader) == [batch for batch, _ in steps[done:]]


def test_stream_that_ignores_where_it_was_cut_is_named(kinds):
    with make(kinds["one shard"](), 1, batches_per_epoch=2) as loader:
        list(loader)
        with pytest.warns(RuntimeWarning, match="its later samples never come"):
            list(loader)
