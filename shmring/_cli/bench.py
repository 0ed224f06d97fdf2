"""`shmring bench`: the microbenchmark, for one batch shape."""

import argparse
import math
import re

import numpy as np

from shmring._cli import common
from shmring._cli.benchmark import report, runner
from shmring._cli.benchmark.contenders import BUILT_IN
from shmring._cli.benchmark.synthetic import SOURCE_BYTES, in_memory
from shmring._os.cpus import usable_cpus
from shmring._os.limits import require_bytes
from shmring._os.system import require_linux

SUMMARY = "compare loaders on in-memory batches of your shape"
DESCRIPTION = """Deliver in-memory batches through each contender, and check what arrives.
This measures transport alone: a dataset that spends its time decoding gains less.

contenders:
  shmring        RingLoader
  shmring.torch  the drop-in DataLoader
  torch          torch's DataLoader, with persistent workers
  queue          arrays through multiprocessing.Queue
  limit          the same copies into private arrays, handed to nobody"""
EXAMPLES = """  shmring bench
  shmring bench --shape 8x2048 --dtype int64 --workers 4 --json"""

# The most that any contender holds: a queue has copies on both sides of each of its batches.
_BATCHES_PER_WORKER = 6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--shape",
        type=_shape,
        default="64x3x224x224",
        help="a batch's shape, batch size first (default: %(default)s)",
    )
    add("--dtype", type=_dtype, default="float32", help="a numpy dtype (default: %(default)s)")
    add(
        "-w",
        "--workers",
        type=common.whole_number,
        metavar="N",
        help="worker processes (default: the usable CPUs, up to 8)",
    )
    add(
        "--seconds",
        type=common.seconds,
        default=1.0,
        help="each trial's timed window (default: %(default)s)",
    )
    add(
        "--repeats",
        type=common.whole_number,
        default=3,
        metavar="N",
        help="trials per contender (default: %(default)s)",
    )
    add("--contenders", type=_contenders, metavar="A,B", help="run only these (default: all)")


def run(args: argparse.Namespace) -> common.Outcome:
    require_linux("The benchmark", "There are no workers to measure here.")
    workers = args.workers or min(8, usable_cpus())
    batch_bytes = math.prod(args.shape) * np.dtype(args.dtype).itemsize
    needed = SOURCE_BYTES + batch_bytes * (2 + _BATCHES_PER_WORKER * workers)
    require_bytes(needed, f"A benchmark of {batch_bytes:,}-byte batches with {workers} workers")
    contenders = tuple(c for c in BUILT_IN if not args.contenders or c.name in args.contenders)
    workload = in_memory("bench", args.shape, args.dtype, workers=workers, contenders=contenders)
    [(_, record)] = runner.run([workload], seconds=args.seconds, repeats=args.repeats)
    return common.Outcome(record, report.as_text(record), ok=not report.failed([record]))


def _shape(text: str) -> tuple[int, ...]:
    sizes = re.split(r" *[x,] *", text.lower().strip("()[] "))
    if not all(size.isdecimal() and int(size) for size in sizes):
        raise argparse.ArgumentTypeError(f"expected sizes such as 64x3x224x224, not {text!r}")
    return tuple(map(int, sizes))


def _dtype(text: str) -> str:
    try:
        if (dtype := np.dtype(text)).kind in "biufc":
            return dtype.name
    except TypeError, ValueError, SyntaxError:
        pass
    raise argparse.ArgumentTypeError(f"expected a numeric numpy dtype such as uint8, not {text!r}")


def _contenders(text: str) -> list[str]:
    known = [contender.name for contender in BUILT_IN]
    if unknown := [name for name in text.split(",") if name not in known]:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(known)}")
    return text.split(",")
