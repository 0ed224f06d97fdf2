"""bench/gpu.sh and bench/gpu.py: how the parts are run and summed up. No part here is on a GPU."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from bench import gpu
from tests.support import wait_until

ROOT = Path(__file__).parents[2]

pytestmark = [pytest.mark.rest, pytest.mark.timeout(60)]


@dataclass(frozen=True)
class Script(gpu.Benchmark):
    """A part that runs the Python code in `arguments`, with its report's path as `argv[1]`."""

    def command(self, report, seconds):
        return [sys.executable, "-c", *self.arguments, str(report)]


def running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_command_fails_clearly_without_a_gpu(tmp_path):
    environment = {**os.environ, "PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [ROOT / "bench/gpu.sh"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (1, "") and "No GPU" in done.stderr


def test_parts_go_on_after_a_failure_and_a_hang(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(gpu, "GRACE_SECONDS", 0.1)
    hang = f"""
import os, signal
signal.signal(signal.SIGINT, signal.SIG_IGN)
if child := os.fork():
    open({str(tmp_path / "child")!r}, "w").write(str(child))
signal.pause()
"""
    report = """import sys; open(sys.argv[1], "w").write('{"text": "a table"}')"""
    parts = [Script("hangs", 1, [hang]), Script("fails", 20, ["1/0"]), Script("works", 1, [report])]
    assert gpu.run_parts(parts, tmp_path / "out") == 1
    records = json.loads((tmp_path / "out").read_text())
    assert [record["outcome"] for record in records.values()] == ["OUT OF TIME", "FAILED", "passed"]
    summary = capsys.readouterr().out.partition("== Summary")[2]
    assert "a table" in summary and "did not pass: hangs, fails." in summary
    wait_until(lambda: not running((tmp_path / "child").read_text()))


def test_summary_holds_the_tests_findings_failures_and_reasons_to_skip(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    (tmp_path / "test_some.py").write_text("""
import pytest
pytestmark = getattr(pytest.mark, "gpu")
def test_measures(record_property): record_property("cost", "3 s")
def test_breaks(): assert False
def test_lacks(): pytest.skip("no such package")
""")
    arguments = ["-p", "pytest_timeout", str(tmp_path)]
    record = gpu.run_part(gpu.Tests("some", 30, arguments), 30)
    assert record["outcome"] == "FAILED"
    assert record["text"].splitlines() == [
        "1 passed, 1 failed, 1 skipped",
        "cost: 3 s",
        "failed: test_breaks",
        "skipped: no such package",
    ]
    record = gpu.run_part(gpu.Tests("some", 30, [*arguments, "-k", "test_lacks"]), 30)
    assert record["outcome"] == "skipped"


def test_parts_name_real_files_and_fit_in_nine_minutes():
    parts, installing = gpu.all_parts(), 40
    assert installing + sum(part.seconds for part in parts) <= 9 * 60
    for part in parts:
        if isinstance(part, gpu.Tests):
            paths = [argument.removeprefix("--ignore=") for argument in part.arguments]
            assert paths and all((ROOT / path).exists() for path in paths)
    assert "tests/pipeline/test_gpu.py" in parts[0].arguments


def test_options_choose_the_parts_and_reach_the_training(tmp_path, monkeypatch):
    commands = []
    monkeypatch.setattr(gpu, "run_within", lambda command, seconds: commands.append(command) or 0)
    monkeypatch.chdir(tmp_path)
    assert gpu.main(["--only", "training", "--folder", ".", "--workers", "3"]) == 0
    (command,) = commands
    assert {"bench.gpu_training", f"--folder={tmp_path}", "--workers=3"} <= set(command)


@pytest.mark.parametrize(
    "line", ["--folder absent", "--json absent/out", "--workers 0", "--only x"]
)
def test_wrong_options_are_refused_before_any_part_runs(line, monkeypatch):
    monkeypatch.delattr(gpu, "run_parts")
    with pytest.raises(SystemExit, match="2"):
        gpu.main(line.split())
