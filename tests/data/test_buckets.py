import functools
import itertools
import json
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torchdata.stateful_dataloader
from hypothesis import given, settings
from hypothesis import strategies as st

import shmring.torch
from shmring import RingLoader, StateError
from shmring.data import BlockShuffle, Buckets, Mix, Parquet, pad
from tests.engine.support import At, NoisyFill, die
from tests.support import Computed

pytestmark = pytest.mark.rest

LENGTHS = np.random.RandomState(0).lognormal(2, 0.7, 150).astype(int).clip(1, 60)
BUDGET = 100


def log_normal(count, sigma=1.0):
    return np.random.RandomState(1).lognormal(6, sigma, count).astype(int).clip(1, 8192)


def text(index):
    return {"ids": np.full(LENGTHS[index], index + 1), "index": index, "draw": np.random.rand()}


def texts_loader(make=text, **options):
    options = {"seed": 3, "num_workers": 0, **options}
    buckets = Buckets(LENGTHS, BUDGET)
    return RingLoader(Computed(150, make), batch_sampler=buckets, collate_fn=pad, **options)


def contents(batches):
    return [{name: field.tolist() for name, field in batch.items()} for batch in batches]


def ranks(lengths, budget, world_size, state=None, **options):
    """One loader of indices for each rank."""
    buckets = Buckets(lengths, budget)
    options = {"seed": 5, "num_workers": 0, "world_size": world_size, **options}
    loaders = [
        RingLoader(range(len(lengths)), batch_sampler=buckets, rank=rank, **options)
        for rank in range(world_size)
    ]
    for loader in loaders if state else ():
        loader.load_state_dict(json.loads(json.dumps(state)))
    return loaders


def keys(loader, limit=None):
    return [batch.tolist() for batch in itertools.islice(loader, limit)]


def flat(*batch_lists):
    return [key for batches in batch_lists for batch in batches for key in batch]


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    st.lists(st.integers(0, 48), min_size=1, max_size=120),
    st.integers(48, 400),
    st.sampled_from([1, 3, 8]),
    st.sampled_from([True, False, BlockShuffle(7, 2), BlockShuffle(500)]),
)
def test_each_sample_comes_once_in_len_batches_within_the_budget(
    lengths, budget, multiple, shuffle
):
    buckets = Buckets(lengths, budget, multiple=multiple, shuffle=shuffle)
    for _ in range(3):
        batches = list(buckets)
        assert len(batches) == len(buckets) and sorted(flat(batches)) == list(range(len(lengths)))
        for batch in batches:
            assert pad([np.ones(lengths[key]) for key in batch], multiple=multiple).size <= budget


@pytest.mark.parametrize(("count", "sigma"), [(5000, 1), (100_000, 1), (100_000, 0.4)])
def test_log_normal_lengths_give_full_batches_that_differ_by_epoch_and_seed(count, sigma):
    lengths = log_normal(count, sigma)
    first, second = list(buckets := Buckets(lengths, 16_384)), list(buckets)
    padded = [len(batch) * lengths[batch].max() for batch in first]
    assert lengths.sum() / sum(padded) > 0.97 and np.mean(padded) > 0.9 * 16_384
    for other in second, list(Buckets(lengths, 16_384, seed=1)):
        assert len({*map(frozenset, first)} & {*map(frozenset, other)}) < len(first) / 5
    longest = [lengths[batch].max() for batch in first]
    assert abs(np.corrcoef(longest, range(len(first)))[0, 1]) < 0.2


def test_equal_lengths_are_shuffled_fully_into_no_more_batches_than_they_need():
    batches = list(Buckets([10] * 1000, 100))
    assert {*map(len, batches)} == {10} and np.median(np.ptp(batches, axis=1)) > 700


def test_without_shuffle_every_epoch_runs_from_the_longest_to_the_shortest():
    first, second = list(buckets := Buckets(LENGTHS, BUDGET, shuffle=False)), list(buckets)
    assert first == second and LENGTHS[flat(first)].tolist() == sorted(LENGTHS, reverse=True)


