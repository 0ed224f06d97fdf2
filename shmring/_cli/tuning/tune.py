"""`tune`: finds a loader's workers, threads and prefetch by measuring the user's own dataset."""

import math
import numbers
import sys
import time
from typing import Any

lazy from torch.utils import data

from shmring._cli.tuning.result import Setting, Trial, TuneResult, setting_of
from shmring._cli.tuning.search import Search
from shmring._cli.tuning.trial import measure
from shmring._loader.loader import RingLoader
from shmring._loader.options import kind_of
from shmring._os.cpus import usable_cpus
from shmring._os.limits import available_bytes
from shmring._os.system import require_linux
from shmring.errors import RingMemoryError, WorkerTimeoutError
lazy from shmring._progress import Progress

_TRIALS = 36  # the budget is cut into about this many windows
_CLOSING = 0.25  # the share of the budget kept for measuring the leaders again
_WORKERS_PER_CPU = 4
_MAX_THREADS = 64
_LOADERS_OWN: Any = sentinel("_LOADERS_OWN")


def tune(
    dataset: Any,
    batch_size: int | None = _LOADERS_OWN,
    *,
    seconds: float = 30.0,
    memory_bytes: int | None = None,
    max_workers: int | None = None,
    progress: bool = True,
    **options: Any,
) -> TuneResult:
    """Search for the cheapest setting within 5% of the fastest, for `RingLoader(**result.options)`.

    Args:
        dataset: Or a torch DataLoader, whose dataset, batching and collation are then used.
        batch_size: Required, unless a DataLoader gives it.
        seconds: The time budget. The search ends sooner if nothing is left to try.
        memory_bytes: The most that the ring and workers may add. Default: half of what is free.
        max_workers: Default: four per usable CPU. For an iterable dataset it is one, since each
            worker runs the whole iterator; raise it if the dataset shards itself.
        progress: Show a progress bar on standard error.
        options: Any other `RingLoader` option, such as `collate_fn`. Giving `num_workers`,
            `threads_per_worker` or `prefetch` fixes it: pass `threads_per_worker=1` for a
            dataset that is not thread-safe.
    """
    require_linux("Tuning", "There are no workers to tune here. Run it where you train.")
    _require_positive("seconds", seconds, numbers.Real)
    if _is_torch_loader(dataset):
        dataset, batch_size, options = _parts_of(dataset, batch_size, options)
    elif isinstance(dataset, RingLoader):
        raise TypeError(
            "tune builds its own loaders. Pass loader.dataset and the loader's options."
        )
    elif batch_size is _LOADERS_OWN:
        raise TypeError("tune needs a batch_size for a dataset, or None if items are batches.")
    search = _plan(dataset, batch_size, memory_bytes, max_workers, options)
    trial_options = dict(options)
    if (
        kind_of(dataset) != "iterable"
        and not {"shuffle", "sampler", "batch_sampler"} & options.keys()
    ):
        # Otherwise each trial would find in the page cache what the one before it had read.
        trial_options["shuffle"] = True

    start = time.monotonic()
    deadline = start + seconds
    layout = "{l_bar}{bar}| {n:.0f}/{total:.0f} s{postfix}"
    with Progress(total=seconds, desc="tune", bar_format=layout, disable=not progress) as bar:
        while (left := deadline - time.monotonic()) > 0:
            if not (setting := search.next_setting(closing=left < _CLOSING * seconds)):
                break
            bar.set_postfix_str(str(setting))
            timed = {**trial_options, "timeout": min(options.get("timeout") or left, left)}
            try:
                trial = measure(dataset, batch_size, setting, timed, seconds / _TRIALS, deadline)
            except Exception as error:
                trial = _failed(setting, error, search, time.monotonic() >= deadline)
            if trial is None:
                break
            search.add(trial)
            bar.update(min(seconds, time.monotonic() - start) - bar.n)
        bar.set_postfix_str("", refresh=False)
        bar.total = bar.n or None

    if (chosen := search.choice()) is None:
        raise _nothing_found(search, seconds)
    unfinished = search.next_setting()
    return TuneResult(
        options={**options, **setting_of(chosen)._asdict()},
        chosen=chosen,
        trials=tuple(search.trials()),
        seconds=time.monotonic() - start,
        converged=unfinished is None or unfinished in map(setting_of, search.trials()),
    )


