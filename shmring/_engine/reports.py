"""The messages about a worker that died or is stuck."""

import signal

from shmring._engine.handle import WorkerHandle
from shmring._engine.producer import Producer
from shmring._engine.records import PendingBatch, Task
from shmring._engine.status import READY


def death(worker: WorkerHandle, producer: Producer) -> str:
    """What happened, as one sentence."""
    assert worker.process is not None
    code = worker.process.exit_code()
    if worker.process.exit_code_lost:
        how = "died (how is unknown, as its template process died or this program reaps SIGCHLD)"
    elif code is None or code >= 0:
        how = f"exited with code {code}"
    elif -code in signal.Signals.__members__.values():
        how = f"was killed by {signal.Signals(-code).name}"
    else:
        how = f"was killed by signal {-code}"
    return f"{_name(worker)} {how} {_doing(worker, producer)}."


def death_advice(worker: WorkerHandle) -> str:
    if worker.process and worker.process.exit_code() == -signal.SIGKILL:
        return " If nobody sent that signal, memory ran out: lower num_workers or batch_size."
    if not worker.status[READY]:
        return (
            " Under spawn and forkserver, a script must keep its top-level code behind "
            '`if __name__ == "__main__":`. The worker\'s own message is on stderr.'
        )
    return f" Pass num_workers=0 to debug it in this process.\n{worker.stack()}".rstrip()


def stuck(workers: list[WorkerHandle | None], batch: PendingBatch, producer: Producer) -> str:
    """Which workers keep `batch` waiting, on what, with their stacks."""
    busy = [worker for worker in workers if worker and worker.assigned]
    guilty = [worker for worker in busy if any(task.id in worker.assigned for task in batch.tasks)]
    return "\n".join(
        f"{_name(worker)} is stuck {_doing(worker, producer)}.\n{worker.stack()}".rstrip()
        for worker in guilty or busy
    )


def row_timeout(task: Task, row: int, producer: Producer, seconds: float | None) -> str:
    return (
        f"A worker spent more than timeout={seconds} seconds on {producer.describe(task, row)}, "
        "and was replaced. Mend what that waits for, or raise timeout."
    )


def _name(worker: WorkerHandle) -> str:
    return f"Worker {worker.index} (pid {worker.process and worker.process.pid})"


def _doing(worker: WorkerHandle, producer: Producer) -> str:
    samples = []
    for task_id, rows in worker.rows_in_progress().items():
        _, task = worker.assigned[task_id]
        # A worker that lives may move on while its status block is read.
        rows = [row for row in sorted(rows) if row < len(task.keys)]
        samples += [producer.describe(task, row) for row in rows] or [producer.describe(task, None)]
    if samples:
        return f"on {' or '.join(samples)}"
    return "between batches" if worker.sent > len(worker.assigned) else "before its first batch"
