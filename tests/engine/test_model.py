"""Any sequence of things that a consumer and its luck can do, against a plain model."""

import json
import os
import signal

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from shmring import Field, RingLoader
from shmring._engine.seeding import permutation
from tests.engine.support import alive
from tests.support import worker_pids

pytestmark = pytest.mark.survival

LENGTH, SIZE, SEED = 14, 3, 5
BATCHES = -(-LENGTH // SIZE)


def width(epoch):
    """Batches grow, and shrink again, with the epoch."""
    return 10_000 * 3 ** (epoch % 4)


class Indexed:
    epoch = 0

    def __len__(self):
        return LENGTH

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return (np.full(width(self.epoch), 100 * self.epoch + index, "i4"),)


class Filled(Indexed):
    def spec(self, rng):
        return (Field(width(self.epoch), "i4"),)

    def fill(self, index, out, rng):
        out[0] = self[index][0]


def modelled(epoch, number):
    keys = permutation(LENGTH, SEED, epoch)[number * SIZE :][:SIZE]
    return np.repeat(100 * epoch + keys[:, None], width(epoch), axis=1)


class Machine(RuleBasedStateMachine):
    """The model: `place` is how far it has come, and `start` where the next `iter()` begins."""

    loader = None

    @initialize(kind=st.sampled_from([Indexed, Filled]), workers=st.integers(0, 3))
    def open(self, kind, workers):
        self.kind, self.held, self.saved = kind, [], []
        self.place = self.start = (0, 0)
        self.build(workers)

    def build(self, workers):
        self.teardown()
        options = {"shuffle": True, "seed": SEED, "max_restarts": 100, "start_method": "fork"}
        self.loader = RingLoader(self.kind(), SIZE, num_workers=workers, **options)
        self.epoch = None

    def teardown(self):
        if self.loader is not None:
            pids = worker_pids(self.loader)
            self.loader.close()
            assert not any(map(alive, pids))

    @rule()
    def new_epoch(self):
        self.epoch = iter(self.loader)
        self.place, self.start = self.start or (self.place[0] + 1, 0), None

    @rule(count=st.integers(1, 7), hold=st.booleans())
    def next(self, count, hold):
        for _ in range(count):
            if self.epoch is None:
                self.new_epoch()
            (epoch, number), batch = self.place, next(self.epoch, None)
            if number == BATCHES:
                assert batch is None
                self.epoch, self.start = None, self.start or (epoch + 1, 0)
                continue
            self.place = epoch, number + 1
            assert np.array_equal(batch[0], modelled(epoch, number))
            if hold:
                self.held.append((batch[0][:, ::1000], modelled(epoch, number)[:, ::1000].copy()))

    @precondition(lambda self: self.held)
    @rule(which=st.integers(0, 99))
    def release(self, which):
        del self.held[which % len(self.held)]

    @rule()
    def leave(self):
        self.epoch = None

    @rule()
    def grow(self):
        self.start = (self.start or self.place)[0] // 4 * 4 + 7, 0
        self.loader.set_epoch(self.start[0])

    @precondition(lambda self: worker_pids(self.loader))
    @rule(which=st.integers(0, 5))
    def kill(self, which):
        pids = worker_pids(self.loader)
        if alive(pid := pids[which % len(pids)]):
            os.kill(pid, signal.SIGKILL)

    @rule()
    def save(self):
        self.saved.append((json.dumps(self.loader.state_dict()), self.start or self.place))

    @rule(which=st.integers(0, 99), workers=st.none() | st.integers(0, 3))
    def restore(self, which, workers):
        self.save()
        state, self.start = self.saved[-1 - which % len(self.saved)]
        if workers is not None:
            self.build(workers)
        self.loader.load_state_dict(json.loads(state))
        self.epoch = None

    @invariant()
    def held_batches_never_change(self):
        assert all(np.array_equal(view, expected) for view, expected in self.held)


@pytest.mark.filterwarnings("ignore:Worker .* takes over")
def test_loader_agrees_with_a_plain_model():
    options = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
    quick = settings(max_examples=30, stateful_step_count=30, derandomize=True, **options)
    run_state_machine_as_test(Machine, settings=quick)
