"""Turns the runner's records into tables. It measures nothing itself."""

from collections.abc import Callable, Sequence

from shmring._cli.benchmark.runner import Record
from shmring._cli.text import Table, aligned, duration, number, size

# A figure's heading and format. Figures that no contender of a workload has get no column.
FIGURES: dict[str, tuple[str, Callable[[float], str]]] = {
    "batches_per_s": ("batches/s", number),
    "samples_per_s": ("samples/s", number),
    "bytes_per_s": ("GB/s", lambda value: number(value / 1e9)),
    "consumer_cpu_s": ("CPU/batch", duration),
    "wait_p50_s": ("wait p50", duration),
    "wait_p99_s": ("wait p99", duration),
    "hand_over_p50_s": ("hand-over p50", duration),
    "hand_over_p99_s": ("hand-over p99", duration),
    "first_batch_s": ("first batch", duration),
    "pss_bytes": ("peak PSS", size),
    "ring_bytes": ("ring", size),
    "idle_cores": ("CPU of idle workers", "{:.2%}".format),
    "waiting_cores": ("CPU of a waiting consumer", "{:.2%}".format),
}


def median(record: Record, contender: str, figure: str = "batches_per_s") -> float | None:
    value: float | None = record["contenders"].get(contender, {}).get("median", {}).get(figure)
    return value


def table(record: Record) -> Table:
    entries = record["contenders"]
    figures = [f for f in FIGURES if any(median(record, name, f) is not None for name in entries)]
    baseline = median(record, "torch")
    header = ["contender"]
    for figure in figures:
        header.append(FIGURES[figure][0])
        if figure == "batches_per_s":
            header += ["spread", "vs torch"] if baseline else ["spread"]
    rows = [header]
    for name, entry in entries.items():
        row = [name] if entry["status"] == "ok" else [f"{name} ({entry['status']})"]
        for figure in figures:
            value = median(record, name, figure)
            row.append("" if value is None else FIGURES[figure][1](value))
            if figure == "batches_per_s":
                row.append(_spread(entry) if value else "")
                if baseline:
                    row.append(f"{number(value / baseline)}x" if value else "")
        rows.append(row)
    return rows


def _spread(entry: Record) -> str:
    """Half the range of the repeats, as a share of their median."""
    values = [figures["batches_per_s"] for figures in entry["trials"]]
    if len(values) < 2:
        return ""
    return f"±{(max(values) - min(values)) / 2 / entry['median']['batches_per_s']:.0%}"


def problems(record: Record) -> list[str]:
    return [
        f"{name} {'is missing' if entry['status'] == 'missing' else 'failed'}: {entry['reason']}"
        for name, entry in record["contenders"].items()
        if entry["status"] != "ok"
    ]


def failed(records: Sequence[Record]) -> bool:
    return any(e["status"] == "failed" for r in records for e in r["contenders"].values())


def heading(record: Record) -> str:
    threads = f" of {record['threads']} threads" if record["threads"] > 1 else ""
    workers = f"{record['workers']} worker{'s' if record['workers'] > 1 else ''}"
    return f"{record['title']} ({workers}{threads})"


def as_text(record: Record) -> str:
    return "\n".join([heading(record), aligned(table(record)), *problems(record)])
