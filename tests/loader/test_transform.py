"""`device_transform` runs once for each batch, at its hand-over, on the host and the simulator."""

import functools

import numpy as np
import pytest
import torch

from shmring import RingLoader
from shmring.torch import DataLoader
from tests.output.scenarios import Rows, await_workers, gpu_loader
from tests.output.simulator import BACKENDS, SCHEDULES, cuda, to_host

pytestmark = pytest.mark.core

__all__ = ["cuda"]


def draw(batch, rng):
    return rng.random()


def draws(**options):
    options = {"seed": 5, "num_workers": 1, "device_transform": draw, **options}
    return RingLoader(range(12), 2, shuffle=True, **options)


def test_a_list_is_applied_in_turn():
    steps = [lambda batch: batch + 1, np.square, np.ndarray.tolist]
    assert list(RingLoader(range(4), 2, num_workers=0, device_transform=steps)) == [[1, 4], [9, 16]]
    with pytest.raises(TypeError, match="or a list of callables, not 3"):
        RingLoader(range(4), device_transform=[abs, 3])


def test_rng_is_fixed_by_seed_epoch_batch_and_rank_and_so_resumes():
    with draws() as loader:
        first, epoch = list(loader), iter(loader)
        next(epoch)
        state, rest = loader.state_dict(), list(epoch)
    with draws(num_workers=0) as same, draws(num_workers=2) as resumed:
        resumed.load_state_dict(state)
        assert (list(same), list(resumed)) == (first, rest)
    others = [*draws(seed=6), *draws(rank=1, world_size=2)]
    assert len({*first, *rest, *others}) == 6 + 5 + 6 + 3


def test_modules_get_rng_and_a_generator_that_the_user_bound_stays():
    class Noise(torch.nn.Module):
        def forward(self, batch, rng):
            return rng.random()

    assert list(draws(device_transform=Noise())) == list(draws())
    own = functools.partial(draw, rng=np.random.default_rng(0))
    assert list(draws(device_transform=own)) == np.random.default_rng(0).random(6).tolist()


def test_the_drop_ins_rng_follows_torchs_seed_whatever_the_workers():
    def run(seed, workers):
        torch.manual_seed(seed)
        return list(DataLoader(range(6), 2, num_workers=workers, device_transform=draw))

    assert run(0, 0) == run(0, 2) != run(1, 0) and len(set(run(0, 0))) == 3


@pytest.mark.parametrize("options", [{}, {"pin_memory": True}, {"pinning": "stage"}], ids=str)
def test_it_never_runs_for_a_batch_that_is_not_handed_over(cuda, options):
    calls = []
    with gpu_loader("torch", device_transform=calls.append, prefetch=4, **options) as loader:
        for epochs in range(3):
            epoch = iter(loader)
            for steps in range(1, 3):
                await_workers(loader)
                next(epoch)
                assert len(calls) == 2 * epochs + steps


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_static_output_holds_the_batch_that_was_handed_over(cuda, backend, schedule):
    static = []

    def into_static(batch):
        if not static:
            static.append(batch[0] + 0)
        static[0][...] = batch[0]
        return static[0]

    cuda.schedule, results = schedule, []
    with gpu_loader(backend, Rows(), device_transform=into_static) as loader:
        for rows in loader:
            results.append(rows + 0)
            await_workers(loader)
    assert [to_host(rows)[0, 0] for rows in results] == list(range(0, 24, 2))
