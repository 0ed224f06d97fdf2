"""A consumer that ends, however it ends, leaves nothing behind."""

import pytest

from tests.torch.helpers import python

pytestmark = pytest.mark.rest

# One import of torch serves every case: each runs in a fork, which then exits like a script.
SCRIPT = """
import multiprocessing, os, signal, sys, time
import torch
from shmring.torch import DataLoader
from tests.support import wait_until
from tests.torch.helpers import running

class Slow:
    def __init__(self):
        self.pids_are_known = multiprocessing.RawValue("b")
    def __len__(self):
        return 50
    def __getitem__(self, index):
        if index == 3 and case == "sigterm":
            wait_until(lambda: self.pids_are_known.value)
            os.kill(multiprocessing.parent_process().pid, signal.SIGTERM)
        time.sleep(600 * (index > 2))
        return os.getpid(), torch.ones(50_000)

def save_and_exit(*_):
    print("saved", flush=True)
    sys.exit(3)

for case, expected in {"open": 0, "killed": -signal.SIGKILL, "sigterm": 3}.items():
    reader, writer = os.pipe()
    if not (consumer := os.fork()):
        signal.signal(signal.SIGTERM, save_and_exit)
        loader = DataLoader(Slow(), num_workers=2, persistent_workers=case == "open")
        iterator, held = iter(loader), []
        held += [next(iterator), next(iterator)]
        template_pids = [child.pid for child in multiprocessing.active_children()]
        pids = [*template_pids, *(pid.item() for pid, _ in held)]
        os.write(writer, " ".join(map(str, pids)).encode())
        loader.dataset.pids_are_known.value = 1
        if case == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if case == "sigterm":
            list(iterator)
        sys.exit()
    workers = os.read(reader, 99).split()
    assert os.waitstatus_to_exitcode(os.waitpid(consumer, 0)[1]) == expected, case
    assert len(set(workers)) == 3
    wait_until(lambda: not any(running(int(worker)) for worker in workers))
    print(case, flush=True)
"""


def test_exit_kill_and_sigterm_are_silent_and_end_the_workers():
    done = python("-W", "ignore:This DataLoader will create", "-c", SCRIPT, timeout=100)
    assert (done.stdout.split(), done.stderr) == (["open", "killed", "saved", "sigterm"], "")


def test_exit_is_silent_with_an_iterator_that_outlives_our_modules():
    code = (
        "import sys, numpy; from shmring.torch import DataLoader;"
        "numpy.kept = iter(DataLoader(range(9), num_workers=1));"
        "sys.kept = list(sys.modules.values())"
    )
    done = python("-c", code, timeout=100)
    assert (done.returncode, done.stderr) == (0, "")
