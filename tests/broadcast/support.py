"""Items that can be checked by themselves, and processes that are always ended."""

import contextlib
import multiprocessing
import os

import numpy as np

from shmring import Field

WIDTH = 10_000  # Too large to be copied out of its slot.
SPEC = {"data": Field(WIDTH, "int64"), "number": Field((), "int64")}


def item(number):
    return {"data": np.full(WIDTH, number), "number": np.array(number)}


def write(ring, number, **options):
    with ring.write(**options) as out:
        out["data"][: WIDTH // 2] = number
        out["number"] = number
        out["data"][WIDTH // 2 :] = number


def put(ring, number, **options):
    ring.put(item(number), **options)


def number_of(found):
    assert (found["data"] == found["number"]).all(), "the item is torn"
    return int(found["number"])


def numbers(items):
    return [number_of(found) for found in items]


def slots_made(ring):
    return np.count_nonzero(ring._writer.protocol.table.reserved)


def open_rings():
    """This process's descriptors and mappings of shmring's memory."""
    links = []
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            links.append(os.readlink(f"/proc/self/fd/{fd}"))
    with open("/proc/self/maps") as maps:
        return sum("memfd:shmring" in line for line in [*links, *maps])


@contextlib.contextmanager
def process(target, *arguments, method="fork"):
    child = multiprocessing.get_context(method).Process(target=target, args=arguments)
    child.start()
    try:
        yield child
    finally:
        child.kill()
        child.join()


def exit_code(child):
    child.join(30)
    return child.exitcode
