"""Writes the full report, and the tables between the markers of the manual's benchmark page."""

import re

from targets import best_peer, verdicts

from shmring._cli.benchmark import report
from shmring._cli.text import duration, number, size

START, END = "<!-- results: written by bench/run.py -->", "<!-- end of results -->"
INTRODUCTION = "Written by `bench/run.py`. The method is in the manual's benchmark page."
COLUMNS = """\
| column | meaning |
| --- | --- |
| batches/s, samples/s, GB/s | the median of the trials |
| spread | half the range of the trials, as a share of their median; blank for a single trial |
| CPU/batch | CPU time of the consumer's whole process, a loader's threads included |
| wait p50, p99 | time inside `next()`; with few batches in a window, p99 is near the longest wait |
| hand-over p50, p99 | from the end of writing an item until a sleeping reader has it |
| first batch | from constructing the loader to its first batch, imports excluded |
| peak PSS | the most that all processes had added, in three readings; unmapped memory is left out |
| ring | `loader.stats().ring_bytes` |"""


def write(records, path):
    """Touches nothing outside the markers."""
    text = path.read_text() if path.exists() else f"{START}\n{END}\n"
    before, start, rest = text.partition(START)
    _, end, after = rest.partition(END)
    if not (start and end):
        raise SystemExit(f"{path} must hold the lines {START} and {END}, in that order.")
    path.write_text(f"{before}{START}\n\n{summary(records)}\n\n{END}{after}")


def summary(records):
    header = ["work", "shmring, batches/s", "against torch", "torch patched, against torch"]
    rows = [[*header, "against the best peer", "share of the limit"]]
    rows += filter(None, map(summary_row, records.values()))
    tables = [markdown(rows), *training_cpu(records), *hand_overs(records)]
    return "\n\n".join([*machines(records), *tables])


def training_cpu(records):
    """A table of the rows that have a training step, if there are any."""
    rows = [["CPU time of the training process, per batch", "torch", "shmring", "torch patched"]]
    for record in records.values():
        torch, *ours = (
            report.median(record, name, "consumer_cpu_s")
            for name in ("torch", "shmring", "patched")
        )
        if record.get("step_seconds") and torch:
            cells = [
                f"{duration(cpu)} ({number(torch / cpu)}x less)" if cpu else "" for cpu in ours
            ]
            rows.append([record["title"], duration(torch), *cells])
    return [markdown(rows)] if rows[1:] else []


def hand_overs(records):
    """A table of the rows that time the hand-over of one item, if there are any."""
    timed = [r for r in records.values() if report.median(r, "ring", "hand_over_p50_s")]
    if not timed:
        return []
    names = list(timed[0]["contenders"])
    rows = [["median delay", *names]]
    for record in timed:
        delays = (report.median(record, name, "hand_over_p50_s") for name in names)
        rows.append([record["title"], *(duration(delay) if delay else "" for delay in delays)])
    return [markdown(rows)]


def summary_row(record):
    """None for a workload that times no peer, or whose step sets its rate."""
    entries, peer = record["contenders"], best_peer(record)
    if not report.median(record, peer) or record.get("step_seconds"):
        return None
    ours = next(name for name in entries if entries[name]["role"] == "ours")

    def ratio(name, other, show=lambda value: f"{number(value)}x"):
        rate, base = report.median(record, name), report.median(record, other)
        return show(rate / base) if rate and base else ""

    return [
        report.heading(record).replace(" (2 workers)", ""),
        number(report.median(record, ours) or 0),
        ratio(ours, "torch"),
        ratio("patched", "torch"),
        f"{ratio(ours, peer)} {peer}",
        ratio(ours, "limit", "{:.0%}".format),
    ]


def machines(records):
    """If the rows come from several runs, each but the largest names its own."""
    names = {}
    for name, record in records.items():
        names.setdefault(describe(record["machine"]), []).append(f"`{name}`")
    ordered = sorted(names, key=lambda machine: -len(names[machine]))
    return [
        f"Measured on {machine}{f': {", ".join(names[machine])}' if index else ''}."
        for index, machine in enumerate(ordered)
    ]


def full_report(records):
    blocks = ["# The full comparison", INTRODUCTION, *machines(records), COLUMNS]
    blocks += ["## Targets", *targets(records)]
    for name, record in records.items():
        blocks += [f"## {report.heading(record)}", record["note"], markdown(report.table(record))]
        blocks.append("\n".join(f"- {as_text(problem)}" for problem in report.problems(record)))
        blocks.append(
            f"`python bench/run.py --only {name} --seconds {record['base_seconds']:g} "
            f"--repeats {record['repeats']}`"
        )
    blocks += ["## How each contender is set up", markdown(setups(records), numeric=False)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def describe(machine):
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    return (
        f"{machine['cpus']} CPUs of {'a virtual machine' if machine['virtual'] else 'a machine'} "
        f"({machine['cpu']}, {size(machine['memory_bytes'])}), on {machine['date']}, "
        f"with Python {machine['python']}, {versions}"
    )


def targets(records):
    judged = [(name, v) for name, record in records.items() for v in verdicts(record)]
    rows = [
        [name, v.goal, v.measured, f"**{v.outcome}**" if v.met is False else v.outcome]
        for name, v in judged
    ]
    return [
        f"{sum(v.met is True for _, v in judged)} of {len(judged)} are met.",
        markdown([["workload", "target", "measured", "result"], *rows], numeric=False),
    ]


def setups(records):
    used = {}
    for workload, record in records.items():
        for name, entry in record["contenders"].items():
            if entry["setup"]:
                used.setdefault(name, {}).setdefault(entry["setup"], []).append(workload)
    rows = [["contender", "set-up"]]
    for name, variants in used.items():
        for position, (setup, workloads) in enumerate(variants.items()):
            rows.append([f"{name}, in {', '.join(workloads)}" if position else name, setup])
    return rows


def markdown(table, numeric=True):
    rule = ["---", *["---:" if numeric else "---"] * (len(table[0]) - 1)]
    rows = [table[0], rule, *table[1:]]
    return "\n".join(f"| {' | '.join(c.replace('|', '&#124;') for c in row)} |" for row in rows)


def as_text(text):
    """An error's message may hold anything, a marker included."""
    return re.sub(r"[\\`*_\[\]<>&]", lambda match: f"\\{match[0]}", text)
