"""A torch that differs from our code gets one warning, and only public behaviour."""

import dataclasses
import pkgutil
import sys
import warnings

import pytest
import torch

import shmring.torch
from shmring import RingLoader, ShmringError
from shmring._compat import torch as torch_compat
from shmring._compat import torch_gate
from tests.torch.helpers import draws, frozen, in_ring, python, same_under_both

pytestmark = pytest.mark.rest


class Drawing:
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return torch.full((10_000,), float(index)), *draws()


class Sharded(torch.utils.data.IterableDataset):
    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        yield from range(worker.id, 8, worker.num_workers)


@pytest.fixture
def unknown_torch(monkeypatch):
    """As if the comparison had found a difference in everything."""
    monkeypatch.setattr(torch_gate, "differences", dict.fromkeys(torch_compat.PRIVATE_NAMES, "?"))
    for name in ("HOOKS", "LOADER", "COLLATION", "SAMPLERS"):
        monkeypatch.setattr(torch_gate, name, dataclasses.replace(getattr(torch_gate, name)))
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield
    messages = [str(item.message) for item in caught if item.category is RuntimeWarning]
    assert messages and len(set(messages)) == len(messages)


def test_installed_release_is_trusted():
    assert torch_gate.find_differences() == {}
    assert torch_gate.LOADER.is_trusted() and torch_gate.COLLATION.is_trusted()


@pytest.mark.parametrize(
    ("capability", "module", "path"),
    [
        (capability, module, path)
        for capability, modules in torch_compat.PRIVATE_NAMES.items()
        for module, paths in modules.items()
        for path in paths.split()
    ],
)
def test_torch_that_lacks_a_private_name_loses_that_capability(
    capability, module, path, monkeypatch
):
    owner, _, attribute = path.rpartition(".")
    owner = pkgutil.resolve_name(f"torch.utils.data.{module}:{owner}")
    for holder in getattr(owner, "__mro__", [owner]):
        if attribute in vars(holder):
            monkeypatch.delattr(holder, attribute)
    gate = dataclasses.replace(getattr(torch_gate, capability.upper()))
    with pytest.warns(RuntimeWarning, match=f"internals have changed.*{attribute}"):
        assert not gate.is_trusted()
    assert dataclasses.replace(torch_gate.SAMPLERS).is_trusted()


def test_cached_comparison_is_not_run_again(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(torch_gate, "KNOWN_HASHES", ())
    for _ in range(2):
        monkeypatch.setattr(torch_gate, "differences", None)
        assert torch_gate.find_differences() == {}
        monkeypatch.setattr(sys, "executable", "/no/python")


@pytest.mark.parametrize("workers", [0, 2])
def test_drop_in_hands_over_to_an_unknown_torch(unknown_torch, workers):
    def run(cls):
        loader = cls(Drawing(), 2, shuffle=True, num_workers=workers)
        assert type(iter(loader)).__module__.startswith("torch.")
        return [frozen(batch) for _ in range(2) for batch in loader]

    same_under_both(run)


@pytest.mark.parametrize("workers", [0, 1])
def test_device_transform_still_runs_with_an_unknown_torch(unknown_torch, workers):
    def transform(batch, rng):
        return (-batch).tolist(), rng.random()

    stock = torch.utils.data.DataLoader(range(6), 2, num_workers=workers)
    loader = shmring.torch.adopt(stock, device="cpu", device_transform=transform)
    batches, drawn = zip(*loader, *loader, strict=True)
    assert batches == ([0, -1], [-2, -3], [-4, -5]) * 2
    assert len(set(drawn)) == 6 and len(iter(loader)) == 3


def test_patch_leaves_an_unknown_torch_alone(unknown_torch):
    with shmring.torch.patch():
        batches = list(torch.utils.data.DataLoader(Drawing(), 2, num_workers=1))
    assert len(batches) == 3 and not in_ring(batches[0][0])


def test_stream_still_shards_under_ring_loader_with_an_unknown_torch(unknown_torch):
    collate = torch.utils.data.default_collate
    with RingLoader(Sharded(), 2, num_workers=2, collate_fn=collate) as loader:
        assert sorted(torch.cat(list(loader)).tolist()) == list(range(8))


def test_stateful_loader_resumes_with_an_unknown_torch_or_says_why_not(unknown_torch, monkeypatch):
    first, second = (shmring.torch.StatefulDataLoader(range(6), 2, num_workers=1) for _ in "ab")
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert torch.cat(list(second)).tolist() == [2, 3, 4, 5]
    monkeypatch.delattr(torch.utils.data._utils.worker, "_worker_loop")
    monkeypatch.setattr(torch_gate, "HOOKS", dataclasses.replace(torch_gate.HOOKS))
    with pytest.raises(ShmringError, match=r"cannot run on torch.*_worker_loop"):
        iter(second)


def test_plain_loop_imports_no_code_for_frameworks():
    code = (
        "import shmring, sys; loader = shmring.RingLoader(range(3), num_workers=0);"
        "loader.set_epoch(1); list(loader); loader.state_dict();"
        "print([m for m in sys.modules if m.endswith(('lightning', 'accelerate', 'follower'))])"
    )
    assert python("-c", code).stdout == "[]\n"
