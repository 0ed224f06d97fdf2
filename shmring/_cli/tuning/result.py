"""What a search found, as a table, JSON and a plot."""

import json
import os
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from shmring._cli.text import aligned, number, size


class Setting(NamedTuple):
    num_workers: int
    threads_per_worker: int
    prefetch: int | None  # None: the loader's own choice

    def __str__(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self._asdict().items())


@dataclass(frozen=True)
class Trial:
    """One setting's figures. CPU and memory cover the consumer and its workers together."""

    num_workers: int
    threads_per_worker: int
    prefetch: int | None
    batches_per_second: float = 0.0
    cpu_cores: float = 0.0
    memory_bytes: int = 0
    ring_bytes: int = 0
    problem: str | None = None  # why it cannot be chosen


def setting_of(trial: Trial) -> Setting:
    return Setting(trial.num_workers, trial.threads_per_worker, trial.prefetch)


@dataclass(frozen=True, repr=False)
class TuneResult:
    """`options` holds the chosen setting and the loader options that `tune` was given."""

    options: dict[str, Any]
    chosen: Trial
    trials: tuple[Trial, ...]
    seconds: float
    converged: bool  # False: the time ran out with settings still worth trying

    def __repr__(self) -> str:
        table = [["", "workers", "threads", "prefetch", "batches/s", "CPU cores", "memory"]]
        notes = []
        for trial in self.trials:
            mark = "*" if trial == self.chosen else "!" if trial.problem else ""
            figures = [number(trial.batches_per_second), number(trial.cpu_cores)]
            shown = [*figures, size(trial.memory_bytes)] if trial.batches_per_second else [""] * 3
            table.append([mark, *_labels(trial), *shown])
            if trial.problem:
                notes.append(f"! {setting_of(trial)}: {trial.problem}")
        best = max(trial.batches_per_second for trial in self.trials if not trial.problem)
        notes.append(
            f"* Use {setting_of(self.chosen)}: the cheapest near the best, "
            f"at {self.chosen.batches_per_second / best:.0%} of its speed."
        )
        if self.chosen.threads_per_worker > 1:
            notes.append(
                "  Threads call the dataset at the same time. If it is not thread-safe, "
                "tune again with threads_per_worker=1."
            )
        if not self.converged:
            notes.append("  The time ran out with settings left to try; more seconds may help.")
        return "\n".join([aligned(table), *notes])

    def to_json(self) -> str:
        """The chosen setting and every trial. Other options may be code, and are left out."""
        record = {
            "options": setting_of(self.chosen)._asdict(),
            "seconds": self.seconds,
            "converged": self.converged,
            "trials": [asdict(trial) for trial in self.trials],
        }
        return json.dumps(record, indent=2)

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Save each trial's throughput, CPU and memory as bars, in the format of the suffix."""
        trials = sorted(self.trials, key=lambda trial: trial.batches_per_second)
        figure = figure_class()(figsize=(10, 1.4 + 0.3 * len(trials)), layout="constrained")
        panels = {
            "batches/s": [trial.batches_per_second for trial in trials],
            "CPU cores": [trial.cpu_cores for trial in trials],
            "memory (MB)": [trial.memory_bytes / 1e6 for trial in trials],
        }
        names = [" / ".join(_labels(trial)) for trial in trials]
        colours = [
            "#0b6fb8" if trial == self.chosen else "#e3b4a6" if trial.problem else "#a9b1b8"
            for trial in trials
        ]
        row = figure.subplots(1, 3, sharey=True, width_ratios=[2, 1, 1])
        for axes, (title, values) in zip(row, panels.items(), strict=True):
            bars = axes.barh(names, values, color=colours)
            axes.bar_label(bars, list(map(number, values)), padding=3, fontsize=8)
            axes.set_xlabel(title)
            axes.margins(x=0.18, y=0.02)
            axes.spines[["top", "right"]].set_visible(False)
        row[0].set_ylabel("workers / threads / prefetch")
        figure.suptitle(f"Chosen: {setting_of(self.chosen)}")
        figure.savefig(path, dpi=120)


def figure_class() -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("The plot needs matplotlib: pip install matplotlib") from error
    return Figure


def _labels(trial: Trial) -> list[str]:
    return [str(trial.num_workers), str(trial.threads_per_worker), str(trial.prefetch or "auto")]
