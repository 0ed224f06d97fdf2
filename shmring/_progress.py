"""A progress bar for a process that forks: it starts no thread and shares no lock."""

import threading

from tqdm import tqdm


class Progress(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0


Progress.set_lock(threading.RLock())