def _is_torch_loader(value: Any) -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and isinstance(value, data.DataLoader)


def _parts_of(
    loader: Any, batch_size: int | None, options: dict[str, Any]
) -> tuple[Any, int | None, dict[str, Any]]:
    """What a RingLoader needs to do this DataLoader's work. The caller's own options stand."""
    found = {
        name: value for name in ("worker_init_fn", "drop_last") if (value := getattr(loader, name))
    }
    if loader.collate_fn not in (data.default_collate, data.default_convert):
        found["collate_fn"] = loader.collate_fn
    if batch_size is _LOADERS_OWN:
        batch_size = loader.batch_size
    if kind_of(loader.dataset) != "iterable":
        if batch_size is None and loader.batch_sampler is not None:
            found["batch_sampler"] = loader.batch_sampler
        elif type(loader.sampler) is not data.SequentialSampler:
            found["sampler"] = loader.sampler
    return loader.dataset, batch_size, found | options


def _plan(
    dataset: Any,
    batch_size: int | None,
    memory_bytes: int | None,
    max_workers: int | None,
    options: dict[str, Any],
) -> Search:
    fixed = {name: options[name] for name in Setting._fields if options.get(name) is not None}
    for name, value in {**fixed, "max_workers": max_workers}.items():
        if value is not None:
            _require_positive(name, value, numbers.Integral)
    if memory_bytes is not None:
        _require_positive("memory_bytes", memory_bytes, numbers.Real)

    cpus, kind = usable_cpus(), kind_of(dataset)
    indexed = kind != "iterable"
    max_workers = max_workers or (_WORKERS_PER_CPU * cpus if indexed else 1)
    # What a worker takes is unknown until one has run, so under a stated budget start with one.
    workers = 1 if memory_bytes else min(cpus, max_workers)
    # Threads share the samples of a batch, so more of them than samples would only idle.
    rows = batch_size if isinstance(batch_size, int) else 1
    samples = _MAX_THREADS if options.get("batch_sampler") is not None else rows
    return Search(
        start=Setting(workers, 1, None)._replace(**fixed),
        cpus=cpus,
        max_workers=max_workers,
        max_threads=min(samples, _MAX_THREADS) if indexed else 1,
        memory_bytes=int(memory_bytes or available_bytes() // 2),
        fixed=fixed,
        splits=kind == "fill",
    )


def _failed(setting: Setting, error: Exception, search: Search, late: bool) -> Trial | None:
    """A failure is the setting's only if another has worked. Before that it is the user's."""
    if late and isinstance(error, WorkerTimeoutError):
        return None
    if search.choice() is None and not isinstance(error, RingMemoryError):
        raise error
    lines = str(error).strip().splitlines() or [""]
    return Trial(*setting, problem=f"{type(error).__name__}: {lines[0]}")


def _nothing_found(search: Search, seconds: float) -> Exception:
    if not (trials := search.trials()):
        return WorkerTimeoutError(
            f"tune could not time one setting in {seconds:g} s, because the dataset gave too few "
            "batches. Raise seconds, or lower batch_size."
        )
    if not (sizes := [trial.memory_bytes for trial in trials if trial.memory_bytes]):
        return RingMemoryError(f"No setting fits in memory. {trials[-1].problem}")
    return RingMemoryError(
        f"The smallest setting tried takes {min(sizes):,} bytes, but the budget is "
        f"{search.memory_bytes:,}. Raise memory_bytes, or lower batch_size."
    )


def _require_positive(name: str, value: Any, kind: type) -> None:
    if isinstance(value, bool) or not isinstance(value, kind):
        wanted = "a whole number" if kind is numbers.Integral else "a number"
        raise TypeError(f"{name} must be {wanted}, not {value!r}.")
    if not 0 < float(value) < math.inf:  # type: ignore[arg-type]
        raise ValueError(f"{name} must be above zero and finite, not {value!r}.")
