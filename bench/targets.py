"""What the full comparison adds to the harness: a workload's targets, and the verdicts on them.

To add a workload, put it in a `WORKLOADS` list that `run.py` reads::

    from dataclasses import replace
    from targets import Target, Workload
    from shmring._cli.benchmark.contenders import LIMIT, QUEUE, SHMRING, TORCH
    from shmring._cli.benchmark.model import Contender

    def as_floats(job):                      # an endless generator of batches
        with RingLoader(job.dataset, job.batch_size, num_workers=job.workers) as loader:
            for images, labels in loader.forever():
                yield images.astype("float32"), labels

    def check(job, batch, number):           # raises if batch `number` of the stream is wrong
        ...

    WORKLOADS = [Workload(
        "crops", "ImageNet crop and flip", dataset=make_folder, batch_size=32, check=check,
        contenders=(
            SHMRING,
            replace(SHMRING, name="shmring-cached", dataset=make_warm_folder),
            Contender("shmring-float", as_floats, role="ours", check=check_floats),
            replace(TORCH, dataset=PillowRecipe, check=check_pillow, setup="Antialiased."),
            Contender("dali", dali_crops, requires=("nvidia.dali",), check=check_dali),
            QUEUE,
            LIMIT,
        ),
        targets=(Target("shmring", 2.2, "torch"), Target("shmring-cached", 20, "torch")),
    )]

- A contender's own `dataset` and `check` replace the workload's. The stock contenders do not
  shuffle, so batch `number` holds the samples `job.indices(number)`. `QUEUE` and `LIMIT` read
  their dataset through `__getitem__`.
- `dataset()` runs in the trial's process before any clock starts: warm a cache there. It may raise
  `Unavailable("why")`, and the row then shows as missing, as it does when a module in `requires`
  is not installed. Those modules are imported before the clock starts.
- `check` may be slow: it runs on the first batch and on some after the timed window. A cheap
  `glance`, with the same arguments, runs inside the window for at most 1% of it.
- Do no work when the module is imported: every trial inherits this process's heap and threads.
"""

from dataclasses import asdict, dataclass

from shmring._cli.benchmark import model, runner, synthetic
from shmring._cli.benchmark.report import FIGURES, median
from shmring._cli.benchmark.runner import Outcome, Record
from shmring._cli.text import number

BEST_PEER = "the best peer"
_LEADING_PEERS, _FAR_BEHIND = 3, 2 / 3


@dataclass(frozen=True)
class Target:
    """`contender`'s figure is at least (or at most) `ratio` times that of `against`."""

    contender: str
    ratio: float
    against: str | None  # a contender's name, BEST_PEER, or None for a plain bound
    figure: str = "batches_per_s"
    at_most: bool = False


@dataclass(frozen=True)
class Workload(model.Workload):
    targets: tuple[Target, ...] = ()
    step_seconds: float = 0.0  # how long the contenders of training.py pause after each batch


def in_memory(name, shape, dtype, *, targets=(), **options):
    """The harness's in-memory workload, with targets."""
    return Workload(**vars(synthetic.in_memory(name, shape, dtype, **options)), targets=targets)


def run(workloads, *, thorough, **options):
    """The runner's names and records, with what our `Workload` adds."""
    by_name = {workload.name: workload for workload in workloads}
    for name, record in runner.run(
        workloads, not_again=None if thorough else far_behind, **options
    ):
        record["targets"] = [asdict(target) for target in by_name[name].targets]
        record["step_seconds"] = by_name[name].step_seconds
        yield name, record


def far_behind(workload: Workload, outcomes: dict[str, list[Outcome]]) -> set[str]:
    """Peers not worth repeating: no target names them, and others are well ahead."""
    rates = {}
    for contender in workload.contenders:
        status, figures = outcomes[contender.name][0]
        if contender.role == "peer" and status == "ok":
            rates[contender.name] = figures.get("batches_per_s", 0.0)
    named = {target.against for target in workload.targets}
    leaders = sorted(rates, key=rates.__getitem__)[-_LEADING_PEERS:]
    close = {name for name in leaders if rates[name] >= _FAR_BEHIND * rates[leaders[-1]]}
    return rates.keys() - close - named


@dataclass(frozen=True)
class Verdict:
    goal: str
    measured: str
    met: bool | None  # None: a side of the comparison has no figure
    outcome: str


def best_peer(record: Record) -> str:
    peers = [name for name, entry in record["contenders"].items() if entry["role"] == "peer"]
    return max(peers, key=lambda name: median(record, name) or 0.0, default=BEST_PEER)


def verdicts(record: Record) -> list[Verdict]:
    return [_judge(record, Target(**target)) for target in record["targets"]]


def _judge(record: Record, target: Target) -> Verdict:
    heading, show = FIGURES[target.figure]
    against = best_peer(record) if target.against == BEST_PEER else target.against
    value = median(record, target.contender, target.figure)
    other = ""
    if against is not None:
        base = median(record, against, target.figure)
        value = value / base if value is not None and base else None
        show = "{:.0%}".format if target.ratio < 1 else lambda ratio: f"{number(ratio)}x"
        other = f" {'of ' if target.ratio < 1 else ''}{against}"
        if against != target.against:
            other += f" ({BEST_PEER})"
    bound = "at most" if target.at_most else "at least"
    wanted = f"{target.ratio:g}x" if other and target.ratio >= 1 else show(target.ratio)
    goal = f"{target.contender}: {heading} {bound} {wanted}{other}"
    if value is None:
        return Verdict(goal, "", None, "not measured")
    met = value <= target.ratio if target.at_most else value >= target.ratio
    gap = abs(value / target.ratio - 1)
    shortfall = f"{gap:.0%}" if gap >= 0.01 else "under 1%"
    return Verdict(goal, show(value), met, "met" if met else f"missed by {shortfall}")
