"""Run the tests and benchmarks that need a GPU, and end with a summary of them all.

Each part is a process of its own with a time limit, to which is added what earlier parts left
unused. A part that fails or runs out of time does not stop the others, but makes the exit status 1.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
# The end of a part's time, in which it is interrupted and may still write its report.
GRACE_SECONDS = 4
# What a benchmark needs beside its trials: importing torch, and ending.
START_SECONDS = 12


@dataclass(frozen=True)
class Tests:
    """A part that runs the tests marked `gpu` in some files."""

    name: str
    seconds: float
    arguments: list[str]

    def command(self, report, seconds):
        # The legacy format is the one that holds what tests give to `record_property`.
        options = ["-q", "--tb=short", "-p", "no:cacheprovider", "-o", "junit_family=legacy"]
        options += ["--continue-on-collection-errors", f"--junitxml={report}"]
        options.append(f"--timeout={max(30, seconds / 2):.0f}")
        return [sys.executable, "-m", "pytest", "-m", "gpu", *options, *self.arguments]

    def read(self, report):
        counts, notes = Counter(), []
        for case in ElementTree.parse(report).iter("testcase"):
            if not case.get("name"):  # The test that an interrupt cut short.
                continue
            if case.find("failure") is not None or case.find("error") is not None:
                counts["failed"] += 1
                notes.append(f"failed: {case.get('name')}")
            elif (skipped := case.find("skipped")) is not None:
                counts["skipped"] += 1
                notes.append(f"skipped: {skipped.get('message')}")
            else:
                counts["passed"] += 1
            notes += [f"{note.get('name')}: {note.get('value')}" for note in case.iter("property")]
        totals = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
        text = "\n".join([totals, *dict.fromkeys(notes)])
        return {"tests": dict(counts), "text": text}


@dataclass(frozen=True)
class Benchmark:
    """A part that runs bench/gpu_NAME.py."""

    name: str
    seconds: float
    arguments: list[str]

    def command(self, report, seconds):
        options = [f"--json={report}", f"--limit={seconds - START_SECONDS:.0f}"]
        return [sys.executable, "-m", f"bench.gpu_{self.name}", *options, *self.arguments]

    def read(self, report):
        return json.loads(report.read_text())


def all_parts(training_options=()):
    """The parts whose length is hardest to foresee are late, where there is time left over."""
    graphs, frameworks, transfer = apart = [
        f"tests/gpu/test_{name}.py" for name in ("graphs", "frameworks", "transfer")
    ]
    elsewhere = [
        str(path.relative_to(ROOT))
        for path in sorted(ROOT.glob("tests/**/test_*.py"))
        if path.parent.name != "gpu" and "mark.gpu" in path.read_text()
    ]
    return [
        Tests("pipeline", 60, elsewhere),
        Tests("loaders", 60, ["tests/gpu", *(f"--ignore={path}" for path in apart)]),
        Tests("graphs", 40, [graphs]),
        Tests("frameworks", 75, [frameworks]),
        Tests("transfer", 70, [transfer]),
        Benchmark("copy", 50, []),
        Benchmark("delivery", 45, []),
        Benchmark("training", 100, list(training_options)),
    ]


def run_within(command, seconds):
    """The command's exit status, or None if time ran out. Its process group does not outlive it."""
    process = subprocess.Popen(command, cwd=ROOT, stdin=subprocess.DEVNULL, start_new_session=True)
    try:
        return process.wait(seconds - GRACE_SECONDS)
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
        return None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        # A process that is stuck in the driver may not end even now.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(1)


def run_part(part, seconds):
    print(f"\n== {part.name}: at most {seconds:.0f} s", flush=True)
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report")
        status = run_within(part.command(report, seconds), seconds)
        try:
            record = part.read(report)
        except OSError, ValueError, ElementTree.ParseError:
            record = {"text": "It left no report. See its output above."}
    outcome = {0: "passed", None: "OUT OF TIME"}.get(status, "FAILED")
    if status == 0 and list(record.get("tests", ())) == ["skipped"]:
        outcome = "skipped"
    return {"outcome": outcome, "seconds": time.monotonic() - started, **record}


def run_parts(parts, json_path=None, spare=0.0):
    """Run them all and print the summary. Returns the exit status."""
    records = {}
    for part in parts:
        seconds = part.seconds + spare
        records[part.name] = record = run_part(part, seconds)
        spare = max(0.0, seconds - record["seconds"])
        if json_path:
            json_path.write_text(json.dumps(records, indent=1) + "\n")
    print("\n== Summary")
    for name, record in records.items():
        print(f"\n{name}: {record['outcome']} ({record['seconds']:.0f} s)\n{record['text']}")
    bad = [name for name in records if records[name]["outcome"] not in ("passed", "skipped")]
    print(f"\nThese parts did not pass: {', '.join(bad)}." if bad else "\nNo part failed.")
    return int(bool(bad))


def main(argv=None):
    names = [part.name for part in all_parts()]
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=names, default=names, metavar="PART", help=", ".join(names))
    add("--folder", type=Path, help="JPEGs to train on (default: $SHMRING_SAMPLES/imagenet)")
    add("--workers", type=int, help="for training (default: the CPUs less one, 15 at most)")
    add("--batch-size", type=int, help="for training (default: 256)")
    add("--json", type=Path, help="where to save the results")
    args = parser.parse_args(argv)
    if args.json and not args.json.absolute().parent.is_dir():
        parser.error(f"the folder of {args.json} does not exist")
    if args.folder and not args.folder.is_dir():
        parser.error(f"{args.folder} is not a folder")
    if any(count is not None and count < 1 for count in (args.workers, args.batch_size)):
        parser.error("--workers and --batch-size must be above zero")

    given = {
        "folder": args.folder and args.folder.absolute(),
        "workers": args.workers,
        "batch-size": args.batch_size,
    }
    parts = all_parts([f"--{name}={value}" for name, value in given.items() if value])
    chosen = [part for part in parts if part.name in args.only]
    # The parts that are left out give their time to those that run.
    spare = sum(part.seconds for part in parts if part not in chosen)
    return run_parts(chosen, args.json, spare)


if __name__ == "__main__":
    # As an exception, this signal also ends the part that is running.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    sys.exit(main())