def test_a_block_shuffle_finishes_one_window_before_it_reads_another():
    buckets = Buckets(log_normal(6000), 16_384, shuffle=BlockShuffle(100, 5))
    epochs = [np.reshape(flat(buckets), (12, 500)) // 100 for _ in range(2)]
    assert all(len({*window}) == 5 for windows in epochs for window in windows)
    assert epochs[0].min(axis=1).tolist() != epochs[1].min(axis=1).tolist()


def test_plans_stay_as_saved_states_know_them():
    plans = [list(Buckets(LENGTHS, BUDGET, shuffle=s)) for s in (True, BlockShuffle(10, 3))]
    assert zlib.crc32(repr(plans).encode()) == 160643810


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ({"lengths": [5, 101, 100, 700]}, r"Sample 3 has 700 tokens.*2 of the 4.*Raise budget"),
        ({"lengths": [97], "multiple": 8}, "padded to a multiple of 8"),
        ({"lengths": [1], "multiple": 101}, "at most the budget"),
        ({"lengths": [3, -1]}, "Sample 1 cannot have the length -1"),
        ({"lengths": [1.5]}, "one integer for each sample"),
        ({"lengths": [[1, 2]]}, "one integer for each sample"),
        ({"lengths": np.ma.array([1, 2], mask=[0, 1])}, "one integer for each sample"),
        ({"lengths": []}, "is empty"),
        ({"lengths": [1], "rank": 2, "world_size": 2}, "below world_size"),
        ({"lengths": [1], "shuffle": "yes"}, "shuffle must be"),
    ],
)
def test_what_cannot_be_batched_is_refused_at_construction(arguments, problem):
    with pytest.raises((TypeError, ValueError), match=problem):
        Buckets(budget=100, **arguments)


def test_any_integer_type_of_lengths_gives_the_same_plan_and_state():
    state = ranks(LENGTHS, BUDGET, 1)[0].state_dict()
    for lengths in LENGTHS.tolist(), LENGTHS.astype(np.uint8), torch.tensor(LENGTHS):
        assert list(Buckets(lengths, BUDGET)) == list(Buckets(LENGTHS, BUDGET))
        assert ranks(lengths, BUDGET, 1)[0].state_dict() == state
    assert len(Buckets(LENGTHS, 10**15)) == 1


def test_the_loader_refuses_buckets_that_do_not_fit_it():
    for dataset, buckets, problem in [
        (range(149), Buckets(LENGTHS, BUDGET), "made for 150 samples, but the dataset has 149"),
        (range(150), Buckets(LENGTHS, BUDGET, seed=1), "Pass them to the loader"),
        (range(150), Buckets(LENGTHS, BUDGET, rank=0, world_size=2), "Pass them to the loader"),
        (Mix([range(999)], [1], 150), Buckets(LENGTHS, BUDGET), "same sample in every epoch"),
    ]:
        with pytest.raises(ValueError, match=problem):
            RingLoader(dataset, batch_sampler=buckets)
    with RingLoader(grown := [0] * 150, batch_sampler=Buckets(LENGTHS, BUDGET)) as loader:
        grown.append(0)
        with pytest.raises(ValueError, match="the dataset has 151"):
            list(loader)


def test_a_subclass_with_its_own_iter_is_an_ordinary_sampler():
    class Halved(Buckets):
        def __iter__(self):
            return itertools.islice(super().__iter__(), 2)

    with RingLoader(range(150), batch_sampler=Halved(LENGTHS, BUDGET), num_workers=0) as loader:
        assert len(list(loader)) == 2


@pytest.mark.parametrize(
    "options", [{"num_workers": 1}, {"num_workers": 3}, {"num_workers": 1, "start_method": "spawn"}]
)
def test_the_loaders_seed_and_epoch_fix_batches_and_draws_at_any_worker_count(options):
    with texts_loader() as local, texts_loader(**options) as loader:
        wanted = [contents(local), contents(local)]
        assert [contents(loader), contents(loader)] == wanted and len(loader) == len(wanted[0])
        loader.set_epoch(0)
        assert contents(loader) == wanted[0] != wanted[1]
    assert [batch["index"] for batch in wanted[0]] == list(Buckets(LENGTHS, BUDGET, seed=3))


