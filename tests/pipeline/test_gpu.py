"""The round trip with one of its streams delayed, and items that are on the device."""

import functools

import pytest
import torch

from shmring._output.choice import choose_backend
from tests.gpu.fixtures import backend, delay, real
from tests.pipeline.scenarios import SCENARIOS
from tests.pipeline.stages import fill, make

__all__ = ["backend", "delay", "real"]

pytestmark = [pytest.mark.core, pytest.mark.gpu]


@pytest.fixture
def stall(backend, delay):
    return functools.partial(delay, backend, 0.015)


@pytest.mark.parametrize("pinning", ["auto", "stage"])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_results_are_right_with_the_models_stream_delayed(backend, stall, scenario, pinning):
    scenario(backend, stall, pinning=pinning)


@pytest.mark.parametrize("copy", ["copy_in", "copy_out"])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_results_are_right_with_a_copy_delayed(backend, stall, scenario, copy, monkeypatch):
    kind = type(choose_backend(backend, "cuda"))
    queue = getattr(kind, copy)
    monkeypatch.setattr(kind, copy, lambda *arguments: (stall(), queue(*arguments)))
    scenario(backend, lambda: None)


class Tagged(torch.Tensor):
    pass


def test_items_tensors_of_any_kind_reach_the_worker_on_the_host():
    def preprocess(item, out):
        assert not any(tensor.is_cuda for tensor in item) and type(item[2]) is Tagged
        return fill(sum(int(tensor.to_dense().sum()) for tensor in item), out)

    ones = torch.ones(3, device="cuda")
    item = (ones, ones[:0], ones.as_subclass(Tagged), torch.ones(3).to_sparse().cuda())
    with make(preprocess) as pipe:
        assert pipe.submit([item]).result() == [2 * 9]
