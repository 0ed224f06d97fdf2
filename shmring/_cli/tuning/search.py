"""Decides which setting to measure next, from the trials so far. It measures nothing itself.

It climbs from the fastest setting until no neighbour is faster, then descends from the cheapest
one near that speed until no cheaper neighbour keeps up. Last it measures those two and their
closest rivals again, since the fastest of many noisy trials was probably also lucky.
"""

import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from shmring._cli.tuning.result import Setting, Trial, setting_of
from shmring._loader.options import default_prefetch

NEAR = 0.95  # of the best speed
_DOUBTFUL = 0.85  # of the best speed: from here up, one trial may just have been unlucky
_SATURATED = 0.9  # of the CPUs
_MEASUREMENTS = 3
_MAX_DEEPENING = 8  # prefetch, as a multiple of the loader's own choice


@dataclass
class Search:
    start: Setting
    cpus: int
    max_workers: int
    max_threads: int
    memory_bytes: int
    fixed: Mapping[str, Any]
    splits: bool = False  # the workers share each batch, as they do for a `fill` dataset
    _measured: dict[Setting, list[Trial]] = field(default_factory=dict)

    def add(self, trial: Trial) -> None:
        self._measured.setdefault(setting_of(trial), []).append(trial)

    def trials(self) -> list[Trial]:
        """One per setting, in the order first tried."""
        return [self._combine(repeats) for repeats in self._measured.values()]

    def choice(self) -> Trial | None:
        usable = [trial for trial in self.trials() if not trial.problem]
        best = max((trial.batches_per_second for trial in usable), default=0.0)
        near = [trial for trial in usable if trial.batches_per_second >= NEAR * best]
        return min(near, key=_cost, default=None)

    def next_setting(self, closing: bool = False) -> Setting | None:
        """With `closing`, time is short, and settling the choice comes before exploring."""
        if not self._measured:
            return self.start
        trials, chosen = self.trials(), self.choice()
        if chosen is None:
            return self._untried(trials[-1], self._smaller(trials[-1]), check_memory=False)
        usable = [trial for trial in trials if not trial.problem]
        best = max(usable, key=lambda trial: trial.batches_per_second)
        new, again = self._explore(chosen, best), self._confirm(chosen, best, usable)
        return (again or new) if closing else (new or again)

    def _explore(self, chosen: Trial, best: Trial) -> Setting | None:
        # A dearer trial that is barely faster, with no CPU to spare, is noise and leads nowhere.
        spare = best.cpu_cores < _SATURATED * self.cpus
        return (
            self._untried(chosen, self._faster(chosen))
            or (self._untried(best, self._faster(best)) if spare else None)
            or self._untried(chosen, self._cheaper(chosen))
        )

    def _confirm(self, chosen: Trial, best: Trial, usable: list[Trial]) -> Setting | None:
        floor = _DOUBTFUL * best.batches_per_second
        unlucky = [t for t in usable if _cost(t) < _cost(chosen) and t.batches_per_second >= floor]
        settings = map(setting_of, (best, chosen, *sorted(unlucky, key=_cost)[:2]))
        least = min(settings, key=lambda setting: len(self._measured[setting]))
        return least if len(self._measured[least]) < _MEASUREMENTS else None

    def _faster(self, trial: Trial) -> Iterator[Setting]:
        here = workers, threads, prefetch = setting_of(trial)

        def with_workers(count: int, threads: int) -> Setting:
            count = min(count, self.max_workers)
            depth = prefetch and prefetch * self._usual(count) // self._usual(workers)
            return Setting(count, threads, depth)

        if workers < self.cpus and trial.cpu_cores > 0.8 * workers:
            yield with_workers(self.cpus, threads)
        # Workers that mostly wait need about as many more threads as would fill their cores.
        room = min(workers, self.cpus) / max(trial.cpu_cores, 1e-3)
        if room >= 3:
            leap = threads << min(4, int(room).bit_length() - 1)
            yield here._replace(threads_per_worker=min(leap, self.max_threads))
        yield here._replace(threads_per_worker=min(2 * threads, self.max_threads))
        yield with_workers(2 * workers, threads)
        # Threads that fight over the GIL do better in processes of their own.
        if threads > 1:
            yield with_workers(2 * workers, threads // 2)
        deepest = _MAX_DEEPENING * self._usual(workers)
        yield here._replace(prefetch=min(4 * self._in_flight(here), deepest))

    def _cheaper(self, trial: Trial) -> Iterator[Setting]:
        here = workers, threads, prefetch = setting_of(trial)
        yield here._replace(num_workers=workers // 2)
        if threads > 1:
            yield Setting(workers // 2, min(2 * threads, self.max_threads), prefetch)
        yield here._replace(num_workers=workers * 3 // 4)
        yield here._replace(threads_per_worker=threads // 2)
        if prefetch:
            yield here._replace(prefetch=None)
        if prefetch and prefetch // 2 > self._usual(workers):
            yield here._replace(prefetch=prefetch // 2)

    def _smaller(self, trial: Trial) -> Iterator[Setting]:
        """Where to go while no setting has fitted in memory."""
        here = setting_of(trial)
        yield here._replace(num_workers=here.num_workers // 2)
        yield here._replace(prefetch=1)

    def _untried(
        self, origin: Trial, settings: Iterator[Setting], check_memory: bool = True
    ) -> Setting | None:
        for proposed in settings:
            setting = proposed._replace(**self.fixed)
            if (
                setting not in self._measured
                and min(setting.num_workers, setting.threads_per_worker) >= 1
                and not (check_memory and self._memory_of(setting, origin) > self.memory_bytes)
                and not self._beyond_a_failure(setting)
            ):
                return setting
        return None

    def _beyond_a_failure(self, setting: Setting) -> bool:
        """A dataset that broke under some concurrency is not put under more."""
        return any(
            trial.problem
            and setting.threads_per_worker >= trial.threads_per_worker
            and (setting.num_workers >= trial.num_workers or trial.threads_per_worker > 1)
            and self._in_flight(setting) >= self._in_flight(setting_of(trial))
            for repeats in self._measured.values()
            for trial in repeats
        )

    def _usual(self, workers: int) -> int:
        """About what the loader prefetches by itself. It serves only to scale from."""
        return default_prefetch("fill" if self.splits else "indexed", workers)

    def _in_flight(self, setting: Setting) -> int:
        return setting.prefetch or self._usual(setting.num_workers)

    def _memory_of(self, setting: Setting, known: Trial) -> float:
        """What a setting would take, scaled from a measured one."""
        ring = known.ring_bytes * self._in_flight(setting) / self._in_flight(setting_of(known))
        per_worker = (known.memory_bytes - known.ring_bytes) / known.num_workers
        return ring + per_worker * setting.num_workers

    def _combine(self, repeats: list[Trial]) -> Trial:
        if failure := next((trial for trial in repeats if trial.problem), None):
            return failure
        memory = max(trial.memory_bytes for trial in repeats)
        return replace(
            repeats[0],
            batches_per_second=statistics.median(trial.batches_per_second for trial in repeats),
            cpu_cores=statistics.median(trial.cpu_cores for trial in repeats),
            memory_bytes=memory,
            problem="over the memory budget" if memory > self.memory_bytes else None,
        )


def _cost(trial: Trial) -> tuple[int, int, int]:
    """Processes cost most, then threads, then slots beyond the loader's own choice."""
    return trial.num_workers, trial.threads_per_worker, trial.prefetch or 0
