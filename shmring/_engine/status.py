"""The cells of a worker's status block: int64s in memory that it shares with the consumer.

They speed up cancelling, guide the choice of a worker, and explain deaths and timeouts. Whether a
batch is complete is never read from them.
"""

CANCELLED_BELOW = 0  # Written by the consumer. Tasks with lower ids are dropped.
READY = 1  # The worker has started up.
# How many of its tasks the worker has finished, or has given every row of to a thread. The tasks
# sent, less this, are its backlog.
UNDER_WAY = 2
CURRENT_TASK = 3  # The id of the task whose producer is running, or 0.
THREADS = 4  # From here, two cells for each thread: a task's id or 0, and the row it is loading.

STOP = 2**62  # As CANCELLED_BELOW: drop every task, and exit.


def block_bytes(threads: int) -> int:
    return 8 * (THREADS + 2 * threads)


def private_block(threads: int = 1) -> memoryview:
    """For tasks that run in the consumer."""
    return memoryview(bytearray(block_bytes(threads))).cast("q")


def rows_in_progress(status: memoryview, threads: int) -> dict[int, list[int]]:
    """For each task that the worker has begun, by id, the rows that are being loaded."""
    found: dict[int, list[int]] = {status[CURRENT_TASK]: []}
    for cell in range(THREADS, THREADS + 2 * threads, 2):
        found.setdefault(status[cell], []).append(status[cell + 1])
    found.pop(0, None)
    return found
