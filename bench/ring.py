"""The rows of `shmring.Ring`. An item starts with its number and a time, and ends in the number."""

import contextlib
import functools
import itertools
import multiprocessing
import signal
import struct
import sys
import time
from dataclasses import replace
from functools import partial

import numpy as np
import ring_peers
import vision
from targets import Target, Workload

from shmring import Ring
from shmring._cli.benchmark.contenders import ring_batches
from shmring._cli.benchmark.model import Contender, WrongData

KILOBYTE, FRAME, LARGE = 1024, 1080 * 1920 * 3, 100_000_000
STAMP = struct.Struct("qd")
FORK = multiprocessing.get_context("fork")
JOBS = 3


@contextlib.contextmanager
def running(target, *arguments):
    process = FORK.Process(target=target, args=arguments)
    process.start()
    try:
        yield
    finally:
        process.terminate()
        process.join(1)
        process.kill()


@functools.cache
def source(size):
    """What a camera or a decoder would deliver."""
    return np.random.default_rng(0).integers(0, 256, size, np.uint8)


def fill(number, array):
    np.copyto(array, source(len(array)))
    array[-1] = number % 251
    STAMP.pack_into(array, 0, number, time.perf_counter())


def check(job, array, number):
    ends = STAMP.unpack_from(array)[0], array[-1]
    middle = slice(STAMP.size, -1)
    if ends != (number, number % 251) or (array[middle] != source(len(array))[middle]).any():
        raise WrongData(f"Item {number} is not what was sent.")


def send_for_ever(channel, received=None):
    """With `received`, each item finds the receiver asleep, and nothing else on its way."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # iceoryx2 removes its files at exit.
    send = channel.sender()
    for number in itertools.count():
        send(partial(fill, number))
        if received is not None:
            received.acquire()
            time.sleep(0.001)


def streamed(kind, job):
    channel = kind(*job.dataset)
    with running(send_for_ever, channel):
        yield from channel.receiver()


def measure_hand_over(kind, job):
    """From the end of writing an item until the receiver has read its first and last bytes."""
    channel, received, delays = kind(*job.dataset), FORK.Semaphore(0), []
    warm = 2 * job.dataset[1] + 4
    with running(send_for_ever, channel, received):
        for number, array in enumerate(channel.receiver()):
            (found, sent), last = STAMP.unpack_from(array), array[-1]
            delays.append(time.perf_counter() - sent)
            if (found, last) != (number, number % 251):
                raise WrongData(f"Item {number} is not what was sent.")
            if number <= warm:
                end = time.perf_counter() + job.seconds
            elif number > warm + 10 and time.perf_counter() > end:
                check(job, array, number)
                break
            received.release()
    p50, p99 = np.percentile(delays[warm:], [50, 99]).tolist()
    return {"hand_over_p50_s": p50, "hand_over_p99_s": p99}


def written_alone(arrays, job):
    size = job.dataset[0]
    turns = itertools.cycle([np.zeros(size, np.uint8) for _ in range(arrays)])
    for number, array in enumerate(turns):
        fill(number, array)
        yield array


def channel(name, kind, setup, role="peer", requires=()):
    return Contender(name, partial(streamed, kind), role, requires, setup)


OURS = channel("ring", ring_peers.RingChannel, "`Ring.write` and `Ring.reader`.", "ours")
PUT = channel("ring-put", ring_peers.CopyingRingChannel, "`Ring.put`, which copies.", "ours")
CHANNELS = (
    OURS,
    PUT,
    channel("mp-queue", ring_peers.QueueChannel, "Arrays through a `multiprocessing.Queue`."),
    channel(
        "zeromq",
        ring_peers.ZmqChannel,
        "PUSH and PULL over IPC, with pyzmq's zero-copy calls for large items.",
        requires=("zmq",),
    ),
    channel(
        "iceoryx2",
        ring_peers.IceoryxChannel,
        "Loaned slices, written in place, with a notifier and a listener that sleeps.",
        requires=("iceoryx2",),
    ),
)
COMMON = {"batch_size": 1, "check": check, "workers": 1, "chart": False}


def hand_over(name, what, size):
    return Workload(
        f"hand-over-{name}",
        f"shmring.Ring: the hand-over of {what}",
        lambda: (size, 2),
        contenders=tuple(
            replace(c, measure=partial(measure_hand_over, c.batches.args[0])) for c in CHANNELS
        ),
        targets=(
            Target("ring", 2, "iceoryx2", "hand_over_p50_s", at_most=True),
            *([Target("mp-queue", 100, "ring", "hand_over_p50_s")] if size == FRAME else []),
        ),
        note="From the end of writing an item until a reader that was asleep has its first and "
        "last bytes.",
        **COMMON,
    )


def own_loader(job, _):
    return ring_batches(job, seed=0)


def shared_loader(job, ring):
    return ring.reader()


def feed(job, ring):
    while ring.readers < JOBS:
        time.sleep(0.01)
    for batch in ring_batches(job, seed=0):
        ring.put(batch)


def take_for_ever(batches, job, ring):
    for _ in batches(job, ring):
        pass


def one_of_the_jobs(batches, job):
    """The other jobs run beside this one, and take batches as fast as it does."""
    with Ring() as ring, contextlib.ExitStack() as stack:
        for _ in range(JOBS - 1):
            stack.enter_context(running(take_for_ever, batches, job, ring))
        if batches is shared_loader:
            stack.enter_context(running(feed, job, ring))
        yield from batches(job, ring)


WORKLOADS = [
    hand_over("small", "1 KB", KILOBYTE),
    hand_over("frame", "a 1080p frame", FRAME),
    hand_over("large", "100 MB", LARGE),
    Workload(
        "frames",
        "shmring.Ring: 1080p frames, one writer and one reader",
        lambda: (FRAME, 2),
        contenders=(
            *CHANNELS,
            Contender("limit", partial(written_alone, 1), "limit", setup="One array, rewritten."),
            Contender(
                "limit-rotating",
                partial(written_alone, 3),
                "limit",
                setup="Three arrays in turn, as in a ring of two slots.",
            ),
        ),
        targets=(Target("ring", 0.9, "limit"), Target("ring", 0.9, "limit-rotating")),
        note="Writing a frame is one copy. Two may wait to be read.",
        **COMMON,
    ),
    Workload(
        "small-items",
        "shmring.Ring: 1 KB items, one writer and one reader",
        lambda: (KILOBYTE, 64),
        contenders=(PUT, OURS, *CHANNELS[2:]),
        targets=(Target("ring-put", 50_000, None), Target("ring-put", 1, "mp-queue")),
        warm_batches=1000,
        note="64 may wait to be read.",
        **COMMON,
    ),
    Workload(
        "sweep",
        "shmring.Ring: each of three jobs on the same JPEGs",
        vision.crops,
        32,
        (
            Contender(
                "one-loader",
                partial(one_of_the_jobs, shared_loader),
                "ours",
                setup="One `RingLoader`, whose batches are `put` into a ring that all jobs read.",
            ),
            Contender(
                "three-loaders",
                partial(one_of_the_jobs, own_loader),
                setup="A `RingLoader` with 2 workers for each job.",
            ),
        ),
        vision.check_crops,
        targets=(Target("one-loader", 2.5, "three-loaders"),),
        period=4,
        duration=3,
        requires=vision.REQUIRES,
        chart=False,
        note="`shmring.vision`'s crop and flip, in batches of 32. The figures are one job's.",
    ),
]
