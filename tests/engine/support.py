"""Datasets that misbehave, and consumers that run in a process group of their own."""

import contextlib
import multiprocessing
import os
import random
import select
import signal
import subprocess
import sys
import textwrap
import threading
import zlib
from pathlib import Path

import numpy as np

from shmring import Field

ROOT = Path(__file__).parents[2]
WIDTH = 9000  # One float32 row is too big to be copied out.
START_METHODS = ["fork", "forkserver", "spawn"]


def nothing(index):
    pass


class Noisy:
    """Rows that depend on every global generator. `mishap(index)` runs within each sample."""

    def __init__(self, length=24, mishap=nothing):
        self.length, self.mishap = length, mishap

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.mishap(index)
        return np.full(WIDTH, index + (random.random() + np.random.rand()) / 4, "f4"), index


class NoisyFill:
    """Here the mishap strikes when half of the row is written."""

    spec = (Field(WIDTH, "float32"), Field((), "int64"))

    def __init__(self, length=24, mishap=nothing):
        self.length, self.mishap = length, mishap

    def __len__(self):
        return self.length

    def fill(self, index, out, rng):
        value = index + rng.random() / 2
        out[0][: WIDTH // 2] = value
        self.mishap(index)
        out[0][WIDTH // 2 :] = value
        out[1] = index


class Stream:
    def __init__(self, length=24, mishap=nothing):
        self.samples = Noisy(length, mishap)

    def __iter__(self):
        return (self.samples[index] for index in range(len(self.samples)))


class At:
    """A mishap at some samples, `times` times in all. The count is shared by forked workers."""

    def __init__(self, indices, act, times=10**9):
        self.indices, self.act = indices, act
        self.left = multiprocessing.RawValue("q", times)

    def __call__(self, index):
        if index in self.indices and self.left.value > 0:
            self.left.value -= 1
            self.act()


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def fail():
    raise ValueError("a bad sample")


def hang():
    threading.Event().wait()


def digest(batch):
    """The batch's labels and checksum, once each row is seen to be whole and its label's."""
    rows, labels = batch
    assert (rows == rows[:, :1]).all() and (rows[:, 0].astype(int) == labels).all()
    return [labels.tolist(), zlib.crc32(rows)]


def digests(batches):
    return [digest(batch) for batch in batches]


def indices(batches):
    return [index for labels, _ in digests(batches) for index in labels]


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] not in "ZX"
    except OSError:
        return False


def descriptors():
    return len(os.listdir("/proc/self/fd"))


def shm_names():
    return set(os.listdir("/dev/shm"))


PRELUDE = """\
import os, signal, sys, threading, time
import numpy as np
from shmring import *
from tests.support import worker_pids
from tests.engine.support import *

def say(*words):
    os.write(1, (" ".join(map(str, words)) + "\\n").encode())
"""


class Consumer:
    """A script in its own session. `top` also runs in workers that import the script."""

    def __init__(self, folder, main, top="", wrapper=()):
        path = folder / "consumer.py"
        body = textwrap.indent(textwrap.dedent(main), "    ")
        path.write_text(f'{PRELUDE}{textwrap.dedent(top)}\nif __name__ == "__main__":\n{body}')
        self.process = subprocess.Popen(
            [*wrapper, sys.executable, str(path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=0,
            cwd=folder,
            env={**os.environ, "PYTHONPATH": str(ROOT)},
            start_new_session=True,
        )
        self.pid = self.process.pid

    def __enter__(self):
        return self

    def __exit__(self, *details):
        if self.process.returncode is None:  # Not yet reaped, so the group's id is still ours.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
        self.process.__exit__(*details)

    def line(self):
        assert select.select([self.process.stdout], [], [], 60)[0], "the script fell silent"
        line = self.process.stdout.readline()
        assert line, self.process.stderr.read().decode()
        return line.decode().strip()

    def finish(self, code=0):
        """The rest of its output, once it and its workers have ended without a word on stderr."""
        out, errors = self.process.communicate(timeout=60)
        assert not errors and self.process.returncode == code, (self.process.returncode, errors)
        return out.decode().splitlines()


def run(folder, main, **options):
    with Consumer(folder, main, **options) as consumer:
        return consumer.finish()
