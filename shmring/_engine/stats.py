"""The record that `stats()` returns, and its verdict."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from shmring._engine.meter import Meter, median_and_p99
from shmring._os.cpus import usable_cpus
from shmring._os.system import IS_LINUX

_NEGLIGIBLE_WAIT = 0.1
_WAITING_WORKERS = 0.6


@dataclass(frozen=True)
class Stats:
    """Where the time has gone since the first batch. Times are seconds; shares run from 0 to 1."""

    batches: int
    samples: int
    batches_per_second: float
    samples_per_second: float
    first_batch_seconds: float
    wait_share: float
    wait_p50: float
    wait_p99: float
    workers: int
    threads_per_worker: int
    cpus: int
    worker_busy_share: float
    worker_cpu_share: float
    ring_occupancy: float
    ring_slots: int
    ring_bytes: int
    copy_seconds: float
    pinning: str | None
    copied_out: int
    restarts: int
    skipped: int
    slowest: tuple[tuple[Any, float], ...]
    bottleneck: Literal["workers", "transfer", "consumer"]
    worker_cpu_wait_share: float = 0.0

    def __str__(self) -> str:
        if self.batches < 2:
            return f"{self.batches} batches so far. Iterate for longer to see where the time goes."
        lines = [
            f"{self.batches:,} batches: {self.batches_per_second:,.1f} batches/s, "
            f"{self.samples_per_second:,.0f} samples/s",
            f"consumer: waits {self.wait_share:.0%} of the time "
            f"(p50 {self.wait_p50 * 1e3:.2f} ms, p99 {self.wait_p99 * 1e3:.2f} ms)",
            f"workers: {self.workers}, busy {self.worker_busy_share:.0%} of the time, "
            f"{self.worker_cpu_share:.0%} of that on a CPU",
            f"ring: {self.ring_slots} slots, {self.ring_bytes / 1e6:,.1f} MB, "
            f"{self.ring_occupancy:.0%} full; {self.copied_out:,} batches copied out",
        ]
        if self.copy_seconds or self.pinning:
            mode = f", pinning {self.pinning}" if self.pinning else ""
            lines.append(f"transfer: {self.copy_seconds / self.batches * 1e3:.2f} ms a batch{mode}")
        if self.restarts or self.skipped:
            lines.append(f"faults: {self.restarts} restarts, {self.skipped:,} samples skipped")
        if self.slowest:
            samples = (f"{key!r:.60} ({seconds * 1e3:.2f} ms)" for key, seconds in self.slowest)
            lines.append(f"slowest samples: {', '.join(samples)}")
        return "\n".join([*lines, f"Bottleneck: {self.bottleneck}. {self._advice()}"])

    def _advice(self) -> str:
        if self.bottleneck == "consumer":
            return "The loader keeps up, so only a faster step would help."
        if self.bottleneck == "transfer":
            if self.pinning == "stage":
                return 'Send fewer bytes (uint8, with device_transform), or try pinning="register".'
            if self.pinning is None:
                return "Make device_transform cheaper, or move its work into the dataset."
            return "Send fewer bytes (uint8, with device_transform), or a cheaper device_transform."
        if not self.workers and not IS_LINUX:
            return "Samples load in this process, since only Linux has workers."
        if not self.workers:
            return "Samples load in this process: raise num_workers."
        if self.worker_busy_share < 0.7:
            return "Slow samples or tiny batches leave workers idle: raise prefetch or batch_size."
        # A worker is also off the CPU when workers outnumber CPUs. The total load tells that apart
        # from waiting for a disk.
        cpu_load = self.worker_cpu_share * self.worker_busy_share * self.workers / self.cpus
        off_cpu = 1 - self.worker_cpu_share
        if self.worker_cpu_wait_share > max(0.25, off_cpu / 2) and cpu_load < _WAITING_WORKERS:
            return (
                f"Workers wait for a CPU {self.worker_cpu_wait_share:.0%} of the time, since other "
                "processes use them: give this job more CPUs, or make samples cheaper."
            )
        if self.worker_cpu_share < _WAITING_WORKERS and cpu_load < _WAITING_WORKERS:
            return "Workers mostly wait, as for a disk or a network: raise threads_per_worker."
        if self.workers < self.cpus:
            return f"Workers are CPU-bound: raise num_workers, up to {self.cpus}."
        return "Workers are CPU-bound on every core: make samples cheaper, or cache them."


class RingUsage(NamedTuple):
    slots: int = 0
    nbytes: int = 0
    copied_out: int = 0
    pinning: str | None = None


_NO_RING = RingUsage()


def summarize(
    meter: Meter,
    workers: int,
    threads: int = 1,
    ring: RingUsage = _NO_RING,
    living: tuple[float, float] = (0.0, 0.0),
) -> Stats:
    """`living` is the time on a CPU, and waiting for one, of the workers that still run."""
    cpu_share = min(1.0, _ratio(meter.cpu, meter.busy))
    waited_per_cpu_second = _ratio(meter.waiting_for_cpu + living[1], meter.on_cpu + living[0])
    elapsed = meter.last_at - meter.first_at
    p50, p99 = median_and_p99(meter.waits)
    wait_share = min(1.0, _ratio(meter.wait, elapsed))
    bottleneck: Literal["workers", "transfer", "consumer"] = "consumer"
    if wait_share >= _NEGLIGIBLE_WAIT:
        bottleneck = "transfer" if meter.copy_wait > meter.wait / 2 else "workers"
    return Stats(
        batches=meter.batches,
        samples=meter.samples,
        batches_per_second=_ratio(meter.batches - 1, elapsed),
        samples_per_second=_ratio(meter.samples - meter.first_samples, elapsed),
        first_batch_seconds=meter.first_wait,
        wait_share=wait_share,
        wait_p50=p50,
        wait_p99=p99,
        workers=workers,
        threads_per_worker=threads,
        cpus=usable_cpus(),
        worker_busy_share=min(1.0, _ratio(meter.busy, elapsed * max(1, workers))),
        worker_cpu_share=cpu_share,
        worker_cpu_wait_share=min(1 - cpu_share, cpu_share * waited_per_cpu_second),
        ring_occupancy=_ratio(meter.occupancy, meter.looks),
        ring_slots=ring.slots,
        ring_bytes=ring.nbytes,
        copy_seconds=meter.copy,
        pinning=ring.pinning,
        copied_out=ring.copied_out,
        restarts=meter.restarts,
        skipped=meter.skipped,
        slowest=tuple((key, seconds) for seconds, key in meter.slowest),
        bottleneck=bottleneck,
    )


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole > 0 else 0.0
