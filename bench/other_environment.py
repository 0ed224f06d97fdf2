"""Runs the baselines that have no build for Python 3.15 on 3.14, in an environment of their own.

The harness there is this one. As a script, this file runs one trial and prints its figures.
"""

import builtins
import importlib.machinery
import json
import os
import re
import subprocess
import sys
import types
from dataclasses import replace
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PYTHON = ROOT / ".venv-bench-3.14/bin/python"
CONTENDER_PREFIXES = ("dali", "grain-", "tf.")


def relocate(contender):
    """The same contender, in the other environment if it needs that."""
    if not contender.name.startswith(CONTENDER_PREFIXES) or not PYTHON.exists():
        return contender
    setup = f"{contender.setup} It runs on Python 3.14."
    return replace(contender, requires=(), dataset=list, measure=measure_in_subprocess, setup=setup)


def measure_in_subprocess(job):
    command = [PYTHON, "-B", __file__, job.workload.name, job.contender.name, str(job.seconds)]
    return json.loads(subprocess.check_output(command).splitlines()[-1])


def allow_newer_syntax():
    """Give shmring what it uses of Python 3.15. Lazy imports of missing packages are dropped."""
    compile_source = importlib.machinery.SourceFileLoader.source_to_code

    def source_to_code(loader, source, path, *arguments, **options):
        if Path(path).is_relative_to(ROOT / "shmring"):
            eager = rb"try: \1\nexcept ImportError: pass"
            source = re.sub(rb"(?m)^lazy (.*)$", eager, source)
        return compile_source(loader, source, path, *arguments, **options)

    importlib.machinery.SourceFileLoader.source_to_code = source_to_code
    builtins.frozendict, builtins.sentinel = dict, lambda name: object()
    types.LazyImportType = None
    sys.path.append(str(ROOT))


def run_trial(workload_name, contender_name, seconds):
    import run

    from shmring._cli.benchmark import model, trial

    (workload,) = (item for item in run.all_workloads() if item.name == workload_name)
    (contender,) = (item for item in workload.contenders if item.name == contender_name)
    for name in contender.requires:
        importlib.import_module(name)
    job = model.Job(workload, contender, (contender.dataset or workload.dataset)(), float(seconds))
    figures = (contender.measure or workload.measure or trial.measure_stream)(job)
    print(json.dumps(figures), flush=True)
    for stream in trial.open_streams:
        stream.close()
    os._exit(0)


if not hasattr(types, "LazyImportType"):  # Also in the workers that Grain spawns.
    allow_newer_syntax()
if __name__ == "__main__":
    run_trial(*sys.argv[1:])
