"""The verdict, on a simulated device whose copies and kernels take the time they are given."""

import time

import pytest

from tests.output.scenarios import Rows, gpu_loader

pytestmark = pytest.mark.rest


class Slow(Rows):
    def __getitem__(self, index):
        time.sleep(0.02)
        return super().__getitem__(index)


def run(cuda, backend, step, synchronous, dataset=None, **options):
    cuda.schedule = "early"
    with gpu_loader(backend, dataset or Rows(28), prefetch=4, **options) as loader:
        for _ in loader:
            cuda.busy(step)
            if synchronous:
                cuda.current_stream().synchronize()
        return loader.stats()


@pytest.mark.parametrize(("backend", "synchronous"), [("torch", False), ("cupy", True)])
def test_slow_copy_is_named_whether_or_not_the_step_synchronises(cuda, backend, synchronous):
    cuda.copy_seconds = 0.02
    stats = run(cuda, backend, 0.001, synchronous)
    assert (stats.bottleneck, stats.pinning) == ("transfer", "register")
    assert stats.copy_seconds >= stats.batches * 2 * 0.02 * 0.99
    assert "Send fewer bytes" in str(stats)


@pytest.mark.parametrize(("backend", "pinning"), [("torch", "register"), ("cupy", "stage")])
def test_host_that_runs_ahead_of_a_slow_step_is_not_waiting(cuda, backend, pinning):
    cuda.copy_seconds = 0.005
    assert run(cuda, backend, 0.15, False, pinning=pinning).bottleneck == "consumer"


def test_slow_workers_are_not_blamed_on_the_copy(cuda):
    cuda.copy_seconds = 0.001
    assert run(cuda, "torch", 0.001, False, Slow(20)).bottleneck == "workers"
