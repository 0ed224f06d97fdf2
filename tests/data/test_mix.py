import collections
import copy
import itertools
import json
import multiprocessing
import pickle
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shmring import RingLoader, StateError
from shmring.data import BlockShuffle, Mix
from shmring.torch import StatefulDataLoader
from tests.support import Filled, labels

pytestmark = pytest.mark.rest


def source(number, size):
    return range(1000 * number, 1000 * number + size)


@pytest.mark.filterwarnings("ignore:.*never read")
@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    st.lists(st.tuples(st.integers(1, 30), st.floats(0, 10)), min_size=1, max_size=7),
    st.integers(1, 90),
)
def test_proportions_are_exact_and_a_source_is_used_up_before_it_repeats(parts, length):
    sizes, weights = zip(*parts, (5, 1), strict=True)
    mix, seen = Mix([source(n, size) for n, size in enumerate(sizes)], weights, length), []
    for epoch in range(4):
        mix.set_epoch(epoch)
        seen += (samples := list(mix))
        for number, weight in enumerate(weights):
            so_far = np.cumsum([sample // 1000 == number for sample in samples])
            ideal = np.arange(1, length + 1) * weight / sum(weights)
            assert abs(so_far[-1] - ideal[-1]) < 1 and np.abs(so_far - ideal).max() < 2.5
    for number, size in enumerate(sizes):
        drawn = [sample for sample in seen if sample // 1000 == number]
        assert drawn == list(itertools.islice(itertools.cycle(source(number, size)), len(drawn)))


def test_a_huge_mix_needs_no_memory_and_the_default_length_is_the_total():
    mix = Mix([source(0, 7), source(1, 9)], [0.7, 0.3], length=10**15)
    last = collections.Counter(mix[-1 - n] // 1000 for n in range(1000))
    assert last == {0: 700, 1: 300} and len(Mix([range(7), range(9)], [1, 1])) == 16


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_the_ring_goes_on_through_the_sources_and_resumes(start_method):
    def make():
        mix = Mix([source(0, 12), Mix([source(1, 3), source(2, 3)], [1, 1], 2)], [2, 1], 6)
        return RingLoader(mix, 2, shuffle=True, seed=0, num_workers=2, start_method=start_method)

    with make() as loader:
        first = np.concatenate(list(loader)).tolist()
        state = loader.state_dict()
    with make() as loader:
        loader.load_state_dict(state)
        later = np.concatenate([*loader, *loader]).tolist()
    assert sorted(first + later) == [*source(0, 12), *source(1, 3), *source(2, 3)]


@pytest.mark.parametrize("persistent", [False, True])
def test_set_epoch_reaches_torchs_workers(persistent):
    mix, seen = Mix([source(0, 8), source(1, 4)], [2, 1], 6), []
    loader = torch.utils.data.DataLoader(mix, 2, num_workers=2, persistent_workers=persistent)
    for epoch in range(2):
        mix.set_epoch(epoch)
        seen += torch.cat(list(loader)).tolist()
    assert sorted(seen) == [*source(0, 8), *source(1, 4)]


def test_sources_that_fill_their_rows_still_do():
    with RingLoader(Mix([Filled(4), Filled(2)], [2, 1]), 3, num_workers=1) as loader:
        assert sorted(labels(loader)) == [0, 0, 1, 1, 2, 3]


def test_what_cannot_be_mixed_is_refused():
    for datasets, weights, problem in [
        ([range(3)], [1, 1], "one weight for each"),
        ([range(3)], [0], "not all 0"),
        ([range(3), range(3)], [2, -1], "from 0 up"),
        ([range(3)], [float("nan")], "from 0 up"),
        ([range(3), []], [1, 1], "Dataset 1 of the Mix is empty"),
        ([{1, 2}], [1], "must be indexed"),
        ([Filled(), range(3)], [1, 1], "need __getitem__"),
    ]:
        with pytest.raises((TypeError, ValueError), match=problem):
            Mix(datasets, weights)
    with pytest.warns(UserWarning, match="Dataset 1 of the Mix is never read"):
        Mix([range(3), range(3)], [1, 0.001])


def _epochs_in_a_rank(mix, first, method, barrier, answer):
    options = {"persistent_workers": True, "multiprocessing_context": method}
    loader = torch.utils.data.DataLoader(mix, 4, num_workers=1, **options)
    found = [next(iter(loader)).tolist()]  # The worker starts before any set_epoch.
    for epoch in (first, first + 1):
        mix.set_epoch(epoch)
        barrier.wait(60)
        found.append(next(iter(loader)).tolist())
        barrier.wait(60)
    answer.put((first, found))


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_each_rank_that_got_a_mix_from_its_parent_has_its_own_epoch(method):
    mix, context = Mix([range(100)], [1], length=4), multiprocessing.get_context(method)
    barrier, answers = context.Barrier(2), context.Queue()
    ranks = [
        context.Process(target=_epochs_in_a_rank, args=(mix, first, "fork", barrier, answers))
        for first in (1, 5)
    ]
    for rank in ranks:
        rank.start()
    for first, found in (answers.get(timeout=100) for _ in ranks):
        assert found == [list(range(4 * epoch, 4 * epoch + 4)) for epoch in (0, first, first + 1)]
    for rank in ranks:
        rank.join(60)
    assert mix[0] == 0


def test_copy_of_a_mix_starts_at_its_epoch_and_then_has_its_own():
    mix = Mix([range(100)], [1], length=4)
    mix.set_epoch(2)
    for other in copy.deepcopy(mix), pickle.loads(pickle.dumps(mix)):
        assert other[0] == 8
        other.set_epoch(3)
        assert (other[0], mix[0]) == (12, 8)


@pytest.mark.parametrize(
    "wrap", [lambda mix: mix, lambda mix: torch.utils.data.Subset(mix, [0, 1])]
)
def test_state_refuses_other_weights_or_sources(wrap):
    def loader(weights, size=50):
        inner = Mix([range(size), range(50)], weights, 40)
        return RingLoader(wrap(Mix([inner, range(9)], [1, 1], 20)), 2, num_workers=0)

    state = json.loads(json.dumps(loader([4, 1]).state_dict()))
    loader([0.8, 0.2]).load_state_dict(state)
    for other in loader([2, 3]), loader([4, 1], size=51):
        with pytest.raises(StateError, match=r"saved with mix=.*32 of 50"):
            other.load_state_dict(state)


def test_mix_within_a_wrapper_follows_the_users_calls_and_warns_without_them():
    def wrapped():
        mix = Mix([range(100)], [1], length=4)
        return mix, RingLoader(torch.utils.data.ConcatDataset([mix]), 4, num_workers=1)

    mix, loader = wrapped()
    with loader, warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        for epoch in range(3):
            mix.set_epoch(epoch)
            assert [batch[0] for batch in loader] == [4 * epoch]
    with wrapped()[1] as loader:
        list(loader)
        with pytest.warns(RuntimeWarning, match="ConcatDataset holds a Mix") as caught:
            list(loader)
    assert caught[0].filename == __file__


def test_stateful_loader_knows_the_epoch_and_the_weights_of_its_mix():
    def loader(weights):
        return StatefulDataLoader(Mix([range(100), range(100, 200)], weights, 8), 2)

    (first := loader([1, 1])).dataset.set_epoch(3)
    next(batches := iter(first))
    (second := loader([1, 1])).load_state_dict(state := first.state_dict())
    assert torch.cat(list(second)).tolist() == torch.cat(list(batches)).tolist()
    with pytest.raises(StateError, match="4 of 100"):
        loader([3, 1]).load_state_dict(state)


def test_with_shuffle_a_tenth_of_a_source_comes_from_all_over_it():
    sources = [range(10_000), range(10_000, 20_000)]
    drawn = np.array(list(Mix(sources, [1, 1], 2000, shuffle=True)))
    assert (drawn[::2] // 10_000 != drawn[1::2] // 10_000).all() and len({*drawn}) == 2000
    assert np.bincount(drawn // 1000).min() > 70
    assert len({*drawn[drawn < 10_000]} & {*drawn - 10_000}) < 150  # Each has its own order.
    assert len({*drawn} & {*Mix(sources, [1, 1], 2000, shuffle=True, seed=1)}) < 300


@pytest.mark.parametrize("size", [1, 2, 37, 64, 65])
@pytest.mark.parametrize("shuffle", [True, BlockShuffle(5, 3), BlockShuffle(100)], ids=str)
def test_a_shuffled_source_is_used_up_before_it_repeats_and_then_has_another_order(shuffle, size):
    mix, drawn = Mix([range(size)], [1], 2 * size // 3 + 1, shuffle=shuffle), []
    for epoch in range(5):
        mix.set_epoch(epoch)
        drawn += mix
    passes = np.reshape(drawn[: 3 * size], (3, size))
    assert (np.sort(passes) == range(size)).all()
    assert size < 3 or len({*map(tuple, passes)}) == 3


def test_every_sample_is_about_equally_likely_at_a_place():
    firsts = [Mix([range(10)], [1], shuffle=True, seed=seed)[0] for seed in range(1000)]
    assert 70 < np.bincount(firsts).min() <= np.bincount(firsts).max() < 130


def test_a_block_shuffle_draws_from_all_over_a_source_a_few_blocks_at_a_time():
    blocks = np.array(list(Mix([range(10**6)], [1], 4000, shuffle=BlockShuffle(100, 4)))) // 100
    assert all(len({*window}) == 4 for window in blocks.reshape(10, 400)) and np.ptp(blocks) > 8000


def test_shuffled_orders_stay_as_saved_states_know_them():
    shuffles = True, BlockShuffle(10, 2)
    orders = [list(Mix([range(1000)], [1], 3, shuffle=shuffle)) for shuffle in shuffles]
    assert orders == [[933, 100, 661], [476, 249, 470]]


def test_a_shuffled_mix_resumes_under_any_loader_and_its_state_refuses_another_order():
    def make(**options):
        return Mix([source(0, 50), source(1, 9)], [2, 1], 12, **options)

    with RingLoader(make(shuffle=True), 3, num_workers=2, start_method="spawn") as loader:
        list(loader)
        state, later = json.loads(json.dumps(loader.state_dict())), np.concatenate(list(loader))
    with RingLoader(make(shuffle=True), 3, num_workers=0) as loader:
        loader.load_state_dict(state)
        assert np.concatenate(list(loader)).tolist() == later.tolist()
    (mix := make(shuffle=True)).set_epoch(1)
    batches = torch.utils.data.DataLoader(mix, 3, num_workers=1)
    assert torch.cat(list(batches)).tolist() == later.tolist()
    for other in make(), make(shuffle=True, seed=1):
        with pytest.raises(StateError, match="shuffle=True, seed=0"):
            RingLoader(other, 3).load_state_dict(state)
