"""torch.compile's CUDA graphs on the model's thread."""

import pytest
from torch._inductor import cudagraph_trees  # On this thread, as by a warm-up.

from tests.pipeline.stages import double, doubled, make

pytestmark = pytest.mark.core


def test_model_reaches_the_same_cuda_graph_state_in_each_call():
    containers = []

    def model(batch):
        containers.append(cudagraph_trees.get_container(0))
        return double(batch)

    with make(model=model, num_workers=0) as pipe:
        assert pipe.submit(range(8)).result() == doubled(range(8))
    assert containers[0] is containers[-1] is not cudagraph_trees.get_container(0)
