"""Compares the drop-ins with whichever torch is on the path, and prints what they used, as JSON."""

import json
import warnings

import numpy as np
import torch

import shmring.torch
from shmring._compat import torch_gate
from tests.torch.helpers import draws, frozen, in_ring, seed_all


class Drawing:
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return torch.full((10_000,), float(index)), *draws()


def load_epochs(cls, dataset, batch_size, **options):
    seed_all(0)
    loader = cls(dataset, batch_size, shuffle=True, num_workers=2, **options)
    return [batch for _ in range(2) for batch in loader]


def compare_with_torch(dataset, batch_size, **options):
    """Returns whether the ring carried the batches, for the drop-in and under `patch()`."""
    expected = load_epochs(torch.utils.data.DataLoader, dataset, batch_size, **options)
    results = [load_epochs(shmring.torch.DataLoader, dataset, batch_size, **options)]
    with shmring.torch.patch():
        results.append(load_epochs(torch.utils.data.DataLoader, dataset, batch_size, **options))
    assert all(frozen(batches) == frozen(expected) for batches in results)
    return [in_ring(batches[0][0]) for batches in results]


if __name__ == "__main__":
    with warnings.catch_warnings(record=True, action="always") as caught:
        report = {"carried": compare_with_torch(Drawing(), 2)}
        compare_with_torch(np.arange(400.0).reshape(200, 2), 64)
    report["warnings"] = [str(item.message) for item in caught if item.category is RuntimeWarning]
    report["differences"] = sorted(torch_gate.differences)
    if hasattr(torch.utils.data.DataLoader([0]), "seed_offset"):
        with warnings.catch_warnings(record=True, action="always") as caught:
            report["carried with the new option"] = compare_with_torch(Drawing(), 2, seed_offset=1)
        assert any("sets seed_offset" in str(item.message) for item in caught)
    print(json.dumps(report))