def test_killed_workers_change_nothing():
    mishap = At(range(0, 150, 50), die, times=3)
    with texts_loader(lambda index: mishap(index) or text(index), num_workers=2) as loader:
        with pytest.warns(RuntimeWarning, match="SIGKILL"):
            found = contents(loader)
        assert loader.stats().restarts >= 2
    assert found == contents(texts_loader())


@pytest.mark.parametrize("sharding", [{}, {"rank": 3, "world_size": 4}])
def test_a_resume_at_every_step_is_exact(sharding):
    with texts_loader(num_workers=2, **sharding) as loader:
        states, batches = [loader.state_dict()], []
        for batch in itertools.islice(loader.forever(), 2 * len(loader)):
            batches += contents([batch])
            states.append(loader.state_dict())
    for done, state in enumerate(states):
        with texts_loader(seed=99, **sharding) as loader:
            loader.load_state_dict(json.loads(json.dumps(state)))
            assert loader.state_dict() == state
            rest = itertools.islice(loader.forever(), len(batches) - done)
            assert contents(rest) == batches[done:]


def test_each_row_of_a_fill_dataset_has_draws_of_its_own_that_survive_a_resume():
    def loader(workers):
        buckets = Buckets(LENGTHS, BUDGET)
        return RingLoader(NoisyFill(150), batch_sampler=buckets, seed=0, num_workers=workers)

    def draws(batches):
        return [value for rows, _ in batches for value in (rows[:, 0] % 1).tolist()]

    with loader(2) as first, loader(0) as second:
        batches = iter(first)
        before = draws(itertools.islice(batches, 5))
        second.load_state_dict(first.state_dict())
        assert (after := draws(batches)) == draws(second) and len({*before, *after}) > 145


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.lists(st.integers(1, 20), min_size=1, max_size=60),
    st.lists(st.tuples(st.integers(1, 5), st.integers(0, 4)), max_size=3),
    st.integers(1, 5),
)
def test_ranks_get_equally_many_batches_and_each_sample_once_through_any_resizes(
    lengths, stints, last_size
):
    state, seen = None, []
    for world_size, steps in [*stints, (last_size, None)]:
        loaders = ranks(lengths, 40, world_size, state)
        left = len(loaders[0]) - loaders[0].state_dict()["batches"]
        steps = steps if steps is None else min(steps, left)
        shards = [keys(loader, steps) for loader in loaders]
        assert {*map(len, shards)} == {left if steps is None else steps}
        assert all(len(b) * max(lengths[k] for k in b) <= 40 for shard in shards for b in shard)
        # A sample is repeated only where too few are left to give each rank a batch of one.
        new = set(flat(*shards)) - set(seen)
        if len(new) < len(flat(*shards)):
            assert len(new) < len(shards[0]) * world_size
        seen += new
        state = loaders[0].state_dict()
        assert all(loader.state_dict() == state for loader in loaders)
    assert sorted(seen) == list(range(len(lengths)))


@pytest.mark.parametrize(("before", "after"), [(1, 4), (4, 3), (3, 1)])
def test_a_resume_on_another_world_size_repeats_nothing_and_leaves_later_epochs_alone(
    before, after
):
    loaders = ranks(LENGTHS, BUDGET, before)
    first = [keys(loader, 2) for loader in loaders]
    loaders = ranks(LENGTHS, BUDGET, after, loaders[0].state_dict())
    assert sorted(flat(*first, *map(keys, loaders))) == list(range(150))
    for loader, unbroken in zip(loaders, ranks(LENGTHS, BUDGET, after), strict=True):
        unbroken.set_epoch(1)
        assert keys(loader) == keys(unbroken)


def test_without_pad_shards_nothing_is_repeated_even_if_a_rank_goes_short():
    loaders = ranks([9] * 6, 10, 4, pad_shards=False)
    shards = list(map(keys, loaders))
    assert [*map(len, shards)] == [*map(len, loaders)] == [2, 2, 1, 1]
    assert sorted(flat(*shards)) == list(range(6))
    assert [len(keys(loader)) for loader in ranks([9] * 6, 10, 4)] == [2] * 4


