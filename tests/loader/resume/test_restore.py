import itertools
import json
import subprocess
import sys

import pytest

from shmring import RingLoader, StateError
from tests.engine.support import ROOT, At, Noisy, Stream, fail, indices
from tests.loader.resume.support import (
    CASES,
    INDEXED,
    ITERABLE,
    Augmented,
    Items,
    Rewinding,
    build,
    plain,
    resume,
    train,
)

pytestmark = pytest.mark.light


@pytest.mark.parametrize("case", INDEXED)
def test_restoring_at_every_step_with_other_workers_is_identical(case):
    batches, states = train(build(case, 2))
    assert {epoch for epoch, *_ in batches} == {0, 1, 2}
    for step, (done, state) in enumerate(states):
        assert resume(case, (0, 1, 0, 0, 3)[step % 5], state)[0] == batches[done:], state


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("case", ITERABLE)
def test_restoring_an_iterable_at_every_step_is_identical(case, workers):
    batches, states = train(build(case, workers))
    assert {epoch for epoch, *_ in batches} == {0, 1, 2}
    for done, state in dict.fromkeys(states):
        assert resume(case, workers, state)[0] == batches[done:], state


@pytest.mark.parametrize("case", CASES)
def test_state_saved_by_a_resumed_run_resumes_too(case):
    batches, states = train(build(case, 0))
    for done, state in states[3:9]:
        for more, again in resume(case, 0, state)[1][:7]:
            assert resume(case, 0, again)[0] == batches[done + more :], (state, again)


