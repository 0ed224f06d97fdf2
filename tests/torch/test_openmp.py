import os

import pytest

from tests.engine.support import run

pytestmark = pytest.mark.rest


def test_openmps_binding_shrinks_neither_the_worker_count_nor_their_cpus(tmp_path, monkeypatch):
    main = """
        usual = RingLoader(range(2)).num_workers
        import torch
        from tests.support import Computed
        with RingLoader(Computed(1, lambda _: len(os.sched_getaffinity(0))), None) as loader:
            say(loader.num_workers == usual, *loader)
    """
    monkeypatch.setenv("OMP_PROC_BIND", "true")
    assert run(tmp_path, main) == [f"True {len(os.sched_getaffinity(0))}"]