def test_a_rank_whose_whole_batch_is_skipped_gets_another():
    options = {"seed": 0, "world_size": 2, "on_error": "skip", "num_workers": 0}
    for rank in range(2):
        dataset = Computed(8, lambda index: index if index % 2 else 1 // 0)
        loader = RingLoader(dataset, batch_sampler=Buckets([5] * 8, 5), rank=rank, **options)
        assert len(keys(loader)) == len(loader) == 4


def test_a_state_refuses_other_lengths_another_budget_and_damage():
    state = ranks(LENGTHS, BUDGET, 2)[0].state_dict()
    for lengths, budget, saved, problem in [
        (LENGTHS[::-1], BUDGET, state, "saved with lengths="),
        (LENGTHS, BUDGET + 1, state, "saved with budget=100"),
        (LENGTHS, BUDGET, RingLoader(range(150)).state_dict(), "saved with order='plain'"),
        (LENGTHS, BUDGET, {**state, "order": {"samples": 151}}, "damaged"),
        (LENGTHS, BUDGET, {**state, "order": None}, "damaged"),
    ]:
        with pytest.raises(StateError, match=problem):
            ranks(lengths, budget, 2, saved)


TORCHS = [
    torch.utils.data.DataLoader,
    shmring.torch.DataLoader,
    shmring.torch.StatefulDataLoader,
]
WORKERS = [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]


@pytest.mark.parametrize("options", WORKERS, ids=str)
@pytest.mark.parametrize("kind", TORCHS)
def test_torchs_loaders_get_the_next_epoch_at_each_pass(kind, options):
    buckets = Buckets(LENGTHS, BUDGET, seed=5, rank=1, world_size=2)
    loader, ours = kind(range(150), batch_sampler=buckets, **options), ranks(LENGTHS, BUDGET, 2)[1]
    wanted = [keys(ours) for _ in range(3)]
    assert [keys(loader) for _ in range(3)] == wanted and len(loader) == len(wanted[0])
    buckets.set_epoch(1)
    assert keys(loader) == wanted[1] != wanted[2]


@pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "kind", [shmring.torch.StatefulDataLoader, torchdata.stateful_dataloader.StatefulDataLoader]
)
def test_stateful_loaders_resume_in_a_later_epoch_and_refuse_another_budget(kind, workers):
    def make(budget=BUDGET):
        return kind(range(150), batch_sampler=Buckets(LENGTHS, budget), num_workers=workers)

    keys(loader := make())
    keys(batches := iter(loader), 3)
    within, rest, at_end = loader.state_dict(), keys(batches), loader.state_dict()
    later = keys(loader)
    for state, wanted in (within, [rest, later]), (at_end, [later]):
        (resumed := make()).load_state_dict(state)
        assert [keys(resumed) for _ in wanted] == wanted
    (other := make(BUDGET + 1)).load_state_dict(within)
    with pytest.raises(StateError, match="'budget': 100"):
        iter(other)


def test_padded_batches_from_torchs_loader_stay_within_the_budget():
    collate = functools.partial(pad, multiple=8, mask="mask")
    buckets = Buckets(LENGTHS, BUDGET, multiple=8)
    batches = list(TORCHS[0](Computed(150, text), batch_sampler=buckets, collate_fn=collate))
    assert max(batch["ids"].size for batch in batches) <= BUDGET
    assert sum(batch["mask"].sum() for batch in batches) == LENGTHS.sum()


@pytest.mark.parametrize("shuffle", [True, BlockShuffle(25, 2)], ids=str)
def test_token_lists_from_parquet_come_bucketed_and_padded(tmp_path, shuffle):
    table = pa.Table.from_pylist([text(index) for index in range(150)])
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=25)
    rows = Parquet(tmp_path, columns=["ids", "index"])
    buckets = Buckets(rows.lengths("ids"), BUDGET, shuffle=shuffle)
    with RingLoader(rows, batch_sampler=buckets, collate_fn=pad, seed=0, num_workers=2) as loader:
        for batch, wanted in zip(loader, buckets, strict=True):
            assert batch["index"].tolist() == wanted and batch["ids"].size <= BUDGET
            assert (batch["ids"] == pad([text(index)["ids"] for index in wanted])).all()


def test_a_rank_whose_loader_was_given_no_rank_is_warned(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "17")
    with pytest.warns(RuntimeWarning, match="one of 17 ranks"):
        texts_loader()