def test_restoring_in_a_new_process_is_identical():
    runs = {case: train(build(case, 2)) for case in CASES}
    saved = {case: states[len(states) // 2] for case, (_, states) in runs.items()}
    script = (
        "import json, sys; from tests.loader.resume.support import *; "
        "saved = json.load(sys.stdin); "
        "print(json.dumps({c: resume(c, 1 + (c in ITERABLE), saved[c][1])[0] for c in saved}))"
    )
    command = [sys.executable, "-c", script]
    output = subprocess.check_output(command, input=json.dumps(saved), text=True, cwd=ROOT)
    assert json.loads(output) == {case: runs[case][0][saved[case][0] :] for case in CASES}


@pytest.mark.parametrize("case", [case for case in CASES if case != "items"])
def test_consumed_samples_are_not_loaded_again_but_for_a_streams_last_batch(case):
    batches, states = train(build(case, 0))
    consumed = 2 if case.startswith("items") else 1
    with build(case, 0) as loader:
        loader.load_state_dict(
            json.loads(next(state for done, state in states if done == consumed))
        )
        list(loader)
        loaded = getattr(loader.dataset, "samples", loader.dataset).loaded
    assert not set(loaded) & set(batches[0][1])


@pytest.mark.parametrize("case", CASES)
def test_loader_can_be_wound_back_to_its_own_state(case):
    with build(case, 2) as loader:
        epoch = iter(loader)
        next(epoch)
        state = loader.state_dict()
        rest = list(map(plain, epoch))
        next(iter(loader), None)
        loader.load_state_dict(state)
        assert list(map(plain, loader)) == rest


@pytest.mark.parametrize("case", ["shuffled", "sampler", "resetting", "lingering", "items"])
def test_set_epoch_before_the_load_is_as_good_as_after_it(case):
    batches, states = train(build(case, 0))
    for done, text in states:
        with build(case, 0) as loader:
            state = json.loads(text)
            loader.set_epoch(state["epoch"])
            loader.load_state_dict(state)
            rest = [batch[1:] for batch in batches[done:] if batch[0] == state["epoch"]]
            assert list(map(plain, loader)) == rest, text


@pytest.mark.parametrize("case", ["shuffled", "sampler", "resetting", "lingering", "items"])
def test_naming_another_epoch_after_the_load_starts_it_whole(case):
    batches, states = train(build(case, 0))
    for done, text in states[3:6]:
        with build(case, 0) as loader:
            loader.load_state_dict(json.loads(text))
            loader.set_epoch(1)
            assert list(map(plain, loader)) == [b[1:] for b in batches if b[0] == 1], done


@pytest.mark.parametrize("case", ["shuffled", "rewinding", "lingering", "resetting"])
def test_state_saved_after_a_break_and_set_epoch_is_that_epochs_start(case):
    with build(case, 0) as loader, build(case, 0) as other:
        next(iter(loader))
        loader.set_epoch(1)
        other.load_state_dict(loader.state_dict())
        assert list(map(plain, other)) == list(map(plain, loader))


@pytest.mark.parametrize("case", ["shuffled", "sampler", "lingering", "items_rewinding"])
def test_forever_resumes_at_every_step(case):
    with build(case, 1) as loader:
        steps = [(plain(b), loader.state_dict()) for b in itertools.islice(loader.forever(), 9)]
    for done, (_, state) in enumerate(steps, 1):
        with build(case, 0 if case in INDEXED else 1) as loader:
            loader.load_state_dict(state)
            rest = itertools.islice(loader.forever(), 9 - done)
            assert list(map(plain, rest)) == [batch for batch, _ in steps[done:]]


def test_endless_stateful_sampler_resumes_from_what_was_consumed():
    class Endless(Rewinding):
        def __iter__(self):
            while True:
                yield from super().__iter__()

    def make():
        return RingLoader(Augmented(), 4, sampler=Endless(), num_workers=2, prefetch=9)

    with make() as loader, make() as other:
        epoch = iter(loader)
        list(itertools.islice(epoch, 7))
        other.load_state_dict(loader.state_dict())
        for ours, theirs in itertools.islice(zip(epoch, other, strict=False), 20):
            assert plain(ours) == plain(theirs)


@pytest.mark.parametrize("kind", [Noisy, Stream])
def test_batch_that_raised_is_not_counted_as_consumed(kind):
    with RingLoader(kind(24, At({9}, fail)), 4, num_workers=1, start_method="fork") as loader:
        with pytest.raises(ValueError, match="a bad sample"):
            list(loader)
        state = loader.state_dict()
    with RingLoader(kind(24), 4, num_workers=1) as loader:
        loader.load_state_dict(state)
        assert indices(loader) == list(range(8, 24))


def test_skipped_batches_are_counted_as_consumed():
    def make():
        return RingLoader(Noisy(24, At(range(3, 9), fail)), 4, num_workers=0, on_error="skip")

    with make() as loader, make() as other:
        assert indices(itertools.islice(loader, 2)) == [0, 1, 2, 9, 10, 11]
        other.load_state_dict(loader.state_dict())
        assert indices(other) == list(range(12, 24))


@pytest.mark.parametrize(
    ("dataset", "kind", "words"),
    [(Items(range(6)), StateError, "now end"), (Stream(24, At({2}, fail)), ValueError, "bad")],
)
def test_iterable_that_cannot_reach_its_place_again_is_an_error(dataset, kind, words):
    with RingLoader(Stream(), 4, num_workers=0) as loader:
        list(itertools.islice(loader, 3))
        state = loader.state_dict()
    with RingLoader(dataset, 4, num_workers=0) as loader:
        loader.load_state_dict(state)
        with pytest.raises(kind, match=words):
            list(loader)


def test_torchs_distributed_sampler_resumes():
    data = pytest.importorskip("torch.utils.data")

    def make():
        inner = data.DistributedSampler(range(40), 2, 1)
        return RingLoader(range(40), batch_sampler=data.BatchSampler(inner, 4, False))

    with make() as loader, make() as other:
        loader.set_epoch(3)
        next(epoch := iter(loader))
        other.load_state_dict(loader.state_dict())
        assert [batch.tolist() for batch in other] == [batch.tolist() for batch in epoch]
