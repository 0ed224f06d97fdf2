import collections
import json
import random
from pathlib import Path

import numpy as np
import pytest

from shmring import RingLoader, StateError
from shmring._loader import portable
from tests.loader.resume.support import CASES, Augmented, build, plain, resume, train

pytestmark = pytest.mark.light

# Saved by the first release. They must resume for good, so never write this file anew.
SAVED = json.loads((Path(__file__).parent / "version1.json").read_text())


@pytest.mark.parametrize("case", CASES)
def test_saved_version_1_state_resumes_with_the_same_samples(case):
    for saved in SAVED[case]:
        batches, _ = resume(case, 2, json.dumps(saved["state"]))
        assert [keys for _, keys, _ in batches] == saved["keys"]
        if case not in ("fill", "batch_sampler", "rewinding"):  # Generator's draws are numpy's.
            assert batches[0][2][0] == saved["draws"]


def test_state_does_not_depend_on_prefetching():
    assert train(build("lingering", 0))[1] == train(build("lingering", 3, prefetch=9))[1]


def test_drawn_seed_is_restored():
    with (
        RingLoader(range(99), 9, shuffle=True) as one,
        RingLoader(range(99), 9, shuffle=True) as two,
    ):
        two.load_state_dict(one.state_dict())
        assert two.seed == one.seed
        assert np.array_equal(list(one), list(two))


def test_one_ranks_state_restores_another():
    with build("sharded", 0) as one, build("sharded", 0, rank=0) as two:
        expected = list(map(plain, two))
        next(iter(one))
        two.load_state_dict(one.state_dict())
        assert list(map(plain, two)) == expected[1:]


@pytest.mark.parametrize(
    ("length", "options", "reason"),
    [
        (11, {}, "length=10.*length=11"),
        (10, {"batch_size": 5}, "batch_size=4.*batch_size=5"),
        (10, {"drop_last": True}, "drop_last"),
        (10, {"shuffle": False}, "shuffled.*plain"),
        (10, {"shuffle": False, "sampler": range(10)}, "shuffled.*sampler"),
        (10, {"rank": 0, "world_size": 2, "seed": 7}, "world_size=1.*world_size=2"),
    ],
)
def test_state_of_another_loader_is_refused_with_the_reason(length, options, reason):
    options = {"batch_size": 4, "shuffle": True, "num_workers": 0, **options}
    with RingLoader(Augmented(length), **options) as loader:
        before = loader.state_dict()
        with pytest.raises(StateError, match=reason):
            loader.load_state_dict(build("shuffled", 0).state_dict())
        assert loader.state_dict() == before


def test_iterables_state_is_refused_with_other_workers():
    with pytest.raises(StateError, match=r"num_workers=2.*num_workers=3"):
        build("items", 3).load_state_dict(build("items", 2).state_dict())


@pytest.mark.parametrize(
    ("case", "change", "reason"),
    [
        ("plain", {"version": 2}, "version 2.*Upgrade"),
        ("plain", {"version": None}, "not a state"),
        ("plain", {"batches": -1}, "damaged"),
        ("plain", {"epoch": "1"}, "damaged"),
        ("plain", {"loader": None}, "damaged"),
        ("plain", {"batches": 4}, "batch 4.*only 3"),
        ("sampler", {"order": {}}, "damaged"),
        ("rewinding", {"order": None}, "damaged"),
        ("items", {"order": {"turn": 0, "shards": []}}, "damaged"),
        ("items", {"order": 3}, "damaged"),
    ],
)
def test_newer_or_damaged_state_is_refused(case, change, reason):
    with build(case, 0) as loader, pytest.raises(StateError, match=reason):
        loader.load_state_dict({**loader.state_dict(), **change})


def test_sampler_without_state_that_does_not_repeat_itself_is_refused():
    with RingLoader(range(12), 4, sampler=(keys := list(range(12))), num_workers=1) as loader:
        next(iter(loader))
        state = loader.state_dict()
        keys.reverse()
        loader.load_state_dict(state)
        with pytest.raises(StateError, match="does not repeat"):
            list(loader)


def through_json(value):
    return portable.decode(json.loads(json.dumps(portable.encode(value), allow_nan=False)))


@pytest.mark.parametrize(
    "value",
    [
        random.Random(0).getstate(),
        np.random.RandomState(0).get_state(),
        np.random.default_rng(0).bit_generator.state,
        {1: b"\xff", (2, 3): {4}, "$": float("inf")},
        {"$": "tuple", "value": []},
        collections.OrderedDict(b=np.float32(0.1), a=np.zeros((0, 2), "i2"), c=np.array(3)),
    ],
    ids=range(6),
)
def test_users_state_comes_back_from_json_as_it_was(value):
    assert repr(through_json(value)) == repr(value)


def test_torch_generators_state_comes_back_from_json():
    torch = pytest.importorskip("torch")
    for tensor in torch.Generator().get_state(), torch.ones(2, dtype=torch.bfloat16):
        back = through_json(tensor)
        assert back.dtype == tensor.dtype and torch.equal(back, tensor)
