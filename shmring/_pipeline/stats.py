"""A Pipeline's running totals, and the record that its `stats()` returns."""

from collections import deque
from dataclasses import dataclass, field

from shmring._engine.meter import RECENT, median_and_p99


@dataclass(frozen=True)
class PipelineStats:
    """Totals so far, in seconds. The latencies are those of the last 4,096 answered requests."""

    requests: int
    failed: int
    items: int
    batches: int
    preprocess_seconds: float
    model_seconds: float
    copy_seconds: float
    postprocess_seconds: float
    latency_p50: float
    latency_p99: float
    queued: int
    workers: int
    restarts: int
    pinning: str | None

    @property
    def bottleneck(self) -> str:
        """The busiest stage. The workers share the preprocessing."""
        seconds = {
            "preprocess": self.preprocess_seconds / max(1, self.workers),
            "model": self.model_seconds,
            "copy": self.copy_seconds,
            "postprocess": self.postprocess_seconds,
        }
        return max(seconds, key=seconds.__getitem__)

    def __str__(self) -> str:
        if not self.batches:
            return f"No batch has reached the model yet; {self.failed:,} requests failed."
        each = 1e3 / self.batches
        lines = [
            f"{self.requests:,} requests answered, {self.failed:,} failed; {self.items:,} items "
            f"in {self.batches:,} batches, {self.items / self.batches:.1f} a batch",
            f"latency: p50 {self.latency_p50 * 1e3:.2f} ms, p99 {self.latency_p99 * 1e3:.2f} ms",
            f"preprocess: {self.preprocess_seconds * each:.2f} ms a batch, "
            f"shared by {self.workers} workers; {self.restarts} restarts",
            f"model: {self.model_seconds * each:.2f} ms a batch",
            f"postprocess: {self.postprocess_seconds * each:.2f} ms a batch",
        ]
        if self.pinning:
            lines.append(f"copy: {self.copy_seconds * each:.2f} ms a batch, pinning {self.pinning}")
        return "\n".join([*lines, f"Bottleneck: {self.bottleneck}."])


@dataclass
class Counters:
    """Each total has one thread that writes it, before the requests it concerns are resolved."""

    requests: int = 0
    failed: int = 0
    items: int = 0
    batches: int = 0
    preprocess: float = 0.0
    model: float = 0.0
    copy: float = 0.0
    postprocess: float = 0.0
    latencies: deque[float] = field(default_factory=lambda: deque(maxlen=RECENT))
    # Batches that have left the batcher, the model's stage and the last stage.
    dispatched: int = 0
    inferred: int = 0
    finished: int = 0

    def summary(
        self, queued: int, workers: int, restarts: int, pinning: str | None
    ) -> PipelineStats:
        p50, p99 = median_and_p99(self.latencies)
        counts = self.requests, self.failed, self.items, self.batches
        seconds = self.preprocess, self.model, self.copy, self.postprocess
        return PipelineStats(*counts, *seconds, p50, p99, queued, workers, restarts, pinning)
