import json
from dataclasses import replace
from pathlib import Path

import pytest

from shmring._cli.benchmark import report, runner

pytestmark = pytest.mark.rest

ROOT = Path(__file__).parents[2]
QUICK = ["--seconds", "0.02", "--repeats", "1"]


@pytest.fixture
def run_py(script, monkeypatch, tmp_path):
    """bench/run.py on two rows with few contenders, writing into `tmp_path`."""
    chosen = ("shmring", "queue", "limit")
    rows = [
        replace(w, contenders=tuple(c for c in w.contenders if c.name in chosen))
        for w in script("workloads").WORKLOADS
        if w.name in ("bytes", "tokens")
    ]
    monkeypatch.setattr(script("run"), "all_workloads", lambda: rows)
    names = {"results": "results.json", "page": "page.md", "chart": "chart.png"}
    files = [f"--{option}={tmp_path / name}" for option, name in names.items()]
    return lambda *args: script("run").main([*QUICK, *files, *args])


def test_names_are_unique_and_targets_name_real_contenders_and_figures(script):
    workloads, best = script("run").all_workloads(), script("targets").BEST_PEER
    assert len({workload.name for workload in workloads}) == len(workloads)
    for workload in workloads:
        names = [contender.name for contender in workload.contenders]
        assert len(set(names)) == len(names)
        for target in workload.targets:
            assert target.contender in names and target.against in (*names, best, None)
            assert target.figure in report.FIGURES


@pytest.mark.parametrize(
    "name",
    ["jpeg", "collate", "latency", "erratic", "stragglers", "restarts", "ring-memory", "idle"],
)
def test_each_kind_of_row_runs_and_checks_out(script, name):
    [workload] = [w for w in script("workloads").WORKLOADS if w.name == name]
    workload = replace(workload, contenders=workload.contenders[:1], warm_batches=1, period=1)
    [(_, record)] = runner.run([workload], seconds=0.02, repeats=1)
    [entry] = record["contenders"].values()
    if entry["status"] == "missing":
        pytest.skip(entry["reason"])
    assert entry["status"] == "ok", entry["reason"]


def test_the_row_with_masks_checks_out_for_every_contender(script, monkeypatch, tmp_path):
    monkeypatch.setattr(script("data_files"), "CACHE", tmp_path)
    [workload] = script("masks").WORKLOADS
    workload = replace(workload, batch_size=4, warm_batches=1)
    [(_, record)] = runner.run([workload], seconds=0.02, repeats=1)
    for entry in record["contenders"].values():
        if entry["status"] == "missing":
            pytest.skip(entry["reason"])
        assert entry["status"] == "ok", entry["reason"]


def test_a_rerun_replaces_its_own_rows_and_keeps_the_rest_of_the_page(script, run_py, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"Before.\n{script('page').START}\nstale\n{script('page').END}\nAfter.\n")
    assert run_py("--only", "tokens") == 0
    first = json.loads((tmp_path / "results.json").read_text())
    assert run_py("--only", "bytes") == 0
    merged = json.loads((tmp_path / "results.json").read_text())
    assert list(merged) == ["bytes", "tokens"] and merged["tokens"] == first["tokens"]

    text = page.read_text()
    assert text.startswith("Before.\n") and text.endswith("\nAfter.\n") and "stale" not in text
    full = (tmp_path / "results.md").read_text()
    assert "8x2048 int64" in text and "at least 90% of limit" in full
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")
    assert run_py("--render") == 0
    assert page.read_text() == text


def test_rows_with_a_training_step_give_a_table_of_cpu_time_and_no_rates(script):
    row = script("training").training("tokens", 0.01)
    records = dict(script("targets").run([row], seconds=0.02, repeats=1, thorough=True))
    assert report.problems(records["cpu-tokens"]) == []
    assert report.median(records["cpu-tokens"], "shmring") < 100
    text = script("page").summary(records)
    [line] = [line for line in text.splitlines() if "8x2048 int64" in line]
    assert line.count("x less") == 2 and "CPU time of the training process" in text


def test_a_run_of_some_contenders_saves_nothing(run_py, tmp_path, capsys):
    assert run_py("--only", "tokens", "--contenders", "limit") == 0
    assert "limit" in capsys.readouterr().out
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("args", [["--only", "x"], ["--contenders", "x"], ["--render"]])
def test_wrong_arguments_are_refused(run_py, args):
    with pytest.raises(SystemExit, match="2"):
        run_py(*args)


def test_a_page_without_markers_is_left_alone(script, tmp_path):
    (tmp_path / "page.md").write_text("Notes.\n")
    with pytest.raises(SystemExit, match="must hold"):
        script("page").write({}, tmp_path / "page.md")
    assert (tmp_path / "page.md").read_text() == "Notes.\n"


def test_a_peers_error_stays_text_on_the_page(script):
    page = script("page")
    assert page.END not in page.as_text(f"failed: {page.END}")


def test_the_benchmark_page_has_its_markers(script):
    text = (ROOT / "docs/benchmarks.md").read_text()
    assert text.index(script("page").START) < text.index(script("page").END)


def test_the_consumers_calls_are_counted_per_batch(script):
    calls = script("consumer_calls")
    counted = calls.calls_per_batch(calls.Indexed(), 2, step_seconds=0, batches=50)
    assert counted["__next__"] == pytest.approx(1) and counted["receive"] > 0


def test_tune_is_compared_with_the_best_of_a_grid(script, monkeypatch, tmp_path, capsys):
    tune_grid = script("tune_grid")
    settings = tune_grid.grid()[:2]
    monkeypatch.setattr(tune_grid, "grid", lambda: settings)
    monkeypatch.setattr(tune_grid, "ROUNDS", 1)
    saved = tmp_path / "grid.json"
    tune_grid.main(["--only", "cpu-bound", "--budget", "2", "--window", "0.02", f"--json={saved}"])
    record = json.loads(saved.read_text())["cpu-bound"]
    assert record["share"] == record["tune"]["batches_per_s"] / record["best"]["batches_per_s"]
    assert len(record["grid"]) == 2 and "cpu-bound" in capsys.readouterr().out
