"""`shmring tune`: `shmring.tune` on an image folder or a factory's dataset."""

import argparse
import json
import sys

from shmring._cli import common
from shmring._cli.tuning.result import figure_class
from shmring._cli.tuning.tune import tune

SUMMARY = "find the workers, threads and prefetch for a dataset"
DESCRIPTION = f"""Measure settings of RingLoader on your dataset, and name the cheapest one within
5% of the fastest.

{common.SOURCE_HELP}"""
EXAMPLES = """  shmring tune data/train --batch-size 256
  shmring tune my_project.data:training_set --memory 8GB --plot tune.png"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_source(parser, batch_size=64)
    add = parser.add_argument
    add("--seconds", type=common.seconds, default=30, help="the time budget (default: %(default)s)")
    add(
        "--memory",
        type=common.byte_count,
        metavar="SIZE",
        help="the memory budget, such as 8GB (default: half of what is free)",
    )
    add(
        "--max-workers",
        type=common.whole_number,
        metavar="N",
        help="default: four per usable CPU, or one for an iterable dataset",
    )
    add(
        "--threads",
        type=common.whole_number,
        metavar="N",
        help="fix the threads per worker; 1 for a dataset that is not thread-safe",
    )
    add("--plot", type=common.output_file, metavar="FILE", help="save a plot (.png, .svg or .pdf)")


def run(args: argparse.Namespace) -> common.Outcome:
    if args.plot:
        if args.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise common.UsageError(f"--plot must end in .png, .svg or .pdf, not {args.plot.name}")
        try:
            figure_class()
        except ImportError as error:
            raise common.UsageError(str(error)) from error
    result = tune(
        common.load_source(args.source, args.size),
        args.batch_size,
        seconds=args.seconds,
        memory_bytes=args.memory,
        max_workers=args.max_workers,
        progress=sys.stderr.isatty(),
        threads_per_worker=args.threads,
    )
    if args.plot:
        result.plot(args.plot)
    return common.Outcome(json.loads(result.to_json()), str(result))
