"""The drop-ins reuse their template process, and still give what torch's new workers give."""

import os

import numpy as np
import pytest
import torch

from shmring.torch import DataLoader
from tests.torch.helpers import draws, frozen, python, same_under_both

pytestmark = pytest.mark.rest


class Mutable:
    def __init__(self):
        self.labels, self.table, self.tensor = [0] * 4, np.zeros((4, 10_000)), torch.zeros(4)
        self.load_count = 0

    def __len__(self):
        return 4

    def __getitem__(self, index):
        self.load_count += 1
        values = self.labels[index], self.table[index, -1], self.tensor[index], self.load_count
        return (*values, *draws())


def test_each_epoch_sees_the_dataset_as_it_is_at_iter():
    def run_epochs(cls):
        dataset, batches = Mutable(), []
        loader = cls(dataset, 2, shuffle=True, num_workers=2)
        for change in (
            lambda: None,
            lambda: None,
            lambda: dataset.labels.__setitem__(1, 5),
            lambda: dataset.table.fill(6),
            lambda: dataset.tensor.add_(7),
            lambda: setattr(dataset, "tensor", torch.ones(4)),
        ):
            change()
            batches += map(frozen, loader)
        return batches

    same_under_both(run_epochs)


class Reseeding(Mutable):
    def __setstate__(self, state):
        vars(self).update(state, rng=np.random.default_rng())


@pytest.mark.parametrize("dataset_class", [Mutable, Reseeding])
def test_change_after_iter_does_not_reach_that_epoch(dataset_class):
    iterator = iter(DataLoader(dataset := dataset_class(), 4, num_workers=1))
    dataset.table.fill(6)
    assert next(iterator)[1].tolist() == [0] * 4


def test_unchanged_dataset_keeps_its_template_with_new_workers():
    loader = DataLoader(
        Mutable(), 4, num_workers=1, collate_fn=lambda _: (os.getppid(), os.getpid())
    )
    template_pids, worker_pids = zip(*loader, *loader, *loader, strict=True)
    assert len(set(template_pids)) == 1 and len(set(worker_pids)) == 3


SCRIPT = """
import multiprocessing
import torch

SCALE = 1


class Scaled:
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return SCALE * index, multiprocessing.current_process().name


if __name__ == "__main__":
    SCALE = 2
    print(list(torch.utils.data.DataLoader(Scaled(), num_workers=2)))
"""


def test_unchanged_script_has_the_globals_and_process_names_that_torch_gives_it(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    result = python("-m", "shmring", "run", script)
    assert result.stdout == python(script).stdout and "carried by the ring" in result.stderr
