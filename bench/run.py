"""Run the full comparison, merge it into the saved results, and write the page and the chart.

    python bench/run.py                                      everything
    python bench/run.py --only floats,jpeg                   those rows; the others are kept
    python bench/run.py --only tokens --contenders shmring   a quick look, which saves nothing
    python bench/run.py --render                             the page and chart, from saved results

The rows are the `WORKLOADS` of the modules in `MODULES`. targets.py says how to add one.
"""

import argparse
import importlib
import json
import sys
from dataclasses import replace
from pathlib import Path

HERE = Path(__file__).resolve().parent
RESULTS = HERE / "results/comparison.json"
DOCS = HERE.parent / "docs"
MODULES = (
    "workloads",
    "training",
    "vision",
    "masks",
    "data",
    "text",
    "tables",
    "ring",
)


def all_workloads():
    return [workload for name in MODULES for workload in importlib.import_module(name).WORKLOADS]


def comma_list(text):
    return text.split(",")


def make_parser():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--list", action="store_true", help="name the workloads and their contenders")
    add("--only", type=comma_list, metavar="A,B", help="run only these workloads")
    add("--contenders", type=comma_list, metavar="A,B", help="run only these, and save nothing")
    add("--seconds", type=float, default=0.8, help="a trial's timed window (default: %(default)s)")
    add("--repeats", type=int, default=3, help="trials per contender (default: %(default)s)")
    add("--thorough", action="store_true", help="repeat every peer, not only the leading ones")
    add("--no-save", action="store_true", help="only print")
    add("--render", action="store_true", help="measure nothing")
    add("--results", type=Path, default=RESULTS, help="the saved results; a report goes beside")
    add("--page", type=Path, default=DOCS / "benchmarks.md", help="the page that takes the table")
    add("--chart", type=Path, default=DOCS / "benchmark.png", help="where the chart goes")
    return parser


def select(workloads, args, parser):
    def require_known(names, known, what):
        if unknown := [name for name in names if name not in known]:
            parser.error(f"no {what} is called {unknown[0]!r}; choose from {', '.join(known)}")

    if args.only:
        require_known(args.only, [workload.name for workload in workloads], "workload")
        workloads = [workload for workload in workloads if workload.name in args.only]
    if args.contenders:
        known = dict.fromkeys(c.name for workload in workloads for c in workload.contenders)
        require_known(args.contenders, known, "contender")
        workloads = [
            replace(workload, contenders=chosen)
            for workload in workloads
            if (chosen := tuple(c for c in workload.contenders if c.name in args.contenders))
        ]
    return workloads


def main(argv=None):
    # Imported late, because a peer that spawns its workers imports this file in each of them.
    import other_environment
    import targets

    from shmring._cli.benchmark import report, runner

    parser = make_parser()
    args = parser.parse_args(argv)
    if not (args.seconds > 0 and args.repeats > 0):
        parser.error("--seconds and --repeats must be above zero")
    if args.render and not args.results.exists():
        parser.error(f"{args.results} does not exist yet; run without --render first")
    workloads = [
        replace(workload, contenders=tuple(map(other_environment.relocate, workload.contenders)))
        for workload in all_workloads()
    ]
    chosen = select(workloads, args, parser)
    if args.list:
        for workload in chosen:
            print(f"{workload.name}: {' '.join(c.name for c in workload.contenders)}")
        return 0

    save = not (args.no_save or args.contenders)
    saved = json.loads(args.results.read_text()) if save and args.results.exists() else {}
    fresh = []
    if not args.render:
        for name, record in targets.run(
            chosen, seconds=args.seconds, repeats=args.repeats, thorough=args.thorough
        ):
            judged = [v for v in targets.verdicts(record) if v.measured]
            lines = "".join(f"  {v.goal}: {v.measured}, {v.outcome}\n" for v in judged)
            runner.say(f"{name}: {report.as_text(record)}\n{lines}")
            fresh.append(record)
            saved[name] = record
            saved = {w.name: saved[w.name] for w in workloads if w.name in saved}
            if save:
                args.results.write_text(json.dumps(saved, indent=1) + "\n")
    if save:
        import chart
        import page

        page.write(saved, args.page)
        args.results.with_suffix(".md").write_text(page.full_report(saved))
        drawn = f" and {args.chart}" if chart.draw(saved, args.chart) else ""
        print(f"Wrote {args.page}{drawn} from {args.results}.")
    return int(report.failed(fresh))


if __name__ == "__main__":
    sys.exit(main())
